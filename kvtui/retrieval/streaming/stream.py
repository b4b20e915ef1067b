"""The `stream` retriever: exact attention over an offloaded KV cache, within a fixed arena of VRAM."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends import Tracker, memory, reference
from kvtui.backends.backend import CPU, Backend
from kvtui.backends.kv import KV
from kvtui.backends.partial import LiveLse, Partial, Picks, merge
from kvtui.backends.sketch import FIRST_KEYS, LAST_KEYS
from kvtui.kv.manifest import Shape
from kvtui.kv.residency import DoesNotFit, KVResidency, end_positions
from kvtui.messages import Paging, Settings, Traffic
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo, Watched, WatchedPass
from kvtui.retrieval.quantised import PackedLayer, middle_length, packed_layers, packed_row_bytes
from kvtui.retrieval.registry import parse_spec
from kvtui.retrieval.streaming.streamer import KVStreamer, Split, split_arena

PAGEABLE_COST = "Pages will cross PCIe several times more slowly, without overlapping compute or a CUDA graph."
_QUESTION_TOKENS = 128


class ArenaLayout(NamedTuple):
    """The sizes that decide how an arena is split."""

    layers: int
    paged_tokens: int
    row_bytes: int  # of one paged token in one layer
    live_token_bytes: int  # in all layers
    ends_bytes: int  # the exact ends of a packed context

    @staticmethod
    def of(shape: Shape, dtype: torch.dtype, length: int, packing: str | None) -> "ArenaLayout":
        layers, exact_row = len(shape.layers), 2 * shape.kv_heads * shape.dim * dtype.itemsize
        paged, row = (middle_length(length), packed_row_bytes(shape, packing)) if packing else (length, exact_row)
        return ArenaLayout(layers, paged, row, layers * exact_row, (length - paged) * layers * exact_row)

    def split(self, arena: int, live_tokens: int, backend: Backend, limit: int | None) -> Split:
        reserved = live_tokens * self.live_token_bytes + self.ends_bytes
        return split_arena(arena, reserved, self.paged_tokens, self.layers, self.row_bytes, backend, limit)


class Stream(Retriever):
    prompt_chunk = 512  # each chunk sends the whole context over PCIe
    short_prompt = 16

    def __init__(self, build: BuildContext) -> None:
        self._residency = residency = build.residency
        self._packed: list[PackedLayer] | None = None
        self._limit, self._live_tokens = build.resident_tokens, -1
        self.is_invariant = not build.spec.packing  # the maps of packed rows are products by torch
        self._source = "pinned RAM" if residency.backend.has_own_memory else "mapped file"
        try:
            spans = self._read_source(residency, build, in_file=self._source == "mapped file")
        except (memory.CannotPin, DoesNotFit) as error:
            build.job.notice(f"{error} Streaming from the mapped file instead. {PAGEABLE_COST}", warning=True)
            self._source, spans = "mapped file", self._read_source(residency, build, in_file=True)
        self._layout = ArenaLayout.of(
            residency.shape, residency.context.dtype, residency.context.length, build.spec.packing
        )
        self.streamer = KVStreamer(spans, self._layout.paged_tokens, residency.shape.scale, residency.backend)
        self._end_positions = end_positions(residency.context.length, FIRST_KEYS, LAST_KEYS).to(residency.device)
        self._ram_bytes = sum(rows.nbytes for rows in spans[0]) if self._source == "pinned RAM" else 0
        spare = residency.backend.spare_bytes()
        self._arena = build.arena if build.arena is not None else spare
        split = self._split_for(build.live_tokens)
        if (
            needed := (split.resident * len(residency.layers) + split.slots * split.page) * self._layout.row_bytes
        ) > spare:
            raise DoesNotFit(
                "This arena", needed, residency.device, "Lower --arena, or leave it out to have it fitted."
            )
        build.job.progress("open", "Filling the arena")
        self.make_room(build.live_tokens)

    def _read_source(self, residency: KVResidency, build: BuildContext, in_file: bool) -> list[list[KV]]:
        if build.spec.packing:
            self._packed = packed_layers(residency, build.spec.packing, build.job, in_file)
            return [[layer.middle for layer in self._packed]]
        if not in_file:
            return [residency.in_ram(build.job)]
        spans = ((span.to(CPU) for span in residency.context.spans(layer)) for layer in residency.layers)
        return [list(span) for span in zip(*spans, strict=True)]

    def _split_for(self, live_tokens: int) -> Split:
        return self._layout.split(self._arena, live_tokens, self._residency.backend, self._limit)

    def require_room(self, live_tokens: int) -> None:
        self._split_for(live_tokens)

    def make_room(self, live_tokens: int) -> None:
        if live_tokens == self._live_tokens:
            return
        split = self._split_for(live_tokens)
        if split != self.streamer.split or self._live_tokens < 0:
            self._live_tokens = -1  # until the new split stands
            self.layout_version += 1
            self.streamer.arrange(split)
            self.info = self._describe()
        self._live_tokens = live_tokens

    def _describe(self) -> RetrieverInfo:
        residency, streamer = self._residency, self.streamer
        unpacking = residency.backend.compiler
        kernel = (
            f"{unpacking} on packed rows" if self._packed else residency.kernels.dense_name(residency.context.dtype)
        )
        held = streamer.resident_bytes + streamer.ring_bytes + self._layout.ends_bytes
        return RetrieverInfo(
            f"{kernel}, paged", residency.context.length, held, self._ram_bytes, self._source == "pinned RAM"
        )

    def paging(self) -> Paging:
        streamer, split = self.streamer, self.streamer.split
        streamed = streamer.length - split.resident
        sizes = (
            streamer.resident_bytes + self._layout.ends_bytes,
            streamer.ring_bytes,
            self._live_tokens * self._residency.token_bytes,
        )
        return Paging(
            self._arena,
            *sizes,
            self._residency.context.length - streamed,
            streamed,
            split.page,
            split.slots,
            self._source,
        )

    def traffic(self) -> Traffic:
        return self.streamer.lane.traffic()

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None, tracker: Tracker | None = None) -> Partial:
        if not self._packed:
            return self.streamer.attend(layer, query, tracker)
        packed, scale = self._packed[layer], self._residency.shape.scale
        middle = packed.restore(self.streamer.attend(layer, packed.map_query(query), tracker), query, scale)
        return merge(middle, self._residency.kernels.attend(query, *packed.ends, scale))

    def watch(self, n: int, opening: int, queries: int = 1) -> WatchedPass:
        residency, paged = self._residency, self.streamer.length
        paged_opening = min(paged, max(0, opening - FIRST_KEYS)) if self._packed else opening
        sizes = len(residency.layers), residency.shape.heads, min(n, paged), paged_opening
        tracker = residency.kernels.tracker(*sizes, queries)
        asked: list[Tensor] = []

        def attend(layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
            asked.append(query)
            return self.attend(layer, query, live, tracker)

        def result() -> Watched:
            if not self._packed:
                return Watched(*tracker.result())
            layers = [(packed, query[:, -queries:]) for packed, query in zip(self._packed, asked, strict=True)]
            return self._with_ends(layers, tracker.result() if paged else None, n, opening - paged_opening)

        return WatchedPass(attend, result)

    def _with_ends(
        self, layers: list[tuple[PackedLayer, Tensor]], middle: tuple[Picks, Tensor] | None, n: int, opening_ends: int
    ) -> Watched:
        """Each layer with its query, and a tracker's result for the packed middle -> that of the whole context."""
        scale = self._residency.shape.scale
        scores = torch.stack([reference.scores(query, packed.ends.keys, scale) for packed, query in layers])
        scores = scores.flatten(1, 2)
        positions, opening = self._end_positions.expand_as(scores), scores[..., :opening_ends]
        if middle:
            picks, middle_opening = middle
            shift = torch.stack([packed.shift(query, scale) for packed, query in layers]).view(len(layers), -1, 1)
            positions = torch.cat([positions, picks.positions + FIRST_KEYS], -1)
            scores = torch.cat([scores, picks.scores + shift], -1)
            opening = torch.cat([opening, middle_opening + shift], -1)
        best, slots = scores.topk(min(n, scores.shape[-1]), sorted=False)
        return Watched(Picks(positions.gather(-1, slots), best), opening)


def require_workable_arena(shape: Shape, dtype: torch.dtype, length: int, backend: Backend, settings: Settings) -> None:
    """An arena that was given must hold its ring beside a question and a whole answer."""
    if settings.arena is not None:
        live_tokens = backend.live_capacity(_QUESTION_TOKENS + settings.max_new_tokens)
        layout = ArenaLayout.of(shape, dtype, length, parse_spec(settings.retriever).packing)
        layout.split(settings.arena, live_tokens, backend, settings.resident_tokens)
