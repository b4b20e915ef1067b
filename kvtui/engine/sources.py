"""From positions in the context back to files and lines."""

import bisect

import numpy as np

from kvtui.corpus.tokens import TokenisedText
from kvtui.messages import Source
from kvtui.model.chat import Chat

_SHOWN = 6
_MAX_EXCERPT_TOKENS = 48


class Lines:
    def __init__(self, text: TokenisedText, chat: Chat) -> None:
        self._text, self._chat = text, chat
        self._file_starts = [file.start for file in text.files]
        begins = np.diff(text.lines, prepend=-1) != 0
        begins[self._file_starts] = True
        self.starts = np.append(np.flatnonzero(begins), len(begins))  # of each line, and then the end
        self.of_position = np.cumsum(begins, dtype=np.int32) - 1
        self.is_text = text.lines[self.starts[:-1]] > 0  # and not the template or a file's heading

    def excerpt(self, line: int, around: int | None = None) -> str:
        start, stop = self.starts[line], self.starts[line + 1]
        if around is not None and stop - start > _MAX_EXCERPT_TOKENS:
            start = max(start, around - _MAX_EXCERPT_TOKENS // 6)
        return " ".join(
            self._chat.decode(self._text.ids[start : min(stop, start + _MAX_EXCERPT_TOKENS)].tolist()).split()
        )

    def source(self, line: int, share: float, around: int) -> Source:
        start = int(self.starts[line])
        file = self._text.files[bisect.bisect_right(self._file_starts, start) - 1]
        return Source(file.name, int(self._text.lines[start]), share, self.excerpt(line, around))


class SourceTally:
    """The lines that one answer attended to."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._by_line = np.zeros(len(lines.is_text), np.float32)
        self._by_position = np.zeros(len(lines.of_position), np.float32)

    def add(self, positions: np.ndarray, weights: np.ndarray) -> None:
        # Squared: a head that reads one line says more than many that each brush the same few recent tokens.
        positions, weights = positions.ravel(), np.square(weights.ravel())
        np.add.at(self._by_line, self._lines.of_position[positions], weights)
        np.add.at(self._by_position, positions, weights)

    def strongest(self) -> list[Source]:
        lines = self._lines
        touched = np.flatnonzero((self._by_line > 0) & lines.is_text)
        weights = self._by_line[touched]
        found = []
        for index in np.argsort(-weights)[:_SHOWN]:
            line = touched[index]
            start, stop = lines.starts[line], lines.starts[line + 1]
            peak = int(start + self._by_position[start:stop].argmax())
            found.append(lines.source(line, float(weights[index] / weights.sum()), peak))
        return found
