"""An answer's Markdown as rows. A link shows its address and does nothing, so the model cannot make a click harmful."""

from functools import cache, lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token, _TokenType
from pygments.util import ClassNotFound

from kvtui.chat.markdown import Node, parse
from kvtui.ui.phrases import FAINT, MUTED, one_line
from kvtui.ui.widgets.rows import ADDED, Row, prefixed

CODE = "on $surface"
INLINE = {
    "code": "$text-accent on $surface",
    "em": "italic",
    "strong": "bold",
    "s": "strike",
    "link": "underline $text-primary",
}
HEADINGS = {1: "bold underline $text-primary", 2: "bold $text-primary"}
SYNTAX = {
    Token.Comment: f"italic {MUTED}",
    Token.Comment.Preproc: "$text-accent",
    Token.Keyword: "$text-accent",
    Token.Operator.Word: "$text-accent",
    Token.String: "$text-success",
    Token.Number: "$text-warning",
    Token.Name.Function: "bold $text-primary",
    Token.Name.Class: "bold $text-primary",
    Token.Name.Builtin: "$text-primary",
    Token.Name.Decorator: "$text-primary",
    Token.Name.Tag: "$text-primary",
    Token.Generic.Inserted: "$text-success",
    Token.Generic.Deleted: "$text-error",
}
BULLETS = "•◦"
_LEXED_TOGETHER = 8  # lines. All of a growing block is coloured again only this often
_LONGEST_COLOURED = 100_000  # characters
_NARROWEST = 8  # deeper lists and quotes stop indenting here
_NARROWEST_COLUMN = 6


class GrowingMarkdown:
    """Lays out a text that grows at its end. Only its last two blocks can still change, so the others are kept."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._settled: list[Row] = []
        self._length = 0  # of the text that they show

    def rows(self, text: str, start: int, growing: bool) -> list[Row]:
        """Lay out `text[start:]`. The rows' offsets are into all of `text`."""
        start += self._length
        blocks, rows = parse(text[start:]), list(self._settled)
        layout = _Layout(text, start, growing)
        for index, block in enumerate(blocks):
            if index and index == len(blocks) - 2:
                self._settled, self._length = list(rows), self._length + block.start
            rows += [Row()] * bool(rows) + layout.block(block, self.width, 0)
        return rows


class _Layout:
    def __init__(self, text: str, shift: int, growing: bool) -> None:
        self.text, self.shift, self.growing = text, shift, growing

    def blocks(self, nodes: list[Node], width: int, depth: int) -> list[Row]:
        rows: list[Row] = []
        for before, node in zip([None, *nodes], nodes, strict=False):
            rows += [Row()] * bool(before and not (before.tight or node.tight)) + self.block(node, width, depth)
        return rows

    def block(self, node: Node, width: int, depth: int) -> list[Row]:
        match node.kind:
            case "heading":
                return self.inline(node, HEADINGS.get(node.number, "bold")).wrapped(width)
            case "fence":
                return self.code(node, width)
            case "hr":
                return [Row.added("─" * width, FAINT)]
            case "table":
                return self.table(node, width)
            case "blockquote":
                bar = Row.added("▌ " * (width > _NARROWEST), FAINT)
                return prefixed(self.blocks(node.children, width - bar.width, depth), bar, bar)
            case "bullet_list" | "ordered_list":
                return self.items(node, width, depth)
        return self.inline(node, "").wrapped(width)

    def items(self, node: Node, width: int, depth: int) -> list[Row]:
        numbers = range(node.number, node.number + len(node.children))
        signs = [f"{number}. " if node.kind == "ordered_list" else f"{BULLETS[depth % 2]} " for number in numbers]
        indent = len(signs[-1]) * (width > _NARROWEST)
        loose = any(each.kind == "paragraph" and not each.tight for item in node.children for each in item.children)
        rows: list[Row] = []
        for sign, item in zip(signs, node.children, strict=True):
            inner = self.blocks(item.children, width - indent, depth + 1)
            rows += [Row()] * bool(rows and loose) + prefixed(
                inner, Row.added(sign.rjust(indent)[:indent], "$text-accent")
            )
        return rows

    def leaf(self, node: Node, styles: list[str]) -> Row:
        return Row(node.text, styles, [offset + self.shift for offset in node.offsets])

    def inline(self, node: Node, style: str) -> Row:
        own = f"{style} {INLINE.get(node.kind, '')}".strip()
        if node.text:
            return self.leaf(node, [own] * len(node.text))
        row = Row.joined(self.inline(child, own) for child in node.children)
        if node.kind != "link" or node.info.removeprefix("mailto:") in ("", row.text):
            return row
        end = max(row.offsets, default=ADDED) + 1
        at = self.text.find(f"]({node.info}", end, end + len(node.info) + 8)  # a parser may have spelled it otherwise
        address = Row.written(node.info, MUTED, at + 2) if at >= 0 else Row.added(one_line(node.info), MUTED)
        return row + Row.added(" (", MUTED) + address + Row.added(")", MUTED)

    def code(self, node: Node, width: int) -> list[Row]:
        """Lay out a code block under a heading with a copy button. Wrapped lines are marked, and keep their spaces."""
        start = node.start + self.shift
        name = Row.added(f" {one_line(node.info)}"[: max(width // 2 - 4, 0)], f"{MUTED} {CODE}")
        button = Row.added(" copy "[:width], f"$text-primary {CODE} @click=screen.copy_block({start})")
        rows = [name.padded(width - button.width, CODE) + button]
        growing = self.growing and node.offsets[-1:] == [len(self.text) - self.shift - 1]
        code = self.leaf(node, _styles(node.text, node.info.lower(), growing))
        for line in code[: len(node.text) - node.text.endswith("\n")].lines():
            parts = line.wrapped(width - 2, keep_spaces=True)
            rows += [
                row.padded(width, CODE)
                for row in prefixed(parts, Row.added(" ", CODE), Row.added("↪", f"{MUTED} {CODE}"))
            ]
        return rows

    def table(self, node: Node, width: int) -> list[Row]:
        cells = [[self.inline(cell, "bold" * (cell.kind == "th")) for cell in row.children] for row in node.children]
        aligns = [cell.info for cell in node.children[0].children]
        wanted = [max(line.width for cell in column for line in cell.lines()) for column in zip(*cells, strict=True)]
        room = width - 3 * (len(wanted) - 1)
        if room < sum(min(each, _NARROWEST_COLUMN) for each in wanted):
            return _table_as_records(cells, width)
        widths, bar = _column_widths(wanted, room), Row.added(" │ ", FAINT)
        rule = Row.added("─┼─".join("─" * each for each in widths), FAINT)
        rows: list[Row] = []
        for index, row in enumerate(cells):
            wrapped = [cell.wrapped(each) for cell, each in zip(row, widths, strict=True)]
            rows += [rule] * (index == 1 or (index > 1 and widths != wanted))  # wrapped rows need telling apart
            for y in range(max(map(len, wrapped))):
                columns = zip(wrapped, widths, aligns, strict=True)
                parts = (bar + Row.joined(cell[y : y + 1]).padded(each, "", align) for cell, each, align in columns)
                rows.append(Row.joined(parts)[len(bar.text) :])
        return rows


def _column_widths(wanted: list[int], room: int) -> list[int]:
    """Choose column widths: narrow columns get all that they need, and the wide ones share the rest."""
    widths = list(wanted)
    for done, column in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[column] = min(wanted[column], room // (len(wanted) - done))
        room -= widths[column]
    return widths


def _table_as_records(cells: list[list[Row]], width: int) -> list[Row]:
    """A table with too many columns for the screen: each cell on a line, after its heading."""
    names, *records = cells
    if not records:
        return [row for name in names for row in name.wrapped(width)]
    rows: list[Row] = []
    for record in records:
        rows += [Row.added("─" * width, FAINT)] * bool(rows)
        for name, cell in zip(names, record, strict=True):
            label = name if record is records[0] else Row.added(name.text, "bold")
            rows += (label + Row.added(": ") + cell).wrapped(width)
    return rows


def _styles(code: str, language: str, growing: bool) -> list[str]:
    if len(code) > _LONGEST_COLOURED or _lexer(language) is None:
        return [CODE] * len(code)
    lines = code.split("\n")
    cut = sum(len(line) + 1 for line in lines[: (len(lines) - 1) // _LEXED_TOGETHER * _LEXED_TOGETHER]) * growing
    return _lexed(code[:cut], language) + _lexed(code[cut:], language)


@lru_cache(maxsize=16)
def _lexed(code: str, language: str) -> list[str]:
    lexer, styles = _lexer(language), list[str]()
    for _, kind, text in lexer.get_tokens_unprocessed(code + "\n") if lexer else ():
        styles += [_style_of(kind)] * len(text)
    return (styles + [CODE] * (len(code) - len(styles)))[: len(code)]  # a few lexers add or drop characters


@cache
def _style_of(kind: _TokenType) -> str:
    return next((f"{SYNTAX[each]} {CODE}" for each in reversed(kind.split()) if each in SYNTAX), CODE)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language)
    except ClassNotFound:
        return None
