"""Fused modules: faster replacements for a model's own, each checked against the module that it replaces.

`cpu` and `cuda` each offer `linear`, `embedding` and `fuse`, and the backend's name chooses between them.
"""

from typing import Any

from torch import Tensor


def trial_attention(module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
    """A cheap stand-in for attention that depends on Q, K and V, for comparing a fused layer with the original."""
    return query * options["scaling"] + (keys + values).repeat_interleave(len(query) // len(keys), dim=0)
