"""An answer's Markdown as HTML, in which every character stands in a span that names its token."""

from bisect import bisect_right
from collections.abc import Iterator
from html import escape
from itertools import accumulate, groupby
from urllib.parse import urlsplit

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, String
from pygments.util import ClassNotFound

from kvtui.chat.markdown import Node, is_web_address, parse, split_reasoning
from kvtui.units import printable

_TAGS = {"paragraph": "p", "bullet_list": "ul", "ordered_list": "ol", "list_item": "li"}  # the others are their kind
_COLOURS = (
    *((Comment, "comment"), (Keyword, "keyword"), (String, "string"), (Number, "number")),
    *((Name.Function, "name"), (Name.Class, "name"), (Name.Builtin, "name"), (Name.Tag, "keyword")),
)
_QUESTION_LEVEL = 2  # of a question's heading; an answer's own go below it


def answer_html(pieces: list[str], first: int | None, thinking: bool) -> str:
    """The tokens are numbered from `first`. With None, the pieces are only text."""
    return _AnswerRenderer([printable(piece) for piece in pieces], first, thinking).html


def _colours(code: str, language: str) -> list[str]:
    """The CSS class that highlights each character."""
    colours = [""] * len(code)
    try:
        lexer = get_lexer_by_name(language)
    except ClassNotFound:
        return colours
    for start, kind, text in lexer.get_tokens_unprocessed(code):
        colour = next((name for family, name in _COLOURS if kind in family), "")
        colours[start : start + len(text)] = [colour] * len(text)
    return [*colours, *[""] * len(code)][: len(code)]


def _link(label: str, node: Node) -> str:
    """A click on the label chooses its token, so the link stands after it, and says where it leads."""
    if not is_web_address(node.info):
        return label + (f" ({escape(printable(node.info))})" if node.info not in ("", node.plain()) else "")
    address, host = escape(node.info), escape(urlsplit(node.info).hostname or "")
    return f'<u>{label}</u> <a href="{address}" title="{address}" target="_blank" rel="noreferrer">{host} ↗</a>'


class _AnswerRenderer:
    def __init__(self, pieces: list[str], first: int | None, thinking: bool) -> None:
        self._first, self._ends = first, list(accumulate(map(len, pieces)))
        self._next = 0  # the first token that has no span yet
        text = "".join(pieces)
        reasoning, reply = split_reasoning(text, thinking)
        parts = [_shifted(parse(text[reasoning]), reasoning.start), _shifted(parse(text[reply:]), reply)]
        leaves = [node for blocks in parts for block in blocks for node in block.walk() if node.text]
        self._last = leaves[-1] if leaves else None
        thought, said = ("".join(map(self._node, blocks)) for blocks in parts)
        if thought:
            thought = (
                f'<details class="reasoning"{"" if said else " open"}><summary>Reasoning</summary>{thought}</details>'
            )
        self.html = thought + said + (f"<p>{self._empty_spans(len(pieces))}</p>" if not leaves else "")

    def _node(self, node: Node) -> str:
        if node.kind == "fence":
            return f'<pre dir="ltr"><code>{"".join(self._spans(node, _colours(node.text, node.info)))}</code></pre>'
        inner = "".join(self._spans(node, [""] * len(node.text)) if node.text else map(self._node, node.children))
        tag, attributes = _TAGS.get(node.kind, node.kind), ""
        match node.kind:
            case "text":
                return inner
            case "hr":
                return "<hr>"
            case "link":
                return _link(inner, node)
            case "table":
                return f'<div class="table"><table>{inner}</table></div>'
            case "heading":
                tag = f"h{min(node.number + _QUESTION_LEVEL, 6)}"
            case "ordered_list":
                attributes = f' start="{node.number}"'
            case "th" | "td" if node.info:
                attributes = f' class="{node.info}"'
            case "paragraph":
                attributes = ' class="tight"' if node.tight else ' dir="auto"'
        return f"<{tag}{attributes}>{inner}</{tag}>"

    def _spans(self, node: Node, colours: list[str]) -> Iterator[str]:
        tokens = [min(bisect_right(self._ends, offset), len(self._ends) - 1) for offset in node.offsets]
        for token, own in groupby(range(len(tokens)), tokens.__getitem__):
            inner = ""
            for colour, run in groupby(own, colours.__getitem__):
                text = escape(printable("".join(node.text[at] for at in run)))
                inner += f'<i class="{colour}">{text}</i>' if colour else text
            yield self._empty_spans(token) + self._span(token, inner)
        if node is self._last:
            yield self._empty_spans(len(self._ends))

    def _span(self, token: int, inner: str) -> str:
        self._next = token + 1
        return inner if self._first is None else f'<span data-token="{self._first + token}">{inner}</span>'

    def _empty_spans(self, stop: int) -> str:
        """Empty spans for the tokens that are only markup, so that the arrow keys have somewhere to stand."""
        return "".join(self._span(token, "") for token in range(self._next, stop))


def _shifted(blocks: list[Node], by: int) -> list[Node]:
    for block in blocks:
        for node in block.walk():
            node.offsets = [offset + by for offset in node.offsets]
    return blocks
