"""The real app and engine on tiny models, with the inspector on: questions and switches must leak nothing."""

import asyncio
import gc
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import cycle
from typing import NamedTuple

import psutil
import pytest
import torch
from textual.pilot import Pilot

from kvtui.messages import Done, Event, Listener, Open, Settings
from kvtui.recording.run import RunRecorder
from kvtui.session.worker import Engine
from kvtui.ui.app import KvtuiApp

RETRIEVERS = (
    "native+tailq",
    "native+tailm",
    "full",
    "topk",
    "window",
    "stream",
    "topk+tailm",
    "native+q8",
    "stream+q4",
    "native",
)


class Held(NamedTuple):
    ram: int
    tensors: int  # bytes
    objects: int
    files: int

    @classmethod
    def now(cls) -> "Held":
        gc.collect()
        objects, process = gc.get_objects(), psutil.Process()
        storages = (each.untyped_storage() for each in objects if type(each) in (torch.Tensor, torch.nn.Parameter))
        tensors = sum({each.data_ptr(): each.nbytes() for each in storages}.values())
        return cls(process.memory_info().rss, tensors, len(objects), len(process.open_files()))

    def __str__(self) -> str:
        megabytes = f"RAM {self.ram / 1e6:.1f} MB, tensors {self.tensors / 1e6:.2f} MB"
        return f"{megabytes}, {self.objects:,} objects, {self.files} open files"


class RecordedEngine(Engine):
    def __init__(self, recorder: RunRecorder) -> None:
        super().__init__("cpu")
        self.recorder, self.failures = recorder, list[str]()

    def start(self, listener: Listener) -> None:
        def note(event: Event) -> None:
            if isinstance(event, Done) and event.outcome != "ok":
                self.failures.append(event.traceback)
            listener(event)

        super().start(self.recorder.before(note))


class Driver:
    def __init__(self, app: KvtuiApp, pilot: Pilot, engine: RecordedEngine) -> None:
        self.app, self.pilot, self.engine = app, pilot, engine

    async def until(self, condition: Callable[[], object]) -> None:
        async with asyncio.timeout(600):
            while self.app.link.pending or not condition():
                await asyncio.sleep(0.01)
        if self.engine.failures:
            raise RuntimeError(self.engine.failures[0])

    async def type(self, text: str) -> None:
        self.app.main.prompt.put(text)
        await self.pilot.press("enter")
        await self.until(lambda: not self.app.main.prompt.text)
        self.app.screen._compositor.render_strips()  # a headless app draws only when asked

    async def ask(self, number: int, retriever: str) -> None:
        await self.type(f"/{retriever}")
        await self.type(f"What is word {number}?")
        if retriever == "topk":  # an n that was never used before, and back
            await self.type(f"/n {17 + number}")
            await self.type("/n 16")

    async def switch(self) -> None:
        before = self.app.link.settings.model
        await self.pilot.press("ctrl+l")
        await self.until(lambda: self.app.screen is not self.app.main and self.app.screen.list.caches)
        await self.pilot.press("down", "enter")
        await self.until(lambda: self.app.link.settings.model != before and self.app.screen is self.app.main)
        await self.type("Why?")


async def soak(
    first: Settings, second: Settings, retrievers: Sequence[str], conversations: int, length: int, switches: int
) -> dict[str, Held]:
    """What the process holds after each conversation of `length` questions, and whenever `first` is open again."""
    held = {}
    with closing(RunRecorder(first, always=True)) as recorder:
        app = KvtuiApp(engine := RecordedEngine(recorder), first, False, recorder)
        app.link.send(Open(second, build=True))
        app.link.send(Open(first, build=True))
        try:
            async with app.run_test(size=(120, 40)) as pilot:
                driver = Driver(app, pilot, engine)
                await driver.until(lambda: app.link.status)
                for number, retriever in zip(range(1, conversations * length + 1), cycle(retrievers)):
                    await driver.ask(number, retriever)
                    if number % length == 0:
                        await driver.type("/new")
                        held[f"{number} questions"] = Held.now()
                # A model keeps a program for each size of pass, and the retriever decides the sizes of the warm-up.
                await driver.type(f"/{first.retriever}")
                for number in range(1, switches + 1):
                    await driver.switch()
                    if number % 2 == 0:
                        await driver.type("/new")  # the conversation outlives a switch, and its K and V would grow
                        held[f"{number} switches"] = Held.now()
        finally:
            engine.close(30)
    return held


def test_questions_changes_of_n_and_switches_of_model_leave_no_tensor_or_file_behind(settings_for):
    first, second = (settings_for(name, 200, max_new_tokens=2, n_retrieved=16) for name in ("llama", "qwen3"))
    held = asyncio.run(soak(first, second, ["topk"], conversations=2, length=1, switches=2))
    early, late, switched = ((each.tensors, each.files) for each in held.values())
    assert early == late == switched


def test_memory_stays_level_over_200_questions_and_20_switches(settings_for, long):
    if not long:
        pytest.skip("needs --long")
    options = {"max_new_tokens": 24, "n_retrieved": 16, "retriever": "native+tailm"}  # opening builds tailM
    first, second = (settings_for(name, 4000, **options) for name in ("llama", "qwen3"))
    held = asyncio.run(soak(first, second, RETRIEVERS, conversations=10, length=20, switches=20))
    for when, figures in held.items():
        print(f"{when:>14}: {figures}")
    for early, late in (("20 questions", "200 questions"), ("2 switches", "20 switches")):
        assert (held[late].tensors, held[late].files) == (held[early].tensors, held[early].files)
        assert held[late].ram < 1.1 * held[early].ram
