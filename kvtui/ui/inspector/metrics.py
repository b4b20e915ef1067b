"""What the grid of heads can be coloured by."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kvtui.ui.colours import LEVELS, UNKNOWN, level
from kvtui.ui.phrases import brief, percent
from kvtui.units import NOT_MEASURED

NO_TAIL = "Only a retriever with +tailq or +tailm estimates this. Press x for the exact figure."
ON_REQUEST = "Press x to check this token against exact attention."


class Metric(NamedTuple):
    title: str
    meaning: str
    show: Callable[[float], str] = percent
    low: float = 0
    high: float = 1
    log: bool = False
    from_tail: bool = False  # an estimate, under a retriever with a tail
    lowest: bool = False  # a cell of several heads shows the lowest, as that is the one to find
    absent: str = "This retriever does not report it."

    def text(self, value: float) -> str:
        return self.show(value) if math.isfinite(value) else NOT_MEASURED

    def level(self, value: float) -> int:
        if not math.isfinite(value):
            return UNKNOWN
        if self.log:
            return level(value, self.low, self.high)
        return min(max(int((value - self.low) / (self.high - self.low) * LEVELS), 0), LEVELS - 1)

    def reaching(self, largest: float) -> "Metric":
        """Extend the scale to this value. Only entropy and distance need it, as they have no fixed maximum."""
        return self._replace(high=math.ceil(largest)) if 1 < self.high < largest < math.inf else self


def _tokens(exponent: float) -> str:
    return brief(round(2 ** min(exponent, 40)))


METRICS = {
    "text": Metric("attention on the text", "the share of a head's attention on the text", low=0.01, log=True),
    "kept": Metric(
        "attention retrieved",
        "of its attention on the cache, the share in the keys that were retrieved",
        from_tail=True,
        lowest=True,
        absent=NO_TAIL,
    ),
    "tail": Metric(
        "attention on the rest",
        "the share of its attention on keys that were not retrieved",
        low=0.01,
        log=True,
        from_tail=True,
        absent=NO_TAIL,
    ),
    "entropy": Metric(
        "spread of attention", "how evenly it attends to its keys: the entropy", "{:.1f} bits".format, high=7
    ),
    "distance": Metric("tokens looked back", "how far back it looked, in tokens", _tokens, low=5, high=10),
    "new": Metric(
        "newly retrieved keys",
        "the share of its keys that it did not retrieve for the token before",
        absent="The first token has none before it to compare with.",
    ),
    "sink": Metric("idle attention", "the share on the first tokens and the chat template, where idle heads look"),
    "error": Metric(
        "estimated error",
        "how far its output is expected to be from exact attention",
        low=0.001,
        high=0.1,
        log=True,
        absent="Only a retriever with +tailq estimates its error. Press F8 to measure the answer's.",
    ),
    "mass": Metric(
        "exact share retrieved",
        "the exact share of its attention on the cache in the keys that were retrieved",
        lowest=True,
        absent=ON_REQUEST,
    ),
    "recall": Metric(
        "best keys found", "the share of its truly best keys that were retrieved", lowest=True, absent=ON_REQUEST
    ),
}
EXACT = ("mass", "recall")
