"""One conversation's tokens after the context, and all that the model keeps of them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.engine.layer_caches import AttentionMetadata, FullCache, SlidingCache, State
from kvtui.errors import KvtuiError
from kvtui.kv.manifest import FORMAT_VERSION, Versioned
from kvtui.kv.tensors import read_file, save_tensors
from kvtui.messages import Sampling
from kvtui.model.config import SLIDING
from kvtui.model.hook import RecurrentStates
from kvtui.model.loading.loader import Model

KEPT_STATES = 4  # beside the context's own. One is about 50 MB for a hybrid of 9B parameters


class Snapshot(NamedTuple):
    """A place in a sequence to go back to."""

    length: int = 0
    computed: int = 0
    seed: int | None = None
    draws: int = 0  # the random numbers taken from that seed


class _Header(Versioned, frozen=True):
    fingerprint: str
    place: Snapshot
    answer_start: int
    sampling: Sampling


class Sequence:
    """The first `computed` of `tokens` are in the caches. The runner computes the rest before it samples."""

    def __init__(self, model: Model, start: int = 0, state: State | None = None, fingerprint: str = "") -> None:
        """It follows a context of `start` tokens, which left the layers in `state`."""
        self.model, self.start, self.fingerprint = model, start, fingerprint
        self.tokens: list[int] = []
        self.computed = self.capacity = self.answer_start = 0
        self.sampling = Sampling()
        self.last_picks: Tensor | None = None  # so that the inspector can tell which picks are new
        self.full = [FullCache(model, layer) for layer in range(len(model.shape.layers))]
        kinds = model.config.layer_kinds
        self.attention: dict[int, FullCache | SlidingCache] = {  # by the model's number for the layer
            **dict(zip(model.shape.layers, self.full, strict=True)),
            **{number: SlidingCache(model, number) for number, kind in enumerate(kinds) if kind == SLIDING},
        }
        self.recurrent = RecurrentStates(kinds, model.device, torch.float32)
        self.has_state = len(self.full) < len(kinds)
        self._states = {0: state or {}}  # by the count of tokens computed
        self._counters = torch.zeros(2, 1, dtype=torch.int64, device=model.device)  # `computed`, and its position
        self.rewind(Snapshot())

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def nbytes(self) -> int:
        return sum(cache.kv.nbytes for cache in self.full)

    @property
    def cursor(self) -> AttentionMetadata:
        return AttentionMetadata(self.computed, self.start + self.computed, *self._counters)

    def advance(self, count: int) -> None:
        self._counters += count
        self.computed += count

    def resize(self, capacity: int) -> None:
        self.capacity = min(self.capacity, capacity)  # what every layer has, should memory run out half way
        for cache in self.full:
            cache.resize(capacity, self.computed)
        self.capacity = capacity

    def draw(self) -> float:
        """The next uniform number in [0, 1). Another seed starts its own series; with none, no series repeats."""
        if self._seed != self.sampling.seed:
            self.reseed(self.sampling.seed, 0)
        self._draws += 1
        return self._random.random()

    @property
    def random_state(self) -> tuple[int | None, int]:
        return self._seed, self._draws

    def reseed(self, seed: int | None, draws: int) -> None:
        self._seed, self._draws, self._random = seed, draws, random.Random(seed)
        for _ in range(draws):
            self._random.random()

    def state(self) -> State:
        """A copy of the recurrent and sliding-window state."""
        states = (cache.state() for cache in (self.recurrent, *self.attention.values()))
        return {name: tensor for state in states for name, tensor in state.items()}

    def _restore(self, computed: int, state: State) -> None:
        for cache in (self.recurrent, *self.attention.values()):
            cache.restore(state, self.start + computed)
        self._count_from(computed)

    def _count_from(self, computed: int) -> None:
        self.computed = computed
        self._counters.copy_(torch.tensor([[computed], [self.start + computed]]))

    def _place(self) -> Snapshot:
        return Snapshot(len(self.tokens), self.computed, self._seed, self._draws)

    def snapshot(self) -> Snapshot:
        """A place to rewind to. Rewinding to one of the last few computes nothing, on any architecture."""
        if self.has_state and self.computed not in self._states:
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
        """The state after that many tokens, if it is at hand. Nothing changes its tensors."""
        if computed == self.computed:
            self.snapshot()
        return self._states.get(computed) if self.has_state else {}

    def kv(self, layer: int, count: int | None = None) -> KV:
        """A view of one full-attention layer's first `count` rows, or of the computed ones.

        To write rows, reserve their room first. The view is good until the next pass or reservation of any sequence.
        """
        return self.full[layer].kv.between(0, self.computed if count is None else count)

    def rows(self, start: int) -> State:
        """A copy of the K and V of the computed tokens from `start` on: [layers, KV heads, tokens, dim]."""
        keys, values = zip(*(cache.kv.between(start, self.computed) for cache in self.full), strict=True)
        return {"keys": torch.stack(keys), "values": torch.stack(values)}

    def splice(self, kept: int, rows: list[State], state: State, tokens: list[int], place: Snapshot) -> None:
        """Become `tokens` at `place`, computing nothing: `rows` follow the first `kept`. Reserve their room first."""
        self._states = {at: each for at, each in self._states.items() if at <= kept}
        for each in rows:
            start, kept = kept, kept + each["keys"].shape[2]
            for cache, keys, values in zip(self.full, each["keys"], each["values"], strict=True):
                cache.kv.between(start, kept).copy_(KV(keys, values))
        self.tokens, self.answer_start, self.last_picks = tokens, len(tokens), None
        self._restore(place.computed, state)
        self.reseed(place.seed, place.draws)

    def trim(self, length: int) -> None:
        """Keep the first tokens."""
        del self.tokens[length:]
        if length < self.computed:
            self._uncompute(length)

    def _uncompute(self, count: int) -> None:
        """A state cannot be wound back, so the tokens after the last one that was kept become pending again."""
        self._states = {at: state for at, state in self._states.items() if at <= count}
        kept = max(self._states)
        self._restore(kept if self.has_state else count, self._states[kept])
        self.answer_start, self.last_picks = min(self.answer_start, len(self.tokens)), None

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever is added and computed meanwhile is undone."""
        place, state, picks = self._place(), self.state(), self.last_picks
        try:
            yield
        finally:
            del self.tokens[place.length :]
            self._restore(place.computed, state)
            self.reseed(place.seed, place.draws)
            self.last_picks = picks

    def adopt(self, tokens: list[int], state: State) -> None:
        """Begin with tokens whose K and V have been copied in, and the state after them. It never goes back further."""
        self.tokens, self._states = tokens, {len(tokens): state}
        self._restore(len(tokens), state)

    def hand_over(self) -> None:
        """The computed tokens have become part of the context, so the live tokens start after them."""
        del self.tokens[: self.computed]
        self.start += self.computed
        self._states = {0: self.state()}
        self._count_from(0)

    def fork(self) -> "Sequence":
        """A copy that shares nothing that changes."""
        other = Sequence(self.model, self.start, None, self.fingerprint)
        other._fill(self.tokens, self._live_kv(), self.state(), self._header())
        other._states = dict(self._states)
        return other

    def save(self, path: Path) -> None:
        keys, values = (torch.stack(rows) for rows in zip(*self._live_kv(), strict=True))
        tensors = {"tokens": torch.tensor(self.tokens, dtype=torch.int32), "keys": keys, "values": values}
        save_tensors(path, tensors | self.state(), self._header())

    def load(self, path: Path) -> None:
        """Into a new sequence on the context that the saved one followed."""
        if self.capacity:  # graphs and kept states would belong to its own tokens
            raise ValueError("Only a new sequence can load a saved one.")
        header, tensors = read_file(path, _Header)
        if header.fingerprint != self.fingerprint:
            raise KvtuiError(f"{path} follows the cache {header.fingerprint}, not {self.fingerprint}. Open that one.")
        layers = list(map(KV, tensors.pop("keys"), tensors.pop("values")))
        self._fill(tensors.pop("tokens").tolist(), layers, tensors, header)

    def _live_kv(self) -> list[KV]:
        return [cache.kv.between(0, self.computed) for cache in self.full]

    def _header(self) -> _Header:
        return _Header(FORMAT_VERSION, self.fingerprint, self._place(), self.answer_start, self.sampling)

    def _fill(self, tokens: list[int], layers: list[KV], state: State, header: _Header) -> None:
        _, computed, seed, draws = header.place
        self.resize(self.model.backend.live_capacity(len(tokens)))
        for cache, kv in zip(self.full, layers, strict=True):
            cache.kv.between(0, computed).copy_(kv)
        self.tokens, self.answer_start, self.sampling = list(tokens), header.answer_start, header.sampling
        self._restore(computed, state)
        self.reseed(seed, draws)
