"""Exact attention that also keeps each row's n strongest keys, sifted from its scores a segment at a time."""

import numpy as np
from numba import prange
from numpy import ndarray

from kvtui.kernels.cpu.dense import attend_part, merge_parts, merge_row, new_parts
from kvtui.kernels.cpu.linear import QUAD
from kvtui.kernels.cpu.select import keep_best, threshold
from kvtui.kernels.cpu.simd import LANES, at_least, count_bits, kernel, load, maximum, store, threaded_kernel

_SEGMENT = 16384  # keys whose scores stay in the second-level cache
_FAN = 16  # keys under one maximum; with four rows, their comparisons fill a 64-bit mask


@kernel
def _bounds(scores: ndarray, best: ndarray) -> ndarray:
    """For each row of scores [keys, 4], twice over: what its n best reach, counting those in `best` [rows, n]."""
    blocks, n = len(scores) // _FAN, best.shape[1]
    maxima, lanes = np.empty((QUAD, blocks), np.float32), np.empty(LANES, np.float32)
    for block in range(blocks):
        peak = load(scores, block * _FAN * QUAD)
        for at in range(LANES, _FAN * QUAD, LANES):
            peak = maximum(peak, load(scores, block * _FAN * QUAD + at))
        store(lanes, 0, peak)
        for row in range(QUAD):
            maxima[row, block] = max(lanes[row], lanes[row + QUAD])
    lanes[:] = np.inf
    for row in range(len(best)):
        lanes[row] = lanes[row + QUAD] = max(best[row].min(), threshold(maxima[row], blocks, n))
    return lanes


@kernel
def _sift(scores: ndarray, count: int, start: int, best: ndarray, places: ndarray) -> None:
    """Update `best` and `places` [rows, n] with the first `count` of scores [keys, 4], which stand from `start` on."""
    scores, n = scores[: count + -count % _FAN], best.shape[1]
    scores[count:] = -np.inf
    bounds, held = load(_bounds(scores, best), 0), np.zeros(QUAD, np.int64)
    found, found_places = np.empty((QUAD, len(scores) + n), np.float32), np.empty((QUAD, len(scores) + n), np.int64)
    for first in range(0, len(scores), _FAN):
        bits = 0
        for at in range(0, _FAN * QUAD, LANES):
            bits |= at_least(load(scores, first * QUAD + at), bounds) << at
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
def _track_part(
    rows: ndarray, scale: float, keys: ndarray, values: ndarray, span: range, start: int, into: tuple
) -> None:
    """`start` is the position of keys[0]."""
    out, lse, best, places, opening = into
    scores = np.empty((min(_SEGMENT, len(span)) + _FAN, QUAD), np.float32)
    next_out, next_lse = np.empty_like(out), np.empty_like(lse)
    out[:], lse[:] = 0, -np.inf
    for first in range(span.start, span.stop, _SEGMENT):
        count = min(_SEGMENT, span.stop - first)
        attend_part(rows, scale, keys, values, range(first, first + count), next_out, next_lse, scores)
        for row in range(len(rows)):
            lse[row] = merge_row(out[row], lse[row], next_out[row], next_lse[row])
            for key in range(min(count, opening.shape[1] - start - first)):
                opening[row, start + first + key] = scores[key, row]
        _sift(scores, count, start + first, best, places)


@threaded_kernel
def _track_parts(
    rows: ndarray, scale: float, keys: ndarray, values: ndarray, length: int, start: int, into: tuple
) -> None:
    out, lse, best, places, opening = into
    parts, kv_heads, count = lse.shape
    quads = -(-count // QUAD)
    for index in prange(kv_heads * parts * quads):
        task = np.int64(index)
        head, part, first = task // (parts * quads), task // quads % parts, task % quads * QUAD
        span, last = range(length * part // parts, length * (part + 1) // parts), first + QUAD
        _track_part(
            rows[head][first:last], scale, keys[head], values[head], span, start,
            (
                out[part, head][first:last], lse[part, head][first:last], best[part, head][first:last],
                places[part, head][first:last], opening[head][first:last],
            ),
        )  # fmt: skip


@kernel
def attend(
    rows: ndarray, scale: float, keys: ndarray, values: ndarray, length: int, start: int, tracked: tuple
) -> tuple[ndarray, ndarray]:
    """`tracked` is the best scores and their places [threads, heads, n], and the opening's scores [heads, keys]."""
    best, places, opening = tracked
    (threads, _, n), (kv_heads, group, _) = best.shape, rows.shape
    out, lse = new_parts(rows, length, threads)
    shape = threads, kv_heads, group, n
    into = out, lse, best.reshape(shape), places.reshape(shape), opening.reshape(kv_heads, group, opening.shape[1])
    _track_parts(rows, scale, keys, values, length, start, into)
    return merge_parts(out, lse)


@kernel
def join_threads(best: ndarray, places: ndarray) -> tuple[ndarray, ndarray]:
    """[threads, heads, n] twice -> the positions and the scores [heads, 1, n] of the n best."""
    threads, heads, n = best.shape
    positions, scores = np.zeros((heads, 1, n), np.int64), np.full((heads, 1, n), -np.inf, np.float32)
    found, found_places = np.empty(threads * n, np.float32), np.empty(threads * n, np.int64)
    for head in range(heads):
        total = 0
        for thread in range(threads):
            for at in range(n):
                found[total], found_places[total] = best[thread, head, at], places[thread, head, at]
                total += found[total] > -np.inf
        for at in range(keep_best(found, found_places, total, n) if total > n else total):
            positions[head, 0, at], scores[head, 0, at] = found_places[at], found[at]
    return positions, scores
