"""Checks of finished answers: KL divergence from `full`, tailM's attention error, and one step's exact recall."""

import functools

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.partial import Partial
from kvtui.engine.batch import BatchEntry
from kvtui.engine.chat_sequence import ChatSequence, HeldTurn
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import QueryRecorder
from kvtui.errors import KvtuiError
from kvtui.eval.divergence import Divergence, Reordered
from kvtui.job import Job
from kvtui.kv.residency import KVResidency
from kvtui.messages import Compared, Examine, Examined, Settings, TailChecked
from kvtui.retrieval.pool import with_retriever
from kvtui.retrieval.registry import parse_spec
from kvtui.retrieval.tail.fit import errors_by_strength

SLOW_S = 10.0


def _last(conversation: ChatSequence) -> HeldTurn:
    if conversation.last is None:
        raise KvtuiError("There is no answer to compare yet. Ask a question first.")
    return conversation.last


def _sequence_at(conversation: ChatSequence, count: int, job: Job) -> Sequence:
    """A copy of the conversation's first `count` live tokens, all computed."""
    sequence = conversation.fork_at(count)
    for _ in conversation.replay(sequence, count, job, every_token=False):
        job.progress("score", "Reading the conversation up to that step", sequence.computed, count, "tokens")
    return sequence


def compare_seconds(conversation: ChatSequence) -> float:
    """Estimate `compare`'s time: three chunked passes over the conversation, and one answer decoded by `full`."""
    cache = conversation.cache
    model, residency, backend, steps = (
        cache.model,
        cache.residency,
        cache.model.backend,
        len(_last(conversation).tokens),
    )
    parameters, width = model.config.parameters[0], len(residency.layers) * residency.shape.heads * residency.shape.dim
    passes = conversation.sequence.computed * 6 * (parameters + 2 * width * cache.context.length)
    reads = 2 + steps // 64 + (0 if backend.has_own_memory and residency.fits_on_device else steps)
    stepping = steps * backend.step_seconds(parameters * model.dtype.itemsize)
    return passes / backend.operations_per_s + stepping + reads * residency.nbytes / backend.ram_bytes_per_s


def compare(conversation: ChatSequence, settings: Settings, job: Job) -> Compared:
    cache, base = conversation.cache, conversation.base.length
    last, runner, end = _last(conversation), cache.runner, conversation.sequence.computed
    job.progress("score", "Scoring the answer against full", 0, len(last.tokens), "tokens")
    # Load these first, because a streamed `full` empties the pool and takes all the remaining memory.
    _held = [cache.pool.get(each, job) for each in set(conversation.computed_with)]
    ids, divergence, floor = conversation.sequence.tokens[:end], Divergence(), Divergence()
    full, exact = cache.pool.get(with_retriever(settings, "full"), job), conversation.fork_at(base)
    runner.read(exact, ids[base : last.start], full, job)
    asked, reordered, second = exact.snapshot(), Reordered(cache.residency), conversation.fork_at(base)
    runner.read(second, ids[base : last.start], reordered, job)
    again = runner.score(second, ids[last.start :], reordered, job)
    chunks = conversation.replay(_sequence_at(conversation, last.start, job), end, job)
    found = (row for logits in chunks for row in logits)
    for logits in runner.score(exact, ids[last.start :], full, job):
        done = len(divergence.kl)
        targets = torch.tensor(last.tokens[done : done + len(logits)], device=logits.device)
        divergence.add(logits, torch.stack([next(found) for _ in logits]), targets)
        floor.add(logits, next(again), targets)
        job.progress("score", "Scoring the answer against full", len(divergence.kl), len(last.tokens), "tokens")
    exact.rewind(asked)
    exact.tokens.append(ids[last.start])
    limit = min(len(last.tokens) + 16, settings.max_new_tokens)
    report = functools.partial(job.progress, "score", "Generating full's own answer", total=limit, unit="tokens")
    own = cache.generate(BatchEntry(exact, full, job), limit, report)
    summary, pieces = divergence.summary(), list(map(cache.template.piecewise_decoder(), last.tokens))
    figures = summary.kl["mean"], summary.kl["p99"], summary.kl["max"], summary.same_top
    return Compared(
        last.retrievers, pieces, divergence.kl, *figures, cache.template.decode(own), floor.summary().kl["mean"]
    )


def check_tail(conversation: ChatSequence, settings: Settings, job: Job) -> TailChecked:
    last, cache, residency = _last(conversation), conversation.cache, conversation.cache.residency
    recorder = QueryRecorder(len(residency.layers))
    sequence = _sequence_at(conversation, last.start, job)
    for _ in conversation.replay(sequence, conversation.sequence.computed, job, recorder, every_token=False):
        done = sequence.computed - last.start
        job.progress("score", "Checking tailM: replaying the answer", done, len(last.tokens), "tokens")
    selector = cache.pool.get(with_retriever(settings, parse_spec(settings.retriever)._replace(tail=None)), job)
    errors = []
    for layer, tail in enumerate(cache.pool.tails.load(settings).gated_tails()):
        job.progress("score", "Checking tailM against exact attention", layer, len(residency.layers), "layers")
        errors.append(
            errors_by_strength(residency, selector, tail, layer, recorder.layer(layer), [0.0, 1.0]).mean((1, 2))
        )
    without_tail, with_tail = torch.stack(errors).mean(0).tolist()
    return TailChecked(without_tail, with_tail, len(last.tokens))


def examine(conversation: ChatSequence, command: Examine, job: Job) -> Examined:
    """Rerun one step in a fork of the conversation, with its own retriever, and compare it with exact attention."""
    index, residency = _live_index(conversation, command), conversation.cache.residency
    figures = torch.ones(2, len(residency.layers), residency.shape.heads)  # what reading every key gives

    def observe(layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        job.progress("score", "Examining the step against exact attention", layer, len(residency.layers), "layers")
        assert context.picks is not None
        figures[:, layer] = _mass_and_recall(residency, layer, query, context.picks.positions[:, 0]).cpu()

    if not parse_spec(conversation.settings_at(index).retriever).entry.exact:
        next(conversation.replay(_sequence_at(conversation, index, job), index + 1, job, observe))
    return Examined(command.turn, command.step, *(each.numpy().tobytes() for each in figures))


def _live_index(conversation: ChatSequence, command: Examine) -> int:
    turns = conversation.turns
    if not (0 <= command.turn < len(turns) and 0 <= command.step < len(turns[command.turn].tokens)):
        raise KvtuiError(
            f"This conversation has no token {command.step + 1:,} in an answer {command.turn + 1:,}. "
            "Choose a token of an answer that has ended since the conversation began."
        )
    return turns[command.turn].start + command.step


def _mass_and_recall(residency: KVResidency, layer: int, query: Tensor, picked: Tensor) -> Tensor:
    """One query [heads, 1, dim] and its picks [heads, n] -> [2, heads]."""
    spans = (span.keys.to(residency.device) for span in residency.context.spans(layer))
    scores = torch.cat([reference.scores(query, keys, residency.shape.scale)[:, 0] for keys in spans], -1)
    found, weakest = scores.gather(-1, picked), scores.topk(picked.shape[-1]).values[:, -1:]
    mass = (found.logsumexp(-1) - scores.logsumexp(-1)).exp().clamp(max=1.0)
    return torch.stack([mass, (found >= weakest).float().mean(-1)])  # by score, so that a tie is no miss
