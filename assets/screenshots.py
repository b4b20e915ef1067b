"""Take the manual's pictures: a chat about three of kvtui's files, its last answer as an animation, and a replay.

The chat shows the speed that it measured, so take it on a quiet machine. The animation needs Chromium on the PATH.
"""

import asyncio
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import cyclopts
from PIL import Image
from playwright.sync_api import sync_playwright
from textual.pilot import Pilot

from kvtui.corpus.names import join_sources
from kvtui.messages import Listener, NewConversation, Open, Settings
from kvtui.recording.reader import Recording
from kvtui.recording.run import RunRecorder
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
FILM_SIZE, FILM_WIDTH = (120, 30), 1100  # cells, pixels
MOST_FRAMES, FRAME_MS, LAST_FRAME_MS = 24, 350, 3000


class RecordedEngine(Engine):
    def __init__(self, recorder: RunRecorder, log: Path) -> None:
        super().__init__(None, log)
        self.recorder = recorder

    def start(self, listener: Listener) -> None:
        super().start(self.recorder.before(listener))


async def until(pilot: Pilot[None], condition: Callable[[], object]) -> None:
    while not condition():
        await pilot.pause(1)
    await pilot.pause(2)  # the panes follow a little later


async def chat(cache_dir: str, record: Path) -> str:
    settings = Settings(dataset=join_sources(str(ROOT / name) for name in FILES), cache_dir=cache_dir)
    engine = RecordedEngine(RunRecorder(Settings(record=str(record), cache_dir=cache_dir)), record.with_suffix(".log"))
    app = KvtuiApp(engine, settings, first_run=True)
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
    engine.recorder.close()
    return picture


async def replay() -> str:
    """Show the replay at the token that copies the planted height."""
    with Recording(ROOT / "assets" / "needle.kvrec") as recording:
        async with (app := ReplayApp(recording, playing=False)).run_test(size=SIZE) as pilot:
            await pilot.press("ctrl+t")
            app.main.seek(app.main.player.steps[19] + 1)
            await until(pilot, lambda: app.main.inspector.view)
            return app.export_screenshot()


async def last_answer(record: Path) -> list[str]:
    """Replay the recorded answer a token at a time, so that taking the frames does not slow the model."""
    with Recording(record) as recording:
        async with (app := ReplayApp(recording, playing=False)).run_test(size=FILM_SIZE) as pilot:
            await pilot.press("ctrl+t")
            player, frames = app.main.player, []
            steps = [player.steps[step] + 1 for step in recording.turns[-1].steps]
            for place in (*steps[:: -(-len(steps) // MOST_FRAMES)], len(player.events)):
                app.main.seek(place)
                await pilot.pause(0.3)
                await app.workers.wait_for_complete()
                await pilot.pause()
                frames.append(app.export_screenshot())
            return frames


def animate(frames: list[str], path: Path) -> None:
    """All frames share one palette, so that each stores only the pixels that changed."""
    images = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for frame in frames:
            local = re.sub(r"@font-face \{.*?\}", "", frame, flags=re.DOTALL)  # its font would be a download
            page.set_content(f'<body style="margin: 0; width: {FILM_WIDTH}px; background: #292929">{local}')
            images.append(Image.open(io.BytesIO(page.locator("svg").screenshot())).convert("RGB"))
    samples = images[:: max(len(images) // 6, 1)]
    sheet = Image.new("RGB", (images[0].width, images[0].height * len(samples)))
    for index, image in enumerate(samples):
        sheet.paste(image, (0, index * image.height))
    palette = sheet.quantize(255, Image.Quantize.MEDIANCUT)
    first, *rest = (image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images)
    first.save(path, save_all=True, append_images=rest, duration=[FRAME_MS] * len(rest) + [LAST_FRAME_MS], loop=0)


def main(*, cache_dir: str | None = None) -> None:
    os.environ.pop("NO_COLOR", None)
    (ROOT / "assets" / "replay.svg").write_text(asyncio.run(replay()), encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        picture = asyncio.run(chat(cache_dir or folder, record := Path(folder) / "chat.kvrec"))
        (ROOT / "assets" / "screenshot.svg").write_text(picture, encoding="utf-8")
        animate(asyncio.run(last_answer(record)), ROOT / "assets" / "answer.gif")


if __name__ == "__main__":
    app = cyclopts.App(help=__doc__, default_command=main)
    app()
