"""Helpers that emit LLVM IR, for writing numba intrinsics. `b` is always the IR builder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvtui.backends.cpu import jit

X86 = "avx512" if "+avx512bw" in jit.FEATURES else "avx2" if "+avx2" in jit.FEATURES else None
HAS_VNNI = "+avx512vnni" in jit.FEATURES
# Elsewhere LLVM would call a runtime function that numba lacks, and abort the process.
_CONVERTS_FLOAT16 = "+f16c" in jit.FEATURES or jit.TRIPLE.startswith(("aarch64", "arm64"))
I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
# The last bit of this float is worth 1, so adding it rounds a number and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23

LIKE_FIRST = None  # as a result: the type of the first argument


def instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a numba intrinsic of `emit(context, b, argument types, *arguments)`."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(*given: Any) -> Any:
            signature = (given[0] if result is LIKE_FIRST else result)(*given)
            return signature, lambda context, b, _, args: emit(context, b, given, *args)

        typers = [  # numba reads the arity from the signature
            lambda _: typed(),
            lambda _, a: typed(a),
            lambda _, a, b: typed(a, b),
            lambda _, a, b, c: typed(a, b, c),
            lambda _, a, b, c, d: typed(a, b, c, d),
        ]
        return intrinsic(typers[emit.__code__.co_argcount - 3])

    return define


def call(b: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(jit.get_or_insert_function(b.module, kind, name), args)


def element_pointer(context: Any, b: Any, source_type: Any, source: Any, offset: Any, element: Any) -> Any:
    """`source` is a C-contiguous array or a pointer, and `offset` counts its own elements."""
    data = source if isinstance(source_type, types.CPointer) else jit.array_data(context, b, source_type, source)
    return b.bitcast(b.gep(data, [offset]), element.as_pointer())


def read(b: Any, pointer: Any, offset: Any, kind: Any) -> Any:
    at = b.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
    return b.load(b.bitcast(at, kind.as_pointer()), align=1)


def emit_prefetch(b: Any, pointer: Any, level: int) -> None:
    """Into the first-level or the second-level cache."""
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(pointer, I8.as_pointer()), I32(0), I32(4 - level), I32(1))


def shuffle(b: Any, first: Any, second: Any, lanes: Any) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def broadcast(b: Any, scalar: Any, lanes: int) -> Any:
    single = b.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return shuffle(b, single, single, [0] * lanes)


def multiply_add(b: Any, *operands: Any) -> Any:
    return call(b, f"llvm.fmuladd.v{operands[0].type.count}f32", operands[0].type, *operands)


def constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def split(b: Any, vector: Any, parts: int) -> list[Any]:
    size = vector.type.count // parts
    return [shuffle(b, vector, vector, range(part * size, (part + 1) * size)) for part in range(parts)]


def concatenate(b: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        parts = [shuffle(b, p, q, range(2 * p.type.count)) for p, q in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def reduce_lanes(b: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while vector.type.count > 1:
        vector = combine(*split(b, vector, 2))
    return b.extract_element(vector, I32(0))


def x86(b: Any, name: str, result: Any, *operands: Any) -> Any:
    """An instruction on 512 bits, which AVX2 does in two halves."""
    if X86 == "avx512":
        return call(b, f"llvm.x86.avx512.{name.replace('pmadd.wd', 'pmaddw.d')}.512", result, *operands)
    half = ir.VectorType(result.element, result.count // 2)
    pairs = zip(*(split(b, operand, 2) for operand in operands), strict=True)
    return concatenate(b, [call(b, f"llvm.x86.avx2.{name}", half, *pair) for pair in pairs])


def dot_int16(b: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """In each of 16 lanes, the sum of the products of words that hold two int16."""
    wide, total = ir.VectorType(I32, 32), None
    for pair in pairs:
        shorts = [b.bitcast(each, ir.VectorType(I16, 32)) for each in pair]
        product = (
            x86(b, "pmadd.wd", ir.VectorType(I32, 16), *shorts)
            if X86
            else b.mul(*(b.sext(each, wide) for each in shorts))
        )
        total = product if total is None else b.add(total, product)
    return total if X86 else b.add(*(shuffle(b, total, total, range(odd, 32, 2)) for odd in (0, 1)))


def from_float16(b: Any, raw: Any) -> Any:
    """A vector of int16 that holds float16."""
    ints, floats = ir.VectorType(I32, raw.type.count), ir.VectorType(F32, raw.type.count)
    if _CONVERTS_FLOAT16:
        return b.fpext(b.bitcast(raw, ir.VectorType(ir.HalfType(), raw.type.count)), floats)
    bits = b.zext(raw, ints)
    moved = b.shl(b.and_(bits, constant(ints, 0x7FFF)), constant(ints, 13))
    finite = b.fmul(b.bitcast(moved, floats), constant(floats, 2.0**112))  # the exponent biases differ
    is_finite = b.icmp_unsigned("<", moved, constant(ints, 0x7C00 << 13))
    size = b.select(is_finite, b.bitcast(finite, ints), b.or_(moved, constant(ints, 0x7F800000)))
    return b.bitcast(b.or_(size, b.shl(b.lshr(bits, constant(ints, 15)), constant(ints, 31))), floats)


def to_float16(b: Any, vector: Any) -> Any:
    ints, floats = ir.VectorType(I32, vector.type.count), vector.type
    if _CONVERTS_FLOAT16:
        return b.fptrunc(vector, ir.VectorType(ir.HalfType(), floats.count))
    bits = b.bitcast(vector, ints)
    size = b.and_(bits, constant(ints, 0x7FFFFFFF))
    half = b.add(b.and_(b.lshr(size, constant(ints, 13)), constant(ints, 1)), constant(ints, 0xFFF - (112 << 23)))
    rounded = b.lshr(b.add(size, half), constant(ints, 13))
    # The last bit of 0.5 is worth that of a subnormal float16, so the addition rounds one.
    shifted = b.bitcast(b.fadd(b.bitcast(size, floats), constant(floats, 0.5)), ints)
    for comparison, bound, instead in (
        ("<", 0x38800000, b.sub(shifted, constant(ints, 0x3F000000))),
        (">=", 0x47800000, constant(ints, 0x7C00)),  # infinity
        (">", 0x7F800000, constant(ints, 0x7E00)),  # nan
    ):
        rounded = b.select(b.icmp_unsigned(comparison, size, constant(ints, bound)), instead, rounded)
    sign = b.shl(b.lshr(bits, constant(ints, 31)), constant(ints, 15))
    return b.trunc(b.or_(rounded, sign), ir.VectorType(I16, floats.count))


def to_bfloat16(b: Any, vector: Any) -> Any:
    ints = ir.VectorType(I32, vector.type.count)
    bits, sixteen = b.bitcast(vector, ints), constant(ints, 16)
    half = b.add(b.and_(b.lshr(bits, sixteen), constant(ints, 1)), constant(ints, 0x7FFF))
    is_nan = b.fcmp_unordered("uno", vector, vector)  # whose carry would make it a number
    rounded = b.select(is_nan, constant(ints, 0x7FC0), b.lshr(b.add(bits, half), sixteen))
    return b.trunc(rounded, ir.VectorType(I16, ints.count))


@contextmanager
def loop(b: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """Over range(0, stop, step), which must not be empty."""
    before, body = b.block, b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    index.add_incoming(following := b.add(index, I64(step)), b.block)
    b.cbranch(b.icmp_signed("<", following, stop), body, after := b.append_basic_block())
    b.position_at_end(after)


def switch(b: Any, value: Any, cases: dict[int, Callable[[], Any]]) -> None:
    """Emit each case in a block of its own. Where `value` is a constant, LLVM keeps only its case."""
    blocks, after = {each: b.append_basic_block() for each in cases}, b.append_basic_block()
    choice = b.switch(value, next(iter(blocks.values())))
    for each, emit in cases.items():
        choice.add_case(I64(each), blocks[each])
        b.position_at_end(blocks[each])
        emit()
        b.branch(after)
    b.position_at_end(after)
