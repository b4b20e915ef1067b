"""Observers of a forward pass: what each head attended to, cut down to what a `Step` carries, and the queries."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.backends.digest import KEPT, SINK, TAIL, TEXT
from kvtui.backends.elementwise import logaddexp
from kvtui.backends.partial import Partial, Picks
from kvtui.backends.sketch import FIRST_KEYS
from kvtui.engine.sequence import Sequence
from kvtui.messages import Indices
from kvtui.retrieval.contract import Retriever

ALTERNATIVES = 5


class WatchOptions(NamedTuple):
    n: int  # how many picks a retriever that reads every key reports
    indices: bool = False
    text_start: int = FIRST_KEYS  # the keys before it are the attention sink and the chat template


class StepSummary(NamedTuple):
    """Shaped and typed as in `messages.steps`, unless noted."""

    probability: Tensor  # [1]
    likeliest: Tensor  # int64 [ALTERNATIVES]
    likelihoods: Tensor
    metrics: Tensor  # float32; `kept` and `tail` are right only for a head with a tail
    positions: Tensor
    weights: Tensor
    indices: tuple[Tensor, ...]  # the positions, scores and queries of `Indices`, or empty


class Attended(NamedTuple):
    """What some tokens' heads read. Each lse is [tokens * layers, heads], and there are n picks for each of those."""

    picks: Picks
    context: Tensor
    live: Tensor
    read: Tensor | None  # as in `Partial`
    opening: Tensor | None = None  # as in `Watched`


def by_token(layers: Tensor) -> Tensor:
    """[layers, heads, tokens, ...] -> [tokens * layers, heads, ...]."""
    return layers.movedim(2, 0).flatten(0, 1).contiguous()


class Watcher:
    """Wraps the retriever for one pass, and records what each head read for the pass's last `tokens`."""

    def __init__(self, sequence: Sequence, retriever: Retriever, options: WatchOptions, tokens: int = 1) -> None:
        self._sequence, self._with_indices, self._tokens = sequence, options.indices, tokens
        self._opening = min(options.text_start, sequence.start)
        self.attend, self._result = retriever.watch(options.n, self._opening, tokens)
        self._layers: list[tuple[Tensor, Tensor, Tensor, Picks | None, Tensor | None]] = []

    def __call__(self, layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        picks = context.picks
        if picks and query.shape[1] > self._tokens:  # a prompt's picks in all layers can take gigabytes
            picks = Picks(*(part[:, -self._tokens :].clone() for part in picks))
        self._layers.append((query, context.lse, live.lse, picks, context.read))

    def _last(self, parts: Iterable[Tensor]) -> Tensor:
        return by_token(torch.stack(list(parts))[:, :, -self._tokens :])

    def _tracked(self, tracked: Tensor) -> Tensor:
        return by_token(tracked.unflatten(1, (-1, self._tokens)))

    def attended(self) -> Attended:
        """Stack what the layers recorded. Call it after the pass."""
        _, *lse, picked, read = zip(*self._layers, strict=True)
        seen, (context, live) = self._result(), map(self._last, lse)
        picks = Picks(*map(self._tracked, seen.picks) if seen.picks else map(self._last, zip(*picked, strict=True)))
        opening = None if seen.opening is None else self._tracked(seen.opening)
        return Attended(picks, context, live, None if read[0] is None else self._last(read), opening)

    def digest(self, attended: Attended, previous: Tensor, positions: Tensor) -> list[Tensor]:
        queries = self._last(each[0] for each in self._layers).float() if self._with_indices else None
        return digest(self._sequence, attended, queries, previous, self._opening, positions)


def digest(
    sequence: Sequence, attended: Attended, queries: Tensor | None, previous: Tensor, opening: int, positions: Tensor
) -> list[Tensor]:
    """Tensors [tokens, ...] for `summarise`, of the tokens at `positions`. With queries, the indices are sent too.

    `previous` [tokens, layers, heads, n] are the positions that the token before each one picked, or UNKNOWN.
    """
    (picks, context, live), size = attended[:3], previous.shape[:2]
    newest = positions[:, None].expand(size).flatten()
    found = sequence.model.backend.kernels.digest(picks, context, live, previous.flatten(0, 1), opening, newest)
    _count_unpicked_keys(found.metrics, attended)
    for layer, cache in enumerate(sequence.slot.full):
        if cache.sink is not None:  # its mass came with the live tokens', and is shown with the first tokens'
            rows = slice(layer, None, size[1])
            found.metrics[SINK, rows] += (cache.sink[:, 0] - logaddexp(context[rows], live[rows])).exp_()
    indices = () if queries is None else (picks.positions.int(), picks.scores, queries)
    metrics = found.metrics.unflatten(1, size).transpose(0, 1).contiguous()
    return [metrics, *(each.unflatten(0, size) for each in (*found[1:], *indices))]


def likeliest(sequence: Sequence, logits: Tensor, token: Tensor) -> list[Tensor]:
    """The start of a `StepSummary`, still on the device."""
    return list(sequence.model.backend.kernels.likeliest(logits, token, ALTERNATIVES))


def summarise(likeliest: list[Tensor], watched: list[Tensor], lasting: bool = False) -> StepSummary:
    """Bring a finished step's results to the host. Unless it is `lasting`, the next step may overwrite them."""
    found = [each.to("cpu", copy=lasting) for each in (*likeliest, *watched)]
    brief, indices = found[: len(StepSummary._fields) - 1], found[len(StepSummary._fields) - 1 :]
    return StepSummary._make([*brief, tuple(indices)])


class IndicesMaker:
    """Makes the `Indices` of one answer's steps, so that each live token's key is sent once."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence, self._sent = sequence, 0

    def __call__(self, summary: StepSummary | None, computed: int) -> Indices | None:
        """`computed` counts the live tokens that the step's token followed."""
        if summary is None or not summary.indices:
            return None
        sequence, first, layers = self._sequence, self._sent, range(len(self._sequence.model.shape.layers))
        self._sent = computed
        keys = torch.stack([sequence.kv(at, computed).keys[:, first:] for at in layers]).cpu()
        arrays = (*summary.indices, keys.permute(2, 0, 1, 3).float())
        positions, scores, queries, new_keys = (each.numpy().tobytes() for each in arrays)
        return Indices(positions, scores, queries, new_keys, first, sequence.model.shape.scale)


def _count_unpicked_keys(metrics: Tensor, attended: Attended) -> None:
    """The digest counts all mass beyond the picks as tail. Move that of keys which were read exactly."""
    _, context, live, read, opening = attended
    if opening is not None:
        total = logaddexp(context, live)
        metrics[SINK].copy_((opening - total[..., None]).exp_().sum(-1))
        metrics[TEXT].copy_((context - total).exp_().sub_(metrics[SINK]).clamp_(min=0))
        metrics[KEPT].fill_(1.0)
        metrics[TAIL].zero_()
    elif read is not None:
        total = logaddexp(context, live)
        tail = ((context - total).exp_() - (read - total).exp_()).clamp_(min=0)
        metrics[TEXT].add_(metrics[TAIL] - tail).clamp_(min=0)  # a pick may be a key of the tail
        metrics[TAIL].copy_(tail)


class Recorded(NamedTuple):
    query: Tensor  # [heads, tokens, dim]
    live: Partial  # what the live tokens gave each query


class QueryRecorder:
    """An observer that keeps each layer's queries."""

    def __init__(self, layers: int) -> None:
        self._chunks: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in range(layers)]

    def __call__(self, layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        self._chunks[layer].append((query.clone(), live.out, live.lse))

    def queries(self) -> list[Tensor]:
        return [self.layer(layer).query for layer in range(len(self._chunks))]

    def layer(self, layer: int) -> Recorded:
        query, out, lse = (torch.cat(parts, dim=1) for parts in zip(*self._chunks[layer], strict=True))
        return Recorded(query, Partial(out, lse))
