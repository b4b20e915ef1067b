import numpy as np
import pytest

from kvtui import messages as m
from kvtui.ui import picks
from kvtui.ui.colours import LEVELS, Ramp
from tests.ui.fake_engine import SMALL, FakeEngine, drive, screen_text, send, until


def test_the_trace_follows_the_strongest_head_until_one_is_pinned():
    @drive(FakeEngine())
    async def _(app, pilot):
        await send(pilot, "Code?")
        await until(pilot, "Layer 14, head 3")
        await until(pilot, "mean focus of the answer")
        await pilot.click("HeadsPane", offset=(2 + 3 + 5, 1 + 1 + 7))  # frame, axis, cell
        await until(pilot, "Layer 5, head 7")
        await pilot.press("right", "up")
        await send(pilot, "Again?")
        await until(pilot, "Layer 6, head 6")
        await pilot.press("f", "m")
        await until(pilot, "Layer 14, head 3")
        await until(pilot, "peak focus")


def test_a_retriever_without_picks_says_so():
    @drive(FakeEngine(), retriever="full")
    async def _(app, pilot):
        await send(pilot, "Code?")
        await until(pilot, "full gives no picks")


def test_picks_are_asked_for_only_while_there_are_panes_for_them():
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        await pilot.press("ctrl+t", "ctrl+t")
        assert "Sources" not in screen_text(app)
        await pilot.press("ctrl+t")
        assert [watch.on for watch in engine.commands(m.Watch)] == [True, False, True]


def test_one_needle_in_a_million_positions_shows_without_colour(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")

    @drive(FakeEngine(layers=64, heads=40, tokens=2**20), SMALL)
    async def _(app, pilot):
        await send(pilot, "Code?")
        await pilot.press("ctrl+t")
        await until(pilot, "Layer 32, head 3")
        assert "◆" in "".join(app.query_one("HeadsPane").render_line(y).text for y in range(1, 4))
        trace = app.query_one("TracePane")
        row = trace.render_line(6).text[3:]
        assert (row.count("█"), row.index("█")) == (1, len(row) * 7 // 10)


@pytest.mark.parametrize(("layers", "heads"), [(1, 1), (8, 16), (64, 40)])
def test_the_panes_survive_any_size(layers, heads):
    engine = FakeEngine(layers=layers, heads=heads, tokens=2)
    engine.needle_head = (0, 0)

    @drive(engine)
    async def _(app, pilot):
        await send(pilot, "Code?")
        for size in ((200, 60), (30, 12), (9, 14), (1, 1)):
            await pilot.resize_terminal(*size)
            app.main.action_show("heads")
            await pilot.pause()
        await pilot.resize_terminal(120, 40)
        await until(pilot, "Layer 0, head 0")


def test_a_long_answer_stays_within_its_memory_and_keeps_a_needle_of_one_step(monkeypatch):
    monkeypatch.setattr(picks, "MAX_BYTES", 1024)
    answer = picks.AnswerPicks(2, 2, 1_000_000)
    for index in range(1000):
        positions = np.tile(np.array([10, 20], "<i4"), (2, 2, 1))
        weights = np.tile(np.array([0.6, 0.01], "<f4"), (2, 2, 1))
        if index == 550:
            positions[1, 0, 1], weights[1, 0, 1] = 777_777, 0.25
        answer.add([m.Step(0, "", "native", b"", positions.tobytes(), weights.tobytes())])
    assert sum(row.positions.nbytes + row.weights.nbytes for row in answer.rows) <= 1024
    assert answer.trace((1, 0), 10, 100)[5][77] == 0.25
    assert not np.array(answer.trace((0, 1), 10, 100))[:, 77].any()


@pytest.mark.parametrize("dark", [True, False])
def test_more_attention_stands_further_from_the_background(dark):
    brightness = [Ramp(dark, coloured=True).colours[index].brightness for index in range(LEVELS)]
    assert brightness == sorted(set(brightness), reverse=not dark)
