"""Does the arena really bound memory? Each command prints one figure of docs/streaming.md.

prefill MODEL ARENA LENGTH...   CUDA: the peak of each prefill
anonymous MODEL ARENA           Linux CPU: anonymous memory while streaming a synthetic cache of ten arenas
bus                             CUDA: the bandwidth of one large copy from pinned RAM
capped SIZE ARGUMENT...         CUDA: kvtui with these arguments, as on a card of that size
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from msgspec.structs import replace

from kvtui.backends.memory import pinned_empty
from kvtui.cli import run
from kvtui.job import Job
from kvtui.messages import Event, Progress, Settings
from kvtui.session.session import Session
from kvtui.units import format_bytes, parse_bytes, parse_tokens


def prefill(model: str, arena: str, *lengths: str) -> None:
    session = Session()

    def from_the_start(event: Event) -> None:
        if isinstance(event, Progress) and event.stage == "load":
            torch.cuda.reset_peak_memory_stats()

    for length in lengths:
        with tempfile.TemporaryDirectory() as folder:
            torch.cuda.reset_peak_memory_stats()
            settings = Settings(model=model, context=parse_tokens(length), arena=parse_bytes(arena), cache_dir=folder)
            session.load(settings, Job(from_the_start))
            peaks = map(format_bytes, (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
            seconds = session.cache.context.manifest.prefill_s
            print(
                f"{session.prefilled:,} tokens in {seconds:.1f} s; peak allocated, reserved: {', '.join(peaks)}",
                flush=True,
            )


def _anonymous_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def anonymous(model: str, arena: str) -> None:
    session, size, samples = Session(), parse_bytes(arena), []
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            model=model, synthetic=True, context=8, retriever="stream", arena=size, cache_dir=folder, max_new_tokens=8
        )
        session.open(settings, Job())
        session.ask("Why?", Job())
        loaded = _anonymous_bytes()
        job = Job(lambda event: samples.append(_anonymous_bytes()))
        session.open(replace(settings, context=10 * size // session.cache.residency.token_bytes), job)
        answered = session.ask("What is the text about?", job, to_the_limit=True)
    above, cache = max(samples) - loaded, format_bytes(session.cache.residency.nbytes)
    print(f"cache {cache}: {format_bytes(above)} above the model, {above / size:.2f} arenas")
    print(f"{answered.tokens_per_s:.2f} tokens/s")


def bus() -> None:
    source, best = pinned_empty([2**31], torch.uint8), 0.0
    target = source.cuda()
    for _ in range(5):
        started = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        best = max(best, source.nbytes / (time.perf_counter() - started))
    print(f"bus: {format_bytes(best)}/s")


def capped(size: str, *arguments: str) -> None:
    """CUDA's own context counts too. It grows as kernels and graphs load, so some room is left for that."""
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((parse_bytes(size) - (total - free) - 448 * 2**20) / total)
    status = run(list(arguments))
    context = total - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
    print(f"CUDA's context took {context / 2**20:.0f} MiB beside that.", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    with torch.inference_mode():
        {each.__name__: each for each in (prefill, anonymous, bus, capped)}[sys.argv[1]](*sys.argv[2:])
