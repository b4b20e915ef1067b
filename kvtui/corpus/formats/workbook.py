"""An xlsx workbook: a document for each sheet, with a page for each row, and one more for its charts and text boxes."""

from bisect import bisect, bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import product, repeat
from string import digits
from typing import Any, BinaryIO

from lxml import etree

from kvtui.corpus.formats.blocks import laid_out, paragraph
from kvtui.corpus.formats.drawings import graphic_text, words_in
from kvtui.corpus.formats.marks import STRUCK, marked, marks_for
from kvtui.corpus.formats.numbers import shown, shown_text
from kvtui.corpus.formats.package import OPTIONS, Package, attributes, is_on, local, parsed, setting
from kvtui.corpus.formats.tables import Cell, table_lines
from kvtui.corpus.reading import Item, Remark, Sheet

_BOOK, _LAST_ROW, _LAST_COLUMN = "xl/workbook.xml", 2**20, 2**14
_HIDDEN = Remark("What is hidden in {} is left out.")
_UNCOMPUTED = Remark("Formulas in {} have no saved result. Open the workbook and save it.")
Styles = dict[str, tuple[str | int, bool]]  # each one's number format, and whether it is struck out


def sheet_names(file: BinaryIO) -> list[str]:
    return [sheet.get("name", "") for sheet in Package(file).tree(_BOOK).iter("{*}sheet")]


def read(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    package = Package(file)
    book, links = parsed(package.archive.read(_BOOK)), package.links(_BOOK)
    tables = (name for name in package.archive.namelist() if name.lower().endswith("sharedstrings.xml"))
    strings = [_rich_text(item) for name in tables for item in _streamed(package, name, "{*}si")]
    styles = _styles(package.tree("xl/styles.xml"))
    from_1904 = any(is_on(each.get("date1904")) for each in book.iter("{*}workbookPr"))
    for sheet in book.iter("{*}sheet"):
        yield Sheet(sheet.get("name", ""))
        if sheet.get("state", "visible") != "visible":
            yield _HIDDEN
            continue
        name, package.notes = links[attributes(sheet)["id"]], []
        yield from _rows(_streamed(package, name, "{*}row", "{*}col", "{*}mergeCell"), strings, styles, from_1904)
        package.note_unread(name)
        for drawing in package.links(name, "drawing").values():
            package.note_unread(drawing)
            texts = [
                graphic_text(package, drawing, each) for each in package.tree(drawing).iter("{*}chart", "{*}relIds")
            ]
            yield laid_out("".join(texts + [paragraph(words_in(each)) for each in package.tree(drawing).iter("{*}p")]))
        yield from package.notes


def _streamed(package: Package, name: str, *tags: str) -> Iterator[Any]:
    """A whole sheet's tree would take ten times its size."""
    for _, element in etree.iterparse(package.archive.open(name), tag=tags, **OPTIONS):
        yield element
        element.clear()


def _styles(root: Any) -> Styles:
    codes = {each.get("numFmtId"): each.get("formatCode") for each in root.iterfind("{*}numFmts/{*}numFmt")}
    struck = {str(n) for n, font in enumerate(root.iterfind("{*}fonts/{*}font")) if is_on(setting(font, "strike"))}
    return {
        str(number): (codes.get(code := style.get("numFmtId", "0")) or int(code), style.get("fontId") in struck)
        for number, style in enumerate(root.iterfind("{*}cellXfs/{*}xf"))
    }


def _rich_text(item: Any) -> str:
    text = item.findtext("{*}t", "")
    for run in item.iterchildren("{*}r"):
        height = {"superscript": 1, "subscript": -1}.get(setting(run, "rPr/vertAlign"), 0)
        text += marked(run.findtext("{*}t", ""), *marks_for(height, is_on(setting(run, "rPr/strike"))))
    return str(text)


@cache
def _column(letters: str) -> int:
    """From 1."""
    places = enumerate(reversed(letters.upper().replace("$", "")))
    return min(sum((ord(letter) - ord("@")) * 26**place for place, letter in places), _LAST_COLUMN)


def _place(reference: str) -> tuple[int, int]:
    letters = reference.rstrip(digits)
    return int(reference[len(letters) :] or 0), _column(letters)


def _rows(elements: Iterator[Any], strings: list[str], styles: Styles, from_1904: bool) -> Iterator[Item]:
    texts: dict[int, dict[int, str]] = {}
    number, merges, uncomputed, hidden_rows, hidden_columns = 0, [], False, set[int](), set[int]()
    for element in elements:
        if local(element) == "mergeCell":
            corners = element.get("ref", "").split(":")
            merges.append((*_place(corners[0]), *_place(corners[-1])))
        elif local(element) == "col" and is_on(element.get("hidden")):
            hidden_columns.update(range(int(element.get("min")), min(int(element.get("max")), _LAST_COLUMN) + 1))
        elif local(element.getparent()) == "sheetData":
            number, column = int(element.get("r", number + 1)), 0
            if not 0 < number <= _LAST_ROW:
                raise ValueError(f"it has a row {number:,}, and a sheet ends at {_LAST_ROW:,}")
            hidden_rows.update([number] * is_on(element.get("hidden")))
            for cell in element.iterchildren("{*}c"):
                column = _column(cell.get("r", "").rstrip(digits)) or column + 1
                if len(cell):
                    code, is_struck = styles.get(cell.get("s", "0"), (0, False))
                    text = _cell_text(cell, strings, code, from_1904)
                    texts.setdefault(number, {})[column] = marked(text, STRUCK) if text and is_struck else text or ""
                    uncomputed |= text is None and cell.get("t") != "str" and cell.find("{*}f") is not None
    yield from [_HIDDEN] * bool(hidden_rows or hidden_columns) + [_UNCOMPUTED] * uncomputed
    yield from _lines(texts, sorted(texts.keys() - hidden_rows), hidden_columns, merges)


def _cell_text(cell: Any, strings: list[str], code: str | int, from_1904: bool) -> str | None:
    """None for a cell with no value."""
    kind, last = cell.get("t", "n"), cell[-1]  # which is nearly always the value, and far quicker than a search
    stored = last.text if last.tag.endswith("}v") else cell.findtext("{*}v") or None
    if kind == "inlineStr":
        return shown_text("".join(map(_rich_text, cell.iterchildren("{*}is"))), code)
    if not stored or kind in ("e", "d"):
        return stored
    if kind in ("s", "str"):
        return shown_text(strings[int(stored)] if kind == "s" else stored, code)
    return str(is_on(stored)).upper() if kind == "b" else shown(stored, code, from_1904)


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
