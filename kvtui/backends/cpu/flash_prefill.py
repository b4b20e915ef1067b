"""Exact attention for many queries, as in FlashAttention: an online softmax in base 2, with a query in each lane.

One compiled kernel serves every kind of stored row. Its two products are in float32, or in int16.
"""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from numba import carray
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu.activation_quant import LEAST, round_columns, round_vectors, rounds, sum_squares
from kvtui.backends.cpu.attention import describe_rows
from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.microkernel import MICRO_ROWS, UNROLL, aligned_empty, make_microkernel, transpose, widen_rows
from kvtui.backends.cpu.simd import (
    FLOAT32,
    WIDE,
    as_bytes,
    exp2,
    fma,
    load_wide,
    maximum,
    minimum,
    pointer,
    splat_wide,
    store,
)
from kvtui.backends.cpu.threads import Floats, Longs, Phase, Program, operands

_BLOCK = 72  # keys widened at once: a multiple of six and of eight
_TASK_ROWS = 1024  # the most queries that share the widened keys
_TASKS_EACH = 4  # for a thread, where there are enough queries
# A state is one wide vector each of the first four, then `dim` vectors of queries, and as many of sums.
_PEAK, _MASS, _SEEN, _STEP, _QUERIES = range(0, 5 * WIDE, WIDE)
_six_rows, _four_rows = make_microkernel(MICRO_ROWS), make_microkernel(4)


class _Attention(NamedTuple):
    rows: Floats  # [kv_heads, count, dim]
    count: int  # type: ignore[assignment]
    dim: int
    factor: float  # from a dot product to a score in base 2
    stored: Longs  # for keys and for values: the address, the kind, and the bytes of a row and of a head
    seen: Longs
    out: Floats
    lse: Floats
    length: int  # the most keys seen. All tasks round the same blocks, so that threads change no result
    size: int  # rows of a task
    is_rounded: int


@inlined
def _widen(stored: ndarray, head: int, first: int, count: int, dim: int, into: ndarray) -> None:
    """A whole block: the rows after `count` are zeros."""
    widen_rows(
        (pointer(stored[0] + head * stored[3] + first * stored[2]), stored[1], stored[2]), count, 0, dim, dim, into
    )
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
    for key in range(0, count, MICRO_ROWS):
        rows, out = (keys, key, 1, _BLOCK), (scores, key * WIDE, None)
        if at.is_rounded:
            _six_rows(rows, (state, _QUERIES, dim // 2), out, (key_steps, key, 1, load_wide(state, _STEP)))
        else:
            _six_rows(rows, (state, _QUERIES, dim), out, None)
    for key in range(max(0, seen_by_all - first), count):
        ceiling = (load_wide(state, _SEEN) - splat_wide(first + key) - splat_wide(0.5)) * splat_wide(np.inf)
        store(scores, key * WIDE, minimum(ceiling, load_wide(scores, key * WIDE)))
    peak = old_peak = load_wide(state, _PEAK)
    for key in range(count):
        peak = maximum(peak, load_wide(scores, key * WIDE))
    mass, squares = splat_wide(0), splat_wide(LEAST)
    for key in range(count):
        weights = exp2(load_wide(scores, key * WIDE) - peak)
        store(scores, key * WIDE, weights)
        mass, squares = mass + weights, fma(weights, weights, squares)
    decay = exp2(old_peak - peak)
    store(state, _PEAK, peak)
    store(state, _MASS, fma(load_wide(state, _MASS), decay, mass))
    sixes, sums = dim - dim % 3 * 4, _QUERIES + dim * WIDE
    if at.is_rounded:
        step, words = round_vectors(scores, 0, count, squares), (scores, 0, count // 2)
        for column in range(0, sixes, MICRO_ROWS):
            _six_rows(
                (values, column, 1, dim), words, (state, sums + column * WIDE, decay), (value_steps, column, 1, step)
            )
        for column in range(sixes, dim, 4):
            _four_rows(
                (values, column, 1, dim), words, (state, sums + column * WIDE, decay), (value_steps, column, 1, step)
            )
        return
    for column in range(0, sixes, MICRO_ROWS):
        _six_rows((values, column, 1, dim), (scores, 0, count), (state, sums + column * WIDE, decay), None)
    for column in range(sixes, dim, 4):
        _four_rows((values, column, 1, dim), (scores, 0, count), (state, sums + column * WIDE, decay), None)


@inlined
def _begin(at: _Attention, head: int, top: int, square: ndarray, state: ndarray) -> tuple[int, int]:
    """The state of a group of WIDE rows. Gives the fewest and the most keys that they see."""
    fewest = most = at.seen[top]
    for lane in range(WIDE):
        row = min(top + lane, at.count - 1)
        state[_PEAK + lane], state[_MASS + lane], state[_SEEN + lane] = -np.inf, 0, at.seen[row]
        fewest, most = min(fewest, at.seen[row]), max(most, at.seen[row])
        widen_rows(
            (as_bytes(at.rows + (head * at.count + row) * at.dim), FLOAT32, 0),
            1,
            0,
            at.dim,
            at.dim,
            square[lane * at.dim :],
        )
    transpose(square, 0, WIDE, at.dim, state, _QUERIES)
    for to in range(_QUERIES, _QUERIES + at.dim * WIDE, WIDE):
        store(state, to, load_wide(state, to) * splat_wide(at.factor))
        store(state, to + at.dim * WIDE, splat_wide(0))
    if at.is_rounded:
        store(state, _STEP, round_vectors(state, _QUERIES, at.dim, sum_squares(state, _QUERIES, at.dim)))
    return fewest, most


@inlined
def _end(at: _Attention, head: int, top: int, square: ndarray, state: ndarray) -> None:
    transpose(state, _QUERIES + at.dim * WIDE, at.dim, WIDE, square, 0)
    for lane in range(min(WIDE, at.count - top)):
        row, mass, sums = head * at.count + top + lane, state[_MASS + lane], square[lane * at.dim :]
        at.lse[row] = state[_PEAK + lane] * math.log(2) + np.log(mass)
        for column in range(at.dim):
            at.out[row * at.dim + column] = sums[column] / mass


@kernel
def _attend(given: int, task: int) -> None:
    at = operands(_Attention, given)
    dim, parts, stored = at.dim, -(-at.count // at.size), carray(at.stored, (2, 4))
    head, top, length = task // parts, task % parts * at.size, 0
    groups, state_size = -(-min(at.size, at.count - top) // WIDE), _QUERIES + 2 * dim * WIDE
    states, reach = aligned_empty(groups * state_size), np.empty((groups, 2), np.int64)
    keys, values, scores = aligned_empty(_BLOCK * dim), aligned_empty(_BLOCK * dim), aligned_empty(_BLOCK * WIDE)
    block = keys, values, aligned_empty(_BLOCK), aligned_empty(dim)
    for group in range(groups):
        reach[group, 0], reach[group, 1] = _begin(at, head, top + group * WIDE, values, states[group * state_size :])
        length = max(length, reach[group, 1])
    for first in range(0, length, _BLOCK):
        for kind in range(2):
            _widen(stored[kind], head, first, min(_BLOCK, at.length - first), dim, values)
            if kind == 0:
                transpose(values, 0, _BLOCK, dim, keys, 0)
        if at.is_rounded:
            round_columns(keys, dim, _BLOCK, block[2])
            round_columns(values, _BLOCK, dim, block[3])
        for group in range(groups):
            count = min(_BLOCK, reach[group, 1] - first)
            if count > 0:
                _attend_block(at, block, first, count, reach[group, 0], scores, states[group * state_size :])
    for group in range(groups):
        _end(at, head, top + group * WIDE, values, states[group * state_size :])


def attend(
    rows: ndarray, scale: float, keys: Tensor, values: Tensor, seen: ndarray, tokens: int
) -> tuple[ndarray, ndarray]:
    """Each of rows [kv_heads, rows, dim] over as many of the first keys as seen [rows] says, which is at least one.

    The rows are the queries of so many `tokens`. A float32 cache is never rounded.
    """
    (kv_heads, count, dim), stored = (
        rows.shape,
        np.array([(each.data_ptr(), *describe_rows(each)[1:]) for each in (keys, values)]),
    )
    out, lse = np.empty(rows.shape, np.float32), np.empty((kv_heads, count), np.float32)
    size = min(_TASK_ROWS, max(1, lse.size // (_TASKS_EACH * numba.get_num_threads() * WIDE)) * WIDE)
    factor, is_rounded = scale / math.log(2), rounds(tokens) and keys.dtype != torch.float32
    at = _Attention(rows, count, dim, factor, stored, seen, out, lse, int(seen.max()), size, is_rounded)
    Program([Phase("attention", _attend, at, range(kv_heads * -(-count // size)))])()
    return out, lse
