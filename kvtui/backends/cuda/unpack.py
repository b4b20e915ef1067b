"""Weights of any format, from memory to the pairs of float16 that the matrix units take, in a thread's registers.

A warp takes 128 columns of a tile at a time: a *span*. Thread 4g + t has one block of it, the t-th, in rows 2g and
2g + 1, so a block's words, steps and scales never pass between threads. Where weights lie row after row, it has every
fourth *octet* of 8 columns instead. An octet's four pairs are its columns (0, 2), (1, 3), (4, 6) and (5, 7).

Codes are copied ahead into the warp's own shared memory, where a span takes a *slot*: its four blocks, then its scales,
then its offsets. Floats of 16 or 32 bits go straight to the registers.

Converting an integer to a float is slow. So a code is put into the lowest bits of 1024.0, and 1024 is taken off again.
A compact format without offsets needs not even that. Its code is a subnormal, and the scale comes after the sums.
"""

# Triton keeps values in tuples that grow as it unrolls a loop, which mypy cannot follow.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from kvtui.backends.cuda import ptx
from kvtui.backends.cuda.weight_forms import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, GRID, INTEGER, SPAN, TABLE


@triton.jit
def request(
    room: tl.tensor, slot: tl.tensor, matrix: tl.tensor, tile: tl.tensor, span: tl.tensor, inside: tl.tensor,
    lane: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr, CARD: tl.constexpr,
) -> None:  # fmt: skip
    """Start to copy a span into a slot. Past the last column it gets zeros."""
    WORDS: tl.constexpr = FORM.block_words
    codes, inside = (
        matrix[0] + tile * (WIDTH // 32 * WORDS) + lane * 4 + span * (4 * WORDS),
        inside & (span * SPAN < WIDTH),
    )
    for first in tl.static_range(0, 4 * WORDS, 128):
        word = first + lane * 4
        at, is_real = slot + word + word // WORDS * (FORM.stride - WORDS), inside
        if WIDTH % 128:
            is_real &= span * SPAN + word // WORDS * 32 < WIDTH
        ptx.start_copy(room, at, codes + first, word < 4 * WORDS, is_real, 4, CARD)
    COUNT: tl.constexpr = FORM.scale_words
    column = span * SPAN + (0 if COUNT == 8 else lane // 8 * 32)
    group = tile * (WIDTH // FORM.group * 8) + lane % 8 + (column.to(tl.uint32) // FORM.group * 8).to(tl.int32)
    if WIDTH % 128:
        inside &= column < WIDTH
    for which in tl.static_range(1 + FORM.has_offsets):
        for first in tl.static_range(0, COUNT, 32):
            values = matrix[1 + which].to(tl.pointer_type(tl.int32)) + group + first // 4
            ptx.start_copy(
                room, slot + lane + (4 * FORM.stride + which * COUNT + first), values, lane < COUNT, inside, 1, CARD
            )


@triton.jit
def request_grid(
    room: tl.tensor, grid: tl.tensor, thread: tl.tensor, FIRST: tl.constexpr, FORM: tl.constexpr, CARD: tl.constexpr
) -> tl.tensor:
    """Start to copy the grid to the word FIRST of shared memory, if it belongs there. Gives where it will be."""
    WORDS: tl.constexpr = FORM.grid_words
    for first in tl.static_range(0, WORDS, 4 * thread.shape[0]):
        word = first + 4 * thread
        ptx.start_copy(room, FIRST + word, grid + word, word < WORDS, word < WORDS, 4, CARD)
    return ptx.advanced(room, FIRST, CARD) if WORDS else grid


@triton.jit
def take(room: tl.tensor, slot: tl.tensor, lane: tl.tensor, FORM: tl.constexpr, CARD: tl.constexpr) -> tl.tensor:
    """From a slot, each row's words, and the extra bytes, scales and offsets of both rows."""
    BITS: tl.constexpr = FORM.bits
    EXTRA: tl.constexpr = FORM.extra_bytes
    COUNT: tl.constexpr = FORM.scale_words
    block, upper, lower, extra, scales, offsets = slot + lane % 4 * FORM.stride, (), (), (), (), ()
    own = slot + lane // 4 + (0 if COUNT == 8 else lane % 4 * 8)
    for first in tl.static_range(0, COUNT, 32):
        scales += ptx.read(room, own + (4 * FORM.stride + first), 1, CARD)
        if FORM.has_offsets:
            offsets += ptx.read(room, own + (4 * FORM.stride + COUNT + first), 1, CARD)
    for byte in tl.static_range(EXTRA):
        extra += (ptx.read_half(room, block + (BITS * 16 + byte * 4), lane // 4, CARD),)
    for word in tl.static_range(BITS):
        both = ptx.read(room, block + lane // 4 * 2 + word * 16, 2, CARD)
        upper += (both[0],)
        lower += (both[1],)
    return (upper, lower), extra, scales, offsets


@triton.jit
def fetch_floats(
    matrix: tl.tensor, tile: tl.tensor, span: tl.tensor, inside: tl.tensor, rows: tl.tensor, lane: tl.tensor,
    WIDTH: tl.constexpr, FORM: tl.constexpr, CARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row's words of a span of 16-bit or 32-bit weights, or zeros."""
    BITS: tl.constexpr = FORM.bits
    words, upper, lower = matrix[0].to(tl.pointer_type(tl.int32)), (), ()
    if FORM.is_tiled:
        block = span * 4 + lane % 4
        words += (tile * (WIDTH // 32) + block) * FORM.block_words + lane // 4 * 2
        for word in tl.static_range(BITS):
            both = ptx.load(words + word * 16, inside & (block < WIDTH // 32), 2, True, CARD)
            upper += (both[0],)
            lower += (both[1],)
    else:
        row, first = tile * 16 + lane // 4 * 2, span * SPAN + lane % 4 * 8
        words += row * (WIDTH * BITS // 32) + first // (32 // BITS)
        for piece in tl.static_range(BITS // 4):
            at = words + (piece // (BITS // 16) * BITS + piece % (BITS // 16) * 4)
            is_real = inside & (first + piece // (BITS // 16) * 32 < WIDTH)
            upper += ptx.load(at, is_real & (row < rows), 4, BITS == 16, CARD)
            lower += ptx.load(at + WIDTH * BITS // 32, is_real & (row + 1 < rows), 4, BITS == 16, CARD)
    return upper, lower


@triton.jit
def _step(
    extra: tl.tensor, INDEX: tl.constexpr, TIMES: tl.constexpr, FORM: tl.constexpr, CARD: tl.constexpr
) -> tl.tensor:
    """Both rows' factors for the block's INDEX-th step, times a power of two."""
    steps = extra[FORM.high_bytes + INDEX * FORM.step_bits // 8]
    if FORM.step_bits == 4:
        steps = steps >> INDEX % 2 * 4 & 0x0F0F
    unit, base = ptx.twice(FORM.step_unit), ptx.twice(FORM.step_base - 1024 * FORM.step_unit)
    factors = ptx.multiply_add(ptx.permute(steps, 0x64, 0x4140, CARD), unit, base, None, CARD)
    return factors if TIMES == 1 else ptx.multiply_add(factors, ptx.twice(TIMES), 0, None, CARD)


@triton.jit
def scaling(fetched: tl.tensor, FORM: tl.constexpr, CARD: tl.constexpr) -> tl.tensor:
    """What multiplies the levels of each half of the block, or of the whole, and what is added: pairs, for two rows."""
    extra, scales, offsets = fetched[1], fetched[2], fetched[3]
    HALVES: tl.constexpr = FORM.halves
    out, zero = (), scales[0] & 0
    for half in tl.static_range(HALVES):
        if FORM.scales_late:
            scale = _step(extra, half, 256, FORM, CARD) if FORM.step_bits else zero | ptx.twice(256)
            offset = ptx.multiply_add(scale, 0x10001 * FORM.zero - 0x7FFF8000, 0, None, CARD) if FORM.zero else zero
        elif FORM.step_bits:
            scale = ptx.multiply_add(scales[0], _step(extra, half, 1, FORM, CARD), 0, None, CARD)
            offset = ptx.multiply_add(offsets[0], _step(extra, HALVES + half, 1, FORM, CARD), 0, None, CARD)
        else:
            scale, offset = scales[half], offsets[half] if FORM.has_offsets else zero
        out += ((scale, offset),)
    return out


@triton.jit
def late_scales(fetched: tl.tensor) -> tl.tensor:
    """For the two rows' sums. The weights were codes read as 2^-24 of their value, times 2^8 of their steps."""
    upper, lower = ptx.unpair(fetched[2][0])
    return upper * 65536.0, lower * 65536.0


@triton.jit
def _looked_up(nibbles: tl.tensor, FORM: tl.constexpr, CARD: tl.constexpr) -> tl.tensor:
    """The table's bytes for the lowest four nibbles."""
    within = nibbles & 0x7777
    first = ptx.permute(FORM.table[0], FORM.table[1], within, CARD)
    second = ptx.permute(FORM.table[2], FORM.table[3], within, CARD)
    return ptx.permute(first, second, ptx.mask_onto(nibbles >> 1, 0x4444, 0x3210, CARD), CARD)


@triton.jit
def _entry(
    grid: tl.tensor, words: tl.tensor, extra: tl.tensor, ROW: tl.constexpr, ENTRY: tl.constexpr, FORM: tl.constexpr,
    CARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The grid's one or two words for one of a block's indices."""
    index = ptx.permute(words[ENTRY // 4], 0, 0x4440 + ENTRY % 4, CARD)
    if FORM.high_bits:
        FIRST: tl.constexpr = ENTRY * FORM.high_bits
        AT: tl.constexpr = 8 * ROW
        high = extra[FIRST // 8]
        if FIRST % 8 + FORM.high_bits > 8:  # it goes on in the next byte
            high = ptx.permute(high, extra[FIRST // 8 + 1], 0x40 + 0x11 * ROW, CARD) << AT
        index = ptx.mask_onto(high << 8 >> AT + FIRST % 8, (1 << FORM.high_bits) - 1 << 8, index, CARD)
    QUADS: tl.constexpr = FORM.grid_columns // 4
    if FORM.grid_words:
        out = ptx.read(grid, index * QUADS, QUADS, CARD)
    else:
        out = ptx.load(grid + (index * QUADS).to(tl.uint32), index >= 0, QUADS, False, CARD)
    return out


@triton.jit
def _quad(words: tl.tensor, QUAD: tl.constexpr, FORM: tl.constexpr, CARD: tl.constexpr) -> tl.tensor:
    """Four columns' codes, a byte each, from the planes."""
    PLANE: tl.constexpr = FORM.plane
    REST: tl.constexpr = FORM.bits - PLANE
    codes = words[QUAD * PLANE // 8]
    if PLANE < 8:
        codes = codes >> QUAD * PLANE % 8 & 0x01010101 * ((1 << PLANE) - 1)
    if REST:
        AT: tl.constexpr = QUAD * REST % 8
        high = words[PLANE + QUAD * REST // 8]
        high = high >> AT - PLANE if AT >= PLANE else high << PLANE - AT
        codes = ptx.mask_onto(high, 0x01010101 * ((1 << REST) - 1 << PLANE), codes, CARD)
    return codes


@triton.jit
def _levels(
    grid: tl.tensor, fetched: tl.tensor, ROW: tl.constexpr, OCTET: tl.constexpr, FORM: tl.constexpr, CARD: tl.constexpr
) -> tl.tensor:
    """An octet of codes of up to 8 bits, as four pairs of levels."""
    words, out = fetched[0][ROW], ()
    if FORM.kind == TABLE:  # the bytes of a word's low nibbles and of its high ones alternate
        both = _looked_up(words[OCTET], FORM, CARD), _looked_up(words[OCTET] >> 16, FORM, CARD)
        quads = ptx.permute(both[0], both[1], 0x6420, CARD), ptx.permute(both[0], both[1], 0x7531, CARD)
    elif FORM.grid_columns == 8:
        quads = _entry(grid, words, fetched[1], ROW, OCTET, FORM, CARD)
    elif FORM.kind == GRID:
        quads = _entry(grid, words, fetched[1], ROW, 2 * OCTET, FORM, CARD)
        quads += _entry(grid, words, fetched[1], ROW, 2 * OCTET + 1, FORM, CARD)
    elif FORM.bits != 4 or FORM.scales_late:
        quads = _quad(words, 2 * OCTET, FORM, CARD), _quad(words, 2 * OCTET + 1, FORM, CARD)
    for at in tl.static_range(4):
        if FORM.scales_late:
            signs = words[FORM.bits - 1] << 7 - 2 * OCTET - at // 2 & -0x7F7F7F80 if FORM.has_signs else 0
            levels = ptx.permute(quads[at // 2], signs, 0x6240 + at % 2 * 0x1111, CARD)
        elif FORM.kind == FLOAT8:  # in a float16's fields, it reads as 2^-8 of its level
            on_top = quads[at // 2] << 8 - at % 2 * 8
            levels = ptx.mask_onto(on_top, -0x7FFF8000, on_top >> 1 & 0x3F803F80, CARD)
        elif FORM.kind == INTEGER and FORM.bits == 4:  # the lowest bits of 1024.0 count in ones, as do the next of 64.0
            levels = ptx.mask_onto(
                words[OCTET] >> at % 2 * 8, 0x000F000F << at // 2 * 4, ptx.twice(1024 >> at // 2 * 4), CARD
            )
            levels = ptx.multiply_add(levels, ptx.twice(1), ptx.twice(-(1024 >> at // 2 * 4) - FORM.zero), None, CARD)
        else:
            levels = ptx.permute(quads[at // 2], 0x64, 0x4240 + at % 2 * 0x0101, CARD)
            levels = ptx.multiply_add(levels, ptx.twice(1), ptx.twice(-1024 - FORM.zero), None, CARD)
        out += (levels,)
    return out


@triton.jit
def _float(words: tl.tensor, COLUMN: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    if FORM.kind == FLOAT32:
        bits = words[COLUMN]
    else:
        bits = words[COLUMN // 2] & -65536 if COLUMN % 2 else words[COLUMN // 2] << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def octet(
    grid: tl.tensor, fetched: tl.tensor, scales: tl.tensor, ROW: tl.constexpr, OCTET: tl.constexpr, REST: tl.constexpr,
    FORM: tl.constexpr, CARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Four pairs of a row's weights. With REST, 2^11 times what rounding to float16 left of float32 weights."""
    words, out = fetched[0][ROW], ()
    if FORM.bits <= 8:
        levels = _levels(grid, fetched, ROW, OCTET, FORM, CARD)
        scale, offset = scales[OCTET * FORM.halves // 4]
    for at in tl.static_range(4):
        if FORM.kind == FLOAT16:
            weights = ptx.permute(
                words[4 * OCTET + at // 2 * 2], words[4 * OCTET + at // 2 * 2 + 1], 0x5410 + at % 2 * 0x2222, CARD
            )
        elif FORM.kind == BFLOAT16 or FORM.kind == FLOAT32:
            low = _float(words, 8 * OCTET + at // 2 * 4 + at % 2, FORM)
            high = _float(words, 8 * OCTET + at // 2 * 4 + at % 2 + 2, FORM)
            weights = ptx.pair(low, high, CARD)
            if REST:
                rounded = ptx.unpair(weights)
                weights = ptx.pair((low - rounded[0]) * 2048, (high - rounded[1]) * 2048, CARD)
        else:
            weights = ptx.multiply_add(levels[at], scale, offset, ROW, CARD)
        out += (weights,)
    return out
