"""Saved conversations, branches and going on over another cache, as the user meets them."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.chat.history import ConversationStore
from kvtui.errors import KvtuiError
from kvtui.kv import manifest
from kvtui.recording.export import export
from kvtui.recording.reader import Recording
from kvtui.recording.run import RunRecorder
from kvtui.ui.remembered import History, Preferences
from kvtui.ui.screens import main
from kvtui.ui.switching import blind_spot
from tests.chat.said import PLACE, say
from tests.ui.fake_engine import SMALL, FakeEngine, drive, screen_text, send, until, write_caches


@pytest.fixture
def engine(tmp_path):
    engine = FakeEngine(layers=2, heads=2, tokens=640)
    with closing(ConversationStore(tmp_path / "saved")) as engine.store:
        yield engine


def test_the_last_conversation_is_readable_before_the_engine_answers_and_the_list_finds_the_others(engine):
    store = engine.store
    ferry, last = (
        say(store, "When is the [b]ferry[/b]?", "At 21:40."),
        say(store, "Where is the key?", "Under the mat."),
    )
    engine.hold = (m.Machine, m.Resume, m.Open)

    @drive(engine, SMALL, "Under the mat.", restored=last.branch(last.head))
    async def _(app, pilot):
        await until(pilot, lambda: len(engine.held) == 2)
        assert engine.held[0] == m.Resume(last.id)
        engine.hold = ()
        engine.release(), engine.release()
        await pilot.press("ctrl+f")
        await until(pilot, "2 conversations")
        rows = [" ".join(row.split()) for row in screen_text(app).splitlines()[4:6]]
        assert rows == [
            "│ Where is the key? notes.md 1 just now ● open │",
            "│ When is the [b]ferry[/b]? notes.md 1 just now │",
        ]
        await pilot.press("ctrl+d", "left", "enter")
        await until(pilot, "1 conversation ")
        assert engine.commands(m.NewConversation)
        await pilot.press("ctrl+r", "B", "enter")
        await until(pilot, lambda: [each.title for each in app.screen.found] == ["B"])
        await pilot.press("2", "1", "enter")
        await until(pilot, lambda: app.screen is app.main and "At 21:40." in screen_text(app))
        assert engine.sent[-2:] == [m.Resume(ferry.id), m.Open(m.Settings(dataset=PLACE.origin.dataset))]


@pytest.mark.parametrize("record", [False, True])
def test_a_deleted_conversation_is_in_no_export_and_no_prompt_history(engine, tmp_path, record):
    settings = m.Settings(cache_dir=str(tmp_path), record=str(tmp_path / "run.kvrec") if record else None)
    engine.recorder, history = RunRecorder(settings, always=True), History(tmp_path / "history.json")
    engine.shape, secret = (2, 4), say(engine.store, "/xyzzy one", "It is plugh.")

    @drive(engine, SMALL, "plugh", restored=secret.branch(secret.head), history=history)
    async def _(app, pilot):
        await until(pilot, lambda: app.link.status and not app.link.jobs)
        engine.hold = (m.Ask,)
        for typed, prompt in (("//xyzzy one", "/xyzzy one"), ("And xyzzy?", "And xyzzy?")):
            await send(pilot, typed)
            await until(pilot, lambda: engine.held)
            started = m.AnswerStarted(prompt, turn=say(engine.store, prompt, tree=secret).head, conversation=secret.id)
            engine.emit(started, engine.stream(["plugh"]), engine.answered(prompt), m.Done(engine.held.pop()))
            await until(pilot, lambda: not app.link.jobs)
        engine.hold = ()
        await pilot.press("ctrl+f")
        await until(pilot, "1 conversation ")
        await pilot.press("ctrl+d", "left", "enter")
        await until(pilot, "Deleted the conversation")
        assert "xyzzy" not in screen_text(app)
        await pilot.press("escape")
        await send(pilot, "Another?")
        await until(pilot, "7391")
        assert app.main.prompt.sent == ["Another?"]

    with Recording(engine.recorder.path, live=True) as recording:
        for to in ("kvrec", "html", "md", "json", "csv"):
            export(recording, to, tmp_path / f"out.{to}", False, False)
            assert not re.search(b"xyzzy|plugh", (tmp_path / f"out.{to}").read_bytes())
    with Recording(tmp_path / "out.kvrec") as exported:
        assert [turn.prompt for turn in exported.turns] == ["Another?"]
        assert not re.search("xyzzy|plugh", repr(exported.events))
    assert engine.recorder.step(2).text == exported.bare_step(0).text
    with pytest.raises(KvtuiError, match="deleted"):
        engine.recorder.step(1)
    engine.recorder.close()
    history.file.close()
    assert json.loads(history.file.path.read_text())["prompts"] == ["Another?"]


def test_a_damaged_conversation_is_listed_by_its_id_and_can_be_deleted(engine):
    say(engine.store, "Where is the key?")
    bad = say(engine.store, "When?")
    engine.store.last()
    with closing(sqlite3.connect(engine.store.path)) as db, db:
        db.execute("UPDATE conversations SET place = '{' WHERE id = ?", (bad.id,))

    @drive(engine, SMALL)
    async def _(app, pilot):
        await pilot.press("ctrl+f")
        await until(pilot, "2 conversations")
        assert bad.id in screen_text(app) and "Where is the key?" in screen_text(app)
        await pilot.press("enter", "ctrl+d", "left", "enter")
        await until(pilot, "1 conversation ")
        assert not engine.commands(m.Resume)


def test_a_conversation_that_is_chosen_while_the_engine_starts_is_shown_at_once(engine):
    say(engine.store, "When is the ferry?", "At 21:40.")
    last = say(engine.store, "Where is the key?", "Under the mat.")
    engine.hold = (m.Machine, m.Resume, m.Open)

    @drive(engine, SMALL, "Under the mat.", restored=last.branch(last.head))
    async def _(app, pilot):
        await pilot.press("ctrl+f", "2", "1", "enter")
        await until(pilot, lambda: app.screen is app.main and "At 21:40." in screen_text(app))
        assert "Under the mat." not in screen_text(app)


def test_keys_answer_again_edit_undo_and_flip(engine):
    @drive(engine, SMALL)
    async def _(app, pilot):
        for typed in ("One?", "//two?", "/regenerate Full"):
            await send(pilot, typed)
        await until(pilot, lambda: len(app.link.asked) == 3)
        assert engine.sent[-1] == m.Ask("/two?", "turn2", "full")
        await pilot.press("x", "home", "ctrl+e", "y")
        assert app.main.prompt.text == "xy"
        await pilot.press("ctrl+u", "ctrl+e")
        assert app.main.prompt.text == "//two?"
        await pilot.press("escape")
        assert app.main.prompt.text == ""
        await pilot.press(*["ctrl+e"] * 3, "!")
        await until(pilot, "Editing question 1 of 3")
        await pilot.press("enter", "f12")
        await send(pilot, "/undo")
        await until(pilot, lambda: engine.commands(m.Undo))
        assert engine.sent[-3:] == [m.Ask("One?!", "turn1"), m.Flip(), m.Undo("turn4")]


def test_an_answer_that_comes_again_unchanged_is_explained_and_a_flip_names_its_branch(engine):
    @drive(engine, SMALL)
    async def _(app, pilot):
        await send(pilot, "One?")
        await send(pilot, "/regenerate full")
        await until(pilot, lambda: len(app.link.asked) == 2 and not app.link.jobs)
        assert "same as before" not in screen_text(app)
        await pilot.press("ctrl+g")
        await until(pilot, "The answer is the same as before")
        engine.hold = (m.Flip,)
        await pilot.press("f12")
        turns = [m.ShownTurn(turn, engine.answered("One?"), False, (2, 3)) for turn in ("turn1", "other", "after")]
        engine.emit(m.Branch("new", turns))
        engine.release()
        await until(pilot, lambda: [each.message for each in app._notifications] == ["Question 2: branch 2 of 3"])


def test_a_full_window_offers_to_drop_the_oldest_turns_and_then_asks(engine):
    engine.window, engine.fail[m.Ask] = m.Usage(1900, 2000), KvtuiError("No room.", action="trim")

    @drive(engine, SMALL, "window 95% full")
    async def _(app, pilot):
        await send(pilot, "One?")
        await until(pilot, "Go on without the oldest turns")
        await pilot.press("escape")
        await until(pilot, lambda: app.main.prompt.text == "One?")
        await pilot.press("enter")
        await until(pilot, "Go on without the oldest turns")
        engine.fail.clear()
        await pilot.press("enter")
        await until(pilot, "7391")
        assert engine.sent[-2:] == [m.Trim(question="One?"), m.Ask("One?")]


def test_one_key_updates_the_text_and_the_earlier_cache_is_told_apart_and_offered_for_deletion(engine, tmp_path):
    older = write_caches(tmp_path)[0]
    newer = shutil.copytree(older, older.with_name("f" * 16))
    manifest.write_manifest(newer, manifest.read_manifest(older))
    settings = m.Settings(cache_dir=str(tmp_path))

    @drive(engine, SMALL, cache_dir=str(tmp_path), saved=str(newer))
    async def _(app, pilot):
        await pilot.press("ctrl+l")
        await until(pilot, "ffffff niah")
        assert "superseded" in next(row for row in screen_text(app).splitlines() if "000000 niah" in row)
        engine.supersedes = str(older)
        await pilot.press("escape", "f5")
        await until(pilot, "The earlier cache of niah")
        await send(pilot, "One?")  # the offer takes no keys
        assert engine.sent[-2:] == [m.Open(settings, build=True, update=True), m.Ask("One?")]
        await pilot.press("ctrl+l")
        await until(pilot, "ffffff niah")
        await pilot.press("d")
        await until(pilot, "A newer cache has this text")
        await pilot.press("left", "enter")
        await until(pilot, "Deleted the cache")
        assert (older.exists(), newer.exists()) == (False, True)
        await pilot.press("escape")
        await send(pilot, "/model other/model")
        await until(pilot, lambda: engine.sent[-1] == m.Open(replace(settings, model="other/model")))


def test_a_restored_retriever_that_ignores_the_text_is_warned_of_and_a_long_wait_is_named(
    engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(main, "LONG_WAIT_S", 0)
    (tmp_path / "settings.json").write_text(json.dumps({"version": 1, "retriever": "window"}))
    preferences = Preferences(tmp_path / "settings.json")
    restored, engine.hold = preferences.applied_to(m.Settings(), ()), (m.Ask, m.Configure)

    @drive(
        engine, SMALL, "The retriever is window, as you left it", preferences=preferences, retriever=restored.retriever
    )
    async def _(app, pilot):
        await send(pilot, "One?")
        engine.emit(m.AnswerStarted("One?"), engine.stream(["The"]))
        await send(pilot, "/full")
        await until(pilot, "Switching to full")
        engine.run(engine.held.pop())
        await until(pilot, "Computing the next token with full")
        engine.emit(m.Progress("open", "Preparing the kernels"))
        await until(pilot, "Preparing the kernels")


def test_only_a_retriever_that_drops_most_keys_has_a_blind_spot():
    specs = ("window", "topk", "native", "native+tailq", "topk+tailm", "full", "stream+q8")
    assert [spec for spec in specs if blind_spot(m.Settings(retriever=spec), 10_000)] == ["window", "topk", "native"]
    assert not blind_spot(m.Settings(retriever="window"), 200)
