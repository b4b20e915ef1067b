"""No terminal size may crash a screen. With --long, every screen is drawn at 22 sizes, and keys are pressed at each."""

import asyncio
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import pytest
from textual.app import App
from textual.pilot import Pilot

from kvtui.messages import BuildIndex, Settings
from kvtui.recording.reader import Recording
from kvtui.recording.run import RunRecorder
from kvtui.ui.replay import ReplayApp
from kvtui.ui.screens.browse import BrowseScreen
from kvtui.ui.terminal import MIN_WIDTH
from tests.picked import with_cache
from tests.ui.fake_engine import PAGING, WIDE, FakeEngine, drive, screen_text, until, write_caches

Sizes = list[tuple[int, int]]
SIZES = [
    (1, 1),
    (5, 12),
    *zip(range(MIN_WIDTH, 46), range(2, 18), strict=True),
    (109, 27),
    (110, 28),
    (300, 1),
    (1, 99),
]
# The action or the keys that lead from the screen before to each, and a text that shows it is there.
SCREENS = {
    "main": ("", "first token"),
    "hints": ("slash", "/help"),
    "heads": ("backspace ctrl+t f3 f", "Layer 14, head 3"),
    "passage": ("enter", "source 1"),
    "prefill": ("ctrl+o", "705 MB"),
    "browse": ("/browse", "Esc"),
    "caches": ("ctrl+l", "3 caches"),
    "delete": ("d", "Keep"),
    "tailm": ("f4", "Corrected heads"),
    "compare": ("f8", "KL mean"),
    "analysis": ("f9", "1 of"),
    "settings": ("f2", "Top-p"),
    "export": ("ctrl+s", "Export"),
    "help": ("f1", "/help"),
    "palette": ("escape escape escape ctrl+p", "Tables and plots"),
    "index": ("/hnsw", "Index for hnsw"),
}


async def resize(pilot: Pilot, size: tuple[int, int]) -> None:
    app = pilot.app
    await pilot.resize_terminal(*size)
    await until(pilot, lambda: app.screen.outer_size == (max(size[0], MIN_WIDTH), size[1]))
    screen_text(app)  # a headless app draws only when asked


async def sweep(pilot: Pilot, sizes: Sizes, keys: list[str]) -> None:
    for size in sizes:
        await resize(pilot, size)
        for key in keys:
            await pilot.press(key)
            screen_text(pilot.app)
    await resize(pilot, WIDE)


def resize_app(sizes: Sizes, folder: Path, names: Sequence[str] = tuple(SCREENS), with_keys: bool = False) -> list[str]:
    """Resize each screen, and return the names of those that showed their text again afterwards."""
    write_caches(folder)
    engine, survived = FakeEngine(hold=(BuildIndex,), paging=PAGING), []
    with closing(RunRecorder(Settings(cache_dir=str(folder)), always=True)) as engine.recorder:

        @drive(engine, cache_dir=str(folder))
        async def _(app: App, pilot: Pilot) -> None:
            await pilot.press("down", "enter")
            for name in names:
                keys, text = SCREENS[name]
                if keys == "/browse":
                    app.push_screen(BrowseScreen(str(folder)))
                elif keys == "/hnsw":
                    app.action_perform("retriever", "hnsw")  # type: ignore[attr-defined]
                else:
                    await pilot.press(*keys.split())
                await until(pilot, text)
                await sweep(pilot, sizes, [])
                await until(pilot, text)
                if with_keys and name == "main":
                    await sweep(pilot, sizes, ["f3", "plus", "ctrl+t", "left", "z", "ctrl+t", "ctrl+t", "escape"])
                survived.append(name)

    return survived


def resize_replay(sizes: Sizes, folder: Path) -> str:
    """Resize the replay and its analysis, and return the text that the replay showed afterwards."""

    async def scenario(app: ReplayApp) -> str:
        async with app.run_test(size=WIDE) as pilot:
            await pilot.press("3")
            await sweep(pilot, sizes, ["ctrl+t"] * 3)
            shown = screen_text(app)
            for page in range(12):
                await pilot.press("right" if page else "f9")
                await until(pilot, lambda: not app.screen.has_class("-working"))
                await sweep(pilot, sizes, [])
            return shown

    with Recording(with_cache(folder)) as recording:
        return asyncio.run(scenario(ReplayApp(recording, playing=False)))


def test_no_size_crashes_a_screen(tmp_path, long):
    sizes, names = (SIZES, list(SCREENS)) if long else ([(5, 12), (1, 1)], ["caches", "palette"])
    assert resize_app(sizes, tmp_path, names, with_keys=long) == names


def test_no_size_crashes_the_replay_or_its_analysis(tmp_path, long):
    if not long:
        pytest.skip("needs --long")
    assert "Quit" in resize_replay(SIZES, tmp_path)
