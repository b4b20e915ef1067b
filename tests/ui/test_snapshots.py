"""After a deliberate change: pytest tests/ui/test_snapshots.py --snapshot-update"""

import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.kv.catalogue import list_caches
from kvtui.recording.reader import Recording
from kvtui.ui.replay import ReplayApp
from tests.recorded import MadeUp
from tests.ui.fake_engine import PAGING, SMALL, WIDE, FakeEngine, make_app, until, write_caches
from tests.ui.test_answers import answered
from tests.ui.test_markdown import ANSWER

# The keys that lead from an answered question to each screen, and a text that shows it is complete.
SCREENS = {
    "main": ([], "first token"),
    "heads": (["ctrl+t", "f3", *["full_stop"] * 5, "f"], "Layer 14, head 3: places"),
    "passage": (["f3", "end", "enter"], "▸ 212"),
    "prefill": (["ctrl+o"], "705 MB"),
    "tailm": (["f4"], "Corrected heads"),
    "compare": (["f8"], "mean 0.0440"),
    "settings": (["f2"], "Top-p"),
    "help": (["f1"], "/help"),
}
SIZES = pytest.mark.parametrize("size", [WIDE, SMALL], ids=["120x40", "80x24"])


@pytest.fixture(autouse=True)
def in_colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)


async def hold_still(pilot):
    for entry in pilot.app.screen.query("Input, TextArea"):
        entry.cursor_blink = False
    await pilot.pause()


@SIZES
@pytest.mark.parametrize("screen", SCREENS)
def test_screen_looks_as_approved(snap_compare, screen, size):
    keys, text = SCREENS[screen]

    async def reach(pilot):
        await until(pilot, "Try asking")
        await pilot.press("down", "enter")
        await until(pilot, "first token")
        await pilot.press(*keys)
        await until(pilot, text)
        await hold_still(pilot)

    assert snap_compare(make_app(FakeEngine()), terminal_size=size, run_before=reach)


def test_saved_markdown_looks_as_approved(snap_compare):
    engine = FakeEngine()

    async def reach(pilot):
        await until(pilot, "Try asking")
        engine.emit(m.Branch("c", [m.ShownTurn("a", replace(answered(answer=ANSWER), support=0.1), branch=(2, 3))]))
        await until(pilot, "An old page")
        await hold_still(pilot)

    assert snap_compare(make_app(engine), terminal_size=WIDE, run_before=reach)


@SIZES
def test_caches_look_as_approved(snap_compare, size, tmp_path, monkeypatch):
    write_caches(tmp_path)
    home = Path("/data/kvtui")
    sizes = (940_000_000, 9_100_000_000, 120_000_000)
    read = time.mktime((2026, 3, 14, 9, 30, 0, 0, 0, -1))  # the same on the screen in any time zone
    caches = [
        each._replace(folder=home / each.folder.relative_to(tmp_path), size=size, own_size=size, prefilled=read)
        for each, size in zip(list_caches(tmp_path), sizes, strict=True)
    ]
    monkeypatch.setattr("kvtui.ui.screens.caches.list_caches", lambda cache_dir: caches)

    async def reach(pilot):
        await until(pilot, "Try asking")
        await pilot.press("ctrl+l")
        await until(pilot, "3 caches")
        await pilot.press("down")
        await until(pilot, "/books/")

    app = make_app(FakeEngine(), cache_dir=str(home), saved=str(caches[0].folder))
    assert snap_compare(app, terminal_size=size, run_before=reach)


@SIZES
def test_streaming_looks_as_approved(snap_compare, size):
    async def reach(pilot):
        await until(pilot, "Try asking")
        await pilot.press("down", "enter")
        await until(pilot, "first token")
        await pilot.press(*["ctrl+t"] * 2 * (size == SMALL))
        await until(pilot, "GB/token")
        await hold_still(pilot)

    assert snap_compare(make_app(FakeEngine(paging=PAGING), retriever="full"), terminal_size=size, run_before=reach)


@SIZES
def test_replay_looks_as_approved(snap_compare, size, tmp_path):
    async def reach(pilot):
        pilot.app.theme = "textual-light"
        await until(pilot, "Replay of")
        await pilot.press("ctrl+t", "3")
        await until(pilot, "Sources: token 4")

    with Recording(MadeUp().write(tmp_path / "run.kvrec")) as recording:
        assert snap_compare(ReplayApp(recording, playing=False), terminal_size=size, run_before=reach)


@SIZES
def test_progress_looks_as_approved(snap_compare, size):
    engine = FakeEngine(hold=(m.Open,))

    async def reach(pilot):
        await until(pilot, "705 MB")
        await pilot.press("enter")
        await until(pilot, "Waiting")
        engine.emit(m.Progress("read", "niah"), m.Progress("prefill", "niah", 2048, 8192, "tokens", 55))
        await until(pilot, "55 s left")

    assert snap_compare(make_app(engine, first_run=True), terminal_size=size, run_before=reach)
