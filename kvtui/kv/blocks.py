"""Blocks: runs of exact K and V, each the first rows of a stored file. Every prefix and context is a list of them."""

import bisect
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.backends.sketch import BLOCK_ROWS

BLOCK = BLOCK_ROWS  # tokens. Every block begins at a multiple of this, so that the sketches of blocks can be joined


class Stored:
    """The tensors of one file. They are in RAM until they are on the disk, and views of the file after."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors


class Block:
    """The first `tokens` rows of `keys` and `values` [layers, kv_heads, rows, dim]. An index gives one layer's."""

    def __init__(self, name: str, tokens: int, stored: Stored) -> None:
        self.name, self.tokens, self.stored = name, tokens, stored

    @property
    def is_cut(self) -> bool:
        """Whether its file has further rows."""
        return self.tokens < self.stored.tensors["keys"].shape[2]

    def __len__(self) -> int:
        return len(self.stored.tensors["keys"])

    def __getitem__(self, layer: int) -> KV:
        tensors = self.stored.tensors
        return KV(tensors["keys"][layer, :, : self.tokens], tensors["values"][layer, :, : self.tokens])


class Blocks:
    """Blocks that follow each other from the first token on."""

    def __init__(self, blocks: Iterable[Block] = ()) -> None:
        self.all = list(blocks)
        self._ends = list(itertools.accumulate(block.tokens for block in self.all))

    @property
    def tokens(self) -> int:
        return self._ends[-1] if self._ends else 0

    def append(self, block: Block) -> None:
        self.all.append(block)
        self._ends.append(self.tokens + block.tokens)

    def pop(self) -> Block:
        self._ends.pop()
        return self.all.pop()

    def at(self, position: int) -> Block:
        return self.all[bisect.bisect_right(self._ends, position)]

    def _between(self, start: int, stop: int) -> Iterator[tuple[Block, slice]]:
        index = bisect.bisect_right(self._ends, start)
        while start < stop:
            block, end = self.all[index], self._ends[index]
            first = end - block.tokens
            yield block, slice(start - first, min(stop, end) - first)
            start, index = end, index + 1

    def head(self, tokens: int) -> "Blocks":
        """The first tokens. Nothing is copied."""
        return Blocks(Block(block.name, rows.stop, block.stored) for block, rows in self._between(0, tokens))

    def spans(self, layer: int, start: int, stop: int) -> Iterator[KV]:
        """Views of one layer's rows at these positions, a block at a time."""
        return (block[layer].between(rows.start, rows.stop) for block, rows in self._between(start, stop))

    def rows(self, start: int, stop: int) -> Block:
        """The rows at these positions as one block. It is a copy only if they lie in several."""
        tensors = {}
        for kind in KV._fields:
            parts = [block.stored.tensors[kind][:, :, rows] for block, rows in self._between(start, stop)]
            tensors[kind] = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        return Block("", stop - start, Stored(tensors))


def whole_blocks(tokens: int) -> int:
    """Rounds down to where a block can begin."""
    return tokens - tokens % BLOCK


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens both begin with."""
    count = min(len(first), len(second))
    return int(np.append(first[:count] != second[:count], True).argmax())
