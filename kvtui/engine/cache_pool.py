"""The memory of all sequences: each has a slot, with its live K and V, sliding-window rings and recurrent state.

A slot is one allocation for each layer, and not a range of one large tensor. So a slot grows without moving the others,
a long sequence does not enlarge them, and a slot's memory is free as soon as its sequence is dropped. A captured or
compiled step finds a slot through its addresses, as vLLM's kernels find blocks through a block table.
"""

import weakref

import torch

from kvtui.engine.layer_caches import FullCache, SlidingCache, State
from kvtui.model.config import SLIDING
from kvtui.model.hook import RecurrentStates
from kvtui.model.loading.loader import Model


class Slot:
    """What every layer keeps of one sequence."""

    def __init__(self, model: Model, fingerprint: str) -> None:
        kinds = model.config.layer_kinds
        self.fingerprint, self.capacity = fingerprint, 0
        self.full = [FullCache(model, layer) for layer in range(len(model.shape.layers))]
        self.attention: dict[int, FullCache | SlidingCache] = {  # by the model's number for the layer
            **dict(zip(model.shape.layers, self.full, strict=True)),
            **{number: SlidingCache(model, number) for number, kind in enumerate(kinds) if kind == SLIDING},
        }
        self.recurrent = RecurrentStates(kinds, model.device, torch.float32)
        self._addresses: list[int] = []

    def resize(self, capacity: int, used: int) -> None:
        """One layer at a time, so that only one layer's rows exist twice."""
        self.capacity = min(self.capacity, capacity)  # what every layer has, should memory run out half way
        self._addresses = []
        for cache in self.full:
            cache.resize(capacity, used)
        self.capacity = capacity

    def state(self) -> State:
        states = (cache.state() for cache in (self.recurrent, *self.attention.values()))
        return {name: tensor for state in states for name, tensor in state.items()}

    def restore(self, state: State, position: int) -> None:
        for cache in (self.recurrent, *self.attention.values()):
            cache.restore(state, position)

    @property
    def addresses(self) -> list[int]:
        """Two for each of the model's layers: of K and V, or of the convolution and recurrent states."""
        if not self._addresses:
            pairs = self.recurrent.tensors() | {number: cache.kv for number, cache in self.attention.items()}
            self._addresses = [each.data_ptr() for number in sorted(pairs) for each in pairs[number]]
        return self._addresses


class CachePool:
    """It hands out slots, and knows those that are still in use."""

    def __init__(self, model: Model) -> None:
        self.model, self._slots = model, weakref.WeakSet[Slot]()

    def allocate(self, fingerprint: str) -> Slot:
        """An empty slot, for a sequence over the context with this fingerprint."""
        with self.model.backend.lock:
            self._slots.add(slot := Slot(self.model, fingerprint))
        return slot

    def largest_capacity(self, fingerprint: str) -> int:
        with self.model.backend.lock:
            return max((slot.capacity for slot in self._slots if slot.fingerprint == fingerprint), default=0)
