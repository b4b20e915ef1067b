"""Exact attention that also keeps each row's n strongest keys, sifted from its scores a part at a time."""

from typing import NamedTuple

import numpy as np
from numba import carray
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu import flash_decode
from kvtui.backends.cpu.flash_decode import Operands, attend_part, locate
from kvtui.backends.cpu.gemv import QUAD
from kvtui.backends.cpu.jit import kernel
from kvtui.backends.cpu.select import keep_best, threshold
from kvtui.backends.cpu.simd import (
    NARROW,
    address,
    at_least,
    count_bits,
    load_narrow,
    maximum,
    splat_narrow,
    store,
)
from kvtui.backends.cpu.threads import Bytes, Floats, Longs, Phase, Program, operands, pack_operands

_FAN = 16  # keys whose comparisons, in four rows, fill a 64-bit mask
_ABOVE_PADDING = np.finfo(np.float32).min


class _Tracking(NamedTuple):
    attention: Bytes  # the packed `flash_decode.Operands`
    start: int  # the position of the first key
    n: int
    best: Floats  # [parts, heads, n]
    places: Longs
    opening: Floats  # [heads, opening_keys]: the scores of the context's first keys
    opening_keys: int


@kernel
def _bounds(scores: ndarray, count: int, best: ndarray) -> ndarray:
    """For each row of scores [count, 4], twice over: what its n best reach, counting those in `best` [rows, n].

    At least n keys reach the nth largest maximum of 2n groups. Strong keys stand together, so the groups interleave.
    """
    n = best.shape[1]
    groups = min(2 * n, count)
    peaks, maxima, bounds = (
        np.empty(groups * QUAD, np.float32),
        np.empty(groups, np.float32),
        np.empty(NARROW, np.float32),
    )
    for at in range(0, groups * QUAD, NARROW):
        store(peaks, at, splat_narrow(-np.inf))
    for first in range(0, count * QUAD, groups * QUAD):
        for at in range(0, min(groups * QUAD, count * QUAD - first), NARROW):
            store(peaks, at, maximum(load_narrow(scores, first + at), load_narrow(peaks, at)))
    store(bounds, 0, splat_narrow(np.inf))
    for row in range(len(best)):
        for group in range(groups):
            maxima[group] = peaks[group * QUAD + row]
        weakest = np.float32(np.inf)
        for at in range(n):
            weakest = min(weakest, best[row, at])
        bounds[row] = bounds[row + QUAD] = max(weakest, threshold(maxima, groups, n, 0), _ABOVE_PADDING)
    return bounds


@kernel
def _sift(scores: ndarray, count: int, start: int, best: ndarray, places: ndarray) -> None:
    """Update `best` and `places` [rows, n] with the first `count` of scores [keys, 4], which stand from `start` on."""
    padded, n = count + -count % _FAN, best.shape[1]
    for at in range(count * QUAD, padded * QUAD, NARROW):
        store(scores, at, splat_narrow(-np.inf))
    bounds, held = load_narrow(_bounds(scores, padded, best), 0), np.zeros(QUAD, np.int64)
    found, found_places = np.empty((QUAD, padded + n), np.float32), np.empty((QUAD, padded + n), np.int64)
    for first in range(0, padded, _FAN):
        bits = 0
        for at in range(0, _FAN * QUAD, NARROW):
            bits |= at_least(load_narrow(scores, first * QUAD + at), bounds) << at
        while bits:
            lane = count_bits((bits & -bits) - 1)
            key, row = first + (lane >> 2), lane & 3
            found[row, held[row]], found_places[row, held[row]] = scores[key, row], start + key
            held[row] += 1
            bits &= bits - 1
    for row in range(len(best)):
        total = held[row]
        for at in range(n):
            found[row, total], found_places[row, total] = best[row, at], places[row, at]
            total += best[row, at] > -np.inf
        for at in range(keep_best(found[row], found_places[row], total, n)):
            best[row, at], places[row, at] = found[row, at], found_places[row, at]


@kernel
def _track(given: int, task: int) -> None:
    tracking = operands(_Tracking, given)
    at, n, start = operands(Operands, address(tracking.attention)), tracking.n, tracking.start
    first_row, rows, span, to = locate(at, task)
    scores, first = np.empty((len(span) + _FAN + 1, QUAD), np.float32), start + span.start
    attend_part(at, first_row, rows, span, at.out + to * at.dim, at.lse + to, scores)
    for row in range(rows):
        for key in range(min(len(span), tracking.opening_keys - first)):
            tracking.opening[(first_row + row) * tracking.opening_keys + first + key] = scores[key, row]
    best, places = carray(tracking.best + to * n, (rows, n)), carray(tracking.places + to * n, (rows, n))
    _sift(scores, len(span), first, best, places)


@kernel
def _join_parts(best: ndarray, places: ndarray) -> None:
    """[parts, heads, n] twice: leave each head's n best in the first part."""
    parts, heads, n = best.shape
    found, found_places = np.empty(parts * n, np.float32), np.empty(parts * n, np.int64)
    for head in range(heads):
        total = 0
        for part in range(parts):
            for at in range(n):
                found[total], found_places[total] = best[part, head, at], places[part, head, at]
                total += found[total] > -np.inf
        for at in range(keep_best(found, found_places, total, n)):
            best[0, head, at], places[0, head, at] = found[at], found_places[at]


def attend(
    rows: ndarray, scale: float, keys: Tensor, values: Tensor, length: int, start: int, tracked: list[ndarray]
) -> tuple[ndarray, ndarray]:
    """rows [kv_heads, group, dim] over keys that stand from `start` on.

    It updates `tracked`: each head's best positions and their scores, and the scores of the context's first keys.
    """
    (positions, scores, opening), (at, tasks) = tracked, flash_decode.plan(rows, scale, keys, values, length)
    best, places = (
        np.full((at.parts, *scores.shape), -np.inf, np.float32),
        np.zeros((at.parts, *scores.shape), np.int64),
    )
    if start:
        best[0], places[0] = scores, positions
    tracking = _Tracking(pack_operands(at), start, scores.shape[1], best, places, opening, opening.shape[1])
    Program([Phase("attention", _track, tracking, tasks), flash_decode.merging(at)])()
    if at.parts > 1:
        _join_parts(best, places)
    scores[:], positions[:] = best[0], places[0]
    return at.out[0], at.lse[0]
