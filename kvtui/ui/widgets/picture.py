"""The base of the heatmaps: drawn line by line, since markup is twenty times slower."""

import textwrap

from rich.segment import Segment
from rich.style import Style
from textual.content import Content
from textual.strip import Strip
from textual.widget import Widget

from kvtui.ui.colours import Ramp, ramp_for

DIM = Style(dim=True)
Line = list[Segment]


def bin_starts(count: int, room: int, stretch: int) -> list[int]:
    """The first item of each cell: items share cells when room is short, and take up to `stretch` when it is not."""
    if count > room:
        return [cell * count // room for cell in range(room)]
    return [item for item in range(count) for _ in range(min(room // count, stretch))]


def axis(labels: list[tuple[int, str]], width: int) -> str:
    """Labels at their columns, leaving out those that would touch an earlier one."""
    text = ""
    for column, label in labels:
        column = min(column, width - len(label))
        if column > len(text) or not text:
            text = text.ljust(column) + label
    return text


def remark(text: str, width: int, height: int) -> list[Line]:
    """A sentence in the middle of an otherwise empty picture."""
    rows = textwrap.wrap(text, max(width - 2, 1))
    blank: list[Line] = [[]] * ((height - len(rows)) // 2)
    return blank + [[Segment(row.center(width), DIM)] for row in rows]


def segments(widget: Widget, content: Content) -> Line:
    return content.render_segments(widget.visual_style)


class Picture(Widget):
    ALLOW_SELECT = False
    _drawn_for: object = None
    _strips: list[Strip]

    def draw(self, ramp: Ramp, width: int, height: int) -> list[Line]:
        raise NotImplementedError

    def redraw(self) -> None:
        """Mark the picture for redrawing. This costs nothing while it is hidden."""
        self._drawn_for = None
        if self.size:
            self.refresh(self.size.region)  # without the frame
        else:
            self.refresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._drawn_for = None

    def render_line(self, y: int) -> Strip:
        width, height = self.size
        if self._drawn_for != (width, height):
            self._drawn_for = (width, height)
            style = self.rich_style
            rows = self.draw(ramp_for(self.app), width, height)[:height]
            self._strips = [
                Strip(Segment.adjust_line_length(list(Segment.apply_style(row, style)), width, style), width)
                for row in [*rows, []]
            ]
        return self._strips[min(y, len(self._strips) - 1)]  # the last is blank
