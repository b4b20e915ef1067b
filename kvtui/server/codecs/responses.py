"""OpenAI's Responses API. No response is kept, so each request carries its whole conversation."""

import copy
import itertools
import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvtui.server.codecs.fields import (
    Part,
    converted,
    earlier_call,
    function_tool,
    hosted_tool_note,
    not_text,
    refuse_unsupported,
    unsupported,
)
from kvtui.server.protocol import (
    KEEP_REASONING,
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
    ToolName,
    effort_variables,
    new_id,
)

_STATELESS = "This server keeps no responses, so send the whole conversation in input."
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# For each type of item: the start of its id, and the name that its text's events have.
_ITEMS = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
}


class Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | None = None
    tools: list[Json] | None = None


class Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class Tool(Struct):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Grammar | None = None
    tools: list[Json] = []


class ToolChoice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "required"
    tools: "list[ToolChoice]" = []


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


class TextConfig(Struct):
    format: Format | None = None


class ReasoningConfig(Struct):
    effort: str | None = None


class ResponsesRequest(Options):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    truncation: Literal["disabled"] | None = None


def _text(content: str | list[Part] | None, where: str, in_result: bool = False) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(
        part.text or part.refusal or ""
        if part.type.endswith("text") or part.type == "refusal"
        else not_text(part.type, f"{where}[{number}]", in_result)
        for number, part in enumerate(content)
    )


def _flat_name(namespace: str | None, name: str | None) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name or ""


def _add_item(messages: list[Json], item: Item, where: str) -> None:
    """The items of one answer, which are its reasoning, its text and its calls, become one message."""

    def answer(*closed_by: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, closed_by)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    if item.type == "message":
        text = _text(item.content, f"{where}.content")
        if item.role is None:
            raise ApiError(400, f"{where} has no role.", "invalid_value", f"{where}.role")
        if item.role == "assistant":
            answer()["content"] += text
        else:
            messages.append({"role": "user" if item.role == "user" else "system", "content": text})
    elif item.type == "reasoning":
        if text := _text(item.content or item.summary, f"{where}.content"):
            answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
    elif item.type in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.type == "function_call" else {"input": item.input or ""}
        call = earlier_call(item.call_id or "", _flat_name(item.namespace, item.name), arguments)
        answer().setdefault("tool_calls", []).append(call)
    elif item.type in ("function_call_output", "custom_tool_call_output"):
        text = _text(item.output, f"{where}.output", in_result=True)
        messages.append({"role": "tool", "content": text, "tool_call_id": item.call_id or ""})
    elif item.type not in ("additional_tools", "web_search_call"):  # another server's search left nothing to read
        way_out = _STATELESS if item.type == "item_reference" else "Leave it out."
        raise unsupported(where, f"An item of type {item.type[:40]}", way_out)


class ResponsesCodec(Codec):
    names_events = True

    def __init__(self, fields: Json, model: str) -> None:
        self._calls: dict[str, Json] = {}  # for each tool's flat name, the fields of its calls
        super().__init__(fields, model)
        self._id, self._numbers = new_id("resp_"), itertools.count()
        defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
        echoed = (*defaults, "instructions", "max_output_tokens", "temperature", "top_p", "text", "reasoning")
        self._echo = defaults | {name: fields[name] for name in echoed if fields.get(name) is not None}
        self._output: list[Json] = []
        self._item: Json | None = None  # the one that is being written, with its text and log-probabilities so far
        self._text = ""
        self._logprobs: list[Json] = []

    def parse(self, fields: Json) -> Query:
        refuse_unsupported(fields)
        for name in ("previous_response_id", "conversation", "background", "prompt"):
            if fields.get(name):
                raise unsupported(name, name, _STATELESS)
        request: ResponsesRequest = converted(fields, ResponsesRequest)
        items = [Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
        query = Query(
            request, max_tokens=request.max_output_tokens, is_parallel=request.parallel_tool_calls is not False
        )
        query.messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
        self._add_tools(query, request.tools or [], "tools")
        for number, item in enumerate(items):
            _add_item(query.messages, item, f"input[{number}]")
            self._add_tools(query, item.tools or [], f"input[{number}].tools")
        if isinstance(choice := request.tool_choice or "auto", str):
            query.choice = choice
        else:
            query.choice = choice.mode
            query.only = {_flat_name(each.namespace, each.name) for each in choice.tools or [choice] if each.name}
            query.is_parallel &= bool(choice.tools)
        if (form := request.text and request.text.format) and form.type != "text":
            if form.schema is None and form.type == "json_schema":
                raise ApiError(400, "text.format has no schema. Give one.", param="text.format")
            query.schema, query.schema_param = {"type": "object"} if form.schema is None else form.schema, "text.format"
        query.variables = KEEP_REASONING | effort_variables(request.reasoning.effort if request.reasoning else None)
        if request.top_logprobs or "message.output_text.logprobs" in (request.include or []):
            query.logprobs = request.top_logprobs or 0
        return query

    def _add_tools(self, query: Query, tools: list[Json], where: str, namespace: str | None = None) -> None:
        for number, given in enumerate(tools):
            if (kind := given.get("type")) not in ("function", "custom", "namespace"):
                query.notes.append(hosted_tool_note(str(kind)))
                continue
            tool: Tool = converted(given, Tool, f"{where}[{number}]")
            if kind == "namespace":
                self._add_tools(query, tool.tools, f"{where}[{number}].tools", tool.name)
                continue
            if (name := _flat_name(namespace, tool.name)) in self._calls:
                raise ApiError(
                    400, f"Two tools have the name {name}. Rename one.", "invalid_value", f"{where}[{number}]"
                )
            call = {"type": "function_call" if kind == "function" else "custom_tool_call", "name": tool.name}
            self._calls[name] = call | ({"namespace": namespace} if namespace else {})
            description, parameters = tool.description or "", tool.parameters
            if kind == "custom":  # it takes free text, and templates know only functions
                parameters = _CUSTOM_PARAMETERS
                if tool.format and tool.format.definition:
                    description += f"\nThe input follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
            query.tools.append(function_tool(name, description, parameters, tool.strict))

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        assert self._item is not None
        place = {"content_index": 0} if "content" in self._item else {}
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **place, **fields)

    def _response(self, status: str) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self.created, "model": self.model, "store": False}
        state = {"status": status, "output": list(self._output), "error": None, "incomplete_details": None}
        return head | self._echo | state | {"usage": None}

    def start(self, prompt_tokens: int) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.keep_alive()]

    def keep_alive(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def add(self, deltas: list[Delta]) -> list[Json]:
        events, logprobs = list[Json](), [delta.entry for delta in deltas if isinstance(delta, Logprob)]
        for delta in deltas:
            if isinstance(delta, CallStart):
                call = self._calls.get(delta.name, {"type": "function_call", "name": delta.name})
                field = "arguments" if call["type"] == "function_call" else "input"
                events += self._open(call | {"call_id": new_id("call_"), field: ""})
            elif isinstance(delta, Content | Reasoning):
                item: Json = (
                    {"type": "message", "role": "assistant"}
                    if isinstance(delta, Content)
                    else {"type": "reasoning", "summary": []}
                )
                if not self._item or self._item["type"] != item["type"]:
                    events += [
                        *self._open(item | {"content": []}),
                        self._item_event("content_part.added", part=self._part()),
                    ]
            if isinstance(delta, Content | Reasoning | Arguments) and self._item:
                self._text += delta.text
                if (kind := self._item["type"]) == "message":
                    self._logprobs += logprobs
                    events.append(self._item_event("output_text.delta", delta=delta.text, logprobs=logprobs))
                    logprobs = []
                elif kind != "custom_tool_call":  # whose input is known once its JSON is whole
                    events.append(self._item_event(f"{_ITEMS[kind][1]}.delta", delta=delta.text))
        if self._item and self._item["type"] == "message":
            self._logprobs += logprobs
        return events

    def _part(self) -> Json:
        if self._item and self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": list(self._logprobs)}

    def _open(self, item: Json) -> list[Json]:
        events = self._close("completed")
        self._item = item | {"id": new_id(_ITEMS[item["type"]][0]), "status": "in_progress"}
        return [
            *events,
            self._event("output_item.added", output_index=len(self._output), item=copy.deepcopy(self._item)),
        ]

    def _close(self, status: str) -> list[Json]:
        if not (item := self._item):
            return []
        name = _ITEMS[item["type"]][1]
        if item["type"] == "function_call":
            item["arguments"] = self._text
            events = [self._item_event(f"{name}.done", arguments=self._text, name=item["name"])]
        elif item["type"] == "custom_tool_call":
            item["input"] = text = _custom_input(self._text)
            events = [self._item_event(f"{name}.delta", delta=text), self._item_event(f"{name}.done", input=text)]
        else:
            item["content"] = [part := self._part()]
            scores = {"logprobs": self._logprobs} if item["type"] == "message" else {}
            events = [
                self._item_event(f"{name}.done", text=self._text, **scores),
                self._item_event("content_part.done", part=part),
            ]
        item["status"] = status
        events.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        self._item, self._text, self._logprobs = None, "", []
        return events

    def end(self, ending: Ending) -> list[Json]:
        status = "incomplete" if ending.is_cut else "completed"
        return [*self._close(status), self._event(status, response=self.whole(ending))]

    def whole(self, ending: Ending) -> Json:
        usage = {
            "input_tokens": ending.prompt_tokens,
            "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": ending.new_tokens,
            "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
            "total_tokens": ending.prompt_tokens + ending.new_tokens,
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if ending.is_cut else {}
        return self._response("completed") | cut | {"usage": usage, "kvtui": ending.report}

    def fail(self, error: ApiError) -> list[Json]:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return [self._event("failed", response=self._response("failed") | {"error": cause})]


def _custom_input(arguments: str) -> str:
    """The one string in a custom tool's call. If the model wrote something else, the tool gets that as it is."""
    try:
        (text,) = json.loads(arguments).values()
    except ValueError:
        return arguments
    return text if isinstance(text, str) else arguments
