"""What the heads did over one answer, in bounded memory. Imported once a cache is open, as numpy is slow to load."""

from typing import Literal, NamedTuple

import numpy as np

from kvtui.messages import Step

MAX_BYTES = 32 * 2**20
MAX_ROWS = 512

Summary = Literal["now", "mean", "peak"]


class Row(NamedTuple):
    """The picks of one step, or the strongest of several neighbouring steps."""

    first: int
    last: int
    positions: np.ndarray  # [layers, heads, k]
    weights: np.ndarray  # [layers, heads, k]


def merge(early: Row, late: Row) -> Row:
    positions = np.concatenate([early.positions, late.positions], -1)
    weights = np.concatenate([early.weights, late.weights], -1)
    order = np.lexsort((-weights, positions))
    positions, weights = np.take_along_axis(positions, order, -1), np.take_along_axis(weights, order, -1)
    # A key that every step picks would otherwise crowd out the needle that one step picked.
    weights[..., 1:][positions[..., 1:] == positions[..., :-1]] = 0
    keep = np.argsort(-weights)[..., : max(early.weights.shape[-1], late.weights.shape[-1])]
    return Row(early.first, late.last, np.take_along_axis(positions, keep, -1), np.take_along_axis(weights, keep, -1))


class AnswerPicks:
    def __init__(self, layers: int, heads: int, context_tokens: int) -> None:
        self.shape = (layers, heads)
        self.context_tokens = max(context_tokens, 1)
        self.steps = 0
        self.watched = 0  # steps that carried a focus
        self.retriever = ""
        self.rows: list[Row] = []
        self._now, self._sum, self._peak = (np.zeros(self.shape, np.float32) for _ in range(3))

    def add(self, steps: list[Step]) -> None:
        now = np.zeros(self.shape, np.float32)
        for step in steps:
            if step.focus:
                focus = np.nan_to_num(np.frombuffer(step.focus, "<f4").reshape(self.shape))
                self._now = np.maximum(now, focus, out=now)
                self._sum += focus
                self.watched += 1
            if step.positions:
                positions = np.frombuffer(step.positions, "<i4").reshape(*self.shape, -1)
                weights = np.nan_to_num(np.frombuffer(step.weights, "<f4").reshape(*self.shape, -1))
                self._keep(Row(self.steps, self.steps, positions, weights))
            self.steps += 1
            self.retriever = step.retriever
        np.maximum(self._peak, now, out=self._peak)

    def _keep(self, row: Row) -> None:
        self.rows.append(row)
        limit = min(MAX_ROWS, max(8, MAX_BYTES // (row.positions.nbytes + row.weights.nbytes)))
        while len(self.rows) > limit:
            at = min(range(len(self.rows) - 1), key=lambda at: self.rows[at + 1].last - self.rows[at].first)
            self.rows[at : at + 2] = [merge(*self.rows[at : at + 2])]

    def focus(self, summary: Summary) -> np.ndarray:
        """[layers, heads]. "now" is the highest over the latest frame's steps."""
        if summary == "mean":
            return self._sum / max(self.watched, 1)
        return self._now if summary == "now" else self._peak

    def strongest(self) -> tuple[int, int]:
        return divmod(int(self._sum.argmax()), self.shape[1])

    def grid(self, summary: Summary, layers: list[int], heads: list[int]) -> list[list[float]]:
        """[len(heads)][len(layers)]: the highest focus in each bin, given the bins' first layers and heads."""
        return np.maximum.reduceat(np.maximum.reduceat(self.focus(summary), layers, 0), heads, 1).T.tolist()

    def trace(self, head: tuple[int, int], height: int, width: int) -> list[list[float]]:
        """[height][width]: the strongest pick in each bin of steps and positions."""
        picture = np.zeros((height, width), np.float32)
        by_row = np.zeros((len(self.rows), width), np.float32)
        positions = np.concatenate([row.positions[head] for row in self.rows]).astype(np.int64)
        weights = np.concatenate([row.weights[head] for row in self.rows])
        owners = np.repeat(np.arange(len(self.rows)), [row.weights.shape[-1] for row in self.rows])
        real = (positions >= 0) & (positions < self.context_tokens)
        np.maximum.at(by_row, (owners[real], positions[real] * width // self.context_tokens), weights[real])
        for row, values in zip(self.rows, by_row, strict=True):
            top = row.first * height // self.steps
            band = picture[top : max(top + 1, (row.last + 1) * height // self.steps)]
            np.maximum(band, values, out=band)
        return picture.tolist()
