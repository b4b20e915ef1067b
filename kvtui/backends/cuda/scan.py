"""The scan of the sketch in Triton. It keeps the maximum of every FAN keys, and then scores the best of those again.

For a quantised tail it also stores every estimate, in 16 bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.select import FAN, largest, largest_in_blocks
from kvtui.backends.sketch import BLOCK_ROWS, CODE_CENTRE, FIRST_KEYS, LAST_KEYS, QUERY_LEVELS, Sketch

_CODE_BYTES, _STAGES, _PROGRAMS = 2**15, 3, 396  # a tile, those in flight, and enough programs to fill a large card
_SMALL_CODE_BYTES = 2**14  # for cards with less shared memory, and for many queries, whose scores fill the registers
_FEW_ROWS, _MANY_ROWS = 8, 64  # queries that share one pass over the codes
_UNROLLED_KEYS = 64  # without matrix units, a tile's size is the length of its code
_MAPPED_COLUMNS, _BLOCKS_AGAIN, _MEANS_AT_ONCE = 16, 4, 32
_FIRST, _LAST = tl.constexpr(FIRST_KEYS), tl.constexpr(LAST_KEYS)
_CENTRE, _LEVELS = tl.constexpr(CODE_CENTRE), tl.constexpr(QUERY_LEVELS)
_BLOCK_ROWS = tl.constexpr(BLOCK_ROWS)


class Scanned(NamedTuple):
    """Each is [heads, queries, ...]."""

    mapped: Tensor  # the scaled queries in the sketch's columns
    bias: Tensor  # their scores with each block's mean
    maxima: Tensor  # of each FAN keys
    estimates: Tensor | None  # float16, less the first block's bias, which keeps them small. The ends are infinite


@triton.jit(do_not_specialize=["rows", "count"])
def _prepare_query(
    query: tl.tensor, query_map: tl.tensor, means: tl.tensor, mapped: tl.tensor, bias: tl.tensor, scale: tl.tensor,
    rows: tl.tensor, count: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, MEANS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs map the query, and the others score the blocks' means."""
    row, part, inner = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    query += row * DIM + inner
    if part < WIDTH // COLUMNS:
        column = part * COLUMNS + tl.arange(0, COLUMNS)
        cells = query_map + (row // rows * DIM + inner[:, None]) * WIDTH + column
        columns = tl.load(cells, mask=(inner < DIM)[:, None], other=0.0)
        await_inputs(EARLY)
        q = tl.load(query, mask=inner < DIM, other=0.0).to(tl.float32)
        tl.store(mapped + row * WIDTH + column, tl.sum(q[:, None] * columns, 0) * scale)
    else:
        mean = (part - WIDTH // COLUMNS) * MEANS + tl.arange(0, MEANS)
        inside = (mean < count)[:, None] & (inner < DIM)
        tile = tl.load(means + (row // rows * count + mean[:, None]) * DIM + inner, mask=inside, other=0.0)
        await_inputs(EARLY)
        q = tl.load(query, mask=inner < DIM, other=0.0).to(tl.float32)
        tl.store(bias + row * count + mean, tl.sum(tile * q, 1) * scale, mask=mean < count)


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
    estimate = (dots.to(tl.float32) - zero[None, :]) * scale[:, None] * unit[None, :] + bias
    of_ends = float("inf") if ENDS else float("-inf")
    estimate = tl.where(((key < _FIRST) | (key >= length - _LAST))[:, None], of_ends, estimate)
    return tl.where((key < length)[:, None], estimate, float("-inf"))


@triton.jit(do_not_specialize=["rows", "length"])
def _scan(
    mapped: tl.tensor, bias: tl.tensor, maxima: tl.tensor, estimates: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    rows: tl.tensor, length: tl.tensor, blocks: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    FAN: tl.constexpr, ENDS: tl.constexpr, PRODUCT: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """KEYS divides the rows that share a mean."""
    head, row = tl.program_id(2).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    codes, scales, means = codes + head * length * HALF, scales + head * length, tl.cdiv(length, _BLOCK_ROWS)
    await_inputs(EARLY)
    low, high, zero, unit = _levels(mapped + (head * rows + row) * (2 * HALF), row < rows, HALF)
    bias += (head * rows + row) * means
    shift = tl.load(bias, mask=row < rows, other=0.0)
    maxima += ((head * rows + row) * blocks)[None, :] + tl.arange(0, KEYS // FAN)[:, None]
    for first in range(tl.program_id(1) * KEYS, blocks * FAN, tl.num_programs(1) * KEYS):
        key = first + tl.arange(0, KEYS)
        mine = tl.load(bias + tl.minimum(first // _BLOCK_ROWS, means - 1), mask=row < rows, other=0.0) - shift
        estimate = _estimates(codes, scales, key, length, low, high, zero, unit, mine[None, :], HALF, ENDS, PRODUCT)
        peaks = tl.max(tl.reshape(estimate, (KEYS // FAN, FAN, ROWS)), 1)
        tl.store(maxima + first // FAN, peaks, mask=(row < rows)[None, :])
        if estimates is not None:
            cells = estimates + ((head * rows + row) * blocks * FAN)[None, :] + key[:, None]
            tl.store(cells, estimate.to(tl.float16), mask=(row < rows)[None, :])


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


def _tile(card: cards.Card, rows: int, half: int) -> tuple[int, int]:
    """The queries and the keys that a program scores at once."""
    if not card.has_matrix_units:
        return _FEW_ROWS, _UNROLLED_KEYS
    together = _FEW_ROWS if rows <= _FEW_ROWS else _MANY_ROWS
    is_large = together == _FEW_ROWS and card.shared_bytes >= 6 * _CODE_BYTES
    return together, (_CODE_BYTES if is_large else _SMALL_CODE_BYTES) // max(half, 128)


def padded_length(length: int) -> int:
    """So that maxima of maxima divide evenly."""
    return length + -length % FAN**3


def scan(query: Tensor, sketch: Sketch, scale: float, with_ends: bool, keep_estimates: bool) -> Scanned:
    (heads, queries, dim), (kv_heads, length, half) = query.shape, sketch.codes.shape
    rows, options, means, padded = (
        heads // kv_heads * queries,
        early(query),
        sketch.means.shape[1],
        padded_length(length),
    )
    query, dims = query.contiguous(), (dim, triton.next_power_of_2(dim))
    mapped, bias, maxima = (
        query.new_empty(heads, queries, size, dtype=torch.float32) for size in (2 * half, means, padded // FAN)
    )
    estimates = query.new_empty(heads, queries, padded, dtype=torch.float16) if keep_estimates else None
    _prepare_query[heads * queries, 2 * half // _MAPPED_COLUMNS + triton.cdiv(means, _MEANS_AT_ONCE)](
        query, sketch.unmap, sketch.means, mapped, bias, scale, rows, means, *dims, 2 * half, _MAPPED_COLUMNS,
        _MEANS_AT_ONCE, **options,
    )  # fmt: skip
    card = cards.card_of(query.device)
    together, keys = _tile(card, rows, half)
    groups = triton.cdiv(rows, together)
    _scan[groups, min(padded // keys, triton.cdiv(_PROGRAMS, groups * kv_heads)), kv_heads](
        mapped, bias, maxima, estimates, sketch.codes, sketch.scales, rows, length, padded // FAN, half, together, keys,
        FAN, with_ends, _products(card), num_stages=_STAGES, **options,
    )  # fmt: skip
    return Scanned(mapped, bias, maxima, estimates)


def best_positions(scanned: Scanned, sketch: Sketch, with_ends: bool, count: int) -> Tensor:
    """Those [heads, queries, count] that score best in the sketch."""
    (heads, queries, blocks), (kv_heads, length, half) = scanned.maxima.shape, sketch.codes.shape
    chosen = largest(scanned.maxima, min(count, blocks))
    scores = scanned.mapped.new_empty(heads, queries, chosen.shape[-1] * FAN)
    _scan_blocks[heads * queries, triton.cdiv(chosen.shape[-1], _BLOCKS_AGAIN)](
        scanned.mapped, scanned.bias, sketch.codes, sketch.scales, chosen, scores, heads // kv_heads * queries, length,
        chosen.shape[-1], half, _FEW_ROWS, _BLOCKS_AGAIN * FAN, FAN, with_ends, _products(cards.card_of(chosen.device)),
        **early(chosen),
    )  # fmt: skip
    # Only scores of nan could let the padding win, and a position past the end would read outside the rows.
    return largest_in_blocks(scores, chosen, count, last=length - 1).positions
