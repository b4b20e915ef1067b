"""OpenAI's own client against the whole server on tiny models, checked against stock transformers."""

import json
import os
import queue
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import jsonschema
import openai
import pytest
import torch

from kvtui.cli import run
from kvtui.cli.console import Reporter
from kvtui.messages import Settings
from kvtui.server.access import Access
from kvtui.server.app import Server
from kvtui.session.worker import Engine, Host
from tests.chats import WEATHER, WRITE, said, tokenizer_for
from tests.server.conftest import anthropic_for, client_for
from tests.tiny import VOCABULARY, prose, stock, stock_greedy

CHAT = [said("system", "Be brief."), said("user", prose(300))]


@pytest.fixture(scope="module")
def tokenizer():
    return tokenizer_for("json", VOCABULARY)


@pytest.fixture(scope="module")
def folder(tiny, tokenizer, tmp_path_factory):
    folder = shutil.copytree(tiny["llama"], tmp_path_factory.mktemp("served") / "model")
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def serving(folder, cache, limit=None, **text):
    settings = Settings(
        model=str(folder), cache_dir=str(cache), dtype="float32", device="cpu", retriever="full", **text
    )
    server = Server(Access(port=0), lambda _: None)
    engine = Engine(host=Host(server, settings, bool(text), limit))
    with closing(engine), closing(server), client_for(server) as client:
        engine.start_serving(lambda _: None)

        def ask(messages=CHAT, **fields):
            return client.chat.completions.create(model="any", messages=messages, **fields)

        with anthropic_for(server) as ask.anthropic:
            ask.client = client
            yield ask


@pytest.fixture(scope="module")
def ask(folder, tmp_path_factory):
    with serving(folder, tmp_path_factory.mktemp("cache")) as ask:
        yield ask


def ids_of(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def test_a_chat_and_its_follow_up_get_the_answers_of_stock_transformers(ask, folder, tokenizer, inference):
    follow_up = [*CHAT, said("assistant", "So."), said("user", "And?")]
    for messages in (CHAT, follow_up):
        ids, completion = ids_of(tokenizer, messages), ask(messages, max_tokens=12)
        expected = tokenizer.decode(stock_greedy(folder, ids, 12), skip_special_tokens=True)
        assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (expected, "length")
        assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (len(ids), 12)
        chunks = list(ask(messages, max_tokens=12, stream=True, stream_options={"include_usage": True}))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == expected
        assert chunks[-1].usage.prompt_tokens_details.cached_tokens == len(ids) - 1
    assert completion.usage.prompt_tokens_details.cached_tokens >= len(ids_of(tokenizer, CHAT)) - 1


def test_logprobs_are_those_of_stock_transformers(ask, folder, tokenizer, inference):
    ids = ids_of(tokenizer, CHAT)
    tokens = stock_greedy(folder, ids, 6)
    best = stock(folder)(torch.tensor([ids + tokens[:-1]])).logits[0, -6:].log_softmax(-1).topk(3).values
    entries = ask(max_tokens=6, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    given = torch.tensor([[each.logprob for each in (entry, *entry.top_logprobs)] for entry in entries])
    torch.testing.assert_close(given, best[:, [0, 0, 1, 2]], atol=1e-3, rtol=0)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == tokenizer.decode(tokens)


def test_every_api_gets_the_answer_of_stock_transformers_from_one_cache(ask, folder, tokenizer, inference):
    system, question, ids = CHAT[0]["content"], CHAT[1]["content"], ids_of(tokenizer, CHAT)
    expected = tokenizer.decode(stock_greedy(folder, ids, 8), skip_special_tokens=True)
    response = ask.client.responses.create(model="any", instructions=system, input=question, max_output_tokens=8)
    assert (response.output_text, response.status, response.usage.input_tokens) == (expected, "incomplete", len(ids))
    with ask.anthropic.messages.stream(model="any", system=system, messages=CHAT[1:], max_tokens=8) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason) == (expected, "max_tokens")
    assert (message.usage.cache_read_input_tokens, message.usage.input_tokens) == (len(ids) - 1, 1)


@pytest.mark.parametrize(("length", "new"), [(150, 3), (150, 0), (1, 2)])
@pytest.mark.filterwarnings("ignore:deprecated")
def test_an_echoed_prompt_has_the_logprobs_of_stock_transformers(ask, folder, tokenizer, inference, length, new):
    ids = tokenizer.encode(prose(200))[:length]
    tokens = ids + (stock_greedy(folder, ids, new) if new else [])
    expected = stock(folder)(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    create = ask.client.completions.with_raw_response.create  # the client's types lack the first token's null
    (choice,) = json.loads(create(model="any", prompt=[ids], max_tokens=new, echo=True, logprobs=2).text)["choices"]
    first, *own = choice["logprobs"]["token_logprobs"]
    best = [max(each.values()) for each in choice["logprobs"]["top_logprobs"][1:]]
    assert first is None and choice["text"].startswith(tokenizer.decode(ids))
    torch.testing.assert_close(torch.tensor(own), expected[range(len(own)), tokens[1:]], atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.tensor(best), expected.max(-1).values, atol=1e-3, rtol=0)


def test_subagents_do_not_evict_the_chat_that_called_them(folder, tmp_path):
    chat, calling = (
        [said("user", prose(1000))],
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
    )
    with serving(folder, tmp_path, limit=4 * 10**6) as ask:  # which holds the chat and two of the others

        def run_others(seeds):
            for seed in seeds:
                ask([said("user", prose(1000, seed))], max_tokens=1)

        first = ask(chat, max_tokens=200, **calling)
        run_others(range(1, 6))
        chat += [first.choices[0].message.to_dict(), said("tool", "Done")]
        second = ask(chat, max_tokens=1, tools=[WEATHER])
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
        run_others(range(6, 11))  # its last answer called nothing, so now it goes like any other
        assert ask(chat, max_tokens=1, tools=[WEATHER]).usage.prompt_tokens_details.cached_tokens < 256


def test_a_seed_repeats_an_answer_and_a_stop_string_cuts_it(ask):
    first, again, other = (
        ask(max_tokens=40, temperature=1, seed=seed).choices[0].message.content for seed in (1, 1, 2)
    )
    assert first == again != other
    stop = next(letter for letter in first[5:] if letter.isascii())
    cut = ask(max_tokens=40, temperature=1, seed=1, stop=stop)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == (first.partition(stop)[0], "stop")
    assert cut.usage.completion_tokens < 40


def test_random_weights_keep_to_a_schema_and_to_a_chosen_tool(ask):
    schema = WEATHER["function"]["parameters"]
    for seed in range(3):
        form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema}}
        choice = ask(response_format=form, temperature=1, seed=seed).choices[0]
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
        named = {"type": "function", "function": {"name": "weather"}}
        choice = ask(tools=[WRITE, WEATHER], tool_choice=named, temperature=1, seed=seed).choices[0]
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason, choice.message.content) == ("weather", "tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_a_limit_that_a_schema_meets_in_the_answer_is_the_requests_fault(ask):
    endless = {"type": "array", "items": {"const": 1}, "minItems": 2**53}
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}, endless], "minItems": 2}
    form = {"type": "json_schema", "json_schema": {"name": "endless", "schema": schema}}
    with pytest.raises(openai.APIError, match=r"cannot be enforced.*limit") as caught:
        list(ask(response_format=form, stream=True))
    assert caught.value.type == "invalid_request_error"


def test_a_retriever_that_cannot_serve_is_a_400(ask):
    with pytest.raises(openai.BadRequestError, match="hnsw"):
        ask(stream=True, extra_body={"kvtui": {"retriever": "hnsw"}})


def test_with_a_text_any_system_prompt_or_tool_finds_it_cached(folder, tokenizer, tmp_path, inference):
    (tmp_path / "notes.txt").write_text(text := prose(600))
    with serving(folder, tmp_path / "cache", dataset=str(tmp_path / "notes.txt")) as ask:
        messages = [said("system", "Be brief."), said("user", "Why?")]
        plain = ask(messages, max_tokens=8)
        with_tools = ask(messages, max_tokens=1, tools=[WRITE], extra_body={"kvtui": {"sources": False}})
    ids = ids_of(tokenizer, [said("user", f"{text}\n\nBe brief.\n\nWhy?")])
    assert plain.choices[0].message.content == tokenizer.decode(stock_greedy(folder, ids, 8), skip_special_tokens=True)
    assert all(each.usage.prompt_tokens_details.cached_tokens > len(text) for each in (plain, with_tools))
    assert plain.kvtui["sources"] and "sources" not in with_tools.kvtui
    for source in plain.kvtui["sources"]:
        assert (source["file"], source["text"] in text.splitlines()[source["line"] - 1]) == ("notes.txt", True)


def test_the_error_bar_and_the_rounds_come_with_a_whole_answer_and_a_streamed_one(ask):
    messages, searched = [said("user", prose(1500))], {"kvtui": {"retriever": "native+tailq"}}
    whole, exact = (ask(messages, max_tokens=6, extra_body=body) for body in (searched, {}))
    chunks = ask(messages, max_tokens=6, extra_body=searched, stream=True)
    streamed = [each.kvtui for each in chunks if hasattr(each, "kvtui")][-1]
    assert 0 < whole.kvtui["estimated_error"] == pytest.approx(streamed["estimated_error"], rel=0.01)
    assert exact.kvtui["estimated_error"] is None
    assert whole.kvtui["rounds"] + whole.kvtui["accepted_tokens"] == whole.usage.completion_tokens


def cached(ask, messages=CHAT):
    return ask(messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens


def stored_bytes(cache):
    return sum(path.stat().st_size for path in cache.glob("served-prompts/*/*.safetensors"))


def test_a_lower_limit_at_the_next_start_evicts_a_prompt_s_end(folder, tmp_path):
    with serving(folder, tmp_path) as ask:
        cached(ask)
    with serving(folder, tmp_path, limit := stored_bytes(tmp_path) - 1) as ask:
        assert 0 < stored_bytes(tmp_path) <= limit and cached(ask) >= 256


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be deleted")
def test_the_folder_can_be_removed_while_serving_and_the_limit_holds(folder, tmp_path):
    with serving(folder, tmp_path, limit := 1_500_000) as ask:
        assert [bool(cached(ask)) for _ in range(2)] == [False, True]
        (tmp_path / "served-prompts").rename(tmp_path / "removed")
        for number in range(4):
            cached(ask, [said("user", f"{number} {prose(400)}")])
    assert limit / 2 < stored_bytes(tmp_path) <= limit
    assert (tmp_path / "served-prompts" / ".gitignore").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_ends_the_command_and_what_it_stored_serves_the_next_server(folder, tokenizer, tmp_path, monkeypatch):
    lines = queue.Queue()
    monkeypatch.setattr(Reporter, "say", lambda _, line: lines.put(line))

    def user():
        while not (line := lines.get(timeout=300)).startswith("Serving"):
            pass
        with client_for(SimpleNamespace(url=line.split()[-1])) as client:
            try:
                schema = {"name": "endless", "schema": {"type": "array", "items": {"const": 1}, "minItems": 5000}}
                form = {"type": "json_schema", "json_schema": schema}
                chunks = client.chat.completions.create(model="any", messages=CHAT, stream=True, response_format=form)
                next(chunk for chunk in chunks if chunk.choices[0].delta.content)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(chunks)

    flags = "-m", str(folder), "--cache-dir", str(tmp_path), "--dtype", "float32", "--device", "cpu", "-r", "full"
    with ThreadPoolExecutor() as pool:
        using = pool.submit(user)
        assert run(["serve", *flags, "--port", "0"]) == 0
        using.result()
    with serving(folder, tmp_path) as ask:
        assert ask(max_tokens=1).usage.prompt_tokens_details.cached_tokens == len(ids_of(tokenizer, CHAT)) - 1
