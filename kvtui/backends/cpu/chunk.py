"""Many tokens through a plain transformer layer, less its attention. `layer` is the same for one token."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numba import carray
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.panels import ADD, GATE, SET, Span, empty, inputs, product
from kvtui.backends.cpu.simd import LANES, fma, load, splat, store, total
from kvtui.backends.cpu.team import Floats, Phase, Program, operands
from kvtui.backends.cpu.tiles import COLUMNS, ROWS

Norm = tuple[Tensor | None, float]  # a gain, and epsilon


class _Norm(NamedTuple):
    x: Floats
    width: int
    gain: Floats
    epsilon: float
    out: Floats


class _Split(NamedTuple):
    joined: Floats  # [tokens, all heads, dim]
    out: Floats  # [all heads, tokens, dim]
    all_heads: int
    tokens: int
    dim: int
    heads: int  # of queries
    normed: int  # heads
    gains: Floats  # [2, dim]: of the queries' and the keys' norms
    epsilon: float
    angles: Floats  # [tokens, 2, 2 * half]: cos and sin
    half: int


@inlined
def _normalise(x: ndarray, gain: ndarray, epsilon: float, out: ndarray) -> None:
    squares = splat(0)
    for column in range(0, len(x), LANES):
        squares = fma(load(x, column), load(x, column), squares)
    factor = splat(1 / np.sqrt(total(squares) / len(x) + epsilon))
    for column in range(0, len(x), LANES):
        store(out, column, load(x, column) * factor * load(gain, column))


@kernel
def _normalise_token(given: int, token: int) -> None:
    at = operands(_Norm, given)
    shape = token + 1, at.width
    _normalise(carray(at.x, shape)[token], carray(at.gain, at.width), at.epsilon, carray(at.out, shape)[token])


@kernel
def _split_token(given: int, token: int) -> None:
    at = operands(_Split, given)
    joined = carray(at.joined, (at.tokens, at.all_heads, at.dim))
    angles = carray(at.angles, (at.tokens, 2, 2 * at.half))
    for head in range(at.all_heads):
        row, out = joined[token, head], carray(at.out, (at.all_heads, at.tokens, at.dim))[head, token]
        if head < at.normed:
            _normalise(row, carray(at.gains, (2, at.dim))[np.int64(head >= at.heads)], at.epsilon, row)
        half = at.half if 2 * head < at.all_heads + at.heads else 0  # values are not rotated
        firsts, seconds, cos, sin = row[:half], row[half:], angles[token, 0], angles[token, 1]
        for low in range(half):
            out[low] = firsts[low] * cos[low] - seconds[low] * sin[low]
        upper, cos, sin = out[half:], cos[half:], sin[half:]
        for low in range(half):
            upper[low] = seconds[low] * cos[low] + firsts[low] * sin[low]
        rest, kept = row[2 * half :], out[2 * half :]
        for column in range(len(rest)):
            kept[column] = rest[column]


def _normalised(x: Tensor, norm: Norm) -> tuple[Tensor, Phase]:
    out = empty(*x.shape)
    return out, Phase("rest", _normalise_token, _Norm(x, x.shape[1], *norm, out), range(len(x)))


def _whole(x: Tensor, matrices: Tensor, out: Tensor, use: int = SET, factor: float = 1) -> list[Phase]:
    """The rows of several matrices are put end to end."""
    sizes = matrices[:, ROWS].tolist()
    columns = accumulate(sizes, initial=0)
    spans = [Span(number, range(rows), range(len(x)), next(columns)) for number, rows in enumerate(sizes)]
    ready, phases = inputs(x, matrices, len(x))
    return [*phases, product(ready, matrices, spans, out, use, factor)]


def before(
    x: Tensor, norm: Norm, projections: Tensor, heads: int, dim: int, head_norms: Norm, angles: Tensor
) -> Tensor:
    """x [tokens, width], and cos and sin [tokens, 2, rotated] -> queries, keys and values [all heads, tokens, dim]."""
    tokens, all_heads = len(x), int(projections[:, ROWS].sum()) // dim
    normed, normalise = _normalised(x, norm)
    joined, out = empty(tokens, all_heads * dim), empty(all_heads, tokens, dim)
    normed_heads = 0 if head_norms[0] is None else (all_heads + heads) // 2
    split = _Split(joined, out, *out.shape, heads, normed_heads, *head_norms, angles, angles.shape[2] // 2)  # type: ignore[call-arg]
    Program([normalise, *_whole(normed, projections, joined), Phase("rest", _split_token, split, range(tokens))])()
    return out


def after(
    x: Tensor, attended: Tensor, output: Tensor, norm: Norm, gate_up: Tensor | None, down: Tensor | None, factor: float
) -> Tensor:
    """x plus `factor` times the projection of attended [heads, tokens, dim], and then of the MLP, if it is given."""
    by_token, out = attended.transpose(0, 1), empty(*x.shape).copy_(x)
    phases = _whole(empty(*by_token.shape).copy_(by_token).flatten(1), output, out, ADD, factor)
    if gate_up is not None and down is not None:
        size, tokens = int(down[0, COLUMNS]), range(len(x))
        (normed, normalise), inner = _normalised(out, norm), empty(len(x), size)
        up = Span(1, range(size), tokens, 0) if len(gate_up) == 2 else Span(0, range(size, 2 * size), tokens, 0)
        ready, rounding = inputs(normed, gate_up, len(x))
        phases += [normalise, *rounding, product(ready, gate_up, [Span(0, range(size), tokens, 0)], inner)]
        phases += [product(ready, gate_up, [up], inner, GATE), *_whole(inner, down, out, ADD, factor)]
    Program(phases)()
    return out
