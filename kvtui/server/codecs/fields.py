"""Reading a request's fields, and refusing those of other servers that kvtui does not implement."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from kvtui.server.protocol import ApiError

# These fields would change the reply, so each is refused unless it has one of the neutral values listed. A field that
# only tunes one of them, such as mirostat_tau, has no effect alone and is ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    "n": (1,),
    "logit_bias": ({}, []),
    "modalities": (["text"], []),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    # vLLM's
    "best_of": (1,),
    "use_beam_search": (False,),
    "add_special_tokens": (False,),
    "skip_special_tokens": (True,),
    "chat_template": ("",),
    "documents": ([],),
    "echo": (False,),
    "truncate_prompt_tokens": (),
    "ignore_eos": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "repetition_detection": (),
    "watermarking": (False,),
    "vllm_xargs": ({},),
    "structured_outputs": ({},),
    "structural_tag": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "prompt_logprobs": (),
    "logprob_token_ids": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_prompt_text": (False,),
    "cache_salt": (),
    # llama.cpp's
    "grammar": ("",),
    "json_schema": (),
    "n_predict": (-1,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "return_tokens": (False,),
    "response_fields": ([],),
    "t_max_predict_ms": (0, -1),
    "samplers": (),
    "min_keep": (0, 1),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "adaptive_target": (-1,),
    "lora": ([],),
    "generation_prompt": ("",),
    "parse_tool_calls": (True,),
    "reasoning_format": ("auto", "deepseek"),
}
INSTEAD = {
    name: f"Use {instead}."
    for instead, names in {
        "tools and tool_choice": ("functions", "function_call"),
        "response_format": ("grammar", "json_schema", "structured_outputs", "guided_json", "guided_choice"),
        "max_tokens": ("n_predict",),
        "logprobs and top_logprobs": ("n_probs",),
        "stop": ("stop_token_ids",),
        "chat_template_kwargs.documents": ("documents",),
    }.items()
    for name in names
}


class Part(msgspec.Struct):
    """A content part in either of OpenAI's APIs."""

    type: str
    text: str | None = None
    refusal: str | None = None


def non_empty(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def unsupported(param: str, what: str, way_out: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"{what} is not supported. {way_out}", "unsupported_parameter", param)


def decode_body(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not a JSON object in UTF-8: {error}.", "invalid_json") from error


def refuse_unsupported(fields: dict[str, Any], implemented: Collection[str] = ()) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if name not in implemented and fields.get(name) not in (None, *harmless):
            is_scalar = harmless and isinstance(harmless[0], int)
            what = f"{name} other than {msgspec.json.encode(harmless[0]).decode()}" if is_scalar else name
            raise unsupported(name, what, INSTEAD.get(name, "Leave it out."))


def converted(value: Any, kind: Any, name: str = "") -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at `$")
        field = re.search(r"(?:required|unknown) field `([^`]{1,100})`", fault)
        param = f"{name}{place.rstrip('`')}{f'.{field[1]}' if field else ''}".lstrip(".")
        raise ApiError(400, f"{param}: {fault[:200]}.", "invalid_value", param) from error


def not_text(kind: str, param: str, in_result: bool) -> str:
    """Refuse a part that is not text. In a tool's result, which the user cannot change, a note replaces it."""
    if not in_result:
        raise unsupported(param, f"A content part of type {kind[:40]}", "Send text only.")
    return f"[The tool returned content of type {kind[:40]}, which this model cannot read.]"


def earlier_call(call_id: str, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """A call as templates take it, with an object for its arguments. Those that are no object are kept as text."""
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any] | None)
        except msgspec.MsgspecError:
            arguments = {"invalid_json": arguments}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> dict[str, Any]:
    """A tool in the form that chat templates read, which is that of OpenAI's chat API."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def hosted_tool_note(kind: str) -> str:
    return f"The tool {kind[:40]!r} was left out, because kvtui does not provide it."
