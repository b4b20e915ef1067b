"""A model's weights among safetensors files: 16-bit, FP8, AWQ, GPTQ, compressed-tensors or MXFP4."""

import functools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvtui.backends.weight_quant import BLOCK, E4M3, FORMATS, Format, Parts
from kvtui.errors import KvtuiError
from kvtui.model.loading.hub import weight_files
from kvtui.model.loading.part import Part
from kvtui.model.loading.stored import RowsInFile, Shapes, Stored, as_matrix, fields, joined
from kvtui.model.loading.zeros import Extent

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPES = _FLOATS | {"F8_E4M3": E4M3, "I8": torch.int8, "U8": torch.uint8, "I32": torch.int32, "I64": torch.int64}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight rows lies in their 32-bit word
_WRAPPERS = re.compile(r"\b(language_|vision_)?model\.")  # a multimodal checkpoint nests the same weights differently
_OLDER_NAMES = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "router.layer.weight": "router.weight",
}
_SAMPLED_ROWS = 32
_COMPRESSED = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


class NotFound(KvtuiError):
    """A weight is missing or has another shape here. transformers may still know it by another name."""


def quantisation(hf_config: Any) -> dict[str, Any]:
    """Return the checkpoint's quantisation settings, which are empty if its weights are floats."""
    found = (getattr(each, "quantization_config", None) for each in (hf_config, hf_config.get_text_config()))
    return dict(next(filter(None, found), {}))


def require_readable(name: str, hf_config: Any) -> None:
    """Refuse a quantisation that kvtui cannot read, before anything is downloaded."""
    if not (given := quantisation(hf_config)):
        return
    method, bits = given.get("quant_method"), given.get("bits")
    if method == "awq":
        layout = str(given.get("version") or given.get("format") or "gemm").lower()
        kind, is_known = f"{bits}-bit AWQ ({layout})", (bits, layout) == (4, "gemm")
    elif method == "gptq":
        layout = str(given.get("checkpoint_format", "gptq"))
        kind, is_known = f"{bits}-bit GPTQ ({layout})", bits in (4, 8) and layout in ("gptq", "gptq_v2")
    elif method == "compressed-tensors":
        layout = "with transforms" if given.get("transform_config") else str(given.get("format"))
        kind, is_known = f"compressed-tensors ({layout})", layout in _COMPRESSED
    else:
        kind, is_known = str(method or "an unnamed method"), method in ("fp8", "mxfp4")
    if not is_known:
        raise KvtuiError(
            f"{name} is quantised by {kind}, which kvtui cannot read. It reads GGUF, FP8, AWQ, GPTQ, "
            "compressed-tensors and MXFP4; or take the 16-bit model and add --weights int4."
        )


@dataclass(frozen=True)
class _Entry:
    name: str
    shape: tuple[int, ...]
    type: str
    part: Part
    start: int
    stop: int

    def rows(self, start: int, stop: int, columns: int | None = None) -> Tensor:
        return self.reader(columns)(start, stop)[0]

    def reader(self, columns: int | None = None) -> RowsInFile:
        return RowsInFile(self.part, self.start, _TYPES[self.type], columns or as_matrix(self.shape)[1])

    def whole(self) -> Tensor:
        return self.rows(0, as_matrix(self.shape)[0]).view(self.shape)


def _entries(path: Path) -> list[_Entry]:
    try:
        with safe_open(path, "numpy"):  # it checks the header against the file
            part = Part.on_disk(path)
    except (OSError, SafetensorError) as error:
        raise KvtuiError(f"The weights in {path} could not be read: {error}. Download them again.") from error
    length = int.from_bytes(part.read(0, 8), "little")
    return [
        _Entry(name, tuple(entry["shape"]), entry["dtype"], part, *(8 + length + at for at in entry["data_offsets"]))
        for name, entry in json.loads(part.read(8, length)).items()
        if name != "__metadata__"
    ]


def shard_extents(folder: Path) -> list[Extent]:
    found = []
    for entry in (entry for path in weight_files(folder) for entry in _entries(path)):
        size, rows = entry.stop - entry.start, math.prod(entry.shape[:-1][:2])  # MXFP4 splits a row into blocks
        found.append(Extent(entry.name, entry.part, entry.start, size, size // max(rows, 1)))
    return found


def _key(name: str) -> str:
    for older, now in _OLDER_NAMES.items():
        name = name.replace(older, now)
    return _WRAPPERS.sub("", name)


class Shards:
    def __init__(self, name: str, folder: Path, hf_config: Any) -> None:
        self._name, self._given = name, quantisation(hf_config)
        self._is_transposed = hf_config.get_text_config().model_type == "gpt_oss"
        self._entries = {_key(entry.name): entry for path in weight_files(folder) for entry in _entries(path)}
        self._whole = functools.lru_cache(4)(_Entry.whole)  # caches the tensors of the matrix that is being read

    def has_own_head(self) -> bool:
        """Whether the files hold a separate output layer. They may, even if the configuration says that it is tied."""
        head, table = (self._entries.get(f"{name}.weight") for name in ("lm_head", "embed_tokens"))
        if head is None or table is None:
            return "lm_head.qweight" in self._entries or "lm_head.weight_packed" in self._entries
        if (head.type, head.shape) != (table.type, table.shape) or head.type not in _FLOATS:
            return True
        return not torch.equal(head.rows(0, _SAMPLED_ROWS), table.rows(0, _SAMPLED_ROWS))

    def has_mtp_head(self) -> bool:
        return any(key.startswith("mtp.fc.") for key in self._entries)

    def find(self, shapes: Shapes) -> dict[str, Stored]:
        return {name: self._find(_key(name), shape) for name, shape in shapes.items()}

    def _find(self, key: str, shape: tuple[int, ...]) -> Stored:
        if not (found := re.fullmatch(r"(.*experts)\.(gate|up|down)_proj(_bias)?", key)):
            return self._tensor(key, shape)
        experts, role, bias = found.groups("")
        if any(f"{experts}.0.{role}_proj.{leaf}" in self._entries for leaf in ("weight", "qweight", "weight_packed")):
            return joined([self._tensor(f"{experts}.{each}.{role}_proj.weight", shape[1:]) for each in range(shape[0])])
        if role == "down":
            return self._tensor(key, shape) if bias else self._stack(key, shape)
        key, shape, which = f"{experts}.gate_up_proj{bias}", (shape[0], 2 * shape[1], *shape[2:]), int(role == "up")
        if bias:  # gpt-oss: gate and up alternate
            both = self._tensor(key, shape)
            return Stored((shape[0], shape[1] // 2), lambda *span: (both.floats(*span)[:, which::2], None, None))
        return self._stack(key, shape).half(which, 1 if self._is_transposed else shape[1] // 2)

    def _stack(self, key: str, shape: tuple[int, ...]) -> Stored:
        experts, rows, columns = shape
        if f"{key}_blocks" in self._entries:
            blocks = self._entry(f"{key}_blocks", (experts, rows, columns // BLOCK, BLOCK // 2), "U8")
            exponents = self._entry(f"{key}_scales", (experts, rows, columns // BLOCK), "U8")

            def mxfp4(start: int, stop: int) -> Parts:
                scales = (exponents.rows(start, stop).float() - 128).exp2()
                return fields(blocks.rows(start, stop, columns // 2), 4), scales, None

            return Stored(as_matrix(shape), mxfp4, FORMATS["MXFP4"])
        if not self._is_transposed:
            return self._tensor(key, shape)
        entry = self._entry(key, (experts, columns, rows), *_FLOATS)

        def expert(number: int) -> Stored:
            def read(start: int, stop: int) -> Parts:
                return entry.rows(number * columns, (number + 1) * columns).T[start:stop], None, None

            return Stored((rows, columns), read)

        return joined([expert(number) for number in range(experts)])

    def _entry(self, key: str, shape: tuple[int, ...] | None, *types: str) -> _Entry:
        if (entry := self._entries.get(key)) is None:
            raise NotFound(f"{self._name} lacks some of its weights, such as {key}. Choose another upload of it.")
        if entry.type not in types or shape not in (None, entry.shape):
            raise NotFound(
                f"{self._name} has {entry.name} as {entry.type} {list(entry.shape)}, where its configuration makes it "
                f"{' or '.join(types)}{f' {list(shape)}' if shape else ''}. Choose another upload of it."
            )
        return entry

    def _tensor(self, key: str, shape: tuple[int, ...]) -> Stored:
        module = key.removesuffix(".weight")
        if len(shape) == 2 and (f"{module}.qweight" in self._entries or f"{key}_packed" in self._entries):
            return self._integers(module, *shape)
        if key in self._entries and self._entries[key].type in ("F8_E4M3", "I8"):
            return self._scaled(key, shape)
        return Stored(as_matrix(shape), self._entry(key, shape, *_FLOATS, "I64").reader())

    def _scaled(self, key: str, shape: tuple[int, ...]) -> Stored:
        """Describe FP8 or int8 weights, which have a scale for the tensor, for each row or for each block."""
        entry, (rows, columns) = self._entry(key, shape, "F8_E4M3", "I8"), as_matrix(shape)
        scale = self._entry(f"{key}_scale" + "_inv" * (f"{key}_scale_inv" in self._entries), None, *_FLOATS)
        if f"{key}_zero_point" in self._entries:
            raise KvtuiError(
                f"{self._name} has 8-bit weights with zero points, which kvtui cannot read. Choose another."
            )
        down, across = as_matrix(scale.shape) if len(scale.shape) > 1 else (math.prod(scale.shape), 1)
        # A block's sides are powers of two, and the last block may be cut short.
        height, width = (
            whole // count if whole % count == 0 else 1 << (-(-whole // count) - 1).bit_length()
            for whole, count in ((rows, down), (columns, across))
        )
        if len(block := self._given.get("weight_block_size") or []) == 2 and down * across > 1:
            height, width = block
        if (-(-rows // height), -(-columns // width)) != (down, across):
            raise KvtuiError(f"{self._name} has scales {list(scale.shape)} for {key} {list(shape)}. Choose another.")
        group, is_float = math.gcd(width, columns), entry.type != "I8"

        def read(start: int, stop: int) -> Parts:
            codes, table = entry.rows(start, stop), self._whole(scale).view(down, across)
            scales = table[torch.arange(start, stop) // height][:, torch.arange(0, columns, group) // width]
            return codes if is_float else codes.view(torch.uint8) ^ 128, scales, None

        return Stored((rows, columns), read, Format(8, group, floats=E4M3) if is_float else Format(8, group, zero=128))

    def _integers(self, module: str, rows: int, columns: int) -> Stored:
        """Describe AWQ, GPTQ or compressed-tensors weights: scale * (code - zero point), for groups of columns."""
        method, whole = self._given.get("quant_method"), self._whole
        is_own = method == "compressed-tensors"  # the others store the matrix transposed
        leaves = (
            "weight_packed weight_scale weight_zero_point weight_g_idx" if is_own else "qweight scales qzeros g_idx"
        )
        codes_key, scales_key, zeros_key, groups_key = (f"{module}.{leaf}" for leaf in leaves.split())
        bits = 8 if 4 * math.prod(self._entry(codes_key, None, "I32").shape) == rows * columns else 4
        groups, each = max(1, math.prod(self._entry(scales_key, None, *_FLOATS).shape) // rows), 32 // bits
        layout = (columns, rows // each) if method == "awq" else (columns // each, rows)
        codes = self._entry(codes_key, layout[::-1] if is_own else layout, "I32")
        scales = self._entry(scales_key, (rows, groups) if is_own else (groups, rows), *_FLOATS)
        zeros = None
        if zeros_key in self._entries or not is_own:
            zeros = self._entry(zeros_key, (-(-rows // each), groups) if is_own else (groups, rows // each), "I32")
        # GPTQ's first format stores each zero point minus one.
        shift = int(method == "gptq" and self._given.get("checkpoint_format", "gptq") == "gptq")
        middle, is_symmetric = 2 ** (bits - 1), zeros is None or (method == "gptq" and self._given.get("sym", False))
        form = Format(bits, columns // groups, middle, has_offsets=not is_symmetric)
        # GPTQ always stores each column's group. Reading that for thousands of experts would hold up an estimate.
        may_shuffle = groups_key in self._entries and self._given.get("desc_act", True)
        group_of = self._entry(groups_key, (columns,), "I32", "I64") if may_shuffle else None
        is_shuffled = group_of is not None and bool((group_of.whole().diff() < 0).any())
        if columns % groups or (group_of and group_of.whole().bincount().tolist() != [form.group] * groups):
            raise KvtuiError(f"{self._name} has groups of unequal size in {module}. Choose another.")

        def order() -> Tensor:
            assert group_of is not None
            return whole(group_of).argsort(stable=True)

        def across(words: Tensor, start: int, stop: int) -> Tensor:
            """Unpack words that hold neighbouring rows: [n, rows / each] -> [stop - start, n]."""
            found = fields(words[:, start // each : -(-stop // each)], bits)
            if method == "awq":
                found = found.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
            return found[:, start % each :][:, : stop - start].T

        def read(start: int, stop: int) -> Parts:
            if method == "awq":
                found = across(whole(codes), start, stop)
            else:
                found = fields(codes.rows(start, stop) if is_own else whole(codes)[:, start:stop].T, bits)
            steps, offsets = (whole(scales) if is_own else whole(scales).T)[start:stop].float(), None
            if zeros is not None:
                below = middle - shift - across(whole(zeros).T if is_own else whole(zeros), start, stop).float()
                if is_symmetric and below.any():
                    raise KvtuiError(f"{self._name} says it is symmetric, but {module} is not. Choose another.")
                offsets = None if is_symmetric else below * steps
            return found[:, order()] if is_shuffled else found, steps, offsets

        return Stored((rows, columns), read, form, order=order if is_shuffled else None)
