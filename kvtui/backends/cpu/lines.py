"""Vectors of sixteen floats, a cache line, for the tasks of `team`. They are read through pointers, which add as in C.

`fma`, `exp`, `maximum` and `minimum` of `simd` take them too.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.simd import _LIKE_FIRST, _broadcast, _call, _fma, _instruction, _shuffle
from kvtui.backends.cpu.tiles import _X86, _across, _cut, _joined, from_float16

WIDE = 16
LINE = 64  # bytes
WORDS = 8  # lines of codes whose products an int16 can sum
SCRATCH = 512  # floats
# How a row is stored. The last two are those of `backends.packing`.
FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 = range(5)

_CARRIER = 1.5 * 2**23  # its last bit is worth 1, so adding it leaves the nearest integer in the low bits
_EXP2 = 0.00956052, 0.05591712, 0.24024982, 0.69312196, 0.99999919  # fitted to 2**x from -0.5 to 0.5
_I8, _I16, _I32, _I64, _F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
_FLOATS, _INTS, _HALVES, _BYTES = (ir.VectorType(element, WIDE) for element in (_F32, _I32, _I16, _I8))


class Line(types.Type):
    def __init__(self) -> None:
        super().__init__("line")


@register_model(Line)
class _LineModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Line) -> None:
        super().__init__(manager, kind, _FLOATS)


line = Line()


def _all(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def _read(b: Any, pointer: Any, offset: Any, kind: Any) -> Any:
    at = b.gep(pointer, [_I64(offset) if isinstance(offset, int) else offset])
    return b.load(b.bitcast(at, kind.as_pointer()), align=1)


def _larger(b: Any, first: Any, second: Any) -> Any:
    return b.select(b.fcmp_ordered(">", first, second), first, second)


@_instruction(_LIKE_FIRST)
def _advance(context: Any, b: Any, given: Any, pointer: Any, count: Any) -> Any:
    return b.gep(pointer, [context.cast(b, count, given[1], types.int64)])


def _is_step(pointer: Any, count: Any) -> bool:
    return isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)


overload(operator.add)(lambda a, b: (lambda a, b: _advance(a, b)) if _is_step(a, b) else None)


@_instruction(types.int64)
def address(context: Any, b: Any, given: Any, pointer: Any) -> Any:
    """0 for an operand that was None."""
    return b.ptrtoint(pointer, _I64)


@_instruction(types.CPointer(types.uint8))
def as_bytes(context: Any, b: Any, given: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, _I8.as_pointer())


@intrinsic
def start_of(_: Any, array: Any) -> Any:
    return types.CPointer(array.dtype)(array), lambda context, b, _s, given: jit.array_data(context, b, array, given[0])


@_instruction(types.CPointer(types.float32))
def scratch(context: Any, b: Any, given: Any) -> Any:
    """SCRATCH floats on the caller's stack."""
    with b.goto_entry_block():
        room = b.alloca(_FLOATS, SCRATCH // WIDE)
    return b.bitcast(room, _F32.as_pointer())


@_instruction(line)
def splat(context: Any, b: Any, given: Any, value: Any) -> Any:
    return _broadcast(b, context.cast(b, value, given[0], types.float32), WIDE)


@_instruction(line)
def load(context: Any, b: Any, given: Any, floats: Any) -> Any:
    return _read(b, floats, 0, _FLOATS)


@_instruction(types.none)
def store(context: Any, b: Any, given: Any, floats: Any, vector: Any) -> Any:
    b.store(vector, b.bitcast(floats, _FLOATS.as_pointer()), align=1)
    return context.get_dummy_value()


@_instruction(line)
def load_row(context: Any, b: Any, given: Any, kind: Any, row: Any, column: Any, dim: Any) -> Any:
    """Sixteen columns of the row at a pointer to bytes. One kernel serves every kind, as the branch is predictable."""

    def halves() -> Any:
        return _read(b, row, b.shl(column, _I64(1)), _HALVES)

    def times_step(levels: Any, code_bytes: Any) -> Any:
        step = _read(b, row, b.add(code_bytes, b.shl(b.lshr(column, _I64(5)), _I64(1))), _I16)
        return b.fmul(b.sitofp(levels, _FLOATS), from_float16(b, _broadcast(b, step, WIDE)))

    def nibbles() -> Any:
        words = _read(b, row, b.lshr(column, _I64(1)), ir.VectorType(_I32, 2))
        moved = b.lshr(_shuffle(b, words, words, [0] * 8 + [1] * 8), _INTS([*range(0, 32, 4)] * 2))
        return b.sub(b.and_(moved, _all(_INTS, 15)), _all(_INTS, 8))

    readers = {
        FLOAT32: lambda: _read(b, row, b.shl(column, _I64(2)), _FLOATS),
        BFLOAT16: lambda: b.bitcast(b.shl(b.zext(halves(), _INTS), _all(_INTS, 16)), _FLOATS),
        FLOAT16: lambda: from_float16(b, halves()),
        INT8: lambda: times_step(b.sext(_read(b, row, column, _BYTES), _INTS), dim),
        INT4: lambda: times_step(nibbles(), b.lshr(dim, _I64(1))),
    }
    blocks, after = {each: b.append_basic_block() for each in readers}, b.append_basic_block()
    choice = b.switch(kind, blocks[FLOAT32])
    with b.goto_block(after):
        result = b.phi(_FLOATS)
    for each, reader in readers.items():
        choice.add_case(_I64(each), blocks[each])
        b.position_at_end(blocks[each])
        result.add_incoming(reader(), b.block)
        b.branch(after)
    b.position_at_end(after)
    return result


def _define_prefetch(locality: int) -> Any:
    def emit(context: Any, b: Any, given: Any, pointer: Any) -> Any:
        at = b.bitcast(pointer, _I8.as_pointer())
        _call(b, "llvm.prefetch.p0", ir.VoidType(), at, _I32(0), _I32(locality), _I32(1))
        return context.get_dummy_value()

    return _instruction(types.none)(emit)


prefetch, prefetch_far = _define_prefetch(3), _define_prefetch(2)  # into the first-level cache, and into the second


@_instruction(types.float32)
def total(context: Any, b: Any, given: Any, vector: Any) -> Any:
    return _across(b, vector, b.fadd)


@_instruction(types.float32)
def largest(context: Any, b: Any, given: Any, vector: Any) -> Any:
    return _across(b, vector, lambda first, second: _larger(b, first, second))


def _define_four_across(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Reduce each of four vectors to a float, and store those."""

    def emit(context: Any, b: Any, given: Any, floats: Any, four_vectors: Any) -> Any:
        eights = [combine(b, *_cut(b, vector, 2)) for vector in jit.unpack_tuple(b, four_vectors)]
        while len(eights) > 1:
            neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
            pairs = zip(eights[::2], eights[1::2], strict=True)
            eights = [combine(b, *(_shuffle(b, *pair, lanes) for lanes in neighbours)) for pair in pairs]
        four = combine(b, *_cut(b, eights[0], 2))
        b.store(four, b.bitcast(floats, four.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return _instruction(types.none)(emit)


store_totals, store_largest = _define_four_across(ir.IRBuilder.fadd), _define_four_across(_larger)


@_instruction(line)
def rough_exp2(context: Any, b: Any, given: Any, x: Any) -> Any:
    """To 4e-6, for |x| < 126, in half the instructions of `exp`."""
    carrier = _all(_FLOATS, _CARRIER)
    moved = b.fadd(x, carrier)
    rest, series = b.fsub(x, b.fsub(moved, carrier)), _all(_FLOATS, _EXP2[0])
    for coefficient in _EXP2[1:]:
        series = _fma(b, series, rest, _all(_FLOATS, coefficient))
    return b.bitcast(b.add(b.bitcast(series, _INTS), b.shl(b.bitcast(moved, _INTS), _all(_INTS, 23))), _FLOATS)


@_instruction(types.int64)
def at_least(context: Any, b: Any, given: Any, vector: Any, bound: Any) -> Any:
    """Bit i says whether lane i reaches the bound."""
    return b.zext(b.bitcast(b.fcmp_ordered(">=", vector, bound), _I16), _I64)


@_instruction(line)
def finite_or(context: Any, b: Any, given: Any, vector: Any, other: Any) -> Any:
    size = _call(b, f"llvm.fabs.v{WIDE}f32", _FLOATS, vector)
    return b.select(b.fcmp_ordered("<", size, _all(_FLOATS, float("inf"))), vector, other)


@_instruction(line)
def store_levels(context: Any, b: Any, given: Any, levels: Any, vector: Any) -> Any:
    """Round to the nearest int8, and store those. Gives them."""
    carrier = _all(_FLOATS, _CARRIER)
    moved = b.fadd(vector, carrier)
    b.store(b.trunc(b.bitcast(moved, _INTS), _BYTES), b.bitcast(levels, _BYTES.as_pointer()), align=1)
    return b.fsub(moved, carrier)


def _byte_products(b: Any, codes: Any, levels: Any) -> Any:
    """Of unsigned and signed bytes, both given as int16. Each int16 of the result sums two."""
    kind = codes.type
    if _X86:
        name = "avx512.pmaddubs.w.512" if _X86 == "avx512" else "avx2.pmadd.ub.sw"
        both = (b.bitcast(each, ir.VectorType(_I8, 2 * kind.count)) for each in (codes, levels))
        return _call(b, f"llvm.x86.{name}", kind, *both)
    eight = _all(kind, 8)
    even = b.mul(b.and_(codes, _all(kind, 15)), b.ashr(b.shl(levels, eight), eight))
    return b.add(even, b.mul(b.lshr(codes, eight), b.ashr(levels, eight)))


def _pair_sums(b: Any, shorts: Any) -> Any:
    ints = ir.VectorType(_I32, shorts.type.count // 2)
    if _X86:
        name = "avx512.pmaddw.d.512" if _X86 == "avx512" else "avx2.pmadd.wd"
        return _call(b, f"llvm.x86.{name}", ints, shorts, _all(shorts.type, 1))
    words, sixteen = b.bitcast(shorts, ints), _all(ints, 16)
    return b.add(b.ashr(b.shl(words, sixteen), sixteen), b.ashr(words, sixteen))


def _vnni_products(b: Any, codes: Any, starts: list[list[Any]]) -> list[Any]:
    """The same integers in half the instructions. High nibbles are masked where they lie, and their sums shifted."""
    sums = [[_all(_INTS, 0)] * 4 for _ in starts]
    for word in range(WORDS):
        both = _read(b, codes, word * LINE, _INTS)
        for high, mask in enumerate((0x0F0F0F0F, ~0x0F0F0F0F)):
            nibbles = b.and_(both, _all(_INTS, mask))
            for row, start in enumerate(starts[high]):
                four = _broadcast(b, _read(b, start, 4 * word, _I32), WIDE)
                sums[high][row] = _call(b, "llvm.x86.avx512.vpdpbusd.512", _INTS, sums[high][row], nibbles, four)
    return [b.add(low, b.ashr(high, _all(_INTS, 4))) for low, high in zip(*sums, strict=True)]


@_instruction(types.UniTuple(line, 4))
def nibble_products(context: Any, b: Any, given: Any, codes: Any, levels: Any, width: Any) -> Any:
    """WORDS lines of codes, times four rows of int8 levels that are `width` long. A lane has four bytes of each line.

    Its byte j meets level j with the low nibble, and level j + width / 2 with the high one.
    """
    lanes = WIDE if _X86 == "avx512" else WIDE // 2  # what a register holds
    shorts, parts = ir.VectorType(_I16, 2 * lanes), []
    starts = [
        [b.gep(levels, [b.mul(b.lshr(width, _I64(1)), _I64(2 * row + high))]) for row in range(4)] for high in (0, 1)
    ]
    if _X86 == "avx512" and "+avx512vnni" in jit.FEATURES:
        return jit.pack_array(b, [b.sitofp(row, _FLOATS) for row in _vnni_products(b, codes, starts)])
    for part in range(0, LINE, 4 * lanes):
        sums = [_all(shorts, 0)] * 4
        for word in range(WORDS):
            both = _read(b, codes, word * LINE + part, shorts)
            for high in (0, 1):
                nibbles = b.and_(b.lshr(both, _all(shorts, 4 * high)), _all(shorts, 0x0F0F))
                for row, start in enumerate(starts[high]):
                    four = b.bitcast(_broadcast(b, _read(b, start, 4 * word, _I32), lanes), shorts)
                    sums[row] = b.add(sums[row], _byte_products(b, nibbles, four))
        parts.append([_pair_sums(b, each) for each in sums])
    return jit.pack_array(b, [b.sitofp(_joined(b, list(row)), _FLOATS) for row in zip(*parts, strict=True)])


def _define_operator(function: Any, opcode: str) -> None:
    instruction = _instruction(line)(lambda context, b, given, first, second: getattr(b, opcode)(first, second))
    overload(function)(lambda a, b: (lambda a, b: instruction(a, b)) if a == b == line else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
