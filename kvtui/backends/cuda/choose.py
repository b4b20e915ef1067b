"""Choosing keys by weight in Triton, as `reference.chosen_by_weight` does: a count, and then a compaction.

Both look only into the *hot* runs, whose peaks reach the bound. The compaction also sums the masses of the keys that
it leaves, which is all that sampling them needs. Scores are in bits, as the scan leaves them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.scan import LN2, NOTHING, RUN, Scanned, end_count, end_position
from kvtui.backends.cuda.select import largest_in_blocks
from kvtui.backends.partial import Picks
from kvtui.backends.sketch import BLOCK_ROWS, DOUBLINGS, FIRST_KEYS, LAST_KEYS, Rule, Sketch

SPAN = 1024  # runs, for one program
_MIN_SPANS = 64  # so that one compiled kernel serves up to a million keys
_HOT_AT_ONCE, _WARPS, _PICKS_AT_ONCE = 64, 4, 1024
_FEW_SPANS = 2  # then each has so many of the hot runs, and there are so few programs, that wider ones are faster
_BOUNDS = tl.constexpr(DOUBLINGS + 2)  # of a query: the tolerance, its doublings, and the weakest of the least rows
_RUN, _BLOCK_RUNS = tl.constexpr(RUN), tl.constexpr(BLOCK_ROWS // RUN)


class Chosen(NamedTuple):
    """Each is [heads, queries, ...]."""

    positions: Tensor  # int32, among the rows: the ends, and then the chosen keys in order. The rest is not written
    counts: Tensor  # int32


class Masses(NamedTuple):
    """Of the keys that were not chosen. Each is [heads, queries, ...], and a key weighs 2 ** (estimate - level)."""

    level: Tensor  # the log of the context's estimated mass
    spans: Tensor
    blocks: Tensor  # of the keys that share a mean
    runs: Tensor  # running sums within each span


@triton.jit
def _cuts(bound: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    """The least gap that reaches the bound in each run. It is rounded as the gaps are, so no such key is missed."""
    return tl.clamp(bound - peaks, -60000.0, 1.0).to(tl.float16)


@triton.jit
def _hot_runs(
    hot: tl.tensor, first: tl.tensor, count: tl.tensor, gaps: tl.tensor, peaks: tl.tensor, HOT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Some of a span's hot runs: which of them exist, their numbers, their gaps [HOT, RUN] and their peaks."""
    slot = first + tl.arange(0, HOT)
    run = tl.load(hot + slot, mask=slot < count, other=0).to(tl.int32)
    gap = tl.load(gaps + run[:, None] * _RUN + tl.arange(0, _RUN), mask=(slot < count)[:, None], other=float("-inf"))
    return slot < count, run, gap, tl.load(peaks + run)


@triton.jit(do_not_specialize=["width"])
def _count(
    peaks: tl.tensor, gaps: tl.tensor, parts: tl.tensor, live: tl.tensor, weakest: tl.tensor, level: tl.tensor,
    bounds: tl.tensor, counts: tl.tensor, hot: tl.tensor, hot_counts: tl.tensor, log_tolerance: tl.tensor,
    width: tl.tensor, runs: tl.tensor, PARTS: tl.constexpr, SPAN: tl.constexpr, HOT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """List one span's hot runs, and count how many of their keys reach each of the query's bounds."""
    row, span, part, run = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.arange(0, PARTS), tl.arange(0, SPAN)
    at, start, kind = row * tl.num_programs(0) + span, row * runs + span * SPAN, tl.arange(0, _BOUNDS)
    await_inputs(EARLY)
    each = tl.load(parts + row * width + part, mask=part < width, other=NOTHING)
    peak = tl.load(peaks + start + run, mask=run < runs - span * SPAN, other=NOTHING)
    beside = NOTHING if live is None else tl.load(live + row) / LN2
    floor = float("inf") if weakest is None else tl.load(weakest + row)
    top = tl.max(each, 0)
    own = top + tl.log2(tl.sum(tl.exp2(each - top), 0))
    lowest = tl.maximum(own, beside) + tl.log2(1 + tl.exp2(-tl.abs(own - beside))) + log_tolerance
    bound = tl.where(kind == _BOUNDS - 1, floor, lowest + kind)
    is_hot = ((_cuts(tl.minimum(lowest, floor), peak) <= 0) & (peak > NOTHING)).to(tl.int32)
    tl.store(hot + start + tl.cumsum(is_hot, 0) - 1, run.to(tl.int16), mask=is_hot > 0)
    count, found = tl.sum(is_hot, 0), tl.zeros([HOT, _BOUNDS], tl.int32)
    tl.debug_barrier()
    for first in tl.range(0, count, HOT, num_stages=1):
        _, _, gap, of_hot = _hot_runs(hot + start, first, count, gaps + start * _RUN, peaks + start, HOT)
        packed = tl.zeros([HOT, _RUN], tl.int32)  # a byte for each bound
        for byte in tl.static_range(_BOUNDS):
            cuts = _cuts(floor if byte == _BOUNDS - 1 else lowest + byte, of_hot)
            packed += tl.where(gap >= cuts[:, None], 1 << 8 * byte, 0)
        found += tl.sum(packed, 1)[:, None] >> 8 * kind[None, :] & 255
    tl.store(counts + at * _BOUNDS + kind, tl.sum(found, 0))
    tl.store(hot_counts + at, count)
    if span == 0:
        tl.store(bounds + row * _BOUNDS + kind, bound)
        tl.store(level + row, own)


@triton.jit
def _bound_within_budget(
    bounds: tl.tensor, counts: tl.tensor, row: tl.tensor, queries: tl.tensor, budget: tl.tensor, GROUP: tl.constexpr,
    SPANS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The query's bound, and how many keys reach it in the spans before this one."""
    spans, span, kind = tl.num_programs(0), tl.arange(0, SPANS)[:, None], tl.arange(0, _BOUNDS)
    counts, first = counts + span * _BOUNDS + kind, row // (GROUP * queries) * GROUP * queries + row % queries
    wanted, before = (
        tl.zeros([SPANS, _BOUNDS], tl.int32),
        tl.load(counts + row * spans * _BOUNDS, span < tl.program_id(0), 0),
    )
    for head in tl.static_range(GROUP):
        wanted += tl.load(counts + (first + head * queries) * spans * _BOUNDS, mask=span < spans, other=0)
    is_over = (tl.sum(wanted, 0) > GROUP * budget) & (kind < _BOUNDS - 2)
    bound, before = tl.load(bounds + row * _BOUNDS + kind), tl.sum(before, 0)
    return tl.min(tl.where(is_over, float("inf"), bound), 0), tl.max(tl.where(is_over, 0, before), 0)


@triton.jit(do_not_specialize=["queries", "budget", "room", "ends", "skipped", "length"])
def _split(
    peaks: tl.tensor, gaps: tl.tensor, bounds: tl.tensor, counts: tl.tensor, hot: tl.tensor, hot_counts: tl.tensor,
    positions: tl.tensor, totals: tl.tensor, level: tl.tensor, of_spans: tl.tensor, of_blocks: tl.tensor,
    of_runs: tl.tensor, queries: tl.tensor, budget: tl.tensor, room: tl.tensor, ends: tl.tensor, skipped: tl.tensor,
    length: tl.tensor, runs: tl.tensor, GROUP: tl.constexpr, SPANS: tl.constexpr, SPAN: tl.constexpr,
    HOT: tl.constexpr, ENDS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """List one span's chosen keys, whose gaps become -inf. The runs' masses become running sums without those keys."""
    row, span, lane = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.arange(0, _RUN)
    at, start, positions = row * tl.num_programs(0) + span, row * runs + span * SPAN, positions + row * room
    await_inputs(EARLY)
    count, base = tl.load(hot_counts + at), tl.load(level + row)
    bound, listed = _bound_within_budget(bounds, counts, row, queries, budget, GROUP, SPANS)
    listed += ends
    for first in tl.range(0, count, HOT, num_stages=1):
        exists, run, gap, peak = _hot_runs(hot + start, first, count, gaps + start * _RUN, peaks + start, HOT)
        is_chosen = gap >= _cuts(bound, peak)[:, None]
        in_run = tl.sum(is_chosen.to(tl.int32), 1)
        place = (listed - 1 + tl.cumsum(in_run, 0) - in_run)[:, None] + tl.cumsum(is_chosen.to(tl.int32), 1)
        is_chosen &= place < room  # only ties can pass it
        tl.store(positions + place, (span * SPAN + run[:, None]) * _RUN + lane - skipped, mask=is_chosen)
        left = tl.where(is_chosen, float("-inf"), gap.to(tl.float32))
        tl.store(gaps + (start + run[:, None]) * _RUN + lane, left.to(tl.float16), mask=exists[:, None])
        tl.store(of_runs + start + run, tl.sum(tl.exp2(left), 1), mask=exists)
        listed += tl.sum(in_run, 0)
    if span == tl.num_programs(0) - 1:
        end = tl.arange(0, ENDS)
        tl.store(positions + end, end_position(end, ends, length), mask=end < ends)
        tl.store(totals + row, tl.minimum(listed, room))
    tl.debug_barrier()
    every, block = tl.arange(0, SPAN), tl.arange(0, SPAN // _BLOCK_RUNS)
    inside = every < runs - span * SPAN
    sums = tl.load(of_runs + start + every, inside, 0.0) * tl.exp2(
        tl.load(peaks + start + every, inside, NOTHING) - base
    )
    each = tl.sum(tl.reshape(sums, (SPAN // _BLOCK_RUNS, _BLOCK_RUNS)), 1)
    tl.store(of_runs + start + every, tl.cumsum(sums, 0), mask=inside)
    tl.store(of_blocks + start // _BLOCK_RUNS + block, each, mask=block * _BLOCK_RUNS < runs - span * SPAN)
    tl.store(of_spans + at, tl.sum(each, 0))


@triton.jit(do_not_specialize=["room", "n", "padded", "skipped"])
def _list_picks(
    positions: tl.tensor, counts: tl.tensor, scores: tl.tensor, best: tl.tensor, estimates: tl.tensor, gaps: tl.tensor,
    all_positions: tl.tensor, all_scores: tl.tensor, room: tl.tensor, n: tl.tensor, padded: tl.tensor,
    skipped: tl.tensor, TILE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The rows that were read, and then those of the best estimates that were not. All other scores are -inf."""
    row, slot = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(EARLY)
    is_read, is_best = slot < tl.load(counts + row), (slot >= room) & (slot < room + n)
    key = tl.load(best + row * n + slot - room, mask=is_best, other=0)
    is_best &= tl.load(gaps + row * padded + key, mask=is_best, other=0.0) > float("-inf")
    score = tl.load(estimates + row * n + slot - room, mask=is_best, other=float("-inf")) * LN2
    score = tl.where(is_read, tl.load(scores + row * room + slot, mask=is_read), score)
    position = tl.load(positions + row * room + slot, mask=is_read, other=0)
    tl.store(all_positions + row * (room + n) + slot, tl.where(is_best, key - skipped, position), mask=slot < room + n)
    tl.store(all_scores + row * (room + n) + slot, score, mask=slot < room + n)


def padded_spans(spans: int) -> int:
    return max(_MIN_SPANS, triton.next_power_of_2(spans))


def room_for(rule: Rule, length: int) -> int:
    """The most rows that one head can read. Fewer than 1 / share keys pass a share, but the gaps are rounded."""
    return min(length, end_count(length) + math.ceil(1.02 * max(1 / rule.tolerance, rule.least)) + 8)


def choose(
    scanned: Scanned, keys: Sketch, rule: Rule, with_ends: bool, live: Tensor | None, weakest: Tensor | None
) -> tuple[Chosen, Masses]:
    """`live` is the live tokens' lse, and `weakest` the lowest estimate of the rule's least rows, if it has any."""
    assert scanned.estimates is not None
    (gaps, of_runs, parts), peaks, (kv_heads, length, _) = scanned.estimates, scanned.peaks, keys.codes.shape
    (heads, queries, runs), room, width = peaks.shape, room_for(rule, length), parts.shape[2]
    spans = triton.cdiv(runs, SPAN)
    at_once, warps = (4 * _HOT_AT_ONCE, 2 * _WARPS) if spans <= _FEW_SPANS else (_HOT_AT_ONCE, _WARPS)
    options = early(gaps) | {"num_warps": warps}

    def new(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return peaks.new_empty(heads, queries, *size, dtype=dtype)

    chosen = Chosen(new(room, dtype=torch.int32), new(dtype=torch.int32))
    masses = Masses(new(), new(spans), new(runs * RUN // BLOCK_ROWS), of_runs)
    bounds, counts = new(_BOUNDS.value), new(spans, _BOUNDS.value, dtype=torch.int32)
    hot = new(runs, dtype=torch.int16), new(spans, dtype=torch.int32)
    _count[spans, heads * queries](
        peaks, gaps, parts, live, weakest, masses.level, bounds, counts, *hot, math.log2(rule.tolerance), width, runs,
        max(256, triton.next_power_of_2(width)), SPAN, at_once, **options,
    )  # fmt: skip
    ends, skipped = (end_count(length), 0) if with_ends else (0, FIRST_KEYS)
    _split[spans, heads * queries](
        peaks, gaps, bounds, counts, *hot, *chosen, *masses, queries, min(rule.budget, length), room, ends, skipped,
        length, runs, heads // kv_heads, padded_spans(spans), SPAN, at_once,
        triton.next_power_of_2(FIRST_KEYS + LAST_KEYS), **options,
    )  # fmt: skip
    return chosen, masses


def strongest(chosen: Chosen, scores: Tensor, best: Picks, gaps: Tensor, with_ends: bool) -> Picks:
    """As many picks as there are `best` estimates, from those and from the chosen rows, whose scores are exact."""
    (heads, queries, room), n = scores.shape, best.scores.shape[2]
    both = Picks(*(each.new_empty(heads, queries, room + n) for each in (chosen.positions, scores)))
    _list_picks[heads * queries, triton.cdiv(room + n, _PICKS_AT_ONCE)](
        *chosen, scores, *best, gaps, *both, room, n, gaps.shape[2], 0 if with_ends else FIRST_KEYS, _PICKS_AT_ONCE,
        **early(gaps),
    )  # fmt: skip
    found = largest_in_blocks(both.scores, both.positions, n)
    return Picks(found.positions.long(), found.scores)
