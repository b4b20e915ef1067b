"""Rows quantised in blocks of 32, with the levels of llama.cpp's q8_0 and q4_0.

A packed row is its codes, then one float16 step for each block. The tensor's type names the format: int8 holds one
code a byte; uint8 holds two, the even column in the low nibble, each stored plus 8.
"""

import torch
from torch import Tensor

BLOCK = 32
PACKED_TYPES = {8: torch.int8, 4: torch.uint8}


def bits_of(rows: Tensor) -> int:
    """0 for rows that are not packed."""
    return {torch.int8: 8, torch.uint8: 4}.get(rows.dtype, 0)


def packed_width(dim: int, bits: int) -> int:
    return dim * bits // 8 + 2 * dim // BLOCK


def pack(rows: Tensor, bits: int) -> Tensor:
    """[..., dim] -> [..., packed_width]."""
    blocks = rows.float().unflatten(-1, (-1, BLOCK))
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    steps = (extreme.abs() / 127 if bits == 8 else extreme / -8).half()
    levels = (blocks / steps.float()).nan_to_num_(0.0, 0.0, 0.0).round_().flatten(-2)
    if bits == 8:
        codes = levels.clamp_(-127, 127).to(torch.int8)
    else:
        nibbles = levels.clamp_(-8, 7).add_(8).to(torch.uint8)
        codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return torch.cat([codes, steps.flatten(-2).view(codes.dtype)], dim=-1)


def unpack(rows: Tensor, dim: int) -> Tensor:
    """Rows of any stored type -> float32 [..., dim]."""
    bits = bits_of(rows)
    if not bits:
        return rows.float()
    codes, steps = rows.tensor_split([dim * bits // 8], dim=-1)
    levels = codes.float() if bits == 8 else torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).float() - 8
    return (levels.unflatten(-1, (-1, BLOCK)) * steps.contiguous().view(torch.float16).float()[..., None]).flatten(-2)
