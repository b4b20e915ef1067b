"""The three retrievers that the others are measured against."""

from torch import Tensor

from kvtui.backends import reference
from kvtui.backends.partial import LiveLse, Partial, Picks
from kvtui.backends.sketch import FIRST_KEYS
from kvtui.kv.residency import end_positions, rows_at
from kvtui.retrieval.contract import BuildContext, Retriever, RetrieverInfo, Watched, WatchedPass


class Full(Retriever):
    """Exact attention over the whole context, held on the device."""

    is_invariant = True

    def __init__(self, build: BuildContext) -> None:
        self._residency = residency = build.residency
        self._rows = residency.on_device(build.job)
        self.info = RetrieverInfo(
            residency.kernels.dense_name(residency.context.dtype), residency.context.length, residency.nbytes
        )

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        return self._residency.kernels.attend(query, *self._rows[layer], self._residency.shape.scale)

    def watch(self, n: int, opening: int, queries: int = 1) -> WatchedPass:
        shape, length = self._residency.shape, self._residency.context.length
        tracker = self._residency.kernels.tracker(len(self._rows), shape.heads, min(n, length), opening, queries)

        def attend(layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
            return tracker.attend(layer, query, *self._rows[layer], shape.scale, length)

        return WatchedPass(attend, lambda: Watched(*tracker.result()))


class TopK(Retriever):
    """The exact top n of all scores: what every search approximates."""

    def __init__(self, build: BuildContext) -> None:
        self._residency, self._n = build.residency, min(build.n, build.residency.context.length)
        self._rows = self._residency.on_device(build.job)
        self.info = RetrieverInfo(self._residency.kernels.TOP_N, self._n, self._residency.nbytes)

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        return self._residency.kernels.top_n(query, *self._rows[layer], self._n, self._residency.shape.scale)


class Window(Retriever):
    """Attends only to the context's first few and last keys, n in all, like a sliding window with sinks."""

    def __init__(self, build: BuildContext) -> None:
        self._residency = residency = build.residency
        first = min(FIRST_KEYS, build.n)
        positions = end_positions(residency.context.length, first, build.n - first)
        self._rows = [rows_at(residency, layer, positions) for layer in residency.layers]
        self._positions = positions.to(residency.device)
        self.info = RetrieverInfo(
            residency.kernels.dense_name(residency.context.dtype),
            len(positions),
            len(positions) * residency.token_bytes,
        )

    def attend(self, layer: int, query: Tensor, live: LiveLse | None = None) -> Partial:
        rows, scale = self._rows[layer], self._residency.shape.scale
        scores = reference.scores(query, rows.keys, scale)
        return self._residency.kernels.attend(query, *rows, scale)._replace(
            picks=Picks(self._positions.expand_as(scores), scores)
        )
