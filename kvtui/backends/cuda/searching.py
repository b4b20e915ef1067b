"""`native`'s search on CUDA: which kernels run, and which of them beside each other."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kvtui.backends.cuda.choose import choose, room_for, strongest
from kvtui.backends.cuda.overlap import meanwhile
from kvtui.backends.cuda.rows import attend_chosen, attend_picks, score_rows
from kvtui.backends.cuda.scan import best_keys, scan
from kvtui.backends.cuda.select import FAN, largest_in_blocks
from kvtui.backends.cuda.tailm import add_tail
from kvtui.backends.cuda.tailq import SampledValues, merge_tail, sample_tail
from kvtui.backends.partial import LiveLse, Partial, Picks, join_queries
from kvtui.backends.reference import Tail
from kvtui.backends.sketch import FIRST_KEYS, MOST_SCRATCH_BYTES, Rule, Sketch, candidate_count, scratch_bytes

_SCORES_AT_ONCE = 2**26
_MIN_ROWS = 16  # of a matrix product: fewer take as long


def in_chunks(query: Tensor, kv_heads: int, held: int) -> tuple[Tensor, ...]:
    """A few queries at a time, as each head's takes `held` scores, which can come to 64 MB a query."""
    return query.split(max(1, _MIN_ROWS * kv_heads // len(query), _SCORES_AT_ONCE // (len(query) * held)), dim=1)


def search(
    query: Tensor,
    sketch: tuple[Sketch, bool],
    keys: Tensor,
    values: Tensor,
    n: int,
    scale: float,
    tail: Tail | SampledValues | None,
    rule: Rule | None = None,
    live: LiveLse | None = None,
    stages: int = 4,
) -> Partial:
    """Fewer `stages` (scan, select, gather, tail) are for timing: the result is then not filled in."""
    kv_heads, length, _ = keys.shape
    if not isinstance(tail, SampledValues):
        chunks = in_chunks(query, kv_heads, length // FAN + candidate_count(n, length) * FAN)
        return join_queries([_best_n(chunk, *sketch, keys, values, n, scale, tail, stages) for chunk in chunks])
    assert rule is not None
    at_once = max(1, MOST_SCRATCH_BYTES // scratch_bytes(len(query), length, rule.tolerance))
    scans = math.ceil(query.shape[1] / at_once)

    def of_chunk(index: int) -> Partial:
        def own(whole: Tensor) -> Tensor:
            return whole.tensor_split(scans, dim=1)[index].contiguous()

        beside = (lambda: own(live())) if live else None
        return _by_weight(own(query), *sketch, keys, values, n, scale, tail, rule, beside, stages)

    return join_queries(list(map(of_chunk, range(scans))))


def _best_n(
    query: Tensor, sketch: Sketch, with_ends: bool, keys: Tensor, values: Tensor, n: int, scale: float,
    tail: Tail | None, stages: int,
) -> Partial:  # fmt: skip
    scanned, length = scan(query, sketch, scale, ends_win=with_ends), keys.shape[1]
    if stages == 1:
        return Partial(query, query)
    candidates = best_keys(scanned, sketch, with_ends, candidate_count(n, length, with_ends)).positions
    if not with_ends:
        candidates = (candidates - FIRST_KEYS).clamp_(0, length - 1)
    if stages == 2:
        return Partial(query, query)
    picks = largest_in_blocks(score_rows(query, keys, candidates, scale), candidates, min(n, length))
    kept = attend_picks(query, picks, values)
    return add_tail(kept, query, tail, scale) if tail and stages == 4 else kept


def _by_weight(
    query: Tensor, sketch: Sketch, with_ends: bool, keys: Tensor, values: Tensor, n: int, scale: float,
    tail: SampledValues, rule: Rule, live: LiveLse | None, stages: int,
) -> Partial:  # fmt: skip
    cache, (n, least) = tail.row_cache, (min(count, keys.shape[1]) for count in (n, rule.least))
    end_keys = None if not with_ends else cache.end_keys if cache else keys
    scanned = scan(query, sketch, scale, estimates=True, end_keys=end_keys)
    assert scanned.estimates is not None
    if stages == 1:
        return Partial(query, query)
    gaps = scanned.estimates.gaps
    weakest = best_keys(scanned, sketch, False, least).scores.amin(-1) if least else None
    scores = gaps.new_empty(*query.shape[:2], room_for(rule, sketch.codes.shape[1]), dtype=torch.float32)
    # Picks change no result, so their kernels run beside the others.
    with _if_wanted(n, lambda: best_keys(scanned, sketch, False, n), query.device) as best:
        chosen, masses = choose(scanned, sketch, rule, with_ends, live() if live else None, weakest)
        if stages == 2:
            return Partial(query, query)
        with meanwhile(lambda: attend_chosen(query, keys, values, chosen, scale, cache, scores), query.device) as kept:
            sampled = sample_tail(scanned, masses, sketch, tail) if stages == 4 else None
    if sampled is None:
        return Partial(query, query)
    with _if_wanted(n, lambda: strongest(chosen, scores, best, gaps, with_ends), query.device) as picks:
        found = merge_tail(*kept, masses, sampled, scanned.mapped, tail)
    return found._replace(picks=picks, rows=chosen.counts)


def _if_wanted(n: int, work: Callable[[], Picks], device: torch.device) -> AbstractContextManager[Any]:
    return meanwhile(work, device, "picks") if n else nullcontext()
