"""A decode step's live attention. The count of live tokens is read on the device, so that a graph can replay it."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda import dense
from kvtui.backends.cuda.overlap import await_inputs, early, meanwhile
from kvtui.backends.partial import Partial


@triton.jit(do_not_specialize=["capacity"])
def _append(
    new_keys: tl.tensor, new_values: tl.tensor, keys: tl.tensor, values: tl.tensor, count: tl.tensor,
    length: tl.tensor, capacity: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    head, column = tl.program_id(0), tl.arange(0, PADDED)
    await_inputs(EARLY)
    slot, inside = tl.load(count), column < DIM
    row = (head * capacity + slot) * DIM + column
    tl.store(keys + row, tl.load(new_keys + head * DIM + column, mask=inside), mask=inside)
    tl.store(values + row, tl.load(new_values + head * DIM + column, mask=inside), mask=inside)
    tl.store(length, slot + 1)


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


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor],
    rows: tuple[Tensor, Tensor],
    count: Tensor,
    scale: float,
    find_context: Callable[[], Partial],
) -> tuple[Tensor, Partial, Partial]:
    kv_heads, capacity, dim = rows[0].shape
    sizes, options = (dim, triton.next_power_of_2(dim)), early(query)

    def attend_live() -> Partial:
        length = torch.empty_like(count)
        _append[(kv_heads,)](*(each.contiguous() for each in new), *rows, count, length, capacity, *sizes, **options)
        return dense.attend(query, *rows, scale, length)

    with meanwhile(attend_live, query.device) as live:
        context = find_context()
    out = query.new_empty(query.shape)
    _merge_both[(len(query),)](context.out.contiguous(), context.lse.contiguous(), *live[:2], out, *sizes, **options)
    return out, context, live
