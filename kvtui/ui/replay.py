"""`kvtui replay`: a recording in the app's panes. It needs no model, cache or torch."""

import gc
import time
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.message import Message
from textual.screen import Screen
from textual.style import Style
from textual.widget import Widget
from textual.widgets import OptionList

from kvtui.messages import Done, Estimate, Examine, Open, Settings
from kvtui.recording.reader import Recording
from kvtui.recording.spool import Spool
from kvtui.ui.actions import REPLAY_ACTIONS
from kvtui.ui.link import Link
from kvtui.ui.phrases import FAINT, MUTED, lines, one_line
from kvtui.ui.player import Player
from kvtui.ui.screens.panes import PaneScreen
from kvtui.ui.shell import Shell, bindings
from kvtui.ui.widgets.key_bar import Key, key_for

FRAME_S = 0.1


def clock(seconds: float) -> str:
    return f"{int(seconds // 60)}:{int(seconds % 60):02d}"


def button(label: str, action: str, style: str = "bold") -> Content:
    return Content.styled(label, style).stylize(Style.from_meta({"@click": f"screen.{action}"}))


class Transport(Widget, can_focus=True):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "screen.step(-1)"),
        Binding("right", "screen.step(1)"),
        Binding("shift+left", "screen.step(-25)"),
        Binding("shift+right", "screen.step(25)"),
        Binding("up", "screen.speed(1)"),
        Binding("down", "screen.speed(-1)"),
        Binding("home", "screen.seek(0)"),
        Binding("end", "screen.seek(1)"),
        Binding("left_square_bracket", "screen.skip(-1)"),
        Binding("right_square_bracket", "screen.skip(1)"),
        Binding("enter", "screen.open_source"),
    ]

    class Dragged(Message):
        def __init__(self, share: float) -> None:
            super().__init__()
            self.share = share

        def can_replace(self, message: Message) -> bool:
            return isinstance(message, Transport.Dragged)

    def __init__(self, player: Player) -> None:
        super().__init__(classes="pane")
        self.player = player
        self.auto_links = False
        self.answer_shares = [player.share(at) for at in player.answers[1:]]

    def render(self) -> Content:
        player, width = self.player, self.size.width
        controls = Content.assemble(
            button("◂ ", "step(-1)"),
            button("▮▮" if player.playing else "▶ ", "play", "bold $text-accent"),
            button(" ▸ ", "step(1)"),
            button(" − ", "speed(-1)", MUTED),
            f"{player.speed:g}×",
            button(" + ", "speed(1)", MUTED),
        )
        where = f"{player.step:,} of {len(player.steps):,}"
        figures = Content.assemble(where, (f" · {clock(player.clock)} of {clock(player.seconds)}", MUTED))
        if controls.cell_length + figures.cell_length > width:
            figures = Content(where)
        return lines(self.timeline(width), controls + " " * (width - controls.cell_length - len(figures)) + figures)

    def timeline(self, width: int) -> Content:
        """With a tick where each answer begins."""
        at = round(self.player.share(self.player.position) * (width - 1))
        ticks = {round(share * (width - 1)) for share in self.answer_shares}
        played = "".join("╋" if x in ticks else "━" for x in range(at))
        rest = "".join("┼" if x in ticks else "─" for x in range(at + 1, width))
        return Content.assemble((played, "$accent"), ("●", "bold $text-accent"), (rest, FAINT))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if (offset := event.get_content_offset(self)) is not None and offset.y == 0:
            self.capture_mouse()
            self.drag(event)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if self.app.mouse_captured is self:
            self.drag(event)

    def on_mouse_up(self) -> None:
        self.release_mouse()

    def drag(self, event: events.MouseEvent) -> None:
        self.post_message(self.Dragged(event.get_content_offset_capture(self).x / max(self.size.width - 1, 1)))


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
            if not (
                isinstance(event, Done) and isinstance(event.command, Examine)
            ):  # it would complete the user's own `Examine`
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
        # Pause while the user inspects a token or has another screen open.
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

    @on(OptionList.OptionSelected, "RetrieverPane")
    def refuse_retriever(self) -> None:
        self.notify("This is a replay: its retrievers are as they were recorded.", markup=False)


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

    def recorded(self) -> tuple[Path | Spool | None, str]:
        return self.recording.path, ""
