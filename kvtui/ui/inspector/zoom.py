"""A stretch of the context laid over a row of cells, and the labels of its axis."""

from bisect import bisect_left
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from kvtui.messages import FileSpan
from kvtui.ui.phrases import one_line

CELLS_PER_TOKEN = 6  # at the closest zoom: room for most tokens' text


class Zoom(NamedTuple):
    start: int
    span: int
    width: int

    @property
    def bins(self) -> int:
        """A bin is one cell of several positions, or one position over several cells."""
        return min(self.span, self.width)

    def edge(self, bin_: int) -> int:
        return self.start - (-bin_ * self.span // self.bins)

    def positions(self, column: int) -> range:
        bin_ = column * self.bins // self.width
        return range(self.edge(bin_), self.edge(bin_ + 1))

    def column(self, position: int) -> int:
        """The first column that shows this position."""
        bin_ = (position - self.start) * self.bins // self.span
        return -(-bin_ * self.width // self.bins)

    def holds(self, position: int) -> bool:
        return self.start <= position < self.start + self.span

    def scaled(self, factor: float, around: int, length: int) -> "Zoom":
        """Zoom by this factor, keeping the position `around` in the same column."""
        span = min(max(round(self.span * factor), self.width // CELLS_PER_TOKEN, 1), length)
        return Zoom(around - (around - self.start) * span // self.span, span, self.width).within(length)

    def showing(self, position: int, length: int) -> "Zoom":
        return self if self.holds(position) else self._replace(start=position - self.span // 2).within(length)

    def within(self, length: int) -> "Zoom":
        return self._replace(start=min(max(self.start, 0), length - self.span))

    def ticks(self) -> list[tuple[int, str]]:
        """Round positions, in the units that a context's length is typed in."""
        apart = 1 << (self.span * (5 if self.span > self.width * 2**8 else 8) // self.width).bit_length()
        unit, size = ("m", 2**20) if apart >= 2**20 else ("k", 2**10) if apart >= 2**10 else ("", 1)
        positions = range(-(-self.start // apart) * apart, self.start + self.span, apart)
        return [(self.column(at), f"{at // size:,}{unit if at else ''}") for at in positions]

    def files(self, files: list[FileSpan]) -> list[tuple[str, str]]:
        """Label the row with a mark where each file begins, and as much of its name as fits before the next."""
        begun = [
            bisect_left(files, self.edge(bin_), key=lambda file: file.start) for bin_ in range(self.bins + 1)
        ]  # how many files begin before each bin
        marks = {0: (" ", one_line(files[begun[0] - 1].name) if begun[0] else "")}
        for bin_ in range(self.bins):
            if begun[bin_ + 1] > begun[bin_]:
                marks[self.column(self.edge(bin_))] = "└", one_line(files[begun[bin_ + 1] - 1].name)
        row = []
        for (column, (mark, name)), end in zip(marks.items(), [*list(marks)[1:], self.width], strict=True):
            room = end - column - 1
            name = name if cell_len(name) <= room else name.rpartition("/")[2]
            if cell_len(name) > room:
                name = set_cell_size(name, room - 1) + "…" if room > 3 else ""
            row.append((mark, name + "─" * (room - cell_len(name))))
        return row
