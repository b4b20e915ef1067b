"""`backends.digest` in one pass over the picks: in torch, sorting them alone would take a twentieth of a step."""

from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.simd import NARROW, at_least, exp, load_narrow, splat_narrow, store, total
from kvtui.backends.cpu.threads import Bytes, Floats, Ints, Longs, Phase, Program, operands
from kvtui.backends.digest import CODES_PER_NAT, DISTANCE, ENTROPY, KEPT, NEW, SINK, TAIL, TEXT, UNKNOWN, Digest
from kvtui.backends.partial import Picks
from kvtui.messages import METRICS, STRONGEST
from kvtui.messages.steps import NO_WEIGHT


class _Digest(NamedTuple):
    positions: Longs  # [layers, heads, n]
    scores: Floats
    context: Floats  # [layers, heads]: the lse over the context
    live: Floats
    previous: Longs  # the last step's positions
    position: Longs  # [layers]: the query's
    layers: int
    heads: int
    n: int
    text_start: int
    metrics: Floats  # [metrics, layers, heads]
    strongest: Ints  # [layers, heads, shown]
    codes: Bytes
    shown: int


_METRICS = len(METRICS)


@inlined
def _share_of_new(positions: ndarray, previous: ndarray, marks: ndarray, stamp: int) -> float:
    """`marks` has an entry for each position, and none is `stamp` yet."""
    if previous[0] == UNKNOWN:
        return np.nan
    old, last = 0, np.uint64(len(marks) - 1)  # numba checks no bounds, and a server may have sent these
    for position in previous:
        marks[min(np.uint64(position), last)] = stamp
    for position in positions:
        old += marks[min(np.uint64(position), last)] == stamp
    return 1 - old / len(positions)


@inlined
def _insert(score: float, place: int, best: ndarray, places: ndarray) -> None:
    """Into a descending list, in place of its last."""
    slot = len(best) - 1
    while slot and score > best[slot - 1]:
        best[slot], places[slot] = best[slot - 1], places[slot - 1]
        slot -= 1
    best[slot], places[slot] = score, place


@inlined
def _strongest(positions: ndarray, scores: ndarray, text_start: int, best: ndarray, places: ndarray) -> None:
    best[:] = -np.inf
    for at in range(len(scores) - 1, -1, -1):  # the latest keys tend to be strong, which saves insertions
        if scores[at] > best[-1] and positions[at] >= text_start:
            _insert(scores[at], positions[at], best, places)


@kernel
def _digest_layer(given: int, layer: int) -> None:
    on = operands(_Digest, given)
    n, text_start, position, first = on.n, on.text_start, on.position[layer], layer * on.heads
    picks, shown = (on.heads, n), (on.heads, on.shown)
    all_positions, previous = carray(on.positions + first * n, picks), carray(on.previous + first * n, picks)
    all_scores, context, live = carray(on.scores + first * n, picks), on.context + first, on.live + first
    strongest, codes = carray(on.strongest + first * on.shown, shown), carray(on.codes + first * on.shown, shown)
    metrics = carray(on.metrics, (_METRICS, on.layers, on.heads))[:, layer]
    weights, best = np.zeros(n + -n % NARROW, np.float32), np.empty(codes.shape[1], np.float32)
    marks = np.zeros(position, np.uint16)
    for head in range(on.heads):
        positions, scores, out = all_positions[head], all_scores[head], metrics[:, head]
        peak, whole = scores[0], np.logaddexp(context[head], live[head])
        for at in range(n):
            weights[at], peak = scores[at], max(peak, scores[at])
        for at in range(0, n, NARROW):
            store(weights, at, exp(load_narrow(weights, at) - splat_narrow(peak)))
        text = sink = surprise = looked_back = np.float64(0)
        for at in range(n):
            in_text = weights[at] if positions[at] >= text_start else np.float32(0)
            text, sink = text + in_text, sink + (weights[at] - in_text)
            surprise += weights[at] * min(peak - scores[at], np.float32(1e3))  # a score may be -inf
            looked_back += in_text * np.float32(position - positions[at])
        mass, of_context = text + sink, np.exp(context[head] - whole)
        kept = min(mass * np.exp(peak - context[head]), 1.0)
        out[TEXT], out[SINK] = of_context * kept * text / mass, of_context * kept * sink / mass
        out[KEPT], out[TAIL] = kept, of_context * (1 - kept)
        out[ENTROPY], out[DISTANCE] = np.log2(mass) + surprise / mass / np.log(2), np.log2(looked_back / text)
        out[NEW] = _share_of_new(positions, previous[head], marks, head + 1)
        _strongest(positions, scores, text_start, best, strongest[head])
        for slot in range(len(best)):
            code = np.rint((whole - best[slot]) * CODES_PER_NAT)
            if code < NO_WEIGHT:
                codes[head, slot] = max(code, 0)
            else:
                codes[head, slot], strongest[head, slot] = NO_WEIGHT, 0


def digest(picks: Picks, context: Tensor, live: Tensor, previous: Tensor, text_start: int, position: Tensor) -> Digest:
    layers, heads, n = picks.scores.shape
    size = layers, heads, min(STRONGEST, n)
    into = (
        torch.empty(_METRICS, layers, heads),
        torch.empty(size, dtype=torch.int32),
        torch.empty(size, dtype=torch.uint8),
    )
    given = picks.positions.long(), picks.scores.float(), context.float(), live.float(), previous.long()
    dense = map(Tensor.contiguous, (*given, position.expand(layers)))
    at = _Digest._make([*dense, layers, heads, n, text_start, *into, size[2]])
    Program([Phase("rest", _digest_layer, at, range(layers))])()
    return Digest(*into)


@kernel
def likeliest(logits: ndarray, token: int, count: int) -> tuple[ndarray, ndarray, ndarray]:
    best, tokens, whole = np.full(count, -np.inf, np.float32), np.zeros(count, np.int64), len(logits) // NARROW * NARROW
    for first in range(0, len(logits), NARROW):
        if first == whole or at_least(load_narrow(logits, first), splat_narrow(best[-1])):
            for at in range(first, min(first + NARROW, len(logits))):
                if logits[at] > best[-1]:
                    _insert(logits[at], at, best, tokens)
    peak, mass = best[0], 0.0
    for first in range(0, whole, NARROW):
        mass += total(exp(load_narrow(logits, first) - splat_narrow(peak)))
    for at in range(whole, len(logits)):
        mass += np.exp(logits[at] - peak)
    for slot in range(count):
        best[slot] = np.exp(best[slot] - peak) / mass
    return np.full(1, np.exp(logits[token] - peak) / mass, np.float32), tokens, best
