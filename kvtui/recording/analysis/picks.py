"""What the statistics start from: each step's picks as sets, and the axis of steps."""

import math
from typing import NamedTuple

import numpy as np

from kvtui.messages.step_arrays import EMPTY
from kvtui.recording.analysis.report import Axis

MOST_BINS = 400


class Grid(NamedTuple):
    layers: list[int]  # the model's numbers for them
    heads: int
    kv_heads: int
    tokens: int

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def owners(self) -> tuple[int, int, int]:
        """How many of each kind of set one layer has, in the order of `PickSets`."""
        return self.heads, self.kv_heads, 1

    def per_layer(self, layer: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(layer, weights, minlength=len(self.layers))


class Sets(NamedTuple):
    """The picks of several owners (heads, groups or layers), flattened as they differ in number. Arrays are [picks]."""

    keys: np.ndarray  # owner * tokens + position, ascending; owners are counted over all layers
    owner: np.ndarray
    position: np.ndarray
    layer: np.ndarray
    heads: np.ndarray  # how many of the owner's heads picked it

    def also_in(self, other: "Sets") -> np.ndarray:
        return np.isin(self.keys, other.keys, assume_unique=True, kind="sort")


class PickSets(NamedTuple):
    """One step's picks as sets. A group is the heads that share a KV head."""

    of_heads: Sets
    of_groups: Sets
    of_layers: Sets


def as_sets(positions: np.ndarray, grid: Grid) -> PickSets:
    """positions is [layers, heads, k], with EMPTY where a head has fewer."""

    def gather(owner: np.ndarray, position: np.ndarray, owners: int) -> Sets:
        keys, heads = np.unique(owner * grid.tokens + position, return_counts=True)
        owner = keys // grid.tokens
        return Sets(keys, owner, keys - owner * grid.tokens, owner // owners, heads)

    real = positions != EMPTY
    head = np.repeat(np.arange(len(grid.layers) * grid.heads), real.sum(-1).ravel())
    of_heads = gather(head, positions[real], grid.heads)
    of_groups = gather(of_heads.owner // grid.group, of_heads.position, grid.kv_heads)
    return PickSets(of_heads, of_groups, gather(of_heads.layer, of_heads.position, 1))


class Timeline:
    """Steps share bins, so that a plot's size does not grow with the recording."""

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
