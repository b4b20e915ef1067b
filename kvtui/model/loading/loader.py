"""A model, ready to run: its weights on the device, its attention probed, and its fused modules in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvtui.backends.backend import Backend
from kvtui.job import Job
from kvtui.kv.manifest import Identity, Shape
from kvtui.model.config import ModelConfig
from kvtui.model.loading.probe import probe
from kvtui.model.loading.weights import Footprint, fused_modules, load_placed
from kvtui.model.offload import Offload, Placement
from kvtui.model.rotary import Rotary


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    identity: Identity
    module: Any
    backend: Backend
    dtype: torch.dtype  # of K and V
    shape: Shape
    rotary: Rotary
    sinks: dict[int, Tensor]  # see `Probed`
    weights: Footprint  # measured only where they can be offloaded
    offload: Offload

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def window(self) -> int:
        return self.config.window(self.identity.yarn_factor)


def load_model(
    config: ModelConfig,
    identity: Identity,
    backend: Backend,
    job: Job,
    place: Callable[[Footprint], Placement] | None = None,
) -> Model:
    dtype, device = getattr(torch, identity.dtype), backend.device
    backend.activate()
    module, weights, offload = load_placed(config, backend, dtype, job, identity.weights, identity.yarn_factor, place)
    job.progress("load", "Preparing the kernels (compiled once, on the first run)")
    scale, rotary, sinks = probe(config, module, device)
    # Fuse after the probe, which must see what the model's own layers pass to attention.
    fuse = fused_modules(backend).fuse
    if offload.placement.streamed_layers:
        for number in offload.each_in_vram(module.get_decoder().layers):
            fuse(module, job, f"layers.{number}.")
        fuse(module, job, "mtp.")
    else:
        fuse(module, job)
        offload.follow(getattr(module.get_decoder(), "layers", []))
    if place:
        offload.close_gaps(module)
    shape = Shape(config.full_layers, *config.heads, scale)
    return Model(config, identity, module, backend, dtype, shape, rotary, sinks, weights, offload)
