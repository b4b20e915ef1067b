"""The processor time of the inspector's frames, and of opening and seeking a replay, on a made-up recording.

It has a million positions and 28 x 16 heads. They pick at random, so hardly two share a position: the worst case.

uv run python -m benchmarks.frames
"""

import asyncio
import gc
import statistics
import tempfile
import time
from pathlib import Path

from textual import events

from kvtui.recording.reader import Recording
from kvtui.ui.replay import ReplayApp
from tests.recorded import MadeUp


class TimedApp(ReplayApp):
    """Headless, but it still makes each frame's escape codes, and notes when it had them."""

    frames: list[float]

    def _display(self, screen: object, update: object) -> None:
        if hasattr(update, "render_segments"):
            update.render_segments(self.console)
            self.frames.append(time.process_time())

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
        print(f"  {what}: median {statistics.median(costs):.0f} ms, worst {max(costs):.0f} ms", flush=True)


async def measure(path: Path, drawing: bool) -> None:
    started = time.process_time()
    with Recording(path) as recording:
        app = TimedApp(recording, playing=False)
        app.frames = []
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
            if drawing:
                await app.report("all heads, zooming", ["plus"] * 8 + ["minus"] * 8)
                await app.report("another metric", ["m"] * 6)
                await app.report("summing up for one head", ["f"])
                await app.report("one head, zooming", ["plus"] * 8 + ["minus"] * 8)
                await app.cost("a")
                await app.report("moving the cursor", ["comma"] * 10, frame=0)
            print(f"  steps in memory: {app.main.inspector.steps.nbytes / 1e6:.0f} MB")


def main(folder: Path) -> None:
    for turns, steps in ((1, 1000), (1, 10_000), (100, 100)):
        path = MadeUp(context=2**20, layers=28, heads=16, steps=steps, turns=turns).write(folder / f"{steps}.kvrec")
        print(f"{turns} x {steps:,} steps, {path.stat().st_size / 1e6:.0f} MB")
        asyncio.run(measure(path, drawing=steps == 1000))
        path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
