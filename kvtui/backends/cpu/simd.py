"""Vectors of floats for numba, as portable LLVM IR: its own vectoriser cannot widen 16-bit floats.

Offsets count elements of a C-contiguous array.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from kvtui.backends.cpu import jit

# Elsewhere LLVM would call a runtime function that numba lacks, and abort the process.
_CONVERTS_FLOAT16 = "+f16c" in jit.FEATURES or jit.TRIPLE.startswith(("aarch64", "arm64"))
LANES = 8
# Lanes of a wide vector: six of them fill three quarters of the registers.
STRIP = 64 if "+avx512f" in jit.FEATURES else 16

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_STRIP, _HALVES = ir.VectorType(_F32, STRIP), ir.VectorType(ir.HalfType(), LANES)


class Vector(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, {"floats": _FLOATS, "strip": _STRIP}[vector.name])


floats, strip = Vector("floats"), Vector("strip")
_LIKE_FIRST = None  # as a result: the type of the first argument


def _instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a numba intrinsic of `emit(context, builder, argument types, *arguments)`."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(*given: Any) -> Any:
            signature = (given[0] if result is _LIKE_FIRST else result)(*given)
            return signature, lambda context, builder, _, args: emit(context, builder, given, *args)

        typers = [  # numba reads the arity from the signature
            lambda _: typed(),
            lambda _, a: typed(a),
            lambda _, a, b: typed(a, b),
            lambda _, a, b, c: typed(a, b, c),
            lambda _, a, b, c, d: typed(a, b, c, d),
        ]
        return intrinsic(typers[emit.__code__.co_argcount - 3])

    return define


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(jit.get_or_insert_function(builder.module, kind, name), args)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, element: Any) -> Any:
    data = jit.array_data(context, builder, array_type, array)
    return builder.bitcast(builder.gep(data, [offset]), element.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
    return _shuffle(builder, single, single, [0] * lanes)


def _ints(value: int) -> Any:
    return _INTS([value] * LANES)


def _fma(builder: Any, *operands: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{operands[0].type.count}f32", operands[0].type, *operands)


@_instruction(floats)
def splat(context: Any, builder: Any, given: Any, value: Any) -> Any:
    return _broadcast(builder, context.cast(builder, value, given[0], types.float32))


@_instruction(strip)
def splat_strip(context: Any, builder: Any, given: Any, value: Any) -> Any:
    return _broadcast(builder, context.cast(builder, value, given[0], types.float32), STRIP)


@_instruction(strip)
def load_strip(context: Any, builder: Any, given: Any, array: Any, offset: Any) -> Any:
    return builder.load(_address(context, builder, given[0], array, offset, _STRIP), align=1)


def _from_float16(builder: Any, raw: Any) -> Any:
    """A vector of int16 that holds float16."""
    if _CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(raw, _HALVES), _FLOATS)
    bits = builder.zext(raw, _INTS)
    moved = builder.shl(builder.and_(bits, _ints(0x7FFF)), _ints(13))
    finite = builder.fmul(builder.bitcast(moved, _FLOATS), _FLOATS([2.0**112] * LANES))  # the exponents' biases differ
    is_finite = builder.icmp_unsigned("<", moved, _ints(0x7C00 << 13))
    size = builder.select(is_finite, builder.bitcast(finite, _INTS), builder.or_(moved, _ints(0x7F800000)))
    return builder.bitcast(builder.or_(size, builder.shl(builder.lshr(bits, _ints(15)), _ints(31))), _FLOATS)


def _to_float16(builder: Any, vector: Any) -> Any:
    if _CONVERTS_FLOAT16:
        return builder.fptrunc(vector, _HALVES)
    bits = builder.bitcast(vector, _INTS)
    size = builder.and_(bits, _ints(0x7FFFFFFF))
    half = builder.add(builder.and_(builder.lshr(size, _ints(13)), _ints(1)), _ints(0xFFF - (112 << 23)))
    rounded = builder.lshr(builder.add(size, half), _ints(13))
    # The last bit of 0.5 is worth that of a subnormal float16, so the addition rounds one.
    shifted = builder.bitcast(builder.fadd(builder.bitcast(size, _FLOATS), _FLOATS([0.5] * LANES)), _INTS)
    for comparison, bound, instead in (
        ("<", 0x38800000, builder.sub(shifted, _ints(0x3F000000))),
        (">=", 0x47800000, _ints(0x7C00)),  # infinity
        (">", 0x7F800000, _ints(0x7E00)),  # nan
    ):
        rounded = builder.select(builder.icmp_unsigned(comparison, size, _ints(bound)), instead, rounded)
    sign = builder.shl(builder.lshr(bits, _ints(31)), _ints(15))
    return builder.trunc(builder.or_(rounded, sign), ir.VectorType(_I16, LANES))


def _load(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """numpy has no bfloat16 and numba no float16: int16 stands for the first, and uint16 for the second."""
    element = {types.float32: _F32, types.int16: _I16, types.uint16: _I16}[array_type.dtype]
    raw = builder.load(_address(context, builder, array_type, array, offset, ir.VectorType(element, LANES)), align=1)
    if array_type.dtype == types.int16:
        return builder.bitcast(builder.shl(builder.zext(raw, _INTS), _INTS([16] * LANES)), _FLOATS)
    return raw if array_type.dtype == types.float32 else _from_float16(builder, raw)


@_instruction(floats)
def load(context: Any, builder: Any, given: Any, array: Any, offset: Any) -> Any:
    return _load(context, builder, given[0], array, offset)


@_instruction(floats)
def load_row(context: Any, builder: Any, given: Any, rows: Any, start: Any, column: Any, dim: Any) -> Any:
    """Eight columns of the row at offset `start`, which may be packed as `backends.packing` describes."""
    if given[0].dtype.bitwidth > 8:
        return _load(context, builder, given[0], rows, builder.add(start, column))

    def read(offset: Any, element: Any) -> Any:
        return builder.load(_address(context, builder, given[0], rows, builder.add(start, offset), element), align=1)

    one = column.type(1)
    if given[0].dtype == types.int8:
        levels, code_bytes = builder.sext(read(column, ir.VectorType(ir.IntType(8), LANES)), _INTS), dim
    else:
        nibbles = builder.lshr(_broadcast(builder, read(builder.lshr(column, one), _I32)), _INTS(list(range(0, 32, 4))))
        levels = builder.sub(builder.and_(nibbles, _INTS([15] * LANES)), _INTS([8] * LANES))
        code_bytes = builder.lshr(dim, one)
    step = read(builder.add(code_bytes, builder.shl(builder.lshr(column, column.type(5)), one)), _I16)
    return builder.fmul(builder.sitofp(levels, _FLOATS), _from_float16(builder, _broadcast(builder, step)))


@_instruction(types.none)
def store(context: Any, builder: Any, given: Any, array: Any, offset: Any, vector: Any) -> Any:
    builder.store(vector, _address(context, builder, given[0], array, offset, vector.type), align=1)
    return context.get_dummy_value()


@_instruction(types.none)
def store_rounded(context: Any, builder: Any, given: Any, array: Any, offset: Any, vector: Any) -> Any:
    """To the array's type, as `_load` reads it: to the nearest value, and a tie to the even one."""
    if given[0].dtype == types.uint16:
        vector = _to_float16(builder, vector)
    elif given[0].dtype == types.int16:
        bits, sixteen = builder.bitcast(vector, _INTS), _INTS([16] * LANES)
        half = builder.add(builder.and_(builder.lshr(bits, sixteen), _INTS([1] * LANES)), _INTS([0x7FFF] * LANES))
        is_nan = builder.fcmp_unordered("uno", vector, vector)  # whose carry would make it a number
        rounded = builder.select(is_nan, _INTS([0x7FC0] * LANES), builder.lshr(builder.add(bits, half), sixteen))
        vector = builder.trunc(rounded, ir.VectorType(_I16, LANES))
    builder.store(vector, _address(context, builder, given[0], array, offset, vector.type), align=1)
    return context.get_dummy_value()


@_instruction(types.int64)
def per_line(context: Any, builder: Any, given: Any, array: Any) -> Any:
    """Elements in a cache line, as a constant."""
    return ir.IntType(64)(512 // given[0].dtype.bitwidth)


@_instruction(types.none)
def prefetch(context: Any, builder: Any, given: Any, array: Any, offset: Any) -> Any:
    address = _address(context, builder, given[0], array, offset, ir.IntType(8))
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))
    return context.get_dummy_value()


@_instruction(_LIKE_FIRST)
def fma(context: Any, builder: Any, given: Any, a: Any, b: Any, c: Any) -> Any:
    return _fma(builder, a, b, c)


@_instruction(_LIKE_FIRST)
def maximum(context: Any, builder: Any, given: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_instruction(_LIKE_FIRST)
def minimum(context: Any, builder: Any, given: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_instruction(types.float32)
def total(context: Any, builder: Any, given: Any, vector: Any) -> Any:
    for distance in (4, 2, 1):
        vector = builder.fadd(vector, _shuffle(builder, vector, vector, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(vector, _I32(0))


@_instruction(floats)
def totals(context: Any, builder: Any, given: Any, eight_vectors: Any) -> Any:
    """Lane i holds the sum of vector i."""
    vectors = jit.unpack_tuple(builder, eight_vectors)
    neighbours = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    for halves in (neighbours, neighbours, ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])):
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.fadd(*(_shuffle(builder, a, b, lanes) for lanes in halves)) for a, b in pairs]
    return vectors[0]


@_instruction(floats)
def swap_halves(context: Any, builder: Any, given: Any, vector: Any) -> Any:
    return _shuffle(builder, vector, vector, [lane ^ 4 for lane in range(LANES)])


@_instruction(_LIKE_FIRST)
def exp(context: Any, builder: Any, given: Any, x: Any) -> Any:
    """For x <= 0, to 2e-7: a power of two times a Taylor series. Below -87 it gives 0."""
    lanes = x.type.count
    ints = ir.VectorType(_I32, lanes)

    def constant(value: float) -> Any:
        return x.type([value] * lanes)

    power = _call(builder, f"llvm.rint.v{lanes}f32", x.type, builder.fmul(x, constant(1.4426950408889634)))
    rest = _fma(builder, power, constant(2.12194440e-4), _fma(builder, power, constant(-0.693359375), x))
    series = constant(1 / 720)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = _fma(builder, series, rest, constant(1 / factorial))
    exponent = builder.shl(builder.add(builder.fptosi(power, ints), ints([127] * lanes)), ints([23] * lanes))
    result = builder.fmul(series, builder.bitcast(exponent, x.type))
    return builder.select(builder.fcmp_ordered("<", x, constant(-87.0)), constant(0.0), result)


@_instruction(types.int64)
def at_least(context: Any, builder: Any, given: Any, vector: Any, bound: Any) -> Any:
    """Bit i says whether lane i reaches the bound."""
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", vector, bound), ir.IntType(LANES)), ir.IntType(64))


@_instruction(types.int64)
def count_bits(context: Any, builder: Any, given: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


def _define_operator(function: Any, opcode: str) -> None:
    instruction = _instruction(_LIKE_FIRST)(lambda context, builder, given, a, b: getattr(builder, opcode)(a, b))
    overload(function)(lambda a, b: (lambda a, b: instruction(a, b)) if a == b and a in (floats, strip) else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
