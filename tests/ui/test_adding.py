"""Starting a chat without a text, and adding files and pastes to one."""

from pathlib import Path

import pytest
from textual import events

from kvtui import messages as m
from kvtui.corpus.tokens import text_digest
from kvtui.ui.widgets.prompt import LONG_PASTE
from tests.ui.fake_engine import SMALL, FakeEngine, click_on, drive, screen_text, send, until


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("src").mkdir()
    Path("src/my notes.md").write_text("one")


@pytest.mark.parametrize("dataset", ["niah", "none"])
def test_a_first_run_reaches_a_chat_without_a_text_and_follows_no_prefill(dataset):
    engine = FakeEngine(hold=(m.Open,))

    @drive(engine, SMALL, wait_for="kvtui", first_run=True, dataset=dataset)
    async def _(app, pilot):
        if dataset != "none":
            await click_on(pilot, "Chat with no text")
        await until(pilot, lambda: engine.held and app.screen is app.main)
        assert [each.settings.dataset for each in engine.commands(m.Open)] == ["none"]


def test_paths_complete_and_are_sent_with_the_question_or_alone():
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        await pilot.press(*"me@s @s", "tab", "m", "enter")
        assert app.main.prompt.text == 'me@s @"src/my notes.md" '
        await pilot.press("enter")
        await until(pilot, lambda: engine.commands(m.Ask) and not app.link.jobs)
        await pilot.press(*"/add s", "tab", "enter")
        await until(pilot, lambda: engine.commands(m.Add))
        assert [each.paths for each in engine.commands(m.Ask)[0].add] == [str(Path("src/my notes.md").resolve())]
        assert engine.commands(m.Add)[0].files.paths == str(Path("src").resolve())


def test_a_long_paste_is_sent_as_a_file_and_its_at_signs_name_nothing():
    engine, text = FakeEngine(), "@src " + "x" * LONG_PASTE

    @drive(engine)
    async def _(app, pilot):
        await pilot.press(*"See")
        app.post_message(events.Paste(text))
        await until(pilot, "See @paste-1")
        await pilot.press("enter")
        await until(pilot, lambda: engine.commands(m.Ask))
        assert engine.commands(m.Ask) == [m.Ask("See @paste-1", add=(m.ToAdd(mention="@paste-1", paste=text),))]


def test_an_added_file_is_named_and_watched_until_the_conversation_ends():
    engine, path = FakeEngine(), Path("src/my notes.md").resolve()
    source = m.AddedSource(m.ToAdd(str(path)), [m.FileSpan(path.name, 0, 3, text_digest("one"))], {"x.md": str(path)})

    @drive(engine)
    async def _(app, pilot):
        path.write_text("two")
        engine.emit(m.Branch("one", [], added=[source]))
        await until(pilot, "files changed: F5")
        assert "+ x.md" in screen_text(app)
        await send(pilot, "/new")
        await until(pilot, lambda: "files changed" not in screen_text(app) and "x.md" not in screen_text(app))
