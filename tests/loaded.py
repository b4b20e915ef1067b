"""A model as kvtui loads it, run without the engine."""

import dataclasses

import torch

from kvtui.backends.backend import HOST
from kvtui.job import Job
from kvtui.model.config import read_config
from kvtui.model.loading.weights import footprint, load_weights
from tests.tiny import VOCABULARY

IDS = torch.randint(VOCABULARY, (1, 260), generator=torch.Generator().manual_seed(0))  # past the tiny RoPEs' 256


def load(path, weights=None, dtype=torch.float32, stock=False):
    """With what the estimate gave for it."""
    config = read_config(str(path), Job())
    factor = config.yarn_factors[-1] if config.windows.is_longrope else None
    model = load_weights(config, HOST, dtype, Job(), weights, factor, stock)
    model.set_attn_implementation("eager")
    return model, footprint(config, dtype, weights, Job())


@torch.no_grad()
def logit_error(model, reference):
    """The median token's: a rounding may change which experts one or two tokens choose."""
    found, expected = (each(IDS, use_cache=False).logits[0] for each in (model, reference))
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


def held_bytes(model):
    """Of every tensor that its modules hold, packed or not, each counted once."""
    sizes = {}
    for module in model.modules():
        waiting = [*vars(module).values(), *module._parameters.values(), *module._buffers.values()]
        while waiting:
            if torch.is_tensor(each := waiting.pop()):
                sizes[each.data_ptr()] = each.nbytes
            elif dataclasses.is_dataclass(each) and not hasattr(each, "model_type"):
                waiting += vars(each).values()
            elif isinstance(each, tuple):
                waiting += each
    return sum(sizes.values())
