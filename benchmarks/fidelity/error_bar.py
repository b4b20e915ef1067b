"""Compare each answer's error bar with its true error, which an exact pass over the same queries measures."""

import itertools
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.common import Length, Model
from benchmarks.sessions import open_session
from kvtui.backends.partial import Partial, merge, relative_error
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL
from kvtui.messages.error_bar import is_high
from kvtui.messages.settings import DEFAULT_TOLERANCE
from kvtui.session.session import Session


def true_error(session: Session, new_tokens: int) -> float:
    """The mean relative error of the heads' outputs, over the steps of the last answer."""
    cache, job, sequence, errors = session.cache, Job(), session.conversation.sequence, list[Tensor]()
    tokens, retriever = sequence.tokens[: sequence.computed], cache.pool.get(session.settings, job)

    def observe(layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        exact = merge(cache.residency.exact(layer, query), live)
        errors.append(relative_error(merge(context, live).out, exact.out).flatten())

    cache.runner.read(again := cache.new_sequence(), tokens[:-new_tokens], retriever, job)
    cache.runner.read(again, tokens[-new_tokens:], retriever, job, observe)
    return float(torch.cat(errors).mean())


@torch.inference_mode()
def main(
    context: Length,
    *,
    model: Model = DEFAULT_MODEL,
    text: str = "niah",
    answers: int = 8,
    tolerance: float = DEFAULT_TOLERANCE,
) -> None:
    options = {"dtype": "float32", "max_new_tokens": 24, "tolerance": tolerance}
    session, pairs = open_session(model=model, dataset=text, context=context, **options), []
    for question in itertools.islice(built_in_questions(SCORING, session.cache), answers):
        session.conversation.reset()
        answered = session.ask(question, Job())
        assert answered.estimated_error is not None
        pairs.append((answered.estimated_error, true_error(session, answered.new_tokens)))
    estimates, measured = zip(*pairs, strict=True)
    ratios = [estimate / true for estimate, true in pairs]
    print(
        f"estimated {fmean(estimates):.2%} ({min(estimates):.2%} to {max(estimates):.2%}), measured "
        f"{fmean(measured):.2%}; their ratio {min(ratios):.2f} to {max(ratios):.2f}; "
        f"{sum(map(is_high, estimates))} of {len(pairs)} answers are marked as high"
    )
