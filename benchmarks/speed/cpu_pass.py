"""Measure the CPU time of a decode pass of 1 to 16 tokens, on one thread.

The sizes alternate, because a shared machine's speed drifts. All tokens but the first are drafts, and are rejected.
"""

import time
from statistics import median

import torch

from benchmarks.common import Model
from benchmarks.sessions import open_session
from kvtui.backends import cpu
from kvtui.engine.batch import Batch, BatchEntry
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL

SIZES = (1, 2, 4, 8, 16)


@torch.inference_mode()
def main(text: str, /, *, model: Model = DEFAULT_MODEL, weights: str | None = None, rounds: int = 11) -> None:
    session = open_session(dataset=text, model=model, weights=weights, retriever="native+tailq", device="cpu")
    cache, times = session.cache, {size: list[float]() for size in SIZES}
    sequence, retriever = cache.new_sequence(), cache.pool.get(session.settings, Job())
    tokens = cache.text.ids[cache.context.length // 2 :][: max(SIZES)].tolist()
    cpu.use_threads(1)
    for size in SIZES * rounds:
        sequence.tokens += tokens[:size]
        started = time.thread_time()
        cache.runner.run(Batch([BatchEntry(sequence, retriever, Job(), keep=size)]))
        times[size].append(time.thread_time() - started)
        sequence.reject(size - 1)
    for size, seconds in times.items():
        print(f"{size:2} tokens: {1000 * median(seconds):.1f} ms, {median(seconds) / median(times[1]):.2f} times one")
