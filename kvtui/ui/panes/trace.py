"""One head's picks: a row per step, the whole context across."""

from bisect import bisect_right
from typing import TYPE_CHECKING

from rich.segment import Segment
from textual import events
from textual.content import Content

from kvtui.ui.colours import EMPTY, Ramp, level
from kvtui.ui.link import Link
from kvtui.ui.phrases import brief, one_line
from kvtui.ui.widgets.picture import DIM, Line, Picture, axis, remark

if TYPE_CHECKING:
    from kvtui.ui.picks import AnswerPicks

FLOOR = 0.001


class TracePane(Picture):
    BORDER_TITLE = "Step × position"

    def __init__(self, link: Link) -> None:
        super().__init__(classes="pane")
        self.link = link
        self.picks: AnswerPicks | None = None
        self.head = (0, 0)
        self.left = 0  # the width of the step numbers

    def show(self, picks: "AnswerPicks | None", head: tuple[int, int], pinned: bool) -> None:
        self.picks, self.head = picks, head
        title, subtitle = self.BORDER_TITLE, ""
        if picks and picks.watched and self.link.ready:
            title = f"Layer {self.link.ready.layers[head[0]]}, head {head[1]}: step × position"
            subtitle = "pinned" if pinned else "following the strongest"
        if (title, subtitle) != (self.border_title, self.border_subtitle or ""):
            self.border_title, self.border_subtitle = title, subtitle
        self.redraw()

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        picks, room = self.picks, height - 2
        if picks is None or not picks.watched:
            return remark("Where in the text one head looked, token by token.", width, height)
        if not picks.rows:
            reason = f"{one_line(picks.retriever)} gives no picks to draw. Ctrl+R goes to the next retriever."
            return remark(reason, width, height)
        self.left = max(len(str(picks.steps)), 2) + 1
        across = width - self.left
        if room < 1 or across < 1:
            return []
        density = 2 if picks.steps > room and ramp.coloured else 1
        rows = min(picks.steps, room * density)
        levels = [[level(value, FLOOR) for value in row] for row in picks.trace(self.head, rows, across)]
        levels.append([EMPTY] * across)
        lines = [
            [
                Segment(f"{-(-top * picks.steps // rows) + 1:>{self.left - 1}} ", DIM),
                *ramp.row(levels[top], levels[top + density - 1]),
            ]
            for top in range(0, rows, density)
        ]
        ticks = [(across * part // 4, brief(picks.context_tokens * part // 4)) for part in range(5)]
        margin = Segment(" " * self.left)
        return [*lines, [margin, Segment(axis(ticks, across), DIM)], [margin, *ramp.legend("0.1%", "100%", across)]]

    def on_mouse_move(self, event: events.MouseMove) -> None:
        """Names the file under the pointer."""
        offset, ready = event.get_content_offset(self), self.link.ready
        self.tooltip = None
        if offset and ready and self.picks and self.picks.rows and offset.x >= self.left:
            position = (offset.x - self.left) * ready.context_tokens // (self.size.width - self.left)
            files = ready.files[: bisect_right(ready.files, position, key=lambda file: file.start)]
            self.tooltip = Content(f"token {position:,}" + (f" in {one_line(files[-1].name)}" if files else ""))
