"""How much of what a step picks has been picked before."""

import numpy as np

from kvtui.recording.analysis import topics
from kvtui.recording.analysis.picks import Grid, Picks
from kvtui.recording.analysis.report import Curves, Missing, Series, Table, pooled, ratio, share_axis
from kvtui.recording.analysis.timeline import Timeline

COLUMNS = ["by a head", "by a group", "by a layer"]
NO_PAIR = "This needs two steps in a row of one answer. Record a longer answer."


class Reuse:
    def __init__(self, grid: Grid, timeline: Timeline) -> None:
        self._grid, self._timeline = grid, timeline
        layers = len(grid.layers)
        # A bit for each position: a byte would take a gigabyte for a thousand heads and a million tokens.
        self._seen = [np.zeros(layers * owners * grid.tokens // 8 + 1, np.uint8) for owners in grid.owners]
        self._touched, self._kept, self._followed = np.zeros((3, layers, len(COLUMNS)))
        self._new, self._picked = np.zeros((2, 2, timeline.bins))  # [since the step before or ever, bins]

    def add(self, step: int, picks: Picks, before: Picks | None) -> None:
        """`before` is the same answer's previous step, where there is one."""
        per_layer, when = self._grid.per_layer, self._timeline.bin(step)
        for column, (sets, seen) in enumerate(zip(picks, self._seen, strict=True)):
            byte, bit = sets.keys >> 3, (1 << (sets.keys & 7)).astype(np.uint8)
            first = seen[byte] & bit == 0
            np.bitwise_or.at(seen, byte[first], bit[first])
            self._touched[:, column] += per_layer(sets.layer[first])
            if sets is picks.of_heads:
                self._new[1, when] += first.sum()
                self._picked[1, when] += first.size
            if before is not None:
                kept = sets.also_in(before[column])
                self._kept[:, column] += per_layer(sets.layer[kept])
                self._followed[:, column] += per_layer(sets.layer)
                if sets is picks.of_heads:
                    self._new[0, when] += kept.size - kept.sum()
                    self._picked[0, when] += kept.size

    def touched(self) -> Table:
        positions = np.array(self._grid.owners) * self._grid.tokens
        return Table(topics.TOUCHED, COLUMNS, self._grid.layers, pooled(self._touched, positions))

    def kept(self) -> Table | Missing:
        if not self._followed.any():
            return Missing(topics.KEPT, NO_PAIR)
        return Table(topics.KEPT, COLUMNS, self._grid.layers, pooled(self._kept, self._followed))

    def new_positions(self) -> Curves | Missing:
        if self._timeline.steps < 2:
            return Missing(topics.NEW, "This needs two steps. Record a longer answer.")
        shares = ratio(self._new, self._picked)
        series = [Series("not picked at the step before", shares[0]), Series("never picked before", shares[1])]
        timeline = self._timeline
        return Curves(
            topics.NEW, timeline.axis, share_axis("new picks", shares), timeline.middles, series, timeline.note
        )
