"""Replacements for `nn.Linear` and `nn.Embedding` whose weights stay packed, and the rounding of `--weights`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kvtui.backends.backend import backend_for
from kvtui.backends.weight_quant import FORMATS, Empty, Format, Packed, pack_rows, round_to


class Linear(nn.Module):
    """The base of linear layers whose input, output and bias are float32, whatever the weights are."""

    def __init__(self, weight: Any, bias: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = weight, None if bias is None else bias.detach().contiguous()


class PackedLinear(Linear):
    """A linear layer on packed weights. With GPTQ's `order`, column i of the weights multiplies input `order[i]`."""

    def __init__(self, weight: Packed, bias: Tensor | None = None, order: Tensor | None = None) -> None:
        super().__init__(weight, bias)
        self.order, self._multiply = order, backend_for(weight.device).kernels.multiply

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x if self.order is None else x.index_select(-1, self.order), self.weight, self.bias)


class PackedEmbedding(nn.Module):
    """An embedding on a packed table, which a tied output layer shares. Gemma scales its embeddings by `factor`."""

    def __init__(self, weight: Packed, factor: float = 1.0) -> None:
        super().__init__()
        self.weight, self.factor = weight, factor

    def forward(self, ids: Tensor) -> Tensor:
        rows = backend_for(ids.device).kernels.look_up_packed(self.weight, ids)
        return rows if self.factor == 1 else rows * self.factor


def format_for(weights: str, rows: int, columns: int) -> Format | None:
    """Choose a layer's format for int8, int4 or a GGUF type, or None for a small layer that stays unquantised.

    A gate's few rows are not worth the error. Saved caches depend on this choice, so it must not change.
    """
    if rows % 64 or columns % 128:
        return None
    return named_format(weights, columns)


def named_format(weights: str, columns: int) -> Format:
    own = {"int8": Format(8, columns, zero=128), "int4": Format(4, 64, zero=8, has_offsets=True)}
    return own.get(weights) or FORMATS[weights]


def quantise(
    read: Callable[[int, int], Tensor],
    shape: tuple[int, int],
    form: Format,
    device: torch.device,
    empty: Empty | None = None,
) -> Packed:
    """Quantise a matrix whose 16-bit or 32-bit rows come from `read(start, stop)`."""

    def rounded(start: int, stop: int) -> Any:
        rows = read(start, stop).to(device)
        is_finer = form in FORMATS.values() or (form.bits == 8 and rows.is_cuda and rows.dtype != torch.bfloat16)
        return round_to(form, rows, torch.float16 if is_finer else torch.bfloat16)  # as saved caches were computed

    return pack_rows(form, shape, rounded, device, empty=empty)
