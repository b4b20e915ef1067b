"""Kernels and time on CUDA: starting one while the one before still runs, and reading the clock between two.

A step is hundreds of short kernels. Started early, which Hopper cards can do, each is in place when its input is
ready, and a product has already fetched its first weights.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

from kvtui.backends import cards


def early(like: Tensor) -> dict[str, bool]:
    """Launch options for a kernel that calls `await_inputs` before it reads a result or writes anything."""
    return {"EARLY": True, "launch_pdl": True} if cards.card_of(like.device).starts_early else {"EARLY": False}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@functools.cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def meanwhile(work: Callable[[], None], device: torch.device) -> Iterator[None]:
    """Runs `work`, which must allocate nothing, beside the block's kernels. In a graph it is a branch."""
    if not cards.card_of(device).is_real:
        work()
        yield
        return
    own, second = torch.cuda.current_stream(device), _second_stream(device)
    second.wait_stream(own)
    try:
        with torch.cuda.stream(second):
            work()
        yield
    finally:
        own.wait_stream(second)


@triton.jit
def _add_clock(counter: tl.tensor, SIGN: tl.constexpr) -> None:
    tl.atomic_add(counter, SIGN * globaltimer())


def add_clock(counter: Tensor, sign: int) -> None:
    """Add or subtract the time in ns: -1 before some work and +1 after it leave its duration, in a graph too."""
    _add_clock[(1,)](counter, sign, num_warps=1)


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Asks for `size` bytes, if any, to be brought into the L2 cache. From Hopper on; both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        "  @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [start.to(tl.int64, bitcast=True), tl.cast(size, tl.int32)], tl.int32, False, 1,
    )  # fmt: skip
