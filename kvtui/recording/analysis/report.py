"""What an analysis finds, as data. The terminal, the screen and the files all draw from it."""

import math
import re
from typing import NamedTuple

import numpy as np

from kvtui.units import NOT_MEASURED, counted, printable

Tick = tuple[float, str]


class Topic(NamedTuple):
    name: str  # of its file
    title: str
    about: str


class Table(NamedTuple):
    topic: Topic
    columns: list[str]
    layers: list[int]
    shares: np.ndarray  # [1 + layers, columns]: all layers together, then each; nan where nothing was measured
    note: str = ""  # names the sample, if the table does not use every pick of every step

    @property
    def labels(self) -> list[str]:
        return ["all", *map(str, self.layers)]

    def cells(self) -> list[list[str]]:
        return [[label, *map(percent, row)] for label, row in zip(self.labels, self.shares, strict=True)]


class Axis(NamedTuple):
    label: str
    low: float
    high: float
    log: bool = False
    percent: bool = False
    named: tuple[Tick, ...] = ()  # in place of round numbers

    def ticks(self, most: int) -> list[Tick]:
        most = max(most, 2)
        if self.named:
            return list(self.named[:: math.ceil(len(self.named) / most)])
        if self.log:
            powers = range(math.ceil(math.log10(self.low) - 1e-9), math.floor(math.log10(self.high) + 1e-9) + 1)
            values = [10.0**power for power in powers[:: max(1, math.ceil(len(powers) / most))]]
        else:
            strides = (factor * 10.0**power for power in range(-4 * self.percent, 12) for factor in (1, 2, 5))
            stride = next(stride for stride in strides if (self.high - self.low) / stride < most)
            multiples = range(math.ceil(self.low / stride - 1e-9), math.floor(self.high / stride + 1e-9) + 1)
            values = [multiple * stride for multiple in multiples]
        return [(value, self.spell(value)) for value in values]

    def spell(self, value: float) -> str:
        return f"{100 * value:,f}".rstrip("0").rstrip(".") + "%" if self.percent else f"{value:,.0f}"


class Series(NamedTuple):
    label: str
    y: np.ndarray  # nan leaves a gap
    baseline: bool = False  # drawn quietly


class Curves(NamedTuple):
    topic: Topic
    x_axis: Axis
    y_axis: Axis
    x: np.ndarray
    series: list[Series]
    note: str = ""


class Heatmap(NamedTuple):
    """The cells divide each axis evenly, and the first row is drawn at the top."""

    topic: Topic
    x_axis: Axis
    y_axis: Axis
    scale: Axis
    cells: np.ndarray  # [rows, columns]; nan is left blank
    files: tuple[Tick, ...] = ()  # each one's first position and name
    note: str = ""

    def spaced_files(self, most: int, characters: int) -> list[Tick]:
        """The files that start far enough apart to be labelled. A long name keeps its end."""
        spaced: list[Tick] = []
        for start, name in self.files:
            if not spaced or start - spaced[-1][0] >= (self.x_axis.high - self.x_axis.low) / most:
                name = one_line(name)
                spaced.append((start, name if len(name) <= characters else "…" + name[1 - characters :]))
        return spaced


class Missing(NamedTuple):
    topic: Topic
    reason: str  # and the way to get it


Plot = Curves | Heatmap


class Section(NamedTuple):
    """The steps that one retriever made at one n. An average over different ones would describe none of them."""

    retriever: str
    n: int
    steps: int
    picks: str  # which picks the statistics saw
    tables: list[Table | Missing]
    plots: list[Plot | Missing]

    @property
    def title(self) -> str:
        return f"{self.retriever}, n={self.n}"

    @property
    def summary(self) -> str:
        return f"{counted(self.steps, 'step')}, {self.picks}"


class Report(NamedTuple):
    subject: str  # the model and the text
    notes: list[str]
    sections: list[Section]


def one_line(text: str) -> str:
    return re.sub(r"\s", " ", printable(text))


def percent(share: float) -> str:
    if math.isnan(share):
        return NOT_MEASURED
    return "<0.001%" if 0 < share < 1e-5 else f"{share:.{1 + (0 < share < 0.01) + (0 < share < 0.001)}%}"


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """nan where the whole is nothing."""
    part, whole = np.broadcast_arrays(part, whole)
    return np.divide(part, whole, out=np.full(part.shape, np.nan), where=whole > 0)


def pooled(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Two counts [layers, columns] -> a table's shares."""
    part, whole = np.broadcast_arrays(part, whole)
    return np.vstack([ratio(part.sum(0), whole.sum(0)), ratio(part, whole)])


def share_axis(label: str, *values: np.ndarray) -> Axis:
    """From 0 to a little above the largest value."""
    top = max(float(np.nanmax(each, initial=0)) for each in values)
    return Axis(label, 0, min(1.0, 1.08 * top) or 1.0, percent=True)


def log_share_axis(label: str, values: np.ndarray, decades: int, rounded_up: bool = False) -> Axis:
    """Down to the smallest value above 0, but over no more than so many powers of ten."""
    shown = values[values > 0]
    top = float(shown.max()) if shown.size else 1.0
    top = 10.0 ** math.ceil(math.log10(top)) if rounded_up else top
    low = max(float(shown.min(initial=top)), top / 10**decades)
    return Axis(label, min(10.0 ** math.floor(math.log10(low)), top / 10), top, log=True, percent=True)
