"""Exact attention for a few queries over many keys: an online softmax in float32, four query rows at a time.

As in flash-decoding, the keys are split into parts for the threads, and the parts' results are merged.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu.attention import describe_rows, merge_partial
from kvtui.backends.cpu.gemv import QUAD
from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.simd import (
    BFLOAT16,
    CACHE_LINE,
    FLOAT16,
    NARROW,
    Vector,
    exp,
    fma,
    load_narrow,
    load_row_narrow,
    maximum,
    prefetch,
    splat_narrow,
    start_of,
    store,
    swap_halves,
    totals,
)
from kvtui.backends.cpu.threads import Bytes, Floats, Phase, Program, operands

_BLOCK = 64  # keys whose values stay in the first-level cache
_MIN_PART, _TASKS = 4096, 32  # the least keys of a part, and the parts of all KV heads that are enough
MAX_PART = 16384  # keys whose scores stay in the second-level cache, for `strongest`


class Operands(NamedTuple):
    rows: Floats  # [kv_heads, count, dim]
    scale: float
    kv_heads: int
    count: int  # type: ignore[assignment]
    dim: int
    length: int
    parts: int
    keys: Bytes
    key_kind: int
    key_bytes: int
    key_head_bytes: int
    values: Bytes
    value_kind: int
    value_bytes: int
    value_head_bytes: int
    out: Floats  # [parts, kv_heads, count, dim]
    lse: Floats


@inlined
def _quad_dots(quad: Floats, kind: int, first: Bytes, second: Bytes, dim: int) -> Vector:
    """Four consecutive rows of `quad` times the rows at `first` (lanes 0 to 3) and `second`."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat_narrow(0)
    for column in range(0, dim, NARROW):
        a, b = load_row_narrow(kind, first, column, dim), load_row_narrow(kind, second, column, dim)
        x0, x1, x2, x3 = (
            load_narrow(quad, column),
            load_narrow(quad, column + dim),
            load_narrow(quad, column + 2 * dim),
            load_narrow(quad, column + 3 * dim),
        )
        a0, a1, a2, a3 = fma(a, x0, a0), fma(a, x1, a1), fma(a, x2, a2), fma(a, x3, a3)
        b0, b1, b2, b3 = fma(b, x0, b0), fma(b, x1, b1), fma(b, x2, b2), fma(b, x3, b3)
    return totals((a0, a1, a2, a3, b0, b1, b2, b3))


@inlined
def _score_block(
    kind: int, at: Operands, quad: ndarray, keys: Bytes, values: Bytes, count: int, scores: ndarray
) -> Vector:
    """Fill scores [keys, 4], and return each row's largest in both halves of a vector."""
    width = at.key_bytes
    peak = splat_narrow(-np.inf)
    for key in range(0, count, 2):
        for line in range(0, 2 * width, CACHE_LINE):
            prefetch(keys, (key + 16) * width + line)
            prefetch(values, key * at.value_bytes + line)
        dots = _quad_dots(start_of(quad), kind, keys + key * width, keys + min(key + 1, count - 1) * width, at.dim)
        store(scores, key * QUAD, dots)
        peak = maximum(peak, dots)
    store(scores, count * QUAD, splat_narrow(-np.inf))  # an odd count scored its last key twice
    return maximum(peak, swap_halves(peak))


@inlined
def _accumulate(sums: ndarray, at: int, decay: float, low: Vector, high: Vector) -> None:
    store(sums, at, fma(load_narrow(sums, at), splat_narrow(decay), low))
    store(sums, at + NARROW, fma(load_narrow(sums, at + NARROW), splat_narrow(decay), high))


@inlined
def _add_values(
    kind: int, weights: ndarray, decay: ndarray, values: Bytes, width: int, count: int, sums: ndarray
) -> None:
    """sums [4, dim] = sums * decay + weights [keys, 4] applied to the values."""
    dim = sums.shape[1]
    for column in range(0, dim, 2 * NARROW):
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat_narrow(0)
        for key in range(np.uint64(count)):
            row = values + np.int64(key) * width
            a, b = load_row_narrow(kind, row, column, dim), load_row_narrow(kind, row, column + NARROW, dim)
            w0, w1 = splat_narrow(weights[key, 0]), splat_narrow(weights[key, 1])
            w2, w3 = splat_narrow(weights[key, 2]), splat_narrow(weights[key, 3])
            a0, a1, a2, a3 = fma(a, w0, a0), fma(a, w1, a1), fma(a, w2, a2), fma(a, w3, a3)
            b0, b1, b2, b3 = fma(b, w0, b0), fma(b, w1, b1), fma(b, w2, b2), fma(b, w3, b3)
        _accumulate(sums, column, decay[0], a0, b0)
        _accumulate(sums, column + dim, decay[1], a1, b1)
        _accumulate(sums, column + 2 * dim, decay[2], a2, b2)
        _accumulate(sums, column + 3 * dim, decay[3], a3, b3)


@kernel
def attend_part(at: Operands, first_row: int, rows: int, span: range, out: Floats, lse: Floats, kept: ndarray) -> None:
    """Up to four rows over a span of keys. Unless it is empty, kept [keys, 4] gets the scores.

    The branches on the kind of row give the common kinds loops of their own, with no branch inside.
    """
    dim, head = at.dim, first_row // at.count
    quad, sums = np.zeros((QUAD, dim), np.float32), np.zeros((QUAD, dim), np.float32)
    for row in range(rows):
        for column in range(dim):
            quad[row, column] = at.rows[(first_row + row) * dim + column] * at.scale
    scores, lanes = np.empty((_BLOCK + 2, QUAD), np.float32), np.empty(2 * NARROW, np.float32)
    peak, mass = splat_narrow(-np.inf), splat_narrow(0)
    for first in range(span.start, span.stop, _BLOCK):
        count = min(_BLOCK, span.stop - first)
        keys = at.keys + (head * at.key_head_bytes + first * at.key_bytes)
        values = at.values + (head * at.value_head_bytes + first * at.value_bytes)
        if at.key_kind == BFLOAT16:
            highest = _score_block(BFLOAT16, at, quad, keys, values, count, scores)
        elif at.key_kind == FLOAT16:
            highest = _score_block(FLOAT16, at, quad, keys, values, count, scores)
        else:
            highest = _score_block(at.key_kind, at, quad, keys, values, count, scores)
        new_peak = maximum(peak, highest)
        for place in range(0, count * QUAD if len(kept) else 0, NARROW):
            store(kept, (first - span.start) * QUAD + place, load_narrow(scores, place))
        decay = exp(peak - new_peak)
        peak, mass = new_peak, mass * decay
        for place in range(0, count * QUAD, NARROW):
            weights = exp(load_narrow(scores, place) - peak)
            store(scores, place, weights)
            mass = mass + weights
        store(lanes, 0, decay)
        if at.value_kind == BFLOAT16:
            _add_values(BFLOAT16, scores, lanes, values, at.value_bytes, count, sums)
        elif at.value_kind == FLOAT16:
            _add_values(FLOAT16, scores, lanes, values, at.value_bytes, count, sums)
        else:
            _add_values(at.value_kind, scores, lanes, values, at.value_bytes, count, sums)
    store(lanes, 0, mass + swap_halves(mass))
    store(lanes, NARROW, peak)
    for row in range(rows):
        lse[row] = lanes[NARROW + row] + np.log(lanes[row])
        for column in range(dim):
            out[row * dim + column] = sums[row, column] / lanes[row]


@inlined
def locate(at: Operands, task: int) -> tuple[int, int, range, int]:
    """A task's first row, how many rows it has, its keys, and its first row in `out` and `lse`."""
    quads = -(-at.count // QUAD)
    head, part, first = task // (at.parts * quads), task // quads % at.parts, task % quads * QUAD
    row, span = head * at.count + first, range(at.length * part // at.parts, at.length * (part + 1) // at.parts)
    return row, min(QUAD, at.count - first), span, part * at.kv_heads * at.count + row


@kernel
def _attend(given: int, task: int) -> None:
    at = operands(Operands, given)
    first, rows, span, to = locate(at, task)
    attend_part(at, first, rows, span, at.out + to * at.dim, at.lse + to, np.empty((0, QUAD), np.float32))


@kernel
def _merge_parts(given: int, _: int) -> None:
    at = operands(Operands, given)
    rows = at.kv_heads * at.count
    for other in range(rows, at.parts * rows):
        row = other % rows
        at.lse[row] = merge_partial(at.out + row * at.dim, at.lse[row], at.out + other * at.dim, at.lse[other], at.dim)


def plan(rows: ndarray, scale: float, keys: Tensor, values: Tensor, length: int) -> tuple[Operands, range]:
    """The operands and the tasks. The parts depend on neither the rows nor the threads, and so no result does."""
    kv_heads, count, dim = rows.shape
    tasks, parts = (
        kv_heads * -(-count // QUAD),
        max(-(-length // MAX_PART), min(_TASKS // kv_heads, length // _MIN_PART)),
    )
    out, lse = np.empty((parts, *rows.shape), np.float32), np.empty((parts, kv_heads, count), np.float32)
    at = Operands(
        rows, float(scale), kv_heads, count, dim, length, parts, *describe_rows(keys), *describe_rows(values), out, lse
    )
    return at, range(tasks * parts)


def merging(at: Operands) -> Phase:
    """It leaves the result in the first part of `out` and `lse`."""
    return Phase("attention", _merge_parts, at, range(1))


def attend(rows: ndarray, scale: float, keys: Tensor, values: Tensor, length: int) -> tuple[ndarray, ndarray]:
    """rows [kv_heads, rows, dim] over the first `length` keys."""
    at, tasks = plan(rows, scale, keys, values, length)
    Program([Phase("attention", _attend, at, tasks), merging(at)])()
    return at.out[0], at.lse[0]
