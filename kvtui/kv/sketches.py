"""The sketches of a context's keys and values. A saved cache has one file of both for each segment.

The keys' maps are fitted on the first segment, so a segment can be sketched as soon as it is prefilled, and a text that
grows or is edited keeps the files of its prefix.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.backends.partial import by_group
from kvtui.backends.sketch import BLOCK_ROWS, Sketch, fit_key_maps, sketch_rows, sketch_width, value_map
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.context import Context, SavedContext, map_checked
from kvtui.kv.faults import Damaged
from kvtui.kv.manifest import FORMAT_VERSION, Shape, Versioned
from kvtui.kv.reuse import PrefixHit, link_file
from kvtui.kv.tensors import read_file, read_header, save_tensors

Kind = Literal["keys", "values"]
SegmentSketch = dict[str, Tensor]  # "keys.codes" and so on, each [layers, kv_heads, ...]
AllSketches = tuple[dict[str, Tensor], list[SegmentSketch]]  # each kind's `unmap`, and the segments in order
_PARTS = {"codes": 1, "scales": 1, "means": BLOCK_ROWS}  # with the rows that one entry stands for
_FOLDER, _WHOLE_LAYERS = "sketches", "sketch"


class _MapsHeader(Versioned, frozen=True):
    context_tokens: int  # the calibration queries stood there


class _SegmentHeader(Versioned, frozen=True):
    segment: str
    maps: str  # their hash


class _LayerHeader(Versioned, frozen=True):
    fingerprint: str
    layer: int


def sketch_bytes(shape: Shape, length: int) -> int:
    """Of the keys' sketch. The values' is as large."""
    per_head = length * (sketch_width(shape.dim) // 2 + 4) + -(-length // BLOCK_ROWS) * 4 * shape.dim
    return len(shape.layers) * shape.kv_heads * per_head


class Sketcher:
    """Sketches segments, and keeps them in a cache's folder.

    `maps` has the keys' `forward` and `unmap`, and the values' `rotation`, each [layers, kv_heads, dim, width].
    """

    def __init__(self, folder: Path, maps: dict[str, Tensor], context_tokens: int) -> None:
        self._folder, self.maps, self._tokens = folder, maps, context_tokens
        used = torch.stack([maps["forward"], maps["rotation"]]).cpu().numpy()
        self.hash = hashlib.sha256(used.tobytes()).hexdigest()[:16]
        self.unmaps = {"keys": maps["unmap"], "values": maps["rotation"]}

    @classmethod
    def fit(cls, folder: Path, first: list[KV], queries: Iterable[Tensor], context_tokens: int) -> "Sketcher":
        """From each layer's first segment, and its queries [heads, samples, dim] on the device."""
        maps = (
            fit_key_maps(rows.keys.to(samples.device), by_group(samples, len(rows.keys)))
            for rows, samples in zip(first, queries, strict=True)
        )
        forward, unmap = map(torch.stack, zip(*maps, strict=True))
        _, kv_heads, dim, _ = forward.shape
        rotation = value_map(kv_heads, dim, forward.device).expand_as(forward)  # stored, as torch's draws may change
        return cls(folder, {"forward": forward, "unmap": unmap, "rotation": rotation}, context_tokens)

    @classmethod
    def saved_in(cls, folder: Path, device: torch.device) -> "Sketcher | None":
        if not (path := folder / _FOLDER / "maps.safetensors").exists():
            return None
        header, maps = read_file(path, _MapsHeader)
        return cls(folder, {name: each.to(device) for name, each in maps.items()}, header.context_tokens)

    @classmethod
    def inherited(
        cls, hit: PrefixHit, folder: Path, length: int, device: torch.device
    ) -> "tuple[Sketcher, SegmentSketch | None] | None":
        """A cached prefix's maps and files, linked into `folder`, and the sketch of the segment where it ends.

        None if there are none to use. The maps are also fitted anew once the length has doubled.
        """
        with suppress(KvtuiError):  # its damage is reported to whoever opens it
            if (theirs := cls.saved_in(hit.folder, device)) and length <= 2 * theirs._tokens:
                ours, names = cls(folder, theirs.maps, theirs._tokens), list(filter(theirs.has, hit.names))
                checked = dict(zip(names, map_checked(list(map(theirs.path, names)), Job()), strict=True))
                last = checked.pop(hit.names[-1], None)
                ours.save_maps()
                for name in checked:
                    link_file(theirs.path(name), ours.path(name))
                return ours, last
        return None

    def save_maps(self) -> None:
        save_tensors(self.path("maps"), self.maps, _MapsHeader(FORMAT_VERSION, self._tokens))

    def path(self, segment: str) -> Path:
        return self._folder / _FOLDER / f"{segment}.safetensors"

    def has(self, segment: str) -> bool:
        """A file that was made with other maps does not count."""
        if not (path := self.path(segment)).exists():
            return False
        if (header := read_header(path, _SegmentHeader)).segment != segment:
            raise Damaged(path, "it belongs to another segment")
        return header.maps == self.hash

    def sketch(
        self, layers: list[KV], older: SegmentSketch | None = None, unchanged: int = 0,
        to_ram: Callable[[Tensor], Tensor] = Tensor.cpu,
    ) -> SegmentSketch:  # fmt: skip
        """In RAM. The blocks within the first `unchanged` rows are taken from `older`."""
        start, device = unchanged - unchanged % BLOCK_ROWS if older else 0, self.maps["forward"].device
        found = SegmentSketch()
        for kind, maps in (("keys", self.maps["forward"]), ("values", self.maps["rotation"])):
            each = [
                sketch_rows(getattr(rows, kind)[:, start:].to(device), forward)
                for rows, forward in zip(layers, maps, strict=True)
            ]
            for (part, rows), tensors in zip(_PARTS.items(), zip(*each, strict=True), strict=True):
                name, new = f"{kind}.{part}", to_ram(torch.stack(tensors))
                found[name] = torch.cat([older[name][:, :, : start // rows], new], 2) if older else new
        return found

    def save(self, segment: str, sketch: SegmentSketch) -> None:
        save_tensors(self.path(segment), sketch, _SegmentHeader(FORMAT_VERSION, segment, self.hash))


class ContextSketches:
    """Gives each layer's sketches on the device. What a saved cache lacks is built and saved first."""

    def __init__(self, context: Context, device: torch.device, made: Callable[[], AllSketches] | None = None) -> None:
        """`made` gives them for a context that keeps its own."""
        self._context, self._device, self._made = context, device, made
        self._saved: AllSketches | None = None
        self._completing = threading.Lock()  # several layers are read at once

    def layer(self, layer: int, kind: Kind, job: Job) -> Sketch:
        context, device = self._context, self._device
        if isinstance(context, SavedContext):
            with self._completing:
                self._saved = self._saved or self._complete(context, job)
        if found := self._made() if self._made else self._saved:
            unmaps, segments = found
            pieces = (tuple(each[f"{kind}.{part}"][layer] for part in _PARTS) for each in segments)
            return self._joined(pieces, unmaps[kind][layer])
        unmap = forward = value_map(context.shape.kv_heads, context.shape.dim, device)
        if kind == "keys":
            queries = by_group(context.queries(layer).to(device), context.shape.kv_heads)
            forward, unmap = fit_key_maps(next(context.spans(layer)).keys.to(device), queries)
        spans = _in_whole_blocks(getattr(span, kind).to(device) for span in context.spans(layer))
        return self._joined((sketch_rows(rows, forward) for rows in spans), unmap)

    def _joined(self, pieces: Iterable[tuple[Tensor, ...]], unmap: Tensor) -> Sketch:
        (kv_heads, dim, width), length, start = unmap.shape, self._context.length, 0
        codes = unmap.new_empty(kv_heads, length, width // 2, dtype=torch.uint8)
        whole = codes, unmap.new_empty(kv_heads, length), unmap.new_empty(kv_heads, -(-length // BLOCK_ROWS), dim)
        for piece in pieces:
            for target, source, rows in zip(whole, piece, _PARTS.values(), strict=True):
                target[:, start // rows :][:, : source.shape[1]].copy_(source)
            start += piece[0].shape[1]
        return Sketch(*whole, unmap)

    def _complete(self, context: SavedContext, job: Job) -> AllSketches:
        layers, names = range(len(context.shape.layers)), [segment.name for segment in context.manifest.segments]
        rows = [list(each) for each in zip(*map(context.spans, layers), strict=True)]
        saved, unsaved = Sketcher.saved_in(context.folder, self._device), dict[str, SegmentSketch]()
        queries = (context.queries(layer).to(self._device) for layer in layers)
        sketcher = saved or Sketcher.fit(context.folder, rows[0], queries, context.length)
        for index, name in enumerate(names):
            if sketcher.has(name):
                continue
            job.progress("sketch", "Sketching the keys and values", index, len(names), "segments")
            unsaved[name] = sketcher.sketch(rows[index])
            try:
                if len(unsaved) == 1:
                    if not saved:
                        sketcher.save_maps()
                    saved = sketcher
                    sketcher.save(name, unsaved[name])
                    del unsaved[name]
            except KvtuiError as error:  # a read-only cache is still a cache
                job.notice(f"{error} The sketches stay in RAM, and are made again at the next start.", warning=True)
        files = iter(map_checked([sketcher.path(name) for name in names if name not in unsaved], job))
        return sketcher.unmaps, [unsaved.get(name) or next(files) for name in names]

    def _whole_layer_path(self, layer: int) -> Path:
        return self._context.folder / _WHOLE_LAYERS / f"layer{self._context.shape.layers[layer]:02d}.safetensors"

    @property
    def has_whole_layers(self) -> bool:
        """Older caches have a sketch of each whole layer's keys, with no means: it ranks them, but gives no scores."""
        paths = map(self._whole_layer_path, range(len(self._context.shape.layers)))
        return self._context.saved and all(map(Path.exists, paths))

    def whole_layer(self, layer: int) -> Sketch:
        context, shape, path = self._context, self._context.shape, self._whole_layer_path(layer)
        header, parts = read_file(path, _LayerHeader)
        if (header.fingerprint, header.layer) != (context.fingerprint, shape.layers[layer]):
            raise Damaged(path, "it belongs to another cache or layer")
        means = torch.zeros(shape.kv_heads, -(-context.length // BLOCK_ROWS), shape.dim)
        return Sketch(parts["codes"], parts["scales"], means, parts["query_map"]).to(self._device)


def _in_whole_blocks(spans: Iterable[Tensor]) -> Iterator[Tensor]:
    """The same rows [kv_heads, rows, dim], cut so that only the last piece ends inside a block."""
    rest = None
    for span in spans:
        rows = span if rest is None else torch.cat([rest, span], 1)
        whole = rows.shape[1] - rows.shape[1] % BLOCK_ROWS
        yield rows[:, :whole]
        rest = rows[:, whole:] if whole < rows.shape[1] else None
    if rest is not None:
        yield rest
