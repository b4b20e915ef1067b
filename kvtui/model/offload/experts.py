"""An MoE layer whose experts lie in pinned RAM."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from kvtui.backends.backend import Backend
from kvtui.backends.weight_quant import Mixture
from kvtui.model.experts import Experts
from kvtui.model.offload.dense import tensors_of
from kvtui.model.offload.ring import Ring

if TYPE_CHECKING:
    from kvtui.backends.cuda.expert_cache import ExpertCache

# With so many picks for each expert nearly all are needed, so they are copied ahead. A decode pass never is so large.
_READS_TO_STREAM, _TOKENS_TO_STREAM = 8, 32


class _InVram(NamedTuple):
    cache: "ExpertCache"
    ring: Ring
    cached: Mixture  # over the cache's slots
    whole: Mixture  # over the ring's buffer, which has a place for every expert


class CachedExperts:
    """One layer's experts in RAM, behind a cache. It stands in for `fused_moe` and its mixture."""

    def __init__(self, module: Experts, number: int, in_ram: Tensor, backend: Backend) -> None:
        from kvtui.backends.cuda import expert_cache  # a CPU never needs Triton

        self._tables, self._number, self._backend = expert_cache, number, backend
        self._fused_moe, self._experts = module.fused_moe, module.mixture.experts
        parts = [
            *(part for matrix in module.mixture.matrices for part in tensors_of(matrix)),
            *(module.mixture.biases or ()),
        ]
        self._runs, self._in_ram = [part.nbytes // self._experts for part in parts], in_ram
        for target, part in zip(self._parts(in_ram), parts, strict=True):
            target.copy_(part.view(torch.uint8).view(self._experts, -1))
        self.expert_bytes, self.hit_share = sum(self._runs), math.nan
        self._model = module.mixture  # only its shapes and formats are used from here on
        self._model = module.mixture = self._mixture(in_ram, self._experts)
        self._vram: _InVram | None = None

    def _parts(self, table: Tensor) -> list[Tensor]:
        return self._tables.parts_of(table, self._runs, self._experts)

    def _mixture(self, table: Tensor, experts: int) -> Mixture:
        model, parts = self._model, iter(self._tables.parts_of(table, self._runs, experts))

        def view(like: Tensor) -> Tensor:
            return next(parts).flatten().view(like.dtype).view(len(like) // self._experts * experts, *like.shape[1:])

        gate, up, down = (
            replace(each.map(view), shape=(each.shape[0] // self._experts * experts, each.shape[1]))
            for each in model.matrices
        )
        biases = model.biases and (view(model.biases[0]), view(model.biases[1]), view(model.biases[2]))
        return replace(model, experts=experts, gate=gate, up=up, down=down, biases=biases)

    def resident(self) -> Mixture:
        return self._mixture(self._in_ram.to(self._backend.device, copy=True), self._experts)

    def release(self) -> None:
        """Free its VRAM. It cannot run until `allocate`."""
        self._vram = None

    def allocate(self, capacity: int, ring: Ring) -> None:
        table, buffer = self._backend.empty([capacity * self.expert_bytes], torch.uint8), ring.buffer(self._number)
        cache = self._tables.ExpertCache(self._in_ram, self._runs, self._experts, table)
        whole = self._mixture(buffer, self._experts)
        self._vram = _InVram(cache, ring, self._mixture(table, capacity) if capacity else whole, whole)
        pairs = zip(self._parts(buffer), self._parts(self._in_ram), strict=True)
        ring.layers[self._number] = [(target[None, capacity:], source[None, capacity:]) for target, source in pairs]

    def counts(self) -> tuple[int, int]:
        """How many experts were read since `allocate`, and how many of those were not cached."""
        return self._vram.cache.counts() if self._vram else (0, 0)

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        assert self._vram is not None
        (cache, ring, cached, whole), number = self._vram, self._number
        if chosen.numel() >= _READS_TO_STREAM * self._experts and len(x) >= _TOKENS_TO_STREAM:
            return self._streamed(x, chosen, shares, self._vram)
        if not math.isnan(self.hit_share):
            chosen = cache.steered(chosen, self.hit_share, 64 * number)
        slots = cache.admit(chosen)
        if chosen.numel() <= cache.capacity:
            return self._fused_moe(x, slots, shares, cached)
        cache.gather(ring.buffer(number))  # the pass may need more experts than the cache holds
        return self._fused_moe(x, chosen, shares, whole)

    def _streamed(self, x: Tensor, chosen: Tensor, shares: Tensor, vram: _InVram) -> Tensor:
        """The cache takes the first experts, so that the others are one copy for each part, which needs no kernel."""
        (cache, ring, _, whole), number = vram, self._number
        if number == min(ring.layers):
            ring.start()
        if cache.capacity:
            cache.admit(torch.arange(cache.capacity, device=x.device))
            cache.gather(ring.buffer(number))
        ring.wait(number)
        out = self._fused_moe(x, chosen, shares, whole)
        ring.done(number)
        return out
