"""A step's breakdown on a CPU."""

import functools
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import groupby
from statistics import median
from typing import Any

import torch
from torch import Tensor

from kvtui.backends import cpu
from kvtui.backends.cpu.threads import Callback, Phase, Program
from kvtui.backends.partial import LiveLse, Partial
from kvtui.bench.breakdown import PROBE_BYTES, STAGES, Breakdown, linear_layers, with_floor
from kvtui.engine.compiled_step import CompiledStep
from kvtui.engine.decode_pass import Part
from kvtui.engine.loaded_context import LoadedContext
from kvtui.job import Job
from kvtui.model.fused.cpu import PlainLayer
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.native import Native


@functools.cache
def memory_bandwidth() -> float:
    """The best of several reads by the matrix-vector kernel, which outruns `torch.sum`."""
    x = torch.ones(1024)
    matrix = torch.ones(PROBE_BYTES // 2048, 1024, dtype=torch.bfloat16)
    return matrix.nbytes / min(timeit.repeat(lambda: cpu.multiply(x, matrix), number=1, repeat=5))


class _Clock:
    """Adds the time since its last tick to the part that has just ended."""

    def __init__(self) -> None:
        self._steps: list[dict[str, float]] = []
        self._last = 0.0

    def begin_step(self) -> None:
        self._steps.append(defaultdict(float))
        self._last = time.perf_counter()

    def tick(self, part: str, *_: Any) -> None:
        now = time.perf_counter()
        self._steps[-1][part] += now - self._last
        self._last = now

    def _tick_phase(self, part: str) -> Phase:
        return Phase(part, Callback(functools.partial(self.tick, part)), (), range(1))

    def among(self, phases: Iterable[Phase]) -> list[Phase]:
        """These phases, with a tick before them and after each run of one part."""
        timed = [self._tick_phase("rest")]
        for part, run in groupby(phases, lambda phase: phase.name):
            timed += [*run, self._tick_phase(part)]
        return timed

    def around(self, part: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*operands: Any) -> Any:
            self.tick("rest")
            result = work(*operands)
            self.tick(part)
            return result

        return timed

    def medians(self, parts: Iterable[str]) -> dict[str, float]:
        return {part: median(step[part] for step in self._steps) for part in parts}


def _time_weights(model: Model, clock: _Clock, undo: ExitStack) -> None:
    for module in linear_layers(model):
        undo.enter_context(module.register_forward_pre_hook(lambda *_: clock.tick("rest")))
        undo.enter_context(module.register_forward_hook(lambda *_: clock.tick("weights")))
    for layer in model.module.modules():
        if isinstance(layer, PlainLayer) and (alone := layer.alone.get(1)):
            undo.callback(layer.alone.update, {1: alone})
            layer.alone[1] = alone._replace(
                before=clock.around("weights", alone.before), after=clock.around("weights", alone.after)
            )


def profile(cache: LoadedContext, retriever: Retriever, tokens: list[int], step_s: float, job: Job) -> Breakdown:
    """One step for each token. Its parts are timed inside it, so each finds the caches as the last left them."""
    clock, sequence, runner = _Clock(), cache.new_sequence(), cache.runner
    staged = retriever if isinstance(retriever, Native) and not retriever.is_packed else None

    def in_stages(layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        assert staged is not None
        found = Partial(torch.empty(query.shape), torch.empty(query.shape[:2]), None, torch.empty(query.shape[:2]))
        program = Program(
            clock.among(cpu.searching.phases(found, query.contiguous(), *staged.operands(layer), live and live()))
        )
        program()
        return found

    runner.reserve(sequence, len(tokens), retriever)
    compiled = None
    if staged and runner.compiles(staged):
        compiled = CompiledStep(cache.model, staged, clock.among)
        compiled.prepare(1, is_watched=False)
    with ExitStack() as undo:
        if not compiled:
            _time_weights(cache.model, clock, undo)
        for token in tokens:
            job.check()
            sequence.tokens.append(token)
            clock.begin_step()
            if compiled:
                compiled.run([Part(sequence)], None, lasting=False)
                sequence.computed += 1
            else:
                runner.forward(sequence, 1, in_stages if staged else clock.around("attention", retriever.attend))
            clock.tick("rest")
    seconds = clock.medians(("weights", *(STAGES if staged else ["attention"]), "rest"))
    return with_floor(seconds, cache.model, retriever, memory_bandwidth())
