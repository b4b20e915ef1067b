"""A prefix: the longest one that the block store has of some tokens, and then whatever is prefilled after it."""

import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.backend import Backend
from kvtui.backends.kv import KV
from kvtui.engine.layer_caches import State
from kvtui.job import Job
from kvtui.kv.blocks import BLOCK, Block, Blocks, Stored, whole_blocks
from kvtui.kv.context import SavedContext
from kvtui.kv.manifest import SEGMENT_TOKENS
from kvtui.kv.residency import concatenate
from kvtui.kv.store import BlockStore
from kvtui.model.config import ModelConfig
from kvtui.model.loading.loader import Model
from kvtui.retrieval.streaming.streamer import MIN_SLOTS, Split

QUERY_EVERY, QUERIED_TOKENS = 8, SEGMENT_TOKENS  # the first blocks keep some queries, to fit the sketches' maps
_STATE_EVERY = 2 * SEGMENT_TOKENS


def has_state(config: ModelConfig) -> bool:
    return len(config.full_layers) < len(config.layer_kinds)


def message_ends(model: Model, tokens: np.ndarray) -> list[int]:
    return np.flatnonzero(np.isin(tokens, list(model.config.template.message_end_tokens))).tolist()


def row_bytes(model: Model) -> int:
    """Of one token's key and value in one layer."""
    return 2 * model.shape.kv_heads * model.shape.dim * model.dtype.itemsize


def paged_split(model: Model, tokens: int, resident: int = 0) -> Split:
    """Up to `resident` of the tokens stay on the device, and the others pass through the smallest ring."""
    if resident >= tokens:
        return Split(tokens)
    return Split(resident, min(tokens - resident, model.backend.page_bytes // row_bytes(model)), MIN_SLOTS)


class Prefix:
    """The first `length` of `tokens` are computed, and their K and V are in `blocks`.

    With a `base`, the tokens are known to begin with that text's.
    """

    def __init__(self, model: Model, store: BlockStore, base: SavedContext | None, tokens: np.ndarray) -> None:
        self.model, self.store, self.base, self.used = model, store, base, time.time()
        self.chain = store.chain(model.identity, tokens, base.manifest if base else None)
        self.length, self.blocks = base.length if base else 0, Blocks()
        self.state: State = {}  # of the recurrent and sliding-window layers, after `length` tokens
        self.text, self.from_text = base, self.length  # the text that its first tokens came from, and how many did
        self._passing_state: str | None = None
        self._states: list[str] = []  # the names of those that it has loaded or saved

    @property
    def tokens(self) -> np.ndarray:
        return self.chain.tokens

    def append(self, tokens: list[int]) -> None:
        self.chain.tokens = np.append(self.tokens, np.array(tokens, "<i4"))

    def name_at(self, position: int) -> str:
        """The name of the first tokens."""
        return self.chain.hash(*self.chain.last_place(position)[:2])

    def names(self) -> list[str]:
        """Of the entries from which the chat can go on."""
        return [block.name for block in self.blocks.all] + self._states

    def copy_rows(self, layer: int, start: int, stop: int, into: KV) -> KV:
        """A block crosses PCIe whole, which takes a quarter of the calls that its heads would."""
        spans = self.blocks.spans(layer, start, stop)
        return concatenate((KV(*(rows.to(self.model.device) for rows in span)) for span in spans), into)

    def look_up(self, job: Job, beyond: int = 0) -> None:
        """Begin after the longest stored prefix, if that is longer than the base and than `beyond`."""
        store, base, needs_state = self.store, self.base, has_state(self.model.config)
        store.refresh()
        while (match := store.longest_prefix(self.chain, needs_state)).tokens > max(self.length, beyond):
            if found := store.open(match, self.used, job):
                text, blocks, self.state = found
                self.blocks = Blocks([*(base.blocks.head(self.chain.first).all if base else ()), *blocks.all])
                self.length, self._states = match.tokens, [match.state.path.stem] if match.state else []
                if text:
                    self.text, self.from_text = text, match.from_text
                return
        if base:
            self.blocks, self.state = base.blocks.head(base.length), base.state()

    def extend(self, compute: Callable[[int], None]) -> Iterator[None]:
        """Have `compute` add each chunk, given its end, and yield once that is saved.

        Each chunk reads the whole prefix, so a turn that fits in one is not cut. Other requests wait for each.
        """
        first, total, chunk = self.length, len(self.tokens), _chunk_tokens(self.model.backend)
        states = self._places_of_state()
        ends = {*range(whole_blocks(first) + chunk, total if total - first > chunk else 0, chunk), total, *states}
        for stop in sorted(end for end in ends if end > first):
            before, start = self.length, whole_blocks(self.length)
            last = self.blocks.all[-1] if before > max(start, self.from_text) else None  # it has rows to carry over
            block = self._begin_block("", start, stop)
            if start < QUERIED_TOKENS and not self.base:
                block.stored.tensors["queries"] = self._new_queries(block, last)
            compute(stop)
            longer = self._put_rows(block, start)[0]
            if last and last.stored.tensors["keys"].shape[2] == before - start and self.store.get(longer, self.used):
                self.store.delete([last.name])
            if states:
                self._put_state(lasting=stop // _STATE_EVERY > before // _STATE_EVERY or stop in states)
            yield

    def _places_of_state(self) -> set[int]:
        """Save the state where later requests are likely to diverge: after the system prompt and the last messages.

        A chat that goes on has a state within its last two turns already.
        """
        if not has_state(self.model.config):
            return set()
        ends = message_ends(self.model, self.tokens)
        last = ends[-2:] if len(ends) > 1 and self.length < ends[-2] else []
        return {*ends[:1], *last, len(self.tokens)}

    def split(self, first: int) -> Split:
        """How the rows from `first` on reach the device. A GPU keeps them in half of the VRAM that is spare."""
        model, backend = self.model, self.model.backend
        room = backend.spare_bytes() // 2 if backend.has_own_memory else 0
        return paged_split(model, len(self.tokens) - first, room // (len(model.shape.layers) * row_bytes(model)))

    def _begin_block(self, name: str, start: int, stop: int) -> Block:
        """Add the block that the next chunks fill. It takes over the rows that are computed from `start` on."""
        carried = self.blocks.rows(start, self.length) if start < self.length else None
        block = Block(name, stop - start, self._new_rows(carried, stop - start, stop))
        self.blocks.cut(start)
        self.blocks.append(block)
        return block

    def _new_rows(self, first: Block | None, tokens: int, end: int) -> Stored:
        shape = self.model.shape
        rows = self._allocate((2, len(shape.layers), shape.kv_heads, tokens, shape.dim), end)
        if first:
            for kind, each in zip(KV._fields, rows, strict=True):
                each[:, :, : first.tokens] = first.stored.tensors[kind][:, :, : first.tokens]
        return Stored({"keys": rows[0], "values": rows[1]})

    def _allocate(self, size: tuple[int, ...], end: int) -> Tensor:
        """RAM for the rows of the block that ends at this position."""
        return torch.empty(size, dtype=self.model.dtype)

    def _new_queries(self, block: Block, last: Block | None) -> Tensor:
        """[layers, heads, samples, dim]."""
        shape = self.model.shape
        queries = torch.zeros(len(block), shape.heads, _sampled(block.tokens), shape.dim, dtype=self.model.dtype)
        if last:
            carried = last.stored.tensors["queries"][:, :, _sampled(whole_blocks(last.tokens)) : _sampled(last.tokens)]
            queries[:, :, : carried.shape[2]] = carried
        return queries

    def observe(self, layer: int, query: Tensor) -> None:
        """Sees each layer's queries [heads, tokens, dim] of the chunk that is being computed."""
        if (kept := self.blocks.all[-1].stored.tensors.get("queries")) is not None:
            kept[layer, :, _sampled(self.length % BLOCK) :].copy_(query[:, -self.length % QUERY_EVERY :: QUERY_EVERY])

    def add(self, rows: list[KV]) -> None:
        """Add a chunk's K and V to the last block. `state` is the one after the chunk already."""
        start, self.length = self.length, self.length + rows[0].tokens
        for layer, new in enumerate(rows):
            next(self.blocks.spans(layer, start, self.length)).copy_(new)

    def _put_rows(self, block: Block, start: int) -> list[str]:
        """No file crosses a multiple of SEGMENT_TOKENS. The last rows get their own, as the next chunk replaces it."""
        stop, tensors, names = self.length, block.stored.tensors, []
        cuts = {start, *range(start - start % SEGMENT_TOKENS + SEGMENT_TOKENS, stop, SEGMENT_TOKENS), stop}
        self.blocks.cut(start)
        for low, high in itertools.pairwise(sorted({*cuts, whole_blocks(stop)})):
            part = {kind: tensors[kind][:, :, low - start : high - start] for kind in KV._fields}
            if "queries" in tensors and low < QUERIED_TOKENS:
                part["queries"] = tensors["queries"][:, :, _sampled(low - start) : _sampled(high - start)]
            self.blocks.append(saved := self.store.put_block(self.chain, low, part, self.used))
            names.append(saved.name)
        return names

    def _put_state(self, lasting: bool) -> None:
        """One that is not lasting only serves a retry, and goes when the next is saved."""
        name, passing = self.chain.hash(*self.chain.last_place(self.length)[:2], "state"), self._passing_state
        if is_new := not self.store.get(name, self.used):
            self.store.put(name, self.state, self.used, self.chain.state_place(self.length))
        self._states.append(name)
        self._passing_state = name if is_new and not lasting else None
        self.store.delete([passing] if passing else [])


def _chunk_tokens(backend: Backend) -> int:
    return (backend.served_chunk or backend.prefill_chunk) if backend.has_own_memory else BLOCK


def _sampled(tokens: int) -> int:
    """How many of the first tokens have their queries kept."""
    return -(-tokens // QUERY_EVERY)
