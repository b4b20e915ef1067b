"""Exact attention of one query over chosen rows of K and V, and with it a decode pass's attention to the live tokens.

`rows` is a pointer to a KV head's first row, the kind that they are stored as, and the bytes of each. `positions`
points to the numbers of those to read; where it is null, they are the first `count`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.simd import (
    CACHE_LINE,
    KINDS,
    LANES,
    address,
    as_longs,
    blend,
    exp,
    fill,
    fma,
    largest,
    load,
    load_row,
    maximum,
    pointer,
    prefetch_far,
    scratch,
    splat,
    store,
    store_row,
    store_totals,
    total,
)
from kvtui.backends.cpu.threads import Floats, Longs, Phase, operands
from kvtui.backends.partial import Partial

_PART = 256  # keys that stay in the cache while each head of a group reads them
_SPLITS = (
    8  # tasks for a token and a KV head, which take the parts in turn. So a position alone decides the sums' order
)
_KEYS, _VALUES, _ROWS, _INDEX, PLACE = range(5)  # a token's place: its slot's addresses and rows, and its number there
_AHEAD = 48  # rows


def describe_rows(rows: Tensor) -> tuple[Tensor, int, int, int]:
    """[kv_heads, rows, width] as four operands: itself, its kind, and the bytes of a row and from head to head."""
    heads, each, column = rows.stride()
    if column != 1:
        raise ValueError("The columns of K and V must be adjacent.")
    return rows, KINDS[rows.dtype], each * rows.itemsize, heads * rows.itemsize


@inlined
def _row(rows: tuple, positions: Any, index: int, count: int) -> Any:
    """Past the last, the last again."""
    index = min(index, count - 1)
    return rows[0] + (positions[index] if address(positions) else index) * rows[2]


@inlined
def _four(rows: tuple, positions: Any, index: int, count: int) -> tuple:
    first, second = _row(rows, positions, index, count), _row(rows, positions, index + 1, count)
    return first, second, _row(rows, positions, index + 2, count), _row(rows, positions, index + 3, count)


@inlined
def _prefetch_rows(rows: tuple, positions: Any, index: int, count: int) -> None:
    a, b, c, d = _four(rows, positions, index, count)
    offset = 0
    while offset < rows[2]:
        prefetch_far(a, offset)
        prefetch_far(b, offset)
        prefetch_far(c, offset)
        prefetch_far(d, offset)
        offset += CACHE_LINE


@inlined
def merge_partial(out: Any, lse: float, other: Any, other_lse: float, dim: int) -> float:
    """Merge a partial into `out`, which is not empty, and return their joint lse."""
    joint = np.logaddexp(lse, other_lse)
    share = np.exp(other_lse - joint)
    blend(out, 1 - share, other, share, dim)
    return joint


@inlined
def score_rows(query: Any, scale: float, dim: int, keys: tuple, positions: Any, count: int, scores: Any) -> None:
    """`scores` has room for sixteen more."""
    kind, factor = keys[1], splat(scale)
    for index in range(0, _AHEAD, 4):
        _prefetch_rows(keys, positions, index, count)
    for index in range(0, count, 4):
        _prefetch_rows(keys, positions, index + _AHEAD, count)
        r0, r1, r2, r3 = _four(keys, positions, index, count)
        s0 = s1 = s2 = s3 = splat(0)
        for column in range(0, dim, LANES):
            x = load(query, column) * factor
            s0, s1 = fma(load_row(kind, r0, column, dim), x, s0), fma(load_row(kind, r1, column, dim), x, s1)
            s2, s3 = fma(load_row(kind, r2, column, dim), x, s2), fma(load_row(kind, r3, column, dim), x, s3)
        store_totals(scores + index, (s0, s1, s2, s3))


@inlined
def attend_rows(scores: Any, values: tuple, positions: Any, count: int, dim: int, out: Any) -> float:
    """Gives the lse. The scores become weights."""
    kind, peaks, masses = values[1], splat(-np.inf), splat(0)
    for index in range(0, _AHEAD, 4):
        _prefetch_rows(values, positions, index, count)
    store(scores, count, splat(-np.inf))
    for index in range(0, count, LANES):
        peaks = maximum(load(scores, index), peaks)
    peak = largest(peaks)
    for index in range(0, count, LANES):
        weights = exp(load(scores, index) - splat(peak))
        store(scores, index, weights)
        masses = masses + weights
    fill(out, dim, 0)
    for index in range(0, count, 4):
        _prefetch_rows(values, positions, index + _AHEAD, count)
        r0, r1, r2, r3 = _four(values, positions, index, count)
        at = scores + index
        w0, w1, w2, w3 = splat(at[0]), splat(at[1]), splat(at[2]), splat(at[3])
        for column in range(0, dim, LANES):
            low = fma(load_row(kind, r0, column, dim), w0, load_row(kind, r1, column, dim) * w1)
            high = fma(load_row(kind, r2, column, dim), w2, load_row(kind, r3, column, dim) * w3)
            store(out, column, load(out, column) + (low + high))
    mass = total(masses)
    blend(out, 1 / mass, out, 0, dim)
    return peak + np.log(mass)


class _Live(NamedTuple):
    query: Floats  # [heads, tokens, dim]
    new_keys: Floats  # [kv_heads, tokens, dim]
    new_values: Floats
    places: Longs  # [tokens, PLACE]
    kind: int
    row_bytes: int
    window: int  # or 0
    scale: float
    group: int
    tokens: int
    dim: int
    sinks: Floats  # [heads], or None
    work: Floats  # [heads, tokens, _SPLITS, dim + LANES]: a split's out and its lse
    out: Floats  # [heads, tokens, dim]
    lse: Floats


class _Merge(NamedTuple):
    live_out: Floats  # [heads, tokens, dim]
    live_lse: Floats
    context_out: Floats
    context_lse: Floats
    heads: int
    tokens: int
    dim: int
    out: Floats  # [tokens, heads, dim]


@inlined
def _stored(at: _Live, place: Longs, part: int, kv: int) -> tuple:
    return pointer(place[part]) + kv * place[_ROWS] * at.row_bytes, at.kind, at.row_bytes


@inlined
def _seen(at: _Live, place: Longs) -> range:
    return range(max(0, place[_INDEX] + 1 - at.window) if at.window else 0, place[_INDEX] + 1)


@inlined
def _work(at: _Live, row: int, split: int) -> Floats:
    return at.work + (row * _SPLITS + split) * (at.dim + LANES)


@kernel
def _append(given: int, kv: int) -> None:
    at = operands(_Live, given)
    for token in range(at.tokens):
        place, first = at.places + token * PLACE, (kv * at.tokens + token) * at.dim
        for new, part in ((at.new_keys, _KEYS), (at.new_values, _VALUES)):
            row = _stored(at, place, part, kv)[0] + place[_INDEX] % place[_ROWS] * at.row_bytes
            for column in range(0, at.dim, LANES):
                store_row(at.kind, row, column, load(new, first + column))


@kernel
def _attend(given: int, task: int) -> None:
    at, scores, other, positions = operands(_Live, given), scratch(), scratch(), as_longs(scratch())
    (kv, token), split, dim = divmod(task // _SPLITS, at.tokens), task % _SPLITS, at.dim
    place = at.places + token * PLACE
    seen, keys, values = _seen(at, place), _stored(at, place, _KEYS, kv), _stored(at, place, _VALUES, kv)
    start = seen.start + split * _PART
    for first in range(start, seen.stop, _SPLITS * _PART):
        count, oldest = min(_PART, seen.stop - first), first % place[_ROWS]
        for index in range(count):
            positions[index] = oldest + index - (place[_ROWS] if oldest + index >= place[_ROWS] else 0)
        for head in range(kv * at.group, (kv + 1) * at.group):
            row = head * at.tokens + token
            out = _work(at, row, split)
            score_rows(at.query + row * dim, at.scale, dim, keys, positions, count, scores)
            lse = attend_rows(scores, values, positions, count, dim, out if first == start else other)
            out[dim] = lse if first == start else merge_partial(out, out[dim], other, lse, dim)


@kernel
def _join_splits(given: int, head: int) -> None:
    at = operands(_Live, given)
    dim = at.dim
    for token in range(at.tokens):
        row = head * at.tokens + token
        live = _work(at, row, 0)
        for split in range(1, min(_SPLITS, -(-len(_seen(at, at.places + token * PLACE)) // _PART))):
            other = _work(at, row, split)
            live[dim] = merge_partial(live, live[dim], other, other[dim], dim)
        lse = np.logaddexp(live[dim], at.sinks[head]) if address(at.sinks) else live[dim]
        at.lse[row], share = lse, splat(np.exp(live[dim] - lse))
        for column in range(0, dim, LANES):
            store(at.out, row * dim + column, load(live, column) * share)


@kernel
def _merge(given: int, head: int) -> None:
    at = operands(_Merge, given)
    dim = at.dim
    for token in range(at.tokens):
        row, out = head * at.tokens + token, at.out + (token * at.heads + head) * dim
        for column in range(0, dim, LANES):
            store(out, column, load(at.live_out, row * dim + column))
        merge_partial(out, at.live_lse[row], at.context_out + row * dim, at.context_lse[row], dim)


def workspace(heads: int, tokens: int, dim: int) -> Tensor:
    return torch.empty(heads, tokens, _SPLITS, dim + LANES)


def phases(
    fresh: tuple[Tensor, Tensor, Tensor],
    places: Any,
    dtype: torch.dtype,
    scale: float,
    live: Partial,
    work: Tensor,
    sinks: Tensor | None = None,
    window: int = 0,
) -> list[Phase]:
    """Append each token's K and V to its slot, and fill `live` with its attention to the slot's tokens up to itself.

    `fresh` is the queries, K and V. `places` is read when the phases run. A slot's rows are contiguous, and a ring.
    """
    (heads, tokens, dim), kv_heads = fresh[0].shape, len(fresh[1])
    sizes = KINDS[dtype], dim * dtype.itemsize, window, scale, heads // kv_heads, tokens, dim
    at = _Live(*fresh, places, *sizes, sinks, work, live.out, live.lse)  # type: ignore[arg-type]
    counts = (_append, kv_heads), (_attend, kv_heads * tokens * _SPLITS), (_join_splits, heads)
    return [Phase("rest", task, at, range(tasks)) for task, tasks in counts]


def merging(live: Partial, context: Partial, out: Tensor) -> Phase:
    """Into out [tokens, heads, dim]."""
    heads, tokens, dim = live.out.shape
    return Phase("rest", _merge, _Merge(*live[:2], *context[:2], heads, tokens, dim, out), range(heads))
