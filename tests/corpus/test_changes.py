import pytest

from kvtui.corpus.changes import ChangeFinder
from kvtui.corpus.datasets import load_corpus
from kvtui.corpus.tokens import tokenise
from kvtui.job import Job
from kvtui.messages import Changes
from tests.documents import pdf, write


def tokens(dataset, budget=10**6):
    corpus = load_corpus(str(dataset), budget, len, dataset)
    return tokenise(corpus, lambda piece: ([*map(ord, piece)], [(i, i + 1) for i in range(len(piece))]), budget)


def watching(dataset, budget=10**6):
    finder = ChangeFinder(tokens(dataset, budget).files)
    return lambda: finder.on_disk(str(dataset), dataset, Job())


def test_changed_added_and_removed_files_are_named(tmp_path):
    write(tmp_path, dict.fromkeys(["edited", "longer", "shorter", "gone", "saved again"], "né\nb\n"))
    write(tmp_path, {"same.pdf": pdf("one", "two"), "paper.pdf": pdf("one", "two")})
    look = watching(tmp_path)
    assert look() == Changes()
    write(tmp_path, {"edited": "né\nB\n", "longer": "né\nb\nc", "shorter": "né\n", "paper.pdf": pdf("one", "three")})
    write(tmp_path, {"saved again": "né\r\nb\r\n".encode("utf-16"), "new": "text", "new.png": b"\0", ".env": "A=1"})
    (tmp_path / "gone").unlink()
    assert look() == Changes(["edited", "longer", "paper.pdf", "shorter"], ["new"], ["gone"])
    write(tmp_path, {"edited": "né\nb\n"})
    assert "edited" not in look().changed


def test_what_lies_past_the_cut_does_not_count(tmp_path):
    write(tmp_path, {"b": "first\n", "c": "one\ntwo\n", "d": "last\n"})
    look = watching(tmp_path, len("=== b ===\nfirst\n\n=== c ===\none\n"))
    write(tmp_path, {"c": "one\nTWO\nthree\n", "d": "other\n", "e": "new\n"})
    assert look() == Changes()
    write(tmp_path, {"a": "new\n", "c": "One\n"})
    assert look() == Changes(["c"], ["a"])


def test_a_source_that_is_gone_has_its_files_removed(tmp_path):
    write(tmp_path, {"a": "1", "b/c": "2"})
    look = watching(f"{tmp_path}/a\n{tmp_path}/b")
    (tmp_path / "a").unlink()
    assert look() == Changes(removed=["a"])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["book"], ["book"]),
        (["book/ch*"], ["book/ch*"]),
        (["book"], ["book", "appendix"]),
        (["preface", "book/ch9"], ["preface", "book/ch9", "book/ch10"]),
    ],
)
def test_one_more_chapter_leaves_the_earlier_tokens_as_they_were(tmp_path, monkeypatch, before, after):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"preface": "zero\n", "book/ch9": "nine", "appendix": "more\n"})
    first = tokens("\n".join(before)).ids.tolist()
    write(tmp_path, {"book/ch10": "ten\n"})
    second = tokens("\n".join(after)).ids.tolist()
    assert second[: len(first)] == first != second
