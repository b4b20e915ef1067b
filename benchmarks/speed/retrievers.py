"""Compare the decoding speed of retrievers.

Their answers alternate, because a shared machine's speed drifts by more than they differ.
"""

from statistics import median, quantiles

import torch
from msgspec.structs import replace

from benchmarks.common import (
    Length,
    Model,
    Switch,
)
from benchmarks.sessions import (
    open_session,
    tokens_per_s,
)
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.session.session import Session

ANSWER_TOKENS = 16


def rate(session: Session, settings: Settings) -> float:
    session.configure(settings, Job())
    return tokens_per_s(session)


@torch.inference_mode()
def main(
    context: Length, /, *specs: str, synthetic: Switch = False, rounds: int = 21, model: Model = DEFAULT_MODEL
) -> None:
    """
    Parameters
    ----------
    specs
        Retrievers, each with an optional n after a colon: native+tailm native+tailq:256.
    synthetic
        Use a random cache, which needs no prefill.
    """
    session = open_session(
        model=model, context=context, synthetic=synthetic, retriever="full", max_new_tokens=ANSWER_TOKENS
    )
    settings = session.settings
    parts = (spec.partition(":") for spec in specs)
    each = [replace(settings, retriever=name, n_retrieved=int(n or settings.n_retrieved)) for name, _, n in parts]
    for one in each:
        session.prepare(one, Job(), build=True)
    measured = [[rate(session, one) for one in each] for _ in range(rounds)]
    for index, spec in enumerate(specs):
        low, middle, high = quantiles(rates[index] / rates[0] for rates in measured)
        share = f"{middle:.2f} of the first (quartiles {low:.2f} and {high:.2f})"
        print(f"{spec}: {median(rates[index] for rates in measured):.1f} tokens/s, {share}")
