"""The scores that reach a bound, or the n largest by bisection on vector counts: no sort, and few branches."""

from typing import Any

import numpy as np
from numba import carray
from numpy import ndarray

from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.scan import SPAN
from kvtui.backends.cpu.simd import (
    LANES,
    at_least,
    count_bits,
    finite_or,
    largest,
    load,
    maximum,
    minimum,
    splat,
    start_of,
)

STRETCH = 64  # keys that are compared at once, into the bits of an integer
_INFINITY_BITS = 0x7F800000
_BY_VALUE = 24  # halvings of the scores' range. Those after them halve the floats between, which ends after 32 more


@inlined
def _float_of_rank(rank: int) -> Any:
    """Integers map onto float32 values in order."""
    magnitude = np.int32(abs(rank)).view(np.float32)
    return magnitude if rank >= 0 else -magnitude


@inlined
def _rank_of(value: Any) -> int:
    bits = np.int64(np.float32(value).view(np.int32))
    return bits if bits >= 0 else -(bits & 0x7FFFFFFF)  # type: ignore[return-value]


@inlined
def _count_at_least(scores: Any, count: int, bound: float) -> int:
    found, whole = 0, count - count % LANES
    for at in range(0, whole, LANES):
        found += count_bits(at_least(load(scores, at), splat(bound)))
    for at in range(whole, count):
        found += scores[at] >= bound
    return found


@kernel
def threshold(scores: ndarray, count: int, n: int, slack: int) -> float:
    """A bound that n to n + slack of the first `count` scores reach, or the nth largest where ties prevent that."""
    if count <= n:
        return np.float32(-np.inf)  # type: ignore[return-value]
    first, lows, highs = start_of(scores), splat(np.inf), splat(-np.inf)
    for at in range(0, count - count % LANES, LANES):
        some = load(first, at)
        lows, highs = minimum(finite_or(some, splat(np.inf)), lows), maximum(some, highs)
    below, above = -largest(splat(0) - lows), largest(highs)
    low, high, tries = -_INFINITY_BITS, _INFINITY_BITS + 1, 0
    while high - low > 1:
        middle, tries = _rank_of((below + above) * np.float32(0.5)), tries + 1
        if tries > _BY_VALUE or not low < middle < high:
            middle = (low + high) // 2
        bound = _float_of_rank(middle)
        found = _count_at_least(first, count, bound)
        if n <= found <= n + slack:
            return bound
        low, high, below, above = (middle, high, bound, above) if found > n else (low, middle, below, bound)
    return _float_of_rank(low)


@kernel
def keep_best(scores: ndarray, positions: ndarray, count: int, n: int) -> int:
    """Move the n best of the first `count` entries to the front, in their order, and return how many that is."""
    bound, first, places = threshold(scores, count, n, 0), start_of(scores), start_of(positions)
    surplus = _count_at_least(first, count, bound) - n  # ties at the bound
    kept = 0
    for at in range(count):
        score = first[at]
        if surplus > 0 and score == bound:
            surplus -= 1
            continue
        first[kept], places[kept] = score, places[at]
        kept += score >= bound
    return kept


@kernel
def collect_above(scores: Any, maxima: Any, keys: int, bound: float, best: Any, positions: Any, most: int) -> int:
    """Copy the scanned scores that reach the bound, or the `most` best of them, and return how many that is.

    `best` and `positions` need room for twice that, and a STRETCH.
    """
    kept = 0
    for span in range(keys // SPAN):
        is_hot = at_least(load(maxima, span * LANES), splat(bound)) != 0
        for first in range(span * SPAN, (span + is_hot) * SPAN, STRETCH):
            bits = 0
            for part in range(0, STRETCH, LANES):
                bits |= at_least(load(scores, first + part), splat(bound)) << part
            while bits:
                position = first + count_bits((bits & -bits) - 1)
                best[kept], positions[kept] = scores[position], position
                kept += 1
                bits &= bits - 1
            if kept > 2 * most:
                kept = keep_best(carray(best, kept), carray(positions, kept), kept, most)
    return keep_best(carray(best, kept), carray(positions, kept), kept, most) if kept > most else kept


@kernel
def collect_best(scores: Any, maxima: Any, keys: int, best: Any, positions: Any, n: int) -> int:
    """The same for the n best. At least n keys reach the nth largest maximum, and few more if maxima are many."""
    groups = keys // SPAN * LANES
    sifted, size = (maxima, groups) if groups >= 2 * n else (scores, keys)
    return collect_above(scores, maxima, keys, threshold(carray(sifted, size), size, n, n // 4), best, positions, n)
