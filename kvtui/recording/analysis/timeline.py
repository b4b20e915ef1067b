"""A plot's axis of steps. Steps share bins, so that a plot's size does not grow with the recording."""

import math

import numpy as np

from kvtui.recording.analysis.report import Axis

MOST_BINS = 400


class Timeline:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._width = math.ceil(steps / MOST_BINS)
        self.bins = math.ceil(steps / self._width)
        starts = np.arange(self.bins) * self._width
        self.middles = (starts + 1 + np.minimum(starts + self._width, steps)) / 2  # steps are shown counted from 1
        self.axis = Axis("step", 0.5, self.bins * self._width + 0.5)
        self.note = f"Pooled over {self._width:,} steps at a time." if self._width > 1 else ""

    def bin(self, step: int) -> int:
        return step // self._width


def spread(count: int, most: int) -> set[int]:
    """All of `count` steps, or the middles of `most` equal stretches."""
    taken = min(count, most)
    return {(2 * index + 1) * count // (2 * taken) for index in range(taken)}


def sampled(taken: int, count: int) -> str:
    return f"From {taken:,} of {count:,} steps, evenly spaced, and every head." if taken < count else ""
