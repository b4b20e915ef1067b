"""A plot of an analysis, drawn by plotext.

plotext changes a figure's data as it builds it, so each drawing starts from a new one, with logarithms already taken.
"""

import numpy as np
from rich.color import Color
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual_plotext import Plot as Figure

from kvtui.recording.analysis.report import Axis, Curves, Heatmap, Plot
from kvtui.ui.colours import LEVELS, SHADES, Ramp
from kvtui.ui.textual_internals import size_figure
from kvtui.ui.widgets.picture import DIM, Line, Picture, remark

# Okabe and Ito's colours, which colour-blind readers tell apart, and a grey for a baseline.
DARK = ((86, 180, 233), (230, 159, 0), (0, 158, 115), (140, 140, 140))
LIGHT = ((0, 114, 178), (213, 94, 0), (0, 158, 115), (120, 120, 120))
MARKERS = "●×▲·"
MOST_MARKERS, FILE_NAME_CELLS = 20, 16
SMALLEST = (36, 11)
DOTS_ACROSS, DOTS_DOWN = 2, 4  # in a braille cell
FRAME_COLUMNS, FRAME_ROWS = 2, 3  # what plotext takes beside its canvas and the y ticks: a frame, and the x ticks


def along(axis: Axis, values: np.ndarray | list[float]) -> np.ndarray:
    """Scale values to 0 at the axis' low end and 1 at its high end."""
    scale = np.log if axis.log else np.asarray
    with np.errstate(divide="ignore"):
        return (scale(values) - scale(axis.low)) / (scale(axis.high) - scale(axis.low))


def fitted(cells: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Cells are repeated where there is room, and the largest is kept where there is not, so that no peak is lost."""
    for dimension, room in enumerate((rows, columns)):
        count = cells.shape[dimension]
        middle = 0.5 * (room >= count)
        cells = np.fmax.reduceat(cells, ((np.arange(room) + middle) * count / room).astype(int), dimension)
    return cells


class PlotView(Picture):
    plot: Plot | None = None

    def show(self, plot: Plot | None) -> None:
        self.plot, self.display = plot, plot is not None
        self.redraw()

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        if self.plot is None:
            return []
        if width < SMALLEST[0] or height < SMALLEST[1]:
            return remark("The window is too small for this plot.", width, height)
        if _is_blank(self.plot):  # plotext would leave out the axes too
            return remark("No value lies on this plot's scale.", width, height)
        if isinstance(self.plot, Curves):
            return self._curves(self.plot, ramp, width, height)
        return self._heatmap(self.plot, ramp, width, height)

    def _curves(self, plot: Curves, ramp: Ramp, width: int, height: int) -> list[Line]:
        colours, marked = DARK if self.app.current_theme.dark else LIGHT, len(plot.x) <= MOST_MARKERS
        looks = [-1 if series.baseline else index for index, series in enumerate(plot.series)]
        dotted = marked or ramp.coloured  # otherwise only its glyph can tell one line from another
        legend: list[Line] = [[Segment(f"↑ {plot.y_axis.label}", DIM)]]
        for series, look in zip(plot.series, looks, strict=True):
            glyph, style = MARKERS[look] if marked or not dotted else "━", Style(color=Color.from_rgb(*colours[look]))
            legend.append([Segment(glyph, style), Segment(f" {series.label}")])
        above = _flowed(legend, width)
        rows = height - len(above) - 1 - FRAME_ROWS
        x_ticks, y_ticks = plot.x_axis.ticks(width // 8), plot.y_axis.ticks(rows // 2 + 1)
        columns = width - max(len(label) for _, label in y_ticks) - FRAME_COLUMNS
        figure, x = _figure(), along(plot.x_axis, plot.x)
        for series, look in reversed(list(zip(plot.series, looks, strict=True))):  # the first is drawn last, on top
            y = along(plot.y_axis, series.y)
            shown = np.flatnonzero(y >= 0)
            for run in np.split(shown, np.flatnonzero(np.diff(shown) > 1) + 1) if shown.size else ():
                marker = "braille" if dotted else MARKERS[look]
                figure.plot(x[run].tolist(), y[run].tolist(), marker=marker, color=colours[look])
            if marked and shown.size:
                points = _snapped(x[shown], columns, DOTS_ACROSS), _snapped(y[shown], rows, DOTS_DOWN)
                figure.scatter(*points, marker=MARKERS[look], color=colours[look])
        for set_ticks, axis, ticks, cells, dots in (
            (figure.xticks, plot.x_axis, x_ticks, columns, DOTS_ACROSS),
            (figure.yticks, plot.y_axis, y_ticks, rows, DOTS_DOWN),
        ):
            set_ticks(_snapped(along(axis, [value for value, _ in ticks]), cells, dots), [label for _, label in ticks])
        figure.xlim(0, 1)
        figure.ylim(0, 1)
        return [*above, *_built(figure, width, rows + FRAME_ROWS), _x_label(plot.x_axis, width)]

    def _heatmap(self, plot: Heatmap, ramp: Ramp, width: int, height: int) -> list[Line]:
        scale = plot.scale
        low, high = (scale.spell(float(f"{end:.2g}")) for end in (scale.low, scale.high))
        levels = range(0 if scale.log else 1, LEVELS)
        key = [Segment(f"{scale.label}  {low} "), *ramp.row(list(levels)), Segment(f" {high}{' log' * scale.log}")]
        above = _flowed([[Segment(f"↓ {plot.y_axis.label}", DIM)], key], width)
        rows = height - len(above) - bool(plot.files) - 1 - FRAME_ROWS
        if len(plot.cells) <= rows:
            rows -= rows % len(plot.cells)  # so that every row is as high
        y_ticks = plot.y_axis.ticks(rows if plot.y_axis.named and len(plot.cells) <= rows else rows // 2)
        margin = max(len(label) for _, label in y_ticks)
        columns = width - margin - FRAME_COLUMNS
        if plot.x_axis.named and plot.cells.shape[1] <= columns:
            columns -= columns % plot.cells.shape[1]
        figure, shade = _figure(), along(scale, fitted(plot.cells, rows, columns))
        level = np.clip(levels.start + np.floor(shade * len(levels)), levels.start, LEVELS - 1)
        for index in levels:
            down, across = np.nonzero(level == index)
            if across.size:
                glyph, colour = "█" if ramp.coloured else SHADES[index], ramp.colours[index].rgb
                figure.scatter(across.tolist(), (rows - 1 - down).tolist(), marker=glyph, color=colour)

        def cell(axis: Axis, value: float, room: int) -> int:
            return min(int(along(axis, [value])[0] * room), room - 1)

        x_ticks = plot.x_axis.ticks(columns // (4 if plot.x_axis.named else 10))
        figure.xticks([cell(plot.x_axis, value, columns) for value, _ in x_ticks], [label for _, label in x_ticks])
        figure.yticks([rows - 1 - cell(plot.y_axis, at, rows) for at, _ in y_ticks], [label for _, label in y_ticks])
        figure.xlim(0, columns - 1)
        figure.ylim(0, max(rows - 1, 1))
        if plot.files:  # not through plotext, which takes every character to be one cell wide
            names = Text()
            for start, name in plot.spaced_files(max(1, columns // (FILE_NAME_CELLS + 2)), FILE_NAME_CELLS):
                names.truncate(margin + 1 + cell(plot.x_axis, start, columns), overflow="ellipsis", pad=True)
                names.append(f"╷{name}")
            above.append([Segment(names.plain)])
        width = margin + columns + FRAME_COLUMNS
        return [*above, *_built(figure, width, rows + FRAME_ROWS), _x_label(plot.x_axis, width)]


def _is_blank(plot: Plot) -> bool:
    if isinstance(plot, Heatmap):
        return bool(np.isnan(plot.cells).all())
    return not any((series.y >= plot.y_axis.low).any() for series in plot.series)


def _snapped(shares: np.ndarray, cells: int, dots: int) -> list[float]:
    """Snap marks to the cells that braille dots would fall in, because plotext rounds the two differently."""
    return (np.floor(shares * (cells * dots - 1) + 0.5) // dots / (cells - 1)).tolist()


def _figure() -> Figure:
    figure = Figure()
    figure.theme("clear")
    return figure


def _built(figure: Figure, width: int, height: int) -> list[Line]:
    size_figure(figure, width, height)
    console = Console()
    return [list(line.render(console)) for line in Text.from_ansi(figure.build()).split("\n")][:height]


def _x_label(axis: Axis, width: int) -> Line:
    return [Segment(f"{axis.label} →".center(width), DIM)]


def _flowed(entries: list[Line], width: int) -> list[Line]:
    rows = [entries[0]]
    for entry in entries[1:]:
        joined = [*rows[-1], Segment("   "), *entry]
        rows[-1:] = [joined] if Segment.get_line_length(joined) <= width else [rows[-1], entry]
    return rows
