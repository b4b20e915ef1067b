"""Attention of the chosen heads, aggregated over steps. Imported once a cache is open, as numpy is slow to load."""

from typing import NamedTuple

import numpy as np

from kvtui.chat.citations import Source, by_position, sources
from kvtui.chat.context_text import ContextText
from kvtui.messages import Examined, Step
from kvtui.messages.step_arrays import Reading, unpack
from kvtui.messages.steps import SHOWN_METRICS
from kvtui.ui.inspector.answers import Scope
from kvtui.ui.inspector.zoom import Zoom

FAINTEST = 0.001  # a trace leaves out weaker picks
SOURCES = 30
READERS, WEAKEST_READ = 3, 0.01  # so many heads are named for a line, if they gave a token of it that share


class PooledPicks(NamedTuple):
    positions: np.ndarray  # distinct, in order
    weights: np.ndarray  # over several heads, the root of the sum of squares: what sources are ranked by


def picks_of(reading: Reading | None, scope: Scope, length: int) -> PooledPicks:
    if reading is None:
        return PooledPicks(np.zeros(0, np.int64), np.zeros(0, np.float32))
    positions, _, squares = by_position(reading.positions[scope.key], reading.weights[scope.key], length)
    return PooledPicks(positions, np.sqrt(squares, dtype=np.float32))


class PickTrace:
    """Steps' picks as one sorted array, so that any zoom is one search and one pass."""

    def __init__(self) -> None:
        self.steps = 0
        self._keys, self._weights = [np.zeros(0, np.int64)], [np.zeros(0, np.float32)]

    def add(self, picks: PooledPicks) -> None:
        strong = picks.weights >= FAINTEST
        self._keys.append(picks.positions[strong].astype(np.int64) + (self.steps << 32))
        self._weights.append(picks.weights[strong])
        self.steps += 1

    def finish(self) -> None:
        # The last weight is there for `reduceat`, which takes no index past the end.
        self.keys = np.concatenate(self._keys)
        self.weights = np.concatenate([*self._weights, np.zeros(1, np.float32)])
        del self._keys, self._weights

    def _bounds(self, edges: np.ndarray) -> np.ndarray:
        return self.keys.searchsorted((np.arange(self.steps)[:, None] << 32) + edges)  # [steps, edges]

    def picture(self, zoom: Zoom, rows: int) -> np.ndarray:
        """[rows, zoom.width]: the strongest pick in each cell, so that one needle in a million stays visible."""
        bounds = self._bounds(np.array([zoom.edge(cell) for cell in range(zoom.bins + 1)]))
        strongest = np.maximum.reduceat(self.weights, bounds.ravel()).reshape(bounds.shape)[:, :-1]
        strongest[bounds[:, :-1] == bounds[:, 1:]] = 0
        by_row = np.maximum.reduceat(strongest, np.arange(rows) * self.steps // rows, 0)
        return by_row[:, np.arange(zoom.width) * zoom.bins // zoom.width]

    def strongest(self, start: int, stop: int) -> tuple[int, float] | None:
        """The position and weight of the strongest pick among these positions."""
        bounds = self._bounds(np.array([start, stop]))
        peaks = np.maximum.reduceat(self.weights, bounds.ravel())[::2] * (bounds[:, 0] < bounds[:, 1])
        if not peaks.any():
            return None
        first, last = bounds[peaks.argmax()]
        at = first + self.weights[first:last].argmax()
        return int(self.keys[at] & 0xFFFFFFFF), float(self.weights[at])


class PooledDigest:
    """Accumulates one step at a time, so that summing a long answer does not block key presses."""

    def __init__(self, shape: tuple[int, int], scope: Scope, text: ContextText) -> None:
        self.shape, self.scope, self.text = shape, scope, text
        self.watched = 0
        self.retrievers: set[str] = set()
        self.trace = PickTrace()
        self.sources: list[Source] = []
        self._reads: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # of each step: heads, positions, weights
        self._readers: dict[tuple[int, int], list[tuple[Scope, float]]] = {}
        self._squares = np.zeros(text.length, np.float32)
        self._sum, self._count = (np.zeros((len(SHOWN_METRICS), *shape), np.float32) for _ in range(2))
        self._peak = np.full_like(self._sum, np.nan)

    def add(self, step: Step) -> None:
        reading = unpack(step, *self.shape)
        self.trace.add(picks := picks_of(reading, self.scope, self.text.length))
        if reading:
            self.watched += 1
            strong = np.flatnonzero(reading.weights >= WEAKEST_READ)
            heads = (strong // reading.weights.shape[-1]).astype(np.int32)
            self._reads.append((heads, reading.positions.ravel()[strong], reading.weights.ravel()[strong]))
            self.retrievers.add(step.retriever)
            self._squares[picks.positions] += picks.weights**2
            metrics = np.stack(list(reading.metrics.values()))
            known = np.isfinite(metrics)
            np.add(self._sum, metrics, out=self._sum, where=known)
            np.fmax(self._peak, metrics, out=self._peak, where=known)
            self._count += known

    def finish(self) -> "PooledDigest":
        self.trace.finish()
        positions = np.flatnonzero(self._squares > 0)
        self.picks = PooledPicks(positions, np.sqrt(self._squares[positions]))
        self.sources = sources(*self.picks, self.text, SOURCES, turns=True)
        del self._squares
        return self

    def metric(self, name: str, peak: bool = False, exact: Examined | None = None) -> np.ndarray:
        """[layers, heads], nan where it is not known: the mean over the steps, or the peak."""
        unknown = np.full(self.shape, np.nan, np.float32)
        if name not in SHOWN_METRICS:
            return np.frombuffer(getattr(exact, name), "<f4").reshape(self.shape) if exact else unknown
        at = SHOWN_METRICS.index(name)
        return self._peak[at] if peak else np.divide(self._sum[at], self._count[at], unknown, where=self._count[at] > 0)

    def mean(self, grid: np.ndarray, scope: Scope) -> float:
        values = np.atleast_1d(grid[scope.key])
        known = values[np.isfinite(values)]
        return float(known.mean()) if len(known) else float("nan")

    def strongest_head(self) -> Scope:
        return Scope(*divmod(int(np.nan_to_num(self.metric("text")).argmax()), self.shape[1]))

    def readers(self, start: int, stop: int) -> list[tuple[Scope, float]]:
        """The heads that gave these positions the largest average share of their attention, whatever the scope."""
        if self._reads and (start, stop) not in self._readers:
            heads, positions, weights = map(np.concatenate, zip(*self._reads, strict=True))
            inside = (start <= positions) & (positions < stop)
            shares = np.bincount(heads[inside], weights[inside]) / self.watched  # rounded weights can sum past 1
            best = [int(head) for head in np.argsort(-shares, kind="stable")[:READERS] if shares[head]]
            self._readers[start, stop] = [(Scope(*divmod(at, self.shape[1])), min(float(shares[at]), 1)) for at in best]
        return self._readers.get((start, stop), [])

    def weights(self, start: int, stop: int) -> list[float]:
        """The pooled attention weight of each position in [start, stop)."""
        inside = slice(*self.picks.positions.searchsorted((start, stop)))
        found = np.zeros(stop - start, np.float32)
        found[self.picks.positions[inside] - start] = self.picks.weights[inside]
        return found.tolist()


def trace_of(steps: list[Step], shape: tuple[int, int], scope: Scope, length: int) -> PickTrace:
    trace = PickTrace()
    for step in steps:
        trace.add(picks_of(unpack(step, *shape), scope, length))
    trace.finish()
    return trace


def binned(grid: np.ndarray, layers: list[int], heads: list[int], lowest: bool = False) -> list[list[float]]:
    """[len(heads)][len(layers)]: each bin's largest value or its lowest, given the bins' first layers and heads."""
    extreme = np.fmin if lowest else np.fmax
    return extreme.reduceat(extreme.reduceat(grid, layers, 0), heads, 1).T.tolist()
