"""An xlsx workbook: a document for each sheet, with a page for each row, and one more for its charts and text boxes."""

import io
import zipfile
from bisect import bisect, bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import product, repeat
from typing import Any, BinaryIO

from lxml import etree

from kvtui.corpus.formats.charts import chart_text
from kvtui.corpus.formats.marks import LOWERED, RAISED, STRUCK, marked
from kvtui.corpus.formats.package import Package, Value, named, parsed, shown
from kvtui.corpus.formats.tables import Cell, table_lines
from kvtui.corpus.reading import MOST_PARSED, Item, Omitted, Remark, Sheet

_BOOK, _ON, _LAST_ROW, _LAST_COLUMN = "xl/workbook.xml", ("1", "true"), 2**20, 2**14
_HIDDEN = Remark("What is hidden in {} is left out.")
_UNCOMPUTED = Remark("Formulas in {} have no saved result. Open the workbook and save it.")
Styles = dict[str, tuple[str | int, bool]]  # each one's number format, and whether it is struck out


def sheet_names(path: str) -> list[str]:
    """Without reading the sheets. Empty for a damaged file, whose fault is reported when it is read."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(_BOOK) as book:
            return [sheet.get("name", "") for sheet in parsed(book.read(MOST_PARSED)).iter("{*}sheet")]
    except Exception:  # parsers meet a damaged file with errors of every kind
        return []


def read_xlsx(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    package = Package(file)
    book, links = parsed(package.parts[_BOOK]), package.links(_BOOK)
    tables = (data for name, data in package.parts.items() if name.lower().endswith("sharedstrings.xml"))
    strings = [_rich_text(item) for data in tables for item in _streamed(data, "{*}si")]
    styles = _styles(parsed(package.parts.get("xl/styles.xml") or b"<none/>"))
    from_1904 = any(each.get("date1904") in _ON for each in book.iter("{*}workbookPr"))
    for sheet in book.iter("{*}sheet"):
        yield Sheet(sheet.get("name", ""))
        if sheet.get("state", "visible") != "visible":
            yield _HIDDEN
            continue
        name = links[named(sheet, "id")]
        yield from _rows(package.parts[name], strings, styles, from_1904)
        yield from package.unread(name)
        for drawing in package.links(name, "drawing").values():
            omitted: list[Omitted] = list(package.unread(drawing))
            texts = [chart_text(package, chart, omitted) for chart in package.links(drawing, "chart").values()]
            boxes = parsed(package.parts.get(drawing) or b"<none/>").iterfind("*/{*}sp/{*}txBody/{*}p")
            yield from omitted
            yield "\n\n".join(texts + [_rich_text(paragraph) for paragraph in boxes])


def _streamed(data: bytes, *tags: str) -> Iterator[Any]:
    """A whole sheet's tree would take ten times its size."""
    for _, element in etree.iterparse(io.BytesIO(data), tag=tags, resolve_entities=False, huge_tree=True):
        yield element
        element.clear()


def _is_struck(font: Any) -> bool:
    return any(strike.get("val", "1") in _ON for strike in font.iter("{*}strike"))


def _styles(root: Any) -> Styles:
    codes = {each.get("numFmtId"): each.get("formatCode") for each in root.iterfind("{*}numFmts/{*}numFmt")}
    struck = {str(number) for number, font in enumerate(root.iterfind("{*}fonts/{*}font")) if _is_struck(font)}
    return {
        str(number): (codes.get(code := style.get("numFmtId", "0")) or int(code), style.get("fontId") in struck)
        for number, style in enumerate(root.iterfind("{*}cellXfs/{*}xf"))
    }


def _rich_text(item: Any) -> str:
    text = item.findtext("{*}t", "")
    for run in item.iterchildren("{*}r"):
        heights = [{"superscript": RAISED, "subscript": LOWERED}.get(up.get("val")) for up in run.iter("{*}vertAlign")]
        text += marked(run.findtext("{*}t", ""), *[STRUCK] * _is_struck(run), *filter(None, heights))
    return str(text)


@cache
def _column(letters: str) -> int:
    """From 1."""
    return sum((ord(letter) - ord("@")) * 26**place for place, letter in enumerate(reversed(letters.upper())))


def _place(reference: str) -> tuple[int, int]:
    letters = reference.rstrip("0123456789")
    return int(reference[len(letters) :] or 0), min(_column(letters.replace("$", "")), _LAST_COLUMN)


def _rows(data: bytes, strings: list[str], styles: Styles, from_1904: bool) -> Iterator[Item]:
    cells: dict[int, dict[int, Value]] = {}
    hidden_rows, hidden_columns, struck = set[int](), set[int](), set[tuple[int, int]]()
    number, merges, uncomputed = 0, [], False
    for element in _streamed(data, "{*}row", "{*}col", "{*}mergeCell"):
        if element.tag.endswith("mergeCell"):
            corners = element.get("ref", "").split(":")
            merges.append((*_place(corners[0]), *_place(corners[-1])))
        elif element.tag.endswith("col") and element.get("hidden") in _ON:
            hidden_columns.update(range(int(element.get("min")), min(int(element.get("max")), _LAST_COLUMN) + 1))
        elif element.tag.endswith("row") and element.getparent().tag.endswith("sheetData"):
            number, column = int(element.get("r", number + 1)), 0
            if not 0 < number <= _LAST_ROW:
                raise ValueError(f"it has a row {number:,}, and a sheet ends at {_LAST_ROW:,}")
            hidden_rows.update([number] * (element.get("hidden") in _ON))
            for cell in element.iterchildren("{*}c"):
                column = _place(cell.get("r", ""))[1] or column + 1
                if len(cell):
                    code, is_struck = styles.get(cell.get("s", "0"), (0, False))
                    cells.setdefault(number, {})[column] = value = _value(cell, strings, code)
                    struck.update([(number, column)] * is_struck)
                    uncomputed |= not value.stored and value.kind != "str" and cell.find("{*}f") is not None
    yield from [_HIDDEN] * bool(hidden_rows or hidden_columns) + [_UNCOMPUTED] * uncomputed
    known = shown((value for row in cells.values() for value in row.values()), from_1904)
    texts = {number: {column: known[value] for column, value in row.items()} for number, row in cells.items()}
    for number, column in struck:
        texts[number][column] = marked(texts[number][column], STRUCK)
    yield from _lines(texts, sorted(texts.keys() - hidden_rows), hidden_columns, merges)


def _value(cell: Any, strings: list[str], code: str | int) -> Value:
    kind, stored = cell.get("t", "n"), next((each.text or "" for each in cell.iterchildren("{*}v")), "")
    if kind == "s":
        return Value(strings[int(stored)] if stored else "", "str", code)
    if kind == "inlineStr":
        return Value("".join(map(_rich_text, cell.iterchildren("{*}is"))), "str", code)
    return Value(stored, kind if kind in ("str", "b", "e", "d") else "n", code)


def _lines(
    texts: dict[int, dict[int, str]], rows: list[int], hidden: set[int], merges: list[tuple[int, int, int, int]]
) -> Iterator[str]:
    """Without the columns that are hidden, or empty and at the left."""
    last = max([*(max(row) for row in texts.values()), *(merge[3] for merge in merges)], default=0)
    filled = {column for row in rows for column, text in texts[row].items() if text}
    filled = (filled | {left for top, left, *_ in merges if texts.get(top, {}).get(left)}) - hidden
    columns = [column for column in range(min(filled, default=last + 1), last + 1) if column not in hidden]
    merged: dict[tuple[int, int], Cell | None] = {}
    for top, left, bottom, right in merges:
        down = rows[bisect_left(rows, top) : bisect(rows, bottom)]
        across = columns[bisect_left(columns, left) : bisect(columns, right)]
        if down and across:
            merged |= dict.fromkeys(product(down, across))
            merged[down[0], across[0]] = Cell(texts.get(top, {}).get(left, ""), len(across), len(down))
    grid = ([*filter(None, (merged.get((r, c), Cell(texts[r].get(c, ""))) for c in columns))] for r in rows)
    done = 0
    for row, line in zip(rows, table_lines(grid), strict=True):
        if line.strip("| "):
            yield from [*repeat("", row - done - 1), line]
            done = row
