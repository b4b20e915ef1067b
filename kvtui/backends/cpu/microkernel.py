"""The register-blocked inner loop of GEMM and of prefill attention, and the packing of its operands."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import ndarray

from kvtui.backends.cpu import jit
from kvtui.backends.cpu.activation_quant import add_products
from kvtui.backends.cpu.codegen import (
    F32,
    I32,
    I64,
    broadcast,
    element_pointer,
    emit_prefetch,
    instruction,
    multiply_add,
    shuffle,
    split,
)
from kvtui.backends.cpu.jit import inlined
from kvtui.backends.cpu.simd import LANES, NARROW, WIDE, Vector, load_row_narrow, store

MICRO_ROWS = 6  # rows of a product at once: their sums fill three quarters of the registers
UNROLL = 4


@inlined
def aligned_empty(count: int) -> ndarray:
    """numba aligns to 32 bytes, and a vector that straddles two cache lines takes twice as long to load."""
    room = np.empty(count + LANES, np.float32)
    first = -np.int64(room.ctypes.data // 4) % LANES
    return room[first : first + count]


@inlined
def widen_rows(rows: tuple, count: int, left: int, width: int, dim: int, into: ndarray) -> None:
    """`width` columns of `count` rows, as float32. `rows` is a pointer, their kind, and the bytes of each."""
    for row in range(count):
        for column in range(0, width, NARROW):
            store(into, row * width + column, load_row_narrow(rows[1], rows[0] + row * rows[2], left + column, dim))


@instruction(types.none)
def _transpose_square(context: Any, b: Any, given: Any, source: Any, target: Any, places: Any) -> Any:
    (start, step, to, stride), vector = jit.unpack_tuple(b, places), ir.VectorType(ir.FloatType(), NARROW)

    def row(which: int, array: Any, first: Any, distance: Any, number: int) -> Any:
        offset = b.add(first, b.mul(distance, I64(number)))
        return element_pointer(context, b, given[which], array, offset, vector)

    rows = [b.load(row(0, source, start, step, number), align=1) for number in range(NARROW)]
    for bit in (1, 2, 4):  # each round swaps one bit of the row's number with that of the lane's
        lower = [lane ^ bit | NARROW if lane & bit else lane for lane in range(NARROW)]
        upper = [lane | NARROW if lane & bit else lane | bit for lane in range(NARROW)]
        rows = [shuffle(b, rows[n & ~bit], rows[n | bit], upper if n & bit else lower) for n in range(NARROW)]
    for number, each in enumerate(rows):
        b.store(each, row(1, target, to, stride, number), align=1)
    return context.get_dummy_value()


@inlined
def transpose(source: ndarray, start: int, rows: int, columns: int, target: ndarray, to: int) -> None:
    """[rows, columns] into [columns, rows]. Both are multiples of eight."""
    for row in range(0, rows, NARROW):
        for column in range(0, columns, NARROW):
            _transpose_square(source, target, (start + row * columns + column, columns, to + column * rows + row, rows))


def _opaque(b: Any, address: Any) -> Any:
    """LLVM would work out each row's address from the last one's, anew for every element."""
    return b.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], side_effect=False)


def make_microkernel(rows: int, prefetches: bool = False) -> Any:
    """Makes `multiply((left, start, row_step, step), (right, first, count), (sums, to, keep), steps)`.

    It multiplies `rows` rows of `left`, whose elements lie `step` apart, by `count` wide vectors of `right`.
    `count` is a multiple of `UNROLL`. `rows` vectors of `sums` become the product, plus `keep` times what they were,
    unless `keep` is None.
    For floats `steps` is None. For int16 words it is `(left's steps, start, row_step, right's steps)`.
    """

    @instruction(types.none)
    def multiply(context: Any, b: Any, given: Any, left: Any, right: Any, sums: Any, steps: Any) -> Any:
        def opened(which: int, parts: Any, element: Any) -> list[Any]:
            values = zip(jit.unpack_tuple(b, parts), given[which], strict=True)
            array, first, *rest = (
                context.cast(b, value, kind, types.int64) if isinstance(kind, types.Integer) else value
                for value, kind in values
            )
            return [element_pointer(context, b, given[which][0], array, first, element), *rest]

        def lines_at(elements: Any, number: Any) -> list[Any]:
            start, kind = b.gep(elements, [b.mul(number, I64(WIDE))]), ir.VectorType(elements.type.pointee, LANES)
            return [b.bitcast(b.gep(start, [I64(at)]), kind.as_pointer()) for at in range(0, WIDE, LANES)]

        is_rounded, before, loop = given[3] != types.none, b.block, b.append_basic_block()
        element, parts = I32 if is_rounded else F32, WIDE // LANES
        (corner, row_step, step), (vectors, count) = opened(0, left, element), opened(1, right, element)
        corners = [b.gep(corner, [b.mul(row_step, I64(row))]) for row in range(rows)]
        if prefetches:
            corners = [_opaque(b, each) for each in corners]
        b.branch(loop)
        b.position_at_end(loop)
        carried = index, *totals = [b.phi(I64), *(b.phi(ir.VectorType(element, LANES)) for _ in range(rows * parts))]
        starts = [b.gep(each, [b.mul(index, step)]) for each in corners]
        if prefetches:
            for start in starts:
                emit_prefetch(b, b.gep(start, [b.mul(row_step, I64(rows))]), 2)
        for ahead in range(UNROLL):
            factors = [b.load(each, align=1) for each in lines_at(vectors, b.add(index, I64(ahead)))]
            for row, start in enumerate(starts):
                one = broadcast(b, b.load(b.gep(start, [b.mul(step, I64(ahead))])), LANES)
                for at, line in enumerate(factors, row * parts):
                    totals[at] = (
                        add_products(b, totals[at], one, line) if is_rounded else multiply_add(b, one, line, totals[at])
                    )
        following = b.add(index, I64(UNROLL))
        for phi, value in zip(carried, [following, *totals], strict=True):
            phi.add_incoming(phi.type(None), before)
            phi.add_incoming(value, loop)
        b.cbranch(b.icmp_signed("<", following, count), loop, after := b.append_basic_block())
        b.position_at_end(after)
        out, keep = opened(2, sums, F32)
        if is_rounded:
            left_steps, apart, right_steps = opened(3, steps, F32)
        for row in range(rows):
            if is_rounded:
                row_factor = broadcast(b, b.load(b.gep(left_steps, [b.mul(apart, I64(row))])), LANES)
            for part, place in enumerate(lines_at(out, I64(row))):
                total = totals[row * parts + part]
                if is_rounded:
                    total = b.fmul(
                        b.fmul(b.sitofp(total, row_factor.type), row_factor), split(b, right_steps, parts)[part]
                    )
                if given[2][2] == Vector(WIDE):
                    total = multiply_add(b, b.load(place, align=1), split(b, keep, parts)[part], total)
                b.store(total, place, align=1)
        return context.get_dummy_value()

    return multiply
