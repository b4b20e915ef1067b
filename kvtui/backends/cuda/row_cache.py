"""Rows that were read from RAM lately, kept on the device, so that each crosses the bus once.

The heads of a group share rows, every step reads the context's ends, and about half of a step's rows were read by the
step before. Position p can only lie in slot p % slots of its KV head.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.dense import row_stride
from kvtui.backends.kv import KV

_PROGRAMS = 640  # of one warp: enough to fill the bus, and few enough to leave the card to other kernels


class RowCache(NamedTuple):
    keys: Tensor  # [kv_heads, slots, width], with the strides of the rows in RAM
    values: Tensor
    positions: Tensor  # [kv_heads, slots] int32; -1 in an empty slot
    claimed: Tensor  # [kv_heads, slots] int32: set by `fetch`, and cleared by the kernel that reads the rows

    @classmethod
    def for_rows(cls, keys: Tensor, values: Tensor, slots: int, device: torch.device) -> "RowCache":
        held = KV(keys, values).room_for(slots, device)
        claimed = torch.zeros(len(keys), slots, dtype=torch.int32, device=device)
        return cls(*held, claimed - 1, claimed)


@triton.jit(do_not_specialize=["count", "per_head", "length", "slots"])
def _fetch_rows(
    wanted: tl.tensor, keys: tl.tensor, values: tl.tensor, cache: tl.tensor, count: tl.tensor, per_head: tl.tensor,
    length: tl.tensor, slots: tl.tensor, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr, KEY_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """The first program to ask for a slot decides what it holds. Another row that maps there is read from RAM."""
    column = tl.arange(0, PADDED)
    for at in range(tl.program_id(0), count, tl.num_programs(0)):
        position, head = tl.load(wanted + at).to(tl.int32), at // per_head
        slot, row = head * slots + position % slots, head * length.to(tl.int64) + position
        held = tl.load(cache[2] + slot)
        if (tl.atomic_xchg(cache[3] + slot, 1, sem="relaxed") == 0) & (held != position):
            k = tl.load(keys + row * KEY_STRIDE + column, mask=column < KEY_WIDTH)
            v = tl.load(values + row * STRIDE + column, mask=column < WIDTH)
            tl.store(cache[0] + slot * KEY_STRIDE + column, k, mask=column < KEY_WIDTH)
            tl.store(cache[1] + slot * STRIDE + column, v, mask=column < WIDTH)
            tl.store(cache[2] + slot, position)


def fetch(cache: RowCache, keys: Tensor, values: Tensor, positions: Tensor) -> None:
    """Bring in the rows at positions [heads, queries, count] that it lacks. Allocates nothing."""
    count, (kv_heads, length, width) = positions.numel(), values.shape
    _fetch_rows[(min(count, _PROGRAMS),)](
        positions, keys, values, tuple(cache), count, count // kv_heads, length, cache.keys.shape[1], keys.shape[2],
        width, row_stride(keys), row_stride(values), triton.next_power_of_2(max(width, keys.shape[2])), num_warps=1,
    )  # fmt: skip
