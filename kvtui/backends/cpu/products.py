"""Products with packed weights for a few tokens, and the experts of a mixture.

The product takes `matrices`, records of `tiles`, and for each a *span*: its first token, the token after its last,
and the column of the output at which its rows begin. So one call does all the chosen experts.
"""

import numpy as np
from numba import carray, prange
from numpy import ndarray

from kvtui.backends.cpu.jit import inlined, kernel, threaded_kernel
from kvtui.backends.cpu.linear import streamed_dot
from kvtui.backends.cpu.simd import LANES, exp, load, minimum, splat, store
from kvtui.backends.cpu.tiles import (
    BIAS,
    CODES,
    CODING,
    CODINGS,
    ROUNDED,
    ROWS,
    multiply_tile,
    pointer,
    round_block,
)
from kvtui.backends.weight_quant import BLOCK, TILE

# Two more codings: 16-bit weights as a checkpoint has them, row after row.
BFLOAT16_ROWS, FLOAT16_ROWS = len(CODINGS), len(CODINGS) + 1


@inlined
def _address(array: ndarray, row: int) -> np.int64:
    return np.int64(array.ctypes.data) + row * array.strides[0]


@inlined
def _add_bias(matrices: ndarray, index: int, first: int, count: int, out: ndarray, token: int, column: int) -> None:
    if matrices[index, BIAS]:
        bias = carray(pointer(matrices[index, BIAS]), matrices[index, ROWS], np.float32)
        for row in range(first, min(first + count, len(bias))):
            out[token, column + row] += bias[row]


@kernel
def _tile_products(
    matrices: ndarray, spans: ndarray, task: int, x: ndarray, rounded: ndarray, out: ndarray
) -> None:  # fmt: skip
    """The tile that is number `task` among those of all the matrices."""
    index, tile = 0, task
    while tile * TILE >= matrices[index, ROWS]:
        tile -= -(-matrices[index, ROWS] // TILE)
        index += 1
    coding, first, column = matrices[index, CODING], tile * TILE, spans[index, 2]
    codes, shape = pointer(matrices[index, CODES]), (matrices[index, ROWS], x.shape[1])
    for token in range(spans[index, 0], spans[index, 1]):
        if coding < BFLOAT16_ROWS:
            target = _address(out, token) + 4 * (column + first)
            multiply_tile((_address(matrices, index), tile, _address(x, token), _address(rounded, token), target))
        else:
            inputs = carray(pointer(_address(x, token)), shape[1], np.float32)
            for row in range(first, min(first + TILE, shape[0])):
                if coding == BFLOAT16_ROWS:
                    out[token, column + row] = streamed_dot(carray(codes, shape, np.int16), row, inputs)
                else:
                    out[token, column + row] = streamed_dot(carray(codes, shape, np.uint16), row, inputs)
        _add_bias(matrices, index, first, TILE, out, token, column)


@threaded_kernel
def times_tokens(matrices: ndarray, spans: ndarray, x: ndarray, out: ndarray) -> None:
    """For a few tokens a matrix. x is [tokens, columns], and `out` has room for whole tiles."""
    rounded, tiles = np.empty((len(x), x.shape[1] // BLOCK * ROUNDED), np.int32), 0
    for block in range(x.size // BLOCK):
        round_block((_address(x, 0) + 4 * BLOCK * block, _address(rounded, 0) + 4 * ROUNDED * block))
    for index in range(len(matrices)):
        tiles += -(-matrices[index, ROWS] // TILE)
    for task in prange(tiles):
        _tile_products(matrices, spans, np.int64(task), x, rounded, out)


@kernel
def gated(both: ndarray, inner: int, slope: float, limit: float, shift: float) -> ndarray:
    """`weights.Gating` of both [tokens, 2 * width]. Each half begins with `inner` values, a multiple of eight."""
    out, width = np.empty((len(both), inner), np.float32), both.shape[1] // 2
    steep, top, more, one = np.float32(slope), np.float32(limit), np.float32(shift), np.float32(1)
    for token in range(len(both)):
        gates, ups, mine = both[token, :inner], both[token, width:], out[token]
        for at in range(0, inner, LANES):
            sloped = minimum(splat(top), load(gates, at)) * splat(steep)
            store(mine, at, exp(minimum(sloped, splat(0) - sloped)))
        for at in range(inner):
            gate, up = gates[at], ups[at]
            gate, up = top if gate > top else gate, top if up > top else -top if up < -top else up
            mine[at] = gate * (one if gate > 0 else mine[at]) / (one + mine[at]) * (up + more)
    return out
