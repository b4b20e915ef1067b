"""Schemas that llguidance would round, or that would end the process, through HTTP."""

import json
import random

import jsonschema
import pytest

from kvtui.chat import schemas
from kvtui.errors import UsageError
from tests.chats import template_for
from tests.server.test_protocol import HELLO, fetch

ID = 1234567890123456789


def formatted(schema):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_tool(schema, strict=True):
    parameters = {"type": "object", "properties": {"id": schema}, "required": ["id"]}
    tool = {"type": "function", "function": {"name": "f", "strict": strict, "parameters": parameters}}
    return HELLO | {"tools": [tool], "tool_choice": "required"}


def chain(length, link=lambda ref: {"type": "object", "properties": {"a": ref}}):
    links = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length - 1)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length - 1}": {"type": "null"}}}


def optional(count):
    return {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(count)}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def allows(scripted, text):
    """Whether the next request's answer can be this text."""
    allowed, template = scripted.next().allowed, scripted.config.template
    tokens = [*template.tokenizer.encode(text, add_special_tokens=False), min(template.end_tokens)]
    return all(allowed(tokens[:at])[token] for at, token in enumerate(tokens))


def test_a_number_that_would_be_rounded_is_a_400_that_names_it(serve):
    server = serve()
    for schema, number in [
        ({"enum": [1, ID]}, ID),
        ({"const": 2**53 + 1}, 2**53 + 1),
        ({"const": 2**63}, 2**63),
        ({"const": -(2**63)}, -(2**63)),
        ({"type": "integer", "maximum": -(2**63)}, -(2**63)),
        ({"const": {"deep": [-ID]}}, -ID),
        ({"const": 0.9999999999999999}, 0.9999999999999999),
        ({"anyOf": [{"type": "integer", "minimum": 2**53 + 1}]}, 2**53 + 1),
        ({"type": "integer", "exclusiveMinimum": 2**53}, 2**53),
        ({"type": "number", "minimum": ID}, ID),
        ({"properties": {"default": {"const": ID}}}, ID),
    ]:
        for body in (formatted(schema), with_tool(schema)):
            status, reply = fetch(server, body)
            assert status == 400 and f"number {number} " in reply["error"]["message"]


def test_other_numbers_are_enforced_exactly(serve, scripted):
    server = serve()
    for schema, valid, invalid in [
        ({"enum": [2**53, 0.1], "default": ID}, 2**53, 2**53 + 1),
        ({"const": 0.30000000000000004}, 0.30000000000000004, 0.3),
        ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 2**53 - 1, 2**53),
        ({"type": "integer", "minimum": 0, "maximum": 10**18}, 10**18 - 1, 10**18 + 1),
    ]:
        assert [fetch(server, formatted(schema))[0] for _ in range(2)] == [200, 200]
        assert allows(scripted, str(valid)) and not allows(scripted, str(invalid))


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_wide_bound_is_accepted_and_never_passed(serve, scripted, kind):
    server = serve()
    for bounds, valid, invalid in [
        ({"minimum": 0, "maximum": 2**64 - 1}, [0, ID, 9 * 10**18], [-1, 2**64]),
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, [-ID, ID], [-(2**63) - 1, 2**63]),
        ({"maximum": 10**18 - 1}, [-5, 10**17], [10**18]),
        ({"exclusiveMinimum": -(10**18), "exclusiveMaximum": 10**18}, [0, 10**17], [-(10**18), 10**18]),
        ({"minimum": -1.7e308, "maximum": 1.7e308}, [-ID, ID], [10**309]),
    ]:
        for text in [*valid, *invalid]:
            assert fetch(server, formatted({"type": kind} | bounds))[0] == 200
            assert allows(scripted, str(text)) == (text in valid)


def test_a_tool_that_is_not_strict_can_get_its_long_number(serve, scripted):
    assert fetch(serve(), with_tool({"type": "integer", "enum": [ID]}, strict=False))[0] == 200
    assert allows(scripted, f'<tool_call>\n{{"name": "f", "arguments": {{"id": {ID}}}}}\n</tool_call>')


@pytest.mark.parametrize(("schema", "number"), [({"type": "number"}, ID), ({"enum": [7, 2**53]}, 2**53)])
def test_a_number_in_a_call_of_tags_comes_back_as_written(serve, scripted, schema, number):
    scripted.config.template = template_for("qwen3_5_think")
    scripted.config.text_config.vocab_size = len(scripted.config.template.tokenizer)
    scripted.answer = f"<tool_call>\n<function=f>\n<parameter=id>\n{number}\n</parameter>\n</function>\n</tool_call>"
    (call,) = fetch(serve(), with_tool(schema))[1]["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"id": number}


def test_a_schema_at_a_limit_is_enforced_and_one_past_it_is_a_400_that_gives_it(serve, scripted):
    server = serve()
    for at_limit, text, past, words in [
        (chain(200), '{"a": {"a": {}}}', chain(1000), "limit of 200"),
        (optional(1000), '{"p0": 1, "p999": 2}', optional(3000), "3,000 optional properties, and the limit is 1,000"),
        (nested(100), "[[[]]]", nested(101), "limit of 100 levels"),
        ({"description": "a" * 4_000_000}, "1", {"description": "a" * 2**22}, "limit of 4 MiB"),
    ]:
        assert fetch(server, formatted(at_limit))[0] == 200 and allows(scripted, text)
        status, reply = fetch(server, formatted(past))
        assert status == 400 and words in reply["error"]["message"]


def test_a_crash_that_no_limit_foresees_is_a_400(serve):
    anchors = {f"d{at}": {"$anchor": f"a{at}", "items": {"$ref": f"#a{(at + 1) % 9000}"}} for at in range(9000)}
    status, reply = fetch(server := serve(), formatted({"$ref": "#a0", "$defs": anchors}))
    assert status == 400 and "limits of 10 s, 1,024 MiB" in reply["error"]["message"]
    assert fetch(server)[0] == 200


def random_schema(draw, depth=3):
    def inner():
        return random_schema(draw, depth - 1) if depth else {"type": draw.choice(["null", "boolean", "integer"])}

    size = draw.choice([2, 30, 190, 1500])
    number = draw.choice([0, 3, -1, 0.1, draw.random(), 1e300, 2**53 + 1, 2**63 - 1, -(2**63), 10**400])
    return draw.choice(
        [
            lambda: {"type": "object", "properties": {"a": inner(), "b": inner()}, "required": ["a"]},
            lambda: {"type": "array", "items": inner(), draw.choice(["minItems", "maxItems"]): number},
            lambda: {draw.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): [inner(), inner()]},
            lambda: {"type": "integer", draw.choice(["minimum", "exclusiveMaximum", "multipleOf"]): number},
            lambda: {"enum": [number, None]},
            lambda: {"type": "string", "pattern": "(" * size + "a" + "){1,2}" * size},
            lambda: {draw.choice(["type", "properties", "required", "enum", "$ref", "anyOf"]): draw.choice([1, [[]]])},
            lambda: {"$ref": "#"},
            lambda: optional(size),
            lambda: chain(size, lambda ref: {draw.choice(["allOf", "anyOf"]): [ref, {"items": ref}]}),
        ]
    )()


def test_a_random_schema_is_refused_or_kept_to(serve, scripted, monkeypatch):
    monkeypatch.setattr(schemas, "MAX_COMPILE_S", 2)
    server, template, statuses, answers = serve(), scripted.config.template, [], 0
    for seed in range(40):
        schema = random_schema(draw := random.Random(seed))
        statuses.append(fetch(server, formatted(schema))[0])
        if statuses[-1] == 200:
            allowed, tokens = scripted.next().allowed, []
            try:
                while len(tokens) < 40 and template.end_tokens.isdisjoint(tokens):
                    tokens.append(draw.choice(allowed(tokens).nonzero()[:, 0].tolist()))
            except UsageError:  # the engine makes a 400 of it
                continue
            if tokens[-1] in template.end_tokens and "$ref" not in json.dumps(schema):
                jsonschema.Draft202012Validator(schema).validate(json.loads(template.decode(tokens[:-1])))
                answers += 1
    assert set(statuses) == {200, 400} and answers > 3
