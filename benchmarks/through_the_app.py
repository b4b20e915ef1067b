"""Prefill, save, answer; then start again, reload and answer: all by pressing keys in the real app.

uv run python benchmarks/through_the_app.py random:qwen3.5-9b 128k /tmp/kvtui-cache
"""

import asyncio
import sys
import time

from textual.pilot import Pilot

from kvtui.messages import (
    Answered,
    Ask,
    Compare,
    Compared,
    Done,
    Event,
    Listener,
    Notice,
    Open,
    Progress,
    Ready,
    Settings,
)
from kvtui.session.worker import Engine
from kvtui.ui.app import KvtuiApp
from kvtui.units import parse_tokens


class HeardEngine(Engine):
    def start(self, listener: Listener) -> None:
        self.heard: list[tuple[float, Event]] = []
        super().start(lambda event: (self.heard.append((time.perf_counter(), event)), listener(event))[1])


async def finished(pilot: Pilot, engine: HeardEngine, kind: type) -> None:
    while not (
        ends := [e for _, e in getattr(engine, "heard", []) if isinstance(e, Done) and isinstance(e.command, kind)]
    ):
        await asyncio.sleep(0.1)
    if ends[0].outcome != "ok":
        raise RuntimeError(ends[0].traceback)
    await pilot.pause()


async def visit(settings: Settings, first_run: bool) -> None:
    engine = HeardEngine()
    async with KvtuiApp(engine, settings, first_run).run_test(size=(120, 40)) as pilot:
        if first_run:
            await pilot.press("enter")
        await finished(pilot, engine, Open)
        await pilot.press(*"Why?", "enter")
        await finished(pilot, engine, Ask)
        engine.send(Compare(confirmed=True))
        await finished(pilot, engine, Compare)
    engine.close(10)
    stages: dict[str, float] = {}
    for (then, event), (now, _) in zip(engine.heard, engine.heard[1:], strict=False):
        if isinstance(event, Progress):
            stages[event.stage] = stages.get(event.stage, 0) + now - then
        elif isinstance(event, Ready):
            print(f"{event.context_tokens:,} tokens, {event.prefilled_tokens:,} prefilled now")
        elif isinstance(event, Notice):
            print(event.text)
        elif isinstance(event, Answered):
            print(f"{event.retrievers}: {event.tokens_per_s:.1f} tokens/s, first after {event.first_token_s:.2f} s")
            print(repr(event.answer[:60]))
        elif isinstance(event, Compared):
            print(f"KL from full: mean {event.mean:.5f}, max {event.max:.5f}")
    print("Seconds:", {stage: round(seconds, 1) for stage, seconds in stages.items()}, flush=True)


if __name__ == "__main__":
    chosen = Settings(model=sys.argv[1], context=parse_tokens(sys.argv[2]), cache_dir=sys.argv[3], max_new_tokens=64)
    for first in (True, False):
        asyncio.run(visit(chosen, first))
