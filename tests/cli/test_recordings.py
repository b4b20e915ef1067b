import io
import json
import subprocess
import sys

import numpy as np
import pytest

from kvtui.cli import run
from kvtui.messages.step_arrays import unpack_indices
from kvtui.recording.reader import Recording
from tests.recorded import MadeUp
from tests.tiny import prose


class Typed(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def kvtui(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("KVTUI_CACHE", str(tmp_path / "cache"))

    def call(*arguments, stdin=b"", terminal=False):
        monkeypatch.setattr(sys, "stdin", (Typed if terminal else io.TextIOWrapper)(io.BytesIO(stdin)))
        monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
        return run([*map(str, arguments)]), *capsys.readouterr()

    return call


@pytest.fixture
def chat(kvtui, tiny, tmp_path):
    (text := tmp_path / "notes.txt").write_text(prose(700))
    common = "-m", tiny["llama"], "-d", text, "-g", 4, "--device", "cpu", "--json"
    return lambda *arguments: kvtui(*common, *arguments, stdin=b"One?\nTwo?\n")


@pytest.fixture
def recorded(tmp_path):
    return MadeUp().write(tmp_path / "run.kvrec")


def test_a_pipe_records_its_conversations_and_never_overwrites(chat, tmp_path):
    status, out, err = chat("-r", "full", "--record", path := tmp_path / "new" / "run.kvrec")
    assert status == 0 and f"Recording to {path}" in err
    answers = [json.loads(line)["answer"] for line in out.split("\n") if line]
    with Recording(path) as recording:
        assert [(turn.prompt, turn.conversation) for turn in recording.turns] == [("One?", 0), ("Two?", 1)]
        assert [turn.answered.answer.strip() for turn in recording.turns] == answers
        assert not recording.cut and not recording.has_indices and recording.reading(0).weights.max() > 0
        assert prose(700) in recording.text.excerpt(0, recording.text.length)
    before = path.read_bytes()
    status, _, err = chat("-r", "full", "--record", path)
    assert (status, path.read_bytes()) == (2, before) and "never overwrites" in err


@pytest.mark.parametrize("retriever", ["topk", "stream"])
def test_indices_are_recorded_into_the_caches_folder(chat, tmp_path, retriever):
    status, out, err = chat("-r", retriever, "--record-indices")
    (path,) = tmp_path.glob("cache/*/*/*/recordings/*.kvrec")
    assert status == 0 and str(path) in err and json.loads(out.split("\n")[0])["recording"] == str(path)
    with Recording(path) as recording:
        picks = unpack_indices(recording.step(1), len(recording.ready.layers), recording.ready.heads)
        assert picks.positions.shape[-1] == 128 and np.isfinite(picks.queries).all()


def test_export_takes_the_format_from_the_flag_or_the_name(kvtui, recorded, tmp_path):
    assert kvtui("export", recorded, "--to", "json", "-o", tmp_path / "a.txt")[0] == 0
    assert len(json.loads((tmp_path / "a.txt").read_text())["turns"]) == 2
    assert kvtui("export", recorded, "-o", tmp_path / "a.md")[0] == 0
    assert (tmp_path / "a.md").read_text().startswith("# kvtui")
    status, out, err = kvtui("export", recorded)
    assert (status, out) == (0, "") and f"{tmp_path / 'run.html'}" in err and "passages of your text" in err
    assert kvtui("export", recorded, "-o", tmp_path / "a.pdf")[0] == 2


def test_export_overwrites_only_when_told_to(kvtui, recorded, tmp_path):
    (path := tmp_path / "a.md").write_text("mine")
    status, _, err = kvtui("export", recorded, "-o", path, stdin=b"y\n")
    assert status == 1 and "--force" in err
    assert kvtui("export", recorded, "-o", path, stdin=b"\n", terminal=True)[0] == 1
    assert path.read_text() == "mine"
    for options, typed in (((), b"y\n"), (("--force",), b"")):
        path.write_text("mine")
        assert kvtui("export", recorded, "-o", path, *options, stdin=typed, terminal=bool(typed))[0] == 0
        assert "7391" in path.read_text()


def test_a_cut_is_told_and_a_foreign_file_refused(kvtui, recorded, tmp_path):
    assert "needs a terminal" in kvtui("replay", recorded)[2]
    recorded.write_bytes(recorded.read_bytes()[:-700])
    status, _, err = kvtui("export", recorded, "--to", "csv")
    assert status == 0 and "run.kvrec was cut short" in err
    for command in ("export", "replay"):
        status, _, err = kvtui(command, tmp_path / "run.csv")
        assert status == 1 and "run.csv is not a kvtui recording" in err


def test_replay_and_export_import_no_torch(recorded):
    script = """
import sys
from kvtui.cli import recordings, run
from kvtui.ui.replay import ReplayApp

async def look(pilot):
    await pilot.pause(0.2)
    print("drawn:", "2,048" in pilot.app.export_screenshot(), file=sys.__stdout__)
    pilot.app.exit()

start, recordings.is_interactive = ReplayApp.run, lambda: True
ReplayApp.run = lambda app: start(app, headless=True, size=(120, 40), auto_pilot=look)
assert run(["replay", sys.argv[1]]) == run(["export", sys.argv[1]]) == 0
assert not {"torch", "transformers", "numba"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, recorded], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, "drawn: True"), done.stderr
