"""The real command with closed, broken and full streams, in the C locale, and with bytes that are not UTF-8."""

import json
import os
import subprocess
import sys

import pytest

from kvtui.cli import run
from kvtui.cli.console import print_json

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses bash, /dev/full and Linux's file names")

# A session that echoes each prompt stands in for the model, so that a start takes no torch.
SCRIPT = """
import contextlib, sys, types
from unittest.mock import MagicMock
from kvtui import messages as m
from kvtui.cli import main
from kvtui.messages.calls import Opened

def ask(prompt, job):
    job.emit(m.AnswerStarted(prompt))
    job.notice("asked")
    job.emit(m.Tokens([m.Step(0, prompt, "full")], None))
    job.emit(answered := m.Answered(prompt, prompt, ["full"], 1, None, None, 1, "end"))
    return answered

def open_text(settings, job, strict):
    with open(settings.dataset, encoding="utf-8") as file:
        job.notice(settings.dataset.encode().hex() + " " + file.read())

session = MagicMock(ask=ask, open=open_text, describe=lambda kind: Opened(kind, "", False, "", "f", 1, 1, ""))
sys.modules["torch"] = types.SimpleNamespace(inference_mode=contextlib.nullcontext)
sys.modules["kvtui.model.loading.head_start"] = MagicMock()
sys.modules["kvtui.session.session"] = types.SimpleNamespace(Session=lambda: session)
main()
"""
CANNOT = "kvtui: Cannot write to standard output: {}. Send it to a terminal, a pipe or a file with room."


@pytest.fixture
def shell(tmp_path):
    """Runs a line of bash. Descriptor $gone is a pipe whose reader has left."""
    (tmp_path / "command.py").write_text(SCRIPT)
    (tmp_path / "café.txt").write_text("text")
    (tmp_path / "q").write_text("One?\nDeux, é?\n", encoding="utf-8")
    reader, gone = os.pipe()
    os.close(reader)

    def call(line):
        define = f'gone={gone}; kvtui() {{ "{sys.executable}" command.py -d café.txt "$@"; }}; '
        done = subprocess.run(
            ["bash", "-c", define + line], cwd=tmp_path, pass_fds=[gone], capture_output=True, text=True, timeout=120
        )
        return done.returncode, done.stdout, done.stderr.splitlines()

    yield call
    os.close(gone)


@pytest.mark.parametrize("stderr", ["2>&$gone", "2>&-", "2>/dev/full"])
def test_a_lost_stderr_costs_no_answer(shell, stderr):
    assert shell(f"kvtui < q {stderr}") == (0, "One?\nDeux, é?\n", [])


def test_a_lost_stderr_keeps_the_status_of_a_failure(shell):
    assert shell("kvtui --bogus 2>&$gone") == (2, "", [])


def test_endless_questions_end_when_the_reader_of_the_answers_leaves(shell):
    status, _, err = shell("yes | kvtui >&$gone")
    assert (status, err[-2:]) == (0, ["1 tokens of context, 1 of them prefilled now, in f", "asked"])


@pytest.mark.parametrize(
    ("line", "cause"), [("< q >&-", "it is closed"), ("--help >/dev/full", "No space left on device")]
)
def test_results_that_cannot_be_written_are_a_failure(shell, line, cause):
    status, _, err = shell(f"kvtui {line}")
    assert (status, err[-1]) == (1, CANNOT.format(cause))


def test_a_closed_stdin_is_empty(shell):
    status, out, err = shell("kvtui <&-")
    assert (status, out, err[-1]) == (0, "", "1 tokens of context, 1 of them prefilled now, in f")


def test_the_c_locale_reads_paths_and_writes_answers_as_utf8(shell):
    status, out, err = shell("LC_ALL=C PYTHONUTF8=0 kvtui < q")
    assert (status, out, err[1]) == (0, "One?\nDeux, é?\n", "636166c3a92e747874 text")


@pytest.mark.parametrize("flag", ["--system", "-d", "-m", "--cache-dir", "--tailm-dir", "--device", "--url"])
def test_an_argument_that_is_not_utf8_is_wrong_usage(flag, capsys):
    assert run([flag, os.fsdecode(b"caf\xe9"), *["-r", "qdrant"] * (flag == "--url")]) == 2
    assert "is not UTF-8" in capsys.readouterr().err


def test_a_file_name_that_is_not_utf8_survives_json(capsys):
    print_json({"recording": os.fsdecode(b"caf\xe9.kvrec")})
    assert os.fsencode(json.loads(capsys.readouterr().out)["recording"]) == b"caf\xe9.kvrec"


def test_a_working_folder_that_is_not_utf8_is_named(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    monkeypatch.chdir(folder)
    assert run(["eval", "-d", "a.txt"]) == 2
    expected = f"kvtui: The path of -d, {tmp_path}/caf\\xe9/a.txt, is not UTF-8. Rename it, or choose another.\n"
    assert capsys.readouterr().err == expected
