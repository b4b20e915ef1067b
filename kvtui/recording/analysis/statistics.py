"""The statistics that need no cache. Each is given one step at a time, and then makes its tables and plots."""

import math
from collections.abc import Sequence

import numpy as np

from kvtui.messages import FileSpan
from kvtui.recording.analysis import topics
from kvtui.recording.analysis.picks import Grid, PickSets, Sets, Timeline
from kvtui.recording.analysis.report import (
    Axis,
    Curves,
    Heatmap,
    Missing,
    Series,
    Table,
    log_share_axis,
    percent,
    pooled,
    ratio,
    share_axis,
)
from kvtui.units import counted

COLUMNS = ["by a head", "by a group", "by a layer"]
ONE_STEP = "This needs two steps. Record a longer answer."
NO_PAIR = "This needs two steps in a row of one answer. Record a longer answer."
ONE_LAYER = "This compares layers, and the model has only one with full attention."
MOST_COLUMNS = 512
MOST_STEPS = 256  # a step has a score for every live token, so reading them all would take quadratic time
BINS, BINS_PER_NAT = 80, 4
MULTIPLES = np.array([1, 2, 4, 8])  # of n
NEVER = -1
_APART = 2**32  # added to times for each cache, so that one sorted array serves them all


class Reuse:
    """How much of what a step picks has been picked before."""

    def __init__(self, grid: Grid, timeline: Timeline) -> None:
        self._grid, self._timeline = grid, timeline
        layers = len(grid.layers)
        # A bit for each position: a byte would take a gigabyte for a thousand heads and a million tokens.
        self._seen = [np.zeros(layers * owners * grid.tokens // 8 + 1, np.uint8) for owners in grid.owners]
        self._touched, self._kept, self._followed = np.zeros((3, layers, len(COLUMNS)))
        self._new, self._picked = np.zeros((2, 2, timeline.bins))  # [since the step before or ever, bins]

    def add(self, step: int, picks: PickSets, before: PickSets | None) -> None:
        """`before` is the same answer's previous step, where there is one."""
        per_layer, when = self._grid.per_layer, self._timeline.bin(step)
        for column, (sets, seen) in enumerate(zip(picks, self._seen, strict=True)):
            byte, bit = sets.keys >> 3, (1 << (sets.keys & 7)).astype(np.uint8)
            first = seen[byte] & bit == 0
            np.bitwise_or.at(seen, byte[first], bit[first])
            self._touched[:, column] += per_layer(sets.layer[first])
            if sets is picks.of_heads:
                self._new[1, when] += first.sum()
                self._picked[1, when] += first.size
            if before is not None:
                kept = sets.also_in(before[column])
                self._kept[:, column] += per_layer(sets.layer[kept])
                self._followed[:, column] += per_layer(sets.layer)
                if sets is picks.of_heads:
                    self._new[0, when] += kept.size - kept.sum()
                    self._picked[0, when] += kept.size

    def touched(self) -> Table:
        positions = np.array(self._grid.owners) * self._grid.tokens
        return Table(topics.TOUCHED, COLUMNS, self._grid.layers, pooled(self._touched, positions))

    def kept(self) -> Table | Missing:
        if not self._followed.any():
            return Missing(topics.KEPT, NO_PAIR)
        return Table(topics.KEPT, COLUMNS, self._grid.layers, pooled(self._kept, self._followed))

    def new_positions(self) -> Curves | Missing:
        if self._timeline.steps < 2:
            return Missing(topics.NEW, ONE_STEP)
        shares = ratio(self._new, self._picked)
        series = [Series("not picked at the step before", shares[0]), Series("never picked before", shares[1])]
        timeline, y_axis = self._timeline, share_axis("new picks", shares)
        return Curves(topics.NEW, timeline.axis, y_axis, timeline.middles, series, timeline.note)


class HeadOverlap:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._picks, self._rows, self._in_group, self._in_layer = np.zeros((4, len(grid.layers)))

    def add(self, picks: PickSets) -> None:
        per_layer = self._grid.per_layer
        self._picks += per_layer(picks.of_heads.layer)
        self._rows += per_layer(picks.of_groups.layer)
        for shared, sets in ((self._in_group, picks.of_groups), (self._in_layer, picks.of_layers)):
            shared += per_layer(sets.layer, sets.heads * (sets.heads - 1))  # ordered pairs of heads that both picked it

    def table(self) -> Table:
        grid = self._grid
        part = np.column_stack([self._in_group, self._in_layer - self._in_group, self._rows])
        whole = self._picks[:, None] * [grid.group - 1, grid.heads - grid.group, 1]
        note = "Each head has a KV head to itself, so no two share a group." if grid.group == 1 else ""
        columns = ["same group", "other groups", "distinct rows"]
        return Table(topics.GROUP_OVERLAP, columns, grid.layers, pooled(part, whole), note)


class LayerOverlap:
    def __init__(self, grid: Grid) -> None:
        self._grid, self._steps = grid, 0
        layers = len(grid.layers)
        self._shared = np.zeros((layers, layers))  # a layer's own picks are on the diagonal
        self._by_chance = np.zeros(layers - 1)
        self._times_picked = np.zeros((layers, grid.tokens), np.int32)

    def add(self, sets: Sets) -> None:
        positions, column = np.unique(sets.position, return_inverse=True)
        picked = np.zeros((len(self._grid.layers), len(positions)), np.float32)
        picked[sets.layer, column] = 1
        self._shared += picked @ picked.T
        sizes = self._grid.per_layer(sets.layer)
        self._by_chance += sizes[:-1] * sizes[1:] / self._grid.tokens
        self._times_picked[sets.layer, sets.position] += 1
        self._steps += 1

    def table(self) -> Table | Missing:
        layers = self._grid.layers
        if len(layers) < 2:
            return Missing(topics.LAYER_OVERLAP, ONE_LAYER)
        same_step = np.diagonal(self._shared, 1)
        # Products of the counts pair every step with every step, so the mean over all shuffles needs no drawing.
        any_steps = np.einsum("lt,lt->l", self._times_picked[:-1], self._times_picked[1:], dtype=np.int64)
        part = np.column_stack([same_step, any_steps - same_step, self._by_chance])
        whole = np.diagonal(self._shared)[1:, None] * [1, self._steps - 1, 1]
        columns = ["same step", "shuffled steps", "shuffled positions"]
        note = "One step cannot be shuffled." if self._steps == 1 else ""
        return Table(topics.LAYER_OVERLAP, columns, layers[1:], pooled(part, whole), note)

    def plot(self) -> Heatmap | Missing:
        layers = self._grid.layers
        if len(layers) < 2:
            return Missing(topics.LAYER_PAIRS, ONE_LAYER)
        cells = ratio(self._shared, np.diagonal(self._shared)[:, None])
        np.fill_diagonal(cells, np.nan)
        named = tuple((index, str(layer)) for index, layer in enumerate(layers))
        across, down = (Axis(label, -0.5, len(layers) - 0.5, named=named) for label in ("other layer", "layer"))
        return Heatmap(topics.LAYER_PAIRS, across, down, share_axis("picks shared", cells), cells)


class StepPositions:
    def __init__(self, tokens: int, timeline: Timeline) -> None:
        self._timeline = timeline
        self._width = math.ceil(tokens / MOST_COLUMNS)
        self._picks = np.zeros((timeline.bins, math.ceil(tokens / self._width)))

    def add(self, step: int, sets: Sets) -> None:
        row = self._picks[self._timeline.bin(step)]
        row += np.bincount(sets.position // self._width, sets.heads, minlength=len(row))

    def plot(self, files: Sequence[FileSpan]) -> Heatmap:
        cells = ratio(self._picks, self._picks.sum(1, keepdims=True))
        positions = Axis("position", 0, cells.shape[1] * self._width)
        starts = tuple((file.start, file.name) for file in files)
        binned = f"Positions are summed {self._width:,} at a time." if self._width > 1 else ""
        scale = log_share_axis("share of picks", cells, decades=3)
        note = f"{binned} {self._timeline.note}".strip()
        return Heatmap(topics.TRACE, positions, self._timeline.axis, scale, cells, starts, note)


class Scores:
    """The scores of picks against those of live tokens."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, BINS + 1))  # [picks or live, bins]; the last is for all that is lower
        self._live_share, self._heads = 0.0, 0

    def add(self, picks: np.ndarray, live: np.ndarray) -> None:
        """Scores [layers, heads, any], with -inf in empty places."""
        # Softmax ignores a shift, and heads differ by large ones: only distances within a head mean anything.
        strongest = np.maximum(picks.max(-1, initial=-np.inf), live.max(-1, initial=-np.inf))
        real = np.isfinite(strongest)
        gaps = [strongest[real, None] - scores[real] for scores in (picks, live)]
        for counts, gap in zip(self._counts, gaps, strict=True):
            bins = np.minimum(gap[np.isfinite(gap)] * BINS_PER_NAT, BINS).astype(int)
            counts += np.bincount(bins, minlength=BINS + 1)
        picked_mass, live_mass = (np.exp(-gap).sum(-1) for gap in gaps)
        self._live_share += float((live_mass / (live_mass + picked_mass)).sum())
        self._heads += int(real.sum())

    def plot(self, sample: str) -> Curves:
        shares = ratio(self._counts, self._counts.sum(1, keepdims=True))
        x = -(np.arange(BINS) + 0.5) / BINS_PER_NAT
        series = [Series("retrieved", shares[0, :BINS]), Series("live tokens", shares[1, :BINS])]
        x_axis = Axis("score less the head's strongest, in nats", -BINS / BINS_PER_NAT, 0)
        live = percent(self._live_share / self._heads if self._heads else np.nan)
        notes = [f"Of a head's attention to both, live tokens get {live}."]
        if self._counts[:, BINS].any():
            notes.append("Left of the axis: {} of picks and {} of live tokens.".format(*map(percent, shares[:, BINS])))
        y_axis = share_axis("keys in each quarter nat", shares[:, :BINS])
        return Curves(topics.SCORES, x_axis, y_axis, x, series, " ".join([*notes, sample]).strip())


class BestCaches:
    """Caches of past picks, all of one size, under Belady's policy.

    That policy looks ahead, but its hits can be counted in one pass. A row that is read again is a hit if some slot
    could have held it since its last read. That is interval scheduling on as many machines as there are slots, where
    greed is optimal: take intervals as they end, and give each the slot that fell free last before it began.
    """

    def __init__(self, caches: int, size: int) -> None:
        self._offset = np.arange(caches)[:, None] * _APART
        self._free_since = np.repeat(self._offset, size, axis=1)  # [caches, slots], ascending

    def hits(self, last_read: np.ndarray, now: int) -> np.ndarray:
        """last_read is [caches, reads], latest first and filled up with NEVER. Returns each cache's hits."""
        caches, size = self._free_since.shape
        latest = np.searchsorted(self._free_since.ravel(), last_read + self._offset, side="right") - 1
        latest -= np.arange(caches)[:, None] * size
        turn = np.arange(last_read.shape[1])
        slot = np.minimum.accumulate(latest + turn, axis=1) - turn  # below the slot of the read before it
        hit = slot >= 0
        stays = np.hstack([np.ones((caches, size), bool), hit])
        stays[np.nonzero(hit)[0], slot[hit]] = False
        times = np.hstack([self._free_since, np.broadcast_to(now + self._offset, hit.shape)])
        self._free_since = times[stays].reshape(caches, size)
        return hit.sum(1)


class HitRate:
    """The hit rates of caches of past picks, with one cache for each layer and KV head."""

    def __init__(self, grid: Grid, picks_per_head: int) -> None:
        self._grid, self._now = grid, 0
        self._caches = len(grid.layers) * grid.kv_heads
        self._sizes = [size for size in (MULTIPLES * picks_per_head).tolist() if 0 < size < grid.tokens]
        self._bounded = [BestCaches(self._caches, size) for size in self._sizes]
        self._last_read = np.full(self._caches * grid.tokens, NEVER, np.int32)
        self._hits = np.zeros((self._caches, len(self._sizes) + 1))
        self._reads = np.zeros(self._caches)

    def add(self, rows: Sets) -> None:
        last_read = self._last_read[rows.keys]
        self._last_read[rows.keys] = self._now
        self._reads += np.bincount(rows.owner, minlength=self._caches)
        again = last_read != NEVER
        counts = np.bincount(rows.owner[again], minlength=self._caches)
        self._hits[:, -1] += counts
        padded = np.full((self._caches, counts.max()), NEVER, np.int32)
        padded[np.arange(counts.max()) < counts[:, None]] = last_read[again]
        latest_first = np.sort(padded)[:, ::-1]
        for column, caches in enumerate(self._bounded):
            self._hits[:, column] += caches.hits(latest_first, self._now)
        self._now += 1

    def table(self) -> Table | Missing:
        if self._now < 2:
            return Missing(topics.HIT_RATE, ONE_STEP)
        layers = self._grid.layers
        hits, reads = (each.reshape(len(layers), self._grid.kv_heads, -1).sum(1) for each in (self._hits, self._reads))
        columns = [*(counted(size, "row") for size in self._sizes), "unbounded"]
        return Table(topics.HIT_RATE, columns, layers, pooled(hits, reads))
