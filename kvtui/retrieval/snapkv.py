"""SnapKV (Li et al., 2024): each KV head keeps, once and for all, the keys that some observed queries attend to.

The paper observes the prompt's last queries. A cache is made before any question, so its calibration queries vote here.
"""

import torch
from torch.nn.functional import avg_pool1d

from kvtui.retrieval.custom import Layer, Select

WINDOW, KERNEL = 64, 5  # kvpress's defaults: the last keys that are always kept, and the width of the pooling
_SCORES_AT_ONCE = 2**24


def snapkv(layer: Layer) -> Select:
    (kv_heads, tokens, _), window = layer.keys.shape, min(WINDOW, layer.n // 2)
    votes = layer.keys.new_zeros(kv_heads, tokens)
    for queries in layer.queries.split(max(1, _SCORES_AT_ONCE // votes.numel()), dim=1):
        votes += (layer.scale * queries @ layer.keys.mT).softmax(-1).sum(1)
    pooled = avg_pool1d(votes[:, : tokens - window], KERNEL, stride=1, padding=KERNEL // 2)
    newest = torch.arange(tokens - window, tokens, device=votes.device).expand(kv_heads, -1)
    kept = torch.cat([pooled.topk(layer.n - window).indices, newest], -1)  # [kv_heads, n]
    return lambda queries: kept[:, None].expand(-1, queries.shape[1], -1)
