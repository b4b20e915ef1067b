"""Superscripts, subscripts and struck text, spelled alike in every format: 10^5, H_{2}O, ~~300~~.

A reader brackets each run in noncharacters, which no text holds. They are spelled last, when neighbouring runs and
the character after them are known.
"""

import re

RAISED, LOWERED, STRUCK = "\ufdd0\ufdd1", "\ufdd2\ufdd3", "\ufdd4\ufdd5"
_ANY = re.compile("[\ufdd0-\ufdd5]")
_SEAM = re.compile("\ufdd1( ?)\ufdd0|\ufdd3( ?)\ufdd2|\ufdd5( ?)\ufdd4")
_SCRIPT = re.compile("([\ufdd0\ufdd2])([^\ufdd0-\ufdd3]*)[\ufdd1\ufdd3]")
_CLEAR_ALONE = re.compile(r"(\[[^\]]*\] ?)+|[*†‡§¶®™©°]+")
_ORDINAL = re.compile(r"st|nd|rd|th|er|re|ème|[ºª]")  # a lone a, e or o may as well mark a footnote


def marked(text: str, *marks: str) -> str:
    """The first mark is the outermost."""
    if not marks or not (core := text.strip()):
        return text
    before, _, after = text.partition(core)
    return before + "".join(mark[0] for mark in marks) + core + "".join(mark[1] for mark in reversed(marks)) + after


def marks_for(height: float, is_struck: bool = False) -> list[str]:
    """`height` is above the baseline."""
    return [STRUCK] * is_struck + [RAISED] * (height > 0) + [LOWERED] * (height < 0)


def without_colours(text: str) -> str:
    """A terminal's codes for them, whose tails would stay when the escape is dropped."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)


def spelled(text: str) -> str:
    if not _ANY.search(text):
        return text
    for pattern, replace in ((_SEAM, lambda seam: seam[0][1:-1]), (_SCRIPT, _script)):
        count = 1
        while count:  # from the inside out
            text, count = pattern.subn(replace, text)
    return _ANY.sub(lambda mark: "~~" if mark[0] in STRUCK else "", text)


def _script(match: re.Match[str]) -> str:
    sign, text = "^" if match[1] in RAISED else "_", match[2]
    before, after = match.string[match.start() - 1 : match.start()], match.string[match.end() : match.end() + 2]
    is_ordinal = before.isdigit() and _ORDINAL.fullmatch(text)
    if sign == "^" and (is_ordinal or _CLEAR_ALONE.fullmatch(text)):
        return text
    runs_on = re.match(r"\w|[.,]\d", after)
    return sign + (text if re.fullmatch(r"[-−+]?\d+|\w", text) and not runs_on else f"{{{text}}}")
