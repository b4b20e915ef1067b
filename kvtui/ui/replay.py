"""`kvtui replay`: a recording in the app's panes. It needs no model, cache or torch."""

import gc
from pathlib import Path
from typing import ClassVar

from textual.binding import BindingType
from textual.screen import Screen

from kvtui.recording.reader import Recording
from kvtui.ui.actions import REPLAY_ACTIONS
from kvtui.ui.screens.replay import ReplayScreen
from kvtui.ui.shell import Shell, bindings


class ReplayApp(Shell):
    ACTIONS, LIVE = REPLAY_ACTIONS, False
    BINDINGS: ClassVar[list[BindingType]] = bindings(REPLAY_ACTIONS)
    main: ReplayScreen

    def __init__(self, recording: Recording, cache_dir: Path | None = None, playing: bool = True) -> None:
        """The analysis looks in `cache_dir` for a cache that has moved."""
        super().__init__()
        recording.require_ready()
        self.recording, self.cache_dir, self.playing = recording, cache_dir, playing

    def get_default_screen(self) -> Screen:
        self.main = ReplayScreen(self.recording, self.playing)
        return self.main

    def on_ready(self) -> None:
        if not self.is_headless:
            gc.freeze()  # a collection that went through the recording's events would take longer than a seek

    @property
    def recording_path(self) -> Path:
        return self.recording.path
