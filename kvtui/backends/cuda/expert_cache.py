"""A layer's most recently used experts, kept on the GPU. The others are fetched from pinned RAM inside the CUDA graph.

An expert is one run of bytes in each of several parts, such as a matrix's codes or its scales. A *table* of n experts
holds the first part's n runs, then the second's, and so on, so each part is an array that the expert kernels can read.
"""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda.overlap import await_inputs, early

_PIECE_WORDS, _PROGRAMS = 2048, 256  # enough bytes in flight to fill PCIe
_PICKS_AT_ONCE = 128
# The counters. The first three are of the last pass, and the others are totals.
_CLOCK, _ADMITTED, _WANTED, _READS, _MISSES = map(tl.constexpr, range(5))


@triton.jit(do_not_specialize=["count"])
def _admit(
    picks: tl.tensor, out: tl.tensor, slots: tl.tensor, stamps: tl.tensor, lists: tl.tensor, counters: tl.tensor,
    count: tl.tensor, EXPERTS: tl.constexpr, PADDED: tl.constexpr, PICKS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Give each missing expert the slot of the least recently used one that this pass does not need, while any is left.

    `lists` gets the admitted experts, and after them all the wanted ones. `out` gets each pick's slot.
    """
    await_inputs(EARLY)
    now, expert, at = tl.load(counters + _CLOCK) + 1, tl.arange(0, PADDED), tl.arange(0, PICKS)
    slot = tl.load(slots + expert, mask=expert < EXPERTS, other=-1)
    for first in range(0, count, PICKS):
        tl.store(stamps + tl.load(picks + first + at, mask=first + at < count, other=0), now, mask=first + at < count)
    tl.debug_barrier()
    stamp = tl.load(stamps + expert, mask=expert < EXPERTS, other=0, volatile=True)
    is_wanted = stamp == now
    is_missing, is_idle = is_wanted & (slot < 0), (stamp < now) & (slot >= 0)
    misses, rank = tl.sum(is_missing.to(tl.int32)), tl.cumsum(is_missing.to(tl.int32), 0) - 1
    admitted, never = tl.minimum(misses, tl.sum(is_idle.to(tl.int32))), (now + 1) * PADDED
    age = tl.where(is_idle, stamp * PADDED + slot, never)
    for turn in range(admitted):
        oldest = tl.min(age)
        slot = tl.where(age == oldest, -1, tl.where(is_missing & (rank == turn), (oldest % PADDED).to(tl.int32), slot))
        age = tl.where(age == oldest, never, age)
    tl.store(slots + expert, slot, mask=expert < EXPERTS)
    tl.store(lists + rank, expert, mask=is_missing & (rank < admitted))
    tl.store(lists + EXPERTS + tl.cumsum(is_wanted.to(tl.int32), 0) - 1, expert, mask=is_wanted)
    wanted = tl.sum(is_wanted.to(tl.int64))
    tl.store(counters + _CLOCK, now)
    tl.store(counters + _ADMITTED, admitted)
    tl.store(counters + _WANTED, wanted)
    tl.atomic_add(counters + _READS, wanted, sem="relaxed")
    tl.atomic_add(counters + _MISSES, misses.to(tl.int64), sem="relaxed")
    tl.debug_barrier()
    for first in range(0, count, PICKS):
        pick = tl.load(picks + first + at, mask=first + at < count, other=0)
        tl.store(out + first + at, tl.load(slots + pick, volatile=True), mask=first + at < count)


@triton.jit(do_not_specialize=["pieces", "capacity"])
def _move(
    in_ram: tl.tensor, cache: tl.tensor, whole: tl.tensor, layout: tl.tensor, slots: tl.tensor, lists: tl.tensor,
    counters: tl.tensor, pieces: tl.tensor, capacity: tl.tensor, EXPERTS: tl.constexpr, WORDS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the admitted experts into their slots; or, given the table `whole`, the wanted ones to their own places."""
    await_inputs(EARLY)
    word = tl.arange(0, WORDS)
    count = tl.load(counters + (_ADMITTED if whole is None else _WANTED)).to(tl.int32)
    for task in range(tl.program_id(0), count * pieces, tl.num_programs(0)):
        expert, piece = tl.load(lists + (0 if whole is None else EXPERTS) + task // pieces), layout + task % pieces * 3
        before, run, within, slot = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(slots + expert)
        # The layout counts in 16 bytes, so that the compiler knows every address to be aligned.
        home = (before * EXPERTS + run * expert + within) * 4 + word
        cached, inside = (before * capacity + run * slot + within) * 4 + word, word < (run - within).to(tl.int32) * 4
        if whole is None:
            tl.store(cache + cached, tl.load(in_ram + home, mask=inside), mask=inside)
        elif slot < 0:
            tl.store(whole + home, tl.load(in_ram + home, mask=inside), mask=inside)
        else:
            tl.store(whole + home, tl.load(cache + cached, mask=inside), mask=inside)


@triton.jit(do_not_specialize=["seed"])
def _steer(
    picks: tl.tensor, slots: tl.tensor, counters: tl.tensor, share: tl.tensor, seed: tl.tensor, K: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Give one token K distinct experts, of which `share` on average are cached."""
    await_inputs(EARLY)
    token, expert, clock = tl.program_id(0), tl.arange(0, PADDED), tl.load(counters + _CLOCK).to(tl.int32)
    is_cached = tl.load(slots + expert, mask=expert < EXPERTS, other=-1) >= 0
    cached, rank = tl.sum(is_cached.to(tl.int32)), tl.cumsum(is_cached.to(tl.int32), 0)
    hits = (share * K + tl.rand(seed + token, clock)).to(tl.int32)
    hits = tl.maximum(tl.minimum(tl.minimum(hits, K), cached), K - (EXPERTS - cached))
    turn = (tl.rand(seed, clock + 2**30) * EXPERTS).to(tl.int32) + token * K
    place = tl.where(
        is_cached,
        (rank + turn) % tl.maximum(cached, 1),
        hits + (expert - rank + turn) % tl.maximum(EXPERTS - cached, 1),
    )
    tl.store(picks + token * K + place, expert, mask=(expert < EXPERTS) & (place < tl.where(is_cached, hits, K)))


def parts_of(table: Tensor, runs: Sequence[int], experts: int) -> list[Tensor]:
    """The parts of a table of bytes, each [experts, its run]."""
    parts = table[: experts * sum(runs)].split([experts * run for run in runs])
    return [part.view(experts, run) for part, run in zip(parts, runs, strict=True)]


class ExpertCache:
    """`capacity` of the `experts` in the table `in_ram`, whose `runs` are multiples of 16 bytes. It starts full."""

    def __init__(self, in_ram: Tensor, runs: Sequence[int], experts: int, table: Tensor) -> None:
        device, self.table, self.capacity = table.device, table, len(table) // sum(runs)
        self._in_ram, self._experts = in_ram, experts
        for cached, part in zip(parts_of(table, runs, self.capacity), parts_of(in_ram, runs, experts), strict=True):
            cached.copy_(part[: self.capacity])
        numbers = torch.arange(experts, dtype=torch.int32, device=device)
        self._slots = numbers.where(numbers < self.capacity, -1)  # by expert
        self._stamps = torch.zeros(experts, dtype=torch.int64, device=device)  # the pass that last read each
        self._lists = torch.zeros(2 * experts, dtype=torch.int32, device=device)
        self._counters = torch.zeros(5, dtype=torch.int64, device=device)
        parts = zip(itertools.accumulate([0, *runs]), runs, strict=False)
        pieces = [(before, run, within) for before, run in parts for within in range(0, run, 4 * _PIECE_WORDS)]
        self._layout = (torch.tensor(pieces) // 16).to(device)

    def admit(self, chosen: Tensor) -> Tensor:
        """Fetch the chosen experts that are missing, each once. Returns their slots, or -1 where no slot was left."""
        picks, experts = chosen.long().contiguous(), self._experts
        out = torch.empty_like(picks)
        _admit[(1,)](
            picks, out, self._slots, self._stamps, self._lists, self._counters, picks.numel(), experts,
            triton.next_power_of_2(experts), _PICKS_AT_ONCE, num_warps=1, **early(picks),
        )  # fmt: skip
        if self.capacity:
            self._launch_move(None)
        return out

    def gather(self, whole: Tensor) -> None:
        """Copy the experts of the last `admit` to their own places in a table of all, from the cache or from RAM."""
        self._launch_move(whole.view(torch.int32))

    def _launch_move(self, whole: Tensor | None) -> None:
        cache = self.table.view(torch.int32) if self.capacity else whole
        _move[(_PROGRAMS if cards.card_of(self.table.device).is_real else 2,)](
            self._in_ram.view(torch.int32), cache, whole, self._layout, self._slots, self._lists, self._counters,
            len(self._layout), self.capacity, self._experts, _PIECE_WORDS, **early(self.table),
        )  # fmt: skip

    def steered(self, chosen: Tensor, share: float, seed: int) -> Tensor:
        """For benchmarks: other picks than `chosen` [tokens, k], of which this share is cached."""
        picks, experts = torch.empty(chosen.shape, dtype=torch.int64, device=chosen.device), self._experts
        _steer[(len(picks),)](
            picks, self._slots, self._counters, share, seed, picks.shape[1], experts, triton.next_power_of_2(experts),
            num_warps=1, **early(picks),
        )  # fmt: skip
        return picks

    def counts(self) -> tuple[int, int]:
        """How many experts the passes so far have read, and how many of those were missing."""
        reads, misses = self._counters[_READS.value :].tolist()
        return reads, misses
