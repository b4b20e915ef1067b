"""What watching and recording cost: answers with both on, alternating with answers with both off.

uv run python benchmarks/inspector_cost.py --context 8192 native+tailm full
uv run python benchmarks/inspector_cost.py --model random:qwen3.5-9b --synthetic --context 1M native+tailm full
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from msgspec.structs import replace

from kvtui.engine import reports
from kvtui.engine.machine import describe
from kvtui.engine.session import Session
from kvtui.engine.sources import passage
from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Settings
from kvtui.recording.writer import Recorder
from kvtui.units import format_bytes, parse_bytes, parse_tokens

QUESTION = "What is the text about?"


def speed(session: Session, settings: Settings, watching: bool, job: Job) -> float:
    session.watching = watching
    session.prepare(replace(settings, record_indices=watching and settings.record_indices), Job())
    session.conversation.reset()
    return session.ask(QUESTION, job, to_the_limit=True).tokens_per_s or 0.0


def recorded_speed(session: Session, settings: Settings, path: Path) -> float:
    """A new file each time, so that every passage is written again."""
    with closing(Recorder(path)) as recorder:
        recorder(reports.ready(session.cache, 0))
        if text := passage(session.cache):
            recorder(text)
        return speed(session, settings, True, Job(recorder))


def compare(session: Session, settings: Settings, repeats: int) -> None:
    session.build_missing(settings, Job())
    session.cache.shelf.clear(keep=settings)
    off, on = [], []
    with tempfile.TemporaryDirectory() as folder:
        for repeat in range(repeats):
            off.append(speed(session, settings, False, Job()))
            on.append(recorded_speed(session, settings, path := Path(folder, f"{repeat}.kvrec")))
        size = format_bytes(path.stat().st_size // settings.max_new_tokens)
    ratios = [watched / plain for watched, plain in zip(on, off, strict=True)]
    kernel = reports.kernel_name(session.cache.shelf.get(settings, Job()), session.conversation.decoder)
    print(
        f"{settings.retriever}: {median(off):.2f} tokens/s off, {median(on):.2f} on: {median(ratios):.1%} "
        f"(pairs from {min(ratios):.1%} to {max(ratios):.1%}); {size} a token; {kernel}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("retrievers", nargs="*", default=["native+tailm", "full"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=parse_tokens, default=8192)
    parser.add_argument("--synthetic", action="store_true")
    parser.add_argument("--cache-dir", default="cache")
    parser.add_argument("--arena", type=parse_bytes)
    parser.add_argument("--resident-tokens", type=parse_tokens)
    parser.add_argument("--record-indices", action="store_true")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    options = vars(parser.parse_args())
    retrievers, repeats = options.pop("retrievers"), options.pop("repeats")
    session, settings = Session(), Settings(**options, retriever=retrievers[0])
    session.load(settings, Job())
    print(f"{settings.model}, {session.cache.context.length:,} tokens, {describe(session.cache.model.device)}")
    for spec in retrievers:
        compare(session, replace(settings, retriever=spec), repeats)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
