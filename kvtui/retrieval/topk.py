"""The exact top n of all scores: what every search approximates."""

from torch import Tensor

from kvtui.kernels.partial import Partial
from kvtui.retrieval.contract import Facts, Supplies


class TopK:
    def __init__(self, supplies: Supplies) -> None:
        self._tiers, self._n = supplies.tiers, min(supplies.n, supplies.tiers.context.length)
        self._rows = self._tiers.on_device(supplies.job)
        self.facts = Facts(self._tiers.kernels.TOP_N, self._n, self._tiers.nbytes)

    def attend(self, layer: int, query: Tensor) -> Partial:
        return self._tiers.kernels.top_n(query, *self._rows[layer], self._n, self._tiers.shape.scale)
