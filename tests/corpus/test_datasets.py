import os
from pathlib import Path

import pytest

from kvtui.corpus.datasets import load_corpus, path_of
from kvtui.errors import KvtuiError
from tests.documents import write, xlsx


def load(dataset):
    return load_corpus(dataset, 100, len, Path("downloads"))


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ("missing", "no file or folder missing"),
        ("*.rs", "No file matches"),
        ("blank\nmissing", "no file or folder missing"),
        ("niah\nblank", "cannot be joined"),
        ("~nobody-at-all/x", "no file or folder"),
        ("", "No text was named"),
        ("blank", "It is empty"),
        ("hollow", "It is empty"),
        ("images", r"a.png \(binary\)"),
        ("images/a.png", "is binary"),
        ("pipe", "pipe, socket or device"),
        ("loop", "Cannot read loop"),
    ],
)
def test_a_bad_dataset_is_refused_with_its_cause(here, dataset, cause):
    (here / "blank").write_text(" \n")
    (here / "hollow").mkdir()
    (here / "images").mkdir()
    (here / "images/a.png").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    (here / "loop").symlink_to("loop")
    os.mkfifo(here / "pipe")
    with pytest.raises(KvtuiError, match=cause):
        load(dataset)


@pytest.mark.parametrize(
    ("name", "safe"),
    [
        ("My notes: v2?.txt", "My-notes-v2-.txt"),
        ("हिन्दी 笔记", "हिन्दी-笔记"),
        ("...", "text"),
        ("語" * 80, "語" * 21),
        ("nul.txt", "_nul.txt"),
        (os.fsdecode(b"caf\xe9"), "caf"),
    ],
)
def test_the_name_is_safe_for_a_folder(here, name, safe):
    (here / name).write_text("text")
    assert load(name).name == safe


def test_dot_and_tilde_take_the_name_of_their_folder(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    (here / "a.txt").write_text("text")
    assert load(".").name == load("~").name == here.name


def test_a_name_in_the_text_leads_back_to_its_file(here):
    write(here, {"a/x.txt": "one", "b/x.txt": "two", "b/fees.xlsx": xlsx(March="<sheetData/>")})
    here = here.resolve()
    found = [path_of("a\nb\ngone", name, here) for name in ("x.txt", "b/x.txt", "b/fees.xlsx#March", "y.txt")]
    assert found == [here / "a/x.txt", here / "b/x.txt", here / "b/fees.xlsx", None]
    assert (path_of("b/x.txt", "x.txt", here), path_of("niah", "niah", here)) == (here / "b/x.txt", None)
