"""Parses an answer's Markdown into a tree that keeps each visible character's offset in the answer.

The transcript and the exports all draw this tree. It is CommonMark with tables and strikes, but for what would hide or
fetch something: raw HTML, images and link definitions stay text, and so do `__init__` and `2*3*4`.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, cast

from markdown_it import MarkdownIt, rules_inline
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

Kind = Literal[
    "paragraph", "heading", "fence", "hr", "blockquote", "bullet_list", "ordered_list", "list_item",
    "table", "tr", "th", "td",
    "text", "code", "em", "strong", "s", "link",
]  # fmt: skip
_NOT_EMPHASIS = re.compile(r"__+|(?<=[A-Za-z0-9])\*(?=[A-Za-z0-9])|(?<=[A-Za-z0-9)])\*\*(?=[0-9])")
_MAX_NESTING = 40
OPENS_REASONING, CLOSES_REASONING = "<think>", "</think>"


@dataclass(slots=True)
class Node:
    """Only `text`, `code` and `fence` hold text. A line break is a newline in a `text`."""

    kind: Kind
    children: list["Node"] = field(default_factory=list)
    text: str = ""
    offsets: list[int] = field(default_factory=list)  # in the answer, of each character of `text`; never decreasing
    info: str = ""  # a fence's language, a link's address, a cell's alignment
    number: int = 0  # a heading's level, an ordered list's first number
    tight: bool = False  # a paragraph of a list that has no blank lines
    start: int = 0  # of a block: the offset of its first line

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def plain(self) -> str:
        return "".join(node.text for node in self.walk())


def parse(answer: str) -> list[Node]:
    """The top-level blocks. Any text parses, and a fence that is still open is a fence."""
    return _TreeBuilder(answer).blocks


def split_reasoning(answer: str, thinking: bool) -> tuple[slice, int]:
    """The reasoning, and where the reply starts. With `thinking`, the prompt has already opened the reasoning."""
    start = 0
    if answer.lstrip().startswith(OPENS_REASONING):
        start = answer.index(OPENS_REASONING) + len(OPENS_REASONING)
    elif not thinking:
        return slice(0, 0), 0
    if (end := answer.find(CLOSES_REASONING, start)) < 0:
        return slice(start, len(answer)), len(answer)
    return slice(start, end), len(answer) - len(answer[end + len(CLOSES_REASONING) :].lstrip("\r\n"))


def is_web_address(address: str) -> bool:
    """Whether an export may make this address a link. Any other address is shown as text."""
    return bool(re.match(r"https?://[\w.-]+(:\d+)?([/?#]|$)", address, re.IGNORECASE | re.ASCII))


def code_blocks(answer: str) -> list[str]:
    """Each code block's original text, with its final newline and without the indentation of an enclosing list."""
    fences = (node for block in parse(answer) for node in block.walk() if node.kind == "fence")
    return ["".join(_as_written(answer, *each) for each in zip(f.text, f.offsets, strict=True)) for f in fences]


def _as_written(answer: str, character: str, offset: int) -> str:
    if character == "\n" and answer.startswith("\r", offset):
        return "\r\n" if answer.startswith("\r\n", offset) else "\r"
    return character


def _verbatim(state: StateInline, silent: bool) -> bool:
    """An inline rule that keeps images and accidental emphasis, such as `__init__`, as plain text."""
    start = state.pos
    if match := _NOT_EMPHASIS.match(state.src, start, state.posMax):
        state.pos = match.end()
    elif not rules_inline.image(state, True):
        return False
    if not silent:
        state.pending += state.src[start : state.pos]
    return True


def _link(state: StateInline, silent: bool) -> bool:
    """Wraps the link rule to record where each link ends, which markdown-it's tokens omit."""
    found = rules_inline.link(state, silent)
    if found and not silent:
        state.tokens[-1].meta["end"] = state.pos
    return found


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": _MAX_NESTING}).enable(["table", "strikethrough"])
    parser.disable(["image", "reference", "normalize", "text_join"])  # the last two would lose offsets
    parser.inline.ruler.before("strikethrough", "verbatim", _verbatim)
    parser.inline.ruler.at("link", _link)
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    return parser


_PARSER = _parser()


class _TreeBuilder:
    """Builds the tree. markdown-it gives only line numbers, so offsets are found by scanning along with its tokens."""

    def __init__(self, answer: str) -> None:
        self._source = re.sub(r"\r\n?", "\n", answer)
        self._offsets: Sequence[int] = range(len(answer) + 1)
        if len(self._source) < len(answer):
            self._offsets = [at for at in self._offsets if not (at and answer.startswith("\r\n", at - 1))]
        self._lines = self._source.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines)]
        self._column = 0  # in a table's row, after the last cell
        tokens = _PARSER.parse(self._source)
        if any(token.level + token.nesting >= _MAX_NESTING for token in tokens):  # the parser drops what lies deeper
            offsets = list(self._offsets[:-1])
            self.blocks = [Node("paragraph", [Node("text", text=self._source, offsets=offsets)])]
        else:
            self.blocks = self._build(tokens)

    def _build(self, tokens: list[Token]) -> list[Node]:
        path, line = [Node("blockquote")], 0
        for token in tokens:
            name = token.type.removesuffix("_open").removesuffix("_close")
            line = token.map[0] if token.map else line
            if name in ("thead", "tbody"):
                continue
            if token.nesting < 0:
                if (closed := path.pop()).kind == "tr":
                    self._keep_extra_cells(closed, line)
            elif name == "inline":
                cell = path[-1].kind in ("th", "td")
                places = self._cell(token.content, line) if cell else self._content(token.content, line)
                path[-1].children = _inlines(token, places)
            else:
                path[-1].children.append(self._block(name, token, line))
                if token.nesting > 0:
                    path.append(path[-1].children[-1])
        return path[0].children

    def _block(self, name: str, token: Token, line: int) -> Node:
        node = Node("fence" if name == "code_block" else cast(Kind, name), tight=token.hidden)
        node.start = self._offsets[self._starts[line]]
        if node.kind == "fence":
            node.text, node.info = token.content, "".join(token.info.split()[:1])
            node.offsets = self._content(token.content, line + (name == "fence"))
        elif name == "heading":
            node.number = int(token.tag[1])
        elif name == "ordered_list":
            node.number = int(token.attrs.get("start", 1))
        elif name in ("th", "td"):
            node.info = str(token.attrs.get("style", "")).removeprefix("text-align:")
        elif name == "tr":
            self._column = 0
        return node

    def _content(self, content: str, first: int) -> list[int]:
        """The offsets of a block's content. Each of its lines is a line of the source, without markers at its ends."""
        places: list[int] = []
        lines = content.split("\n")
        if first < len(self._lines) and content.strip() and content.strip() == content:
            while lines[0].strip() not in self._lines[first]:  # a line of other white space was stripped away
                first += 1
        for number, line in enumerate(lines[: len(self._lines) - first], first):
            start, written, body = self._starts[number], self._lines[number], line.lstrip(" ")
            at = max(written.rfind(body), 0)
            spaces = range(at - (len(line) - len(body)), at)  # some may stand for a tab
            places += [*(start + max(each, 0) for each in spaces), *range(start + at, start + at + len(body))]
            places.append(start + len(written))
        places += [len(self._source)] * (len(content) - len(places))
        return [self._offsets[place] for place in places[: len(content)]]

    def _cell(self, content: str, line: int) -> list[int]:
        places = []
        for character in content:  # one at a time, as `\|` has lost its backslash
            self._column = self._lines[line].index(character, self._column) + 1
            places.append(self._offsets[self._starts[line] + self._column - 1])
        return places

    def _keep_extra_cells(self, row: Node, line: int) -> None:
        """A table drops the cells that its heading lacks, such as the half of `a|b`. Here they join the last one."""
        rest = self._lines[line][self._column :].rstrip("| \t")
        if rest.strip() and row.children[-1].children:
            row.children[-1].children.append(Node("text", text=rest, offsets=self._cell(rest, line)))


def _inlines(inline: Token, places: list[int]) -> list[Node]:
    """`places` are the offsets of `inline.content`."""
    content, path, at = inline.content, [Node("paragraph")], 0

    def add(kind: Kind, text: str, offsets: list[int]) -> None:
        siblings = path[-1].children
        if kind != "text" or not siblings or siblings[-1].kind != "text":
            siblings.append(Node(kind))
        siblings[-1].text += text
        siblings[-1].offsets += offsets

    for token in inline.children or []:
        if token.type == "text":
            if token.content:
                at = content.index(token.content, at) + len(token.content)
                add("text", token.content, places[at - len(token.content) : at])
        elif token.type == "text_special":  # an escape or an entity
            at = content.index(token.markup, at) + len(token.markup)
            add("text", token.content, [places[at - 1]] * len(token.content))
        elif token.type in ("softbreak", "hardbreak"):
            at = content.index("\n", at) + 1
            add("text", "\n", [places[at - 1]])
        elif token.type == "code_inline":
            at = content.index(token.markup, at) + len(token.markup)
            end = at + len(token.content)
            padded = content[at:end].replace("\n", " ") != token.content or not content.startswith(token.markup, end)
            add("code", token.content, places[at + padded : end + padded])
            at = end + 2 * padded + len(token.markup)
        else:
            marker = {"": "[", "autolink": "<" if token.nesting > 0 else ">"}.get(token.markup, token.markup)
            at = token.meta.get("end") or content.index(marker, at) + len(marker)
            if token.nesting < 0:
                path.pop()
            elif len(path) > _MAX_NESTING:  # the renderers recurse over the tree
                path.append(path[-1])
            else:
                kind = cast(Kind, token.type.removesuffix("_open"))
                path[-1].children.append(Node(kind, info=str(token.attrs.get("href", ""))))
                path.append(path[-1].children[-1])
    return path[0].children
