"""What kvtui stores is hidden from other users and from git, and the user's own files are left alone."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvtui
from kvtui.cli import run
from kvtui.kv.atomic import Draft
from kvtui.session.environment import default_cache_dir, log_path
from kvtui.session.failures import explain
from tests.documents import write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
OWN_FILES = ["cache/downloads/git/mine.txt", "cache/mine.txt", "cache/stdin/llama/mine.py"]


def git(*arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def untracked():
    return git("ls-files", "--others", "--exclude-standard").splitlines()


def is_open(path):
    return bool(path.lstat().st_mode & 0o077)


@pytest.fixture
def ask(tmp_path, monkeypatch, tiny):
    """Asks about a secret on stdin, in a git repository, with the usual umask."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("KVTUI_CACHE", raising=False)
    monkeypatch.setattr("kvtui.session.environment.user_cache_dir", lambda _: str(tmp_path / "user" / "kvtui"))
    git("init")

    def call(*more):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"The secret is 7391.")))
        model = "-m", str(tiny["llama"]), "--dtype", "float32", "--device", "cpu", "-r", "full", "-g", "2"
        assert run(["ask", "Why?", *model, "-d", "-", *more]) == 0

    before = os.umask(0o022)
    yield call
    os.umask(before)


def test_a_folder_named_cache_is_used_only_if_it_is_kvtuis(ask, monkeypatch):
    write(Path(), {"cache/mine.txt": "mine"})
    ask()
    assert list(Path("cache").iterdir()) == [Path("cache/mine.txt")]
    ask("--cache-dir", "cache")
    assert default_cache_dir() == "cache"
    checkout = Path("checkout")  # the tests may run against a wheel, far from the real one
    shutil.copytree(Path(kvtui.__file__).parent, checkout / "kvtui", ignore=shutil.ignore_patterns("__pycache__"))
    (checkout / "cache").mkdir()
    monkeypatch.chdir(checkout)
    assert default_cache_dir() == "cache"


def test_all_that_is_stored_is_the_owners_alone(ask, tmp_path, monkeypatch):
    monkeypatch.setenv("KVTUI_HOME", str(tmp_path / "user" / "home"))
    write(Path(), {"notes.txt": "Notes."})
    git("add", ".")
    git("commit", "-m", "Notes")
    ask(f"file://{Path.cwd()}", "--record", "run.kvrec")
    explain(ValueError("A secret."), log_path())
    stored = [Path("run.kvrec"), *(tmp_path / "user").rglob("*")]
    assert {"notes.txt", "stdin", "manifest.json", "kvtui.log"} <= {path.name for path in stored}
    assert not list(filter(is_open, stored))
    log_path().chmod(0o644)
    assert not is_open(log_path())


@pytest.mark.parametrize("own_files", [[], OWN_FILES])
def test_git_sees_the_users_files_and_none_of_kvtuis_even_from_an_earlier_kvtui(ask, capsys, own_files):
    write(Path(), dict.fromkeys([*own_files, "notes.txt"], "mine"))
    ask("--cache-dir", "cache", "--record-indices")
    with Draft(Path("cache"), ".spool-{}") as spool:
        (spool / "run.kvrec").write_text("secret")
        assert untracked() == [*own_files, "notes.txt"]

    for path in list(Path("cache").rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
        if path.name in (".gitignore", "CACHEDIR.TAG"):
            path.unlink()
    stored = [Path(name) for name in untracked() if name not in (*own_files, "notes.txt")]
    assert len(stored) > 5
    capsys.readouterr()
    assert run(["text", "."]) == 0
    assert "7391" not in capsys.readouterr().out
    assert untracked() == [*own_files, "notes.txt"]

    def is_readable(path):
        return all(map(is_open, (path, *path.parents[:-1])))

    assert not list(filter(is_readable, stored))
    assert all(is_readable(Path(name)) for name in own_files)


def test_a_gitignore_of_the_users_keeps_its_lines_and_hides_kvtuis_files_too(ask):
    own = ["cache/downloads/git/.gitignore", "cache/downloads/stdin/.gitignore", "cache/stdin/llama/.gitignore"]
    write(Path(), dict.fromkeys(own, "*.log") | {"cache/downloads/stdin/mine.log": "mine", "notes.txt": "Notes."})
    git("add", "notes.txt")
    git("commit", "-m", "Notes")
    ask("--cache-dir", "cache")
    ask(f"file://{Path.cwd()}", "--cache-dir", "cache")
    assert untracked() == own
    lines = Path(own[1]).read_text().splitlines()
    assert lines[0] == "*.log" and len(lines) == len(set(lines))
