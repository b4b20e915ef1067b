"""Packed weights: one family of formats, to which every checkpoint is repacked and which both devices read.

Sixteen rows make a *tile* and lie side by side, a word or an extra byte of each in turn. So on a CPU a vector's lanes
are rows, and a product needs no sum across lanes. `weight_layout` has the formats, and what a row's words hold.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from kvtui.backends.weight_layout import BLOCK as BLOCK
from kvtui.backends.weight_layout import E4M3 as E4M3
from kvtui.backends.weight_layout import TILE as TILE
from kvtui.backends.weight_layout import Format as Format
from kvtui.backends.weight_layout import Parts as Parts
from kvtui.backends.weight_layout import dequantised, join_planes, split_planes

E4M3_FACTOR = 256  # its bits, moved into a float16, read as that much less; the stored scale makes up for it
_WEIGHTS_AT_ONCE = 2**22

Empty = Callable[[tuple[int, ...], torch.dtype], Tensor]  # allocates on the device

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# The GGUF types that every kernel reads. A K type's two levels of scale are multiplied out.
FORMATS = {
    "Q4_0": Format(4, 32, zero=8),
    "Q4_1": Format(4, 32, has_offsets=True),
    "Q4_K": Format(4, 32, has_offsets=True),
    "Q5_0": Format(5, 32, zero=16),
    "Q5_1": Format(5, 32, has_offsets=True),
    "Q5_K": Format(5, 32, has_offsets=True),
    "Q6_K": Format(6, 16, zero=32),
    "Q8_0": Format(8, 32, zero=128),
    "IQ4_NL": Format(4, 32, table=_IQ4),
    "IQ4_XS": Format(4, 32, table=_IQ4),
    "MXFP4": Format(4, 32, table=_TWICE_E2M1),
}


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix [rows, columns]. Experts are one matrix, the rows of each after those of the last."""

    format: Format
    shape: tuple[int, int]
    codes: Tensor  # int32 [tiles, blocks, bits, TILE], or [tiles, blocks, words] if the format is compact
    scales: Tensor | None  # float16 [tiles, groups, TILE]
    offsets: Tensor | None

    dtype = torch.float32  # of what it multiplies: some models cast their activations to their weights' type

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.format.nbytes(*self.shape)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        scales, offsets = (None if part is None else change(part) for part in (self.scales, self.offsets))
        return Packed(self.format, self.shape, change(self.codes), scales, offsets)

    @classmethod
    def stacked(cls, matrices: "list[Packed]") -> "Packed":
        """The rows of each after those of the last. They have one format, and whole tiles."""
        first, parts = matrices[0], zip(*((each.codes, each.scales, each.offsets) for each in matrices), strict=True)
        joined: list[Any] = [None if kind[0] is None else torch.cat(kind) for kind in parts]
        return cls(first.format, (sum(each.shape[0] for each in matrices), first.shape[1]), *joined)

    def to(self, device: torch.device) -> "Packed":
        return self.map(lambda part: part.to(device))

    def rows(self, start: int, stop: int) -> "Packed":
        """A view; `start` begins a tile."""
        stop = min(stop, self.shape[0])
        tiles = self.map(lambda part: part[start // TILE : -(-stop // TILE)])
        return replace(tiles, shape=(stop - start, self.shape[1]))

    def unpack(self, rows: Tensor | None = None) -> Tensor:
        """float32 [rows, columns], of all rows or the given ones, in plain torch: what the kernels must agree with."""
        form, rows = self.format, torch.arange(self.shape[0], device=self.device) if rows is None else rows
        tile, lane = rows // TILE, rows % TILE
        scales, offsets = (None if part is None else part[tile, :, lane] for part in (self.scales, self.offsets))
        if form.is_compact:
            words = self.codes[..., : form.bits * TILE].unflatten(2, (form.bits, TILE))
            extra = self.codes.view(torch.uint8)[..., 4 * form.bits * TILE :].unflatten(2, (form.extra_bytes, TILE))
            codes = torch.cat([words[tile, ..., lane].contiguous().view(torch.uint8), extra[tile, ..., lane]], 2)
        else:
            codes = join_planes(self.codes[tile, ..., lane].contiguous(), form.bits).view(form.floats or torch.uint8)
        if scales is not None and form.floats == E4M3:
            scales = scales.float() / E4M3_FACTOR
        return dequantised(form, (codes.flatten(1), scales, offsets))


class Gating(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + shift), with gate and |up| cut to `limit`.

    The defaults are SwiGLU.
    """

    slope: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    cubic: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self == Gating():
            return silu(gate) * up
        gate = gate.clamp(max=self.limit)
        slope = self.slope + self.cubic * gate.square() if self.cubic else self.slope
        return gate * (slope * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + self.shift)


@dataclass(frozen=True, eq=False)
class Mixture:
    """An MoE layer's gated MLPs. A matrix is [experts * its rows, columns], and a bias float32 [experts, rows]."""

    experts: int
    gate: Packed
    up: Packed
    down: Packed
    biases: tuple[Tensor, Tensor, Tensor] | None
    gating: Gating

    @property
    def matrices(self) -> tuple[Packed, Packed, Packed]:
        return self.gate, self.up, self.down


def _tiled_codes(codes: Tensor, form: Format, blocks: int) -> Tensor:
    by_block = codes.contiguous().view(len(codes), blocks, -1)
    if not form.is_compact:
        return _tiled(split_planes(by_block.view(torch.int32), form.bits))
    words, extra = by_block.split([4 * form.bits, form.extra_bytes], 2)
    words = _tiled(words.flatten().clone().view(torch.int32).view(len(codes), blocks, -1)).contiguous()
    return torch.cat([words.view(torch.uint8).flatten(2), _tiled(extra).flatten(2)], 2).view(torch.int32)


def _tiled(part: Tensor) -> Tensor:
    """[rows, ...] -> [tiles, ..., TILE]"""
    if spare := -len(part) % TILE:
        part = pad(part, (0, 0) * (part.dim() - 1) + (0, spare))
    return part.unflatten(0, (-1, TILE)).movedim(1, -1)


def pack_rows(
    form: Format,
    shape: tuple[int, int],
    read: Callable[[int, int], Parts],
    device: torch.device,
    empty: Empty | None = None,
) -> Packed:
    """Pack a matrix, a few million weights at a time. `read(start, stop)` gives those rows, and `start` begins a tile.

    Codes are uint8, or of the type `form.floats`. Scales and offsets are of any float type. All may be on any device.
    """
    rows, columns = shape
    if not form.holds(columns):
        raise ValueError(f"rows of {columns} weights are not whole groups of {max(BLOCK, form.group)}")
    tiles = -(-rows // TILE)
    room = empty or (lambda size, dtype: torch.empty(size, dtype=dtype, device=device))

    def per_group(is_kept: bool) -> Tensor | None:
        return room((tiles, columns // form.group, TILE), torch.float16) if is_kept else None

    block = (form.block_bytes * TILE // 4,) if form.is_compact else (form.bits, TILE)
    words = room((tiles, columns // BLOCK, *block), torch.int32)
    packed = Packed(form, (rows, columns), words, per_group(form.group > 0), per_group(form.has_offsets))
    step = max(1, _WEIGHTS_AT_ONCE * (1 if device.type == "cpu" else 8) // columns // TILE) * TILE
    for start in range(0, rows, step):
        (codes, scales, offsets), into = read(start, min(rows, start + step)), packed.rows(start, start + step)
        into.codes.copy_(_tiled_codes(codes if codes.is_cuda else codes.to(device), form, columns // BLOCK))
        if scales is not None and form.floats == E4M3:
            scales = scales.float() * E4M3_FACTOR
        for target, given in ((into.scales, scales), (into.offsets, offsets)):
            if target is not None:
                assert given is not None
                target.copy_(_tiled(given))
    # Checked once, since the host then waits for the device. Unlike `isfinite`, `aminmax` needs no memory.
    ends = [end for part in (packed.scales, packed.offsets) if part is not None for end in part.aminmax()]
    if ends and not torch.stack(ends).isfinite().all():
        raise ValueError("a scale is not a number, or is beyond float16's 65,504")
    return packed


def round_to(form: Format, rows: Tensor, precision: torch.dtype = torch.float16) -> Parts:
    """The nearest codes on a grid that spans each group. Scales and offsets are first rounded to `precision`."""
    if not form.group:
        return rows.to(form.floats), None, None

    def stored(values: Tensor) -> Tensor:
        return values.to(precision).half().float()

    groups, top, offsets = rows.float().unflatten(1, (-1, form.group)), 2**form.bits - 1, None
    low, high = groups.aminmax(dim=-1, keepdim=True)
    if form.has_offsets:
        scales = stored((high - low) / top)
        offsets = stored(low + form.zero * scales)
        groups = groups - offsets
    else:
        scales = stored(torch.maximum(high, -low) / (max(form.table) if form.table else top - form.zero))
    levels = (groups / scales).nan_to_num_(0.0, 0.0, 0.0)
    if form.table:
        table, order = torch.tensor(form.table, device=rows.device).sort()
        codes = order[torch.bucketize(levels, (table[1:] + table[:-1]) / 2)]
    else:
        codes = levels.round_().add_(form.zero).clamp_(0, top)
    return codes.to(torch.uint8).flatten(1), scales[..., 0], None if offsets is None else offsets[..., 0]
