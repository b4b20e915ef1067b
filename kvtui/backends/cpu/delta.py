"""Qwen3.5's linear attention for a few tokens of one sequence: the convolution, the gated delta rule, and its norm.

The tokens go one after another through the same arithmetic. Only the first `committed` change the stored states, so
drafts cost no copy: those that are accepted come again, as the first tokens of the next pass.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.cpu.gemv import rms_norm
from kvtui.backends.cpu.jit import kernel
from kvtui.backends.cpu.simd import (
    LANES,
    dot,
    fma,
    load,
    scratch,
    sigmoid,
    splat,
    store,
    times_matrix,
)
from kvtui.backends.cpu.threads import Floats, Phase, Program, operands

_CHANNELS = 256  # of a task of the convolution


class Weights(NamedTuple):
    """Contiguous float32."""

    taps: Tensor  # [channels, taps]
    log_speed: Tensor  # [heads]
    bias: Tensor
    gain: Tensor  # [value_dim]
    epsilon: float


class _Delta(NamedTuple):
    inputs: Floats  # [tokens, channels + 2 * heads]: queries, keys and values, then decays and rates
    gate: Floats  # [tokens - replayed, heads, value_dim]
    tokens: int
    replayed: int
    committed: int
    past: Floats  # [channels, taps]
    channels: int
    width: int  # taps
    state: Floats  # [heads, key_dim, value_dim]
    heads: int
    key_dim: int
    value_dim: int
    taps: Floats
    log_speed: Floats
    bias: Floats
    gain: Floats
    epsilon: float
    spare: Floats  # like `state`, for the tokens that are not committed
    mixed: Floats  # [tokens, channels]
    out: Floats  # like `gate`


@kernel
def _convolve(given: int, task: int) -> None:
    at = operands(_Delta, given)
    first, width, stride = task * _CHANNELS, at.width, at.channels + 2 * at.heads
    channels = range(first, min(first + _CHANNELS, at.channels))
    for token in range(at.tokens):
        mixed = at.mixed + token * at.channels
        for channel in channels:
            total = np.float32(0)
            for tap in range(width):
                source = token + tap + 1 - width
                x = at.inputs[source * stride + channel] if source >= 0 else at.past[(channel + 1) * width + source]
                total += at.taps[channel * width + tap] * x
            mixed[channel] = total
        for channel in range(channels.start, channels.stop, LANES):
            store(mixed, channel, load(mixed, channel) * sigmoid(load(mixed, channel)))
    for channel in channels:
        for tap in range(width):
            source = at.committed + tap - width
            x = at.inputs[source * stride + channel] if source >= 0 else at.past[(channel + 1) * width + source]
            at.past[channel * width + tap] = x


@kernel
def _recur(given: int, head: int) -> None:
    at, change = operands(_Delta, given), scratch()
    rows, dim = at.key_dim, at.value_dim
    keys = (at.channels - at.heads * dim) // 2
    state = at.state + head * rows * dim
    for token in range(at.tokens):
        query = at.mixed + (token * at.channels + head // (at.heads * rows // keys) * rows)
        key, value = query + keys, at.mixed + (token * at.channels + 2 * keys + head * dim)
        gates = at.inputs + (token * (at.channels + 2 * at.heads) + at.channels + head)
        decay = splat(np.exp(-np.exp(at.log_speed[head]) * np.logaddexp(gates[0] + at.bias[head], 0.0)))
        unit = splat(1 / np.sqrt(dot(key, key, rows) + 1e-6))
        times_matrix(key, state, rows, dim, change)
        for column in range(0, dim, LANES):
            missing = load(value, column) - load(change, column) * unit * decay
            store(change, column, missing * sigmoid(splat(gates[at.heads])) * unit)
        after = state if token < at.committed else at.spare + head * rows * dim
        for row in range(rows):
            for column in range(0, dim, LANES):
                kept = load(state, row * dim + column) * decay
                store(after, row * dim + column, fma(splat(key[row]), load(change, column), kept))
        state = after
        if token >= at.replayed:
            place = ((token - at.replayed) * at.heads + head) * dim
            out, gate, unit = (
                at.out + place,
                at.gate + place,
                splat(1 / np.sqrt((dot(query, query, rows) + 1e-6) * rows)),
            )
            times_matrix(query, state, rows, dim, out)
            for column in range(0, dim, LANES):
                store(out, column, load(out, column) * unit)
            rms_norm(out, at.gain, at.epsilon, dim, out)
            for column in range(0, dim, LANES):
                store(out, column, load(out, column) * load(gate, column) * sigmoid(load(gate, column)))


def advance(inputs: Tensor, gate: Tensor, committed: int, past: Tensor, state: Tensor, weights: Weights) -> Tensor:
    """The output of the last tokens, which have a `gate` [tokens, heads * value_dim]. Those before are replayed.

    past is [1, channels, taps], and state [1, heads, key_dim, value_dim]. Both dims are multiples of 16.
    """
    tokens, (_, channels, width), out = len(inputs), past.shape, torch.empty_like(gate)
    counts, mixed = (tokens, tokens - len(gate), committed), torch.empty(tokens, channels)
    spare = torch.empty_like(state) if committed < tokens else None
    at = _Delta(inputs, gate, *counts, past, channels, width, state, *state.shape[1:], *weights, spare, mixed, out)  # type: ignore[call-arg]
    tasks = (_convolve, -(-channels // _CHANNELS)), (_recur, state.shape[1])
    Program(Phase("rest", task, at, range(count)) for task, count in tasks)()
    return out
