"""What tailM adds to a step. Answers with and without it alternate, as a shared machine's speed drifts by more.

uv run python benchmarks/tail_cost.py CONTEXT
"""

import sys
from statistics import median, quantiles

import torch
from msgspec.structs import replace

from kvtui.engine.environment import default_cache_dir
from kvtui.engine.session import Session
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.units import parse_tokens

PAIRS, ANSWER_TOKENS = 21, 32


def step_s(session: Session, settings: Settings) -> float:
    session.prepare(settings, Job())
    session.conversation.reset()
    return 1 / session.ask("What is the text about?", Job(), to_the_limit=True).tokens_per_s


def main(tokens: int) -> None:
    session, settings = Session(), Settings(context=tokens, cache_dir=default_cache_dir(), max_new_tokens=ANSWER_TOKENS)
    session.load(settings, Job())
    session.build_missing(settings, Job())
    pairs = [(step_s(session, replace(settings, retriever="native")), step_s(session, settings)) for _ in range(PAIRS)]
    low, middle, high = quantiles(corrected / plain - 1 for plain, corrected in pairs)
    without, with_tail = (1000 * median(each) for each in zip(*pairs, strict=True))
    print(f"{without:.1f} ms without, {with_tail:.1f} with: {middle:+.1%} (quartiles {low:+.1%} and {high:+.1%})")


if __name__ == "__main__":
    with torch.inference_mode():
        main(parse_tokens(sys.argv[1]))
