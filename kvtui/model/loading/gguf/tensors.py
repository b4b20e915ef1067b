"""Find a model's weights among a GGUF file's tensors, and undo the changes of llama.cpp's converter."""

import math
import re
from typing import Any

import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from torch import Tensor

from kvtui.model.loading.gguf.blocks import stored_tensor
from kvtui.model.loading.gguf.config import gguf_family, not_llama_cpps
from kvtui.model.loading.gguf.header import Header, TensorInfo
from kvtui.model.loading.gguf.ollama import LEGACY_MTP
from kvtui.model.loading.stored import Shapes, Stored, as_matrix, joined

# GGUF names within a layer that the `gguf` package lacks. Spaces separate alternatives, and `+` concatenates rows.
_NAMES = {
    r"experts\.(gate|up|down)_proj": r"ffn_\1_exps.weight",
    r"experts\.(gate|up|down)_proj_bias": r"ffn_\1_exps.bias",
    r"block_sparse_moe\.router\.weight": "ffn_gate_inp.weight",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_shexp.weight+ffn_up_shexp.weight ffn_gate.weight+ffn_up.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight ffn_down.weight",
    r"nextn\.(\w+)\.weight": r"nextn.\1.weight",
    r"dt_bias": "ssm_dt.bias",
    r"sinks": "attn_sinks.weight",
    r"layer_scalar": "layer_output_scale.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
}
# Tensors that the converter may write as one, and the weights whose rows they hold, in order.
_FUSED = {
    "attn_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn_qkv_gate": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "ssm_beta_alpha": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
}
# RoPE's factors go into the configuration. Ollama keeps the vision and audio towers in the same file.
_NOT_RUN = re.compile(r"(rope_freqs|rope_factors_\w+|v|a|mm|mtp)\.")
# The MTP head's own weights, in the block after the last layer. Its decoder layer has the usual names there.
_MTP = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")


class _Finder:
    def __init__(self, header: Header, hf_config: Any, shapes: Shapes, device: torch.device) -> None:
        self._header, self._config, self._shapes, self._device = header, hf_config, shapes, device
        self._family = gguf_family(header)[1]
        architecture = next(each for each, name in MODEL_ARCH_NAMES.items() if name == header.architecture)
        self._names = get_tensor_name_map(architecture, hf_config.num_hidden_layers + 1)
        self.used: set[str] = set()
        self._last = ""  # the file's own name for the tensor that was taken last

    def find(self, name: str) -> Stored:
        stored = self._find_stored(name)
        return stored if self._last.startswith(LEGACY_MTP) else self._undo_conversion(name, stored)

    def _take(self, names: list[str], shape: tuple[int, ...]) -> Stored:
        """Concatenate the rows of these tensors, and check that they make `shape`."""
        infos = [self._header.tensors[name] for name in names]
        self.used.update(names)
        self._last = infos[0].name
        expected = (shape[0] // len(infos), *shape[1:])
        for info in infos:
            # The converter may reshape a vector or a convolution's kernel, but nothing else.
            is_small = len(shape) == 1 or 1 in shape
            if info.shape != expected and not (is_small and math.prod(info.shape) == math.prod(expected)):
                why = f"{info.name} has the shape {list(info.shape)}, where its metadata makes it {list(expected)}"
                raise not_llama_cpps(self._header, why)
        stored = joined([self._with_scale(info) for info in infos])
        if stored.shape == as_matrix(shape):
            return stored
        return Stored(
            as_matrix(shape), lambda start, stop: (stored.floats().view(-1, shape[-1])[start:stop], None, None)
        )

    def _with_scale(self, info: TensorInfo) -> Stored:
        """NVFP4 has a factor for each matrix, or for each expert, in a tensor of its own.

        Its `input_scale` is for rounding the activations to 4 bits, which kvtui does not do.
        """
        stored, stem = (
            stored_tensor(info, self._device, compact=self._device.type == "cuda"),
            info.name.removesuffix(".weight"),
        )
        if self._header.architecture == "gemma4" and stem.endswith(("ffn_gate_inp", "ffn_down_exps")):
            self.used.add(f"{stem}.input_scale")
            return stored  # these two scales are weights of its router
        self.used.update([f"{stem}.scale", f"{stem}.input_scale"])
        if (scale := self._header.tensors.get(f"{stem}.scale")) is None:
            return stored
        if scale.shape != (expected := (math.prod(info.shape[:-2]),)):
            why = f"{scale.name} has the shape {list(scale.shape)}, where {info.name} makes it {list(expected)}"
            raise not_llama_cpps(self._header, why)
        return stored.scaled(expected[0], lambda: torch.from_numpy(scale.floats()))

    def _take_named(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self._header.tensors:
            raise not_llama_cpps(self._header, f"it lacks the tensor {name}")
        return self._take([name], shape)

    def _find_stored(self, name: str) -> Stored:
        shape, tensors = self._shapes[name], self._header.tensors
        number, own = found.groups() if (found := _LAYER.fullmatch(name)) else ("", name)
        block, choices = f"blk.{number}.", [[self._names.get_name(name, (".weight", ".bias")) or name]]
        for pattern, written in _NAMES.items():
            if found := re.search(rf"\b{pattern}$", own):
                choices = [[block + each for each in choice.split("+")] for choice in found.expand(written).split()]
        for choice in choices:
            if all(each in tensors for each in choice):
                return self._take(choice, shape)
        if len(shape) == 3 and f"{choices[0][0]}.0" in tensors:  # a legacy MTP head has a tensor for each expert
            return joined([self._take_named(f"{choices[0][0]}.{each}", shape[1:]) for each in range(shape[0])])
        module, _, leaf = own.rpartition(".")
        if leaf in ("gate_proj", "up_proj") and (both := f"{block}ffn_gate_up_exps.weight") in tensors:
            return self._take([both], (shape[0], 2 * shape[1], shape[2])).half(leaf == "up_proj", shape[1])
        for fused, members in _FUSED.items():
            if module in members and (whole := f"{block}{fused}.{leaf}") in tensors:
                sizes = [self._shapes[f"model.layers.{number}.{member}.{leaf}"][0] for member in members]
                first, stored = sum(sizes[: members.index(module)]), self._take([whole], (sum(sizes), *shape[1:]))
                return _along_first(stored, shape, torch.arange(first, first + shape[0]))
        return self._take_named(next(each for each in choices[-1] if each not in tensors), shape)

    def _undo_conversion(self, name: str, stored: Stored) -> Stored:
        config, shape = self._config, self._shapes[name]
        if self._family.interleaved and re.search(r"self_attn\.[qk]_proj", name):
            return _along_first(stored, shape, torch.arange(shape[0]).view(-1, config.head_dim // 2, 2).mT.flatten())
        if self._family.norm_offset and name.endswith("norm.weight") and "linear_attn" not in name:
            return stored.changed(lambda gain: gain - 1)
        if name.endswith("A_log"):
            stored = stored.changed(lambda rate: (-rate).log())
        if "linear_attn" not in name or config.linear_num_value_heads == config.linear_num_key_heads:
            return stored
        # transformers keeps a key head's value heads together; the file has the first of each, then the second.
        heads = torch.arange(config.linear_num_value_heads).view(-1, config.linear_num_key_heads).T.flatten()
        dim, leaf = config.linear_value_head_dim, name.partition("linear_attn.")[2].partition(".")[0]
        if leaf == "out_proj":
            return stored.columns(dim, heads)
        if leaf in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            return _along_first(stored, shape, heads)
        if leaf in ("in_proj_qkv", "in_proj_z", "conv1d"):  # the values' rows come last
            first = shape[0] - len(heads) * dim
            values = first + (heads[:, None] * dim + torch.arange(dim)).flatten()
            return _along_first(stored, shape, torch.cat([torch.arange(first), values]))
        return stored


def _along_first(stored: Stored, shape: tuple[int, ...], source: Tensor) -> Stored:
    """Index the first dimension. A vector is stored as one row, so there it indexes the columns."""
    if len(shape) > 1:
        return stored.rows(len(source), lambda row: source[row])
    return Stored((1, len(source)), lambda _start, _stop: (stored.floats()[:, source], None, None))


def _as_a_layer(name: str, layers: int) -> str:
    """Name a weight of the MTP head as the converter does. Other names stay."""
    if not (found := re.fullmatch(r"model\.mtp\.(?:layers\.0\.(.*)|(\w+)\.weight)", name)):
        return name
    return f"model.layers.{layers}.{found[1] or _MTP[found[2]] + '.weight'}"


def has_mtp_tensors(header: Header, hf_config: Any) -> bool:
    return all(f"blk.{hf_config.num_hidden_layers}.{name}.weight" in header.tensors for name in _MTP.values())


def find_tensors(header: Header, hf_config: Any, shapes: Shapes, device: torch.device) -> dict[str, Stored]:
    """Find each weight. Refuse a file that lacks one, or has a tensor that the model would not use."""
    layers = hf_config.num_hidden_layers
    finder = _Finder(header, hf_config, {_as_a_layer(name, layers): shape for name, shape in shapes.items()}, device)
    found = {name: finder.find(_as_a_layer(name, layers)) for name in shapes}
    predicting = tuple(f"blk.{number}." for number in range(layers, min(header.get("block_count"), 2 * layers)))
    # Gemma 4's layers that share K and V still have the weights for their own.
    sharing = range(layers - getattr(hf_config, "num_kv_shared_layers", 0), layers)
    unread = (*predicting, *(f"blk.{number}.attn_{each}." for number in sharing for each in ("k", "v", "k_norm")))
    for name in header.tensors:
        if name not in finder.used and not _NOT_RUN.match(name) and not name.startswith(unread):
            raise not_llama_cpps(header, f"that has no place for its tensor {name}")
    return found
