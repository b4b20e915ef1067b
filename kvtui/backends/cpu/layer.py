"""One token through a plain transformer layer, less its attention, as phases of `team`.

Weights are records of `tiles`, packed or not, with their biases. The rows of several are put end to end.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.linear import streamed_dot
from kvtui.backends.cpu.lines import WIDE, address, load, scratch, splat, store
from kvtui.backends.cpu.products import BFLOAT16_ROWS
from kvtui.backends.cpu.rows import dot
from kvtui.backends.cpu.simd import exp, fma, maximum, minimum
from kvtui.backends.cpu.team import Bytes, Floats, Longs, Phase, operands
from kvtui.backends.cpu.tiles import (
    BIAS,
    CODES,
    CODING,
    COLUMNS,
    FIELDS,
    ROUNDED,
    ROWS,
    multiply_tile,
    pointer,
    round_block,
)
from kvtui.backends.weight_quant import BLOCK, TILE

SET, ADD, GATE = range(3)  # what becomes of a product: `factor` times it is stored, or added, or its halves are gated
Norm = tuple[Tensor | None, float]  # a gain, and epsilon
NO_NORM: Norm = None, 0.0


class _Product(NamedTuple):
    x: Floats
    gain: Floats  # of an RMS norm before the product, or None
    epsilon: float
    normed: Floats
    rounded: Bytes
    matrices: Longs
    tiles: int  # of the output
    use: int
    factor: float
    out: Floats


@inlined
def _normalise(x: Any, gain: Any, epsilon: float, count: int, out: Any) -> None:
    factor = splat(1 / np.sqrt(dot(x, x, count) / count + epsilon))
    for column in range(0, count, WIDE):
        store(out + column, load(x + column) * factor * load(gain + column))


@kernel
def _round(given: int, _: int) -> None:
    at = operands(_Product, given)
    if address(at.gain):
        _normalise(at.x, at.gain, at.epsilon, at.matrices[COLUMNS], at.normed)
    for block in range(at.matrices[COLUMNS] // BLOCK):
        round_block((address(at.normed + block * BLOCK), address(at.rounded + 4 * ROUNDED * block)))


@inlined
def _multiply_tile(at: _Product, tile: int, out: Any) -> None:
    matrix = at.matrices
    while tile * TILE >= matrix[ROWS]:
        tile, matrix = tile - matrix[ROWS] // TILE, matrix + FIELDS
    first, shape = tile * TILE, (matrix[ROWS], matrix[COLUMNS])
    count = min(TILE, shape[0] - first)
    if matrix[CODING] < BFLOAT16_ROWS:
        multiply_tile((address(matrix), tile, address(at.normed), address(at.rounded), address(out)))
    else:
        x, weights = carray(at.normed, shape[1]), pointer(matrix[CODES])
        for row in range(count):
            if matrix[CODING] == BFLOAT16_ROWS:
                out[row] = streamed_dot(carray(weights, shape, np.int16), first + row, x)
            else:
                out[row] = streamed_dot(carray(weights, shape, np.uint16), first + row, x)
    if matrix[BIAS]:
        bias = carray(pointer(matrix[BIAS]), shape[0], np.float32)
        for row in range(count):
            out[row] += bias[first + row]


@kernel
def _multiply(given: int, tile: int) -> None:
    at, products = operands(_Product, given), scratch()
    for half in range(2 if at.use == GATE else 1):
        _multiply_tile(at, half * at.tiles + tile, products + half * TILE)
    found, out = load(products), at.out + tile * TILE
    if at.use == GATE:
        rising = exp(minimum(found, splat(0)))  # a sigmoid that overflows on neither side
        store(out, found * rising / (rising + exp(splat(0) - maximum(found, splat(0)))) * load(products + TILE))
    else:
        store(out, fma(found, splat(at.factor), load(out) if at.use == ADD else splat(0)))


def product(x: Tensor, norm: Norm, matrices: Tensor, use: int, factor: float, out: Tensor) -> list[Phase]:
    """`matrices` are records. All but the last have whole tiles, and so does `out`."""
    normed, tiles = x if norm[0] is None else torch.empty_like(x), out.numel() // TILE
    rounded = torch.empty(x.numel() // BLOCK, ROUNDED, dtype=torch.int32)
    at = _Product(x, *norm, normed, rounded, matrices, tiles, use, factor, out)
    return [Phase("weights", _round, at, range(1)), Phase("weights", _multiply, at, range(tiles))]


class _Rotation(NamedTuple):
    rows: Floats  # [all heads of Q and K, dim]
    heads: int
    dim: int
    gains: Floats  # [2, dim]: of the queries' and the keys' norms; or None
    epsilon: float
    angles: Floats  # [2, 2 * half]: cos and sin
    half: int


@kernel
def _rotate(given: int, head: int) -> None:
    at = operands(_Rotation, given)
    row, half, cos, sin = at.rows + head * at.dim, at.half, at.angles, at.angles + 2 * at.half
    if address(at.gains):
        _normalise(row, at.gains + (0 if head < at.heads else at.dim), at.epsilon, at.dim, row)
    for low in range(half):
        first, second = row[low], row[half + low]
        row[low] = first * cos[low] - second * sin[low]
        row[half + low] = second * cos[half + low] + first * sin[half + low]


def rotation(rows: Tensor, heads: int, norms: Norm, angles: Tensor | None) -> Phase:
    """In place, of the queries and keys in rows [all heads of Q, K and V, 1, dim]. Some layers have no `angles`."""
    at = _Rotation(rows, heads, rows.shape[2], *norms, angles, 0 if angles is None else angles.shape[1] // 2)
    return Phase("rest", _rotate, at, range((len(rows) + heads) // 2))
