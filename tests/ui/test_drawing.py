"""Frames that draw only what changed."""

import time
from types import SimpleNamespace

from textual._compositor import ChopsUpdate

from kvtui import messages as m
from tests.ui.fake_engine import PIECES, FakeEngine, drive, send, until


def cells(strip, start=0):
    return dict(enumerate(((letter, str(each.style)) for each in strip or () for letter in each.text), start))


def test_each_small_update_draws_what_textuals_own_full_frame_holds(monkeypatch):
    engine, compared = FakeEngine(hold=(m.Ask,)), []

    @drive(engine)
    async def _(app, pilot):
        def display(screen, update):
            if isinstance(update, ChopsUpdate):
                whole = screen._compositor.render_strips()
                for y, start, stop in update.spans:
                    drawn = {}
                    for x, strip in update.chops[y].items():
                        drawn |= cells(strip, x)
                    expected = cells(whole[y])
                    compared.append([drawn.get(x) == expected[x] for x in range(start, stop)])

        monkeypatch.setattr(app, "_display", display)
        await send(pilot, "Why?")
        engine.emit(m.AnswerStarted("Why?"))
        for index, piece in enumerate(PIECES[:2]):
            engine.emit(m.Tokens([engine.step(index, piece)], 20.0))
            await until(pilot, "".join(PIECES[: index + 1]) + "  ")
        engine.emit(engine.answered("Why?"), m.Done(engine.held.pop()))
        await pilot.press("f3", "right", "m", "escape", "slash", "down")

    assert len(compared) > 50
    assert all(map(all, compared))


def test_a_resize_is_followed_though_the_thread_is_held_up(monkeypatch):
    @drive(FakeEngine())
    async def _(app, pilot):
        slow = SimpleNamespace(get_time=lambda: time.sleep(0.01) or time.perf_counter())  # resizes wait 1/120 s
        monkeypatch.setattr("textual.timer._time", slow)
        await pilot.resize_terminal(80, 24)
        await until(pilot, lambda: app.main.outer_size == (80, 24))
