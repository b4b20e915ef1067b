"""What a reader makes of a PDF's glyphs where they are drawn over one another. Lengths are in points."""

import unicodedata
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

_MARKS = "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328"
_ACCENTS = dict(zip("`´ˆ^˜~¯ˉ˘˙¨˚˝ˇ¸˛", _MARKS, strict=True))
_LONGEST_LINE = 150  # glyphs
_LIGATURES = {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB1D, 0xFEFD)}  # Hebrew and Arabic


class Glyph(NamedTuple):
    before: str  # white space
    text: str
    left: float
    right: float
    base: float
    height: float  # of its font

    def short_of(self, edge: float) -> "Glyph":
        """Text that runs past its cell is kept, but takes no room there, and leaves a column's gap."""
        return self._replace(left=min(self.left, edge - self.height), right=min(self.right, edge - self.height))


def as_seen(glyphs: list[Glyph]) -> list[Glyph]:
    return _in_their_cells(_accented(list(_printed_once(glyphs))))


def _printed_once(glyphs: list[Glyph]) -> Iterator[Glyph]:
    """Bold and shadows are faked by printing again, a hair away. A ligature's letters share one place."""
    seen: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for (left, right, base, height), group in groupby(glyphs, lambda glyph: glyph[2:]):
        first, *rest = group
        text, row, near = first.text, round(base), min(0.1 * height, 0.4 * (right - left))
        if rest and not any(each.before for each in rest):
            text, rest = text + "".join(each.text for each in rest), []
            # PDFium reverses right-to-left text letter by letter, unless it took the ligature apart itself.
            if _reads_leftwards(text) and text not in _LIGATURES:
                text = text[::-1]
            first = first._replace(text=text)
        # In turned text, a glyph's height is its width, and a doubled letter is that far from its twin.
        earlier = (place for nearby in (row - 1, row, row + 1) for place in seen.get((text, nearby), ()))
        if not any(abs(left - x) < near and abs(base - y) < height / 2 for x, y in earlier):
            yield from (first, *rest)
        seen.setdefault((text, row), []).append((left, base))


def _reads_leftwards(text: str) -> bool:
    return any(unicodedata.bidirectional(letter) in ("R", "AL") for letter in text)


def _accented(glyphs: list[Glyph]) -> list[Glyph]:
    """TeX and typewriters draw an accent as a glyph of its own, which PDFium may put anywhere in the line."""
    for index in reversed([index for index, glyph in enumerate(glyphs) if glyph.text in _ACCENTS]):
        middle = ((accent := glyphs[index]).left + accent.right) / 2
        for place in range(max(0, index - _LONGEST_LINE), min(len(glyphs), index + _LONGEST_LINE)):
            before, text, left, right, base, height = glyphs[place]
            is_over = abs(middle - (left + right) / 2) < 0.4 * (right - left) and abs(accent.base - base) < height / 2
            if is_over and text[0].isalpha() and text not in _ACCENTS:
                text = unicodedata.normalize("NFC", text.replace("ı", "i") + _ACCENTS[accent.text])
                glyphs[place] = Glyph(accent.before if place == index + 1 else before, text, left, right, base, height)
                del glyphs[index]
                for one, other in pairwise(glyphs[max(index - 1, 0) : index + 1]):  # PDFium put spaces around it
                    if other.before == " " and abs(other.left - one.right) < 0.05 * height:
                        glyphs[index] = other._replace(before="")
                break
    return glyphs


def _in_their_cells(glyphs: list[Glyph]) -> list[Glyph]:
    """Text that starts on top of the text before it is the next cell, which hides the end of a long one."""
    start = 0  # of the glyphs that have gone rightwards on one baseline
    for index in range(1, len(glyphs)):
        last, (_, _, left, _, base, height) = glyphs[index - 1], glyphs[index]
        is_level = abs(base - last.base) < 0.08 * height
        if is_level and left > last.right - height:  # less is kerning, or Chinese punctuation set tight
            continue
        if is_level and left > glyphs[start].left + 2 * height and last.text != "_":
            run = glyphs[start:index]
            is_over = any(each.left - height / 2 < left < each.right for each in run)
            is_mirrored = any(each.left < left and each.base == base for each in glyphs[index + 1 : index + 2])
            if is_over and not is_mirrored and not _reads_leftwards(last.text + glyphs[index].text):
                glyphs[start:index] = [each.short_of(left) for each in run]
        start = index
    return glyphs
