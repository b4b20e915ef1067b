"""One step's picks as sets: of each head, of each group of heads that share a KV head, and of each layer."""

from typing import NamedTuple

import numpy as np

EMPTY = -1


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
        """How many of each kind of set one layer has, in the order of `Picks`."""
        return self.heads, self.kv_heads, 1

    def per_layer(self, layer: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(layer, weights, minlength=len(self.layers))


class Sets(NamedTuple):
    """The sets of several owners, flat, so that they may differ in size. Each array is [members]."""

    keys: np.ndarray  # owner * tokens + position, ascending; owners are counted over all layers
    owner: np.ndarray
    position: np.ndarray
    layer: np.ndarray
    heads: np.ndarray  # how many of the owner's heads picked it

    def also_in(self, other: "Sets") -> np.ndarray:
        return np.isin(self.keys, other.keys, assume_unique=True, kind="sort")


class Picks(NamedTuple):
    of_heads: Sets
    of_groups: Sets
    of_layers: Sets


def as_sets(positions: np.ndarray, grid: Grid) -> Picks:
    """positions is [layers, heads, k], with EMPTY where a head has fewer."""

    def gather(owner: np.ndarray, position: np.ndarray, owners: int) -> Sets:
        keys, heads = np.unique(owner * grid.tokens + position, return_counts=True)
        owner = keys // grid.tokens
        return Sets(keys, owner, keys - owner * grid.tokens, owner // owners, heads)

    real = positions != EMPTY
    head = np.repeat(np.arange(len(grid.layers) * grid.heads), real.sum(-1).ravel())
    of_heads = gather(head, positions[real], grid.heads)
    of_groups = gather(of_heads.owner // grid.group, of_heads.position, grid.kv_heads)
    return Picks(of_heads, of_groups, gather(of_heads.layer, of_heads.position, 1))
