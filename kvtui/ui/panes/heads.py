"""The layer × head grid, and the choice of the head that the trace shows."""

from bisect import bisect_right
from typing import TYPE_CHECKING, ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content

from kvtui.messages import Answered, AnswerStarted, Ask, Closed, Done, Event, NewConversation, Ready, Tokens
from kvtui.ui.colours import EMPTY, MARKED, Ramp, level
from kvtui.ui.link import Link
from kvtui.ui.panes.trace import TracePane
from kvtui.ui.phrases import percent
from kvtui.ui.widgets.pace import Pace
from kvtui.ui.widgets.picture import DIM, Line, Picture, axis, bin_starts, remark

if TYPE_CHECKING:
    from kvtui.ui.picks import AnswerPicks, Summary

FLOOR = 0.01
GUTTER = 3
TITLES = {"now": "focus now", "mean": "mean focus of the answer", "peak": "peak focus of the answer"}


def cells_of(starts: list[int], item: int) -> list[int]:
    first = starts[bisect_right(starts, item) - 1]
    return [cell for cell, start in enumerate(starts) if start == first]


class HeadsPane(Picture, can_focus=True):
    BORDER_TITLE = "Heads"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1, 0)"),
        Binding("right", "move(1, 0)"),
        Binding("up", "move(0, -1)"),
        Binding("down", "move(0, 1)"),
        Binding("f", "follow"),
        Binding("m", "summary"),
    ]

    def __init__(self, link: Link, trace: TracePane) -> None:
        super().__init__(classes="pane")
        self.link, self.trace = link, trace
        self.picks: AnswerPicks | None = None
        self.pinned: tuple[int, int] | None = None
        self.pace = Pace(self, self.update)
        self.streaming = False
        self.after_answer: Summary = "mean"
        # As last drawn: the first layer of each column, the first head of each row, and rows per line.
        self.columns: list[int] = []
        self.rows: list[int] = []
        self.density = 1

    def on_mount(self) -> None:
        self.link.follow(self)

    def hear(self, event: Event) -> None:
        match event:
            case Ready():
                self.pinned = None
                self.styles.height = max(event.heads, 4) + 4
                self.begin()
            case Closed() | Done(command=NewConversation(), outcome="ok"):
                self.begin()
            case AnswerStarted():
                self.begin()
                self.streaming = True
            case Tokens() if self.picks:
                if self.link.live:
                    self.pace.request()
                return
            case Answered() | Done(command=Ask()) if self.streaming:
                self.streaming = False
            case _:
                return
        self.update()

    def begin(self) -> None:
        from kvtui.ui.picks import AnswerPicks

        ready = self.link.ready
        self.picks = AnswerPicks(len(ready.layers), ready.heads, ready.context_tokens) if ready else None

    @property
    def summary(self) -> "Summary":
        return "now" if self.streaming else self.after_answer

    @property
    def head(self) -> tuple[int, int]:
        return self.pinned or (self.picks.strongest() if self.picks else (0, 0))

    def update(self) -> None:
        watched = self.picks and self.picks.watched
        title = f"Heads: {TITLES[self.summary]}" if watched else "Heads"
        if title != self.border_title:
            self.border_title = Content(title)
        self.trace.show(self.picks, self.head, pinned=self.pinned is not None)
        self.redraw()

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        picks, ready, room = self.picks, self.link.ready, height - 2
        self.columns = []
        if self.streaming and not self.link.live:
            return remark("Drawn when the answer ends. /live draws as it goes.", width, height)
        if picks is None or ready is None or not picks.watched:
            unwatched = picks is not None and picks.steps > 0
            hint = "Ask a question, and each head lights up by its attention on the text."
            return remark("This answer was made while the heads were hidden." if unwatched else hint, width, height)
        if room < 1 or width <= GUTTER:
            return []
        layers, heads = picks.shape
        self.density = 2 if heads > room and ramp.coloured else 1
        self.columns = bin_starts(layers, width - GUTTER, stretch=4)
        self.rows = bin_starts(heads, room * self.density, stretch=1)
        values = picks.grid(self.summary, self.columns, self.rows)
        labels = [(x, str(ready.layers[self.columns[x]])) for x in range(0, len(self.columns), 4)]
        marker = Style(color=ramp.colours[MARKED].rich_color)
        focus = percent(float(picks.focus(self.summary)[self.head]))
        return [
            [Segment("L→ " + axis(labels, len(self.columns)), DIM)],
            *self.grid(ramp, [[level(value, FLOOR) for value in row] for row in values]),
            [Segment(" " * GUTTER), *ramp.legend("1%", "100%", width - GUTTER - 8), Segment(f"  ◆ {focus}", marker)],
        ]

    def grid(self, ramp: Ramp, levels: list[list[int]]) -> list[Line]:
        xs, y = cells_of(self.columns, self.head[0]), cells_of(self.rows, self.head[1])[0]
        x = xs[(len(xs) - 1) // 2]
        if self.density == 2:
            levels[y][x] = MARKED  # a glyph would cover two heads
            levels.append([EMPTY] * len(self.columns))
        lines = []
        for top in range(0, len(self.rows), self.density):
            row = levels[top]
            if self.density == 2:
                cells = ramp.row(row, levels[top + 1])
            elif top == y:
                cells = [*ramp.row(row[:x]), ramp.mark(row[x], "◆"), *ramp.row(row[x + 1 :])]
            else:
                cells = ramp.row(row)
            chosen = top <= y < top + self.density
            label = Segment(f"{self.head[1] if chosen else self.rows[top]:>2} ", Style(bold=True) if chosen else DIM)
            lines.append([label, *cells])
        return lines

    def pin(self, head: tuple[int, int] | None) -> None:
        self.pinned = head
        self.update()

    def action_move(self, across: int, down: int) -> None:
        if self.picks:
            (layer, head), (layers, heads) = self.head, self.picks.shape
            self.pin((min(max(layer + across, 0), layers - 1), min(max(head + down, 0), heads - 1)))

    def action_follow(self) -> None:
        self.pin(None)

    def action_summary(self) -> None:
        self.after_answer = "peak" if self.after_answer == "mean" else "mean"
        self.update()

    def on_focus(self) -> None:
        self.border_subtitle = "arrows pin · f follow · m peak"

    def on_blur(self) -> None:
        self.border_subtitle = ""

    def on_click(self, event: events.Click) -> None:
        """A cell can hold several heads: the click takes the one that lit it."""
        offset = event.get_content_offset(self)
        if offset is None or self.picks is None:
            return
        x, y = offset.x - GUTTER, (offset.y - 1) * self.density
        if not (0 <= x < len(self.columns) and 0 <= y < len(self.rows)):
            return
        layers, heads = self.picks.shape
        last_layer = next((start for start in self.columns if start > self.columns[x]), layers)
        last_head = self.rows[y + self.density] if y + self.density < len(self.rows) else heads
        inside = [
            (layer, head) for layer in range(self.columns[x], last_layer) for head in range(self.rows[y], last_head)
        ]
        self.pin(max(inside, key=self.picks.focus(self.summary).item))
