"""Packed weights: one family of formats, to which every checkpoint is repacked and which both devices read.

A weight is `scale * level + offset`, with a float16 scale and offset for each group of a row's columns. The level is
the code less `zero`, the code's entry in a table, or the code read as a float.

Sixteen rows make a *tile* and lie side by side, so a vector's lanes are rows and a product needs no sum across lanes.
Thirty-two columns make a *block*, which takes as many int32 words of each row as a code has bits. Codes of 8 bits or
more lie in order. Narrower ones are a plane of 4 bits, then one of 1 or 2 for the rest. In a plane of b bits, columns
4q to 4q + 3 are the four bytes of word q // (8 / b), from bit q % (8 / b) * b of each byte.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

TILE, BLOCK = 16, 32
E4M3 = torch.float8_e4m3fn
E4M3_FACTOR = 256  # its bits, moved into a float16, read as that much less; the stored scale makes up for it
_WEIGHTS_AT_ONCE = 2**22

Parts = tuple[Tensor, Tensor | None, Tensor | None]  # codes [rows, columns]; scales and offsets [rows, groups]
Empty = Callable[[tuple[int, ...], torch.dtype], Tensor]  # gives room on the device


@dataclass(frozen=True)
class Format:
    bits: int  # 4, 5, 6 or 8; for `floats`, their size
    group: int = 0  # columns that share a scale: a multiple of 32, or 16 of integers. Wider floats have no scale
    zero: int = 0
    has_offsets: bool = False
    table: tuple[int, ...] | None = None  # of 4-bit codes: sixteen levels from -128 to 127
    floats: torch.dtype | None = None

    @staticmethod
    def plain(dtype: torch.dtype) -> "Format":
        return Format(8 * dtype.itemsize, floats=dtype)

    def holds(self, columns: int) -> bool:
        is_readable = self.group % BLOCK == 0 or (self.group == BLOCK // 2 and not self.floats)
        return is_readable and columns % BLOCK == 0 and (not self.group or columns % self.group == 0)

    def nbytes(self, rows: int, columns: int) -> int:
        groups = columns // self.group if self.group else 0
        return (rows + -rows % TILE) * (columns * self.bits // 8 + 2 * groups * (1 + self.has_offsets))


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# The GGUF types that keep their values. A K type's two levels of scale are multiplied out.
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
    codes: Tensor  # int32 [tiles, blocks, bits, TILE]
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
        mine = self.map(lambda part: part[rows // TILE, ..., rows % TILE].contiguous())
        codes = _join_planes(mine.codes, form.bits).flatten(1).view(form.floats or torch.uint8)
        if form.table:
            levels = torch.tensor(form.table, dtype=torch.float32, device=self.device)[codes.long()]
        else:
            levels = (codes.float() - form.zero) / (E4M3_FACTOR if form.floats == E4M3 else 1)
        if mine.scales is None:
            return levels
        groups = levels.unflatten(1, (-1, form.group)) * mine.scales[..., None]
        return (groups if mine.offsets is None else groups + mine.offsets[..., None]).flatten(1)


class Gating(NamedTuple):
    """gate * sigmoid(slope * gate) * (up + shift), with gate and |up| cut to `limit`. The defaults are SwiGLU."""

    slope: float = 1.0
    limit: float = math.inf
    shift: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self == Gating():
            return silu(gate) * up
        gate = gate.clamp(max=self.limit)
        return gate * (self.slope * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + self.shift)


@dataclass(frozen=True, eq=False)
class Mixture:
    """Gated MLPs. Each matrix is [experts * its rows, columns], and each bias float32 [experts, rows]."""

    experts: int
    gate: Packed
    up: Packed
    down: Packed
    biases: tuple[Tensor, Tensor, Tensor] | None
    gating: Gating

    @property
    def matrices(self) -> tuple[Packed, Packed, Packed]:
        return self.gate, self.up, self.down


def _planes(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each."""
    return [(0, 4), (4, bits - 4)][: 1 + (bits > 4)]


def _split_planes(quads: Tensor, bits: int) -> Tensor:
    """int32 [..., 8], a code in each byte -> [..., bits]."""
    if bits >= 8:
        return quads
    planes = []
    for lowest, width in _planes(bits):
        fields = (quads if bits == 4 else quads >> lowest & 0x01010101 * (2**width - 1)).unflatten(-1, (width, -1))
        words = fields[..., 0].clone()
        for place in range(1, 8 // width):
            words |= fields[..., place] << place * width
        planes.append(words)
    return torch.cat(planes, -1)


def _join_planes(words: Tensor, bits: int) -> Tensor:
    if bits >= 8:
        return words
    quads = words.new_zeros(*words.shape[:-1], 8)
    for lowest, width in _planes(bits):
        shifts = torch.arange(0, 8, width, dtype=torch.int32, device=words.device)
        fields = words[..., lowest : lowest + width, None] >> shifts & 0x01010101 * (2**width - 1)
        quads |= fields.flatten(-2) << lowest
    return quads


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
    multiple: int = TILE,
    empty: Empty | None = None,
) -> Packed:
    """A few million weights at a time: `read(start, stop)` gives those rows, and `start` is a multiple of `multiple`.

    Codes are uint8, or of the type `form.floats`. Scales and offsets are of any float type. All may be on any device.
    """
    rows, columns = shape
    if not form.holds(columns):
        raise ValueError(f"rows of {columns} weights are not whole groups of {max(BLOCK, form.group)}")
    tiles, multiple = -(-rows // TILE), math.lcm(multiple, TILE)
    room = empty or (lambda size, dtype: torch.empty(size, dtype=dtype, device=device))

    def per_group(is_kept: bool) -> Tensor | None:
        return room((tiles, columns // form.group, TILE), torch.float16) if is_kept else None

    words = room((tiles, columns // BLOCK, form.bits, TILE), torch.int32)
    packed = Packed(form, (rows, columns), words, per_group(form.group > 0), per_group(form.has_offsets))
    step = max(1, _WEIGHTS_AT_ONCE * (1 if device.type == "cpu" else 4) // columns // multiple) * multiple
    for start in range(0, rows, step):
        (codes, scales, offsets), into = read(start, min(rows, start + step)), packed.rows(start, start + step)
        quads = codes.to(device).contiguous().view(torch.int32).view(len(codes), columns // BLOCK, -1)
        into.codes.copy_(_tiled(_split_planes(quads, form.bits)))
        if scales is not None and form.floats == E4M3:
            scales = scales.float() * E4M3_FACTOR
        for target, given in ((into.scales, scales), (into.offsets, offsets)):
            if target is not None:
                assert given is not None
                if not target.copy_(_tiled(given)).isfinite().all():
                    raise ValueError("a scale is not a number, or is beyond float16's 65,504")
    return packed


def pack(form: Format, codes: Tensor, scales: Tensor | None = None, offsets: Tensor | None = None) -> Packed:
    """`pack_rows` for parts that are at hand whole."""

    def read(start: int, stop: int) -> Parts:
        some_scales, some_offsets = (None if part is None else part[start:stop] for part in (scales, offsets))
        return codes[start:stop], some_scales, some_offsets

    return pack_rows(form, (len(codes), codes.shape[1]), read, codes.device)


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
