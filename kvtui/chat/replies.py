"""Parse a streamed answer into reasoning, content and tool calls.

transformers' response parser does the work. It follows the tokenizer's `response_template`, or one that is made here
from the markers in the chat template.
"""

import json
import re
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from kvtui.chat.schemas import referred
from kvtui.chat.template import ChatTemplate

NAME, ARGUMENTS = "\0name\0", "\0arguments\0"


class Text(NamedTuple):
    kind: Literal["content", "reasoning_content"]
    text: str


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallSyntax(NamedTuple):
    """How a family writes tool calls: `first`, then each `call` separated by `between`, then `last`."""

    sign: str  # a substring that identifies the family's chat template
    opening: str  # the text that begins a call
    field: dict[str, Any]  # the `tool_calls` field of a response template
    call: str
    between: str | None  # None where an answer holds one call at most
    first: str = ""
    last: str = ""
    closing: str = ""  # what the field's closing pattern matches


_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
XML_CALLS = CallSyntax(  # Qwen3.5
    "<function=",
    "<tool_call>",
    {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        # Only the line ends next to the tags are markup: a value may be indented code.
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        **_NAMED,
    },
    f"<tool_call>\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",
    "\n",
    closing="</function>\n</tool_call>",
)
_CALL_SYNTAXES = (
    XML_CALLS,
    CallSyntax(  # granite 4.0, Qwen2.5, Qwen3, SmolLM3
        "<tool_call>",
        "<tool_call>",
        {"open_pattern": r"\s*<tool_call>", "close_pattern": r"(?<=[}\n])</tool_call>", **_JSON},
        f"<tool_call>\n{_OBJECT}\n</tool_call>",
        "\n",
        closing="</tool_call>",
    ),
    CallSyntax(  # granite 3.3
        "<|tool_call|>",
        "<|tool_call|>",
        {"open_pattern": r"\s*<\|tool_call\|>", **_JSON},
        _OBJECT,
        ", ",
        "<|tool_call|>[",
        "]",
    ),
    CallSyntax(  # Mistral since Small 3.2
        "[ARGS]",
        "[TOOL_CALLS]",
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            **_JSON,
            **_NAMED,
        },
        f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}",
        "",
    ),
    CallSyntax(  # Mistral before Small 3.2
        "[TOOL_CALLS]",
        "[TOOL_CALLS]",
        {"open_pattern": r"\[TOOL_CALLS\]", **_JSON},
        _OBJECT,
        ", ",
        "[TOOL_CALLS][",
        "]",
    ),
    CallSyntax(  # gpt-oss
        "to=functions.",
        "<|channel|>commentary to=",
        {
            "open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)[\w <|>]*?<\|message\|>",
            **_JSON,
            **_NAMED,
        },
        f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}",
        None,
    ),
    CallSyntax(  # Llama 3
        '"parameters": ',
        '{"name": "',
        {"open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', **_JSON},
        f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        None,
    ),
)


def parameters_of(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each parameter's schema, with a plain `$ref` resolved."""
    properties, found = schema.get("properties"), {}
    for name, each in properties.items() if isinstance(properties, dict) else ():
        each = each if isinstance(each, dict) else {}
        target = referred(schema, each.get("$ref"))
        is_alias = isinstance(target, dict) and each.keys() <= {"$ref", "title", "description", "default"}
        found[name] = target if is_alias else each
    return found


def types_of(schema: dict[str, Any]) -> list[Any]:
    """Return the types that a schema allows, from `type`, a union or its values. A `$ref` counts as an object."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    implied = [_JSON_TYPES[type(each)] for each in values] if isinstance(values, list) else []
    named = schema.get("type", ["object"] if "$ref" in schema else list(dict.fromkeys(implied)))
    union = schema.get("anyOf") or schema.get("oneOf")
    inner = [types_of(each) for each in union if isinstance(each, dict)] if isinstance(union, list) else []
    return [*(named if isinstance(named, list) else [named]), *(name for each in inner for name in each)]


def _tool_for_parser(function: dict[str, Any]) -> dict[str, Any]:
    """Reduce a tool to its parameters' types. A number is tried as an integer first, as a double could round it."""
    properties = {}
    for name, each in parameters_of(function.get("parameters") or {}).items():
        types = types_of(each)
        properties[name] = {"type": ["integer"] * ("number" in types) + types, "nullable": each.get("nullable")}
    return {"type": "function", "function": {"name": function["name"], "parameters": {"properties": properties}}}


_REASONING_MARKERS = ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")


class ReplyFormat:
    """How one model marks the parts of an answer."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        source = str(template.tokenizer.chat_template)
        self.calls = next((syntax for syntax in _CALL_SYNTAXES if syntax.sign in source), None)
        self.reasoning: tuple[str, str] | None = None  # the opening and closing markers
        self.answer_opening = ""
        self._fields: dict[str, dict[str, Any]] = {"content": {}}
        if "<|channel|>analysis" in source:  # gpt-oss writes each part as a message of its own
            self.reasoning = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
            self.answer_opening = "<|channel|>final<|message|>"
            end = {"close": self.reasoning[1]}
            self._fields["reasoning_content"] = {"open": self.reasoning[0], **end}
            self._fields["answer"] = {"open": [self.answer_opening, "<|channel|>commentary<|message|>"], **end}
        elif markers := next((pair for pair in _REASONING_MARKERS if pair[1] in source), None):
            self.reasoning = markers
            opens, closes = map(re.escape, markers)
            # The marker counts only at the start. Later in an answer it is ordinary text.
            self._fields["reasoning_content"] = {
                "open_pattern": rf"\A\s*{opens}\s*",
                "close_pattern": rf"\s*{closes}\s*",
            }
            if "<response>" in source:  # granite 3.3
                self._fields["answer"] = {"open": "<response>", "close": "</response>"}
        self.own: dict[str, Any] | None = getattr(template.tokenizer, "response_template", None)
        markup = str([self.own, self._fields, self.calls]).replace("\\", "")
        added = template.tokenizer.added_tokens_decoder
        self.silent_tokens = {token for token, each in added.items() if each.special and each.content not in markup}

    @property
    def reads_calls(self) -> bool:
        return bool(self.calls or (self.own and "tool_calls" in self.own["fields"]))

    def opens_reasoning(self, ending: str) -> bool:
        """Whether a prompt with this ending has already opened a reasoning block."""
        return self.reasoning is not None and ending.rstrip().endswith(self.reasoning[0])

    def may_reason(self, ending: str, thinking: bool) -> bool:
        if self.reasoning is None or ending.rstrip().endswith(self.reasoning[1]):
            return False
        return thinking or self.template.always_thinks or self.opens_reasoning(ending)

    def parser(self, ending: str, tools: list[dict[str, Any]]) -> Any:
        tools = [_tool_for_parser(tool["function"]) for tool in tools]
        if self.own:
            return ResponseParser(self.own, prefix=ending, tools=tools)
        fields = self._fields | ({"tool_calls": self.calls.field} if tools and self.calls else {})
        begun = self.reasoning[0] if self.reasoning and self.opens_reasoning(ending) else ""
        return ResponseParser({"start_anchor": "\0", "fields": fields}, prefix=begun, tools=tools)


class ReplyReader:
    """Turns tokens into text and tool calls. A call is emitted whole, or as content if it is cut off or malformed."""

    def __init__(self, form: ReplyFormat, ending: str, tools: list[dict[str, Any]]) -> None:
        self._form, self._tools = form, tools
        self._parser = form.parser(ending, tools)
        self._piece = form.template.piecewise_decoder(special=True)
        self._undecoded: list[int] = []  # tokens that end inside a character
        self._written: list[str] = []
        self._call = ""  # the text so far of the call that is being written
        self._after_call = False

    def add(self, token: int) -> list[Text | Call]:
        if token in self._form.silent_tokens:
            return []
        if not (text := self._piece(token)):
            self._undecoded.append(token)
            return []
        self._undecoded.clear()
        return self._feed(text)

    def finish(self, is_whole: bool) -> list[Text | Call]:
        """Return the remaining parts. `is_whole` says that the model ended the answer itself."""
        parts = self._feed(self._form.template.decode(self._undecoded)) if self._undecoded else []
        closing = self._form.calls.closing if self._form.calls else ""
        is_closed = bool(closing) and "".join(self._written).endswith(closing)
        try:
            return parts + self._parts(self._parser.finalize()[1], is_whole or is_closed, is_closed)
        except (ValueError, KeyError):
            return parts + [Text("content", self._call)] * bool(self._call)

    def _feed(self, text: str) -> list[Text | Call]:
        self._written.append(text)
        try:
            return self._parts(self._parser.feed(text), is_whole=True, is_closed=True)
        except (ValueError, KeyError):  # a tokenizer's own response template raises on a malformed call
            self._parser, text, self._call = self._form.parser("", self._tools), self._call + text, ""
            return [Text("content", text)]

    def _parts(self, events: list[dict[str, Any]], is_whole: bool, is_closed: bool) -> list[Text | Call]:
        parts: list[Text | Call] = []
        for event in events:
            field, text = event["field"], event.get("text", "")
            if field == "tool_calls":
                self._call += text
                if event["type"] == "region_close":
                    calls = _calls(event["value"]) if is_whole and self._tools else []
                    parts += calls or [Text("content", self._raw_call(is_closed))]
                    self._call, self._after_call = "", bool(calls)
            elif field in ("reasoning_content", "reasoning", "thinking"):
                parts += [Text("reasoning_content", text)] * bool(text)
            elif text := text.lstrip() if self._after_call else text:
                self._after_call = False
                parts.append(Text("content", text))
        return parts

    def _raw_call(self, is_closed: bool) -> str:
        """Return the current call's raw text, with the markers that the parser removed."""
        if self._form.own or not (syntax := self._form.calls):
            return self._call
        openings = [found[0] for found in re.finditer(syntax.field["open_pattern"], "".join(self._written))]
        return "".join(openings[-1:]) + self._call + syntax.closing * is_closed


def _calls(value: Any) -> list[Call]:
    """Convert the parser's value to calls. Returns none if any of them is malformed."""
    calls = []
    for each in value if isinstance(value, list) else [value]:
        if isinstance(each, dict) and isinstance(each.get("function"), dict):
            each = each["function"]
        if not isinstance(each, dict) or not isinstance(each.get("name"), str):
            return []
        arguments = each.get("arguments", each.get("parameters", {}))
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        except ValueError:  # this includes NaN and lone surrogates, which Python accepts and JSON does not
            return []
        if not isinstance(arguments, dict):
            return []
        calls.append(Call(each["name"], written))
    return calls
