"""Anthropic's Messages API."""

import itertools
import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvtui.server.codecs.fields import (
    converted,
    earlier_call,
    function_tool,
    hosted_tool_note,
    non_empty,
    not_text,
    refuse_unsupported,
    unsupported,
)
from kvtui.server.protocol import (
    KEEP_REASONING,
    MAX_MESSAGES,
    ApiError,
    Arguments,
    Begun,
    CallStart,
    Codec,
    Content,
    Delta,
    Ending,
    Json,
    Options,
    Overflow,
    Query,
    Reasoning,
    StopList,
    ToolName,
    new_id,
)

# Claude Code changes this line with each request, so nothing after it would ever be found in the cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n?", re.MULTILINE)
_STOP_REASONS = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "calls": "tool_use",
    "length": "max_tokens",
    "window": "model_context_window_exceeded",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# A chat that began at Anthropic can hold these. The search results are encrypted, so there is nothing to read.
_HOSTED_BLOCKS = ("server_tool_use", "web_search_tool_result")
_SIGNATURE = "kvtui"  # it proves nothing, but some clients drop reasoning that has none


class Source(Struct):
    type: str
    data: str = ""


class Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json | str | None = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: Any = None
    is_error: bool | None = None
    source: Source | str | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(Struct):
    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None


class MessagesRequest(Options):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Block] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_sequences: StopList | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the beta's place for it
    mcp_servers: list[Any] | None = None


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content or []


def _text(block: Block, where: str, in_result: bool = False) -> str:
    if block.type == "text":
        return block.text
    if block.type == "document" and isinstance(block.source, Source) and block.source.type == "text":
        return block.source.data
    if block.type == "tool_reference":
        return f"The tool {block.tool_name} is available."
    return not_text(block.type, where, in_result)


def _result(block: Block, where: str) -> Json:
    parts = _blocks(converted(block.content, str | list[Block] | None, f"{where}.content"))
    text = "\n".join(_text(part, where, in_result=True) for part in parts)
    return {"role": "tool", "content": f"Error: {text}" if block.is_error else text, "tool_call_id": block.tool_use_id}


def _for_template(role: str, content: str | list[Block] | None, where: str) -> list[Json]:
    """Each tool's result becomes a message of its own, before the rest."""
    results, texts, reasoning, calls = [], [], [], []
    for number, block in enumerate(_blocks(content)):
        if block.type == "tool_result" and role == "user":
            results.append(_result(block, f"{where}[{number}]"))
        elif block.type == "tool_use" and role == "assistant":
            calls.append(earlier_call(block.id, block.name, block.input))
        elif block.type in ("thinking", "redacted_thinking"):
            reasoning.append(block.thinking)
        elif block.type not in _HOSTED_BLOCKS:
            text = _text(block, f"{where}[{number}]")
            texts.append(_BILLING_LINE.sub("", text) if role == "system" else text)
    message = {"role": role, "content": "\n".join(filter(None, texts))}
    if not message["content"] and (results or role == "system"):
        return results
    return [*results, message | non_empty(reasoning_content="".join(reasoning), tool_calls=calls)]


def _joined(answers: list[Json]) -> Json:
    """Neighbouring messages of the assistant are one turn, as at Anthropic. Some clients send one for each block."""
    reasoning = "".join(each.get("reasoning_content", "") for each in answers)
    calls = [call for each in answers for call in each.get("tool_calls", [])]
    message = {"role": "assistant", "content": "\n".join(each["content"] for each in answers if each["content"])}
    return message | non_empty(reasoning_content=reasoning, tool_calls=calls)


class MessagesCodec(Codec):
    names_events = True

    def __init__(self, fields: Json, model: str) -> None:
        super().__init__(fields, model)
        self._id, self._prompt_tokens = new_id("msg_"), 0
        self._blocks: list[Json] = []
        self._has_started, self._arguments = False, ""

    def parse(self, fields: Json) -> Query:
        refuse_unsupported(fields)
        request: MessagesRequest = converted(fields, MessagesRequest)
        if request.mcp_servers:
            raise unsupported("mcp_servers", "mcp_servers", "Connect to them from the client, and send their tools.")
        query = Query(request, _for_template("system", request.system, "system"), max_tokens=request.max_tokens)
        for role, turn in itertools.groupby(enumerate(request.messages), lambda each: each[1].role):
            added = [each for n, given in turn for each in _for_template(role, given.content, f"messages[{n}].content")]
            query.messages += [_joined(added)] if role == "assistant" else added
        query.continues, query.stops = request.messages[-1].role == "assistant", request.stop_sequences or []
        for number, tool in enumerate(request.tools or []):
            if tool.type and tool.type != "custom":
                query.notes.append(hosted_tool_note(tool.type))
            elif not tool.name:
                raise ApiError(400, f"tools[{number}] has no name.", "invalid_value", f"tools[{number}].name")
            else:
                query.tools.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        if choice := request.tool_choice:
            query.choice = "none" if choice.type == "none" else "auto" if choice.type == "auto" else "required"
            query.only = {choice.name} if choice.type == "tool" else None
            query.is_parallel = not (choice.disable_parallel_tool_use or query.only)
        config = request.output_config or OutputConfig()
        if form := config.format or request.output_format:
            query.schema, query.schema_param = form.schema, "output_config.format"
        query.variables = KEEP_REASONING | ({"reasoning_effort": config.effort} if config.effort else {})
        if thinking := request.thinking:
            query.variables["enable_thinking"] = thinking.type != "disabled"
            if thinking.budget_tokens is not None:
                request.thinking_budget_tokens = thinking.budget_tokens
        return query

    def start(self, prompt_tokens: int) -> list[Json]:
        self._prompt_tokens = prompt_tokens
        return []

    def _started(self, cached: int) -> list[Json]:
        """Send `message_start` once: when the cached tokens are known, or else with the first keep-alive."""
        if self._has_started:
            return []
        self._has_started = True
        return [{"type": "message_start", "message": self._message([], _usage(self._prompt_tokens, cached, 0))}]

    def add(self, deltas: list[Delta]) -> list[Json]:
        events = self._started(next((each.cached_tokens for each in deltas if isinstance(each, Begun)), 0))
        for delta in deltas:
            if isinstance(delta, Content | Reasoning):
                kind = "text" if isinstance(delta, Content) else "thinking"
                if not self._blocks or self._blocks[-1]["type"] != kind:
                    events += self._open({"type": kind, kind: ""} | ({} if kind == "text" else {"signature": ""}))
                self._blocks[-1][kind] += delta.text
                events.append(self._delta({"type": f"{kind}_delta", kind: delta.text}))
            elif isinstance(delta, CallStart):
                events += self._open({"type": "tool_use", "id": new_id("toolu_"), "name": delta.name, "input": {}})
            elif isinstance(delta, Arguments):
                self._arguments += delta.text
                events.append(self._delta({"type": "input_json_delta", "partial_json": delta.text}))
        return events

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _open(self, block: Json) -> list[Json]:
        events = [*self._close(), {"type": "content_block_start", "index": len(self._blocks), "content_block": block}]
        self._blocks.append(dict(block))
        return events

    def _close(self) -> list[Json]:
        if not self._blocks:
            return []
        block, events = self._blocks[-1], []
        if block["type"] == "thinking":
            block["signature"] = _SIGNATURE
            events.append(self._delta({"type": "signature_delta", "signature": _SIGNATURE}))
        elif block["type"] == "tool_use":
            with suppress(ValueError):  # only a streamed call can be cut off, and its client has the pieces
                block["input"] = json.loads(self._arguments)
            self._arguments = ""
        return [*events, {"type": "content_block_stop", "index": len(self._blocks) - 1}]

    def keep_alive(self) -> list[Json]:
        return [*self._started(0), {"type": "ping"}]

    def end(self, ending: Ending) -> list[Json]:
        events, whole = [*self._started(ending.cached_tokens), *self._close()], self.whole(ending)
        stop = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        last = {"type": "message_delta", "delta": stop, "usage": whole["usage"], "kvtui": ending.report}
        return [*events, last, {"type": "message_stop"}]

    def whole(self, ending: Ending) -> Json:
        message = self._message(self._blocks, _usage(ending.prompt_tokens, ending.cached_tokens, ending.new_tokens))
        return message | {
            "stop_reason": _STOP_REASONS[ending.reason],
            "stop_sequence": ending.stop,
            "kvtui": ending.report,
        }

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    @staticmethod
    def error_body(error: ApiError) -> Json:
        message = str(error)
        if isinstance(error, Overflow):
            message = f"prompt is too long: {error.tokens} tokens > {error.window - 1} maximum. {message}"
        elif error.param and error.param not in message:
            message = f"{error.param}: {message}"
        return {
            "type": "error",
            "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
        }


def _usage(prompt: int, cached: int, new: int) -> Json:
    """A client adds up the three kinds of input to get the prompt's length."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": new,
    }
