"""The quantised tail in Triton. Every key's estimate counts in its mass, and a systematic sample of values in its sum.

Reading a few thousand rows takes the same time at any length, so the values' codes may also stay in pinned RAM.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda.choose import SPAN, Masses, padded_spans
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.cuda.scan import LN2, NOTHING, RUN, Scanned, precision_for, quarters, small_product
from kvtui.backends.partial import Partial
from kvtui.backends.sketch import CODE_CENTRE, ROUNDING_NOISE, TAIL_SAMPLES, Sketch, code_energy

_PART_SAMPLES, _SAMPLES_AT_ONCE, _STAGES = 512, 64, 5  # of a program; those in one tile, and the tiles in flight
_MEAN_ROWS, _MEAN_BLOCKS, _MEAN_COLUMNS = 16, 256, 16  # a program's share of the product with the blocks' means
_COLUMNS, _MERGE_WARPS = 32, 4
_RUN = tl.constexpr(RUN)
_CENTRE, _NOISE = tl.constexpr(CODE_CENTRE), tl.constexpr(ROUNDING_NOISE)


class SampledValues(NamedTuple):
    sketch: Sketch
    row_cache: RowCache | None = None  # for the chosen rows, where those are in RAM
    samples: int = TAIL_SAMPLES  # a power of two, and at least 128


class Sampled(NamedTuple):
    """Sums in parts, [heads, queries, parts, ...]."""

    means: Tensor  # the blocks' mean values, times their masses
    residuals: Tensor  # the sampled rows, in the sketch's columns
    variances: Tensor  # [3]: the terms of `reference.tail_error` for the values, the scores and the sampling


@triton.jit
def _weigh_means(
    program: tl.tensor, of_blocks: tl.tensor, block_means: tl.tensor, means: tl.tensor, rows: tl.tensor,
    blocks: tl.tensor, padded: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
    COLUMNS: tl.constexpr, PRECISION: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    tiles, strips, parts = tl.cdiv(rows, ROWS), tl.cdiv(DIM, COLUMNS), tl.cdiv(blocks, BLOCKS)
    own, column = (
        program % tiles * ROWS + tl.arange(0, ROWS)[:, None],
        program // tiles % strips * COLUMNS + tl.arange(0, COLUMNS),
    )
    part, head = program // (tiles * strips) % parts, (program // (tiles * strips * parts)).to(tl.int64)
    block, row = part * BLOCKS + quarters(BLOCKS), head * rows + own
    down, across = block[:, :, None], block[:, None, :]
    tile = tl.load(
        block_means + (head * blocks + down) * DIM + column, mask=(down < blocks) & (column < DIM), other=0.0
    )
    await_inputs(EARLY)
    masses = tl.load(of_blocks + row * padded + across, mask=(own < rows) & (across < padded), other=0.0)
    cells = means + (row * parts + part) * DIM + column
    tl.store(cells, small_product(masses, tile, PRECISION), mask=(own < rows) & (column < DIM))


@triton.jit
def _find(
    running: tl.tensor, first: tl.tensor, count: tl.tensor, target: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where each target falls among `size` running sums from `first` on, short of `count`, and what is left of it."""
    before, step = tl.zeros_like(target), size // 2
    while step > 0:
        later = first + step
        reached = tl.load(running + later - 1, mask=later < count, other=float("inf"))
        first, before = tl.where(reached <= target, later, first), tl.where(reached <= target, reached, before)
        step //= 2
    return first, target - before


@triton.jit
def _find_key(gaps: tl.tensor, run: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The key at which a run's weights add up to the target, and its weight. Each thread reads a run of its own."""
    key, found = run * _RUN, tl.zeros_like(target)
    words = gaps.to(tl.pointer_type(tl.int64)) + run * (_RUN // 4)
    for word in tl.static_range(_RUN // 4):
        four = tl.load(words + word)
        for half in tl.static_range(4):
            weight = tl.exp2((four >> 16 * half).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32))
            is_reached = (target >= 0) & (weight > 0)
            key, found = tl.where(is_reached, run * _RUN + (4 * word + half), key), tl.where(is_reached, weight, found)
            target -= weight
    return key, found


@triton.jit
def _add_rows(
    codes: tl.tensor, keys: tl.tensor, scales: tl.tensor, centre: tl.tensor, out: tl.tensor, HALF: tl.constexpr,
    SAMPLES: tl.constexpr, AT_ONCE: tl.constexpr, STAGES: tl.constexpr, IS_REAL: tl.constexpr,
) -> None:  # fmt: skip
    """Store the sum of the keys' rows, times their scales. Masked in place, a code is a subnormal float16."""
    pair, zeros = tl.arange(0, HALF // 2), tl.zeros([HALF // 2, 8], tl.float32)
    first, second, third, fourth = zeros, zeros, zeros, zeros
    for start in tl.range(0, SAMPLES, AT_ONCE, num_stages=STAGES):
        sample = start + tl.arange(0, AT_ONCE)
        pairs = tl.load(codes.to(tl.pointer_type(tl.float16)) + tl.load(keys + sample) * (HALF // 2) + pair[:, None])
        scale = tl.broadcast_to(tl.load(scales + sample)[:, None], (AT_ONCE, 8))  # the matrix unit wants more columns
        if IS_REAL:
            a, b, c, d = tl.inline_asm_elementwise(
                "{ .reg .b32 s; shr.u32 s, $4, 8; and.b32 $0, $4, 0x000F000F; and.b32 $1, $4, 0x00F000F0;"
                " and.b32 $2, s, 0x000F000F; and.b32 $3, s, 0x00F000F0; }",
                "=&r,=&r,=r,=r,r", [pairs],
                dtype=(tl.float16, tl.float16, tl.float16, tl.float16), is_pure=True, pack=2,
            )  # fmt: skip
        else:
            bits = pairs.to(tl.int16, bitcast=True)
            a, b = (bits & 15).to(tl.float16, bitcast=True), (bits & 240).to(tl.float16, bitcast=True)
            c, d = (bits >> 8 & 15).to(tl.float16, bitcast=True), (bits >> 8 & 240).to(tl.float16, bitcast=True)
        first, second = tl.dot(a, scale, first), tl.dot(b, scale, second)
        third, fourth = tl.dot(c, scale, third), tl.dot(d, scale, fourth)
    low, high = tl.join(tl.max(first, 1), tl.max(third, 1)), tl.join(tl.max(second, 1), tl.max(fourth, 1))
    tl.store(out + tl.arange(0, HALF), tl.reshape(low, (HALF,)) * 2.0**24 - centre)
    tl.store(out + HALF + tl.arange(0, HALF), tl.reshape(high, (HALF,)) * 2.0**20 - centre)


@triton.jit(do_not_specialize=["rows", "length", "spans", "blocks", "for_means", "span_room"])
def _sample(
    peaks: tl.tensor, gaps: tl.tensor, level: tl.tensor, of_spans: tl.tensor, of_blocks: tl.tensor, of_runs: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, block_means: tl.tensor, key_scales: tl.tensor, running: tl.tensor,
    found_keys: tl.tensor, found_scales: tl.tensor, means: tl.tensor, residuals: tl.tensor, variances: tl.tensor,
    rows: tl.tensor, length: tl.tensor, runs: tl.tensor, spans: tl.tensor, blocks: tl.tensor, padded_blocks: tl.tensor,
    for_means: tl.tensor, span_room: tl.tensor, span_runs: tl.tensor, SPANS: tl.constexpr, HALF: tl.constexpr,
    PARTS: tl.constexpr, SAMPLES: tl.constexpr, AT_ONCE: tl.constexpr, STAGES: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr, IS_REAL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs weigh the blocks' means, which saves a launch. The others take SAMPLES samples each.

    A sample finds its span first, then its run, and its key last.
    """
    if tl.program_id(0) < for_means:
        _weigh_means(
            tl.program_id(0), of_blocks, block_means, means, rows, blocks, padded_blocks, DIM, ROWS, BLOCKS, COLUMNS,
            PRECISION, EARLY,
        )  # fmt: skip
        return
    at, every, sample = (tl.program_id(0) - for_means).to(tl.int64), tl.arange(0, SPANS), tl.arange(0, SAMPLES)
    row, part, running = at // PARTS, (at % PARTS).to(tl.int32), running + at * SPANS
    first = (row.to(tl.int32) // rows).to(tl.int64) * length
    found_keys, found_scales = found_keys + at * SAMPLES, found_scales + at * SAMPLES
    await_inputs(EARLY)
    each, base = tl.load(of_spans + row * spans + every, mask=every < spans, other=0.0), tl.load(level + row)
    tl.store(running + every, tl.cumsum(each, 0))
    spacing = tl.sum(each, 0) / (PARTS * SAMPLES)
    tl.debug_barrier()
    # A thread holds consecutive slots. In this order its neighbours hold the next samples, and so read the same lines.
    number = part * SAMPLES + sample % (SAMPLES // 128) * 128 + sample // (SAMPLES // 128)
    span, target = _find(running, tl.zeros_like(sample), spans, (number + 0.5) * spacing, span_room)
    run, target = _find(of_runs + row * runs, span * span_runs, runs, target, span_runs)
    unit = tl.exp2(tl.load(peaks + row * runs + run) - base)
    key, weight = _find_key(gaps + row * runs * _RUN, run, target / tl.maximum(unit, 1e-30))
    key, weight = tl.minimum(key, length - 1), weight * unit
    scale, key_scale = tl.load(scales + first + key), tl.load(key_scales + first + key)
    tl.store(found_keys + sample, key)
    tl.store(found_scales + sample, scale.to(tl.float16))
    # Each sample stands for `spacing` of the mass, and a key is drawn `draws` times on average.
    energy, draws = scale * scale * spacing, tl.maximum(weight / tl.maximum(spacing, 1e-30), 1e-6)
    part_draw, of_values = draws - tl.floor(draws), energy * weight
    of_scores, of_sampling = of_values * key_scale * key_scale, energy * part_draw * (1 - part_draw) / draws
    terms = tl.join(tl.join(of_values, of_sampling * spacing), tl.join(of_scores, scale.to(tl.float16).to(tl.float32)))
    totals, term = tl.sum(tl.reshape(terms, (SAMPLES, 4)), 0), tl.arange(0, 4)
    tl.store(variances + at * 3 + term, totals, mask=term < 3)
    centre = tl.sum(tl.where(term == 3, totals, 0.0), 0) * _CENTRE
    tl.debug_barrier()
    codes, residuals = codes + first * HALF, residuals + at * 2 * HALF
    _add_rows(codes, found_keys, found_scales, centre, residuals, HALF, SAMPLES, AT_ONCE, STAGES, IS_REAL)


@triton.jit(do_not_specialize=["rows", "spans", "mean_parts"])
def _merge_samples(
    level: tl.tensor, of_spans: tl.tensor, means: tl.tensor, residuals: tl.tensor, variances: tl.tensor,
    mapped: tl.tensor, unmap: tl.tensor, kept_out: tl.tensor, kept_lse: tl.tensor, out: tl.tensor, lse: tl.tensor,
    read: tl.tensor, error: tl.tensor, rows: tl.tensor, spans: tl.tensor, mean_parts: tl.tensor, SPANS: tl.constexpr,
    MEANS: tl.constexpr, KEPT: tl.constexpr, PARTS: tl.constexpr, SAMPLES: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, ENERGY: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, inner, span = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, SPANS)
    kept, part, of_means = (
        row * KEPT + tl.arange(0, KEPT),
        row * PARTS + tl.arange(0, PARTS),
        tl.arange(0, MEANS)[:, None],
    )
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.load(unmap + (row // rows * DIM + column[:, None]) * WIDTH + inner, (column < DIM)[:, None], other=0.0)
    await_inputs(EARLY)
    sampled = tl.load(residuals + part[:, None] * WIDTH + inner)
    masses = tl.load(of_spans + row * spans + span, mask=span < spans, other=0.0)
    mean = tl.load(means + (row * mean_parts + of_means) * DIM + column, (of_means < mean_parts) & (column < DIM), 0.0)
    each, base = tl.load(kept_lse + kept), tl.load(level + row) * LN2
    outs = tl.load(kept_out + kept[:, None] * DIM + column, mask=(column < DIM)[None, :], other=0.0)
    mass, strongest = tl.sum(masses, 0), tl.maximum(tl.max(each, 0), NOTHING)
    rest = tl.sum(tile * tl.sum(sampled, 0)[None, :], 1) * (mass / SAMPLES) + tl.sum(mean, 0)
    peak = tl.maximum(strongest, tl.where(mass > 0, base + tl.log(tl.maximum(mass, 1e-30)), NOTHING))
    weights, unit = tl.exp(each - peak), tl.where(mass > 0, tl.exp(tl.minimum(base - peak, 70.0)), 0.0)
    whole = tl.sum(weights, 0) + mass * unit
    tl.store(out + row * DIM + column, (tl.sum(outs * weights[:, None], 0) + rest * unit) / whole, mask=column < DIM)
    if tl.program_id(0) == 0:
        q, terms, share = tl.load(mapped + row * WIDTH + inner) * LN2, variances + part * 3, unit / whole
        rounding = tl.load(terms) * DIM + tl.sum(q * q, 0) * tl.load(terms + 1) * (WIDTH * ENERGY)
        tl.store(error + row, tl.sum(rounding * _NOISE + tl.load(terms + 2) * (WIDTH * ENERGY), 0) * share * share)
        tl.store(lse + row, peak + tl.log(whole))
        exact = tl.sum(tl.exp(each - strongest), 0)
        tl.store(read + row, tl.where(exact > 0, strongest + tl.log(tl.maximum(exact, 1.0)), float("-inf")))


def sample_tail(scanned: Scanned, masses: Masses, keys: Sketch, tail: SampledValues) -> Sampled:
    """It needs none of the chosen rows, so it can run while those cross the bus."""
    assert scanned.estimates is not None
    (heads, queries, spans), (kv_heads, length, half) = masses.spans.shape, tail.sketch.codes.shape
    (_, blocks, dim), rows, peaks = tail.sketch.means.shape, heads // kv_heads * queries, scanned.peaks
    parts, mean_parts = triton.cdiv(tail.samples, _PART_SAMPLES), triton.cdiv(blocks, _MEAN_BLOCKS)
    each, for_means = (
        tail.samples // parts,
        triton.cdiv(rows, _MEAN_ROWS) * triton.cdiv(dim, _MEAN_COLUMNS) * mean_parts,
    )

    def new(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return peaks.new_empty(heads, queries, *size, dtype=dtype)

    found = Sampled(new(mean_parts, dim), new(parts, 2 * half), new(parts, 3))
    drawn = new(tail.samples, dtype=torch.int32), new(tail.samples, dtype=torch.float16)
    _sample[(for_means * kv_heads + parts * heads * queries,)](
        peaks, scanned.estimates.gaps, *masses, *tail.sketch[:3], keys.scales, new(parts, padded_spans(spans)), *drawn,
        *found, rows, length, peaks.shape[2], spans, blocks, masses.blocks.shape[2], for_means * kv_heads,
        triton.next_power_of_2(spans), SPAN, padded_spans(spans), half, parts, each, min(each, _SAMPLES_AT_ONCE),
        _STAGES, dim, _MEAN_ROWS, _MEAN_BLOCKS, _MEAN_COLUMNS, precision_for(peaks.device),
        cards.card_of(peaks.device).is_real, **early(peaks),
    )  # fmt: skip
    return found


def merge_tail(
    kept_out: Tensor, kept_lse: Tensor, masses: Masses, sampled: Sampled, mapped: Tensor, tail: SampledValues
) -> Partial:
    """With the parts of attention over the chosen rows."""
    (heads, queries, kept, dim), unmap, spans = kept_out.shape, tail.sketch.unmap, masses.spans.shape[2]
    out, mean_parts = kept_out.new_empty(heads, queries, dim), sampled.means.shape[2]
    lse, read, error = (kept_lse.new_empty(heads, queries) for _ in range(3))
    _merge_samples[triton.cdiv(dim, _COLUMNS), heads * queries](
        masses.level, masses.spans, *sampled, mapped, unmap, kept_out, kept_lse, out, lse, read, error,
        heads // len(unmap) * queries, spans, mean_parts, padded_spans(spans),
        max(16, triton.next_power_of_2(mean_parts)), kept, sampled.residuals.shape[2], tail.samples, unmap.shape[2],
        dim, _COLUMNS, code_energy(unmap.shape[2]), num_warps=_MERGE_WARPS, **early(out),
    )  # fmt: skip
    return Partial(out, lse, None, read, error)
