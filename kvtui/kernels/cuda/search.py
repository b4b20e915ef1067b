"""`native` in Triton: the scan of the sketch, and reading single rows straight from pinned RAM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.kernels.cuda.dense import load_rows, merge_parts, new_parts
from kvtui.kernels.cuda.select import FAN, largest
from kvtui.kernels.packing import bits_of
from kvtui.kernels.partial import Partial, Picks, by_group
from kvtui.kernels.sketch import CODE_CENTRE, FIRST_KEYS, LAST_KEYS, Sketch, query_levels

SCAN_ROWS = 16  # the smallest int8 matrix product
_SCAN_KEYS = 128
_ROWS_PER_PROGRAM = 16


@triton.jit(do_not_specialize=["rows", "length"])
def _scan(
    levels: tl.tensor, codes: tl.tensor, scales: tl.tensor, scores: tl.tensor, maxima: tl.tensor, rows: tl.tensor,
    length: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, FAN: tl.constexpr,
    CENTRE: tl.constexpr, FIRST: tl.constexpr, LAST: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(2).to(tl.int64)
    key, row = tl.program_id(0) * KEYS + tl.arange(0, KEYS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    byte = tl.arange(0, HALF)
    starts = levels + (head * rows + row)[None, :] * (2 * HALF) + byte[:, None]
    low = tl.load(starts, mask=(row < rows)[None, :], other=0)
    high = tl.load(starts + HALF, mask=(row < rows)[None, :], other=0)
    packed = tl.load(codes + (head * length + key)[:, None] * HALF + byte, mask=(key < length)[:, None], other=0)
    dots = tl.dot((packed & 15).to(tl.int8), low) + tl.dot((packed >> 4).to(tl.int8), high)  # [KEYS, ROWS]
    zero = CENTRE * tl.sum(low.to(tl.float32) + high.to(tl.float32), 0)
    scale = tl.load(scales + head * length + key, mask=key < length, other=0.0)
    estimate = (dots.to(tl.float32) - zero[None, :]) * scale[:, None]
    estimate = tl.where(((key < FIRST) | (key >= length - LAST))[:, None], float("inf"), estimate)
    estimate = tl.where((key < length)[:, None], estimate, float("-inf"))
    block = (head * rows + row)[None, :] * tl.num_programs(0) + tl.program_id(0)
    tl.store(scores + block * KEYS + tl.arange(0, KEYS)[:, None], estimate, mask=(row < rows)[None, :])
    peaks = tl.max(tl.reshape(estimate, (KEYS // FAN, FAN, ROWS)), 1)
    tl.store(maxima + block * (KEYS // FAN) + tl.arange(0, KEYS // FAN)[:, None], peaks, mask=(row < rows)[None, :])


@triton.jit(do_not_specialize=["rows", "length"])
def _score_rows(
    query: tl.tensor, keys: tl.tensor, positions: tl.tensor, scores: tl.tensor, scale: tl.tensor, rows: tl.tensor,
    length: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    row, pick = tl.program_id(0).to(tl.int64), tl.program_id(1) * PICKS + tl.arange(0, PICKS)
    column = tl.arange(0, PADDED)
    position = tl.load(positions + row * count + pick, mask=pick < count, other=0)
    k = load_rows(keys, (row // rows * length + position) * WIDTH, pick < count, DIM, PADDED, BITS)
    q = tl.load(query + row * DIM + column, mask=column < DIM, other=0.0)
    tl.store(scores + row * count + pick, tl.sum(k.to(tl.float32) * q.to(tl.float32), 1) * scale, mask=pick < count)


@triton.jit(do_not_specialize=["rows", "length"])
def _weigh_rows(
    values: tl.tensor, positions: tl.tensor, scores: tl.tensor, out: tl.tensor, lse: tl.tensor, rows: tl.tensor,
    length: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BITS: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, PICKS: tl.constexpr,
) -> None:  # fmt: skip
    row, pick = tl.program_id(0).to(tl.int64), tl.program_id(1) * PICKS + tl.arange(0, PICKS)
    position = tl.load(positions + row * count + pick, mask=pick < count, other=0)
    v = load_rows(values, (row // rows * length + position) * WIDTH, pick < count, DIM, PADDED, BITS)
    score = tl.load(scores + row * count + pick, mask=pick < count, other=float("-inf"))
    peak = tl.max(score, 0)
    weights = tl.exp(score - peak)
    mass = tl.sum(weights, 0)
    slot, column = row * tl.num_programs(1) + tl.program_id(1), tl.arange(0, PADDED)
    tl.store(out + slot * DIM + column, tl.sum(v.to(tl.float32) * weights[:, None], 0) / mass, mask=column < DIM)
    tl.store(lse + slot, peak + tl.log(mass))


def scan(query: Tensor, sketch: Sketch, count: int) -> Tensor:
    """The positions [heads, queries, count] that score best in the sketch, both ends among them."""
    kv_heads, length, half = sketch.codes.shape
    levels = query_levels(by_group(query, kv_heads), sketch.query_map)
    padded = length + -length % FAN**3  # so that maxima of maxima divide evenly
    scores, maxima = (query.new_empty(*query.shape[:2], size, dtype=torch.float32) for size in (padded, padded // FAN))
    rows = levels.shape[1]
    _scan[padded // _SCAN_KEYS, triton.cdiv(rows, SCAN_ROWS), kv_heads](
        levels, sketch.codes, sketch.scales, scores, maxima, rows, length,
        half, SCAN_ROWS, _SCAN_KEYS, FAN, CODE_CENTRE, FIRST_KEYS, LAST_KEYS,
    )  # fmt: skip
    # Only scores of nan could let the padding win, and a position past the end would read outside the rows.
    return largest(scores, count, maxima).clamp_(max=length - 1)


def _row_arguments(query: Tensor, rows: Tensor, count: int) -> tuple[int, ...]:
    (heads, queries, dim), (kv_heads, length, width) = query.shape, rows.shape
    sizes = heads // kv_heads * queries, length, count
    return *sizes, width, bits_of(rows), dim, triton.next_power_of_2(dim), _ROWS_PER_PROGRAM


def score_rows(query: Tensor, keys: Tensor, positions: Tensor, scale: float) -> Tensor:
    """Exact scores of the keys at positions [heads, queries, count]."""
    heads, queries, count = positions.shape
    scores = torch.empty_like(positions, dtype=torch.float32)
    grid = heads * queries, triton.cdiv(count, _ROWS_PER_PROGRAM)
    _score_rows[grid](query.contiguous(), keys, positions, scores, scale, *_row_arguments(query, keys, count))
    return scores


def attend_picks(query: Tensor, picks: Picks, values: Tensor) -> Partial:
    heads, queries, count = picks.positions.shape
    parts = triton.cdiv(count, _ROWS_PER_PROGRAM)
    out, lse = new_parts(query, parts)
    _weigh_rows[heads * queries, parts](values, *picks, out, lse, *_row_arguments(query, values, count))
    return merge_parts(out, lse)._replace(picks=picks)
