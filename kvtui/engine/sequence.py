"""One conversation's tokens after the context, with their KV cache, recurrent state and random state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.engine.cache_pool import CachePool
from kvtui.engine.layer_caches import State
from kvtui.messages import Sampling
from kvtui.retrieval.contract import Prompt, Retriever

KEPT_STATES = 4  # beside the context's own. One is about 50 MB for a hybrid of 9B parameters


class Snapshot(NamedTuple):
    """A place in a sequence to go back to."""

    length: int = 0
    computed: int = 0
    seed: int | None = None
    draws: int = 0  # the random numbers taken from that seed


class Sequence:
    """The first `computed` of `tokens` are in its slot. The runner computes the rest before it samples."""

    def __init__(self, pool: CachePool, start: int, state: State | None, fingerprint: str) -> None:
        """Use `ModelRunner.new_sequence`."""
        self.model, self.start, self.fingerprint = pool.model, start, fingerprint
        self._pool, self.slot = pool, pool.allocate(fingerprint)
        self.tokens: list[int] = []
        self.computed = self.answer_start = 0
        self.prompts: list[Prompt] = []
        self.sampling = Sampling()
        self.last_picks: Tensor | None = None  # so that the inspector can tell which picks are new
        self.has_state = len(self.slot.full) < len(self.model.config.layer_kinds)
        self._states = {0: state or {}}  # by the count of tokens computed
        self._drafts = 0  # of the last step, while they can be rejected
        self._before_drafts: list[State] = []  # the recurrent state before each piece of them that is not logged
        self.rewind(Snapshot())

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def capacity(self) -> int:
        """How many live tokens its slot has room for."""
        return self.slot.capacity

    @property
    def nbytes(self) -> int:
        return sum(cache.kv.nbytes for cache in self.slot.full)

    def mark_prompt(self, end: int) -> None:
        """The tokens from the first pending one up to `end` are a prompt."""
        self.prompts = [*(each for each in self.prompts if each.end <= self.computed), Prompt(self.computed, end)]

    def locate(self, retriever: Retriever) -> None:
        """Tell the retriever where the next pass begins."""
        retriever.locate(next((p for p in reversed(self.prompts) if p.start <= self.computed), None), self.computed)

    def draw(self) -> float:
        """The next uniform number in [0, 1). Another seed starts its own series; with none, no series repeats."""
        if self._seed != self.sampling.seed:
            self.reseed(self.sampling.seed, 0)
        self._draws += 1
        return self._random.random()

    def peek(self, count: int) -> list[float]:
        """The numbers that the next draws will give."""
        if self._seed != self.sampling.seed:
            self.reseed(self.sampling.seed, 0)
        state, numbers = self._random.getstate(), [self._random.random() for _ in range(count)]
        self._random.setstate(state)
        return numbers

    @property
    def random_state(self) -> tuple[int | None, int]:
        return self._seed, self._draws

    def reseed(self, seed: int | None, draws: int) -> None:
        self._seed, self._draws, self._random = seed, draws, random.Random(seed)
        for _ in range(draws):
            self._random.random()

    def state(self) -> State:
        """A copy of the recurrent and sliding-window state."""
        return self.slot.state(self.start + self.computed)

    def _restore(self, computed: int, state: State) -> None:
        self.slot.restore(state, self.start + computed)
        self.computed = computed

    def _place(self) -> Snapshot:
        return Snapshot(len(self.tokens), self.computed, self._seed, self._draws)

    def snapshot(self) -> Snapshot:
        """A place to rewind to. Rewinding to one of the last few computes nothing, on any architecture.

        Only the newest stays in VRAM, so that a long chat takes no more of it than the memory plan expects.
        """
        if self.has_state and self.computed not in self._states:
            self._states = {at: {name: part.cpu() for name, part in each.items()} for at, each in self._states.items()}
            self._states[self.computed] = self.state()
            for count in sorted(self._states)[1:-KEPT_STATES]:
                del self._states[count]
        return self._place()

    def rewind(self, snapshot: Snapshot) -> None:
        """Restore the tokens and the random state. It also repairs what a failed pass left half done."""
        del self.tokens[snapshot.length :]
        self._uncompute(min(snapshot.computed, self.computed))
        self.reseed(snapshot.seed, snapshot.draws)

    def kept_state(self, computed: int) -> State | None:
        """The saved state after that many tokens, if there is one. Its tensors are never modified."""
        if computed == self.computed:
            self.snapshot()
        return self._states.get(computed) if self.has_state else {}

    def kv(self, layer: int, count: int | None = None) -> KV:
        """A view of one full-attention layer's first `count` rows, or of the computed ones.

        To write rows, reserve their room first. The view is good until the sequence's slot is resized.
        """
        return self.slot.full[layer].kv.between(0, self.computed if count is None else count)

    def rows(self, start: int) -> State:
        """A copy of the K and V of the computed tokens from `start` on: [layers, KV heads, tokens, dim]."""
        keys, values = zip(*(cache.kv.between(start, self.computed) for cache in self.slot.full), strict=True)
        return {"keys": torch.stack(keys), "values": torch.stack(values)}

    def splice(self, kept: int, rows: list[State], state: State, tokens: list[int], place: Snapshot) -> None:
        """Keep the first `kept` rows, append the saved `rows`, and set the tokens and state. Reserve the room first."""
        self._states = {at: each for at, each in self._states.items() if at <= kept}
        for each in rows:
            start, kept = kept, kept + each["keys"].shape[2]
            for cache, keys, values in zip(self.slot.full, each["keys"], each["values"], strict=True):
                cache.kv.between(start, kept).copy_(KV(keys, values))
        self.tokens, self.answer_start, self.last_picks, self.prompts = tokens, len(tokens), None, []
        self._restore(place.computed, state)
        self.reseed(place.seed, place.draws)

    def expect_drafts(self, count: int) -> None:
        """Mark the last `count` pending tokens as drafts. The previous step's can no longer be rejected."""
        self._drafts, self._before_drafts = count, []

    def keep_state(self) -> None:
        """Copy the recurrent state before a pass that starts with a draft, since that draft is not logged."""
        self.slot.commit()
        self._before_drafts.append(self.slot.recurrent.state())

    def advance(self, tokens: int, drafts: int = 0) -> None:
        """A pass has computed these tokens. The recurrent layers only logged the last `drafts`."""
        self.computed += tokens
        self.slot.recurrent.logged = drafts

    def reject(self, count: int) -> None:
        """Drop the last tokens, which were drafts in the step that just ran. Call it before anything else is done."""
        recurrent, copies = self.slot.recurrent, self._before_drafts
        if count > (most := 0 if self.pending else min(self._drafts, recurrent.logged + len(copies))):
            raise ValueError(f"{count} tokens cannot be rejected: only the last {most} are open drafts.")
        self.computed -= count
        del self.tokens[len(self.tokens) - count :]
        if count <= recurrent.logged:
            recurrent.logged -= count
        else:
            recurrent.restore(copies[recurrent.logged - count], self.start + self.computed)
        self.expect_drafts(0)

    def trim(self, length: int) -> None:
        """Keep the first tokens."""
        del self.tokens[length:]
        if length < self.computed:
            self._uncompute(length)

    def _uncompute(self, count: int) -> None:
        """Roll back to `count` tokens. With recurrent state, the tokens after the last saved state become pending."""
        self._states = {at: state for at, state in self._states.items() if at <= count}
        self.prompts = [each for each in self.prompts if each.start < len(self.tokens)]
        kept = max(self._states)
        self._restore(kept if self.has_state else count, self._states[kept])
        self.answer_start, self.last_picks = min(self.answer_start, len(self.tokens)), None

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undo, on exit, all that is added and computed inside the block."""
        place, state, picks = self._place(), self.state(), self.last_picks
        try:
            yield
        finally:
            del self.tokens[place.length :]
            self._restore(place.computed, state)
            self.reseed(place.seed, place.draws)
            self.last_picks = picks

    def adopt(self, tokens: list[int], state: State) -> None:
        """Begin with tokens whose K and V have been copied in, and the state after them. Never rewind past them."""
        self.tokens, self._states = tokens, {len(tokens): state}
        self._restore(len(tokens), state)

    def hand_over(self) -> None:
        """The computed tokens have become part of the context, so the live tokens start after them."""
        del self.tokens[: self.computed]
        self._states, self.prompts = {0: self.state()}, []
        self.start += self.computed
        self.computed = 0

    def fork(self) -> "Sequence":
        """An independent copy, with a slot of its own."""
        other = Sequence(self._pool, self.start, None, self.fingerprint)
        other.slot.resize(self.model.backend.live_capacity(len(self.tokens)), 0)
        for layer in range(len(self.slot.full)):
            other.kv(layer, self.computed).copy_(self.kv(layer))
        other.tokens, other.answer_start, other.sampling = list(self.tokens), self.answer_start, self.sampling
        other._states, other.prompts = dict(self._states), self.prompts
        other._restore(self.computed, self.state())
        other.reseed(*self.random_state)
        return other
