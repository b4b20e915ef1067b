"""From positions in the context back to text, files and lines. It holds the whole context, or a recording's parts."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtui.messages import FileSpan, Passage

REACH = 128  # a recording holds this many tokens on each side of every pick, so up to here a replay equals the run


class Place(NamedTuple):
    file: str  # empty before the first file
    line: int  # 0 is the template or a file's heading


class Line(NamedTuple):
    """A line's tokens, or those of them that were asked for."""

    file: str
    line: int
    start: int  # the position of the first piece
    pieces: list[str]


class ContextText:
    def __init__(self, files: Sequence[FileSpan], length: int) -> None:
        self.files, self.length = list(files), length
        self._file_starts = np.array([file.start for file in files], np.int64)
        self._passages: list[tuple[int, str]] = []  # first position, text
        # Zeros cost no memory until they are written, so in these 0 means "not held".
        self._passage_number = np.zeros(length, np.int32)  # from 1
        self._line_after = np.zeros(length, np.int32)  # the line, plus 1
        self._ends = np.zeros(length, np.int32)

    def add(self, passage: Passage) -> None:
        ends = np.frombuffer(passage.ends, "<i4")
        span = slice(passage.start, passage.start + len(ends))
        if self._passage_number[span].all():  # a replay that seeks backwards sends it again
            return
        self._passages.append((passage.start, passage.text))
        self._ends[span] = ends
        self._line_after[span] = np.frombuffer(passage.lines, "<i4") + 1
        self._passage_number[span] = len(self._passages)

    def holds(self, position: int) -> bool:
        return 0 <= position < self.length and bool(self._passage_number[position])

    def piece(self, position: int) -> str | None:
        """One token's text."""
        return self.pieces(position, position + 1)[0] if self.holds(position) else None

    def pieces(self, start: int, stop: int) -> list[str | None]:
        """Of positions inside the context."""
        found: list[str | None] = []
        end = int(self._ends[start - 1]) if start else 0
        numbers, ends = self._passage_number[start:stop].tolist(), self._ends[start:stop].tolist()
        for position, (number, next_end) in enumerate(zip(numbers, ends, strict=True), start):
            if number:
                first, text = self._passages[number - 1]
                found.append(text[0 if position == first else end : next_end])
            else:
                found.append(None)
            end = next_end
        return found

    def excerpt(self, start: int, stop: int) -> str:
        """The text of these tokens, without those that are not held."""
        return "".join(filter(None, self.pieces(start, stop)))

    def lines_at(self, positions: np.ndarray) -> NDArray[np.int32]:
        """Each one's line, and -1 where it is not held."""
        return self._line_after[positions] - 1

    def files_at(self, positions: np.ndarray) -> NDArray[np.intp]:
        """Each one's index into `files`, and -1 before the first."""
        return np.searchsorted(self._file_starts, positions, side="right") - 1

    def file_at(self, position: int) -> str:
        index = int(self._file_starts.searchsorted(position, side="right")) - 1
        return self.files[index].name if index >= 0 else ""

    def place(self, position: int) -> Place | None:
        return Place(self.file_at(position), int(self._line_after[position]) - 1) if self.holds(position) else None

    def line_span(self, position: int, reach: int = REACH) -> tuple[int, int] | None:
        """Start and stop of the position's line, cut to `reach` tokens on each side of it."""
        if not self.holds(position):
            return None
        first, last = self._within_file(position, reach)
        others = first + np.flatnonzero(self._line_after[first:last] != self._line_after[position])
        after = int(others.searchsorted(position))
        return int(others[after - 1]) + 1 if after else first, int(others[after]) if after < len(others) else last

    def surroundings(self, position: int, reach: int = REACH) -> list[Line]:
        """The lines of the position's file within `reach` tokens of it. The first and the last may be partial."""
        if not self.holds(position):
            return []
        start, stop = self._within_file(position, reach)
        file, found = self.file_at(position), []
        for line_after, run in groupby(self._line_after[start:stop].tolist()):
            count = len(list(run))
            if line_after:
                found.append(Line(file, line_after - 1, start, [p or "" for p in self.pieces(start, start + count)]))
            start += count
        return found

    def _within_file(self, position: int, reach: int) -> tuple[int, int]:
        after = int(self._file_starts.searchsorted(position, side="right"))
        first = int(self._file_starts[after - 1]) if after else 0
        last = int(self._file_starts[after]) if after < len(self.files) else self.length
        return max(first, position - reach), min(last, position + reach + 1)
