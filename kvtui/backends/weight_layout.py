"""The formats of packed weights, and where each bit of a row lies.

A weight is `scale * level + offset`, with a float16 scale and offset for each group of a row's columns. The level is
the code less `zero`, the code's entry in a table, or the code read as a float.

Thirty-two columns make a *block*, which takes as many int32 words of each row as a code has bits. Codes of 8 bits or
more lie in order. Narrower ones are a plane of 4 or 2 bits, then one of 1 or 2 for the rest. In a plane of b bits,
columns 4q to 4q + 3 are the four bytes of word q // (8 / b), from bit q % (8 / b) * b of each byte.

*Compact* formats stay near the size of a GGUF file, and only CUDA's kernels read them. Their blocks end in a few extra
bytes. With a grid, the words hold the low byte of each index and then the signs, and the first extra bytes hold the
indices' other bits. Column 4q + i has its sign in bit 8i + q. Last come the scale's steps, then the
offset's.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

TILE, BLOCK = 16, 32
SPAN = 4 * BLOCK  # the columns that a CUDA warp takes at a time. A compact format's groups are whole spans
E4M3 = torch.float8_e4m3fn

# Codes [rows, columns], or a compact format's blocks as bytes; scales and offsets [rows, groups].
Parts = tuple[Tensor, Tensor | None, Tensor | None]


class Steps(NamedTuple):
    """A second level of scale: `unit * step + base` multiplies the scale of so many columns, and so for the offset."""

    columns: int  # 16 or 32
    bits: int  # 4 or 8
    unit: float = 1.0
    base: float = 0.0


@dataclass(frozen=True, eq=False)
class Grid:
    """A codebook, in which one index gives the levels of 4 or 8 columns."""

    levels: Tensor  # int8 [entries, columns], with at most 16 values, or 8 if each column has a sign as well
    has_signs: bool

    @property
    def indices(self) -> int:
        """How many indices a block has."""
        return BLOCK // self.levels.shape[1]

    @property
    def high_bits(self) -> int:
        """The bits of an index beyond its low byte."""
        return (len(self.levels) - 1).bit_length() - 8

    @property
    def high_bytes(self) -> int:
        return -(-self.indices * self.high_bits // 8)

    def as_table(self) -> tuple[tuple[int, ...], Tensor]:
        """A table of sixteen levels, and each entry's codes in it. A sign is a code's top bit."""
        values, codes = self.levels.unique(return_inverse=True)
        table = [*values.tolist(), *[0] * 16][: 8 if self.has_signs else 16]
        return (*table, *(-level for level in table if self.has_signs)), codes.to(torch.uint8)


@dataclass(frozen=True)
class Format:
    bits: int  # 4, 5, 6 or 8, and fewer if it is compact; for `floats`, their size
    group: int = 0  # columns that share a scale: a multiple of 32, or 16 of integers. Wider floats have no scale
    zero: int = 0
    has_offsets: bool = False
    table: tuple[int, ...] | None = None  # of 4-bit codes: sixteen levels from -128 to 127
    floats: torch.dtype | None = None
    steps: Steps | None = None
    grid: Grid | None = None

    @staticmethod
    def plain(dtype: torch.dtype) -> "Format":
        return Format(8 * dtype.itemsize, floats=dtype)

    @property
    def is_compact(self) -> bool:
        return bool(self.bits < 4 or self.steps)

    @property
    def expanded(self) -> "Format":
        """The format with the same values that every kernel reads."""
        group, table = self.steps.columns if self.steps else self.group, self.grid and self.grid.as_table()[0]
        return replace(self, bits=max(self.bits, 4), group=group, table=table or self.table, steps=None, grid=None)

    @property
    def steps_in_block(self) -> int:
        return BLOCK // self.steps.columns * (1 + self.has_offsets) if self.steps else 0

    @property
    def extra_bytes(self) -> int:
        of_steps = self.steps_in_block * self.steps.bits // 8 if self.steps else 0
        return of_steps + (self.grid.high_bytes if self.grid else 0)

    @property
    def block_bytes(self) -> int:
        return 4 * self.bits + self.extra_bytes

    def holds(self, columns: int) -> bool:
        is_readable = self.group % BLOCK == 0 or (self.group == BLOCK // 2 and not self.floats)
        is_readable &= not self.is_compact or self.group % SPAN == 0
        return is_readable and columns % BLOCK == 0 and (not self.group or columns % self.group == 0)

    def nbytes(self, rows: int, columns: int) -> int:
        groups = columns // self.group if self.group else 0
        return (rows + -rows % TILE) * (columns // BLOCK * self.block_bytes + 2 * groups * (1 + self.has_offsets))


def _planes(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each bit plane of a code."""
    first = 4 if bits >= 4 else 2
    return [(0, first), (first, bits - first)][: 1 + (bits > first)]


def split_planes(quads: Tensor, bits: int) -> Tensor:
    """int32 [..., 8], a code in each byte -> [..., bits]."""
    if bits >= 8:
        return quads
    planes = []
    for lowest, width in _planes(bits):
        fields = quads if bits == width else quads >> lowest & 0x01010101 * (2**width - 1)
        fields = fields.unflatten(-1, (width, -1))
        words = fields[..., 0].clone()
        for place in range(1, 8 // width):
            words |= fields[..., place] << place * width
        planes.append(words)
    return torch.cat(planes, -1)


def join_planes(words: Tensor, bits: int) -> Tensor:
    if bits >= 8:
        return words
    quads = words.new_zeros(*words.shape[:-1], 8)
    for lowest, width in _planes(bits):
        shifts = torch.arange(0, 8, width, dtype=torch.int32, device=words.device)
        fields = words[..., lowest : lowest + width, None] >> shifts & 0x01010101 * (2**width - 1)
        quads |= fields.flatten(-2) << lowest
    return quads


def _as_bytes(fields: Tensor, bits: int) -> Tensor:
    """Up to 32 bits of fields [..., count], lowest first -> uint8 [..., bytes]."""
    shifts = bits * torch.arange(fields.shape[-1], dtype=torch.int32, device=fields.device)
    word = (fields.int() << shifts).sum(-1, keepdim=True, dtype=torch.int32)
    return word.view(torch.uint8)[..., : -(-fields.shape[-1] * bits // 8)]


def bit_fields(data: Tensor, bits: int, count: int) -> Tensor:
    """The fields of up to four bytes, lowest first: uint8 [..., bytes] -> int32 [..., count]."""
    word = torch.nn.functional.pad(data, (0, 4 - data.shape[-1])).contiguous().view(torch.int32)
    return word >> bits * torch.arange(count, dtype=torch.int32, device=data.device) & 2**bits - 1


class Fields(NamedTuple):
    """Some rows of a format, taken apart. Each tensor is [rows, its items]."""

    codes: Tensor  # uint8; for a grid, its indices as int32
    scales: Tensor
    offsets: Tensor | None = None
    steps: Tensor | None = None
    offset_steps: Tensor | None = None
    signs: Tensor | None = None  # uint8, 1 for a negative level

    def expanded(self, form: Format) -> Parts:
        """As the parts of `form.expanded`."""
        codes = self.codes
        if form.grid:
            entries = form.grid.as_table()[1].to(codes.device)
            words = entries.view(torch.int32 if entries.shape[1] == 4 else torch.int64).flatten()
            codes = words.index_select(0, codes.flatten()).view(torch.uint8).view(len(codes), -1)

        def stepped(values: Tensor, steps: Tensor | None) -> Tensor:
            if steps is None or form.steps is None:
                return values
            factors = (steps * float(form.steps.unit) + form.steps.base).unflatten(1, (values.shape[1], -1))
            return (values[..., None] * factors).flatten(1)

        offsets = None if self.offsets is None else stepped(self.offsets, self.offset_steps)
        return codes if self.signs is None else codes | self.signs << 3, stepped(self.scales, self.steps), offsets

    def compact(self, form: Format) -> Parts:
        rows, blocks = len(self.codes), self.scales.shape[1] * form.group // BLOCK
        codes = self.codes.reshape(rows, blocks, -1)
        if not form.grid:
            pieces = [split_planes(codes.contiguous().view(torch.int32), form.bits).view(torch.uint8)]
        else:
            pieces = [codes.to(torch.uint8)]
            if self.signs is not None:
                pieces.append(_as_bytes(self.signs.reshape(rows, blocks, 8, 4).mT.flatten(2), 1))
            if form.grid.high_bits:
                pieces.append(_as_bytes(codes >> 8, form.grid.high_bits))
        if form.steps:
            steps = [each.reshape(rows, blocks, -1) for each in (self.steps, self.offset_steps) if each is not None]
            pieces.append(_as_bytes(torch.cat(steps, 2), form.steps.bits))
        return torch.cat(pieces, 2).flatten(1), self.scales, self.offsets

    @staticmethod
    def of(form: Format, parts: Parts) -> "Fields":
        """The inverse of `compact`."""
        data, scales, offsets = parts
        assert scales is not None
        blocks, grid, signs = data.unflatten(1, (-1, form.block_bytes)), form.grid, None
        words, extra = blocks.split([4 * form.bits, form.extra_bytes], 2)
        if not grid:
            quads = join_planes(words.flatten().clone().view(torch.int32).view(*words.shape[:2], -1), form.bits)
            codes = quads.view(torch.uint8)
        else:
            codes = words[..., : grid.indices].int()
            if grid.has_signs:
                bits = bit_fields(words[..., -4:], 1, BLOCK).to(torch.uint8)
                signs = bits.unflatten(2, (4, 8)).mT.flatten(1)
            if grid.high_bits:
                codes |= bit_fields(extra[..., : grid.high_bytes], grid.high_bits, grid.indices) << 8
        if not form.steps:
            return Fields(codes.flatten(1), scales, offsets, signs=signs)
        steps = bit_fields(extra[..., grid.high_bytes if grid else 0 :], form.steps.bits, form.steps_in_block)
        own, *of_offsets = (each.flatten(1) for each in steps.chunk(1 + form.has_offsets, 2))
        return Fields(codes.flatten(1), scales, offsets, own, of_offsets[0] if of_offsets else None, signs)


def dequantised(form: Format, parts: Parts) -> Tensor:
    """float32 [rows, columns]"""
    if form.is_compact:
        form, parts = form.expanded, Fields.of(form, parts).expanded(form)
    codes, scales, offsets = parts
    table = form.table and torch.tensor(form.table, dtype=torch.float32, device=codes.device)
    levels = table[codes.int()] if isinstance(table, Tensor) else codes.float() - form.zero
    if scales is None:
        return levels
    groups = levels.unflatten(1, (-1, form.group)) * scales.float()[..., None]
    return (groups if offsets is None else groups + offsets[..., None]).flatten(1)
