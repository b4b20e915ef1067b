"""The context's copies on the device and in RAM. Retrievers share them, and each goes with its last user."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvtui.backends.backend import CPU, backend_for
from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, by_group, merge
from kvtui.backends.sketch import row_statistics
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import SEGMENT_TOKENS
from kvtui.kv.placement import ContextBytes, ContextPlacement
from kvtui.kv.sketches import ContextSketches, sketch_bytes
from kvtui.kv.tensors import mapped_empty
from kvtui.units import format_bytes

HOLD_LESS = "Use `stream` or `native+q8`, which hold less. With --kv-stream, `stream` also serves `full`."
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


class DoesNotFit(KvtuiError):
    def __init__(self, what: str, needed: int, device: torch.device, way_out: str) -> None:
        backend = backend_for(device)
        place, spare = "device memory" if backend.has_own_memory else "RAM", backend.spare_bytes()
        sizes = f"{format_bytes(needed)} of {place} ({needed:,} bytes), and {format_bytes(spare)} is free ({spare:,})"
        self.needed, self.device = needed, device
        self.shortfall = f"{what} needs {sizes}."
        super().__init__(f"{self.shortfall} {way_out}")


def require_room(what: str, needed: int, device: torch.device, way_out: str) -> None:
    if needed > backend_for(device).spare_bytes():
        raise DoesNotFit(what, needed, device, way_out)


class PerLayer(list[Any]):
    """A list that can be referred to weakly."""


def copy_rows(target: Tensor, source: Tensor) -> Tensor:
    if target.device == source.device:
        return target.copy_(source)
    for head in range(len(source)):  # contiguous copies need no staging between devices
        target[head].copy_(source[head])
    return target


def _copy_span(target: KV, source: KV) -> None:
    """Rows cross the bus as they lie in RAM, so keys and values are paired or parted on the device."""
    if target.keys.device == source.keys.device:
        target.copy_(source)
    elif (pairs := target.pairs) is not None:
        copy_rows(pairs, torch.cat(source, -1))
    elif (pairs := source.pairs) is not None:
        target.copy_(KV.of_pairs(copy_rows(target.keys.new_empty(pairs.shape), pairs)))
    else:
        for into, rows in zip(target, source, strict=True):
            copy_rows(into, rows)


def concatenate(spans: Iterable[KV], into: KV) -> KV:
    start = 0
    for span in spans:
        _copy_span(into.between(start, start + span.tokens), span)
        start += span.tokens
    return into


class KVResidency:
    def __init__(self, context: Context, device: torch.device) -> None:
        self.context, self.device, self.shape = context, device, context.shape
        self.backend = backend_for(device)
        self.kernels = self.backend.kernels
        self.layers = range(len(context.shape.layers))
        self.token_bytes = 2 * len(self.layers) * self.shape.kv_heads * self.shape.dim * context.dtype.itemsize
        self.nbytes = self.token_bytes * context.length
        self._shared: weakref.WeakValueDictionary[str, PerLayer] = weakref.WeakValueDictionary()
        self.sketches = ContextSketches(context, device)

    def shared(
        self,
        name: str,
        job: Job,
        label: str,
        build: Callable[[int], Any],
        check: Callable[[], None],
        copies: bool = False,
    ) -> PerLayer:
        """What `build` gives for each layer, unless some retriever still holds it under this name.

        Where it only `copies` from a saved cache, several layers go at once: pinning and the bus each leave cores idle.
        """
        layers = self._shared.get(name)
        if layers is None:
            check()
            layers, at_once = PerLayer(), self.backend.copies_at_once if copies and self.context.saved else 1
            job.progress("open", label, 0, len(self.layers), "layers")
            with self._mapping(at_once) as mapped:
                for built in mapped(torch.inference_mode(torch.is_inference_mode_enabled())(build), self.layers):
                    layers.append(built)
                    job.progress("open", label, len(layers), len(self.layers), "layers")
            self._shared[name] = layers
        return layers

    @contextmanager
    def _mapping(self, threads: int) -> Iterator[Callable[..., Iterable[Any]]]:
        pool = ThreadPoolExecutor(threads, "kvtui-open", self.backend.activate)
        try:
            yield pool.map if threads > 1 else map
        finally:
            pool.shutdown(cancel_futures=True)

    @property
    def is_held(self) -> bool:
        """Whether some retriever holds a copy of the context."""
        return bool(self._shared)

    @property
    def held_rows(self) -> list[KV] | None:
        """Each layer's exact K and V, on the device or pinned, if some retriever holds them."""
        return self._shared.get("device") or self._shared.get("ram")

    @property
    def fits_on_device(self) -> bool:
        return "device" in self._shared or self.nbytes <= self.backend.spare_bytes()

    def _on_device(self, spans: Iterable[KV], tokens: int) -> KV:
        size = (2, self.shape.kv_heads, tokens, self.shape.dim)
        return concatenate(spans, KV(*self.backend.empty(size, self.context.dtype)))

    def _read(self, layer: int) -> KV:
        return self._on_device(self.context.spans(layer), self.context.length)

    def _pin(self, layer: int) -> KV:
        """A card takes longer to translate a scattered row's address than to read it. A key and its value share one."""
        size = (self.shape.kv_heads, self.context.length, 2 * self.shape.dim)
        return concatenate(self.context.spans(layer), KV.of_pairs(self.backend.empty_in_ram(size, self.context.dtype)))

    def on_device(self, job: Job) -> list[KV]:
        check = functools.partial(require_room, "The whole cache", self.nbytes, self.device, HOLD_LESS)
        return self.shared("device", job, "Reading the cache", self._read, check, copies=True)

    def in_ram(self, job: Job) -> list[KV]:
        if not self.backend.has_own_memory:
            return self.on_device(job)
        check = functools.partial(require_room, "The whole cache", self.nbytes, CPU, "Add +q8, which halves it.")
        return self.shared("ram", job, "Pinning the cache", self._pin, check, copies=True)

    def place(self, sizes: ContextBytes, packing: str | None) -> ContextPlacement:
        """Where a search's sketches and rows go. What another retriever holds of them is VRAM that it need not find."""
        held = sum(f"{name} {packing}" in self._shared for name in ("sketch", "values")[: 1 + bool(sizes.value_codes)])
        placed = sizes.place(self.backend.spare_bytes() + held * sketch_bytes(self.shape, self.context.length))
        return placed._replace(has_all_rows=placed.has_all_rows or "device" in self._shared)

    def nearest(self, job: Job, on_device: bool) -> list[KV]:
        """For kernels that read single rows. A CPU reads them from a mapped file if RAM cannot hold them."""
        if self.backend.has_own_memory:
            return self.on_device(job) if on_device else self.in_ram(job)
        spare, sketches = self.backend.spare_bytes(), 2 * sketch_bytes(self.shape, self.context.length)
        if "device" in self._shared or self.nbytes + sketches <= spare:
            return self.on_device(job)

        def check() -> None:
            sizes = f"K and V take {format_bytes(self.nbytes)}, and {format_bytes(spare)} of RAM is free"
            job.notice(f"{sizes}, so rows are read from a mapped file in the cache's folder.", warning=True)

        return self.shared("mapped", job, "Mapping the cache", self._map, check)

    def is_mapped(self, rows: list[KV]) -> bool:
        return rows is self._shared.get("mapped")

    def _map(self, layer: int) -> KV:
        """The kernels need each head's rows in one piece, which the cache's segments are not."""
        size = (2, self.shape.kv_heads, self.context.length, self.shape.dim)
        return concatenate(self.context.spans(layer), KV(*mapped_empty(size, self.context.dtype, self.context.folder)))

    def calibration(self, layer: int) -> Tensor:
        """[kv_heads, samples, dim] on the device."""
        return by_group(self.context.queries(layer).to(self.device), self.shape.kv_heads)

    def spans_on_device(self, layer: int) -> Iterator[KV]:
        """A segment at a time. Pinned RAM is the quickest source."""
        if (pinned := self._shared.get("ram")) is None:
            return (span.to(self.device) for span in self.context.spans(layer))
        spans = (pinned[layer].between(at, at + SEGMENT_TOKENS) for at in range(0, self.context.length, SEGMENT_TOKENS))
        return (self._on_device([span], span.tokens) for span in spans)

    def key_statistics(self, layer: int) -> tuple[Tensor, Tensor]:
        def keys() -> Iterator[Tensor]:
            spans = self.spans_on_device(layer) if "ram" in self._shared else self.context.spans(layer)
            return (span.keys.to(self.device).contiguous() for span in spans)

        return row_statistics(keys, self.device)

    def exact(self, layer: int, query: Tensor) -> Partial:
        """Attention over the whole context with one span on the device at a time: for many queries at once."""
        whole = self._shared.get("device")
        spans: Iterable[KV] = self.spans_on_device(layer) if whole is None else [whole[layer]]
        return functools.reduce(merge, (self.kernels.attend(query, *span, self.shape.scale) for span in spans))


def end_positions(length: int, first: int, last: int) -> Tensor:
    first = min(first, length)
    return torch.cat([torch.arange(first), torch.arange(max(first, length - last), length)])


def rows_at(residency: KVResidency, layer: int, positions: Tensor) -> KV:
    """The rows at ascending positions, on the device."""
    parts, start = [], 0
    for span in residency.context.spans(layer):
        inside = (positions[(positions >= start) & (positions < start + span.tokens)] - start).to(span.keys.device)
        parts.append(KV(span.keys[:, inside], span.values[:, inside]))
        start += span.tokens
    return KV(*(torch.cat(each, dim=1) for each in zip(*parts, strict=True))).to(residency.device)
