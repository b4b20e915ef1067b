"""Kernels and time on CUDA: starting one while the one before still runs, and reading the clock between two.

A step is hundreds of short kernels. Started early, which Hopper cards can do, each is in place when its input is
ready, and a product has already fetched its first weights.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

from kvtui.backends import cards

Result = TypeVar("Result")


def early(like: Tensor) -> dict[str, bool]:
    """Launch options for a kernel that calls `await_inputs` before it reads a result or writes anything."""
    return {"EARLY": True, "launch_pdl": True} if cards.card_of(like.device).starts_early else {"EARLY": False}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@functools.cache
def _branch(device: torch.device, name: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def meanwhile(work: Callable[[], Result], device: torch.device, branch: str = "") -> Iterator[Result]:
    """Runs `work` beside the block's kernels; in a graph it is a branch. Its result is good only after the block.

    Its inputs must outlive the block, or their memory could be used again while it runs. Work on one `branch` takes
    turns.
    """
    if not cards.card_of(device).is_real:
        yield work()
        return
    own, second = torch.cuda.current_stream(device), _branch(device, branch)
    second.wait_stream(own)
    try:
        with torch.cuda.stream(second):
            result = work()
        yield result
    finally:
        own.wait_stream(second)


def waiter(device: torch.device) -> Callable[[], None]:
    """Gives a function that makes its caller's stream wait for all that this stream has been given so far."""
    return torch.cuda.current_stream(device).record_event().wait if cards.card_of(device).is_real else lambda: None


@triton.jit
def _add_clock(counter: tl.tensor, SIGN: tl.constexpr) -> None:
    tl.atomic_add(counter, SIGN * globaltimer())


def add_clock(counter: Tensor, sign: int) -> None:
    """Add or subtract the time in ns: -1 before some work and +1 after it leave its duration, in a graph too."""
    _add_clock[(1,)](counter, sign, num_warps=1)
