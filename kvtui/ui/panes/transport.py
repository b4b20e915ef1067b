"""A replay's controls, where the prompt would be."""

from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.message import Message
from textual.style import Style
from textual.widget import Widget

from kvtui.ui.phrases import FAINT, MUTED, lines
from kvtui.ui.player import Player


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
