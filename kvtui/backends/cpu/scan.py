"""The two passes over the 4-bit sketches, in integers. Each reads a span's codes once, for all its quads of queries.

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
    Vector,
    address,
    as_bytes,
    blend,
    exp,
    fill,
    fma,
    largest,
    linear_exp,
    load,
    maximum,
    prefetch,
    prefetch_far,
    rough_exp,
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

WORDS = 8  # cache lines of codes whose low or high nibbles' products an int16 can sum
_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

SPAN = BLOCK_ROWS  # keys that share a mean and one line of maxima; a sketch is padded to whole spans
QUAD = 4  # rows that go through a product together
# A quad's notes hold these for each of its rows. `searching` has the fields that follow them.
ZEROS, UNITS, BOUNDS, NOISES = range(0, LANES, QUAD)
NOTES = 2 * LANES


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
        sums = [[constant(shorts, 0)] * 4 for _ in starts]
        for word in range(WORDS):
            both = read(b, codes, word * CACHE_LINE + part, shorts)
            for high in (0, 1):
                nibbles = b.and_(b.lshr(both, constant(shorts, 4 * high)), constant(shorts, 0x0F0F))
                for row, start in enumerate(starts[high]):
                    four = b.bitcast(broadcast(b, read(b, start, 4 * word, I32), lanes), shorts)
                    sums[high][row] = b.add(sums[high][row], _byte_products(b, nibbles, four))
        parts.append([b.add(_pair_sums(b, low), _pair_sums(b, high)) for low, high in zip(*sums, strict=True)])
    return jit.pack_array(b, [b.sitofp(concatenate(b, list(row)), _FLOATS) for row in zip(*parts, strict=True)])


@inlined
def encode_query(query: Any, unmap: Any, dim: int, width: int, mapped: Any, levels: Any, notes: Any) -> None:
    """Fill levels [width]. Note an all-zero code's sum, and a level's worth."""
    times_matrix(query, unmap, dim, width, mapped)
    peaks, sums = splat(1e-20), splat(0)
    for column in range(0, width, LANES):
        some = load(mapped, column)
        peaks = maximum(some, maximum(splat(0) - some, peaks))
    factor = np.float32(QUERY_LEVELS) / largest(peaks)
    for column in range(0, width, LANES):
        sums = sums + store_levels(levels + column, load(mapped, column), splat(factor))
    notes[ZEROS], notes[UNITS] = -CODE_CENTRE * total(sums), 1 / factor


@inlined
def _fetch(ahead: Any, count: int, pace: int) -> Any:
    """A constant count at a pace in bytes: asking for a line twice costs less than a loop's branches."""
    for index in range(count):
        prefetch_far(ahead, index * pace)
    return ahead + count * pace


@inlined
def _products(codes: Any, levels: Any, width: int, zeros: Any, ahead: Any, count: int, pace: int) -> tuple:
    """Of sixteen rows of `width` centred codes with four rows of levels. It calls `_fetch` for each WORDS."""
    t0, t1, t2, t3 = splat(zeros[0]), splat(zeros[1]), splat(zeros[2]), splat(zeros[3])
    for byte in range(0, width // 2, 4 * WORDS):
        ahead = _fetch(ahead, count, pace)
        s0, s1, s2, s3 = nibble_products(codes + byte * LANES, levels + byte, width)
        t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
    return t0, t1, t2, t3, ahead


@inlined
def _store_score(scores: Any, sums: Any, unit: float, bias: float, peak: Any) -> Any:
    score = fma(sums, splat(unit), splat(bias))
    store(scores, 0, score)
    return maximum(score, peak)


@inlined
def _add_mass(scores: Any, maxima: Any, mass: Any) -> None:
    """Add a span to mass [2, LANES]: each lane's largest score so far, and its sum of exp(score - that).

    The mass only places the rule's threshold, so a few percent do not matter.
    """
    peak = maximum(load(maxima, 0), load(mass, 0))
    sums = load(mass, LANES) * exp(load(mass, 0) - peak)
    for key in range(0, SPAN, LANES):
        sums = sums + linear_exp(load(scores, key) - peak)
    store(mass, 0, peak)
    store(mass, LANES, sums)


@inlined
def scan_spans(
    sketch: tuple, queries: tuple, sizes: tuple, spans: range, scores: Any, maxima: Any, masses: Any
) -> None:
    """One KV head's codes against its rows -> scores [rows, stride] and maxima [rows, stride / 16].

    `masses` [rows, 2, LANES] gets the rows' softmax mass as in `_add_mass`, unless it is null. A key whose scale is
    nan scores nan, which no maximum, comparison or mass takes. All quads share the fetching of the next codes, or the
    memory would stand idle in some.
    """
    (codes, scales, means), (scaled, levels, notes), (rows, stride, dim, width) = sketch, queries, sizes
    biases, quads, each, has_mass = scratch(), -(-rows // QUAD), stride // SPAN * LANES, address(masses) != 0
    pace = -(-CACHE_LINE // quads)
    for row in range(rows * has_mass):
        store(masses, 2 * row * LANES, splat(-1e30))
        store(masses, (2 * row + 1) * LANES, splat(0))
    for span in spans:
        start, mean = span * SPAN, means + span * dim
        ahead = codes + (start + SPAN) * (width // 2)
        for row in range(0, rows, QUAD):
            own, m0 = notes + row // QUAD * NOTES, splat(0)
            m1 = m2 = m3 = m0
            for column in range(0, dim, LANES):
                prefetch(mean, dim + column)
                some, at = load(mean, column), scaled + (row * dim + column)
                m0, m1 = fma(some, load(at, 0), m0), fma(some, load(at, dim), m1)
                m2, m3 = fma(some, load(at, 2 * dim), m2), fma(some, load(at, 3 * dim), m3)
            store_totals(biases, (m0, m1, m2, m3))
            m0 = m1 = m2 = m3 = splat(-np.inf)
            for first in range(start, start + SPAN, LANES):
                prefetch(scales, first + SPAN)
                sixteen, mine = codes + first * (width // 2), levels + row * width
                t0, t1, t2, t3, ahead = _products(sixteen, mine, width, own + ZEROS, ahead, WORDS, pace)
                scale, at = load(scales, first), scores + (row * stride + first)
                m0 = _store_score(at, t0 * scale, own[UNITS], biases[0], m0)
                m1 = _store_score(at + stride, t1 * scale, own[UNITS + 1], biases[1], m1)
                m2 = _store_score(at + 2 * stride, t2 * scale, own[UNITS + 2], biases[2], m2)
                m3 = _store_score(at + 3 * stride, t3 * scale, own[UNITS + 3], biases[3], m3)
            at = maxima + (row * each + span * LANES)
            store(at, 0, m0)
            store(at, each, m1)
            store(at, 2 * each, m2)
            store(at, 3 * each, m3)
            for one in range(row, min(rows, row + QUAD) * has_mass):
                _add_mass(scores + (one * stride + start), at + (one - row) * each, masses + 2 * one * LANES)


@inlined
def _weigh_row(scores: Any, bound: float, scales: Any, weights: Any, masses: Any, peaks: Any) -> None:
    """weights [SPAN] = exp(score - bound) * scale. The shares' sum and the largest weight are left as lines."""
    mass, peak = splat(0), splat(0)
    for key in range(0, SPAN, LANES):
        prefetch(scores, key + SPAN)
        share = rough_exp(load(scores, key) - splat(bound))
        weight = share * load(scales, key)
        store(weights, key, weight)
        mass, peak = mass + share, maximum(weight, peak)
    store(masses, 0, mass)
    store(peaks, 0, peak)


@inlined
def _round_row(weights: Any, factor: float, levels: Any, sums: Any, key_squares: Any, noise: float, dim: int) -> Any:
    """Gives the span's terms of `reference.tail_error`, in squared levels and without ROUNDING_NOISE."""
    some, error = splat(0), splat(0)
    for key in range(0, SPAN, LANES):
        level = store_levels(levels + key, load(weights, key), splat(factor))
        some, error = some + level, fma(level * level, fma(load(key_squares, key), splat(noise), splat(dim)), error)
    store(sums, 0, some * splat(-CODE_CENTRE))
    return error


@inlined
def _four(lines: Any) -> tuple:
    return load(lines, 0), load(lines, LANES), load(lines, 2 * LANES), load(lines, 3 * LANES)


@inlined
def _add_scaled(sums: Any, some: Any, unit: float) -> None:
    store(sums, 0, fma(some, splat(unit), load(sums, 0)))


@inlined
def sums_width(dim: int, width: int) -> int:
    """A row's sums are those of the codes and of the means, a line that begins with the mass, and a line of errors."""
    return width + dim + 2 * LANES


@inlined
def weigh_spans(sketch: tuple, key_scales: Any, scores: Any, notes: Any, sizes: tuple, spans: range, sums: Any) -> None:
    """One KV head's values, times exp(scores [rows, stride] - each row's bound), added to its rows' sums.

    No score is above its bound. A span's weights are rounded to levels of its largest. That touches only the codes and
    the error: the mass and the means take them as they are.

    A quad's rows go through each stage together: one row's sums across lanes would wait for each other. Half of the
    next codes are asked for while the weights are made, or the memory would stand idle meanwhile.
    """
    (codes, scales, means), (rows, stride, dim, width) = sketch, sizes
    weights, levels, work, each = scratch(), as_bytes(scratch()), scratch(), sums_width(dim, width)
    masses, zeros, units, factors = work, work + LANES, work + 2 * LANES, work + 3 * LANES
    lanes, peaks, key_squares = work + 4 * LANES, work + 8 * LANES, work + 12 * LANES
    fill(work, 12 * LANES, 0)
    size, quads = width * SPAN // 2, -(-rows // QUAD)  # bytes of a span's codes
    pace, row_lines = -(-CACHE_LINE // quads), -(-size // (2 * CACHE_LINE * rows))
    for span in spans:
        first, mean, own = span * SPAN, means + span * dim, codes + span * size
        ahead = own + size
        for column in range(0, dim, LANES):
            prefetch(mean, dim + column)
        for key in range(0, SPAN, LANES):
            prefetch(scales, first + SPAN + key)
            prefetch(key_scales, first + SPAN + key)
            scale = maximum(load(key_scales, first + key), splat(0))  # the ends' are nan
            store(key_squares, key, scale * scale)
        for quad in range(quads):
            count, noted, into = min(QUAD, rows - quad * QUAD), notes + quad * NOTES, sums + quad * QUAD * each
            for row in range(count):
                ahead = _fetch(ahead, row_lines, CACHE_LINE)
                mine, at = scores + ((quad * QUAD + row) * stride + first), row * LANES
                _weigh_row(mine, noted[BOUNDS + row], scales + first, weights + row * SPAN, lanes + at, peaks + at)
            store_totals(masses, _four(lanes))
            store_largest(units, _four(peaks))
            for row in range(count):
                units[row] = max(units[row], np.float32(1e-35)) * np.float32(1 / QUERY_LEVELS)
                factors[row] = np.float32(1) / units[row]
            for row in range(count):
                blend(into + (row * each + width), 1, mean, masses[row], dim)
                into[row * each + width + dim] += masses[row]
            for row in range(count):
                at, noise, unit = row * SPAN, noted[NOISES + row], max(units[row], np.float32(1e-18))
                error = _round_row(
                    weights + at, factors[row], levels + at, lanes + row * LANES, key_squares, noise, dim
                )
                _add_scaled(into + ((row + 1) * each - LANES), error, unit * unit)
            store_totals(zeros, _four(lanes))
            for column in range(0, width, LANES):
                sixteen = own + column * (SPAN // 2)
                t0, t1, t2, t3, ahead = _products(sixteen, levels, SPAN, zeros, ahead, WORDS // 2, pace)
                _add_scaled(into + column, t0, units[0])
                _add_scaled(into + (column + each), t1, units[1])
                _add_scaled(into + (column + 2 * each), t2, units[2])
                _add_scaled(into + (column + 3 * each), t3, units[3])
