"""Where transformers hands attention over to kvtui, and a cache that leaves K and V to it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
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

    @property
    def is_set(self) -> bool:
        """False before a hybrid's first token, when the states may not even have memory."""
        return all(layer.has_previous_state[0] for layer in self._layers.values())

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
        for number, layer in self._layers.items():
            layer.reset()
            if f"conv.{number}" not in saved:
                continue
            conv, recurrent = (
                saved[f"conv.{number}"].to(self._device, self._dtype),
                saved[f"recurrent.{number}"].to(self._device),
            )
            set_state(layer, conv, recurrent, position)


class SequenceStates(NamedTuple):
    """One sequence's part of a pass, as a recurrent layer sees it."""

    tokens: int
    cache: Cache
    addresses: Tensor | None = None  # [layers, 2]. In a CUDA graph, kernels follow these in place of the cache's own


class BatchCache(Cache):
    """The cache of a pass over flat tokens. To transformers it looks like the first sequence's."""

    def __init__(self, sequences: list[SequenceStates]) -> None:
        super().__init__(layers=sequences[0].cache.layers)
        self.sequences = sequences


def sequences_of(cache: Cache, tokens: int) -> list[SequenceStates]:
    return cache.sequences if isinstance(cache, BatchCache) else [SequenceStates(tokens, cache)]


class PerSequence(nn.Module):
    """transformers' own recurrent layer takes its input for one sequence, so this runs it once for each."""

    def __init__(self, own: nn.Module) -> None:
        super().__init__()
        self.own = own

    def forward(self, hidden_states: Tensor, *given: Any, **options: Any) -> Tensor:
        whole = next(each for each in (*given, *options.values()) if isinstance(each, Cache))
        if len(sequences := sequences_of(whole, hidden_states.shape[1])) == 1:
            return self.own(hidden_states, *given, **options)
        out = []
        for x, sequence in zip(hidden_states.split([each.tokens for each in sequences], 1), sequences, strict=True):
            named = {name: sequence.cache if each is whole else each for name, each in options.items()}
            out.append(self.own(x, *(sequence.cache if each is whole else each for each in given), **named))
        return torch.cat(out, 1)


def separate_sequences(module: nn.Module) -> None:
    """Wrap the recurrent layers in `PerSequence`. A fused module, whose `own` is the original, does that job itself."""
    for name, layer in list(module.named_modules()):
        is_recurrent = hasattr(layer, "layer_idx") and any(isinstance(each, nn.Conv1d) for each in layer.children())
        if is_recurrent and not name.endswith(".own"):
            module.set_submodule(name, PerSequence(layer))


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
