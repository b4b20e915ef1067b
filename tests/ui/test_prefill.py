from msgspec.structs import replace

from kvtui import messages as m
from kvtui.corpus.text import text_digest
from kvtui.ui.panes import cache as cache_pane
from kvtui.ui.panes.cache import CachePane
from tests.documents import write
from tests.ui.fake_engine import MACHINE, SMALL, FakeEngine, drive, screen_text, until


def test_one_enter_leads_from_a_first_run_to_a_chat():
    engine = FakeEngine(hold=(m.Machine, m.Estimate, m.Open))

    @drive(engine, SMALL, wait_for="Estimating", first_run=True)
    async def _(app, pilot):
        await pilot.press("enter", "enter")
        await until(pilot, "Loading torch")
        assert engine.held == [m.Open(m.Settings(), build=True)]
        engine.emit(MACHINE, m.Progress("download", "Weights", 200_000_000, 700_000_000, "bytes", 75))
        await until(pilot, "200 MB of 700 MB · 1 min 15 s left")
        await pilot.press("f4", "f1")  # neither may get in the way
        engine.release()
        await pilot.press("escape")
        await until(pilot, "Try asking")
        assert "numba kernel" in screen_text(app)
        assert app.focused is app.main.prompt


def test_esc_cancels_a_prefill_and_keeps_the_form():
    engine = FakeEngine(hold=(m.Open,))

    @drive(engine, SMALL, wait_for="705 MB", first_run=True, dataset="notes", retriever="native+tailm")
    async def _(app, pilot):
        await pilot.press("enter")
        engine.emit(m.Progress("gate", "Gating", 1, 8, "questions"))
        await until(pilot, "1 of 8 questions")
        await pilot.press("escape")
        await until(pilot, "untick tailM")
        await pilot.click("#tail")
        await pilot.click("#start")
        await until(pilot, lambda: engine.held == [m.Open(m.Settings(dataset="notes"), True)])


def test_trust_in_remote_code_does_not_pass_to_another_model():
    engine = FakeEngine(hold=(m.Estimate,))

    @drive(engine, wait_for="Estimating", first_run=True, trust_remote_code=True)
    async def _(app, pilot):
        await until(pilot, lambda: engine.held == [m.Estimate(m.Settings(trust_remote_code=True))])
        app.screen.model.field.fill("half/typed")
        await until(pilot, lambda: engine.held[-1] == m.Estimate(m.Settings(model="half/typed")))


def test_only_the_estimate_for_what_is_on_screen_is_shown():
    engine = FakeEngine(hold=(m.Estimate,))

    @drive(engine, wait_for="Estimating", first_run=True)
    async def _(app, pilot):
        app.screen.context.fill("4k")
        await until(pilot, lambda: engine.held == [m.Estimate(m.Settings(context=4096))])
        fresh = replace(engine.estimate(m.Settings(context=4096)), left_out="3 files were left out.")
        engine.emit(fresh, engine.estimate(m.Settings()))
        await until(pilot, "4,096 tokens")
        assert "! 3 files were left out." in screen_text(app)
        app.screen.context.fill("lots")
        await until(pilot, "'lots' is not a number of tokens")
        await pilot.press("enter")
        assert not engine.commands(m.Open)


def test_a_missing_cache_opens_the_form_filled_in():
    engine = FakeEngine(prefilled=False)

    @drive(engine, wait_for="2,048 tokens", dataset="notes", context=2048, system="Be\nbrief", n_retrieved=64)
    async def _(app, pilot):
        await pilot.press("enter")
        await until(pilot, "Try asking")
        given = m.Settings(dataset="notes", context=2048, system="Be\nbrief", n_retrieved=64)
        assert engine.commands(m.Open) == [m.Open(given, build) for build in (False, True)]


def test_weights_are_chosen_by_key_or_click_and_estimated():
    engine = FakeEngine()

    @drive(engine, SMALL, wait_for="● int8", first_run=True, weights="int8")
    async def _(app, pilot):
        await pilot.click("#weights", offset=(3, 0))
        await until(pilot, lambda: engine.commands(m.Estimate)[-1].settings.weights is None)
        await pilot.press("right", "right", "enter", "enter")
        await until(pilot, "Try asking")
        assert engine.settings == m.Settings(weights="int4")


def test_a_failed_open_shows_its_error_on_the_form():
    @drive(FakeEngine(fail={m.Open: "There is no file notes."}), SMALL, wait_for="✗ There is no file notes.")
    async def _(app, pilot):
        assert "Start" in screen_text(app).splitlines()[-2]
        await pilot.press("escape")
        await until(pilot, "No text is open")


def test_a_model_and_a_file_are_picked_from_lists(tmp_path, monkeypatch):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "[b]day\x1b[2J.txt").write_text("text")
    monkeypatch.chdir(tmp_path)
    engine = FakeEngine()

    @drive(engine, wait_for="recommended", first_run=True)
    async def _(app, pilot):
        app.screen.model.field.focus()
        await pilot.press("down", "down", "enter")
        app.screen.dataset.field.focus()
        await pilot.press("down", "up", "up", "enter")
        await until(pilot, "▸ logs")
        await pilot.press("down", "right")
        await until(pilot, "[b]day[2J.txt")
        await pilot.press("down", "enter")
        assert "\x1b" not in screen_text(app)
        await pilot.press("enter")
        await until(pilot, "Try asking")
        assert engine.settings.model == MACHINE.models[1].name
        assert engine.settings.dataset == str(tmp_path / "logs" / "[b]day\x1b[2J.txt")


def test_skips_and_changes_are_listed_and_the_older_cache_opens():
    engine = FakeEngine(hold=(m.Estimate,))

    @drive(engine, wait_for="Estimating", first_run=True, dataset="book\nnotes.md", saved="the last one")
    async def _(app, pilot):
        settings = m.Settings(dataset="book\nnotes.md")
        await until(pilot, lambda: engine.held == [m.Estimate(settings)])
        older = m.OlderCache("cache/book/older", m.Changes(["ch1.md"], ["[b]ch2.md"]))
        skipped = [("a.png", "binary"), ("b.png", "binary"), (".env", "may hold secrets")]
        engine.emit(replace(engine.estimate(settings), older=older, skipped=skipped))
        await until(pilot, "Since the last prefill: changed ch1.md; added [b]ch2.md.")
        shown = screen_text(app)
        assert all(part in shown for part in ("book; notes.md", "binary: a.png, b.png", "may hold secrets: .env"))
        await pilot.click("#older")
        await until(pilot, "Try asking")
        assert engine.commands(m.Open) == [m.Open(replace(settings, saved=older.folder), True)]


def test_the_preview_shows_each_file_and_leaves_one_out():
    engine, settings = FakeEngine(hold=(m.Estimate,)), m.Settings(dataset="book")
    files = [m.FilePreview("a.md", 1200, "[b]first text"), m.FilePreview("b[1].md", 34, "second text")]
    fewer = replace(settings, exclude=(r"/b\[1\].md",))

    @drive(engine, SMALL, wait_for="Estimating", first_run=True, dataset="book")
    async def _(app, pilot):
        await until(pilot, lambda: engine.held == [m.Estimate(settings)])
        engine.emit(replace(engine.estimate(settings), preview=files))
        await until(pilot, "Preview")
        await pilot.click("#preview")
        await until(pilot, "[b]first text")
        assert "1,200  a.md" in screen_text(app)
        await pilot.press("down")
        await until(pilot, "second text")
        await pilot.press("space")
        await until(pilot, lambda: engine.held[-1] == m.Estimate(fewer))
        engine.emit(replace(engine.estimate(fewer), preview=files[:1], skipped=[("b[1].md", "excluded")]))
        await until(pilot, "left out  b[1].md")
        await pilot.press("escape", "enter")
        await until(pilot, lambda: engine.commands(m.Open) == [m.Open(fewer, True)])


def test_a_browsed_path_that_is_not_utf8_is_refused_on_the_form():
    engine = FakeEngine()

    @drive(engine, wait_for="705 MB", first_run=True)
    async def _(app, pilot):
        app.screen.browsed("/caf\udce9")
        await pilot.press("enter")
        await until(pilot, r"/caf\xe9, is not UTF-8")
        assert not engine.commands(m.Open)


def test_a_url_is_not_cloned_while_it_is_typed():
    engine = FakeEngine()

    @drive(engine, wait_for="705 MB", first_run=True)
    async def _(app, pilot):
        app.screen.dataset.field.focus()
        app.screen.dataset.field.value = "notes ; https://example.invalid/a"
        await until(pilot, "Press Enter when the URL is whole")
        assert len(engine.commands(m.Estimate)) == 1
        await pilot.press("enter")
        await until(pilot, lambda: len(engine.commands(m.Estimate)) == 2)
        assert engine.commands(m.Estimate)[1].settings.dataset == "notes\nhttps://example.invalid/a"


def test_the_cache_pane_names_a_file_that_changes_while_the_app_is_open(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_pane, "EVERY_S", 0.02)
    engine = FakeEngine()
    engine.files = [replace(file, characters=4, digest=text_digest("text")) for file in engine.files]
    write(tmp_path, {"log.md": "text", "notes.md": "text"})

    @drive(engine, dataset=str(tmp_path))
    async def _(app, pilot):
        write(tmp_path, {"notes.md": "other text"})
        await until(pilot, "changed notes.md")
        assert "log.md" not in str(app.main.query_one(CachePane).render())
        await pilot.resize_terminal(80, 24)  # the pane is out of sight
        await until(
            pilot, lambda: "files changed: F5" in screen_text(app) and "changed notes.md" not in screen_text(app)
        )
        write(tmp_path, {"notes.md": "text"})
        await until(pilot, lambda: "changed" not in screen_text(app))
        write(tmp_path, {"notes.md": "other text"})
        await until(pilot, "files changed")
        engine.hold = (m.Open,)
        await pilot.press("f5")
        engine.emit(m.Closed())
        await until(pilot, lambda: "changed" not in screen_text(app))
        await pilot.press("escape")
        await until(pilot, "Stopped before the text was up to date. Press F5")


def test_typing_on_the_prefill_screen_goes_to_the_text_field():
    @drive(FakeEngine())
    async def _(app, pilot):
        await pilot.press("ctrl+o")
        await until(pilot, "705 MB")
        await pilot.press(*"my notes")
        assert app.screen.dataset.field.value == "my notes"


def test_a_long_error_is_shown_whole_on_a_small_terminal():
    @drive(FakeEngine(), (80, 24))
    async def _(app, pilot):
        app.offer_prefill(app.link.wanted, "The weights do not fit. " * 14 + "Choose fewer bits.")
        await until(pilot, lambda: getattr(app.screen, "estimated", None))
        await pilot.pause()
        assert all(part in screen_text(app) for part in ("Model", "✗ The weights", "bits.", "Chat with no text"))
