"""Decoding the formats of `backends.weight_quant`, a tile of sixteen rows at a time, with a row in each lane.

A matrix is an int64 record of sizes and addresses, so one compiled kernel serves every format and any mix of them.
Integer codes multiply activations that are rounded to 16 bits, with a step for each block. That is twice the
arithmetic of 8 bits, but a step is bound by memory, and 8 bits would show in every KL figure.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray
from torch import Tensor

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.codegen import (
    F32,
    I8,
    I16,
    I32,
    I64,
    ROUNDER,
    X86,
    broadcast,
    concatenate,
    constant,
    dot_int16,
    emit_prefetch,
    from_float16,
    loop,
    multiply_add,
    reduce_lanes,
    shuffle,
    split,
    switch,
    x86,
)
from kvtui.backends.cpu.simd import BFLOAT16, FLOAT16, FLOAT32, KINDS, LANES, NARROW, WIDE, read_row
from kvtui.backends.weight_quant import BLOCK, TILE, Packed

# A record's fields. A matrix without scales, offsets or a bias has 0 for their address. The table takes two fields.
CODING, ROWS, COLUMNS, GROUP, ZERO, CODES, SCALES, OFFSETS, BIAS, TABLE = range(10)
FIELDS = TABLE + 2
# The bits of each coding, in the order of their numbers.
CODINGS = {"4": 4, "5": 5, "6": 6, "8": 8, "table": 4, "float8_e4m3fn": 8, "bfloat16": 16, "float16": 16, "float32": 32}
INTEGER_CODINGS = 5
# From here on, a coding is this plus a kind of `simd`: floats as a checkpoint has them, row after row.
PLAIN_ROWS = len(CODINGS)
QUAD = 4  # tokens, queries or rows that share each load
# Words of a rounded block of activations: 32 levels, their step, and the sums of the block and of its halves.
ROUNDED, _STEP, _SUM = 20, 16, 17

_AHEAD = 3072  # bytes
_LINE = 4 * TILE  # bytes: one word of each row
_WORDS, _FLOATS = ir.VectorType(I32, TILE), ir.VectorType(F32, TILE)
_HALVES, _PAIRS, _BYTES = ir.VectorType(I16, TILE), ir.VectorType(I16, 2 * TILE), ir.VectorType(I8, 4 * TILE)


def _at(b: Any, address: Any, offset: Any, kind: Any) -> Any:
    return b.inttoptr(b.add(address, I64(offset) if isinstance(offset, int) else offset), kind.as_pointer())


def _read(b: Any, address: Any, offset: Any, kind: Any) -> Any:
    return b.load(_at(b, address, offset, kind), align=1)


def _spread(b: Any, address: Any, word: int, kind: Any = F32) -> Any:
    return broadcast(b, _read(b, address, 4 * word, kind), TILE)


def _look_up(b: Any, table: Any, quad: Any) -> Any:
    codes = b.bitcast(quad, _BYTES)
    if X86:
        return b.bitcast(x86(b, "pshuf.b", _BYTES, concatenate(b, [table] * 4), codes), _WORDS)
    parts = []
    for part in split(b, codes, 4):  # LLVM makes one `tbl` of each on Arm
        found = table.type(None)
        for lane in map(I32, range(16)):
            found = b.insert_element(found, b.extract_element(table, b.extract_element(part, lane)), lane)
        parts.append(found)
    return b.bitcast(concatenate(b, parts), _WORDS)


class _Block:
    """Thirty-two columns of a tile."""

    def __init__(self, b: Any, matrix: Any, coding: str, tile: Any, number: Any) -> None:
        self.b, self.matrix, self.coding, self.bits = b, matrix, coding, CODINGS[coding]
        self.is_integer, self.is_scaled = list(CODINGS).index(coding) < INTEGER_CODINGS, self.bits <= 8
        index = b.add(b.mul(tile, matrix.blocks), number)
        self.codes = b.add(matrix.fields[CODES], b.mul(index, I64(self.bits * _LINE)))
        for word in range(self.bits):
            emit_prefetch(b, _at(b, self.codes, _AHEAD + word * _LINE, I8), 1)
        group = b.add(b.mul(tile, matrix.groups), b.lshr(b.mul(number, matrix.groups_per_block), I64(32)))
        self._group_at = b.mul(group, I64(2 * TILE))

    def per_group(self, field: int, half: int) -> Any:
        """The scales or the offsets. Only where groups are 16 wide may `half` be 1."""
        address = self.b.add(self.matrix.fields[field], self._group_at)
        emit_prefetch(self.b, _at(self.b, address, _AHEAD // 4, I8), 1)
        return from_float16(self.b, _read(self.b, address, half * 2 * TILE, _HALVES))

    def _word(self, index: int) -> Any:
        return _read(self.b, self.codes, index * _LINE, _WORDS)

    def _plane(self, first: int, width: int, quad: int) -> Any:
        word, place = divmod(quad, 8 // width)
        moved = self.b.lshr(self._word(first + word), constant(_WORDS, place * width))
        return self.b.and_(moved, constant(_WORDS, 0x01010101 * (2**width - 1)))

    def quad(self, number: int) -> Any:
        """Four columns' codes, in the bytes of each lane."""
        if self.bits == 8:
            return self._word(number)
        b, codes = self.b, self._plane(0, 4, number)
        if self.bits > 4:
            return b.or_(codes, b.shl(self._plane(4, self.bits - 4, number), constant(_WORDS, 4)))
        return _look_up(b, self.matrix.table, codes) if self.coding == "table" else codes

    def levels(self, column: int) -> Any:
        """As floats, before `zero` is taken off."""
        b = self.b
        if self.coding == "float32":
            return b.bitcast(self._word(column), _FLOATS)
        if self.coding == "bfloat16":
            word = self._word(column // 2)
            return b.bitcast(
                b.and_(word, constant(_WORDS, -65536)) if column % 2 else b.shl(word, constant(_WORDS, 16)), _FLOATS
            )
        if self.is_integer:
            moved = b.lshr(self.quad(column // 4), constant(_WORDS, column % 4 * 8))
            return b.sitofp(b.and_(moved, constant(_WORDS, 255)), _FLOATS)
        if self.coding == "float16":
            pairs, second = b.bitcast(self._word(column // 2), _PAIRS), column % 2
        else:
            on_top = b.shl(b.bitcast(self._word(column // 4), _PAIRS), constant(_PAIRS, 0 if column % 2 else 8))
            pairs, second = (
                b.and_(b.ashr(on_top, constant(_PAIRS, 1)), constant(_PAIRS, 0xBF80 - 65536)),
                column // 2 % 2,
            )
        return from_float16(b, shuffle(b, pairs, pairs, range(second, 2 * TILE, 2)))

    def pair(self, number: int, in_place: bool) -> tuple[Any, int]:
        """Two columns' codes as int16, and by how many bits they are too large, if they may stay `in_place`."""
        b, (quad, odd) = self.b, divmod(number, 2)
        if self.coding == "4":
            codes, at, width = self._word(quad // 2), quad % 2 * 4 + odd * 8, 4
        else:
            codes, at, width = self.quad(quad), odd * 8, 8
        left = at if in_place and at + width < 16 else 0
        moved = b.lshr(b.bitcast(codes, _PAIRS), constant(_PAIRS, at - left))
        return b.and_(moved, constant(_PAIRS, 2**width - 1 << left)), left


def _integer_dot(b: Any, pairs: list[tuple[Any, int]], half: int, rounded: Any) -> Any:
    """Of sixteen columns. It is exact, wherever the codes were left."""
    by_shift: dict[int, list[tuple[Any, Any]]] = {}
    for number in range(8 * half, 8 * half + 8):
        levels, shift = pairs[number]
        by_shift.setdefault(shift, []).append((levels, _spread(b, rounded, number, I32)))
    return reduce(b.add, (b.ashr(dot_int16(b, each), constant(_WORDS, shift)) for shift, each in by_shift.items()))


def _float_dot(b: Any, levels: list[Any], x: Any) -> Any:
    sums = [b.fmul(levels[column], _spread(b, x, column)) for column in range(4)]
    for column in range(4, BLOCK):
        sums[column % 4] = multiply_add(b, levels[column], _spread(b, x, column), sums[column % 4])
    return b.fadd(b.fadd(*sums[:2]), b.fadd(*sums[2:]))


class _Matrix:
    def __init__(self, b: Any, record: Any) -> None:
        self.b, self.fields = b, [_read(b, record, 8 * field, I64) for field in range(TABLE)]
        self.table = _read(b, record, 8 * TABLE, ir.VectorType(I8, 16))
        columns, group = (b.trunc(self.fields[field], I32) for field in (COLUMNS, GROUP))
        self.blocks, self.groups = b.udiv(self.fields[COLUMNS], I64(BLOCK)), b.zext(b.udiv(columns, group), I64)
        self.groups_per_block = b.add(b.udiv(I64(BLOCK << 32), self.fields[GROUP]), I64(1))  # times 2^32
        self.has_halves = b.icmp_signed("<", group, I32(BLOCK))
        self.has_offsets = b.icmp_unsigned("!=", self.fields[OFFSETS], I64(0))
        self.minus_zero = broadcast(b, b.sitofp(b.neg(self.fields[ZERO]), F32), TILE)

    def for_blocks(self, tile: Any, start: Any, stop: Any, body: Callable[[_Block, Any], None]) -> None:
        """A loop for each coding, of which the matrix's own runs. There is at least one block."""
        b = self.b
        before, after = b.block, b.append_basic_block()
        choice = b.switch(self.fields[CODING], after)
        for index, coding in enumerate(CODINGS):
            choice.add_case(I64(index), again := b.append_basic_block())
            b.position_at_end(again)
            number = b.phi(I64)
            number.add_incoming(start, before)
            body(_Block(b, self, coding, tile, number), number)
            number.add_incoming(following := b.add(number, I64(1)), b.block)
            b.cbranch(b.icmp_signed("<", following, stop), again, after)
        b.position_at_end(after)


def _on_integers(emit: Callable[..., None]) -> Any:
    """Make a numba intrinsic of `emit(b, *arguments)`, called with one tuple of sizes and addresses."""

    def typer(_: Any, given: Any) -> Any:
        def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
            values = zip(jit.unpack_tuple(b, arguments[0]), given, strict=True)
            emit(b, *(context.cast(b, value, kind, types.int64) for value, kind in values))
            return context.get_dummy_value()

        return types.none(given), generate

    return intrinsic(typer)


@_on_integers
def round_block(b: Any, x: Any, rounded: Any) -> None:
    """Thirty-two floats as `multiply_tile` reads them. A nan or an infinity among them spoils the step."""
    floats, ints = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
    values = _read(b, x, 0, floats)
    sizes = b.and_(b.bitcast(values, ints), constant(ints, 0x7FFFFFFF))
    peak = b.bitcast(reduce_lanes(b, sizes, lambda p, q: b.select(b.icmp_signed(">", p, q), p, q)), F32)
    step = b.fmul(b.fadd(peak, F32(2.0**-100)), F32(1 / 32767))
    carrier = constant(floats, ROUNDER)
    moved = multiply_add(b, values, broadcast(b, b.fdiv(F32(1), step), BLOCK), carrier)
    levels = b.trunc(b.bitcast(moved, ints), _PAIRS)
    order = [quad + column for quad in range(0, BLOCK, 4) for column in (0, 2, 1, 3)]  # a word's even and odd bytes
    b.store(shuffle(b, levels, levels, order), _at(b, rounded, 0, _PAIRS), align=1)
    halves = [b.fmul(reduce_lanes(b, half, b.fadd), step) for half in split(b, b.fsub(moved, carrier), 2)]
    for word, value in enumerate([step, b.fadd(*halves), *halves], _STEP):
        b.store(value, _at(b, rounded, 4 * word, F32))


def _add_block(block: _Block, is_alone: bool, for_tokens: Callable[[Callable[..., None]], None]) -> None:
    """Decode a block once. `for_tokens` calls back with each token's floats, its rounded block, and its sums."""
    b, matrix = block.b, block.matrix

    def add(total: Any, first: Any, second: Any) -> None:
        b.store(multiply_add(b, first, second, b.load(total, align=4)), total, align=4)

    if not block.is_integer:
        levels = [block.levels(column) for column in range(BLOCK)]
        scale = block.per_group(SCALES, 0) if block.is_scaled else constant(_FLOATS, 1)
        for_tokens(lambda x, _, total: add(total, _float_dot(b, levels, x), scale))
        return
    pairs = [block.pair(number, in_place=is_alone) for number in range(BLOCK // 2)]

    def add_groups(has_halves: bool, has_offsets: bool) -> None:
        scales = [block.per_group(SCALES, half) for half in range(1 + has_halves)]
        offsets = [block.per_group(OFFSETS, half) for half in range(len(scales) * has_offsets)]

        def add_token(_: Any, rounded: Any, total: Any) -> None:
            dots = [_integer_dot(b, pairs, half, rounded) for half in (0, 1)]
            for half, dot in enumerate(dots if has_halves else [b.add(*dots)]):
                x_sum = _spread(b, rounded, _SUM + has_halves + half)
                product = b.fmul(b.sitofp(dot, _FLOATS), _spread(b, rounded, _STEP))
                add(total, multiply_add(b, matrix.minus_zero, x_sum, product), scales[half])
                if has_offsets:
                    add(total, x_sum, offsets[half])

        for_tokens(add_token)

    with b.if_else(matrix.has_halves) as by_halves:
        for branch, has_halves in zip(by_halves, (True, False), strict=True):
            with branch, b.if_else(matrix.has_offsets) as by_offsets:
                for inner, has_offsets in zip(by_offsets, (True, False), strict=True):
                    with inner:
                        add_groups(has_halves, has_offsets)


@_on_integers
def multiply_tile(b: Any, record: Any, tile: Any, x: Any, rounded: Any, tokens: Any, out: Any) -> None:
    """out [tokens, TILE]. Integer codes read `rounded`, and floats `x`. One token keeps its sums in a register."""
    matrix = _Matrix(b, record)

    def inputs(block: Any) -> tuple[Any, Any]:
        return b.add(x, b.mul(block, I64(4 * BLOCK))), b.add(rounded, b.mul(block, I64(4 * ROUNDED)))

    def each_token(number: Any, add: Callable[..., None]) -> None:
        with loop(b, tokens) as token:
            add(*inputs(b.add(number, b.mul(token, matrix.blocks))), _at(b, out, b.mul(token, I64(_LINE)), _FLOATS))

    with b.goto_entry_block():
        total = b.alloca(_FLOATS)
    with b.if_else(b.icmp_signed("==", tokens, I64(1))) as (alone, together):
        with alone:
            b.store(constant(_FLOATS, 0), total)
            matrix.for_blocks(
                tile,
                I64(0),
                matrix.blocks,
                lambda block, at: _add_block(block, True, lambda add: add(*inputs(at), total)),
            )
            b.store(b.load(total), _at(b, out, 0, _FLOATS), align=1)
        with together:
            with loop(b, tokens) as token:
                b.store(constant(_FLOATS, 0), _at(b, out, b.mul(token, I64(_LINE)), _FLOATS), align=1)
            matrix.for_blocks(
                tile, I64(0), matrix.blocks, lambda block, at: _add_block(block, False, partial(each_token, at))
            )


def _four_totals(b: Any, vectors: list[Any]) -> Any:
    while vectors[0].type.count > QUAD:
        vectors = [b.fadd(*split(b, each, 2)) for each in vectors]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.fadd(*(shuffle(b, *pair, range(odd, 8, 2)) for odd in (0, 1))) for pair in pairs]
    return vectors[0]


@_on_integers
def multiply_rows(
    b: Any, kind: Any, weights: Any, last: Any, dim: Any, x: Any, tokens: Any, ahead: Any, pace: Any, out: Any
) -> None:
    """Four plain rows, of which none lies past the address `last`, times up to four tokens, into out [tokens, TILE].

    Each product has one vector of sums, so it is the same for any number of tokens. Meanwhile it prefetches from
    `ahead` on: with a `pace` of a cache line, as many bytes as it reads.
    """
    floats = ir.VectorType(F32, LANES if X86 == "avx512" else NARROW)

    def emit(kind: int, count: int) -> None:
        size, starts = 4 if kind == FLOAT32 else 2, [weights]
        for _ in range(QUAD - 1):
            following = b.add(starts[-1], b.mul(dim, I64(size)))
            starts.append(b.select(b.icmp_unsigned("<", following, last), following, last))
        with b.goto_entry_block():
            sums, coming = [[b.alloca(floats) for _ in starts] for _ in range(count)], b.alloca(I64)
        b.store(ahead, coming)
        for total in (total for each in sums for total in each):
            b.store(constant(floats, 0), total)
        at_once = QUAD if X86 == "avx512" or count <= 2 else 2  # rows, so that the sums stay in registers
        if count == 1 and X86 == "avx512":  # memory is the limit, and it serves one stream best
            at_once = 1
        for rows in (range(first, first + at_once) for first in range(0, QUAD, at_once)):
            with loop(b, dim, BLOCK) as left:
                for _ in range(at_once * size // 2):
                    emit_prefetch(b, _at(b, b.load(coming), 0, I8), 1)
                    b.store(b.add(b.load(coming), pace), coming)
                for column in (b.add(left, I64(each)) for each in range(0, BLOCK, floats.count)):
                    read = {
                        row: read_row(b, floats.count, kind, _at(b, starts[row], 0, I8), column, dim) for row in rows
                    }
                    for token, totals in enumerate(sums):
                        given = _read(b, x, b.shl(b.add(column, b.mul(dim, I64(token))), I64(2)), floats)
                        for row in rows:
                            b.store(multiply_add(b, read[row], given, b.load(totals[row])), totals[row])
        for token, totals in enumerate(sums):
            four = _four_totals(b, [b.load(total) for total in totals])
            b.store(four, _at(b, out, token * _LINE, four.type), align=1)

    shapes = [(each, count) for each in (FLOAT32, BFLOAT16, FLOAT16) for count in range(1, QUAD + 1)]
    switch(
        b,
        b.add(b.mul(kind, I64(QUAD)), tokens),
        {each * QUAD + count: partial(emit, each, count) for each, count in shapes},
    )


@_on_integers
def widen_tile(b: Any, record: Any, tile: Any, start: Any, stop: Any, panel: Any) -> None:
    """The weights of some blocks, as sixteen lanes of a float32 panel [columns, WIDE]."""
    matrix = _Matrix(b, record)
    with b.goto_entry_block():
        scale, offset = b.alloca(_FLOATS), b.alloca(_FLOATS)

    def widen_block(block: _Block, number: Any) -> None:
        def read_group(half: int) -> None:
            b.store(block.per_group(SCALES, half), scale)
            b.store(b.fmul(b.load(scale), matrix.minus_zero), offset)
            with b.if_then(matrix.has_offsets):
                b.store(b.fadd(b.load(offset), block.per_group(OFFSETS, half)), offset)

        target = b.add(panel, b.mul(b.sub(number, start), I64(4 * BLOCK * WIDE)))
        for column in range(BLOCK):
            if block.is_scaled and column == 0:
                read_group(0)
            elif block.is_scaled and column == BLOCK // 2:
                with b.if_then(matrix.has_halves):
                    read_group(1)
            levels = block.levels(column)
            weights = multiply_add(b, levels, b.load(scale), b.load(offset)) if block.is_scaled else levels
            b.store(weights, _at(b, target, 4 * column * WIDE, _FLOATS), align=1)

    matrix.for_blocks(tile, start, stop, widen_block)


def _address(part: Tensor | None) -> int:
    assert part is None or (part.is_cpu and part.is_contiguous())
    return 0 if part is None else part.data_ptr()


def record(weight: Packed | Tensor, bias: Tensor | None = None) -> ndarray:
    """int64 [FIELDS]. It holds bare addresses, so its owner must keep the weights and the float32 bias alive."""
    fields = np.zeros(FIELDS, np.int64)
    fields[[ROWS, COLUMNS, BIAS]] = *weight.shape, _address(bias)
    if isinstance(weight, Tensor):
        fields[[CODING, CODES]] = PLAIN_ROWS + KINDS[weight.dtype], _address(weight)
        return fields
    form = weight.format
    name = "table" if form.table else str(form.floats or form.bits).removeprefix("torch.")
    fields[[CODING, GROUP]] = list(CODINGS).index(name), form.group or weight.shape[1]
    fields[[CODES, SCALES, OFFSETS]] = (*map(_address, (weight.codes, weight.scales, weight.offsets)),)
    fields[ZERO] = 128 if form.table else form.zero  # the kernels read levels as unsigned bytes
    if form.table:
        fields[TABLE:] = (np.array(form.table) + 128).astype(np.uint8).view(np.int64)
    return fields
