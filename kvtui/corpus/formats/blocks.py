"""Paragraphs, lists and tables as lines, laid out alike in every format.

A reader joins strings, in which noncharacters stand for the edges of blocks. `laid_out` then resolves them.
"""

import re

from roman_numerals import RomanNumeral

from kvtui.corpus.formats.marks import marked
from kvtui.corpus.formats.tables import Cell, table_lines

# A block's edge, a paragraph's edge, a forced line break, and white space that collapses.
LINE, GAP, BREAK, SPACE = "\ufdd8\ufdd9\ufdda\ufde0"
_INDENT, _DEDENT, _LABEL, _ITEM_END = "\ufddb\ufddc\ufddd\ufdde"
_EDGE = re.compile("([\ufdd8-\ufdde])")
_LONGEST_CELL = 2000  # characters. A row with more in a cell of paragraphs lays out a page, and holds no data
BULLETS = "*+o-"  # by a list's depth


def flowed(text: str, *marks: str) -> str:
    """Text whose white space collapses. Any other string keeps its own."""
    return re.sub(r"\s+", SPACE, marked(text, *marks))


def paragraph(text: str) -> str:
    return GAP + text + GAP


def indented(text: str, width: int) -> str:
    return _INDENT * width + text + _DEDENT * width


def item(label: str, text: str, depth: int = 0) -> str:
    """The label stands in the indentation, of which each level of `depth` adds four spaces."""
    return indented(LINE + label + _LABEL + text + _ITEM_END, 4 * depth)


def numeral(number: int, kind: str) -> str:
    """`kind` is as in <ol type>."""
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    letters = str(RomanNumeral(number)) if kind in "iI" else ""
    while kind in "aA" and number:
        number, letter = divmod(number - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return letters if kind.isupper() else letters.lower()


def table(rows: list[list[Cell]]) -> str:
    """A single column is no table, and nor is a row that holds a listing or a whole page."""
    has_columns = any(len(row) > 1 for row in rows)
    are_data = [has_columns and not any(_is_page(cell.text) for cell in row) for row in rows]
    data = (row for row, is_data in zip(rows, are_data, strict=True) if is_data)
    lines = table_lines([cell._replace(text=_one_line(cell.text)) for cell in row] for row in data)
    pages = (LINE.join(cell.text for cell in row) for row in rows)
    return LINE.join(next(lines) if is_data else page for page, is_data in zip(pages, are_data, strict=True))


def _is_page(cell: str) -> bool:
    return "\n" in cell.strip() or (len(cell) > _LONGEST_CELL and _EDGE.search(cell) is not None)


def _one_line(cell: str) -> str:
    """A cell's paragraphs, and the rows of a table inside it, are kept apart."""
    if not _EDGE.search(cell):
        return cell.replace(SPACE, " ")
    kept = [line.strip() for line in laid_out(cell.replace(BREAK, SPACE)).replace(" | ", ", ").split("\n") if line]
    return " ".join([*(line if line[-1:] in ".,:;!?。" else f"{line};" for line in kept[:-1]), *kept[-1:]])


def laid_out(text: str) -> str:
    lines: list[str] = []
    indent, label, pieces = 0, "", _EDGE.split(text + LINE)
    for piece, edge in zip(pieces[::2], pieces[1::2], strict=False):
        words = piece and " ".join(filter(None, piece.split(SPACE)))
        if edge == _LABEL:
            lines += [label.rjust(indent - 4)] * bool(label)  # of an item that starts with a list
            label = words and f"{words} "
        elif words or (label and edge == _ITEM_END):
            lines.append(label.rjust(indent) + words.replace("\n", "\n" + " " * indent))
            label = ""
        if (edge == BREAK and not words) or (edge == GAP and lines and lines[-1]):
            lines.append("")
        indent += (edge == _INDENT) - (edge == _DEDENT)
    return "\n".join(lines)
