"""Measure the default retriever's KL from `full` in a chat that grew on the server, and on a prefill of its tokens."""

import queue
import sys
import tempfile

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from benchmarks.chats import Messages, Prose, user
from benchmarks.common import (
    Length,
    Model,
)
from benchmarks.sessions import (
    describe_kl,
)
from kvtui.chat.render import ChatRenderer
from kvtui.engine.request import Failed, Generated, Request
from kvtui.eval.divergence import Divergence
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Answered, Settings
from kvtui.session.endpoint import Endpoint
from kvtui.session.plan import plan_tokens
from kvtui.session.session import Session
from kvtui.session.worker import Engine, Host

TURNS, ANSWER_TOKENS = 12, 48
QUESTIONS = [f"Explain at length what my {which} message says." for which in ("first", "third", "sixth", "tenth")]


def answer(server: Endpoint, prompt: list[int], settings: Settings, forced: list[int]) -> tuple[list[int], Tensor]:
    """The tokens, and the model's log-probabilities [tokens, vocabulary]."""
    size, tokens, rows, ended = server.config.text_config.vocab_size, [], [], queue.Queue[object]()

    def receive(event: object) -> None:
        if isinstance(event, Generated):
            ids, values = np.array(event.alternatives).T
            tokens.append(event.token)
            rows.append(torch.from_numpy(values[ids.argsort()]))
        elif isinstance(event, Answered | Failed):
            ended.put(event)

    allowed = (lambda so_far: torch.arange(size) == forced[len(so_far)]) if forced else None
    server.submit(Request(prompt, settings, receive, logprobs=size, allowed=allowed))
    if isinstance(end := ended.get(), Failed):
        sys.exit(end.message)
    return tokens, torch.stack(rows)


@torch.inference_mode()
def main(context: Length, *, model: Model = DEFAULT_MODEL) -> None:
    prose, each, chat, samples = Prose(model), context // TURNS, Messages(), []
    grown, fresh, job = Divergence(), Divergence(), Job()
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(model=model, cache_dir=folder, max_new_tokens=ANSWER_TOKENS)
        exact, engine = replace(settings, retriever="full"), Engine(host=Host(None, settings, False, None))
        server = engine.start_serving(job.emit)
        render = ChatRenderer(prose.template, server.window, []).render
        for turn in range(TURNS):
            chat.append(user(prose.cut(turn * each, each)))
            answer(server, render(chat, [], {}).tokens, replace(settings, max_new_tokens=1), [])
            chat.append({"role": "assistant", "content": "Noted."})
        for question in QUESTIONS:
            tokens, reference = answer(server, prompt := render([*chat, user(question)], [], {}).tokens, exact, [])
            grown.add(reference, answer(server, prompt, settings, tokens)[1], torch.tensor(tokens))
            samples.append((prompt, tokens))
        engine.close()
        session, length = Session(), min(len(prompt) for prompt, _ in samples) - 24  # short of every question
        ids = np.array(samples[0][0][:length])
        session.load_plan(plan_tokens(ids, "chat", settings, session.config(settings, job)), settings, job)
        cache = session.cache
        for prompt, tokens in samples:
            retrievers, live = (cache.pool.get(one, job) for one in (exact, settings)), prompt[length:] + tokens[:-1]
            logits = (torch.cat([*cache.runner.score(cache.new_sequence(), live, one, job)]) for one in retrievers)
            reference, found = (one[-len(tokens) :] for one in logits)
            fresh.add(reference, found, torch.tensor(tokens, device=found.device))
    for name, divergence in (("grown", grown), ("prefilled at once", fresh)):
        print(f"{name}, {length:,} tokens: {describe_kl(divergence)}")
