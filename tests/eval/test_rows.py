import json
import re
from collections import Counter

import pytest

from kvtui.errors import KvtuiError
from kvtui.eval.generated import generate_row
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
    ({"input": "Text.\nQuestion: Who?", "outputs": ["AB", "CD"]}, "xaby", 0.5),
    ({"input": "Answer the question based on the given documents.\nQuestion: Who?", "outputs": ["AB", "CD"]}, "ab", 1),
])  # fmt: skip
def test_rows_are_scored_as_their_benchmark_does(tmp_path, row, answer, score):
    assert read(tmp_path, row)[0].score(answer) == pytest.approx(score)


def test_rulers_last_question_is_asked(tmp_path):
    (row,) = read(tmp_path, {"input": "A\nQuestion: B\nC\nQuestion: D", "outputs": ["x"], "answer_prefix": " E"})
    assert (row.context, row.question) == ("A\nQuestion: B\nC", "Question: D E")


@pytest.mark.parametrize(("rows", "message"), [
    ([], "no rows"), ([longbench("qasper", "x"), longbench("gov_report", "x")], "Line 2 .* no scorer"),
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
    variables, words = (generate_row(task, 0, index, 9000, len) for task in ("variables", "words"))
    held = {}
    for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", variables.context):
        held[name] = held.get(source, source)
    assert tuple(name for name, value in held.items() if value in variables.question) == variables.expected
    counts = Counter(re.findall(r"\d+\. (\w+)", words.context))
    assert {word for word, count in counts.items() if count > 3} == set(words.expected)
    assert (len(variables.expected), len(words.expected)) == (5, 10)
    assert all(8700 < len(row.context) <= 9000 for row in (variables, words))
    assert words == generate_row("words", 0, index, 9000, len) != generate_row("words", 1, index, 9000, len)
    with pytest.raises(KvtuiError, match="larger --context"):
        generate_row("words", 0, index, 500, len)
