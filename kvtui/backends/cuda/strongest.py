"""Exact attention that also keeps the last queries' n strongest keys, chosen from the scores that it writes out."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends.cuda import dense
from kvtui.backends.cuda.select import FAN, largest
from kvtui.backends.partial import Partial, Picks

_BLOCKS = FAN**2  # maxima for each program. Rows are padded to whole programs, so that maxima of maxima divide evenly


@triton.jit(do_not_specialize=["length"])
def _pad_and_find_maxima(
    scores: tl.tensor, maxima: tl.tensor, length: tl.tensor, BLOCKS: tl.constexpr, FAN: tl.constexpr
) -> None:
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    key = block[:, None] * FAN + tl.arange(0, FAN)[None, :]
    before = tl.program_id(1).to(tl.int64) * tl.num_programs(0) * BLOCKS  # the blocks of earlier rows
    tile = tl.where(key < length, tl.load(scores + before * FAN + key), float("-inf"))
    tl.store(scores + before * FAN + key, tile, mask=key >= length)
    tl.store(maxima + before + block, tl.max(tile, 1))


class Tracker:
    """It holds the scores of one run of keys at a time: four bytes for each head, query and key."""

    def __init__(self, layers: int, n: int, opening: int, queries: int, attend: Callable[..., Partial]) -> None:
        self._n, self._opening, self._queries, self._attend_many = n, opening, queries, attend
        self._picks: dict[int, Picks] = {}
        self._opening_scores: Tensor | None = None
        self._seen = [0] * layers

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float, length: int) -> Partial:
        if query.shape[1] > self._queries:  # only the last queries' scores are kept
            self.attend(layer, query[:, -self._queries :], keys, values, scale, length)
            return self._attend_many(query, keys, values, scale, length)
        heads, programs, start = len(query) * self._queries, triton.cdiv(length, _BLOCKS * FAN), self._seen[layer]
        scores = query.new_empty(heads, programs * _BLOCKS * FAN, dtype=torch.float32)
        maxima = query.new_empty(heads, programs * _BLOCKS, dtype=torch.float32)
        found = dense.attend(query, keys, values, scale, length, scores.view(*query.shape[:2], -1))
        _pad_and_find_maxima[programs, heads](scores, maxima, length, _BLOCKS, FAN)
        best = largest(scores, min(self._n, length), maxima)
        self._keep(layer, Picks(best + start if start else best, scores.gather(-1, best)))
        if self._opening_scores is None:
            self._opening_scores = scores.new_empty(len(self._seen), heads, self._opening)
        if (count := min(length, self._opening - start)) > 0:
            self._opening_scores[layer, :, start : start + count].copy_(scores[:, :count])
        self._seen[layer] += length
        return found

    def _keep(self, layer: int, picks: Picks) -> None:
        if layer in self._picks:
            positions, scores = (torch.cat(both, -1) for both in zip(self._picks[layer], picks, strict=True))
            best = largest(scores, min(self._n, scores.shape[-1]))
            picks = Picks(positions.gather(-1, best), scores.gather(-1, best))
        self._picks[layer] = picks

    def result(self) -> tuple[Picks, Tensor]:
        assert self._opening_scores is not None
        layers = [self._picks[layer] for layer in range(len(self._seen))]
        return Picks(*map(torch.stack, zip(*layers, strict=True))), self._opening_scores
