"""Exports of conversations whose turns were restored, replaced and undone."""

import csv
import json

import numpy as np
import pytest
from msgspec.structs import replace

from kvtui import messages as m
from kvtui.errors import KvtuiError
from kvtui.messages.citations import WEAK_SUPPORT, Citation
from kvtui.recording.export import export
from kvtui.recording.reader import Recording
from kvtui.recording.writer import Recorder
from tests.recorded import MadeUp

RUN = MadeUp(steps=2)
CITED = Citation("book.pdf", 12, 0.8, "The old code was 1234.", 40, 48, 45)
ANSWERED = m.Answered("Old?", "It was **1234**.", ["full"], 6, 0.1, 9.0, 1.0, "end", sources=[CITED])


def asked(turn, conversation="c"):
    """Its prompt and its answer are made of its id."""
    yield m.AnswerStarted(f"{turn}?", turn=turn, conversation=conversation)
    yield m.Tokens([replace(RUN.step(0), text=turn), replace(RUN.step(1), text="!")], 1.0)
    yield replace(ANSWERED, prompt=f"{turn}?", answer=f"{turn}!", sources=[])


def shown(*turns, conversation="c", note=""):
    return m.Branch(conversation, [m.ShownTurn(turn, ANSWERED) for turn in turns], note)


@pytest.fixture
def exported(tmp_path):
    def make(events, to, **options):
        if not (tmp_path / "run").exists():
            recorder = Recorder(tmp_path / "run")
            for event in (RUN.ready(), RUN.passage(), *events):
                recorder(event)
            recorder.close()
        with Recording(tmp_path / "run") as recording:
            export(recording, to, tmp_path / f"out.{to}", True, **options)
        return tmp_path / f"out.{to}"

    return make


@pytest.mark.parametrize(
    ("events", "steps", "left_out"),
    [
        ([*asked("a"), *asked("b"), shown("a")], {"a!": [0, 1]}, 1),
        ([*asked("a"), shown(), *asked("b"), *asked("c")], {"b!": [2, 3], "c!": [4, 5]}, 1),
        ([*asked("a"), *asked("b"), shown(), *asked("c"), shown("a", "b")], {"a!": [0, 1], "b!": [2, 3]}, 1),
        ([*asked("a"), *asked("b", "d"), shown("a"), *asked("c")], {"a!": [0, 1], "c!": [4, 5]}, 0),
        ([*asked("a"), shown(conversation="d")], {"a!": [0, 1]}, 0),
        ([*asked("a"), shown()], {}, 1),
    ],
    ids=["undo", "regenerate", "flip back", "resume", "resume an empty one", "undo all"],
)
def test_an_export_holds_the_branch_in_view_with_its_own_tokens(exported, events, steps, left_out):
    turns = json.loads(exported(events, "json", last_conversation=True).read_text())["turns"]
    assert {turn["answer"]: [token["step"] for token in turn["tokens"]] for turn in turns} == steps
    with np.load(exported(events, "npz", last_conversation=True)) as arrays:
        assert "".join(arrays["texts"]) == "".join(steps) and len(arrays["metrics"]) == 2 * len(steps)
    for to in ("md", "html"):
        text = exported(events, to, last_conversation=True).read_text()
        assert [turn for turn in "abc" if f"> {turn}?" in text or f">{turn}?<" in text] == [each[0] for each in steps]
        assert ("on another branch: 1 answer" in text) == bool(left_out)


def test_a_restored_turn_keeps_the_passage_that_it_cited(exported):
    events = [shown("old", note="The text changed."), *asked("a")]
    old, new = json.loads(exported(events, "json").read_text())["turns"]
    assert (old["restored"], old["answer"], old["tokens"]) == (True, ANSWERED.answer, [])
    assert [(each["place"], each["text"]) for each in old["sources"]] == [("book.pdf p. 12", CITED.text)]
    assert (new["restored"], new["note"], new["sources"][0]["place"]) == (False, "The text changed.", "notes.md:21")
    with exported(events, "csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["step"], row["text"], row["source1_text"]) for row in csv.DictReader(file)]
    assert rows[0] == ("", ANSWERED.answer, CITED.text) and [row[0] for row in rows[1:]] == ["0", "1"]
    text = exported(events, "md").read_text()
    assert text.index(f"- 80% `book.pdf p. 12` · `{CITED.text}`") < text.index("The text changed.") < text.index("> a?")


def test_markdown_lists_no_source_that_would_read_as_zero(exported):
    answered = replace(ANSWERED, sources=[CITED, replace(CITED, share=0.006), replace(CITED, share=0.004)])
    text = exported([m.Branch("c", [m.ShownTurn("old", answered)])], "md").read_text()
    assert [line.split()[1] for line in text.splitlines() if line.startswith("- ")] == ["80%", "1%"]


def test_weak_support_is_marked_beside_its_answer(exported):
    def spread(turn):
        """Every pick has the same weight."""
        for event in asked(turn):
            even = isinstance(event, m.Tokens) and [replace(s, weights=b"\x60" * len(s.weights)) for s in event.steps]
            yield replace(event, steps=even) if even else event

    weak, firm = (m.ShownTurn(str(support), replace(ANSWERED, support=support)) for support in (0.01, 0.9))
    events = [m.Branch("c", [weak, firm]), *asked("a"), *spread("b")]
    for to, begins in (("md", "### Question"), ("html", "<article>")):
        turns = exported(events, to).read_text().split(begins)[1:]
        assert [WEAK_SUPPORT in turn for turn in turns] == [True, False, False, True]


def test_an_error_bar_is_exported_with_its_answer_and_its_heads(exported):
    def with_errors(turn):
        for event in asked(turn):
            if isinstance(event, m.Tokens):
                heads = len(event.steps[0].metrics) // 2 // len(m.METRICS)
                errors = np.full(heads, 0.25, "<f2").tobytes()
                event = replace(event, steps=[replace(step, errors=errors) for step in event.steps])
            yield replace(event, estimated_error=0.25) if isinstance(event, m.Answered) else event

    events = [*asked("a"), *with_errors("b")]
    for to, begins in (("md", "### Question"), ("html", "<article>")):
        turns = exported(events, to).read_text().split(begins)[1:]
        assert ["Unusually high error" in turn and "from exact attention" in turn for turn in turns] == [False, True]
    assert [turn["estimated_error"] for turn in json.loads(exported(events, "json").read_text())["turns"]] == [
        None,
        0.25,
    ]
    with np.load(exported(events, "npz")) as arrays:
        errors, turns = arrays["errors"], arrays["turns"]
    assert np.isnan(errors[turns == 0]).all() and (errors[turns == 1] == 0.25).all()


def test_a_saved_conversation_exports_while_no_cache_is_open(tmp_path):
    with Recording.of_saved("made/up", "notes", shown("old", note="The model changed.")) as saved:
        for to in ("md", "html", "json", "csv"):
            export(saved, to, tmp_path / to)
            assert CITED.text in (tmp_path / to).read_text()
        with pytest.raises(KvtuiError, match="No text is open"):
            export(saved, "kvrec", tmp_path / "kvrec")
    assert all("The model changed." in (tmp_path / to).read_text() for to in ("md", "html"))
