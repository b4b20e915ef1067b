"""SnapKV (Li et al., 2024): for an answer, each KV head keeps the keys that the prompt's last queries attended to."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from kvtui.retrieval.custom import Layer, Select

WINDOW, KERNEL = 64, 5  # kvpress's defaults: the last keys that are always kept, and the width of the pooling
_SCORES_AT_ONCE = 2**24


class SnapKV:
    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def for_prompt(self, queries: Tensor, lse: Tensor | None) -> Select:
        keys, n, scale = self._layer.keys, self._layer.n, self._layer.scale
        (kv_heads, tokens, _), window = keys.shape, min(WINDOW, n // 2)
        votes = keys.new_zeros(kv_heads, tokens)
        for rows in torch.arange(queries.shape[1]).split(max(1, _SCORES_AT_ONCE // votes.numel())):
            scores = scale * queries[:, rows] @ keys.mT  # [kv_heads, rows, tokens]
            votes += (scores.softmax(-1) if lse is None else (scores - lse[:, rows, None]).exp()).sum(1)
        pooled = avg_pool1d(votes[:, : tokens - window], KERNEL, stride=1, padding=KERNEL // 2)
        newest = torch.arange(tokens - window, tokens, device=votes.device).expand(kv_heads, -1)
        kept = torch.cat([pooled.topk(n - window).indices, newest], -1)  # [kv_heads, n]
        return lambda queries: kept[:, None].expand(-1, queries.shape[1], -1)

    @cached_property
    def _unprompted(self) -> Select:
        """Where no prompt was seen, the calibration queries vote."""
        return self.for_prompt(self._layer.queries, None)

    def __call__(self, queries: Tensor) -> Tensor:
        return self._unprompted(queries)
