"""The scan of the sketch in Triton: one pass over the codes for all queries. Its scores are in bits, not nats.

It keeps the peak of every run of keys. To find the best keys, the best runs are scored again. To choose keys by weight
it also keeps each run's mass, and every estimate in 16 bits: a head samples thousands of runs, and scoring those again
would read as much as the scan does, for each token.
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

RUN = FAN  # keys
_KEYS, _STAGES, _WARPS = 128, 3, 4  # a tile, those in flight, and the warps that share it
_PROGRAMS = 528  # enough to fill a large card
_ROWS = 16  # queries that share a tile. The programs of further queries find its codes in the L2 cache
_UNROLLED_ROWS, _UNROLLED_KEYS = 8, 64  # without matrix units, a tile's size is the length of its code
_PREPARED_ROWS, _PREPARED_COLUMNS = 16, 16
_FIRST, _LAST = tl.constexpr(FIRST_KEYS), tl.constexpr(LAST_KEYS)
_CENTRE, _LEVELS = tl.constexpr(CODE_CENTRE), tl.constexpr(QUERY_LEVELS)
_BLOCK_ROWS, _RUN = tl.constexpr(BLOCK_ROWS), tl.constexpr(RUN)
LN2 = tl.constexpr(math.log(2))
NOTHING = tl.constexpr(-1e30)  # the peak of no keys: finite, so that a difference from it is never nan


class Estimates(NamedTuple):
    """Each is [heads, queries, ...]."""

    gaps: Tensor  # float16: a key's estimate less its run's peak. The ends and the padding have -inf
    masses: Tensor  # of each run, where its peak weighs 1
    parts: Tensor  # the log of the mass of some runs each, and then the ends' exact scores


class Scanned(NamedTuple):
    """Each is [heads, queries, ...]."""

    mapped: Tensor  # the scaled queries in the sketch's columns
    bias: Tensor  # their scores with each block's mean
    peaks: Tensor  # of each run
    estimates: Estimates | None


@triton.jit
def end_position(end: tl.tensor, ends: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.where(end < _FIRST, end, length - ends + end)


@triton.jit
def quarters(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, 4)[:, None] * (SIZE // 4) + tl.arange(0, SIZE // 4)


@triton.jit
def small_product(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """[4, rows, inner] times [4, inner, columns] in float32, with a quarter of the inner dimension for each warp."""
    if PRECISION == "ieee":
        sums = tl.dot(left, right, input_precision=PRECISION)
    else:  # the matrix units take 11 bits, so each side goes in as those and what they leave
        left_high = (left.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        right_high = (right.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        sums = tl.dot(left_high, right - right_high, tl.dot(left - left_high, right_high, None, PRECISION), PRECISION)
        sums = tl.dot(left_high, right_high, sums, PRECISION)
    return tl.sum(sums, 0)


def precision_for(device: torch.device) -> str:
    return "tf32" if cards.card_of(device).has_matrix_units else "ieee"


@triton.jit
def _store_scores(
    query: tl.tensor, inner: tl.tensor, is_query: tl.tensor, tile: tl.tensor, scale: tl.tensor, cells: tl.tensor,
    wanted: tl.tensor, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(EARLY)
    q = tl.load(query + inner[:, None, :], mask=is_query, other=0.0).to(tl.float32)
    tl.store(cells, small_product(q, tile, PRECISION) * scale, mask=wanted)


@triton.jit(do_not_specialize=["rows", "count", "length", "ends", "width"])
def _prepare_query(
    query: tl.tensor, query_map: tl.tensor, means: tl.tensor, keys: tl.tensor, mapped: tl.tensor, bias: tl.tensor,
    parts: tl.tensor, scale: tl.tensor, rows: tl.tensor, count: tl.tensor, length: tl.tensor, ends: tl.tensor,
    width: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs map the queries, the next score the blocks' means, and the last score the ends."""
    head, own = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    inner = quarters(WIDTH)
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
    """Of the mapped queries at `starts` [rows]: each half as int8 [rows, HALF], a zero code's sum, a level's worth."""
    cells = starts[:, None] + tl.arange(0, HALF)
    low, high = tl.load(cells, mask=valid[:, None], other=0.0), tl.load(cells + HALF, mask=valid[:, None], other=0.0)
    peak = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1), 1e-20)
    factor = 1 / peak[:, None] * _LEVELS
    low, high = tl.floor(tl.fma(low, factor, 0.5)), tl.floor(tl.fma(high, factor, 0.5))
    return low.to(tl.int8), high.to(tl.int8), tl.sum(low + high, 1) * _CENTRE, peak / _LEVELS


@triton.jit
def _columns(RUNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each column's run, and its key there. In this order the matrix units leave a whole run with one thread."""
    column = tl.arange(0, RUNS * _RUN)
    return column // 2 % RUNS, column // (2 * RUNS) * 2 + column % 2


@triton.jit
def _estimates(
    codes: tl.tensor, scales: tl.tensor, key: tl.tensor, length: tl.tensor, levels: tl.tensor, bias: tl.tensor,
    HALF: tl.constexpr, PRODUCT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, runs, RUN], of keys in the order of `_columns`."""
    low, high, zero, unit = levels
    packed = tl.load(codes + key[None, :] * HALF + tl.arange(0, HALF)[:, None], mask=(key < length)[None, :])
    scale = tl.load(scales + key, mask=key < length, other=0.0)
    if PRODUCT == "assembly":  # four bytes at once: a byte at a time, unpacking takes longer than reading
        lows, highs = tl.inline_asm_elementwise(
            "{ .reg .b32 s; shr.u32 s, $2, 4; and.b32 $0, $2, 0x0F0F0F0F; and.b32 $1, s, 0x0F0F0F0F; }",
            "=r,=r,r", [packed], dtype=(tl.int8, tl.int8), is_pure=True, pack=4,
        )  # fmt: skip
    else:
        lows, highs = (packed & 15).to(tl.int8), (packed >> 4).to(tl.int8)
    if PRODUCT == "float16":
        dots = tl.dot(high.to(tl.float16), highs.to(tl.float16), tl.dot(low.to(tl.float16), lows.to(tl.float16)))
    else:
        dots = tl.dot(high, highs, tl.dot(low, lows), out_dtype=tl.int32)
    estimate = tl.fma((dots.to(tl.float32) - zero[:, None]) * scale[None, :], unit[:, None], bias)
    by_run = tl.permute(tl.reshape(estimate, (low.shape[0], _RUN // 2, key.shape[0] // _RUN, 2)), 0, 2, 1, 3)
    return tl.reshape(by_run, (low.shape[0], key.shape[0] // _RUN, _RUN))


@triton.jit
def _only_middle(estimate: tl.tensor, run: tl.tensor, length: tl.tensor, ENDS: tl.constexpr) -> tl.tensor:
    """The ends of the context get +inf, or -inf without ENDS, and what lies past it -inf."""
    key = run[None, :, None] * _RUN + tl.arange(0, _RUN)[None, None, :]
    outside = tl.where(key < length, float("inf") if ENDS else float("-inf"), float("-inf"))
    return tl.where((key >= _FIRST) & (key < length - _LAST), estimate, outside)


@triton.jit(do_not_specialize=["rows", "length", "tiles", "width"])
def _scan(
    mapped: tl.tensor, bias: tl.tensor, peaks: tl.tensor, kept: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, length: tl.tensor, tiles: tl.tensor, width: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr,
    RUNS: tl.constexpr, ENDS: tl.constexpr, PRODUCT: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's keys share a mean. No sum in the loop crosses threads, so none waits for another."""
    head, own = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    codes, scales, means = codes + head * length * HALF, scales + head * length, tl.cdiv(length, _BLOCK_ROWS)
    row, valid = head * rows + own, own < rows
    column_run, column_key = _columns(RUNS)
    await_inputs(EARLY)
    levels = _levels(mapped + row * (2 * HALF), valid, HALF)
    top, mass = tl.full([ROWS, RUNS], NOTHING, tl.float32), tl.zeros([ROWS, RUNS], tl.float32)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        first, run = tile * RUNS * _RUN, tile * RUNS + tl.arange(0, RUNS)
        mine = tl.load(bias + row * means + tl.minimum(first // _BLOCK_ROWS, means - 1), mask=valid, other=0.0)
        key = first + column_run * _RUN + column_key
        estimate = _estimates(codes, scales, key, length, levels, mine[:, None], HALF, PRODUCT)
        if (first < _FIRST) | (first + RUNS * _RUN > length - _LAST):
            estimate = _only_middle(estimate, run, length, ENDS)
        peak, cell = tl.maximum(tl.max(estimate, 2), NOTHING), (row * tiles * RUNS)[:, None] + run[None, :]
        tl.store(peaks + cell, peak, mask=valid[:, None])
        if kept is not None:
            gaps, higher = estimate - peak[:, :, None], tl.maximum(top, peak)
            of_run = tl.sum(tl.exp2(gaps), 2)
            cells = kept[0] + (row * tiles + tile)[:, None] * (RUNS * _RUN) + tl.arange(0, RUNS * _RUN)
            tl.store(cells, tl.reshape(gaps, (ROWS, RUNS * _RUN)).to(tl.float16), mask=valid[:, None])
            tl.store(kept[1] + cell, of_run, mask=valid[:, None])
            top, mass = higher, tl.fma(mass, tl.exp2(top - higher), of_run * tl.exp2(peak - higher))
    if kept is not None:
        highest = tl.max(top, 1)
        whole = tl.maximum(tl.sum(mass * tl.exp2(top - highest[:, None]), 1), 1.0)
        tl.store(kept[2] + row * width + tl.program_id(1), highest + tl.log2(whole), mask=valid)


@triton.jit(do_not_specialize=["rows", "length", "count"])
def _scan_runs(
    mapped: tl.tensor, bias: tl.tensor, codes: tl.tensor, scales: tl.tensor, chosen: tl.tensor, scores: tl.tensor,
    rows: tl.tensor, length: tl.tensor, count: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr,
    ENDS: tl.constexpr, PRODUCT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One query's scores in its own runs. The matrix unit wants more rows, so the others are zeros."""
    row, first, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS, tl.arange(0, ROWS)
    head, slot, chosen = row // rows, first + tl.arange(0, RUNS), chosen + row * count
    column_run, column_key = _columns(RUNS)
    await_inputs(EARLY)
    key = tl.load(chosen + first + column_run, mask=first + column_run < count, other=0) * _RUN + column_key
    mine = tl.load(bias + row * tl.cdiv(length, _BLOCK_ROWS) + key // _BLOCK_ROWS, mask=key < length, other=0.0)
    levels = _levels(mapped + (row + lane) * (2 * HALF), lane == 0, HALF)
    codes, scales = codes + head * length * HALF, scales + head * length
    estimate = _estimates(codes, scales, key, length, levels, mine[None, :], HALF, PRODUCT)
    estimate = _only_middle(estimate, tl.load(chosen + slot, mask=slot < count, other=0), length, ENDS)
    cells = scores + ((row + lane[:, None]) * count + slot)[:, :, None] * _RUN + tl.arange(0, _RUN)
    tl.store(cells, estimate, mask=((lane == 0)[:, None] & (slot < count))[:, :, None])


def _products(card: cards.Card) -> str:
    """How codes meet levels. float16 holds both exactly, and float32 their sums, so all three give the same."""
    return "float16" if not card.has_matrix_units else "assembly" if card.is_real else "int8"


def _tile(card: cards.Card, half: int) -> tuple[int, int, int]:
    """The queries and the runs that a program scores at once, and its warps. No pass changes them, or so its sums."""
    if card.has_matrix_units:
        return _ROWS, _KEYS // RUN, _WARPS
    return _UNROLLED_ROWS, _UNROLLED_KEYS // RUN // triton.cdiv(half, 128), 4  # wider heads would not fit shared memory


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
    ends_win: bool = False,
    estimates: bool = False,
    end_keys: Tensor | None = None,
) -> Scanned:
    """With `ends_win` the ends' peaks are infinite. `end_keys` are any keys that have the context's ends as theirs."""
    (heads, queries, dim), (kv_heads, length, half) = query.shape, sketch.codes.shape
    rows, means, padded = heads // kv_heads * queries, sketch.means.shape[1], padded_length(length)
    card, options, ends = cards.card_of(query.device), early(query), 0 if end_keys is None else end_count(length)
    together, runs, warps = _tile(card, half)
    tiles = padded // (runs * RUN)
    parts = min(tiles, triton.cdiv(_PROGRAMS, kv_heads))

    def new(size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return query.new_empty(heads, queries, size, dtype=dtype)

    kept = Estimates(new(padded, torch.float16), new(padded // RUN), new(parts + ends)) if estimates else None
    found = Scanned(new(2 * half), new(means), new(padded // RUN), kept)
    held, stride = (0, 0) if end_keys is None else (end_keys.shape[1], row_stride(end_keys))
    columns = sum(triton.cdiv(count, _PREPARED_COLUMNS) for count in (2 * half, means, ends))
    _prepare_query[triton.cdiv(rows, _PREPARED_ROWS), columns, kv_heads](
        query.contiguous(), sketch.unmap, sketch.means, end_keys, found.mapped, found.bias, kept and kept.parts,
        scale / math.log(2), rows, means, held, ends, parts + ends, stride, dim, 2 * half, _PREPARED_ROWS,
        _PREPARED_COLUMNS, precision_for(query.device), **options,
    )  # fmt: skip
    _scan[triton.cdiv(rows, together), parts, kv_heads](
        *found[:3], kept and tuple(kept), sketch.codes, sketch.scales, rows, length, tiles, parts + ends, half,
        together, runs, ends_win, _products(card), _STAGES, num_warps=warps, **options,
    )  # fmt: skip
    return found


def best_keys(scanned: Scanned, sketch: Sketch, ends_win: bool, count: int) -> Picks:
    """Those [heads, queries, count] that score best in the sketch, with their estimates."""
    (heads, queries, blocks), (kv_heads, length, half) = scanned.peaks.shape, sketch.codes.shape
    chosen, card = largest(scanned.peaks, min(count, blocks)), cards.card_of(sketch.codes.device)
    scores, (together, runs, _) = scanned.mapped.new_empty(heads, queries, chosen.shape[-1] * RUN), _tile(card, half)
    _scan_runs[heads * queries, triton.cdiv(chosen.shape[-1], runs)](
        scanned.mapped, scanned.bias, sketch.codes, sketch.scales, chosen, scores, heads // kv_heads * queries, length,
        chosen.shape[-1], half, together, runs, ends_win, _products(card), **early(chosen),
    )  # fmt: skip
    # Only scores of nan could let the padding win, and a position past the end would read outside the rows.
    return largest_in_blocks(scores, chosen, count, last=length - 1)
