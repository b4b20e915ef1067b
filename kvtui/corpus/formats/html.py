"""HTML as a browser shows it. inscriptis lays out the blocks, after the tree is rewritten for what it would lose."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import Any, BinaryIO

import webencodings
from inscriptis import Inscriptis
from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_properties import Display
from inscriptis.model.config import ParserConfig
from inscriptis.model.html_element import HtmlElement
from inscriptis.model.tag import CustomHtmlTagHandlerMapping
from inscriptis.model.tag.list_tag import li_start_handler
from lxml import etree

from kvtui.corpus.decoding import decoded
from kvtui.corpus.formats.marks import LOWERED, RAISED, STRUCK, marked
from kvtui.corpus.formats.mathml import latex
from kvtui.corpus.formats.tables import Cell, one_cell, table_lines
from kvtui.corpus.reading import Item, Omitted, Remark, only_a_picture

LABEL = "data-label"  # of a list item: the number that the reader sees, or a space for none
_BLOCKS = "section dl dt dd details summary caption center fieldset legend form hr menu dir dialog search textarea"
_CSS = CSS_PROFILES["strict"] | {tag: HtmlElement(display=Display.block) for tag in _BLOCKS.split()}
_LAID_OUT = {*_CSS, "br", "table", "tr", "td", "th"}
_MARK_TAGS = {"sup": RAISED, "sub": LOWERED, "s": STRUCK, "strike": STRUCK, "del": STRUCK}
_MARK_STYLES = {
    RAISED: re.compile(r"vertical-align\s*:\s*super|(?s:relative.{0,80}[;\s]top\s*:\s*-0?\.[2-6]\d*em)"),
    LOWERED: re.compile(r"vertical-align\s*:\s*sub|(?s:relative.{0,80}[;\s]top\s*:\s*0?\.[2-6]\d*em)"),
    STRUCK: re.compile(r"text-decoration[-a-z]*\s*:[^;]*line-through"),
}
_DISPLAY = re.compile(r"(?<![-\w])display\s*:\s*([-a-z]+)[^;]*")
_VISIBILITY = re.compile(r"(?<![-\w])visibility\s*:\s*(hidden|collapse|visible|initial)")
_LIST_STYLE = re.compile(r"(?<![-\w])list-style(?:-type)?\s*:([^;]*)")
_LIKE_BLOCK = ("flex", "grid", "table", "table-row", "list-item", "flow-root")
_CHARSET = re.compile(rb"""<(?:meta\b[^<>]*?charset|\?xml\b[^<>]*?encoding)\s*=\s*["']?\s*([-\w:.]+)""", re.IGNORECASE)
_NO_MARKUP = r"(?is)<!--.*?(?:-->|$)|<script\b.*?(?:</script|$)"
_UNSTORABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_LONGEST_CELL = 2000  # characters. A row with more in a cell of paragraphs lays out a page, and holds no data
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5}
_NUMBERINGS = {"lower-alpha": "a", "upper-alpha": "A", "lower-latin": "a", "upper-latin": "A"}
_NUMBERINGS |= {"lower-roman": "i", "upper-roman": "I", "decimal": "1"}
_BULLETS = {"disc": "*", "circle": "*", "square": "*", "none": " "}


def read_html(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    markup, remarks = decoded_html(file.read(), legacy)
    text = html_text(markup)
    tags = re.sub(_NO_MARKUP, "", markup)
    if not text.strip() and re.search(r"(?i)<(img|svg)\b", tags):
        raise only_a_picture()
    frames = re.findall(r"(?i)<(i?frame|object|embed)[\s>]", tags)
    yield from (Omitted(f"{tag.lower()} {number}", "an embedded object") for number, tag in enumerate(frames, 1))
    yield from remarks
    yield text


def decoded_html(data: bytes, legacy: str | None, is_unicode: bool = False) -> tuple[str, list[Remark]]:
    """`is_unicode` if what holds the page says so, which counts for more than the page's label."""
    start = re.sub(rb"(?s)<!--.*?(?:-->|$)", b"", data[:8192]).lstrip()
    labels = [labelled_encoding(label.decode()) for label in _CHARSET.findall(start)] or [None]
    # As XML it is in its declaration's encoding, UTF-8 by default, and as HTML in its <meta>'s.
    is_ambiguous = start.startswith(b"<?xml") and (None in labels or not _CHARSET.match(start))
    return decoded(data, legacy or labels[0]) if is_unicode or is_ambiguous else decoded(data, legacy, labels[0])


def labelled_encoding(label: str) -> str | None:
    """What a browser takes the label for. None for Unicode, which shows by itself, and for an unknown label."""
    found = webencodings.lookup(label)
    if found is None or found.name.startswith(("utf", "replacement")):
        return None
    return {"gbk": "gb18030", "x-user-defined": "cp1252"}.get(found.name, found.codec_info.name)


def html_text(markup: str, linked_css: Callable[[str], str] = lambda address: "") -> str:
    parser = etree.HTMLParser(encoding="utf-8", huge_tree=True)
    markup = re.sub(r"(?i)</(body|html)\s*>", "<div></div>", markup)  # a browser reads on
    page = etree.fromstring(markup.encode(errors="replace") or b" ", parser)
    if any(error.level_name == "FATAL" and "depth" in error.message for error in parser.error_log):
        raise RecursionError("its elements are nested too deeply")  # the parser would drop the rest in silence
    if page is None:
        return ""
    sheets = [linked_css(link.get("href", "")) for link in page.iter("link")]
    return tree_text(page, "\n".join(sheets + [style.text or "" for style in page.iter("style")]))


def tree_text(root: Any, css: str = "") -> str:
    _rewrite(root, (), _marking_classes(css))
    return _laid_out(root)


def list_label(number: int, numbering: str) -> str:
    """`numbering` is as in <ol type>."""
    if numbering not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return f"{number}."
    label = ""
    if numbering in "aA":
        while number:
            number, letter = divmod(number - 1, 26)
            label = chr(ord("a") + letter) + label
    for letters, value in (_ROMAN | {"iv": 4, "i": 1}).items():
        count, number = divmod(number, value)
        label += letters * count
    return f"{label.upper() if numbering.isupper() else label}."


def _start_item(state: Any, attributes: Any) -> None:
    li_start_handler(state, attributes)
    if label := attributes.get(LABEL):
        state.tags[-1].list_bullet = f"{label} ".lstrip()


_CONFIG = ParserConfig(css=_CSS, custom_html_tag_handler_mapping=CustomHtmlTagHandlerMapping({"li": _start_item}, {}))


def _laid_out(root: Any) -> str:
    for stray in list(root.iter("tr", "td", "th")):
        stray.tag = "div"
    for element in root.iter():  # inscriptis resolves entities a second time
        if "&" in (element.text or ""):
            element.text = element.text.replace("&", "&amp;")
        if "&" in (element.tail or ""):
            element.tail = element.tail.replace("&", "&amp;")
    return str(Inscriptis(root, _CONFIG).get_text())


def _marks_of(style: str) -> list[str]:
    is_script = "vertical-align" in style and ("font-size" in style or "relative" not in style)  # not a nudged icon
    return [mark for mark, pattern in _MARK_STYLES.items() if (is_script or mark == STRUCK) and pattern.search(style)]


def _marking_classes(css: str) -> dict[str, list[str]]:
    """Class -> marks, from the rules whose selector is one class, as word processors and e-books write them."""
    classes: dict[str, list[str]] = {}
    for rule in re.sub(r"(?s)/\*.*?(?:\*/|$)", "", css).split("}"):
        selectors, _, style = rule.rpartition("{")
        for mark in _marks_of(style):
            for selector in re.split("[{;]", selectors)[-1].split(","):
                if simple := re.fullmatch(r"\w*\.([-\w]+)", selector.strip()):
                    classes.setdefault(simple[1], []).append(mark)
    return classes


def _rewrite(
    element: Any, marks: tuple[str, ...], classes: dict[str, list[str]], apart: bool = False, unseen: bool = False
) -> None:
    """Also joins each run of inline elements into one text: inscriptis takes quadratic time to."""
    style, names = element.get("style", "").lower(), element.get("class", "").split()
    display = found[1] if style and (found := _DISPLAY.search(style)) else ""
    if style and (visibility := _VISIBILITY.findall(style)):
        unseen = visibility[-1] in ("hidden", "collapse")
    if unseen:  # it keeps its place, and a child may show itself again
        element.text = element.text and " "
        for child in element:
            child.tail = child.tail and " "
        if element.tag == "li":
            element.set(LABEL, " ")
    if (shown := "" if display == "none" else _shown_instead(element, names)) is not None:
        element.clear(keep_tail=True)
        element.tag, element.text = "span", " " if unseen and shown else marked(_storable(shown), *marks)
        return
    own = [_MARK_TAGS.get(element.tag), *(mark for name in names for mark in classes.get(name, ()))]
    own += _marks_of(style) if style else []
    marks += tuple(mark for mark in dict.fromkeys(own) if mark and not (mark == STRUCK and STRUCK in marks))
    if display in _LIKE_BLOCK:
        element.set("style", _DISPLAY.sub("display:block", style))
    apart = apart or element.tag in ("button", "text") or display.startswith(("inline-", "table-cell"))
    before, after = "()" if element.tag == "rt" and not unseen else "  " if apart else ("", "")
    last, texts = None, [before, marked(element.text or "", *marks)]
    for child in list(element):
        if is_element := isinstance(child.tag, str):
            _rewrite(child, marks, classes, display.endswith(("flex", "grid")), unseen)
        tail = marked(child.tail or "", *marks)
        if not is_element or _is_inline_text(child):
            texts += [child.text or "" if is_element else "", tail]
            element.remove(child)
        else:
            _put(element, last, texts)
            last, texts = child, [tail]
    _put(element, last, [*texts, after])
    if unseen and element.tag in ("table", "tr") and not "".join(element.itertext()).strip():
        del element[:]
    if element.tag == "table":
        _rewrite_table(element)
    elif element.tag == "ol":
        _number_items(element, style)


def _is_inline_text(element: Any) -> bool:
    style = element.get("style", "").lower()
    sets_spacing = "white-space" in style and element.getparent().tag not in ("pre", "code")
    has_layout = sets_spacing or ("block" in style and re.search(r"display\s*:\s*block", style))
    return not (len(element) or element.tag in _LAID_OUT or has_layout)


def _put(parent: Any, last: Any, texts: list[str]) -> None:
    if last is None:
        parent.text = _storable("".join(texts))
    else:
        last.tail = _storable("".join(texts))


def _storable(text: str) -> str:
    """lxml parses control characters, but refuses to be given them."""
    return _UNSTORABLE.sub(lambda found: "\n" * found[0].isspace(), text)


def _shown_instead(element: Any, classes: list[str]) -> str | None:
    """The text of an element that does not show its children. None for the others."""
    tag, kind = element.tag, element.get("type", "").lower()
    if tag in ("template", "datalist", "rp") or "katex-html" in classes:  # KaTeX gives MathML too
        return ""
    if element.get("hidden") not in (None, "until-found"):
        return ""
    if tag.rpartition(":")[2] == "math":
        return f" {latex(element)} " if element.get("display") == "block" else latex(element)
    if tag == "script" and kind.startswith("math/tex"):
        return f"${element.text or ''}$"
    if tag == "img" and element.get("alt") and any(re.search("math|latex|equation", name) for name in classes):
        return f"${element.get('alt').strip('$')}$"
    if tag == "input" and kind in ("checkbox", "radio"):
        return " [ ] " if element.get("checked") is None else " [x] "
    if tag == "input":
        return "" if kind in ("hidden", "password") or not element.get("value") else f" {element.get('value')} "
    if tag == "select":
        options = list(element.iter("option"))
        chosen = [option for option in options if option.get("selected") is not None] or options[:1]
        return f" {', '.join(''.join(option.itertext()).strip() for option in chosen)} "
    return None


def _number(element: Any, attribute: str, default: int) -> int:
    found = re.match(r"\s*(-?\d{1,9})", element.get(attribute, ""))
    return int(found[1]) if found else default


def _number_items(ordered: Any, style: str) -> None:
    items, step = ordered.findall("li"), 1 if ordered.get("reversed") is None else -1
    numbering = _list_style(style) or ordered.get("type", "1")
    number = _number(ordered, "start", 1 if step > 0 else len(items))
    for item in items:
        number = _number(item, "value", number)
        own = _list_style(item.get("style", "").lower()) or item.get("type", numbering)
        item.set(LABEL, item.get(LABEL) or (own if own in _BULLETS.values() else list_label(number, own)))
        number += step


def _list_style(style: str) -> str | None:
    """A numbering as in <ol type>, or a bullet. Beside either, `none` is said of the picture."""
    words = re.findall(r"[-\w]+", "".join(_LIST_STYLE.findall(style)[-1:]))
    return next((kind for name, kind in (_NUMBERINGS | _BULLETS).items() if name in words), None)


def _rewrite_table(table: Any) -> None:
    """Tables inside it are already rewritten."""
    rows = [(row, row.xpath("td|th|form/td|form/th")) for row in table.iter("tr")]
    table.tag = "div"
    if any(len(cells) > 1 for _, cells in rows):
        rows = [(row, cells) for row, cells in rows if not any(map(_is_page, cells))]
        groups = groupby(rows, lambda each: next(each[0].iterancestors("thead", "tbody", "tfoot"), None))
        lines = list(table_lines(chain.from_iterable(_row_group([cells for _, cells in each]) for _, each in groups)))
        for (row, cells), line in zip(rows, lines, strict=True):
            for cell in cells:
                cell.getparent().remove(cell)
            row.text = f"{row.text or ''} {line}"
    for element in list(table.iter("tr", "td", "th")):
        element.tag = "div"


def _is_page(cell: Any) -> bool:
    if not len(cell):
        return False
    has_listing = any("\n" in (listing.text or "").strip() for listing in cell.iter("pre"))
    return has_listing or sum(map(len, cell.itertext())) > _LONGEST_CELL


def _row_group(rows: list[list[Any]]) -> Iterator[list[Cell]]:
    """A merged cell ends with its thead, tbody or tfoot."""
    for number, cells in enumerate(rows):
        yield [_cell(cell, len(rows) - number) for cell in cells]


def _cell(cell: Any, rows_left: int) -> Cell:
    text = cell.text or ""
    if len(cell):
        for line_break in cell.iter("br"):
            line_break.tag, line_break.text = "span", " "
        cell.tail = None
        text = one_cell(_laid_out(cell).replace(" | ", ", ").split("\n"))
    rows = _number(cell, "rowspan", 1)
    return Cell(
        text, min(max(_number(cell, "colspan", 1), 1), 1000), min(max(rows, 1), rows_left) if rows else rows_left
    )
