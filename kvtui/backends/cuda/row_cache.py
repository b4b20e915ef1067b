"""Rows that were read from RAM lately, kept on the device, so that each crosses the bus once.

Heads and tokens share rows, and most of a step's rows were read by the steps before. The cache is set-associative, and
a set gives up its least recently used row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.choose import Chosen
from kvtui.backends.cuda.dense import row_stride
from kvtui.backends.cuda.scan import end_count
from kvtui.backends.kv import KV
from kvtui.backends.sketch import FIRST_KEYS

WAYS = 16  # slots in a set
_ROWS, _PARTS = 16, 16  # a program's rows at once, and the programs of a query


class RowCache(NamedTuple):
    keys: Tensor  # [kv_heads, slots, width], with the strides of the rows in RAM
    values: Tensor
    entries: Tensor  # [kv_heads, slots] int64, as `_claim` takes them; an item is a position
    clock: Tensor  # [1] int64: the kernel that reads the rows advances it
    fetched: Tensor  # [1] int64: how many rows have crossed the bus
    end_keys: Tensor  # [kv_heads, ends, width]: they are scored before any row is chosen

    @classmethod
    def for_rows(cls, keys: Tensor, values: Tensor, slots: int, device: torch.device) -> "RowCache":
        """`slots` is rounded up to whole sets."""
        slots, length = slots + -slots % WAYS, keys.shape[1]
        entries = torch.full((len(keys), slots), -1, dtype=torch.int64, device=device)
        last = length - max(0, end_count(length) - FIRST_KEYS)
        ends = torch.cat([keys[:, :FIRST_KEYS], keys[:, last:]], 1).to(device)
        return cls(*KV(keys, values).room_for(slots, device), entries, entries.new_zeros(1), entries.new_zeros(1), ends)

    def clear(self) -> None:
        self.entries.fill_(-1)


@triton.jit
def _claim(
    entries: tl.tensor, sets: tl.tensor, item: tl.tensor, wanted: tl.tensor, now: tl.tensor, WAYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slot of each wanted item [items] in its set [items], and whether this program must fill it.

    An entry is `last use << 32 | item`, or -1. Of all the programs that want an item, one is told to fill its slot, so
    only a later kernel may read it. No slot that is in use `now` is given away: if that leaves none, the slot is -1.
    There must be at least two of `items * WAYS` for each thread, or threads could see one entry at different times.
    """
    way, entry = tl.arange(0, WAYS), now << 32 | item.to(tl.int64)
    slot, is_new, pending = tl.full(item.shape, -1, tl.int32), tl.zeros(item.shape, tl.int32), wanted.to(tl.int32)
    while tl.max(pending, 0) > 0:
        held = tl.load(entries + sets[:, None] * WAYS + way, mask=pending[:, None] > 0, other=-1, volatile=True)
        best = tl.argmin(tl.where(held.to(tl.int32) == item[:, None], -2, (held >> 32).to(tl.int32)), 1)
        old, cell = tl.sum(tl.where(way[None, :] == best[:, None], held, 0), 1), sets * WAYS + best
        is_hit, is_tried = old.to(tl.int32) == item, (pending > 0) & (old >> 32 != now)
        # It has no mask, so the others compare with a value that no entry has.
        is_won = is_tried & (tl.atomic_cas(entries + cell, tl.where(is_tried, old, -2), entry, sem="relaxed") == old)
        slot = tl.where(is_won | ((pending > 0) & ~is_tried & is_hit), cell, slot)
        is_new, pending = is_new | (is_won & ~is_hit).to(tl.int32), (is_tried & ~is_won).to(tl.int32)
    return slot, is_new > 0


@triton.jit(do_not_specialize=["rows", "room", "length", "sets"])
def _fetch_rows(
    positions: tl.tensor, counts: tl.tensor, slots: tl.tensor, keys: tl.tensor, values: tl.tensor, cache: tl.tensor,
    rows: tl.tensor, room: tl.tensor, length: tl.tensor, sets: tl.tensor, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    KEY_STRIDE: tl.constexpr, STRIDE: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, WAYS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)[None, :]
    head, count, now = tl.program_id(1) // rows, tl.load(counts + row), tl.load(cache[3])
    for first in tl.range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS, num_stages=1):
        pick = first + tl.arange(0, ROWS)
        position = tl.load(positions + row * room + pick, mask=pick < count, other=0)
        slot, is_new = _claim(cache[2], head * sets + position % sets, position, pick < count, now, WAYS)
        source, target = (head * length.to(tl.int64) + position)[:, None], slot.to(tl.int64)[:, None]
        of_keys, of_values = is_new[:, None] & (column < KEY_WIDTH), is_new[:, None] & (column < WIDTH)
        k = tl.load(keys + source * KEY_STRIDE + column, mask=of_keys)
        v = tl.load(values + source * STRIDE + column, mask=of_values)
        crossing = tl.sum((is_new | ((slot < 0) & (pick < count))).to(tl.int64), 0)
        tl.atomic_add(cache[4], crossing, mask=crossing > 0, sem="relaxed")
        tl.store(slots + row * room + pick, slot, mask=pick < count)
        tl.store(cache[0] + target * KEY_STRIDE + column, k, mask=of_keys)
        tl.store(cache[1] + target * STRIDE + column, v, mask=of_values)


def fetch(cache: RowCache, keys: Tensor, values: Tensor, chosen: Chosen) -> Tensor:
    """Bring in the chosen rows that it lacks, and return their slots. A row with slot -1 is to be read from RAM."""
    (heads, queries, room), (kv_heads, length, width) = chosen.positions.shape, values.shape
    slots = torch.empty_like(chosen.positions)
    _fetch_rows[_PARTS, heads * queries](
        *chosen, slots, keys, values, tuple(cache[:5]), heads // kv_heads * queries, room, length,
        cache.entries.shape[1] // WAYS, keys.shape[2], width, row_stride(keys), row_stride(values),
        triton.next_power_of_2(max(width, keys.shape[2])), _ROWS, WAYS,
    )  # fmt: skip
    return slots
