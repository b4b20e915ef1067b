"""OpenAI's chat request and error formats, and their validation."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from kvtui.errors import KvtuiError
from kvtui.messages import Settings
from kvtui.retrieval.registry import parse_spec

MAX_MESSAGES, MAX_STOPS, MAX_STOP_LENGTH = 32_768, 64, 1024
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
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
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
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
_INSTEAD = {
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


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def _unsupported(param: str, what: str, way_out: str = "Leave it out.") -> ApiError:
    return ApiError(400, f"{what} is not supported. {way_out}", "unsupported_parameter", param)


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # some clients' name for it
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    def text(self, where: str) -> str:
        if not isinstance(self.content, list):
            if self.content is None and self.role != "assistant":
                raise ApiError(400, f"{where} has no content. Give a string or text parts.", param=f"{where}.content")
            return self.content or self.refusal or ""
        texts = []
        for number, part in enumerate(self.content):
            param = f"{where}.content[{number}]"
            if part.type not in ("text", "refusal"):
                raise _unsupported(param, f"A content part of type {part.type[:40]}", "Send text only.")
            if (text := part.text if part.type == "text" else part.refusal) is None:
                raise ApiError(400, f"{param} has no {part.type}.", param=param)
            texts.append(text)
        return "\n".join(texts)

    def for_template(self, where: str) -> dict[str, Any]:
        for name in ("function_call", "audio"):
            if getattr(self, name):
                raise _unsupported(f"{where}.{name}", f"{where}.{name}", _INSTEAD.get(name, "Leave it out."))
        calls = [
            {
                "id": call.id or f"call_{number}",
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _arguments(
                        call.function.arguments, f"{where}.tool_calls[{number}].function.arguments"
                    ),
                },
            }
            for number, call in enumerate(self.tool_calls or [])
        ]
        extras = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.text(where)} | {name: value for name, value in extras.items() if value}


def _arguments(given: str | dict[str, Any] | None, param: str) -> dict[str, Any]:
    """Decode a call's arguments, which the protocol sends as a string and templates take as an object."""
    if not isinstance(given, str):
        return given or {}
    try:
        return msgspec.json.decode(given.strip() or "{}", type=dict[str, Any] | None) or {}
    except msgspec.MsgspecError as error:
        raise ApiError(400, f"{param} is not a JSON object: {error}.", param=param) from error


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it


class Named(Struct):
    name: str


class NamedTool(Struct):
    function: Named


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"]
    function: Named | None = None
    allowed_tools: AllowedTools | None = None


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"\A[\w.-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class StreamOptions(Struct):
    include_usage: bool | None = None


class Extension(Struct, forbid_unknown_fields=True):
    retriever: Annotated[str, Meta(max_length=100)] | None = None
    tolerance: float | None = None
    sources: bool | None = None
    draft: Annotated[str, Meta(max_length=100)] | None = None
    draft_tokens: int | None = None


Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class ChatRequest(Struct):
    """A chat completion request. Its `model` is ignored, as the one loaded model always answers."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's name; -1 leaves it to the server
    reasoning_budget_tokens: Annotated[int, Meta(ge=-1)] | None = None  # llama.cpp's two
    thinking_budget_tokens: Annotated[int, Meta(ge=-1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None  # vLLM's name for it
    repeat_last_n: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    tools: list[dict[str, Any]] | None = None  # kept as given, since a template prints their keys in order
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    kvtui: Extension | None = None

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]

    @property
    def is_parallel(self) -> bool:
        """Whether the answer may hold several calls. A tool_choice that names a function asks for one."""
        is_named = isinstance(self.tool_choice, ToolChoice) and self.tool_choice.type == "function"
        return self.parallel_tool_calls is not False and not is_named

    @property
    def schema(self) -> dict[str, Any] | None:
        if not (form := self.response_format) or form.type == "text":
            return None
        schema = form.json_schema.schema if form.json_schema else form.schema
        if schema is None and form.type == "json_schema":
            raise ApiError(400, "response_format has no json_schema.schema. Give one.", param="response_format")
        return {"type": "object"} if schema is None else schema

    @property
    def variables(self) -> dict[str, Any]:
        """The variables for the chat template."""
        effort, variables = self.reasoning_effort, self.chat_template_kwargs or {}
        if effort is None:
            return variables
        return (
            {"enable_thinking": effort != "none"}
            | ({} if effort == "none" else {"reasoning_effort": effort})
            | variables
        )

    def choice(self) -> tuple[Literal["none", "auto", "required"], list[dict[str, Any]]]:
        """Return whether the answer may or must call a function, and the functions that it may call."""
        functions = [tool["function"] for tool in self.tools or []]
        choice, mode = self.tool_choice or "auto", "required"
        if isinstance(choice, str):
            if choice == "required" and not functions:
                raise ApiError(400, "tool_choice is required, but there are no tools. Give some.", param="tool_choice")
            return ("none", []) if choice == "none" or not functions else (choice, functions)
        names = {choice.function.name} if choice.function else set()
        if choice.allowed_tools:
            mode, names = choice.allowed_tools.mode, {tool.function.name for tool in choice.allowed_tools.tools}
        if not names or not names <= {function["name"] for function in functions}:
            raise ApiError(400, "tool_choice must name functions that are among the tools.", param="tool_choice")
        return "auto" if mode == "auto" else "required", [
            function for function in functions if function["name"] in names
        ]

    def settings(self, defaults: Settings) -> Settings:
        """Return the server's default settings with this request's choices applied."""
        repeat = "repeat_penalty" if self.repetition_penalty is None else "repetition_penalty"
        budgets = self.thinking_token_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens
        chosen: list[tuple[str, str, Any]] = [
            *(
                (name, name, getattr(self, name))
                for name in ("temperature", "min_p", "presence_penalty", "frequency_penalty")
            ),
            ("top_k", "top_k", 0 if self.top_k == -1 else self.top_k),  # -1 is vLLM's "off"
            ("top_p", "top_p", 1e-9 if self.top_p == 0 else self.top_p),  # the likeliest token alone
            (repeat, "repeat_penalty", getattr(self, repeat)),
            ("seed", "seed", self.seed and self.seed % 2**63),
            ("max_tokens", "max_new_tokens", self.max_completion_tokens or self.max_tokens),
            ("thinking_token_budget", "thinking_budget", next((n for n in budgets if n not in (None, -1)), None)),
            ("kvtui.retriever", "retriever", self.kvtui and self.kvtui.retriever),
            ("kvtui.tolerance", "tolerance", self.kvtui and self.kvtui.tolerance),
            ("kvtui.draft", "draft", self.kvtui and self.kvtui.draft),
            ("kvtui.draft_tokens", "draft_tokens", self.kvtui and self.kvtui.draft_tokens),
        ]
        for param, name, value in chosen:
            try:
                if value is not None:
                    defaults = replace(defaults, **{name: str(parse_spec(value)) if name == "retriever" else value})
            except KvtuiError as error:
                raise ApiError(400, f"{param}: {error}", "invalid_value", param) from error
        return defaults


def parse_request(body: bytes) -> ChatRequest:
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"The body is not a JSON object in UTF-8: {error}.", "invalid_json") from error
    for name, harmless in _UNSUPPORTED.items():
        if fields.get(name) not in (None, *harmless):
            is_scalar = harmless and isinstance(harmless[0], int)
            what = f"{name} other than {msgspec.json.encode(harmless[0]).decode()}" if is_scalar else name
            raise _unsupported(name, what, _INSTEAD.get(name, "Leave it out."))
    if fields.get("max_tokens") == -1:  # llama.cpp's "no limit"
        del fields["max_tokens"]
    request = _converted(fields, ChatRequest, "")
    _converted(request.tools or [], list[Tool], "tools")
    repeats = {request.repeat_penalty, request.repetition_penalty} - {None, 1}
    if request.repeat_last_n not in (None, -1) and (repeats or request.presence_penalty or request.frequency_penalty):
        raise _unsupported("repeat_last_n", "repeat_last_n", "Leave it out: penalties count the whole answer.")
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", "invalid_value", "top_logprobs")
    return request


def _converted(value: Any, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fault, _, place = str(error).partition(" - at `$")
        field = re.search(r"(?:required|unknown) field `([^`]{1,100})`", fault)
        param = f"{name}{place.rstrip('`')}{f'.{field[1]}' if field else ''}".lstrip(".")
        raise ApiError(400, f"{param}: {fault[:200]}.", "invalid_value", param) from error
