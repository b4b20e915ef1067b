"""A stand-in for a Llama-like layer on a CPU, where one token's thirty small operators take a quarter of a step.

It keeps the model's own layer for prompts, and replaces it only after giving the same result on a trial token.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kvtui.kernels.cpu import as_array, layer
from kvtui.model.linear import HalfLinear
from kvtui.model.norm import FusedNorm


def _mlp_weights(own: Any) -> list[Tensor]:
    if hasattr(own, "shared_mlp"):  # granite keeps the gate and the other half in one matrix
        return [*own.shared_mlp.input_linear.weight.chunk(2), own.shared_mlp.output_linear.weight]
    return [own.mlp.gate_proj.weight, own.mlp.up_proj.weight, own.mlp.down_proj.weight]


class PlainLayer(nn.Module):
    def __init__(self, own: Any) -> None:
        super().__init__()
        self.own, attention = own, own.self_attn
        *projections, output = (as_array(getattr(attention, f"{name}_proj").weight) for name in "qkvo")
        first, second = (
            (norm.weight.numpy(), norm.epsilon) for norm in (own.input_layernorm, own.post_attention_layernorm)
        )
        self._before = *first, *projections
        self._after = output, *second, *map(as_array, _mlp_weights(own)), float(getattr(own, "residual_multiplier", 1))
        self._dim, self._heads = attention.head_dim, [len(each) // attention.head_dim for each in projections]
        self._attention = (attention,)  # in a tuple, which a module finds faster than a child
        self.begin, self.finish = layer.begin, layer.finish

    @staticmethod
    def fits(own: Any) -> bool:
        leaves = [each for each in own.modules() if hasattr(each, "weight")]
        linear = [each for each in leaves if type(each) is HalfLinear and each.bias is None]
        norms = [getattr(own, f"{name}_layernorm", None) for name in ("input", "post_attention")]
        return (
            hasattr(getattr(own, "self_attn", None), "q_proj")
            and (hasattr(own, "shared_mlp") or hasattr(getattr(own, "mlp", None), "gate_proj"))
            and all(type(each) is FusedNorm for each in norms)
            and len(linear) + len(norms) == len(leaves)
        )

    def forward(self, hidden_states: Tensor, *unnamed: Any, **options: Any) -> Tensor:
        phases = options.get("position_embeddings")
        if phases is None or phases[0].shape != (1, 1, self._dim):
            return self.own(hidden_states, *unnamed, **options)
        x, (heads, kv_heads, _) = hidden_states.numpy(), self._heads
        rows = self.begin(x, *self._before, phases[0].numpy(), phases[1].numpy())
        parts = map(torch.from_numpy, (rows[:heads], rows[heads:-kv_heads], rows[-kv_heads:]))
        attended = options["kvtui_attend"](*self._attention, *parts, {"scaling": self._attention[0].scaling})
        return torch.from_numpy(self.finish(x, attended.numpy(), *self._after))


def fuse_layers(model: Any) -> None:
    layers = getattr(model.get_decoder(), "layers", [])
    for index, own in enumerate(layers):
        if PlainLayer.fits(own) and _agrees(stand_in := PlainLayer(own), model.config.get_text_config().hidden_size):
            layers[index] = stand_in


def _agrees(stand_in: PlainLayer, width: int) -> bool:
    def attend(module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        return query * options["scaling"] + (keys + values).repeat_interleave(len(query) // len(keys), dim=0)

    draw = torch.Generator().manual_seed(0)
    x, angles = (
        torch.randn(1, 1, width, generator=draw),
        torch.randn(1, 1, stand_in.own.self_attn.head_dim // 2, generator=draw),
    )
    phases = tuple(each.repeat(1, 1, 2) for each in (angles.cos(), angles.sin()))
    found, expected = (each(x, position_embeddings=phases, kvtui_attend=attend) for each in (stand_in, stand_in.own))
    return torch.is_tensor(expected) and bool((found - expected).norm() <= 1e-4 * (expected - x).norm())
