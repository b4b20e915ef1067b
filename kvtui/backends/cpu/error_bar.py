"""`engine.error_bar.error_bars` as the last phase of a compiled step. In torch it would take over 1% of that step."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvtui.backends.cpu.jit import kernel
from kvtui.backends.cpu.simd import dot
from kvtui.backends.cpu.threads import Floats, Ints, Phase, operands


class _Bars(NamedTuple):
    out: Floats  # [layers, tokens, heads, dim]
    squared: Floats  # [layers, heads, tokens], like the next three
    rows: Ints
    context: Floats
    live: Floats
    bars: Floats  # [tokens, 2, layers, heads]
    layers: int
    tokens: int
    heads: int
    dim: int


@kernel
def _fill(given: int, layer: int) -> None:
    at = operands(_Bars, given)
    for token in range(at.tokens):
        for head in range(at.heads):
            row = (layer * at.heads + head) * at.tokens + token
            out = at.out + ((layer * at.tokens + token) * at.heads + head) * at.dim
            bar = at.bars + ((2 * token * at.layers + layer) * at.heads + head)
            share = 1 / (1 + np.exp(at.live[row] - at.context[row]))
            bar[0] = np.sqrt(at.squared[row]) * share / max(np.sqrt(dot(out, out, at.dim)), 1e-12)
            bar[at.layers * at.heads] = at.rows[row]


def phase(out: Tensor, squared: Tensor, rows: Tensor, context: Tensor, live: Tensor, bars: Tensor) -> Phase:
    return Phase("rest", _fill, _Bars(out, squared, rows, context, live, bars, *out.shape), range(len(out)))
