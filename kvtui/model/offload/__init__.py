"""Weights that do not fit the GPU stay in pinned RAM, and are computed on the GPU all the same.

An MoE layer keeps its recently used experts in VRAM. A dense layer is copied in while the one before it computes. The
kernels read the same bytes as they would otherwise, so offloading changes no logit.
"""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvtui.backends.backend import Backend
from kvtui.model.experts import Experts
from kvtui.model.offload.dense import ALIGNMENT, DenseWeights, matrices_of, other_weights
from kvtui.model.offload.experts import CachedExperts
from kvtui.model.offload.ring import Ring

_SLACK = 2**16  # for the alignment of a layer's matrices


class LayerBytes(NamedTuple):
    """The weights of one layer that can move to RAM."""

    dense: int = 0
    experts: int = 0


class Placement(NamedTuple):
    """Which weights lie in RAM. Both counts are of the model's last layers."""

    expert_layers: int = 0
    cached_experts: int = 0  # in VRAM, of each of those layers
    streamed_layers: int = 0  # whose dense weights cross PCIe in every pass
    expert_buffers: int = 1  # each holds one layer's experts; with three, a prefill's copies go on during attention

    @property
    def is_offloaded(self) -> bool:
        return bool(self.expert_layers or self.streamed_layers)


class BusTraffic(NamedTuple):
    """Totals since the weights were last arranged."""

    nbytes: int = 0
    expert_reads: int = 0  # an expert that several tokens of a pass choose counts once
    expert_misses: int = 0


class Offload:
    """Where a model's layers lie. They can be arranged anew between passes; a step must then be captured again."""

    def __init__(self, backend: Backend, sizes: Sequence[LayerBytes], placement: Placement) -> None:
        """RAM is pinned here, so that a refusal comes before any weight is read."""
        self.sizes, self.placement, self.version = list(sizes), placement, 0
        self.allocated = placement._replace(cached_experts=0, expert_buffers=1)  # what VRAM holds, until `arrange`
        self._backend, self._layers = backend, dict[int, nn.Module]()
        self._cached: dict[int, CachedExperts] = {}
        self._dense: dict[int, DenseWeights] = {}
        self._hooks: dict[int, list[Any]] = {}
        self._expert_ring: Ring | None = None
        self._dense_ring: Ring | None = None
        self._pinned_experts: dict[int, Tensor] = {}
        self._pinned_dense: dict[int, Tensor] = {}
        self._pin(placement)

    def _last(self, count: int) -> range:
        return range(len(self.sizes) - count, len(self.sizes))

    def _with_experts(self, placement: Placement) -> list[int]:
        return [number for number in self._last(placement.expert_layers) if self.sizes[number].experts]

    def _pin(self, placement: Placement) -> None:
        wanted = [(self._pinned_experts, each, self.sizes[each].experts) for each in self._with_experts(placement)]
        wanted += [
            (self._pinned_dense, each, self._dense_bytes(each)) for each in self._last(placement.streamed_layers)
        ]

        def pin(found: dict[int, Tensor], number: int, size: int) -> None:
            if number not in found:
                found[number] = self._backend.empty_in_ram([size], torch.uint8)

        with ThreadPoolExecutor(self._backend.copies_at_once, "kvtui-pin", self._backend.activate) as pool:
            for pinning in [pool.submit(pin, *each) for each in wanted]:
                pinning.result()

    def _dense_bytes(self, number: int) -> int:
        return self.sizes[number].dense + -self.sizes[number].dense % ALIGNMENT + _SLACK

    def _new_expert_ring(self, count: int) -> Ring:
        return Ring(self._backend, max(each.experts for each in self.sizes), count)

    @torch.inference_mode()
    def add(self, number: int, layer: nn.Module) -> None:
        """Take a layer that has just been loaded into VRAM. Until `arrange`, no expert is cached."""
        self._layers[number] = layer
        if number in self._pinned_experts:
            self._expert_ring = self._expert_ring or self._new_expert_ring(1)
            self._move_experts_out(number).allocate(0, self._expert_ring)
        if number in self._pinned_dense:
            self._move_dense_out(number)
        self._hook(number)
        if self.placement.is_offloaded:  # or the next layer's tensors would be cut out of this one's freed blocks
            self._backend.empty_cache()

    def follow(self, layers: Sequence[nn.Module]) -> None:
        """Fused modules have replaced the layers, while none was streamed."""
        self._layers = {number: layers[number] for number in self._layers}

    @torch.inference_mode()
    def close_gaps(self, model: nn.Module) -> None:
        """Copy the weights in VRAM into allocations that they fill: one for each layer, and a few for the rest.

        torch cuts weights out of the freed buffers of loading, which for a 27B model would strand 2 GB between them.
        """
        self._backend.empty_cache()
        for number in [number for number in self._layers if number not in self._dense]:
            self._dense[number] = self._joined(matrices_of(self._layers[number]))
        for tensors in other_weights(model, self._layers.values(), self._backend.device):
            self._joined(tensors)

    def _joined(self, tensors: list[Tensor]) -> DenseWeights:
        weights = DenseWeights(tensors)
        weights.point_at(weights.copy_to(self._backend.empty([max(weights.nbytes, ALIGNMENT)], torch.uint8)))
        self._backend.empty_cache()
        return weights

    def each_in_vram(self, layers: Sequence[nn.Module]) -> Iterator[int]:
        """Yield each layer's number while it is in VRAM, so that its modules can be fused. It may be replaced."""
        for number in range(len(self._layers)):
            with self._replacing(number, layers):
                yield number

    @contextmanager
    def _replacing(self, number: int, layers: Sequence[nn.Module]) -> Iterator[None]:
        for hook in self._hooks.pop(number, ()):
            hook.remove()
        if weights := self._dense.pop(number, None):
            weights.separate(self._pinned_dense[number], self._backend.device)
        del weights
        yield
        self._layers[number] = layers[number]
        with torch.inference_mode():
            if number in self._pinned_dense:
                self._move_dense_out(number)
        self._hook(number)

    def _experts_of(self, number: int) -> Experts:
        return next(each for each in self._layers[number].modules() if isinstance(each, Experts))

    def _move_experts_out(self, number: int) -> CachedExperts:
        module = self._experts_of(number)
        self._cached[number] = module.cached = CachedExperts(
            module, number, self._pinned_experts[number], self._backend
        )
        return self._cached[number]

    def _move_dense_out(self, number: int) -> None:
        if self._dense_ring is None:
            self._dense_ring = Ring(self._backend, max(map(self._dense_bytes, range(len(self.sizes)))), 2)
        weights = self._dense[number] = self._dense.get(number) or DenseWeights(matrices_of(self._layers[number]))
        in_ram, buffer = weights.copy_to(self._pinned_dense[number]), self._dense_ring.buffer(number)
        weights.point_at(buffer)
        self._dense_ring.layers[number] = [(buffer[None, : weights.nbytes], in_ram[None, : weights.nbytes])]

    def _hook(self, number: int) -> None:
        if number not in self._hooks and self.placement.streamed_layers:
            layer, before, after = self._layers[number], self._before_layer, self._after_layer
            self._hooks[number] = [
                layer.register_forward_pre_hook(functools.partial(before, number)),
                layer.register_forward_hook(functools.partial(after, number)),
            ]

    def _before_layer(self, number: int, *_: object) -> None:
        if (ring := self._dense_ring) and number == 0:
            ring.start()
        if ring and number in ring.layers:
            ring.wait(number)

    def _after_layer(self, number: int, *_: object) -> None:
        if (ring := self._dense_ring) and number in ring.layers:
            ring.done(number)

    @torch.inference_mode()
    def arrange(self, placement: Placement) -> None:
        """Move weights out before any move in, so that VRAM never holds more than the larger of the two placements."""
        backend = self._backend
        with backend.lock:
            self._pin(placement)
            self.traffic()  # waits for the copies that an interrupted pass left running
            self.placement, self.version, self._expert_ring = placement, self.version + 1, None
            self.allocated = self.allocated._replace(cached_experts=0, expert_buffers=0)
            for cached in self._cached.values():
                cached.release()
            backend.release()
            self._arrange_dense(self._last(placement.streamed_layers))
            self._arrange_experts(self._with_experts(placement))
            self.allocated = placement

    def _arrange_dense(self, streamed: range) -> None:
        for number in self._layers:
            self._hook(number)
            if number in streamed and not (self._dense_ring and number in self._dense_ring.layers):
                self._move_dense_out(number)
        self._backend.release()
        for number in [number for number in self._pinned_dense if number not in streamed]:
            assert self._dense_ring is not None
            self._dense[number].point_at(self._pinned_dense[number].to(self._backend.device, copy=True))
            del self._dense_ring.layers[number], self._pinned_dense[number]
        self._dense_ring = self._dense_ring if streamed else None

    def _arrange_experts(self, in_ram: list[int]) -> None:
        for number in set(in_ram) - set(self._cached):
            self._move_experts_out(number)
        self._backend.release()
        for number in set(self._cached) - set(in_ram):
            module = self._experts_of(number)
            module.mixture, module.cached = self._cached[number].resident(), None
            del self._cached[number], self._pinned_experts[number]
        if in_ram:
            self._expert_ring = self._new_expert_ring(self.placement.expert_buffers)
            for number in in_ram:
                self._cached[number].allocate(self.placement.cached_experts, self._expert_ring)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """A pass may be stopped, or run between two layers of another. That one gets its weights back afterwards."""
        with ExitStack() as stack:
            for ring in filter(None, (self._dense_ring, self._expert_ring)):
                stack.enter_context(ring.one_pass())
            yield

    def steer(self, hit_share: float) -> None:
        """For benchmarks: route at random, so that this share of the experts' reads finds them in VRAM."""
        for cached in self._cached.values():
            cached.hit_share = hit_share
        self.version += 1

    def traffic(self) -> BusTraffic:
        copied = sum(ring.lane.traffic().streamed_bytes for ring in (self._dense_ring, self._expert_ring) if ring)
        counts = [(*each.counts(), each.expert_bytes) for each in self._cached.values()]
        fetched = sum(misses * size for _, misses, size in counts)
        return BusTraffic(copied + fetched, sum(each[0] for each in counts), sum(each[1] for each in counts))
