"""`kernels.digest` in one pass over the picks: in torch, sorting them alone would take a twentieth of a step."""

import numpy as np
from numpy import ndarray

from kvtui.kernels.cpu.simd import LANES, exp, inlined, kernel, load, splat, store
from kvtui.kernels.digest import CODES_PER_NAT, DISTANCE, ENTROPY, KEPT, NEW, SINK, TAIL, TEXT, UNKNOWN
from kvtui.messages import NO_WEIGHT


@inlined
def _share_of_new(positions: ndarray, previous: ndarray, marks: ndarray) -> float:
    """`marks` has a zero for each position, before and after."""
    if previous[0] == UNKNOWN:
        return np.nan
    old = 0
    for position in previous:
        marks[position] = 1
    for position in positions:
        old += marks[position]
    for position in previous:
        marks[position] = 0
    return 1 - old / len(positions)


@inlined
def _strongest(positions: ndarray, scores: ndarray, text_start: int, best: ndarray, places: ndarray) -> None:
    best[:] = -np.inf
    for at in range(len(scores) - 1, -1, -1):  # the latest keys tend to be strong, which saves insertions
        slot = len(best) - 1
        if scores[at] > best[slot] and positions[at] >= text_start:
            while slot and scores[at] > best[slot - 1]:
                best[slot], places[slot] = best[slot - 1], places[slot - 1]
                slot -= 1
            best[slot], places[slot] = scores[at], positions[at]


@kernel
def digest(picks: tuple, lse: tuple, previous: ndarray, text_start: int, position: int, into: tuple) -> None:
    """`lse` is the context's and the live tokens', and `into` the arrays of a `Digest`."""
    (all_positions, all_scores), (context, live), (metrics, strongest, codes) = picks, lse, into
    n = all_scores.shape[2]
    weights, best = np.zeros(n + -n % LANES, np.float32), np.empty(codes.shape[2], np.float32)
    marks = np.zeros(position, np.uint8)
    for layer, head in np.ndindex(context.shape):
        positions, scores, out = all_positions[layer, head], all_scores[layer, head], metrics[:, layer, head]
        peak, total = scores[0], np.logaddexp(context[layer, head], live[layer, head])
        for at in range(n):
            weights[at], peak = scores[at], max(peak, scores[at])
        for at in range(0, n, LANES):
            store(weights, at, exp(load(weights, at) - splat(peak)))
        text = sink = surprise = looked_back = 0.0
        for at in range(n):
            in_text = weights[at] if positions[at] >= text_start else np.float32(0)
            text, sink = text + in_text, sink + (weights[at] - in_text)
            surprise += weights[at] * min(peak - scores[at], np.float32(1e3))  # a score may be -inf
            looked_back += in_text * np.float32(position - positions[at])
        mass, of_context = text + sink, np.exp(context[layer, head] - total)
        kept = min(mass * np.exp(peak - context[layer, head]), 1.0)
        out[TEXT], out[SINK] = of_context * kept * text / mass, of_context * kept * sink / mass
        out[KEPT], out[TAIL] = kept, of_context * (1 - kept)
        out[ENTROPY], out[DISTANCE] = np.log2(mass) + surprise / mass / np.log(2), np.log2(looked_back / text)
        out[NEW] = _share_of_new(positions, previous[layer, head], marks)
        _strongest(positions, scores, text_start, best, strongest[layer, head])
        for slot in range(len(best)):
            code = np.rint((total - best[slot]) * CODES_PER_NAT)
            if code < NO_WEIGHT:
                codes[layer, head, slot] = max(code, 0)
            else:
                codes[layer, head, slot], strongest[layer, head, slot] = NO_WEIGHT, 0
