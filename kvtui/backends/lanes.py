"""A lane copies pages of K and V into the ring's slots while attention runs, and counts the bytes and the time."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvtui.messages import Traffic

Copies = list[tuple[Tensor, Tensor]]  # (target, source), each [kv_heads, tokens, width]
_BYTES, _COPY, _STALL, _PASSES = range(4)


class Lane(Protocol):
    def fill(self, slot: int, copies: Copies) -> None:
        """Start copying once all attention asked for so far has finished: it may be reading this slot."""

    def wait(self, slot: int) -> None:
        """Attention asked for from now on sees the slot's last fill."""

    def count_pass(self) -> None: ...

    def traffic(self) -> Traffic: ...


def _traffic(counters: list[int]) -> Traffic:
    return Traffic(counters[_BYTES], counters[_COPY] / 1e9, counters[_STALL] / 1e9, counters[_PASSES])


class CudaLane:
    """A second stream, with events both ways. The counters are on the device, so a replayed graph counts too."""

    def __init__(self, device: torch.device) -> None:
        from kvtui.backends.cuda.overlap import add_clock

        self._add_clock = add_clock
        self.stream = torch.cuda.Stream(device, priority=-1)  # or each clock would wait behind a prefill's kernels
        self._filled: dict[int, torch.cuda.Event] = {}
        self._counters = torch.zeros(4, dtype=torch.int64, device=device)

    def fill(self, slot: int, copies: Copies) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self._add_clock(self._counters[_COPY], -1)
            self.copy(copies)
            self._add_clock(self._counters[_COPY], 1)
            self._counters[_BYTES].add_(sum(source.nbytes for _, source in copies))
            self._filled[slot] = self.stream.record_event()

    def copy(self, copies: Copies) -> None:
        for target, source in copies:
            for head in range(len(source)):  # only a contiguous copy is asynchronous
                target[head].copy_(source[head], non_blocking=True)

    def wait(self, slot: int) -> None:
        self._add_clock(self._counters[_STALL], -1)
        torch.cuda.current_stream().wait_event(self._filled[slot])
        self._add_clock(self._counters[_STALL], 1)

    def count_pass(self) -> None:
        self._counters[_PASSES].add_(1)

    def traffic(self) -> Traffic:
        self.stream.synchronize()
        return _traffic(self._counters.tolist())


class ThreadLane:
    """A second thread. Attention on a CPU has finished when its call returns, so a fill need not wait."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kvtui-pages")
        self._filled: dict[int, Future[None]] = {}
        self._counters = [0] * 4

    def fill(self, slot: int, copies: Copies) -> None:
        self._filled[slot] = self._thread.submit(self.copy, copies)

    def copy(self, copies: Copies) -> None:
        started = time.perf_counter_ns()
        for target, source in copies:
            # Through numpy, because torch would start a second pool of threads here.
            np.copyto(target.view(torch.uint8).numpy(), source.view(torch.uint8).numpy())
            self._counters[_BYTES] += source.nbytes
        self._counters[_COPY] += time.perf_counter_ns() - started

    def wait(self, slot: int) -> None:
        started = time.perf_counter_ns()
        self._filled[slot].result()
        self._counters[_STALL] += time.perf_counter_ns() - started

    def count_pass(self) -> None:
        self._counters[_PASSES] += 1

    def traffic(self) -> Traffic:
        return _traffic(self._counters)
