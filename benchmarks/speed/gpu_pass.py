"""Time a decode pass of 1 to 16 tokens on a GPU, over a synthetic cache, and break it down by kernel.

A case is sequences x tokens of each. The tokens are random, and half of each sequence's are rejected as wrong drafts.
"""

import random
import time
from collections import Counter
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import Length, Model
from benchmarks.sessions import temporary_session
from kvtui.engine.batch import Batch, BatchEntry
from kvtui.engine.loaded_context import LoadedContext
from kvtui.job import Job
from kvtui.retrieval.contract import Retriever

CASES = ((1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (8, 1), (8, 2))
QUESTIONS = (16, 32, 64)  # tokens


class Passes:
    def __init__(self, cache: LoadedContext, retriever: Retriever) -> None:
        self._cache, self._retriever, self._random = cache, retriever, random.Random(0)
        self._entries = [self._new() for _ in range(max(sequences for sequences, _ in CASES))]

    def _new(self) -> BatchEntry:
        return BatchEntry(self._cache.new_sequence(), self._retriever, Job())

    def _run(self, entries: list[BatchEntry], tokens: int) -> tuple[float, float]:
        """Seconds until the GPU is done, and until the host is."""
        for entry in entries:
            entry.sequence.tokens += self._random.choices(range(3, 250), k=tokens)
        torch.cuda.synchronize()
        started = time.perf_counter()
        self._cache.runner.run(Batch(entries))
        launched = time.perf_counter()
        torch.cuda.synchronize()
        return time.perf_counter() - started, launched - started

    def decode(self, sequences: int, tokens: int) -> tuple[float, float]:
        seconds = self._run([entry._replace(keep=tokens) for entry in self._entries[:sequences]], tokens)
        for entry in self._entries[:sequences]:
            entry.sequence.reject(tokens // 2)
        return seconds

    def question(self, tokens: int) -> float:
        return self._run([self._new()], tokens)[0]


def time_passes(passes: Passes, rounds: int) -> None:
    for case in CASES:
        whole, host = map(median, zip(*(passes.decode(*case) for _ in range(rounds)), strict=True))
        print(f"{case[0]} x {case[1]:2}: {whole * 1e3:6.2f} ms, of which the host takes {host * 1e3:.2f}")
    for tokens in QUESTIONS:
        print(f"A question of {tokens} tokens: {median(passes.question(tokens) for _ in range(3)) * 1e3:.1f} ms")


def trace(passes: Passes, case: tuple[int, int]) -> profile:
    passes.decode(*case)
    with profile(activities=[ProfilerActivity.CUDA]) as traced:
        passes.decode(*case)
    return traced


def by_kernel(traced: profile) -> Counter[str]:
    """Microseconds. Kernels overlap, so each is charged from the end of the one before it to its own end."""
    events = [event for event in traced.events() if event.device_type.name == "CUDA" and "HtoD" not in event.name]
    spent, last = Counter[str](), min(event.time_range.start for event in events)
    for event in sorted(events, key=lambda event: event.time_range.end):
        spent["torch" if "at::" in event.name else event.name[:24]] += event.time_range.end - last
        last = event.time_range.end
    return spent


@torch.inference_mode()
def main(tokens: Length, /, *, model: Model = "random:qwen3.5-27b:Q4_K", rounds: int = 11) -> None:
    options = {"model": model, "context": tokens, "retriever": "native+tailq", "draft": "off", "device": "cuda"}
    with temporary_session(synthetic=True, **options) as session:
        passes = Passes(session.cache, retriever := session.cache.pool.get(session.settings, Job()))
        print(session.cache.kernel_name(retriever))
        time_passes(passes, rounds)
        spent = [by_kernel(trace(passes, case)) for case in CASES]
    print("Microseconds".ljust(24), *(f"{sequences} x {each}".rjust(7) for sequences, each in CASES))
    for name, _ in sum(spent, Counter[str]()).most_common():
        print(name.ljust(24), *(f"{each[name]:7.0f}" for each in spent))
