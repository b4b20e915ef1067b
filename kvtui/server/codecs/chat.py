"""OpenAI's chat completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvtui.server.codecs.fields import (
    INSTEAD,
    Part,
    converted,
    earlier_call,
    non_empty,
    not_text,
    refuse_unsupported,
    unsupported,
)
from kvtui.server.protocol import (
    MAX_MESSAGES,
    ApiError,
    Arguments,
    CallStart,
    Codec,
    Content,
    Delta,
    Ending,
    Json,
    Logprob,
    Options,
    Query,
    Reasoning,
    Stop,
    StopList,
    ToolName,
    effort_variables,
    new_id,
)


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
                texts.append(not_text(part.type, param, in_result=self.role == "tool"))
            elif (text := part.text if part.type == "text" else part.refusal) is None:
                raise ApiError(400, f"{param} has no {part.type}.", param=param)
            else:
                texts.append(text)
        return "\n".join(texts)

    def for_template(self, where: str) -> Json:
        for name in ("function_call", "audio"):
            if getattr(self, name):
                raise unsupported(f"{where}.{name}", f"{where}.{name}", INSTEAD.get(name, "Leave it out."))
        calls = [
            earlier_call(call.id or f"call_{number}", call.function.name, call.function.arguments)
            for number, call in enumerate(self.tool_calls or [])
        ]
        reasoning = self.reasoning_content or self.reasoning
        extras = non_empty(
            name=self.name, reasoning_content=reasoning, tool_calls=calls, tool_call_id=self.tool_call_id
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": self.text(where)} | extras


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
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAiRequest(Options, kw_only=True):
    """The fields that chat completions and raw completions share."""

    stream_options: StreamOptions | None = None
    stop: Stop | StopList | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def with_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class ChatRequest(OpenAiRequest):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    tools: list[dict[str, Any]] | None = None  # kept as given, since a template prints their keys in order
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def schema(self) -> dict[str, Any] | None:
        if not (form := self.response_format) or form.type == "text":
            return None
        schema = form.json_schema.schema if form.json_schema else form.schema
        if schema is None and form.type == "json_schema":
            raise ApiError(400, "response_format has no json_schema.schema. Give one.", param="response_format")
        return {"type": "object"} if schema is None else schema


def usage_of(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.new_tokens,
        "total_tokens": ending.prompt_tokens + ending.new_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
    }


class ChatCodec(Codec):
    def __init__(self, fields: Json, model: str) -> None:
        super().__init__(fields, model)
        self._head = {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion.chunk",
            "created": self.created,
            "model": model,
        }
        self._texts = {"content": "", "reasoning_content": ""}
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []

    def parse(self, fields: Json) -> Query:
        refuse_unsupported(fields)
        if fields.get("max_tokens") == -1:  # llama.cpp's "no limit"
            del fields["max_tokens"]
        request: ChatRequest = converted(fields, ChatRequest)
        converted(request.tools or [], list[Tool], "tools")
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "invalid_value", "top_logprobs")
        if request.add_generation_prompt is False and not request.continue_final_message:
            what = "add_generation_prompt other than true"
            raise unsupported("add_generation_prompt", what, "Leave it out, or add continue_final_message.")
        self._with_usage = request.with_usage
        query = Query(
            request,
            [message.for_template(f"messages[{number}]") for number, message in enumerate(request.messages)],
            continues=bool(request.continue_final_message),
            tools=request.tools or [],
            is_parallel=request.parallel_tool_calls is not False,
            schema=request.schema,
            variables=effort_variables(request.reasoning_effort),
            max_tokens=request.max_completion_tokens or request.max_tokens,
            stops=request.stops,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        )
        if isinstance(choice := request.tool_choice or "auto", str):
            query.choice = choice
        elif allowed := choice.allowed_tools:
            query.choice, query.only = allowed.mode, {tool.function.name for tool in allowed.tools}
        else:
            query.choice, query.is_parallel = "required", False
            query.only = {choice.function.name} if choice.function else set()
        return query

    def start(self, prompt_tokens: int) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def add(self, deltas: list[Delta]) -> list[Json]:
        fields: Json = {}
        logprobs = [delta.entry for delta in deltas if isinstance(delta, Logprob)]
        for delta in deltas:
            if isinstance(delta, Content | Reasoning):
                name = "content" if isinstance(delta, Content) else "reasoning_content"
                fields[name] = fields.get(name, "") + delta.text
                self._texts[name] += delta.text
            elif isinstance(delta, CallStart):
                call, function = {"id": new_id("call_"), "type": "function"}, {"name": delta.name, "arguments": ""}
                fields.setdefault("tool_calls", []).append(call | {"index": len(self._calls), "function": function})
                self._calls.append(call | {"function": dict(function)})
            elif isinstance(delta, Arguments):
                more = {"index": len(self._calls) - 1, "function": {"arguments": ""}}
                for each in (self._calls[-1], fields.setdefault("tool_calls", [more])[-1]):
                    each["function"]["arguments"] += delta.text
        self._logprobs += logprobs
        return [self._chunk(fields, logprobs)] if fields or logprobs else []

    def keep_alive(self) -> list[Json]:
        return [self._chunk({})]

    def end(self, ending: Ending) -> list[Json]:
        last = self._chunk({}, finish_reason=ending.finish_reason) | {"kvtui": ending.report}
        return [last, self._head | {"choices": [], "usage": usage_of(ending)}] if self._with_usage else [last]

    def _chunk(self, delta: Json, logprobs: list[Json] | None = None, finish_reason: str | None = None) -> Json:
        scores = {"content": logprobs, "refusal": None} if logprobs else None
        choice = {"index": 0, "delta": delta, "logprobs": scores, "finish_reason": finish_reason}
        return self._head | {"choices": [choice]} | ({"usage": None} if self._with_usage else {})

    def whole(self, ending: Ending) -> Json:
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None}
        choice = {
            "index": 0,
            "message": message | non_empty(**self._texts, tool_calls=self._calls),
            "logprobs": None if self.query.logprobs is None else {"content": self._logprobs, "refusal": None},
            "finish_reason": ending.finish_reason,
        }
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": usage_of(ending),
            "kvtui": ending.report,
        }
