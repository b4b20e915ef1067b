"""Where a GPU's time goes, kernel by kernel.

step MODEL LENGTH [RETRIEVER]   one captured step on a synthetic cache, and the rows that it fetches from RAM
prefill MODEL LENGTH            a whole prefill

Kernels overlap, so each is charged with the time from the end of the one before it to its own end.
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from kvtui.engine.batch import BatchEntry
from kvtui.engine.decode import step_alone
from kvtui.job import Job
from kvtui.messages import Settings
from kvtui.session.session import Session
from kvtui.units import parse_tokens

STEPS, SHOWN, IDLE_FROM_US = 32, 24, 8


def print_kernels(work: Callable[[], object], repeats: int = 1) -> None:
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        work()
        torch.cuda.synchronize()
    kernels = [each for each in recorded.profiler.kineto_results.events() if each.device_type().name == "CUDA"]
    spent, counts, ended = Counter[str](), Counter[str](), min(each.start_ns() for each in kernels)
    for kernel in sorted(kernels, key=lambda each: each.end_ns()):
        name = kernel.name().removeprefix("void ").replace("at::native::", "")[:70]
        if kernel.start_ns() - ended > 1000 * IDLE_FROM_US:
            spent["idle"], ended = spent["idle"] + kernel.start_ns() - ended, kernel.start_ns()
        spent[name], counts[name], ended = spent[name] + kernel.end_ns() - ended, counts[name] + 1, kernel.end_ns()
    print(f"{spent.total() / repeats / 1e6:.3f} ms in {counts.total() / repeats:.0f} kernels")
    for name, total in spent.most_common(SHOWN):
        print(f"{total / repeats / 1e6:9.3f} ms {counts[name] / repeats:6.0f}  {name}", flush=True)


def print_step(session: Session, settings: Settings) -> None:
    cache, job = session.cache, Job()
    retriever, sequence = cache.pool.get(settings, job), cache.new_sequence()
    sequence.tokens += cache.template.turn("What is the text about?", first=True, thinking=False)

    def steps(count: int) -> None:
        for _ in range(count):
            step_alone(cache.runner, BatchEntry(sequence, retriever, job))

    steps(2)
    if caches := getattr(retriever, "row_caches", None):
        fetched = 0
        for _ in range(STEPS):
            before = [each.positions.clone() for each in caches]
            steps(1)
            fetched += sum(int((each.positions != old).sum()) for each, old in zip(caches, before, strict=True))
        read = STEPS * len(caches) * cache.model.shape.heads * retriever.info.keys_read
        print(f"{fetched / read:.0%} of the rows are fetched; {len(set(sequence.tokens[-STEPS:]))} distinct tokens")
    print_kernels(lambda: steps(STEPS), STEPS)


def step(model: str, length: str, retriever: str = "native+tailq") -> None:
    settings = Settings(model=model, context=parse_tokens(length), retriever=retriever, synthetic=True)
    (session := Session()).open(settings, Job())
    print_step(session, settings)


def prefill(model: str, length: str) -> None:
    session = Session()

    def run(tokens: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            session.load(Settings(model=model, context=tokens, cache_dir=folder), Job())

    run(16384)  # compiles the kernels
    print_kernels(lambda: run(parse_tokens(length)))


if __name__ == "__main__":
    with torch.inference_mode():
        {"step": step, "prefill": prefill}[sys.argv[1]](*sys.argv[2:])
