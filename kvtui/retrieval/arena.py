"""How an arena is split between live tokens, a resident prefix of the context and a ring of pages."""

import math
from typing import NamedTuple

import torch

from kvtui.errors import KvtuiError
from kvtui.units import format_bytes

MIN_PAGE_TOKENS = 256
MIN_SLOTS = 2  # one being read while the next is filled
_SLOTS = 4
_RING_SHARE = 8  # the ring takes at most this fraction of the arena, unless its smallest size is more
# Large enough that a copy dwarfs its launch; on a CPU, small enough that the ring stays in the last-level cache.
_PAGE_BYTES = {"cuda": 64 * 2**20, "cpu": 4 * 2**20}


class Split(NamedTuple):
    resident: int  # tokens
    page: int = 0  # tokens of one layer
    slots: int = 0


def split_arena(
    arena: int, reserved: int, length: int, layers: int, row_bytes: int, device: torch.device, limit: int | None = None
) -> Split:
    """`row_bytes` is one token of one layer; `reserved` is what live tokens take; `limit` caps the resident prefix."""
    room, whole = arena - reserved, length * layers * row_bytes
    all_allowed = limit is None or limit >= length
    if all_allowed and whole <= room:
        return Split(length)
    smallest_ring = MIN_SLOTS * MIN_PAGE_TOKENS * row_bytes
    if room < smallest_ring:
        smallest = reserved + (min(smallest_ring, whole) if all_allowed else smallest_ring)
        raise KvtuiError(
            f"An arena of {format_bytes(arena)} is too small: live tokens take {format_bytes(reserved)} and the ring "
            f"at least {format_bytes(smallest_ring)}. The smallest that works is {smallest:,} bytes: "
            f"use --arena {math.ceil(smallest / 2**20)}MiB or more."
        )
    ring_tokens = min(room // _RING_SHARE, _SLOTS * _PAGE_BYTES[device.type]) // row_bytes
    slots = _SLOTS if ring_tokens >= _SLOTS * MIN_PAGE_TOKENS else MIN_SLOTS
    page = max(1, min(ring_tokens // slots, length) // MIN_PAGE_TOKENS) * MIN_PAGE_TOKENS
    resident = (room - slots * page * row_bytes) // (layers * row_bytes)
    return Split(resident if limit is None else min(resident, limit), page, slots)
