"""Exact attention for many queries: an online softmax in base 2, with a query in each lane of a strip.

Keys and values come as addresses, so one compiled kernel serves every stored type. Its two products are in
float32 or of `pairs`.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from numba import carray
from numpy import ndarray

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.pairs import LEAST, round_columns, round_strips, rounds, sum_squares
from kvtui.backends.cpu.simd import STRIP, fma, load_strip, maximum, minimum, splat_strip, store
from kvtui.backends.cpu.strips import SIX, UNROLL, aligned_empty, exp2, rows_times_strips, transpose, widen_rows
from kvtui.backends.cpu.team import Floats, Longs, Phase, Program, operands
from kvtui.backends.cpu.tiles import pointer

_TYPES = np.int16, np.uint16, np.float32, np.int8, np.uint8  # as `load_row` reads them
_BLOCK = 72  # keys widened at once: a multiple of six and of eight
_TASK_ROWS = 1024  # the most queries that share the widened keys
_TASKS_EACH = 4  # for a thread, where there are enough queries
# A state is one strip each of the first four, then `dim` strips of queries, and as many of sums.
_PEAK, _MASS, _SEEN, _STEP, _QUERIES = range(0, 5 * STRIP, STRIP)
_six_rows, _four_rows = rows_times_strips(SIX), rows_times_strips(4)


class _Attention(NamedTuple):
    rows: Floats  # [kv_heads, count, dim]
    count: int  # type: ignore[assignment]
    dim: int
    factor: float  # from a dot product to a score in base 2
    stored: Longs  # for keys and for values: the type's number, the address, bytes from head to head, a row's elements
    seen: Longs
    out: Floats
    lse: Floats
    length: int  # the most keys seen. All tasks round the same blocks, so that threads change no result
    size: int  # rows of a task
    is_rounded: int


@inlined
def _widen(stored: ndarray, head: int, first: int, count: int, dim: int, into: ndarray) -> None:
    """A whole block: the rows after `count` are zeros."""
    rows, shape = pointer(stored[1] + head * stored[2]), (first + count, stored[3])
    if stored[0] == 0:
        widen_rows(carray(rows, shape, np.int16), first, count, 0, dim, dim, into)
    elif stored[0] == 1:
        widen_rows(carray(rows, shape, np.uint16), first, count, 0, dim, dim, into)
    elif stored[0] == 2:
        widen_rows(carray(rows, shape, np.float32), first, count, 0, dim, dim, into)
    elif stored[0] == 3:
        widen_rows(carray(rows, shape, np.int8), first, count, 0, dim, dim, into)
    else:
        widen_rows(carray(rows, shape, np.uint8), first, count, 0, dim, dim, into)
    for at in range(count * dim, _BLOCK * dim):
        into[at] = 0


@inlined
def _attend_block(
    at: _Attention,
    block: tuple[ndarray, ...],
    first: int,
    count: int,
    seen_by_all: int,
    scores: ndarray,
    state: ndarray,
) -> None:
    """One step of the softmax, over a block: keys [dim, _BLOCK], values [_BLOCK, dim], and the steps of each."""
    (keys, values, key_steps, value_steps), dim = block, at.dim
    count += -count % (2 * UNROLL)
    for key in range(0, count, SIX):
        rows, out = (keys, key, 1, _BLOCK), (scores, key * STRIP, None)
        if at.is_rounded:
            _six_rows(rows, (state, _QUERIES, dim // 2), out, (key_steps, key, 1, load_strip(state, _STEP)))
        else:
            _six_rows(rows, (state, _QUERIES, dim), out, None)
    for key in range(max(0, seen_by_all - first), count):
        ceiling = (load_strip(state, _SEEN) - splat_strip(first + key) - splat_strip(0.5)) * splat_strip(np.inf)
        store(scores, key * STRIP, minimum(ceiling, load_strip(scores, key * STRIP)))
    peak = old_peak = load_strip(state, _PEAK)
    for key in range(count):
        peak = maximum(peak, load_strip(scores, key * STRIP))
    mass, squares = splat_strip(0), splat_strip(LEAST)
    for key in range(count):
        weights = exp2(load_strip(scores, key * STRIP) - peak)
        store(scores, key * STRIP, weights)
        mass, squares = mass + weights, fma(weights, weights, squares)
    decay = exp2(old_peak - peak)
    store(state, _PEAK, peak)
    store(state, _MASS, fma(load_strip(state, _MASS), decay, mass))
    sixes, sums = dim - dim % 3 * 4, _QUERIES + dim * STRIP
    if at.is_rounded:
        step, words = round_strips(scores, 0, count, squares), (scores, 0, count // 2)
        for column in range(0, sixes, SIX):
            _six_rows(
                (values, column, 1, dim), words, (state, sums + column * STRIP, decay), (value_steps, column, 1, step)
            )
        for column in range(sixes, dim, 4):
            _four_rows(
                (values, column, 1, dim), words, (state, sums + column * STRIP, decay), (value_steps, column, 1, step)
            )
        return
    for column in range(0, sixes, SIX):
        _six_rows((values, column, 1, dim), (scores, 0, count), (state, sums + column * STRIP, decay), None)
    for column in range(sixes, dim, 4):
        _four_rows((values, column, 1, dim), (scores, 0, count), (state, sums + column * STRIP, decay), None)


@inlined
def _begin(at: _Attention, head: int, top: int, square: ndarray, state: ndarray) -> tuple[int, int]:
    """The state of a strip of rows. Gives the fewest and the most keys that they see."""
    fewest = most = at.seen[top]
    for lane in range(STRIP):
        row = min(top + lane, at.count - 1)
        state[_PEAK + lane], state[_MASS + lane], state[_SEEN + lane] = -np.inf, 0, at.seen[row]
        fewest, most = min(fewest, at.seen[row]), max(most, at.seen[row])
        widen_rows(carray(at.rows, (1, at.dim)), head * at.count + row, 1, 0, at.dim, at.dim, square[lane * at.dim :])
    transpose(square, 0, STRIP, at.dim, state, _QUERIES)
    for to in range(_QUERIES, _QUERIES + at.dim * STRIP, STRIP):
        store(state, to, load_strip(state, to) * splat_strip(at.factor))
        store(state, to + at.dim * STRIP, splat_strip(0))
    if at.is_rounded:
        store(state, _STEP, round_strips(state, _QUERIES, at.dim, sum_squares(state, _QUERIES, at.dim)))
    return fewest, most


@inlined
def _end(at: _Attention, head: int, top: int, square: ndarray, state: ndarray) -> None:
    transpose(state, _QUERIES + at.dim * STRIP, at.dim, STRIP, square, 0)
    for lane in range(min(STRIP, at.count - top)):
        row, mass, sums = head * at.count + top + lane, state[_MASS + lane], square[lane * at.dim :]
        at.lse[row] = state[_PEAK + lane] * math.log(2) + np.log(mass)
        for column in range(at.dim):
            at.out[row * at.dim + column] = sums[column] / mass


@kernel
def _attend(given: int, task: int) -> None:
    at = operands(_Attention, given)
    dim, parts, stored = at.dim, -(-at.count // at.size), carray(at.stored, (2, 4))
    head, top, length = task // parts, task % parts * at.size, 0
    strips, state_size = -(-min(at.size, at.count - top) // STRIP), _QUERIES + 2 * dim * STRIP
    states, reach = aligned_empty(strips * state_size), np.empty((strips, 2), np.int64)
    keys, values, scores = aligned_empty(_BLOCK * dim), aligned_empty(_BLOCK * dim), aligned_empty(_BLOCK * STRIP)
    block = keys, values, aligned_empty(_BLOCK), aligned_empty(dim)
    for strip in range(strips):
        reach[strip, 0], reach[strip, 1] = _begin(at, head, top + strip * STRIP, values, states[strip * state_size :])
        length = max(length, reach[strip, 1])
    for first in range(0, length, _BLOCK):
        for kind in range(2):
            _widen(stored[kind], head, first, min(_BLOCK, at.length - first), dim, values)
            if kind == 0:
                transpose(values, 0, _BLOCK, dim, keys, 0)
        if at.is_rounded:
            round_columns(keys, dim, _BLOCK, block[2])
            round_columns(values, _BLOCK, dim, block[3])
        for strip in range(strips):
            count = min(_BLOCK, reach[strip, 1] - first)
            if count > 0:
                _attend_block(at, block, first, count, reach[strip, 0], scores, states[strip * state_size :])
    for strip in range(strips):
        _end(at, head, top + strip * STRIP, values, states[strip * state_size :])


def _described(rows: ndarray) -> tuple[int, ...]:
    assert rows[0].flags.c_contiguous
    return _TYPES.index(rows.dtype.type), rows.ctypes.data, rows.strides[0], rows.shape[2]


def attend(
    rows: ndarray, scale: float, keys: ndarray, values: ndarray, seen: ndarray, tokens: int
) -> tuple[ndarray, ndarray]:
    """Each of rows [kv_heads, rows, dim] over as many of the first keys as seen [rows] says, which is at least one.

    The rows are the queries of so many `tokens`. A float32 cache is never rounded.
    """
    (kv_heads, count, dim), stored = rows.shape, np.array([_described(keys), _described(values)])
    out, lse = np.empty(rows.shape, np.float32), np.empty((kv_heads, count), np.float32)
    size = min(_TASK_ROWS, max(1, lse.size // (_TASKS_EACH * numba.get_num_threads() * STRIP)) * STRIP)
    queries, *tensors = map(torch.from_numpy, (np.ascontiguousarray(rows), stored, seen, out, lse))
    at = _Attention(  # type: ignore[call-arg]
        queries,
        count,
        dim,
        scale / math.log(2),
        *tensors,  # type: ignore[arg-type]
        int(seen.max()),
        size,
        rounds(tokens) and keys.dtype != np.float32,
    )
    Program([Phase("attention", _attend, at, range(kv_heads * -(-count // size)))])()
    return out, lse
