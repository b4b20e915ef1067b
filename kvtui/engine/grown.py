"""The older tokens of a prompt or a chat as a context, with sketches that are stored beside its blocks."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from kvtui.engine.prefill import QUERY_REACH
from kvtui.engine.prefix import QUERIED_TOKENS, QUERY_EVERY, Prefix
from kvtui.job import Job
from kvtui.kv.blocks import BLOCK, Place, Stored, whole_blocks
from kvtui.kv.context import BlockContext
from kvtui.kv.sketches import AllSketches, ContextSketches, SegmentSketch, Sketcher, sketch_between

MIN_RETRIEVED_TOKENS = 1024  # below this, retrieval would read most keys anyway
_STEPS_PER_DOUBLING = 32


def _octave(tokens: int) -> int:
    return 1 << tokens.bit_length() - 1


def growth_step(tokens: int) -> int:
    return max(BLOCK, _octave(tokens) // _STEPS_PER_DOUBLING)


class GrownContext(BlockContext):
    saved = False  # nothing that is built from it goes into its folder

    def __init__(self, prefix: Prefix, length: int) -> None:
        self._model, self._store, self._chain, self._text = prefix.model, prefix.store, prefix.chain, prefix.base
        self.blocks, self._from_text = prefix.blocks.head(length), whole_blocks(min(prefix.from_text, length))
        self.shape, self.dtype = self._model.shape, self._model.dtype
        self.folder = prefix.base.folder if prefix.base else prefix.store.folder
        self.tokens, self.length, self.fingerprint = prefix.tokens[:length], length, prefix.name_at(length)
        self._sketcher: Sketcher | None = None
        self._inherited: list[SegmentSketch] = []  # the text's sketches
        self._entries: dict[str, Stored] = {}  # its own sketches in the store, in order
        self._maps_name = ""

    def state(self) -> dict[str, Tensor]:
        """A request's sequence takes its state from the prompt's end instead."""
        return {}

    def queries(self, layer: int) -> Tensor:
        return self._queries(layer, self.length, self.length)

    def _queries(self, layer: int, among: int, position: int) -> Tensor:
        """Those of the first tokens, moved to just past `position`."""
        if self._text:
            queries = self._text.queries(layer)
            moves = torch.full([queries.shape[1]], position - self._text.length)
        else:
            blocks = self.blocks.head(whole_blocks(min(among, QUERIED_TOKENS))).all
            parts = [block.stored.tensors["queries"][layer, :, : block.tokens // QUERY_EVERY] for block in blocks]
            queries = torch.cat(parts, 1)
            stood = torch.arange(queries.shape[1]) * QUERY_EVERY
            moves = position - stood + stood % QUERY_REACH
        return self._model.rotary.move(layer, queries.to(self._model.device), moves)

    def _name(self, stop: int, *parts: str) -> str:
        """Of something that is made from the first tokens. `stop` is a multiple of BLOCK, or the context's end."""
        return self._chain.hash(self.fingerprint if stop % BLOCK else self._chain.name(stop), str(stop), *parts)

    def sketch(self, used: float, job: Job) -> Iterator[None]:
        """Find or make the sketches, and yield after each piece that had to be made.

        Those of a text are used as they are. Each time the length has doubled, all is sketched again with new maps.
        """
        step, store, entries = growth_step(self.length), self._store, {}
        if self._sketcher:
            store.touch([self._maps_name, *self._entries], used)
            return
        text = ContextSketches(self._text, self._model.device).stored(job) if self._text else None
        if text and text[0].suits(self.length):
            sketcher, inherited, start = text[0], sketch_between(text[1], 0, self._from_text), self._from_text
        else:
            sketcher, inherited, start = self._own_sketcher(used), [], 0
        for stop in sorted({*range(start - start % step + step, self.length, step), self.length} - {start}):
            job.check()
            name = self._name(stop, sketcher.hash, str(stop - start))
            if not (stored := store.get(name, used)):
                stored = store.put(name, sketcher.sketch(self.blocks.rows(start, stop)), used, Place(position=stop))
                yield
            entries[name], start = stored, stop
        self._sketcher, self._inherited, self._entries = sketcher, inherited, entries

    def _own_sketcher(self, used: float) -> Sketcher:
        octave, store = _octave(self.length), self._store
        fitted = min(octave, QUERIED_TOKENS)
        self._maps_name = self._name(fitted, "maps", str(octave))
        if not (maps := store.get(self._maps_name, used)):
            queries = (self._queries(layer, fitted, octave * 3 // 2) for layer in range(len(self.shape.layers)))
            fresh = Sketcher.fit(self.folder, self.blocks.rows(0, fitted), queries, octave)
            maps = store.put(self._maps_name, fresh.maps, used, Place(position=fitted))
        return Sketcher(self.folder, {kind: each.to(self._model.device) for kind, each in maps.tensors.items()}, octave)

    def sketches(self) -> AllSketches:
        if self._sketcher is None:  # a chat has switched to `native` since this context was loaded
            for _ in self.sketch(time.time(), Job()):
                pass
        assert self._sketcher is not None
        return self._sketcher, self._inherited + [each.tensors for each in self._entries.values()]
