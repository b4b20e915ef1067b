"""The quantised tail in Triton. Every key's estimate counts in its mass, and a systematic sample of values in its sum.

Reading a few thousand rows takes the same time at any length, so the values' codes may also stay in pinned RAM.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.choose import SPAN, Masses, padded_spans
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.cuda.scan import LN2, NOTHING, RUN, Scanned, precision_for, quarters, small_product
from kvtui.backends.partial import Partial
from kvtui.backends.sketch import CODE_CENTRE, CODE_ENERGY, ROUNDING_NOISE, TAIL_SAMPLES, Sketch

_SAMPLES_AT_ONCE, _PART_SAMPLES = 128, 512  # one for each thread, and those of a program
_MEAN_ROWS, _MEAN_BLOCKS, _MEAN_COLUMNS = 16, 256, 16  # a program's share of the product with the blocks' means
_COLUMNS, _MERGE_WARPS = 32, 4
_RUN = tl.constexpr(RUN)
_CENTRE, _ENERGY, _NOISE = tl.constexpr(CODE_CENTRE), tl.constexpr(CODE_ENERGY), tl.constexpr(ROUNDING_NOISE)


class SampledValues(NamedTuple):
    sketch: Sketch
    row_cache: RowCache | None = None  # for the chosen rows, where those are in RAM
    samples: int = TAIL_SAMPLES  # a power of two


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
    running: tl.tensor, first: tl.tensor, count: tl.tensor, target: tl.tensor, STEPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each target falls among 2 ** STEPS running sums from `first` on, short of `count`, and what is left of it."""
    before = tl.zeros_like(target)
    for step in tl.static_range(STEPS - 1, -1, -1):
        later = first + (1 << step)
        reached = tl.load(running + later - 1, mask=later < count, other=float("inf"))
        first, before = tl.where(reached <= target, later, first), tl.where(reached <= target, reached, before)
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
def _add_rows(sums: tl.tensor, words: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Of codes [8, samples, words], to a sum for each nibble. In place, a code is a subnormal float."""
    added, upper = (), words >> 16
    for nibble in tl.static_range(8):
        field = ((upper if nibble >= 4 else words) & 15 << nibble % 4 * 4).to(tl.float32, bitcast=True)
        added += (sums[nibble] + tl.sum(tl.reshape(field * scale, (8, words.shape[0] // 8, words.shape[1])), 0),)
    return added


@triton.jit(do_not_specialize=["rows", "length", "spans", "blocks", "for_means"])
def _sample(
    peaks: tl.tensor, gaps: tl.tensor, level: tl.tensor, of_spans: tl.tensor, of_blocks: tl.tensor, of_runs: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, block_means: tl.tensor, key_scales: tl.tensor, running: tl.tensor,
    means: tl.tensor, residuals: tl.tensor, variances: tl.tensor, rows: tl.tensor, length: tl.tensor, runs: tl.tensor,
    spans: tl.tensor, blocks: tl.tensor, padded_blocks: tl.tensor, for_means: tl.tensor, SPAN_STEPS: tl.constexpr,
    RUN_STEPS: tl.constexpr, HALF: tl.constexpr, PARTS: tl.constexpr, SAMPLES: tl.constexpr, AT_ONCE: tl.constexpr,
    DIM: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs weigh the blocks' means, which saves a launch. The others take SAMPLES samples each."""
    if tl.program_id(0) < for_means:
        _weigh_means(
            tl.program_id(0), of_blocks, block_means, means, rows, blocks, padded_blocks, DIM, ROWS, BLOCKS, COLUMNS,
            PRECISION, EARLY,
        )  # fmt: skip
        return
    at, every, word = (
        (tl.program_id(0) - for_means).to(tl.int64),
        tl.arange(0, 1 << SPAN_STEPS),
        tl.arange(0, HALF // 4),
    )
    row, part = at // PARTS, (at % PARTS).to(tl.int32)
    first, running = (row.to(tl.int32) // rows).to(tl.int64) * length, running + (at << SPAN_STEPS)
    codes, scales, key_scales = (
        codes.to(tl.pointer_type(tl.int32)) + first * (HALF // 4),
        scales + first,
        key_scales + first,
    )
    peaks, of_runs, gaps = peaks + row * runs, of_runs + row * runs, gaps + row * runs * _RUN
    await_inputs(EARLY)
    each, base = tl.load(of_spans + row * spans + every, mask=every < spans, other=0.0), tl.load(level + row)
    tl.store(running + every, tl.cumsum(each, 0))
    spacing, zeros = tl.sum(each, 0) / (PARTS * SAMPLES), tl.zeros([AT_ONCE // 8, HALF // 4], tl.float32)
    sums, centre = (zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros), tl.zeros([AT_ONCE], tl.float32)
    of_values, of_scores, of_sampling = centre, centre, centre
    tl.debug_barrier()
    for sample in tl.range(part * SAMPLES, (part + 1) * SAMPLES, AT_ONCE, num_stages=1):
        target = (sample + tl.arange(0, AT_ONCE) + 0.5) * spacing
        span, target = _find(running, tl.zeros([AT_ONCE], tl.int32), spans, target, SPAN_STEPS)
        run, target = _find(of_runs, span << RUN_STEPS, runs, target, RUN_STEPS)
        unit = tl.exp2(tl.load(peaks + run) - base)
        key, weight = _find_key(gaps, run, target / tl.maximum(unit, 1e-30))
        key = tl.minimum(key, length - 1)
        scale, key_scale = tl.load(scales + key), tl.load(key_scales + key)
        words = tl.load(codes + key[:, None] * (HALF // 4) + word)
        sums = _add_rows(sums, words, (scale * 2.0**96)[:, None])
        energy = scale * scale * _ENERGY
        centre, of_values, of_sampling = centre + scale, of_values + energy * weight * unit, of_sampling + energy
        of_scores += energy * weight * unit * key_scale * key_scale * _ENERGY
    term = tl.arange(0, 4)
    totals = tl.sum(
        tl.reshape(tl.join(tl.join(of_values, of_sampling * spacing), tl.join(of_scores, centre)), (AT_ONCE, 4)), 0
    )
    centre = tl.sum(tl.where(term == 3, totals, 0.0), 0) * _CENTRE
    for nibble in tl.static_range(8):
        total = tl.sum(sums[nibble], 0) * 2.0 ** (53 - nibble % 4 * 4)
        tl.store(residuals + at * 2 * HALF + nibble % 2 * HALF + nibble // 2 + 4 * word, total - centre)
    tl.store(variances + at * 3 + term, totals * spacing, mask=term < 3)  # each sample stands for so much of the mass


@triton.jit(do_not_specialize=["rows", "spans", "mean_parts"])
def _merge_samples(
    level: tl.tensor, of_spans: tl.tensor, means: tl.tensor, residuals: tl.tensor, variances: tl.tensor,
    mapped: tl.tensor, unmap: tl.tensor, kept_out: tl.tensor, kept_lse: tl.tensor, out: tl.tensor, lse: tl.tensor,
    read: tl.tensor, error: tl.tensor, rows: tl.tensor, spans: tl.tensor, mean_parts: tl.tensor, SPANS: tl.constexpr,
    MEANS: tl.constexpr, KEPT: tl.constexpr, PARTS: tl.constexpr, SAMPLES: tl.constexpr, WIDTH: tl.constexpr,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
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
        rounding = tl.load(terms) * DIM + tl.sum(q * q, 0) * tl.load(terms + 1) * WIDTH
        tl.store(error + row, tl.sum(rounding * _NOISE + tl.load(terms + 2) * WIDTH, 0) * share * share)
        tl.store(lse + row, peak + tl.log(whole))
        exact = tl.sum(tl.exp(each - strongest), 0)
        tl.store(read + row, tl.where(exact > 0, strongest + tl.log(tl.maximum(exact, 1.0)), float("-inf")))


def sample_tail(scanned: Scanned, masses: Masses, keys: Sketch, tail: SampledValues) -> Sampled:
    """It needs none of the chosen rows, so it can run while those cross the bus."""
    assert scanned.estimates is not None
    (heads, queries, spans), (kv_heads, length, half) = masses.spans.shape, tail.sketch.codes.shape
    (_, blocks, dim), rows, peaks = tail.sketch.means.shape, heads // kv_heads * queries, scanned.peaks
    parts, mean_parts = triton.cdiv(tail.samples, _PART_SAMPLES), triton.cdiv(blocks, _MEAN_BLOCKS)
    sizes = (parts, padded_spans(spans)), (mean_parts, dim), (parts, 2 * half), (parts, 3)
    running, *found = (peaks.new_empty(heads, queries, *size) for size in sizes)
    steps = (count.bit_length() - 1 for count in (padded_spans(spans), SPAN))
    for_means = triton.cdiv(rows, _MEAN_ROWS) * triton.cdiv(dim, _MEAN_COLUMNS) * mean_parts * kv_heads
    _sample[(for_means + parts * heads * queries,)](
        peaks, scanned.estimates.gaps, *masses, *tail.sketch[:3], keys.scales, running, *found, rows, length,
        peaks.shape[2], spans, blocks, masses.blocks.shape[2], for_means, *steps, half, parts,
        tail.samples // parts, _SAMPLES_AT_ONCE, dim, _MEAN_ROWS, _MEAN_BLOCKS, _MEAN_COLUMNS,
        precision_for(peaks.device), **early(peaks),
    )  # fmt: skip
    return Sampled(*found)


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
        dim, _COLUMNS, num_warps=_MERGE_WARPS, **early(out),
    )  # fmt: skip
    return Partial(out, lse, None, read, error)
