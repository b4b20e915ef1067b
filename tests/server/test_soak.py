"""Clients of three APIs edit their chats and hang up, while the prompt cache evicts. --long sends 504 requests."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from kvtui.kv.catalogue import SERVED_PROMPTS
from kvtui.server.access import Access
from kvtui.server.app import Server
from kvtui.session.worker import Engine, Host
from tests.chats import said
from tests.server.conftest import anthropic_for, client_for
from tests.tiny import prose

CLIENTS, TEXT = 8, prose(100_000)


@contextmanager
def serving(settings, cache_limit):
    server = Server(Access(port=0), lambda _: None)
    engine = Engine(host=Host(server, settings, False, cache_limit))
    with closing(engine), closing(server), client_for(server) as client, anthropic_for(server) as other:
        engine.start_serving(lambda _: None)
        yield client, other


def ask(clients, messages, tokens, api="chat", hang_up_after=None):
    """The answer's text, or None if the client hung up after so many events."""
    (openai, anthropic), fields, text = clients, {"model": "any", "stream": True}, ""
    if api == "chat":
        events = openai.chat.completions.create(messages=messages, max_tokens=tokens, **fields)
    elif api == "responses":
        events = openai.responses.create(input=messages, max_output_tokens=tokens, **fields)
    else:
        events = anthropic.messages.create(messages=messages, max_tokens=tokens, **fields)
    with events:
        for count, event in enumerate(events):
            if count == hang_up_after:
                return None
            if api == "chat":
                text += "".join(choice.delta.content or "" for choice in event.choices)
            elif event.type in ("response.output_text.delta", "content_block_delta"):
                text += event.delta if api == "responses" else event.delta.text
    return text


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_busy_clients_get_the_answers_of_a_server_that_stores_nothing(settings_for, tmp_path, architecture, long):
    requests, limit = (504, 40 * 2**20) if long else (24, 2 * 2**20)
    settings, answered, ram = settings_for(architecture, max_new_tokens=sys.maxsize), [], []

    def chat_at_random(seed):
        draw, chat = random.Random(seed), []
        for _ in range(requests // CLIENTS):
            kept = draw.choice([0, max(0, len(chat) - 2), len(chat), len(chat)]) if len(chat) < 10 else 0
            start = draw.choice([0, 5000, draw.randrange(90_000)])
            asked = [*chat[:kept], said("user", TEXT[start : start + draw.choice([20, 20, 200, 700])])]
            tokens, api = draw.randint(1, 8), draw.choice(["chat", "responses", "messages"])
            if (text := ask(client, asked, tokens, api, draw.choice([None, None, None, 0, 1]))) is not None:
                answered.append((asked, tokens, text))
                chat = [*asked, said("assistant", text)]
            ram.append(psutil.Process().memory_info().rss)

    with serving(settings, limit) as client, ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(chat_at_random, range(CLIENTS)))
    disk = sum(path.stat().st_size for path in (tmp_path / "cache" / SERVED_PROMPTS).rglob("*.safetensors"))
    with serving(settings_for(architecture, cache_dir=str(tmp_path / "empty")), cache_limit=1) as client:
        assert [ask(client, asked, tokens) for asked, tokens, _ in answered] == [text for *_, text in answered]
    early, late = max(ram[: requests // 2]), max(ram[requests // 2 :])
    print(f"{len(answered)} answers; peak RAM {early / 1e6:.0f} MB, then {late / 1e6:.0f} MB; disk {disk / 1e6:.1f} MB")
    assert len(answered) > requests // 3
    assert 0 < disk <= limit
    assert late < 1.25 * early
