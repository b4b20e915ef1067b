"""`native`'s search on CUDA: which kernels run, and which of them beside each other."""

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
from kvtui.backends.sketch import FIRST_KEYS, TAIL_SAMPLES, Rule, Sketch, candidate_count

_SCORES_AT_ONCE, _SCRATCH_BYTES = 2**26, 400 * 2**20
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
    found, first = [], 0
    bytes_each = len(query) * (3 * length + 16 * room_for(rule, length) + 8 * TAIL_SAMPLES)
    for chunk in query.tensor_split(-(-query.shape[1] // max(1, _SCRATCH_BYTES // bytes_each)), dim=1):
        own, first = slice(first, first + chunk.shape[1]), first + chunk.shape[1]
        beside = live and (lambda own=own: live()[:, own].contiguous())
        found.append(_by_weight(chunk, *sketch, keys, values, n, scale, tail, rule, beside, stages))
    return join_queries(found)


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
    best = {count: best_keys(scanned, sketch, False, count) for count in {n, least} if count}
    weakest = best[least].scores.amin(-1) if least else None
    chosen, masses = choose(scanned, sketch, rule, with_ends, live and live(), weakest)
    if stages == 2:
        return Partial(query, query)

    def read() -> tuple[Tensor, Tensor, Picks | None]:
        scores = torch.empty_like(chosen.positions, dtype=torch.float32) if n else None
        out, lse = attend_chosen(query, keys, values, chosen, scale, cache, scores)
        return out, lse, strongest(chosen, scores, best[n], scanned.estimates.gaps, with_ends) if n else None

    with meanwhile(read, query.device) as (out, lse, picks):
        sampled = sample_tail(scanned, masses, sketch, tail) if stages == 4 else None
    if sampled is None:
        return Partial(query, query)
    return merge_tail(out, lse, masses, sampled, scanned.mapped, tail)._replace(picks=picks, rows=chosen.counts)
