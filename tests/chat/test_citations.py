import numpy as np
import pytest

from kvtui.chat.citations import Tally, place_at, sources
from kvtui.chat.context_text import ChatText, ContextText
from kvtui.messages import METRICS, ChatContext, ChatSpan, FileSpan, Passage, Step
from kvtui.messages.step_arrays import unpack


def passage(pieces, lines, start=0):
    ends = np.cumsum([len(piece) for piece in pieces])
    return Passage(start, "".join(pieces), ends.astype("<i4").tobytes(), np.array(lines, "<i4").tobytes())


@pytest.fixture
def text():
    """The second file's first line has the number of the first file's last."""
    text = ContextText([FileSpan("a", 1), FileSpan("b", 3)], 10)
    text.add(passage(["<t>", "one", "\n", "🙂", "", "\n", "two", "\n"], [0, 1, 1, 1, 1, 1, 2, 2]))
    return text


def test_a_step_unpacks_by_layer_and_head():
    metrics = np.arange(len(METRICS) * 2, dtype="<f2")
    step = Step(
        0, "", "", None, [], metrics.tobytes(), np.array([5, 6, 7, 0], "<i4").tobytes(), bytes([0, 16, 32, 255])
    )
    reading = unpack(step, layers=2, heads=1)
    assert reading.weights.tolist() == [[[1, 0.5]], [[0.25, 0]]]
    assert reading.positions[1, 0, 0] == 7
    assert reading.metrics[METRICS[1]].tolist() == [[2], [3]]
    assert unpack(Step(0, "", ""), 2, 1) is None


def test_positions_lead_to_text_files_and_lines(text):
    assert text.pieces(2, 9) == ["\n", "🙂", "", "\n", "two", "\n", None]
    assert [text.place(at) for at in (0, 2, 3, 6, 8, 10, -1)] == [("", 0), ("a", 1), ("b", 1), ("b", 2), *[None] * 3]
    assert [text.line_span(at) for at in (2, 4, 7, 9)] == [(1, 3), (3, 6), (6, 8), None]
    assert text.surroundings(6) == [("b", 1, 3, ["🙂", "", "\n"]), ("b", 2, 6, ["two", "\n"])]
    assert text.surroundings(6, reach=1)[0] == ("b", 1, 5, ["\n"])
    text.add(passage(["x", "yz"], [3, 3], start=8))
    assert text.excerpt(6, 10) == "two\nxyz"


def test_sources_share_out_squared_weights_and_leave_the_template_apart(text):
    positions, weights = np.array([0, 1, 3, 3, 5, 6]), np.array([0.8, 0.4, 0.1, 0.1, 0.2, 0.0])
    first, second = sources(positions, weights, text)
    assert (first.file, first.line, first.start, first.stop, first.peak) == ("a", 1, 1, 3, 1)
    assert (second.file, second.line, second.peak) == ("b", 1, 5)
    assert [first.share, second.share] == pytest.approx([0.16 / 0.22, 0.06 / 0.22])
    assert second.weights == pytest.approx([0.2, 0, 0.2])
    assert sources(positions[:1], weights[:1], text) == sources(positions[:0], weights[:0], text) == []

    tally = Tally(text)
    tally.add(positions[:3], weights[:3])
    tally.add(positions[3:], weights[3:])
    assert [source.share for source in tally.sources()] == pytest.approx([0.16 / 0.22, 0.06 / 0.22])


def test_a_text_of_one_long_line_has_several_short_sources():
    text = ContextText([FileSpan("log", 0)], 5000)
    text.add(passage(["x"] * 5000, [1] * 5000))
    found = sources(np.array([100, 101, 4000]), np.array([0.1, 0.2, 0.5]), text)
    assert [(source.line, source.peak) for source in found] == [(1, 4000), (1, 101)]
    assert all(source.start < source.peak < source.stop < source.start + 100 for source in found)


@pytest.mark.parametrize(
    ("file", "paged", "place"),
    [
        ("src/a.py", False, "src/a.py:1"),
        ("pdf", False, "pdf:1"),
        ("Book.PDF", False, "Book.PDF p. 1"),  # as the first release's caches have it
        ("2401.12345v2", True, "2401.12345v2 p. 1"),
        ("talk.pptx", True, "talk.pptx slide 1"),
        ("fees.xlsx#Q1.pdf", True, "fees.xlsx#Q1.pdf row 1"),
    ],
)
def test_a_place_is_named_in_its_formats_unit(file, paged, place):
    text = ContextText([FileSpan(file, 1, paged=paged)], 3)
    text.add(passage(["<t>", "===", "one"], [0, 0, 1]))
    (tally := Tally(text)).add(np.array([2]), np.array([0.5]))
    assert [tally.sources()[0].place, tally.citations()[0].place] == [place, place]
    assert [place_at(text, position) for position in range(3)] == ["", file, place]


@pytest.mark.parametrize("line_tokens", [5, 1000])
def test_support_is_the_best_passage_of_the_best_stretch_whatever_the_lines(line_tokens):
    text = ContextText([FileSpan("a", 1)], 1000)
    text.add(passage(["x"] * 1000, [0, *(1 + np.arange(999) // line_tokens)]))
    tally, weights = Tally(text), np.array([0.9, 0.1, 0.1, 0.1, 0.1])  # the first is on the template

    def support_after(steps, *positions):
        for _ in range(steps):
            tally.add(np.array([0, *positions]), weights)
        return tally.support()

    assert tally.support() is None
    assert support_after(24, 100, 132, 500, 900) == 0.25  # a passage is 32 tokens
    assert support_after(24, 100, 110, 131, 900) == 0.75
    assert support_after(100, 200, 400, 600, 800) == 0.75


def test_without_a_text_only_an_answer_that_reads_the_added_files_has_sources():
    spans = [ChatSpan(0, 1, "answer"), ChatSpan(1, 2, "question", FileSpan("added.md", 1))]
    text = ContextText([], 0).with_chat(ChatText(ChatContext(2, 0, spans, [passage("ab", [1, 1])]), None))
    for weights, cited, support in (([0.9, 0.1], [], None), ([0.5, 0.5], ["added.md:1"], 1)):
        (tally := Tally(text)).add(np.array([0, 1]), np.array(weights))
        assert ([each.place for each in tally.citations()], tally.support()) == (cited, support)
