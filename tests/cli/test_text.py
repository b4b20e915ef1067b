"""`kvtui text`."""

import subprocess
import sys

import pytest

from kvtui.cli import run
from tests.documents import docx, git, needs_git, paragraph, write


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"a.docx": docx(paragraph("né")), "b.txt": "Код от сейфа 7391.".encode("cp1251"), "c.log": "x", "d": b"\0"}
    write(tmp_path / "notes", files)


def test_the_text_goes_to_stdout_and_the_rest_to_stderr_without_torch(notes):
    code = "import sys; from kvtui.cli import run; status = run(['text', 'notes', '--exclude', '*.log'])\n"
    code += "sys.exit(status or len({'torch', 'textual', 'transformers', 'numba'} & {*sys.modules}))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stdout.decode() == "=== a.docx ===\nné\n\n=== b.txt ===\nКод от сейфа 7391."
    assert done.stderr.decode().splitlines() == [
        "Read as cp1251: b.txt. If that is wrong, give --encoding.",
        "Skipped, excluded: c.log",
        "Skipped, binary, or text with NULs: d",
    ]


def test_the_encoding_can_be_given(notes, capsys):
    assert run(["text", "notes/b.txt", "--encoding", "Windows-1252"]) == 0
    assert capsys.readouterr() == ("Êîä îò ñåéôà 7391.", "Read as cp1252: b.txt.\n")


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ([], 2, "No text is named"),
        (["niah"], 2, "fit a model's tokens"),
        (["notes", "--encoding", "klingon"], 2, "no encoding 'klingon'"),
        (["notes", "--refresh"], 2, "no git URL"),
        (["caf\udce9"], 2, "not UTF-8"),
        (["notes/d"], 1, "is binary"),
    ],
)
def test_what_cannot_be_shown_is_refused_with_its_cause(notes, capsys, arguments, status, said):
    assert run(["text", *arguments]) == status
    out, error = capsys.readouterr()
    assert (out, said in error) == ("", True)


@needs_git
def test_refresh_fetches_a_clone_again(tmp_path, capsys):
    (repository := tmp_path / "repository").mkdir()
    git(repository, "init")
    shown = []
    for content, flags in (("old", []), ("new", []), ("newest", ["--refresh"])):
        write(repository, {"a": content})
        git(repository, "add", "a")
        git(repository, "commit", "-m", content)
        assert run(["text", f"file://{repository}", "--cache-dir", str(tmp_path / "cache"), *flags]) == 0
        shown.append(capsys.readouterr().out.removeprefix("=== a ===\n"))
    assert shown == ["old", "old", "newest"]
