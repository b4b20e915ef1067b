"""How many rows the heads read for an answer, and how many of those are new. A search's speed depends on both."""

import math
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.partial import Partial
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS
from kvtui.engine.loaded_context import LoadedContext
from kvtui.job import Job
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.registry import TAILQ

RECENT_STEPS = 16
_STEPS = 48


class RowCounts(NamedTuple):
    rows_read: float | None = None  # the mean for a head and token, with the ends
    new_rows: float | None = None  # for a KV head and token: those that none of its heads read in the recent steps


def count_rows(
    cache: LoadedContext, retriever: Retriever, tokens: list[int], answered: int, tolerance: float, job: Job
) -> RowCounts:
    """Of the answer's last steps, which are read again. The answer is the last `answered` of these live tokens.

    The search reports only how many rows it read. Which rows those were is worked out from the exact scores.
    """
    if retriever.spec.tail != TAILQ or not answered:
        return RowCounts()
    steps, counts = min(answered, _STEPS), list[RowCounts]()

    def observe(layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        bound = torch.logaddexp(context.lse, live.lse) + math.log(tolerance)
        new = _new_rows(cache, layer, query, bound) if steps > RECENT_STEPS else None
        counts.append(RowCounts(None if context.rows is None else float(context.rows.float().mean()), new))

    sequence = cache.new_sequence()
    cache.runner.read(sequence, tokens[:-steps], retriever, job)
    cache.runner.read(sequence, tokens[-steps:], retriever, job, observe)
    return RowCounts(*(None if each[0] is None else fmean(each) for each in zip(*counts, strict=True)))


def _new_rows(cache: LoadedContext, layer: int, query: Tensor, bound: Tensor) -> float:
    """A head reads the keys whose scores pass `bound` [heads, steps]."""
    shape, start, new = cache.model.shape, 0, torch.zeros((), device=query.device)
    for span in cache.residency.spans_on_device(layer):
        middle = span.keys[:, max(0, FIRST_KEYS - start) : max(0, cache.context.length - LAST_KEYS - start)]
        if middle.shape[1]:
            is_read = reference.scores(query, middle, shape.scale) > bound[..., None]
            by_step = is_read.unflatten(0, (shape.kv_heads, -1)).any(1)  # [kv_heads, steps, keys]
            recently = by_step[:, :-1].unfold(1, RECENT_STEPS, 1).any(-1)
            new += (by_step[:, RECENT_STEPS:] & ~recently).sum()
        start += span.tokens
    return float(new) / shape.kv_heads / (query.shape[1] - RECENT_STEPS)
