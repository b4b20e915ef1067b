"""Linear layers for one token or a few, which are bound by reading the weights.

Matrices are records of `weight_formats`, quantised or not, with their biases. The rows of several are put end to end.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import pad

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.simd import (
    BFLOAT16,
    FLOAT16,
    KINDS,
    LANES,
    NARROW,
    Vector,
    address,
    as_floats,
    dot,
    fma,
    load,
    load_narrow,
    load_row_narrow,
    pointer,
    prefetch,
    scratch,
    sigmoid,
    splat,
    splat_narrow,
    store,
    total,
    totals,
)
from kvtui.backends.cpu.threads import Bytes, Floats, Longs, Phase, Program, operands
from kvtui.backends.cpu.weight_formats import (
    BFLOAT16_ROWS,
    BIAS,
    CODES,
    CODING,
    COLUMNS,
    FIELDS,
    ROUNDED,
    ROWS,
    multiply_tile,
    round_block,
)
from kvtui.backends.weight_quant import BLOCK, TILE

SET, ADD, GATE = range(3)  # `factor` times the product is stored or added; or it is multiplied by the SiLU of a gate
QUAD = 4  # tokens or queries that share each load
Norm = tuple[Tensor | None, float]  # a gain, and epsilon
NO_NORM: Norm = None, 0.0
_PREFETCH_AHEAD = 4096  # bytes


class _Product(NamedTuple):
    x: Floats  # [tokens, columns]
    gain: Floats  # of an RMS norm before the product, or None
    epsilon: float
    normed: Floats
    rounded: Bytes
    matrices: Longs
    spans: Longs  # or None, for one token
    tiles: int  # of the output
    use: int
    factor: float
    out: Floats
    width: int


class _Quads(NamedTuple):
    x: Floats  # [4 * quads, dim]
    quads: int
    weights: Bytes  # [rows, dim], in 16 bits
    kind: int
    rows: int
    dim: int
    out: Floats  # [quads, rows, 4]


@inlined
def rms_norm(x: Any, gain: Any, epsilon: float, count: int, out: Any) -> None:
    factor = splat(1 / np.sqrt(dot(x, x, count) / count + epsilon))
    for column in range(0, count, LANES):
        store(out, column, load(x, column) * factor * load(gain, column))


@inlined
def quad_dots(quad: Floats, kind: int, first: Bytes, second: Bytes, dim: int) -> Vector:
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
def _streamed_dot(kind: int, row: Bytes, x: Floats, dim: int) -> float:
    """With one row of a 16-bit matrix that is read from top to bottom; dim is a multiple of 32."""
    s0 = s1 = s2 = s3 = splat_narrow(0)
    for at in range(0, dim, 4 * NARROW):
        prefetch(row, 2 * at + _PREFETCH_AHEAD)
        s0 = fma(load_row_narrow(kind, row, at, dim), load_narrow(x, at), s0)
        s1 = fma(load_row_narrow(kind, row, at + NARROW, dim), load_narrow(x, at + NARROW), s1)
        s2 = fma(load_row_narrow(kind, row, at + 2 * NARROW, dim), load_narrow(x, at + 2 * NARROW), s2)
        s3 = fma(load_row_narrow(kind, row, at + 3 * NARROW, dim), load_narrow(x, at + 3 * NARROW), s3)
    return total((s0 + s1) + (s2 + s3))


@kernel
def _prepare(given: int, token: int) -> None:
    """Normalise a token's activations, and round them for weights that are integers."""
    at = operands(_Product, given)
    columns = at.matrices[COLUMNS]
    if address(at.gain):
        rms_norm(at.x + token * columns, at.gain, at.epsilon, columns, at.normed + token * columns)
    for block in range(token * columns // BLOCK, (token + 1) * columns // BLOCK):
        round_block((address(at.normed + block * BLOCK), address(at.rounded + 4 * ROUNDED * block)))


@inlined
def _find_tile(matrices: Longs, tile: int) -> tuple[int, int]:
    """From a tile's number among those of all matrices, to its matrix and its number there."""
    index = 0
    while tile * TILE >= matrices[index * FIELDS + ROWS]:
        tile, index = tile - (matrices[index * FIELDS + ROWS] + TILE - 1) // TILE, index + 1
    return index, tile


@inlined
def _multiply_tile(at: _Product, index: int, tile: int, token: int, out: Floats) -> None:
    matrix, first, dim = at.matrices + index * FIELDS, tile * TILE, at.matrices[COLUMNS]
    count, x = min(TILE, matrix[ROWS] - first), at.normed + token * dim
    if matrix[CODING] < BFLOAT16_ROWS:
        rounded = at.rounded + token * (dim // BLOCK) * 4 * ROUNDED
        multiply_tile((address(matrix), tile, address(x), address(rounded), address(out)))
    else:
        for row in range(count):
            weights = pointer(matrix[CODES]) + 2 * (first + row) * dim
            if matrix[CODING] == BFLOAT16_ROWS:
                out[row] = _streamed_dot(BFLOAT16, weights, x, dim)
            else:
                out[row] = _streamed_dot(FLOAT16, weights, x, dim)
    if matrix[BIAS]:
        for row in range(count):
            out[row] += as_floats(pointer(matrix[BIAS]))[first + row]


@kernel
def _multiply(given: int, task: int) -> None:
    at, products = operands(_Product, given), scratch()
    (index, tile), start, stop, column = _find_tile(at.matrices, task), 0, 1, task * TILE
    if address(at.spans):
        start, stop, column = at.spans[3 * index], at.spans[3 * index + 1], at.spans[3 * index + 2] + tile * TILE
    for token in range(start, stop):
        for half in range(2 if at.use == GATE else 1):
            matrix, number = _find_tile(at.matrices, at.tiles + task) if half else (index, tile)
            _multiply_tile(at, matrix, number, token, products + half * TILE)
        found, to = load(products, 0), token * at.width + column
        if at.use == GATE:
            store(at.out, to, found * sigmoid(found) * load(products, TILE))
        else:
            store(at.out, to, fma(found, splat(at.factor), load(at.out, to) if at.use == ADD else splat(0)))


def product(x: Tensor, norm: Norm, matrices: Tensor, use: int, factor: float, out: Tensor) -> list[Phase]:
    """For one token. All matrices but the last have whole tiles, and so does `out`. Under GATE, the gate is first."""
    normed, tiles = x if norm[0] is None else torch.empty_like(x), out.numel() // TILE
    rounded = torch.empty(x.numel() // BLOCK, ROUNDED, dtype=torch.int32)
    at = _Product(x, *norm, normed, rounded, matrices, None, tiles, use, factor, out, 0)
    return [Phase("weights", _prepare, at, range(1)), Phase("weights", _multiply, at, range(tiles))]


def grouped_product(x: ndarray, matrices: ndarray, spans: ndarray, out: ndarray) -> list[Phase]:
    """For x [tokens, columns], of which each matrix takes a few, as the experts of an MoE do.

    A matrix's span is its first token, the token after its last, and the column of `out` at which its rows begin.
    `out` has room for whole tiles.
    """
    tiles = sum(-(-rows // TILE) for rows in matrices[:, ROWS].tolist())
    rounded = np.empty((x.size // BLOCK, ROUNDED), np.int32)
    at = _Product(x, None, 0.0, x, rounded, matrices, spans, tiles, SET, 1.0, out, out.shape[1])
    return [Phase("weights", _prepare, at, range(len(x))), Phase("weights", _multiply, at, range(tiles))]


@kernel
def _multiply_quads(given: int, tile: int) -> None:
    at = operands(_Quads, given)
    for row in range(tile * TILE, min((tile + 1) * TILE, at.rows), 2):
        first, second = at.weights + 2 * row * at.dim, at.weights + 2 * (row + 1) * at.dim
        for quad in range(at.quads):
            x, to = at.x + quad * QUAD * at.dim, (quad * at.rows + row) * QUAD
            if at.kind == BFLOAT16:
                store(at.out, to, quad_dots(x, BFLOAT16, first, second, at.dim))
            else:
                store(at.out, to, quad_dots(x, FLOAT16, first, second, at.dim))


def times_quads(x: Tensor, weight: Tensor) -> Tensor:
    """x [tokens, dim] times 16-bit weights [rows, dim], four tokens at a time; rows is even."""
    (rows, dim), quads = weight.shape, -(-len(x) // QUAD)
    out = torch.empty(quads, rows, QUAD)
    at = _Quads(pad(x, (0, 0, 0, -len(x) % QUAD)).contiguous(), quads, weight, KINDS[weight.dtype], rows, dim, out)
    Program([Phase("weights", _multiply_quads, at, range(-(-rows // TILE)))])()
    return out.mT.reshape(-1, rows)[: len(x)].contiguous()
