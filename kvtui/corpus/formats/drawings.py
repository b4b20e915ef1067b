"""What Word, PowerPoint and Excel draw alike. A chart is its titles, and a table of the values saved with it."""

import posixpath
from typing import Any

from kvtui.corpus.formats.blocks import flowed, item, paragraph
from kvtui.corpus.formats.marks import marked, marks_for
from kvtui.corpus.formats.numbers import shown
from kvtui.corpus.formats.package import Package, attributes, is_on, local, setting
from kvtui.corpus.formats.tables import Cell, table_lines
from kvtui.corpus.reading import CHART, Omitted

_DATE = 14  # the built-in format
Points = dict[int, str]  # by index, which skips a gap


def graphic_text(package: Package, holder: str, link: Any) -> str:
    """`link` is the element of the part `holder` that refers to a chart or to SmartArt."""
    ids = attributes(link)
    if local(link) == "chart":
        name = package.links(holder, "chart").get(ids.get("id", ""))
        return paragraph(_chart_text(package, name)) if name else ""
    nodes = package.tree(package.links(holder).get(ids.get("dm", ""))).iterfind("{*}ptLst/{*}pt/{*}t")
    return "".join(item("*", flowed(text), 1) for text in map(words_in, nodes) if text)


def run_text(text: Any) -> str:
    style = {} if (own := text.getparent().find("{*}rPr")) is None else own.attrib
    height, is_struck = float(style.get("baseline", "0").rstrip("%")), style.get("strike", "noStrike") != "noStrike"
    return marked(text.text or " " * (local(text) == "br"), *marks_for(height, is_struck))


def words_in(holder: Any) -> str:
    pieces = () if holder is None else holder.iter("{*}p", "{*}v")
    return " ".join("".join(map(run_text, piece.iter("{*}t", "{*}v", "{*}br"))) for piece in pieces).strip()


def _chart_text(package: Package, name: str) -> str:
    root = package.tree(name)
    axes = [each for each in root.iterfind("{*}chart/{*}plotArea/{*}*") if each.tag.endswith("Ax")]
    titles, tables = [words_in(root.find("{*}chart/{*}title"))], dict[tuple[str, str], list[tuple[str, Points]]]()
    labels: Points = {}
    for series in root.iterfind("{*}chart/{*}plotArea/*/{*}ser"):
        plot = series.getparent()
        ids = [each.get("val") for each in plot.iterfind("{*}axId")]
        own_axes = [axis for each in ids for axis in axes if axis.find(f"{{*}}axId[@val='{int(each)}']") is not None]
        across, up, *_ = [*(own_axes or axes * ("pie" not in plot.tag.lower())), plot, plot]
        dated = _DATE if across.tag.endswith("}dateAx") else 0
        own = _points(series, "{*}cat", _format(across) or dated) or _points(series, "{*}xVal", _format(across))
        labels = own or labels  # a series without any shares those of the one before
        title, percent = words_in(series.find("{*}tx")), _percent(series, up)
        values = _points(series, "{*}val", percent) or _points(series, "{*}yVal", percent)
        columns = tables.setdefault((words_in(across.find("{*}title")), repr(labels)), [("", labels)])
        columns.append((title, values))
        columns += [(f"{title} (size)", sizes)] if (sizes := _points(series, "{*}bubbleSize", 0)) else []
        titles.append(words_in(up.find("{*}title")))
    texts = [_table(corner, columns) for (corner, _), columns in tables.items() if any(v for _, v in columns[1:])]
    if not texts:
        package.notes.append(Omitted(posixpath.basename(name), CHART))
    return "\n\n".join(filter(None, [*dict.fromkeys(titles), *texts]))


def _format(holder: Any) -> str:
    code = next((each.get("formatCode", "") for each in holder.iterfind("{*}numFmt")), "")
    return "" if code == "General" else code


def _percent(series: Any, axis: Any) -> str:
    """A label's or the axis's format, if it makes the values percentages. Another would only round them."""
    plot = series.getparent()
    labels = [each for own in (series, plot) for each in own.iterfind("{*}dLbls") if is_on(setting(each, "showVal"))]
    holders = labels + [axis] * (setting(plot, "grouping") != "percentStacked")
    return next((code for code in map(_format, holders) if code.endswith(("0%", "#%"))), "")


def _points(series: Any, tag: str, otherwise: str | int) -> Points:
    """Categories may have several levels, innermost first. An outer one holds until the next."""
    levels: dict[Any, Points] = {}
    from_1904 = is_on(setting(series.getroottree(), "date1904"))
    for point in series.iterfind(f"{tag}//{{*}}pt"):
        level, text = point.getparent(), point.findtext("{*}v", "")
        code = point.get("formatCode") or level.findtext("{*}formatCode") or "General"
        if local(level) in ("numCache", "numLit"):
            text = shown(text, otherwise if code == "General" else code, from_1904)
        levels.setdefault(level, {})[int(attributes(point)["idx"])] = text
    points, outer = {}, [""] * len(levels)
    for index in sorted({index for level in levels.values() for index in level}):
        outer = [level.get(index, held) for level, held in zip(levels.values(), ["", *outer[1:]], strict=True)]
        points[index] = " ".join(reversed(outer))
    return points


def _table(corner: str, columns: list[tuple[str, Points]]) -> str:
    (_, labels), *series = columns
    rows = [[corner, *(name for name, _ in series)]]
    for index in sorted({index for _, points in columns for index in points}):
        rows.append([labels.get(index, "" if labels else str(index + 1)), *(own.get(index, "") for _, own in series)])
    return "\n".join(table_lines([*map(Cell, row)] for row in rows))
