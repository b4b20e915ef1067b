"""SIMD vectors of float32 for numba, as portable LLVM IR: its own vectoriser cannot widen 16-bit floats.

A vector has LANES, NARROW or WIDE lanes. Loads and splats name the width, and every other operation takes any.
Memory is a C-contiguous array or a pointer, with an offset in elements. Pointers add as they do in C.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.codegen import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LIKE_FIRST,
    ROUNDER,
    broadcast,
    call,
    constant,
    element_pointer,
    emit_prefetch,
    from_float16,
    instruction,
    multiply_add,
    read,
    reduce_lanes,
    shuffle,
    split,
    switch,
    to_bfloat16,
    to_float16,
)
from kvtui.backends.cpu.jit import inlined

LANES, NARROW = 16, 8
WIDE = 64 if "+avx512f" in jit.FEATURES else 16  # for GEMM: six such vectors fill three quarters of the registers
CACHE_LINE = 64  # bytes
SCRATCH = 1024  # floats
# How a row of K, V or weights is stored. The last two are the formats of `backends.kv_quant`.
FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 = range(5)
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.int8: INT8, torch.uint8: INT4}
LOG2_E = math.log2(math.e)
# Polynomials, highest power first: of 2^x between -0.5 and 0.5, and of 2^(x - 1) between 1 and 2.
_EXP2 = 0.001326472731, 0.009671512991, 0.05550733581, 0.2402224243, 0.6931470037, 1.0
_ROUGH_EXP2 = 0.33718828, -0.01673609, 0.68127106
_LEAST_EXPONENT = -86  # of a rough result, so that no product of it is subnormal


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.lanes))


@instruction(LIKE_FIRST)
def _advance(context: Any, b: Any, given: Any, pointer: Any, count: Any) -> Any:
    return b.gep(pointer, [context.cast(b, count, given[1], types.int64)])


def _is_step(pointer: Any, count: Any) -> bool:
    return isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)


overload(operator.add)(lambda a, b: (lambda a, b: _advance(a, b)) if _is_step(a, b) else None)


@instruction(types.int64)
def address(context: Any, b: Any, given: Any, pointer: Any) -> Any:
    """0 for an operand that was None."""
    return b.ptrtoint(pointer, I64)


@instruction(types.CPointer(types.uint8))
def as_bytes(context: Any, b: Any, given: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, I8.as_pointer())


@intrinsic
def start_of(_: Any, array: Any) -> Any:
    return types.CPointer(array.dtype)(array), lambda context, b, _s, given: jit.array_data(context, b, array, given[0])


@instruction(types.CPointer(types.float32))
def scratch(context: Any, b: Any, given: Any) -> Any:
    """SCRATCH floats on the caller's stack."""
    with b.goto_entry_block():
        room = b.alloca(ir.VectorType(F32, LANES), SCRATCH // LANES)
    return b.bitcast(room, F32.as_pointer())


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """The bytes at an integer address."""
    return types.CPointer(types.uint8)(address), lambda context, b, signature, given: b.inttoptr(
        given[0], I8.as_pointer()
    )


@instruction(types.CPointer(types.float32))
def as_floats(context: Any, b: Any, given: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, F32.as_pointer())


@instruction(types.CPointer(types.int64))
def as_longs(context: Any, b: Any, given: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, I64.as_pointer())


def read_row(b: Any, lanes: int, kind: int, row: Any, column: Any, dim: Any) -> Any:
    floats, ints, halves = (ir.VectorType(element, lanes) for element in (F32, I32, I16))
    if kind == FLOAT32:
        return read(b, row, b.shl(column, I64(2)), floats)
    if kind in (BFLOAT16, FLOAT16):
        raw = read(b, row, b.shl(column, I64(1)), halves)
        return (
            from_float16(b, raw) if kind == FLOAT16 else b.bitcast(b.shl(b.zext(raw, ints), constant(ints, 16)), floats)
        )
    if kind == INT8:
        levels, code_bytes = b.sext(read(b, row, column, ir.VectorType(I8, lanes)), ints), dim
    else:
        words = read(b, row, b.lshr(column, I64(1)), ir.VectorType(I32, lanes // 8))
        spread = shuffle(b, words, words, [lane // 8 for lane in range(lanes)])
        moved = b.lshr(spread, ints([lane % 8 * 4 for lane in range(lanes)]))
        levels, code_bytes = b.sub(b.and_(moved, constant(ints, 15)), constant(ints, 8)), b.lshr(dim, I64(1))
    step = read(b, row, b.add(code_bytes, b.shl(b.lshr(column, I64(5)), I64(1))), I16)
    return b.fmul(b.sitofp(levels, floats), from_float16(b, broadcast(b, step, lanes)))


def _define_width(lanes: int) -> tuple[Any, Any, Any]:
    floats = ir.VectorType(F32, lanes)

    @instruction(Vector(lanes))
    def splat(context: Any, b: Any, given: Any, value: Any) -> Any:
        return broadcast(b, context.cast(b, value, given[0], types.float32), lanes)

    @instruction(Vector(lanes))
    def load(context: Any, b: Any, given: Any, source: Any, offset: Any) -> Any:
        return b.load(element_pointer(context, b, given[0], source, offset, floats), align=1)

    @instruction(Vector(lanes))
    def load_row(context: Any, b: Any, given: Any, kind: Any, row: Any, column: Any, dim: Any) -> Any:
        """Some of the `dim` columns of a row of any kind, from a pointer to its bytes."""
        with b.goto_entry_block():
            result = b.alloca(floats)

        def case(each: int) -> None:
            b.store(read_row(b, lanes, each, row, column, dim), result)

        switch(b, kind, {each: functools.partial(case, each) for each in KINDS.values()})
        return b.load(result)

    return splat, load, load_row


splat, load, load_row = _define_width(LANES)
splat_narrow, load_narrow, load_row_narrow = _define_width(NARROW)
splat_wide, load_wide, _ = _define_width(WIDE)


@instruction(types.none)
def store(context: Any, b: Any, given: Any, target: Any, offset: Any, vector: Any) -> Any:
    b.store(vector, element_pointer(context, b, given[0], target, offset, vector.type), align=1)
    return context.get_dummy_value()


@instruction(types.none)
def store_row(context: Any, b: Any, given: Any, kind: Any, row: Any, column: Any, vector: Any) -> Any:
    """Into a row of floats of any kind. It rounds to the nearest value, and a tie to the even one."""

    def write(stored: Any) -> None:
        b.store(
            stored,
            b.bitcast(b.gep(b.bitcast(row, stored.type.element.as_pointer()), [column]), stored.type.as_pointer()),
            align=1,
        )

    cases = {
        FLOAT32: lambda: write(vector),
        BFLOAT16: lambda: write(to_bfloat16(b, vector)),
        FLOAT16: lambda: write(to_float16(b, vector)),
    }
    switch(b, kind, cases)
    return context.get_dummy_value()


def _define_prefetch(level: int) -> Any:
    def emit(context: Any, b: Any, given: Any, source: Any, offset: Any) -> Any:
        emit_prefetch(b, element_pointer(context, b, given[0], source, offset, I8), level)
        return context.get_dummy_value()

    return instruction(types.none)(emit)


prefetch, prefetch_far = _define_prefetch(1), _define_prefetch(2)


def _larger(b: Any, first: Any, second: Any) -> Any:
    return b.select(b.fcmp_ordered(">", first, second), first, second)


@instruction(LIKE_FIRST)
def fma(context: Any, b: Any, given: Any, x: Any, y: Any, z: Any) -> Any:
    return multiply_add(b, x, y, z)


@instruction(LIKE_FIRST)
def maximum(context: Any, b: Any, given: Any, x: Any, y: Any) -> Any:
    return _larger(b, x, y)


@instruction(LIKE_FIRST)
def minimum(context: Any, b: Any, given: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


@instruction(types.float32)
def total(context: Any, b: Any, given: Any, vector: Any) -> Any:
    return reduce_lanes(b, vector, b.fadd)


@instruction(types.float32)
def largest(context: Any, b: Any, given: Any, vector: Any) -> Any:
    return reduce_lanes(b, vector, lambda first, second: _larger(b, first, second))


def _define_four_across(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Reduce each of four vectors to a float, and store those."""

    def emit(context: Any, b: Any, given: Any, floats: Any, four_vectors: Any) -> Any:
        eights = [combine(b, *split(b, vector, 2)) for vector in jit.unpack_tuple(b, four_vectors)]
        while len(eights) > 1:
            neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
            pairs = zip(eights[::2], eights[1::2], strict=True)
            eights = [combine(b, *(shuffle(b, *pair, lanes) for lanes in neighbours)) for pair in pairs]
        four = combine(b, *split(b, eights[0], 2))
        b.store(four, b.bitcast(floats, four.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return instruction(types.none)(emit)


store_totals, store_largest = _define_four_across(ir.IRBuilder.fadd), _define_four_across(_larger)


@instruction(Vector(NARROW))
def totals(context: Any, b: Any, given: Any, eight_vectors: Any) -> Any:
    """Lane i holds the sum of vector i."""
    vectors = jit.unpack_tuple(b, eight_vectors)
    neighbours = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    for halves in (neighbours, neighbours, ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [b.fadd(*(shuffle(b, *pair, lanes) for lanes in halves)) for pair in pairs]
    return vectors[0]


@instruction(Vector(NARROW))
def swap_halves(context: Any, b: Any, given: Any, vector: Any) -> Any:
    return shuffle(b, vector, vector, [lane ^ 4 for lane in range(NARROW)])


@instruction(types.int64)
def count_bits(context: Any, b: Any, given: Any, bits: Any) -> Any:
    return b.ctpop(bits)


@instruction(types.int64)
def at_least(context: Any, b: Any, given: Any, vector: Any, bound: Any) -> Any:
    """Bit i says whether lane i reaches the bound."""
    return b.zext(b.bitcast(b.fcmp_ordered(">=", vector, bound), ir.IntType(vector.type.count)), I64)


@instruction(LIKE_FIRST)
def finite_or(context: Any, b: Any, given: Any, vector: Any, other: Any) -> Any:
    size = call(b, f"llvm.fabs.v{vector.type.count}f32", vector.type, vector)
    return b.select(b.fcmp_ordered("<", size, constant(vector.type, float("inf"))), vector, other)


@instruction(Vector(LANES))
def store_levels(context: Any, b: Any, given: Any, levels: Any, vector: Any, factor: Any) -> Any:
    """Round the products to the nearest int8, and store those. Gives them."""
    carrier = constant(vector.type, ROUNDER)
    moved, small = multiply_add(b, vector, factor, carrier), ir.VectorType(I8, LANES)
    b.store(b.trunc(b.bitcast(moved, ir.VectorType(I32, LANES)), small), b.bitcast(levels, small.as_pointer()), align=1)
    return b.fsub(moved, carrier)


def _polynomial(b: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    series = constant(x.type, coefficients[0])
    for coefficient in coefficients[1:]:
        series = multiply_add(b, series, x, constant(x.type, coefficient))
    return series


def _exp2(b: Any, x: Any) -> Any:
    ints, rounder = ir.VectorType(I32, x.type.count), constant(x.type, ROUNDER + 127)  # 127 is the exponent's bias
    moved = b.fadd(x, rounder)
    whole = b.bitcast(b.shl(b.bitcast(moved, ints), constant(ints, 23)), x.type)
    power = b.fmul(_polynomial(b, b.fsub(x, b.fsub(moved, rounder)), _EXP2), whole)
    return b.select(b.fcmp_ordered("<", x, constant(x.type, -100.0)), constant(x.type, 0.0), power)


@instruction(LIKE_FIRST)
def exp2(context: Any, b: Any, given: Any, x: Any) -> Any:
    """For x <= 0, to 2e-7. Below -100 it gives 0, as products that are subnormal take a hundred cycles."""
    return _exp2(b, x)


@instruction(LIKE_FIRST)
def sigmoid(context: Any, b: Any, given: Any, x: Any) -> Any:
    size, one = call(b, f"llvm.fabs.v{x.type.count}f32", x.type, x), constant(x.type, 1.0)
    small = _exp2(b, b.fmul(size, constant(x.type, -LOG2_E)))
    is_positive = b.fcmp_ordered(">", x, constant(x.type, 0.0))
    return b.fdiv(b.select(is_positive, one, small), b.fadd(one, small))


@instruction(LIKE_FIRST)
def exp(context: Any, b: Any, given: Any, x: Any) -> Any:
    """For x <= 0."""
    return _exp2(b, b.fmul(x, constant(x.type, LOG2_E)))


def _exponent_bits(b: Any, x: Any, offset: float) -> Any:
    """x / ln 2 + offset in fixed point, laid out as a float's exponent and mantissa. nan counts as the least."""
    moved = multiply_add(b, x, constant(x.type, LOG2_E * 2**23), constant(x.type, (127 + offset) * 2**23))
    least = constant(x.type, (127.0 + _LEAST_EXPONENT) * 2**23)
    return b.fptosi(_larger(b, moved, least), ir.VectorType(I32, x.type.count))


@instruction(LIKE_FIRST)
def rough_exp(context: Any, b: Any, given: Any, x: Any) -> Any:
    """To 0.2%, for x < 80. It gives next to nothing for nan."""
    bits = _exponent_bits(b, x, 0)
    mantissa = b.or_(b.and_(bits, constant(bits.type, 2**23 - 1)), constant(bits.type, 127 << 23))
    whole = b.bitcast(b.and_(bits, constant(bits.type, 255 << 23)), x.type)
    return b.fmul(_polynomial(b, b.bitcast(mantissa, x.type), _ROUGH_EXP2), whole)


@instruction(LIKE_FIRST)
def linear_exp(context: Any, b: Any, given: Any, x: Any) -> Any:
    """The same to 4%: a straight line between powers of two, moved so that its mean error is 0."""
    return b.bitcast(_exponent_bits(b, x, -0.0575), x.type)


def _define_operator(function: Any, opcode: str) -> None:
    apply = instruction(LIKE_FIRST)(lambda context, b, given, first, second: getattr(b, opcode)(first, second))
    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) and a == b else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@inlined
def dot(first: Any, second: Any, count: int) -> float:
    sums = splat(0)
    for at in range(0, count, LANES):
        sums = fma(load(first, at), load(second, at), sums)
    return total(sums)


@inlined
def fill(out: Any, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(out, at, splat(value))


@inlined
def blend(out: Any, kept: float, other: Any, added: float, count: int) -> None:
    """out = kept * out + added * other."""
    for at in range(0, count, LANES):
        store(out, at, fma(load(other, at), splat(added), load(out, at) * splat(kept)))


@inlined
def times_matrix(weights: Any, matrix: Any, count: int, width: int, out: Any) -> None:
    """out [width] = weights [count] @ matrix [count, width]."""
    fill(out, width, 0)
    for row in range(0, count, 4):
        w0, w1, w2, w3 = splat(weights[row]), splat(weights[row + 1]), splat(weights[row + 2]), splat(weights[row + 3])
        for column in range(0, width, LANES):
            at = matrix + (row * width + column)
            prefetch(at, 16 * width)
            prefetch(at, 17 * width)
            prefetch(at, 18 * width)
            prefetch(at, 19 * width)
            low, high = (
                fma(load(at, 0), w0, load(at, width) * w1),
                fma(load(at, 2 * width), w2, load(at, 3 * width) * w3),
            )
            store(out, column, load(out, column) + (low + high))
