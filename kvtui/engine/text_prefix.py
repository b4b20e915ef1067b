"""What a text's prefix adds to a prompt's: segments that it pins, with calibration queries and sketches as it goes."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.backend import HOST
from kvtui.backends.kv import KV
from kvtui.backends.memory import CannotPin, pinned_briefly
from kvtui.engine.layer_caches import State
from kvtui.engine.prefill import QUERY_REACH, prefill_work
from kvtui.engine.prefix import QUERY_EVERY, Prefix
from kvtui.job import Job
from kvtui.kv.blocks import Block
from kvtui.kv.context import QUERY_MOVE, REUSED, SavedContext, map_segments
from kvtui.kv.manifest import SEGMENT_TOKENS, segment_path, state_path
from kvtui.kv.reuse import PrefixHit, Text, hit_in
from kvtui.kv.sketches import SegmentSketch, Sketcher
from kvtui.kv.store import BlockStore
from kvtui.kv.tensors import map_tensors, mapped_empty, save_tensors
from kvtui.model.loading.loader import Model
from kvtui.retrieval.streaming.stream import PAGEABLE_COST
from kvtui.retrieval.streaming.streamer import Split
from kvtui.units import format_bytes

CALIBRATION_POSITIONS = 2048
KEEP_STATE_EVERY = 8  # segments


class TextPrefix(Prefix):
    """Fills the folder of `own`, which has the segments that are saved. `names` hash the tokens up to each one's end.

    Making one looks for a longer prefix in other caches, and writes nothing.
    """

    def __init__(
        self,
        model: Model,
        store: BlockStore,
        tokens: np.ndarray,
        names: list[str],
        own: PrefixHit,
        arena: tuple[int, Split],
        job: Job,
    ) -> None:
        super().__init__(model, store, None, tokens)
        self._folder, self._names, self.hit, self._job = own.folder, names, own, job
        (self._chunk, self._split), self._can_pin = arena, model.backend.has_own_memory
        total, embeddings = model.config.parameters
        self._sizes = total - embeddings, len(model.shape.layers) * model.shape.heads * model.shape.dim
        self._queries: list[Tensor] = []  # of the segment that is being filled: [layers, heads, samples, dim]
        self._chunk_queries: list[Tensor] = []  # for each layer
        self._map_queries: list[Tensor] = []  # for each chunk and layer, until the maps are fitted
        self._sketcher = Sketcher.saved_in(own.folder, model.device)
        self.look_up(job, beyond=own.tokens)
        if self.text:
            self.hit = hit_in(Text(self.text.folder, self.text.manifest), self.length, len(tokens))
            self._queries = [] if self.hit.calibration else [self._carried_queries(self.text)]
        elif own.tokens:
            self.length, self.blocks = own.tokens, map_segments(own.folder, own.kept, {}, job)
            self.state = map_tensors(state_path(own.folder, names[(own.tokens - 1) // SEGMENT_TOKENS]))

    def _carried_queries(self, other: SavedContext) -> Tensor:
        """Another cache's calibration queries, thinned to the prefix's share and moved to this text's end.

        A much longer cache has too few in the prefix, so later ones fill the count.
        """
        model, count = self.model, self._samples(self.length)
        layers, shift = [], torch.full([count], len(self.tokens) - other.length)
        for layer in range(len(model.shape.layers)):
            queries = other.queries(layer)
            inside = min(queries.shape[1], max(count, queries.shape[1] * self.length // other.length))
            chosen = queries[:, torch.linspace(0, inside - 1, count).round().long()]
            layers.append(model.rotary.move(layer, chosen.to(model.device), shift))
        return torch.stack(layers).to("cpu", model.dtype)

    def split(self, first: int) -> Split:
        return self._split

    def extend(self, compute: Callable[[int], None]) -> Iterator[None]:
        hit, at_once, saving = self.hit, self.model.backend.copies_at_once, deque[Future[Block | None]]()
        self._announce()
        self._pin_kept()
        start, older = hit.kept_tokens, list[SegmentSketch]()
        if hit.manifest and (found := Sketcher.inherited(hit, self._folder, len(self.tokens), self.model.device)):
            self._sketcher, older = found
        with ThreadPoolExecutor(at_once, "kvtui-save") as writer:
            for segment in hit.layout(self._names, len(self.tokens))[len(hit.kept) :]:
                block = self._begin_block(segment.name, start, stop := start + segment.tokens)
                self._choose_queries(start)
                while self.length < stop:
                    compute(min(self.length + self._chunk, stop))
                self._report(self.length)
                self._add_queries(block, is_first=start == hit.kept_tokens)
                sketch, older = self._sketch(block, older), []
                if len(saving) == at_once:
                    self._settle(saving.popleft())
                state = {name: self._to_ram(each) for name, each in self.state.items()}
                saving.append(writer.submit(self._save, block, start, sketch, state, saving[-1] if saving else None))
                start = stop
                yield
            while saving:
                self._settle(saving.popleft())

    def _announce(self) -> None:
        job, hit, split, model = self._job, self.hit, self._split, self.model
        if hit.manifest:
            job.notice(f"Reusing the first {hit.tokens:,} tokens, which are as in {hit.folder}.")
        elif hit.tokens:
            job.notice(f"Resuming the prefill after its {hit.tokens:,} saved tokens.")
        if split.slots:
            ring = f"{split.resident:,} tokens stay in it, and the rest are paged through"
            job.notice(f"The cache does not fit the prefill's arena: {ring}. The result is still exact.")
        if library := model.backend.prefill_attention(model.dtype, model.shape.dim):
            job.notice(f"The prefill's attention runs on {library}.")

    def _pin_kept(self) -> None:
        """Copy the saved segments that later chunks will stream into pinned RAM."""
        end = 0
        for block in self.blocks.all[: len(self.hit.kept)]:
            if self._is_pinned(end := end + block.tokens):
                self._job.progress("prefill", "Reading the saved segments")
                block.stored = self._new_rows(block, block.tokens, end)

    def _choose_queries(self, start: int) -> None:
        """The positions of a new segment's calibration queries."""
        count, random = self.blocks.tokens - self.length, torch.Generator().manual_seed(start // SEGMENT_TOKENS)
        samples = 0 if self.hit.calibration else self._samples(count)
        self._sampled = self.length + torch.randperm(count, generator=random)[:samples].sort().values
        self._distances = len(self.tokens) + torch.randint(QUERY_REACH, [samples], generator=random) - self._sampled

    def observe(self, layer: int, query: Tensor) -> None:
        model, first, count = self.model, self.length, query.shape[1]
        self._report(first + count * layer // len(model.shape.layers))
        if layer == 0:
            inside = (self._sampled >= first) & (self._sampled < first + count)
            self._chosen = (self._sampled[inside] - first).to(model.device), self._distances[inside].to(model.device)
        self._chunk_queries.append(model.rotary.move(layer, query[:, self._chosen[0]], self._chosen[1]))
        if self._sketcher is None and not self.hit.calibration:
            some = torch.arange(0, count, QUERY_EVERY, device=model.device)  # a long text has too few of the others
            further = len(self.tokens) - first - some + some % QUERY_REACH
            self._map_queries.append(model.rotary.move(layer, query[:, some], further))

    def add(self, rows: list[KV]) -> None:
        super().add(rows)
        self._queries.append(torch.stack(self._chunk_queries).to("cpu", self.model.dtype))
        self._chunk_queries = []

    def _add_queries(self, block: Block, is_first: bool) -> None:
        model, hit, tensors = self.model, self.hit, block.stored.tensors
        tensors["queries"], self._queries = torch.cat(self._queries, dim=2), []
        if hit.calibration and self.length == len(self.tokens):
            # RoPE is linear, so moving the identity gives a matrix that moves any query without the model.
            unit = torch.eye(model.shape.dim, device=model.device)[None]
            shift = torch.full([model.shape.dim], self.length - hit.calibration.tokens)
            moves = [model.rotary.move(layer, unit, shift) for layer in range(len(block))]
            tensors[QUERY_MOVE] = torch.cat(moves).cpu()
        elif hit.manifest and not hit.calibration and is_first:
            tensors[REUSED] = torch.tensor([hit.tokens])

    def _sketch(self, block: Block, older: list[SegmentSketch]) -> SegmentSketch | None:
        """None where there are no maps, and no queries here to fit them. Opening the cache then sketches it."""
        if self._sketcher is None and not self.hit.calibration:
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

    def _allocate(self, size: tuple[int, ...], end: int) -> Tensor:
        """Pinned where later chunks will stream it, and in a file where RAM is what the arena bounds."""
        model = self.model
        if self._is_pinned(end):
            try:
                if 2 * math.prod(size) * model.dtype.itemsize > HOST.spare_bytes():
                    raise CannotPin(f"Only {format_bytes(HOST.free_bytes())} of RAM is left.")
                return model.backend.empty_in_ram(size, model.dtype)
            except CannotPin as error:
                self._stop_pinning(error)
        in_file = self._split.slots and not model.backend.has_own_memory
        return mapped_empty(size, model.dtype, self._folder) if in_file else self._staged(size, model.dtype)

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
        if self.hit.manifest and start == self.hit.kept_tokens:
            self.hit.link_into(folder, names)
        save_tensors(state_path(folder, names[index]), state)
        if state and index % KEEP_STATE_EVERY and index < len(names) - 1:  # a longer text starts from that one
            state_path(folder, names[index - 1]).unlink(missing_ok=True)
        return None if self._is_pinned(start + block.tokens) else block

    def _settle(self, saving: Future[Block | None]) -> None:
        """Wait for a segment to be saved. Unless it is pinned, later chunks then read its file, which frees its RAM."""
        if (block := saving.result()) is not None:
            block.stored.tensors = map_tensors(segment_path(self._folder, block.name), check=())
