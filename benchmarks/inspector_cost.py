"""What watching and recording cost: tokens with both on, alternating in one answer with tokens with both off.

uv run python benchmarks/inspector_cost.py --context 8192 native+tailm full
uv run python benchmarks/inspector_cost.py --model random:qwen3.5-9b --synthetic --context 1M native+tailm

A CPU switches every four tokens, as a shared machine's speed drifts. CUDA switches once, as that takes a new capture.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from msgspec.structs import replace

from kvtui.job import Job
from kvtui.messages import DEFAULT_MODEL, Event, Settings, Tokens
from kvtui.recording.writer import Recorder
from kvtui.session import status
from kvtui.session.environment import default_cache_dir
from kvtui.session.session import Session
from kvtui.units import format_bytes, parse_tokens


def compare(session: Session, settings: Settings, recorder: Recorder) -> None:
    session.prepare(settings, Job(), build=True)
    session.conversation.reset()
    for opening in (status.ready(session.plan, session.cache, 0), status.passage(session.plan)):
        recorder(opening)
    turn = 4 if session.cache.model.device.type == "cpu" else settings.max_new_tokens // 2
    ends: list[float] = []

    def is_on(token: int) -> bool:
        return bool(token // turn % 2)

    def hear(event: Event) -> None:
        if isinstance(event, Tokens):
            if session.watching:
                recorder(event)
            ends.append(time.perf_counter())
            session.watching = is_on(len(ends))

    session.ask("What is the text about?", Job(hear), to_the_limit=True)
    session.watching = False
    steady = [token for token in range(len(ends)) if token % turn]  # the first has no picks before it to compare with
    off, on = (median(ends[at] - ends[at - 1] for at in steady if is_on(at) == state) for state in (False, True))
    size = format_bytes(recorder.path.stat().st_size // len(recorder))
    print(f"{settings.retriever}: {1 / off:.1f} tokens/s off, {1 / on:.1f} on: {off / on:.1%}; {size} a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("retrievers", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--context", type=parse_tokens, default=8192)
    parser.add_argument("--synthetic", action="store_true")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    options = vars(parser.parse_args())
    retrievers, session = options.pop("retrievers"), Session()
    settings = Settings(**options, cache_dir=default_cache_dir())
    session.load(settings, Job())
    print(f"{settings.model}, {session.cache.context.length:,} tokens, {session.plan.backend.describe()}")
    for spec in retrievers:
        with tempfile.TemporaryDirectory() as folder, closing(Recorder(Path(folder, "run.kvrec"))) as recorder:
            compare(session, replace(settings, retriever=spec), recorder)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
