"""A decode pass's attention over live tokens and sliding windows, for all its sequences in one launch.

Each token has programs of its own, which split its keys by their count alone. So nothing else changes its sums.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import pass_table
from kvtui.backends.cuda import dense
from kvtui.backends.cuda.dense import attend_tile, load_rows
from kvtui.backends.cuda.overlap import await_inputs, early, meanwhile, waiter
from kvtui.backends.cuda.slots import located
from kvtui.backends.partial import LiveLse, Partial, with_sink
from kvtui.backends.pass_table import TableRows

_PARTS = 32
_FIELDS, _IS_PADDING = tl.constexpr(pass_table.TOKEN_FIELDS), tl.constexpr(pass_table.IS_PADDING)
_POSITION, _LIVE, _CAPACITY = map(tl.constexpr, (pass_table.POSITION, pass_table.LIVE, pass_table.CAPACITY))


@triton.jit
def _place(fields: tl.tensor, RING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A token's index among its keys, and the rows that hold them. A ring counts from the start of the context."""
    if RING:
        index, capacity = tl.load(fields + _POSITION).to(tl.int32), RING
    else:
        index, capacity = tl.load(fields + _LIVE).to(tl.int32), tl.load(fields + _CAPACITY).to(tl.int32)
    return index, capacity


@triton.jit(do_not_specialize=["layer", "key_head", "key_token", "value_head", "value_token"])
def _append(
    new_keys: tl.tensor, new_values: tl.tensor, like: tl.tensor, tokens: tl.tensor, layer: tl.tensor,
    key_head: tl.tensor, key_token: tl.tensor, value_head: tl.tensor, value_token: tl.tensor, DIM: tl.constexpr,
    PADDED: tl.constexpr, RING: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, head, column = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)
    fields = tokens + token * _FIELDS
    keys, values = located(like, fields, layer, 0), located(like, fields, layer, 1)
    index, capacity = _place(fields, RING)
    row = (head * capacity + index % capacity) * DIM + column
    inside = column < tl.where(tl.load(fields + _IS_PADDING) == 0, DIM, 0)
    await_inputs(EARLY)
    tl.store(keys + row, tl.load(new_keys + head * key_head + token * key_token + column, inside), inside)
    tl.store(values + row, tl.load(new_values + head * value_head + token * value_token + column, inside), inside)


@triton.jit(do_not_specialize=["layer", "count"])
def _attend_live(
    query: tl.tensor, like: tl.tensor, tokens: tl.tensor, out: tl.tensor, lse: tl.tensor, layer: tl.tensor,
    count: tl.tensor, scale: tl.tensor, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
    RING: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, head, part = tl.program_id(0) % count, tl.program_id(1).to(tl.int64), tl.program_id(2)
    member, column = tl.program_id(0) // count * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    fields, row = tokens + token * _FIELDS, (head * GROUP + member) * count + token
    keys, values = located(like, fields, layer, 0), located(like, fields, layer, 1)
    index, capacity = _place(fields, RING)
    oldest = tl.maximum(index + 1 - WINDOW, 0) if RING else 0
    share = tl.cdiv(tl.cdiv(index + 1 - oldest, tl.num_programs(2)), KEYS) * KEYS
    start, slot = oldest + part * share, row * tl.num_programs(2) + part
    await_inputs(EARLY)
    if start > index:
        tl.store(lse + slot, float("-inf"), member < GROUP)
    else:
        q = load_rows(query, row * DIM, member < GROUP, DIM, PADDED, 0).to(tl.float32)
        peak, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, PADDED], tl.float32)
        for first in range(start, tl.minimum(index + 1, start + share), KEYS):
            key = first + tl.arange(0, KEYS)
            at, seen = (head * capacity + (key % RING if RING else key)) * DIM, key <= index
            k, v = load_rows(keys, at, seen, DIM, PADDED, 0), load_rows(values, at, seen, DIM, PADDED, 0)
            _, peak, mass, sums = attend_tile(q, k, v, seen, scale, peak, mass, sums)
        tl.store(out + slot[:, None] * DIM + column, sums / mass[:, None], (member < GROUP)[:, None] & (column < DIM))
        tl.store(lse + slot, peak + tl.log(mass), member < GROUP)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["bars"])
def _merge_both(
    first_out: tl.tensor, first_lse: tl.tensor, second_out: tl.tensor, second_lse: tl.tensor, squared: tl.tensor,
    rows_read: tl.tensor, bars: tl.tensor, out: tl.tensor, count: tl.tensor, BAR_STRIDE: tl.constexpr,
    DIM: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, PADDED)
    await_inputs(EARLY)
    at, inside = row * DIM + column, column < DIM
    first, second = tl.load(first_out + at, inside, 0.0), tl.load(second_out + at, inside, 0.0)
    lead = tl.load(second_lse + row) - tl.load(first_lse + row)
    if bars is not None:
        error, read = tl.sqrt(tl.load(squared + row)) * tl.sigmoid(-lead), tl.load(rows_read + row)
    merged = first + tl.sigmoid(lead) * (second - first)
    tl.store(out + at, merged, mask=inside)
    if bars is not None:
        bars += row % count * 2 * BAR_STRIDE + row // count
        tl.store(bars, error / tl.maximum(tl.sqrt(tl.sum(merged * merged, 0)), 1e-12))
        tl.store(bars + BAR_STRIDE, read.to(tl.float32))


def _append_and_attend(
    query: Tensor, new: tuple[Tensor, Tensor], rows: TableRows, scale: float, window: int
) -> Partial:
    (heads, count, dim), like, options = query.shape, rows.like.keys, early(query)
    sizes, group = (dim, triton.next_power_of_2(dim), like.shape[1] if window else 0), heads // len(like)
    keys, values = (each if each.stride(2) == 1 else each.contiguous() for each in new)
    _append[count, len(like)](
        keys, values, like, rows.tokens, rows.layer, *keys.stride()[:2], *values.stride()[:2], *sizes, **options
    )
    at_once, together = dense.keys_at_once(like, dim, query.device), dense.rows_at_once(dim, query.device)
    parts = min(_PARTS, triton.cdiv(window, at_once)) if window else _PARTS
    out, lse = dense.new_parts(query, parts)
    _attend_live[count * triton.cdiv(group, together), len(like), parts](
        query.contiguous(), like, rows.tokens, out, lse, rows.layer, count, scale, group, *sizes, window, together,
        at_once, num_stages=dense.stages_for(like, dim, 2), **options,
    )  # fmt: skip
    return dense.merge_parts(out, lse, columns=min(64, dim & -dim))


def decode_attention(
    query: Tensor,
    new: tuple[Tensor, Tensor],
    rows: TableRows,
    scale: float,
    find_context: Callable[[LiveLse], Partial] | None,
    sink: Tensor | None = None,
    window: int = 0,
) -> tuple[Tensor, Partial | None, Partial]:
    def attend() -> tuple[Partial, Callable[[], None]]:
        return with_sink(_append_and_attend(query, new, rows, scale, window), sink), waiter(query.device)

    if find_context is None:
        live = with_sink(_append_and_attend(query, new, rows, scale, window), sink)
        return live.out, None, live
    with meanwhile(attend, query.device) as (live, wait):

        def live_lse() -> Tensor:
            wait()
            return live.lse

        context = find_context(live_lse)
    out, (_, count, dim), bars = torch.empty_like(live.out), query.shape, rows.error_bars
    predicted: tuple[Tensor | None, ...] = None, None, None
    if bars is not None and context.error is not None and context.rows is not None:
        predicted = context.error.contiguous(), context.rows.contiguous(), bars
    stride = 0 if bars is None else bars.stride(1)
    _merge_both[(live.lse.numel(),)](
        context.out.contiguous(), context.lse.contiguous(), *live[:2], *predicted, out, count, stride, dim,
        triton.next_power_of_2(dim), num_warps=1, **early(query),
    )  # fmt: skip
    return out, context, live
