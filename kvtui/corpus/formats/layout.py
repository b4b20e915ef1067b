"""A PDF page's text from where its characters stand: scripts, strikes, form values, and then tables.

PDFium's order, spaces and line ends are kept wherever none of those is found. Lengths are in points, with y upwards.
"""

from bisect import bisect_left

from kvtui.corpus.formats.glyphs import Glyph, as_seen
from kvtui.corpus.formats.grids import Box, Line, Word, with_aligned_tables, with_ruled_tables
from kvtui.corpus.formats.marks import LOWERED, RAISED, STRUCK


def page_text(glyphs: list[Glyph], fields: list[tuple[Box, str]], rules: list[Box]) -> str:
    glyphs = as_seen(glyphs)
    lines = _lines(_words(glyphs, _struck(glyphs, rules)))
    for box, text in sorted(fields, key=lambda field: (-field[0].top, field[0].left)):
        _place_field(lines, box, text)
    text = "".join(word.spelled() for line in with_aligned_tables(with_ruled_tables(lines, rules)) for word in line)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _struck(glyphs: list[Glyph], rules: list[Box]) -> set[int]:
    """A line that goes on far past the text belongs to a drawing."""
    level = [rule for rule in rules if rule.bottom == rule.top]
    by_base = sorted((glyph.base, index) for index, glyph in enumerate(glyphs)) if level else []
    struck: set[int] = set()
    for rule in level:
        crossed = [
            (index, glyph)
            for _, index in by_base[bisect_left(by_base, (rule.top - 24,)) : bisect_left(by_base, (rule.top - 0.5,))]
            if 0.12 * (glyph := glyphs[index]).height < rule.top - glyph.base < 0.45 * glyph.height
            and rule.left < (glyph.left + glyph.right) / 2 < rule.right
        ]
        if sum(glyph.right - glyph.left for _, glyph in crossed) > 0.6 * (rule.right - rule.left):
            struck.update(index for index, _ in crossed)
    return struck


def _words(glyphs: list[Glyph], struck: set[int]) -> list[Word]:
    words: list[Word] = []
    spacing = None  # between the last two letters
    for index, (before, text, left, right, base, height) in enumerate(glyphs):
        marks = (STRUCK,) if index in struck else ()
        if words and not before and abs(base - (word := words[-1]).base) < 0.08 * height:
            gap = left - word.right
            if gap > (0.6 * height if spacing is None else max(spacing, 0) + 0.25 * height):  # a tab, for one
                before = " "
            elif word.marks == marks:
                word.text, word.left, word.right = word.text + text, min(word.left, left), max(word.right, right)
                spacing = gap
                continue
        words.append(Word(before, text, left, right, base, height, marks))
        spacing = None
    return words


def _script(word: Word, beside: Word) -> tuple[str, ...]:
    rise = (word.base - beside.base) / (beside.height or 1)
    is_small = 0.35 * beside.height < word.height < 0.92 * beside.height  # smaller still is text after a drop cap
    return () if not is_small else (RAISED,) if 0.15 < rise < 0.7 else (LOWERED,) if -0.45 < rise < -0.07 else ()


def _lines(words: list[Word]) -> list[Line]:
    """PDFium often ends a line at a script, and that is undone."""
    lines: list[Line] = []
    main = last = None  # the last word on the baseline, and the last of all
    for word in words:
        script: tuple[str, ...] = ()
        if main and last:
            gap = (word.left - last.right) / (main.height or 1)
            follows = word.left > main.right - 0.3 * main.height
            script = _script(word, main) if follows and gap < 0.6 else ()
            resumes = last is not main and follows and abs(word.base - main.base) < 0.1 * main.height
            starts_line = len(lines[-1]) == 1 or last.before != ""
            if leading := _script(last, word) if last is main and starts_line and -0.1 < gap < 0.6 else ():
                last.marks += leading
            if (script or resumes or leading) and "\n" in word.before:
                word.before = " " if gap > 0.12 or word.before.strip("\r\n") else ""
            word.marks += script
        if not lines or "\n" in word.before:
            lines.append([])
        lines[-1].append(word)
        main, last = main if script else word, word
    return lines


def _place_field(lines: list[Line], box: Box, text: str) -> None:
    """Beside the nearest word at its height, or else on a line of its own under the nearest line above."""
    height = min(box.top - box.bottom, 14)
    field = Word(" ", text, box.left, box.right, box.top - 0.8 * height, height, ())
    beside = [
        (max(word.left - box.right, box.left - word.right, 0) + 20 * (word.left > box.left), number, place)
        for number, line in enumerate(lines)
        for place, word in enumerate(line)
        if box.top - 2 * height < word.base + 0.3 * word.height < box.top and word.base > box.bottom - 0.3 * height
    ]
    if beside:
        _, number, place = min(beside)
        if (word := lines[number][place]).left > box.left:
            field.before, word.before = word.before, " "
        field.base = word.base
        lines[number].insert(place + (word.left <= box.left), field)
        return
    above = [
        (line[0].base - box.top + max(line[0].left - box.right, box.left - line[-1].right, 0), number)
        for number, line in enumerate(lines)
        if line[0].base > box.bottom
    ]
    field.before = "\n"
    lines.insert(min(above)[1] + 1 if above else 0, [field])
    if not above and len(lines) > 1:
        lines[1][0].before = "\n"
