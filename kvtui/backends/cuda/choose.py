"""Choosing keys by weight in Triton, as `reference.chosen_by_weight` does: a count, and then a compaction.

The compaction also sums the masses of the keys that it leaves, which is all that sampling them needs.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.scan import NOTHING, Estimates, end_count, end_position
from kvtui.backends.cuda.select import largest_in_blocks
from kvtui.backends.partial import Picks
from kvtui.backends.sketch import BLOCK_ROWS, DOUBLINGS, FIRST_KEYS, Rule, Sketch

RUN, SPAN = 16, 4096  # keys: a sample finds its span first, then its run, and its key last
_MIN_SPANS = 256  # so that one compiled kernel serves up to a million keys
_COUNT_WARPS, _SPLIT_WARPS, _PICKS_AT_ONCE = 4, 4, 1024
_BOUNDS = tl.constexpr(DOUBLINGS + 2)  # of a query: the tolerance, its doublings, and the weakest of the least rows
_LN2, _BLOCK_ROWS = tl.constexpr(math.log(2)), tl.constexpr(BLOCK_ROWS)


class Chosen(NamedTuple):
    """Each is [heads, queries, ...]."""

    positions: Tensor  # int32, among the rows: the ends, and then the chosen keys in order. The rest is not written
    counts: Tensor  # int32


class Masses(NamedTuple):
    """Of the keys that were not chosen. Each is [heads, queries, ...], and a key weighs exp(estimate - level)."""

    level: Tensor  # the context's estimated lse
    spans: Tensor
    runs: Tensor  # running sums within each span
    means: Tensor  # [spans, dim]: the blocks' mean values, times their masses


@triton.jit
def _cuts(bound: tl.tensor, peaks: tl.tensor) -> tl.tensor:
    """The least gap that reaches the bound in each tile. It is rounded as the gaps are, so no such key is missed."""
    return tl.clamp(bound - peaks, -60000.0, 1.0).to(tl.float16)


@triton.jit(do_not_specialize=["width"])
def _count(
    gaps: tl.tensor, peaks: tl.tensor, parts: tl.tensor, live: tl.tensor, weakest: tl.tensor, level: tl.tensor,
    bounds: tl.tensor, counts: tl.tensor, log_tolerance: tl.tensor, width: tl.tensor, PARTS: tl.constexpr,
    TILES: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """How many of one span's keys reach each of the query's bounds."""
    row, span, spans = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.num_programs(0)
    part, tile = tl.arange(0, PARTS), (row * spans + span) * TILES + tl.arange(0, TILES)
    await_inputs(EARLY)
    each, peak = tl.load(parts + row * width + part, mask=part < width, other=NOTHING), tl.load(peaks + tile)
    beside = NOTHING if live is None else tl.load(live + row)
    floor = float("inf") if weakest is None else tl.load(weakest + row)
    top = tl.max(each, 0)
    own = top + tl.log(tl.sum(tl.exp(each - top), 0))
    first = tl.maximum(own, beside) + tl.log(1 + tl.exp(-tl.abs(own - beside))) + log_tolerance
    is_hot = _cuts(tl.minimum(first, floor), peak) <= 0
    gap = tl.load(gaps + tile[:, None] * KEYS + tl.arange(0, KEYS), mask=is_hot[:, None], other=float("-inf"))
    kind, found = tl.arange(0, _BOUNDS), tl.zeros([_BOUNDS], tl.int32)
    if tl.max(is_hot.to(tl.int32), 0) > 0:
        packed = tl.zeros([TILES, KEYS], tl.int32)  # a byte for each bound
        for each_kind in tl.static_range(_BOUNDS - (weakest is None)):
            cuts = _cuts(floor if each_kind == _BOUNDS - 1 else first + _LN2 * each_kind, peak)
            packed += tl.where(gap >= cuts[:, None], 1 << 8 * each_kind, 0)
        found = tl.sum(tl.sum(packed, 1)[:, None] >> 8 * kind[None, :] & 255, 0)
    tl.store(counts + (row * _BOUNDS + kind) * spans + span, found)
    if span == 0:
        tl.store(bounds + row * _BOUNDS + kind, tl.where(kind == _BOUNDS - 1, floor, first + kind * _LN2))
        tl.store(level + row, own)


@triton.jit
def _doublings(
    counts: tl.tensor, row: tl.tensor, queries: tl.tensor, budget: tl.tensor, GROUP: tl.constexpr, SPANS: tl.constexpr
) -> tl.tensor:
    """How often the tolerance doubles before the token's heads of this KV head fit their budget."""
    spans, span = tl.num_programs(0), tl.arange(0, SPANS)
    first, found = row // (GROUP * queries) * GROUP * queries + row % queries, 0
    for kind in tl.static_range(_BOUNDS - 2):
        if found == kind:
            wanted = tl.zeros([SPANS], tl.int32)
            for head in tl.static_range(GROUP):
                wanted += tl.load(counts + ((first + head * queries) * _BOUNDS + kind) * spans + span, span < spans, 0)
            found += (tl.sum(wanted, 0) > GROUP * budget).to(tl.int32)
    return found


@triton.jit(do_not_specialize=["queries", "budget", "room", "ends", "skipped", "length"])
def _split(
    gaps: tl.tensor, peaks: tl.tensor, bounds: tl.tensor, counts: tl.tensor, block_means: tl.tensor,
    positions: tl.tensor, totals: tl.tensor, level: tl.tensor, of_spans: tl.tensor, of_runs: tl.tensor,
    means: tl.tensor, queries: tl.tensor, budget: tl.tensor, room: tl.tensor, ends: tl.tensor, skipped: tl.tensor,
    length: tl.tensor, GROUP: tl.constexpr, SPANS: tl.constexpr, SPAN: tl.constexpr, RUN: tl.constexpr,
    KEYS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """List one span's chosen keys, whose gaps become -inf, and sum the masses of the others."""
    row, span, spans = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.num_programs(0)
    at, run, column, every = row * spans + span, tl.arange(0, SPAN // RUN), tl.arange(0, PADDED), tl.arange(0, SPANS)
    key, blocks = run[:, None] * RUN + tl.arange(0, RUN), tl.cdiv(length, _BLOCK_ROWS)
    block = span * (SPAN // _BLOCK_ROWS) + tl.arange(0, SPAN // _BLOCK_ROWS)
    cells = block_means + (row // (GROUP * queries) * blocks + block)[:, None] * DIM + column
    tile = tl.load(cells, mask=(block < blocks)[:, None] & (column < DIM), other=0.0)
    await_inputs(EARLY)
    gap, peak = tl.load(gaps + at * SPAN + key), tl.load(peaks + at * (SPAN // KEYS) + run // (KEYS // RUN))
    kind = _doublings(counts, row, queries, budget, GROUP, SPANS)
    kind = tl.where(
        tl.load(bounds + (row + 1) * _BOUNDS - 1) < tl.load(bounds + row * _BOUNDS + kind), _BOUNDS - 1, kind
    )
    counts += (row * _BOUNDS + kind) * spans
    own, before = tl.load(counts + span), ends + tl.sum(tl.load(counts + every, mask=every < span, other=0), 0)
    if own > 0:
        is_chosen = gap >= _cuts(tl.load(bounds + row * _BOUNDS + kind), peak)[:, None]
        left = tl.sum(tl.where(is_chosen, (1 << tl.arange(0, RUN))[None, :], 0), 1)  # a bit for each key
        in_run = tl.sum(is_chosen.to(tl.int32), 1)
        place = before + tl.cumsum(in_run, 0) - in_run
        gap = tl.where(is_chosen, float("-inf"), gap).to(tl.float16)
        tl.store(gaps + at * SPAN + key, gap, mask=(in_run > 0)[:, None])
        for _ in range(tl.max(in_run, 0)):
            lowest = ((left & -left).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
            tl.store(
                positions + row * room + place, span * SPAN + run * RUN + lowest - skipped, (left > 0) & (place < room)
            )
            left, place = left & (left - 1), place + 1
    if span == spans - 1:
        tl.store(totals + row, tl.minimum(before + own, room))
        tl.store(positions + row * room + run, end_position(run, ends, length), mask=run < ends)
    sums = tl.sum(tl.exp(gap.to(tl.float32) + (peak - tl.load(level + row))[:, None]), 1)
    of_blocks = tl.sum(tl.reshape(sums, (SPAN // _BLOCK_ROWS, _BLOCK_ROWS // RUN)), 1)
    tl.store(of_runs + at * (SPAN // RUN) + run, tl.cumsum(sums, 0))
    tl.store(of_spans + at, tl.sum(of_blocks, 0))
    tl.store(means + at * DIM + column, tl.sum(tile * of_blocks[:, None], 0), mask=column < DIM)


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
    score = tl.load(estimates + row * n + slot - room, mask=is_best, other=float("-inf"))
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
    estimates: Estimates, values: Sketch, rule: Rule, with_ends: bool, live: Tensor | None, weakest: Tensor | None
) -> tuple[Chosen, Masses]:
    """`live` is the live tokens' lse, and `weakest` the lowest estimate of the rule's least rows, if it has any."""
    (gaps, peaks, parts), (kv_heads, length, _), dim = estimates, values.codes.shape, values.means.shape[2]
    (heads, queries, padded), room = gaps.shape, room_for(rule, length)
    spans, keys, width = padded // SPAN, padded // peaks.shape[2], parts.shape[2]

    def new(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return peaks.new_empty(heads, queries, *size, dtype=dtype)

    chosen = Chosen(new(room, dtype=torch.int32), new(dtype=torch.int32))
    masses = Masses(new(), new(spans), new(padded // RUN), new(spans, dim))
    bounds, counts = new(_BOUNDS.value), new(_BOUNDS.value, spans, dtype=torch.int32)
    _count[spans, heads * queries](
        *estimates, live, weakest, masses.level, bounds, counts, math.log(rule.tolerance), width,
        max(256, triton.next_power_of_2(width)), SPAN // keys, keys, num_warps=_COUNT_WARPS, **early(gaps),
    )  # fmt: skip
    ends, skipped = (end_count(length), 0) if with_ends else (0, FIRST_KEYS)
    _split[spans, heads * queries](
        gaps, peaks, bounds, counts, values.means, *chosen, *masses, queries, min(rule.budget, length), room, ends,
        skipped, length, heads // kv_heads, padded_spans(spans), SPAN, RUN, keys, dim, triton.next_power_of_2(dim),
        num_warps=_SPLIT_WARPS, **early(gaps),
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
