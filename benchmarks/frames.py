"""Timing the frames of a headless app."""

import time
from typing import Any


class TimedFrames:
    """A mixin for an app. It makes each frame's escape codes, which a headless app skips, and notes the CPU time."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.frames: list[float] = []

    def _display(self, screen: object, update: object) -> None:
        if hasattr(update, "render_segments"):
            update.render_segments(self.console)
            self.frames.append(time.process_time())
