"""Measure the size of recordings and their exports, and the CPU time to write, open and seek them."""

import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from cyclopts import App

from benchmarks.common import (
    NEEDLE_RECORDING,
    median_and_worst,
)
from benchmarks.sessions import (
    temporary_session,
)
from kvtui.chat.citations import sources
from kvtui.job import Job
from kvtui.messages import AnswerStarted, Tokens
from kvtui.recording.export import FORMATS, export
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from kvtui.units import format_bytes
from tests.recorded import MadeUp
from tests.tiny import TinyModels, prose

main = App(name="recordings")


def milliseconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return 1000 * (time.process_time() - started)


def seek(recording: Recording, index: int) -> None:
    reading = recording.reading(index)
    sources(reading.positions, reading.weights, recording.text)


def measure(run: MadeUp, count: int, path: Path) -> None:
    print(f"{run.layers * run.heads} heads, {run.context:,} positions, {count:,} steps")
    recorder, passage = Recorder(path), run.passage()
    recorder(run.ready())
    print(f"  prepare the context: {milliseconds(partial(recorder, passage)):.0f} ms")
    recorder(AnswerStarted(run.prompt))
    times = [milliseconds(partial(recorder, Tokens([run.step(index)], 20.0))) for index in range(count)]
    recorder.close()
    print(f"  record a step: {median_and_worst(times)}; mean of the first 100 {statistics.mean(times[:100]):.2f} ms")
    print(f"  size: {format_bytes(path.stat().st_size)}, {format_bytes(path.stat().st_size / count)} a token")
    print(f"  open: {milliseconds(lambda: Recording(path).close()):.0f} ms")
    tracemalloc.start()
    with Recording(path) as recording:
        print(f"  memory: {format_bytes(tracemalloc.get_traced_memory()[1])}")
        tracemalloc.stop()
        times = [
            milliseconds(partial(seek, recording, index)) for index in random.sample(range(count), min(count, 200))
        ]
        print(f"  seek, with that step's sources: {median_and_worst(times)}")


@main.command
def exports(path: Path = NEEDLE_RECORDING) -> None:
    """Give the size a token of a real recording, and of each of its exports."""
    with Recording(path) as recording, tempfile.TemporaryDirectory() as folder:
        steps = len(recording)
        print(f"{path.name}: {steps:,} steps, {format_bytes(path.stat().st_size / steps)} a token")
        for to in FORMATS:
            spent = milliseconds(partial(export, recording, to, output := Path(folder, f"export.{to}")))
            print(f"  {to}: {format_bytes(output.stat().st_size / steps)} and {spent / steps:.1f} ms a token")


@main.command
def steps(*, count: int = 10_000) -> None:
    """Record steps of random picks, which are the worst case for size, and then open and seek them."""
    with tempfile.TemporaryDirectory() as folder:
        measure(MadeUp(context=30_720, layers=28, heads=16), count, Path(folder, "default"))
        measure(MadeUp(context=2**20, layers=8, heads=16), count, Path(folder, "million"))


@main.command
@torch.inference_mode()
def growth(*lengths: int) -> None:
    """Record every pick of a tiny random Llama, for answers of each length. Default: 500 and 5000 tokens."""
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text.txt")).write_text(prose(600))
        options = {"model": str(TinyModels(Path(folder))["llama"]), "dataset": str(text), "device": "cpu"}
        for tokens in lengths or (500, 5000):
            recorder = Recorder(Path(folder, f"{tokens}.kvrec"))
            with temporary_session(
                Job(recorder), **options, retriever="topk", record_indices=True, max_new_tokens=tokens
            ) as session:
                session.ask("Why?", Job(recorder), to_the_limit=True)
            recorder.close()
            size = recorder.path.stat().st_size
            print(f"{tokens:,} tokens: {format_bytes(size)}, {format_bytes(size / tokens)} a token")
