"""Operands of a prefill's products as 16-bit integers, two to a word, which x86 multiplies twice as fast as floats.

A vector's step brings its *length* to 2^15. So no level leaves an int16, and no dot product an int32, however long
the vectors are. Words are kept in float32 arrays, in place of the floats.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numpy import ndarray

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.jit import inlined
from kvtui.backends.cpu.simd import (
    _LIKE_FIRST,
    LANES,
    STRIP,
    Vector,
    _address,
    _call,
    _fma,
    _instruction,
    fma,
    load,
    load_strip,
    splat,
    splat_strip,
    store,
    total,
)
from kvtui.backends.cpu.tiles import _X86, _all, _dot

GROUP = 128  # columns of a linear layer that share a step. Each operand is then off by 1e-4 of its length
LEAST = 1e-36  # a sum of squares starts here, so that zeros have a step, and no sum is subnormal
_LENGTH = 32760
_EXACT_TOKENS = 64  # questions, and the passes that `eval` scores, stay in float32
_HAS_VNNI = "+avx512vnni" in jit.FEATURES
_IS_FASTER = _HAS_VNNI or _X86 == "avx2"  # without VNNI, AVX-512 has no port to spare for the additions


def rounds(tokens: int) -> bool:
    return _IS_FASTER and tokens > _EXACT_TOKENS


def add_products(b: Any, sums: Any, left: Any, right: Any) -> Any:
    """In IR, on lines of sixteen words."""
    if _HAS_VNNI:
        return _call(b, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, left, right)
    return b.add(sums, _dot(b, [(left, right)]))


@_instruction(_LIKE_FIRST)
def _step(context: Any, b: Any, given: Any, squares: Any) -> Any:
    """A nan or an infinity in the vector spoils its step, and so its products."""
    length = _call(b, f"llvm.sqrt.v{squares.type.count}f32", squares.type, squares)
    return b.fmul(length, _all(squares.type, 1 / _LENGTH))


def _levels(b: Any, vector: Any, step: Any) -> Any:
    # The last bit of this sum is worth 1, so the addition rounds, and leaves the level in the low bits.
    moved = _fma(b, vector, b.fdiv(_all(step.type, 1.0), step), _all(step.type, 1.5 * 2**23))
    return b.bitcast(moved, ir.VectorType(ir.IntType(32), step.type.count))


@_instruction(_LIKE_FIRST)
def _paired(context: Any, b: Any, given: Any, first: Any, second: Any, step: Any) -> Any:
    low, high = _levels(b, first, step), _levels(b, second, step)
    return b.bitcast(b.or_(b.and_(low, _all(low.type, 0xFFFF)), b.shl(high, _all(low.type, 16))), step.type)


@_instruction(types.none)
def _store_levels(context: Any, b: Any, given: Any, words: Any, offset: Any, vector: Any, step: Any) -> Any:
    levels = b.trunc(_levels(b, vector, step), ir.VectorType(ir.IntType(16), LANES))
    b.store(levels, _address(context, b, given[0], words, offset, levels.type), align=1)
    return context.get_dummy_value()


@inlined
def round_row(row: ndarray, words: ndarray, steps: ndarray) -> None:
    """With a step for each GROUP."""
    for left in range(0, len(row), GROUP):
        squares, right = splat(LEAST), min(left + GROUP, len(row))
        for column in range(left, right, LANES):
            squares = fma(load(row, column), load(row, column), squares)
        step = _step(splat(total(squares)))
        steps[left // GROUP] = total(step) / LANES
        for column in range(left, right, LANES):
            _store_levels(words, column // 2, load(row, column), step)


@inlined
def round_columns(rows: ndarray, count: int, width: int, steps: ndarray) -> None:
    """[count, width] into words [count / 2, width], in place, with a step for each column."""
    for column in range(0, width, LANES):
        squares = splat(LEAST)
        for row in range(count):
            squares = fma(load(rows, row * width + column), load(rows, row * width + column), squares)
        step = _step(squares)
        store(steps, column, step)
        for pair in range(count // 2):
            at = 2 * pair * width + column
            store(rows, pair * width + column, _paired(load(rows, at), load(rows, at + width), step))


@inlined
def sum_squares(strips: ndarray, first: int, count: int) -> Vector:
    squares = splat_strip(LEAST)
    for at in range(first, first + count * STRIP, STRIP):
        squares = fma(load_strip(strips, at), load_strip(strips, at), squares)
    return squares


@inlined
def round_strips(strips: ndarray, first: int, count: int, squares: Vector) -> Vector:
    """`round_columns` for the strips from offset `first` on. Gives the steps."""
    step = _step(squares)
    for pair in range(count // 2):
        at = first + 2 * pair * STRIP
        store(strips, first + pair * STRIP, _paired(load_strip(strips, at), load_strip(strips, at + STRIP), step))
    return step
