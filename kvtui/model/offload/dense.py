"""A layer's dense matrices, or other weights, as one run of bytes, which can lie anywhere."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kvtui.backends.weight_quant import Packed
from kvtui.model.experts import Experts
from kvtui.model.linear import Linear

ALIGNMENT = 512  # as torch's allocator gives, since cuBLAS chooses its kernels by it
_GROUP_BYTES = 2**28


def _leaves(value: Any, seen: set[int]) -> Iterator[Linear | Tensor]:
    """All that a layer refers to, with those that a fused module has joined and keeps outside torch's module tree."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Linear | Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each, seen)
    elif isinstance(value, nn.Module) or type(value).__module__.startswith("kvtui.model.fused"):
        yield from _leaves(getattr(value, "__dict__", None), seen)


def tensors_of(weight: Packed | Tensor) -> list[Tensor]:
    if isinstance(weight, Tensor):
        return [weight]
    found: list[Tensor] = []

    def note(part: Tensor) -> Tensor:
        found.append(part)
        return part

    weight.map(note)
    return found


def matrices_of(layer: nn.Module) -> list[Tensor]:
    """The tensors of its linear layers."""
    return [each for leaf in _leaves(layer, set()) if isinstance(leaf, Linear) for each in tensors_of(leaf.weight)]


def other_weights(model: nn.Module, layers: Iterable[nn.Module], device: torch.device) -> Iterator[list[Tensor]]:
    """All on the device but the layers' matrices, in groups that are small enough to copy.

    Each layer's experts are groups of their own, as they may leave VRAM later.
    """
    for module in model.modules():
        if isinstance(module, Experts) and not module.cached:
            yield from _groups(part for matrix in module.mixture.matrices for part in tensors_of(matrix))
    seen = {id(leaf) for layer in layers for leaf in _leaves(layer, set()) if isinstance(leaf, Linear)}
    leaves = (tensors_of(leaf.weight if isinstance(leaf, Linear) else leaf) for leaf in _leaves(model, seen))
    yield from _groups(each for each in itertools.chain(*leaves) if each.device == device and each.is_contiguous())


def _groups(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Views of one storage stay together. A storage that is larger than a group has an allocation to itself already."""
    views, group, size = defaultdict[tuple[int, int], list[Tensor]](list), list[Tensor](), 0
    for tensor in tensors:
        views[tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()].append(tensor)
    for (_, nbytes), sharing in views.items():
        if nbytes <= _GROUP_BYTES:
            group, size = group + sharing, size + nbytes
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


class DenseWeights:
    """Tensors laid end to end. They are pointed at a copy in place, so no module need know."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._places: list[tuple[Tensor, int]] = []  # each tensor, and its first byte
        self.nbytes, starts = 0, dict[int, int]()
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in starts:
                starts[storage.data_ptr()] = self.nbytes
                self.nbytes += storage.nbytes() + -storage.nbytes() % ALIGNMENT
            self._places.append((tensor, starts[storage.data_ptr()] + int(tensor.storage_offset()) * tensor.itemsize))

    def copy_to(self, buffer: Tensor) -> Tensor:
        for tensor, start in self._places:
            buffer[start:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)
        return buffer

    @torch.inference_mode()
    def point_at(self, buffer: Tensor) -> None:
        for tensor, start in self._places:
            tensor.set_(buffer.untyped_storage(), start // tensor.itemsize, tensor.shape, tensor.stride())

    @torch.inference_mode()
    def separate(self, source: Tensor, device: torch.device) -> None:
        """Give each tensor memory of its own again, filled from `source`. No two may overlap."""
        for tensor, start in self._places:
            own = source[start:].view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).to(device, copy=True)
            tensor.set_(own.untyped_storage(), 0, own.shape, own.stride())
