"""One token's attention over the live tokens, as phases of `team`: store its K and V, attend, and merge the context."""

from typing import NamedTuple

import numpy as np
import torch
from numba import carray
from torch import Tensor

from kvtui.backends.cpu import lines, rows, simd
from kvtui.backends.cpu.jit import inlined, kernel
from kvtui.backends.cpu.lines import WIDE, address, load, store
from kvtui.backends.cpu.team import Bytes, Floats, Longs, Phase, operands
from kvtui.backends.cpu.tiles import pointer
from kvtui.backends.partial import Partial

_PART = 512  # keys that stay in the second-level cache while each head of a group reads them


class _Live(NamedTuple):
    query: Floats  # [heads, dim]
    new_keys: Floats  # [kv_heads, dim]
    new_values: Floats
    keys: Bytes
    kind: int
    row_bytes: int
    head_bytes: int
    values: Bytes
    earlier: Longs  # [1]: how many rows there are before the new one
    scale: float
    group: int
    dim: int
    parts: int
    work: Floats  # [heads, parts, dim + _PART + 2 * WIDE]: a part's out, its lse, and its scores
    context_out: Floats
    context_lse: Floats
    live_out: Floats
    live_lse: Floats
    out: Floats
    in_order: Longs  # None, as `rows` takes it


@inlined
def _work(at: _Live, head: int, part: int) -> Floats:
    return at.work + (head * at.parts + part) * (at.dim + _PART + 2 * WIDE)


@inlined
def _store_row(new: Floats, row: Bytes, kind: int, dim: int) -> None:
    source, target = carray(new, dim), pointer(address(row))
    for column in range(0, dim, simd.LANES):
        some = simd.load(source, column)
        if kind == lines.BFLOAT16:
            simd.store_rounded(carray(target, dim, np.int16), column, some)
        elif kind == lines.FLOAT16:
            simd.store_rounded(carray(target, dim, np.uint16), column, some)
        else:
            simd.store(carray(target, dim, np.float32), column, some)


@kernel
def _append(given: int, kv: int) -> None:
    at = operands(_Live, given)
    row = kv * at.head_bytes + at.earlier[0] * at.row_bytes
    for new, stored in ((at.new_keys, at.keys), (at.new_values, at.values)):
        _store_row(new + kv * at.dim, stored + row, at.kind, at.dim)


@kernel
def _attend(given: int, task: int) -> None:
    at = operands(_Live, given)
    kv, part = divmod(task // at.group, at.parts)
    head, count = kv * at.group + task % at.group, min(_PART, at.earlier[0] + 1 - part * _PART)
    if count > 0:
        out, first = _work(at, head, part), kv * at.head_bytes + part * _PART * at.row_bytes
        scores, query = out + (at.dim + WIDE), at.query + head * at.dim
        rows.score(query, at.scale, at.dim, (at.keys + first, at.kind, at.row_bytes), at.in_order, count, scores)
        out[at.dim] = rows.attend(scores, (at.values + first, at.kind, at.row_bytes), at.in_order, count, at.dim, out)


@kernel
def _merge(given: int, head: int) -> None:
    at = operands(_Live, given)
    dim, live = at.dim, _work(at, head, 0)
    for part in range(1, at.earlier[0] // _PART + 1):
        other = _work(at, head, part)
        live[dim] = rows.merge(live, live[dim], other, other[dim], dim)
    for column in range(0, dim, WIDE):
        store(at.live_out + (head * dim + column), load(live + column))
        store(at.out + (head * dim + column), load(live + column))
    at.live_lse[head] = live[dim]
    rows.merge(at.out + head * dim, live[dim], at.context_out + head * dim, at.context_lse[head], dim)


def workspace(heads: int, dim: int, capacity: int) -> Tensor:
    return torch.empty(heads, -(-capacity // _PART), dim + _PART + 2 * WIDE)


def phases(
    fresh: tuple[Tensor, Tensor, Tensor],
    stored: tuple[Tensor, Tensor],
    count: Tensor,
    scale: float,
    context: Partial,
    live: Partial,
    out: Tensor,
    work: Tensor,
) -> list[Phase]:
    """`fresh` is the query, K and V. `live` and `out` are filled. `count` [1] is read when the phases run."""
    (heads, _, dim), kv_heads, parts = out.shape, len(stored[0]), work.shape[1]
    sizes, results = (scale, heads // kv_heads, dim, parts), (*context[:2], *live[:2], out)
    at = _Live(*fresh, *rows.described(stored[0]), stored[1], count, *sizes, work, *results, None)  # type: ignore[arg-type]
    counts = (_append, kv_heads), (_attend, heads * parts), (_merge, heads)
    return [Phase("rest", task, at, range(tasks)) for task, tasks in counts]
