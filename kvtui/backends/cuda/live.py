"""A decode step's live attention. The count of live tokens and their place are read on the GPU, for a graph's sake."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda import dense
from kvtui.backends.cuda.overlap import await_inputs, early, meanwhile
from kvtui.backends.cuda.slots import located
from kvtui.backends.partial import Partial


@triton.jit(do_not_specialize=["capacity"])
def _append(
    new_keys: tl.tensor, new_values: tl.tensor, keys: tl.tensor, values: tl.tensor, addresses: tl.tensor,
    count: tl.tensor, length: tl.tensor, capacity: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.program_id(0), tl.arange(0, PADDED)
    keys, values = located(keys, addresses, 0), located(values, addresses, 1)
    await_inputs(EARLY)
    earlier, inside = tl.load(count), column < DIM
    row = (head * capacity + earlier % capacity) * DIM + column
    tl.store(keys + row, tl.load(new_keys + head * DIM + column, mask=inside), mask=inside)
    tl.store(values + row, tl.load(new_values + head * DIM + column, mask=inside), mask=inside)
    tl.store(length, tl.minimum(earlier + 1, capacity))


@triton.jit
def _merge_both(
    first_out: tl.tensor, first_lse: tl.tensor, second_out: tl.tensor, second_lse: tl.tensor, out: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.program_id(0), tl.arange(0, PADDED)
    await_inputs(EARLY)
    at, inside = head * DIM + column, column < DIM
    first, second = tl.load(first_out + at, mask=inside), tl.load(second_out + at, mask=inside)
    share = tl.sigmoid(tl.load(second_lse + head) - tl.load(first_lse + head))
    tl.store(out + at, first + share * (second - first), mask=inside)


def append_and_attend(
    query: Tensor,
    new: tuple[Tensor, Tensor],
    rows: tuple[Tensor, Tensor],
    count: Tensor,
    scale: float,
    addresses: Tensor | None,
) -> Partial:
    """Store one token's K and V after `count` [1] others, and attend to all. Once `rows` are full, they are a ring.

    With `addresses` [2], those are where the keys and values really are, and `rows` only give their shape and type.
    """
    (kv_heads, capacity, dim), length = rows[0].shape, torch.empty_like(count)
    fresh, sizes = (each.contiguous() for each in new), (capacity, dim, triton.next_power_of_2(dim))
    _append[(kv_heads,)](*fresh, *rows, addresses, count, length, *sizes, **early(query))
    return dense.attend(query, *rows, scale, length, addresses=addresses)


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor],
    rows: tuple[Tensor, Tensor],
    count: Tensor,
    scale: float,
    find_context: Callable[[], Partial],
    addresses: Tensor | None = None,
) -> tuple[Tensor, Partial, Partial]:
    dim = query.shape[2]
    sizes, options = (dim, triton.next_power_of_2(dim)), early(query)
    with meanwhile(lambda: append_and_attend(query, new, rows, count, scale, addresses), query.device) as live:
        context = find_context()
    out = query.new_empty(query.shape)
    _merge_both[(len(query),)](context.out.contiguous(), context.lse.contiguous(), *live[:2], out, *sizes, **options)
    return out, context, live
