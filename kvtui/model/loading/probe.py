"""What a loaded model passes to its attention, found by running one token at two positions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvtui.model.config import ModelConfig
from kvtui.model.families import FULL, RECURRENT, layer_heads, slides, unsupported
from kvtui.model.hook import RecurrentStates, run_model
from kvtui.model.rotary import Rotary

_UNDERSTOOD = {"scaling", "sliding_window", "s_aux", "is_causal"}
_UNDERSTOOD |= {"position_ids", "use_cache", "cache_position", "return_dict"}
_NAMES = {"softcap": "logit soft-capping", "attention_mask": "a mask of its own"}
_FURTHER = 37


class Probed(NamedTuple):
    scale: float  # the attention scale of the full-attention layers
    rotary: Rotary
    sinks: dict[int, Tensor]  # layer number -> float32 [heads, 1]: the logit of a learned key whose value is zero


class _Pass(NamedTuple):
    queries: list[Tensor]  # of the full-attention layers
    scale: float
    sinks: dict[int, Tensor]


def probe(config: ModelConfig, module: Any, device: torch.device) -> Probed:
    """Probe a model's attention, and refuse what the hook would compute wrongly. Call it before modules are fused."""
    at_start, further = (run_one_token(config, module, device, position) for position in (0, _FURTHER))
    return Probed(at_start.scale, Rotary(module, device, at_start.queries, further.queries, _FURTHER), at_start.sinks)


def run_one_token(config: ModelConfig, module: Any, device: torch.device, position: int) -> _Pass:
    queries, scales, sinks, seen = [], set(), {}, []

    def attend(layer: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        _require_understood(config.name, layer, options)
        seen.append(number := getattr(layer, "layer_idx", None))
        if number is not None:
            is_full = config.layer_kinds[number] == FULL
            heads, kv_heads, dim = config.heads if is_full else layer_heads(config.text_config, number)
            if (query.shape, keys.shape, values.shape) != ((heads, 1, dim), (kv_heads, 1, dim), (kv_heads, 1, dim)):
                raise unsupported(config.name, "its heads do not have the sizes that its configuration gives")
            if (logits := options.get("s_aux")) is not None:
                sinks[number] = logits.detach().float().view(heads, 1)
            if is_full:
                if slides(config.text_config, options.get("sliding_window")):
                    raise unsupported(config.name, "it slides a window in a layer that it calls full attention")
                queries.append(query)
                scales.add(options.get("scaling") or dim**-0.5)
        return values.repeat_interleave(len(query) // len(values), dim=0)

    token, where = torch.tensor([[config.template.encode("a")[0][0]], [position]], device=device)
    cache = RecurrentStates(config.layer_kinds, device, torch.float32).cache
    try:
        run_model(module, token, where, cache, kvtui_attend=attend)
    except TypeError as error:
        raise unsupported(config.name, f"it does not pass keywords on to its attention ({error})") from error
    if seen != [number for number, kind in enumerate(config.layer_kinds) if kind != RECURRENT]:
        raise unsupported(config.name, "its layers do not each call attention once")
    if len(scales) != 1:
        raise unsupported(config.name, "its layers scale their attention differently")
    return _Pass(queries, float(scales.pop()), sinks)


def _require_understood(name: str, layer: Any, options: dict[str, Any]) -> None:
    for option, value in options.items():
        if option not in _UNDERSTOOD and not option.startswith("output_") and (torch.is_tensor(value) or value):
            raise unsupported(name, f"its attention uses {_NAMES.get(option, f'the unknown keyword `{option}`')}")
    if not options.get("is_causal", getattr(layer, "is_causal", True)):
        raise unsupported(name, "its attention is not causal")
