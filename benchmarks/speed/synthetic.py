"""Check that a synthetic cache is no kinder than a real one.

For each, it gives the rows that a head reads, the rows that are new to a KV head at each step, and the speed.
"""

from statistics import median

import torch

from benchmarks.common import Length, Model
from benchmarks.sessions import open_session, tokens_per_s
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS
from kvtui.bench.rows import count_rows
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.session.session import Session

_TOKENS, _ROUNDS = 49, 7


def report(session: Session, rates: tuple[float, ...]) -> None:
    settings, job, cache = session.settings, Job(), session.cache
    tokens = session.conversation.sequence.tokens[:-1]
    rows, new = count_rows(cache, cache.pool.get(settings, job), tokens, _TOKENS - 1, settings.tolerance, job)
    assert rows is not None
    print(
        f"{'synthetic' if settings.synthetic else 'real'}: a head reads {rows - FIRST_KEYS - LAST_KEYS:.0f} rows and "
        f"the ends; {new:.0f} are new to a KV head at each step; {median(rates):.1f} tokens/s"
    )


@torch.inference_mode()
def main(context: Length, *, model: Model = DEFAULT_MODEL) -> None:
    sessions = [
        open_session(model=model, context=context, synthetic=each, max_new_tokens=_TOKENS) for each in (False, True)
    ]
    rounds = [[tokens_per_s(session) for session in sessions] for _ in range(_ROUNDS)]  # in turns, as speed drifts
    for session, rates in zip(sessions, zip(*rounds, strict=True), strict=True):
        report(session, rates)
