"""Heatmap colours for dark and light themes, and shades for terminals without colour."""

import math
from functools import cache
from itertools import groupby

from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.color import Color, Gradient
from textual.content import Content

LEVELS = 12  # level 0 is "below the scale"
EMPTY = -1  # nothing was measured here
MARKED = -2
UNKNOWN = -3  # a head whose figure is not known
SHADES = "·░░░▒▒▒▓▓▓██"

# In both themes, higher levels differ more in lightness from the background, so colour-blind users can order them.
DARK = ("#24222e", "#3b1f6b", "#7c2a84", "#c43e72", "#f4725c", "#fdb878", "#fcf6bd")
LIGHT = ("#f3f0e8", "#fbdc9a", "#f9a35c", "#e65f52", "#b02f6f", "#69207c", "#1f1147")


def level(value: float, floor: float, top: float = 1.0) -> int:
    """A value's place on a log scale from `floor` to `top`."""
    if not value >= floor:
        return 0
    return min(LEVELS - 1, 1 + int(math.log(min(value, top) / floor) / math.log(top / floor) * (LEVELS - 1)))


class Ramp:
    def __init__(self, dark: bool, coloured: bool) -> None:
        gradient = Gradient.from_colors(*(DARK if dark else LIGHT))
        self.coloured = coloured
        self.colours = {index: gradient.get_color(index / (LEVELS - 1)) for index in range(LEVELS)}
        self.colours[MARKED] = Color.parse("#22e0e0" if dark else "#0090a8")
        self._cells: dict[tuple[int, int], tuple[str, Style]] = {}

    def ink(self, index: int) -> Color:
        """A text colour that is readable on this level's background."""
        return Color(0, 0, 0) if self.colours[index].brightness > 0.46 else Color(255, 255, 255)

    def tint(self, index: int) -> str:
        """A style for text. The lowest level leaves it as it is."""
        if index <= 0:
            return ""
        if not self.coloured:
            return ("underline", "bold underline", "bold reverse")[(index - 1) * 3 // (LEVELS - 1)]
        return f"{self.ink(index).hex} on {self.colours[index].hex}"

    def scale(self, low: str, high: str) -> Content:
        """A legend for a frame."""
        steps = range(1, LEVELS, 2)
        cells = [("█", self.colours[index].hex) if self.coloured else SHADES[index] for index in steps]
        return Content.assemble(f"{low} ", *cells, f" {high}")

    def mark(self, index: int, glyph: str) -> Segment:
        if not self.coloured:
            return Segment(glyph, Style(bold=True))
        return Segment(glyph, Style(color=self.ink(index).rich_color, bgcolor=self.colours[index].rich_color))

    def row(self, upper: list[int], lower: list[int] | None = None) -> list[Segment]:
        """One line of cells. With `lower`, each cell holds two levels, one above the other."""
        segments = []
        for pair, run in groupby(zip(upper, lower or upper, strict=True)):
            if pair not in self._cells:
                self._cells[pair] = self._cell(*pair)
            glyph, style = self._cells[pair]
            segments.append(Segment(glyph * len(list(run)), style))
        return segments

    def legend(self, low: str, high: str, width: int) -> list[Segment]:
        room = width - len(f"{low}  {high} log")
        levels = list(range(1, LEVELS, 1 if room >= LEVELS - 1 else 2))
        return [Segment(f"{low} ", Style(dim=True)), *self.row(levels), Segment(f" {high} log", Style(dim=True))]

    def _cell(self, upper: int, lower: int) -> tuple[str, Style]:
        if upper in (EMPTY, UNKNOWN) and lower in (EMPTY, UNKNOWN):
            return "–" if UNKNOWN in (upper, lower) else " ", Style(dim=True)
        if not self.coloured:
            return SHADES[max(upper, lower)], Style()
        if upper == lower:
            return " ", Style(bgcolor=self.colours[upper].rich_color)
        if upper in (EMPTY, UNKNOWN):
            return "▄", Style(color=self.colours[lower].rich_color)
        below = None if lower in (EMPTY, UNKNOWN) else self.colours[lower].rich_color
        return "▀", Style(color=self.colours[upper].rich_color, bgcolor=below)


_ramp = cache(Ramp)


def ramp_for(app: App) -> Ramp:
    return _ramp(app.current_theme.dark, not app.no_color)
