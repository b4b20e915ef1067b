"""Maps positions in the context back to text, files, lines and a chat's earlier turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtui.messages import ChatContext, FileSpan, Passage

REACH = 128  # a recording holds this many tokens on each side of every pick, so a replay can show them


class Place(NamedTuple):
    file: str  # empty before the first file
    line: int  # 0 is the template, a file's heading or an earlier turn


class Line(NamedTuple):
    """A line's tokens, or those of them that were asked for."""

    file: str
    line: int
    start: int  # the position of the first piece
    pieces: list[str]


@dataclass(frozen=True, eq=False)
class ChatText:
    """The earlier turns in one answer's context: its `ChatContext` event, and the events which that builds on."""

    event: ChatContext
    before: "ChatText | None"

    @staticmethod
    def after(before: "ChatText | None", event: ChatContext) -> "ChatText":
        if before and event.start == event.context_tokens == before.event.context_tokens:
            return before
        return ChatText(event, before)

    def parts(self) -> list[tuple[ChatContext, int]]:
        """The events that still apply, oldest first, each with the position at which a later one replaces it."""
        found, stop = [], self.event.context_tokens
        chat: ChatText | None = self
        while chat:
            if chat.event.start < stop:
                found.append((chat.event, stop))
                stop = chat.event.start
            chat = chat.before
        return found[::-1]


class ContextText:
    """Holds the text of the whole context, or of the passages that a recording kept."""

    def __init__(self, files: Sequence[FileSpan], length: int) -> None:
        self.files, self.length = list(files), length  # after `with_chat`, each earlier message is listed as a file
        self._is_turn = np.zeros(len(files) + 1, bool)  # by index into `files`; the last entry is for index -1
        self.has_text = bool(files)  # beside the turns and the files that were added in them
        self._with_chat: tuple[ChatText, ContextText] | None = None
        self._file_starts = np.array([file.start for file in files], np.int64)
        self._passages: list[tuple[int, str]] = []  # first position, text
        # Zeros cost no memory until they are written, so in these 0 means "not held".
        self._passage_number = np.zeros(length, np.int32)  # from 1
        self._line_after = np.zeros(length, np.int32)  # the line, plus 1
        self._ends = np.zeros(length, np.int32)

    def add(self, passage: Passage) -> None:
        self._add(passage, self.length)

    def _add(self, passage: Passage, stop: int) -> None:
        ends = np.frombuffer(passage.ends, "<i4")[: max(stop - passage.start, 0)]
        span = slice(passage.start, passage.start + len(ends))
        if self._passage_number[span].all():  # a replay that seeks backwards sends it again
            return
        self._with_chat = None
        self._passages.append((passage.start, passage.text))
        self._ends[span] = ends
        self._line_after[span] = np.frombuffer(passage.lines, "<i4")[: len(ends)] + 1
        self._passage_number[span] = len(self._passages)

    def with_chat(self, chat: ChatText | None) -> "ContextText":
        """This text followed by these earlier turns. The latest result is cached."""
        if chat is None:
            return self
        if (cached := self._with_chat) and cached[0] is chat:
            return cached[1]
        parts = chat.parts()
        spans = [span for event, stop in parts for span in event.spans if span.start < stop]
        files = [span.file or FileSpan(span.name, span.start) for span in spans]
        whole = ContextText([*self.files, *files], chat.event.context_tokens)
        whole.has_text = self.has_text
        whole._is_turn[len(self.files) : -1] = [span.file is None for span in spans]
        whole._passages, held = list(self._passages), np.flatnonzero(self._passage_number)
        whole._passage_number[held] = self._passage_number[held]
        whole._line_after[held], whole._ends[held] = self._line_after[held], self._ends[held]
        for event, stop in parts:
            for passage in event.passages:
                whole._add(passage, stop)
        self._with_chat = chat, whole
        return whole

    @property
    def has_turns(self) -> bool:
        return bool(self._is_turn.any())

    def in_turn(self, positions: np.ndarray | int) -> NDArray[np.bool_]:
        """Whether each position is in an earlier turn of the chat, rather than in a file."""
        return self._is_turn[self.files_at(np.asarray(positions))]

    def holds(self, position: int) -> bool:
        return 0 <= position < self.length and bool(self._passage_number[position])

    def pieces(self, start: int, stop: int) -> list[str | None]:
        """The text of each token, or None where it is not held. The positions must be inside the context."""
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

    def lines_at(self, positions: np.ndarray, turns: bool = False) -> NDArray[np.int32]:
        """Each position's line, or -1 where it is not held. Without `turns`, earlier turns get 0, like the template."""
        lines = self._line_after[positions] - 1
        return lines if turns or not self.has_turns else np.where(self.in_turn(positions), 0, lines)

    def files_at(self, positions: np.ndarray) -> NDArray[np.intp]:
        """Each position's index into `files`, and -1 before the first."""
        return np.searchsorted(self._file_starts, positions, side="right") - 1

    def file_at(self, position: int) -> str:
        index = int(self._file_starts.searchsorted(position, side="right")) - 1
        return self.files[index].name if index >= 0 else ""

    def place(self, position: int) -> Place | None:
        return Place(self.file_at(position), int(self.lines_at(np.array(position)))) if self.holds(position) else None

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
