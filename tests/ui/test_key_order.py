"""Keys that arrive in one read, as over a slow link."""

from textual import events

from kvtui import messages as m
from tests.ui.fake_engine import SUGGESTIONS, FakeEngine, drive, until


def at_once(app, *keys):
    for key in keys:
        app.post_message(events.Key({"/": "slash"}.get(key, key), key if len(key) == 1 else None))


def test_keys_in_one_read_act_as_they_would_one_by_one(monkeypatch):
    monkeypatch.setattr("kvtui.ui.terminal._DRAIN_TIMEOUT_S", 10)  # a busy machine can take longer to open a screen
    engine = FakeEngine()

    @drive(engine)
    async def _(app, pilot):
        at_once(app, "down", "down", "enter")
        await until(pilot, "first token")
        await until(pilot, lambda: not app.link.jobs)
        at_once(app, *"Whx", "backspace", *"y?", "home", *"So", "enter")
        await until(pilot, lambda: len(engine.commands(m.Ask)) == 2 and not app.link.jobs)
        assert [ask.prompt for ask in engine.commands(m.Ask)] == [SUGGESTIONS[1], "SoWhy?"]
        at_once(app, "down", *"/top", "down", "enter")  # a slash leads from the suggestions back to the prompt
        await until(pilot, lambda: engine.settings.retriever == "topk")
        at_once(app, *"/n", "enter", *"64", "enter")  # into a screen that is not there yet
        await until(pilot, lambda: engine.settings.n_retrieved == 64)
