"""Decoding the formats of `backends.weight_quant`, a tile of sixteen rows at a time, with a row in each lane.

A matrix is an int64 record of sizes and addresses, so one compiled kernel serves every format and any mix of them.
Integer codes multiply activations that are rounded to 16 bits, with a step for each block. That is twice the
arithmetic of 8 bits, but a step is bound by memory, and 8 bits would show in every KL figure.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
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
    multiply_add,
    reduce_lanes,
    shuffle,
    split,
    x86,
)
from kvtui.backends.cpu.simd import WIDE
from kvtui.backends.weight_quant import BLOCK, TILE, Packed

# A record's fields. A matrix without scales, offsets or a bias has 0 for their address. The table takes two fields.
CODING, ROWS, COLUMNS, GROUP, ZERO, CODES, SCALES, OFFSETS, BIAS, TABLE = range(10)
FIELDS = TABLE + 2
# The bits of each coding, in the order of their numbers.
CODINGS = {"4": 4, "5": 5, "6": 6, "8": 8, "table": 4, "float8_e4m3fn": 8, "bfloat16": 16, "float16": 16, "float32": 32}
INTEGER_CODINGS = 5
# Two more codings: 16-bit weights as a checkpoint has them, row after row.
BFLOAT16_ROWS, FLOAT16_ROWS = len(CODINGS), len(CODINGS) + 1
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

    def integer_dot(self, half: int, rounded: Any) -> Any:
        """Of sixteen columns. Four-bit codes are masked where they lie, and their sums are shifted instead."""
        b = self.b
        by_shift: dict[int, list[tuple[Any, Any]]] = {}
        for pair in range(8 * half, 8 * half + 8):
            quad, odd = divmod(pair, 2)
            if self.coding == "4":
                codes, at, width = self._word(quad // 2), quad % 2 * 4 + odd * 8, 4
            else:
                codes, at, width = self.quad(quad), odd * 8, 8
            codes, is_top = b.bitcast(codes, _PAIRS), at + width == 16
            levels = (
                b.lshr(codes, constant(_PAIRS, at)) if is_top else b.and_(codes, constant(_PAIRS, 2**width - 1 << at))
            )
            by_shift.setdefault(0 if is_top else at, []).append((levels, _spread(b, rounded, pair, I32)))
        return reduce(
            b.add, (b.ashr(dot_int16(b, pairs), constant(_WORDS, shift)) for shift, pairs in by_shift.items())
        )

    def float_dot(self, x: Any) -> Any:
        b = self.b
        sums = [b.fmul(self.levels(column), _spread(b, x, column)) for column in range(4)]
        for column in range(4, BLOCK):
            sums[column % 4] = multiply_add(b, self.levels(column), _spread(b, x, column), sums[column % 4])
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
            choice.add_case(I64(index), loop := b.append_basic_block())
            b.position_at_end(loop)
            number = b.phi(I64)
            number.add_incoming(start, before)
            body(_Block(b, self, coding, tile, number), number)
            number.add_incoming(following := b.add(number, I64(1)), b.block)
            b.cbranch(b.icmp_signed("<", following, stop), loop, after)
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


@_on_integers
def multiply_tile(b: Any, record: Any, tile: Any, x: Any, rounded: Any, out: Any) -> None:
    """One token's sixteen products. Integer codes read `rounded`, and floats `x`."""
    matrix = _Matrix(b, record)
    with b.goto_entry_block():
        total = b.alloca(_FLOATS)
    b.store(constant(_FLOATS, 0), total)

    def add(first: Any, second: Any) -> None:
        b.store(multiply_add(b, first, second, b.load(total)), total)

    def add_block(block: _Block, number: Any) -> None:
        if not block.is_integer:
            dot = block.float_dot(b.add(x, b.mul(number, I64(4 * BLOCK))))
            add(dot, block.per_group(SCALES, 0) if block.is_scaled else constant(_FLOATS, 1))
            return
        mine = b.add(rounded, b.mul(number, I64(4 * ROUNDED)))

        def add_group(dot: Any, half: int, sum_at: int) -> None:
            x_sum, product = _spread(b, mine, sum_at), b.fmul(b.sitofp(dot, _FLOATS), _spread(b, mine, _STEP))
            add(multiply_add(b, matrix.minus_zero, x_sum, product), block.per_group(SCALES, half))
            with b.if_then(matrix.has_offsets):
                add(x_sum, block.per_group(OFFSETS, half))

        dots = [block.integer_dot(half, mine) for half in (0, 1)]
        with b.if_else(matrix.has_halves) as (apart, together):
            with apart:
                for half, dot in enumerate(dots):
                    add_group(dot, half, _SUM + 1 + half)
            with together:
                add_group(b.add(*dots), 0, _SUM)

    matrix.for_blocks(tile, I64(0), matrix.blocks, add_block)
    b.store(b.load(total), _at(b, out, 0, _FLOATS), align=1)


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
        coding = {torch.bfloat16: BFLOAT16_ROWS, torch.float16: FLOAT16_ROWS}[weight.dtype]
        fields[[CODING, CODES]] = coding, _address(weight)
        return fields
    form = weight.format
    name = "table" if form.table else str(form.floats or form.bits).removeprefix("torch.")
    fields[[CODING, GROUP]] = list(CODINGS).index(name), form.group or weight.shape[1]
    fields[[CODES, SCALES, OFFSETS]] = (*map(_address, (weight.codes, weight.scales, weight.offsets)),)
    fields[ZERO] = 128 if form.table else form.zero  # the kernels read levels as unsigned bytes
    if form.table:
        fields[TABLE:] = (np.array(form.table) + 128).astype(np.uint8).view(np.int64)
    return fields
