"""A sweep's rows as a chart, in text or in an image: KL or score against rows read, or speed against length."""

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvtui.bench.timing import Timing
from kvtui.eval.fidelity import Fidelity
from kvtui.eval.tasks import TaskScore
from kvtui.kv.faults import cannot_write
from kvtui.units import counted, printable

_HEIGHT, _MARKERS, _SHAPES = 18, "ox+*#@%&$=ABCDEFGH", "os^Dv<>Ph"
_SETTINGS = {"n_retrieved": "n={:,}", "tolerance": "tol={:g}"}


class Point(NamedTuple):
    x: float
    y: float
    low: float
    high: float


class Panel(NamedTuple):
    title: str
    series: dict[str, list[Point]]
    level: float | None = None  # a horizontal line


class Chart(NamedTuple):
    title: str
    x_label: str
    y_label: str
    panels: list[Panel]
    level_label: str = ""
    is_log: bool = False  # in y. x always is


def by_length(rows: Sequence[Any]) -> list[list[Any]]:
    return [list(each) for _, each in itertools.groupby(rows, lambda row: row.context_tokens)]


def _varied(row: Any, rows: Sequence[Any]) -> list[str]:
    """The settings in which the rows of this row's retriever differ."""
    alike = [each for each in rows if each.retriever == row.retriever]
    return [name for name in _SETTINGS if len({getattr(each, name) for each in alike}) > 1]


def _name(row: Any, settings: Sequence[str]) -> str:
    name = row.retriever if row.ran_as == row.retriever else f"{row.retriever} (by {row.ran_as})"
    return " ".join([name, *(_SETTINGS[each].format(getattr(row, each)) for each in settings)])


def names(rows: Sequence[Any]) -> list[str]:
    """What tells each row from the others of its length."""
    return [_name(row, _varied(row, rows)) for row in rows]


def _series(rows: Sequence[Any], point: Callable[[Any], Point], along_settings: bool) -> dict[str, list[Point]]:
    """A line runs along the last setting that varies, or else along the lengths."""
    series: dict[str, list[Point]] = {}
    for row in rows:
        series.setdefault(_name(row, _varied(row, rows)[: -1 if along_settings else None]), []).append(point(row))
    return {name: sorted(points) for name, points in series.items()}


def chart_of(rows: Sequence[Any]) -> Chart:
    first, groups = rows[0], by_length(rows)
    if isinstance(first, Timing):
        return _speed_chart(rows, len(groups) == 1 and any(_varied(row, rows) for row in rows))
    title = f"{first.model} in {first.dtype}" + ", random weights" * first.random_weights
    if isinstance(first, Fidelity):
        return Chart(title, "rows read", "mean KL from full ± s.e.", [*map(_kl_panel, groups)], "noise floor", True)
    return Chart(
        title, "rows read", f"points on {Path(first.task).name} ± s.e.", [*map(_score_panel, groups)], "full's points"
    )


def _kl_panel(rows: list[Fidelity]) -> Panel:
    def point(row: Fidelity) -> Point:
        mean, error = row.kl["mean"], row.kl["stderr"]
        return Point(row.rows_read, mean, max(mean - error, mean / 10), mean + error)

    shown = [row for row in rows if 0 < row.kl["mean"] < math.inf]  # a log scale has no place for the others
    levels = {name: row.kl["mean"] for name, row in zip(names(rows), rows, strict=True) if row not in shown}
    levels |= {} if rows[0].noise_floor else {"the noise floor": 0}
    hidden = "".join(f"; {name} is {level:g}" for name, level in levels.items())
    title = f"{rows[0].context_tokens:,} tokens, {rows[0].scored_tokens:,} scored{hidden}"
    return Panel(title, _series(shown, point, True), rows[0].noise_floor or None)


def _score_panel(rows: list[TaskScore]) -> Panel:
    def point(row: TaskScore) -> Point:
        error = row.stderr or 0.0
        return Point(row.rows_read, row.score, max(row.score - error, 0), min(row.score + error, 100))

    title = f"{rows[0].context_tokens:,} tokens, {counted(rows[0].questions, 'question')}"
    return Panel(title, _series(rows, point, True), next((row.score for row in rows if row.retriever == "full"), None))


def _speed_chart(rows: Sequence[Timing], by_rows: bool) -> Chart:
    def point(row: Timing) -> Point:
        read = row.rows_read or row.context_tokens
        return Point(read if by_rows else row.context_tokens, row.tokens_per_s, min(row.runs), max(row.runs))

    first = rows[0]
    panel = Panel(first.hardware + f"; {first.context_tokens:,} tokens" * by_rows, _series(rows, point, by_rows))
    x_label = "rows read" if by_rows else "context tokens"
    return Chart(f"{first.model}{first.made_up}", x_label, "tokens/s, with the range", [panel])


def _x_ticks(panel: Panel) -> tuple[list[float], list[str]]:
    """At the points, but for those whose labels would touch."""
    found, ticks = sorted({point.x for points in panel.series.values() for point in points}), list[float]()
    for x in found:
        if not ticks or math.log(x / ticks[-1]) > math.log(found[-1] / found[0]) / 9:
            ticks.append(x)
    return ticks, [f"{x:,.0f}" for x in ticks]


def _styles(chart: Chart) -> dict[str, int]:
    return {name: at for at, name in enumerate(dict.fromkeys(name for panel in chart.panels for name in panel.series))}


def as_text(chart: Chart, width: int) -> str:
    """Without colour, so that it can be pasted."""
    markers = {name: _MARKERS[index % len(_MARKERS)] for name, index in _styles(chart).items()}
    legend = [f"{marker} {name}" for name, marker in markers.items()]
    legend += [f"┄ {chart.level_label}"] * any(each.level is not None for each in chart.panels)
    unbroken = "   ".join(each.replace(" ", "\xa0") for each in legend)
    lines = [f"{chart.y_label[0].upper()}{chart.y_label[1:]}, by {chart.x_label}"]
    lines += (line.replace("\xa0", " ") for line in textwrap.wrap(unbroken, width, break_on_hyphens=False))
    for panel in chart.panels:
        lines += [panel.title, _panel_as_text(chart, panel, markers, width)] if panel.series else [panel.title]
    return printable("\n".join(lines))


def _panel_as_text(chart: Chart, panel: Panel, markers: dict[str, str], width: int) -> str:
    """plotext is given the logarithms, so that the ticks and the bars need no scale of their own."""
    import plotext

    scale: Callable[[float], float] = math.log10 if chart.is_log else float
    points = [point for each in panel.series.values() for point in each]
    xs, ys = [math.log(point.x) for point in points], [scale(y) for point in points for y in point[1:]]
    ys += [] if panel.level is None else [scale(panel.level)]
    margin = (max(xs) - min(xs)) / 30 or 1.0
    left, right = min(xs) - margin, max(xs) + margin
    plotext.clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(width, _HEIGHT)
    if panel.level is not None:
        plotext.plot([left, right], [scale(panel.level)] * 2, marker="┄")
    for each in panel.series.values():
        plotext.plot([math.log(point.x) for point in each], [scale(point.y) for point in each], marker="·")
    for point in points:
        plotext.plot([math.log(point.x)] * 2, [scale(point.low), scale(point.high)], marker="│")
    for name, each in panel.series.items():
        plotext.scatter([math.log(point.x) for point in each], [scale(point.y) for point in each], marker=markers[name])
    ticks, labels = _x_ticks(panel)
    plotext.xlim(left, right)
    plotext.xticks([math.log(x) for x in ticks], labels)
    if chart.is_log:
        lowest, highest = math.floor(min(ys)), math.floor(max(ys)) + 1
        powers = list(range(lowest, highest + 1, 1 + (highest - lowest) // 9))
        plotext.ylim(lowest, highest)
        plotext.yticks(powers, [f"1e{power}" for power in powers])
    else:
        plotext.ylim(0, max(ys) or 1)
    return str(plotext.uncolorize(plotext.build())).rstrip()


def save_image(chart: Chart, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, styles = Figure((3 + 4.5 * len(chart.panels), 4.5), layout="constrained"), _styles(chart)
    all_axes, legend = figure.subplots(1, len(chart.panels), sharey=True, squeeze=False)[0], {}
    for axes, panel in zip(all_axes, chart.panels, strict=True):
        for name, points in panel.series.items():
            x, y, _, _ = zip(*points, strict=True)
            bars = [[point.y - point.low for point in points], [point.high - point.y for point in points]]
            style = {"color": f"C{styles[name] % 10}", "marker": _SHAPES[styles[name] % len(_SHAPES)]}
            legend[name] = axes.errorbar(x, y, bars, capsize=3, **style)
        if panel.level is not None:
            line = axes.axhline(panel.level, color="grey", linestyle="--", linewidth=1)
            legend.setdefault(chart.level_label, line)
        axes.set(xscale="log", yscale="log" if chart.is_log else "linear", xlabel=chart.x_label)
        axes.set_xticks(*_x_ticks(panel))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.set_title(panel.title, fontsize="medium", parse_math=False)
    all_axes[0].set_ylabel(chart.y_label, parse_math=False)
    if not chart.is_log:
        all_axes[0].set_ylim(bottom=0)
    figure.suptitle(chart.title, fontsize="medium", parse_math=False)
    figure.legend(list(legend.values()), list(legend), loc="outside right center")
    try:
        with path.open("xb") as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
    except OSError as error:
        raise cannot_write(path, error, "Name another file with --plot.") from error
