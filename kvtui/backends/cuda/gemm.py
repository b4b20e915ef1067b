"""Many tokens times packed weights, which are widened a block at a time for the matrix units, and rows as floats."""

import triton
import triton.language as tl

from kvtui.backends.cuda.gemv import FLOAT8, TABLE, as_float


@triton.jit
def _plane(words: tl.tensor, inside: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """From the addresses [rows] of a plane's first words: [32, rows], with each column's field at the low end."""
    place = tl.arange(0, 32 // BITS)[None, :, None]
    shift = place % 4 * 8 + place // 4 * BITS if BITS < 8 else place * BITS
    loaded = tl.load(words[None, :] + tl.arange(0, BITS)[:, None] * 16, mask=inside[None, :], other=0)
    return tl.reshape(loaded[:, None, :] >> shift, (32, words.shape[0]))


@triton.jit
def _per_group(values: tl.tensor, inside: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    found = tl.load(values, mask=inside, other=0.0).to(tl.float32)[None, :]
    if FORM.group == 16:
        second = tl.load(values + 16, mask=inside, other=0.0).to(tl.float32)[None, :]
        found = tl.where(tl.arange(0, 32)[:, None] < 16, found, second)
    return found


@triton.jit
def _widened(
    matrix: tl.tensor, row: tl.tensor, inside: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    """One block of any rows, in float32: [32, rows]."""
    words = matrix[0] + (row // 16 * (WIDTH // 32) + block) * (FORM.bits * 16) + row % 16
    if FORM.bits > 8:
        weights = as_float(_plane(words, inside, FORM.bits), FORM)
    else:
        codes = _plane(words, inside, 8) & 255 if FORM.bits == 8 else _plane(words, inside, 4) & 15
        if FORM.bits == 5 or FORM.bits == 6:
            codes |= (_plane(words + 4 * 16, inside, FORM.bits - 4) & (1 << FORM.bits - 4) - 1) << 4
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
        group = (row // 16 * (WIDTH // FORM.group) + block * 32 // FORM.group) * 16 + row % 16
        weights = levels * _per_group(matrix[1] + group, inside, FORM)
        if FORM.has_offsets:
            weights += _per_group(matrix[2] + group, inside, FORM)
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


@triton.jit(do_not_specialize=["count"])
def packed_matrix(
    matrix: tl.tensor, x: tl.tensor, starts: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, out: tl.tensor,
    count: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, FORM: tl.constexpr, NARROW: tl.constexpr,
    EXACT: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """x [count, WIDTH] times `rows` rows. If EXACT, each operand goes in as its rounding and as what that left.

    With `starts`, expert e takes the places from starts[e] to starts[e + 1]. A place reads the row of x that
    `inputs` gives, and writes the row of `out` that `outputs` gives.
    """
    own_row, expert = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2).to(tl.int64)
    row, inside, start, stop = expert * rows + own_row, own_row < rows, 0, count
    if starts is not None:
        start, stop = tl.load(starts + expert).to(tl.int32), tl.load(starts + expert + 1).to(tl.int32)
    for first in range(start + tl.program_id(0) * TOKENS, stop, tl.num_programs(0) * TOKENS):
        place = first + tl.arange(0, TOKENS)
        source, target, is_token = place.to(tl.int64), place.to(tl.int64), place < stop
        if starts is not None:
            source, target = tl.load(inputs + place, is_token, 0), tl.load(outputs + place, is_token, 0)
        sums = tl.zeros([TOKENS, ROWS], tl.float32)
        for block in range(WIDTH // 32):
            given = tl.load(x + source[:, None] * WIDTH + block * 32 + tl.arange(0, 32), is_token[:, None], 0.0)
            weights = _widened(matrix, row, inside, block, WIDTH, FORM)
            left, right = given.to(NARROW), weights.to(NARROW)
            sums = tl.dot(left, right, sums, input_precision="ieee")
            if EXACT:
                sums = tl.dot((given - left.to(tl.float32)).to(NARROW), right, sums)
                sums = tl.dot(left, (weights - right.to(tl.float32)).to(NARROW), sums)
        if FORM.has_bias:
            sums += tl.load(matrix[3] + row, mask=inside, other=0.0)[None, :]
        tl.store(out + target[:, None] * rows + own_row[None, :], sums, mask=is_token[:, None] & inside[None, :])
