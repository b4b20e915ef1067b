"""Where the chosen heads looked: a row per step, and across it the context, from all of it down to single tokens."""

from typing import TYPE_CHECKING, ClassVar

from rich.cells import set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content

from kvtui.errors import KvtuiError
from kvtui.ui.colours import EMPTY, Ramp, level
from kvtui.ui.inspector.state import Inspector, View
from kvtui.ui.inspector.zoom import Zoom
from kvtui.ui.panes.inspecting import Inspecting
from kvtui.ui.phrases import CURSOR, FAINT, MUTED, keep_end, one_line, percent, token_label
from kvtui.ui.widgets.key_bar import Key
from kvtui.ui.widgets.picture import DIM, Line, axis, remark, segments

if TYPE_CHECKING:
    from kvtui.ui.inspector.digest import PickTrace

AXES = 3  # lines below the picture: positions, files, and what is under the mark
SCALES = ((0.04, 4.0), (0.01, 2.0), (0.001, 1.0))  # for all heads, a layer, and one head


class TracePane(Inspecting, can_focus=True):
    BORDER_TITLE = "Places read"
    WITHOUT_TEXT = "Where in a long chat the heads looked, token by token."
    PURPOSE = "Where in the text the heads looked, token by token."
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "along(-1)"),
        Binding("right", "along(1)"),
        Binding("shift+left", "along(-8)"),
        Binding("shift+right", "along(8)"),
        Binding("up", "screen.token(-1)"),
        Binding("down", "screen.token(1)"),
        Binding("enter", "open"),
    ]
    KEYS: ClassVar[list[Key]] = [
        ("+", "In", "screen.zoom(0.25)"),
        ("-", "Out", "screen.zoom(4)"),
        ("z", "Tokens or all", "screen.zoom(0)"),
        ("←→", "Position", ""),
        ("↑↓", "Token", "screen.token(1)"),
        ("Enter", "Open", "focused.open"),
    ]

    def __init__(self, inspector: Inspector) -> None:
        super().__init__(inspector)
        self.stretch: tuple[int, int] | None = None  # start and span; None is the whole context
        self.mark: int | None = None  # None follows the first source
        self._zoomed_cache: object = None
        self._nearby_trace: tuple[object, PickTrace] | None = None

    def update(self) -> None:
        if self._zoomed_cache is not self.inspector.ready:
            self._zoomed_cache, self.stretch, self.mark, self._nearby_trace = self.inspector.ready, None, None, None
        if (view := self.view) and max(sum(self.stretch or ()), (self.mark or 0) + 1) > view.digest.text.length:
            self.stretch = self.mark = None  # they were among earlier turns that this answer's context lacks
        super().update()

    @property
    def gutter_width(self) -> int:
        return 7 if self.size.width < 60 else 11

    def zoom(self, view: View) -> Zoom:
        whole = Zoom(0, view.digest.text.length, max(self.size.width - self.gutter_width, 1))
        if self.stretch is None:
            return whole
        return Zoom(*self.stretch, whole.width).showing(self.marked(view), whole.span)

    def marked(self, view: View) -> int:
        return self.mark if self.mark is not None else view.digest.sources[0].peak if view.digest.sources else 0

    def steps(self, view: View) -> range:
        """The whole answer, or a line for each token around the cursor."""
        if view.step is None:
            return view.steps
        room = max(self.size.height - AXES, 1)
        first = max(min(view.steps[0] - room // 2, view.length - room), 0)
        return range(first, min(first + room, view.length))

    def trace(self, view: View) -> "PickTrace":
        from kvtui.ui.inspector.digest import trace_of

        if view.step is None:
            return view.digest.trace
        digest, steps = view.digest, self.steps(view)
        subject = view.turn, steps, digest.scope
        if self._nearby_trace is None or self._nearby_trace[0] != subject:
            near = [self.inspector.steps[view.turn.first + index] for index in steps]
            self._nearby_trace = subject, trace_of(near, digest.shape, digest.scope, digest.text.length)
        return self._nearby_trace[1]

    def frame(self, view: View, ramp: Ramp) -> tuple[str, Content]:
        pooled = view.digest.scope.head is None
        scale = ramp.scale("weak", "strong attention") if pooled else ramp.scale("0.1%", "100%, log scale")
        closer = f"zoom ×{view.digest.text.length / self.stretch[1]:,.0f} · " if self.stretch else ""
        return f"{self.scope_name}: places read", closer + scale

    def paint(self, view: View, ramp: Ramp, width: int, height: int) -> list[Line]:
        room, left, zoom, steps = height - AXES, self.gutter_width, self.zoom(view), self.steps(view)
        if room < 1 or width <= left:
            return []
        density = 2 if len(steps) > room and ramp.coloured else 1
        rows = room * density if len(steps) > room else len(steps)
        try:
            picture = self.trace(view).picture(zoom, rows).tolist()
        except KvtuiError as error:
            return remark(one_line(str(error)), width, height)
        floor, top = SCALES[len(view.digest.scope.key)]
        levels = [[level(value, floor, top) for value in row] for row in picture] + [[EMPTY] * zoom.width]
        found = []
        for row in range(0, rows, density):
            label = self.label(view, steps[row * len(steps) // rows], named=len(steps) <= room)
            found.append(label + ramp.row(levels[row], levels[row + density - 1]))
        files = Content("").join(
            Content.assemble((mark, MUTED), (text.rstrip("─"), "$text-primary"), (text[len(text.rstrip("─")) :], FAINT))
            for mark, text in zoom.files(view.digest.text.files)
        )
        margin = Segment(" " * left)
        below = [[margin, *self.positions(view, zoom)], [margin, *segments(self, files)]]
        return [*found, *below, segments(self, self.readout(view, zoom, width))]

    def label(self, view: View, step: int, named: bool) -> Line:
        room = self.gutter_width - 1
        if not named:
            return [Segment(f"{step + 1:>{room},} ", DIM)]
        piece = view.turn.pieces[step]
        name = Content(token_label(piece.strip(" ") or piece)).truncate(room, ellipsis=True)
        chosen = view.step is not None and step == view.steps[0]
        pad = Segment(" " * (room - name.cell_length))
        return [pad, *segments(self, name.stylize(CURSOR if chosen else MUTED) + " ")]

    def positions(self, view: View, zoom: Zoom) -> Line:
        mark, text = self.marked(view), view.digest.text
        if zoom.span * 3 <= zoom.width:
            row = []
            for position, piece in enumerate(text.pieces(zoom.start, zoom.start + zoom.span), zoom.start):
                cells = zoom.column(position + 1) - zoom.column(position)
                name = "" if piece is None else token_label(piece.strip(" ") or piece)
                row += [Segment(set_cell_size(name, cells - 1), Style(reverse=position == mark)), Segment(" ")]
            return row
        x = zoom.column(mark)
        ticks = axis([(at, tick) for at, tick in zoom.ticks() if not at - 1 <= x <= at + len(tick)], zoom.width)
        return [Segment(ticks.ljust(x)[:x], DIM), Segment("▲", Style(bold=True)), Segment(ticks[x + 1 :], DIM)]

    def readout(self, view: View, zoom: Zoom, width: int) -> Content:
        from kvtui.chat.citations import place_at

        position = self.marked(view)
        where, found = place_at(view.digest.text, position), view.digest.trace.strongest(position, position + 1)
        weight = f" {percent(found[1])}" if found and view.digest.scope.head is not None else ""
        head = Content.assemble(("▲ ", "bold"), (f"{'token ' * (width >= 44)}{position:,} ", MUTED))
        name = keep_end(one_line(where or "chat template"), max(width - head.cell_length - len(weight), 1))
        return Content.assemble(head, (name, "$text-primary"), (weight, "bold $text-accent"))

    def put_mark(self, view: View, zoom: Zoom, among: range) -> None:
        """Put the mark on the strongest pick in `among`, so that zooming in finds it."""
        found = view.digest.trace.strongest(among.start, among.stop)
        found = found or (
            self._nearby_trace[1].strongest(among.start, among.stop) if view.step and self._nearby_trace else None
        )
        self.mark = found[0] if found else among[len(among) // 2]
        self.stretch = (zoom.start, zoom.span) if zoom.span < view.digest.text.length else None

    def scale(self, factor: float, centred: bool = True) -> None:
        """Zoom by this factor. A factor of 0 toggles between single tokens and the whole context."""
        if view := self.view:
            zoom, length, mark = self.zoom(view), view.digest.text.length, self.marked(view)
            closest = zoom.scaled(0, mark, length)
            zoom = zoom.scaled(length if not factor and closest.span == zoom.span else factor, mark, length)
            if centred:
                zoom = zoom._replace(start=mark - zoom.span // 2).within(length)
            self.stretch, self.mark = ((zoom.start, zoom.span), self.mark) if zoom.span < length else (None, None)
            self.update()

    def action_along(self, by: int) -> None:
        if view := self.view:
            zoom, length = self.zoom(view), view.digest.text.length
            bin_ = (self.marked(view) - zoom.start) * zoom.bins // zoom.span + by
            start = min(max(zoom.edge(bin_), 0), length - 1)
            self.put_mark(view, zoom, range(start, min(max(zoom.edge(bin_ + 1), start + 1), length)))
            self.update()

    async def action_open(self) -> None:
        if view := self.view:
            await self.run_action(f"screen.open_passage({self.marked(view)})")

    def point(self, event: events.MouseEvent) -> View | None:
        """Move the mark under the pointer."""
        view, offset = self.view, event.get_content_offset(self)
        if view and offset is not None and offset.x >= self.gutter_width:
            zoom = self.zoom(view)
            self.put_mark(view, zoom, zoom.positions(offset.x - self.gutter_width))
        return view

    async def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if event.chain > 1:
            await self.action_open()
        elif offset is not None and (view := self.point(event)):
            steps = self.steps(view)
            if offset.y < (shown := min(len(steps), self.size.height - AXES)):
                self.inspector.choose(view.turn, steps[offset.y * len(steps) // shown])
            self.update()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.point(event)
        self.scale(0.5, centred=False)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.point(event)
        self.scale(2, centred=False)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        """Names the file under the pointer."""
        view, offset = self.view, event.get_content_offset(self)
        self.tooltip = None
        if view and offset is not None and offset.x >= self.gutter_width:
            position = self.zoom(view).positions(offset.x - self.gutter_width).start
            file = one_line(view.digest.text.file_at(position))
            self.tooltip = Content(f"token {position:,}" + f" in {file}" * bool(file))
