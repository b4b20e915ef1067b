"""A fused RMS norm: one call in place of six operators."""

import copy
import inspect

import torch
from torch import Tensor, nn

from kvtui.backends.backend import backend_for


class FusedNorm(nn.Module):
    def __init__(self, gain: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon, self._normalise = gain, epsilon, backend_for(gain.device).kernels.normalise

    def forward(self, x: Tensor) -> Tensor:
        return self._normalise(x, self.weight, self.epsilon)


def fused_norm(module: nn.Module) -> FusedNorm | None:
    """A fused norm that matches this module in float32, or None. Some scale by `weight`, and some by `1 + weight`."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or weight is None or epsilon is None:
        return None
    if weight.dim() != 1 or len(weight) % 16 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    trial = torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0)).to(weight.device)
    trial[1] *= epsilon**0.5  # so small that it shows where epsilon is added
    expected = copy.deepcopy(module).float()(trial)
    for gain in (weight.detach().float(), weight.detach().float() + 1):
        fused = FusedNorm(gain, float(epsilon))
        if torch.allclose(fused(trial), expected, rtol=1e-5, atol=0):
            return fused
    return None
