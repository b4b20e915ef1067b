"""A matrix as the CUDA kernels take it: a tuple of tensors, and its format as a constant."""

import functools
import struct
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvtui.backends import weight_layout
from kvtui.backends.weight_layout import BLOCK, E4M3, TILE, Format, Grid, Steps
from kvtui.backends.weight_quant import Packed

SPAN = tl.constexpr(weight_layout.SPAN)
_MOST_SHARED_GRID = 2048  # words. Lanes that look up different lines of L1 take turns, so a grid goes in shared memory
# How a code becomes a level.
INTEGER, TABLE, GRID, FLOAT8, BFLOAT16, FLOAT16, FLOAT32 = map(tl.constexpr, range(7))
_FLOATS = {E4M3: FLOAT8, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: FLOAT32}

Weights = tuple[Packed | Tensor, Tensor | None]  # packed or [rows, columns], and their bias


class Form(NamedTuple):
    """The kernels read the levels of a table or a grid as unsigned bytes, so `zero` is 128 if some are negative."""

    kind: int
    is_tiled: bool  # or else row after row
    has_bias: bool
    bits: int
    plane: int  # the bits of the first plane
    extra_bytes: int
    block_words: int  # of a whole tile
    group: int
    halves: int  # 2 if each half of a block has its own scale
    zero: int
    has_offsets: bool
    table: tuple[int, ...]  # four words
    step_bits: int
    step_unit: float
    step_base: float
    grid_columns: int
    high_bits: int
    high_bytes: int
    has_signs: bool
    stride: int  # words from block to block in a slot of shared memory, which keeps a read's threads in different banks
    scale_words: int  # in a slot: those of the span's one group, or else each block's own
    slot_words: int
    grid_words: int  # in shared memory
    scales_late: bool  # whether the scale multiplies a span's sums, and only the steps its weights


@functools.cache
def _form(form: Format, is_tiled: bool, has_bias: bool) -> Form:
    grid, steps = form.grid, form.steps or Steps(form.group, 0)
    kind = _FLOATS[form.floats] if form.floats else GRID if grid else TABLE if form.table else INTEGER
    table = struct.unpack("<4i", bytes(level + 128 for level in form.table or [0] * 16))
    words = form.block_bytes * TILE // 4
    stride, scale_words = (
        words + (8 - words) % 16,
        8 if form.group % SPAN.value == 0 else 64 if form.group == 16 else 32,
    )
    slot_words = 0 if form.bits > 8 else 4 * stride + scale_words * (1 + form.has_offsets)
    grid_words = grid.levels.numel() // 4 if grid else 0
    return Form(
        kind=kind.value,
        is_tiled=is_tiled,
        has_bias=has_bias,
        bits=form.bits,
        plane=8 if form.bits >= 8 else 4 if form.bits >= 4 else 2,
        extra_bytes=form.extra_bytes,
        block_words=words,
        group=form.group,
        halves=2 if steps.columns == BLOCK // 2 else 1,
        zero=128 if form.table or (grid and not grid.has_signs) else form.zero,
        has_offsets=form.has_offsets,
        table=table,
        step_bits=steps.bits,
        step_unit=float(steps.unit),
        step_base=float(steps.base),
        grid_columns=BLOCK // grid.indices if grid else 0,
        high_bits=grid.high_bits if grid else 0,
        high_bytes=grid.high_bytes if grid else 0,
        has_signs=bool(grid and grid.has_signs),
        stride=stride,
        scale_words=scale_words,
        slot_words=slot_words,
        grid_words=grid_words if grid_words <= _MOST_SHARED_GRID else 0,
        scales_late=form.is_compact and not form.has_offsets,
    )


@functools.cache
def _entries(grid: Grid, device: torch.device) -> Tensor:
    return (grid.levels.view(torch.uint8) ^ (0 if grid.has_signs else 128)).view(torch.int32).to(device)


def operands(weights: Weights, device: torch.device) -> tuple[tuple[Tensor, ...], Form]:
    """The codes, scales, offsets, bias and grid. The codes stand in for those that are absent, and never read."""
    weight, bias = weights
    if isinstance(weight, Tensor):
        form, parts = Format.plain(weight.dtype), (weight, None, None, bias, None)
        return tuple(weight if part is None else part for part in parts), _form(form, False, bias is not None)
    grid = _entries(weight.format.grid, device) if weight.format.grid else None
    packed = weight.codes, weight.scales, weight.offsets, bias, grid
    return tuple(weight.codes if part is None else part for part in packed), _form(
        weight.format, True, bias is not None
    )
