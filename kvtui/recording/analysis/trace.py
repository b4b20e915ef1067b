"""Step × position."""

import math
from collections.abc import Sequence

import numpy as np

from kvtui.messages import FileSpan
from kvtui.recording.analysis import topics
from kvtui.recording.analysis.picks import Sets
from kvtui.recording.analysis.report import Axis, Heatmap, log_share_axis, ratio
from kvtui.recording.analysis.timeline import Timeline

MOST_COLUMNS = 512


class Trace:
    def __init__(self, tokens: int, timeline: Timeline) -> None:
        self._timeline = timeline
        self._width = math.ceil(tokens / MOST_COLUMNS)
        self._picks = np.zeros((timeline.bins, math.ceil(tokens / self._width)))

    def add(self, step: int, sets: Sets) -> None:
        row = self._picks[self._timeline.bin(step)]
        row += np.bincount(sets.position // self._width, sets.heads, minlength=len(row))

    def plot(self, files: Sequence[FileSpan]) -> Heatmap:
        cells = ratio(self._picks, self._picks.sum(1, keepdims=True))
        positions = Axis("position", 0, cells.shape[1] * self._width)
        marks = tuple((file.start, file.name) for file in files)
        binned = f"Positions are summed {self._width:,} at a time." if self._width > 1 else ""
        scale = log_share_axis("share of picks", cells, decades=3)
        note = f"{binned} {self._timeline.note}".strip()
        return Heatmap(topics.TRACE, positions, self._timeline.axis, scale, cells, marks, note)
