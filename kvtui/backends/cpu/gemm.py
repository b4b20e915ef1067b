"""Linear layers for many tokens, in float32 or int16. A panel of weights is dequantised once, and serves all tokens.

torch's own products want all the weights in float32, and its BLAS leaves AVX-512 unused on AMD.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu.activation_quant import ROUNDING_GROUP, round_row, round_vectors, rounds, sum_squares
from kvtui.backends.cpu.gemv import ADD, GATE, SET
from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.microkernel import MICRO_ROWS, aligned_empty, make_microkernel, transpose, widen_rows
from kvtui.backends.cpu.simd import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    LANES,
    WIDE,
    address,
    as_floats,
    fma,
    load_wide,
    pointer,
    prefetch_far,
    sigmoid,
    splat_wide,
    store,
)
from kvtui.backends.cpu.threads import Floats, Longs, Phase, operands
from kvtui.backends.cpu.weight_formats import BIAS, CODES, CODING, FIELDS, INTEGER_CODINGS, PLAIN_ROWS, widen_tile
from kvtui.backends.weight_quant import BLOCK, TILE

_DEPTH = 1024  # floats or words, of a panel of weights, which stays in the second-level cache
_six_tokens = make_microkernel(MICRO_ROWS, prefetches=True)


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
    matrices: Longs  # records of `weight_formats`
    panels: Longs  # for each task: a span of at most WIDE rows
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
    words, steps = carray(at.words + token * at.dim // 2, 1), carray(at.steps + token * -(-at.dim // ROUNDING_GROUP), 1)
    round_row(carray(at.x + token * at.dim, at.dim), words, steps)


def inputs(x: Tensor, matrices: Tensor, each: int) -> tuple[Inputs, list[Phase]]:
    """Of contiguous float32 [tokens, dim], of which a matrix takes `each`, with the phases that must run first.

    As in a step, they are rounded only for weights that are integers themselves.
    """
    tokens, dim = x.shape
    if not rounds(each) or matrices[:, CODING].max() >= INTEGER_CODINGS:
        return Inputs(x, None, tokens, dim), []
    rounded = Inputs(empty(tokens, dim // 2), empty(tokens, -(-dim // ROUNDING_GROUP)), tokens, dim)
    return rounded, [Phase("weights", _round, _Rounding(x, *rounded), range(tokens))]


@inlined
def _widen(matrix: ndarray, first: int, rows: int, left: int, depth: int, dim: int, panel: ndarray) -> None:
    """Lanes past `rows` become zeros: what was left there could be subnormal, and slow."""
    if matrix[CODING] < PLAIN_ROWS:
        for column in range(depth if rows < WIDE else 0):
            store(panel, column * WIDE, splat_wide(0))
        for row in range(0, rows, TILE):
            target = panel.ctypes.data + 4 * row
            widen_tile((matrix.ctypes.data, (first + row) // TILE, left // BLOCK, (left + depth) // BLOCK, target))
        return
    kind = matrix[CODING] - PLAIN_ROWS
    codes, square = pointer(matrix[CODES]) + (4 if kind == FLOAT32 else 2) * first * dim, aligned_empty(BLOCK * WIDE)
    for column in range(BLOCK):
        store(square, column * WIDE, splat_wide(0))
    for column in range(0, depth, BLOCK):
        if kind == BFLOAT16:
            widen_rows((codes, BFLOAT16, 2 * dim), rows, left + column, BLOCK, dim, square)
        elif kind == FLOAT16:
            widen_rows((codes, FLOAT16, 2 * dim), rows, left + column, BLOCK, dim, square)
        else:
            widen_rows((codes, FLOAT32, 4 * dim), rows, left + column, BLOCK, dim, square)
        transpose(square, 0, WIDE, BLOCK, panel, column * WIDE)


@inlined
def _use(sums: ndarray, start: int, use: int, factor: float, out: ndarray, to: int) -> None:
    product = load_wide(sums, start)
    if use == ADD:
        product = fma(splat_wide(factor), product, load_wide(out, to))
    elif use == GATE:
        product = load_wide(out, to) * sigmoid(load_wide(out, to)) * product
    store(out, to, product)


@kernel
def _multiply(given: int, task: int) -> None:
    at = operands(_Product, given)
    number, first, rows, start, stop, column = carray(at.panels, (task + 1, 6))[task]
    matrix, x, out = carray(at.matrices, (number + 1, FIELDS))[number], carray(at.x, 1), carray(at.out, 1)
    dim, is_rounded, biases = at.dim, address(at.steps) != 0, as_floats(pointer(matrix[BIAS]))
    most, groups, x_steps = _DEPTH * (1 + is_rounded), -(-dim // ROUNDING_GROUP), carray(at.steps, 1)
    panel, steps = aligned_empty((_DEPTH + ROUNDING_GROUP) * WIDE), aligned_empty(most // ROUNDING_GROUP * WIDE)
    is_deep, bias, short = dim > most, aligned_empty(WIDE), aligned_empty(WIDE)
    sums = aligned_empty((MICRO_ROWS + is_deep * (stop - start)) * WIDE)
    for row in range(WIDE):
        bias[row], short[row] = biases[first + row] if matrix[BIAS] and row < rows else 0, 0
    for left in range(0, dim, most):
        depth, is_last = min(most, dim - left), left + most >= dim
        for near in range(0, depth, ROUNDING_GROUP):
            count, to = min(ROUNDING_GROUP, depth - near), near * WIDE // (1 + is_rounded)
            _widen(matrix, first, rows, left + near, count, dim, panel[to:])
            if is_rounded:
                store(
                    steps, near // ROUNDING_GROUP * WIDE, round_vectors(panel, to, count, sum_squares(panel, to, count))
                )
        for token in range(start, stop, MICRO_ROWS):
            top, mine = min(token, at.tokens - MICRO_ROWS), is_deep * (token - start) * WIDE
            for row in range(MICRO_ROWS):
                if left == 0:
                    store(sums, mine + row * WIDE, load_wide(bias, 0))
                for line in range(0, is_last * WIDE, LANES):
                    prefetch_far(out, (top + row) * at.width + column + line)
            if is_rounded:
                for near in range(0, depth, ROUNDING_GROUP):
                    _six_tokens(
                        (x, (top * dim + left + near) // 2, dim // 2, 1),
                        (panel, near // 2 * WIDE, min(ROUNDING_GROUP, depth - near) // 2),
                        (sums, mine, splat_wide(1)),
                        (
                            x_steps,
                            top * groups + (left + near) // ROUNDING_GROUP,
                            groups,
                            load_wide(steps, near // ROUNDING_GROUP * WIDE),
                        ),
                    )
            else:
                _six_tokens((x, top * dim + left, dim, 1), (panel, 0, depth), (sums, mine, splat_wide(1)), None)
            for row in range(token - top, is_last * min(MICRO_ROWS, stop - top)):
                to = (top + row) * at.width + column
                if rows == WIDE:
                    _use(sums, mine + row * WIDE, at.use, at.factor, out, to)
                    continue
                for lane in range(rows):
                    short[lane] = at.out[to + lane]
                _use(sums, mine + row * WIDE, at.use, at.factor, short, 0)
                for lane in range(rows):
                    at.out[to + lane] = short[lane]


def product(
    x: Inputs, matrices: Tensor, spans: Iterable[Span], out: Tensor, use: int = SET, factor: float = 1
) -> Phase:
    """`out` is contiguous float32."""
    panels = [
        (matrix, first, min(WIDE, rows.stop - first), tokens.start, tokens.stop, column + first - rows.start)
        for matrix, rows, tokens, column in spans
        for first in rows[::WIDE]
    ]
    at = _Product(matrices, torch.from_numpy(np.array(panels)), *x, out, out.shape[1], use, float(factor))
    return Phase("weights", _multiply, at, range(len(panels)))
