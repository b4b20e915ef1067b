"""Exact attention of one query over some rows of K and V, of any stored type, inside a task of `team`.

`rows` is a pointer to a KV head's first row, how they are stored, and the bytes of each. `positions` points to the
numbers of those to read; where it is null, they are the first `count`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.cpu import lines
from kvtui.backends.cpu.jit import inlined
from kvtui.backends.cpu.lines import LINE, WIDE, address, largest, load, load_row, splat, store, store_totals, total
from kvtui.backends.cpu.simd import exp, fma, maximum

_AHEAD = 48  # rows
_KINDS = {
    torch.float32: lines.FLOAT32,
    torch.bfloat16: lines.BFLOAT16,
    torch.float16: lines.FLOAT16,
    torch.int8: lines.INT8,
    torch.uint8: lines.INT4,
}


def described(rows: Tensor) -> tuple[Tensor, int, int, int]:
    """[kv_heads, rows, width] as four operands: itself, its kind, and the bytes of a row and from head to head."""
    heads, each, column = rows.stride()
    if column != 1:
        raise ValueError("The columns of K and V must be adjacent.")
    return rows, _KINDS[rows.dtype], each * rows.itemsize, heads * rows.itemsize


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
def _ask_for(rows: tuple, positions: Any, index: int, count: int) -> None:
    a, b, c, d = _four(rows, positions, index, count)
    offset = 0
    while offset < rows[2]:
        lines.prefetch_far(a + offset)
        lines.prefetch_far(b + offset)
        lines.prefetch_far(c + offset)
        lines.prefetch_far(d + offset)
        offset += LINE


@inlined
def dot(first: Any, second: Any, count: int) -> float:
    sums = splat(0)
    for at in range(0, count, WIDE):
        sums = fma(load(first + at), load(second + at), sums)
    return total(sums)


@inlined
def fill(out: Any, count: int, value: float) -> None:
    for at in range(0, count, WIDE):
        store(out + at, splat(value))


@inlined
def blend(out: Any, kept: float, other: Any, added: float, count: int) -> None:
    """out = kept * out + added * other."""
    for at in range(0, count, WIDE):
        store(out + at, fma(load(other + at), splat(added), load(out + at) * splat(kept)))


@inlined
def merge(out: Any, lse: float, other: Any, other_lse: float, dim: int) -> float:
    """Merge a partial into `out`, which is not empty, and return their joint lse."""
    joint = np.logaddexp(lse, other_lse)
    share = np.exp(other_lse - joint)
    blend(out, 1 - share, other, share, dim)
    return joint


@inlined
def times_matrix(weights: Any, matrix: Any, count: int, width: int, out: Any) -> None:
    """out [width] = weights [count] @ matrix [count, width]."""
    fill(out, width, 0)
    for row in range(0, count, 4):
        w0, w1, w2, w3 = splat(weights[row]), splat(weights[row + 1]), splat(weights[row + 2]), splat(weights[row + 3])
        for column in range(0, width, WIDE):
            at = matrix + (row * width + column)
            lines.prefetch(at + 16 * width)
            lines.prefetch(at + 17 * width)
            lines.prefetch(at + 18 * width)
            lines.prefetch(at + 19 * width)
            low, high = (
                fma(load(at), w0, load(at + width) * w1),
                fma(load(at + 2 * width), w2, load(at + 3 * width) * w3),
            )
            store(out + column, load(out + column) + (low + high))


@inlined
def score(query: Any, scale: float, dim: int, keys: tuple, positions: Any, count: int, scores: Any) -> None:
    """`scores` has room for sixteen more."""
    kind, factor = keys[1], splat(scale)
    for index in range(0, _AHEAD, 4):
        _ask_for(keys, positions, index, count)
    for index in range(0, count, 4):
        _ask_for(keys, positions, index + _AHEAD, count)
        r0, r1, r2, r3 = _four(keys, positions, index, count)
        s0 = s1 = s2 = s3 = splat(0)
        for column in range(0, dim, WIDE):
            x = load(query + column) * factor
            s0, s1 = fma(load_row(kind, r0, column, dim), x, s0), fma(load_row(kind, r1, column, dim), x, s1)
            s2, s3 = fma(load_row(kind, r2, column, dim), x, s2), fma(load_row(kind, r3, column, dim), x, s3)
        store_totals(scores + index, (s0, s1, s2, s3))


@inlined
def attend(scores: Any, values: tuple, positions: Any, count: int, dim: int, out: Any) -> float:
    """Gives the lse. The scores become weights."""
    kind, peaks, masses = values[1], splat(-np.inf), splat(0)
    for index in range(0, _AHEAD, 4):
        _ask_for(values, positions, index, count)
    store(scores + count, splat(-np.inf))
    for index in range(0, count, WIDE):
        peaks = maximum(load(scores + index), peaks)
    peak = largest(peaks)
    for index in range(0, count, WIDE):
        weights = exp(load(scores + index) - splat(peak))
        store(scores + index, weights)
        masses = masses + weights
    fill(out, dim, 0)
    for index in range(0, count, 4):
        _ask_for(values, positions, index + _AHEAD, count)
        r0, r1, r2, r3 = _four(values, positions, index, count)
        at = scores + index
        w0, w1, w2, w3 = splat(at[0]), splat(at[1]), splat(at[2]), splat(at[3])
        for column in range(0, dim, WIDE):
            low = fma(load_row(kind, r0, column, dim), w0, load_row(kind, r1, column, dim) * w1)
            high = fma(load_row(kind, r2, column, dim), w2, load_row(kind, r3, column, dim) * w3)
            store(out + column, load(out + column) + (low + high))
    mass = total(masses)
    blend(out, 1 / mass, out, 0, dim)
    return peak + np.log(mass)
