"""The statistics that need the cache: recall when an earlier query searches, and attention error against n.

Both score every key of the context, so they run on a sample of steps, and on one KV head at a time.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import ml_dtypes  # noqa: F401 - it teaches numpy bfloat16
import numpy as np

from kvtui.errors import KvtuiError
from kvtui.kv.checksums import checksum, opened
from kvtui.kv.locks import Hold
from kvtui.kv.manifest import Manifest, read_manifest, require_sizes, segment_path
from kvtui.recording.analysis import topics
from kvtui.recording.analysis.picks import Grid
from kvtui.recording.analysis.report import Axis, Curves, Missing, Series, Table, log_share_axis, pooled, ratio
from kvtui.recording.analysis.statistics import MULTIPLES, ONE_LAYER
from kvtui.recording.reader import Recording

WAY_OUT = "If you have it elsewhere, give that folder to `kvtui analyze --cache-dir`."
MOST_KEYS = 4096


class Cache:
    """The keys and values that a recording was made with, read without torch."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.shape, self._manifest = folder, manifest.shape, manifest
        self._hold = Hold(folder)
        self._checked: set[tuple[str, str]] = set()
        require_sizes(folder, manifest)

    def rows(self, kind: Literal["keys", "values"], layer: int, kv_head: int) -> np.ndarray:
        """float32 [tokens, dim]"""
        rows, start = np.empty((self._manifest.tokens, self.shape.dim), np.float32), 0
        for segment in self._manifest.segments:
            with opened(segment_path(self.folder, segment.name), "np") as stored:
                if stored.has_checksums and (segment.name, kind) not in self._checked:
                    whole = stored.file.get_tensor(kind)
                    stored.require(kind, checksum(whole.dtype.name, whole.shape, whole.view(np.uint8)))
                    self._checked.add((segment.name, kind))
                rows[start : start + segment.tokens] = stored.file.get_slice(kind)[layer, kv_head, : segment.tokens]
            start += segment.tokens
        return rows


def find_cache(recording: Recording, cache_dir: Path | None) -> Cache | str:
    """Look for the cache at its recorded path, then in `cache_dir`. If it is missing, return the reason."""
    ready = recording.require_ready()
    recorded = Path(ready.folder)
    fingerprint, folders = recorded.name, [recorded]
    if cache_dir is not None:
        folders += [cache_dir, *(folder for folder in sorted(cache_dir.glob("*/*/*")) if folder.name == fingerprint)]
    wanted = (fingerprint, ready.context_tokens, tuple(ready.layers), ready.heads, ready.kv_heads)
    obstacles = []
    for folder in folders:
        try:
            if (manifest := read_manifest(folder)) is None:
                continue
            shape = manifest.shape
            if (manifest.fingerprint, manifest.tokens, shape.layers, shape.heads, shape.kv_heads) == wanted:
                return Cache(folder, manifest)
            obstacles.append(f"{folder} holds another cache than the recording's. {WAY_OUT}")
        except KvtuiError as error:
            obstacles.append(str(error))
        except OSError as error:
            obstacles.append(f"Cannot read {error.filename}: {error.strerror}. {WAY_OUT}")
    elsewhere = f" or in {cache_dir}" if cache_dir else ""
    absent = f"The recording's cache is not at {recorded}{elsewhere}. {WAY_OUT}"
    return obstacles[0] if obstacles else absent


class StepQueries(NamedTuple):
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
    def __init__(self, grid: Grid, n: int, cache: Cache, samples: Sequence[StepQueries], note: str) -> None:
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
        """Score one KV head. Layers must be added in order."""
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
            return Missing(topics.PREFETCH, ONE_LAYER)
        columns = [f"{count:,} keys" for count in MULTIPLES * self._n]
        return Table(
            topics.PREFETCH, columns, self._grid.layers[1:], self._pooled_after_first_layer(self._by_layer), self._note
        )

    def recall_plot(self) -> Curves:
        grid = self._grid
        by_step = ratio(self._by_step.mean(0), grid.heads * self._follows.sum())
        series = [
            Series("previous layer's query", self._pooled_after_first_layer(self._by_layer)[0]),
            Series("previous layer's top keys", self._pooled_after_first_layer(self._by_ranking)[0]),
            Series("previous step's query", by_step),
            Series("random keys", self._fetched / grid.tokens, baseline=True),
        ]
        named = tuple((int(multiple), f"{multiple}n".removeprefix("1")) for multiple in MULTIPLES)
        x_axis = Axis(f"keys fetched, with n={self._n}", 1, int(MULTIPLES[-1]), log=True, named=named)
        shown = [each for each in series if not np.isnan(each.y).all()]
        note = f"{ONE_LAYER * (len(grid.layers) < 2)} {self._note}".strip()
        return Curves(topics.PREFETCH_CURVES, x_axis, Axis("recall", 0, 1, percent=True), MULTIPLES, shown, note)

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

    def _pooled_after_first_layer(self, sums: np.ndarray) -> np.ndarray:
        return pooled(sums[1:], np.array(self._own[0, ..., 0].size))
