"""The app against the real engine, on a tiny model."""

import asyncio
import time

from kvtui.session.worker import Engine
from kvtui.ui.app import KvtuiApp
from tests.ui.fake_engine import screen_text, send


async def shown(pilot, text):
    deadline = time.monotonic() + 180  # only so that a failure does not hang
    while text not in screen_text(pilot.app):
        assert time.monotonic() < deadline, f"Never came: {text}\n{screen_text(pilot.app)}"
        await asyncio.sleep(0.1)


def test_one_enter_leads_to_a_chat_and_a_failed_open_leaves_it_readable(settings_for, tmp_path):
    engine = Engine("cpu")

    async def scenario():
        app = KvtuiApp(engine, settings_for(retriever="native+tailm", n_retrieved=16), first_run=True)
        async with app.run_test(size=(120, 40)) as pilot:
            await pilot.press("enter")
            await shown(pilot, "tailM corrects")
            await send(pilot, "Why?")
            await shown(pilot, "prose600.txt:")
            await shown(pilot, "12 tokens")
            await pilot.press("f8")
            await shown(pilot, "Same top token")
            await pilot.press("escape", "ctrl+o")
            (tmp_path / "other.txt").write_text("Another text.")
            (tmp_path / "cache" / "other.txt").write_text("A file where its cache's folder should go.")
            app.screen.dataset.field.fill(str(tmp_path / "other.txt"))
            await pilot.press("enter")
            await shown(pilot, "Cannot write")
            await pilot.press("escape")
            await shown(pilot, "no text is open")
            assert "› Why?" in screen_text(app)

    try:
        asyncio.run(scenario())
    finally:
        engine.close(30)
