"""A decode pass's attention metadata on the GPU. The kernels read it, so one graph serves any mix of sequences.

A slot is named by the address of its own table [layers, 3] of addresses: of K and V, or of the convolution state, the
recurrent state and the log of drafts.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.kv import KV

PASS_TOKENS = 16  # the most tokens in a decode pass
ADDRESSES = 3  # for each layer in a slot's table

# A token's fields. LIVE counts the rows before it. FOLLOWS is 1 if its picks are compared with the token's before it.
SLOT, POSITION, LIVE, CAPACITY, FOLLOWS, IS_PADDING = range(TOKEN_FIELDS := 6)
# A span's fields, after its SLOT. REPLAYED counts the accepted drafts that recurrent layers replay before it, and ROW
# the tokens and the replayed drafts of all earlier spans.
FIRST, TOKENS, DRAFTS, REPLAYED, ROW, PADDING = range(1, 7)
SPAN_FIELDS = 8


class TableSpan(NamedTuple):
    """One sequence's part of a pass."""

    slot: int
    ids: list[int]
    position: int = 0  # of its first token
    live: int = 0
    capacity: int = 0
    drafts: int = 0  # its last tokens, which may be rejected
    replayed: int = 0


class PassTable(NamedTuple):
    """Views of one tensor, so that one copy brings them to the GPU."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    tokens: Tensor  # [tokens, TOKEN_FIELDS]
    spans: Tensor  # [tokens, SPAN_FIELDS], with zeros after the last span

    @staticmethod
    def pack(spans: list[TableSpan], size: int) -> Tensor:
        """Build the table on the host. Padding repeats the last token, so it needs no expert and no row of its own."""
        ids, positions, tokens, rows, replayed = list[int](), list[int](), list[int](), list[int](), 0
        for slot, own, position, live, capacity, drafts, replays in spans:
            rows += slot, len(ids), len(own), drafts, replays, len(ids) + replayed, 0, 0
            for at in range(len(own)):
                tokens += slot, position + at, live + at, capacity, at >= max(1, len(own) - drafts), 0
            ids += own
            positions += range(position, position + len(own))
            replayed += replays
        rows[PADDING - SPAN_FIELDS] = padding = size - len(ids)
        flat = ids + (ids[-1:] or [0]) * padding + positions + (positions[-1:] or [0]) * padding + tokens
        flat += [*(tokens[-TOKEN_FIELDS:-1] or [0] * IS_PADDING), 1] * padding
        flat += rows + [0] * (SPAN_FIELDS * (size - len(spans)))
        return torch.from_numpy(np.array(flat, np.int64))  # several times faster than `torch.tensor`

    @staticmethod
    def unpack(flat: Tensor) -> "PassTable":
        size = len(flat) // (2 + TOKEN_FIELDS + SPAN_FIELDS)
        ids, positions, tokens, spans = flat.split([size, size, size * TOKEN_FIELDS, size * SPAN_FIELDS])
        return PassTable(ids, positions, tokens.view(size, -1), spans.view(size, -1))


class TableRows(NamedTuple):
    """One attention layer's live rows, in all the slots of a pass."""

    tokens: Tensor  # as in `PassTable`
    layer: int  # the model's number for it
    like: KV  # any slot's rows, for their type, and for a ring's size
    error_bars: Tensor | None = None  # its part of [tokens, 2, layers, heads], filled if the context predicts its error
