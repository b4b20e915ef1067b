import asyncio
import json
import threading
from xml.etree import ElementTree

import pytest

from kvtui import messages as m
from kvtui.recording.reader import Recording
from kvtui.recording.run import RunRecorder
from kvtui.ui.app import KvtuiApp
from kvtui.ui.screens import export as dialog
from kvtui.ui.screens.dialog import Offer
from kvtui.ui.screens.export import ExportScreen
from kvtui.units import printable
from tests.recorded import ODD, MadeUp, odd
from tests.ui.fake_engine import screen_text, until


class Played:
    """An engine that has been through a made-up run, with a spool and no --record."""

    def __init__(self, events, recorder):
        self.events, self.recorder = events, recorder

    def start(self, listener):
        for event in self.events:
            self.recorder.before(listener)(event)

    def send(self, command):
        pass

    def stop(self):
        pass


@pytest.fixture
def exporting(tmp_path, monkeypatch):
    """Runs a scenario once Ctrl+S has opened the dialog, in an empty working folder."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)

    def drive(run):
        settings = m.Settings(cache_dir=str(tmp_path / "cache"))
        recorder = RunRecorder(settings, always=True)
        app = KvtuiApp(Played(run.events() if run else [], recorder), settings, first_run=False, recorder=recorder)

        async def play(scenario):
            async with app.run_test(size=(80, 24)) as pilot:
                await until(pilot, lambda: run is None or ("tok/s" in screen_text(app) and app.link.status))
                await pilot.press("ctrl+s")
                await until(pilot, lambda: isinstance(app.screen, ExportScreen) and "Export" in screen_text(app))
                await scenario(app, pilot, folder)
            recorder.close()

        return lambda scenario: asyncio.run(play(scenario))

    return drive


async def save_as(app, pilot, name):
    app.screen.file.fill(name)
    await pilot.pause()
    await pilot.press("enter")


def test_ctrl_s_warns_and_exports_the_conversation_though_nothing_was_to_be_recorded(exporting):
    @exporting(MadeUp())
    async def _(app, pilot, folder):
        assert "holds passages of your text" in screen_text(app)
        await pilot.press("right", "right", "enter")
        await until(pilot, lambda: not isinstance(app.screen, ExportScreen))
        (path,) = folder.glob("kvtui-*.json")
        (turn,) = json.loads(path.read_text())["turns"]
        assert (turn["conversation"], turn["answer"], turn["sources"][0]["line"]) == (1, "The code is 7391.", 21)

        await pilot.press("ctrl+s")
        await save_as(app, pilot, "all.kvrec")
        await until(pilot, lambda: not isinstance(app.screen, ExportScreen))
        with Recording(folder / "all.kvrec") as recording:
            assert (len(recording), recording.cut) == (12, False)


def test_an_existing_file_is_overwritten_only_on_a_deliberate_yes(exporting):
    @exporting(MadeUp())
    async def _(app, pilot, folder):
        (path := folder / "[b]a.md").write_text("mine")
        await save_as(app, pilot, path.name)
        await until(pilot, lambda: isinstance(app.screen, Offer) and app.focused)
        await pilot.press("enter")
        await until(pilot, lambda: isinstance(app.screen, ExportScreen))
        assert app.screen.share is None and path.read_text() == "mine"
        await pilot.press("enter")
        await until(pilot, lambda: isinstance(app.screen, Offer) and app.focused)
        await pilot.press("shift+tab", "enter")
        await until(pilot, lambda: "7391" in path.read_text())


def test_the_svg_shows_the_screen_as_text_and_fetches_nothing(exporting):
    @exporting(odd())
    async def _(app, pilot, folder):
        await save_as(app, pilot, "screen.svg")
        await until(pilot, (folder / "screen.svg").exists)
        root = ElementTree.parse(folder / "screen.svg").getroot()
        text = "".join(root.itertext())
        assert printable("".join(ODD[:4])) in text and "passages" not in text and "https:" not in text
        assert not any(element.tag.endswith("script") for element in root.iter())


def test_the_screen_stays_alive_while_writing_and_escape_cancels(exporting, monkeypatch):
    export, started = dialog.export, threading.Event()

    def endless(*arguments):
        def progress(share):
            started.set()
            while not threading.Event().wait(0.01):
                arguments[-1](0.5)

        export(*arguments[:-1], progress)

    monkeypatch.setattr(dialog, "export", endless)

    @exporting(MadeUp())
    async def _(app, pilot, folder):
        await pilot.press("enter")
        await until(pilot, lambda: started.is_set() and "Writing: 50%" in screen_text(app))
        writer = app.screen.writer
        await pilot.press("escape")
        await until(pilot, lambda: not writer.is_alive())
        assert not list(folder.iterdir())


def test_failures_are_shown_in_the_dialog(exporting):
    @exporting(None)
    async def _(app, pilot, folder):
        for name, words in (("a.html", "Nothing is recorded"), ("", "has no name")):
            await save_as(app, pilot, name)
            await until(pilot, lambda words=words: words in screen_text(app))
        assert not list(folder.iterdir())


def test_an_export_of_a_recording_that_stopped_says_so_and_is_marked_cut(exporting):
    @exporting(MadeUp())
    async def _(app, pilot, folder):
        await pilot.press("escape")
        app.recorder.failure = "Recording stopped."
        await pilot.press("ctrl+s")
        await until(pilot, "will lack the conversation's end")
        await save_as(app, pilot, "part.json")
        await until(pilot, lambda: not isinstance(app.screen, ExportScreen))
        assert json.loads((folder / "part.json").read_text())["cut"] is True
