"""Linear layers for one token or a few, which are bound by reading the weights.

A tile is read and decoded once for all tokens, and a token's sums have the same order whatever shares them.
Matrices are records of `weight_formats`, quantised or not, with their biases. The rows of several are put end to end.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.simd import (
    CACHE_LINE,
    FLOAT32,
    LANES,
    address,
    as_floats,
    dot,
    fma,
    load,
    pointer,
    scratch,
    sigmoid,
    splat,
    store,
)
from kvtui.backends.cpu.threads import Bytes, Floats, Longs, Phase, operands
from kvtui.backends.cpu.weight_formats import (
    BIAS,
    CODES,
    CODING,
    COLUMNS,
    FIELDS,
    INTEGER_CODINGS,
    PLAIN_ROWS,
    ROUNDED,
    ROWS,
    multiply_rows,
    multiply_tile,
    round_block,
)
from kvtui.backends.cpu.weight_formats import QUAD as QUAD
from kvtui.backends.weight_quant import BLOCK, TILE

SET, ADD, GATE = range(3)  # `factor` times the product is stored or added; or it is multiplied by the SiLU of a gate
AT_ONCE = 16  # tokens: those of a decode pass. A gate's and a product's tiles for them fill `scratch`
Norm = tuple[Tensor | None, float]  # a gain, and epsilon
NO_NORM: Norm = None, 0.0
_per_thread = threading.local()


class _Product(NamedTuple):
    x: Floats  # [tokens, columns]
    gain: Floats  # of an RMS norm before the product, or None
    epsilon: float
    normed: Floats
    rounded: Bytes  # or None, where no weights are integers
    matrices: Longs
    spans: Longs  # or None, where every matrix takes all the tokens
    tokens: int
    tiles: int  # of the output
    use: int
    factor: float
    out: Floats
    width: int


@inlined
def rms_norm(x: Any, gain: Any, epsilon: float, count: int, out: Any) -> None:
    factor = splat(1 / np.sqrt(dot(x, x, count) / count + epsilon))
    for column in range(0, count, LANES):
        store(out, column, load(x, column) * factor * load(gain, column))


@kernel
def _prepare(given: int, token: int) -> None:
    """Normalise a token's activations, and round them for weights that are integers."""
    at = operands(_Product, given)
    columns = at.matrices[COLUMNS]
    if address(at.gain):
        rms_norm(at.x + token * columns, at.gain, at.epsilon, columns, at.normed + token * columns)
    if not address(at.rounded):
        return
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
def _multiply_tile(at: _Product, index: int, tile: int, token: int, tokens: int, out: Floats) -> None:
    """out [tokens, TILE]"""
    matrix, first, dim = at.matrices + index * FIELDS, tile * TILE, at.matrices[COLUMNS]
    count, x, kind = min(TILE, matrix[ROWS] - first), at.normed + token * dim, matrix[CODING] - PLAIN_ROWS
    if kind < 0:
        rounded = at.rounded + token * (dim // BLOCK) * 4 * ROUNDED
        multiply_tile((address(matrix), tile, address(x), address(rounded), tokens, address(out)))
    else:
        size, quads = dim * (4 if kind == FLOAT32 else 2), (tokens + QUAD - 1) // QUAD
        last, pace = matrix[CODES] + (matrix[ROWS] - 1) * size, CACHE_LINE // quads
        for row in range(0, TILE, QUAD):
            weights = min(matrix[CODES] + (first + row) * size, last)
            for quad in range(quads):  # each fetches its share of the next rows, so that memory is never idle
                low, high = tokens * quad // quads, tokens * (quad + 1) // quads
                ahead, to = (
                    weights + QUAD * size + QUAD * size * quad // quads,
                    address(out + (low * TILE + row)),
                )
                multiply_rows((kind, weights, last, dim, address(x + low * dim), high - low, ahead, pace, to))
    for each in range(tokens if matrix[BIAS] else 0):
        for row in range(count):
            out[each * TILE + row] += as_floats(pointer(matrix[BIAS]))[first + row]


@kernel
def _multiply(given: int, task: int) -> None:
    at, products = operands(_Product, given), scratch()
    (index, tile), start, stop, column = _find_tile(at.matrices, task), 0, at.tokens, task * TILE
    if address(at.spans):
        start, stop, column = at.spans[3 * index], at.spans[3 * index + 1], at.spans[3 * index + 2] + tile * TILE
    for first in range(start, stop, AT_ONCE):
        tokens = min(AT_ONCE, stop - first)
        for half in range(2 if at.use == GATE else 1):
            matrix, number = _find_tile(at.matrices, at.tiles + task) if half else (index, tile)
            _multiply_tile(at, matrix, number, first, tokens, products + half * AT_ONCE * TILE)
        for token in range(tokens):
            found, to = load(products, token * TILE), (first + token) * at.width + column
            if at.use == GATE:
                store(at.out, to, found * sigmoid(found) * load(products, (AT_ONCE + token) * TILE))
            else:
                store(at.out, to, fma(found, splat(at.factor), load(at.out, to) if at.use == ADD else splat(0)))


def buffer(name: str, tokens: int, width: int) -> Tensor:
    """float32 [tokens, width]. The programs that a thread builds share it, so it stays in the cache and in bounds."""
    if tokens > AT_ONCE:
        return torch.empty(tokens, width)
    if (name, width) not in (held := vars(_per_thread).setdefault("buffers", {})):
        held[name, width] = torch.empty(AT_ONCE, width)
    return held[name, width][:tokens]


def _room_to_round(x: Any, matrices: ndarray) -> Tensor | None:
    has_integers = matrices[:, CODING].min() < INTEGER_CODINGS
    return buffer("rounded", len(x), x.shape[1] // BLOCK * ROUNDED) if has_integers else None


def _phases(at: _Product) -> list[Phase]:
    prepare, multiply = (
        Phase("weights", _prepare, at, range(at.tokens)),
        Phase("weights", _multiply, at, range(at.tiles)),
    )
    return [multiply] if at.gain is None and at.rounded is None else [prepare, multiply]


def product(x: Tensor, norm: Norm, matrices: Tensor, use: int, factor: float, out: Tensor) -> list[Phase]:
    """x and out are [tokens, ...]. `out`, and all matrices but the last, have whole tiles. A gate comes first."""
    normed, width = x if norm[0] is None else buffer("normed", *x.shape), out.shape[1]
    rounded = _room_to_round(x, matrices.numpy())
    return _phases(_Product(x, *norm, normed, rounded, matrices, None, len(x), width // TILE, use, factor, out, width))


def grouped_product(x: ndarray, matrices: ndarray, spans: ndarray, out: ndarray) -> list[Phase]:
    """For x [tokens, columns], of which each matrix takes a few, as the experts of an MoE do.

    A matrix's span is its first token, the token after its last, and the column of `out` at which its rows begin.
    `out` has room for whole tiles.
    """
    tiles = sum(-(-rows // TILE) for rows in matrices[:, ROWS].tolist())
    rounded = _room_to_round(x, matrices)
    return _phases(_Product(x, None, 0.0, x, rounded, matrices, spans, len(x), tiles, SET, 1.0, out, out.shape[1]))
