from msgspec.structs import replace

from kvtui import messages as m
from kvtui.ui.screens.index import IndexScreen
from tests.ui.fake_engine import SMALL, FakeEngine, drive, screen_text, send, until


class Offering(FakeEngine):
    def estimate(self, settings):
        offers = [
            m.IndexOffer("hnsw", 250_000_000, 28, built=True),
            m.IndexOffer("hnsw+proj", 310_000_000, 400, built=False),
            m.IndexOffer("edge", 1_500_000_000, 30, built=False),
            m.IndexOffer("edge+hnsw", 1_700_000_000, 200, built=False),
            m.IndexOffer("qdrant", 1_600_000_000, 60, built=False, obstacle="no --url"),
        ]
        return replace(super().estimate(settings), indexes=offers)


def test_the_prefill_screen_offers_each_index_with_its_size_and_time():
    engine = Offering(hold=(m.Open,))

    @drive(engine, SMALL, wait_for="hnsw+proj 310 MB, 7 min", first_run=True)
    async def _(app, pilot):
        for shown in ("hnsw (built)", "edge 1.5 GB, 30 s", "edge+hnsw 1.7 GB", "qdrant (no --url)", "Start"):
            assert shown in screen_text(app)
        await pilot.click("#index-1")
        await pilot.click("#index-4")
        await pilot.click("#start")
        await until(pilot, lambda: engine.held == [m.Open(m.Settings(), True, ("hnsw+proj",))])


def test_a_build_starts_at_once_can_be_stopped_and_resumed_and_shows_its_report():
    engine, answers = FakeEngine(hold=(m.BuildIndex,)), []

    @drive(engine, SMALL)
    async def _(app, pilot):
        app.push_screen(IndexScreen(app.link, "hnsw+proj+tailm"), answers.append)
        await until(pilot, lambda: engine.held == [m.BuildIndex("hnsw+proj")])
        engine.emit(m.Progress("index", "Building the graphs", 3, 112, "heads"))
        await until(pilot, "3 of 112 heads")
        await pilot.press("escape")
        await until(pilot, "Resume")
        await pilot.press("enter")
        await until(pilot, lambda: engine.held)
        engine.emit(m.IndexBuilt("hnsw+proj", "Recall is [b]0.97."))
        engine.release()
        await until(pilot, "Recall is [b]0.97.")
        await pilot.pause(0.3)  # a button ignores a second press while it shows the first
        await pilot.press("enter")
        await until(pilot, lambda: answers == [True])


def test_an_upload_names_the_server_and_waits_for_enter():
    engine = FakeEngine(hold=(m.BuildIndex,))

    @drive(engine, url="http://localhost")
    async def _(app, pilot):
        await send(pilot, "/qdrant+hnsw")
        await until(pilot, "keys and values to http://localhost:6333")
        assert not engine.held
        await pilot.press("enter")
        await until(pilot, lambda: engine.held == [m.BuildIndex("qdrant+hnsw")])


def test_the_report_of_an_index_that_the_prefill_built_reaches_the_conversation():
    engine = FakeEngine(hold=(m.Open,))

    @drive(engine, wait_for=lambda: engine.held)
    async def _(app, pilot):
        engine.emit(m.IndexBuilt("hnsw", "Recall is 0.97."))
        engine.release()
        await until(pilot, "Try asking")
        assert "hnsw: Recall is 0.97." in screen_text(app)


def test_the_api_key_is_set_without_being_shown():
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        await pilot.press("f2")
        await until(pilot, "Qdrant API key")
        app.screen.query_one("#key").focus()
        await pilot.press(*"hunter2")
        assert "hunter2" not in screen_text(app)
        await pilot.press("enter")
        await until(pilot, lambda: engine.settings.api_key == m.Secret("hunter2"))
        assert "hunter2" not in repr(engine.settings)
