"""`kvtui eval`: score each retriever against `full` on the same cache, with teacher forcing."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from msgspec import Struct

from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.sequence import Sequence
from kvtui.errors import KvtuiError
from kvtui.eval.attention import AttentionProbe
from kvtui.eval.divergence import Divergence, Reordered
from kvtui.eval.questions import SCORING, built_in_questions
from kvtui.job import Job
from kvtui.messages import Settings, Traffic
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.pool import with_retriever
from kvtui.retrieval.registry import TAILQ, parse_spec

DEFAULT_TOKENS = 512
_WORST_SHOWN = 3
_TOKENS_BEFORE, _TOKENS_AFTER = 12, 4
_LONGEST_TOKEN = 64  # characters; bounds how much of a long file is tokenised
Sample = tuple[list[int], list[int]]  # tokens that are only read, and the tokens after them that are scored


class WorstToken(Struct, frozen=True):
    kl: float
    before: str
    token: str
    after: str


class Fidelity(Struct, frozen=True):
    retriever: str
    context_tokens: int
    scored_tokens: int
    kl: dict[str, float]
    same_top: float
    ppl_ratio: float
    rms_delta_p: float
    recall: float | None
    attention_error: float
    estimated_error: float | None  # the error bar of the same heads and tokens
    rows_read: float  # exactly: the mean for a head and token, with the ends
    tolerance: float | None  # under +tailq
    streamed_bytes: int
    worst: list[WorstToken]
    ran_as: str
    reference: str
    n_retrieved: int
    kernel: str
    model: str
    random_weights: bool
    device: str
    dtype: str
    noise_floor: float  # the mean KL between two exact runs that differ only in the order of their sums
    reference_model: str


@dataclass
class _Candidate:
    cache: LoadedContext
    settings: Settings
    retriever: Retriever
    sequence: Sequence
    probe: AttentionProbe | None
    divergence: Divergence = field(default_factory=Divergence)


def _own_answers(
    cache: LoadedContext, full: Retriever, questions: Iterable[str], wanted: int | None, settings: Settings, job: Job
) -> Iterator[Sample]:
    sequence, count = cache.new_sequence(), 0
    for question in questions:
        prompt = cache.template.turn(question, first=True, thinking=settings.thinking)
        answer = cache.answer_alone(sequence, prompt, full, settings.max_new_tokens, job)
        yield prompt, answer
        count += len(answer)
        if wanted is not None and count >= wanted:
            return


def _continuation(cache: LoadedContext, text: str, wanted: int | None, job: Job) -> Sample:
    limit = min(wanted + 1 if wanted else 2**31, cache.room(0))
    ids = cache.template.encode(text[: (limit + 1) * _LONGEST_TOKEN])[0]
    if len(ids) < 2:
        raise KvtuiError(f"The --text file has {len(ids)} tokens, and scoring takes two or more. Give a longer one.")
    if len(ids) > limit == cache.room(0):
        job.notice(f"Only the first {limit:,} tokens of --text fit the model's window after the context.", warning=True)
    return ids[:1], ids[1:limit]


def evaluate(
    cache: LoadedContext,
    each: list[Settings],
    job: Job,
    tokens: int | None = None,
    prompts: list[str] | None = None,
    text: str | None = None,
    reference_cache: LoadedContext | None = None,
) -> list[Fidelity]:
    """Score the retriever of each settings against `full`, on `reference_cache` if another checkpoint is to judge."""
    # Build and hold these first, because a streaming retriever empties the pool and takes the remaining memory.
    _held = [cache.pool.get(settings, job) for settings in each if not parse_spec(settings.retriever).entry.exact]
    candidates = [
        _Candidate(
            cache, settings, cache.pool.get(settings, job), cache.new_sequence(), AttentionProbe(cache.residency)
        )
        for settings in each
    ]
    cache, exact = reference_cache or cache, with_retriever(each[0], "full")
    full = _Candidate(cache, exact, cache.pool.get(exact, job), cache.new_sequence(), None)
    floor = _Candidate(cache, exact, Reordered(cache.residency), cache.new_sequence(), None)
    if text is not None:
        samples: Iterable[Sample] = [(only := _continuation(cache, text, tokens, job))]
        tokens = len(only[1])
    else:
        tokens = tokens or (None if prompts else DEFAULT_TOKENS)
        questions = prompts or built_in_questions(SCORING, cache)
        samples = _own_answers(cache, full.retriever, questions, tokens, each[0], job)
    scored: list[tuple[Sample, int]] = []
    job.progress("score", "Scoring against full", 0, tokens, "tokens")
    for sample in samples:
        for done in _score(sample, full, [*candidates, floor], job):
            job.progress("score", "Scoring against full", min(len(scored) + done, tokens or 2**31), tokens, "tokens")
        scored += ((sample, index) for index in range(len(sample[1])))
    noise_floor = floor.divergence.summary().kl["mean"]
    return [_report(candidate, scored, full, noise_floor) for candidate in candidates]


def _score(sample: Sample, full: _Candidate, candidates: list[_Candidate], job: Job) -> Iterator[int]:
    """Score all candidates in lockstep, so that only one chunk of logits is held. Yields the count of tokens done."""
    prompt, targets = sample
    ids, done = prompt[-1:] + targets[:-1], 0
    for each in (full, *candidates):
        each.sequence.trim(0)
        each.cache.runner.read(each.sequence, prompt[:-1], each.retriever, job)
    references, *passes = (
        each.cache.runner.score(each.sequence, ids, each.retriever, job, each.probe) for each in (full, *candidates)
    )
    for reference in references:
        right = torch.tensor(targets[done : done + len(reference)], device=reference.device)
        for candidate, chunks in zip(candidates, passes, strict=True):
            candidate.divergence.add(reference, next(chunks), right)
        done += len(reference)
        yield done


def _report(candidate: _Candidate, scored: list[tuple[Sample, int]], full: _Candidate, noise_floor: float) -> Fidelity:
    assert candidate.probe is not None
    cache = candidate.cache
    summary, retriever, decode = candidate.divergence.summary(), candidate.retriever, cache.template.decode
    worst = []
    for kl, ((prompt, targets), index) in heapq.nlargest(
        _WORST_SHOWN, zip(candidate.divergence.kl, scored, strict=True), key=lambda pair: pair[0]
    ):
        before = decode((prompt + targets[:index])[-_TOKENS_BEFORE:])
        worst.append(
            WorstToken(kl, before, decode(targets[index : index + 1]), decode(targets[index + 1 :][:_TOKENS_AFTER]))
        )
    return Fidelity(
        retriever=candidate.settings.retriever,
        context_tokens=cache.context.length,
        scored_tokens=len(scored),
        kl=summary.kl,
        same_top=summary.same_top,
        ppl_ratio=summary.ppl_ratio,
        rms_delta_p=summary.rms_delta_p,
        recall=candidate.probe.recall,
        attention_error=candidate.probe.error,
        estimated_error=candidate.probe.estimated_error,
        rows_read=candidate.probe.rows_read or retriever.info.keys_read,
        tolerance=candidate.settings.tolerance if retriever.spec.tail == TAILQ else None,
        streamed_bytes=(retriever.traffic() or Traffic()).streamed_bytes,
        worst=worst,
        ran_as=str(retriever.spec),
        reference=str(full.retriever.spec),
        n_retrieved=candidate.settings.n_retrieved,
        kernel=retriever.info.kernel,
        model=cache.model.config.name,
        random_weights=cache.model.config.folder is None,
        device=str(cache.model.device),
        dtype=cache.model.identity.dtype,
        noise_floor=noise_floor,
        reference_model=full.cache.model.config.name,
    )
