"""How much heads, and layers, pick alike at the same step."""

import numpy as np

from kvtui.recording.analysis import topics
from kvtui.recording.analysis.picks import Grid, Picks, Sets
from kvtui.recording.analysis.report import Axis, Heatmap, Missing, Table, pooled, ratio, share_axis

ONE_LAYER = "This compares layers, and the model has only one with full attention."


class HeadOverlap:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._picks, self._rows, self._in_group, self._in_layer = np.zeros((4, len(grid.layers)))

    def add(self, picks: Picks) -> None:
        per_layer = self._grid.per_layer
        self._picks += per_layer(picks.of_heads.layer)
        self._rows += per_layer(picks.of_groups.layer)
        for shared, sets in ((self._in_group, picks.of_groups), (self._in_layer, picks.of_layers)):
            shared += per_layer(sets.layer, sets.heads * (sets.heads - 1))  # ordered pairs of heads that both picked it

    def table(self) -> Table:
        grid = self._grid
        part = np.column_stack([self._in_group, self._in_layer - self._in_group, self._rows])
        whole = self._picks[:, None] * [grid.group - 1, grid.heads - grid.group, 1]
        note = "Each head has a KV head to itself, so no two share a group." if grid.group == 1 else ""
        columns = ["same group", "other groups", "distinct rows"]
        return Table(topics.GROUP_OVERLAP, columns, grid.layers, pooled(part, whole), note)


class LayerOverlap:
    def __init__(self, grid: Grid) -> None:
        self._grid, self._steps = grid, 0
        layers = len(grid.layers)
        self._shared = np.zeros((layers, layers))  # a layer's own picks are on the diagonal
        self._by_chance = np.zeros(layers - 1)
        self._times_picked = np.zeros((layers, grid.tokens), np.int32)

    def add(self, sets: Sets) -> None:
        positions, column = np.unique(sets.position, return_inverse=True)
        picked = np.zeros((len(self._grid.layers), len(positions)), np.float32)
        picked[sets.layer, column] = 1
        self._shared += picked @ picked.T
        sizes = self._grid.per_layer(sets.layer)
        self._by_chance += sizes[:-1] * sizes[1:] / self._grid.tokens
        self._times_picked[sets.layer, sets.position] += 1
        self._steps += 1

    def table(self) -> Table | Missing:
        layers = self._grid.layers
        if len(layers) < 2:
            return Missing(topics.LAYER_OVERLAP, ONE_LAYER)
        same_step = np.diagonal(self._shared, 1)
        # Products of the counts pair every step with every step, so the mean over all shuffles needs no drawing.
        any_steps = np.einsum("lt,lt->l", self._times_picked[:-1], self._times_picked[1:], dtype=np.int64)
        part = np.column_stack([same_step, any_steps - same_step, self._by_chance])
        whole = np.diagonal(self._shared)[1:, None] * [1, self._steps - 1, 1]
        columns = ["same step", "shuffled steps", "shuffled positions"]
        note = "One step cannot be shuffled." if self._steps == 1 else ""
        return Table(topics.LAYER_OVERLAP, columns, layers[1:], pooled(part, whole), note)

    def plot(self) -> Heatmap | Missing:
        layers = self._grid.layers
        if len(layers) < 2:
            return Missing(topics.LAYER_PAIRS, ONE_LAYER)
        cells = ratio(self._shared, np.diagonal(self._shared)[:, None])
        np.fill_diagonal(cells, np.nan)
        named = tuple((index, str(layer)) for index, layer in enumerate(layers))
        across, down = (Axis(label, -0.5, len(layers) - 0.5, named=named) for label in ("other layer", "layer"))
        return Heatmap(topics.LAYER_PAIRS, across, down, share_axis("picks shared", cells), cells)
