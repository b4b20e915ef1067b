"""Finding a sequence's tensors by addresses that are read on the GPU, so that one graph serves every sequence."""

import triton
import triton.language as tl
from torch import Tensor

_WORDS = 4096


@triton.jit
def located(like: tl.tensor, addresses: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """A pointer of the same type as `like`, to `addresses[INDEX]`. Without addresses, it is `like` itself."""
    if addresses is not None:
        like = tl.multiple_of(tl.load(addresses + INDEX).to(like.dtype), 16)
    return like


@triton.jit
def _copy_states(addresses: tl.tensor, table: tl.tensor, BACK: tl.constexpr, WORDS: tl.constexpr) -> None:
    row, at = table + 3 * tl.program_id(1), tl.program_id(0) * WORDS + tl.arange(0, WORDS)
    own = tl.load(addresses + tl.load(row)).to(tl.pointer_type(tl.int32)) + at
    staged, inside = tl.load(row + 1).to(tl.pointer_type(tl.int32)) + at, at < tl.load(row + 2) // 4
    if BACK:
        tl.store(own, tl.load(staged, inside), inside)
    else:
        tl.store(staged, tl.load(own, inside), inside)


def copy_states(addresses: Tensor, table: Tensor, largest: int, back: bool) -> None:
    """Copy a slot's tensors to others, or `back`, in one launch. `largest` is the most bytes in one of them.

    Each row of `table` [tensors, 3] has an index into the slot's `addresses`, the other's address, and their bytes.
    """
    _copy_states[triton.cdiv(largest, 4 * _WORDS), len(table)](addresses, table, back, _WORDS)
