"""The protocol and its guards, through OpenAI's own client and a real socket, with a scripted scheduler."""

import http.client
import json
import socket

import openai
import pytest

from kvtui.cli import run
from kvtui.engine.request import Failed, Generated
from kvtui.messages import Sampling, Secret
from kvtui.server import app, reply
from tests.chats import WEATHER, called, said

HELLO = {"model": "any", "messages": [said("user", "Hi")]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s", "days": 2}}\n</tool_call>'


def send(server, body=HELLO, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, data, {k.replace("_", "-"): v for k, v in headers.items()}
    )
    return connection


def fetch(server, *arguments, **headers):
    connection = send(server, *arguments, **headers)
    response = connection.getresponse()
    result = response.status, json.loads(response.read())
    connection.close()
    return result


def both_ways(server, **fields):
    """The choice, which must be the same streamed and not."""

    def essence(completion):
        choice = completion.choices[0]
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
        reasoning = getattr(choice.message, "reasoning_content", "")
        return reasoning, choice.message.content or "", calls, choice.finish_reason, completion.usage.completion_tokens

    completions = server.client.chat.completions
    with completions.stream(**HELLO | fields, stream_options={"include_usage": True}) as stream:
        streamed = essence(stream.get_final_completion())
    assert essence(completions.create(**HELLO | fields)) == streamed
    return streamed


def test_the_routes_wait_for_the_model(serve, scripted):
    server = serve(ready=False)
    assert [fetch(server, None, "/health")[0], fetch(server, None, "/v1/models")[0], fetch(server)[0]] == [503] * 3
    server = serve()
    assert fetch(server, None, "/health") == (200, {"status": "ok"})
    assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [("scripted/model", 2000)]
    assert server.client.models.retrieve("scripted/model").id == "scripted/model"
    for path, status in (("/v1/models/other", 404), ("/v1/embeddings", 404), ("/v1/chat/completions", 405)):
        found, body = fetch(server, None, path)
        assert (found, list(body["error"])) == (status, ["message", "type", "param", "code"])


def test_a_request_reaches_the_scheduler_whole(serve, scripted):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    messages = [
        said("developer", "Rules"),
        said("user", parts),
        said("assistant", None, reasoning_content="Hm", tool_calls=[called("weather", '{"days":2}')]),
        said("tool", "Rain", tool_call_id="abcdefghi"),
    ]
    sampling = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1, "seed": 7}
    extra = {"top_k": 5, "min_p": 0.1, "repeat_penalty": 1.2}
    more = {"chat_template_kwargs": {"style": "!"}, "kvtui": {"retriever": "Window"}, "never_heard_of": 1}
    completion = serve().client.chat.completions.create(
        model="../any",
        messages=messages,
        max_tokens=9,
        max_completion_tokens=8,
        n=1,
        extra_body=extra | more,
        **sampling,
    )
    request = scripted.next()
    assert scripted.config.template.tokenizer.decode(request.prompt) == (
        "<|im_start|>system!\nRules<|im_end|>\n<|im_start|>user!\nOne\ntwo<|im_end|>\n<|im_start|>assistant!\n"
        '<think>\nHm\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool!\nRain<|im_end|>\n<|im_start|>assistant\n"
    )
    settings = request.settings
    assert (settings.sampling, settings.max_new_tokens, settings.retriever) == (
        Sampling(**sampling, **extra),
        8,
        "window",
    )
    assert (completion.model, completion.kvtui["retriever"], completion.kvtui["ran_as"]) == (
        "scripted/model",
        "window",
        "full",
    )
    assert completion.usage.to_dict() == {
        "prompt_tokens": len(request.prompt),
        "completion_tokens": 7,
        "total_tokens": len(request.prompt) + 7,
        "prompt_tokens_details": {"cached_tokens": 3},
    }


@pytest.mark.parametrize(
    ("answer", "fields", "expected"),
    [
        ("é\u2028😀", {}, ("", "é\u2028😀", [], "stop", 10)),
        ("one twin two three", {"stop": ["three", "two"]}, ("", "one twin ", [], "stop", 12)),
        ("one tw", {"stop": "two"}, ("", "one tw", [], "stop", 7)),
        ("a b</think>c b", {"stop": "b", "reasoning_effort": "low"}, ("a b", "c ", [], "stop", 7)),
    ],
)
def test_an_answer_is_the_same_streamed_or_not(serve, scripted, answer, fields, expected):
    scripted.answer = answer
    assert both_ways(serve(), **fields) == expected


def test_calls_come_with_an_id_and_a_name_first(serve, scripted):
    server, scripted.answer = serve(), f"Let me see.\n{CALL % 'Oslo'}\n{CALL % 'Lima'}"
    calls = [("weather", {"city": city, "days": 2}) for city in ("Oslo", "Lima")]
    assert both_ways(server, tools=[WEATHER])[1:4] == ("Let me see.", calls, "tool_calls")
    assert both_ways(server, tools=[WEATHER], parallel_tool_calls=False)[1:4] == (
        "Let me see.",
        calls[:1],
        "tool_calls",
    )
    assert both_ways(server)[1:4] == (scripted.answer, [], "stop")
    chunks = server.client.chat.completions.create(**HELLO, tools=[WEATHER], stream=True)
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [(delta.index, delta.function.name) for delta in deltas] == [(0, "weather"), (1, "weather")]
    assert len({delta.id for delta in deltas} - {None}) == 2


def test_tool_choice_none_keeps_the_prompt_and_forbids_a_call(serve, scripted):
    completions = serve().client.chat.completions
    for choice in ("auto", "none"):
        completions.create(**HELLO, tools=[WEATHER], tool_choice=choice)
    free, held = scripted.next(), scripted.next()
    assert (held.prompt, free.allowed) == (free.prompt, None)
    assert (~held.allowed([])).nonzero()[:, 0].tolist() == scripted.config.template.tokenizer.encode("<tool_call>")


def test_what_cannot_be_served_is_a_400_that_names_it(serve, scripted):
    server, image = serve(), {"type": "image_url", "image_url": {"url": "data:,"}}
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "uniqueItems": True}}}
    for fields, param, words in [
        ({"n": 2}, "n", "n other than 1"),
        ({"grammar": 'root ::= "a"'}, "grammar", "Use response_format"),
        ({"continue_final_message": True}, None, "Only an assistant's text"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "other than true"),
        ({"guided_choice": ["a"]}, "guided_choice", "guided_choice"),
        ({"ignore_eos": True}, "ignore_eos", "ignore_eos"),
        ({"mirostat": 2}, "mirostat", "other than 0"),
        ({"repeat_last_n": 64, "repeat_penalty": 1.1}, "repeat_last_n", "whole answer"),
        ({"kvtui": {"retreiver": "full"}}, "kvtui.retreiver", "unknown field"),
        ({"messages": [said("assistant", "", function_call={"name": "f"})]}, "messages[0].function_call", "tools"),
        ({"logit_bias": {"5": 1}}, "logit_bias", "logit_bias"),
        ({"messages": [said("user", [image])]}, "messages[0].content[0]", "image_url"),
        ({"messages": []}, "messages", "length"),
        ({"messages": [said("wizard", "Hi")]}, "messages[0].role", "wizard"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "no content"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"max_tokens": 0}, "max_tokens", ">= 1"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "missing"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice", "among"),
        ({"response_format": schema}, "response_format", "uniqueItems"),
        ({"kvtui": {"draft": "eagle"}}, "kvtui.draft", "auto, off, lookup, mtp"),
        ({"kvtui": {"draft_tokens": 16}}, "kvtui.draft_tokens", "1 to 15"),
        ({"kvtui": {"retriever": "os:system"}}, "kvtui.retriever", "no retriever"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, None, "cannot set chat_template"),
    ]:
        status, body = fetch(server, HELLO | fields | {"stream": True})
        assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
        assert words in body["error"]["message"]
    for body in (b"", b"[]", b'{"messages": "\xff"}', b'{"messages": "\\ud800"}', b'{"a":' * 100_000):
        assert fetch(server, body)[1]["error"]["code"] == "invalid_json"
    assert scripted.requests.empty()


def test_other_servers_fields_pass_where_they_ask_for_nothing(serve):
    llama_cpp = {"grammar": "", "n_predict": -1, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "logit_bias": []}
    vllm = {"add_generation_prompt": True, "continue_final_message": False, "stop_token_ids": [], "guided_json": None}
    assert fetch(serve(), HELLO | llama_cpp | vllm | {"repeat_last_n": 64, "repeat_penalty": 1.0})[0] == 200


def test_a_client_that_stops_reading_loses_its_place(serve, scripted, monkeypatch):
    monkeypatch.setattr(app, "STALLED_S", 0.3)
    monkeypatch.setattr(app, "MAX_REQUESTS", 1)
    server, scripted.answer = serve(), None
    connection, request = send(server, HELLO | {"stream": True}), scripted.next()
    (token,) = scripted.config.template.tokenizer.encode("a", add_special_tokens=False)
    for _ in range(8000):
        request.on_event(Generated(token, None, [], False))
    assert request.cancelled.wait(30)
    scripted.answer = "Fine."
    assert fetch(server)[0] == 200 and "took no more of its reply for 0.3 s" in server.lines[0]
    with pytest.raises(http.client.IncompleteRead):  # so that it cannot take a part for the whole answer
        connection.getresponse().read()
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_window_has_the_words_that_clients_match(serve, scripted, stream):
    create = serve().client.chat.completions.create
    with pytest.raises(openai.BadRequestError, match=r"\(2000 tokens\) exceeds the available context size") as caught:
        create(model="any", messages=[said("user", "a" * 1981)], stream=stream)
    assert caught.value.code == "context_length_exceeded"
    create(model="any", messages=[said("user", "a" * 1980)], max_tokens=100)
    assert scripted.next().settings.max_new_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_keep_alives_fill_a_prefill(serve, scripted, monkeypatch, stream):
    monkeypatch.setattr(reply, "KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(reply, "STATUS_S", 0.01)
    scripted.answer = None
    response = send(serve(), HELLO | {"stream": stream}).getresponse()
    before = b"".join(response.read1() for _ in range(3))
    scripted.play(scripted.next(), "Hi")
    if stream:
        *events, done, _ = (before + response.read()).decode().split("\n\n")
        deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
        assert (deltas[1], done) == ({}, "data: [DONE]")
        assert [delta for delta in deltas if delta] == [said("assistant", ""), {"content": "H"}, {"content": "i"}]
    else:
        assert before.isspace()
        assert json.loads(before + response.read())["choices"][0]["message"]["content"] == "Hi"


@pytest.mark.parametrize("stream", [False, True])
def test_headers_do_not_wait_for_a_keep_alive_and_a_later_failure_is_in_the_body(serve, scripted, monkeypatch, stream):
    monkeypatch.setattr(reply, "KEEP_ALIVE_S", 600)
    scripted.answer = None
    response = send(serve(), HELLO | {"stream": stream}).getresponse()
    scripted.next().on_event(Failed("Out of memory.", False))
    assert response.status == 200 and b'{"error":{"message":"Out of memory."' in response.read()


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_and_a_failure_leaves_the_server_serving(serve, scripted, monkeypatch, stream):
    monkeypatch.setattr(reply, "STATUS_S", 600)
    server, scripted.answer = serve(), None
    connection = send(server, HELLO | {"stream": stream})
    request = scripted.next()
    connection.close()
    assert request.cancelled.wait(30)
    connection = send(server, HELLO | {"stream": stream})
    scripted.next().on_event(Failed("Out of memory.", False))
    response = connection.getresponse()
    assert response.status == (200 if stream else 500)
    assert b'{"error":{"message":"Out of memory.","type":"server_error"' in response.read()
    scripted.answer = "Fine."
    assert both_ways(server)[1] == "Fine."


def test_the_limits_answer_at_once_and_closing_tells_who_waits(serve, scripted, monkeypatch):
    monkeypatch.setattr(app, "MAX_REQUESTS", 2)
    monkeypatch.setattr(reply, "STATUS_S", 600)
    server, scripted.answer = serve(), None
    assert fetch(server, b"", content_length=str(app.MAX_BODY + 1))[0] == 413  # before any of it is sent
    monkeypatch.setattr(app, "MAX_BODY", 1000)
    assert fetch(server, iter([b" " * 600] * 2))[0] == 413
    waiting = [(send(server), scripted.next()) for _ in range(2)]
    with pytest.raises(openai.RateLimitError):
        server.client.chat.completions.create(**HELLO)
    assert fetch(server, None, "/health")[0] == 200
    server.close()
    assert [(each.getresponse().status, request.cancelled.is_set()) for each, request in waiting] == [(503, True)] * 2


def test_a_web_page_cannot_reach_it(serve, scripted):
    server = serve()
    for host in ("page.invalid", "localhost.page.invalid", "127.0.0.1.page.invalid:80", "localhost@page.invalid", ""):
        assert fetch(server, host=host)[1]["error"]["code"] == "host_not_allowed"
    for origin in ("https://page.invalid", "null", "http://127.0.0.1:1", ""):
        assert fetch(server, origin=origin)[1]["error"]["code"] == "origin_not_allowed"
    assert scripted.requests.empty()
    assert [fetch(server, host=host)[0] for host in ("localhost:1", "[::1]:1", "LOCALHOST")] == [200] * 3


def test_a_key_guards_all_but_health_and_is_never_logged(serve):
    server = serve(key=Secret("sesame"))
    for given in ("", "Bearer", "Bearer sesam", "Bearer sesame1", "Basic sesame", "Bearer é"):
        assert fetch(server, authorization=given)[0] == 401
    assert [fetch(server, None, path)[0] for path in ("/v1/models", "/health")] == [401, 200]
    assert server.client.with_options(api_key="sesame").chat.completions.create(**HELLO).choices[0].message.content
    server.close()
    assert ["Error 401" in line for line in server.lines] == [True] * 7 + [False]
    assert "sesam" not in "".join(server.lines)


def test_the_command_refuses_an_open_address_and_a_port_in_use(capsys, monkeypatch):
    monkeypatch.delenv("KVTUI_SERVE_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert run(["serve", "--host", "0.0.0.0", "--port", port]) == 2
        assert "needs a key" in capsys.readouterr().err
        assert run(["serve", "--port", port]) == 1
        assert "Give another --port" in capsys.readouterr().err
