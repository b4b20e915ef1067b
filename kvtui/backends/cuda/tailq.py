"""The quantised tail in Triton. Every key's estimate counts in its mass, and a systematic sample of values in its sum.

Reading a few thousand rows takes the same time at any length, so the values' codes may also stay in pinned RAM.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.choose import RUN, SPAN, Masses, padded_spans
from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.cuda.scan import NOTHING, Estimates
from kvtui.backends.partial import Partial
from kvtui.backends.sketch import CODE_CENTRE, CODE_ENERGY, ROUNDING_NOISE, TAIL_SAMPLES, Sketch

_SAMPLES_AT_ONCE, _SAMPLE_WARPS, _COLUMNS, _MERGE_WARPS = 256, 4, 32, 8
_CENTRE, _ENERGY, _NOISE = tl.constexpr(CODE_CENTRE), tl.constexpr(CODE_ENERGY), tl.constexpr(ROUNDING_NOISE)


class SampledValues(NamedTuple):
    sketch: Sketch
    row_cache: RowCache | None = None  # for the chosen rows, where those are in RAM
    samples: int = TAIL_SAMPLES  # a power of two


class Sampled(NamedTuple):
    """Sums over the samples of each part, [heads, queries, parts, ...]."""

    residuals: Tensor  # the rows, in the sketch's columns
    variances: Tensor  # [3]: the terms of `reference.tail_error` for the values, the scores and the sampling


@triton.jit
def _add_rows(words: tl.tensor, scale: tl.tensor, sums: tl.tensor, HALF: tl.constexpr) -> None:
    """Of codes [samples, HALF // 4]. Left in place, a code reads as a subnormal float, and needs no conversion."""
    centre = tl.sum(scale, 0) * _CENTRE
    for nibble in tl.static_range(8):
        field = (words >> nibble // 4 * 16 & 15 << nibble % 4 * 4).to(tl.float32, bitcast=True)
        total = tl.sum(field * (scale * 2.0**96)[:, None], 0) * 2.0 ** (53 - nibble % 4 * 4)
        tl.store(sums + nibble % 2 * HALF + nibble // 2 + 4 * tl.arange(0, HALF // 4), total - centre)


@triton.jit(do_not_specialize=["rows", "length", "spans"])
def _sample(
    gaps: tl.tensor, peaks: tl.tensor, level: tl.tensor, of_spans: tl.tensor, of_runs: tl.tensor, codes: tl.tensor,
    scales: tl.tensor, key_scales: tl.tensor, residuals: tl.tensor, variances: tl.tensor, rows: tl.tensor,
    length: tl.tensor, spans: tl.tensor, SPAN_STEPS: tl.constexpr, RUN_STEPS: tl.constexpr, RUN: tl.constexpr,
    KEYS: tl.constexpr, HALF: tl.constexpr, SAMPLES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, part, every = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.arange(0, 1 << SPAN_STEPS)
    of_runs, peaks = of_runs + (row * spans << RUN_STEPS), peaks + (row * spans << RUN_STEPS) // (KEYS // RUN)
    await_inputs(EARLY)
    running = tl.cumsum(tl.load(of_spans + row * spans + every, mask=every < spans, other=0.0), 0)
    spacing = tl.max(running, 0) / (tl.num_programs(0) * SAMPLES)
    target = (part * SAMPLES + tl.arange(0, SAMPLES) + 0.5) * spacing
    span, before = tl.zeros([SAMPLES], tl.int32), tl.zeros([SAMPLES], tl.float32)
    for step in tl.static_range(SPAN_STEPS - 1, -1, -1):
        reached = tl.gather(running, span + ((1 << step) - 1), 0)
        passed = (reached <= target) & (span + (1 << step) < spans)
        span, before = tl.where(passed, span + (1 << step), span), tl.where(passed, reached, before)
    run, target, before = span << RUN_STEPS, target - before, tl.zeros([SAMPLES], tl.float32)
    for step in tl.static_range(RUN_STEPS - 1, -1, -1):
        reached = tl.load(of_runs + run + ((1 << step) - 1))
        run, before = tl.where(reached <= target, run + (1 << step), run), tl.where(reached <= target, reached, before)
    lane, offset = tl.arange(0, RUN), tl.load(peaks + run // (KEYS // RUN)) - tl.load(level + row)
    gap = tl.load(gaps + ((row * spans << RUN_STEPS) + run)[:, None] * RUN + lane)
    weights = tl.exp(gap.to(tl.float32) + offset[:, None])
    within = tl.minimum(tl.sum((tl.cumsum(weights, 1) <= (target - before)[:, None]).to(tl.int32), 1), RUN - 1)
    weight = tl.sum(tl.where(lane[None, :] == within[:, None], weights, 0.0), 1)
    key, first = tl.minimum(run * RUN + within, length - 1), row // rows * length
    words = codes.to(tl.pointer_type(tl.int32)) + first * (HALF // 4)
    words = tl.load(words + key.to(tl.int64)[:, None] * (HALF // 4) + tl.arange(0, HALF // 4)[None, :])
    scale, key_scale, at = (
        tl.load(scales + first + key),
        tl.load(key_scales + first + key),
        row * tl.num_programs(0) + part,
    )
    _add_rows(words, scale, residuals + at * 2 * HALF, HALF)
    energy = scale * scale * _ENERGY * spacing  # each sample stands for so much of the mass
    tl.store(variances + at * 3, tl.sum(energy * weight, 0))
    tl.store(variances + at * 3 + 1, tl.sum(energy * weight * key_scale * key_scale * _ENERGY, 0))
    tl.store(variances + at * 3 + 2, tl.sum(energy * spacing, 0))


@triton.jit(do_not_specialize=["rows", "spans"])
def _merge_samples(
    level: tl.tensor, of_spans: tl.tensor, means: tl.tensor, residuals: tl.tensor, variances: tl.tensor,
    mapped: tl.tensor, unmap: tl.tensor, kept_out: tl.tensor, kept_lse: tl.tensor, out: tl.tensor, lse: tl.tensor,
    read: tl.tensor, error: tl.tensor, rows: tl.tensor, spans: tl.tensor, SPANS: tl.constexpr, KEPT: tl.constexpr,
    PARTS: tl.constexpr, SAMPLES: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, inner, span = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, SPANS)
    kept, part = row * KEPT + tl.arange(0, KEPT), row * PARTS + tl.arange(0, PARTS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.load(unmap + (row // rows * DIM + column[:, None]) * WIDTH + inner, (column < DIM)[:, None], other=0.0)
    await_inputs(EARLY)
    sampled = tl.load(residuals + part[:, None] * WIDTH + inner)
    mass = tl.sum(tl.load(of_spans + row * spans + span, mask=span < spans, other=0.0), 0)
    inside = (span < spans)[:, None] & (column < DIM)
    mean = tl.load(means + (row * spans + span)[:, None] * DIM + column, mask=inside, other=0.0)
    each, base = tl.load(kept_lse + kept), tl.load(level + row)
    outs = tl.load(kept_out + kept[:, None] * DIM + column, mask=(column < DIM)[None, :], other=0.0)
    rest = tl.sum(tile * tl.sum(sampled, 0)[None, :], 1) * (mass / SAMPLES) + tl.sum(mean, 0)
    strongest = tl.maximum(tl.max(each, 0), NOTHING)
    peak = tl.maximum(strongest, tl.where(mass > 0, base + tl.log(tl.maximum(mass, 1e-30)), NOTHING))
    weights, unit = tl.exp(each - peak), tl.where(mass > 0, tl.exp(tl.minimum(base - peak, 70.0)), 0.0)
    whole = tl.sum(weights, 0) + mass * unit
    tl.store(out + row * DIM + column, (tl.sum(outs * weights[:, None], 0) + rest * unit) / whole, mask=column < DIM)
    if tl.program_id(0) == 0:
        q, terms = tl.load(mapped + row * WIDTH + inner), variances + part * 3
        rounding = tl.load(terms) * DIM + tl.sum(q * q, 0) * tl.load(terms + 1) * WIDTH
        tl.store(
            error + row, tl.sum(rounding * _NOISE + tl.load(terms + 2) * WIDTH, 0) * (unit / whole) * (unit / whole)
        )
        tl.store(lse + row, peak + tl.log(whole))
        exact = tl.sum(tl.exp(each - strongest), 0)
        tl.store(read + row, tl.where(exact > 0, strongest + tl.log(tl.maximum(exact, 1.0)), float("-inf")))


def sample_tail(estimates: Estimates, masses: Masses, keys: Sketch, tail: SampledValues) -> Sampled:
    """It needs none of the chosen rows, so it can run while those cross the bus."""
    (heads, queries, spans), (kv_heads, length, half) = masses.spans.shape, tail.sketch.codes.shape
    at_once, (gaps, peaks, _) = min(tail.samples, _SAMPLES_AT_ONCE), estimates
    parts, steps = tail.samples // at_once, (count.bit_length() - 1 for count in (padded_spans(spans), SPAN // RUN))
    found = Sampled(peaks.new_empty(heads, queries, parts, 2 * half), peaks.new_empty(heads, queries, parts, 3))
    _sample[parts, heads * queries](
        gaps, peaks, *masses[:3], *tail.sketch[:2], keys.scales, *found, heads // kv_heads * queries, length, spans,
        *steps, RUN, gaps.shape[2] // peaks.shape[2], half, at_once, num_warps=_SAMPLE_WARPS, **early(gaps),
    )  # fmt: skip
    return found


def merge_tail(
    kept_out: Tensor, kept_lse: Tensor, masses: Masses, sampled: Sampled, mapped: Tensor, tail: SampledValues
) -> Partial:
    """With the parts of attention over the chosen rows, which come from another stream."""
    (heads, queries, kept, dim), unmap, spans = kept_out.shape, tail.sketch.unmap, masses.spans.shape[2]
    out, (lse, read, error) = (
        kept_out.new_empty(heads, queries, dim),
        (kept_lse.new_empty(heads, queries) for _ in range(3)),
    )
    _merge_samples[triton.cdiv(dim, _COLUMNS), heads * queries](
        masses.level, masses.spans, masses.means, *sampled, mapped, unmap, kept_out, kept_lse, out, lse, read, error,
        heads // len(unmap) * queries, spans, padded_spans(spans), kept, sampled.residuals.shape[2], tail.samples,
        unmap.shape[2], dim, _COLUMNS, num_warps=_MERGE_WARPS, EARLY=False,
    )  # fmt: skip
    return Partial(out, lse, None, read, error)
