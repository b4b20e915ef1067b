"""Load a model's weights onto its device a few rows at a time, and estimate the memory that they will take."""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvtui.backends.backend import HOST, Backend
from kvtui.backends.memory import HugePages
from kvtui.backends.ram import ram
from kvtui.backends.weight_quant import Empty, Format, Packed, pack_rows
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.model.config import ModelConfig
from kvtui.model.experts import Experts, experts_format, is_experts, stacks
from kvtui.model.families import FAMILIES
from kvtui.model.fused.norm import fused_norm
from kvtui.model.hook import ATTENTION
from kvtui.model.linear import PackedEmbedding, PackedLinear, format_for, quantise
from kvtui.model.loading import hub
from kvtui.model.loading.gguf.tensors import find_tensors
from kvtui.model.loading.random_models import random_type
from kvtui.model.loading.shards import NotFound, Shards, quantisation, shard_extents
from kvtui.model.loading.stored import ROLES, Stored, is_tied, own_shapes, weight_shapes
from kvtui.model.loading.zeros import Extent, require_downloaded
from kvtui.model.offload import LayerBytes, Offload, Placement
from kvtui.units import format_bytes

_WEIGHTS_AT_ONCE = 2**22
_SUPPRESSION = -1e4  # added to a logit. Infinity would make a KL divergence nan
_SEGMENT_BYTES = 2**21  # torch takes VRAM in multiples of this
_WAY_OUT = "Download it again, and if it stays the same, choose another file of this model."
_CPU = torch.device("cpu")


@dataclass
class Footprint:
    """The memory that the weights take once they are loaded."""

    total: int = 0
    in_ram: int = 0  # the part that stays in RAM on CUDA, which is embeddings that the output layer does not share
    widened: set[str] = field(default_factory=set)  # types that take more memory once loaded than in the file
    rounded_again: bool = False  # whether --weights quantises already quantised weights again
    layers: list[LayerBytes] = field(default_factory=list)
    experts: int = 0  # in a layer
    is_quantised: bool = True
    only_on_cpu: int = 0  # the part that comes of widening experts that `Experts` does not know, which CUDA does not do

    @property
    def gaps(self) -> int:
        """A bound on the VRAM that loading leaves unusable between them. Once they are loaded, it is measured."""
        return min(self.total // 128, 2**27) + 2**26

    def _last(self, count: int) -> list[LayerBytes]:
        return self.layers[len(self.layers) - count :]

    def pinned_experts(self, placement: Placement) -> int:
        return sum(each.experts for each in self._last(placement.expert_layers))

    def streamed(self, placement: Placement) -> int:
        """The dense weights that cross PCIe in every pass."""
        return sum(each.dense for each in self._last(placement.streamed_layers))

    def pinned(self, placement: Placement) -> int:
        """What this placement moves to RAM."""
        return self.pinned_experts(placement) + self.streamed(placement)

    def vram(self, placement: Placement) -> int:
        held = self.total - self.only_on_cpu - self.in_ram - self.pinned(placement)
        if placement.expert_layers:
            caches = (
                each.experts // self.experts * placement.cached_experts for each in self._last(placement.expert_layers)
            )
            held += sum(size + -size % _SEGMENT_BYTES for size in caches)
            held += placement.expert_buffers * max(each.experts for each in self.layers)
        return held + (2 * max(each.dense for each in self.layers) if placement.streamed_layers else 0)


def fused_modules(backend: Backend) -> Any:
    return importlib.import_module(f"kvtui.model.fused.{backend.name}")


class _Layout:
    """Where each module's weights come from, and the format that they are kept in."""

    def __init__(self, config: ModelConfig, model: Any, dtype: torch.dtype, weights: str | None) -> None:
        self.config, self.model, self.dtype = config, model, dtype
        self._is_tied = is_tied(model)
        self._packs_embeddings = random_type(config.name)
        self.weights = weights or self._packs_embeddings
        self.stored: dict[str, Stored] | None = None  # None if the modules already hold their weights
        self.table: Stored | None = None  # tied input embeddings, once they have been found
        self._input = next(name for name, each in model.named_modules() if each is model.get_input_embeddings())
        self._head = next((name for name, each in model.named_modules() if each is model.get_output_embeddings()), None)
        layers = getattr(model.get_decoder(), "layers", None)
        self.layers: Any = layers or []
        self._in_layers = next((f"{name}." for name, each in model.named_modules() if each is layers), None)

    def layer_of(self, name: str) -> int | None:
        """The number of the decoder layer that holds this module."""
        is_inside = self._in_layers and name.startswith(self._in_layers)
        return int(name.removeprefix(self._in_layers or "").partition(".")[0]) if is_inside else None

    def find(self, device: torch.device) -> None:
        config, model = self.config, self.model
        if config.gguf:
            self.stored = find_tensors(config.gguf.header(), config.hf_config, weight_shapes(model), device)
            return
        assert config.folder is not None
        shards = Shards(config.name, config.folder, config.hf_config)
        if self._is_tied and shards.has_own_head():
            head, self._is_tied = model.get_output_embeddings(), False
            head.weight = nn.Parameter(torch.empty_like(head.weight))
        self.stored = shards.find(weight_shapes(model))

    def is_tied_head(self, name: str) -> bool:
        return name == self._head and self._is_tied

    def is_untied_table(self, module: nn.Module) -> bool:
        """Whether only one row is read for each token. Gemma 4's table for each layer is half of E2B's weights."""
        return module is getattr(self.model.get_decoder(), "embed_tokens_per_layer", None) or (
            type(module) is nn.Embedding and not self._is_tied
        )

    def own(self, name: str, module: Any) -> dict[str, Stored]:
        if self.stored is None:
            found = _weights_in_module(module)
        else:
            keys = {leaf: f"{name}.{leaf}".lstrip(".") for leaf in own_shapes(module)}
            found = {leaf: self.stored[key] for leaf, key in keys.items() if key in self.stored}
        if name == self._input and self._is_tied:
            self.table = found["weight"]
        return found | {"weight": self.table} if self.table and self.is_tied_head(name) else found

    def form(self, name: str, module: Any, leaf: str, stored: Stored) -> Format | None:
        """Choose the packed format for a weight, or None if it stays in floats."""
        own = stored.form if stored.form and stored.form.holds(stored.shape[1]) else None
        wanted: Format | None
        if leaf in ROLES:
            wanted = experts_format(stored.shape[1], self.dtype, self.weights)
        elif leaf != "weight" or not (type(module) is nn.Linear or isinstance(module, nn.Embedding)):
            return None
        elif (isinstance(module, nn.Embedding) and not self._packs_embeddings) or (own and self.is_tied_head(name)):
            return own
        else:
            wanted = format_for(self.weights, *stored.shape) if self.weights else None
        return own if own and not (wanted and wanted.bits < own.bits) else wanted

    def modules(self) -> Iterator[tuple[str, Any, Any]]:
        """Yield each name, module and the model that initialises it.

        No reference is kept, so a replaced one is freed.
        """
        waiting = list(self.model.named_modules())
        models = [(f"{name}.".lstrip("."), each) for name, each in waiting if isinstance(each, PreTrainedModel)]
        while waiting:
            name, module = waiting.pop(0)
            yield name, module, [each for prefix, each in models if name.startswith(prefix)][-1]


def _weights_in_module(module: Any) -> dict[str, Stored]:
    if not is_experts(module):
        return {leaf: Stored.of(getattr(module, leaf)) for leaf in own_shapes(module)}
    found = {role: Stored.of_stack(stack) for role, stack in zip(ROLES, stacks(module), strict=True)}
    if hasattr(module, "down_proj_bias"):
        biases = module.gate_up_proj_bias[:, 0::2], module.gate_up_proj_bias[:, 1::2], module.down_proj_bias
        found |= {f"{role}_bias": Stored.of(bias) for role, bias in zip(ROLES, biases, strict=True)}
    return found


def _is_quantised(config: ModelConfig) -> bool:
    return bool(config.gguf or quantisation(config.hf_config))


def footprint(
    config: ModelConfig, dtype: torch.dtype, weights: str | None, job: Job, device: torch.device = _CPU
) -> Footprint:
    """Nothing is put on the `device`, but GGUF's types take less on CUDA than on a CPU."""
    if config.folder and quantisation(config.hf_config) and not hub.has_weights(config.folder):
        # Which layers are quantised is known only from the files, whose size is close to what they will take.
        table = 0 if config.text_config.tie_word_embeddings else config.parameters[1] * dtype.itemsize
        total, plain = (
            hub.weight_bytes(config.name, config.folder, job),
            _measure(_Layout(config, config.on_meta(dtype=dtype), dtype, None)),
        )
        share = min(1, (total - 2 * table) / (plain.total - 2 * table))
        layers = [LayerBytes(int(dense * share), int(experts * share)) for dense, experts in plain.layers]
        return Footprint(total, table, layers=layers, experts=plain.experts)
    layout = _Layout(config, config.on_meta(dtype=dtype), dtype, weights)
    if _is_quantised(config):
        layout.find(device)
    return _measure(layout)


def _measure(layout: _Layout) -> Footprint:
    found, table_form = Footprint(layers=[LayerBytes()] * len(layout.layers)), None
    found.is_quantised = bool(layout.weights or _is_quantised(layout.config))
    for name, module, _ in layout.modules():
        for leaf, stored in layout.own(name, module).items():
            form, (rows, columns) = layout.form(name, module, leaf, stored), stored.shape
            is_narrow = leaf == "weight" and isinstance(module, nn.Linear | nn.Embedding)
            size = form.nbytes(rows, columns) if form else rows * columns * (layout.dtype.itemsize if is_narrow else 4)
            if stored is layout.table and not layout.is_tied_head(name):
                table_form = form
            elif stored is layout.table and form == table_form:
                continue
            found.total += size + (8 * columns if stored.order and form == stored.form else 0)
            found.in_ram += size * layout.is_untied_table(module)
            if not form and _has_stacks(module) and not is_experts(module):
                found.only_on_cpu += size - rows * columns * layout.dtype.itemsize
            if (number := layout.layer_of(name)) is not None:
                dense, experts = found.layers[number]
                if is_experts(module):
                    found.experts, experts = module.num_experts, experts + size
                found.layers[number] = LayerBytes(dense + size * (is_narrow and type(module) is nn.Linear), experts)
            found.rounded_again |= bool(stored.form and form and form.group and form != stored.form)
            found.widened |= {stored.widened} if stored.widened and form == stored.form else set()
    return found


def load_weights(
    config: ModelConfig,
    backend: Backend,
    dtype: torch.dtype,
    job: Job,
    weights: str | None = None,
    yarn_factor: float | None = None,
    stock: bool = False,
) -> Any:
    """Load the model. With `stock` it keeps transformers' own attention and layers, unpacked, for comparisons."""
    return load_placed(config, backend, dtype, job, weights, yarn_factor, None, stock)[0]


def load_placed(
    config: ModelConfig,
    backend: Backend,
    dtype: torch.dtype,
    job: Job,
    weights: str | None,
    yarn_factor: float | None,
    place: Callable[[Footprint], Placement] | None,
    stock: bool = False,
) -> tuple[Any, Footprint, Offload]:
    """`place` chooses, before any weight is read, which stay in RAM. Those leave the GPU as each layer is complete."""
    options = {"dtype": dtype, "attn_implementation": None if stock else ATTENTION}  # None means SDPA, if there is one
    if not backend.has_own_memory and config.gguf and config.missing_bytes(job):
        _require_ram(config, footprint(config, dtype, weights, job))  # before the download
    config.fetch_weights(job)
    job.progress("load", "Loading the model")
    require_downloaded(_extents(config))
    layout = _Layout(config, config.on_meta(yarn_factor, not stock, **options), dtype, weights)
    is_found = not config.folder or _find_in_files(layout, backend, stock)
    if not backend.has_own_memory and (is_found or not _is_usable_mapped(layout, backend)):
        _require_ram(config, _measure(layout))
    if not is_found:
        layout = _Layout(config, _through_transformers(config, yarn_factor, options), dtype, weights)
    sizes = _measure(layout) if place else Footprint()
    offload = Offload(backend, sizes.layers, place(sizes) if place else Placement())
    loader, device, last = _Loader(layout, backend, job), backend.device, None
    with backend.lock, torch.random.fork_rng([device] if backend.has_own_memory else []):
        torch.manual_seed(0)
        for name, module, owner in layout.modules():
            job.progress("load", "Loading the model")
            if place and (number := layout.layer_of(name)) != last:
                if last is not None:
                    offload.add(last, layout.layers[last])
                else:  # or the layers would be cut out of the buffer that the embeddings were made in
                    backend.empty_cache()
                last = number
            if config.folder is None:
                layout.model._init_weights(module.to_empty(device=device, recurse=False))
                if type(module).__name__.endswith(
                    "Router"
                ):  # transformers fills it with its block, before it has memory
                    nn.init.normal_(module.weight, std=config.text_config.initializer_range)
            elif layout.stored is not None and (buffers := dict(module.named_buffers(recurse=False))):
                for leaf, buffer in buffers.items():  # such as RoPE's frequencies, which no file holds
                    setattr(module, leaf, torch.empty_like(buffer, device=_CPU))
                owner._init_weights(module)
            try:
                replacement = (loader.place_stock if stock else loader.place)(name, module)
            except ValueError as error:
                raise KvtuiError(f"{config.name} is damaged in {name}: {error}. {_WAY_OUT}") from error
            if replacement is not None:
                layout.model.set_submodule(name, replacement)
        if last is not None:
            offload.add(last, layout.layers[last])
    return layout.model.eval().requires_grad_(False), sizes, offload


def _extents(config: ModelConfig) -> list[Extent]:
    if config.gguf:
        tensors = config.gguf.header().tensors.values()
        return [Extent(each.name, each.part, each.start, each.size, each.row_bytes) for each in tensors]
    return shard_extents(config.folder) if config.folder else []


def _has_room_for_a_copy(layout: _Layout) -> bool:
    return 2 * layout.config.parameters[0] * layout.dtype.itemsize <= HOST.free_bytes()


def _is_usable_mapped(layout: _Layout, backend: Backend) -> bool:
    """Whether steps can read a checkpoint of floats from its mapped files."""
    return not (backend.has_own_memory or layout.weights or any(map(is_experts, layout.model.modules())))


def _require_ram(config: ModelConfig, weights: Footprint) -> None:
    """Packed weights are a copy in RAM. If it cannot hold them, the system would end the process without a word."""
    room = min(HOST.total_bytes(), HOST.free_bytes() + psutil.swap_memory().free)
    if weights.total > room:
        types = ", ".join(sorted(weights.widened))
        wider = f" A CPU holds its {types} tensors in 4 bits or more." if types else ""
        more_room = "Raise --device-memory" if HOST.total_bytes() < ram().total else "Close other programs"
        way_out = "choose a smaller model" if weights.is_quantised else "quantise with --weights int4"
        raise KvtuiError(
            f"The weights of {config.name} take {format_bytes(weights.total)} of RAM, and {format_bytes(room)} is free."
            f"{wider} {more_room}, or {way_out}."
        )


def _find_in_files(layout: _Layout, backend: Backend, stock: bool) -> bool:
    """Locate the weights in their files. Returns False if transformers should load them, to rename or map them."""
    config = layout.config
    if not _is_quantised(config):
        if stock or config.trust_remote_code or config.text_config.model_type not in FAMILIES:
            return False
        if _is_usable_mapped(layout, backend) and not _has_room_for_a_copy(layout):
            return False
    try:
        layout.find(backend.device)
    except NotFound:
        if _is_quantised(config):
            raise
        return False
    return True


def _through_transformers(config: ModelConfig, yarn_factor: float | None, options: dict[str, Any]) -> Any:
    try:
        model, report = config.auto_class.from_pretrained(
            config.folder,
            config=config.config_for(yarn_factor),
            use_safetensors=True,
            trust_remote_code=config.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise KvtuiError(f"The weights in {config.folder} could not be read: {error}. Download them again.") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise KvtuiError(f"{config.name} lacks {len(missing)} of its weights, such as {missing[0]}. Choose another.")
    return model


class _Loader:
    def __init__(self, layout: _Layout, backend: Backend, job: Job) -> None:
        self._layout, self._backend, self._job, self._device = layout, backend, job, backend.device
        self._table: Any = None  # tied embeddings, as they were loaded
        self._pages = None if backend.has_own_memory else HugePages()

    def place(self, name: str, module: Any) -> nn.Module | None:
        """Load a module onto the device, with float32 in and out. Returns its replacement, or None if it stays."""
        layout, device, own = self._layout, self._device, self._layout.own(name, module)
        fused = fused_modules(self._backend)
        if is_experts(module):
            gate, up, down = (self._matrix(name, module, role, own[role], device) for role in ROLES)
            biases = [self._load_small(own[leaf]) for role in ROLES if (leaf := f"{role}_bias") in own]
            return Experts(module, gate, up, down, (biases[0], biases[1], biases[2]) if biases else None)
        if type(module) is nn.Linear:
            stored = own.pop("weight")
            weight, bias = self._matrix(name, module, "weight", stored, device), None
            if "bias" in own:
                bias = self._load_small(own["bias"]).flatten()
            elif layout.config.suppressed and module is layout.model.get_output_embeddings():
                bias = torch.zeros(stored.shape[0], device=device)
                bias[list(layout.config.suppressed)] = _SUPPRESSION
                module.bias = nn.Parameter(bias, requires_grad=False)
            if isinstance(weight, Packed):
                is_shuffled = stored.order and weight.format == stored.form
                return PackedLinear(weight, bias, stored.order().to(device) if stored.order and is_shuffled else None)
            if replacement := fused.linear(weight, bias, device):
                return replacement
            _assign(module, "weight", weight.float())
        elif isinstance(module, nn.Embedding):
            is_untied = layout.is_untied_table(module)
            stays_in_ram = is_untied and layout.config.folder is not None  # random ones quantise slowly on a CPU
            table = self._matrix(name, module, "weight", own.pop("weight"), _CPU if stays_in_ram else device)
            factor = getattr(module, "scalar_embed_scale", 1.0)
            if is_untied and (replacement := fused.embedding(table, self._job, factor)):
                return replacement
            if isinstance(table, Packed):
                return PackedEmbedding(table.to(device), factor)
            _assign(module, "weight", table.to(device))
            module.register_forward_hook(lambda _module, _given, out: out.float())  # the table is too large to convert
        elif self._backend.has_own_memory and _has_stacks(module):  # experts of a kind that `Experts` does not know
            module.register_forward_pre_hook(lambda _, given: (given[0].to(layout.dtype), *given[1:]))
            module.register_forward_hook(lambda _module, _given, out: out.float())
            self.place_stock(name, module)
            return None
        for leaf, stored in own.items():
            _assign(module, leaf, self._load_small(stored, getattr(module, leaf)))
        _move_buffers(module, device)
        return fused_norm(module)

    def place_stock(self, name: str, module: Any) -> None:
        layout, own = self._layout, {}
        if layout.stored is None:
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(self._device)
        else:
            own = {leaf: self._floats(each, self._device) for leaf, each in layout.own(name, module).items()}
        if own and is_experts(module):
            module.to_empty(device=self._device).requires_grad_(False)
            for role, stack in zip(ROLES, stacks(module), strict=True):
                stack.copy_(own[role].view(stack.shape))
            if "down_proj_bias" in own:
                module.gate_up_proj_bias.copy_(torch.stack([own["gate_proj_bias"], own["up_proj_bias"]], -1).flatten(1))
                module.down_proj_bias.copy_(own["down_proj_bias"])
        else:
            for leaf, tensor in own.items():
                _assign(module, leaf, tensor)
        _move_buffers(module, self._device)

    def _matrix(self, name: str, module: Any, leaf: str, stored: Stored, device: torch.device) -> Any:
        """Load a matrix, either packed or as floats of the model's type."""
        form, is_table = self._layout.form(name, module, leaf, stored), stored is self._layout.table
        if is_table and self._table is not None and getattr(self._table, "format", None) == form:
            return self._table
        is_read_whole = is_table or not isinstance(module, nn.Embedding)
        empty = self._pages.empty if self._pages and is_read_whole and self._is_used_as_loaded(stored, form) else None
        found = self._floats(stored, device, empty) if form is None else self._packed(stored, form, device, empty)
        self._table = found if is_table else self._table
        return found

    def _is_used_as_loaded(self, stored: Stored, form: Format | None) -> bool:
        """Whether CPU steps use this matrix as it is loaded here.

        If RAM is short, they read its mapped file instead.
        """
        layout = self._layout
        return bool(form) or (
            fused_modules(self._backend).keeps(stored.shape, layout.dtype)
            and (layout.stored is not None or self._has_room_for_a_copy)
        )

    @functools.cached_property
    def _has_room_for_a_copy(self) -> bool:
        return _has_room_for_a_copy(self._layout)

    def _packed(self, stored: Stored, form: Format, device: torch.device, empty: Empty | None) -> Packed:
        def read(start: int, stop: int) -> Any:
            self._job.check()
            return (
                stored.read(start, stop) if form == stored.form else stored.floats(start, stop).to(self._layout.dtype)
            )

        return (
            pack_rows(form, stored.shape, read, device, empty=empty)
            if form == stored.form
            else quantise(read, stored.shape, form, device, empty)
        )

    def _floats(self, stored: Stored, device: torch.device, empty: Empty | None = None) -> Tensor:
        (rows, columns), dtype = stored.shape, self._layout.dtype
        if self._layout.stored is None and not empty:  # no copy: it may be a mapped file
            return stored.floats().to(device, dtype)
        # In RAM the matrix gets pages of its own, which go back to the system if it is moved.
        found = (empty or (HOST if device.type == "cpu" else self._backend).empty)(stored.shape, dtype)
        step = max(1, _WEIGHTS_AT_ONCE * (4 if self._backend.has_own_memory else 1) // columns)
        for start in range(0, rows, step):
            self._job.check()
            stored.copy_into(start, found[start : start + step])
        return found

    def _load_small(self, stored: Stored, like: Tensor | None = None) -> Tensor:
        """Load a small tensor as float32. A buffer keeps its type."""
        values = stored.floats()
        if self._layout.stored is not None and not self._layout.config.gguf:  # as transformers rounds them
            values = values.to(self._layout.dtype if like is None else like.dtype)
        return values.to(self._device, torch.float32 if like is None or isinstance(like, nn.Parameter) else like.dtype)


def _has_stacks(module: nn.Module) -> bool:
    return not isinstance(module, nn.Conv1d) and any(each.dim() == 3 for each in module.parameters(recurse=False))


def _assign(module: nn.Module, leaf: str, tensor: Tensor) -> None:
    before = getattr(module, leaf)
    tensor = tensor.reshape(before.shape)
    setattr(module, leaf, nn.Parameter(tensor, requires_grad=False) if isinstance(before, nn.Parameter) else tensor)


def _move_buffers(module: nn.Module, device: torch.device) -> None:
    """Move buffers without changing their type, because RoPE's frequencies must stay float32."""
    for leaf, buffer in module.named_buffers(recurse=False):
        setattr(module, leaf, buffer.to(device))
