"""`kvtui replay`: a recording in the app's panes. It needs no model, cache or torch."""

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

    def __init__(self, recording: Recording, playing: bool = True) -> None:
        super().__init__()
        recording.require_ready()
        self.recording, self.playing = recording, playing

    def get_default_screen(self) -> Screen:
        self.main = ReplayScreen(self.recording, self.playing)
        return self.main

    @property
    def recording_path(self) -> Path:
        return self.recording.path
