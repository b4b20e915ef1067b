"""Prompt lookup (n-gram) drafts: copy what followed the last tokens' longest match, in the context or the chat."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LONGEST = 24  # a longer match predicts no better
# The hashes of the last 1, 2, 3... tokens, and how many bits of each go into a position's key.
_HASH_BITS = {1: 13, 2: 9, 3: 6, 4: 4, 6: 4, 10: 4, 16: 4}
_KEY_SHIFT = 64 - sum(_HASH_BITS.values())
_ODD = 0x9E3779B1
_NEIGHBOURS = 8  # on each side
_BEFORE_TEXT, _BEFORE_QUERY = -1, -2  # padding that matches nothing


class Match(NamedTuple):
    length: int = 0
    end: int = 0  # of the matching tokens, and so the position of the first to copy


class Copy(NamedTuple):
    tokens: list[int]
    matched: int = 0  # the length of the match that they followed
    is_live: bool = False  # from the conversation, and not the context


class ContextIndex:
    """A text's positions, sorted by the hashes of the tokens before each, as in a suffix array of the reversed text.

    Positions whose last tokens agree the longest are then neighbours, and one sort of integers builds it.
    """

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        padded = np.concatenate([np.full(LONGEST, _BEFORE_TEXT), ids], dtype=np.int32)
        self._before = sliding_window_view(padded, LONGEST)[:, ::-1]  # [position, distance]
        hashes, keys = np.zeros(len(ids), np.uint32), np.zeros(len(ids), np.uint64)
        for length in range(1, max(_HASH_BITS) + 1):
            hashes += padded[LONGEST - length :][: len(ids)].view(np.uint32)
            hashes *= np.uint32(_ODD)
            if bits := _HASH_BITS.get(length):
                keys <<= np.uint64(bits)
                keys |= hashes >> np.uint32(32 - bits)
        self._position_mask = (1 << len(ids).bit_length()) - 1  # in a very long text it takes the last hashes' bits
        keys <<= np.uint64(_KEY_SHIFT)
        keys &= ~np.uint64(self._position_mask)
        keys |= np.arange(len(ids), dtype=np.uint64)
        keys.sort()
        self._keys = keys

    def find(self, tokens: list[int], preferred: int = 0) -> Match:
        """The longest match of the end of `tokens`. Of equally long ones, that which ends at `preferred` wins."""
        backwards = tokens[: -LONGEST - 1 : -1]
        backwards += [_BEFORE_QUERY] * (LONGEST - len(backwards))
        key = hashed = 0
        for length, token in enumerate(backwards[: max(_HASH_BITS)], 1):
            hashed = (hashed + token) * _ODD & 0xFFFFFFFF
            if bits := _HASH_BITS.get(length):
                key = key << bits | hashed >> 32 - bits
        at = int(self._keys.searchsorted(np.uint64(key << _KEY_SHIFT | self._position_mask)))
        nearest = self._keys[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS].tolist()
        ends = [min(preferred, len(self.ids)), *(each & self._position_mask for each in reversed(nearest))]
        lengths = np.logical_and.accumulate(self._before[ends] == np.array(backwards, np.int32), 1).sum(1)
        best = lengths.argmax()
        return Match(int(lengths[best]), ends[best])


class Lookup:
    """One answer's lookup. It searches the live tokens as a string, since they are few and grow at every round."""

    def __init__(self, index: ContextIndex, searched: int | None = None) -> None:
        """With `searched`, only so many of the first live tokens are copied from."""
        self._index, self._searched, self._live = index, searched, ""
        self._offset = 0  # from a live token's index to the place in the context that was last copied to it

    def guess(self, tokens: list[int], count: int) -> Copy:
        """Up to `count` tokens that may follow the live `tokens`."""
        self._live += "".join(map(chr, tokens[len(self._live) :]))
        in_context = self._index.find(tokens, max(0, len(tokens) + self._offset))
        in_live = self._find_live(max(1, in_context.length))
        if in_live.length:  # a copy that runs into the end of the sequence repeats itself
            copied = tokens[in_live.end : min(in_live.end + count, self._searched or len(tokens))]
            return Copy(list(itertools.islice(itertools.cycle(copied), count)), in_live.length, is_live=True)
        if not in_context.length:
            return Copy([])
        self._offset = in_context.end - len(tokens)
        return Copy(self._index.ids[in_context.end : in_context.end + count].tolist(), in_context.length)

    def _find_live(self, least: int) -> Match:
        """The latest of the longest matches, if it has `least` tokens."""
        live, best = self._live, Match()
        stop = (self._searched or len(live)) - 1
        while least <= min(LONGEST, stop) and (start := live.rfind(live[-least:], 0, stop)) >= 0:
            stop = start + least
            while least < min(LONGEST, stop) and live[stop - least - 1] == live[-least - 1]:
                least += 1
            best, least = Match(least, stop), least + 1
        return best
