import pytest

from kvtui import messages as m
from kvtui.kv.locks import Hold
from tests.ui.fake_engine import SMALL, FakeEngine, drive, screen_text, send, until, write_caches


@pytest.fixture
def folders(tmp_path):
    return write_caches(tmp_path)


def on_the_cache_screen(engine, folders, **settings):
    """With the first of them open."""

    def run(scenario):
        @drive(engine, SMALL, cache_dir=str(folders[0].parents[2]), saved=str(folders[0]), **settings)
        async def _(app, pilot):
            await send(pilot, "/caches")
            await until(pilot, "3 caches")
            await scenario(app, pilot)

    return run


def test_each_cache_is_listed_and_opens_with_its_own_model_and_the_retriever_that_was_asked_for(folders):
    engine = FakeEngine(tails=())

    @on_the_cache_screen(engine, folders, retriever="native+tailm")
    async def _(app, pilot):
        rows = [" ".join(row.split()) for row in screen_text(app).splitlines()[3:6]]
        assert rows[0].startswith("│ niah granite-4.0-350m 30,720") and "just now ● open" in rows[0]
        assert "[b]moby[b]" in rows[1] and "int8 262,144" in rows[1] and "kB 3 h ago" in rows[1]
        assert "12 d ago unfinished" in rows[2]
        await pilot.press("down", "enter")
        await until(pilot, lambda: app.screen is app.main)
        opened = engine.commands(m.Open)[-1].settings
        assert (opened.saved, opened.model, opened.weights) == (str(folders[1]), "Qwen/Qwen3.5-9B", "int8")
        assert (opened.retriever, app.link.settings.retriever) == ("native+tailm", "native")
        await pilot.press("ctrl+l")
        await until(pilot, "3 caches")
        await pilot.press("end", "enter")
        await until(pilot, "Read a text once")
        assert app.screen.chosen().dataset == "/code/engine"


def test_deleting_asks_first_spares_one_in_use_and_closes_the_open_one(folders):
    engine, elsewhere = FakeEngine(), Hold(folders[1])

    @on_the_cache_screen(engine, folders)
    async def _(app, pilot):
        await pilot.press("d")
        await until(pilot, "Delete the cache of niah")
        await pilot.press("enter", "down", "d", "left", "enter")
        await until(pilot, "A running kvtui")
        assert "in use" in screen_text(app)
        assert not engine.commands(m.Close) and all(folder.exists() for folder in folders)
        await pilot.press("up", "delete", "left", "enter")
        await until(pilot, "2 caches")
        assert engine.commands(m.Close) and app.link.ready is None
        assert [folder.exists() for folder in folders] == [False, True, True]

    elsewhere.release()


def test_served_prompts_are_listed_and_deleted_but_not_opened(folders):
    (served := folders[0].parents[2] / "served-prompts").mkdir()
    (served / "index.sqlite").write_bytes(b"index")
    engine = FakeEngine()

    @drive(engine, SMALL, cache_dir=str(served.parent), saved=str(folders[0]))
    async def _(app, pilot):
        await send(pilot, "/caches")
        await until(pilot, "4 caches")
        await pilot.press("enter")
        await until(pilot, "Only `kvtui serve` uses")
        await pilot.press("d")
        await until(pilot, "Delete the cache of served prompts?")
        await pilot.press("left", "enter")
        await until(pilot, "3 caches")
        assert (served.exists(), len(engine.commands(m.Open))) == (False, 1)


def test_a_damaged_cache_is_not_opened_and_a_failed_open_is_told(folders):
    next(folders[1].glob("kv-*")).write_bytes(b"cut")
    engine = FakeEngine()

    @on_the_cache_screen(engine, folders)
    async def _(app, pilot):
        await pilot.press("down", "enter")
        await until(pilot, lambda: "3 bytes where" in str(app.screen.outcome.content))
        assert len(engine.commands(m.Open)) == 1
        engine.fail[m.Open], app.screen.list.open_folder = "No network.", None
        await pilot.press("up", "enter")
        await until(pilot, "✗ No network.")
        await until(pilot, "3 caches")
