"""Constrained decoding: llguidance masks the next token so that an answer follows a JSON schema or calls a tool."""

import functools
import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtui.chat.arguments import alternatives, parameters_of, types_of
from kvtui.chat.replies import ARGUMENTS, NAME, XML_CALLS, ReplyFormat
from kvtui.chat.schemas import PARSER_LIMITS, checked, has_open_objects, places_of, require_compiles, require_size
from kvtui.errors import KvtuiError, UsageError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Allowed = Callable[[list[int]], Tensor]  # the answer's tokens so far -> bool [vocabulary]

# JSON is spaced as chat templates write it. If whitespace is free, a small model can emit it until the token limit.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_ORDER = 64  # parameters: llguidance keeps one bit for each that has been written
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "description", "title", "$schema"}


class Constraints(NamedTuple):
    """The constraints that a request puts on its answer."""

    schema: dict[str, Any] | None  # the JSON schema of the content
    functions: list[dict[str, Any]]  # the functions that the answer may call
    must_call: bool
    parallel: bool
    thinking: bool = False  # whether it may open a reasoning block


def beginning_with(tokens: list[int], vocabulary: int) -> Allowed:
    """Return a mask that makes an answer begin with these tokens, and then leaves it free."""
    ids, free = torch.arange(vocabulary), torch.ones(vocabulary, dtype=torch.bool)
    return lambda answer: ids == tokens[len(answer)] if len(answer) < len(tokens) else free


class Grammars:
    def __init__(self, form: ReplyFormat, vocabulary: int) -> None:
        self._form, self._vocabulary = form, vocabulary
        added = form.template.tokenizer.added_tokens_decoder
        self._added = {token: each.content for token, each in added.items()}
        self._markup = {
            each.content: token for token, each in added.items() if re.fullmatch(r"[<\[].+[>\]]", each.content)
        }

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        """llguidance's tokenizer. Building it takes a second, so that waits until a request needs it."""
        from llguidance import LLTokenizer

        template = self._form.template
        size = max(self._vocabulary, len(template.tokenizer))
        try:
            return LLTokenizer(template.tokenizer.backend_tokenizer.to_str(), size, sorted(template.end_tokens))
        except ValueError as error:
            raise KvtuiError(f"llguidance cannot read this model's tokenizer: {error}. Serve another model.") from error

    def token_bytes(self) -> Callable[[int], bytes]:
        """Return a function that gives a token's raw bytes, which may be part of a character."""
        decode = self._tokenizer.decode_bytes
        return lambda token: self._added[token].encode() if token in self._added else decode([token])

    def without_calls(self) -> Allowed | None:
        """Return a mask that forbids tool calls, or None if no single token begins a call."""
        if not self._form.calls or (token := self._markup.get(self._form.calls.opening)) is None:
            return None
        mask = torch.arange(self._vocabulary) != token
        return lambda _: mask

    def allowed(self, constraints: Constraints, ending: str) -> Allowed:
        """Return the mask for an answer to a prompt that ends with `ending`. Reasoning is not constrained."""
        from llguidance import LLMatcher, LLParserLimits

        lark = _Lark(self._form, self._markup)
        grammar = lark.of(constraints, ending)
        if lark.schemas:
            require_compiles(f"start: {' | '.join(lark.schemas)}")
        limits = LLParserLimits(**PARSER_LIMITS, precompute_large_lexemes=True, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        consumed = 0

        def allowed(answer: list[int]) -> Tensor:
            nonlocal consumed
            if answer[consumed:]:
                matcher.consume_tokens(answer[consumed:])
            consumed = len(answer)
            bias = matcher.compute_logit_bias()
            if matcher.is_error():
                reason = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().splitlines()[0]).rstrip(".")
                if "oneOf" in reason:
                    strict = [each.get("parameters") for each in constraints.functions if each.get("strict")]
                    places = [place for each in (constraints.schema, *strict) for place in places_of("oneOf", each)]
                    raise UsageError(
                        f"oneOf at {' or '.join(places[:5])} cannot be enforced, "
                        "because a value could fit two of its choices. Use anyOf."
                    )
                if "too many expressions" in reason:
                    reason = f"one token takes more than the limit of {limits.step_lexer_fuel:,} steps of the lexer"
                raise UsageError(f"The schema cannot be enforced: {reason[:300]}. Simplify it.")
            return torch.from_numpy(np.frombuffer(bias, np.uint8)[: self._vocabulary] != 0)

        allowed([])  # this reports a faulty schema before the request runs
        return allowed


class _Lark:
    """Builds one request's grammar in llguidance's Lark syntax."""

    def __init__(self, form: ReplyFormat, markup: dict[str, int]) -> None:
        self._form, self._markup = form, markup
        self._rules, self._size = ["TEXT: /(?s:.*)/"], 0
        self.schemas: list[str] = []  # the bodies of the rules that are JSON

    def of(self, constraints: Constraints, ending: str) -> str:
        form, reasoning = self._form, ""
        if form.reasoning and form.may_reason(ending, constraints.thinking):
            opens, closes = form.reasoning
            reasoning = f"{self._until(closes)} /\\n{{1,2}}/?"
            reasoning = reasoning if form.opens_reasoning(ending) else f"({self._literal(opens)} {reasoning})?"
        content = "TEXT" if constraints.schema is None else self._json(checked(constraints.schema, lenient=False))
        answers = [] if constraints.must_call else [f"{self._literal(form.answer_opening)} {content}"]
        if constraints.functions:
            answers.append(
                self._calls(constraints, after_text=not constraints.must_call and constraints.schema is None)
            )
        return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *self._rules])

    def _calls(self, constraints: Constraints, after_text: bool) -> str:
        if not (syntax := self._form.calls) or not syntax.call:
            raise KvtuiError("This model's tool calls cannot be enforced. Leave out tool_choice and strict.")
        arguments = [self._arguments(function) for function in constraints.functions]

        def call(pattern: str) -> str:
            before, after = pattern.split(ARGUMENTS)
            head, tail = before.split(NAME)
            each = (
                f"{json.dumps(function['name'])} {self._literal(tail)} {rule}"
                for function, rule in zip(constraints.functions, arguments, strict=True)
            )
            return self._rule(f"{self._literal(head)} ({' | '.join(each)}) {self._literal(after)}")

        first = syntax.first + syntax.call
        if after_text and not self._form.answer_opening:
            calls = f"{self._until(syntax.opening)} {call(first.removeprefix(syntax.opening))}"
        else:
            calls = call(first)
        if constraints.parallel and syntax.between is not None:
            calls += f" {call(syntax.between + syntax.call)}*"
        return f"{calls} {self._literal(syntax.last)}"

    def _arguments(self, function: dict[str, Any]) -> str:
        schema = {"type": "object"} | (function.get("parameters") or {})
        if not any(map(schema.get, ("properties", "patternProperties", "$ref", "anyOf", "oneOf", "allOf"))):
            schema = {"additionalProperties": False} | schema
        lenient = not function.get("strict")
        try:
            schema = checked(schema, lenient)
        except UsageError as error:
            raise UsageError(f"{function['name']}: {error}") from error
        if not isinstance(schema.get("properties", {}), dict) or not isinstance(schema.get("required", []), list):
            raise KvtuiError(f"The parameters of {function['name']} are not a JSON schema. Correct them.")
        properties, required = parameters_of(schema)
        if self._form.calls is XML_CALLS:
            members = {name: self._element(schema, name, each, lenient) for name, each in properties.items()}
            if len(members) <= _ANY_ORDER:
                return self._any_order(members, required, "") if members else ""
            return " ".join(f"({member}){'' if name in required else '?'}" for name, member in members.items())
        is_plain = (
            schema.keys() <= _PLAIN_OBJECT and not schema.get("additionalProperties") and required <= properties.keys()
        )
        is_plain &= all(isinstance(each, dict) for each in properties.values()) and '"$ref"' not in json.dumps(schema)
        if not is_plain or not 1 < len(properties) <= _ANY_ORDER:
            return self._json(schema, lenient)  # which keeps the schema's order
        members = {
            name: f"{json.dumps(json.dumps(name, ensure_ascii=False) + ': ')} {self._json(each, lenient)}"
            for name, each in properties.items()
        }
        return f'"{{" {self._any_order(members, required, ", ")} "}}"'

    def _element(self, root: dict[str, Any], name: str, schema: Any, lenient: bool) -> str:
        """One parameter in XML, where strings are written without quotes."""
        end, types = "\n</parameter>\n", types_of(root, schema)
        leaves = [
            each
            for each in alternatives(root, schema, ("anyOf", "oneOf", "allOf"))
            if each.keys() & {"type", "enum", "const"}
        ]
        listed = [
            [each["const"]] if "const" in each else [None] if each.get("type") == "null" else each.get("enum")
            for each in leaves
        ]
        if "string" in types and all(isinstance(each, list) and each for each in listed):
            words = [one if isinstance(one, str) else json.dumps(one) for each in listed for one in each or ()]
            value = f"({' | '.join(json.dumps(word + end) for word in words)})"
        elif "string" in types or not types:
            value = self._rule(f"TEXT {json.dumps(end)}", "[lazy]")
        else:
            shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
            value = f"{self._json(schema | shared, lenient)} {json.dumps(end)}"
        opening = json.dumps(f"<parameter={name}>\n")
        return f"{opening} {value}"

    def _any_order(self, members: dict[str, str], required: set[str], separator: str) -> str:
        """Each member at most once, and all the required ones. The rule's parameter has a bit for each."""
        bodies = [self._rule(members[name]) for name in sorted(members, key=lambda name: name not in required)]
        rule, count = f"rule{len(self._rules)}", len(required & members.keys())
        lead = json.dumps(separator) if separator else ""
        more = [f"{lead} {body} {rule}::set_bit({bit}) %if bit_clear({bit})" for bit, body in enumerate(bodies)]
        end = f'"" %if is_ones([0:{count}])' if count else '""'
        self._rules.append(f"{rule}::_: {' | '.join([end, *more])}")
        first = " | ".join(f"{body} {rule}::{1 << bit:#x}" for bit, body in enumerate(bodies))
        return self._rule(first) + ("" if count else "?")

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
        if not has_open_objects(schema):
            schema = _forbid_extra_properties(schema)
        self.schemas.append(body := f"%json {json.dumps(schema | {'x-guidance': options})}")
        self._size += len(body)
        require_size(self._size)
        return self._rule(body)

    def _pieces(self, text: str) -> list[str]:
        names = [re.escape(name) for name in self._markup if name in text]
        return [piece for piece in (re.split(f"({'|'.join(names)})", text) if names else [text]) if piece]

    def _literal(self, text: str) -> str:
        pieces = self._pieces(text)
        return " ".join(f"<[{self._markup[each]}]>" if each in self._markup else json.dumps(each) for each in pieces)

    def _until(self, marker: str) -> str:
        """Return a rule that matches any text up to and including the marker."""
        if self._pieces(marker)[0] in self._markup:
            return f"TEXT {self._literal(marker)}"
        return self._rule(f"TEXT {json.dumps(marker)}", "[lazy]")


def _forbid_extra_properties(schema: Any) -> Any:
    """Forbid unlisted properties in objects that list some. Otherwise a small model invents more until the limit."""
    if not isinstance(schema, dict):
        return schema
    schema, properties = dict(schema), schema.get("properties")
    for name in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(name), dict):
            schema[name] = {key: _forbid_extra_properties(each) for key, each in schema[name].items()}
    if "items" in schema:
        schema["items"] = _forbid_extra_properties(schema["items"])
    if isinstance(schema.get("anyOf"), list) and not schema.keys() & {"properties", "required"}:
        schema["anyOf"] = [_forbid_extra_properties(each) for each in schema["anyOf"]]
    required, may_need_more = schema.get("required", []), schema.keys() & {"anyOf", "$ref", "minProperties"}
    if properties and isinstance(properties, dict) and isinstance(required, list) and not may_need_more:
        schema.setdefault("additionalProperties", any(str(name) not in properties for name in required))
    return schema
