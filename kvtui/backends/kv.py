"""One layer's keys and values, as the kernels take them."""

from typing import NamedTuple

import torch
from torch import Tensor


class KV(NamedTuple):
    keys: Tensor  # [kv_heads, tokens, dim], or packed
    values: Tensor

    @property
    def tokens(self) -> int:
        return self.keys.shape[1]

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    @staticmethod
    def of_pairs(pairs: Tensor) -> "KV":
        """Views of [kv_heads, tokens, 2 * dim], where each token's value follows its key."""
        return KV(*pairs.chunk(2, dim=-1))

    @property
    def pairs(self) -> Tensor | None:
        """What `of_pairs` was given, or None if keys and values lie apart."""
        (kv_heads, tokens, dim), keys = self.keys.shape, self.keys
        is_paired = keys.stride(1) == 2 * dim and self.values.data_ptr() == keys.data_ptr() + dim * keys.itemsize
        return keys.as_strided((kv_heads, tokens, 2 * dim), keys.stride()) if is_paired else None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The underlying tensors, in which each head's rows are contiguous."""
        return tuple(self) if (pairs := self.pairs) is None else (pairs,)

    def room_for(self, tokens: int, device: torch.device) -> "KV":
        """Allocate empty K and V with the same layout as these."""
        parts = [each.new_empty(len(each), tokens, each.shape[2], device=device) for each in self.parts]
        return KV.of_pairs(*parts) if len(parts) == 1 else KV(*parts)

    def between(self, start: int, stop: int) -> "KV":
        return KV(self.keys[:, start:stop], self.values[:, start:stop])

    def to(self, device: torch.device) -> "KV":
        return KV(self.keys.to(device).contiguous(), self.values.to(device).contiguous())

    def copy_(self, source: "KV") -> None:
        self.keys.copy_(source.keys)
        self.values.copy_(source.values)
