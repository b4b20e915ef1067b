import ast
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import kvtui
from kvtui import messages as m
from kvtui.errors import Action, UsageError
from kvtui.ui.actions import ACTIONS, Invocation, key_label, parse, with_hint
from tests.ui.fake_engine import FakeEngine, drive, screen_text, send, until


def test_the_window_needs_no_heavy_import():
    code = "import sys, kvtui.ui.app; print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("What is 1/2?", "What is 1/2?"),
        ("//usr/bin holds what?", "/usr/bin holds what?"),
        ("/TopK+tailm", Invocation("retriever", "topk+tailm")),
        ("/exit", Invocation("quit")),
        ("/clear", Invocation("new")),
        ("/Save", Invocation("export")),
        ("/model org/name", Invocation("model", "org/name")),
        ("/system Be brief.\nAlways.", Invocation("system", "Be brief.\nAlways.")),
    ],
)
def test_what_is_typed_is_a_prompt_or_a_command(typed, meant):
    assert parse(typed) == meant


@pytest.mark.parametrize("typed", ["/usr/bin holds what?", "/new ideas please", "/what is this", "/"])
def test_a_prompt_mistaken_for_a_command_is_told_the_way_out(typed):
    with pytest.raises(UsageError, match="begin it with //"):
        parse(typed)


def test_every_action_runs_and_is_in_the_help_the_palette_and_the_manual():
    manual = (Path(__file__).parents[2] / "docs/app.md").read_text()

    @drive(FakeEngine())
    async def _(app, pilot):
        palette = [command.title for command in app.get_system_commands(app.screen)]
        await pilot.press("f1")
        listed = "".join(str(part.content) for part in app.screen.query("Static"))  # it scrolls
        for action in ACTIONS.values():
            assert hasattr(app, f"do_{action.name.replace('-', '_')}")
            assert action.title in palette
            for text in (listed, manual):
                assert action.usage in text
                assert key_label(action.key) in text


def test_the_palette_runs_an_action():
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        await pilot.press("ctrl+p", *"think")
        await until(pilot, lambda: "Turn reasoning" in screen_text(app) and "Score the" not in screen_text(app))
        await pilot.press("enter")
        await until(pilot, lambda: engine.settings.thinking)


def test_slash_commands_complete_and_configure():
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        await pilot.press("/", "t", "o")
        await until(pilot, "/topk+tailm")
        await pilot.press("down", "tab", "enter")
        await send(pilot, "/n 64")
        await send(pilot, "/tailm-check")
        await send(pilot, "/ef 256")
        await until(pilot, "ef applies to graph search")
        assert engine.settings == m.Settings(
            retriever="topk", n_retrieved=64, n_given=True, tailm_check=True, hnsw_ef=256
        )
        for typed, error in (
            ("/annoy", "no retriever 'annoy'"),
            ("/ef 0", "ef is 0"),
            ("/n 0", "n is 0"),
            ("/n many", "not a number"),
        ):
            await send(pilot, typed)
            await until(pilot, error)


def test_ctrl_r_skips_what_cannot_run_and_quick_presses_add_up():
    engine = FakeEngine(hold=(m.Ask, m.Configure), tails=())

    @drive(engine)
    async def _(app, pilot):
        await send(pilot, "Code?")
        await pilot.press(*["ctrl+r"] * 5)
        asked = [sent.settings.retriever for sent in engine.commands(m.Configure)]
        assert asked == ["native", "topk", "full", "stream", "window"]
        assert engine.stops == 0


def test_enter_on_a_retriever_that_cannot_run_offers_the_fix():
    @drive(FakeEngine(tails=()))
    async def _(app, pilot):
        app.query_one("RetrieverPane").focus()
        await until(pilot, "not built")
        await pilot.press("down", "enter")
        await until(pilot, "cache. Press F4 to open the tailM screen.")
        await pilot.press("enter")
        await until(pilot, "Fit and gate")


def test_a_hint_names_the_key_that_is_bound(monkeypatch):
    assert [with_hint("No.", action) for action in get_args(Action)] == [
        "No.",
        "No. Press Ctrl+O to prefill a text, or Ctrl+L to open a saved one.",
        "No. Press F10 to see them.",
        "No. Press Ctrl+N to start anew.",
        "No. Press F4 to open the tailM screen.",
        "No. Press F2 to open the settings.",
        "No. Press Ctrl+R to change the retriever.",
        "No. Use /trim to go on without the oldest turns, or Ctrl+N to start anew.",
        "No. Press F12 to bring back what was undone.",
        "No. Press F5 to read the text again and go on.",
    ]
    monkeypatch.setitem(ACTIONS, "tailm", ACTIONS["tailm"]._replace(key="f6"))
    assert with_hint("No.", "build_tail") == "No. Press F6 to open the tailM screen."


def test_a_notice_gets_its_hint_on_screen():
    @drive(engine := FakeEngine())
    async def _(app, pilot):
        engine.emit(m.Notice("Full.", True, "new_conversation"))
        await until(pilot, "! Full. Press Ctrl+N to start anew.")


def test_no_message_outside_the_app_names_a_key():
    package, named = Path(kvtui.__file__).parent, []
    for path in set(package.rglob("*.py")) - set(package.glob("ui/**/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        # Ctrl+C and Ctrl+D are the terminal's own, and F1 is SQuAD's score.
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        named += [(path.name, text) for text in texts if re.search(r"Ctrl\+[^CD]|\bF[2-9]\b|\bEsc\b|\bPress ", text)]
    assert named == []


def test_esc_closes_every_screen():
    @drive(FakeEngine())
    async def _(app, pilot):
        for key in ("f1", "f2", "f4", "f8", "ctrl+o", "ctrl+p"):
            await pilot.press(key)
            assert app.screen is not app.main
            await pilot.press("escape")
            await until(pilot, lambda: app.screen is app.main)


@pytest.mark.parametrize("key", ["f2", "f8"])
def test_ctrl_q_quits_from_a_dialog_and_from_a_job(key):
    engine = FakeEngine(hold=(m.Compare,))

    @drive(engine)
    async def _(app, pilot):
        await pilot.press(key, "ctrl+q")
        assert (app.return_code, engine.stops) == (0, 1)


def test_commands_set_the_sampling_and_refuse_what_is_out_of_range():
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        for typed, said in (("/top-k 40", "no effect while"), ("/top-p 3", "top-p is 3"), ("/seed x", "whole number")):
            await send(pilot, typed)
            await until(pilot, said)
        for typed in ("/temperature 0.7", "/repeat-penalty 1.1", "/seed 5"):
            await send(pilot, typed)
        wanted = m.Sampling(temperature=0.7, top_k=40, repeat_penalty=1.1, seed=5)
        await until(pilot, lambda: engine.settings.sampling == wanted)
        await send(pilot, "/seed random")
        await until(pilot, lambda: engine.settings.seed is None)


def test_continue_asks_to_go_on_with_the_last_answer():
    engine = FakeEngine()

    @drive(engine, dataset="/home/notes\n/src/parser.py")
    async def _(app, pilot):
        assert "notes, parser.py" in screen_text(app).splitlines()[0]
        await send(pilot, "Why?")
        await until(pilot, lambda: app.link.asked and not app.link.answering)
        wanted = m.Ask("Why?", app.link.asked[-1].id, continues=True)
        await send(pilot, "/continue")
        await until(pilot, lambda: engine.commands(m.Ask)[-1] == wanted)
