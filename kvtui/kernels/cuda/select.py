"""The largest few of many scores. `torch.topk` over a million takes nearly as long as the scan that made them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

FAN = 16  # scores under one maximum
_TILE = 8192  # what one program can hold in registers


@triton.jit(do_not_specialize=["width", "parent_count", "count"])
def _select(
    values: tl.tensor, parents: tl.tensor, chosen: tl.tensor, width: tl.tensor, parent_count: tl.tensor,
    count: tl.tensor, TILE: tl.constexpr, FAN: tl.constexpr, HAS_PARENTS: tl.constexpr,
) -> None:  # fmt: skip
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    if HAS_PARENTS:
        valid = slot < parent_count * FAN
        index = tl.load(parents + row * parent_count + slot // FAN, mask=valid, other=0).to(tl.int32) * FAN + slot % FAN
    else:
        valid, index = slot < width, slot
    bits = tl.load(values + row * width + index, mask=valid, other=0.0).to(tl.int32, bitcast=True)
    rank = tl.where(valid, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), -(2**31))  # ordered as the floats are
    # Bisect until exactly `count` reach `low`, or ties at `low` prevent that.
    low, high = tl.full([], 1 - 2**31, tl.int64), tl.full([], 2**31, tl.int64)
    reached = tl.sum(valid.to(tl.int32), 0)
    while (reached != count) & (high - low > 1):
        middle = (low + high) >> 1
        found = tl.sum((rank >= middle.to(tl.int32)).to(tl.int32), 0)
        low, high = tl.where(found >= count, middle, low), tl.where(found >= count, high, middle)
        reached = tl.where(found >= count, found, reached)
    above, level = rank > low.to(tl.int32), rank == low.to(tl.int32)
    # One running sum counts both kinds; those at the bound come last, and only as many as there is room for.
    order = tl.cumsum(above.to(tl.int32) + (level.to(tl.int32) << 16), 0)
    place = tl.where(above, order & 0xFFFF, tl.sum(above.to(tl.int32), 0) + (order >> 16)) - 1
    tl.store(chosen + row * count + place, index, mask=(above | level) & (place < count))


def _best_under(values: Tensor, parents: Tensor | None, count: int) -> Tensor:
    width = values.shape[-1]
    among = width if parents is None else parents.shape[-1] * FAN
    count = min(count, among)
    chosen = values.new_empty(*values.shape[:-1], count, dtype=torch.int64)
    tile = max(256, triton.next_power_of_2(among))
    _select[(values.numel() // width,)](
        values,
        parents,
        chosen,
        width,
        among // FAN,
        count,
        tile,
        FAN,
        parents is not None,
        num_warps=max(2, tile // 512),
    )
    return chosen


def largest(values: Tensor, count: int, maxima: Tensor | None = None) -> Tensor:
    """Indices [..., count] of the largest in each row, in no order. `maxima` are those of each FAN values.

    The `count` largest values all lie under the `count` largest maxima, so each level narrows the next.
    """
    if values.shape[-1] <= _TILE:
        return _best_under(values, None, count)
    if count * FAN > _TILE or values.shape[-1] % FAN:
        return values.topk(count, sorted=False).indices
    maxima = values.unflatten(-1, (-1, FAN)).amax(-1) if maxima is None else maxima
    return _best_under(values, largest(maxima, count), count)
