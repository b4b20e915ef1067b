"""Exact attention of one query over chosen rows of K and V, and with it a decode step's attention to the live tokens.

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
    blend,
    exp,
    fill,
    fma,
    largest,
    load,
    load_row,
    maximum,
    prefetch_far,
    splat,
    store,
    store_row,
    store_totals,
    total,
)
from kvtui.backends.cpu.threads import Bytes, Floats, Longs, Phase, operands
from kvtui.backends.partial import Partial

_PART = 512  # keys that stay in the second-level cache while each head of a group reads them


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
    query: Floats  # [heads, dim]
    new_keys: Floats  # [kv_heads, dim]
    new_values: Floats
    keys: Bytes
    kind: int
    row_bytes: int
    head_bytes: int
    values: Bytes
    earlier: Longs  # [1]: how many rows there are before the new one
    scale: float
    group: int
    dim: int
    parts: int
    work: Floats  # [heads, parts, dim + _PART + 2 * LANES]: a part's out, its lse, and its scores
    context_out: Floats
    context_lse: Floats
    live_out: Floats
    live_lse: Floats
    out: Floats
    in_order: Longs  # None, as the positions of rows that are read in order


@inlined
def _work(at: _Live, head: int, part: int) -> Floats:
    return at.work + (head * at.parts + part) * (at.dim + _PART + 2 * LANES)


@kernel
def _append(given: int, kv: int) -> None:
    at = operands(_Live, given)
    row = kv * at.head_bytes + at.earlier[0] * at.row_bytes
    for new, stored in ((at.new_keys, at.keys), (at.new_values, at.values)):
        for column in range(0, at.dim, LANES):
            store_row(at.kind, stored + row, column, load(new, kv * at.dim + column))


@kernel
def _attend(given: int, task: int) -> None:
    at = operands(_Live, given)
    kv, part = divmod(task // at.group, at.parts)
    head, count = kv * at.group + task % at.group, min(_PART, at.earlier[0] + 1 - part * _PART)
    if count > 0:
        out, first = _work(at, head, part), kv * at.head_bytes + part * _PART * at.row_bytes
        scores, query = out + (at.dim + LANES), at.query + head * at.dim
        score_rows(query, at.scale, at.dim, (at.keys + first, at.kind, at.row_bytes), at.in_order, count, scores)
        out[at.dim] = attend_rows(scores, (at.values + first, at.kind, at.row_bytes), at.in_order, count, at.dim, out)


@kernel
def _merge(given: int, head: int) -> None:
    at = operands(_Live, given)
    dim, live = at.dim, _work(at, head, 0)
    for part in range(1, at.earlier[0] // _PART + 1):
        other = _work(at, head, part)
        live[dim] = merge_partial(live, live[dim], other, other[dim], dim)
    for column in range(0, dim, LANES):
        store(at.live_out, head * dim + column, load(live, column))
        store(at.out, head * dim + column, load(live, column))
    at.live_lse[head] = live[dim]
    merge_partial(at.out + head * dim, live[dim], at.context_out + head * dim, at.context_lse[head], dim)


def workspace(heads: int, dim: int, capacity: int) -> Tensor:
    return torch.empty(heads, -(-capacity // _PART), dim + _PART + 2 * LANES)


def phases(
    fresh: tuple[Tensor, Tensor, Tensor],
    stored: tuple[Tensor, Tensor],
    count: Tensor,
    scale: float,
    context: Partial,
    live: Partial,
    out: Tensor,
    work: Tensor,
) -> list[Phase]:
    """Append a token's K and V, attend to the live tokens, and merge the result with the context's.

    `fresh` is the query, K and V. `live` and `out` are filled. `count` [1] is read when the phases run.
    """
    (heads, _, dim), kv_heads, parts = out.shape, len(stored[0]), work.shape[1]
    sizes, results = (scale, heads // kv_heads, dim, parts), (*context[:2], *live[:2], out)
    at = _Live(*fresh, *describe_rows(stored[0]), stored[1], count, *sizes, work, *results, None)  # type: ignore[arg-type]
    counts = (_append, kv_heads), (_attend, heads * parts), (_merge, heads)
    return [Phase("rest", task, at, range(tasks)) for task, tasks in counts]
