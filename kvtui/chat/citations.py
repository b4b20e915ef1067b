"""Ranks the lines of the text, and of earlier turns, by the attention that their picks received."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtui.chat.context_text import ContextText
from kvtui.messages import Step
from kvtui.messages.citations import Citation, place_name
from kvtui.messages.step_arrays import WEIGHT_OF_CODE

CITED = 5  # sources of an answer
PASSAGE, STRETCH = 32, 24  # tokens of the text and of the answer, over which support is taken
SPAN_REACH = 48  # a source's span is its line, cut to this many tokens on each side of its peak
_WORTH_CITING = 0.1  # an added file's line, as a share of the attention on files and earlier turns together
_LONG_LINE = 512  # picks that are further apart than this in one line count as several sources


class Source(NamedTuple):
    file: str
    line: int
    share: float  # of the squared weights of all picks that were ranked
    start: int  # its span of tokens
    stop: int
    weights: NDArray[np.float32]  # [stop - start]: each token's weight, summed over the picks
    peak: int  # the position of its strongest token
    paged: bool = False
    in_turn: bool = False  # it is a line of an earlier turn, which `file` names; `line` is then 0

    @property
    def place(self) -> str:
        return place_name(self.file, self.line, self.paged)


def place_at(text: ContextText, position: int) -> str:
    """Format a position like `Source.place`. An unknown line is left out, and the template gives an empty string."""
    found = text.place(position)
    return place_name(text.file_at(position), found.line if found else 0, _is_paged(text, position))


def _is_paged(text: ContextText, position: int) -> bool:
    index = int(text.files_at(np.array(position)))
    return index >= 0 and text.files[index].paged


def by_position(positions: np.ndarray, weights: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct positions that have weight, in order, with the sums of their weights and of the squares."""
    weighted = weights > 0
    positions, weights = positions[weighted], weights[weighted].astype(np.float64)
    if len(positions) > length // 16:  # counting beats sorting
        sums, squares = np.bincount(positions, weights), np.bincount(positions, weights * weights)
        distinct = np.flatnonzero(sums > 0)
        return distinct, sums[distinct], squares[distinct]
    distinct, slots = np.unique(positions, return_inverse=True)
    return distinct, np.bincount(slots, weights), np.bincount(slots, weights * weights)


def sources(
    positions: np.ndarray, weights: np.ndarray, text: ContextText, limit: int = 8, turns: bool = False
) -> list[Source]:
    """Rank the lines that these picks point to, strongest first. The template and headings are left out.

    With `turns`, up to `limit` lines of earlier turns are ranked among them, and shares are of both together.

    Weights are squared: a head that reads one line says more than many that each brush the same few recent tokens.
    """
    return _ranked(*by_position(positions, weights, text.length), text, limit, turns)


class Tally:
    """Accumulates the sources of an answer's steps, in constant memory."""

    def __init__(self, text: ContextText) -> None:
        self._text, self._sums, self._squares = text, np.zeros(text.length), np.zeros(text.length)
        self._recent_steps: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=STRETCH)
        self._steps, self._support = 0, 0.0

    def add(self, positions: np.ndarray, weights: np.ndarray) -> None:
        """Add one step's picks."""
        picked, sums, squares = by_position(positions, weights, self._text.length)
        self._sums[picked] += sums
        self._squares[picked] += squares
        in_text = self._text.lines_at(picked) > 0
        self._recent_steps.append((picked[in_text], squares[in_text]))
        self._steps += 1
        if self._steps % STRETCH == 0:
            self._support = self._strongest_stretch()

    def support(self) -> float | None:
        """The largest share that one passage has of a stretch of the answer. None without steps or sources.

        Unlike a source's share, it does not depend on the length of lines, and does not fall as an answer goes on to
        other places.
        """
        if not (self._recent_steps and self._cites):
            return None
        return self._strongest_stretch()

    def _strongest_stretch(self) -> float:
        positions, squares = map(np.concatenate, zip(*self._recent_steps, strict=True))
        if not len(positions):
            return self._support
        distinct, slots = np.unique(positions, return_inverse=True)
        before = np.append(0, np.bincount(slots, squares).cumsum())
        strongest = (before[distinct.searchsorted(distinct + PASSAGE)] - before[:-1]).max()
        return max(self._support, round(float(strongest / before[-1]), 4))

    @property
    def _cites(self) -> bool:
        """In a chat without a text, an answer need not be about the added files. It then has no sources."""
        if self._text.has_text:
            return True
        strongest = self.sources(1, turns=True)  # of the files, and of the earlier turns
        return any(not each.in_turn and (each is strongest[0] or each.share >= _WORTH_CITING) for each in strongest)

    def add_step(self, step: Step) -> None:
        """Add a step's picks. An unwatched step has none."""
        if step.weights:
            self.add(np.frombuffer(step.positions, "<i4"), WEIGHT_OF_CODE[np.frombuffer(step.weights, np.uint8)])

    def sources(self, limit: int = 8, turns: bool = False) -> list[Source]:
        picked = np.flatnonzero((self._sums > 0) & (turns or self._cites))
        return _ranked(picked, self._sums[picked], self._squares[picked], self._text, limit, turns)

    def citations(self) -> list[Citation]:
        """The strongest sources with their text, as an answer carries them."""
        return [
            Citation(
                file=source.file,
                line=source.line,
                share=round(source.share, 4),
                text=self._text.excerpt(source.start, source.stop).strip("\n"),
                start=source.start,
                stop=source.stop,
                peak=source.peak,
                paged=source.paged,
            )
            for source in self.sources(CITED)
        ]


def _ranked(
    picked: np.ndarray, sums: np.ndarray, squares: np.ndarray, text: ContextText, limit: int, turns: bool
) -> list[Source]:
    lines = text.lines_at(picked, turns)
    picked, sums, squares, lines = (values[lines > 0] for values in (picked, sums, squares, lines))
    if not len(picked):
        return []
    bounds = _source_bounds(picked, lines, text.files_at(picked))
    strengths = np.add.reduceat(squares, bounds[:-1])
    total, found = strengths.sum(), []
    order, in_turn = np.argsort(-strengths, kind="stable"), text.in_turn(picked[bounds[:-1]])
    ranks = np.where(in_turn[order], in_turn[order].cumsum(), (~in_turn[order]).cumsum())  # among its own kind
    for index in order[ranks <= limit]:
        own = slice(bounds[index], bounds[index + 1])
        peak = int(picked[own][squares[own].argmax()])
        start, stop = text.line_span(peak, SPAN_REACH) or (peak, peak + 1)
        inside = slice(*picked.searchsorted((start, stop)))
        tint = np.zeros(stop - start, np.float32)
        tint[picked[inside] - start] = sums[inside]
        share = float(strengths[index] / total)
        file, line = text.file_at(peak), 0 if in_turn[index] else int(lines[own.start])
        found.append(Source(file, line, share, start, stop, tint, peak, _is_paged(text, peak), bool(in_turn[index])))
    return found


def _source_bounds(picked: np.ndarray, lines: np.ndarray, files: np.ndarray) -> np.ndarray:
    """The index at which each source begins among the sorted picks, followed by the number of picks."""
    begins = (np.diff(lines, prepend=-1) != 0) | (np.diff(files, prepend=-2) != 0)
    bounds = np.append(np.flatnonzero(begins), len(picked))
    long = picked[bounds[1:] - 1] - picked[bounds[:-1]] > _LONG_LINE
    if not long.any():
        return bounds
    begins |= np.repeat(long, np.diff(bounds)) & (np.diff(picked // (_LONG_LINE // 2), prepend=-1) != 0)
    return np.append(np.flatnonzero(begins), len(picked))
