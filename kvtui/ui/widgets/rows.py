"""Styled text that keeps each character's offset in its source, for the token cursor and for copying."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from rich.cells import cell_len, chop_cells
from textual.content import Content, Span

from kvtui.units import printable

ADDED = -1  # the offset of characters that are not in the source, such as bullets, rules and padding
TAB = 4


@dataclass(slots=True)
class Row:
    text: str = ""
    styles: list[str] = field(default_factory=list)  # of each character
    offsets: list[int] = field(default_factory=list)  # of each character, in the entry's text

    @classmethod
    def added(cls, text: str, style: str = "") -> "Row":
        return cls(text, [style] * len(text), [ADDED] * len(text))

    @classmethod
    def written(cls, text: str, style: str = "", start: int = 0) -> "Row":
        return cls(text, [style] * len(text), list(range(start, start + len(text))))

    @classmethod
    def joined(cls, rows: Iterable["Row"]) -> "Row":
        found = cls()
        for row in rows:
            found.text += row.text
            found.styles += row.styles
            found.offsets += row.offsets
        return found

    def __add__(self, other: "Row") -> "Row":
        return Row(self.text + other.text, self.styles + other.styles, self.offsets + other.offsets)

    def __getitem__(self, part: slice) -> "Row":
        return Row(self.text[part], self.styles[part], self.offsets[part])

    @property
    def width(self) -> int:
        return cell_len(self.text)

    def index_at(self, x: int) -> int:
        """The index of the character in cell `x`, or the length if `x` is past the end."""
        return next((at for at in range(len(self.text)) if cell_len(self.text[: at + 1]) > x), len(self.text))

    def padded(self, width: int, style: str = "", align: str = "left") -> "Row":
        spare = max(width - self.width, 0)
        before = {"right": spare, "center": spare // 2}.get(align, 0)
        return Row.added(" " * before, style) + self + Row.added(" " * (spare - before), style)

    def content(self) -> Content:
        spans, start = [], 0
        for style, run in groupby(self.styles):
            stop = start + len(list(run))
            spans += [Span(start, stop, style)] if style else []
            start = stop
        return Content(self.text, spans)

    def lines(self) -> Iterator["Row"]:
        """Split at line ends, expand tabs and remove control codes, for display in a terminal."""
        for match in re.finditer(r"(?m)^.*$", self.text):
            line = self[match.start() : match.end()]
            yield line if line.text.isprintable() else line._shown()

    def _shown(self) -> "Row":
        shown = Row()
        for character, style, offset in zip(self.text, self.styles, self.offsets, strict=True):
            cells = " " * (TAB - len(shown.text) % TAB) if character == "\t" else printable(character)
            shown.text += cells
            shown.styles += [style] * len(cells)
            shown.offsets += [offset] * len(cells)
        return shown

    def wrapped(self, width: int, keep_spaces: bool = False) -> list["Row"]:
        return [line[part] for line in self.lines() for part in _breaks(line.text, max(width, 1), keep_spaces)]


def _breaks(line: str, width: int, keep_spaces: bool) -> Iterator[slice]:
    start = 0
    while True:
        head = line[start : start + width]
        stop = start + (len(head) if cell_len(head) <= width else max(len(chop_cells(head, width)[0]), 1))
        if stop >= len(line):
            yield slice(start, None)
            return
        space = line.rfind(" ", (start + stop) // 2, stop) if keep_spaces else line.rfind(" ", start + 1, stop + 1)
        yield slice(start, space + keep_spaces if space > 0 else stop)
        start = space + 1 if space > 0 else stop


def prefixed(rows: list[Row], first: Row, others: Row | None = None) -> list[Row]:
    """Put `first` before the first row, and `others` or blanks before the rest."""
    others = others or Row.added(" " * first.width)
    return [(others if index else first) + row for index, row in enumerate(rows or [Row()])]


def flowed(parts: Iterable[Row], width: int, between: Row) -> list[Row]:
    """Rows that break between the parts, and inside one only if it is too long by itself."""
    rows: list[Row] = []
    for part in parts:
        if rows and rows[-1].width + between.width + part.width <= width:
            rows[-1] += between + part
        else:
            rows += part.wrapped(width)
    return rows
