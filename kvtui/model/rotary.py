"""Shift queries to other positions with the model's own RoPE frequencies."""

from typing import Any

import torch
from torch import Tensor

from kvtui.model.families import FULL

_PAIRINGS = ("none", "halves", "neighbours")


def _rotate(query: Tensor, angles: Tensor, pairing: str) -> Tensor:
    """Rotate query [heads, tokens, dim] by angles [tokens, pairs]. Dimensions beyond the pairs stay as they are."""
    rotated, pairs = query.float().clone(), angles.shape[-1]
    if pairing != "none":
        halves = slice(pairs), slice(pairs, 2 * pairs)
        first, second = halves if pairing == "halves" else (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        x, y, cos, sin = (
            query[..., first].float(),
            query[..., second].float(),
            angles.cos().float(),
            angles.sin().float(),
        )
        rotated[..., first], rotated[..., second] = x * cos - y * sin, y * cos + x * sin
    return rotated


class Rotary:
    """Shifts queries by RoPE. It finds which dimensions each layer pairs from one token's query at two positions."""

    def __init__(
        self, module: Any, device: torch.device, at_start: list[Tensor], further: list[Tensor], distance: int
    ) -> None:
        buffers = {name.rpartition(".")[2]: buffer for name, buffer in module.get_decoder().named_buffers()}
        self._frequencies = buffers.get(f"{FULL}_inv_freq", buffers.get("inv_freq", torch.zeros(0))).to(device).double()
        angles = distance * self._frequencies[None]
        self.pairings = [
            _PAIRINGS[int(torch.stack([(_rotate(before, angles, each) - after).norm() for each in _PAIRINGS]).argmin())]
            for before, after in zip(at_start, further, strict=True)
        ]

    def move(self, layer: int, query: Tensor, distances: Tensor) -> Tensor:
        """Shift query [heads, tokens, dim] forward by `distances` [tokens] positions."""
        angles = distances.to(self._frequencies)[:, None] * self._frequencies
        return _rotate(query, angles, self.pairings[layer]).to(query.dtype)
