"""Quest (Tang et al., 2024): each query reads the pages whose keys could score highest."""

from typing import Literal

import torch
from torch import Tensor

from kvtui.retrieval.custom import Layer, Select

PAGE, DENSE_LAYERS = 16, 2  # the authors' settings


def quest(layer: Layer) -> Select | Literal["full"]:
    (kv_heads, tokens, _), n, device = layer.keys.shape, layer.n, layer.keys.device
    if layer.number < DENSE_LAYERS or n == tokens:
        return "full"
    # The last page may be short. Every query reads it, so that all of them read the same number of keys.
    last = min(n, (tokens - 1) % PAGE + 1)
    newest, within = torch.arange(tokens - last, tokens, device=device), torch.arange(PAGE, device=device)
    whole = (tokens - last) // PAGE
    low, high = layer.keys[:, : whole * PAGE].unflatten(1, (whole, PAGE)).aminmax(dim=2)  # [kv_heads, pages, dim]

    def select(queries: Tensor) -> Tensor:
        bounds = queries.clamp(min=0) @ high.mT + queries.clamp(max=0) @ low.mT  # no key of a page scores more
        bounds[..., :1] = torch.inf  # our addition: the first page holds the attention sink
        pages = bounds.topk((n - last) // PAGE).indices
        chosen = (pages[..., None] * PAGE + within).flatten(2)
        return torch.cat([chosen, newest.expand(kv_heads, len(queries[0]), -1)], -1)

    return select
