"""Using an answer: the cursor on Markdown, copying, sources, the editor, and saved turns."""

import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.chat import markdown
from kvtui.errors import UsageError
from kvtui.messages.citations import Citation
from kvtui.ui import desktop
from kvtui.ui.remembered import Preferences
from kvtui.ui.widgets.entries import TranscriptEntry
from tests.ui.fake_engine import SMALL, FakeEngine, click_on, drive, screen_text, send, until

LONG = "\tprint('" + "a long line " * 9 + "')"
CODE = f"def f():\n{LONG}\n"
ANSWER = f"It is **7391** today.\n\n```python\n{CODE}```\n\nThen:\n\n```sh\nls  -l\n```"
PIECES = re.findall(r" ?\w+|\s+|[^\w\s]+", ANSWER)
CITED = [Citation("notes.md", 212, 0.74, "The vault's code is 7391."), Citation("book.pdf", 12, 0.1, "An old page")]


def answered(prompt="Code?", answer=ANSWER, sources=CITED):
    return m.Answered(prompt, answer, ["full"], 9, 0.3, 20.0, 1.0, "end", sources=sources)


def play(engine, turn="", **changes):
    engine.emit(m.AnswerStarted("Code?", turn=turn), engine.stream(PIECES), answered(**changes))


def place_of(app, text):
    return next((row.index(text), y) for y, row in enumerate(screen_text(app).splitlines()) if text in row)


def under_cursor(app):
    transcript = app.main.conversation.transcript
    return "".join(
        part.text for y in range(transcript.size.height) for part in transcript.render_line(y) if part.style.reverse
    )


def test_the_cursor_and_clicks_find_tokens_in_markdown_and_keys_copy_it_as_written():
    @drive(engine := FakeEngine())
    async def _(app, pilot):
        play(engine)
        await click_on(pilot, "7391 today", "Transcript")
        await until(pilot, f"Token {PIECES.index('7391') + 1} of")
        seen = [under_cursor(app)]
        for key in ("right", "right", "right", "right", "down"):
            await pilot.press(key)
            seen.append(under_cursor(app))
        assert seen == ["7391", "**", " today", ".", "↵↵", "():"]
        await pilot.press("ctrl+y")
        assert app.clipboard == ANSWER
        await pilot.press("f6")
        await until(pilot, "2  sh · 1 line")
        await pilot.press("2")
        await until(pilot, lambda: app.clipboard == "ls  -l\n")
        await click_on(pilot, "copy", "Transcript")
        assert app.clipboard == CODE
        await pilot.press("escape")
        await send(pilot, "/code 3")
        await until(pilot, lambda: any("no code block 3" in each.message for each in app._notifications))


def test_a_selection_is_copied_unwrapped_and_typing_then_goes_to_the_prompt():
    @drive(engine := FakeEngine(), SMALL)
    async def _(app, pilot):
        play(engine, sources=[])
        await until(pilot, "def f")
        (x, y), start = place_of(app, "')"), place_of(app, "def f")
        await pilot.mouse_down(offset=start)
        await pilot.hover(offset=(x, y))
        await pilot.mouse_up(offset=(79, y))  # on the frame, past the line's end
        await until(pilot, lambda: app.clipboard)
        assert (y - start[1], app.clipboard) == (2, CODE.rstrip())
        await pilot.press(*"xp")
        assert (app.main.prompt.text, app.main.inspector.peak, app.main.selections) == ("xp", False, {})
        await pilot.double_click(offset=place_of(app, "print"))
        await until(pilot, lambda: app.clipboard == "print")
        await pilot.press("x", "f3", "e", "x")  # on a token, a letter that the inspector lacks begins a prompt
        assert app.main.prompt.text == "xpxex" and not engine.commands(m.Examine)


def test_saved_turns_show_what_they_cited_and_a_branch_that_returns_has_its_tokens():
    first = m.ShownTurn("a", answered("Old?", "An *old* answer"), held=False)

    @drive(engine := FakeEngine())
    async def _(app, pilot):
        engine.emit(m.Branch("c", [first], "The text was updated."))
        await until(pilot, "from notes.md:212 74% · book.pdf p. 12 10%")
        assert all(text in screen_text(app) for text in ("An old answer", "An old page", "The text was updated."))
        assert "Try asking" not in screen_text(app)
        await click_on(pilot, "book.pdf", "Transcript")
        await until(pilot, "book.pdf p. 12 · source 2, 10%")
        await pilot.press("escape")
        play(engine, "b", sources=[replace(CITED[0], peak=engine.needle)])
        engine.emit(m.Branch("c", [first, m.ShownTurn("other", answered(answer="Another"), branch=(2, 2))]))
        await until(pilot, "‹ 2 of 2 ›")
        assert "7391 today" not in screen_text(app) and app.main.conversation.chosen_key == "other"
        engine.emit(m.Branch("c", [first, m.ShownTurn("b", answered(), branch=(1, 2))]))
        await click_on(pilot, "today", "Transcript")
        await pilot.press("x")
        assert engine.commands(m.Examine) == [m.Examine(1, PIECES.index(" today"))]
        await click_on(pilot, "notes.md:212 74%  ", "Transcript")
        await until(pilot, "▸ 212 │ The vault's code is 7391.")
        await pilot.press("escape")
        engine.emit(m.Closed())
        await click_on(pilot, "today", "Transcript")
        await until(pilot, "This answer was saved")


def test_a_frame_reads_only_the_end_of_the_running_answer(monkeypatch):
    turns = [m.ShownTurn(str(number), answered()) for number in range(50)]

    @drive(engine := FakeEngine(), SMALL)
    async def _(app, pilot):
        engine.emit(m.Branch("c", turns), m.AnswerStarted("More?"), engine.stream(["A paragraph.\n\n" * 200, "One"]))
        await until(pilot, "One")
        parsed, laid_out, rows = [], [], TranscriptEntry.rows
        monkeypatch.setattr("kvtui.ui.widgets.markdown.parse", lambda text: parsed.append(text) or markdown.parse(text))
        monkeypatch.setattr(TranscriptEntry, "rows", lambda entry, width: laid_out.append(entry) or rows(entry, width))
        engine.emit(engine.stream([" more"]))
        await until(pilot, "One more")
        assert (parsed, laid_out) == (["A paragraph.\n\nOne more"], [app.main.conversation.answer])


def test_a_long_conversation_is_laid_out_as_the_user_goes_back_and_no_turn_is_passed_over():
    turns = [m.ShownTurn(str(number), answered(f"Q{number}?", "Yes", [])) for number in range(20)]

    @drive(engine := FakeEngine(), SMALL)
    async def _(app, pilot):
        engine.emit(m.Branch("c", turns))
        await until(pilot, "Q19?")
        assert not any("Q5?" in row.text for row in app.main.conversation.transcript.rows)
        seen = []
        for _ in range(6):
            seen[:0] = [name for name in re.findall(r"Q\d+", screen_text(app)) if name not in seen]
            await pilot.press("pageup")
            await pilot.pause()
        assert seen == [f"Q{number}" for number in range(20)]
        engine.emit(m.Branch("c", turns[:-1]))
        await until(pilot, "Q18?")
        app.main.action_answer(-18)
        await until(pilot, "Q0?")


def test_the_conversation_has_70_columns_beside_every_pane_and_the_view_is_remembered(tmp_path):
    preferences = Preferences(tmp_path / "settings.json")

    @drive(FakeEngine(), preferences=preferences)
    async def _(app, pilot):
        await send(pilot, "Code?")
        await until(pilot, "Sources: whole answer")
        assert app.main.conversation.transcript.room >= 70
        assert all(text in screen_text(app) for text in ("940 MB", "● native+tailq", "␣7 50%", "head 0"))
        await pilot.press("ctrl+t")

    preferences.file.close()

    @drive(FakeEngine(), wait_for="Places read", preferences=Preferences(tmp_path / "settings.json"))
    async def _(app, pilot):
        assert app.main.view == "heads"


def test_a_source_with_an_odd_name_opens_in_the_editor_at_its_line(tmp_path, monkeypatch):
    name, log = "-c $(touch x); {line} 'é'.md", tmp_path / "arguments.json"
    (folder := tmp_path / "text").mkdir()
    (folder / name).write_text("text\n")
    (editor := tmp_path / "my editor.py").write_text(
        f"import json, sys; json.dump(sys.argv[1:], open({str(log)!r}, 'w'))"
    )
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", f"{sys.executable} -S '{editor}' --wait")
    sources = [Citation(name, 7, 0.8, "text"), Citation("../my editor.py", 1, 0.1, "outside"), CITED[1]]

    @drive(engine := FakeEngine(), dataset=str(folder))
    async def _(app, pilot):
        monkeypatch.setattr(app, "suspend", nullcontext)
        engine.emit(m.Branch("c", [m.ShownTurn("a", answered(sources=sources))]))
        await until(pilot, "outside")
        for number, error in (("2", "is not a file"), ("3", "converted"), ("4", "has 3 sources")):
            await send(pilot, f"/source {number}")
            await until(pilot, lambda error=error: any(error in each.message for each in app._notifications))
        assert not log.exists()
        await click_on(pilot, "'é'.md:7", "SourcesPane")
        await until(pilot, "F7 editor")
        await pilot.press("f7")
        await until(pilot, log.exists)
        assert json.loads(log.read_text()) == ["--wait", "+7", str(folder / name)]


def test_editors_get_the_line_in_their_own_way_and_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name if name in ("code", "/opt/my apps/subl") else None)
    path = Path("/a/b.py")
    for setting, command in (
        ("code -w", ["code", "-w", "--goto", "/a/b.py:3"]),
        ("/opt/my apps/subl", ["/opt/my apps/subl", "/a/b.py:3"]),
    ):
        monkeypatch.setenv("VISUAL", setting)
        assert desktop.editor_command(path, 3) == command
    monkeypatch.delenv("VISUAL")
    for setting, error in ((" ", "No editor is set"), ("vi 'x", "No closing quotation"), ("gone", "was not found")):
        monkeypatch.setenv("EDITOR", setting)
        with pytest.raises(UsageError, match=error):
            desktop.editor_command(path, 3)
