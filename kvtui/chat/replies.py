"""Parse a streamed answer into reasoning, content and tool calls.

transformers' response parser does the work. It follows the tokenizer's `response_template`, or one that is made here
from the markers in the chat template.
"""

import json
import re
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from kvtui.chat.arguments import JsonArguments, XmlArguments, parameter_types, typed
from kvtui.chat.render import PROBE_CALL
from kvtui.chat.template import ChatTemplate

NAME, ARGUMENTS = "\0name\0", "\0arguments\0"


class Text(NamedTuple):
    kind: Literal["content", "reasoning_content"]
    text: str


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object, or its beginning
    is_whole: bool = True


class MoreArguments(NamedTuple):
    """The next piece of a call that was not whole."""

    text: str
    is_last: bool


Part = Text | Call | MoreArguments


class CallSyntax(NamedTuple):
    """How a family writes tool calls: `first`, then each `call` separated by `between`, then `last`."""

    sign: str  # a pattern that matches a call as the family's chat template writes it
    opening: str  # the text that begins a call
    field: dict[str, Any]  # the `tool_calls` field of a response template
    call: str  # empty where the arguments are neither JSON nor XML, so that they cannot be enforced or streamed
    between: str | None  # None where an answer holds one call at most
    first: str = ""
    last: str = ""
    closing: str = ""  # what the field's closing pattern matches


# A shorter call is held until it is whole, so that a malformed one can still become content.
_STREAMED_FROM = 256  # characters
_CALL_HEAD = re.compile(r'[\s\[]*\{\s*"name":\s*"([\w.-]+)",\s*"(?:arguments|parameters)":\s*(?=\{)')
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
XML_CALLS = CallSyntax(  # Qwen3.5
    r"<tool_call>\s*<function=",
    "<tool_call>",
    {
        "open_pattern": r"\s*(?:<tool_call>\s*)?<function=(?P<name>[^>\n]+)>",  # Qwen3-Coder often omits the outer tag
        "close_pattern": r"</function>(?:\s*</tool_call>|(?=\s*<(?:function=|tool_call>))|\s*\Z"
        r"|(?<=</parameter>\s*</function>)(?=\s*[^\s<]))",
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
        r'<tool_call>\s*\{\s*"name"',
        "<tool_call>",
        {"open_pattern": r"\s*<tool_call>", "close_pattern": r"(?<=[}\n])</tool_call>", **_JSON},
        f"<tool_call>\n{_OBJECT}\n</tool_call>",
        "\n",
        closing="</tool_call>",
    ),
    CallSyntax(  # granite 3.3
        r"<\|tool_call\|>",
        "<|tool_call|>",
        {"open_pattern": r"\s*<\|tool_call\|>", **_JSON},
        _OBJECT,
        ", ",
        "<|tool_call|>[",
        "]",
    ),
    CallSyntax(  # Mistral since Small 3.2
        r"\[ARGS\]",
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
        r"\[TOOL_CALLS\]",
        "[TOOL_CALLS]",
        {"open_pattern": r"\[TOOL_CALLS\]", **_JSON},
        _OBJECT,
        ", ",
        "[TOOL_CALLS][",
        "]",
    ),
    CallSyntax(  # gpt-oss
        r" to=functions\.",
        "<|channel|>commentary to=",
        {
            "open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[\w.-]+)[\w <|>]*?<\|message\|>",
            **_JSON,
            **_NAMED,
        },
        f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}",
        None,
    ),
    CallSyntax(  # Gemma 4
        r"<\|tool_call>call:",
        "<|tool_call>",
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)(?=\{)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"allow_non_json": True, "unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_NAMED,
        },
        "",
        "",
        closing="<tool_call|>",
    ),
    CallSyntax(  # Llama 3
        r'\{"name": "\w+", "parameters": ',
        '{"name": "',
        {"open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"(?:name|type)")', **_JSON},
        f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        None,
    ),
)


def _tool_for_parser(function: dict[str, Any]) -> dict[str, Any]:
    """Reduce a tool to its parameters' types. A number is tried as an integer first, as a double could round it."""
    kinds = parameter_types(function.get("parameters") or {})
    properties = {name: {"type": ["integer"] * ("number" in types) + types} for name, types in kinds.items()}
    return {"type": "function", "function": {"name": function["name"], "parameters": {"properties": properties}}}


_REASONING_MARKERS = ("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")


def _written_call(template: ChatTemplate) -> str | None:
    """A chat with a call, as the template writes it. Its source would mislead, as many families share some markers."""
    try:
        text = template.apply([{"role": "user", "content": "a"}, PROBE_CALL], add_generation_prompt=False)
    except Exception:  # a template is a program, and can fail in any way
        return None
    return text if "probe_call" in text else None


class ReplyFormat:
    """How one model marks the parts of an answer."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        source = str(template.tokenizer.chat_template)
        written = _written_call(template) or source  # granite 3.3's only describes a call
        self.calls = next((syntax for syntax in _CALL_SYNTAXES if re.search(syntax.sign, written)), None)
        self.reasoning: tuple[str, str] | None = None  # the opening and closing markers
        self.answer_opening = ""
        self._fields: dict[str, dict[str, Any]] = {"content": {}}
        if "<|channel|>analysis" in source:  # gpt-oss writes each part as a message of its own
            self.reasoning = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
            self.answer_opening = "<|channel|>final<|message|>"
            end = {"close": self.reasoning[1]}
            self._fields["reasoning_content"] = {"open": self.reasoning[0], **end}
            self._fields["answer"] = {
                "open_pattern": r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>",
                **end,
            }
        elif markers := next((pair for pair in _REASONING_MARKERS if pair[1] in source), None):
            self.reasoning = markers
            opens, closes = map(re.escape, markers)
            # `<think>` counts only at the start, and is ordinary text later. Gemma 4 can open its channel anywhere.
            start = r"\A\s*" if markers[1] != "<channel|>" else r"(?:\A\s*)?"
            self._fields["reasoning_content"] = {
                "open_pattern": rf"{start}{opens}\s*",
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
        tools = [] if self.calls is XML_CALLS else tools  # whose values get their types as they are streamed
        return ResponseParser({"start_anchor": "\0", "fields": fields}, prefix=begun, tools=tools)


class RawReader:
    """Turns tokens into text, with no markers read. It first takes the prompt's end, which decides a leading space."""

    def __init__(self, template: ChatTemplate, prompt: list[int]) -> None:
        self._piece = template.piecewise_decoder(special=True)
        for token in prompt[-4:]:
            self._piece(token)

    def add(self, token: int) -> list[Part]:
        return [Text("content", self._piece(token))]

    def finish(self, is_whole: bool) -> list[Part]:
        return []


class ReplyReader:
    """Turns tokens into text and tool calls. A call that is cut off or malformed becomes content.

    If it `streams`, a long call comes in pieces as it is written, and so stays a call whatever follows.
    """

    def __init__(self, form: ReplyFormat, ending: str, tools: list[dict[str, Any]], streams: bool = False) -> None:
        self._form, self._tools, self._streams = form, tools, streams
        self._syntax = None if form.own or not tools else form.calls
        self._types = {
            tool["function"]["name"]: parameter_types(tool["function"].get("parameters") or {}) for tool in tools
        }
        self._parser = form.parser(ending, tools)
        self._piece = form.template.piecewise_decoder(special=True)
        self._undecoded: list[int] = []  # tokens that end inside a character
        self._written: list[str] = []
        self._call = ""  # the text so far of the call that is being written
        self._arguments: JsonArguments | XmlArguments | None = None  # of that call, once it is being streamed
        self._after_call = False
        self._held = ""  # reasoning from where a call begins in it

    def add(self, token: int) -> list[Part]:
        if token in self._form.silent_tokens:
            return []
        if not (text := self._piece(token)):
            self._undecoded.append(token)
            return []
        self._undecoded.clear()
        return self._feed(text)

    def finish(self, is_whole: bool) -> list[Part]:
        """Return the remaining parts. `is_whole` says that the model ended the answer itself."""
        parts = self._feed(self._form.template.decode(self._undecoded)) if self._undecoded else []
        closing = self._form.calls.closing if self._form.calls else ""
        is_closed = bool(closing) and "".join(self._written).endswith(closing)
        try:
            parts += self._parts(self._parser.finalize()[1], is_whole or is_closed, is_closed)
        except (ValueError, KeyError):
            parts += [Text("content", self._call)] * bool(self._call)
        return parts + (self._calls_in_reasoning() if is_whole and self._held else self._release())

    def _feed(self, text: str) -> list[Part]:
        self._written.append(text)
        try:
            return self._parts(self._parser.feed(text), is_whole=True, is_closed=True)
        except (ValueError, KeyError):  # a tokenizer's own response template raises on a malformed call
            self._parser, text, self._call = self._form.parser("", self._tools), self._call + text, ""
            return [Text("content", text)]

    def _parts(self, events: list[dict[str, Any]], is_whole: bool, is_closed: bool) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            field, text = event["field"], event.get("text", "")
            if field == "tool_calls":
                parts += [*self._release(), *self._add_to_call(text)]
                if event["type"] == "region_close":
                    parts += self._close_call(event["value"], is_whole, is_closed)
            elif field in ("reasoning_content", "reasoning", "thinking"):
                parts += self._reason(text)
            elif text := text.lstrip() if self._after_call else text:
                self._after_call = False
                parts += [*self._release(), Text("content", text)]
        return parts

    def _reason(self, text: str) -> list[Part]:
        """Hold back a call in the reasoning. It is a draft if an answer follows, and otherwise it is the answer."""
        text, opening = self._held + text, self._syntax.opening if self._syntax and self._syntax.closing else ""
        start = text.find(opening) if opening else len(text)
        if start < 0:
            start = next(
                at for at in range(max(len(text) - len(opening), 0), len(text) + 1) if opening.startswith(text[at:])
            )
        self._held = text[start:]
        return [Text("reasoning_content", text[:start])] if start else []

    def _release(self) -> list[Part]:
        held, self._held = self._held, ""
        return [Text("reasoning_content", held)] if held else []

    def _calls_in_reasoning(self) -> list[Part]:
        reader = ReplyReader(self._form, "", self._tools)
        parts = reader._feed(self._held) + reader.finish(is_whole=True)
        if not parts or not isinstance(parts[-1], Call):
            return self._release()
        return [Text("reasoning_content", part.text) if isinstance(part, Text) else part for part in parts]

    def _add_to_call(self, text: str) -> list[Part]:
        self._call += text
        if self._arguments:
            return [MoreArguments(self._arguments.add(text), is_last=False)]
        is_due = len(self._call) - len(text) <= _STREAMED_FROM < len(self._call)
        if not (self._streams and self._syntax and self._syntax.call and is_due):
            return []
        if "transform" in self._syntax.field:  # the name is in the opening
            name, text = self._openings()[-1]["name"], self._call.lstrip()
        elif head := _CALL_HEAD.match(self._call):
            name, text = head[1], self._call[head.end() :]
        else:
            return []
        if name not in self._types or not text.startswith("<" if self._syntax is XML_CALLS else "{"):
            return []
        self._arguments = XmlArguments(self._types[name]) if self._syntax is XML_CALLS else JsonArguments()
        return [Call(name, self._arguments.add(text), is_whole=False)]

    def _close_call(self, value: Any, is_whole: bool, is_closed: bool) -> list[Part]:
        if self._syntax is XML_CALLS:
            function, types = value["function"], self._types.get(value["function"]["name"], {})
            function["arguments"] = {
                name: typed(text, types.get(name, [])) for name, text in function["arguments"].items()
            }
        parts: list[Part] = [*_calls(value)] if is_whole and self._tools else []
        if self._arguments:
            parts[:1] = [MoreArguments(self._arguments.close() if is_whole else "", is_last=is_whole)]
        self._after_call, self._arguments = bool(parts), None
        parts, self._call = parts or [Text("content", self._raw_call(is_closed))], ""
        return parts

    def _openings(self) -> list[re.Match[str]]:
        """Those before the current call's text."""
        assert self._syntax is not None
        written = "".join(self._written)
        return list(re.finditer(self._syntax.field["open_pattern"], written[: written.rfind(self._call) + 16]))

    def _raw_call(self, is_closed: bool) -> str:
        """Return the current call's raw text, with the markers that the parser removed."""
        if not self._syntax:
            return self._call
        return "".join(found[0] for found in self._openings()[-1:]) + self._call + self._syntax.closing * is_closed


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
