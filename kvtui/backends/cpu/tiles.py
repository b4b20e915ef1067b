"""One tile of `backends.weights` in LLVM IR, with a row in each lane: its product with a token, and its floats.

A matrix is an int64 record of sizes and addresses, so one compiled kernel serves every format and any mix of them.
Integer codes multiply activations that are rounded to 16 bits, with a step for each block. That is twice the
arithmetic of 8 bits, but a step is bound by memory, and 8 bits would show in every KL figure.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.simd import _CONVERTS_FLOAT16, STRIP, _from_float16
from kvtui.backends.cpu.simd import _broadcast as broadcast
from kvtui.backends.cpu.simd import _call as call
from kvtui.backends.cpu.simd import _fma as multiply_add
from kvtui.backends.cpu.simd import _shuffle as shuffle
from kvtui.backends.weight_quant import BLOCK, TILE

# A record's fields. A matrix without scales, offsets or a bias has 0 for their address. The table takes two fields.
CODING, ROWS, COLUMNS, GROUP, ZERO, CODES, SCALES, OFFSETS, BIAS, TABLE = range(10)
FIELDS = TABLE + 2
# The bits of each coding, in the order of their numbers.
CODINGS = {"4": 4, "5": 5, "6": 6, "8": 8, "table": 4, "float8_e4m3fn": 8, "bfloat16": 16, "float16": 16, "float32": 32}
INTEGER_CODINGS = 5
# Words of a rounded block of activations: 32 levels, their step, and the sums of the block and of its halves.
ROUNDED, _STEP, _SUM = 20, 16, 17

_AHEAD = 3072  # bytes
_LINE = 4 * TILE  # bytes: one word of each row
_I8, _I16, _I32, _I64, _F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
_WORDS, _FLOATS = ir.VectorType(_I32, TILE), ir.VectorType(_F32, TILE)
_HALVES, _PAIRS, _BYTES = ir.VectorType(_I16, TILE), ir.VectorType(_I16, 2 * TILE), ir.VectorType(_I8, 4 * TILE)
_X86 = "avx512" if "+avx512bw" in jit.FEATURES else "avx2" if "+avx2" in jit.FEATURES else None


def from_float16(b: Any, raw: Any) -> Any:
    if _CONVERTS_FLOAT16:
        return b.fpext(b.bitcast(raw, ir.VectorType(ir.HalfType(), TILE)), _FLOATS)
    return _joined(b, [_from_float16(b, part) for part in _cut(b, raw, 2)])


def _all(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def _at(b: Any, address: Any, offset: Any, kind: Any) -> Any:
    return b.inttoptr(b.add(address, _I64(offset) if isinstance(offset, int) else offset), kind.as_pointer())


def _read(b: Any, address: Any, offset: Any, kind: Any) -> Any:
    return b.load(_at(b, address, offset, kind), align=1)


def _spread(b: Any, address: Any, word: int, kind: Any = _F32) -> Any:
    return broadcast(b, _read(b, address, 4 * word, kind), TILE)


def _prefetch(b: Any, address: Any, offset: int) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), _at(b, address, offset, _I8), _I32(0), _I32(3), _I32(1))


def _cut(b: Any, vector: Any, parts: int) -> list[Any]:
    size = vector.type.count // parts
    return [shuffle(b, vector, vector, range(part * size, (part + 1) * size)) for part in range(parts)]


def _joined(b: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [shuffle(b, p, q, range(2 * p.type.count)) for p, q in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _across(b: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while vector.type.count > 1:
        vector = combine(*_cut(b, vector, 2))
    return b.extract_element(vector, _I32(0))


def _x86(b: Any, name: str, result: Any, *operands: Any) -> Any:
    """An instruction on a whole line, which AVX2 does in two halves."""
    if _X86 == "avx512":
        return call(b, f"llvm.x86.avx512.{name.replace('pmadd.wd', 'pmaddw.d')}.512", result, *operands)
    half = ir.VectorType(result.element, result.count // 2)
    pairs = zip(*(_cut(b, operand, 2) for operand in operands), strict=True)
    return _joined(b, [call(b, f"llvm.x86.avx2.{name}", half, *pair) for pair in pairs])


def _look_up(b: Any, table: Any, quad: Any) -> Any:
    codes = b.bitcast(quad, _BYTES)
    if _X86:
        return b.bitcast(_x86(b, "pshuf.b", _BYTES, _joined(b, [table] * 4), codes), _WORDS)
    parts = []
    for part in _cut(b, codes, 4):  # LLVM makes one `tbl` of each on Arm
        found = table.type(None)
        for lane in map(_I32, range(16)):
            found = b.insert_element(found, b.extract_element(table, b.extract_element(part, lane)), lane)
        parts.append(found)
    return b.bitcast(_joined(b, parts), _WORDS)


def _dot(b: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """Each row's sum of products, of words that hold two int16."""
    wide, total = ir.VectorType(_I32, 2 * TILE), None
    for pair in pairs:
        shorts = [b.bitcast(each, _PAIRS) for each in pair]
        product = _x86(b, "pmadd.wd", _WORDS, *shorts) if _X86 else b.mul(*(b.sext(each, wide) for each in shorts))
        total = product if total is None else b.add(total, product)
    return total if _X86 else b.add(*(shuffle(b, total, total, range(odd, 2 * TILE, 2)) for odd in (0, 1)))


class _Block:
    """Thirty-two columns of a tile."""

    def __init__(self, b: Any, matrix: Any, coding: str, tile: Any, number: Any) -> None:
        self.b, self.matrix, self.coding, self.bits = b, matrix, coding, CODINGS[coding]
        self.is_integer, self.is_scaled = list(CODINGS).index(coding) < INTEGER_CODINGS, self.bits <= 8
        index = b.add(b.mul(tile, matrix.blocks), number)
        self.codes = b.add(matrix.fields[CODES], b.mul(index, _I64(self.bits * _LINE)))
        for word in range(self.bits):
            _prefetch(b, self.codes, _AHEAD + word * _LINE)
        group = b.add(b.mul(tile, matrix.groups), b.lshr(b.mul(number, matrix.groups_per_block), _I64(32)))
        self._group_at = b.mul(group, _I64(2 * TILE))

    def per_group(self, field: int, half: int) -> Any:
        """The scales or the offsets. Only where groups are 16 wide may `half` be 1."""
        address = self.b.add(self.matrix.fields[field], self._group_at)
        _prefetch(self.b, address, _AHEAD // 4)
        return from_float16(self.b, _read(self.b, address, half * 2 * TILE, _HALVES))

    def _word(self, index: int) -> Any:
        return _read(self.b, self.codes, index * _LINE, _WORDS)

    def _plane(self, first: int, width: int, quad: int) -> Any:
        word, place = divmod(quad, 8 // width)
        moved = self.b.lshr(self._word(first + word), _all(_WORDS, place * width))
        return self.b.and_(moved, _all(_WORDS, 0x01010101 * (2**width - 1)))

    def quad(self, number: int) -> Any:
        """Four columns' codes, in the bytes of each lane."""
        if self.bits == 8:
            return self._word(number)
        b, codes = self.b, self._plane(0, 4, number)
        if self.bits > 4:
            return b.or_(codes, b.shl(self._plane(4, self.bits - 4, number), _all(_WORDS, 4)))
        return _look_up(b, self.matrix.table, codes) if self.coding == "table" else codes

    def levels(self, column: int) -> Any:
        """As floats, before `zero` is taken off."""
        b = self.b
        if self.coding == "float32":
            return b.bitcast(self._word(column), _FLOATS)
        if self.coding == "bfloat16":
            word = self._word(column // 2)
            return b.bitcast(
                b.and_(word, _all(_WORDS, -65536)) if column % 2 else b.shl(word, _all(_WORDS, 16)), _FLOATS
            )
        if self.is_integer:
            moved = b.lshr(self.quad(column // 4), _all(_WORDS, column % 4 * 8))
            return b.sitofp(b.and_(moved, _all(_WORDS, 255)), _FLOATS)
        if self.coding == "float16":
            pairs, second = b.bitcast(self._word(column // 2), _PAIRS), column % 2
        else:
            on_top = b.shl(b.bitcast(self._word(column // 4), _PAIRS), _all(_PAIRS, 0 if column % 2 else 8))
            pairs, second = b.and_(b.ashr(on_top, _all(_PAIRS, 1)), _all(_PAIRS, 0xBF80 - 65536)), column // 2 % 2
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
            levels = b.lshr(codes, _all(_PAIRS, at)) if is_top else b.and_(codes, _all(_PAIRS, 2**width - 1 << at))
            by_shift.setdefault(0 if is_top else at, []).append((levels, _spread(b, rounded, pair, _I32)))
        return reduce(b.add, (b.ashr(_dot(b, pairs), _all(_WORDS, shift)) for shift, pairs in by_shift.items()))

    def float_dot(self, x: Any) -> Any:
        b = self.b
        sums = [b.fmul(self.levels(column), _spread(b, x, column)) for column in range(4)]
        for column in range(4, BLOCK):
            sums[column % 4] = multiply_add(b, self.levels(column), _spread(b, x, column), sums[column % 4])
        return b.fadd(b.fadd(*sums[:2]), b.fadd(*sums[2:]))


class _Matrix:
    def __init__(self, b: Any, record: Any) -> None:
        self.b, self.fields = b, [_read(b, record, 8 * field, _I64) for field in range(TABLE)]
        self.table = _read(b, record, 8 * TABLE, ir.VectorType(_I8, 16))
        columns, group = (b.trunc(self.fields[field], _I32) for field in (COLUMNS, GROUP))
        self.blocks, self.groups = b.udiv(self.fields[COLUMNS], _I64(BLOCK)), b.zext(b.udiv(columns, group), _I64)
        self.groups_per_block = b.add(b.udiv(_I64(BLOCK << 32), self.fields[GROUP]), _I64(1))  # times 2^32
        self.has_halves = b.icmp_signed("<", group, _I32(BLOCK))
        self.has_offsets = b.icmp_unsigned("!=", self.fields[OFFSETS], _I64(0))
        self.minus_zero = broadcast(b, b.sitofp(b.neg(self.fields[ZERO]), _F32), TILE)

    def for_blocks(self, tile: Any, start: Any, stop: Any, body: Callable[[_Block, Any], None]) -> None:
        """A loop for each coding, of which the matrix's own runs. There is at least one block."""
        b = self.b
        before, after = b.block, b.append_basic_block()
        choice = b.switch(self.fields[CODING], after)
        for index, coding in enumerate(CODINGS):
            choice.add_case(_I64(index), loop := b.append_basic_block())
            b.position_at_end(loop)
            number = b.phi(_I64)
            number.add_incoming(start, before)
            body(_Block(b, self, coding, tile, number), number)
            number.add_incoming(following := b.add(number, _I64(1)), b.block)
            b.cbranch(b.icmp_signed("<", following, stop), loop, after)
        b.position_at_end(after)


def _on_integers(emit: Callable[..., None]) -> Any:
    """Make a numba intrinsic of `emit(builder, *arguments)`, called with one tuple of sizes and addresses."""

    def typer(_: Any, given: Any) -> Any:
        def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
            values = zip(jit.unpack_tuple(b, arguments[0]), given, strict=True)
            emit(b, *(context.cast(b, value, kind, types.int64) for value, kind in values))
            return context.get_dummy_value()

        return types.none(given), generate

    return intrinsic(typer)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    return types.voidptr(address), lambda context, b, signature, given: b.inttoptr(given[0], _I8.as_pointer())


@_on_integers
def round_block(b: Any, x: Any, rounded: Any) -> None:
    """Thirty-two floats as `multiply_tile` reads them. A nan or an infinity among them spoils the step."""
    floats, ints = ir.VectorType(_F32, BLOCK), ir.VectorType(_I32, BLOCK)
    values = _read(b, x, 0, floats)
    sizes = b.and_(b.bitcast(values, ints), _all(ints, 0x7FFFFFFF))
    peak = b.bitcast(_across(b, sizes, lambda p, q: b.select(b.icmp_signed(">", p, q), p, q)), _F32)
    step = b.fmul(b.fadd(peak, _F32(2.0**-100)), _F32(1 / 32767))
    # The last bit of this sum is worth 1, so the addition rounds, and leaves the level in the low bits.
    carrier = _all(floats, 1.5 * 2**23)
    moved = multiply_add(b, values, broadcast(b, b.fdiv(_F32(1), step), BLOCK), carrier)
    levels = b.trunc(b.bitcast(moved, ints), _PAIRS)
    order = [quad + column for quad in range(0, BLOCK, 4) for column in (0, 2, 1, 3)]  # a word's even and odd bytes
    b.store(shuffle(b, levels, levels, order), _at(b, rounded, 0, _PAIRS), align=1)
    halves = [b.fmul(_across(b, half, b.fadd), step) for half in _cut(b, b.fsub(moved, carrier), 2)]
    for word, value in enumerate([step, b.fadd(*halves), *halves], _STEP):
        b.store(value, _at(b, rounded, 4 * word, _F32))


@_on_integers
def multiply_tile(b: Any, record: Any, tile: Any, x: Any, rounded: Any, out: Any) -> None:
    """One token's sixteen products. Integer codes read `rounded`, and floats `x`."""
    matrix = _Matrix(b, record)
    with b.goto_entry_block():
        total = b.alloca(_FLOATS)
    b.store(_all(_FLOATS, 0), total)

    def add(first: Any, second: Any) -> None:
        b.store(multiply_add(b, first, second, b.load(total)), total)

    def add_block(block: _Block, number: Any) -> None:
        if not block.is_integer:
            dot = block.float_dot(b.add(x, b.mul(number, _I64(4 * BLOCK))))
            add(dot, block.per_group(SCALES, 0) if block.is_scaled else _all(_FLOATS, 1))
            return
        mine = b.add(rounded, b.mul(number, _I64(4 * ROUNDED)))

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

    matrix.for_blocks(tile, _I64(0), matrix.blocks, add_block)
    b.store(b.load(total), _at(b, out, 0, _FLOATS), align=1)


@_on_integers
def widen_tile(b: Any, record: Any, tile: Any, start: Any, stop: Any, panel: Any) -> None:
    """The weights of some blocks, as sixteen lanes of a float32 panel [columns, STRIP]."""
    matrix = _Matrix(b, record)
    with b.goto_entry_block():
        scale, offset = b.alloca(_FLOATS), b.alloca(_FLOATS)

    def widen_block(block: _Block, number: Any) -> None:
        def read_group(half: int) -> None:
            b.store(block.per_group(SCALES, half), scale)
            b.store(b.fmul(b.load(scale), matrix.minus_zero), offset)
            with b.if_then(matrix.has_offsets):
                b.store(b.fadd(b.load(offset), block.per_group(OFFSETS, half)), offset)

        target = b.add(panel, b.mul(b.sub(number, start), _I64(4 * BLOCK * STRIP)))
        for column in range(BLOCK):
            if block.is_scaled and column == 0:
                read_group(0)
            elif block.is_scaled and column == BLOCK // 2:
                with b.if_then(matrix.has_halves):
                    read_group(1)
            levels = block.levels(column)
            weights = multiply_add(b, levels, b.load(scale), b.load(offset)) if block.is_scaled else levels
            b.store(weights, _at(b, target, 4 * column * STRIP, _FLOATS), align=1)

    matrix.for_blocks(tile, start, stop, widen_block)
