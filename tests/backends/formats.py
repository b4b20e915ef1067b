"""Every kind of packed matrix, at random, beside its values in float64."""

import gguf
import torch

from kvtui.backends.weight_quant import E4M3, FORMATS, Format, pack_rows
from kvtui.model.loading.gguf.blocks import stored_tensor
from kvtui.model.loading.gguf.header import TensorInfo
from kvtui.model.loading.part import Part
from tests.tiny_gguf import Type, random_blocks

GGUF_TYPES = sorted(kind.name for kind in Type if hasattr(gguf.quants, kind.name) and kind.name != "BF16")
KINDS = {name: FORMATS[name] for name in ("Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4")} | {
    "groups of 16 with offsets": Format(4, 16, has_offsets=True),
    "groups of 96": Format(4, 96, zero=8, has_offsets=True),
    "FP8": Format(8, 96, floats=E4M3),
    **{str(dtype): Format.plain(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)},
}


def pack(form, codes, scales=None, offsets=None):
    """`pack_rows` for a whole matrix that is already in memory."""

    def read(start, stop):
        return tuple(None if part is None else part[start:stop] for part in (codes, scales, offsets))

    return pack_rows(form, (len(codes), codes.shape[1]), read, codes.device)


def random_matrix(form, rows, columns):
    if not form.group:
        values = torch.randn(rows, columns).to(form.floats)
        return pack(form, values), values.double()
    codes = torch.randint(2**form.bits, (rows, columns), dtype=torch.uint8)
    if form.floats:
        codes = codes.masked_fill(codes & 127 == 127, 0).view(E4M3)  # all but nan
    levels = torch.tensor(form.table)[codes.long()] if form.table else codes.double() - form.zero
    scales, offsets = (torch.randn(2, rows, columns // form.group) / 8).half()
    each_scale, each_offset = (part.double().repeat_interleave(form.group, 1) for part in (scales, offsets))
    return pack(form, codes, scales, offsets), levels * each_scale + each_offset * form.has_offsets


def random_gguf_tensor(name, rows, columns, compact, device="cpu"):
    """Beside its values by `gguf`'s own dequantiser."""
    data = random_blocks(Type[name], rows, columns)
    part = Part("", data.size, lambda start, count: bytearray(data.tobytes()[start : start + count]))
    stored = stored_tensor(TensorInfo(name, (rows, columns), Type[name], part, 0), torch.device(device), compact)
    return stored, torch.from_numpy(gguf.dequantize(data, Type[name]))


def relative(found, expected):
    return float((found.cpu().double() - expected).norm() / expected.norm())
