"""Take GGUF's block types apart, in torch and on the device, into the parts of a packed matrix."""

import functools
import itertools
from collections.abc import Callable
from contextlib import suppress

import torch
from gguf import GGML_QUANT_SIZES, quants
from torch import Tensor

from kvtui.backends.backend import backend_for
from kvtui.backends.memory import CannotPin, pinned_briefly
from kvtui.backends.weight_layout import Fields, Grid, Steps, bit_fields
from kvtui.backends.weight_quant import E4M3, FORMATS, Format, Parts
from kvtui.model.loading.gguf.header import TensorInfo
from kvtui.model.loading.stored import Stored, as_matrix

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MOST_GROWTH = 1.15  # a type that takes more than this times its size in the file is reported as widened


def _float16(data: Tensor) -> Tensor:
    return data.flatten().clone().view(torch.float16).float()[:, None]


def _runs(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpack bit fields, [blocks, bytes] -> [blocks, fields]. Each `run` of bytes gives its lowest fields first."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _blocks_of_32(blocks: Tensor, has_offset: bool = False, has_fifth_bit: bool = False) -> Fields:
    scale, offset, high, low = blocks.split([2, 2 * has_offset, 4 * has_fifth_bit, 16], 1)
    codes = _runs(low, 4, 16)
    if has_fifth_bit:
        codes |= _runs(high, 1, 1) << 4
    return Fields(codes, _float16(scale), _float16(offset) if has_offset else None)


def _q8_0(blocks: Tensor) -> Fields:
    return Fields(blocks[:, 2:] ^ 128, _float16(blocks[:, :2]))


def _q2_k(blocks: Tensor) -> Fields:
    steps, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    return Fields(_runs(codes, 2, 32), _float16(scale), -_float16(minimum), steps & 15, steps >> 4)


def _q3_k(blocks: Tensor) -> Fields:
    high, low, low_steps, high_steps, scale = blocks.split([32, 64, 8, 4, 2], 1)
    steps = _runs(low_steps, 4, 8) | _runs(high_steps, 2, 4) << 4
    return Fields(_runs(low, 2, 32) | _runs(high, 1, 32) << 2, _float16(scale), steps=steps)


def _q45_k(blocks: Tensor, has_fifth_bit: bool = False) -> Fields:
    scale, minimum, first_steps, first_minima, rest, high, low = blocks.split(
        [2, 2, 4, 4, 4, 32 * has_fifth_bit, 128], 1
    )
    # There are eight 6-bit numbers. The top two bits of the last four are stored above the first four.
    steps = torch.cat([first_steps & 63, rest & 15 | first_steps >> 6 << 4], 1)
    minima = torch.cat([first_minima & 63, rest >> 4 | first_minima >> 6 << 4], 1)
    codes = _runs(low, 4, 32)
    if has_fifth_bit:
        codes |= _runs(high, 1, 32) << 4
    return Fields(codes, _float16(scale), -_float16(minimum), steps, minima)


def _q6_k(blocks: Tensor) -> Fields:
    low, high, steps, scale = blocks.split([128, 64, 16, 2], 1)
    return Fields(_runs(low, 4, 64) | _runs(high, 2, 32) << 4, _float16(scale), steps=steps ^ 128)


def _iq4_xs(blocks: Tensor) -> Fields:
    scale, high_steps, low_steps, codes = blocks.split([2, 2, 4, 128], 1)
    return Fields(_runs(codes, 4, 16), _float16(scale), steps=_runs(low_steps, 4, 1) | _runs(high_steps, 2, 1) << 4)


def _mxfp4(blocks: Tensor) -> Fields:
    return Fields(_runs(blocks[:, 1:], 4, 16), (blocks[:, :1].float() - 128).exp2())


def _nvfp4(blocks: Tensor) -> Fields:
    """A scale is an unsigned E4M3, whose NaN counts as 0. It is halved because the table's levels are doubled."""
    return Fields(_runs(blocks[:, 4:], 4, 8), (blocks[:, :4] & 127).view(E4M3).float().nan_to_num_(0.0) / 2)


def _with_parity(sevens: Tensor) -> Tensor:
    """Eight signs from each field of seven bits: an even number of them are negative."""
    folded = sevens ^ sevens >> 4
    folded ^= folded >> 2
    return _runs((sevens | (folded ^ folded >> 1) << 7).to(torch.uint8).flatten(1), 1, 1)


def _xxs(scale: Tensor, indices: Tensor, words: Tensor) -> Fields:
    """Each of the words [blocks, 8, 4 bytes] holds four fields of signs, and then a step."""
    signs = _with_parity(bit_fields(words, 7, 4))
    return Fields(indices.int(), _float16(scale), steps=words[..., 3] >> 4, signs=signs)


def _iq3_xxs(blocks: Tensor) -> Fields:
    scale, indices, words = blocks.split([2, 64, 32], 1)
    return _xxs(scale, indices, words.unflatten(1, (8, 4)))


def _iq2_xxs(blocks: Tensor) -> Fields:
    return _xxs(blocks[:, :2], *blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2))


def _iq3_s(blocks: Tensor) -> Fields:
    scale, low, high, signs, steps = blocks.split([2, 64, 8, 32, 4], 1)
    indices = low | _runs(high, 1, 1).int() << 8
    return Fields(indices, _float16(scale), steps=_runs(steps, 4, 1), signs=_runs(signs, 1, 1))


def _iq2_s(blocks: Tensor) -> Fields:
    scale, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], 1)
    indices = low | _runs(high, 2, 1).int() << 8
    return Fields(indices, _float16(scale), steps=_runs(steps, 4, 1), signs=_runs(signs, 1, 1))


def _iq2_xs(blocks: Tensor) -> Fields:
    scale, pairs, steps = blocks.split([2, 64, 8], 1)
    low, high = pairs[:, 0::2], pairs[:, 1::2]
    indices = low | (high & 1).int() << 8
    return Fields(indices, _float16(scale), steps=_runs(steps, 4, 1), signs=_with_parity(high >> 1))


def _iq1_s(blocks: Tensor) -> Fields:
    """The sign of the shift that all of an entry's levels share becomes the top bit of its index."""
    scale, low, words = blocks.split([2, 32, 16], 1)
    high, steps, shift = bit_fields(words.unflatten(1, (8, 2)), 3, 6).split([4, 1, 1], 2)
    return Fields(low | (high | shift << 3).flatten(1) << 8, _float16(scale), steps=steps)


def _iq1_m(blocks: Tensor) -> Fields:
    low, high, words = blocks.split([32, 16, 8], 1)
    nibbles = words[:, 1::2] >> 4  # the scale is spread over the tops of four words
    scale, steps = _float16(nibbles[:, 0::2] | nibbles[:, 1::2] << 4), bit_fields(words.unflatten(1, (4, 2)), 3, 4)
    return Fields(low | _runs(high, 4, 1).int() << 8, scale, steps=steps)


def _tq2_0(blocks: Tensor) -> Fields:
    return Fields(_runs(blocks[:, :64], 2, 32), _float16(blocks[:, 64:]))


def _tq1_0(blocks: Tensor) -> Fields:
    """A byte is a fraction, whose first digits in base 3 are the codes. Eight codes make an index."""
    *runs, scale = blocks.split([32, 16, 4, 2], 1)
    moved = torch.cat([run * 3**digit for run, count in zip(runs, (5, 5, 4), strict=True) for digit in range(count)], 1)
    places = 3 ** torch.arange(7, -1, -1, dtype=torch.int32, device=blocks.device)
    return Fields(((moved.int() * 3 >> 8).unflatten(1, (-1, 8)) * places).sum(2, dtype=torch.int32), _float16(scale))


def _published(name: str) -> Tensor:
    """The levels of a type's grid: int8 [entries, columns]."""
    kind = getattr(quants, name)
    kind.init_grid()
    return torch.from_numpy(kind.grid[0, 0]).to(torch.int8)


@functools.cache
def _types() -> dict[str, tuple[Callable[[Tensor], Fields], Format]]:
    """How to take each type's blocks apart, and the format that keeps them smallest."""

    def signed(name: str, bits: int, steps: Steps) -> Format:
        return Format(bits, 256, steps=steps, grid=Grid(_published(name), has_signs=True))

    partial, fp4, iq4 = functools.partial, FORMATS["MXFP4"].table, FORMATS["IQ4_NL"].table
    shifted = Grid(torch.cat([_published("IQ1_S") * 8 + shift for shift in (1, -1)]), has_signs=False)
    ternary = Grid(torch.tensor([*itertools.product((-1, 0, 1), repeat=8)], dtype=torch.int8), has_signs=False)
    return {
        "Q4_0": (_blocks_of_32, FORMATS["Q4_0"]),
        "Q4_1": (partial(_blocks_of_32, has_offset=True), FORMATS["Q4_1"]),
        "Q5_0": (partial(_blocks_of_32, has_fifth_bit=True), FORMATS["Q5_0"]),
        "Q5_1": (partial(_blocks_of_32, has_offset=True, has_fifth_bit=True), FORMATS["Q5_1"]),
        "Q8_0": (_q8_0, FORMATS["Q8_0"]),
        "Q2_K": (_q2_k, Format(2, 256, has_offsets=True, steps=Steps(16, 4))),
        "Q3_K": (_q3_k, Format(3, 256, zero=4, steps=Steps(16, 8, base=-32))),
        "Q4_K": (_q45_k, Format(4, 256, has_offsets=True, steps=Steps(32, 8))),
        "Q5_K": (partial(_q45_k, has_fifth_bit=True), Format(5, 256, has_offsets=True, steps=Steps(32, 8))),
        "Q6_K": (_q6_k, Format(6, 256, zero=32, steps=Steps(16, 8, base=-128))),
        "IQ4_NL": (_blocks_of_32, FORMATS["IQ4_NL"]),
        "IQ4_XS": (_iq4_xs, Format(4, 256, table=iq4, steps=Steps(32, 8, base=-32))),
        "MXFP4": (_mxfp4, FORMATS["MXFP4"]),
        "NVFP4": (_nvfp4, Format(4, 16, table=fp4)),
        "IQ3_S": (_iq3_s, signed("IQ3_S", 3, Steps(32, 8, 2, 1))),
        "IQ3_XXS": (_iq3_xxs, signed("IQ3_XXS", 3, Steps(32, 8, 1 / 2, 1 / 4))),
        "IQ2_S": (_iq2_s, signed("IQ2_S", 2, Steps(16, 4, 1 / 4, 1 / 8))),
        "IQ2_XS": (_iq2_xs, signed("IQ2_XS", 2, Steps(16, 4, 1 / 4, 1 / 8))),
        "IQ2_XXS": (_iq2_xxs, signed("IQ2_XXS", 2, Steps(32, 8, 1 / 4, 1 / 8))),
        "IQ1_S": (_iq1_s, Format(1, 256, steps=Steps(32, 8, 1 / 4, 1 / 8), grid=shifted)),
        "IQ1_M": (_iq1_m, Format(1, 256, steps=Steps(16, 4, 1 / 4, 1 / 8), grid=shifted)),
        "TQ2_0": (_tq2_0, Format(2, 256, zero=1)),
        "TQ1_0": (_tq1_0, Format(1, 256, grid=ternary)),
    }


def smallest_format(kind: str) -> Format:
    return _types()[kind][1]


def loaded_bytes(info: TensorInfo, compact: bool) -> int:
    """About what the tensor takes in memory. Floats are counted as the file has them."""
    stored = stored_tensor(info, torch.device("cpu"), compact)
    return stored.form.nbytes(*stored.shape) if stored.form else info.size


def _raw_rows(info: TensorInfo, start: int, stop: int, device: torch.device) -> Tensor:
    """uint8 [rows, bytes], on the device."""
    if device.type != "cpu":
        with suppress(CannotPin):  # the driver then stages the copy itself
            staged = pinned_briefly([stop - start, info.row_bytes], torch.uint8)
            info.part.read_into(info.start + start * info.row_bytes, staged.view(-1).numpy().data)
            backend_for(device).wait()  # the last piece was unpacked meanwhile. Over a slow link, pieces would pile up
            return staged.to(device, non_blocking=True)
    return torch.from_numpy(info.rows(start, stop)).to(device)


def stored_tensor(info: TensorInfo, device: torch.device, compact: bool = False) -> Stored:
    """Describe a GGUF tensor. When it is read, its raw bytes go to the device and are taken apart there.

    With `compact`, it keeps a format that only CUDA's kernels read.
    """
    kind, shape = info.type.name, as_matrix(info.shape)

    def floats(start: int, stop: int) -> Parts:
        if kind in _FLOATS:
            return _raw_rows(info, start, stop, device).view(_FLOATS[kind]), None, None
        return torch.from_numpy(quants.dequantize(info.rows(start, stop), info.type)).to(device), None, None

    if kind in _FLOATS or kind not in _types():  # a later `gguf` may know more types
        return Stored(shape, floats) if kind in _FLOATS else Stored(shape, floats).wider(kind)
    (take_apart, smallest), (weights, size) = _types()[kind], GGML_QUANT_SIZES[info.type]
    form = smallest if compact else smallest.expanded

    def unpacked(start: int, stop: int) -> Parts:
        of_blocks = take_apart(_raw_rows(info, start, stop, device).view(-1, size))
        fields = Fields._make(None if each is None else each.reshape(stop - start, -1) for each in of_blocks)
        return fields.compact(smallest) if form.is_compact else fields.expanded(smallest)

    is_widened = form.nbytes(16, 256) > _MOST_GROWTH * 16 * 256 / weights * size
    return Stored(shape, unpacked, form, kind if is_widened else "")
