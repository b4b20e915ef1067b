"""The packed experts of an MoE layer. The model's own router chooses, and only the chosen experts are read."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvtui.backends.backend import backend_for
from kvtui.backends.weight_quant import TILE, Format, Gating, Mixture, Packed
from kvtui.model.linear import named_format

Biases = tuple[Tensor, Tensor, Tensor]
_GELU_SLOPE = math.sqrt(8 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2x)
# By the name of the activation's class.
_GATINGS = {"SiLU": Gating(), "GELUTanh": Gating(_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE)}


class Experts(nn.Module):
    """Replaces transformers' experts module `own`, and reads only its settings. Matrices are [experts * rows, columns].

    The biases are those of gate, up and down: float32 [experts, rows].
    """

    def __init__(self, own: Any, gate: Packed, up: Packed, down: Packed, biases: Biases | None = None) -> None:
        super().__init__()
        gating = Gating(float(own.alpha), float(own.limit), 1.0) if _is_gpt_oss(own) else _GATINGS[_activation(own)]
        self.mixture = Mixture(own.num_experts, gate, up, down, biases and _contiguous(*biases), gating)
        self.fused_moe = backend_for(gate.device).kernels.fused_moe
        self.cached: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # runs them while they lie in RAM

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x [tokens, width], each token's experts [tokens, k] and their weights -> [tokens, width]."""
        return self.cached(x, chosen, shares) if self.cached else self.fused_moe(x, chosen, shares, self.mixture)


def _contiguous(gate: Tensor, up: Tensor, down: Tensor) -> Biases:
    return gate.contiguous(), up.contiguous(), down.contiguous()


def _activation(own: Any) -> str:
    return type(getattr(own, "act_fn", None)).__name__.removesuffix("Activation")


def _is_gpt_oss(own: Any) -> bool:
    """gpt-oss transposes its matrices, interleaves gate and up, and clamps its activation."""
    return type(own).__name__ == "GptOssExperts"


def stacks(own: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gate, up and down weights as views [experts, rows, columns]."""
    both, down = own.gate_up_proj.detach(), own.down_proj.detach()
    if _is_gpt_oss(own):
        return both.mT[:, 0::2], both.mT[:, 1::2], down.mT
    gate, up = both.chunk(2, dim=1)
    return gate, up, down


def is_experts(module: nn.Module) -> bool:
    """Whether `Experts` can replace this module, which may be on the meta device."""
    names = {name for name, weight in module.named_parameters(recurse=False) if weight.dim() == 3}
    if names != {"gate_up_proj", "down_proj"}:
        return False
    is_plain = _activation(module) in _GATINGS and len([*module.parameters()]) == 2
    return (is_plain or _is_gpt_oss(module)) and all(size % (2 * TILE) == 0 for size in stacks(module)[0].shape[1:])


def experts_format(columns: int, dtype: torch.dtype, weights: str | None) -> Format:
    """Choose the experts' format. Without `weights`, they keep their type and their values."""
    if not weights:
        return Format.plain(dtype)
    form = named_format(weights, columns)
    return form if form.holds(columns) else named_format("Q4_1", columns)  # int4 with groups of 32
