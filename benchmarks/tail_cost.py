"""Speeds side by side. The retrievers' answers alternate, as a shared machine's speed drifts by more than they differ.

uv run python benchmarks/tail_cost.py 8k real native+tailm native+tailq native+tailq:256
uv run python benchmarks/tail_cost.py 30k synthetic native+tailm native+tailq

A number after a colon is n.
"""

import sys
from statistics import median, quantiles

import torch
from msgspec.structs import replace

from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.environment import default_cache_dir
from kvtui.session.session import Session
from kvtui.units import parse_tokens

ROUNDS, ANSWER_TOKENS = 21, 16


def rate(session: Session, settings: Settings) -> float:
    session.configure(settings, Job())
    session.conversation.reset()
    return session.ask("What is the text about?", Job(), to_the_limit=True).tokens_per_s


def main(length: str, kind: str, *specs: str) -> None:
    chosen = {"context": parse_tokens(length), "synthetic": kind == "synthetic", "max_new_tokens": ANSWER_TOKENS}
    session, settings = Session(), Settings(cache_dir=default_cache_dir(), **chosen)
    parts = (spec.partition(":") for spec in specs)
    each = [replace(settings, retriever=name, n_retrieved=int(n or settings.n_retrieved)) for name, _, n in parts]
    session.load(settings, Job())
    for one in each:
        session.prepare(one, Job(), build=True)
    rounds = [[rate(session, one) for one in each] for _ in range(ROUNDS)]
    for index, spec in enumerate(specs):
        low, middle, high = quantiles(rates[index] / rates[0] for rates in rounds)
        share = f"{middle:.2f} of the first (quartiles {low:.2f} and {high:.2f})"
        print(f"{spec}: {median(rates[index] for rates in rounds):.1f} tokens/s, {share}")


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
