"""HTML as a browser shows it."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from typing import Any, BinaryIO

from lxml import etree

from kvtui.corpus.decoding import decoded, labelled_encoding
from kvtui.corpus.formats import blocks
from kvtui.corpus.formats.blocks import BREAK, BULLETS, GAP, LINE, SPACE, flowed, item, laid_out
from kvtui.corpus.formats.marks import LOWERED, RAISED, STRUCK, marked
from kvtui.corpus.formats.mathml import latex
from kvtui.corpus.formats.tables import Cell
from kvtui.corpus.reading import OBJECT, Item, Omitted, Remark, only_a_picture

_BLOCKS = "address article aside blockquote caption center dd details dialog dir div dl dt fieldset figcaption footer"
_BLOCKS += " form header hgroup hr layer legend li main menu nav search section summary table td textarea th tr"
_PARAGRAPHS = ("p", "figure", "h1", "h2", "h3", "h4", "h5", "h6")
_BLOCK, _APART = {"display": "block"}, {"display": "inline-block"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "*": {"display": "inline", "margin-top": "", "margin-bottom": "", "padding-left": ""},  # for what is not inherited
    **dict.fromkeys(_BLOCKS.split(), _BLOCK),
    **dict.fromkeys(_PARAGRAPHS, _BLOCK | {"margin-top": "1em", "margin-bottom": "1em"}),
    **dict.fromkeys(("pre", "xmp", "listing", "plaintext"), _BLOCK | {"white-space": "pre"}),
    **dict.fromkeys(("ul", "ol"), _BLOCK | {"padding-left": "4em"}),
    **dict.fromkeys(("button", "text"), _APART),
}
_AROUND = {"q": '"{}"', "rt": "({})", "br": BREAK + "{}"}
_SPACES_PER_UNIT = {"em": 1, "rem": 1, "ex": 0.5, "px": 1 / 8, "pt": 1 / 6, "pc": 2, "in": 12, "cm": 4.72, "mm": 0.472}
_MARK_TAGS = {"sup": RAISED, "sub": LOWERED, "s": STRUCK, "strike": STRUCK, "del": STRUCK}
_MARK_STYLES = {
    RAISED: re.compile(r"vertical-align\s*:\s*super|(?s:relative.{0,80}[;\s]top\s*:\s*-0?\.[2-6]\d*em)"),
    LOWERED: re.compile(r"vertical-align\s*:\s*sub|(?s:relative.{0,80}[;\s]top\s*:\s*0?\.[2-6]\d*em)"),
    STRUCK: re.compile(r"text-decoration[-a-z]*\s*:[^;]*line-through"),
}
_CHARSET = re.compile(rb"""<(?:meta\b[^<>]*?charset|\?xml\b[^<>]*?encoding)\s*=\s*["']?\s*([-\w:.]+)""", re.IGNORECASE)
_LIST_STYLES = {"lower-alpha": "a", "upper-alpha": "A", "lower-latin": "a", "upper-latin": "A", "lower-roman": "i"}
_LIST_STYLES |= {"upper-roman": "I", "decimal": "1", "disc": "*", "circle": "*", "square": "*", "none": SPACE}
Style = dict[str, Any]  # CSS properties, and what an element hands down to its children


def read(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    markup, remarks = decoded_html(file.read(), legacy)
    text = html_text(markup)
    tags = re.sub(r"(?is)<!--.*?(?:-->|$)|<script\b.*?(?:</script|$)", "", markup)
    if not text.strip() and re.search(r"(?i)<(img|svg)\b", tags):
        raise only_a_picture()
    frames = re.findall(r"(?i)<(i?frame|object|embed)[\s>]", tags)
    yield from (Omitted(f"{tag.lower()} {number}", OBJECT) for number, tag in enumerate(frames, 1))
    yield from remarks
    yield text


def decoded_html(data: bytes, legacy: str | None, is_unicode: bool = False) -> tuple[str, list[Remark]]:
    """`is_unicode` if what holds the page says so, which counts for more than the page's label."""
    start = re.sub(rb"(?s)<!--.*?(?:-->|$)", b"", data[:8192]).lstrip()
    label = next((labelled_encoding(label.decode()) for label in _CHARSET.findall(start)), None)
    is_utf8_xml = start.startswith(b"<?xml") and not _CHARSET.match(start)  # which is the default for XML
    return decoded(data, legacy or label) if is_unicode or is_utf8_xml else decoded(data, legacy, label)


def html_text(markup: str, linked_css: Callable[[str], str] = lambda address: "") -> str:
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    markup = re.sub(r"(?i)</(body|html)\s*>", "<div></div>", markup)  # a browser reads on
    page = etree.fromstring(markup.encode(errors="replace") + b"<div></div>", parser)
    if any(error.level_name == "FATAL" and "depth" in error.message for error in parser.error_log):
        raise RecursionError("its elements are nested too deeply")  # the parser would drop the rest in silence
    if page is None:
        return ""
    sheets = [linked_css(link.get("href", "")) for link in page.iter("link")]
    classes = _marking_classes("\n".join(sheets + [style.text or "" for style in page.iter("style")]))
    return laid_out(_text(page, _DEFAULTS["*"] | {"classes": classes, "marks": (), "lists": 0}))


def _marks_of(style: str) -> list[str]:
    is_script = "vertical-align" in style and ("font-size" in style or "relative" not in style)  # not a nudged icon
    return [mark for mark, pattern in _MARK_STYLES.items() if (is_script or mark == STRUCK) and pattern.search(style)]


def _marking_classes(css: str) -> dict[str, list[str]]:
    """Class -> marks, from the rules whose selector is one class, as word processors and e-books write them."""
    classes: dict[str, list[str]] = {}
    for rule in re.sub(r"(?s)/\*.*?(?:\*/|$)", "", css).split("}"):
        selectors, _, style = rule.rpartition("{")
        for selector in re.split("[{;]", selectors)[-1].split(",") if (marks := _marks_of(style)) else ():
            if simple := re.fullmatch(r"\w*\.([-\w]+)", selector.strip()):
                classes.setdefault(simple[1], []).extend(marks)
    return classes


def _text(element: Any, outer: Style) -> str:
    tag, css, names = element.tag, element.get("style", "").lower(), element.get("class", "").split()
    own = dict(re.findall(r"([-\w]+)\s*:\s*([^;!]*[^;!\s])", css)) if css else {}
    if own.get("display") == "none" or own.get("visibility") == "collapse" or _is_hidden(element, names):
        return ""
    added = [_MARK_TAGS.get(tag), *(mark for name in names for mark in outer["classes"].get(name, ())), *_marks_of(css)]
    marks = [mark for mark in dict.fromkeys(added) if mark and not (mark == STRUCK and STRUCK in outer["marks"])]
    style: Style = outer | _DEFAULTS["*"] | _DEFAULTS.get(tag, {}) | own | {"marks": [*outer["marks"], *marks]}
    if (shown := _shown_instead(element, names)) is not None:
        return _words(shown, style)
    if tag in ("ul", "ol"):
        step = 1 if element.get("reversed") is None else -1
        start = _number(element, "start", 1 if step > 0 else len(element.findall("li")))
        kind = (_list_style(own) or element.get("type") or "1") if tag == "ol" else BULLETS[outer["lists"] % 4]
        style |= {"lists": outer["lists"] + 1, "list": [start - step, step, kind]}
    elif tag == "table":
        style["rows"] = []
    elif tag == "tr" and "rows" in style:
        style["rows"].append([])
    pieces = [_words(element.text, style)]
    for child in element:  # not a comprehension, whose frame would halve the depth that can be read
        pieces += _text(child, style), _words(child.tail, style)
    text, display = _completed(element, "".join(pieces), own, style), style["display"]
    if display.startswith(("inline", "table-cell", "contents", "inherit", "initial", "unset")):
        return SPACE + text + SPACE if "-" in display or outer["display"].endswith(("flex", "grid")) else text
    before = GAP if _spaces(style["margin-top"]) or _spaces(outer["margin-bottom"]) else LINE
    after = GAP if _spaces(style["margin-bottom"]) else LINE
    return before + blocks.indented(text, _spaces(style["padding-left"])) + after


def _words(text: str | None, style: Style) -> str:
    if not text or style.get("visibility") == "hidden":
        return SPACE * bool(text)
    return (marked if style.get("white-space", "").startswith("pre") else flowed)(text, *style["marks"])


def _completed(element: Any, text: str, own: Style, style: Style) -> str:
    """The text of an element's children, with what the element itself adds. A cell's goes to its table."""
    if element.tag in ("td", "th") and style.get("rows"):
        down = _number(element, "rowspan", 1) or None  # 0 is to the end of its thead, tbody or tfoot
        below = islice(element.getparent().itersiblings("tr"), down and max(down - 1, 0))
        style["rows"][-1].append(Cell(text, min(max(_number(element, "colspan", 1), 1), 1000), 1 + len([*below])))
        return ""
    if element.tag == "li" and not style["display"].startswith("inline"):
        counter = style.get("list", [0, 0, "*"])
        counter[0] = _number(element, "value", counter[0] + counter[1])
        kind = counter[2] if counter[2] in BULLETS else _list_style(own) or element.get("type") or counter[2]
        label = kind if kind in BULLETS + SPACE else f"{blocks.numeral(counter[0], kind)}."
        return item(_words(label, style | {"marks": ()}), text)
    if element.tag == "table":
        return text + LINE + blocks.table(style["rows"])
    return _AROUND.get(element.tag, "{}").format(text)


@cache
def _spaces(length: str) -> int:
    found = re.fullmatch(r"(\d{0,4}\.?\d+)([a-z]+)", length)
    return min(round(float(found[1]) * _SPACES_PER_UNIT.get(found[2], 0)), 100) if found else 0


def _is_hidden(element: Any, classes: list[str]) -> bool:
    if element.tag == "script":
        return not element.get("type", "").lower().startswith("math/tex")
    is_unseen = element.tag in ("head", "title", "style", "template", "datalist", "rp")
    return is_unseen or "katex-html" in classes or element.get("hidden") not in (None, "until-found")


def _shown_instead(element: Any, classes: list[str]) -> str | None:
    """The text of an element that does not show its children. None for the others."""
    tag, kind = element.tag, element.get("type", "").lower()
    if tag.rpartition(":")[2] == "math":
        return f" {latex(element)} " if element.get("display") == "block" else latex(element)
    if tag == "script":
        return f"${element.text or ''}$"
    if tag == "img" and element.get("alt") and any(re.search("math|latex|equation", name) for name in classes):
        return f"${element.get('alt').strip('$')}$"
    if tag == "input" and kind in ("checkbox", "radio"):
        return " [ ] " if element.get("checked") is None else " [x] "
    if tag == "input":
        return "" if kind in ("hidden", "password") or not element.get("value") else f" {element.get('value')} "
    if tag == "select":
        chosen = element.findall(".//option[@selected]") or element.findall(".//option")[:1]
        return f" {', '.join(''.join(option.itertext()).strip() for option in chosen)} "
    return None


def _number(element: Any, attribute: str, default: int) -> int:
    found = re.match(r"\s*(-?\d{1,9})", element.get(attribute, ""))
    return int(found[1]) if found else default


def _list_style(own: Style) -> str | None:
    """A numbering as in <ol type>, or a bullet. Beside either, `none` is said of the picture."""
    words = (own.get("list-style-type") or own.get("list-style", "")).split()
    return next((kind for name, kind in _LIST_STYLES.items() if name in words), None)
