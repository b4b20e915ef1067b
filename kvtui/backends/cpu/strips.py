"""What the kernels for many tokens share: scratch, the inner product, and functions of a whole strip."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import ndarray

from kvtui.backends.cpu.jit import inlined, unpack_tuple
from kvtui.backends.cpu.pairs import add_products
from kvtui.backends.cpu.simd import (
    LANES,
    STRIP,
    _address,
    _broadcast,
    _call,
    _fma,
    _instruction,
    _shuffle,
    load_row,
    store,
    strip,
)
from kvtui.backends.cpu.tiles import _all, _cut

LINE = 16  # floats
SIX = 6  # rows of a product at once: their sums fill three quarters of the registers
UNROLL = 4
_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
# The polynomial with the least relative error from 2^x between -0.5 and 0.5, highest power first.
_POWER_OF_TWO = (0.001326472731, 0.009671512991, 0.05550733581, 0.2402224243, 0.6931470037, 1.0)


@inlined
def aligned_empty(count: int) -> ndarray:
    """numba aligns to 32 bytes, and a vector that straddles two cache lines takes twice as long to load."""
    room = np.empty(count + LINE, np.float32)
    first = -np.int64(room.ctypes.data // 4) % LINE
    return room[first : first + count]


@inlined
def widen_rows(rows: ndarray, first: int, count: int, left: int, width: int, dim: int, into: ndarray) -> None:
    """`width` columns of `count` stored rows, as float32."""
    for row in range(count):
        for column in range(0, width, LANES):
            store(into, row * width + column, load_row(rows, (first + row) * rows.shape[1], left + column, dim))


@_instruction(types.none)
def _transpose_square(context: Any, builder: Any, given: Any, source: Any, target: Any, places: Any) -> Any:
    (start, step, to, stride), vector = unpack_tuple(builder, places), ir.VectorType(ir.FloatType(), LANES)

    def row(which: int, array: Any, first: Any, distance: Any, number: int) -> Any:
        offset = builder.add(first, builder.mul(distance, _I64(number)))
        return _address(context, builder, given[which], array, offset, vector)

    rows = [builder.load(row(0, source, start, step, number), align=1) for number in range(LANES)]
    for bit in (1, 2, 4):  # each round swaps one bit of the row's number with that of the lane's
        lower = [lane ^ bit | LANES if lane & bit else lane for lane in range(LANES)]
        upper = [lane | LANES if lane & bit else lane | bit for lane in range(LANES)]
        rows = [_shuffle(builder, rows[n & ~bit], rows[n | bit], upper if n & bit else lower) for n in range(LANES)]
    for number, each in enumerate(rows):
        builder.store(each, row(1, target, to, stride, number), align=1)
    return context.get_dummy_value()


@inlined
def transpose(source: ndarray, start: int, rows: int, columns: int, target: ndarray, to: int) -> None:
    """[rows, columns] into [columns, rows]. Both are multiples of eight."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            _transpose_square(source, target, (start + row * columns + column, columns, to + column * rows + row, rows))


def _prefetch(builder: Any, address: Any) -> None:
    byte = builder.bitcast(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, _I32(0), _I32(2), _I32(1))


@_instruction(types.none)
def prefetch_far(context: Any, builder: Any, given: Any, array: Any, offset: Any) -> Any:
    """Into the second-level cache."""
    _prefetch(builder, _address(context, builder, given[0], array, offset, ir.FloatType()))
    return context.get_dummy_value()


def _opaque(builder: Any, address: Any) -> Any:
    """LLVM would work out each row's address from the last one's, anew for every element."""
    return builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], side_effect=False)


def rows_times_strips(rows: int, prefetches: bool = False) -> Any:
    """Makes `multiply((left, start, row_step, step), (right, first, count), (sums, to, keep), steps)`.

    It multiplies `rows` rows of `left`, whose elements lie `step` apart, by `count` strips of `right`, a multiple of
    `UNROLL`. As many strips of `sums` become that, plus `keep` times what they were, unless `keep` is None.
    For floats `steps` is None. For words of `pairs` it is `(left's steps, start, row_step, right's steps)`.
    """

    @_instruction(types.none)
    def multiply(context: Any, b: Any, given: Any, left: Any, right: Any, sums: Any, steps: Any) -> Any:
        def opened(which: int, parts: Any, element: Any) -> list[Any]:
            values = zip(unpack_tuple(b, parts), given[which], strict=True)
            array, first, *rest = (
                context.cast(b, value, kind, types.int64) if isinstance(kind, types.Integer) else value
                for value, kind in values
            )
            return [_address(context, b, given[which][0], array, first, element), *rest]

        def lines_at(elements: Any, number: Any) -> list[Any]:
            start, kind = b.gep(elements, [b.mul(number, _I64(STRIP))]), ir.VectorType(elements.type.pointee, LINE)
            return [b.bitcast(b.gep(start, [_I64(at)]), kind.as_pointer()) for at in range(0, STRIP, LINE)]

        is_rounded, before, loop = given[3] != types.none, b.block, b.append_basic_block()
        element, parts = _I32 if is_rounded else _F32, STRIP // LINE
        (corner, row_step, step), (strips, count) = opened(0, left, element), opened(1, right, element)
        corners = [b.gep(corner, [b.mul(row_step, _I64(row))]) for row in range(rows)]
        if prefetches:
            corners = [_opaque(b, each) for each in corners]
        b.branch(loop)
        b.position_at_end(loop)
        carried = index, *totals = [b.phi(_I64), *(b.phi(ir.VectorType(element, LINE)) for _ in range(rows * parts))]
        starts = [b.gep(each, [b.mul(index, step)]) for each in corners]
        if prefetches:
            for start in starts:
                _prefetch(b, b.gep(start, [b.mul(row_step, _I64(rows))]))
        for ahead in range(UNROLL):
            factors = [b.load(each, align=1) for each in lines_at(strips, b.add(index, _I64(ahead)))]
            for row, start in enumerate(starts):
                one = _broadcast(b, b.load(b.gep(start, [b.mul(step, _I64(ahead))])), LINE)
                for at, line in enumerate(factors, row * parts):
                    totals[at] = (
                        add_products(b, totals[at], one, line) if is_rounded else _fma(b, one, line, totals[at])
                    )
        following = b.add(index, _I64(UNROLL))
        for phi, value in zip(carried, [following, *totals], strict=True):
            phi.add_incoming(phi.type(None), before)
            phi.add_incoming(value, loop)
        b.cbranch(b.icmp_signed("<", following, count), loop, after := b.append_basic_block())
        b.position_at_end(after)
        out, keep = opened(2, sums, _F32)
        if is_rounded:
            left_steps, apart, right_steps = opened(3, steps, _F32)
        for row in range(rows):
            if is_rounded:
                row_factor = _broadcast(b, b.load(b.gep(left_steps, [b.mul(apart, _I64(row))])), LINE)
            for part, place in enumerate(lines_at(out, _I64(row))):
                total = totals[row * parts + part]
                if is_rounded:
                    total = b.fmul(
                        b.fmul(b.sitofp(total, row_factor.type), row_factor), _cut(b, right_steps, parts)[part]
                    )
                if given[2][2] == strip:
                    total = _fma(b, b.load(place, align=1), _cut(b, keep, parts)[part], total)
                b.store(total, place, align=1)
        return context.get_dummy_value()

    return multiply


def _exp2(builder: Any, x: Any) -> Any:
    # The last bit of this sum is worth 1, so the addition rounds, and leaves the biased exponent in the low bits.
    ints, carrier = ir.VectorType(_I32, x.type.count), _all(x.type, 1.5 * 2**23 + 127)
    moved = builder.fadd(x, carrier)
    rest, series = builder.fsub(x, builder.fsub(moved, carrier)), _all(x.type, _POWER_OF_TWO[0])
    for coefficient in _POWER_OF_TWO[1:]:
        series = _fma(builder, series, rest, _all(x.type, coefficient))
    power = builder.bitcast(builder.shl(builder.bitcast(moved, ints), _all(ints, 23)), x.type)
    return builder.select(
        builder.fcmp_ordered("<", x, _all(x.type, -100.0)), _all(x.type, 0.0), builder.fmul(series, power)
    )


@_instruction(strip)
def exp2(context: Any, builder: Any, given: Any, x: Any) -> Any:
    """For x <= 0, to 2e-7. Below -100 it gives 0, as products that are subnormal take a hundred cycles."""
    return _exp2(builder, x)


@_instruction(strip)
def logistic(context: Any, builder: Any, given: Any, x: Any) -> Any:
    size, one = _call(builder, f"llvm.fabs.v{x.type.count}f32", x.type, x), _all(x.type, 1.0)
    small = _exp2(builder, builder.fmul(size, _all(x.type, -math.log2(math.e))))
    is_positive = builder.fcmp_ordered(">", x, _all(x.type, 0.0))
    return builder.fdiv(builder.select(is_positive, one, small), builder.fadd(one, small))
