"""The prefill: a generator that extends a prefix a chunk at a time, with exact attention over all that came before.

Texts, served prompts and chats that move into their context all use it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from kvtui.backends.cards import has_bfloat16
from kvtui.backends.kv import KV
from kvtui.backends.partial import LiveLse, Partial, empty_partial, merge
from kvtui.engine.prefix import Prefix, paged_split
from kvtui.engine.runner import ModelRunner
from kvtui.engine.sequence import Sequence
from kvtui.errors import KvtuiError
from kvtui.job import Job
from kvtui.kv.residency import KVResidency
from kvtui.retrieval.streaming.streamer import KVStreamer

QUERY_REACH = 256  # calibration queries stand up to this far past the context, as questions and answers will


class Held(NamedTuple):
    """A loaded context that has a prefix's first `tokens`, and whose retriever may hold their rows."""

    residency: KVResidency
    tokens: int


def prefill(
    runner: ModelRunner,
    prefix: Prefix,
    job: Job,
    held: Held | None = None,
    between_layers: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Compute the rest of the prefix's tokens, and yield after each block that is saved."""
    earlier = _EarlierRows(prefix, held)
    sequence = functools.cache(lambda: runner.new_sequence(prefix.length, prefix.state))
    yield from prefix.extend(lambda stop: _run_chunk(runner, prefix, sequence(), stop, earlier, job, between_layers))


def _run_chunk(
    runner: ModelRunner,
    prefix: Prefix,
    sequence: Sequence,
    stop: int,
    earlier: "_EarlierRows",
    job: Job,
    between_layers: Callable[[], None],
) -> None:
    """The chunk is the sequence's live tokens, and all before it is the context."""
    model, count = prefix.model, stop - prefix.length
    runner.reserve(sequence, count)
    streamers = earlier.streamers()

    def attend(layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        job.check()
        between_layers()
        prefix.observe(layer, query)
        partials = [streamer.attend(layer, query) for streamer in streamers]
        return functools.reduce(merge, partials) if partials else empty_partial(query)

    sequence.tokens += prefix.tokens[prefix.length : stop].tolist()
    try:
        logits = runner.forward(sequence, count, attend)
    finally:
        for streamer in streamers:
            streamer.settle()
    if not logits.isfinite().all():
        raise KvtuiError(
            f"The model overflowed in {model.identity.dtype} before token {stop:,}, so its cache would be useless. "
            f"Use --dtype {'bfloat16 or ' * has_bfloat16(model.device)}float32."
        )
    prefix.state = sequence.state()
    prefix.add([sequence.kv(layer) for layer in range(len(model.shape.layers))])
    sequence.hand_over()


class _EarlierRows:
    """The K and V before a chunk. A retriever's copy of the first ones is quicker to read than their blocks are."""

    def __init__(self, prefix: Prefix, held: Held | None) -> None:
        self._prefix, self._held = prefix, held
        self._streamer: KVStreamer | None = None

    def streamers(self) -> list[KVStreamer]:
        """For one chunk only: between chunks, another request may need the retriever's memory."""
        prefix, found, first = self._prefix, [], 0
        if self._held and self._held.tokens and (rows := self._held.residency.held_rows):
            first = self._held.tokens
            found.append(self._over_held(rows, first))
        if self._streamer and self._streamer.first != first:
            self._streamer = None
        if self._streamer:
            self._streamer.grow(prefix.length - first)
        elif prefix.length > first or prefix.blocks.tokens < len(prefix.tokens):  # this chunk reads it, or the next
            model = prefix.model
            self._streamer = KVStreamer(
                prefix.blocks.all, prefix.length - first, model.shape.scale, model.backend, first
            )
            self._streamer.allocate(prefix.split(first))
        return [*found, *filter(None, [self._streamer])]

    def _over_held(self, rows: list[KV], tokens: int) -> KVStreamer:
        model = self._prefix.model
        streamer = KVStreamer([rows], tokens, model.shape.scale, model.backend)
        if rows[0].keys.device == model.device:
            streamer.read_in_place()
        else:
            streamer.allocate(paged_split(model, tokens))
        return streamer


def prefill_work(tokens: int, parameters: int, attention_width: int) -> float:
    """Floating-point operations. `attention_width` is layers x heads x dim."""
    return 2.0 * tokens * (parameters + attention_width * tokens)
