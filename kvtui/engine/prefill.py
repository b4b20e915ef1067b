"""Reading the text once: in chunks, exactly, within an arena, and sketched and saved a segment at a time."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from kvtui.backends.backend import HOST
from kvtui.backends.cards import has_bfloat16
from kvtui.backends.kv import KV
from kvtui.backends.memory import CannotPin, pinned_briefly
from kvtui.backends.partial import Partial
from kvtui.engine.layer_caches import State
from kvtui.engine.runner import ModelRunner
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.context import REUSED, map_checked, resumable_segments, segment_rows
from kvtui.kv.manifest import SEGMENT_TOKENS, segment_path, state_path
from kvtui.kv.reuse import PrefixHit
from kvtui.kv.sketches import SegmentSketch, Sketcher
from kvtui.kv.tensors import map_tensors, mapped_empty, save_tensors
from kvtui.model.loading.loader import Model
from kvtui.retrieval.streaming.stream import PAGEABLE_COST
from kvtui.retrieval.streaming.streamer import KVStreamer, Split, split_arena
from kvtui.units import format_bytes

CALIBRATION_POSITIONS = 2048
_MIN_CHUNK_TOKENS = 256
QUERY_REACH = 256  # calibration queries stand up to this far past the context, as questions and answers will
_MAP_QUERIES = 512  # from the first segment, of which a long text's calibration queries have too few
_KEEP_STATE_EVERY = 8  # segments


def prefill_work(tokens: int, parameters: int, attention_width: int) -> float:
    """Floating-point operations. `attention_width` is layers x heads x dim."""
    return 2.0 * tokens * (parameters + attention_width * tokens)


def plan_prefill(model: Model, length: int, arena: int) -> tuple[int, Split]:
    """The size of a chunk, whose own K and V count against the arena, and the split of the rest."""
    layers = len(model.shape.layers)
    row_bytes = 2 * model.shape.kv_heads * model.shape.dim * model.dtype.itemsize
    chunk = model.backend.prefill_chunk
    while chunk > _MIN_CHUNK_TOKENS and 4 * chunk * layers * row_bytes > arena:
        chunk //= 2
    return chunk, split_arena(arena, chunk * layers * row_bytes, length, layers, row_bytes, model.backend)


def require_finite(logits: Tensor, model: Model, tokens: int) -> None:
    if not logits.isfinite().all():
        raise KvtuiError(
            f"The model overflowed in {model.identity.dtype} before token {tokens:,}, so its cache would be useless. "
            f"Use --dtype {'bfloat16 or ' * has_bfloat16(model.device)}float32."
        )


class Prefill:
    """Fills `folder` with the segments `names`. It carries on after a cached prefix, or else after those saved there.

    Making one writes nothing, and raises `Damaged` if what it would carry on from is.
    """

    def __init__(
        self, runner: ModelRunner, ids: Tensor, folder: Path, names: list[str], job: Job, hit: PrefixHit | None = None
    ) -> None:
        model = runner.model
        self._model, self._ids, self._folder, self._names, self._job, self._hit = model, ids, folder, names, job, hit
        self._runner, self._can_pin = runner, model.backend.has_own_memory
        self._source: list[list[KV]] = []  # [segment][layer]: what later chunks attend to
        self._streamer: KVStreamer | None = None
        total, embeddings = model.config.parameters
        self._sizes = total - embeddings, len(model.shape.layers) * model.shape.heads * model.shape.dim
        if hit:  # its last segment may end after the prefix, so that one is copied and finished
            paths, state = [segment_path(hit.folder, name) for name in hit.names], hit.state
            self._first, start = len(paths) - 1, hit.tokens
        else:
            self._first = resumable_segments(folder, names)
            paths, start = [segment_path(folder, name) for name in names[: self._first]], self._first * SEGMENT_TOKENS
            state = state_path(folder, names[self._first - 1])
        self._saved = map_checked(paths, job)
        self._carried = hit.queries(self._samples(hit.tokens)) if hit else None
        self._sequence = runner.new_sequence(start, map_tensors(state) if paths else None)
        self._sketcher = Sketcher.saved_in(folder, model.device)
        self._map_queries: list[Tensor] = []  # for each chunk and layer, until the maps are fitted

    def run(self, chunk: int, split: Split) -> int:
        """Returns how many tokens it computed."""
        self._chunk, self._split, sequence = chunk, split, self._sequence
        start, saving = sequence.start, deque[Future[int]]()
        if self._hit:
            self._job.notice(f"Reusing the first {start:,} tokens, which are as in {self._hit.folder}.")
        elif start:
            self._job.notice(f"Resuming the prefill after its {start:,} saved tokens.")
        if split.slots:
            ring = f"{split.resident:,} tokens stay in it, and the rest are paged through"
            self._job.notice(f"The cache does not fit the prefill's arena: {ring}. The result is still exact.")
        backend = self._model.backend
        if library := backend.prefill_attention(self._model.dtype, self._model.shape.dim):
            self._job.notice(f"The prefill's attention runs on {library}.")
        self._runner.reserve(sequence, chunk)
        self._source += [segment_rows(self._reopen(index)) for index in range(self._first)]
        older = None
        if self._hit and (found := Sketcher.inherited(self._hit, self._folder, len(self._ids), self._model.device)):
            self._sketcher, older = found
        with ThreadPoolExecutor(backend.copies_at_once, "kvtui-save") as writer:
            for index in range(self._first, len(self._names)):
                segment = self._new_segment(index)
                self._source.append(segment_rows(segment))
                queries = self._copy_prefix(segment) if self._hit and index == self._first else []
                segment["queries"] = torch.cat(queries + self._compute(index), dim=2)
                sketcher = self._sketcher or self._fit_maps(segment["queries"])
                sketch = sketcher.sketch(self._source[index], older, start - self._first * SEGMENT_TOKENS, self._to_ram)
                older = None
                if len(saving) == backend.copies_at_once:
                    self._settle(saving.popleft())
                state = {name: self._to_ram(each) for name, each in sequence.state().items()}
                saving.append(writer.submit(self._save, index, segment, sketch, state, saving[-1] if saving else None))
            while saving:
                self._settle(saving.popleft())
        return len(self._ids) - start

    def _compute(self, index: int) -> list[Tensor]:
        """Fill the rest of a segment's K and V. Gives each chunk's sampled queries [layers, heads, samples, dim]."""
        sequence, (offset, stop) = self._sequence, self._bounds(index)
        start, random, queries = sequence.start, torch.Generator().manual_seed(index), []
        sampled = start + torch.randperm(stop - start, generator=random)[: self._samples(stop - start)].sort().values
        distances = len(self._ids) + torch.randint(QUERY_REACH, sampled.shape, generator=random) - sampled
        for first in range(start, stop, self._chunk):
            last, streamer = min(first + self._chunk, stop), self._streamer or self._new_streamer()
            inside = (sampled >= first) & (sampled < last)
            queries.append(self._run_chunk(first, last, streamer, sampled[inside] - first, distances[inside]))
            for layer, rows in enumerate(self._source[index]):
                rows.between(first - offset, last - offset).copy_(sequence.kv(layer))
            sequence.hand_over()
            streamer.grow(last)
        self._report(stop)
        return queries

    def _run_chunk(self, first: int, last: int, streamer: KVStreamer, offsets: Tensor, distances: Tensor) -> Tensor:
        """The chunk is the live tokens, and all before it is the context."""
        model, queries, every = self._model, [], SEGMENT_TOKENS // _MAP_QUERIES
        offsets, distances = offsets.to(model.device), distances.to(model.device)

        def attend(layer: int, query: Tensor) -> Partial:
            self._report(first + (last - first) * layer // len(model.shape.layers))
            queries.append(model.rotary.move(layer, query[:, offsets], distances))
            if self._sketcher is None:
                further = len(self._ids) - first - (some := torch.arange(0, last - first, every, device=model.device))
                self._map_queries.append(model.rotary.move(layer, query[:, some], further + some % QUERY_REACH))
            return streamer.attend(layer, query)

        self._sequence.tokens += self._ids[first:last].tolist()
        require_finite(self._runner.forward(self._sequence, last - first, attend), model, last)
        return torch.stack(queries).to("cpu", model.dtype)

    def _fit_maps(self, calibration: Tensor) -> Sketcher:
        layers, device = len(calibration), self._model.device
        queries = (torch.cat([calibration[at].to(device), *self._map_queries[at::layers]], 1) for at in range(layers))
        self._sketcher = Sketcher.fit(self._folder, self._source[0], queries, len(self._ids))
        self._sketcher.save_maps()
        self._map_queries = []
        return self._sketcher

    def _copy_prefix(self, segment: dict[str, Tensor]) -> list[Tensor]:
        """Copy the cached part of this segment. Gives the whole prefix's calibration queries, moved to the new end."""
        model, hit, carried = self._model, self._hit, self._carried
        assert hit is not None and carried is not None
        kept = hit.tokens - self._first * SEGMENT_TOKENS
        for kind in KV._fields:
            segment[kind][:, :, :kept] = self._saved[-1][kind][:, :, :kept]
        segment[REUSED] = torch.tensor([hit.tokens])
        moves = torch.full([carried.shape[2]], len(self._ids) - hit.manifest.tokens)
        moved = [model.rotary.move(layer, each.to(model.device), moves) for layer, each in enumerate(carried)]
        return [torch.stack(moved).to("cpu", model.dtype)]

    def _samples(self, tokens: int) -> int:
        return math.ceil(min(1, CALIBRATION_POSITIONS / len(self._ids)) * tokens)

    def _bounds(self, index: int) -> tuple[int, int]:
        return index * SEGMENT_TOKENS, min((index + 1) * SEGMENT_TOKENS, len(self._ids))

    def _is_pinned(self, index: int) -> bool:
        """Later chunks stream it to the device."""
        return self._can_pin and self._bounds(index)[1] > self._split.resident

    def _new_streamer(self) -> KVStreamer:
        self._streamer = KVStreamer(self._source, self._sequence.start, self._model.shape.scale, self._model.backend)
        self._streamer.arrange(self._split)
        return self._streamer

    def _new_segment(self, index: int) -> dict[str, Tensor]:
        """Pinned where later chunks will stream it; in a file where RAM is what the arena bounds."""
        model, shape, (start, stop) = self._model, self._model.shape, self._bounds(index)
        size = (2, len(shape.layers), shape.kv_heads, stop - start, shape.dim)
        rows = None
        if self._is_pinned(index):
            try:
                if 2 * math.prod(size) * model.dtype.itemsize > HOST.spare_bytes():
                    raise CannotPin(f"Only {format_bytes(HOST.free_bytes())} of RAM is left.")
                rows = model.backend.empty_in_ram(size, model.dtype)
            except CannotPin as error:
                self._stop_pinning(error)
        if rows is None:
            in_file = self._split.slots and not model.backend.has_own_memory
            rows = mapped_empty(size, model.dtype, self._folder) if in_file else self._staged(size, model.dtype)
        return {"keys": rows[0], "values": rows[1]}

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

    def _reopen(self, index: int) -> dict[str, Tensor]:
        if not self._is_pinned(index):
            return self._saved[index]
        self._job.progress("prefill", "Reading the saved segments")
        return {name: rows.copy_(self._saved[index][name]) for name, rows in self._new_segment(index).items()}

    def _report(self, done: int) -> None:
        share = prefill_work(done, *self._sizes) / prefill_work(len(self._ids), *self._sizes)
        self._job.progress("prefill", "Prefilling", done, len(self._ids), "tokens", share)

    def _save(
        self, index: int, segment: dict[str, Tensor], sketch: SegmentSketch, state: State, before: Future[int] | None
    ) -> int:
        # The state comes last, as a prefill resumes only after one. By then the prefix has its new queries.
        save_tensors(segment_path(self._folder, self._names[index]), segment)
        assert self._sketcher is not None
        self._sketcher.save(self._names[index], sketch)
        if before:
            before.result()
        if self._hit and index == self._first:
            self._hit.link_into(self._folder)
        save_tensors(state_path(self._folder, self._names[index]), state)
        if state and index % _KEEP_STATE_EVERY and index < len(self._names) - 1:  # a longer text starts from that one
            state_path(self._folder, self._names[index - 1]).unlink(missing_ok=True)
        return index

    def _settle(self, saving: Future[int]) -> None:
        """Wait for a segment to be saved. Unless it is pinned, later chunks then read its file, which frees its RAM."""
        if not self._is_pinned(index := saving.result()):
            just_saved = map_tensors(segment_path(self._folder, self._names[index]), check=())
            self._source[index] = segment_rows(just_saved)
