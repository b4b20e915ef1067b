"""Reading answers as the templates themselves write them, and holding answers to a grammar."""

import json
import random

import jsonschema
import pytest

from kvtui.chat.grammar import Constraints, Grammars
from kvtui.chat.replies import Call, ReplyFormat, ReplyReader, Text
from kvtui.chat.template import ChatTemplate
from kvtui.errors import KvtuiError
from tests.chats import WEATHER, WRITE, called, said, template_for, tokenizer_for

TOOLS = [WEATHER, WRITE]
CALLS = [
    ("write", {"text": '    a = "é</tool_call>"\n\n  12', "lines": [1, 2]}),
    ("weather", {"city": "Oslo", "days": 3}),
]
SYNTAXES = ["json", "bare", "gpt_oss", "qwen2_5", "qwen3", "qwen3_5_think", "mistral_nemo", "mistral_small3_2"]


def read(template, answer, ending="", tools=TOOLS, is_whole=True):
    """Its reasoning, content and calls."""
    tokens = template.tokenizer.encode(answer, add_special_tokens=False) if isinstance(answer, str) else answer
    reader = ReplyReader(ReplyFormat(template), ending, tools)
    parts = [part for token in tokens for part in reader.add(token)] + reader.finish(is_whole)
    texts = [
        [part.text for part in parts if isinstance(part, Text) and part.kind == kind]
        for kind in ("reasoning_content", "content")
    ]
    return *map("".join, texts), [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, Call)]


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_read_back_as_the_template_wrote_them(name, tags):
    template, calls = template_for(name, tags=tags), CALLS[: 1 if name in ("bare", "gpt_oss") else 2]
    question = [said("user", "Go")]
    prompt = template.apply(question, enable_thinking=False)
    answer = said("assistant", "", tool_calls=[called(*call) for call in calls])
    written = template.apply([*question, answer], add_generation_prompt=False, enable_thinking=False)
    assert written.startswith(prompt)
    assert read(template, written.removeprefix(prompt).rstrip().removesuffix("<|call|>"), prompt) == ("", "", calls)


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize(
    ("name", "ending", "answer", "expected"),
    [
        ("json", "<think>\n", "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("json", "", "<think>\nHm.\n</think>\n\nYes.\n", ("Hm.", "Yes.\n", [])),
        ("json", "", " Write <think> and </think>.", ("", " Write <think> and </think>.", [])),
        (
            "json",
            "<think>\n",
            'A <tool_call>{"name": "f"}</tool_call></think>No.',
            ('A <tool_call>{"name": "f"}</tool_call>', "No.", []),
        ),
        ("json", "<think>\n", 'A <tool_call>{"name": "f"}</tool_call>', ("A ", "", [("f", {})])),
        ("json", "<think>\n", 'A <tool_call>{"name": "f"}</tool_call>\n</think>\n', ("A ", "", [("f", {})])),
        ("qwen3_coder", "", "So.\n<function=f>\n</function>\n</tool_call>", ("", "So.", [("f", {})])),
        ("qwen3_coder", "", "<function=f>\n</function>\n<function=g>\n</function>", ("", "", [("f", {}), ("g", {})])),
        ("gpt_oss", "", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        ("json", "", 'So.\n<tool_call>\n{"name": "f", "arguments": "{}"}\n</tool_call>\n', ("", "So.", [("f", {})])),
        ("bare", "", '{"name": 5}', ("", '{"name": 5}', [])),
        ("granite3_3", "", '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]', ("", "", [("f", {"a": 1})])),
        ("granite3_3", "", "<think>Hm.</think><response>Yes.</response>", ("Hm.", "Yes.", [])),
        (
            "gpt_oss",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            ("Hm.", "Yes.", []),
        ),
    ],
)
def test_reasoning_content_and_calls_are_told_apart(name, ending, answer, expected, tags):
    assert read(template_for(name, tags=tags), answer, ending) == expected


@pytest.mark.parametrize(
    ("name", "answer", "is_whole"),
    [
        ("json", "So.\n<tool_call>\n{name: f}\n</tool_call> Done.", True),
        ("json", '<tool_call>\n{"name": "f", "arguments": {"a": NaN}}\n</tool_call>', True),
        ("json", '<tool_call>\n{"name": "write", "arguments": {"text": "a', False),
        ("qwen3_5_think", "<tool_call>\n<function=write>\n<parameter=text>\nabc\n</parameter>\n<param", False),
    ],
)
def test_a_call_that_is_malformed_or_cut_off_comes_back_as_it_was_written(name, answer, is_whole):
    assert read(template_for(name), answer, is_whole=is_whole) == ("", answer, [])


@pytest.mark.parametrize("name", [*SYNTAXES, "qwen3_coder"])
def test_a_long_call_is_streamed_as_it_is_written(name):
    template, question = template_for(name), [said("user", "Go")]
    arguments = {"lines": [1, {"a": "}"}], "text": '  é = "}\\"\n</parameter\n\n' * 40}
    prompt, answer = (
        template.apply(question, enable_thinking=False),
        said("assistant", "", tool_calls=[called("write", arguments)]),
    )
    written = template.apply([*question, answer], add_generation_prompt=False, enable_thinking=False)
    tokens = template.tokenizer.encode(written.removeprefix(prompt).rstrip(), add_special_tokens=False)
    reader = ReplyReader(ReplyFormat(template), prompt, TOOLS, streams=True)
    early = [part for token in tokens[: len(tokens) // 2] for part in reader.add(token)]
    call, *pieces = (
        early + [part for token in tokens[len(tokens) // 2 :] for part in reader.add(token)] + reader.finish(True)
    )
    assert (call.name, len(early) > 100, pieces[-1].is_last) == ("write", True, True)
    assert json.loads(call.arguments + "".join(piece.text for piece in pieces)) == arguments


REFERRING = {
    "type": "object",
    "properties": {
        "unit": {"$ref": "#/$defs/Unit"},
        "place": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        "spare": {"allOf": [{"$ref": "#/$defs/Unit"}], "description": "Another"},
    },
    "required": ["unit", "place", "spare"],
    "$defs": {
        "Unit": {"type": "string", "enum": ["c", "12"]},
        "Place": {"type": "object", "properties": {"x": {"const": 1}}, "required": ["x"]},
    },
}
EXTENDING = {
    "$ref": "#/$defs/Place",
    "properties": {"y": {"const": 2}},
    "required": ["y"],
    "$defs": REFERRING["$defs"],
}


@pytest.mark.parametrize("schema", [REFERRING, EXTENDING])
def test_parameters_in_xml_get_their_types_through_references(schema):
    template, function = template_for("qwen3_coder"), {"name": "f", "parameters": schema, "strict": True}
    for seed in range(4):
        tokens = wander(template, Constraints(None, [function], True, False), seed)
        ((_, arguments),) = read(template, tokens, tools=[{"function": function}])[2]
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("name", ["json", "qwen3_coder"])
def test_a_held_call_takes_its_arguments_in_any_order(name):
    template, constraints = template_for(name), Constraints(None, [WEATHER["function"]], True, False)
    orders = {tuple(read(template, wander(template, constraints, seed))[2][0][1]) for seed in range(8)}
    assert orders == {("city", "days"), ("days", "city")}


def test_a_keyword_is_accepted_left_out_or_refused_with_its_place():
    template = template_for("json")
    grammars = Grammars(ReplyFormat(template), len(template.tokenizer))

    def hold(schema, strict=True):
        function = {"name": "f", "parameters": {"properties": {"a": schema}}, "strict": strict}
        return grammars.allowed(Constraints(None, [function], True, False), "")

    hold({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "string", "format": "binary"}})
    wander(template, Constraints(EXTENDING | {"type": "object", "maxProperties": 2}, [], False, True), 0, start='{"')
    for keyword, value in {
        "pattern": "^(?!-)a$",
        "uniqueItems": True,
        "oneOf": [{"minimum": 1}, {"maximum": 5}],
    }.items():
        hold({keyword: value}, strict=False)
        with pytest.raises(KvtuiError, match=f"{keyword} at #/properties/a"):
            hold({keyword: value})


def with_call_written_as(call):
    tokenizer = tokenizer_for("json")
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>", call
    )
    return ChatTemplate(tokenizer, set())


def test_a_form_that_only_shares_its_tags_with_a_known_one_is_not_taken_for_it():
    assert not ReplyFormat(with_call_written_as("<tool_call>{{ c.function.name }}<arg_key></tool_call>")).reads_calls


def test_gemma_4s_calls_are_read_and_its_channel_can_open_anywhere():
    template = with_call_written_as("<|tool_call>call:{{ c.function.name }}{}<tool_call|>{# <channel|> #}")
    template.tokenizer.chat_template = template.tokenizer.chat_template.replace("think>", "")
    answer = 'So.<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>a "b"<|"|>,days:3}<tool_call|>'
    assert read(template, answer) == ("Hm.", "So.", [("weather", {"city": 'a "b"', "days": 3})])


def test_a_tokenizers_own_response_template_is_followed():
    template = template_for("json")
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": {"open": "{{", "close": "!!", "content": "json"}}
    template.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields | {"content": {}}}
    answer = 'Hm.))Yes.{{{"name": "f", "arguments": {}}!!'
    assert read(template, answer, "user\n))assistant\n((") == ("Hm.", "Yes.", [("f", {})])
    assert read(template, "{{oops!!More.", "assistant\n") == ("", "oops!More.", [])


def wander(template, constraints, seed, ending="", start=""):
    """An answer of allowed tokens that are chosen at random."""
    allowed = Grammars(ReplyFormat(template), len(template.tokenizer)).allowed(constraints, ending)
    forced, tokens, draw = template.tokenizer.encode(start, add_special_tokens=False), [], random.Random(seed)
    while len(tokens) < 1000:
        choices = allowed(tokens).nonzero()[:, 0].tolist()
        token = forced[len(tokens)] if len(tokens) < len(forced) else draw.choice(choices)
        assert token in choices
        if token in template.end_tokens:
            return tokens
        tokens.append(token)
    pytest.fail("The answer does not end.")


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("name", [*SYNTAXES, "granite3_3"])
def test_a_required_call_is_valid_whatever_the_model_prefers(name, tags):
    template, constraints = template_for(name, tags=tags), Constraints(None, [WEATHER["function"]], True, True)
    ending = "" if name == "gpt_oss" else "</think>"
    for seed in range(3):
        start = "<|channel|>commentary" * (name == "gpt_oss")
        _, content, calls = read(template, wander(template, constraints, seed, ending, start), ending)
        assert (content, {name for name, _ in calls}) == ("", {"weather"})
        for _, arguments in calls:
            jsonschema.validate(arguments, WEATHER["function"]["parameters"])


@pytest.mark.parametrize("tags", [True, False])
def test_a_grammar_leaves_reasoning_and_text_before_a_strict_call_free(tags):
    template, schema = template_for("qwen3_5_think", tags=tags), WEATHER["function"]["parameters"]
    tokens = wander(template, Constraints(schema, [], False, True), 0, "<think>\n", "Not {JSON.\n</think>\n\n")
    reasoning, content, _ = read(template, tokens, "<think>\n")
    assert reasoning == "Not {JSON."
    jsonschema.validate(json.loads(content), schema)
    start = "So.\n<tool_call>\n<function=write>\n<parameter=text>\n  <b>\n</parameter>\n</"
    tokens = wander(template, Constraints(None, [WRITE["function"]], False, False), 0, "</think>", start)
    assert read(template, tokens) == ("", "So.", [("write", {"text": "  <b>"})])


def test_an_object_gets_only_the_properties_that_its_schema_lists_unless_it_allows_more():
    template, inner = template_for("json"), {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}

    def goes_on(each):
        schema = {"type": "array", "items": {"$ref": "#/$defs/each"}, "$defs": {"each": each}}
        allowed = Grammars(ReplyFormat(template), len(template.tokenizer)).allowed(
            Constraints(schema, [], False, True), ""
        )
        return bool(allowed(template.encode('[{"a": 1')[0])[template.encode(",")[0][0]])

    assert not goes_on(inner)
    assert goes_on(inner | {"additionalProperties": True})
    assert goes_on(inner | {"required": ["a", "b"]})
    assert goes_on({"allOf": [inner, {"properties": {"b": {}}}]})


@pytest.mark.parametrize("schema", [{"type": "array", "uniqueItems": True}, {"type": "text"}, {"$ref": "#/nowhere"}])
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(KvtuiError, match=r"cannot be enforced.*(uniqueItems|text|nowhere)"):
        wander(template_for("json"), Constraints(schema, [], False, True), 0)
