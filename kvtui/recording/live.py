"""The live tokens' keys in a recording. Each is stored once, and a step's live scores are worked out from them."""

import hashlib
import threading
from collections.abc import Callable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvtui.messages import Indices, Ready


class LiveKeys(Struct, frozen=True, tag=True):
    """The header of a frame of keys. They follow the first `first` live keys, and replace any after those."""

    first: int
    count: int
    dim: int
    scale: float

    def shape(self, ready: Ready) -> tuple[int, int, int, int]:
        return self.count, len(ready.layers), ready.kv_heads, self.dim


class NewKeys:
    """Filters out live keys that are already recorded, since every answer sends all of them again."""

    def __init__(self, ready: Ready) -> None:
        self._ready, self._digests = ready, list[bytes]()

    def forget_after(self, count: int) -> None:
        del self._digests[count:]

    def of(self, indices: Indices) -> tuple[LiveKeys, bytes]:
        ready, first, keys = self._ready, indices.first_key, memoryview(indices.keys)
        dim = len(indices.queries) // (4 * len(ready.layers) * ready.heads)
        size = 4 * len(ready.layers) * ready.kv_heads * dim
        digests = [hashlib.sha256(keys[at : at + size]).digest() for at in range(0, len(keys), size)]
        pairs = list(zip(digests, self._digests[first:], strict=False))
        same = next((at for at, (now, before) in enumerate(pairs) if now != before), len(pairs))
        self._digests[first:] = digests
        return LiveKeys(first + same, len(digests) - same, dim, indices.scale), indices.keys[same * size :]


class LiveScores:
    """Computes a step's live scores. It caches keys, so a later step reads only the new ones. It is thread-safe."""

    def __init__(self, read: Callable[[int], tuple[LiveKeys, np.ndarray]]) -> None:
        """`read` gives a frame of keys by its number."""
        self._read, self._lock = read, threading.Lock()
        self._keys = np.empty((0, 0, 0, 0), np.float32)  # [layers, KV heads, capacity, dim]
        self._frames_read, self._last = 0, LiveKeys(0, 0, 0, 1.0)

    def after(self, frame: int, queries: np.ndarray) -> NDArray[np.float16]:
        """[layers, heads, dim] -> [layers, heads, the tokens that were live after that frame]."""
        with self._lock:
            for number in range(self._frames_read if self._frames_read <= frame + 1 else 0, frame + 1):
                self._append(*self._read(number))
                self._frames_read = number + 1
            keys = self._keys[:, :, : self._last.first + self._last.count]
            grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[-1]) * np.float32(self._last.scale)
            with np.errstate(all="ignore"):  # as in the model, a score may overflow
                return (grouped @ keys.swapaxes(-1, -2)).reshape(*queries.shape[:2], -1).astype(np.float16)

    def _append(self, header: LiveKeys, keys: np.ndarray) -> None:
        first, stop, (_, layers, kv_heads, dim) = header.first, header.first + header.count, keys.shape
        if stop > self._keys.shape[2]:
            grown = np.empty((layers, kv_heads, 2 * stop, dim), np.float32)
            if first:
                grown[:, :, :first] = self._keys[:, :, :first]
            self._keys = grown
        self._keys[:, :, first:stop], self._last = keys.transpose(1, 2, 0, 3), header
