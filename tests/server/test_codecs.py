"""The Messages, Responses and completions APIs through their makers' clients, with a scripted scheduler."""

import json

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvtui.engine.request import Failed
from kvtui.errors import UsageError
from kvtui.messages import Secret
from kvtui.server import app, reply
from kvtui.server.access import Access
from tests.chats import WEATHER, WRITE, called, said
from tests.server.test_protocol import CALL, HELLO, fetch, send

ASK = HELLO | {"max_tokens": 900}
BOTH = HELLO | {"input": "Hi", "tokens": [5]}
ROUTES = ["/v1/messages", "/v1/responses", "/v1/completions", "/v1/messages/count_tokens", "/tokenize", "/detokenize"]
FUNCTION = WEATHER["function"]
TOOL = {"name": "weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
OSLO = {"city": "Oslo", "days": 2}
NOTE = "[The tool returned content of type %s, which this model cannot read.]"


def chat_prompt(server, scripted, messages, **fields):
    server.client.chat.completions.create(model="any", messages=messages, **fields)
    return scripted.prompt()


def agent_chat(kind):
    """In the chat API, whose prompts are checked against the template's own."""
    return [
        said("system", "Rules"),
        said("user", "Hi"),
        said("assistant", "So.", reasoning_content="Hm", tool_calls=[called("weather", json.dumps(OSLO))]),
        said("tool", f"Rain\n{NOTE % kind}", tool_call_id="abcdefghi"),
        said("system", "Later"),
        said("user", "And?"),
    ]


def test_messages_become_the_same_prompt_as_a_chat_whatever_the_billing_line(serve, scripted):
    server, image = serve(), {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Rain"}, image]}
    answer = [
        {"type": "thinking", "thinking": "Hm", "signature": "any"},
        {"type": "text", "text": "So."},
        {"type": "tool_use", "id": "a", "name": "weather", "input": OSLO},
    ]
    messages = [said("user", "Hi"), said("assistant", answer), said("user", [result]), *agent_chat("")[-2:]]
    expected = chat_prompt(server, scripted, agent_chat("image"), tools=[WEATHER])
    for number in range(2):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={number};", "Rules")]
        tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
        fields = {"model": "any", "system": system, "messages": messages, "tools": tools}
        usage = server.anthropic.messages.create(**fields, max_tokens=9).usage
        assert scripted.prompt() == expected
    assert server.anthropic.messages.count_tokens(**fields).input_tokens == usage.input_tokens + 3
    assert usage.cache_read_input_tokens == 3
    assert sum("'web_search_20250305' was left out" in line for line in server.lines) == 1
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].*image"):
        server.anthropic.messages.create(**ASK | {"messages": [said("user", [image])]})


def test_neighbouring_answers_are_one_turn_and_an_earlier_hosted_search_is_left_out(serve, scripted):
    server, call = serve(), {"type": "tool_use", "id": "a", "name": "weather", "input": OSLO}
    search = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
    ]
    blocks = [{"type": "thinking", "thinking": "Hm", "signature": "any"}, {"type": "text", "text": "So."}, call, call]
    result = said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "Rain"}])
    prompts = set()
    for answers in ([blocks], [[block] for block in blocks], [search + blocks]):
        messages = [said("user", "Hi"), *(said("assistant", each) for each in answers), result]
        server.anthropic.messages.create(**ASK | {"messages": messages}, tools=[TOOL])
        prompts.add(scripted.prompt())
    assert len(prompts) == 1


def test_adaptive_thinking_keeps_a_budget_that_is_given_beside_it(serve, scripted):
    serve().anthropic.messages.create(**ASK, thinking={"type": "adaptive"}, extra_body={"thinking_budget_tokens": 7})
    assert scripted.next().settings.thinking_budget == 7


def test_a_message_is_the_same_streamed_or_not(serve, scripted):
    messages, scripted.answer = serve().anthropic.messages, f"Hm.</think>So.\n{CALL % 'Oslo'}\n{CALL % 'Lima'}"
    fields = ASK | {"tools": [TOOL], "thinking": {"type": "enabled", "budget_tokens": 50}}
    with messages.stream(**fields) as stream:
        events = [event for event in stream if event.type.startswith(("message", "content_block_st"))]
        streamed = stream.get_final_message()
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert [event.type for event in events] == ["message_start", *blocks, "message_delta", "message_stop"]
    for message in (streamed, messages.create(**fields)):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "So.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("weather", OSLO), ("weather", OSLO | {"city": "Lima"})]
    assert scripted.next().settings.thinking_budget == 50


def test_a_last_assistant_message_is_continued_up_to_a_stop_sequence(serve, scripted):
    server, scripted.answer, chat = serve(), "iter. And", [said("user", "Hi"), said("assistant", "Jup")]
    message = server.anthropic.messages.create(**ASK | {"messages": chat}, stop_sequences=["x", "."])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("iter", "stop_sequence", ".")
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    expected = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nJup"
    assert scripted.prompt() == chat_prompt(server, scripted, chat, extra_body=extra) == expected


def test_anthropics_client_gets_its_own_errors_and_key_header(serve):
    client = serve(key=Secret("sesame")).anthropic
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client.messages.create(**ASK)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")
    client, long = client.with_options(api_key="sesame"), {"messages": [said("user", "a" * 2500)]}
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 2519 tokens > 1999 maximum"):
        client.messages.create(**ASK | long)
    assert client.messages.count_tokens(model="any", **long).input_tokens == 2519
    assert [(model.id, model.max_input_tokens) for model in client.models.list()] == [("scripted/model", 1999)]


def test_items_become_the_same_prompt_as_a_chat(serve, scripted):
    server, output = serve(), [{"type": "input_text", "text": "Rain"}, {"type": "input_image", "image_url": "data:,"}]
    items = [
        said("user", [{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        said("assistant", [{"type": "output_text", "text": "So."}], type="message"),
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": json.dumps(OSLO)},
        {"type": "function_call_output", "call_id": "a", "output": output},
        said("developer", "Later"),
        said("user", "And?"),
    ]
    tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
    server.client.responses.create(model="any", instructions="Rules", input=items, tools=tools)
    assert scripted.prompt() == chat_prompt(server, scripted, agent_chat("input_image"), tools=[WEATHER])
    with pytest.raises(openai.BadRequestError, match=r"previous_response_id .* keeps no responses"):
        server.client.responses.create(model="any", input="Hi", previous_response_id="resp_1")


def test_a_response_is_the_same_streamed_or_not_and_can_be_sent_back(serve, scripted):
    patch = '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    scripted.answer = f"Hm.</think>So.\n{(CALL % 'Oslo').replace('weather', 'mcp__weather')}\n{patch}"
    space = {"type": "namespace", "name": "mcp", "description": "", "tools": [{"type": "function", **FUNCTION}]}
    fields = {"model": "any", "tools": [space, {"type": "custom", "name": "patch"}], "reasoning": {"effort": "low"}}
    responses = serve().client.responses
    with responses.stream(input="Hi", **fields) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == f"Hm.So.{json.dumps(OSLO)}a\nb"
    for response in (streamed, responses.create(input="Hi", **fields)):
        reasoning, _, call, custom = response.output
        assert (reasoning.content[0].text, response.output_text, response.status) == ("Hm.", "So.", "completed")
        assert (call.namespace, call.name, json.loads(call.arguments)) == ("mcp", "weather", OSLO)
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
        assert response.usage.input_tokens_details.cached_tokens == 3
    responses.create(input=[said("user", "Hi"), *response.output], **fields)
    prompt = [scripted.prompt() for _ in range(3)][-1]
    assert '"mcp__weather", "arguments": {"city"' in prompt and '{"input": "a\\nb"}' in prompt


def test_each_api_holds_an_answer_to_its_schema(serve, scripted):
    server, form = serve(), {"type": "json_schema", "schema": {"type": "array"}}
    server.client.responses.create(model="any", input="Hi", text={"format": form | {"name": "list"}})
    server.anthropic.messages.create(**ASK, output_config={"format": form})
    for request in (scripted.next(), scripted.next()):
        assert request.allowed([]).nonzero()[:, 0].tolist() == scripted.config.template.tokenizer.encode("[")


def test_a_long_call_arrives_in_pieces(serve, scripted):
    server, arguments = serve(), {"text": "line\n" * 100}
    scripted.answer = f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': arguments})}\n</tool_call>"
    chunks = server.client.chat.completions.create(**HELLO, tools=[WRITE], stream=True)
    pieces = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert len(pieces) > 100 and json.loads("".join(pieces)) == arguments
    with server.anthropic.messages.stream(**ASK, tools=[TOOL | {"name": "write"}]) as stream:
        assert stream.get_final_message().content[0].input == arguments


def test_a_broken_earlier_call_does_not_block_the_chat(serve, scripted):
    chat = [said("user", "Hi"), said("assistant", None, tool_calls=[called("f", '{"a": "cut')]), said("tool", "No")]
    assert "cut" in chat_prompt(serve(), scripted, chat)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_raw_prompt_is_text_or_tokens(serve, scripted):
    server, scripted.answer, text = serve(), "<think>a b", "é<|im_end|>"
    tokens = fetch(server, {"content": text}, "/tokenize")[1]["tokens"]
    assert tokens == scripted.config.template.tokenizer.encode(text)
    assert fetch(server, {"tokens": tokens}, "/detokenize")[1]["content"] == text
    for prompt in (text, [text], tokens, [tokens]):
        completion = server.client.completions.create(model="any", prompt=prompt, stop=" ", echo=True)
        assert (completion.choices[0].text, scripted.next().prompt) == (f"{text}<think>a", tokens)
    for prompt in ("", [], ["a", "b"], [10**6], [-1], [1, "a"], [5] * 2000):
        assert fetch(server, {"prompt": prompt}, "/v1/completions")[0] == 400


@pytest.mark.parametrize(("path", "last"), [("/v1/messages", "error"), ("/v1/responses", "response.failed")])
def test_a_stream_is_kept_alive_and_a_failure_is_its_last_event(serve, scripted, monkeypatch, path, last):
    monkeypatch.setattr(reply, "KEEP_ALIVE_S", 0.01)
    scripted.answer = None
    response = send(serve(), BOTH | {"stream": True}, path).getresponse()
    before = b"".join(response.read1() for _ in range(3))
    scripted.next().on_event(Failed("Out of memory.", False))
    *_, alive, failed, _ = (before + response.read()).decode().split("\n\n")
    assert alive.split("\n")[0] in ("event: ping", "event: response.in_progress")
    assert failed.startswith(f"event: {last}\n") and "Out of memory." in failed


def test_every_route_has_the_guards_and_each_refusal_is_logged(serve):
    server, key = serve(key=Secret("sesame")), {"x_api_key": "sesame"}
    for path in ROUTES:
        assert fetch(server, BOTH, path)[0] == 401
        assert fetch(server, BOTH, path, origin="https://page.invalid", **key)[0] == 403
        assert fetch(server, b"", path, content_length=str(app.MAX_BODY + 1), **key)[0] == 413
        assert fetch(server, b"{", path, **key)[0] == 400
        assert fetch(server, {"prompt": "Hi"} if path == "/v1/completions" else BOTH, path, **key)[0] == 200
    assert [fetch(server, None, "/metrics")[0], fetch(server, None, "/v1/other", **key)[0]] == [401, 404]
    server.close()
    assert sum(": Error 4" in line for line in server.lines) == 4 * len(ROUTES) + 2


def test_an_allowed_origin_gets_its_preflight_and_others_stay_refused(serve):
    origin = "app://notes.example"
    server = serve(key=Secret("sesame"), origins=(origin,))
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    http = server.client._client
    preflight = http.options(f"{server.url}/messages", headers=asking | {"origin": origin})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    answer = http.post(f"{server.url}/messages", json=ASK, headers={"origin": origin, "x-api-key": "sesame"})
    assert answer.status_code == 200
    assert {each.headers["access-control-allow-origin"] for each in (preflight, answer)} == {origin}
    assert http.options(f"{server.url}/messages", headers=asking | {"origin": f"{origin}.invalid"}).status_code == 403
    for wrong in ("*", "null", "http://localhost:3000/"):
        with pytest.raises(UsageError, match="--allow-origin"):
            Access(origins=(wrong,))


def test_metrics_count_tokens_and_the_queue(serve, scripted):
    server = serve()
    usage = server.client.chat.completions.create(**HELLO).usage
    scripted.next()
    scripted.answer = None
    waiting, _ = send(server), scripted.next()
    families = text_string_to_metric_families(send(server, None, "/metrics").getresponse().read().decode())
    found = {sample.name.removeprefix("kvtui_"): sample.value for family in families for sample in family.samples}
    waiting.close()
    names = "prompt_tokens_total", "cached_tokens_total", "generated_tokens_total", "requests_waiting"
    assert [found[name] for name in names] == [usage.prompt_tokens, 3, usage.completion_tokens, 1]
