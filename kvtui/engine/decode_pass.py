"""A decode pass: up to 16 tokens of any sequences over one context, through batch-invariant kernels.

Nothing here depends on how the tokens are divided among the sequences, so a CUDA graph can hold all of it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvtui.backends.digest import UNKNOWN
from kvtui.backends.kv import KV
from kvtui.backends.pass_table import FOLLOWS, PassTable, TableRows, TableSpan
from kvtui.engine.error_bar import ErrorBars
from kvtui.engine.layer_caches import FullCache, Observer
from kvtui.engine.sequence import Sequence
from kvtui.engine.watching import Watcher, WatchOptions
from kvtui.model.hook import DecodeCache, RecurrentSpan, final_states, run_model
from kvtui.retrieval.contract import AttendContext, Retriever


class Part(NamedTuple):
    """One sequence's part of a pass: its next `tokens` pending tokens."""

    sequence: Sequence
    tokens: int = 1
    drafts: int = 0  # how many of the last ones may be rejected
    previous: Tensor | None = None  # the picks of the token that precedes its last non-draft token
    hidden: bool = False  # whether the final hidden states are wanted
    late_drafts: Tensor | None = None  # as `BatchEntry.drafts`


class PassOutput(NamedTuple):
    """The results for all tokens of a pass, in the order of its parts. Any padding follows them."""

    logits: Tensor  # [tokens, vocabulary]
    hidden: Tensor | None  # [tokens, width], after the final norm
    error_bars: Tensor | None  # [tokens, 2, layers, heads]
    watched: list[Tensor] | None = None  # as `watching.digest` gives them
    picks: Tensor | None = None  # [tokens, layers, heads, n]


def pack(parts: list[Part], size: int) -> Tensor:
    """The pass's table, on the host, padded to `size` tokens."""
    spans = []
    for sequence, tokens, drafts, *_ in parts:
        slot, live = sequence.slot, sequence.computed
        ids, replayed = sequence.tokens[live : live + tokens], slot.recurrent.logged
        spans.append(TableSpan(slot.address, ids, sequence.start + live, live, slot.capacity, drafts, replayed))
    return PassTable.pack(spans, size)


def write_late_drafts(parts: list[Part], table: Tensor, size: int = 0) -> Tensor:
    """Copy drafts that are on the GPU over their placeholders. The table begins with the tokens, padded to `size`."""
    end = 0
    for part in parts:
        end += part.tokens
        if part.late_drafts is not None:
            table[end - part.drafts : end].copy_(part.late_drafts)
            if part is parts[-1] and end < size:
                table[end:size].copy_(part.late_drafts[-1:])
    return table


def write_previous(parts: list[Part], previous: Tensor) -> None:
    """Fill previous [tokens, layers, heads, n] with the picks that each part's first kept token is compared with."""
    end = 0
    for part in parts:
        end += part.tokens
        if part.previous is not None and part.previous.shape == previous.shape[1:]:
            previous[end - part.drafts - 1].copy_(part.previous)
        else:
            previous[end - part.drafts - 1].fill_(UNKNOWN)


class _Attention:
    """The attention hook of a decode pass. All its tokens share one call of the retriever in each layer."""

    def __init__(self, parts: list[Part], table: PassTable, context: AttendContext, observe: Observer | None) -> None:
        model, tokens = parts[0].sequence.model, len(table.ids)
        self._parts, self._table, self._context, self._backend = parts, table, context, model.backend
        self._observe, self._written = ErrorBars(tokens, observe), None
        if model.backend.reads_pass_table:  # its kernel that merges also writes the error bars
            self._written = table.ids.new_empty(
                tokens, 2, len(model.shape.layers), model.shape.heads, dtype=torch.float32
            )

    def error_bars(self) -> Tensor | None:
        return self._written if self._written is not None and self._observe.has_errors else self._observe.result()

    def _rows(self, number: int) -> TableRows | list[tuple[KV, int, int]]:
        caches = [part.sequence.slot.attention[number] for part in self._parts]
        if self._written is not None:
            bars = self._written[:, :, caches[0].layer] if isinstance(caches[0], FullCache) else None
            return TableRows(self._table.tokens, number, caches[0].kv, bars)
        return [
            (cache.kv, part.sequence.computed + (part.sequence.start if cache.window else 0), part.tokens)
            for cache, part in zip(caches, self._parts, strict=True)
        ]

    def __call__(self, module: Any, query: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        scale, number = float(options.get("scaling") or query.shape[-1] ** -0.5), module.layer_idx
        cache, attend = self._parts[0].sequence.slot.attention[number], self._backend.kernels.decode_attention
        given = query, (keys, values), self._rows(number), scale
        if not isinstance(cache, FullCache):
            return attend(*given, None, cache.sink, cache.window)[0]
        layer = cache.layer
        out, found, live = attend(*given, lambda live_lse: self._context(layer, query, live_lse), cache.sink)
        assert found is not None
        self._observe(layer, query, found, live)
        return out


def forward(
    parts: list[Part], table: PassTable, context: AttendContext, observe: Observer | None = None, layers: Any = None
) -> PassOutput:
    """Run the pass eagerly. The caller reserves room in the slots first, and advances the sequences afterwards.

    transformers' own recurrent layers use the first slot's states, unless other `layers` are given.
    """
    module = parts[0].sequence.model.module
    spans = [RecurrentSpan(part.sequence.slot.recurrent, part.tokens, part.drafts) for part in parts]
    cache, attend = DecodeCache(spans, table.spans, layers), _Attention(parts, table, context, observe)
    with final_states(module) as hidden:
        logits = run_model(module, table.ids, table.positions, cache, len(table.ids), kvtui_attend=attend)
    return PassOutput(logits, hidden[0], attend.error_bars())


def forward_watched(
    parts: list[Part],
    table: PassTable,
    retriever: Retriever,
    watch: WatchOptions,
    previous: Tensor | None = None,
    layers: Any = None,
) -> PassOutput:
    """`forward`, with each token's digest. A graph passes `previous`, and fills it before each replay."""
    watcher = Watcher(parts[0].sequence, retriever, watch, len(table.ids))
    output, attended = forward(parts, table, watcher.attend, watcher, layers), watcher.attended()
    picks = attended.picks.positions.unflatten(0, (len(table.ids), -1))
    if previous is None:
        write_previous(parts, previous := torch.full_like(picks, UNKNOWN))
    if len(picks) > 1:
        previous = torch.where(table.tokens[:, FOLLOWS, None, None, None] != 0, picks.roll(1, 0), previous)
    return output._replace(watched=watcher.digest(attended, previous, table.positions), picks=picks)
