"""Blocks: runs of exact K and V, each the first rows of a stored file. Every prefix and context is a list of them."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.backends.sketch import BLOCK_ROWS
from kvtui.kv.manifest import Identity, Manifest

BLOCK = BLOCK_ROWS  # tokens. Every block begins at a multiple of this, so that the sketches of blocks can be joined


class Stored:
    """The tensors of one file. They are in RAM until they are on the disk, and views of the file after."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors


class Block:
    """The first `tokens` rows of `keys` and `values` [layers, kv_heads, rows, dim]. An index gives one layer's."""

    def __init__(self, name: str, tokens: int, stored: Stored) -> None:
        self.name, self.tokens, self.stored = name, tokens, stored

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

    def cut(self, tokens: int) -> None:
        """Keep the first tokens. `all` stays the same list."""
        while self.tokens > tokens:
            last, _ = self.all.pop(), self._ends.pop()
            if self.tokens < tokens:
                self.append(Block(last.name, tokens - self.tokens, last.stored))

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


class Place(NamedTuple):
    """Where an entry of the store stands in a chain. One without a parent is found by its name alone."""

    parent: str = ""  # the name of the whole blocks before it
    tokens: bytes = b""  # from there to its end, as little-endian int32
    position: int = 0  # of its end


class Chain:
    """Names the prefixes of some tokens. A name hashes the one before it and the next BLOCK tokens.

    If the tokens begin with a `base` text, the chain starts from its fingerprint, which hashes all of that text.
    """

    def __init__(self, identity: Identity, tokens: np.ndarray, owner: str, base: Manifest | None = None) -> None:
        self.tokens, self._owner, self.first = tokens.astype("<i4"), owner, whole_blocks(base.tokens) if base else 0
        self._names = [self.hash(msgspec.json.encode(identity), base.fingerprint if base else "")]

    def hash(self, *parts: str | bytes) -> str:
        return self._owner + hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]

    def name(self, stop: int) -> str:
        """Of the tokens up to a multiple of BLOCK."""
        while (start := self.first + (len(self._names) - 1) * BLOCK) < stop:
            self._names.append(self.hash(self._names[-1], self.tokens[start : start + BLOCK].tobytes()))
        return self._names[max(stop - self.first, 0) // BLOCK]

    def place(self, start: int, stop: int) -> Place:
        return Place(self.name(start), self.tokens[start:stop].tobytes(), stop)

    def last_place(self, stop: int) -> Place:
        """Of the rows from the last multiple of BLOCK before `stop`."""
        return self.place(whole_blocks(max(stop - 1, 0)), stop)

    def state_place(self, stop: int) -> Place:
        parent, tokens, _ = self.last_place(stop)
        return Place(f"{parent} state", tokens, stop)


def whole_blocks(tokens: int) -> int:
    """Rounds down to where a block can begin."""
    return tokens - tokens % BLOCK


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens both begin with."""
    count = min(len(first), len(second))
    return int(np.append(first[:count] != second[:count], True).argmax())
