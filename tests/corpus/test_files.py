import os
import random
import shutil
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kvtui.corpus import files
from kvtui.corpus.files import decode_text, folder_documents, read_text
from kvtui.errors import KvtuiError

CLEAN = "Café “naïve” – 5 €\nsecond line\n"
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")


def write(root, tree):
    for name, content in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(folder):
    skipped = []
    return [document.name for document in folder_documents(folder, skipped) if document.read()], dict(skipped)


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(["git", *arguments], cwd=folder, env=env, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_saved_forms_give_the_clean_text(tmp_path, encoding, line_end):
    data = CLEAN.replace("\n", line_end).encode(encoding)
    write(tmp_path, {"a": data})
    assert decode_text(data) == read_text(tmp_path / "a") == CLEAN


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=12))
@example("# coding: cp1252\né")
def test_valid_utf8_is_never_misread(text):
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_long_file_reads_the_same_wherever_its_head_ends(tmp_path, monkeypatch, encoding, shift):
    monkeypatch.setattr(files, "HEAD", 1024)
    text = "x" * shift + "日本😊😊語\n" * 500
    write(tmp_path, {"a": ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)})
    assert read_text(tmp_path / "a") == text


def test_a_huge_binary_is_refused_unread(tmp_path):
    with (tmp_path / "disk.img").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(KvtuiError, match="binary"):
        read_text(tmp_path / "disk.img")


@needs_git
@pytest.mark.parametrize("seed", range(25))
def test_ignoring_agrees_with_git(tmp_path, seed):
    patterns = (
        "*.log !keep.log /a.txt build/ !build/ build /build/* build/** **/deep src/**/a.txt * !*/ !*.txt !src !deep/ "
        "*/ !build/a.txt [ab].* ?.log src/* !a.txt #a.txt deep/*.log ! / \\ **/ src/**/ **"
    )
    rng = random.Random(seed)
    folders = ["", "build/", "src/", "src/build/", "src/deep/", "build/deep/", "src/deep/src/"]
    write(tmp_path, {folder + name: "text" for folder in folders for name in ("a.txt", "b.log", "keep.log")})
    write(tmp_path, {f"{f}.gitignore": "\r\n".join(rng.sample(patterns.split(), 4)) for f in ("", "src/", "build/")})
    git(tmp_path, "init")
    assert set(read(tmp_path)[0]) == set(git(tmp_path, "ls-files", "--others", "--exclude-standard").split())


def test_parent_rules_apply_up_to_the_repository_root(tmp_path):
    write(tmp_path, {".gitignore": "*.txt", "repo/.git/HEAD": "", "repo/.gitignore": "*.log\n/src/gen/"})
    write(tmp_path / "repo/src", {"a.txt": "a", "b.log": "b", "gen/c.txt": "c"})
    assert read(tmp_path / "repo/src")[0] == ["a.txt"]
    assert read(tmp_path / "repo/src/gen")[0] == ["c.txt"]  # ignored, but asked for by name


def test_each_skip_has_its_reason_and_the_rest_is_sorted(tmp_path):
    key = "-----BEGIN RSA PRIVATE KEY-----\n" + "A" * 64
    write(tmp_path, {"z.txt": "z", "a/b.txt": "b", ".env.example": "A=", ".env": "A=1", "deploy": key, "blank": "\n"})
    write(tmp_path, {".git/HEAD": "x", "a.png": b"\x89PNG\0", "c/manifest.json": "{}", "c/kv.safetensors": b"\0"})
    os.mkfifo(tmp_path / "pipe")
    for link, target in {"a/up": "..", "self": "self", "twin": "a", "broken": "gone", "settings": ".env"}.items():
        (tmp_path / link).symlink_to(target)
    names, skipped = read(tmp_path)
    assert names == [".env.example", "a/b.txt", "z.txt"]
    assert skipped == {
        ".env": "may hold secrets",
        ".git/": "version control",
        "a.png": "binary",
        "a/up/": "symlink loop",
        "blank": "empty",
        "broken": "unreadable (No such file or directory)",
        "c/": "cache folder",
        "deploy": "holds a private key",
        "pipe": "not a regular file",
        "self": "symlink loop",
        "settings": "may hold secrets",
        "twin/": "link to a folder that is already listed",
    }


def test_a_file_that_vanishes_before_its_turn_is_skipped_once(tmp_path):
    write(tmp_path, {"a": "text"})
    skipped = []
    (document,) = folder_documents(tmp_path, skipped)
    (tmp_path / "a").unlink()
    assert document.read() == document.read() == ""
    assert [name for name, _ in skipped] == ["a"]
