"""The two passes over the 4-bit sketches, in integers, for four queries at once.

The scan estimates every key's score, sixteen keys side by side. The tail's pass is its transpose: it weighs the values,
sixteen columns side by side. Both take pointers, and run inside a task of `searching`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.codegen import (
    F32,
    HAS_VNNI,
    I8,
    I16,
    I32,
    I64,
    X86,
    broadcast,
    call,
    concatenate,
    constant,
    instruction,
    read,
)
from kvtui.backends.cpu.jit import inlined
from kvtui.backends.cpu.simd import (
    CACHE_LINE,
    LANES,
    LOG2_E,
    Vector,
    as_bytes,
    blend,
    fill,
    fma,
    largest,
    load,
    maximum,
    minimum,
    prefetch,
    prefetch_far,
    rough_exp2,
    scratch,
    splat,
    store,
    store_largest,
    store_levels,
    store_totals,
    times_matrix,
    total,
)
from kvtui.backends.sketch import BLOCK_ROWS, CODE_CENTRE, QUERY_LEVELS

WORDS = 8  # cache lines of codes whose products an int16 can sum
_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

SPAN = 128  # keys that share one line of maxima; a sketch is padded to whole spans
_REACH = 86.0  # a weight stays within this power of two either way, so that none is infinite or subnormal
_AHEAD = 4096  # bytes


def _byte_products(b: Any, codes: Any, levels: Any) -> Any:
    """Of unsigned and signed bytes, both given as int16. Each int16 of the result sums two."""
    kind = codes.type
    if X86:
        name = "avx512.pmaddubs.w.512" if X86 == "avx512" else "avx2.pmadd.ub.sw"
        both = (b.bitcast(each, ir.VectorType(I8, 2 * kind.count)) for each in (codes, levels))
        return call(b, f"llvm.x86.{name}", kind, *both)
    eight = constant(kind, 8)
    even = b.mul(b.and_(codes, constant(kind, 15)), b.ashr(b.shl(levels, eight), eight))
    return b.add(even, b.mul(b.lshr(codes, eight), b.ashr(levels, eight)))


def _pair_sums(b: Any, shorts: Any) -> Any:
    ints = ir.VectorType(I32, shorts.type.count // 2)
    if X86:
        name = "avx512.pmaddw.d.512" if X86 == "avx512" else "avx2.pmadd.wd"
        return call(b, f"llvm.x86.{name}", ints, shorts, constant(shorts.type, 1))
    words, sixteen = b.bitcast(shorts, ints), constant(ints, 16)
    return b.add(b.ashr(b.shl(words, sixteen), sixteen), b.ashr(words, sixteen))


def _vnni_products(b: Any, codes: Any, starts: list[list[Any]]) -> list[Any]:
    """The same integers in half the instructions. High nibbles are masked where they lie, and their sums shifted."""
    sums = [[constant(_INTS, 0)] * 4 for _ in starts]
    for word in range(WORDS):
        both = read(b, codes, word * CACHE_LINE, _INTS)
        for high, mask in enumerate((0x0F0F0F0F, ~0x0F0F0F0F)):
            nibbles = b.and_(both, constant(_INTS, mask))
            for row, start in enumerate(starts[high]):
                four = broadcast(b, read(b, start, 4 * word, I32), LANES)
                sums[high][row] = call(b, "llvm.x86.avx512.vpdpbusd.512", _INTS, sums[high][row], nibbles, four)
    return [b.add(low, b.ashr(high, constant(_INTS, 4))) for low, high in zip(*sums, strict=True)]


@instruction(types.UniTuple(Vector(LANES), 4))
def nibble_products(context: Any, b: Any, given: Any, codes: Any, levels: Any, width: Any) -> Any:
    """WORDS lines of codes, times four rows of int8 levels that are `width` long. A lane has four bytes of each line.

    Its byte j meets level j with the low nibble, and level j + width / 2 with the high one.
    """
    lanes = LANES if X86 == "avx512" else LANES // 2  # what a register holds
    shorts, parts = ir.VectorType(I16, 2 * lanes), []
    starts = [
        [b.gep(levels, [b.mul(b.lshr(width, I64(1)), I64(2 * row + high))]) for row in range(4)] for high in (0, 1)
    ]
    if X86 == "avx512" and HAS_VNNI:
        return jit.pack_array(b, [b.sitofp(row, _FLOATS) for row in _vnni_products(b, codes, starts)])
    for part in range(0, CACHE_LINE, 4 * lanes):
        sums = [constant(shorts, 0)] * 4
        for word in range(WORDS):
            both = read(b, codes, word * CACHE_LINE + part, shorts)
            for high in (0, 1):
                nibbles = b.and_(b.lshr(both, constant(shorts, 4 * high)), constant(shorts, 0x0F0F))
                for row, start in enumerate(starts[high]):
                    four = b.bitcast(broadcast(b, read(b, start, 4 * word, I32), lanes), shorts)
                    sums[row] = b.add(sums[row], _byte_products(b, nibbles, four))
        parts.append([_pair_sums(b, each) for each in sums])
    return jit.pack_array(b, [b.sitofp(concatenate(b, list(row)), _FLOATS) for row in zip(*parts, strict=True)])


@inlined
def encode_query(query: Any, unmap: Any, dim: int, width: int, mapped: Any, levels: Any) -> tuple[float, float]:
    """Fill levels [width]. Gives an all-zero code's sum, and a level's worth."""
    times_matrix(query, unmap, dim, width, mapped)
    peaks, sums = splat(1e-20), splat(0)
    for column in range(0, width, LANES):
        some = load(mapped, column)
        peaks = maximum(some, maximum(splat(0) - some, peaks))
    factor = np.float32(QUERY_LEVELS) / largest(peaks)
    for column in range(0, width, LANES):
        sums = sums + store_levels(levels + column, load(mapped, column) * splat(factor))
    return -CODE_CENTRE * total(sums), 1 / factor


@inlined
def _fetch(ahead: Any, lines: int) -> Any:
    for line in range(lines):
        prefetch_far(ahead, line * CACHE_LINE)
    return ahead + lines * CACHE_LINE


@inlined
def _products(codes: Any, levels: Any, width: int, zeros: Any, ahead: Any, lines: int) -> tuple:
    """Of sixteen rows of `width` centred codes with four rows of levels. Fetches `lines` for each WORDS it reads."""
    t0, t1, t2, t3 = splat(zeros[0]), splat(zeros[1]), splat(zeros[2]), splat(zeros[3])
    for byte in range(0, width // 2, 4 * WORDS):
        ahead = _fetch(ahead, lines)
        s0, s1, s2, s3 = nibble_products(codes + byte * LANES, levels + byte, width)
        t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
    return t0, t1, t2, t3


@inlined
def _store_score(scores: Any, sums: Any, unit: float, bias: float, peak: Any) -> Any:
    score = fma(sums, splat(unit), splat(bias))
    store(scores, 0, score)
    return maximum(score, peak)


@inlined
def scan_spans(sketch: tuple, queries: tuple, sizes: tuple, spans: range, scores: Any, maxima: Any) -> None:
    """One KV head's codes against four queries -> scores [4, keys] and maxima [4, keys / 8].

    A key whose scale is nan scores nan, which no maximum or comparison takes.
    """
    (codes, scales, means), (scaled, levels, zeros, units), (keys, dim, width) = sketch, queries, sizes
    biases = scratch()
    for span in spans:
        mean = means + span * SPAN // BLOCK_ROWS * dim
        m0 = m1 = m2 = m3 = splat(0)
        for column in range(0, dim, LANES):
            prefetch(mean, dim + column)
            some, at = load(mean, column), scaled + column
            m0, m1 = fma(some, load(at, 0), m0), fma(some, load(at, dim), m1)
            m2, m3 = fma(some, load(at, 2 * dim), m2), fma(some, load(at, 3 * dim), m3)
        store_totals(biases, (m0, m1, m2, m3))
        m0 = m1 = m2 = m3 = splat(-np.inf)
        for first in range(span * SPAN, (span + 1) * SPAN, LANES):
            prefetch(scales, first + 2 * SPAN)
            sixteen = codes + first * (width // 2)
            t0, t1, t2, t3 = _products(sixteen, levels, width, zeros, sixteen + _AHEAD, WORDS)
            scale, at = load(scales, first), scores + first
            m0 = _store_score(at, t0 * scale, units[0], biases[0], m0)
            m1 = _store_score(at + keys, t1 * scale, units[1], biases[1], m1)
            m2 = _store_score(at + 2 * keys, t2 * scale, units[2], biases[2], m2)
            m3 = _store_score(at + 3 * keys, t3 * scale, units[3], biases[3], m3)
        at, each = maxima + span * LANES, keys // SPAN * LANES
        store(at, 0, m0)
        store(at, each, m1)
        store(at, 2 * each, m2)
        store(at, 3 * each, m3)


@inlined
def _weigh_row(scores: Any, bound: float, scales: Any, weights: Any, masses: Any, peaks: Any) -> None:
    """weights [SPAN] = exp(score - bound) * scale. The shares' sum and the largest weight are left as lines."""
    mass, peak = splat(0), splat(0)
    for key in range(0, SPAN, LANES):
        prefetch(scores, key + SPAN)
        relative = maximum((load(scores, key) - splat(bound)) * splat(LOG2_E), splat(-_REACH))  # also for nan
        share = rough_exp2(minimum(relative, splat(_REACH)))
        weight = share * load(scales, key)
        store(weights, key, weight)
        mass, peak = mass + share, maximum(weight, peak)
    store(masses, 0, mass)
    store(peaks, 0, peak)


@inlined
def _round_row(weights: Any, factor: float, levels: Any, sums: Any) -> None:
    some = splat(0)
    for key in range(0, SPAN, LANES):
        some = some + store_levels(levels + key, load(weights, key) * splat(factor))
    store(sums, 0, some * splat(-CODE_CENTRE))


@inlined
def _four(lines: Any) -> tuple:
    return load(lines, 0), load(lines, LANES), load(lines, 2 * LANES), load(lines, 3 * LANES)


@inlined
def _add_scaled(sums: Any, some: Any, unit: float) -> None:
    store(sums, 0, fma(some, splat(unit), load(sums, 0)))


@inlined
def weigh_spans(sketch: tuple, scores: Any, bounds: Any, rows: int, sizes: tuple, spans: range, sums: Any) -> None:
    """One KV head's values, times exp(scores [4, keys] - bounds [rows]), added to sums [4, width + dim + LANES].

    Those are the sum of the codes, that of the means, and the mass. A span's weights are rounded to levels of its
    largest. That touches only the codes: the mass and the means take them as they are.

    The rows go through each stage together: one row's sums across lanes would wait for each other. Half of the next
    codes are asked for while the weights are made, or the memory would stand idle meanwhile.
    """
    (codes, scales, means), (keys, dim, width) = sketch, sizes
    weights, levels, notes, each = scratch(), as_bytes(scratch()), scratch(), width + dim + LANES
    masses, zeros, units, factors = notes, notes + LANES, notes + 2 * LANES, notes + 3 * LANES
    lanes, peaks = notes + 4 * LANES, notes + 8 * LANES
    fill(notes, 12 * LANES, 0)
    half, lines = width * SPAN // 4, width // (2 * rows)  # bytes of a span's codes; lines that a row asks for
    for span in spans:
        first, mean, own = span * SPAN, means + span * SPAN // BLOCK_ROWS * dim, codes + span * 2 * half
        ahead = own + max(_AHEAD, 2 * half)
        for column in range(0, dim, LANES):
            prefetch(mean, dim + column)
        for key in range(0, SPAN, LANES):
            prefetch(scales, first + 2 * SPAN + key)
        for row in range(rows):
            _fetch(ahead + row * lines * CACHE_LINE, lines)
            mine, at = scores + (row * keys + first), row * LANES
            _weigh_row(mine, bounds[row], scales + first, weights + row * SPAN, lanes + at, peaks + at)
        store_totals(masses, _four(lanes))
        store_largest(units, _four(peaks))
        for row in range(rows):
            units[row] = max(units[row], np.float32(1e-35)) * np.float32(1 / QUERY_LEVELS)
            factors[row] = np.float32(1) / units[row]
        for row in range(rows):
            blend(sums + (row * each + width), 1, mean, masses[row], dim)
            sums[row * each + width + dim] += masses[row]
        for row in range(rows):
            _round_row(weights + row * SPAN, factors[row], levels + row * SPAN, lanes + row * LANES)
        store_totals(zeros, _four(lanes))
        for column in range(0, width, LANES):
            sixteen, wanted = own + column * (SPAN // 2), ahead + (half + column * (SPAN // 4))
            t0, t1, t2, t3 = _products(sixteen, levels, SPAN, zeros, wanted, WORDS // 2)
            _add_scaled(sums + column, t0, units[0])
            _add_scaled(sums + (column + each), t1, units[1])
            _add_scaled(sums + (column + 2 * each), t2, units[2])
            _add_scaled(sums + (column + 3 * each), t3, units[3])
