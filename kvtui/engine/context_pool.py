"""The contexts that are loaded: the text's own, and those that prompts have grown into."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from kvtui.corpus.tokens import TokenisedText
from kvtui.engine.decode import Pause, Steps
from kvtui.engine.grown import MIN_RETRIEVED_TOKENS, GrownContext
from kvtui.engine.loaded_context import LoadedContext
from kvtui.engine.prefill import Held
from kvtui.engine.prefix import Prefix
from kvtui.engine.runner import ModelRunner
from kvtui.job import Job
from kvtui.kv.blocks import common_length
from kvtui.kv.residency import DoesNotFit
from kvtui.kv.sketches import ContextSketches
from kvtui.messages import Settings

_IDLE_CONTEXTS = 8


class ContextPool:
    """Idle contexts stay loaded for a chat's next turn, and give way when memory is short."""

    between_layers: Callable[[], None] | None = None  # of a prefill: the scheduler keeps its streams going there

    def __init__(self, runner: ModelRunner, text: LoadedContext | None) -> None:
        self.runner, self.text = runner, text
        self.prefixes: list[Prefix] = []  # of the running requests, in the order of their arrival
        self._grown: dict[str, LoadedContext] = {}  # by fingerprint, the least recently used first
        self._users = Counter[LoadedContext]()

    @property
    def loaded(self) -> list[LoadedContext]:
        return [*self._grown.values(), *filter(None, [self.text])]

    def grown(self, prefix: Prefix, length: int) -> LoadedContext:
        """The context of the prefix's first tokens. It replaces the one that the same chat had a few turns ago."""
        if found := self._grown.get(prefix.name_at(length)):
            return found
        text, none = self.text if prefix.base else None, np.zeros(0, np.int32)
        context = GrownContext(prefix, length)
        self._close(lambda each: common_length(context.tokens, each.text.ids) == each.context.length)
        files = text.text.files if text else []
        loaded = LoadedContext(self.runner, context, TokenisedText(context.tokens, none, files, "", [], "", none))
        loaded.residency.sketches = ContextSketches(context, self.runner.model.device, context.sketches)
        return loaded

    @contextmanager
    def using(self, loaded: LoadedContext) -> Iterator[None]:
        """Afterwards the contexts that were used last stay, up to one window's worth of tokens."""
        if loaded is not self.text:
            self._grown.pop(loaded.context.fingerprint, None)
            self._grown[loaded.context.fingerprint] = loaded
        self._users[loaded] += 1
        try:
            yield
        finally:
            self._users -= Counter([loaded])
            kept, room = set[LoadedContext](), self.runner.model.window
            for each in reversed(self._grown.values()):
                if MIN_RETRIEVED_TOKENS <= each.context.length <= room and len(kept) < _IDLE_CONTEXTS:
                    kept.add(each)
                    room -= each.context.length
            self._close(lambda each: each not in kept)

    def longest_held(self, prefix: Prefix) -> Held | None:
        """The retriever's copy of the most of this prefix's rows, which a prefill reads faster than the blocks."""
        computed = prefix.tokens[: prefix.length]
        candidates = (
            each for each in self.loaded if each.residency.held_rows and (prefix.base or each is not self.text)
        )
        found = (Held(each.residency, common_length(computed, each.text.ids)) for each in candidates)
        return max(found, key=lambda each: each.tokens, default=None)

    def build_retriever(self, loaded: LoadedContext, settings: Settings, job: Job) -> Steps[None]:
        """If it does not fit, idle contexts give way. If it still does not, it waits for other requests to end."""
        if not loaded.residency.is_held and not loaded.residency.fits_on_device:
            self.free_memory(loaded)
        while True:
            try:
                loaded.pool.get(settings, job)
                return
            except DoesNotFit:
                if not self._other_holders(loaded):
                    raise
            while (others := self._other_holders(loaded)) and all(self._users[each] for each in others):
                yield Pause.WAITING
            self.free_memory(loaded)

    def free_memory(self, but: LoadedContext | None = None) -> None:
        """Of every context that no request uses."""
        self._close(lambda _: True)
        if self.text and not self._users[self.text] and self.text is not but:
            self.text.pool.clear()
        self.runner.model.backend.release()

    def _other_holders(self, but: LoadedContext) -> list[LoadedContext]:
        return [each for each in self.loaded if each.residency.is_held and each is not but]

    def _close(self, is_unwanted: Callable[[LoadedContext], bool]) -> None:
        for name, each in list(self._grown.items()):
            if not self._users[each] and is_unwanted(each):
                self._grown.pop(name).pool.drop_all()  # a chat may still refer to the context
