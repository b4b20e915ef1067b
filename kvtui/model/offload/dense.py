"""A layer's dense matrices as one run of bytes, which can lie anywhere."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kvtui.backends.weight_quant import Packed
from kvtui.model.linear import Linear

ALIGNMENT = 512  # as torch's allocator gives, since cuBLAS chooses its kernels by it
_SMALL_BYTES = 2**20  # torch packs tensors up to this size into segments of their own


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


def other_matrices_of(layer: nn.Module) -> list[Tensor]:
    """Such as a router's. They never leave VRAM."""
    return [leaf for leaf in _leaves(layer, set()) if isinstance(leaf, Tensor) and leaf.nbytes > _SMALL_BYTES]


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
