"""A chart of Word, PowerPoint or Excel as its titles and a table of the values that it was saved with."""

import posixpath
from typing import Any

from kvtui.corpus.formats.marks import LOWERED, RAISED, marked
from kvtui.corpus.formats.package import CHART, Package, Value, named, parsed, shown
from kvtui.corpus.formats.tables import Cell, table_lines
from kvtui.corpus.reading import Omitted

_DATE = 14  # the built-in format
Points = dict[int, str]  # by index, which skips a gap


def chart_text(package: Package, name: str, omitted: list[Omitted]) -> str:
    root = parsed(package.parts.get(name) or b"<none/>")
    axes = [each for each in root.iterfind("{*}chart/{*}plotArea/{*}*") if each.tag.endswith("Ax")]
    titles, tables = [_words(root.find("{*}chart/{*}title"))], dict[tuple[str, str], list[tuple[str, Points]]]()
    labels: Points = {}
    for series in root.iterfind("{*}chart/{*}plotArea/*/{*}ser"):
        plot = series.getparent()
        ids = [each.get("val") for each in plot.iterfind("{*}axId")]
        own_axes = [axis for each in ids for axis in axes if axis.find(f"{{*}}axId[@val='{int(each)}']") is not None]
        across, up, *_ = [*(own_axes or axes * ("pie" not in plot.tag.lower())), plot, plot]
        dated = _DATE if across.tag.endswith("}dateAx") else 0
        own = _points(series, "{*}cat", _format(across) or dated) or _points(series, "{*}xVal", _format(across))
        labels = own or labels  # a series without any shares those of the one before
        title, percent = _words(series.find("{*}tx")), _percent(series, up)
        values = _points(series, "{*}val", percent) or _points(series, "{*}yVal", percent)
        columns = tables.setdefault((_words(across.find("{*}title")), repr(labels)), [("", labels)])
        columns.append((title, values))
        columns += [(f"{title} (size)", sizes)] if (sizes := _points(series, "{*}bubbleSize", 0)) else []
        titles.append(_words(up.find("{*}title")))
    texts = [_table(corner, columns) for (corner, _), columns in tables.items() if any(v for _, v in columns[1:])]
    if not texts:
        omitted.append(Omitted(posixpath.basename(name), CHART))
    return "\n\n".join(filter(None, [*dict.fromkeys(titles), *texts]))


def _words(holder: Any) -> str:
    pieces = () if holder is None else holder.iter("{*}p", "{*}v")
    return " ".join("".join(map(_run, piece.iter("{*}t", "{*}v", "{*}br"))) for piece in pieces).strip()


def _run(text: Any) -> str:
    style = text.getparent().find("{*}rPr[@baseline]")
    height = 0 if style is None else float(style.get("baseline").rstrip("%"))
    return marked(text.text or " ", *[RAISED] * (height > 0), *[LOWERED] * (height < 0))


def _is_on(holder: Any, flag: str) -> bool:
    """A flag with no value is on."""
    return any(each.get("val", "1") in ("1", "true") for each in holder.iterfind(flag))


def _format(holder: Any) -> str:
    code = next((each.get("formatCode", "") for each in holder.iterfind("{*}numFmt")), "")
    return "" if code == "General" else code


def _percent(series: Any, axis: Any) -> str:
    """A label's or the axis's format, if it makes the values percentages. Another would only round them."""
    plot = series.getparent()
    labels = [each for own in (series, plot) for each in own.iterfind("{*}dLbls") if _is_on(each, "{*}showVal")]
    holders = labels + [axis] * (plot.find("{*}grouping[@val='percentStacked']") is None)
    return next((code for code in map(_format, holders) if code.endswith(("0%", "#%"))), "")


def _points(series: Any, tag: str, otherwise: str | int) -> Points:
    """Categories may have several levels, innermost first. An outer one holds until the next."""
    levels: list[Points] = []
    from_1904 = _is_on(series.getroottree(), "{*}date1904")
    for level in dict.fromkeys(point.getparent() for point in series.iterfind(f"{tag}//{{*}}pt")):
        kind, values = "n" if level.tag.endswith(("numCache", "numLit")) else "str", dict[int, Value]()
        for point in level.iterfind("{*}pt"):
            code, stored = point.get("formatCode") or level.findtext("{*}formatCode"), point.findtext("{*}v", "")
            code = code if code and code != "General" else otherwise or 0
            values[int(named(point, "idx") or len(values))] = Value(
                stored, "e" if stored.startswith("#") else kind, code
            )
        texts = shown(values.values(), from_1904)
        levels.append({index: texts[value] for index, value in values.items()})
    points, outer = {}, [""] * len(levels)
    for index in sorted({index for level in levels for index in level}):
        outer = [level.get(index, held) for level, held in zip(levels, ["", *outer[1:]], strict=True)]
        points[index] = " ".join(reversed(outer))
    return points


def _table(corner: str, columns: list[tuple[str, Points]]) -> str:
    (_, labels), *series = columns
    rows = [[corner, *(name for name, _ in series)]]
    for index in sorted({index for _, points in columns for index in points}):
        rows.append([labels.get(index, "" if labels else str(index + 1)), *(own.get(index, "") for _, own in series)])
    return "\n".join(table_lines([*map(Cell, row)] for row in rows))
