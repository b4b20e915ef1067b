"""The quantised tail in Triton. Every key's estimate counts in its mass, and a systematic sample of values in its sum.

Reading a few thousand rows takes the same time at any length, so the values' codes may also stay in pinned RAM.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.cuda.row_cache import RowCache
from kvtui.backends.cuda.scan import Scanned
from kvtui.backends.partial import Partial
from kvtui.backends.sketch import BLOCK_ROWS, CODE_CENTRE, TAIL_SAMPLES, Sketch

_RUN = 16  # keys in a run, runs in a block, and blocks in a span: a sample finds its span first, and its key last
_MIN_SPANS = 256  # so that one compiled kernel serves up to a million keys
_SAMPLES_AT_ONCE, _COLUMNS, _CANDIDATES_AT_ONCE = 128, 16, 512
_CENTRE = tl.constexpr(CODE_CENTRE)
assert _RUN**2 == BLOCK_ROWS


class SampledValues(NamedTuple):
    sketch: Sketch
    row_cache: RowCache | None = None  # for the candidates' rows, where those are in RAM
    samples: int = TAIL_SAMPLES  # a power of two, and at least _SAMPLES_AT_ONCE


class Sampled(NamedTuple):
    """Each has a row for every head and query. A key weighs exp(estimate - bound)."""

    bound: Tensor  # the weakest candidate's estimate
    masses: Tensor  # [spans]
    means: Tensor  # [spans, dim]: the blocks' mean values, times their masses
    residuals: Tensor  # [parts, width]: sums of sampled rows, in the sketch's columns


@triton.jit(do_not_specialize=["count", "length"])
def _set_aside(
    estimates: tl.tensor, candidates: tl.tensor, bound: tl.tensor, count: tl.tensor, length: tl.tensor,
    TILE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The candidates' estimates become -inf."""
    row, least = tl.program_id(0).to(tl.int64), tl.full([TILE], 65504.0, tl.float32)
    await_inputs(EARLY)
    for first in range(0, count, TILE):
        slot = first + tl.arange(0, TILE)
        cells = estimates + row * length + tl.load(candidates + row * count + slot, mask=slot < count, other=0)
        least = tl.minimum(least, tl.load(cells, mask=slot < count, other=float("inf")).to(tl.float32))
        tl.debug_barrier()
        tl.store(cells, float("-inf"), mask=slot < count)
    tl.store(bound + row, tl.min(least, 0))


@triton.jit
def _weights(estimates: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.exp(tl.minimum(tl.load(estimates).to(tl.float32) - bound, 60.0))


@triton.jit(do_not_specialize=["rows", "blocks"])
def _sum_masses(
    estimates: tl.tensor, bound: tl.tensor, block_means: tl.tensor, of_runs: tl.tensor, of_blocks: tl.tensor,
    masses: tl.tensor, means: tl.tensor, rows: tl.tensor, blocks: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr,
    RUN: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One span's mass, and the running sums over its blocks and over each block's runs."""
    row, lane, column = tl.program_id(0).to(tl.int64), tl.arange(0, RUN), tl.arange(0, PADDED)
    span, own = row * tl.num_programs(1) + tl.program_id(1), tl.program_id(1) * RUN + lane
    run = (span * RUN + lane)[:, None] * RUN + lane[None, :]
    await_inputs(EARLY)
    sums = tl.sum(_weights(estimates + run[:, :, None] * RUN + lane[None, None, :], tl.load(bound + row)), 2)
    each = tl.sum(sums, 1)
    tl.store(of_runs + run, tl.cumsum(sums, 1))
    tl.store(of_blocks + span * RUN + lane, tl.cumsum(each, 0))
    tl.store(masses + span, tl.sum(each, 0))
    cells = block_means + (row // rows * blocks + own)[:, None] * DIM + column
    tile = tl.load(cells, mask=(own < blocks)[:, None] & (column < DIM), other=0.0)
    tl.store(means + span * DIM + column, tl.sum(tile * each[:, None], 0), mask=column < DIM)


@triton.jit
def _find(running: tl.tensor, target: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where the running sums that begin at each of `running` pass its target, and what is left of the target there."""
    index, before = tl.zeros(target.shape, tl.int32), tl.zeros_like(target)
    for at in tl.static_range(RUN - 1):
        reached = tl.load(running + at)
        index, before = tl.where(reached <= target, at + 1, index), tl.where(reached <= target, reached, before)
    return index, target - before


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
    estimates: tl.tensor, bound: tl.tensor, of_runs: tl.tensor, of_blocks: tl.tensor, masses: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, residuals: tl.tensor, rows: tl.tensor, length: tl.tensor, spans: tl.tensor,
    STEPS: tl.constexpr, HALF: tl.constexpr, RUN: tl.constexpr, SAMPLES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    every, first = tl.arange(0, 1 << STEPS), row * spans
    await_inputs(EARLY)
    running = tl.cumsum(tl.load(masses + first + every, mask=every < spans, other=0.0), 0)
    target = (part * SAMPLES + tl.arange(0, SAMPLES) + 0.5) / (tl.num_programs(1) * SAMPLES) * tl.max(running, 0)
    span, before = tl.zeros([SAMPLES], tl.int32), tl.zeros([SAMPLES], tl.float32)
    for step in tl.static_range(STEPS - 1, -1, -1):
        reached = tl.gather(running, span + ((1 << step) - 1), 0)
        passed = (reached <= target) & (span + (1 << step) < spans)
        span, before = tl.where(passed, span + (1 << step), span), tl.where(passed, reached, before)
    block, target = _find(of_blocks + first * RUN + span * RUN, target - before, RUN)
    block += span * RUN
    run, target = _find(of_runs + first * RUN * RUN + block * RUN, target, RUN)
    key, level = (run + block * RUN) * RUN, tl.load(bound + row)
    of_run = estimates + first * RUN * RUN * RUN + key
    for at in tl.static_range(RUN - 1):
        target -= _weights(of_run + at, level)
        key += (target >= 0).to(tl.int32)
    key = row // rows * length + tl.minimum(key, length - 1)
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + key[:, None] * (HALF // 4) + tl.arange(0, HALF // 4)[None, :])
    _add_rows(words, tl.load(scales + key), residuals + (row * tl.num_programs(1) + part) * 2 * HALF, HALF)


@triton.jit(do_not_specialize=["rows", "blocks", "spans", "kept"])
def _merge_samples(
    bound: tl.tensor, masses: tl.tensor, means: tl.tensor, residuals: tl.tensor, bias: tl.tensor, unmap: tl.tensor,
    kept_out: tl.tensor, kept_lse: tl.tensor, out: tl.tensor, lse: tl.tensor, read: tl.tensor, rows: tl.tensor,
    blocks: tl.tensor, spans: tl.tensor, kept: tl.tensor, SPANS: tl.constexpr, KEPT: tl.constexpr,
    PARTS: tl.constexpr, SAMPLES: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    row, inner, span, part = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.arange(0, SPANS), tl.arange(0, KEPT)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.load(unmap + (row // rows * DIM + column[:, None]) * WIDTH + inner[None, :])
    await_inputs(EARLY)
    sampled = tl.load(residuals + (row * PARTS + tl.arange(0, PARTS))[:, None] * WIDTH + inner[None, :])
    of_spans = tl.load(masses + row * spans + span, mask=span < spans, other=0.0)
    mean = tl.load(means + (row * spans + span)[:, None] * DIM + column, mask=(span < spans)[:, None], other=0.0)
    each = tl.load(kept_lse + row * kept + part, mask=part < kept, other=float("-inf"))
    outs = tl.load(kept_out + (row * kept + part)[:, None] * DIM + column, mask=(part < kept)[:, None], other=0.0)
    level = tl.load(bound + row) + tl.load(bias + row * blocks)
    mass, peak = tl.sum(of_spans, 0), tl.max(each, 0)
    rest = tl.sum(tile * tl.sum(sampled, 0)[None, :], 1) * (mass / SAMPLES) + tl.sum(mean, 0)
    weights, unit = tl.exp(each - peak), tl.exp(tl.minimum(level - peak, 60.0))
    exact = tl.sum(weights, 0)
    whole = exact + mass * unit
    tl.store(out + row * DIM + column, (tl.sum(outs * weights[:, None], 0) + rest * unit) / whole)
    tl.store(lse + row, peak + tl.log(whole))
    tl.store(read + row, peak + tl.log(exact))


def _padded_spans(spans: int) -> int:
    return max(_MIN_SPANS, triton.next_power_of_2(spans))


def sample_tail(estimates: Tensor, candidates: Tensor, tail: SampledValues) -> Sampled:
    """Over all keys but the candidates. It needs none of their rows, so it can run while those cross the bus."""
    (codes, scales, block_means, _), (heads, queries, padded) = tail.sketch, estimates.shape
    (kv_heads, length, half), (_, blocks, dim), options = codes.shape, block_means.shape, early(estimates)
    count, spans, parts, new = heads * queries, padded // _RUN**3, tail.samples // _SAMPLES_AT_ONCE, scales.new_empty
    found = Sampled(new(count), new(count, spans), new(count, spans, dim), new(count, parts, 2 * half))
    running = new(count, spans * _RUN, _RUN), new(count, spans, _RUN)
    _set_aside[(count,)](
        estimates, candidates, found.bound, candidates.shape[-1], padded, _CANDIDATES_AT_ONCE, **options
    )
    _sum_masses[count, spans](
        estimates, found.bound, block_means, *running, found.masses, found.means, count // kv_heads, blocks, dim,
        triton.next_power_of_2(dim), _RUN, **options,
    )  # fmt: skip
    _sample[count, parts](
        estimates, found.bound, *running, found.masses, codes, scales, found.residuals, count // kv_heads, length,
        spans, _padded_spans(spans).bit_length() - 1, half, _RUN, _SAMPLES_AT_ONCE, **options,
    )  # fmt: skip
    return found


def merge_tail(kept_out: Tensor, kept_lse: Tensor, sampled: Sampled, scanned: Scanned, tail: SampledValues) -> Partial:
    """With the parts of attention over the candidates, which come from another stream."""
    (heads, queries, kept, dim), unmap, spans = kept_out.shape, tail.sketch.unmap, sampled.masses.shape[1]
    out, (lse, read) = kept_out.new_empty(heads, queries, dim), (kept_lse.new_empty(heads, queries) for _ in range(2))
    _merge_samples[heads * queries, dim // _COLUMNS](
        *sampled, scanned.bias, unmap, kept_out, kept_lse, out, lse, read, heads * queries // len(unmap),
        scanned.bias.shape[-1], spans, kept, _padded_spans(spans), triton.next_power_of_2(kept),
        sampled.residuals.shape[1], tail.samples, unmap.shape[2], dim, _COLUMNS, num_warps=8, EARLY=False,
    )  # fmt: skip
    return Partial(out, lse, None, read)
