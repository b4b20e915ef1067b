"""What an attention layer keeps of a sequence. Like `RecurrentStates`, each kind has `state` and `restore`."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvtui.backends import reference
from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, by_group, merge
from kvtui.model.families import layer_heads
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import AttendContext

State = dict[str, Tensor]  # all that cannot be cut back token by token: recurrent states and sliding windows
Observer = Callable[[int, Tensor, Partial, Partial], None]  # layer, query, the context's partial, the live tokens'
_QUERIES_AT_ONCE = 512


class AttentionMetadata(NamedTuple):
    """Where one sequence's span of a pass begins. A graph reads the tensors, so a single token must use only those."""

    live: int  # how many live tokens are cached
    position: int
    live_on_device: Tensor  # [1]
    position_on_device: Tensor  # [1]
    addresses: Tensor | None  # [layers, 2]. In a graph, kernels follow these, and a cache's tensors give only shapes


def _cuda_live() -> ModuleType:
    """Only a CUDA graph follows addresses, and a CPU never needs Triton."""
    from kvtui.backends.cuda import live

    return live


def _with_sink(partial: Partial, sink: Tensor | None) -> Partial:
    """Merge in a learned sink [heads, 1]: the partial of one key whose score is fixed and whose value is zero."""
    if sink is None:
        return partial
    return Partial(partial.out * torch.sigmoid(partial.lse - sink)[..., None], torch.logaddexp(partial.lse, sink))


class FullCache:
    """The live tokens' K and V in a layer with full attention. Cutting it back is only a smaller count."""

    def __init__(self, model: Model, layer: int) -> None:
        self._model, self._kernels, self._layer = model, model.backend.kernels, layer
        self._number = model.shape.layers[layer]
        self.kv, self.sink = self._allocate(0), model.sinks.get(self._number)

    def _allocate(self, capacity: int) -> KV:
        model, shape = self._model, self._model.shape
        return KV(*torch.empty(2, shape.kv_heads, capacity, shape.dim, dtype=model.dtype, device=model.device))

    def resize(self, capacity: int, used: int) -> None:
        kv = self._allocate(capacity)
        kv.between(0, used).copy_(self.kv.between(0, used))
        self.kv = kv

    def state(self) -> State:
        return {}

    def restore(self, state: State, position: int) -> None:
        pass

    def attend(
        self,
        query: Tensor,
        new: KV,
        scale: float,
        at: AttentionMetadata,
        context: AttendContext,
        observe: Observer | None,
    ) -> Tensor:
        """Store the new K and V. The output merges exact attention over the live tokens with the context's partial.

        An observer finds a learned sink in the live tokens' partial, as it too is exact and no part of the context.
        """
        kernels = self._kernels
        if query.shape[1] == 1:
            find = functools.partial(context, self._layer, query)
            given = query, new, self.kv, at.live_on_device, scale, find
            if at.addresses is None:
                out, found, live = kernels.decode_attention(*given)
            else:
                out, found, live = _cuda_live().decode_attention(*given, at.addresses[self._number])
            if self.sink is not None:
                live = _with_sink(live, self.sink)
                out = merge(found, live).out
        else:
            stored = self.kv.between(at.live, at.live + new.tokens)
            stored.copy_(new)  # rounded as later tokens will see them, so that the size of a chunk changes nothing
            live = kernels.attend_causal(query, *stored, scale)
            if at.live:
                live = merge(live, kernels.attend(query, *self.kv, scale, at.live))
            found, live = context(self._layer, query), _with_sink(live, self.sink)
            out = merge(found, live).out
        if observe:
            observe(self._layer, query, found, live)
        return out


class SlidingCache:
    """A ring of the last keys and values. Position p sits in row p % size, so that a step has fixed shapes."""

    def __init__(self, model: Model, number: int) -> None:
        text = model.config.text_config
        (_, kv_heads, dim), self.size = layer_heads(text, number), text.sliding_window
        self._kernels, self._name, self._sink = model.backend.kernels, f"window.{number}", model.sinks.get(number)
        self.ring = torch.zeros(2, kv_heads, self.size, dim, dtype=model.dtype, device=model.device)
        self._number, self.kv = number, KV(*self.ring)

    def state(self) -> State:
        return {self._name: self.ring.clone()}

    def restore(self, state: State, position: int) -> None:
        if self._name in state:
            self.ring.copy_(state[self._name])

    def attend(
        self,
        query: Tensor,
        new: KV,
        scale: float,
        at: AttentionMetadata,
        context: AttendContext,
        observe: Observer | None,
    ) -> Tensor:
        """The ring holds all of the context that this layer can see."""
        if query.shape[1] > 1:
            return self._attend_chunk(query, *new, at.position, scale)
        position = at.position_on_device
        if at.addresses is None:
            self.ring.index_copy_(2, position % self.size, torch.stack(new).to(self.ring.dtype))
            seen = self._kernels.attend(query, *self.kv, scale, (position + 1).clamp(max=self.size))
        else:
            seen = _cuda_live().append_and_attend(query, new, self.kv, position, scale, at.addresses[self._number])
        return _with_sink(seen, self._sink).out

    def _attend_chunk(self, query: Tensor, keys: Tensor, values: Tensor, start: int, scale: float) -> Tensor:
        first = max(0, start - self.size + 1)
        positions = torch.arange(first, start + query.shape[1], device=query.device)
        earlier = self.ring[:, :, positions[: start - first] % self.size]
        rows = torch.cat([earlier, torch.stack([keys, values]).to(earlier.dtype)], dim=2)
        self.ring[:, :, positions[-self.size :] % self.size] = rows[:, :, -self.size :]
        rows, out = rows.to(query.dtype), []
        for index, block in enumerate(query.split(_QUERIES_AT_ONCE, dim=1)):
            at = start - first + index * _QUERIES_AT_ONCE
            reach = slice(max(0, at - self.size + 1), at + block.shape[1])
            distance = positions[at : reach.stop, None] - positions[reach]
            mask = (distance >= 0) & (distance < self.size)
            out.append(self._attend_masked(block, rows[0, :, reach], rows[1, :, reach], mask, scale))
        return torch.cat(out, dim=1)

    def _attend_masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        if self._sink is None:
            grouped = query.unflatten(0, (len(keys), -1))  # [kv_heads, group, queries, dim]
            keys, values = (each[:, None].expand(-1, grouped.shape[1], -1, -1) for each in (keys, values))
            return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(0, 1)
        scores = reference.scores(query, keys, scale).masked_fill_(~mask, -torch.inf)  # SDPA gives no log-sum-exp
        out = (by_group(scores.softmax(-1), len(values)) @ values).view(query.shape)
        return _with_sink(Partial(out, scores.logsumexp(-1)), self._sink).out
