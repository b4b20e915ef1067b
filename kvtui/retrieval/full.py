"""Exact attention over the whole context, held on the device."""

from torch import Tensor

from kvtui.kernels.partial import Partial
from kvtui.retrieval.contract import Facts, Supplies
from kvtui.retrieval.watched import Watched


class Full:
    def __init__(self, supplies: Supplies) -> None:
        self._tiers = tiers = supplies.tiers
        self._rows = tiers.on_device(supplies.job)
        self.facts = Facts(tiers.kernels.dense_name(tiers.context.dtype), tiers.context.length, tiers.nbytes)

    def attend(self, layer: int, query: Tensor) -> Partial:
        return self._tiers.kernels.attend(query, *self._rows[layer], self._tiers.shape.scale)

    def watch(self, layer: int, query: Tensor, n: int, opening: int) -> Watched:
        tiers, rows = self._tiers, self._rows[layer]
        tracker = tiers.kernels.tracker(len(query), min(n, rows.tokens), opening)
        out, lse, _ = tracker.attend(query, *rows, tiers.shape.scale, rows.tokens)
        picks, opening_scores = tracker.result()
        return Watched(Partial(out, lse, picks), opening_scores)
