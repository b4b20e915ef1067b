import queue
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import anthropic
import openai
import pytest

from kvtui.engine.request import Generated, Started
from kvtui.messages import Answered, Settings
from kvtui.server.access import Access
from kvtui.server.app import Server
from tests.chats import template_for


class Scripted:
    """An endpoint that gives `answer` at once, or, with none, holds each request for the test to answer."""

    window, base_tokens, left_out = 2000, [], ""

    def __init__(self):
        template, self.answer, self.requests = template_for("json"), "Hello.", queue.Queue()
        sizes = SimpleNamespace(vocab_size=len(template.tokenizer))
        self.config = SimpleNamespace(
            sampling={}, name="scripted/model", template=template, text_config=sizes, folder=None
        )

    def check(self, settings):
        pass

    def submit(self, request):
        self.requests.put(request)
        if self.answer is not None:
            threading.Thread(target=self.play, args=[request, self.answer]).start()

    def play(self, request, answer):
        tell, tokens = request.on_event, self.config.template.tokenizer.encode(answer, add_special_tokens=False)
        tell(Started(3, "full", "kernel", "cpu", "attention", {}))
        for count, token in enumerate([*tokens, 1], 1):
            tell(Generated(token, None, [], count > len(tokens)))
            if request.finishing.is_set():
                break
        tell(Answered("", answer, ["full"], count, 0.0, 1.0, 1.0, "stopped" if request.finishing.is_set() else "end"))

    def prompt(self):
        return self.config.template.tokenizer.decode(self.next().prompt)

    def next(self):
        return self.requests.get(timeout=30)


@pytest.fixture
def scripted():
    return Scripted()


@pytest.fixture
def serve(scripted):
    """Starts a server on a free port, with `client` and the `lines` of its log."""
    with ExitStack() as stack:

        def start(ready=True, **access):
            lines = []
            server = stack.enter_context(closing(Server(Access(port=0, **access), lines.append)))
            if ready:
                server.serve(scripted, Settings())
            server.lines, server.client = lines, stack.enter_context(client_for(server))
            server.anthropic = stack.enter_context(anthropic_for(server))
            return server

        yield start


def anthropic_for(server):
    url = server.url.removesuffix("/v1")
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


def client_for(server):
    """It checks every reply against OpenAI's types."""
    return openai.OpenAI(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True)
