"""Check that the arena bounds kvtui's memory, and measure PCIe."""

import tempfile
import time

import torch
from cyclopts import App
from msgspec.structs import replace

from benchmarks.common import (
    Model,
    process_status,
)
from benchmarks.sessions import (
    QUESTION,
)
from kvtui.backends.memory import pinned_empty
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.session.session import Session
from kvtui.units import format_bytes, parse_bytes

main = App(name="memory")


@main.command
@torch.inference_mode()
def streaming(arena: str, *, model: Model = DEFAULT_MODEL) -> None:
    """Measure anonymous memory while a CPU streams a synthetic cache of ten times ARENA, such as 256M. Needs Linux."""
    session, size, samples = Session(), parse_bytes(arena), []
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            model=model, synthetic=True, context=8, retriever="stream", arena=size, cache_dir=folder, max_new_tokens=8
        )
        session.open(settings, Job())
        session.ask("Why?", Job())
        loaded = process_status("RssAnon")
        job = Job(lambda event: samples.append(process_status("RssAnon")))
        session.open(replace(settings, context=10 * size // session.cache.residency.token_bytes), job)
        answered = session.ask(QUESTION, job, to_the_limit=True)
    above, cache = max(samples) - loaded, format_bytes(session.cache.residency.nbytes)
    print(f"cache {cache}: {format_bytes(above)} above the model, {above / size:.2f} arenas")
    print(f"{answered.tokens_per_s:.2f} tokens/s")


@main.command
@torch.inference_mode()
def pcie() -> None:
    """Measure the bandwidth of one large copy from pinned RAM to the GPU."""
    source, best = pinned_empty([2**31], torch.uint8), 0.0
    target = source.cuda()
    for _ in range(5):
        started = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        best = max(best, source.nbytes / (time.perf_counter() - started))
    print(f"PCIe: {format_bytes(best)}/s")
