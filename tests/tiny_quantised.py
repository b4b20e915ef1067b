"""Tiny models as quantised safetensors checkpoints, packed bit by bit as each method's own library does.

The `gguf-families` benchmark has llama.cpp's converter read the GPTQ, compressed-tensors, FP8 and MXFP4 ones too.
"""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file

from kvtui.model.loading.random_models import byte_tokenizer
from tests.tiny import VOCABULARY

GROUP = 32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _compressed(layout, **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": {"weights": weights}}}


_W4A16 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
METHODS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": True},
    "gptq-v2-8": {"quant_method": "gptq", "bits": 8, "group_size": GROUP, "sym": False, "checkpoint_format": "gptq_v2"},
    "w4a16": _compressed("pack-quantized", **_W4A16, symmetric=True),
    "w4a16-asymmetric": _compressed("pack-quantized", **_W4A16, symmetric=False),
    "fp8-blocks": {"quant_method": "fp8", "weight_block_size": [48, 64]},  # the last block of rows is cut short
    "fp8-rows": _compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
    "fp8-tensor": _compressed("float-quantized", type="float", num_bits=8, strategy="tensor"),
    "mxfp4": {"quant_method": "mxfp4"},
}


def _words(codes, bits, order=None):
    """Along the last dimension, the first in the lowest bits."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    return sum(runs[..., source] << bits * place for place, source in enumerate(order or range(32 // bits))).int()


def _integers(method, rows, columns):
    given = METHODS[method]
    bits, groups = given.get("bits", 4), torch.arange(columns) // GROUP
    groups = groups[torch.randperm(columns)] if given.get("desc_act") else groups
    codes, zeros = torch.randint(2**bits, (rows, columns)), torch.randint(-2, 3, (rows, columns // GROUP))
    zeros = 2 ** (bits - 1) + zeros * (method not in ("gptq", "w4a16"))
    scales = ((0.5 + torch.rand(zeros.shape)) * 0.5 / 2**bits).half()
    if method == "awq":
        own = {"qweight": _words(codes.T, 4, AWQ_ORDER), "qzeros": _words(zeros.T, 4, AWQ_ORDER), "scales": scales.T}
    elif method.startswith("gptq"):
        stored = zeros.T - int("v2" not in method)
        own = {
            "qweight": _words(codes, bits).T,
            "qzeros": _words(stored, bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }
    else:
        own = {"weight_packed": _words(codes, 4), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
        own |= {"weight_zero_point": _words(zeros.T, 4).T} if method.endswith("asymmetric") else {}
    return own, (codes - zeros[:, groups]) * scales[:, groups].float()


def _fp8(method, rows, columns):
    height, width = {"fp8-blocks": (48, 64), "fp8-rows": (1, columns), "fp8-tensor": (rows, columns)}[method]
    codes = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.001 + 0.001 * torch.rand(-(-rows // height), columns // width)).bfloat16()
    values = codes.float() * scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows]
    name = "weight_scale_inv" if method == "fp8-blocks" else "weight_scale"
    return {"weight": codes, name: scales.flatten() if method == "fp8-tensor" else scales}, values


def _mxfp4(experts, columns, rows):
    codes = torch.randint(16, (experts, rows, columns // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
    values = E2M1[codes.long()] * 2.0 ** (exponents.float() - 127)[..., None]
    return {"blocks": codes[..., 0::2] | codes[..., 1::2] << 4, "scales": exponents}, values.flatten(2).mT


def save_quantised(model, method, folder):
    """Its layers' matrices become random codes. Returns a folder with their values, as float32."""
    torch.manual_seed(0)
    plain = folder.with_name(f"{folder.name}-values")
    model.save_pretrained(plain)
    values, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in values.items():
        if method == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            own, values[name] = _mxfp4(*tensor.shape)
            stored |= {f"{name}_{leaf}": each for leaf, each in own.items()}
        elif method != "mxfp4" and name.endswith("_proj.weight"):
            own, values[name] = (_fp8 if method.startswith("fp8") else _integers)(method, *tensor.shape)
            stored |= {name.removesuffix("weight") + leaf: each for leaf, each in own.items()}
        else:
            stored[name] = tensor
    folder.mkdir()
    for place, tensors in ((plain, values), (folder, stored)):
        save_file(
            {name: each.contiguous().clone() for name, each in tensors.items()}, place / "draft", {"format": "pt"}
        )
        (place / "draft").replace(place / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": copy.deepcopy(METHODS[method])}
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer(VOCABULARY).save_pretrained(folder)
    return plain
