"""A prompt's exact K and V, in blocks: the longest prefix that is stored, and then whatever is computed after it.

A block's name hashes the model and all tokens up to its end, so a look-up walks the chain from the start.
"""

import functools
import hashlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, empty_partial, merge
from kvtui.backends.sketch import BLOCK_ROWS
from kvtui.engine.layer_caches import State
from kvtui.engine.prefill import require_finite
from kvtui.engine.runner import ModelRunner
from kvtui.engine.sequence import Sequence
from kvtui.job import Job
from kvtui.kv.context import Context
from kvtui.kv.manifest import SEGMENT_TOKENS
from kvtui.kv.prompts import PromptStore, Stored
from kvtui.kv.residency import KVResidency, concatenate
from kvtui.model.loading.loader import Model

BLOCK = BLOCK_ROWS
QUERY_EVERY, QUERIED_TOKENS = 8, SEGMENT_TOKENS  # the first blocks keep some queries, to fit the sketches' maps
_STATE_EVERY = 2 * SEGMENT_TOKENS
_STREAMED_BYTES = 2**27  # of pinned rows on the card at once: a copy then dwarfs its launch


class Block(NamedTuple):
    name: str
    tokens: int
    stored: Stored  # keys and values [layers, kv_heads, tokens, dim], and perhaps queries


class Held(NamedTuple):
    """A context that has a prompt's first `tokens`, and whose retriever may hold their rows."""

    residency: KVResidency
    tokens: int


def name_of(*parts: str | bytes) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


def first_block(base: Context | None) -> int:
    """Where a prompt's own blocks begin: after the base's whole ones."""
    return base.length - base.length % BLOCK if base else 0


def rows_between(base: Context | None, blocks: list[Block], layer: int, at: range) -> Iterator[KV]:
    """The rows at these positions, a block at a time."""
    first = first_block(base)

    def cut(rows: KV, start: int) -> Iterator[KV]:
        for offset in range(max(0, at.start - start) // BLOCK * BLOCK, min(rows.tokens, at.stop - start), BLOCK):
            yield rows.between(max(offset, at.start - start), min(offset + BLOCK, at.stop - start))

    if base and at.start < first:
        start = 0
        for span in base.spans(layer):
            yield from cut(span.between(0, max(0, first - start)), start)
            start += span.tokens
    for index in range(max(0, at.start - first) // BLOCK, -(-(at.stop - first) // BLOCK)):
        tensors = blocks[index].stored.tensors
        yield from cut(KV(tensors["keys"][layer], tensors["values"][layer]), first + index * BLOCK)


def has_state(model: Model) -> bool:
    return len(model.shape.layers) < len(model.config.layer_kinds)


def message_ends(model: Model, tokens: np.ndarray) -> list[int]:
    return np.flatnonzero(np.isin(tokens, list(model.config.template.message_end_tokens))).tolist()


class Prefix:
    """The first `length` of `tokens` are computed. With a `base`, they begin with that context's."""

    def __init__(self, model: Model, store: PromptStore, base: Context | None, tokens: np.ndarray) -> None:
        self.model, self.store, self.base, self.used = model, store, base, time.time()
        self.tokens, self.blocks = tokens.astype("<i4"), list[Block]()
        self.state: State = {}  # of the recurrent and sliding-window layers, after `length` tokens
        self.length = base.length if base else 0
        self._first = first_block(base)
        self.root = name_of(msgspec.json.encode(model.identity), base.fingerprint if base else "")
        self._has_state = has_state(model)
        self._on_device: dict[tuple[int, int], KV] = {}
        self._passing_state: str | None = None

    def name_at(self, position: int) -> str:
        """Of the first tokens, up to the end of the last block that is computed or is being."""
        return name_of(*self._place(position))

    def _place(self, position: int) -> tuple[str, bytes]:
        """The name of the whole blocks before the token at `position - 1`, and the tokens from there to it."""
        index = (position - 1 - self._first) // BLOCK
        tokens = self.tokens[min(self._first + index * BLOCK, position) : position]
        return self.blocks[index - 1].name if index > 0 else self.root, tokens.tobytes()

    def copy_rows(self, layer: int, start: int, stop: int, into: KV) -> KV:
        """A block crosses the bus whole, which takes a quarter of the calls that its heads would."""
        spans = rows_between(self.base, self.blocks, layer, range(start, stop))
        return concatenate((KV(*(rows.to(self.model.device) for rows in span)) for span in spans), into)

    def look_up(self) -> None:
        """Begin after the longest stored prefix: with recurrent or window state, the longest that has its state."""
        with self.store.reading():
            self.blocks = found = self._stored_blocks()
            known = self._first + sum(block.tokens for block in found)
            known = self._restore_state(known) if self._has_state else known
        if known > self.length:
            self.length, (whole, rest) = known, divmod(known - self._first, BLOCK)
            self.blocks = found[:whole] + [self._cut(found[whole], rest) for _ in range(bool(rest))]
        else:
            self._begin_after_base()

    def _stored_blocks(self) -> list[Block]:
        known, found, parent = self._first, list[Block](), self.root
        while known < len(self.tokens) and not (known - self._first) % BLOCK:
            name, count = self.store.nearest(parent, self.tokens[known : known + BLOCK])
            if not count:
                break
            if stored := self.store.get(name, self.used):  # one that is gone has left the index, so look again
                found.append(Block(parent := name, count, stored))
                known += count
        return found

    def _restore_state(self, known: int) -> int:
        for index in reversed(range(len(self.blocks))):
            start, parent = self._first + index * BLOCK, self.blocks[index - 1].name if index else self.root
            for name, count in self.store.prefixes(f"{parent} state", self.tokens[start : min(start + BLOCK, known)]):
                if stored := self.store.get(name, self.used):
                    self.state = stored.tensors
                    return start + count
        return 0

    def _cut(self, block: Block, count: int) -> Block:
        """One that is cut loses its name, so that the block that goes on from here does not replace it."""
        tensors = block.stored.tensors
        if tensors["keys"].shape[2] == count:
            return block
        kept = {kind: -(-count // QUERY_EVERY) if kind == "queries" else count for kind in tensors}
        return Block("", count, Stored({kind: each[:, :, : kept[kind]] for kind, each in tensors.items()}))

    def _begin_after_base(self) -> None:
        self.blocks, self.state = [], self.base.state() if self.base else {}
        if self.base and (count := self.length - self._first):
            last = ([*self.base.spans(layer)][-1] for layer in range(len(self.model.shape.layers)))
            kinds = zip(*(span.between(span.tokens - count, span.tokens) for span in last), strict=True)
            tensors = {kind: torch.stack(rows).cpu() for kind, rows in zip(KV._fields, kinds, strict=True)}
            self.blocks = [Block("", count, Stored(tensors))]

    def append(self, tokens: list[int]) -> None:
        self.tokens = np.append(self.tokens, np.array(tokens, "<i4"))

    def compute(self, runner: ModelRunner, held: Held | None, job: Job) -> Iterator[None]:
        """All the tokens, exactly. It saves each chunk, and yields after it.

        Each chunk reads the whole prefix, so a turn that fits one is not cut.
        """
        if (start := self.length) == (total := len(self.tokens)):
            return
        model, kept = self.model, self._places_of_state()
        chunk = model.backend.prefill_chunk if model.backend.has_own_memory else BLOCK  # others wait for each
        ends = {*range(start - start % BLOCK + chunk, total if total - start > chunk else 0, chunk), total, *kept}
        sequence = runner.new_sequence(start, self.state)
        try:
            for stop in sorted(end for end in ends if end > start):
                is_far = stop // _STATE_EVERY > self.length // _STATE_EVERY
                self._run_chunk(runner, sequence, stop, held, job)
                if self._has_state:
                    self.state = sequence.state()
                    self._save_state(lasting=is_far or stop in kept)
                yield
        finally:
            self._on_device.clear()

    def _places_of_state(self) -> set[int]:
        """Requests part at the ends of messages: the first, which is a system prompt, and the last few.

        A chat that goes on has a state within its last two turns already.
        """
        if not self._has_state:
            return set()
        ends = message_ends(self.model, self.tokens)
        last = ends[-2:] if len(ends) > 1 and self.length < ends[-2] else []
        return {*ends[:1], *last, len(self.tokens)}

    def _run_chunk(self, runner: ModelRunner, sequence: Sequence, stop: int, held: Held | None, job: Job) -> None:
        start, queries = self.length, []

        def attend(layer: int, query: Tensor) -> Partial:
            job.check()
            if start < QUERIED_TOKENS and not self.base:
                queries.append(query[:, -start % QUERY_EVERY :: QUERY_EVERY].to(self.model.dtype, copy=True))
            return functools.reduce(merge, self._partials(layer, query, held), empty_partial(query))

        sequence.tokens += self.tokens[start:stop].tolist()
        require_finite(runner.forward(sequence, stop - start, attend), self.model, stop)
        new = {kind: rows.cpu() for kind, rows in sequence.rows(0).items()}
        sampled = torch.stack(queries).cpu() if queries else None
        sequence.hand_over()
        while (at := self.length) < stop:
            end = min(stop, at + BLOCK - at % BLOCK)
            part = {kind: rows[:, :, at - start : end - start] for kind, rows in new.items()}
            if sampled is not None and at < QUERIED_TOKENS:
                first, last = (-(-each // QUERY_EVERY) + start // -QUERY_EVERY for each in (at, end))
                part["queries"] = sampled[:, :, first:last]
            self._save_block(part, end)

    def _partials(self, layer: int, query: Tensor, held: Held | None) -> Iterator[Partial]:
        """Over the computed tokens: a retriever's copy of them is quicker to read than the blocks are."""
        attend, scale, device = self.model.backend.kernels.attend, self.model.shape.scale, self.model.device
        count = 0
        if held and (layers := held.residency.held_rows):
            rows, count = layers[layer], held.tokens
            if rows.keys.device == device:
                yield attend(query, *rows, scale, count)
            else:
                step = _STREAMED_BYTES // rows.between(0, 1).nbytes
                for start in range(0, count, step):
                    span = rows.between(start, min(start + step, count))
                    yield attend(query, *concatenate([span], self._empty(span.tokens)), scale)
        for start in range(count, self.length, SEGMENT_TOKENS):
            yield attend(query, *self._span(layer, start), scale)

    def _empty(self, tokens: int) -> KV:
        model = self.model
        return KV(
            *torch.empty(2, model.shape.kv_heads, tokens, model.shape.dim, dtype=model.dtype, device=model.device)
        )

    def _span(self, layer: int, start: int) -> KV:
        """A segment's worth of rows on the device. A card keeps whole ones for the next chunk, while it has room."""
        if (layer, start) in self._on_device:
            return self._on_device[layer, start]
        backend, count = self.model.backend, min(SEGMENT_TOKENS, self.length - start)
        span = self.copy_rows(layer, start, start + count, self._empty(count))
        if count == SEGMENT_TOKENS and backend.has_own_memory and backend.free_bytes() > backend.total_bytes() // 4:
            self._on_device[layer, start] = span
        return span

    def _save_block(self, part: dict[str, Tensor], end: int) -> None:
        """`part` follows the computed tokens, and joins their last block if that is not whole."""
        shorter = self.blocks.pop() if self.length % BLOCK else None
        if shorter:
            part = {kind: torch.cat([shorter.stored.tensors[kind], rows], 2) for kind, rows in part.items()}
        (parent, tokens), count = self._place(end), part["keys"].shape[2]
        name = name_of(parent, tokens)
        other, shared = self.store.nearest(parent, np.frombuffer(tokens, "<i4"))
        # It is there if only the state after it was missing, or another request came first.
        if shared == count and (stored := self.store.get(other, self.used)):
            block = self._cut(Block(other, count, stored), count)
        else:
            block = Block(name, count, self.store.put(name, part, self.used, end, parent, tokens))
            if shorter and shorter.name and self.store.get(name, self.used):
                self.store.delete([shorter.name])
        self.blocks.append(block)
        self.length = end

    def _save_state(self, lasting: bool) -> None:
        """One that is not lasting only serves a retry, and goes when the next is saved."""
        parent, tokens = self._place(self.length)
        name, passing = name_of(parent, tokens, "state"), self._passing_state
        is_new = not self.store.get(name, self.used)
        if is_new:
            self.store.put(name, self.state, self.used, self.length, f"{parent} state", tokens)
        self._passing_state = name if is_new and not lasting else None
        self.store.delete([passing] if passing else [])
