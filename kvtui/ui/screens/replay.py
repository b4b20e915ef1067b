"""The main screen's panes, with a recording's controls in place of the prompt."""

import time
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content

from kvtui.messages import Done, Estimate, Examine, Open, Settings
from kvtui.recording.reader import Recording
from kvtui.ui.link import Link
from kvtui.ui.panes.transport import Transport
from kvtui.ui.phrases import one_line
from kvtui.ui.player import Player
from kvtui.ui.screens.panes import PaneScreen
from kvtui.ui.widgets.key_bar import Key, key_for

FRAME_S = 0.1


class ReplayScreen(PaneScreen):
    AUTO_FOCUS = "Transport"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "play"),
        Binding("less_than_sign", "speed(-1)"),
        Binding("greater_than_sign", "speed(1)"),
        *(Binding(str(tenth), f"seek({tenth / 10})") for tenth in range(10)),
    ]
    KEYS: ClassVar[list[Key]] = [
        key_for("help"),
        ("Space", "Play", "screen.play"),
        ("←→", "Step", "screen.step(1)"),
        ("↑↓", "Speed", "screen.speed(1)"),
        ("0-9", "Seek", ""),
        *map(key_for, ("view", "inspect", "export", "analyze")),
    ]

    def __init__(self, recording: Recording, playing: bool) -> None:
        self.recording, self.player = recording, Player(recording)
        link = Link(self.player, recording.settings or Settings(), rationed=False)
        super().__init__(link, partial(recording.step, indices=False), recording.text)
        self.controls = Transport(self.player)
        self.player.playing, self.ticked = playing, 0.0
        self._shown: tuple[bool, int] | None = None

    def compose(self) -> ComposeResult:
        self.on_resize()
        yield from self.panes(self.controls)

    def on_mount(self) -> None:
        self.controls.border_title = Content(f"Replay of {one_line(self.recording.path.name)}")
        if self.recording.cut:
            self.controls.border_subtitle = Content.styled("! cut short", "$text-warning")
            self.notify(one_line(self.recording.cut_notice), severity="warning", timeout=8, markup=False)
        self.link.fallback = self
        self.link.start(self.link.receive)
        self.seek(self.player.stops[0])
        self.set_interval(FRAME_S, self.tick)

    def go(self, position: int) -> None:
        player = self.player
        if player.must_rewind(position):
            self.link.receive(player.ready)
            self.inspector.count = player.first_step(position)
        for event in player.move_to(position):
            if not (isinstance(event, Done) and isinstance(event.command, Examine)):  # it would answer ours
                self.link.receive(event)
        player.playing &= not player.ended
        self.controls.refresh()

    def seek(self, position: int) -> None:
        self.go(position)
        self.inspector.release()
        self.player.clock = self.player.times[position - 1] if position else 0.0
        self.ticked = time.monotonic()

    def tick(self) -> None:
        now, before = time.monotonic(), self.ticked
        self.ticked = now
        # What is under the cursor, or under another screen, must not be played away.
        self.player.playing &= not self.inspector.engaged and self.app.screen is self
        if self.player.playing and (position := self.player.after(now - before)) != self.player.position:
            self.go(position)
        if (state := (self.player.playing, int(self.player.clock))) != self._shown:
            self._shown = state
            self.controls.refresh()

    def finished(self, done: Done) -> None:
        if done.outcome == "failed" and isinstance(done.command, Examine):
            self.notify(done.error, markup=False)
        elif done.outcome == "failed" and not isinstance(done.command, Open | Estimate):
            self.conversation.note(done.error, "error")

    def action_play(self) -> None:
        if self.player.ended:
            self.seek(self.player.stops[0])
        self.player.playing = not (self.player.playing or self.player.ended)
        if self.player.playing:
            self.inspector.release()
        self.controls.refresh()

    def action_step(self, by: int) -> None:
        self.player.playing = False
        self.seek(self.player.stop_from_here(by))

    def action_seek(self, share: float) -> None:
        self.seek(self.player.stop_at(share))

    def action_skip(self, by: int) -> None:
        self.seek(self.player.answer_from_here(by))

    def action_speed(self, by: int) -> None:
        self.player.change_speed(by)
        self.controls.refresh()

    def on_transport_dragged(self, event: Transport.Dragged) -> None:
        self.action_seek(event.share)

    def on_retriever_pane_chosen(self) -> None:
        self.notify("This is a replay: its retrievers are as they were recorded.", markup=False)
