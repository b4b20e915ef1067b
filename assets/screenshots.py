"""Take the README's two screenshots: a chat about three of kvtui's files, and a replay.

The chat shows the speed that it measured, so take it on a quiet machine.
"""

import asyncio
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import cyclopts
from textual.pilot import Pilot

from kvtui.corpus.names import join_sources
from kvtui.messages import NewConversation, Open, Settings
from kvtui.recording.reader import Recording
from kvtui.session.worker import Engine
from kvtui.ui.app import KvtuiApp
from kvtui.ui.replay import ReplayApp

ROOT, SIZE = Path(__file__).parents[1], (120, 40)
FILES = ("kvtui/ui/pacing.py", "kvtui/ui/inspector/zoom.py", "kvtui/ui/widgets/key_bar.py")
QUESTIONS = (
    "What number is assigned to FRAME_S?",
    "Why does kvtui limit how often it draws? Answer in one sentence.",
    "Show the code of the take method of Inbox.",
)


async def until(pilot: Pilot[None], condition: Callable[[], object]) -> None:
    while not condition():
        await pilot.pause(1)
    await pilot.pause(2)  # the panes follow a little later


async def chat(cache_dir: str) -> str:
    settings = Settings(dataset=join_sources(str(ROOT / name) for name in FILES), cache_dir=cache_dir)
    app = KvtuiApp(engine := Engine(None, Path(cache_dir) / "screenshots.log"), settings, first_run=True)
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, lambda: app.link.machine and not app.link.jobs)
        app.pop_screen()
        app.link.send(Open(settings, build=True))
        app.link.send(NewConversation())  # without the notices of opening
        for question in QUESTIONS:
            await until(pilot, lambda: not app.link.jobs)
            app.main.ask(question)
        await until(pilot, lambda: not app.link.jobs and app.main.inspector.view and not app.main.inspector.view.step)
        picture = app.export_screenshot()
    engine.close(5)
    return picture


async def replay() -> str:
    """Show the replay at the token that copies the planted height."""
    with Recording(ROOT / "assets" / "needle.kvrec") as recording:
        async with (app := ReplayApp(recording, playing=False)).run_test(size=SIZE) as pilot:
            await pilot.press("ctrl+t")
            app.main.seek(app.main.player.steps[19] + 1)
            await until(pilot, lambda: app.main.inspector.view)
            return app.export_screenshot()


def main(*, cache_dir: str | None = None) -> None:
    os.environ.pop("NO_COLOR", None)
    (ROOT / "assets" / "replay.svg").write_text(asyncio.run(replay()), encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        picture = asyncio.run(chat(cache_dir or folder))
    (ROOT / "assets" / "screenshot.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    app = cyclopts.App(help=__doc__, default_command=main)
    app()
