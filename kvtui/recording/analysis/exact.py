"""What needs the cache: recall when another query stands in, and attention error against n.

Both score every key of the context, so they run on a sample of steps, and on one KV head at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvtui.recording.analysis import topics
from kvtui.recording.analysis.cache import Cache
from kvtui.recording.analysis.overlap import ONE_LAYER
from kvtui.recording.analysis.picks import Grid
from kvtui.recording.analysis.report import Axis, Curves, Missing, Series, Table, log_share_axis, pooled, ratio

MULTIPLES = np.array([1, 2, 4, 8])
MOST_KEYS = 4096


class Queries(NamedTuple):
    own: np.ndarray  # [layers, heads, dim]
    before: np.ndarray | None  # of the same answer's previous step


def affordable_steps(tokens: int) -> int:
    return min(16, max(2, 2**22 // tokens))


def strongest(scores: np.ndarray, count: int) -> np.ndarray:
    """[queries, tokens] -> the positions of the best [queries, count], best first."""
    best = np.argpartition(scores, -count)[:, -count:]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)


def recall(wanted: np.ndarray, order: np.ndarray, fetched: np.ndarray) -> np.ndarray:
    """[queries, fetched]: the share of the mask `wanted` [queries, tokens] among the first so many of `order`."""
    found = np.take_along_axis(wanted, order[:, : fetched[-1]], 1).cumsum(1)
    return found[:, fetched - 1] / wanted.sum(1, keepdims=True)


def errors(scores: np.ndarray, values: np.ndarray, orders: Sequence[np.ndarray], sizes: np.ndarray) -> np.ndarray:
    """[orders, queries, sizes]: the relative error of attention over the first keys of each order [queries, keys]."""
    weights = np.exp(scores - scores.max(1, keepdims=True))
    exact = weights @ values / weights.sum(1, keepdims=True)  # [queries, dim]
    distances = np.empty((len(orders), len(scores), len(sizes)))
    for which, order in enumerate(orders):
        kept = np.take_along_axis(scores, order, 1)
        out, mass, top = np.zeros_like(exact), np.zeros_like(kept[:, :1]), kept[:, :1]
        for column, (start, stop) in enumerate(zip([0, *sizes[:-1]], sizes, strict=True)):
            # A few random keys may all lie so far below the best that their weights beside it would be 0.
            earlier, top = top, kept[:, :stop].max(1, keepdims=True)
            added, shrink = np.exp(kept[:, start:stop] - top), np.exp(earlier - top)
            # A query at a time, so that its rows stay in the processor's cache.
            mixed = [each @ values.take(at, 0) for each, at in zip(added, order[:, start:stop], strict=True)]
            out = out * shrink + mixed
            mass = mass * shrink + added.sum(1, keepdims=True)
            distances[which, :, column] = np.linalg.norm(out / mass - exact, axis=1)
    return distances / np.maximum(np.linalg.norm(exact, axis=1, keepdims=True), 1e-12)


class Exact:
    def __init__(self, grid: Grid, n: int, cache: Cache, samples: Sequence[Queries], note: str) -> None:
        self._grid, self._n, self._cache, self._note = grid, min(n, grid.tokens), cache, note
        self._own = np.stack([sample.own for sample in samples], 2)  # [layers, heads, steps, dim]
        self._follows = np.array([sample.before is not None for sample in samples])
        self._before = np.stack([sample.own if sample.before is None else sample.before for sample in samples], 2)
        self._fetched = np.minimum(MULTIPLES * n, grid.tokens)
        self._sizes = np.unique(np.minimum(2 ** np.arange(MOST_KEYS.bit_length()), grid.tokens))
        self._random = np.random.default_rng(0)
        self._by_layer, self._by_step, self._by_ranking = np.zeros((3, len(grid.layers), len(MULTIPLES)))  # sums
        self._rankings: dict[int, np.ndarray] = {}  # of the layer before, by KV head
        self._error = np.zeros((2, len(self._sizes)))  # sums, for the top n and for random keys

    def add(self, layer: int, kv_head: int) -> None:
        """Layers come in order."""
        grid, keys, fetched = self._grid, self._cache.rows("keys", layer, kv_head), self._fetched

        def score(queries: np.ndarray) -> np.ndarray:
            group = queries[kv_head * grid.group :][: grid.group]  # [group, steps, dim]
            return group.reshape(-1, keys.shape[1]).astype(np.float32) * self._cache.shape.scale @ keys.T

        scores, most = score(self._own[layer]), self._sizes[-1]
        best, top = strongest(scores, max(fetched[-1], most)), np.zeros(scores.shape, bool)
        np.put_along_axis(top, best[:, : self._n], True, 1)
        by_step = recall(top, strongest(score(self._before[layer]), fetched[-1]), fetched)
        self._by_step[layer] += by_step[np.tile(self._follows, grid.group)].sum(0)
        if layer:
            self._by_layer[layer] += recall(top, strongest(score(self._own[layer - 1]), fetched[-1]), fetched).sum(0)
            self._by_ranking[layer] += recall(top, self._rankings[kv_head], fetched).sum(0)
        self._rankings[kv_head] = best
        drawn = np.stack([self._random.choice(grid.tokens, most, replace=False) for _ in scores])
        self._error += errors(scores, self._cache.rows("values", layer, kv_head), [best, drawn], self._sizes).sum(1)

    def recall_table(self) -> Table | Missing:
        if len(self._grid.layers) < 2:
            return Missing(topics.STAND_IN, ONE_LAYER)
        columns = [f"{count:,} keys" for count in MULTIPLES * self._n]
        return Table(topics.STAND_IN, columns, self._grid.layers[1:], self._past_the_first(self._by_layer), self._note)

    def recall_plot(self) -> Curves:
        grid = self._grid
        by_step = ratio(self._by_step.mean(0), grid.heads * self._follows.sum())
        series = [
            Series("previous layer's query", self._past_the_first(self._by_layer)[0]),
            Series("previous layer's top keys", self._past_the_first(self._by_ranking)[0]),
            Series("previous step's query", by_step),
            Series("random keys", self._fetched / grid.tokens, baseline=True),
        ]
        named = tuple((int(multiple), f"{multiple}n".removeprefix("1")) for multiple in MULTIPLES)
        x_axis = Axis(f"keys fetched, with n={self._n}", 1, int(MULTIPLES[-1]), log=True, named=named)
        shown = [each for each in series if not np.isnan(each.y).all()]
        note = f"{ONE_LAYER * (len(grid.layers) < 2)} {self._note}".strip()
        return Curves(topics.STAND_IN_CURVES, x_axis, Axis("recall", 0, 1, percent=True), MULTIPLES, shown, note)

    def error_plot(self) -> Curves:
        mean = self._error / self._own[..., 0].size
        # Over all keys only rounding is left, which would stretch a log axis for nothing.
        shown = (self._sizes < self._grid.tokens) | (self._sizes <= 2)
        sizes, mean = self._sizes[shown], mean[:, shown]
        named = tuple((int(size), f"{size:,}") for size in sizes)
        x_axis = Axis("n, the keys kept", 1, max(2, int(sizes[-1])), log=True, named=named)
        series = [Series("the top n", mean[0]), Series("n random keys", mean[1])]
        y_axis = log_share_axis("mean relative error", mean, decades=6, rounded_up=True)
        return Curves(topics.ERROR, x_axis, y_axis, sizes, series, self._note)

    def _past_the_first(self, sums: np.ndarray) -> np.ndarray:
        return pooled(sums[1:], np.array(self._own[0, ..., 0].size))
