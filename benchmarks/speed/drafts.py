"""What drafts by lookup and batches gain on real answers, and what a look-up costs."""

import time
from contextlib import ExitStack
from itertools import islice
from statistics import median
from typing import Annotated
from unittest.mock import patch

import numpy as np
import torch
from cyclopts import App
from msgspec.structs import replace

from benchmarks.common import Length, Model, Several, Switch
from benchmarks.sessions import QUESTION, open_session
from kvtui.bench.clients import Workload, run_clients
from kvtui.engine.drafts.lookup import ContextIndex, Lookup
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Answered
from kvtui.session.session import Session

main = App(name="drafts")
_FREE = ["Write a short story about a lighthouse keeper.", "Explain to a child why the sky is blue."]
_SUMMARIES = ["What are the main points of the text?", "Describe the first part of the text, with its details."]
_QUOTED_TOKENS = 110


def _prompts(session: Session) -> dict[str, list[str]]:
    """The passages are taken from a third and two thirds of the way through the text."""
    cache, ids = session.cache, session.cache.text.ids
    passages = (cache.template.decode(ids[len(ids) * part // 3 :][:_QUOTED_TOKENS].tolist()) for part in (1, 2))
    first, second = (each.partition("\n")[2].rpartition("\n")[0] or each for each in passages)
    about_lines = (each for each in built_in_questions(SCORING, cache) if each not in SCORING.general)
    return {
        "edits and quotations": [
            f"Quote this passage exactly:\n\n{first}",
            f"Write this out again, with any mistakes corrected:\n\n{second}",
        ],
        "questions": list(islice(about_lines, 4)),
        "summaries": _SUMMARIES,
        "free writing": _FREE,
    }


def _answer(session: Session, prompt: str, draft: str) -> Answered:
    session.settings = replace(session.settings, draft=draft)
    session.conversation.reset()
    return session.ask(prompt, Job())


def _seconds(answers: list[Answered]) -> float:
    return sum((each.new_tokens - 1) / each.tokens_per_s for each in answers if each.tokens_per_s)


@main.command
@torch.inference_mode()
def answers(
    *,
    model: Model = DEFAULT_MODEL,
    datasets: Annotated[tuple[str, ...], Several] = ("niah",),
    context: Length = 8192,
    tokens: int = 128,
    dtype: str | None = None,
    cpu_time: Switch = False,
) -> None:
    """Answer each prompt with and without drafts, in turns. --cpu-time is for a busy machine, and uses one thread."""
    with ExitStack() as stack:
        if cpu_time:  # for the engine too, which chooses the number of drafts by its clock
            stack.enter_context(patch("time.perf_counter", time.thread_time))
        for dataset in datasets:
            options = {"context": context, "max_new_tokens": tokens, "dtype": dtype, "threads": 1 if cpu_time else None}
            session = open_session(model=model, dataset=dataset, **options)
            for kind, prompts in _prompts(session).items():
                pairs = [[_answer(session, prompt, draft) for draft in ("off", "auto")] for prompt in prompts]
                plain, drafted = map(list, zip(*pairs, strict=True))
                count, rounds = sum(e.new_tokens - 1 for e in drafted), sum(e.rounds - 1 for e in drafted)
                same = [each.answer for each in plain] == [each.answer for each in drafted]
                print(
                    f"{dataset}, {kind}: {_seconds(plain) / _seconds(drafted):.2f} times {count / _seconds(plain):.1f} "
                    f"tokens/s; {count / rounds:.2f} tokens a round over {count}; the same answers: {same}",
                    flush=True,
                )
            settings = replace(session.settings, draft="off", max_new_tokens=tokens // 2)
            one, four = (run_clients(session, QUESTION, settings, Workload(clients=n), Job()) for n in (1, 4))
            print(f"{dataset}, four clients, no drafts: {four.tokens_per_s / one.tokens_per_s:.2f} times", flush=True)
            session.close()


@main.command
def lookup(*, context: Length = 2**20, live: Length = 4096) -> None:
    """Build the index of tokens with Zipf's distribution, and look up after a conversation that partly quotes them."""
    draw = np.random.default_rng(0)
    ids = (draw.zipf(1.2, context) % 248_320).astype(np.int32)
    started = time.thread_time()
    finder, built = Lookup(ContextIndex(ids)), time.thread_time() - started
    tokens, times = ids[:live][::-1].tolist(), []
    for start in draw.integers(context - 8, size=500):
        tokens += ids[start : start + draw.integers(1, 8)].tolist()
        started = time.thread_time()
        finder.guess(tokens, 15)
        times.append(time.thread_time() - started)
    print(f"Built in {built * 1e3:.0f} ms. A look-up takes {median(times) * 1e6:.0f} µs of CPU time at the median.")
