"""Where transformers hands attention over to kvtui, and a cache that leaves K and V to it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer

from kvtui.model.families import RECURRENT

ATTENTION = "kvtui"
# (module, query, keys, values, options) -> output. Tensors are [heads, tokens, dim], after RoPE.
Attend = Callable[[Any, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, kvtui_attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    out = kvtui_attend(module, query[0], key[0], value[0], {**options, "attention_mask": attention_mask})
    return out.to(query.dtype).transpose(0, 1)[None], None


AttentionInterface.register(ATTENTION, _attention)


class _Unkept(DynamicLayer):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states


class RecurrentStates:
    """The convolution and recurrent states of a hybrid's layers, which the model updates in place."""

    def __init__(self, layer_kinds: tuple[str, ...], device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self.cache = Cache(layers=[LinearAttentionLayer() if kind == RECURRENT else _Unkept() for kind in layer_kinds])
        self._layers = {
            number: self.cache.layers[number] for number, kind in enumerate(layer_kinds) if kind == RECURRENT
        }
        self.logs: dict[int, Tensor] = {}  # each layer's inputs [tokens, width] for the drafts of the last pass
        self.logged = 0  # how many of those stand. The states do not hold them yet

    @property
    def is_set(self) -> bool:
        """False before a hybrid's first token, when the states may not even have memory."""
        last = next(reversed(self._layers.values()), None)
        return last is None or last.has_previous_state[0]

    def tensors(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Each layer's two states themselves, contiguous. They must be set."""
        for layer in self._layers.values():  # transformers takes the strides of whichever result came first
            layer.recurrent_states[0] = layer.recurrent_states[0].contiguous()
        return {number: (layer.conv_states[0], layer.recurrent_states[0]) for number, layer in self._layers.items()}

    def state(self) -> dict[str, Tensor]:
        saved = {}
        for number, layer in self._layers.items():
            if layer.has_previous_state[0]:
                saved[f"conv.{number}"] = layer.conv_states[0].clone()
                saved[f"recurrent.{number}"] = layer.recurrent_states[0].clone()
        return saved

    def restore(self, saved: dict[str, Tensor], position: int) -> None:
        """Into the same tensors each time, because a slot's addresses must stay right."""
        self.logged = 0
        for number, layer in self._layers.items():
            layer.reset()
            if f"conv.{number}" not in saved:
                continue
            conv, recurrent = (
                saved[f"conv.{number}"].to(self._device, self._dtype),
                saved[f"recurrent.{number}"].to(self._device),
            )
            set_state(layer, conv, recurrent, position)


class RecurrentSpan(NamedTuple):
    """One sequence's part of a decode pass, as a recurrent layer sees it."""

    states: RecurrentStates
    tokens: int
    drafts: int  # its last tokens, which are logged and leave the states alone


class DecodeCache(Cache):
    """The cache of a decode pass. To transformers it looks like the first sequence's, or like one of these `layers`.

    A recurrent module that takes several spans has a `log_width`, and `replay(cache)` for spans with no tokens.
    """

    def __init__(self, spans: list[RecurrentSpan], table: Tensor, layers: Any = None) -> None:
        super().__init__(layers=layers or spans[0].states.cache.layers)
        self.spans, self.table = spans, table  # the table is `PassTable.spans`


@contextmanager
def final_states(module: Any, wanted: bool = True) -> Iterator[list[Tensor]]:
    """Collects the hidden states [tokens, width] after the final norm, of each pass meanwhile."""
    found: list[Tensor] = []
    with module.get_decoder().register_forward_hook(lambda _, __, out: found.append(out[0][0]) if wanted else None):
        yield found


def set_state(layer: Any, conv: Tensor, recurrent: Tensor, position: int) -> None:
    """Of one recurrent layer of a cache."""
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(conv_states=conv, recurrent_states=recurrent)
    layer.conv_states[0].copy_(conv)
    layer.recurrent_states[0].copy_(recurrent)
    layer.has_previous_state[0] = True
    if hasattr(layer, "cumulative_length_linear"):  # older transformers keep no count
        layer.cumulative_length_linear.fill_(position)


@functools.cache
def cache_keyword(forward: Callable[..., Any], old_name: str) -> str:
    """Newer transformers warn of the old name, and older ones ignore the new one in silence."""
    return "cache" if "cache" in inspect.signature(forward).parameters else old_name


def run_model(
    module: Any, ids: Tensor, positions: Tensor, cache: Any, keep: int | Tensor = 1, **options: Attend
) -> Tensor:
    """Logits [keep, vocabulary] of the last tokens, or of those at the indices `keep`.

    Attention goes to the option `kvtui_attend`.
    """
    arguments = {cache_keyword(type(module).forward, "past_key_values"): cache, **options}
    kept = keep
    if (
        isinstance(keep, int)
        and len(ids) > keep
        and getattr(module.config.get_text_config(), "num_kv_shared_layers", None)
    ):
        # Given a count, Gemma 4 drops the other tokens' queries from those layers, and a prefill needs them.
        kept = torch.arange(len(ids) - keep, len(ids), device=ids.device)
    return module(ids[None], position_ids=positions[None], use_cache=True, logits_to_keep=kept, **arguments).logits[0]
