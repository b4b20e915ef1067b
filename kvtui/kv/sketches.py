"""The sketches of a context's keys and values. A saved cache has one file of both for each segment.

The keys' maps are fitted on the first segment, so a segment can be sketched as soon as it is prefilled, and a text that
grows or is edited keeps the files of its prefix.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from kvtui.backends.partial import by_group
from kvtui.backends.sketch import BLOCK_ROWS, Sketch, fit_key_maps, sketch_rows, sketch_width, value_map
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.blocks import Block, whole_blocks
from kvtui.kv.context import Context, SavedContext, map_checked
from kvtui.kv.faults import Damaged
from kvtui.kv.manifest import FORMAT_VERSION, SEGMENT_TOKENS, Segment, Shape, Versioned, first_segments
from kvtui.kv.reuse import PrefixHit, link_file
from kvtui.kv.tensors import read_file, read_header, save_tensors

Kind = Literal["keys", "values"]
SegmentSketch = dict[str, Tensor]  # "keys.codes" and so on, each [layers, kv_heads, ...]
AllSketches = tuple["Sketcher", list[SegmentSketch]]  # of a whole context, in order
_PARTS = {"codes": 1, "scales": 1, "means": BLOCK_ROWS}  # with the rows that one entry stands for
_FOLDER = "sketches"


class _MapsHeader(Versioned, frozen=True):
    context_tokens: int  # the calibration queries stood there


class _SegmentHeader(Versioned, frozen=True):
    segment: str
    maps: str  # their hash


def sketch_bytes(shape: Shape, length: int) -> int:
    """Of the keys' sketch. The values' is as large."""
    per_head = length * (sketch_width(shape.dim) // 2 + 4) + -(-length // BLOCK_ROWS) * 4 * shape.dim
    return len(shape.layers) * shape.kv_heads * per_head


def sketch_between(pieces: Iterable[SegmentSketch], start: int, stop: int) -> list[SegmentSketch]:
    """Views of the rows at these positions, from consecutive sketches. Both positions are where a block can begin."""
    found, first = [], 0
    for piece in pieces:
        rows = piece["keys.codes"].shape[2]
        if (low := max(start - first, 0)) < (high := min(stop - first, rows)):
            found.append(_cut(piece, low, high))
        first += rows
    return found


def _cut(sketch: SegmentSketch, start: int, stop: int) -> SegmentSketch:
    rows = {name: _PARTS[name.partition(".")[2]] for name in sketch}
    return {name: each[:, :, start // rows[name] : -(-stop // rows[name])] for name, each in sketch.items()}


class Sketcher:
    """Sketches the blocks of any context, and keeps a text's sketches in its folder.

    `maps` has the keys' `forward` and `unmap`, and the values' `rotation`, each [layers, kv_heads, dim, width].
    """

    def __init__(self, folder: Path, maps: dict[str, Tensor], context_tokens: int) -> None:
        self._folder, self.maps, self._tokens = folder, maps, context_tokens
        used = torch.stack([maps["forward"], maps["rotation"]]).cpu().numpy()
        self.hash = hashlib.sha256(used.tobytes()).hexdigest()[:16]
        self.unmaps = {"keys": maps["unmap"], "values": maps["rotation"]}

    @classmethod
    def fit(cls, folder: Path, first: Block, queries: Iterable[Tensor], context_tokens: int) -> "Sketcher":
        """From each layer's first segment, and its queries [heads, samples, dim] on the device."""
        maps = (
            fit_key_maps((keys := first[layer].keys).to(samples.device), by_group(samples, len(keys)))
            for layer, samples in enumerate(queries)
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
    ) -> "tuple[Sketcher, list[SegmentSketch]] | None":
        """A cached prefix's maps and files, linked into `folder`, and the sketches of the rows that are copied.

        None if there are none to use.
        """
        assert hit.manifest is not None
        with suppress(KvtuiError, OSError):  # its damage is reported to whoever opens it
            if (theirs := cls.saved_in(hit.folder, device)) and (theirs.suits(length) or hit.calibration):
                ours, whole = cls(folder, theirs.maps, theirs._tokens), whole_blocks(hit.tokens)
                had = list(takewhile(lambda each: theirs.has(each.name), first_segments(hit.manifest.segments, whole)))
                pieces = theirs.read(had, Job())
                ours.path("maps").unlink(missing_ok=True)
                for name in ("maps", *(segment.name for segment in had[: len(hit.kept)])):
                    link_file(theirs.path(name), ours.path(name))
                return ours, sketch_between(pieces, hit.kept_tokens, whole)
        return None

    def suits(self, length: int) -> bool:
        """The maps are fitted anew once the length has doubled."""
        return length <= 2 * self._tokens

    def read(self, segments: list[Segment], job: Job) -> list[SegmentSketch]:
        files = map_checked([self.path(segment.name) for segment in segments], job)
        return [_cut(file, 0, segment.tokens) for segment, file in zip(segments, files, strict=True)]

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
        self, block: Block, older: Sequence[SegmentSketch] = (), to_ram: Callable[[Tensor], Tensor] = Tensor.cpu
    ) -> SegmentSketch:
        """In RAM. `older` has the sketches of its first rows already."""
        start, device = sum(piece["keys.codes"].shape[2] for piece in older), self.maps["forward"].device
        found = SegmentSketch()
        for kind, maps in (("keys", self.maps["forward"]), ("values", self.maps["rotation"])):
            each = [
                sketch_rows(getattr(block[layer], kind)[:, start:].to(device), forward)
                for layer, forward in enumerate(maps)
            ]
            for part, tensors in zip(_PARTS, zip(*each, strict=True), strict=True):
                name, new = f"{kind}.{part}", to_ram(torch.stack(tensors))
                found[name] = torch.cat([*(piece[name] for piece in older), new], 2) if older else new
        return found

    def save(self, segment: str, sketch: SegmentSketch) -> None:
        save_tensors(self.path(segment), sketch, _SegmentHeader(FORMAT_VERSION, segment, self.hash))


class ContextSketches:
    """Gives each layer's sketches on the device. What a saved cache lacks is built and saved first."""

    def __init__(self, context: Context, device: torch.device, made: Callable[[], AllSketches] | None = None) -> None:
        """`made` gives them for a context that keeps its own."""
        self._context, self._device, self._made = context, device, made
        self._completing = threading.Lock()  # several layers are read at once

    def stored(self, job: Job) -> AllSketches | None:
        """None for a context that is not made of blocks."""
        if not isinstance(context := self._context, SavedContext):
            return self._made() if self._made else None
        with self._completing:
            if self._device not in context.sketches:
                context.sketches[self._device] = self._complete(context, job)
        return context.sketches[self._device]

    def layer(self, layer: int, kind: Kind, job: Job) -> Sketch:
        context, device = self._context, self._device
        if found := self.stored(job):
            sketcher, segments = found
            pieces = (tuple(each[f"{kind}.{part}"][layer] for part in _PARTS) for each in segments)
            return self._joined(pieces, sketcher.unmaps[kind][layer])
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
        layers, segments, blocks = range(len(context.shape.layers)), context.manifest.segments, context.blocks
        saved, unsaved = Sketcher.saved_in(context.folder, self._device), dict[str, SegmentSketch]()
        queries = (context.queries(layer).to(self._device) for layer in layers)
        sketcher = saved or Sketcher.fit(
            context.folder, blocks.rows(0, min(SEGMENT_TOKENS, context.length)), queries, context.length
        )
        for index, block in enumerate(blocks.all):
            if sketcher.has(name := block.name):
                continue
            job.progress("sketch", "Sketching the keys and values", index, len(segments), "segments")
            unsaved[name] = sketcher.sketch(block)
            try:
                if len(unsaved) == 1:
                    if not saved:
                        sketcher.save_maps()
                    saved = sketcher
                    sketcher.save(name, unsaved[name])
                    del unsaved[name]
            except KvtuiError as error:  # a read-only cache is still a cache
                job.notice(f"{error} The sketches stay in RAM, and are made again at the next start.", warning=True)
        files = iter(sketcher.read([segment for segment in segments if segment.name not in unsaved], job))
        return sketcher, [unsaved.get(segment.name) or next(files) for segment in segments]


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
