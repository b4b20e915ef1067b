"""The layer × head grid, and the choice of the heads that the other panes show."""

import math
from bisect import bisect_right
from typing import TYPE_CHECKING, ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content

from kvtui.ui.colours import EMPTY, MARKED, UNKNOWN, Ramp
from kvtui.ui.inspector.answers import Scope
from kvtui.ui.inspector.metrics import EXACT, METRICS, Metric
from kvtui.ui.inspector.state import View
from kvtui.ui.panes.inspecting import Inspecting
from kvtui.ui.phrases import MUTED, keep_end, lines, one_line, percent
from kvtui.ui.specs import without_tail
from kvtui.ui.widgets.key_bar import Key
from kvtui.ui.widgets.picture import DIM, Line, axis, bin_starts, remark, segments
from kvtui.units import NOT_MEASURED

if TYPE_CHECKING:
    import numpy as np

GUTTER = 7
NAMING = 4  # lines that name the heads which read the chosen source


def cells_of(starts: list[int], item: int) -> list[int]:
    first = starts[bisect_right(starts, item) - 1]
    return [cell for cell, start in enumerate(starts) if start == first]


def label(view: View, metric: Metric) -> str:
    if metric is METRICS["text"] and view.digest.text.has_turns:
        return "attention on text and turns"  # the engine reports one share for the whole context
    estimated = metric.from_tail and any(name != without_tail(name) for name in view.digest.retrievers)
    return metric.title + " (est.)" * estimated


class HeadsPane(Inspecting, can_focus=True):
    BORDER_TITLE = "Heads"
    WITHOUT_TEXT = "A short chat is read whole. The heads light up here once you add a file, or it passes 1,024 tokens."
    PURPOSE = (
        "After an answer: which of the model's attention heads read the text, and the few that read the cited line."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "move(-1, 0)"),
        Binding("right", "move(1, 0)"),
        Binding("up", "move(0, -1)"),
        Binding("down", "move(0, 1)"),
    ]
    KEYS: ClassVar[list[Key]] = [
        ("↑↓←→", "Head", ""),
        ("r", "Readers", "screen.reader"),
        ("m", "Measure", "screen.metric(1)"),
        ("l", "Layer", "screen.layer"),
        ("a", "All", "screen.all"),
        ("f", "Strongest", "screen.strongest"),
        ("x", "Check", "app.perform('exact')"),
        ("p", "Peak", "screen.peak"),
        (", .", "Token", "screen.token(1)"),
    ]
    # As last drawn: the first layer of each column, the first head of each row, and rows per line.
    columns: list[int] | None = None
    rows: list[int]
    density = 1
    named_from = 0  # the line of the first head that is named

    @property
    def subject(self) -> object:
        inspector = self.inspector
        return super().subject, inspector.scope, inspector.metric, inspector.peak, inspector.source

    def values(self, view: View, name: str) -> "np.ndarray":
        return view.digest.metric(name, self.inspector.peak, view.exact)

    def metric(self, view: View) -> Metric:
        from kvtui.ui.inspector.digest import binned

        metric = METRICS[self.inspector.metric]
        if metric is METRICS["distance"]:
            metric = metric.reaching(math.log2(max(view.digest.text.length, 1)))
        return metric.reaching(binned(self.values(view, self.inspector.metric), [0], [0])[0][0])

    def update(self) -> None:
        # Half blocks hold two heads a line. Other views give this pane its height themselves.
        if self.inspector.ready:
            self.styles.height = max(-(-self.inspector.ready.heads // 2), 4) + 4 + NAMING
        super().update()

    def frame(self, view: View, ramp: Ramp) -> tuple[str, Content]:
        metric = self.metric(view)
        scale = ramp.scale(
            metric.text(metric.low).replace(".0", ""), metric.text(metric.high) + ", log scale" * metric.log
        )
        return f"Heads: {label(view, metric)} ▸", scale

    def paint(self, view: View, ramp: Ramp, width: int, height: int) -> list[Line]:
        from kvtui.ui.inspector.digest import binned

        ready, scope, (layers, heads) = self.inspector.ready, self.inspector.scope, self.inspector.shape
        spare = height - 2 + heads // -2
        naming = min(spare, NAMING) if spare >= NAMING - 1 else int(spare > 0)
        room, self.columns = height - 2 - naming, None
        if ready is None or room < 1 or width <= GUTTER:
            return []
        self.density = 2 if heads > room and ramp.coloured else 1
        self.columns = columns = bin_starts(layers, width - GUTTER, stretch=4)
        self.rows = bin_starts(heads, room * self.density, stretch=1)
        metric, grid = self.metric(view), self.values(view, self.inspector.metric)
        levels = [[metric.level(value) for value in row] for row in binned(grid, columns, self.rows, metric.lowest)]
        if all(level == UNKNOWN for row in levels for level in row):
            self.columns = None
            return remark(f"{NOT_MEASURED} {self.absence(view, metric)}", width, height)
        apart = 4 if len(columns) <= layers else 2 * columns.count(0)
        numbers = axis([(x, str(ready.layers[columns[x]])) for x in range(0, len(columns), apart)], len(columns))
        top = [Segment("layer  " + numbers, DIM)]
        if scope.layer is not None:
            x, name = cells_of(columns, scope.layer)[0], f"▾{ready.layers[scope.layer]}"
            x = max(min(x, width - GUTTER - len(name)), 0)
            before, after = numbers[:x].ljust(x).rstrip("0123456789").ljust(x), numbers[x + len(name) :]
            after = after.lstrip("0123456789").rjust(len(after))
            chosen = Style(bold=True, color=ramp.colours[MARKED].rich_color)
            top = [Segment("layer  " + before, DIM), Segment(name, chosen), Segment(after, DIM)]
        rows = [top, *self.grid(ramp, levels, columns), segments(self, self.readout(view, metric, grid, width))]
        if not naming and scope.layer is None:  # the last line is better spent on them
            rows[-1:] = [segments(self, row) for row in self.name_readers(ready.layers, width, 1)] or rows[-1:]
        self.named_from = len(rows) + 1 if naming > 1 else height
        return rows + [segments(self, row) for row in self.name_readers(ready.layers, width, naming)]

    def name_readers(self, layers: list[int], width: int, height: int) -> list[Content]:
        """By the numbers that mark them in the grid."""
        if not (readers := self.inspector.readers) or not height:
            return []
        place = one_line(self.inspector.sources[self.inspector.source].place)
        if height == 1:
            names = ", ".join(f"L{layers[scope.layer or 0]} H{scope.head}" for scope, _ in readers)
            return [
                Content.assemble(
                    ("Source read by " if len(names) + 15 <= width else "Read by ", MUTED), (names, "bold")
                )
            ]
        rows = [Content.assemble((keep_end(place, width - 16), "$text-primary"), (" is read most by", MUTED))]
        for rank, (scope, share) in enumerate(readers, 1):
            name = Content.styled(scope.name(layers).lower(), "bold" if scope == self.inspector.scope else "")
            figure = (f"{percent(share):>5}", "bold $text-accent"), (" attention" * (width >= 34), MUTED)
            rows.append(Content.assemble((f"{rank} ", "bold"), name.truncate(17, pad=True), *figure))
        return rows

    def absence(self, view: View, metric: Metric) -> str:
        whole = self.inspector.metric in EXACT and view.step is None
        return "This is for one token. Choose one, then press x." if whole else metric.absent

    def readout(self, view: View, metric: Metric, grid: "np.ndarray", width: int) -> Content:
        scope, ready = self.inspector.scope, self.inspector.ready
        name = scope.name(ready.layers if ready else [])
        when = view.when if view.step else "peak" if self.inspector.peak else "average"
        value = metric.text(view.digest.mean(grid, scope))
        row = Content.assemble(f"{name} ", (value, "bold $text-accent"), (f" · {when}", MUTED))
        return Content(" " * GUTTER * (row.cell_length + GUTTER <= width)) + row

    def cell_of(self, scope: Scope, columns: list[int]) -> tuple[int, int]:
        xs = cells_of(columns, scope.layer or 0)
        return xs[(len(xs) - 1) // 2], cells_of(self.rows, scope.head or 0)[0]

    def grid(self, ramp: Ramp, levels: list[list[int]], columns: list[int]) -> list[Line]:
        layer, head = self.inspector.scope
        x = y = -1
        if layer is not None and head is not None:
            x, y = self.cell_of(self.inspector.scope, columns)
            if self.density == 2:
                levels[y][x] = MARKED  # a glyph would cover two heads
        levels.append([EMPTY] * len(columns))
        glyphs = {}  # by line and column
        for rank, (reader, _) in reversed(list(enumerate(self.inspector.readers, 1))):
            across, down = self.cell_of(reader, columns)
            glyphs[down // self.density, across] = str(rank), levels[down][across]
        if y >= 0 and self.density == 1:
            glyphs[y, x] = "◆", levels[y][x]
        found = []
        for line, top in enumerate(range(0, len(self.rows), self.density)):
            upper, lower = levels[top], levels[top + self.density - 1]
            cells, done = [], 0
            for at in sorted(across for down, across in glyphs if down == line):
                glyph, level = glyphs[line, at]
                level = MARKED if MARKED in (upper[at], lower[at]) else max(level, 0)
                cells += [*ramp.row(upper[done:at], lower[done:at]), ramp.mark(level, glyph)]
                done = at + 1
            chosen = top <= y < top + self.density
            name = f"{'' if line else 'head':<4}{head if chosen else self.rows[top]:>2} "
            found.append(
                [Segment(name, Style(bold=chosen, dim=not chosen)), *cells, *ramp.row(upper[done:], lower[done:])]
            )
        return found

    def action_move(self, across: int, down: int) -> None:
        if view := self.view:
            (layer, head), (layers, heads) = self.inspector.scope, self.inspector.shape
            if layer is None:
                self.inspector.pin(view.digest.strongest_head())
                return
            head = (0 if down else None) if head is None else min(max(head + down, 0), heads - 1)
            self.inspector.pin(Scope(min(max(layer + across, 0), layers - 1), head))

    def under(self, view: View, event: events.MouseEvent) -> Scope | None:
        """The head under the mouse: of several in a cell, the one that sets its colour. The top row selects a layer."""
        offset, columns = event.get_content_offset(self), self.columns
        if offset is None or columns is None:
            return None
        if offset.y >= self.named_from:
            return next((scope for scope, _ in self.inspector.readers[offset.y - self.named_from :]), Scope())
        x, y = offset.x - GUTTER, (offset.y - 1) * self.density
        if not (0 <= x < len(columns) and y < len(self.rows)):
            return Scope()
        if y < 0:
            return Scope(columns[x])
        layers, heads = self.inspector.shape
        last_layer = next((start for start in columns if start > columns[x]), layers)
        last_head = self.rows[y + self.density] if y + self.density < len(self.rows) else heads
        inside = [
            Scope(layer, head) for layer in range(columns[x], last_layer) for head in range(self.rows[y], last_head)
        ]
        grid = self.values(view, self.inspector.metric) * (-1 if METRICS[self.inspector.metric].lowest else 1)
        return max(inside, key=lambda scope: -math.inf if math.isnan(value := grid[scope.key]) else float(value))

    async def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            await self.run_action("screen.metric(1)")
        elif (view := self.view) and (scope := self.under(view, event)) is not None:
            self.inspector.pin(Scope() if scope == self.inspector.scope else scope)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        view, ready = self.view, self.inspector.ready
        self.tooltip = None
        if view and ready and (scope := self.under(view, event)) is not None:
            rows = [
                Content(f"{label(view, metric):<29}{metric.text(view.digest.mean(self.values(view, name), scope)):>9}")
                for name, metric in METRICS.items()
            ]
            self.tooltip = lines(Content.styled(f"{scope.name(ready.layers)} · {view.when}", "bold"), *rows)
