"""The tailM, compare and settings screens."""

from kvtui import messages as m
from tests.ui.fake_engine import SMALL, FakeEngine, drive, screen_text, send, until


def test_a_tail_is_built_without_gating_and_then_gated():
    engine = FakeEngine(hold=(m.BuildTail,), tails=())

    @drive(engine, SMALL)
    async def _(app, pilot):
        await pilot.press("f4")
        await until(pilot, "Nothing is built")
        assert app.screen.query_one("#gate").disabled
        await pilot.click("#fit")
        await until(pilot, lambda: engine.held)
        engine.emit(m.Progress("fit", "Fitting", 7, 28, "layers", 12))
        await until(pilot, "7 of 28 layers · 12 s left")
        engine.release()
        await until(pilot, "Not validated")
        app.screen.questions.fill("mine.txt")
        await pilot.click("#gate")
        await until(pilot, lambda: engine.held)
        engine.release()
        await until(pilot, "109 of 112 heads on")
        assert engine.commands(m.BuildTail) == [m.BuildTail(gate=False), m.BuildTail(False, True, "mine.txt")]


def test_f4_builds_for_the_n_that_was_just_refused():
    @drive(FakeEngine(), retriever="native+tailm")
    async def _(app, pilot):
        await send(pilot, "/n 64")
        await until(pilot, "Press F4")
        await pilot.press("f4", "enter")
        await until(pilot, "built for n = 64, 128")


def test_a_slow_comparison_asks_first():
    engine = FakeEngine(tokens=2**20)

    @drive(engine)
    async def _(app, pilot):
        await pilot.press("f8")
        await until(pilot, "about 1 min 35 s")
        assert engine.commands(m.Compare) == [m.Compare()]
        await pilot.press("enter")
        await until(pilot, "mean 0.0440   99% below 0.3700   largest 0.4000")
        assert "90.0% of the time" in screen_text(app)
        assert "It is 7391." in screen_text(app)
        tinted = app.screen.tinted.content
        assert [tinted.plain[span.start : span.end] for span in tinted.spans] == [" code", " 7", "3", "9"]


def test_each_sampling_field_is_reached_on_a_small_screen_and_a_bad_one_is_shown():
    typed = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05}
    typed |= {"presence_penalty": 0.5, "frequency_penalty": -0.25, "repeat_penalty": 1.1}

    @drive(engine := FakeEngine(), SMALL)
    async def _(app, pilot):
        await pilot.press("f2")
        app.screen.field("limit").focus()
        for value in typed.values():
            await pilot.press("tab")
            app.focused.fill(str(value))
            await until(pilot, f" {value} ")
        app.screen.field("repeat-penalty").fill("nan")
        app.screen.field("retriever").focus()
        await until(pilot, "Keys kept")
        await pilot.press("enter")
        await until(pilot, "The repeat penalty is nan")
        await until(pilot, "penalty, 0.1 to 10")
        await pilot.press(*"1.1", "enter")
        await until(pilot, "temperature 0.7 · penalties")
        assert engine.settings == m.Settings(**typed)


def test_settings_stay_open_until_the_engine_accepts_them():
    engine = FakeEngine()

    @drive(engine, SMALL, retriever="native+tailm")
    async def _(app, pilot):
        await pilot.press("f2")
        for field, value, error in (("top-p", "most", "Give a number"), ("top-p", "2", "at most 1")):
            app.screen.field(field).fill(value)
            await pilot.press("enter")
            await until(pilot, error)
        app.screen.field("top-p").fill("0.9")
        app.screen.field("n").fill("64")
        await pilot.press("enter")
        await until(pilot, "not built for n=64")
        app.screen.field("retriever").fill("topk")
        await pilot.press("enter")
        await until(pilot, lambda: app.screen is app.main)
        assert engine.settings == m.Settings(retriever="topk", n_retrieved=64, n_given=True, top_p=0.9)


def test_a_new_system_prompt_joins_the_chat_and_opens_no_cache():
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        await send(pilot, "/system")
        await until(pilot, "Settings")
        await pilot.press("H", "i", "enter")
        await until(pilot, lambda: engine.commands(m.Add) and app.screen is app.main)
        await send(pilot, "/system Be brief")
        await until(pilot, lambda: engine.commands(m.Add) == [m.Add(system="Hi"), m.Add(system="Be brief")])
        assert not engine.commands(m.Configure) and len(engine.commands(m.Open)) == 1


def test_the_other_screens_survive_a_tiny_terminal():
    @drive(FakeEngine(layers=64))
    async def _(app, pilot):
        await pilot.resize_terminal(24, 12)
        for key in ("f4", "f8", "ctrl+o", "f2", "f1"):
            await pilot.press(key)
        await pilot.resize_terminal(2, 2)
        await pilot.resize_terminal(*SMALL)
        await until(pilot, "Keys and commands")
