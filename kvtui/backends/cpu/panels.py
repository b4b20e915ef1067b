"""Linear layers for many tokens, in float32 or as `pairs`. A strip of weights is widened once, and all tokens pass it.

torch's own products want all the weights in float32, and its BLAS leaves AVX-512 unused on AMD.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.lines import address
from kvtui.backends.cpu.pairs import GROUP, round_row, round_strips, rounds, sum_squares
from kvtui.backends.cpu.products import BFLOAT16_ROWS
from kvtui.backends.cpu.simd import STRIP, fma, load_strip, splat_strip, store
from kvtui.backends.cpu.strips import (
    LINE,
    SIX,
    aligned_empty,
    logistic,
    prefetch_far,
    rows_times_strips,
    transpose,
    widen_rows,
)
from kvtui.backends.cpu.team import Floats, Longs, Phase, operands
from kvtui.backends.cpu.tiles import BIAS, CODES, CODING, FIELDS, INTEGER_CODINGS, ROWS, pointer, widen_tile
from kvtui.backends.weight_quant import BLOCK, TILE

SET, ADD, GATE = range(3)  # out becomes: the product; itself plus `factor` times that; its own SiLU times that
_DEPTH = 1024  # floats or words, of a panel of weights, which stays in the second-level cache
_six_tokens = rows_times_strips(SIX, prefetches=True)


class Span(NamedTuple):
    """Some rows of a matrix, the tokens that they multiply, and the column of the output at which they begin."""

    matrix: int  # its number among the records
    rows: range  # from the start of a tile
    tokens: range
    column: int


class Inputs(NamedTuple):
    """At least six tokens, as a product reads them."""

    x: Floats  # [tokens, dim]; or words [tokens, dim / 2]
    steps: Floats  # of the words: [tokens, groups]; or None
    tokens: int
    dim: int


class _Rounding(NamedTuple):
    x: Floats
    words: Floats
    steps: Floats
    tokens: int
    dim: int


class _Product(NamedTuple):
    matrices: Longs  # records of `tiles`
    strips: Longs  # for each task: a span of one strip
    x: Floats
    steps: Floats
    tokens: int
    dim: int
    out: Floats
    width: int
    use: int
    factor: float


def empty(*shape: int) -> Tensor:
    """numpy asks for huge pages, and faulting small ones in would take a tenth of a prefill."""
    return torch.from_numpy(np.empty(shape, np.float32))


@kernel
def _round(given: int, token: int) -> None:
    at = operands(_Rounding, given)
    words, steps = carray(at.words + token * at.dim // 2, 1), carray(at.steps + token * -(-at.dim // GROUP), 1)
    round_row(carray(at.x + token * at.dim, at.dim), words, steps)


def inputs(x: Tensor, matrices: Tensor, each: int) -> tuple[Inputs, list[Phase]]:
    """Of contiguous float32 [tokens, dim], of which a matrix takes `each`, with the phases that must run first.

    As in a step, they are rounded only for weights that are integers themselves.
    """
    tokens, dim = x.shape
    if not rounds(each) or matrices[:, CODING].max() >= INTEGER_CODINGS:
        return Inputs(x, None, tokens, dim), []
    rounded = Inputs(empty(tokens, dim // 2), empty(tokens, -(-dim // GROUP)), tokens, dim)
    return rounded, [Phase("weights", _round, _Rounding(x, *rounded), range(tokens))]


@inlined
def _widen(matrix: ndarray, first: int, rows: int, left: int, depth: int, dim: int, panel: ndarray) -> None:
    """Lanes past `rows` become zeros: what was left there could be subnormal, and slow."""
    if matrix[CODING] < BFLOAT16_ROWS:
        for column in range(depth if rows < STRIP else 0):
            store(panel, column * STRIP, splat_strip(0))
        for row in range(0, rows, TILE):
            target = panel.ctypes.data + 4 * row
            widen_tile((matrix.ctypes.data, (first + row) // TILE, left // BLOCK, (left + depth) // BLOCK, target))
        return
    codes, shape, square = pointer(matrix[CODES]), (matrix[ROWS], dim), aligned_empty(BLOCK * STRIP)
    for column in range(BLOCK):
        store(square, column * STRIP, splat_strip(0))
    for column in range(0, depth, BLOCK):
        if matrix[CODING] == BFLOAT16_ROWS:
            widen_rows(carray(codes, shape, np.int16), first, rows, left + column, BLOCK, dim, square)
        else:
            widen_rows(carray(codes, shape, np.uint16), first, rows, left + column, BLOCK, dim, square)
        transpose(square, 0, STRIP, BLOCK, panel, column * STRIP)


@inlined
def _use(sums: ndarray, start: int, use: int, factor: float, out: ndarray, to: int) -> None:
    product = load_strip(sums, start)
    if use == ADD:
        product = fma(splat_strip(factor), product, load_strip(out, to))
    elif use == GATE:
        product = load_strip(out, to) * logistic(load_strip(out, to)) * product
    store(out, to, product)


@kernel
def _multiply(given: int, task: int) -> None:
    at = operands(_Product, given)
    number, first, rows, start, stop, column = carray(at.strips, (task + 1, 6))[task]
    matrix, x, out = carray(at.matrices, (number + 1, FIELDS))[number], carray(at.x, 1), carray(at.out, 1)
    dim, is_rounded, biases = at.dim, address(at.steps) != 0, carray(pointer(matrix[BIAS]), first + rows, np.float32)
    most, groups, x_steps = _DEPTH * (1 + is_rounded), -(-dim // GROUP), carray(at.steps, 1)
    panel, steps = aligned_empty((_DEPTH + GROUP) * STRIP), aligned_empty(most // GROUP * STRIP)
    is_deep, bias, short = dim > most, aligned_empty(STRIP), aligned_empty(STRIP)
    sums = aligned_empty((SIX + is_deep * (stop - start)) * STRIP)
    for row in range(STRIP):
        bias[row], short[row] = biases[first + row] if matrix[BIAS] and row < rows else 0, 0
    for left in range(0, dim, most):
        depth, is_last = min(most, dim - left), left + most >= dim
        for near in range(0, depth, GROUP):
            count, to = min(GROUP, depth - near), near * STRIP // (1 + is_rounded)
            _widen(matrix, first, rows, left + near, count, dim, panel[to:])
            if is_rounded:
                store(steps, near // GROUP * STRIP, round_strips(panel, to, count, sum_squares(panel, to, count)))
        for token in range(start, stop, SIX):
            top, mine = min(token, at.tokens - SIX), is_deep * (token - start) * STRIP
            for row in range(SIX):
                if left == 0:
                    store(sums, mine + row * STRIP, load_strip(bias, 0))
                for line in range(0, is_last * STRIP, LINE):
                    prefetch_far(out, (top + row) * at.width + column + line)
            if is_rounded:
                for near in range(0, depth, GROUP):
                    _six_tokens(
                        (x, (top * dim + left + near) // 2, dim // 2, 1),
                        (panel, near // 2 * STRIP, min(GROUP, depth - near) // 2),
                        (sums, mine, splat_strip(1)),
                        (
                            x_steps,
                            top * groups + (left + near) // GROUP,
                            groups,
                            load_strip(steps, near // GROUP * STRIP),
                        ),
                    )
            else:
                _six_tokens((x, top * dim + left, dim, 1), (panel, 0, depth), (sums, mine, splat_strip(1)), None)
            for row in range(token - top, is_last * min(SIX, stop - top)):
                to = (top + row) * at.width + column
                if rows == STRIP:
                    _use(sums, mine + row * STRIP, at.use, at.factor, out, to)
                    continue
                for lane in range(rows):
                    short[lane] = at.out[to + lane]
                _use(sums, mine + row * STRIP, at.use, at.factor, short, 0)
                for lane in range(rows):
                    at.out[to + lane] = short[lane]


def product(
    x: Inputs, matrices: Tensor, spans: Iterable[Span], out: Tensor, use: int = SET, factor: float = 1
) -> Phase:
    """`out` is contiguous float32."""
    strips = [
        (matrix, first, min(STRIP, rows.stop - first), tokens.start, tokens.stop, column + first - rows.start)
        for matrix, rows, tokens, column in spans
        for first in rows[::STRIP]
    ]
    at = _Product(matrices, torch.from_numpy(np.array(strips)), *x, out, out.shape[1], use, float(factor))
    return Phase("weights", _multiply, at, range(len(strips)))
