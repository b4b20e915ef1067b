"""Where transformers hands attention over to kvtui, and a cache that leaves K and V to it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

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

    def state(self) -> dict[str, Tensor]:
        saved = {}
        for number, layer in self._layers.items():
            if layer.has_previous_state[0]:
                saved[f"conv.{number}"] = layer.conv_states[0].clone()
                saved[f"recurrent.{number}"] = layer.recurrent_states[0].clone()
        return saved

    def restore(self, saved: dict[str, Tensor], position: int) -> None:
        """Into the same tensors each time, because a captured graph holds their addresses."""
        for number, layer in self._layers.items():
            layer.reset()
            if f"conv.{number}" not in saved:
                continue
            conv, recurrent = (
                saved[f"conv.{number}"].to(self._device, self._dtype),
                saved[f"recurrent.{number}"].to(self._device),
            )
            set_state(layer, conv, recurrent, position)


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


def run_model(module: Any, ids: Tensor, positions: Tensor, cache: Any, keep: int = 1, **options: Attend) -> Tensor:
    """Logits [keep, vocabulary] of the last tokens. Attention goes to the option `kvtui_attend`."""
    arguments = {cache_keyword(type(module).forward, "past_key_values"): cache, **options}
    kept: int | Tensor = keep
    if len(ids) > keep and getattr(module.config.get_text_config(), "num_kv_shared_layers", None):
        # Given a count, Gemma 4 drops the other tokens' queries from those layers, and a prefill needs them.
        kept = torch.arange(len(ids) - keep, len(ids), device=ids.device)
    return module(ids[None], position_ids=positions[None], use_cache=True, logits_to_keep=kept, **arguments).logits[0]
