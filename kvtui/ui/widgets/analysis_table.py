"""A table of an analysis, with a bar beside each share where there is room."""

import math

from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from kvtui.recording.analysis.report import Table
from kvtui.ui.phrases import MUTED, bar, lines

LABEL, FIGURE, GAP, SHORTEST_BAR, LONGEST_BAR = 5, 7, 2, 3, 20


class TableView(Widget):
    """Its `header` is a widget of its own, to stay in place while the rows scroll."""

    DEFAULT_CSS = "TableView { height: auto; text-wrap: nowrap; text-overflow: ellipsis; }"

    def __init__(self) -> None:
        super().__init__()
        self.table: Table | None = None
        self.header = Static()
        self.header.styles.height = 1

    def show(self, table: Table | None) -> None:
        self.table = table
        self.header.display = table is not None
        self.on_resize()
        self.refresh(layout=True)

    def on_resize(self) -> None:
        if self.table:
            width, length = self._widths(self.table)
            names = (name.center(width) if length else name.rjust(width) for name in self.table.columns)
            self.header.update(Content.styled((" " * GAP).join(["layer".rjust(LABEL), *names]), "bold"))

    def _widths(self, table: Table) -> tuple[int, int]:
        """Of a column, and of the bar in it."""
        room = (self.size.width - LABEL) // len(table.columns) - GAP
        length = min(room - FIGURE - 1, LONGEST_BAR)
        length = length if length >= SHORTEST_BAR else 0
        return max(FIGURE + 1 + length if length else FIGURE, *map(len, table.columns)), length

    def render(self) -> Content:
        if self.table is None:
            return Content()
        width, length = self._widths(self.table)
        rows: list[Content] = []
        for (label, *figures), shares in zip(self.table.cells(), self.table.shares.tolist(), strict=True):
            style = "" if rows else "bold"
            cells = [Content.styled(label.rjust(LABEL), style or MUTED)]
            for figure, share in zip(figures, shares, strict=True):
                beside = Content(" " * length) if math.isnan(share) else bar(share, length)
                figure = figure.rjust(width - length - 1) + " " if length else figure.rjust(width)
                cells.append(Content.styled(figure, style) + beside)
            rows.append(Content(" " * GAP).join(cells))
        return lines(*rows)
