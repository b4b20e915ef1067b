"""Packed weights on CUDA: which kernel runs for how many tokens. Nothing waits for the host, for experts either."""

import functools
import math
import struct
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvtui.backends import cards
from kvtui.backends.cuda import gemv
from kvtui.backends.cuda.dense import EXACT_TOKENS
from kvtui.backends.cuda.gemm import packed_matrix, packed_rows
from kvtui.backends.cuda.overlap import early
from kvtui.backends.weight_quant import BLOCK, E4M3, TILE, Format, Gating, Mixture, Packed

FEW_TOKENS = 8  # up to so many, each goes through the one-token kernel, and they share the weights in the cache
LIBRARY_TOKENS = 256  # from so many on, widening the weights for cuBLAS costs little beside the product
_WIDENED_AT_ONCE = 2**26  # weights
_TOKENS_AT_ONCE = 2048  # through experts, whose activations are several times a dense layer's
_WARPS_TO_FILL, _MULTIPROCESSORS = 2048, 132  # of a large card
_FLOATS = {
    E4M3: gemv.FLOAT8,
    torch.bfloat16: gemv.BFLOAT16,
    torch.float16: gemv.FLOAT16,
    torch.float32: gemv.FLOAT32,
}


class _Form(NamedTuple):
    """A `Format`, as the kernels' constant. A table is four words of unsigned bytes."""

    kind: int
    bits: int
    group: int
    zero: int
    has_offsets: bool
    has_bias: bool
    table: tuple[int, ...]
    assembly: bool


class _Gating(NamedTuple):
    slope: float
    limit: float
    shift: float
    is_cut: bool


@functools.cache
def _form(form: Format, has_bias: bool, assembly: bool) -> _Form:
    kind = _FLOATS[form.floats] if form.floats else gemv.TABLE if form.table else gemv.INTEGER
    table = struct.unpack("<4i", bytes(level + 128 for level in form.table or [0] * 16))
    zero = 128 if form.table else form.zero
    return _Form(kind.value, form.bits, form.group, zero, form.has_offsets, has_bias, table, assembly)


def _operands(weight: Packed, bias: Tensor | None, device: torch.device) -> tuple[tuple[Tensor, ...], _Form]:
    """The codes stand in for the parts that are absent, and never read."""
    parts = tuple(
        weight.codes if part is None else part for part in (weight.codes, weight.scales, weight.offsets, bias)
    )
    return parts, _form(weight.format, bias is not None, cards.card_of(device).is_real)


def warps_for(programs: int, blocks: int, bits: int) -> int:
    """A warp takes eight blocks at a time. As many as fill the card, without leaving many idle in the last round."""
    choices = (1, 2, 4, 8, 16) if bits <= 8 else (1, 2, 4, 8)  # sixteen have only 128 registers a thread
    even = [warps for warps in choices if warps == 1 or -blocks % (8 * warps) <= blocks / 4]
    return next((warps for warps in even if warps >= 4 and programs * warps >= _WARPS_TO_FILL), even[-1])


def _registers(programs: int, warps: int) -> int:
    """The most with which all programs run at once. Left to choose, the compiler takes too few to load codes ahead."""
    most = 2**16 // (triton.cdiv(programs, _MULTIPROCESSORS) * warps * 32) // 8 * 8
    return min(most, 128) if most >= 64 else 80


Weights = tuple[Packed, Tensor | None]  # and their bias


def _times_vectors(
    x: Tensor, weights: Weights, rows: int, gate: Weights | None = None, gating: Gating | None = None,
    chosen: Tensor | None = None, shares: Tensor | None = None,
) -> Tensor:  # fmt: skip
    count, tiles = len(x) if chosen is None else chosen.numel(), triton.cdiv(rows, TILE)
    (matrix, form), (gate_matrix, gate_form) = _operands(*weights, x.device), (None, None)
    if gate:
        gate_matrix, gate_form = _operands(*gate, x.device)
    out, warps = x.new_empty(count, rows), warps_for(tiles * count, x.shape[1] // BLOCK, form.bits)
    constants = gating and _Gating(*gating, math.isfinite(gating.limit))
    registers = _registers(tiles * count, warps) if form.bits == 4 and warps in (4, 8) else None
    gemv.packed_vector[count, tiles](
        matrix, gate_matrix, x, chosen, shares, out, rows, x.shape[1], form, gate_form, constants, count // len(x),
        8 * warps, num_warps=warps, maxnreg=registers, **early(x),
    )  # fmt: skip
    return out


def _narrow(form: Format, device: torch.device) -> torch.dtype:
    """What the matrix units are given. Triton's interpreter has no bfloat16 products."""
    takes_bfloat16 = cards.has_bfloat16(device) and cards.card_of(device).is_real
    return torch.bfloat16 if takes_bfloat16 and form.floats != torch.float16 else torch.float16


def _times_matrix(x: Tensor, weights: Weights, rows: int, is_exact: bool, *routes: Tensor) -> Tensor:
    """`routes` are the `starts`, `inputs` and `outputs` of `packed_matrix`."""
    (matrix, form), has_units = _operands(*weights, x.device), cards.card_of(x.device).has_matrix_units
    count, experts = (len(routes[1]), len(routes[0]) - 1) if routes else (len(x), 1)
    narrow: Any = tl.bfloat16 if _narrow(weights[0].format, x.device) == torch.bfloat16 else tl.float16
    if not has_units or form.bits == 32:
        narrow, is_exact = tl.float32, False
    tokens, out = 16 if is_exact or narrow == tl.float32 else 64, x.new_empty(count, rows)
    packed_matrix[triton.cdiv(count, tokens * experts), triton.cdiv(rows, 64), experts](
        matrix, x, *routes or [None] * 3, out, count, rows, x.shape[1], form, narrow, is_exact, tokens, 64
    )
    return out


def widened(weight: Packed, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
    """Its rows, or those numbered by `ids` [count]. With `ids`, the weights may be in pinned RAM."""
    (count, width), device = (weight.shape, weight.device) if ids is None else ((len(ids), weight.shape[1]), ids.device)
    out, (matrix, form) = torch.empty(count, width, dtype=dtype, device=device), _operands(weight, None, device)
    packed_rows[width // BLOCK, triton.cdiv(count, 64)](matrix, ids, out, count, width, form, 64)
    return out


def _through_library(x: Tensor, weight: Packed) -> Tensor:
    (rows, width), narrow = weight.shape, x.to(_narrow(weight.format, x.device))
    step = max(1, _WIDENED_AT_ONCE // width // 256) * 256
    slabs = (weight.rows(start, start + step) for start in range(0, rows, step))
    parts = [torch.mm(narrow, widened(slab, narrow.dtype).T, out_dtype=torch.float32) for slab in slabs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _as_rows(x: Tensor, weight: Packed) -> Tensor:
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"Weights of {weight.shape[1]} columns cannot multiply inputs of {x.shape[-1]}.")
    return x.reshape(-1, x.shape[-1]).float().contiguous()


def multiply(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    given, rows = _as_rows(x, weight), weight.shape[0]
    if len(given) <= FEW_TOKENS:
        out = _times_vectors(given, (weight, bias), rows)
    elif len(given) < LIBRARY_TOKENS:
        out = _times_matrix(given, (weight, bias), rows, len(given) <= EXACT_TOKENS)
    else:
        out = _through_library(given, weight) if bias is None else _through_library(given, weight).add_(bias)
    return out.view(*x.shape[:-1], rows)


def gated(x: Tensor, gate: Weights, up: Weights) -> Tensor:
    """silu(gate x) * (up x) in one kernel, for a few tokens."""
    return _times_vectors(_as_rows(x, up[0]), up, up[0].shape[0], gate, Gating()).view(*x.shape[:-1], -1)


def look_up_packed(table: Packed, ids: Tensor) -> Tensor:
    return widened(table, torch.float32, ids.flatten().contiguous()).view(*ids.shape, -1)


def fused_moe(x: Tensor, chosen: Tensor, shares: Tensor, mixture: Mixture) -> Tensor:
    if len(x) > _TOKENS_AT_ONCE:
        parts = zip(*(each.split(_TOKENS_AT_ONCE) for each in (x, chosen, shares)), strict=True)
        return torch.cat([fused_moe(some, experts, weights, mixture) for some, experts, weights in parts])
    gate, up, down = zip(mixture.matrices, mixture.biases or [None] * 3, strict=True)
    x, shares, picks = _as_rows(x, mixture.up), shares.float().contiguous(), chosen.flatten().long().contiguous()
    width, inner = x.shape[1], mixture.down.shape[1]
    if len(x) <= FEW_TOKENS:
        opened = _times_vectors(x, up, inner, gate, mixture.gating, picks)
        return _times_vectors(opened, down, width, chosen=picks, shares=shares).view(len(x), -1, width).sum(1)
    by_expert, order = picks.sort(stable=True)
    starts = torch.searchsorted(by_expert, torch.arange(mixture.experts + 1, device=x.device))
    is_exact, tokens = len(x) <= EXACT_TOKENS, order // chosen.shape[1]
    opened = mixture.gating(*(_times_matrix(x, each, inner, is_exact, starts, tokens, order) for each in (gate, up)))
    each = _times_matrix(opened, down, width, is_exact, starts, order, order)
    return each.view(len(x), -1, width).mul_(shares[..., None]).sum(1)
