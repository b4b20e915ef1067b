"""Measure the CPU time that the app's thread takes in each second of an answer.

Real steps from assets/needle.kvrec arrive at a fixed rate, so the figure holds on a busy machine too. Their text is
replaced by Markdown with a list, a table and code, and the answer follows no turns or 200.
"""

import asyncio
import gc
import inspect
import re
import threading
import time
from itertools import cycle, islice

from msgspec.structs import replace

from benchmarks.common import NEEDLE_RECORDING
from benchmarks.frames import TimedFrames
from kvtui.messages import (
    Answered,
    AnswerStarted,
    Ask,
    Branch,
    Command,
    Done,
    Listener,
    Open,
    Passage,
    Ready,
    Settings,
    ShownTurn,
    Status,
    Tokens,
)
from kvtui.recording.reader import Recording
from kvtui.ui import pacing
from kvtui.ui.app import KvtuiApp

TOKENS_PER_S = 19
ANSWER = (
    "## Pacing\n\n"
    + "1. The app draws **four times** a second, as `Pace` allows, and the model gets the rest of the time.\n" * 3
    + "\n| Pane | Frames |\n|---|--:|\n"
    + "| Heads | 1 |\n" * 4
    + f"\n```python\n{inspect.getsource(pacing)}```"
)


class Playback:
    """Stands in for the engine."""

    def __init__(self, recording: Recording, turns: int, seconds: int) -> None:
        self.seconds = seconds
        self.opening = [event for _, event in recording.events if isinstance(event, Ready | Passage | Status)]
        earlier = Answered("Why?", ANSWER, ["full"], 0, None, None, 1, "end")
        self.opening.append(Branch("", [ShownTurn(str(number), earlier) for number in range(turns)]))
        steps = cycle(recording.step(index) for index in range(len(recording)))
        pieces = re.findall(r" ?\w+|\s+|[^\w\s]+", ANSWER)
        self.steps = [replace(step, text=piece) for piece, step in zip(pieces, steps, strict=False)]

    def start(self, listener: Listener) -> None:
        self.emit = listener

    def send(self, command: Command) -> None:
        if isinstance(command, Ask):
            self.answering = threading.Thread(target=self.answer, args=(command,))
            self.answering.start()
            return
        for event in (*(self.opening if isinstance(command, Open) else ()), Done(command)):
            self.emit(event)

    def answer(self, command: Ask) -> None:
        self.emit(AnswerStarted(command.prompt))
        for number, step in enumerate(islice(cycle(self.steps), TOKENS_PER_S * self.seconds)):
            time.sleep(1 / TOKENS_PER_S)
            self.emit(Tokens([step], TOKENS_PER_S + number % 7 / 10))

    def stop(self) -> None:
        pass


class TimedApp(TimedFrames, KvtuiApp):
    pass


async def measure(engine: Playback, size: tuple[int, int]) -> str:
    app = TimedApp(engine, Settings(), first_run=False)
    async with app.run_test(size=size):
        await asyncio.sleep(3)
        gc.freeze()  # as the app does in a terminal
        app.main.ask("Why?")
        await asyncio.sleep(1)  # the first frames import numpy's helpers and fill caches
        processor, wall, app.frames = time.thread_time(), time.perf_counter(), []
        await asyncio.to_thread(engine.answering.join)
        processor, wall = time.thread_time() - processor, time.perf_counter() - wall
        return f"{processor / wall * 1000:.0f} ms and {len(app.frames) / wall:.1f} frames a second"


def main(*, seconds: int = 20) -> None:
    with Recording(NEEDLE_RECORDING) as needle:
        for (columns, rows), turns in (((120, 40), 0), ((120, 40), 200), ((80, 24), 0)):
            cost = asyncio.run(measure(Playback(needle, turns, seconds), (columns, rows)))
            print(f"{columns}x{rows} after {turns} turns: {cost}")
