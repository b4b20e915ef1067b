"""Packed weights on CUDA: which kernel runs for how many tokens. Nothing waits for the host, for experts either."""

import torch
import triton
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda import gemv
from kvtui.backends.cuda.dense import EXACT_TOKENS
from kvtui.backends.cuda.gemm import packed_matrix, packed_rows
from kvtui.backends.cuda.gemv import FEW_TOKENS as FEW_TOKENS
from kvtui.backends.cuda.weight_forms import Weights, operands
from kvtui.backends.weight_quant import BLOCK, Format, Gating, Mixture, Packed

_WIDENED_AT_ONCE = 2**26  # weights
_TOKENS_AT_ONCE = 4096  # through experts, whose activations are several times a dense layer's
_UNEVEN = 4  # an expert gets programs for this many times the mean of tokens, or all would wait for a popular one


def _narrow(form: Format, device: torch.device) -> torch.dtype:
    """What the matrix units are given. Triton's interpreter has no bfloat16 products."""
    takes_bfloat16 = cards.has_bfloat16(device) and cards.card_of(device).is_real
    return torch.bfloat16 if takes_bfloat16 and form.floats != torch.float16 else torch.float16


def _through_experts(x: Tensor, weights: tuple[Packed, Tensor | None], rows: int, *routes: Tensor) -> Tensor:
    """`routes` are the `starts`, `inputs` and `outputs` of `packed_matrix`."""
    (matrix, form), has_units = operands(weights, x.device), cards.card_of(x.device).has_matrix_units
    count, experts = len(routes[1]), len(routes[0]) - 1
    narrow = _narrow(weights[0].format, x.device) if has_units and form.bits < 32 else torch.float32
    (tokens, tile), out = (16, 64) if narrow == torch.float32 else (64, 128), x.new_empty(count, rows)
    packed_matrix[triton.cdiv(rows, tile), triton.cdiv(count, tokens * experts) * _UNEVEN, experts](
        matrix, x.to(narrow), *routes, out, rows, x.shape[1], form, tokens, tile
    )
    return out


def widened(weight: Packed, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
    """Its rows, or those numbered by `ids` [count]. With `ids`, the weights may be in pinned RAM."""
    (count, width), device = (weight.shape, weight.device) if ids is None else ((len(ids), weight.shape[1]), ids.device)
    out, (matrix, form) = torch.empty(count, width, dtype=dtype, device=device), operands((weight, None), device)
    packed_rows[width // BLOCK, triton.cdiv(count, 64)](matrix, ids, out, count, width, form, 64)
    return out


def _in_float32(a: Tensor, b: Tensor) -> Tensor:
    """Triton's interpreter has its tensors on the CPU, where torch takes no `out_dtype`."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def _through_library(x: Tensor, weight: Packed) -> Tensor:
    """Widening the weights for cuBLAS costs about as much as the decode kernel takes for 100 tokens."""
    (rows, width), narrow = weight.shape, x.to(_narrow(weight.format, x.device))
    step = max(1, _WIDENED_AT_ONCE // width // 256) * 256
    slabs = (weight.rows(start, start + step) for start in range(0, rows, step))
    parts = [_in_float32(narrow, widened(slab, narrow.dtype).T) for slab in slabs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _as_rows(x: Tensor, weight: Packed | Tensor) -> Tensor:
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"Weights of {weight.shape[1]} columns cannot multiply inputs of {x.shape[-1]}.")
    return x.reshape(-1, x.shape[-1]).float().contiguous()


def multiply(x: Tensor, weight: Packed | Tensor, bias: Tensor | None = None) -> Tensor:
    """Weights that are not packed are for a few tokens only."""
    given, rows = _as_rows(x, weight), weight.shape[0]
    if len(given) <= EXACT_TOKENS or isinstance(weight, Tensor):
        out = gemv.product(given, (weight, bias), rows)
    else:
        out = _through_library(given, weight) if bias is None else _through_library(given, weight).add_(bias)
    return out.view(*x.shape[:-1], rows)


def gated(x: Tensor, gate: Weights, up: Weights) -> Tensor:
    """silu(gate x) * (up x) in one kernel, for a few tokens."""
    return gemv.product(_as_rows(x, up[0]), up, up[0].shape[0], gate, Gating()).view(*x.shape[:-1], -1)


def look_up_packed(table: Packed, ids: Tensor) -> Tensor:
    return widened(table, torch.float32, ids.flatten().contiguous()).view(*ids.shape, -1)


def fused_moe(x: Tensor, chosen: Tensor, shares: Tensor, mixture: Mixture) -> Tensor:
    if len(x) > _TOKENS_AT_ONCE:
        parts = zip(*(each.split(_TOKENS_AT_ONCE) for each in (x, chosen, shares)), strict=True)
        return torch.cat([fused_moe(some, experts, weights, mixture) for some, experts, weights in parts])
    gate, up, down = zip(mixture.matrices, mixture.biases or [None] * 3, strict=True)
    x, shares, picks = _as_rows(x, mixture.up), shares.float().contiguous(), chosen.flatten().long().contiguous()
    width, inner = x.shape[1], mixture.down.shape[1]
    if len(x) <= EXACT_TOKENS:
        opened = gemv.product(x, up, inner, gate, mixture.gating, picks)
        return gemv.weighted_sum(gemv.product(opened, down, width, chosen=picks, tokens=len(x)), shares)
    by_expert, order = picks.sort(stable=True)
    starts = torch.searchsorted(by_expert, torch.arange(mixture.experts + 1, device=x.device))
    tokens = order // chosen.shape[1]
    opened = mixture.gating(*(_through_experts(x, each, inner, starts, tokens, order) for each in (gate, up)))
    return gemv.weighted_sum(_through_experts(opened, down, width, starts, order, order), shares)
