"""One token times packed weights. A program takes a tile, and a thread four of its rows in every few blocks.

An H100 has time for about five instructions a weight, and converting an integer to a float costs as much as eight.
So a code is only masked where it lies: read as a float32 it is then a subnormal, exactly the code times a power of
two, which the card multiplies at full speed. The inputs are scaled up to match.
"""

import triton
import triton.language as tl

from kvtui.backends.cuda.overlap import await_inputs

# How a code becomes a level.
INTEGER, TABLE, FLOAT8, BFLOAT16, FLOAT16, FLOAT32 = map(tl.constexpr, range(6))


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, choices: tl.tensor, ASSEMBLY: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of two words, as the lowest four nibbles of `choices` number them."""
    if ASSEMBLY:
        out = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1)
    else:
        out = choices * 0
        for byte in tl.static_range(4):
            choice = choices >> 4 * byte
            out |= (tl.where((choice & 4) == 0, low, high) >> (choice & 3) * 8 & 255) << 8 * byte
    return out


@triton.jit
def _looked_up(nibbles: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The table's bytes for the lowest four nibbles."""
    zero, within = nibbles * 0, nibbles & 0x7777
    first = _permute(zero + FORM.table[0], zero + FORM.table[1], within, FORM.assembly)
    second = _permute(zero + FORM.table[2], zero + FORM.table[3], within, FORM.assembly)
    return _permute(first, second, nibbles >> 1 & 0x4444 | 0x3210, FORM.assembly)


@triton.jit
def _add_byte(sums: tl.tensor, word: tl.tensor, x: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr) -> tl.tensor:
    """Adds 2^-53 times x times the field at SHIFT. Only a float32's lowest 24 bits count up evenly."""
    AT: tl.constexpr = SHIFT - 8 if SHIFT >= 24 else SHIFT
    field = word >> SHIFT - AT & MASK << AT
    return tl.fma(field.to(tl.float32, bitcast=True), x * (2.0**96 / (1 << AT)), sums)


@triton.jit
def _add_quad(sums: tl.tensor, words: tl.tensor, x: tl.tensor, QUAD: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Four columns' levels times their inputs, `x`. Codes of up to 8 bits give 2^-53 of that."""
    if FORM.kind == TABLE:
        pairs = _looked_up(words[QUAD // 2], FORM), _looked_up(words[QUAD // 2] >> 16, FORM)
    elif FORM.bits == 5 or FORM.bits == 6:
        REST: tl.constexpr = FORM.bits - 4
        high = words[4 + QUAD * REST // 8] >> QUAD * REST % 8 & 0x01010101 * ((1 << REST) - 1)
        codes = words[QUAD // 2] >> QUAD % 2 * 4 & 0x0F0F0F0F | high << 4
    for at in tl.static_range(4):
        if FORM.kind == TABLE:
            sums = _add_byte(sums, pairs[at // 2], x[at], at % 2 * 16 + QUAD % 2 * 8, 255)
        elif FORM.bits == 4:
            sums = _add_byte(sums, words[QUAD // 2], x[at], 8 * at + QUAD % 2 * 4, 15)
        elif FORM.bits < 8:
            sums = _add_byte(sums, codes, x[at], 8 * at, 255)
        elif FORM.kind == INTEGER:
            sums = _add_byte(sums, words[QUAD], x[at], 8 * at, 255)
        elif FORM.kind == FLOAT8:  # in a float32's fields, it reads as 2^-112 of its level
            bits = words[QUAD] << 24 - 8 * at >> 4 & -0x78100000
            sums = tl.fma(bits.to(tl.float32, bitcast=True), x[at] * 2.0**59, sums)
        else:
            sums = tl.fma(as_float(words[(4 * QUAD + at) * FORM.bits // 32] >> at * FORM.bits % 32, FORM), x[at], sums)
    return sums


@triton.jit
def as_float(bits: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The float of 16 or 32 bits at the low end of each int32."""
    if FORM.kind == FLOAT16:
        out = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        out = (bits << 32 - FORM.bits).to(tl.float32, bitcast=True)
    return out


@triton.jit
def _fetch(matrix: tl.tensor, tile: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """The words, scales and offsets of some blocks [blocks, 1]: tuples of [blocks, 16]."""
    lane, inside = tl.arange(0, 16)[None, :], block < WIDTH // 32
    codes, words, scales, offsets = matrix[0] + tile * (WIDTH // 2 * FORM.bits), (), (), ()
    BITS: tl.constexpr = FORM.bits
    HALVES: tl.constexpr = 2 if FORM.group == 16 else 1
    for word in tl.static_range(BITS):
        at = codes + (block * FORM.bits + word) * 16 + lane
        words += (tl.load(at, mask=inside, other=0, eviction_policy="evict_first"),)  # type: ignore[assignment]
    if FORM.group:
        for half in tl.static_range(HALVES):
            # So told, a thread takes the same four rows as of the words, and nothing passes between threads.
            group = tl.max_contiguous((block * 32 // FORM.group + half) * 16 + lane, [1, 4])
            first = tile * (WIDTH // FORM.group * 16)
            scales += (tl.load(matrix[1] + first + group, mask=inside, other=0.0),)  # type: ignore[assignment]
            if FORM.has_offsets:
                offsets += (tl.load(matrix[2] + first + group, mask=inside, other=0.0),)  # type: ignore[assignment]
    return words, scales, offsets


@triton.jit
def _inputs(x: tl.tensor, block: tl.tensor, QUAD: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Four columns' inputs, each as [blocks, 16]. Every thread reads all four in one load."""
    BLOCKS: tl.constexpr = block.shape[0]
    lane = tl.arange(0, 16)[None, :]
    four = tl.load(x + block * 32 + QUAD * 4 + lane % 4, mask=block < WIDTH // 32, other=0.0)
    even, odd = tl.split(tl.reshape(four, (BLOCKS, 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return _for_each_row(first), _for_each_row(second), _for_each_row(third), _for_each_row(fourth)


@triton.jit
def _for_each_row(values: tl.tensor) -> tl.tensor:
    pair = tl.join(values, values)
    return tl.reshape(tl.join(pair, pair), (values.shape[0], 16))


@triton.jit
def _add_blocks(
    total: tl.tensor, fetched: tl.tensor, x: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    words, scales, offsets = fetched
    PARTS: tl.constexpr = 2 if FORM.group == 16 else 1
    for part in tl.static_range(PARTS):
        sums, x_sum = tl.zeros_like(total), tl.zeros_like(total)
        for quad in tl.static_range(part * 8 // PARTS, (part + 1) * 8 // PARTS):
            four = _inputs(x, block, quad, WIDTH)
            sums = _add_quad(sums, words, four, quad, FORM)
            x_sum += (four[0] + four[1]) + (four[2] + four[3])
        if FORM.group:
            sums *= 2.0**53
            if FORM.zero:
                sums -= FORM.zero * x_sum
            sums *= scales[part].to(tl.float32)
            if FORM.has_offsets:
                sums += offsets[part].to(tl.float32) * x_sum
        total += sums
    return total


@triton.jit
def _tile_product(
    matrix: tl.tensor, tile: tl.tensor, x: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr,
    BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[16], with the bias of the first `rows` rows."""
    block, total = tl.arange(0, BLOCKS)[:, None], tl.zeros([BLOCKS, 16], tl.float32)
    fetched = _fetch(matrix, tile, block, WIDTH, FORM)
    await_inputs(EARLY)
    for start in range(0, WIDTH // 32, BLOCKS):
        coming = _fetch(matrix, tile, start + BLOCKS + block, WIDTH, FORM)
        total, fetched = _add_blocks(total, fetched, x, start + block, WIDTH, FORM), coming
    product = tl.sum(total, 0)
    if FORM.has_bias:
        row = tile * 16 + tl.arange(0, 16)
        product += tl.load(matrix[3] + row, mask=row < rows, other=0.0)
    return product


@triton.jit
def packed_vector(
    matrix: tl.tensor, gate: tl.tensor, x: tl.tensor, chosen: tl.tensor, shares: tl.tensor, out: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr, GATE_FORM: tl.constexpr, GATING: tl.constexpr,
    USES: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Output i is of input i // USES; with `chosen`, through the `rows` of expert chosen[i], and times shares[i]."""
    output, tile, end = tl.program_id(0), tl.program_id(1).to(tl.int64), rows
    row = tile * 16 + tl.arange(0, 16)
    if chosen is not None:
        await_inputs(EARLY)
        first = tl.load(chosen + output) * rows
        tile, end = tile + first // 16, first + rows
    x += output // USES * WIDTH
    product = _tile_product(matrix, tile, x, end, WIDTH, FORM, BLOCKS, EARLY)
    if gate is not None:
        opening = _tile_product(gate, tile, x, end, WIDTH, GATE_FORM, BLOCKS, False)
        if GATING.is_cut:
            opening = tl.minimum(opening, GATING.limit)
            product = tl.minimum(tl.maximum(product, -GATING.limit), GATING.limit)
        product = opening * tl.sigmoid(opening * GATING.slope) * (product + GATING.shift)
    if shares is not None:
        product *= tl.load(shares + output)
    tl.store(out + output * rows + row, product, mask=row < rows)
