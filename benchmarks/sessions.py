"""Opening a session, timing its answers and scoring its logits, for the benchmarks that run the engine."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from kvtui.engine.watching import QueryRecorder
from kvtui.eval.divergence import Divergence
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.environment import default_cache_dir
from kvtui.session.session import Session

QUESTION = "What is the text about?"


def open_session(**settings: Any) -> Session:
    """Open a text in the user's cache folder, so that a second run needs no prefill."""
    session = Session()
    session.open(Settings(cache_dir=default_cache_dir(), **settings), Job(), strict=True)
    return session


@contextmanager
def temporary_session(job: Job | None = None, **settings: Any) -> Iterator[Session]:
    """Prefill a text into a temporary cache folder."""
    with tempfile.TemporaryDirectory() as folder, closing(Session()) as session:
        session.open(Settings(cache_dir=folder, **settings), job or Job(), strict=True)
        yield session


def tokens_per_s(session: Session) -> float:
    """The decoding speed of one answer in a new conversation."""
    session.conversation.reset()
    return session.ask(QUESTION, Job(), to_the_limit=True).tokens_per_s or 0.0


def logits_of(session: Session, tokens: list[int]) -> Tensor:
    """The logits [tokens, vocabulary] of tokens that follow the context, under the session's retriever."""
    cache, job = session.cache, Job()
    return torch.cat(list(cache.runner.score(cache.new_sequence(), tokens, cache.pool.get(session.settings, job), job)))


def answer_queries(session: Session, questions: int, tokens: int) -> QueryRecorder:
    """Answer the first built-in questions, and record the attention queries of the answers' tokens."""
    cache, job = session.cache, Job()
    retriever, recorder = cache.pool.get(session.settings, job), QueryRecorder(len(cache.residency.layers))
    for question in itertools.islice(built_in_questions(SCORING, cache), questions):
        prompt = cache.template.turn(question, first=True, thinking=False)
        answer = cache.answer_alone(cache.new_sequence(), prompt, retriever, tokens, job)
        cache.runner.read(sequence := cache.new_sequence(), prompt, retriever, job)
        cache.runner.read(sequence, answer, retriever, job, recorder)
    return recorder


def describe_kl(divergence: Divergence) -> str:
    summary = divergence.summary()
    kl = f"mean KL {summary.kl['mean']:.2e} ± {summary.kl['stderr']:.0e}, largest {summary.kl['max']:.1e}"
    return f"{kl}; the same top token in {summary.same_top:.1%} of {len(divergence.kl)}"
