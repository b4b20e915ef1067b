"""A plain transformer layer less its attention: RMS norm and RoPE, and a prefill chunk's fused halves."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu import gemm
from kvtui.backends.cpu.gemm import Span, empty
from kvtui.backends.cpu.gemv import ADD, GATE, SET, Norm, rms_norm
from kvtui.backends.cpu.jit import kernel
from kvtui.backends.cpu.simd import NARROW, address, load_narrow, start_of, store
from kvtui.backends.cpu.threads import Floats, Phase, Program, operands
from kvtui.backends.cpu.weight_formats import COLUMNS, ROWS


class _Norm(NamedTuple):
    x: Floats
    width: int
    gain: Floats
    epsilon: float
    out: Floats


class _Rotation(NamedTuple):
    rows: Floats  # [tokens, all heads of Q, K and V, dim]
    out: Floats  # [all heads, tokens, dim]
    all_heads: int
    tokens: int
    dim: int
    heads: int  # of queries
    gains: Floats  # [2, dim]: of the queries' and the keys' norms; or None
    epsilon: float
    angles: Floats  # [tokens, 2, 2 * half]: cos and sin
    half: int


@kernel
def _normalise_token(given: int, token: int) -> None:
    at = operands(_Norm, given)
    rms_norm(at.x + token * at.width, at.gain, at.epsilon, at.width, at.out + token * at.width)


@kernel
def normalise_rows(x: ndarray, gain: ndarray, epsilon: float) -> ndarray:
    """RMS norm of x [rows, dim] on the calling thread; dim is a multiple of 16."""
    out, dim = np.empty_like(x), len(gain)
    for row in range(len(x)):
        rms_norm(start_of(x) + row * dim, start_of(gain), epsilon, dim, start_of(out) + row * dim)
    return out


@kernel
def _rotate(given: int, token: int) -> None:
    """Normalise and rotate a token's queries and keys, and lay them and its values out by head."""
    at = operands(_Rotation, given)
    cos, sin, half = at.angles + 4 * token * at.half, at.angles + (4 * token + 2) * at.half, at.half
    for head in range(at.all_heads):
        row, out = at.rows + (token * at.all_heads + head) * at.dim, at.out + (head * at.tokens + token) * at.dim
        is_value = 2 * head >= at.all_heads + at.heads
        if address(at.gains) and not is_value:
            rms_norm(row, at.gains + (0 if head < at.heads else at.dim), at.epsilon, at.dim, row)
        whole = 0 if is_value else half - half % NARROW
        for low in range(0, whole, NARROW):
            firsts, seconds, high = load_narrow(row, low), load_narrow(row, half + low), half + low
            store(out, low, firsts * load_narrow(cos, low) - seconds * load_narrow(sin, low))
            store(out, high, seconds * load_narrow(cos, high) + firsts * load_narrow(sin, high))
        for low in range(whole, 0 if is_value else half):
            first, second = row[low], row[half + low]
            out[low] = first * cos[low] - second * sin[low]
            out[half + low] = second * cos[half + low] + first * sin[half + low]
        for column in range(0 if is_value else 2 * half, at.dim):
            out[column] = row[column]


def rotation(rows: Tensor, heads: int, norms: Norm, angles: Tensor, out: Tensor) -> Phase:
    """From rows [tokens, ...], with cos and sin [tokens, 2, rotated], to out [all heads of Q, K and V, tokens, dim]."""
    at = _Rotation(rows, out, *out.shape, heads, *norms, angles, angles.shape[2] // 2)  # type: ignore[call-arg]
    return Phase("rest", _rotate, at, range(len(rows)))


def _normalised(x: Tensor, norm: Norm) -> tuple[Tensor, Phase]:
    out = empty(*x.shape)
    return out, Phase("rest", _normalise_token, _Norm(x, x.shape[1], *norm, out), range(len(x)))


def _whole(x: Tensor, matrices: Tensor, out: Tensor, use: int = SET, factor: float = 1) -> list[Phase]:
    """The rows of several matrices are put end to end."""
    sizes = matrices[:, ROWS].tolist()
    columns = accumulate(sizes, initial=0)
    spans = [Span(number, range(rows), range(len(x)), next(columns)) for number, rows in enumerate(sizes)]
    ready, phases = gemm.inputs(x, matrices, len(x))
    return [*phases, gemm.product(ready, matrices, spans, out, use, factor)]


def before_attention(
    x: Tensor, norm: Norm, projections: Tensor, heads: int, dim: int, head_norms: Norm, angles: Tensor
) -> Tensor:
    """x [tokens, width], and cos and sin [tokens, 2, rotated] -> queries, keys and values [all heads, tokens, dim]."""
    tokens, all_heads = len(x), int(projections[:, ROWS].sum()) // dim
    normed, normalise = _normalised(x, norm)
    joined, out = empty(tokens, all_heads * dim), empty(all_heads, tokens, dim)
    Program([normalise, *_whole(normed, projections, joined), rotation(joined, heads, head_norms, angles, out)])()
    return out


def after_attention(
    x: Tensor, attended: Tensor, output: Tensor, norm: Norm, gate_up: Tensor | None, down: Tensor | None, factor: float
) -> Tensor:
    """x plus `factor` times the projection of attended [heads, tokens, dim], and then of the MLP, if it is given."""
    by_token, out = attended.transpose(0, 1), empty(*x.shape).copy_(x)
    phases = _whole(empty(*by_token.shape).copy_(by_token).flatten(1), output, out, ADD, factor)
    if gate_up is not None and down is not None:
        size, tokens = int(down[0, COLUMNS]), range(len(x))
        (normed, normalise), inner = _normalised(out, norm), empty(len(x), size)
        up = Span(1, range(size), tokens, 0) if len(gate_up) == 2 else Span(0, range(size, 2 * size), tokens, 0)
        ready, rounding = gemm.inputs(normed, gate_up, len(x))
        phases += [normalise, *rounding, gemm.product(ready, gate_up, [Span(0, range(size), tokens, 0)], inner)]
        phases += [gemm.product(ready, gate_up, [up], inner, GATE), *_whole(inner, down, out, ADD, factor)]
    Program(phases)()
    return out
