"""A sequence's KV cache in one attention layer. Like `RecurrentStates`, each kind has `state` and `restore`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvtui.backends import reference
from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, by_group, merge, with_sink
from kvtui.backends.pass_table import PASS_TOKENS
from kvtui.model.families import layer_heads
from kvtui.model.loading.loader import Model
from kvtui.retrieval.contract import AttendContext

State = dict[str, Tensor]  # what cannot be truncated token by token: recurrent states and sliding windows
Observer = Callable[[int, Tensor, Partial, Partial], None]  # layer, query, the context's partial, the live tokens'
_QUERIES_AT_ONCE = 512


class FullCache:
    """The live tokens' K and V in a layer with full attention. Truncating it needs no work."""

    window = 0

    def __init__(self, model: Model, layer: int) -> None:
        self._model, self._kernels, self.layer = model, model.backend.kernels, layer
        self.kv, self.sink = self._allocate(0), model.sinks.get(model.shape.layers[layer])

    def _allocate(self, capacity: int) -> KV:
        model, shape = self._model, self._model.shape
        return KV(*torch.empty(2, shape.kv_heads, capacity, shape.dim, dtype=model.dtype, device=model.device))

    def resize(self, capacity: int, used: int) -> None:
        kv = self._allocate(capacity)
        kv.between(0, used).copy_(self.kv.between(0, used))
        self.kv = kv

    def state(self, position: int) -> State:
        return {}

    def restore(self, state: State, position: int) -> None:
        pass

    def attend(
        self,
        query: Tensor,
        new: KV,
        scale: float,
        live: int,
        position: int,
        context: AttendContext,
        observe: Observer | None,
    ) -> Tensor:
        """Store a chunk's K and V after `live` rows. The output merges the live tokens' partial with the context's.

        An observer finds a learned sink in the live tokens' partial, as it too is exact and no part of the context.
        """
        stored = self.kv.between(live, live + new.tokens)
        stored.copy_(new)  # rounded as later tokens will see them, so that the size of a chunk changes nothing
        own = self._kernels.attend_causal(query, *stored, scale)
        if live:
            own = merge(own, self._kernels.attend(query, *self.kv, scale, live))
        own = with_sink(own, self.sink)
        found = context(self.layer, query, lambda: own.lse)
        if observe:
            observe(self.layer, query, found, own)
        return merge(found, own).out


class SlidingCache:
    """A ring of the last keys and values, with position p in row p % rows.

    It has spare rows, so that rejected drafts overwrite nothing that is still needed. A saved state leaves them out.
    """

    def __init__(self, model: Model, number: int) -> None:
        text = model.config.text_config
        (_, kv_heads, dim), self.window = layer_heads(text, number), text.sliding_window
        self._name, self.sink, self._rows = f"window.{number}", model.sinks.get(number), self.window + PASS_TOKENS
        self.ring = torch.zeros(2, kv_heads, self._rows, dim, dtype=model.dtype, device=model.device)
        self.kv = KV(*self.ring)

    def _window_before(self, position: int) -> Tensor:
        return torch.arange(max(0, position - self.window), position, device=self.ring.device)

    def state(self, position: int) -> State:
        held, saved = self._window_before(position), torch.zeros_like(self.ring[:, :, : self.window])
        return {self._name: saved.index_copy_(2, held % self.window, self.ring.index_select(2, held % self._rows))}

    def restore(self, state: State, position: int) -> None:
        if self._name in state:
            held, saved = self._window_before(position), state[self._name].to(self.ring)
            self.ring.index_copy_(2, held % self._rows, saved.index_select(2, held % self.window))

    def attend(
        self,
        query: Tensor,
        new: KV,
        scale: float,
        live: int,
        position: int,
        context: AttendContext,
        observe: Observer | None,
    ) -> Tensor:
        """Attend with a chunk that starts at `position`. The ring holds all of the context that this layer can see."""
        first, window = max(0, position - self.window + 1), self.window
        positions = torch.arange(first, position + query.shape[1], device=query.device)
        earlier = self.ring[:, :, positions[: position - first] % self._rows]
        rows = torch.cat([earlier, torch.stack(new).to(earlier.dtype)], dim=2)
        self.ring[:, :, positions[-window:] % self._rows] = rows[:, :, -window:]
        rows, out = rows.to(query.dtype), []
        for index, block in enumerate(query.split(_QUERIES_AT_ONCE, dim=1)):
            at = position - first + index * _QUERIES_AT_ONCE
            reach = slice(max(0, at - window + 1), at + block.shape[1])
            distance = positions[at : reach.stop, None] - positions[reach]
            mask = (distance >= 0) & (distance < window)
            out.append(self._attend_masked(block, rows[0, :, reach], rows[1, :, reach], mask, scale))
        return torch.cat(out, dim=1)

    def _attend_masked(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        if self.sink is None:
            # A KV head's queries go in as the rows of one head. With K and V expanded over the heads, torch 2.11's
            # CUDA kernel misreads the mask of the last query where their number is one more than a multiple of 32.
            rows, masks = by_group(query, len(keys))[None], mask.repeat(len(query) // len(keys), 1)
            return scaled_dot_product_attention(rows, keys[None], values[None], masks, scale=scale).reshape(query.shape)
        scores = reference.scores(query, keys, scale).masked_fill_(~mask, -torch.inf)  # SDPA gives no log-sum-exp
        out = (by_group(scores.softmax(-1), len(values)) @ values).view(query.shape)
        return with_sink(Partial(out, scores.logsumexp(-1)), self.sink).out
