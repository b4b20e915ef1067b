"""The scan of the sketch in Triton: one pass over the codes for all queries.

To find the best keys it keeps the maximum of every FAN, and then scores the best of those again. To choose keys by
weight it keeps every estimate in 16 bits, since thousands of runs of keys are sampled, and scoring those again would
read as much as the scan does, for each token.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda.dense import row_stride
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.select import FAN, largest, largest_in_blocks
from kvtui.backends.partial import Picks
from kvtui.backends.sketch import BLOCK_ROWS, CODE_CENTRE, FIRST_KEYS, LAST_KEYS, QUERY_LEVELS, Sketch

_KEYS, _STAGES, _WARPS = 128, 4, 4  # a tile, those in flight, and the warps that share it
_PROGRAMS = 396  # enough to fill a large card
_FEW_ROWS, _MANY_ROWS = 8, 16  # queries that share a tile. Further programs find its codes in the L2 cache
_UNROLLED_KEYS = 64  # without matrix units, a tile's size is the length of its code
_PREPARED_ROWS, _PREPARED_COLUMNS, _BLOCKS_AGAIN = 16, 16, 4
_FIRST, _LAST = tl.constexpr(FIRST_KEYS), tl.constexpr(LAST_KEYS)
_CENTRE, _LEVELS = tl.constexpr(CODE_CENTRE), tl.constexpr(QUERY_LEVELS)
_BLOCK_ROWS, _LN2 = tl.constexpr(BLOCK_ROWS), tl.constexpr(math.log(2))
NOTHING = tl.constexpr(-1e30)  # the peak of no keys: finite, so that a difference from it is never nan


class Estimates(NamedTuple):
    """Each is [heads, queries, ...]."""

    gaps: Tensor  # float16: a key's estimate less its tile's peak. The ends and the padding have -inf
    peaks: Tensor  # of each tile
    parts: Tensor  # the lse of some tiles each, and then the ends' exact scores


class Scanned(NamedTuple):
    """Each is [heads, queries, ...]."""

    mapped: Tensor  # the scaled queries in the sketch's columns
    bias: Tensor  # their scores with each block's mean
    maxima: Tensor | None  # of each FAN keys
    estimates: Estimates | None


@triton.jit
def end_position(end: tl.tensor, ends: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.where(end < _FIRST, end, length - ends + end)


@triton.jit
def _store_scores(
    query: tl.tensor, inner: tl.tensor, is_query: tl.tensor, tile: tl.tensor, scale: tl.tensor, cells: tl.tensor,
    wanted: tl.tensor, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each warp takes a share of the inner dimension. Three products of 11 bits each are as good as one of float32."""
    await_inputs(EARLY)
    q = tl.load(query + inner[:, None, :], mask=is_query, other=0.0).to(tl.float32)
    if PRECISION == "ieee":
        sums = tl.dot(q, tile, input_precision=PRECISION)
    else:
        q_high = (q.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        high = (tile.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        sums = tl.dot(q - q_high, high, input_precision=PRECISION)
        sums = tl.dot(q_high, high, tl.dot(q_high, tile - high, sums, PRECISION), PRECISION)
    tl.store(cells, tl.sum(sums, 0) * scale, mask=wanted)


@triton.jit(do_not_specialize=["rows", "count", "length", "ends", "width"])
def _prepare_query(
    query: tl.tensor, query_map: tl.tensor, means: tl.tensor, keys: tl.tensor, mapped: tl.tensor, bias: tl.tensor,
    parts: tl.tensor, scale: tl.tensor, rows: tl.tensor, count: tl.tensor, length: tl.tensor, ends: tl.tensor,
    width: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs map the queries, the next score the blocks' means, and the last score the ends."""
    head, own = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    inner = tl.arange(0, 4)[:, None] * (WIDTH // 4) + tl.arange(0, WIDTH // 4)
    row, down, is_query = head * rows + own, inner[:, :, None], (own < rows)[None, :, :] & (inner < DIM)[:, None, :]
    first, lane, padded = tl.program_id(1) * COLUMNS, tl.arange(0, COLUMNS), tl.cdiv(count, COLUMNS) * COLUMNS
    query += (row * DIM)[None, :, :]
    if first < WIDTH:
        tile = tl.load(query_map + (head * DIM + down) * WIDTH + first + lane, mask=down < DIM, other=0.0)
        cells = mapped + row * WIDTH + first + lane
        _store_scores(query, inner, is_query, tile, scale, cells, own < rows, PRECISION, EARLY)
    elif first < WIDTH + padded:
        mean = first - WIDTH + lane
        tile = tl.load(means + (head * count + mean) * DIM + down, mask=(mean < count) & (down < DIM), other=0.0)
        cells = bias + row * count + mean
        _store_scores(query, inner, is_query, tile, scale, cells, (own < rows) & (mean < count), PRECISION, EARLY)
    elif keys is not None:
        end = first - WIDTH - padded + lane
        starts = (head * length + end_position(end, ends, length)) * STRIDE
        tile = tl.load(keys + starts + down, mask=(end < ends) & (down < DIM), other=0.0).to(tl.float32)
        cells = parts + (row + 1) * width - ends + end
        _store_scores(query, inner, is_query, tile, scale, cells, (own < rows) & (end < ends), PRECISION, EARLY)


@triton.jit
def _levels(starts: tl.tensor, valid: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Of the mapped queries at `starts` [rows]: each half as int8 [HALF, rows], a zero code's sum, a level's worth."""
    cells = starts[None, :] + tl.arange(0, HALF)[:, None]
    low, high = tl.load(cells, mask=valid[None, :], other=0.0), tl.load(cells + HALF, mask=valid[None, :], other=0.0)
    peak = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 0), 1e-20)
    factor = 1 / peak[None, :] * _LEVELS
    low, high = tl.floor(low * factor + 0.5), tl.floor(high * factor + 0.5)
    return low.to(tl.int8), high.to(tl.int8), tl.sum(low + high, 0) * _CENTRE, peak / _LEVELS


@triton.jit
def _estimates(
    codes: tl.tensor, scales: tl.tensor, key: tl.tensor, length: tl.tensor, low: tl.tensor, high: tl.tensor,
    zero: tl.tensor, unit: tl.tensor, bias: tl.tensor, HALF: tl.constexpr, ENDS: tl.constexpr, PRODUCT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[keys, rows]. The ends of the context get +inf, or -inf without ENDS, and what lies past it -inf."""
    packed = tl.load(codes + key[:, None] * HALF + tl.arange(0, HALF), mask=(key < length)[:, None])
    scale = tl.load(scales + key, mask=key < length, other=0.0)
    if PRODUCT == "assembly":  # four bytes at once: a byte at a time, unpacking takes longer than reading
        lows, highs = tl.inline_asm_elementwise(
            "{ .reg .b32 s; shr.u32 s, $2, 4; and.b32 $0, $2, 0x0F0F0F0F; and.b32 $1, s, 0x0F0F0F0F; }",
            "=r,=r,r", [packed], dtype=(tl.int8, tl.int8), is_pure=True, pack=4,
        )  # fmt: skip
    else:
        lows, highs = (packed & 15).to(tl.int8), (packed >> 4).to(tl.int8)
    if PRODUCT == "float16":
        dots = tl.dot(highs.to(tl.float16), high.to(tl.float16), tl.dot(lows.to(tl.float16), low.to(tl.float16)))
    else:
        dots = tl.dot(highs, high, tl.dot(lows, low), out_dtype=tl.int32)
    estimate = tl.fma((dots.to(tl.float32) - zero[None, :]) * scale[:, None], unit[None, :], bias)
    outside = tl.where(key < length, float("inf") if ENDS else float("-inf"), float("-inf"))
    return tl.where(((key >= _FIRST) & (key < length - _LAST))[:, None], estimate, outside[:, None])


@triton.jit
def _mass(gaps: tl.tensor) -> tl.tensor:
    """Of up to 256 keys [keys, rows]. They are added as integers, so the tile's layout cannot change the sum."""
    units = (tl.exp(gaps) + 2.0).to(tl.int32, bitcast=True) - 0x40000000
    return tl.sum(units, 0).to(tl.float32) * 2.0**-22


@triton.jit(do_not_specialize=["rows", "length", "spans", "width"])
def _scan(
    mapped: tl.tensor, bias: tl.tensor, maxima: tl.tensor, kept: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, length: tl.tensor, spans: tl.tensor, width: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, FAN: tl.constexpr, ENDS: tl.constexpr, PRODUCT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """KEYS divides the rows that share a mean."""
    head, own = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    codes, scales, means = codes + head * length * HALF, scales + head * length, tl.cdiv(length, _BLOCK_ROWS)
    row, valid, padded = head * rows + own, own < rows, spans * FAN * FAN * FAN
    await_inputs(EARLY)
    low, high, zero, unit = _levels(mapped + row * (2 * HALF), valid, HALF)
    top, mass = tl.full([ROWS], NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    bias += row * means
    coming = tl.load(bias + tl.minimum(tl.program_id(1) * KEYS // _BLOCK_ROWS, means - 1), mask=valid, other=0.0)
    for tile in range(tl.program_id(1), padded // KEYS, tl.num_programs(1)):
        key, mine = tile * KEYS + tl.arange(0, KEYS), coming
        coming = tl.load(bias + tl.minimum((tile + tl.num_programs(1)) * KEYS // _BLOCK_ROWS, means - 1), valid, 0.0)
        estimate = _estimates(codes, scales, key, length, low, high, zero, unit, mine[None, :], HALF, ENDS, PRODUCT)
        if maxima is not None:
            cells = (
                maxima + (row * (padded // FAN))[None, :] + (tile * (KEYS // FAN) + tl.arange(0, KEYS // FAN))[:, None]
            )
            tl.store(cells, tl.max(tl.reshape(estimate, (KEYS // FAN, FAN, ROWS)), 1), mask=valid[None, :])
        if kept is not None:
            peak = tl.maximum(tl.max(estimate, 0), NOTHING)
            gaps, higher = estimate - peak[None, :], tl.maximum(top, peak)
            tl.store(kept[0] + (row * padded)[None, :] + key[:, None], gaps.to(tl.float16), mask=valid[None, :])
            tl.store(kept[1] + row * (padded // KEYS) + tile, peak, mask=valid)
            top, mass = higher, tl.fma(mass, tl.exp(top - higher), _mass(gaps) * tl.exp(peak - higher))
    if kept is not None:
        tl.store(kept[2] + row * width + tl.program_id(1), tl.fma(tl.log2(tl.maximum(mass, 0.5)), _LN2, top), valid)


@triton.jit(do_not_specialize=["rows", "length", "count"])
def _scan_blocks(
    mapped: tl.tensor, bias: tl.tensor, codes: tl.tensor, scales: tl.tensor, chosen: tl.tensor, scores: tl.tensor,
    rows: tl.tensor, length: tl.tensor, count: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    FAN: tl.constexpr, ENDS: tl.constexpr, PRODUCT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One query's scores in its own blocks. The matrix unit wants more rows, so the others are zeros."""
    row, slot = tl.program_id(0).to(tl.int64), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    head, lane = row // rows, tl.arange(0, ROWS)
    await_inputs(EARLY)
    key = tl.load(chosen + row * count + slot // FAN, mask=slot < count * FAN, other=0) * FAN + slot % FAN
    mine = tl.load(bias + row * tl.cdiv(length, _BLOCK_ROWS) + key // _BLOCK_ROWS, mask=key < length, other=0.0)
    low, high, zero, unit = _levels(mapped + (row + lane) * (2 * HALF), lane == 0, HALF)
    codes, scales = codes + head * length * HALF, scales + head * length
    estimate = _estimates(codes, scales, key, length, low, high, zero, unit, mine[:, None], HALF, ENDS, PRODUCT)
    cells = scores + row * count * FAN + slot[:, None] + lane[None, :]
    tl.store(cells, estimate, mask=(slot < count * FAN)[:, None] & (lane == 0)[None, :])


def _products(card: cards.Card) -> str:
    """How codes meet levels. float16 holds both exactly, and float32 their sums, so all three give the same."""
    return "float16" if not card.has_matrix_units else "assembly" if card.is_real else "int8"


def _tile(card: cards.Card, rows: int) -> tuple[int, int]:
    """The queries and the keys that a program scores at once. Only the first may depend on the pass."""
    if not card.has_matrix_units:
        return _FEW_ROWS, _UNROLLED_KEYS
    return min(max(_FEW_ROWS, triton.next_power_of_2(rows)), _MANY_ROWS), _KEYS


def padded_length(length: int) -> int:
    """So that maxima of maxima divide evenly."""
    return length + -length % FAN**3


def end_count(length: int) -> int:
    return min(length, FIRST_KEYS + LAST_KEYS)


def scan(
    query: Tensor,
    sketch: Sketch,
    scale: float,
    *,
    maxima: bool,
    ends_win: bool = False,
    estimates: bool = False,
    end_keys: Tensor | None = None,
) -> Scanned:
    """With `ends_win` the ends' maxima are infinite. `end_keys` are any keys that have the context's ends as theirs."""
    (heads, queries, dim), (kv_heads, length, half) = query.shape, sketch.codes.shape
    rows, means, padded = heads // kv_heads * queries, sketch.means.shape[1], padded_length(length)
    card, options, ends = cards.card_of(query.device), early(query), 0 if end_keys is None else end_count(length)
    together, keys = _tile(card, rows)
    parts = min(padded // keys, triton.cdiv(_PROGRAMS, kv_heads))

    def new(size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return query.new_empty(heads, queries, size, dtype=dtype)

    kept = Estimates(new(padded, torch.float16), new(padded // keys), new(parts + ends)) if estimates else None
    found = Scanned(new(2 * half), new(means), new(padded // FAN) if maxima else None, kept)
    held, stride = (0, 0) if end_keys is None else (end_keys.shape[1], row_stride(end_keys))
    columns = sum(triton.cdiv(count, _PREPARED_COLUMNS) for count in (2 * half, means, ends))
    _prepare_query[triton.cdiv(rows, _PREPARED_ROWS), columns, kv_heads](
        query.contiguous(), sketch.unmap, sketch.means, end_keys, found.mapped, found.bias, kept and kept.parts, scale,
        rows, means, held, ends, parts + ends, stride, dim, 2 * half, _PREPARED_ROWS,
        _PREPARED_COLUMNS, "tf32" if card.has_matrix_units else "ieee", **options,
    )  # fmt: skip
    _scan[triton.cdiv(rows, together), parts, kv_heads](
        *found[:3], kept and tuple(kept), sketch.codes, sketch.scales, rows, length, padded // FAN**3, parts + ends,
        half, together, keys, FAN, ends_win, _products(card), num_stages=_STAGES, num_warps=_WARPS, **options,
    )  # fmt: skip
    return found


def best_keys(scanned: Scanned, sketch: Sketch, ends_win: bool, count: int) -> Picks:
    """Those [heads, queries, count] that score best in the sketch, with their estimates."""
    assert scanned.maxima is not None
    (heads, queries, blocks), (kv_heads, length, half) = scanned.maxima.shape, sketch.codes.shape
    chosen = largest(scanned.maxima, min(count, blocks))
    scores = scanned.mapped.new_empty(heads, queries, chosen.shape[-1] * FAN)
    _scan_blocks[heads * queries, triton.cdiv(chosen.shape[-1], _BLOCKS_AGAIN)](
        scanned.mapped, scanned.bias, sketch.codes, sketch.scales, chosen, scores, heads // kv_heads * queries, length,
        chosen.shape[-1], half, _FEW_ROWS, _BLOCKS_AGAIN * FAN, FAN, ends_win, _products(cards.card_of(chosen.device)),
        **early(chosen),
    )  # fmt: skip
    # Only scores of nan could let the padding win, and a position past the end would read outside the rows.
    return largest_in_blocks(scores, chosen, count, last=length - 1)
