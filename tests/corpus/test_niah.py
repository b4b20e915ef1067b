import re
from pydoc_data.topics import topics

import pytest

from kvtui.corpus.niah import load_niah
from kvtui.corpus.tokens import tokenise
from tests.documents import text_of


def encode(text):
    spans = [match.span() for match in re.finditer(r" ?\w{1,6}|\s+|.", text)]
    return [0] * len(spans), spans


def count(text):
    return len(encode(text)[0])


@pytest.mark.parametrize("budget", [1, 3, 20, 100, 500, 8192, 150_000])
def test_the_haystack_fills_the_budget_and_loses_nothing(budget):
    corpus = load_niah(budget, count)
    tokens = tokenise(corpus, encode, budget)
    assert tokens.left_out == ""
    assert max(0, budget - 100) < len(tokens.ids) <= budget
    assert tokens.questions == corpus.questions


def test_each_answer_stands_once_at_its_depth_and_line():
    corpus = load_niah(8192, count)
    text = text_of(corpus.documents[0])
    grid = {(kind, depth) for kind in ("single", "multi-key", "multi-value") for depth in (0.1, 0.3, 0.5, 0.7, 0.9)}
    assert {(question.kind, question.depth) for question in corpus.questions} == grid
    assert [question.kind for question in corpus.questions[:5]] == ["single"] * 5
    for question in corpus.questions:
        assert len(question.answers) in ((2, 3) if question.kind == "multi-value" else (1,))
        key = question.text.rstrip("?").split()[-1]
        places = [text.index(answer) for answer in question.answers]
        assert text.count("\n", 0, max(places)) + 1 == question.line
        for answer, place in zip(question.answers, places, strict=True):
            assert text.count(answer) == 1
            assert not any(answer in topic for topic in topics.values())
            assert key in text.split("\n")[text.count("\n", 0, place)]
            assert count(text[:place]) / count(text) == pytest.approx(question.depth, abs=0.06)


def test_some_keys_are_never_asked_about():
    corpus = load_niah(4096, count)
    people = set(re.findall(r"locker number of (\w+) is", text_of(corpus.documents[0])))
    assert len(people) > sum(question.kind == "multi-key" for question in corpus.questions)


def test_the_seed_decides_the_text():
    first, again, other = (text_of(load_niah(2000, count, seed).documents[0]) for seed in (0, 0, 1))
    assert first == again != other


def test_sizing_counts_the_text_about_once():
    counted = []
    corpus = load_niah(1_000_000, lambda text: counted.append(len(text)) or len(text) // 4)
    assert len(counted) < 500
    assert sum(counted) < 1.5 * corpus.documents[0].size
