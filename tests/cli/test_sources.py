"""What -d and stdin may be, through the command line."""

import io
import subprocess
import sys

import pytest

from kvtui.cli import pipe, run
from kvtui.cli.console import Reporter
from kvtui.session.session import Session
from tests.documents import write


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """The settings that a pipe is started with."""
    found = []
    monkeypatch.chdir(tmp_path)
    write(tmp_path, dict.fromkeys(["a", "a b", "c,d", "e.md", '["1"]', "--json"], "text"))
    monkeypatch.setattr(pipe, "run_pipe", lambda settings, *_: found.append(settings))
    return found


@pytest.mark.parametrize(
    ("arguments", "dataset"),
    [
        (["-d", "a b", "c,d", "-r", "full"], "a b\nc,d"),
        (["-d", "a", "--dataset", "*.md"], "a\n*.md"),
        (["-d", '["1"]'], '["1"]'),
        (["--dataset=--json"], "--json"),
    ],
)
def test_d_takes_several_sources_as_they_are(asked, arguments, dataset):
    assert run(arguments) == 0
    assert (asked[0].dataset, asked[0].trust_remote_code) == (dataset, False)


def test_the_encoding_and_the_excluded_files_are_named_in_one_way(asked):
    assert run(["-d", ".", "--exclude", "e.md", "--exclude", "[ab]", "--encoding", "Windows-1251"]) == 0
    assert (asked[0].encoding, asked[0].exclude) == ("cp1251", ("[ab]", "e.md"))
    assert (run(["--exclude", "a"]), run(["-d", "a", "--refresh"])) == (2, 2)


@pytest.mark.parametrize("arguments", [["-d"], ["-d", "a", ""], ["-d", "https://me:secret@example.invalid/a"]])
def test_a_wrong_source_is_wrong_usage(asked, arguments):
    assert (run(arguments), asked) == (2, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_the_same_however_they_were_saved(monkeypatch, encoding):
    data = "Qu’est-ce?\r\n\r\n 上 😊 \r\nlast".encode(encoding)  # in UTF-16, 上 holds a line feed's byte
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert pipe._checked_prompts(Reporter()) == ["Qu’est-ce?", "上 😊", "last"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("piece", [1, 4, 12, 5000])
def test_piped_prompts_do_not_depend_on_the_pieces_in_which_they_arrive(monkeypatch, encoding, piece):
    class Pipe(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            return data.readinto(buffer[:piece])

    prompts = ["Why?", "Is café open?", "Où?"]
    data = io.BytesIO("\n".join(prompts).encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Pipe())))
    assert list(pipe._checked_prompts(Reporter())) == prompts


@pytest.mark.parametrize(
    ("unit", "count", "said"),
    [
        (b"\x7fELF\2\1\0\0", 9, "not text"),
        (b"x", 1_000_001, "1,000,000 characters"),
        (b"\0", 65_000_000, "64.0 MB"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_before_anything_is_prefilled(monkeypatch, capsys, unit, count, said):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(unit * count)))
    monkeypatch.setattr(Session, "open", lambda *_, **__: pytest.fail("opened"))
    assert run([]) == 1
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("command", ["--json", "eval", "bench"])
def test_a_text_past_a_limit_is_refused_before_torch_is_imported(tmp_path, command):
    with (tmp_path / "a.html").open("wb") as file:
        file.truncate(10**8)
    code = "import sys, kvtui.cli; print(kvtui.cli.run(sys.argv[1:]), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, command, "-d", file.name], capture_output=True, text=True)
    assert done.stdout == "1 False\n"
    assert "the limit for HTML is 64.0 MB" in done.stderr
