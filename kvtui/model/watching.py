"""What each head attended to at a step, cut down on the device to what a `Step` carries."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvtui.kernels import kernels_for, reference
from kvtui.kernels.digest import KEPT, SINK, TAIL, TEXT, UNKNOWN
from kvtui.kernels.partial import Partial, Picks
from kvtui.model.live import LiveTokens
from kvtui.retrieval.contract import Retriever
from kvtui.retrieval.watched import Watchable, Watched

ALTERNATIVES = 5


class Watching(NamedTuple):
    n: int  # how many picks a retriever that reads every key reports
    indices: bool = False


class Summary(NamedTuple):
    """Shaped and typed as in `messages.steps`, unless noted."""

    probability: Tensor  # [1]
    likeliest: Tensor  # int64 [ALTERNATIVES]
    likelihoods: Tensor
    metrics: Tensor  # float32; `kept` and `tail` are right only for a head with a tail
    positions: Tensor
    weights: Tensor
    indices: tuple[Tensor, ...]  # as `Indices`, or empty. Live scores may go on past the last live token


def _last(parts: list[Tensor]) -> Tensor:
    """[heads, queries, ...] for each layer -> the last query's, [layers, heads, ...]."""
    return torch.stack(parts)[:, :, -1].contiguous()


class Watcher:
    """For one forward pass, whose context it answers for and whose observer it is. It reports on the last token."""

    def __init__(self, live: LiveTokens, retriever: Retriever, watching: Watching, text_start: int) -> None:
        self._live, self._retriever, self._watching = live, retriever, watching
        self._watchable = retriever if isinstance(retriever, Watchable) else None
        self._opening = min(text_start, live.start)  # the sink and the template
        self._picks: list[Picks] = []
        self._lse: list[Tensor] = []
        self._live_lse: list[Tensor] = []
        self._read_lse: list[Tensor] = []
        self._opening_scores: list[Tensor] = []
        self._queries: list[Tensor] = []

    def attend(self, layer: int, query: Tensor) -> Partial:
        if self._watchable:
            context, opening, read = self._watchable.watch(layer, query, self._watching.n, self._opening)
        else:
            context, opening, read = Watched(self._retriever.attend(layer, query))
        picks = context.picks
        assert picks is not None
        if query.shape[1] > 1:  # a prompt's picks in all layers can take gigabytes
            picks, query = Picks(*(part[:, -1:].clone() for part in picks)), query[:, -1:].clone()
        self._picks.append(picks)
        self._lse.append(context.lse)
        self._queries.append(query)
        if opening is not None:
            self._opening_scores.append(opening)
        if read is not None:
            self._read_lse.append(read)
        return context

    def __call__(self, layer: int, query: Tensor, context: Partial, live: Partial) -> None:
        self._live_lse.append(live.lse)

    def summary(self, logits: Tensor, token: Tensor, previous: Tensor | None) -> tuple[Summary, Tensor]:
        """Also the positions picked [layers, heads, n], which are the next step's `previous`."""
        picks = Picks(*(_last(list(part)) for part in zip(*self._picks, strict=True)))
        context, live = _last(self._lse), _last(self._live_lse)
        if previous is None or previous.shape != picks.positions.shape:
            previous = torch.full_like(picks.positions, UNKNOWN)
        digest = kernels_for(logits.device).digest(picks, context, live, previous, self._opening, self._live.newest())
        self._count_unpicked_keys(digest.metrics, context, live)
        # Not `softmax`, which on CUDA gives a whole row to one block of threads.
        odds = (logits.float() - logits.max()).exp_()
        shares = odds.div_(odds.sum())
        likelihoods, likeliest = shares.topk(ALTERNATIVES)
        indices = self._indices(picks) if self._watching.indices else ()
        return Summary(shares.gather(0, token), likeliest, likelihoods, *digest, indices), picks.positions

    def _count_unpicked_keys(self, metrics: Tensor, context: Tensor, live: Tensor) -> None:
        """A digest takes for tail what was read without being picked."""
        if self._opening_scores:
            total = torch.logaddexp(context, live)
            metrics[SINK].copy_((_last(self._opening_scores) - total[..., None]).exp().sum(-1))
            metrics[TEXT].copy_(((context - total).exp() - metrics[SINK]).clamp_(min=0))
            metrics[KEPT].fill_(1.0)
            metrics[TAIL].zero_()
        elif self._read_lse:
            total = torch.logaddexp(context, live)
            metrics[TAIL].copy_(((context - total).exp() - (_last(self._read_lse) - total).exp()).clamp_(min=0))

    def _indices(self, picks: Picks) -> tuple[Tensor, ...]:
        live = self._live
        reach = live.capacity if picks.scores.is_cuda else live.count  # a graph's shapes are fixed
        live_scores = [
            reference.scores(query, rows.keys[:, :reach], live.model.shape.scale)
            for query, rows in zip(self._queries, live.rows, strict=True)
        ]
        return picks.positions.int(), picks.scores, _last(self._queries).half(), _last(live_scores).half()
