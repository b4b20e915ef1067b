"""`kvtui eval`: score each retriever against `full` on the same cache, with teacher forcing."""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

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
Once = Callable[[object, Any, Callable[[], Any]], Any]  # a key, the result's type, and the work that gives it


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
    repeat: dict[str, Any] | None = None


class _Tally(Struct, frozen=True):
    """What one sample showed of one retriever."""

    tokens: list[list[float]]  # as in `Divergence`
    attention: dict[str, float]  # as in `AttentionProbe`
    streamed_bytes: int
    keys_read: int  # a user's retriever tells this only by running


class _Candidate(NamedTuple):
    cache: LoadedContext
    settings: Settings
    retriever: Retriever
    sequence: Sequence
    is_probed: bool = True

    def probe(self) -> AttentionProbe:
        # The first token that is scored is the prompt's last, which some retrievers treat apart.
        return AttentionProbe(self.cache.residency, first=int(self.retriever.reads_prompts))

    def streamed_bytes(self) -> int:
        return (self.retriever.traffic() or Traffic()).streamed_bytes


def _afresh(key: object, kind: Any, work: Callable[[], Any]) -> Any:
    return work()


def _own_answers(
    full: _Candidate, questions: Iterable[str], wanted: int | None, job: Job, once: Once
) -> Iterator[Sample]:
    cache, settings, count = full.cache, full.settings, 0
    for question in questions:
        prompt = cache.template.turn(question, first=True, thinking=settings.thinking)
        ask = partial(cache.answer_alone, full.sequence, prompt, full.retriever, settings.max_new_tokens, job)
        yield prompt, (answer := once(("answer", prompt), list[int], ask))
        count += len(answer)
        if wanted is not None and count >= wanted:
            return


def enough_text(text: str, tokens: int | None) -> str:
    """As much of a continuation as scoring so many tokens can need."""
    return text if tokens is None else text[: (tokens + 2) * _LONGEST_TOKEN]


def _continuation(cache: LoadedContext, text: str, wanted: int | None, job: Job) -> Sample:
    limit = min(wanted + 1 if wanted else 2**31, cache.room(0))
    ids = cache.template.encode(enough_text(text, limit - 1))[0]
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
    prompts: Collection[str] | None = None,
    text: str | None = None,
    reference_cache: LoadedContext | None = None,
    once: Once = _afresh,
) -> list[Fidelity]:
    """Score the retriever of each settings against `full`, on `reference_cache` if another checkpoint is to judge.

    Each of `full`'s answers and its scoring go through `once`, which may have them from a run that was killed.
    """
    # The exact ones come last, because a streaming retriever empties the pool and takes the remaining memory.
    by_turn = sorted(each, key=lambda settings: parse_spec(settings.retriever).entry.exact)
    held = {settings: cache.pool.get(settings, job) for settings in by_turn}
    candidates = [_Candidate(cache, settings, held[settings], cache.new_sequence()) for settings in each]
    cache, exact = reference_cache or cache, with_retriever(each[0], "full")
    full = _Candidate(cache, exact, cache.pool.get(exact, job), cache.new_sequence(), False)
    floor = _Candidate(cache, exact, Reordered(cache.residency), cache.new_sequence(), False)
    if text is not None:
        samples: Iterable[Sample] = [(only := _continuation(cache, text, tokens, job))]
        tokens = len(only[1])
    else:
        tokens = tokens or (None if prompts else DEFAULT_TOKENS)
        samples = _own_answers(full, prompts or built_in_questions(SCORING, cache), tokens, job, once)
    scored, tallies = list[tuple[Sample, int]](), []

    def report(done: int) -> None:
        job.progress("score", "Scoring against full", min(len(scored) + done, tokens or 2**31), tokens, "tokens")

    report(0)
    for sample in samples:
        score = partial(_score, sample, full, [*candidates, floor], job, report)
        tallies.append(once(("scores", sample), list[_Tally], score))
        scored += ((sample, index) for index in range(len(sample[1])))
    *by_candidate, noise = zip(*tallies, strict=True)
    noise_floor = _divergence(noise).summary().kl["mean"]
    return [_report(*pair, scored, full, noise_floor) for pair in zip(candidates, by_candidate, strict=True)]


def _score(
    sample: Sample, full: _Candidate, candidates: list[_Candidate], job: Job, report: Callable[[int], None]
) -> list[_Tally]:
    """Score all candidates in lockstep, so that only one chunk of logits is held."""
    prompt, targets = sample
    ids, before = prompt[-1:] + targets[:-1], [each.streamed_bytes() for each in candidates]
    for each in (full, *candidates):
        each.sequence.trim(0)
        if len(prompt) > 1:
            each.sequence.mark_prompt(len(prompt))
        each.cache.runner.read(each.sequence, prompt[:-1], each.retriever, job)
    divergences, probes = [Divergence() for _ in candidates], [each.probe() for each in candidates]
    passes = [
        each.cache.runner.score(each.sequence, ids, each.retriever, job, probe if each.is_probed else None)
        for each, probe in zip(candidates, probes, strict=True)
    ]
    for reference in full.cache.runner.score(full.sequence, ids, full.retriever, job):
        done = len(divergences[0].tokens)
        right = torch.tensor(targets[done : done + len(reference)], device=reference.device)
        for divergence, chunks in zip(divergences, passes, strict=True):
            divergence.add(reference, next(chunks), right)
        report(done + len(reference))
    return [
        _Tally(found.tokens, dict(probe.sums), each.streamed_bytes() - then, each.retriever.info.keys_read)
        for each, found, probe, then in zip(candidates, divergences, probes, before, strict=True)
    ]


def _divergence(tallies: Iterable[_Tally]) -> Divergence:
    return Divergence(token for tally in tallies for token in tally.tokens)


def _report(
    candidate: _Candidate, tallies: tuple[_Tally, ...], scored: list[tuple[Sample, int]], full: _Candidate, floor: float
) -> Fidelity:
    cache, divergence = candidate.cache, _divergence(tallies)
    summary, retriever, decode = divergence.summary(), candidate.retriever, cache.template.decode
    sums = {name: sum(tally.attention[name] for tally in tallies) for name in tallies[0].attention}
    means = {name: total / sums["count"] for name, total in sums.items()}
    worst = []
    for kl, ((prompt, targets), index) in heapq.nlargest(
        _WORST_SHOWN, zip(divergence.kl, scored, strict=True), key=lambda pair: pair[0]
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
        recall=means.get("recall"),
        attention_error=means["error"],
        estimated_error=means.get("estimated"),
        rows_read=means.get("rows") or tallies[-1].keys_read,
        tolerance=candidate.settings.tolerance if retriever.spec.tail == TAILQ else None,
        streamed_bytes=sum(tally.streamed_bytes for tally in tallies),
        worst=worst,
        ran_as=str(retriever.spec),
        reference=str(full.retriever.spec),
        n_retrieved=candidate.settings.n_retrieved,
        kernel=retriever.info.kernel,
        model=cache.model.config.name,
        random_weights=cache.model.config.folder is None,
        device=str(cache.model.device),
        dtype=cache.model.identity.dtype,
        noise_floor=floor,
        reference_model=full.cache.model.config.name,
    )
