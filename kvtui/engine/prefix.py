"""The prefix of a served prompt or a chat: the longest one in the block store, and then whatever is prefilled after it.

A block's name hashes the model and all tokens up to its end, so a look-up walks the chain from the start.
"""

import time
from collections.abc import Generator

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.engine.prefill import Prefix, paged_split, row_bytes
from kvtui.kv.blocks import BLOCK, Block, Stored, whole_blocks
from kvtui.kv.context import SavedContext
from kvtui.kv.manifest import SEGMENT_TOKENS
from kvtui.kv.residency import concatenate
from kvtui.kv.store import BlockStore
from kvtui.model.loading.loader import Model
from kvtui.retrieval.streaming.streamer import Split

QUERY_EVERY, QUERIED_TOKENS = 8, SEGMENT_TOKENS  # the first blocks keep some queries, to fit the sketches' maps
_STATE_EVERY = 2 * SEGMENT_TOKENS


def has_state(model: Model) -> bool:
    return len(model.shape.layers) < len(model.config.layer_kinds)


def message_ends(model: Model, tokens: np.ndarray) -> list[int]:
    return np.flatnonzero(np.isin(tokens, list(model.config.template.message_end_tokens))).tolist()


class PromptPrefix(Prefix):
    """With a `base`, the tokens begin with that text's, and so do the blocks."""

    def __init__(self, model: Model, store: BlockStore, base: SavedContext | None, tokens: np.ndarray) -> None:
        super().__init__(model, tokens)
        self.store, self.base, self.used = store, base, time.time()
        self.length = base.length if base else 0
        self.first = whole_blocks(self.length)  # where its own blocks begin
        self.root = store.name_of(msgspec.json.encode(model.identity), base.fingerprint if base else "")
        self._has_state = has_state(model)
        self._state_ends: set[int] = set()
        self._passing_state: str | None = None
        self._states: list[str] = []  # the names of those that it has loaded or saved
        self._queries: list[Tensor] = []  # of the chunk that is being computed, for each layer

    def name_at(self, position: int) -> str:
        """The name of the first tokens, up to the end of the last block that is computed or is being."""
        return self.store.name_of(*self._place(position))

    def _place(self, position: int) -> tuple[str, bytes]:
        """The name of the whole blocks before the token at `position - 1`, and the tokens from there to it."""
        start = whole_blocks(position - 1)
        parent = self.blocks.at(start - 1).name if start > self.first else self.root
        return parent, self.tokens[min(start, position) : position].tobytes()

    def copy_rows(self, layer: int, start: int, stop: int, into: KV) -> KV:
        """A block crosses PCIe whole, which takes a quarter of the calls that its heads would."""
        spans = self.blocks.spans(layer, start, stop)
        return concatenate((KV(*(rows.to(self.model.device) for rows in span)) for span in spans), into)

    def append(self, tokens: list[int]) -> None:
        self.tokens = np.append(self.tokens, np.array(tokens, "<i4"))

    def names(self) -> list[str]:
        """Of the entries from which the chat can go on."""
        return [block.name for block in self.blocks.all] + self._states

    def look_up(self) -> None:
        """Begin after the longest stored prefix: with recurrent or window state, the longest that has its state."""
        if self.base:
            self.blocks = self.base.blocks.head(self.first)
        with self.store.reading():
            self._add_stored_blocks()
            known = self._restore_state() if self._has_state else self.blocks.tokens
        if known > self.length:
            self.length, self.blocks = known, self.blocks.head(known)
        elif self.base:
            self.blocks, self.state = self.base.blocks.head(self.first), self.base.state()
            if self.length > self.first:
                self.blocks.append(self.base.blocks.rows(self.first, self.length))
        else:
            self.blocks = self.blocks.head(0)

    def _add_stored_blocks(self) -> None:
        parent = self.root
        while (known := self.blocks.tokens) < len(self.tokens) and not known % BLOCK:
            name, count = self.store.nearest(parent, self.tokens[known : known + BLOCK])
            if not count:
                break
            if stored := self.store.get(name, self.used):  # one that is gone has left the index, so look again
                self.blocks.append(Block(parent := name, count, stored))

    def _restore_state(self) -> int:
        """Load the last state within the blocks. Gives its position, or 0."""
        for start in reversed(range(self.first, self.blocks.tokens, BLOCK)):
            parent, tokens = self._place(min(start + BLOCK, self.blocks.tokens))
            for name, count in self.store.prefixes(f"{parent} state", np.frombuffer(tokens, "<i4")):
                if stored := self.store.get(name, self.used):
                    self.state, self._states = stored.tensors, [name]
                    return start + count
        return 0

    def chunk_ends(self) -> Generator[int, None, None]:
        """Each chunk reads the whole prefix, so a turn that fits in one is not cut."""
        start, total, backend = self.length, len(self.tokens), self.model.backend
        chunk = (
            (backend.served_chunk or backend.prefill_chunk) if backend.has_own_memory else BLOCK
        )  # other requests wait for each
        self._state_ends = self._places_of_state()
        ends = {*range(whole_blocks(start) + chunk, total if total - start > chunk else 0, chunk), total}
        yield from sorted(end for end in ends | self._state_ends if end > start)

    def _places_of_state(self) -> set[int]:
        """Save the state where later requests are likely to diverge: after the system prompt and the last messages.

        A chat that goes on has a state within its last two turns already.
        """
        if not self._has_state:
            return set()
        ends = message_ends(self.model, self.tokens)
        last = ends[-2:] if len(ends) > 1 and self.length < ends[-2] else []
        return {*ends[:1], *last, len(self.tokens)}

    def split(self, first: int) -> Split:
        """A GPU keeps the rows for later chunks, in half of the memory that the plan leaves spare."""
        model, backend = self.model, self.model.backend
        room = backend.spare_bytes() // 2 if backend.has_own_memory else 0
        return paged_split(model, len(self.tokens) - first, room // (len(model.shape.layers) * row_bytes(model)))

    def observe(self, layer: int, query: Tensor) -> None:
        if self.length < QUERIED_TOKENS and not self.base:
            self._queries.append(query[:, -self.length % QUERY_EVERY :: QUERY_EVERY].to(self.model.dtype, copy=True))

    def add(self, rows: list[KV]) -> None:
        start, stop = self.length, self.length + rows[0].tokens
        new = {kind: torch.stack(each).cpu() for kind, each in zip(KV._fields, zip(*rows, strict=True), strict=True)}
        sampled, self._queries = torch.stack(self._queries).cpu() if self._queries else None, []
        while (at := self.length) < stop:
            end = min(stop, whole_blocks(at) + BLOCK)
            part = {kind: each[:, :, at - start : end - start] for kind, each in new.items()}
            if sampled is not None and at < QUERIED_TOKENS:
                part["queries"] = sampled[:, :, _sampled(at) - _sampled(start) : _sampled(end) - _sampled(start)]
            self._save_block(part, end)
        if self._has_state:
            self._save_state(lasting=stop // _STATE_EVERY > start // _STATE_EVERY or stop in self._state_ends)

    def _save_block(self, part: dict[str, Tensor], end: int) -> None:
        """`part` follows the computed tokens, and joins their last block if that is not whole."""
        shorter = self.blocks.pop() if self.length % BLOCK else None
        if shorter is not None:
            kept = {kind: _sampled(shorter.tokens) if kind == "queries" else shorter.tokens for kind in part}
            part = {kind: torch.cat([shorter.stored.tensors[kind][:, :, : kept[kind]], part[kind]], 2) for kind in part}
        (parent, tokens), count = self._place(end), part["keys"].shape[2]
        name, shared = self.store.nearest(parent, np.frombuffer(tokens, "<i4"))
        # It is there if only the state after it was missing, or another request came first.
        stored: Stored | None = self.store.get(name, self.used) if shared == count else None
        if stored is None:
            stored = self.store.put(name := self.store.name_of(parent, tokens), part, self.used, end, parent, tokens)
            if shorter is not None and shorter.name and not shorter.is_cut and self.store.get(name, self.used):
                self.store.delete([shorter.name])
        self.blocks.append(Block(name, count, stored))
        self.length = end

    def _save_state(self, lasting: bool) -> None:
        """One that is not lasting only serves a retry, and goes when the next is saved."""
        parent, tokens = self._place(self.length)
        name, passing = self.store.name_of(parent, tokens, "state"), self._passing_state
        is_new = not self.store.get(name, self.used)
        if is_new:
            self.store.put(name, self.state, self.used, self.length, f"{parent} state", tokens)
        self._states.append(name)
        self._passing_state = name if is_new and not lasting else None
        self.store.delete([passing] if passing else [])


def _sampled(tokens: int) -> int:
    """How many of the first tokens have their queries kept."""
    return -(-tokens // QUERY_EVERY)
