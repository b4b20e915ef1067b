"""The scores of picks against those of live tokens."""

import numpy as np

from kvtui.recording.analysis import topics
from kvtui.recording.analysis.report import Axis, Curves, Series, percent, ratio, share_axis

MOST_STEPS = 256  # a step has a score for every live token, so reading them all would take quadratic time
BINS, BINS_PER_NAT = 80, 4


class Scores:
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
