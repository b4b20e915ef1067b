"""A served prompt's older tokens as a context, with sketches that are stored beside its blocks."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.engine.prefill import QUERY_REACH
from kvtui.engine.prefix import BLOCK, QUERIED_TOKENS, QUERY_EVERY, Prefix, first_block, name_of, rows_between
from kvtui.job import Job
from kvtui.kv.prompts import Stored
from kvtui.kv.sketches import AllSketches, Sketcher

MIN_RETRIEVED_TOKENS = 1024  # below this, retrieval would read most keys anyway
_STEPS_PER_DOUBLING = 32


def _octave(tokens: int) -> int:
    return 1 << tokens.bit_length() - 1


def growth_step(tokens: int) -> int:
    return max(BLOCK, _octave(tokens) // _STEPS_PER_DOUBLING)


class GrownContext:
    saved = False  # nothing that is built from it goes into its folder

    def __init__(self, prefix: Prefix, length: int) -> None:
        self._model, self._store, self._base = prefix.model, prefix.store, prefix.base
        self._blocks, self._sketches = list(prefix.blocks), dict[str, Stored]()
        self.shape, self.dtype, self.folder = self._model.shape, self._model.dtype, self._store.folder
        self.tokens, self.length = prefix.tokens[:length], length
        self.fingerprint = prefix.name_at(length)
        self._root = prefix.root

    def spans(self, layer: int) -> Iterator[KV]:
        return rows_between(self._base, self._blocks, layer, range(self.length))

    def state(self) -> dict[str, Tensor]:
        """A request's sequence takes its state from the prompt's end instead."""
        return {}

    def queries(self, layer: int) -> Tensor:
        return self._queries(layer, self.length, self.length)

    def _queries(self, layer: int, among: int, position: int) -> Tensor:
        """Those of the first tokens, moved to just past `position`."""
        if self._base:
            queries = self._base.queries(layer)
            moves = torch.full([queries.shape[1]], position - self._base.length)
        else:
            blocks = self._blocks[: min(among, QUERIED_TOKENS) // BLOCK]
            queries = torch.cat([block.stored.tensors["queries"][layer] for block in blocks], 1)
            stood = torch.arange(queries.shape[1]) * QUERY_EVERY
            moves = position - stood + stood % QUERY_REACH
        return self._model.rotary.move(layer, queries.to(self._model.device), moves)

    def _rows(self, start: int, stop: int) -> list[KV]:
        at = range(start, stop)
        layers = (rows_between(self._base, self._blocks, layer, at) for layer in range(len(self.shape.layers)))
        return [KV(*(torch.cat(kind, 1) for kind in zip(*spans, strict=True))) for spans in layers]

    def _name(self, stop: int, *parts: str) -> str:
        """Of something that is made from the first tokens. `stop` is a multiple of BLOCK."""
        index = (stop - first_block(self._base)) // BLOCK
        return name_of(self._blocks[index - 1].name if index > 0 else self._root, str(stop), *parts)

    def sketch(self, used: float, job: Job) -> Iterator[None]:
        """Find or make the sketches, and yield after each piece that had to be made.

        The maps are fitted anew, and all is sketched again, each time the length has doubled.
        """
        octave, step, store = _octave(self.length), growth_step(self.length), self._store
        fitted, device, sketches = min(octave, QUERIED_TOKENS), self._model.device, {}
        name = self._name(fitted, "maps", str(octave))
        if self._sketches:
            store.touch([name, *self._sketches], used)
            return
        if not (maps := store.get(name, used)):
            queries = (self._queries(layer, fitted, octave * 3 // 2) for layer in range(len(self.shape.layers)))
            maps = store.put(name, Sketcher.fit(self.folder, self._rows(0, fitted), queries, octave).maps, used, fitted)
        sketcher = Sketcher(self.folder, {kind: each.to(device) for kind, each in maps.tensors.items()}, octave)
        for stop in range(step, self.length + 1, step):
            job.check()
            if not (stored := store.get(name := self._name(stop, sketcher.hash, str(step)), used)):
                stored = store.put(name, sketcher.sketch(self._rows(stop - step, stop)), used, stop)
                yield
            sketches[name] = stored
        self._unmaps, self._sketches = sketcher.unmaps, sketches

    def sketches(self) -> AllSketches:
        if not self._sketches:  # a chat has switched to `native` since this context was loaded
            for _ in self.sketch(time.time(), Job()):
                pass
        return self._unmaps, [each.tensors for each in self._sketches.values()]
