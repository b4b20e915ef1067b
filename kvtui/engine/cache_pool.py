"""The memory of all sequences: each has a slot, with its live K and V, sliding-window rings and recurrent state.

A slot is one allocation for each layer, and not a range of one large tensor. So a slot grows without moving the others,
a long sequence does not enlarge them, and a slot's memory is free as soon as its sequence is dropped. A captured or
compiled step finds a slot through its addresses, as vLLM's kernels find blocks through a block table.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from kvtui.backends.pass_table import ADDRESSES, PASS_TOKENS, PassTable, TableSpan
from kvtui.engine.layer_caches import FullCache, SlidingCache, State
from kvtui.model.config import RECURRENT, SLIDING
from kvtui.model.hook import DecodeCache, RecurrentSpan, RecurrentStates
from kvtui.model.loading.loader import Model


class Slot:
    """One sequence's KV cache and recurrent state, in all layers."""

    def __init__(self, model: Model, fingerprint: str, replaying: list[Any]) -> None:
        """`replaying` are the recurrent modules that log their drafts' inputs, and later replay the accepted ones."""
        kinds, self._device, self._replaying = model.config.layer_kinds, model.device, replaying
        self.can_replay = len(replaying) == kinds.count(RECURRENT)
        self._has_table = model.backend.reads_pass_table
        self.fingerprint, self.capacity = fingerprint, 0
        self.full = [FullCache(model, layer) for layer in range(len(model.shape.layers))]
        self.attention: dict[int, FullCache | SlidingCache] = {  # by the model's number for the layer
            **dict(zip(model.shape.layers, self.full, strict=True)),
            **{number: SlidingCache(model, number) for number, kind in enumerate(kinds) if kind == SLIDING},
        }
        self.recurrent = RecurrentStates(kinds, model.device, torch.float32)
        self._addresses: list[int] = []
        self._table: Tensor | None = None

    def resize(self, capacity: int, used: int) -> None:
        """Reallocate one layer at a time, so that only one layer's rows exist twice."""
        self.capacity = min(self.capacity, capacity)  # what every layer has, should memory run out half way
        self._addresses, self._table = [], None
        for cache in self.full:
            cache.resize(capacity, used)
        self.capacity = capacity

    def reserve_logs(self) -> None:
        """Allocate the recurrent layers' logs of drafts, which only speculative decoding needs."""
        if self._replaying and not self.recurrent.logs:
            size = len(self._replaying), PASS_TOKENS, self._replaying[0].log_width
            logs = torch.empty(size, dtype=torch.float32, device=self._device)
            self.recurrent.logs = {module.layer_idx: log for module, log in zip(self._replaying, logs, strict=True)}
            self._table = None

    def commit(self) -> None:
        """Bring the recurrent states up to date with the accepted drafts, as the next decode pass would."""
        if self.recurrent.logged and self._replaying:
            packed = PassTable.pack([TableSpan(self.address, [], replayed=self.recurrent.logged)], 1)
            cache = DecodeCache([RecurrentSpan(self.recurrent, 0, 0)], PassTable.unpack(packed.to(self._device)).spans)
            for module in self._replaying:
                module.replay(cache)
        self.recurrent.logged = 0

    def state(self, position: int) -> State:
        self.commit()
        states = self.recurrent.state(), *(cache.state(position) for cache in self.attention.values())
        return {name: tensor for state in states for name, tensor in state.items()}

    def restore(self, state: State, position: int) -> None:
        for cache in (self.recurrent, *self.attention.values()):
            cache.restore(state, position)

    @property
    def addresses(self) -> list[int]:
        """Two pointers for each of the model's layers: to K and V, or to the convolution and recurrent states."""
        if not self._addresses:
            pairs = self.recurrent.tensors() | {number: cache.kv for number, cache in self.attention.items()}
            self._addresses = [each.data_ptr() for number in sorted(pairs) for each in pairs[number]]
        return self._addresses

    @property
    def address(self) -> int:
        """The pointer to its table of pointers on the GPU, which identifies it in a `PassTable`."""
        if not self._has_table:
            return 0
        if self._table is None:
            table = torch.zeros(len(self.addresses) // 2, ADDRESSES, dtype=torch.int64)
            table[:, :2] = torch.tensor(self.addresses).view(-1, 2)
            table[list(self.recurrent.logs), 2] = torch.tensor(
                [log.data_ptr() for log in self.recurrent.logs.values()], dtype=torch.int64
            )
            self._table = table.to(self._device)
        return self._table.data_ptr()


class CachePool:
    """Allocates slots, and tracks those that are still in use."""

    def __init__(self, model: Model) -> None:
        self.model, self._slots = model, weakref.WeakSet[Slot]()
        self._replaying = [module for module in model.module.modules() if hasattr(module, "log_width")]

    def allocate(self, fingerprint: str) -> Slot:
        """An empty slot, for a sequence over the context with this fingerprint."""
        with self.model.backend.lock:
            self._slots.add(slot := Slot(self.model, fingerprint, self._replaying))
        return slot

    def largest_capacity(self, fingerprint: str) -> int:
        with self.model.backend.lock:
            return max((slot.capacity for slot in self._slots if slot.fingerprint == fingerprint), default=0)
