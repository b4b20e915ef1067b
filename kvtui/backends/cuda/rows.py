"""Scoring and weighing single rows in Triton, read straight from pinned RAM or from the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.dense import load_rows, merge_parts, new_parts, row_stride
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.kv_quant import bits_of
from kvtui.backends.partial import Partial, Picks

_ROWS_PER_PROGRAM = 16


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
    _store_part(out, lse, row, score, v, DIM, PADDED)


@triton.jit(do_not_specialize=["rows", "length", "slots"])
def _attend_rows(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, positions: tl.tensor, scores: tl.tensor, out: tl.tensor,
    lse: tl.tensor, cache: tl.tensor, slots: tl.tensor, scale: tl.tensor, KEY_STRIDE: tl.constexpr,
    KEY_BITS: tl.constexpr, rows: tl.tensor, length: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr,
    BITS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr, PICKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, pick = tl.program_id(0).to(tl.int64), tl.program_id(1) * PICKS + tl.arange(0, PICKS)
    column, absent = tl.arange(0, PADDED), pick < count
    await_inputs(EARLY)
    position = tl.load(positions + row * count + pick, mask=pick < count, other=0)
    if cache is not None:
        slot = row // rows * slots + position.to(tl.int32) % slots
        is_held = tl.load(cache[2] + slot) == position
        tl.store(cache[3] + slot, 0)
        absent &= ~is_held
    k = load_rows(keys, (row // rows * length + position) * KEY_STRIDE, absent, DIM, PADDED, KEY_BITS)
    v = load_rows(values, (row // rows * length + position) * STRIDE, absent, DIM, PADDED, BITS)
    if cache is not None:
        k = tl.where(is_held[:, None], load_rows(cache[0], slot * KEY_STRIDE, is_held, DIM, PADDED, KEY_BITS), k)
        v = tl.where(is_held[:, None], load_rows(cache[1], slot * STRIDE, is_held, DIM, PADDED, BITS), v)
    q = tl.load(query + row * DIM + column, mask=column < DIM, other=0.0)
    score = tl.where(pick < count, tl.sum(k.to(tl.float32) * q.to(tl.float32), 1) * scale, float("-inf"))
    tl.store(scores + row * count + pick, score, mask=pick < count)
    _store_part(out, lse, row, score, v, DIM, PADDED)


@triton.jit
def _store_part(
    out: tl.tensor, lse: tl.tensor, row: tl.tensor, score: tl.tensor, v: tl.tensor, DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    peak = tl.max(score, 0)
    weights = tl.exp(score - peak)
    mass = tl.sum(weights, 0)
    slot, column = row * tl.num_programs(1) + tl.program_id(1), tl.arange(0, PADDED)
    tl.store(out + slot * DIM + column, tl.sum(v.to(tl.float32) * weights[:, None], 0) / mass, mask=column < DIM)
    tl.store(lse + slot, peak + tl.log(mass))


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


def attend_candidates(
    query: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scale: float, cache: RowCache | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of attention over all these rows, as `merge_parts` takes them, and the rows' scores.

    It follows the fetch or begins a branch, so it does not start early.
    """
    heads, queries, count = positions.shape
    parts, scores = triton.cdiv(count, _ROWS_PER_PROGRAM), torch.empty_like(positions, dtype=torch.float32)
    out, lse = new_parts(query, parts)
    held = (None, 0) if cache is None else (tuple(cache), cache.keys.shape[1])
    _attend_rows[heads * queries, parts](
        query.contiguous(), keys, values, positions, scores, out, lse, *held, scale, row_stride(keys), bits_of(keys),
        *_row_arguments(query, values, count), EARLY=False,
    )  # fmt: skip
    return out, lse, scores
