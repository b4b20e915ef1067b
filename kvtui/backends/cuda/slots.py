"""Finding a sequence's tensors by addresses that are read on the GPU, so that one graph serves every sequence."""

import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import pass_table

_WORDS = 4096
_SLOT, _ADDRESSES = tl.constexpr(pass_table.SLOT), tl.constexpr(pass_table.ADDRESSES)


@triton.jit
def located(like: tl.tensor, fields: tl.tensor, layer: tl.tensor, index: tl.tensor) -> tl.tensor:
    """A pointer of the type of `like`, to one of a layer's tensors in the slot of a token's or a span's `fields`."""
    addresses = tl.load(fields + _SLOT).to(tl.pointer_type(tl.int64))
    return tl.multiple_of(tl.load(addresses + layer * _ADDRESSES + index).to(like.dtype), 16)


@triton.jit
def _copy_states(spans: tl.tensor, copies: tl.tensor, BACK: tl.constexpr, WORDS: tl.constexpr) -> None:
    row, at = copies + 4 * tl.program_id(1), tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    staged, inside = tl.load(row + 2).to(tl.pointer_type(tl.int32)), at < tl.load(row + 3) // 4
    own = located(staged, spans, tl.load(row), tl.load(row + 1))
    if BACK:
        tl.store(own + at, tl.load(staged + at, inside), inside)
    else:
        tl.store(staged + at, tl.load(own + at, inside), inside)


def copy_states(spans: Tensor, copies: Tensor, largest: int, back: bool) -> None:
    """Copy tensors of the first span's slot to others, or `back`, in one launch. `largest` is the most bytes in one.

    Each row of `copies` [tensors, 4] has a layer, an index among its tensors, the other's address, and their bytes.
    """
    _copy_states[triton.cdiv(largest, 4 * _WORDS), len(copies)](spans, copies, back, _WORDS)
