"""One forward pass over the flat tokens of several sequences.

The weights see all tokens at once. Attention over live tokens and recurrent layers take each sequence's span in turn.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvtui.backends.kv import KV
from kvtui.backends.partial import Partial, Picks
from kvtui.engine.batch import BatchEntry, StepOutput
from kvtui.engine.layer_caches import AttentionMetadata, Observer
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import Watcher
from kvtui.job import Job
from kvtui.model.hook import BatchCache, SequenceStates, run_model
from kvtui.retrieval.contract import AttendContext


class Span(NamedTuple):
    """One sequence's part of a pass: its next `tokens` pending tokens."""

    sequence: Sequence
    tokens: int
    context: AttendContext
    observe: Observer | None = None
    keep: int = 1  # how many of its last tokens get logits
    job: Job | None = None  # can stop the pass between two layers


class ModelInputs(NamedTuple):
    """All that changes from one pass to the next. They are views of one tensor, so one copy brings them to a GPU."""

    addresses: Tensor | None  # [sequences, layers, 2], only in a CUDA graph: see `Slot.addresses`
    computed: Tensor  # [sequences]: how many live tokens each slot holds
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]

    @staticmethod
    def pack(sequences: list[Sequence], counts: list[int], with_addresses: bool = False) -> Tensor:
        """On the host."""
        flat: list[int] = []
        for each in sequences if with_addresses else ():
            flat += each.slot.addresses
        flat += [each.computed for each in sequences]
        for each, count in zip(sequences, counts, strict=True):
            flat += each.tokens[each.computed : each.computed + count]
        for each, count in zip(sequences, counts, strict=True):
            flat += range(each.start + each.computed, each.start + each.computed + count)
        return torch.from_numpy(np.array(flat, np.int64))  # several times faster than `torch.tensor`

    @staticmethod
    def unpack(flat: Tensor, counts: list[int]) -> "ModelInputs":
        sizes = len(counts), sum(counts), sum(counts)
        addresses, *rest = flat.split([len(flat) - sum(sizes), *sizes])
        return ModelInputs(addresses.view(len(counts), -1, 2) if len(addresses) else None, *rest)

    @staticmethod
    def of(sequences: list[Sequence], counts: list[int]) -> "ModelInputs":
        return ModelInputs.unpack(ModelInputs.pack(sequences, counts).to(sequences[0].model.device), counts)


class _Attention:
    """The attention hook of one pass. Spans over the same context share one call of its retriever in each layer."""

    def __init__(self, spans: list[Span], inputs: ModelInputs) -> None:
        self._spans, self._counts = spans, [span.tokens for span in spans]
        self._metadata = [
            AttentionMetadata(
                span.sequence.computed,
                span.sequence.start + span.sequence.computed,
                inputs.computed[index : index + 1],
                inputs.positions[begin : begin + 1],
                None if inputs.addresses is None else inputs.addresses[index],
            )
            for index, (span, begin) in enumerate(zip(spans, itertools.accumulate([0, *self._counts]), strict=False))
        ]

    def __call__(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
        queries, new_keys, new_values = (_split(each, self._counts) for each in (query, keys, values))
        found: dict[int, Partial] = {}  # by span

        def context(index: int, layer: int, _: Tensor) -> Partial:
            if index not in found:
                attend = self._spans[index].context
                group = [at for at, span in enumerate(self._spans) if span.context == attend]
                partial = attend(layer, _join([queries[at] for at in group]))
                found.update(zip(group, _split_partial(partial, [self._counts[at] for at in group]), strict=True))
            return found[index]

        out = []
        for index, (span, at) in enumerate(zip(self._spans, self._metadata, strict=True)):
            if span.job:
                span.job.check()
            cache, new = span.sequence.slot.attention[module.layer_idx], KV(new_keys[index], new_values[index])
            out.append(cache.attend(queries[index], new, scale, at, functools.partial(context, index), span.observe))
        return _join(out)


def _split(flat: Tensor, counts: list[int]) -> list[Tensor]:
    """[heads, tokens, ...] -> each span's part."""
    return [flat] if len(counts) == 1 else [part.contiguous() for part in flat.split(counts, dim=1)]


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _split_partial(whole: Partial, counts: list[int]) -> list[Partial]:
    if len(counts) == 1:
        return [whole]
    absent = [None] * len(counts)
    picks = map(Picks, *(_split(each, counts) for each in whole.picks)) if whole.picks else absent
    read = absent if whole.read is None else _split(whole.read, counts)
    return list(map(Partial, _split(whole.out, counts), _split(whole.lse, counts), picks, read))


def forward(spans: list[Span], inputs: ModelInputs, states: list[SequenceStates] | None = None) -> list[Tensor]:
    """Each span's logits [keep, vocabulary]. The slots need room for the tokens, and the caller counts them.

    The recurrent layers use the slots' own states, unless others are given.
    """
    states = states or [SequenceStates(span.tokens, span.sequence.slot.recurrent.cache) for span in spans]
    ends = itertools.accumulate(span.tokens for span in spans)
    kept = [at for span, end in zip(spans, ends, strict=True) for at in range(end - span.keep, end)]
    are_last = kept[0] == len(inputs.ids) - len(kept)
    keep = len(kept) if are_last else torch.tensor(kept, device=inputs.ids.device)
    module, attend = spans[0].sequence.model.module, _Attention(spans, inputs)
    logits = run_model(module, inputs.ids, inputs.positions, BatchCache(states), keep, kvtui_attend=attend)
    return list(logits.split([span.keep for span in spans]))


def forward_entries(
    entries: list[BatchEntry],
    counts: list[int],
    inputs: ModelInputs,
    last_picks: list[Tensor | None],
    states: list[SequenceStates] | None = None,
) -> list[StepOutput]:
    """The pass whose logits are sampled, with what the watched entries attended to. A CUDA graph holds all of it."""
    watchers = [entry.watch and Watcher(entry.sequence, entry.retriever, entry.watch) for entry in entries]
    spans = [
        Span(
            entry.sequence,
            count,
            (watcher or entry.retriever).attend,
            watcher or entry.observe,
            entry.keep,
            entry.job if count > 1 else None,  # a stop in mid-answer keeps the token
        )
        for entry, count, watcher in zip(entries, counts, watchers, strict=True)
    ]
    found = zip(forward(spans, inputs, states), watchers, last_picks, itertools.accumulate(counts), strict=True)
    outputs = []
    for logits, watcher, previous, end in found:
        watched, picks = watcher.digest(previous, inputs.positions[end - 1 : end]) if watcher else ([], None)
        outputs.append(StepOutput(logits, [watched] if watcher else [], None if picks is None else picks[None]))
    return outputs
