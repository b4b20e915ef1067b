"""Many tokens times packed experts, which are widened a block at a time for the matrix units, and rows as floats."""

import triton
import triton.language as tl

from kvtui.backends.cuda.weight_forms import FLOAT8, FLOAT16, GRID, TABLE


@triton.jit
def _plane(words: tl.tensor, inside: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """From the addresses [rows] of a plane's first words: [32, rows], with each column's field at the low end."""
    place = tl.arange(0, 32 // BITS)[None, :, None]
    shift = place % 4 * 8 + place // 4 * BITS if BITS < 8 else place * BITS
    loaded = tl.load(words[None, :] + tl.arange(0, BITS)[:, None] * 16, mask=inside[None, :], other=0)
    return tl.reshape(loaded[:, None, :] >> shift, (32, words.shape[0]))


@triton.jit
def _extra(first: tl.tensor, inside: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Some extra bytes of each row, as one number: [1, rows]."""
    found = tl.load(first, mask=inside, other=0).to(tl.int32)
    for byte in tl.static_range(1, COUNT):
        found |= tl.load(first + 16 * byte, mask=inside, other=0).to(tl.int32) << 8 * byte
    return found[None, :]


@triton.jit
def _from_grid(grid: tl.tensor, words: tl.tensor, extra: tl.tensor, inside: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The levels plus `zero`, before their signs: [32, rows]."""
    QUADS: tl.constexpr = FORM.grid_columns // 4
    quad = tl.arange(0, 8)[:, None]
    entry = quad // QUADS
    index = tl.load(words[None, :] + entry // 4 * 16, mask=inside[None, :], other=0) >> entry % 4 * 8 & 255
    if FORM.high_bits:
        index |= (_extra(extra, inside, FORM.high_bytes) >> entry * FORM.high_bits & (1 << FORM.high_bits) - 1) << 8
    quads = tl.load(grid + index * QUADS + quad % QUADS)
    return tl.reshape(quads[:, None, :] >> tl.arange(0, 4)[None, :, None] * 8, (32, words.shape[0])) & 255


@triton.jit
def _levels(grid: tl.tensor, words: tl.tensor, extra: tl.tensor, inside: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Of codes of up to 8 bits, in float32: [32, rows]."""
    if FORM.kind == GRID:
        codes = _from_grid(grid, words, extra, inside, FORM)
    else:
        codes = _plane(words, inside, FORM.plane) & (1 << FORM.plane) - 1
        if FORM.bits > FORM.plane:
            REST: tl.constexpr = FORM.bits - FORM.plane
            codes |= (_plane(words + FORM.plane * 16, inside, REST) & (1 << REST) - 1) << FORM.plane
    if FORM.kind == TABLE:
        low, high = (
            tl.where(codes < 4, FORM.table[0], FORM.table[1]),
            tl.where(codes < 12, FORM.table[2], FORM.table[3]),
        )
        codes = tl.where(codes < 8, low, high) >> (codes & 3) * 8 & 255
    if FORM.kind == FLOAT8:
        levels = (codes << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**112
    else:  # as the lowest bits of 2^23, which is quicker than a conversion
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + FORM.zero)
    if FORM.has_signs:
        column, signs = tl.arange(0, 32)[:, None], tl.load(words + (FORM.bits - 1) * 16, mask=inside, other=0)
        is_negative = (signs[None, :] >> column % 4 * 8 + column // 4 & 1) == 1
        levels = tl.where(is_negative, -levels, levels)
    return levels


@triton.jit
def _per_column(
    values: tl.tensor, extra: tl.tensor, inside: tl.tensor, WHICH: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """A block's scales, or with WHICH = 1 its offsets: [1 or 32, rows]."""
    found = tl.load(values, mask=inside, other=0.0).to(tl.float32)[None, :]
    if FORM.group == 16:
        second = tl.load(values + 16, mask=inside, other=0.0).to(tl.float32)[None, :]
    if FORM.step_bits:
        steps = _extra(extra + FORM.high_bytes * 16, inside, FORM.extra_bytes - FORM.high_bytes)
        steps >>= WHICH * FORM.halves * FORM.step_bits
        second = found * ((steps >> FORM.step_bits & (1 << FORM.step_bits) - 1) * FORM.step_unit + FORM.step_base)
        found *= (steps & (1 << FORM.step_bits) - 1) * FORM.step_unit + FORM.step_base
    if FORM.halves == 2:
        found = tl.where(tl.arange(0, 32)[:, None] < 16, found, second)
    return found


@triton.jit
def _widened(
    matrix: tl.tensor, row: tl.tensor, inside: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """One block of any rows, in float32: [32, rows]."""
    start = matrix[0] + (row // 16 * (WIDTH // 32) + block) * FORM.block_words
    words, extra = start + row % 16, (start + FORM.bits * 16).to(tl.pointer_type(tl.uint8)) + row % 16
    if FORM.kind == FLOAT16:
        weights = _plane(words, inside, 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORM.bits > 8:
        weights = (_plane(words, inside, FORM.bits) << 32 - FORM.bits).to(tl.float32, bitcast=True)
    else:
        group = (row // 16 * (WIDTH // FORM.group) + block * 32 // FORM.group) * 16 + row % 16
        weights = _levels(matrix[4], words, extra, inside, FORM) * _per_column(
            matrix[1] + group, extra, inside, 0, FORM
        )
        if FORM.has_offsets:
            weights += _per_column(matrix[2] + group, extra, inside, 1, FORM)
    return weights


@triton.jit(do_not_specialize=["count"])
def packed_rows(
    matrix: tl.tensor, ids: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """out [count, WIDTH] gets the rows `ids`, or else the first."""
    block, index = tl.program_id(0), tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = index if ids is None else tl.load(ids + index, mask=index < count, other=0).to(tl.int64)
    weights = _widened(matrix, row, index < count, block, WIDTH, FORM)
    target = out + index[None, :] * WIDTH + block * 32 + tl.arange(0, 32)[:, None]
    tl.store(target, weights, mask=(index < count)[None, :])


@triton.jit
def packed_matrix(
    matrix: tl.tensor, x: tl.tensor, starts: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, out: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Rows of x times experts of `rows` rows each, which are rounded to x's type.

    Expert e takes the places from starts[e] to starts[e + 1]. A place reads the row of x that `inputs` gives, and
    writes the row of `out` that `outputs` gives.
    """
    own_row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64)
    row, inside = expert * rows + own_row, own_row < rows
    start, stop = tl.load(starts + expert).to(tl.int32), tl.load(starts + expert + 1).to(tl.int32)
    for first in range(start + tl.program_id(1) * TOKENS, stop, tl.num_programs(1) * TOKENS):
        place = first + tl.arange(0, TOKENS)
        is_token = place < stop
        source, target = tl.load(inputs + place, is_token, 0), tl.load(outputs + place, is_token, 0)
        sums = tl.zeros([TOKENS, ROWS], tl.float32)
        for block in tl.range(WIDTH // 32, loop_unroll_factor=2):
            given = tl.load(x + source[:, None] * WIDTH + block * 32 + tl.arange(0, 32))
            weights = _widened(matrix, row, inside, block, WIDTH, FORM).to(given.dtype)
            # As the left operand the weights would stay in registers, which races on Hopper (Triton's issue 9433).
            sums = tl.dot(given, weights, sums, input_precision="ieee")
        if FORM.has_bias:
            sums += tl.load(matrix[3] + row, mask=inside, other=0.0)[None, :]
        tl.store(out + target[:, None] * rows + own_row[None, :], sums, mask=is_token[:, None] & inside[None, :])
