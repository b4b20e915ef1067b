"""Where one decode step's time goes on a CPU, beside the least that the memory's bandwidth allows."""

import functools
import time
import timeit
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn

from kvtui.job import Job
from kvtui.kernels.partial import Partial
from kvtui.model.linear import Linear
from kvtui.model.live import LiveTokens
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.full import Full
from kvtui.retrieval.native import Native

STAGES = ("scan", "select", "gather", "tail")
PARTS = ("weights", *STAGES, "attention", "rest")
_PROBE_BYTES = 2**29  # more than any processor's cache


class Breakdown(Struct, frozen=True):
    seconds: dict[str, float]  # `weights`; `native`'s stages, or else `attention`; `rest`
    read_bytes: int | None  # the weights, and the sketch or all of K and V; None for other retrievers
    memory_bytes_per_s: float
    floor_s: float | None


@functools.cache
def memory_bandwidth() -> float:
    """The best of several reads by the matrix-vector kernel, which outruns `torch.sum`."""
    from kvtui.kernels import cpu

    x = torch.ones(1024)
    matrix = cpu.as_array(torch.ones(_PROBE_BYTES // 2048, 1024, dtype=torch.bfloat16))
    return matrix.nbytes / min(timeit.repeat(lambda: cpu.apply_linear(x, matrix), number=1, repeat=5))


class StepProfile:
    """Times the parts inside real steps, where each finds the processor's caches as the one before left them.

    `native`'s stages are one fused call. So each step first runs it cut short after some stage, and a stage's time
    is the difference between two cuts.
    """

    def __init__(self, live: LiveTokens, retriever: Retriever) -> None:
        self._live, self._retriever = live, retriever
        self._linear = [each for each in live.model.module.modules() if isinstance(each, nn.Linear | Linear)]
        self._staged = retriever if isinstance(retriever, Native) and not retriever.is_packed else None
        self._weights_s: list[float] = []
        self._attention_s: dict[int, list[float]] = defaultdict(list)  # by the number of stages run
        self._rest_s: list[float] = []
        self._started, self._cut, self._attending_s = 0.0, 0, 0.0

    def add(self, tokens: list[int], job: Job) -> None:
        """One step for each token, after the live tokens."""
        with ExitStack() as hooks:
            for module in self._linear:
                hooks.enter_context(module.register_forward_pre_hook(self._before_linear))
                hooks.enter_context(module.register_forward_hook(self._after_linear))
            for token in tokens:
                job.check()
                self._cut = len(self._weights_s) % len(STAGES) + 1 if self._staged else len(STAGES)
                self._weights_s.append(0.0)
                self._attention_s[self._cut].append(0.0)
                self._attending_s, started = 0.0, time.perf_counter()
                self._live.forward(torch.tensor([token]), self._attend)
                self._rest_s.append(time.perf_counter() - started - self._weights_s[-1] - self._attending_s)

    def _before_linear(self, *_: Any) -> None:
        self._started = time.perf_counter()

    def _after_linear(self, *_: Any) -> None:
        self._weights_s[-1] += time.perf_counter() - self._started

    def _attend(self, layer: int, query: Tensor) -> Partial:
        from kvtui.kernels import cpu

        started = time.perf_counter()
        if self._staged and self._cut < len(STAGES):
            cpu.search(query, *self._staged.operands(layer), stages=self._cut)
            self._attention_s[self._cut][-1] += time.perf_counter() - started
            found = self._retriever.attend(layer, query)
        else:
            found = self._retriever.attend(layer, query)
            self._attention_s[self._cut][-1] += time.perf_counter() - started
        self._attending_s += time.perf_counter() - started
        return found

    def result(self) -> Breakdown:
        cuts = np.maximum.accumulate([median(each) for _, each in sorted(self._attention_s.items())])  # noise may dip
        names = STAGES if self._staged else ("attention",)
        seconds = {"weights": median(self._weights_s)} | dict(
            zip(names, np.diff(cuts, prepend=0).tolist(), strict=True)
        )
        seconds["rest"] = median(self._rest_s)
        bandwidth = memory_bandwidth()
        if not isinstance(self._retriever, Native | Full):
            return Breakdown(seconds, None, bandwidth, None)
        read = sum(module.weight.nbytes for module in self._linear) + self._retriever.facts.device_bytes
        return Breakdown(seconds, read, bandwidth, read / bandwidth)
