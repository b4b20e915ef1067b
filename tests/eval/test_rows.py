import json
import re
from collections import Counter

import pytest

from kvtui.errors import KvtuiError
from kvtui.eval.generated import generate_rows
from kvtui.eval.paired import paired_difference
from kvtui.eval.rows import read_rows


def longbench(dataset, *answers, **more):
    return {"input": "Who?", "context": "Text.", "dataset": dataset, "answers": answers, "all_classes": None, **more}


def read(tmp_path, *rows):
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_rows(str(path), None)


def test_the_interval_is_that_of_students_sleep_data():
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    found = paired_difference([x / 100 for x in first], [x / 100 for x in second])
    assert (found.mean, *found.interval) == pytest.approx((-1.58, -2.4598858, -0.7001142), abs=1e-4)
    assert (found.better, found.worse) == (0, 9)
    assert paired_difference([1], [0]).interval is paired_difference([1, 0], [1, 0]).interval is None


@pytest.mark.parametrize(("row", "answer", "score"), [
    (longbench("hotpotqa_e", "Babbage", "Ada Lovelace"), "The Ada.", 2 / 3),
    (longbench("triviaqa", "Ada"), "Ada\nPassage: more", 1),
    (longbench("passage_count", "7"), "7 of 17", 0.5), (longbench("passage_count", "7"), "seven", 0),
    (longbench("passage_retrieval_en", "Paragraph 12"), "12, 1, 2 or 12", 0.5),
    (longbench("trec", "Other city", all_classes=["city", "Other city", "Date"]), "Other city\nDate", 1),
    (longbench("trec", "a b", all_classes=["a", "b", "a b"]), "a b", 0.5),
    (longbench("trec", "Date", all_classes=["City", "Date"]), "City", 0),
    (longbench("samsum", "police killed the gunman"), "\npolice kill the gunman\nDialogue: more", 0.75),
    (longbench("lcc", "this is a test!"), "```\n# a comment\nthis is a test\nmore", 0.97),  # fuzzywuzzy's example
    ({"input": "Text.\nQuestion: Who?", "outputs": ["AB", "CD"]}, "xaby", 0.5),
    ({"input": "Answer the question based on the given documents.\nQuestion: Who?", "outputs": ["AB", "CD"]}, "ab", 1),
])  # fmt: skip
def test_rows_are_scored_as_their_benchmark_does(tmp_path, row, answer, score):
    assert read(tmp_path, row)[0].score(answer) == pytest.approx(score)


@pytest.mark.parametrize(("reference", "answer", "score"), [
    ("police killed the gunman", "police kill the gunman", 3 / 4),
    ("police killed the gunman", "the gunman kill police", 2 / 4),
    ("w1 w2 w3 w4 w5", "w1 w2 w6 w7 w8. w1 w3 w8 w9 w5", 2 * 4 / (5 + 8)),  # the union has four words
])  # fmt: skip
def test_rouge_l_gives_the_examples_of_its_paper(tmp_path, reference, answer, score):
    assert read(tmp_path, longbench("gov_report", reference))[0].score(answer) == pytest.approx(score)


def test_rulers_last_question_is_asked(tmp_path):
    (row,) = read(tmp_path, {"input": "A\nQuestion: B\nC\nQuestion: D", "outputs": ["x"], "answer_prefix": " E"})
    assert (row.context, row.question) == ("A\nQuestion: B\nC", "Question: D E")


@pytest.mark.parametrize(("rows", "message"), [
    ([], "no rows"), ([longbench("qasper", "x"), longbench("dureader", "x")], "Line 2 .*dureader.* no scorer"),
    ([{"question": "Who?", "choice_A": "Ada", "answer": "A", "context": "Text."}], "LongBench v2"),
    ([[1]], "not a row"), ([longbench("qasper")], "not a row"), ([{"input": "x"}], "needs RULER's"),
    ([longbench("trec", "x")], "all_classes"), ([longbench("qasper", "x", context=" ")], "empty context"),
    ([longbench("qasper", "x"), longbench("musique", "x")], "mixes"),
    ([{"input": "x", "outputs": ["x"]}], "no question"),
])  # fmt: skip
def test_bad_files_are_refused(tmp_path, rows, message):
    with pytest.raises(KvtuiError, match=message):
        read(tmp_path, *rows)


@pytest.mark.parametrize("index", range(5))
def test_generated_answers_follow_from_the_text(index):
    chains, (words,) = (generate_rows(task, 0, index, 9000, len) for task in ("variables", "words"))
    held = {}
    for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", chains[0].context):
        held[name] = held.get(source, source)
    for row in chains:
        assert tuple(name for name, value in held.items() if value in row.question) == row.expected
    counts = Counter(re.findall(r"\d+\. (\w+)", words.context))
    assert {word for word, count in counts.items() if count > 3} == set(words.expected)
    assert ([len(row.expected) for row in chains], len(words.expected)) == ([5] * 8, 10)
    assert all(8700 < len(row.context) <= 9000 for row in (*chains, words))
    assert [words] == generate_rows("words", 0, index, 9000, len) != generate_rows("words", 1, index, 9000, len)
    with pytest.raises(KvtuiError, match="larger --context"):
        generate_rows("words", 0, index, 500, len)
