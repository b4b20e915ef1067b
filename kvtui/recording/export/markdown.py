"""The Markdown export. An answer is written anew from its tree, so that no viewer finds HTML or an image in it."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from kvtui.chat.markdown import Node, is_web_address, parse, split_reasoning
from kvtui.messages.citations import READS_AS_ZERO
from kvtui.recording.conversations import RecordedTurn
from kvtui.recording.export import ExportedTurns
from kvtui.units import printable

_MARKUP = re.compile(
    r"""[\\`*~] | (?<![^\W_])_ | _(?![^\W_]) | <(?!=?\ ) | &(?=\#?\w+;)
    | (?<=\])[(:] | ^\( | !(?=\[|$)  # a link, its definition, an image
    | :(?=//) | (?<=www)\.  # GitHub links an address up to the next space, and would take a backslash or backtick along
    """,
    re.IGNORECASE | re.VERBOSE,
)
_ADDRESS = re.compile(r"(\bhttps?://[\w/.?=&%#+:,@~-]*[\w/])(?=[.,:;!?)]*(?:\s|$))", re.ASCII)
_BEGINS_A_BLOCK = re.compile(r"^(?:\d+(?=[.)](?: |$))|(?=[-+=:|#>]))")
_MARKERS = {"em": "*", "strong": "**", "s": "~~"}
_RULES = {"": "---", "left": ":--", "center": ":-:", "right": "--:"}
_TURN_LEVEL = 3  # of a question's heading; an answer's own go below it


def _escaped(text: str, also: str = "") -> str:
    """Escape text for the middle of a line. `also` lists further characters to escape."""
    text = _MARKUP.sub(r"\\\g<0>", re.sub(r"[\x00-\x08\x0a-\x1f]", " ", text))
    return text.translate({ord(character): f"\\{character}" for character in also})


def _line(text: str) -> str:
    """Escape any text, and join it into one line."""
    return _lines(_escaped(" ".join(printable(text).split()), "[]#$@"))


def _lines(text: str) -> str:
    """Escaped text as a paragraph that keeps its line breaks."""
    lines = (line.strip() for line in text.split("\n"))
    return "  \n".join(_BEGINS_A_BLOCK.sub(r"\g<0>\\", line) for line in lines if line)


def _backticks(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    ticks = _backticks(text, 1)
    padding = " " if text.strip(" ") and (text[0] in "` " or text[-1] in "` ") else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _fence(text: str, language: str = "") -> str:
    ticks, language = _backticks(text, 3), re.sub(r"[^\w+#.-].*", "", language)
    return "".join((ticks, language, "\n", text, "\n" if text and not text.endswith("\n") else "", ticks))


def _indented(text: str, first: str, others: str) -> str:
    prefixes = [first, *[others] * text.count("\n")]
    lines = zip(prefixes, text.split("\n"), strict=True)
    return "\n".join(prefix + line if line else prefix.rstrip() for prefix, line in lines)


def _quoted(text: str) -> str:
    return _indented(text, "> ", "> ")


def _text(text: str, also: str) -> str:
    parts = [text] if "[" in also else _ADDRESS.split(text)  # links cannot be nested
    return "".join(f"<{part}>" if at % 2 else _escaped(part, also) for at, part in enumerate(parts))


def _inline(node: Node, also: str) -> str:
    if node.kind == "text":
        return ("\n" if not also.strip("[]") else " ").join(_text(line, also) for line in node.text.split("\n"))
    if node.kind == "code":
        if "|" in also and "\\|" in node.text:  # parsers disagree on whether that ends the cell
            return _escaped(node.text, also)
        return _code(node.text.replace("|", "\\|") if "|" in also else node.text)
    if node.kind != "link":
        marker = _MARKERS[node.kind]
        return marker + _inlines(node, also) + marker
    if is_web_address(node.info):
        address = re.sub(r"[()|]", lambda found: f"%{ord(found[0]):X}", node.info)
        return f"[{_inlines(node, also + '[]')}]({address})"
    return _inlines(node, also) + (f" ({_escaped(node.info, also)})" if node.info not in ("", node.plain()) else "")


def _inlines(parent: Node, also: str = "") -> str:
    return "".join(_inline(node, also) for node in parent.children)


def _table(table: Node) -> str:
    rows = [[_inlines(cell, "|") for cell in row.children] for row in table.children]
    rows.insert(1, [_RULES[cell.info] for cell in table.children[0].children])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _list(node: Node, apart: bool) -> str:
    """Write a list. `apart` uses another marker, since Markdown would merge it with the list just before it."""
    items = []
    for number, item in enumerate(node.children, node.number):
        marker = f"{number}{'.)'[apart]} " if node.kind == "ordered_list" else f"{'-+'[apart]} "
        items.append(_indented(_blocks(item.children), marker, " " * len(marker)))
    loose = any(block.kind == "paragraph" and not block.tight for item in node.children for block in item.children)
    return ("\n\n" if loose else "\n").join(items)


def _block(node: Node, apart: bool) -> str:
    match node.kind:
        case "heading":
            return f"{'#' * min(node.number + _TURN_LEVEL, 6)} {_inlines(node, '#')}"
        case "fence":
            return _fence(node.text, node.info)
        case "hr":
            return "***"
        case "blockquote":
            return _quoted(_blocks(node.children))
        case "bullet_list" | "ordered_list":
            return _list(node, apart)
        case "table":
            return _table(node)
    return _lines(_inlines(node))


def _blocks(nodes: list[Node]) -> str:
    parts, apart = [], False
    for before, node in zip([None, *nodes], nodes, strict=False):
        apart = before is not None and before.kind == node.kind and not apart
        if before is not None:
            parts.append("\n" if before.tight and node.kind in ("bullet_list", "ordered_list", "fence") else "\n\n")
        parts.append(_block(node, apart))
    return "".join(parts)


def rewritten(answer: str) -> str:
    return _blocks(parse(printable(answer)))


def _question(prompt: str) -> str:
    """Quote a question as plain text. One that holds code is fenced whole, which keeps its indentation."""
    prompt = printable(prompt).strip("\n")
    if re.search(r"\n[ \t]+\S|```", prompt):
        return _fence(prompt)
    paragraphs = ("  \n".join(map(_line, each.split("\n"))) for each in re.split(r"\n\s*\n", prompt.strip()))
    return _quoted("\n\n".join(paragraphs))


def _turn(exported: ExportedTurns, turn: RecordedTurn) -> Iterator[str]:
    yield _question(turn.prompt)
    answer = exported.answer(turn)
    reasoning, reply = split_reasoning(answer, turn.thinking)
    if answer[reasoning].strip():
        yield "*Reasoning:*"
        yield _quoted(rewritten(answer[reasoning]))
    yield rewritten(answer[reply:])
    cited = exported.cited(turn)
    for warning in exported.warnings(turn, cited):
        yield f"**{_line(warning)}**"
    yield f"*{_line(' · '.join(exported.figures(turn)))}*"
    if cited.sources:
        yield "Sources, with their share of the attention that went to the text:"
        listed = [each for rank, each in enumerate(cited.sources) if not rank or each.share > READS_AS_ZERO]
        rows = [(each.share, " ".join(printable(each.place).split()), exported.excerpt(turn, each)) for each in listed]
        yield "\n".join(f"- {share:.0%} " + " · ".join(_code(part) for part in parts if part) for share, *parts in rows)


def _paragraphs(exported: ExportedTurns) -> Iterator[str]:
    yield f"# kvtui: {_line(exported.ready.dataset)}"  # the folder reader skips files that begin like this
    yield _line(" · ".join(exported.overview()))
    for notice in exported.notices():
        yield f"**{_line(notice)}**"
    conversation = None
    for number, turn in enumerate(exported.turns, 1):
        if turn.conversation != conversation:
            conversation = turn.conversation
            yield f"## Conversation {conversation + 1}"
        if turn.note:
            yield f"*{_line(turn.note)}*"
        yield f"{'#' * _TURN_LEVEL} Question {number}"
        yield from _turn(exported, turn)
        if note := exported.note_after(turn):
            yield f"*{_line(note)}*"


def write(exported: ExportedTurns, file: BinaryIO) -> None:
    file.write(("\n\n".join(filter(None, _paragraphs(exported))) + "\n").encode())
