"""Scoring and weighing single rows in Triton, read straight from pinned RAM or from the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda.choose import Chosen
from kvtui.backends.cuda.dense import load_rows, merge_parts, new_parts, row_stride
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.row_cache import RowCache, fetch
from kvtui.backends.cuda.scan import NOTHING
from kvtui.backends.kv_quant import bits_of
from kvtui.backends.partial import Partial, Picks

_ROWS_PER_PROGRAM = 16
_PARTS, _WARPS = 32, 2  # of one query's chosen rows, however many those are


@triton.jit(do_not_specialize=["rows", "length"])
def _score_rows(
    query: tl.tensor, keys: tl.tensor, positions: tl.tensor, scores: tl.tensor, scale: tl.tensor, rows: tl.tensor,
    length: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, PICKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, pick = tl.program_id(0).to(tl.int64), tl.program_id(1) * PICKS + tl.arange(0, PICKS)
    column = tl.arange(0, PADDED)
    await_inputs(EARLY)
    position = tl.load(positions + row * count + pick, mask=pick < count, other=0)
    k = load_rows(keys, (row // rows * length + position) * STRIDE, pick < count, DIM, PADDED, BITS)
    q = tl.load(query + row * DIM + column, mask=column < DIM, other=0.0)
    tl.store(scores + row * count + pick, tl.sum(k.to(tl.float32) * q.to(tl.float32), 1) * scale, mask=pick < count)


@triton.jit(do_not_specialize=["rows", "length"])
def _weigh_rows(
    values: tl.tensor, positions: tl.tensor, scores: tl.tensor, out: tl.tensor, lse: tl.tensor, rows: tl.tensor,
    length: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, PICKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, pick = tl.program_id(0).to(tl.int64), tl.program_id(1) * PICKS + tl.arange(0, PICKS)
    await_inputs(EARLY)
    position = tl.load(positions + row * count + pick, mask=pick < count, other=0)
    v = load_rows(values, (row // rows * length + position) * STRIDE, pick < count, DIM, PADDED, BITS)
    score = tl.load(scores + row * count + pick, mask=pick < count, other=float("-inf"))
    peak = tl.max(score, 0)
    weights = tl.exp(score - peak)
    _store_part(out, lse, row, peak, tl.sum(weights, 0), tl.sum(v.to(tl.float32) * weights[:, None], 0), DIM, PADDED)


@triton.jit(do_not_specialize=["rows", "length", "room"])
def _attend_rows(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, positions: tl.tensor, counts: tl.tensor, scores: tl.tensor,
    out: tl.tensor, lse: tl.tensor, cache: tl.tensor, slots: tl.tensor, scale: tl.tensor, KEY_STRIDE: tl.constexpr,
    KEY_BITS: tl.constexpr, rows: tl.tensor, length: tl.tensor, room: tl.tensor, STRIDE: tl.constexpr,
    BITS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, PICKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    await_inputs(EARLY)
    if cache is not None:  # noqa: SIM102 (the first is decided when it is compiled)
        if row + tl.program_id(1) == 0:
            tl.atomic_add(cache[2], 1, sem="relaxed")
    q, count = tl.load(query + row * DIM + column, mask=column < DIM, other=0.0).to(tl.float32), tl.load(counts + row)
    peak, mass, sums = tl.full([], NOTHING, tl.float32), tl.zeros([], tl.float32), tl.zeros([PADDED], tl.float32)
    for first in tl.range(tl.program_id(1) * PICKS, count, tl.num_programs(1) * PICKS, num_stages=1):
        pick = first + tl.arange(0, PICKS)
        source = row // rows * length + tl.load(positions + row * room + pick, mask=pick < count, other=0)
        of_keys, of_values = keys, values
        if cache is not None:
            slot = tl.load(slots + row * room + pick, mask=pick < count, other=0)
            source = tl.where(slot < 0, source, slot)
            of_keys, of_values = (
                tl.where(slot[:, None] < 0, keys, cache[0]),
                tl.where(slot[:, None] < 0, values, cache[1]),
            )
        k = load_rows(of_keys, source * KEY_STRIDE, pick < count, DIM, PADDED, KEY_BITS)
        v = load_rows(of_values, source * STRIDE, pick < count, DIM, PADDED, BITS)
        score = tl.where(pick < count, tl.sum(k.to(tl.float32) * q, 1) * scale, float("-inf"))
        tl.store(scores + row * room + pick, score, mask=pick < count)
        higher = tl.maximum(peak, tl.max(score, 0))
        decay, weights = tl.exp(peak - higher), tl.exp(score - higher)
        peak, mass = higher, tl.fma(mass, decay, tl.sum(weights, 0))
        sums = tl.fma(sums, decay, tl.sum(v.to(tl.float32) * weights[:, None], 0))
    _store_part(out, lse, row, peak, mass, sums, DIM, PADDED)


@triton.jit
def _store_part(
    out: tl.tensor, lse: tl.tensor, row: tl.tensor, peak: tl.tensor, mass: tl.tensor, sums: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """The mass is 0 in a part with no rows, and at least 1 otherwise."""
    slot, column = row * tl.num_programs(1) + tl.program_id(1), tl.arange(0, PADDED)
    tl.store(out + slot * DIM + column, sums / tl.maximum(mass, 1.0), mask=column < DIM)
    tl.store(lse + slot, tl.where(mass == 0, float("-inf"), peak + tl.log(tl.maximum(mass, 1.0))))


def _row_arguments(query: Tensor, rows: Tensor, count: int) -> tuple[int, ...]:
    (heads, queries, dim), (kv_heads, length, _) = query.shape, rows.shape
    sizes = heads // kv_heads * queries, length, count
    return *sizes, row_stride(rows), bits_of(rows), dim, triton.next_power_of_2(dim), _ROWS_PER_PROGRAM


def score_rows(query: Tensor, keys: Tensor, positions: Tensor, scale: float) -> Tensor:
    """Exact scores of the keys at positions [heads, queries, count]."""
    heads, queries, count = positions.shape
    scores = torch.empty_like(positions, dtype=torch.float32)
    grid = heads * queries, triton.cdiv(count, _ROWS_PER_PROGRAM)
    _score_rows[grid](
        query.contiguous(), keys, positions, scores, scale, *_row_arguments(query, keys, count), **early(query)
    )
    return scores


def attend_picks(query: Tensor, picks: Picks, values: Tensor) -> Partial:
    heads, queries, count = picks.positions.shape
    parts = triton.cdiv(count, _ROWS_PER_PROGRAM)
    out, lse = new_parts(query, parts)
    _weigh_rows[heads * queries, parts](values, *picks, out, lse, *_row_arguments(query, values, count), **early(query))
    return merge_parts(out, lse)._replace(picks=picks)


def attend_chosen(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    chosen: Chosen,
    scale: float,
    cache: RowCache | None,
    scores: Tensor,
) -> tuple[Tensor, Tensor]:
    """The parts of attention over these rows, as `merge_parts` takes them. `scores` gets those of the rows."""
    parts = _PARTS if cards.card_of(query.device).is_real else 4  # the interpreter runs one program at a time
    (heads, queries, room), (out, lse) = chosen.positions.shape, new_parts(query, parts)
    held = (None, None) if cache is None else ((*cache[:2], cache.clock), fetch(cache, keys, values, chosen))
    _attend_rows[heads * queries, parts](
        query.contiguous(), keys, values, *chosen, scores, out, lse, *held, scale, row_stride(keys), bits_of(keys),
        *_row_arguments(query, values, room), num_warps=_WARPS, **early(query),
    )  # fmt: skip
    return out, lse
