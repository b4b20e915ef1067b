"""What recording costs: time for each step, size, and the time to open and to seek. Times are the process's CPU time.

uv run python -m benchmarks.recordings [RECORDING]

Picks are random, which is the worst case for size and for the passages kept. Sizes on real picks are from RECORDING.
"""

import random
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kvtui.chat.citations import sources
from kvtui.messages import AnswerStarted, Tokens
from kvtui.recording.export import FORMATS, export
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from kvtui.units import format_bytes
from tests.recorded import MadeUp

STEPS = 10_000


def milliseconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return 1000 * (time.process_time() - started)


def spread(times: list[float]) -> str:
    return f"median {statistics.median(times):.2f} ms, worst {max(times):.1f} ms"


def seek(recording: Recording, index: int) -> None:
    reading = recording.reading(index)
    sources(reading.positions, reading.weights, recording.text)


def measure(run: MadeUp, path: Path) -> None:
    print(f"{run.layers * run.heads} heads, {run.context:,} positions, {STEPS:,} steps")
    recorder, passage = Recorder(path), run.passage()
    recorder(run.ready())
    print(f"  prepare the context: {milliseconds(partial(recorder, passage)):.0f} ms")
    recorder(AnswerStarted(run.prompt))
    times = [milliseconds(partial(recorder, Tokens([run.step(index)], 20.0))) for index in range(STEPS)]
    recorder.close()
    print(f"  record a step: {spread(times)}; mean of the first 100 {statistics.mean(times[:100]):.2f} ms")
    print(f"  size: {format_bytes(path.stat().st_size)}, {format_bytes(path.stat().st_size / STEPS)} a token")
    print(f"  open: {milliseconds(lambda: Recording(path).close()):.0f} ms")
    tracemalloc.start()
    with Recording(path) as recording:
        print(f"  memory: {format_bytes(tracemalloc.get_traced_memory()[1])}")
        tracemalloc.stop()
        times = [milliseconds(partial(seek, recording, index)) for index in random.sample(range(STEPS), 200)]
        print(f"  seek, with that step's sources: {spread(times)}")


def sizes(path: Path, folder: Path) -> None:
    with Recording(path) as recording:
        steps = len(recording)
        print(f"{path.name}: {steps:,} steps, {format_bytes(path.stat().st_size / steps)} a token")
        for to in FORMATS:
            spent = milliseconds(partial(export, recording, to, output := folder / f"export.{to}"))
            print(f"  {to}: {format_bytes(output.stat().st_size / steps)} and {spent / steps:.1f} ms a token")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sizes(Path(sys.argv[1] if len(sys.argv) > 1 else "assets/needle.kvrec"), Path(name))
        measure(MadeUp(context=30_720, layers=28, heads=16), Path(name) / "default")
        measure(MadeUp(context=2**20, layers=8, heads=16), Path(name) / "million")
