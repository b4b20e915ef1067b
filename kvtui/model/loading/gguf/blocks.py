"""Unpack GGUF's block types into the codes, scales and offsets of a packed matrix."""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES, quants
from torch import Tensor

from kvtui.backends.weight_quant import FORMATS, Format, Parts
from kvtui.model.loading.gguf.header import TensorInfo
from kvtui.model.loading.stored import Stored, as_matrix

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# These types keep their exact values, but take four bits where the file has two or three.
_NARROW = {"Q2_K": Format(4, 16, has_offsets=True), "Q3_K": Format(4, 16, zero=4)}


def _float16(data: Tensor) -> Tensor:
    return data.flatten().clone().view(torch.float16).float()[:, None]


def _bit_fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpack bit fields, [blocks, bytes] -> [blocks, fields]. Each `run` of bytes gives its lowest fields first."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _blocks_of_32(blocks: Tensor, has_offset: bool, has_fifth_bit: bool) -> Parts:
    scale, offset, high, low = blocks.split([2, 2 * has_offset, 4 * has_fifth_bit, 16], 1)
    codes = _bit_fields(low, 4, 16)
    if has_fifth_bit:
        codes |= _bit_fields(high, 1, 1) << 4
    return codes, _float16(scale), _float16(offset) if has_offset else None


def _q8_0(blocks: Tensor) -> Parts:
    return blocks[:, 2:] ^ 128, _float16(blocks[:, :2]), None


def _q2_k(blocks: Tensor) -> Parts:
    steps, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    return _bit_fields(codes, 2, 32), _float16(scale) * (steps & 15), -_float16(minimum) * (steps >> 4)


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], 1)
    steps = _bit_fields(low_steps, 4, 8) | _bit_fields(high_steps, 2, 4) << 4
    return _bit_fields(low, 2, 32) | _bit_fields(high, 1, 32) << 2, _float16(scale) * (steps.float() - 32), None


def _q45_k(blocks: Tensor, has_fifth_bit: bool) -> Parts:
    scale, minimum, first_steps, first_minima, rest, high, low = blocks.split(
        [2, 2, 4, 4, 4, 32 * has_fifth_bit, 128], 1
    )
    # There are eight 6-bit numbers. The top two bits of the last four are stored above the first four.
    steps = torch.cat([first_steps & 63, rest & 15 | first_steps >> 6 << 4], 1)
    minima = torch.cat([first_minima & 63, rest >> 4 | first_minima >> 6 << 4], 1)
    codes = _bit_fields(low, 4, 32)
    if has_fifth_bit:
        codes |= _bit_fields(high, 1, 32) << 4
    return codes, _float16(scale) * steps, -_float16(minimum) * minima


def _q6_k(blocks: Tensor) -> Parts:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 1)
    return _bit_fields(low, 4, 64) | _bit_fields(high, 2, 32) << 4, _float16(scale) * steps.view(torch.int8), None


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_steps, low_steps, codes = blocks.split([2, 2, 4, 128], 1)
    steps = _bit_fields(low_steps, 4, 1) | _bit_fields(high_steps, 2, 1) << 4
    return _bit_fields(codes, 4, 16), _float16(scale) * (steps.float() - 32), None


def _mxfp4(blocks: Tensor) -> Parts:
    return _bit_fields(blocks[:, 1:], 4, 16), (blocks[:, :1].float() - 128).exp2(), None


_UNPACKERS: dict[str, Callable[[Tensor], Parts]] = {
    "Q4_0": lambda blocks: _blocks_of_32(blocks, has_offset=False, has_fifth_bit=False),
    "Q4_1": lambda blocks: _blocks_of_32(blocks, has_offset=True, has_fifth_bit=False),
    "Q5_0": lambda blocks: _blocks_of_32(blocks, has_offset=False, has_fifth_bit=True),
    "Q5_1": lambda blocks: _blocks_of_32(blocks, has_offset=True, has_fifth_bit=True),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _q45_k(blocks, has_fifth_bit=False),
    "Q5_K": lambda blocks: _q45_k(blocks, has_fifth_bit=True),
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: _blocks_of_32(blocks, has_offset=False, has_fifth_bit=False),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}


def stored_tensor(info: TensorInfo, device: torch.device) -> Stored:
    """Describe a GGUF tensor. When it is read, its raw bytes go to the device and are unpacked there."""
    kind, shape = info.type.name, as_matrix(info.shape)

    def floats(start: int, stop: int) -> Parts:
        data = info.rows(start, stop)
        if kind in _FLOATS:
            return torch.from_numpy(data).view(_FLOATS[kind]).to(device), None, None
        return torch.from_numpy(quants.dequantize(data, info.type)).to(device), None, None

    def unpacked(start: int, stop: int) -> Parts:
        blocks = torch.from_numpy(info.rows(start, stop)).to(device).view(-1, GGML_QUANT_SIZES[info.type][1])
        codes, scales, offsets = _UNPACKERS[kind](blocks)
        scales, offsets = (None if part is None else part.reshape(stop - start, -1) for part in (scales, offsets))
        return codes.reshape(stop - start, -1), scales, offsets

    if kind in _UNPACKERS:
        return Stored(shape, unpacked, (FORMATS | _NARROW)[kind], kind if kind in _NARROW else "")
    return Stored(shape, floats) if kind in _FLOATS else Stored(shape, floats).wider(kind)
