"""The difference between two retrievers' scores on the same questions, with Student's paired interval."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

_CONFIDENCE, _STEPS = 0.95, 100_000


class Difference(Struct, frozen=True):
    mean: float  # in points out of 100
    interval: tuple[float, float] | None  # None if the differences are all equal, and so show no spread
    better: int
    worse: int


def paired_difference(scores: Sequence[float], reference: Sequence[float]) -> Difference:
    gaps = 100 * np.array([ours - theirs for ours, theirs in zip(scores, reference, strict=True)])
    mean, interval = float(gaps.mean()), None
    if not np.allclose(gaps, mean):
        half = _student_quantile(len(gaps) - 1) * float(gaps.std(ddof=1) / np.sqrt(len(gaps)))
        interval = max(mean - half, -100.0), min(mean + half, 100.0)
    return Difference(mean, interval, int((gaps > 0).sum()), int((gaps < 0).sum()))


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, _STEPS + 1)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(_CONFIDENCE * mass[-1], mass, edges[1:])))
