"""The largest few of many scores. `torch.topk` over a million takes nearly as long as the scan that made them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda.overlap import await_inputs, early
from kvtui.backends.partial import Picks

FAN = 16  # scores under one maximum
_TILE = 8192  # what one program can hold in registers
_EACH, _THREADS = 8, 512  # values for a thread, up to so many threads
_GUESSES = tl.constexpr(16)
_MAXIMA_AT_ONCE = 128
_NO_LIMIT = 2**31 - 1


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """Integers that are ordered as the floats are."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _bound(value: tl.tensor, rank: tl.tensor, reached: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A rank that exactly `count` of those `reached` reach, unless ties at it prevent that.

    Scores thin out about exponentially, so a guess on that scale takes half the rounds of bisection.
    """
    is_finite = tl.abs(value) < float("inf")
    least = tl.min(tl.min(tl.where(is_finite, value, 3e38), 0), 0)
    most = tl.max(tl.max(tl.where(is_finite, value, -3e38), 0), 0)
    low, high = tl.full([], 1 - 2**31, tl.int32), tl.full([], 2**31 - 1, tl.int32)
    rounds, wanted = tl.full([], 0, tl.int32), tl.log2(count.to(tl.float32))
    over, under = tl.log2(reached.to(tl.float32)) - wanted, wanted + 1
    while (reached != count) & (low < high - 1):
        share = tl.clamp(over / (over + under), 0.1, 0.9)
        guess = least * (1 - share) + most * share
        middle = tl.where(rounds < _GUESSES, _rank(guess), (low >> 1) + (high >> 1))
        middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
        found = tl.sum(tl.sum((rank >= middle).to(tl.int32), 0), 0)
        is_enough, off = found >= count, tl.log2(tl.maximum(found.to(tl.float32), 0.5)) - wanted
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
        least, most = tl.where(is_enough, guess, least), tl.where(is_enough, most, guess)
        over, under = tl.where(is_enough, off, over), tl.where(is_enough, under, -off)
        reached, rounds = tl.where(is_enough, found, reached), rounds + 1
    return low


@triton.jit(do_not_specialize=["width", "block_count", "count", "last"])
def _select(
    values: tl.tensor, blocks: tl.tensor, chosen: tl.tensor, kept: tl.tensor, width: tl.tensor,
    block_count: tl.tensor, count: tl.tensor, last: tl.tensor, EACH: tl.constexpr, THREADS: tl.constexpr,
    FAN: tl.constexpr, GATHERED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Among the blocks named, or among all. GATHERED values are only those blocks', one after the other."""
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, EACH * THREADS)
    valid, index = slot < block_count * FAN, slot
    await_inputs(EARLY)
    if blocks is not None:
        index = tl.load(blocks + row * block_count + slot // FAN, mask=valid, other=0).to(tl.int32) * FAN + slot % FAN
    cells = values + row * width + tl.max_contiguous(slot if GATHERED else index, 1)
    value = tl.load(cells, mask=valid, other=float("-inf"))
    rank = tl.reshape(tl.where(valid, _rank(value), -(2**31)), (EACH, THREADS))
    low = _bound(tl.reshape(value, (EACH, THREADS)), rank, block_count * FAN, count)
    # One running sum counts both kinds; those at the bound come last, and only as many as there is room for.
    kinds = (rank > low).to(tl.int32) + ((rank == low).to(tl.int32) << 16)
    own = tl.sum(kinds, 0)
    order = tl.cumsum(kinds, 0) + (tl.cumsum(own, 0) - own)[None, :]
    place = tl.where(rank > low, order & 0xFFFF, (tl.sum(own, 0) & 0xFFFF) + (order >> 16)) - 1
    place = tl.reshape(tl.where(rank >= low, place, count), (EACH * THREADS,))
    wanted = place < count
    tl.store(chosen + row * count + place, tl.minimum(index, last), mask=wanted)
    tl.store(kept + row * count + place, value, mask=wanted)


@triton.jit(do_not_specialize=["count"])
def _find_maxima(
    values: tl.tensor, maxima: tl.tensor, count: tl.tensor, FAN: tl.constexpr, BLOCKS: tl.constexpr, EARLY: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    await_inputs(EARLY)
    tile = tl.load(values + block[:, None] * FAN + tl.arange(0, FAN)[None, :], mask=(block < count)[:, None])
    tl.store(maxima + block, tl.max(tile, 1), mask=block < count)


def _best(values: Tensor, blocks: Tensor | None, fan: int, count: int, gathered: bool, last: int = _NO_LIMIT) -> Picks:
    width = values.shape[-1]
    among = width if blocks is None else blocks.shape[-1] * fan
    size, tile = (*values.shape[:-1], min(count, among)), max(256, triton.next_power_of_2(among))
    best = Picks(values.new_empty(size, dtype=torch.int64), values.new_empty(size))
    threads = min(tile // _EACH, _THREADS)
    _select[(values.numel() // width,)](
        values, blocks, *best, width, among // fan, size[-1], last, tile // threads, threads, fan, gathered,
        num_warps=threads // 32, **early(values),
    )  # fmt: skip
    return best


def largest(values: Tensor, count: int, maxima: Tensor | None = None) -> Tensor:
    """Indices [..., count] of the largest in each row, in no order. `maxima` are those of each FAN values.

    The `count` largest values all lie under the `count` largest maxima, so each level narrows the next.
    """
    if values.shape[-1] <= _TILE:
        return _best(values, None, 1, count, gathered=False).positions
    if count * FAN > _TILE or values.shape[-1] % FAN:
        return values.topk(count, sorted=False).indices
    if maxima is None:
        maxima = values.new_empty(*values.shape[:-1], values.shape[-1] // FAN)
        grid = (triton.cdiv(maxima.numel(), _MAXIMA_AT_ONCE),)
        _find_maxima[grid](values, maxima, maxima.numel(), FAN, _MAXIMA_AT_ONCE, **early(values))
    return _best(values, largest(maxima, count), FAN, count, gathered=False).positions


def largest_in_blocks(scores: Tensor, blocks: Tensor, count: int, last: int = _NO_LIMIT) -> Picks:
    """The best of scores [..., blocks * size], which are those of the numbered blocks. No position passes `last`."""
    size = scores.shape[-1] // blocks.shape[-1]
    if scores.shape[-1] <= _TILE:
        return _best(scores, blocks, size, count, gathered=True, last=last)
    best, slots = scores.topk(count, sorted=False)
    return Picks((blocks.gather(-1, slots // size) * size + slots % size).clamp_(max=last), best)
