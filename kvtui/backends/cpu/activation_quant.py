"""Quantising a prefill's operands to int16, two to a word, which x86 multiplies twice as fast as floats.

A vector's scale, or *step*, brings its Euclidean length to 2^15. So no level overflows an int16, and no dot product an
int32, however long the vectors are. The words are kept in float32 arrays, in place of the floats.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numpy import ndarray

from kvtui.backends.cpu.codegen import (
    HAS_VNNI,
    LIKE_FIRST,
    ROUNDER,
    X86,
    call,
    constant,
    dot_int16,
    element_pointer,
    instruction,
    multiply_add,
)
from kvtui.backends.cpu.jit import inlined
from kvtui.backends.cpu.simd import (
    NARROW,
    WIDE,
    Vector,
    fma,
    load_narrow,
    load_wide,
    splat_narrow,
    splat_wide,
    store,
    total,
)

ROUNDING_GROUP = 128  # columns of a linear layer that share a step, for an error of 1e-4
LEAST = 1e-36  # a sum of squares starts here, so that zeros have a step, and no sum is subnormal
_LENGTH = 32760
_EXACT_TOKENS = 64  # questions, and the passes that `eval` scores, stay in float32
_IS_FASTER = HAS_VNNI or X86 == "avx2"  # without VNNI, AVX-512 has no port to spare for the additions


def rounds(tokens: int) -> bool:
    return _IS_FASTER and tokens > _EXACT_TOKENS


def add_products(b: Any, sums: Any, left: Any, right: Any) -> Any:
    """In IR, on vectors of sixteen words."""
    if HAS_VNNI:
        return call(b, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, left, right)
    return b.add(sums, dot_int16(b, [(left, right)]))


@instruction(LIKE_FIRST)
def _step(context: Any, b: Any, given: Any, squares: Any) -> Any:
    """A nan or an infinity in the vector spoils its step, and so its products."""
    length = call(b, f"llvm.sqrt.v{squares.type.count}f32", squares.type, squares)
    return b.fmul(length, constant(squares.type, 1 / _LENGTH))


def _levels(b: Any, vector: Any, step: Any) -> Any:
    moved = multiply_add(b, vector, b.fdiv(constant(step.type, 1.0), step), constant(step.type, ROUNDER))
    return b.bitcast(moved, ir.VectorType(ir.IntType(32), step.type.count))


@instruction(LIKE_FIRST)
def _paired(context: Any, b: Any, given: Any, first: Any, second: Any, step: Any) -> Any:
    low, high = _levels(b, first, step), _levels(b, second, step)
    return b.bitcast(b.or_(b.and_(low, constant(low.type, 0xFFFF)), b.shl(high, constant(low.type, 16))), step.type)


@instruction(types.none)
def _store_levels(context: Any, b: Any, given: Any, words: Any, offset: Any, vector: Any, step: Any) -> Any:
    levels = b.trunc(_levels(b, vector, step), ir.VectorType(ir.IntType(16), NARROW))
    b.store(levels, element_pointer(context, b, given[0], words, offset, levels.type), align=1)
    return context.get_dummy_value()


@inlined
def round_row(row: ndarray, words: ndarray, steps: ndarray) -> None:
    """With a step for each ROUNDING_GROUP."""
    for left in range(0, len(row), ROUNDING_GROUP):
        squares, right = splat_narrow(LEAST), min(left + ROUNDING_GROUP, len(row))
        for column in range(left, right, NARROW):
            squares = fma(load_narrow(row, column), load_narrow(row, column), squares)
        step = _step(splat_narrow(total(squares)))
        steps[left // ROUNDING_GROUP] = total(step) / NARROW
        for column in range(left, right, NARROW):
            _store_levels(words, column // 2, load_narrow(row, column), step)


@inlined
def round_columns(rows: ndarray, count: int, width: int, steps: ndarray) -> None:
    """[count, width] into words [count / 2, width], in place, with a step for each column."""
    for column in range(0, width, NARROW):
        squares = splat_narrow(LEAST)
        for row in range(count):
            squares = fma(load_narrow(rows, row * width + column), load_narrow(rows, row * width + column), squares)
        step = _step(squares)
        store(steps, column, step)
        for pair in range(count // 2):
            at = 2 * pair * width + column
            store(rows, pair * width + column, _paired(load_narrow(rows, at), load_narrow(rows, at + width), step))


@inlined
def sum_squares(vectors: ndarray, first: int, count: int) -> Vector:
    squares = splat_wide(LEAST)
    for at in range(first, first + count * WIDE, WIDE):
        squares = fma(load_wide(vectors, at), load_wide(vectors, at), squares)
    return squares


@inlined
def round_vectors(vectors: ndarray, first: int, count: int, squares: Vector) -> Vector:
    """`round_columns` for the vectors from offset `first` on. Gives the steps."""
    step = _step(squares)
    for pair in range(count // 2):
        at = first + 2 * pair * WIDE
        store(vectors, first + pair * WIDE, _paired(load_wide(vectors, at), load_wide(vectors, at + WIDE), step))
    return step
