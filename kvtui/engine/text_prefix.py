"""The prefix of a text: its blocks are large files in the cache's folder, sketched and saved as the prefill goes."""

import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.backend import HOST
from kvtui.backends.kv import KV
from kvtui.backends.memory import CannotPin, pinned_briefly
from kvtui.engine.layer_caches import State
from kvtui.engine.prefill import QUERY_REACH, Prefix, prefill_work
from kvtui.job import Job
from kvtui.kv.blocks import Block, Stored
from kvtui.kv.context import QUERY_MOVE, REUSED, calibration_queries, map_segments
from kvtui.kv.manifest import SEGMENT_TOKENS, Segment, segment_path, state_path
from kvtui.kv.reuse import PrefixHit
from kvtui.kv.sketches import SegmentSketch, Sketcher
from kvtui.kv.tensors import map_tensors, mapped_empty, save_tensors
from kvtui.model.loading.loader import Model
from kvtui.retrieval.streaming.stream import PAGEABLE_COST
from kvtui.retrieval.streaming.streamer import Split
from kvtui.units import format_bytes

CALIBRATION_POSITIONS = 2048
KEEP_STATE_EVERY = 8  # segments
_MAP_QUERIES = 512  # from the first segment, of which a long text's calibration queries have too few


class TextPrefix(Prefix):
    """Fills `folder` with the text's segments after `hit`. `names` hash the tokens up to each segment's end.

    Making one writes nothing, and raises `Damaged` if what it would carry on from is.
    """

    def __init__(
        self,
        model: Model,
        tokens: np.ndarray,
        folder: Path,
        names: list[str],
        hit: PrefixHit,
        arena: tuple[int, Split],
        job: Job,
    ) -> None:
        super().__init__(model, tokens)
        self._folder, self._names, self._hit, self._job = folder, names, hit, job
        (self._chunk, self._split), self._can_pin = arena, model.backend.has_own_memory
        total, embeddings = model.config.parameters
        self._sizes = total - embeddings, len(model.shape.layers) * model.shape.heads * model.shape.dim
        self._found = map_segments(hit.folder, hit.manifest.segments if hit.manifest else hit.kept, job, hit.tokens)
        self.length, self.state = hit.tokens, map_tensors(hit.state) if hit.state else {}
        self._queries = self._carried_queries()  # of the segment that is being filled: [layers, heads, samples, dim]
        self._chunk_queries: list[Tensor] = []  # for each layer
        self._map_queries: list[Tensor] = []  # for each chunk and layer, until the maps are fitted
        self._sketcher = Sketcher.saved_in(folder, model.device)

    def _carried_queries(self) -> list[Tensor]:
        """Another cache's calibration queries, thinned to the prefix's share and moved to this text's end.

        A much longer cache has too few in the prefix, so later ones fill the count.
        """
        model, hit, count = self.model, self._hit, self._samples(self._hit.tokens)
        if hit.manifest is None:
            return []
        files = [
            map_tensors(segment_path(hit.folder, name), ["queries", QUERY_MOVE]) for name in hit.manifest.query_files
        ]
        if hit.calibration:  # they stay in their files
            return []
        layers, shift = [], torch.full([count], len(self.tokens) - hit.manifest.tokens)
        for layer in range(len(model.shape.layers)):
            queries = calibration_queries(files, layer)
            inside = min(queries.shape[1], max(count, queries.shape[1] * hit.tokens // hit.manifest.tokens))
            chosen = queries[:, torch.linspace(0, inside - 1, count).round().long()]
            layers.append(model.rotary.move(layer, chosen.to(model.device), shift))
        return [torch.stack(layers).to("cpu", model.dtype)]

    def split(self, first: int) -> Split:
        return self._split

    def chunk_ends(self) -> Generator[int, None, None]:
        hit, at_once, saving = self._hit, self.model.backend.copies_at_once, deque[Future[Block | None]]()
        self._announce()
        for block in self._found.head(hit.kept_tokens).all:
            self._add_kept(block)
        older: list[SegmentSketch] = []
        if hit.manifest and (found := Sketcher.inherited(hit, self._folder, len(self.tokens), self.model.device)):
            self._sketcher, older = found
        with ThreadPoolExecutor(at_once, "kvtui-save") as writer:
            for segment in hit.layout(self._names, len(self.tokens))[len(hit.kept) :]:
                start, block = self.blocks.tokens, self._begin_segment(segment)
                while self.length < self.blocks.tokens:
                    yield min(self.length + self._chunk, self.blocks.tokens)
                self._report(self.length)
                self._add_queries(block, is_first=start == hit.kept_tokens)
                sketch, older = self._sketch(block, older), []
                if len(saving) == at_once:
                    self._settle(saving.popleft())
                state = {name: self._to_ram(each) for name, each in self.state.items()}
                saving.append(writer.submit(self._save, block, start, sketch, state, saving[-1] if saving else None))
            while saving:
                self._settle(saving.popleft())

    def _announce(self) -> None:
        job, hit, split, model = self._job, self._hit, self._split, self.model
        if hit.manifest:
            job.notice(f"Reusing the first {hit.tokens:,} tokens, which are as in {hit.folder}.")
        elif hit.tokens:
            job.notice(f"Resuming the prefill after its {hit.tokens:,} saved tokens.")
        if split.slots:
            ring = f"{split.resident:,} tokens stay in it, and the rest are paged through"
            job.notice(f"The cache does not fit the prefill's arena: {ring}. The result is still exact.")
        if library := model.backend.prefill_attention(model.dtype, model.shape.dim):
            job.notice(f"The prefill's attention runs on {library}.")

    def _add_kept(self, block: Block) -> None:
        if self._is_pinned(self.blocks.tokens + block.tokens):
            self._job.progress("prefill", "Reading the saved segments")
            block = self._filled(self._new_block(block.name, block.tokens), block)
        self.blocks.append(block)

    def _begin_segment(self, segment: Segment) -> Block:
        """Add its block, with the rows that another cache has, and choose the positions of its calibration queries."""
        start, block = self.blocks.tokens, self._new_block(segment.name, segment.tokens)
        if start < self.length:
            self._filled(block, self._found.rows(start, self.length))
        self.blocks.append(block)
        count, random = self.blocks.tokens - self.length, torch.Generator().manual_seed(start // SEGMENT_TOKENS)
        samples = 0 if self._hit.calibration else self._samples(count)
        self._sampled = self.length + torch.randperm(count, generator=random)[:samples].sort().values
        self._distances = len(self.tokens) + torch.randint(QUERY_REACH, [samples], generator=random) - self._sampled
        return block

    @staticmethod
    def _filled(block: Block, source: Block) -> Block:
        for kind in KV._fields:
            block.stored.tensors[kind][:, :, : source.tokens] = source.stored.tensors[kind][:, :, : source.tokens]
        return block

    def observe(self, layer: int, query: Tensor) -> None:
        model, first, count = self.model, self.length, query.shape[1]
        self._report(first + count * layer // len(model.shape.layers))
        if layer == 0:
            inside = (self._sampled >= first) & (self._sampled < first + count)
            self._chosen = (self._sampled[inside] - first).to(model.device), self._distances[inside].to(model.device)
        self._chunk_queries.append(model.rotary.move(layer, query[:, self._chosen[0]], self._chosen[1]))
        if self._sketcher is None and not self._hit.calibration:
            some = torch.arange(0, count, SEGMENT_TOKENS // _MAP_QUERIES, device=model.device)
            further = len(self.tokens) - first - some + some % QUERY_REACH
            self._map_queries.append(model.rotary.move(layer, query[:, some], further))

    def add(self, rows: list[KV]) -> None:
        start, self.length = self.length, self.length + rows[0].tokens
        for layer, new in enumerate(rows):
            next(self.blocks.spans(layer, start, self.length)).copy_(new)
        self._queries.append(torch.stack(self._chunk_queries).to("cpu", self.model.dtype))
        self._chunk_queries = []

    def _add_queries(self, block: Block, is_first: bool) -> None:
        model, hit, tensors = self.model, self._hit, block.stored.tensors
        tensors["queries"], self._queries = torch.cat(self._queries, dim=2), []
        if hit.calibration and self.length == len(self.tokens):
            # RoPE is linear, so moving the identity gives a matrix that moves any query without the model.
            unit = torch.eye(model.shape.dim, device=model.device)[None]
            shift = torch.full([model.shape.dim], self.length - hit.calibration.tokens)
            tensors[QUERY_MOVE] = torch.cat(
                [model.rotary.move(layer, unit, shift) for layer in range(len(block))]
            ).cpu()
        elif hit.manifest and not hit.calibration and is_first:
            tensors[REUSED] = torch.tensor([hit.tokens])

    def _sketch(self, block: Block, older: list[SegmentSketch]) -> SegmentSketch | None:
        """None where there are no maps, and no queries here to fit them. Opening the cache then sketches it."""
        if self._sketcher is None and not self._hit.calibration:
            device, layers, sampled = self.model.device, len(block), block.stored.tensors["queries"]
            queries = (torch.cat([sampled[at].to(device), *self._map_queries[at::layers]], 1) for at in range(layers))
            first = self.blocks.rows(0, min(SEGMENT_TOKENS, self.length))
            self._sketcher, self._map_queries = Sketcher.fit(self._folder, first, queries, len(self.tokens)), []
            self._sketcher.save_maps()
        return self._sketcher.sketch(block, older, self._to_ram) if self._sketcher else None

    def _samples(self, tokens: int) -> int:
        return math.ceil(min(1, CALIBRATION_POSITIONS / len(self.tokens)) * tokens)

    def _report(self, done: int) -> None:
        share = prefill_work(done, *self._sizes) / prefill_work(len(self.tokens), *self._sizes)
        self._job.progress("prefill", "Prefilling", done, len(self.tokens), "tokens", share)

    def _is_pinned(self, end: int) -> bool:
        """Whether later chunks stream the block that ends here to the device."""
        return self._can_pin and end > self._split.resident

    def _new_block(self, name: str, tokens: int) -> Block:
        """The next one: pinned where later chunks will stream it, and in a file where RAM is what the arena bounds."""
        model, shape, rows = self.model, self.model.shape, None
        size = (2, len(shape.layers), shape.kv_heads, tokens, shape.dim)
        if self._is_pinned(self.blocks.tokens + tokens):
            try:
                if 2 * math.prod(size) * model.dtype.itemsize > HOST.spare_bytes():
                    raise CannotPin(f"Only {format_bytes(HOST.free_bytes())} of RAM is left.")
                rows = model.backend.empty_in_ram(size, model.dtype)
            except CannotPin as error:
                self._stop_pinning(error)
        if rows is None:
            in_file = self._split.slots and not model.backend.has_own_memory
            rows = mapped_empty(size, model.dtype, self._folder) if in_file else self._staged(size, model.dtype)
        return Block(name, tokens, Stored({"keys": rows[0], "values": rows[1]}))

    def _staged(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """RAM for what is on its way to a file."""
        if self._can_pin:
            try:
                return pinned_briefly(size, dtype)
            except CannotPin as error:
                self._stop_pinning(error)
        return torch.empty(size, dtype=dtype)

    def _to_ram(self, tensor: Tensor) -> Tensor:
        return self._staged(tensor.shape, tensor.dtype).copy_(tensor) if self._can_pin else tensor.cpu()

    def _stop_pinning(self, error: CannotPin) -> None:
        self._can_pin = False
        cost = f"reads the rest from the disk. {PAGEABLE_COST}" if self._split.slots else "goes on, more slowly."
        self._job.notice(f"{error} The prefill {cost}", warning=True)

    def _save(
        self, block: Block, start: int, sketch: SegmentSketch | None, state: State, before: Future[Block | None] | None
    ) -> Block | None:
        """On a writer's thread. Gives the block, unless it is to stay pinned."""
        # The state comes last, as a prefill resumes only after one. By then the prefix has its links and its queries.
        folder, names, index = self._folder, self._names, start // SEGMENT_TOKENS
        save_tensors(segment_path(folder, block.name), block.stored.tensors)
        if self._sketcher and sketch:
            self._sketcher.save(block.name, sketch)
        if before:
            before.result()
        if self._hit.manifest and start == self._hit.kept_tokens:
            self._hit.link_into(folder, names)
        save_tensors(state_path(folder, names[index]), state)
        if state and index % KEEP_STATE_EVERY and index < len(names) - 1:  # a longer text starts from that one
            state_path(folder, names[index - 1]).unlink(missing_ok=True)
        return None if self._is_pinned(start + block.tokens) else block

    def _settle(self, saving: Future[Block | None]) -> None:
        """Wait for a segment to be saved. Unless it is pinned, later chunks then read its file, which frees its RAM."""
        if (block := saving.result()) is not None:
            block.stored.tensors = map_tensors(segment_path(self._folder, block.name), check=())
