"""Kernels and time on CUDA: starting one while the one before still runs, and reading the clock between two.

A step is hundreds of short kernels. Started early, which Hopper cards can do, each is in place when its input is
ready, and a product has already fetched its first weights.
"""

import functools
from collections.abc import Callable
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
def _side_stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Branches:
    """Work that runs beside the later kernels of the `with` block, in a graph too. Its results are good after it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._running: list[tuple[torch.cuda.Stream, object]] = []

    def __enter__(self) -> "Branches":
        return self

    def fork(self, lane: int, work: Callable[[], Result]) -> Result:
        """Branches that run at once need different lanes."""
        if not cards.card_of(self._device).is_real:
            return work()
        side = _side_stream(self._device, lane)
        side.wait_stream(torch.cuda.current_stream(self._device))
        self._running.append((side, work))  # its inputs must not be freed, and used again, while it runs
        with torch.cuda.stream(side):
            return work()

    def __exit__(self, *_: object) -> None:
        for side, _work in self._running:
            torch.cuda.current_stream(self._device).wait_stream(side)


@triton.jit
def _add_clock(counter: tl.tensor, SIGN: tl.constexpr) -> None:
    tl.atomic_add(counter, SIGN * globaltimer())


def add_clock(counter: Tensor, sign: int) -> None:
    """Add or subtract the time in ns: -1 before some work and +1 after it leave its duration, in a graph too."""
    _add_clock[(1,)](counter, sign, num_warps=1)
