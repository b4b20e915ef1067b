"""Measure the CPU time of the inspector's frames, and of opening and seeking a replay.

The recording is made up. Its 28 x 16 heads pick at random, so hardly two share a position, which is the worst case.
"""

import asyncio
import gc
import tempfile
import time
from pathlib import Path

from textual import events

from benchmarks.common import Length, median_and_worst
from benchmarks.frames import TimedFrames
from kvtui.recording.reader import Recording
from kvtui.ui.replay import ReplayApp
from tests.recorded import MadeUp


class TimedApp(TimedFrames, ReplayApp):
    async def settle(self) -> None:
        await asyncio.sleep(0.15)
        while any(worker.is_running for worker in self.workers):
            await asyncio.sleep(0.15)

    async def cost(self, key: str) -> tuple[float, float]:
        """Milliseconds from the key to its first frame, and to its last."""
        self.frames, started = [], time.process_time()
        self.post_message(events.Key(key, None))
        while not self.frames:
            await asyncio.sleep(0.01)
        await self.settle()
        await self.settle()
        return (self.frames[0] - started) * 1000, (self.frames[-1] - started) * 1000

    async def report(self, what: str, keys: list[str], frame: int = -1) -> None:
        costs = [(await self.cost(key))[frame] for key in keys]
        print(f"  {what}: {median_and_worst(costs)}", flush=True)


async def measure(path: Path, every_action: bool) -> None:
    started = time.process_time()
    with Recording(path) as recording:
        app = TimedApp(recording, playing=False)
        async with app.run_test(size=(120, 40)):
            await app.settle()
            print(f"  opening, to the first frame: {app.frames[0] - started:.2f} s")
            gc.freeze()  # as the app does in a terminal
            await app.cost("ctrl+t")
            await app.report("seeking", list("5291837465"), frame=0)
            await app.report("stepping", ["left"] * 5 + ["right"] * 5, frame=0)
            await app.report("seeking to the end, first frame", ["end"], frame=0)
            await app.cost("5")
            await app.report("seeking to the end, with the whole answer summed up", ["end"])
            if every_action:
                await app.report("all heads, zooming", ["plus"] * 8 + ["minus"] * 8)
                await app.report("another metric", ["m"] * 6)
                await app.report("summing up for one head", ["f"])
                await app.report("one head, zooming", ["plus"] * 8 + ["minus"] * 8)
                await app.cost("a")
                await app.report("moving the cursor", ["comma"] * 10, frame=0)
            print(f"  steps in memory: {app.main.inspector.steps.nbytes / 1e6:.0f} MB")


def main(*, context: Length = 2**20, steps: int = 10_000) -> None:
    """
    Parameters
    ----------
    steps
        The length of the replay. The inspector's actions are timed on an answer a tenth as long.
    """
    for turns, length, every_action in ((1, steps // 10, True), (1, steps, False), (100, steps // 100, False)):
        with tempfile.TemporaryDirectory() as folder:
            run = MadeUp(context=context, layers=28, heads=16, steps=length, turns=turns)
            path = run.write(Path(folder, "run.kvrec"))
            print(f"{turns} x {length:,} steps, {path.stat().st_size / 1e6:.0f} MB")
            asyncio.run(measure(path, every_action))
