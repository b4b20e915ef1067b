"""What anydoc passes over in RTF: scripts, hidden text, the Symbol font and check boxes."""

import re

from kvtui.corpus.formats.marks import LOWERED, RAISED, marked
from kvtui.corpus.formats.symbols import TYPED_AS_SYMBOL

_UP, _DOWN, _SYMBOL, _END = "\ufde4\ufde5\ufde6\ufde7"  # brackets, which no text holds
_WORD = rb"\\[a-zA-Z]++-?+\d*+ ?"
_SYMBOL_FONT = re.compile(rb"\\f(\d+)(?:\\[a-z]++-?\d*+|\s|\{\\\*[^{}]*\}){0,20}+Symbol(?: MT)?\s*[;{]")
_SYMBOL_FIELD = re.compile(
    rb'\{\\field\s*\{\\\*\\fldinst\s*SYMBOL (\d{1,5}) \\\\f "Symbol"[^{}]*\}\s*\{\\fldrslt(?:\\[a-z]+\d*|\s)*\}\}'
)
_CHECKBOX = re.compile(rb"\{\\field(?=(?:(?!\\field).){0,200}?FORMCHECKBOX(.{0,400}?)\\fldrslt)", re.DOTALL)
_TEXT = re.compile(rb"\\u-?\d+ ?|(" + _WORD + rb"|\\\*|[{}])|\\'..|\\.|[^\\{}]+")
_LEVEL = rb"super|sub|nosupersub|up\d*|dn\d*|par|cell"


def annotated_rtf(data: bytes) -> bytes:
    first, *pictures = re.split(rb"(?<!\\)\\bin(\d+) ?", data)  # whose bytes could pass for control words
    data = first + b"".join(rest[int(size) :] for size, rest in zip(pictures[::2], pictures[1::2], strict=True))
    data = _SYMBOL_FIELD.sub(lambda field: _spelled(chr(int(field[1])).translate(TYPED_AS_SYMBOL)), data)
    data = _CHECKBOX.sub(_checkbox, data).replace(rb"\shptxt", rb"\shptxt\tab")
    for word in (b"v", b"deleted"):
        data = _run(word + b"1?", word + b"0").sub(lambda run: run[1] + _TEXT.sub(rb"\1", run[2]), data)
    runs = {_UP: _run(rb"super|up(?:[1-9]\d*)?", _LEVEL), _DOWN: _run(rb"sub|dn(?:[1-9]\d*)?", _LEVEL)}
    if fonts := b"|".join(_SYMBOL_FONT.findall(data)):
        runs[_SYMBOL] = _run(rb"f(?:%b)(?![^;]{0,200}Symbol(?: MT)?\s*[;{])" % fonts, rb"f\d+")
    for start, pattern in runs.items():
        data = pattern.sub(lambda run, start=start: _bracketed(run, start), data)  # type: ignore[misc]
    return data


def resolved(text: str) -> str:
    """The text that anydoc made of `annotated_rtf`, without its brackets."""
    ways = {_UP: lambda run: marked(run, RAISED), _DOWN: lambda run: marked(run, LOWERED)}
    ways[_SYMBOL], count = lambda run: run.translate(TYPED_AS_SYMBOL), 1
    while count:  # from the inside out
        text, count = re.subn(f"([{_UP}-{_SYMBOL}])([^{_UP}-{_END}]*){_END}", lambda run: ways[run[1]](run[2]), text)
    return re.sub(f"[{_UP}-{_END}]", "", text)


def _run(start: bytes, end: bytes) -> re.Pattern[bytes]:
    """A control word, and what follows up to the end of its group, or to a word that undoes it."""
    piece, inside = rb"(?!\\(?:%b|plain|chftn)(?![a-zA-Z\d]))(?:%b|\\[^a-zA-Z]|[^\\{}]++)" % (end, _WORD), b""
    for _ in range(6):  # groups within groups
        inside = rb"(?:%b|\{%b\})*+" % (piece, inside)
    return re.compile(rb"((?<![^\\]\\)\\(?:%b)(?![a-zA-Z\d]) ?)(%b)" % (start, inside))


def _bracketed(run: re.Match[bytes], start: str) -> bytes:
    has_text = re.sub(_WORD + rb"|[\s{}]", b"", run[2]) or re.search(rb"\\u-?\d", run[2])
    return run[1] + _spelled(start) + run[2] + _spelled(_END) if has_text else run[0]


def _spelled(character: str) -> bytes:
    return rb"{\uc1\u%d?}" % ord(character)


def _checkbox(field: re.Match[bytes]) -> bytes:
    """A result of 25 stands for the default."""
    if b"ffres" not in field[1] and b"ffdefres" not in field[1]:
        return field[0]
    is_ticked = b"ffres1" in field[1] or (b"ffres0" not in field[1] and b"ffdefres1" in field[1])
    return (b"{ [x] }" if is_ticked else b"{ [ ] }") + field[0]
