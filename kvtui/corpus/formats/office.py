"""docx, odt, RTF and pptx. anydoc reads them, and its blocks are laid out as HTML's are.

What anydoc passes over or misreads is first written out as text in its place: scripts, symbols, charts and embedded
documents. Hidden text is taken out.
"""

import io
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import anydoc
from lxml import etree
from lxml.etree import SubElement

from kvtui.corpus.decoding import decoded
from kvtui.corpus.formats.charts import chart_text
from kvtui.corpus.formats.html import LABEL, read_html, tree_text
from kvtui.corpus.formats.mail import read_web_archive
from kvtui.corpus.formats.marks import LOWERED, RAISED, marked
from kvtui.corpus.formats.package import CHART, OBJECT, Package, converted, named, parsed
from kvtui.corpus.formats.rtf import annotated_rtf, resolved
from kvtui.corpus.formats.symbols import SYMBOL, TYPED_AS_SYMBOL, WINGDINGS
from kvtui.corpus.reading import Item, Omitted, needs_password, only_a_picture
from kvtui.units import printable

_NUMBERINGS = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}
_OFF = ("0", "false", "off")
_SLIDE = "\ufdd6"  # a paragraph of this starts each slide, with a word after it if the slide has a picture
_LEAST_RAISED = 4  # half points. Less only nudges a word into line
_RUBY_PART = "*[local-name() = $name]//*[local-name() = 't']/text()"
_DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
Looks = dict[str | None, dict[str, str]]  # by the style's name


def read_docx(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    package, notes = Package(file), list[Any]()
    has_picture = re.search(rb":(blip|imagedata)\b", package.parts.get("word/document.xml", b"")) is not None
    styles = _docx_styles(package.parts)
    for name, root in _edited(package, r"word/(?!styles|numbering|header|footer|comments|fontTable|settings)[^/]*"):
        _annotate_docx(styles, root)
        notes += package.unread(name)
        for chart in root.findall(".//{*}graphicData/{*}chart"):
            if part := package.links(name, "chart").get(named(chart, "id")):
                _write_in(next(chart.iterancestors("{*}drawing")), chart_text(package, part, notes))
        for chunk in root.findall(".//{*}altChunk"):
            text = _embedded(package, package.links(name).get(named(chunk, "id"), "missing"), legacy, notes)
            chunk.clear()
            chunk.tag = _like(chunk, "p")
            _write_in(SubElement(SubElement(chunk, _like(chunk, "r")), "place"), text)
    yield from notes
    yield _document_text(converted(package.parts, "docx"), has_picture)


def read_odt(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    package = Package(file)
    if b"encryption-data" in package.parts.get("META-INF/manifest.xml", b""):
        raise needs_password()
    has_picture = b"<draw:image" in package.parts.get("content.xml", b"")
    for _, root in _edited(package, "content"):
        _annotate_odt(root, parsed(package.parts.get("styles.xml") or b"<none/>"))
        for each in root.iter("{*}object", "{*}object-ole"):
            name = posixpath.normpath(named(each, "href") or "object")
            content = package.parts.get(f"{name}/content.xml") or etree.tostring(each)
            if b"<office:chart" in content or not re.search(rb"<(\w+:)?math\b", content):
                yield Omitted(name, CHART if b"<office:chart" in content else OBJECT)
    yield _document_text(converted(package.parts, "odt"), has_picture)


def read_rtf(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    data = file.read()
    yield from (Omitted(f"object {n}", OBJECT) for n, _ in enumerate(re.finditer(rb"\{\\object\b", data), 1))
    yield resolved(_document_text(anydoc.to_document(annotated_rtf(data), "rtf"), rb"\pict" in data))


def read_pptx(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    """A page for each slide, with its speaker's notes."""
    package, omitted = Package(file), list[Omitted]()
    for name, root in _edited(package, r"(?!.*/(slideLayouts|slideMasters|theme|charts|diagrams)/|customXml).*"):
        _annotate_pptx(root, package.links(name, "chart"), partial(chart_text, package, omitted=omitted))
        omitted += package.unread(name)
    yield from omitted
    slides: list[tuple[str, list[Any]]] = []
    for block in converted(package.parts, "pptx").blocks:
        start = "".join(each.text or "" for each in block.content or ())
        if start.startswith(_SLIDE):
            slides.append((start, []))
        else:
            slides[-1][1].append(block)
    for number, (start, blocks) in enumerate(slides, 1):
        body = etree.Element("body")
        for block in blocks:
            if block.kind == "block_quote":
                SubElement(body, "p").text = "Notes:"
            _add_block(body, block, {})
        text = tree_text(body)
        if start != _SLIDE and not text.strip():
            yield Omitted(number, "a page that is only a picture")
        yield text


def _edited(package: Package, pattern: str) -> Iterator[tuple[str, Any]]:
    for name, data in package.parts.items():
        if data and re.fullmatch(rf"{pattern}\.xml", name):
            yield name, (root := parsed(data))
            package.parts[name] = etree.tostring(root, encoding="utf-8")


def _like(element: Any, name: str) -> str:
    """The tag of that name in the element's namespace."""
    return f"{{{etree.QName(element).namespace}}}{name}"


def _as_shown(text: str | None, height: float, hides: bool = False) -> str:
    return "" if hides else marked(text or "", *[RAISED] * (height > 0), *[LOWERED] * (height < 0))


def _write_in(place: Any, text: str) -> None:
    """Lines of their own, in place of an element of a docx run."""
    run = place.getparent()
    for line in ["", *text.splitlines(), "", ""]:
        place.addprevious(etree.Element(_like(run, "br")))
        place.addprevious(words := etree.Element(_like(run, "t")))
        words.text = printable(line)
    run.remove(place)


def _embedded(package: Package, name: str, legacy: str | None, notes: list[Any]) -> str:
    """The text of a document that Word merges in when it opens the file."""
    readers = {"html": read_html, "rfc822": read_web_archive, "multipart": read_web_archive, "rtf": read_rtf}
    readers |= {"word": read_docx, "plain": lambda file, legacy: iter([decoded(file.read(), legacy)[0]])}
    try:
        read = next(read for kind, read in readers.items() if kind in package.content_type(name))
        items = list(read(io.BytesIO(package.unpacked([name])[name]), legacy))
    except MemoryError:
        raise
    except Exception:  # whatever is wrong with it, the rest of the document is sound
        items = [Omitted(posixpath.basename(name), "an embedded document that cannot be read")]
    notes += [item for item in items if not isinstance(item, str)]
    return "\n".join(item for item in items if isinstance(item, str))


def _docx_look(holder: Any) -> dict[str, str]:
    """What a run or a style itself says of its characters and its numbering."""
    found = (*holder.iterfind("{*}rPr/{*}*"), *holder.iterfind("{*}pPr/{*}numPr/{*}*"))
    return {etree.QName(each).localname: named(each, "val") or "on" for each in found}


def _inherited(own: Looks, bases: dict[str | None, str | None]) -> Looks:
    looks: Looks = {}
    for name in own:
        chain = [name]
        while (base := bases.get(chain[-1])) in own and base not in chain:
            chain.append(base)
        looks[name] = {key: value for link in reversed(chain) for key, value in own[link].items()}
    return looks


def _docx_styles(parts: dict[str, bytes]) -> Looks:
    """Each style's look, with what it inherits. None is the style of a paragraph that names none."""
    sheets = [data for name, data in parts.items() if data and re.fullmatch(r"word/(styles|numbering)\d*\.xml", name)]
    styles = {named(each, "styleId") or "": each for sheet in sheets for each in parsed(sheet).iter("{*}style")}
    own: Looks = {name: _docx_look(style) for name, style in styles.items()}
    links = (link for sheet in sheets if b"abstractNum" in sheet for link in parsed(sheet).iter("{*}pStyle"))
    for link in links:  # a level that names the style counts for more, and anydoc follows it
        own.get(named(link, "val"), {})["ilvl"] = ""
    looks = _inherited(own, {n: named(base, "val") for n, each in styles.items() for base in each.iter("{*}basedOn")})
    for name, style in styles.items():
        if named(style, "type") == "paragraph" and (named(style, "default") or "0") not in _OFF:
            looks[None] = looks[name]
    return looks


def _annotate_docx(styles: Looks, root: Any) -> None:
    _respell_docx(root)
    for paragraph in root.iter("{*}p"):
        chosen = paragraph.find("{*}pPr/{*}pStyle")
        outer = styles.get(None if chosen is None else named(chosen, "val"), {})
        if chosen is not None and outer.get("ilvl"):  # anydoc does not take a level from the style
            numbering = next(chosen.itersiblings("{*}numPr"), None)
            numbering = SubElement(chosen.getparent(), _like(chosen, "numPr")) if numbering is None else numbering
            if numbering.find("{*}ilvl") is None and _docx_look(paragraph).get("numId") in (None, outer.get("numId")):
                SubElement(numbering, _like(chosen, "ilvl"), {_like(chosen, "val"): outer["ilvl"]})
        for run in paragraph.iter(_like(paragraph, "r")):
            if next(run.iterancestors("{*}p")) is paragraph:  # and not one in a text box
                character = styles.get((own := _docx_look(run)).get("rStyle", ""), {})
                height = {"superscript": 1, "subscript": -1}.get((outer | character | own).get("vertAlign", ""), 0)
                # Hiding is a toggle: two styles that hide undo each other.
                looks = [own] if "vanish" in own else [outer, character]
                hides = sum(look.get("vanish", "0") not in _OFF for look in looks) == 1
                for text in run.iterchildren("{*}t"):
                    text.text = _as_shown(text.text, height, hides)


def _respell_docx(root: Any) -> None:
    """Rarer ways to write a superscript, a symbol, a reading above a word and a form's value."""
    for position in root.iterfind(".//{*}r/{*}rPr/{*}position"):
        height = named(position, "val") or ""
        if height.isdecimal() and int(height) >= _LEAST_RAISED and position.getparent().find("{*}vertAlign") is None:
            position.tag = _like(position, "vertAlign")
            position.set(_like(position, "val"), "superscript")
    for fonts in root.iterfind(".//{*}r/{*}rPr/{*}rFonts"):
        if named(fonts, "ascii") == "Symbol":
            for text in fonts.getparent().itersiblings("{*}t"):
                text.text = (text.text or "").translate(TYPED_AS_SYMBOL)
    for ruby in list(root.iter("{*}ruby")):
        base, reading = ("".join(ruby.xpath(_RUBY_PART, name=name)) for name in ("rubyBase", "rt"))
        ruby.clear()
        ruby.tag, ruby.text = _like(ruby, "t"), f"{base}({reading})"
    for element in list(root.iter("{*}noBreakHyphen", "{*}sym", "{*}ffData")):
        place = element if element.getparent().tag.endswith("}r") else next(element.iterancestors("{*}fldChar"), None)
        if place is not None and (text := _docx_text(element)):
            place.addprevious(shown := etree.Element(_like(element, "t")))
            shown.text = text
            if place is element:
                element.getparent().remove(element)


def _docx_text(element: Any) -> str:
    """Of what is no text in the file, but shows as text."""
    name = etree.QName(element).localname
    if name == "sym":
        code, font = int(named(element, "char") or "FFFD", 16), named(element, "font")
        known = {"Symbol": SYMBOL, "Wingdings": WINGDINGS}.get(font or "", {})
        return known.get(chr(code & 0xFF), printable(chr(code)) if code < 0xF000 and not known else "\ufffd")
    if name == "noBreakHyphen":
        return "-"
    states = {etree.QName(each).localname: named(each, "val") for each in element.iter("{*}*")}
    if "checkBox" in states:
        return " [ ] " if states.get("checked", states.get("default", "0")) in _OFF else " [x] "
    entries = [named(entry, "val") or "" for entry in element.iter("{*}listEntry")]
    return "".join(entries[int(states.get("result") or states.get("default") or 0) :][:1]) if entries else ""


def _annotate_odt(root: Any, common: Any) -> None:
    etree.strip_elements(root, "{*}annotation", with_tail=False)
    styles = {named(style, "name"): style for sheet in (common, root) for style in sheet.iter("{*}style")}
    own: Looks = {name: {} for name in styles if name}
    for name, look in own.items():
        for each in (styles[name], *styles[name].iter("{*}text-properties")):
            look.update((key.rpartition("}")[2], value) for key, value in each.items())
    looks = _inherited(own, {name: look.get("parent-style-name") for name, look in own.items()})
    for first in root.iterfind(".//{*}list/*/{*}p"):  # a list with no style of its own has its paragraphs'
        *_, outermost = first.iterancestors("{*}list")
        numbering = looks.get(named(first, "style-name"), {}).get("list-style-name")
        if numbering and not named(outermost, "style-name"):
            outermost.set(_like(outermost, "style-name"), numbering)
    for paragraph in root.iter("{*}p", "{*}h"):
        _mark_odt(paragraph, {}, looks)
    for box in root.iter("{*}text-box"):
        box.getparent().tail = f" {box.getparent().tail or ''}"
    for field in root.iter("{*}fieldmark"):
        values = [(named(each, "name"), named(each, "value") or "") for each in field]
        entries = [value for name, value in values if name == "Dropdown_ListEntry"]
        shown = "".join(entries[int(dict(values).get("Dropdown_Selected", 0)) :][:1])
        if (named(field, "type") or "").endswith("CHECKBOX"):
            shown = " [x] " if ("Checkbox_Checked", "true") in values else " [ ] "
        field.tail = shown + (field.tail or "")


def _mark_odt(element: Any, look: dict[str, str], looks: Looks) -> None:
    look = look | looks.get(named(element, "style-name"), {})
    position, hides = look.get("text-position", "0").split()[0], look.get("display") == "none"
    height = {"super": 1, "sub": -1}.get(position) or float(position.rstrip("%"))
    element.text = _as_shown(element.text, height, hides)
    for child in element:
        child.tail = _as_shown(child.tail, height, hides)
        if isinstance(child.tag, str) and "xmlns:text:" in child.tag and not child.tag.endswith("}note"):
            _mark_odt(child, look, looks)


def _annotate_pptx(root: Any, charts: dict[str | None, str], text_of: Callable[[str], str]) -> None:
    for style in root.iterfind(".//{*}rPr[@baseline]"):
        for text in style.itersiblings("{*}t"):
            text.text = _as_shown(text.text, float(style.get("baseline").rstrip("%")))
    for chart in root.findall(".//{*}graphicData/{*}chart"):
        if part := charts.get(named(chart, "id")):
            frame = next(chart.iterancestors("{*}graphicFrame"))
            frame.getparent().replace(frame, _text_box(root, text_of(part)))
    if root.tag.endswith("}sld") and (shapes := root.find("{*}cSld/{*}spTree")) is not None:
        shapes.insert(0, _text_box(root, _SLIDE + "picture" * (root.find(".//{*}pic") is not None)))


def _text_box(slide: Any, text: str) -> Any:
    shape = etree.Element(_like(slide, "sp"))
    paragraph = SubElement(SubElement(shape, _like(slide, "txBody")), f"{_DRAWING}p")
    for number, line in enumerate(text.splitlines()):
        paragraph.extend([etree.Element(f"{_DRAWING}br")] * bool(number))
        SubElement(SubElement(paragraph, f"{_DRAWING}r"), f"{_DRAWING}t").text = line
    return shape


def _document_text(document: anydoc.Document, has_picture: bool) -> str:
    body, notes = etree.Element("body"), {note.id: note for note in document.notes}
    numbers: dict[str, int] = {}
    for block in document.blocks:
        _add_block(body, block, numbers)
    for note, number in list(numbers.items()):
        holder = SubElement(body, "div")
        for block in notes[note].blocks if note in notes else ():
            _add_block(holder, block, numbers)
        first = holder[0] if len(holder) else holder
        first.text = f"[{number}] {first.text or ''}"
    text = tree_text(body)
    if has_picture and not text.strip():
        raise only_a_picture()
    return text


def _add_block(parent: Any, block: Any, notes: dict[str, int]) -> None:
    """`notes` gets the number of each note that is referred to."""
    if block.kind in ("paragraph", "heading"):
        is_items_own = parent.tag == "li" and not len(parent)
        _add_inlines(SubElement(parent, "span" if is_items_own else "p"), block.content, notes)
    elif block.kind == "list":
        listed = block.list
        numbering = {"start": str(listed.start), "type": _NUMBERINGS.get(listed.marker, "1")}
        element = SubElement(parent, "ul" if listed.marker == "bullet" else "ol", numbering)
        for item in listed.items:
            holder = SubElement(element, "li", {LABEL: printable(item.marker_label or "")})
            for inner in item.blocks:
                _add_block(holder, inner, notes)
    elif block.kind == "table":
        _, table, _ = (SubElement(parent, tag) for tag in ("p", "table", "p"))  # or two tables would be one
        width = max(map(len, grid := block.table.grid), default=0)
        for slots in grid:
            row = SubElement(table, "tr")
            for cell in filter(None, (slot.cell for slot in slots)):
                holder = SubElement(row, "td", colspan=str(cell.col_span), rowspan=str(cell.row_span))
                for inner in cell.blocks:
                    _add_block(holder, inner, notes)
            row.extend(etree.Element("td") for _ in range(width - len(slots)))
    elif block.kind == "block_quote":
        for inner in block.blocks:
            _add_block(parent, inner, notes)
    elif block.text:
        is_math = block.kind == "math"
        SubElement(parent, "p" if is_math else "pre").text = printable(f"${block.text}$" if is_math else block.text)


def _add_inlines(parent: Any, inlines: list[Any], notes: dict[str, int]) -> None:
    for inline in inlines:
        if inline.kind == "link":
            _add_inlines(parent, inline.content, notes)
        elif inline.kind == "line_break":
            SubElement(parent, "br")
        elif inline.kind == "note_ref":
            SubElement(parent, "span").text = f"[{notes.setdefault(inline.note_id, len(notes) + 1)}]"
        elif inline.kind == "checkbox":
            SubElement(parent, "span").text = " [x] " if inline.checked else " [ ] "
        elif inline.kind == "math":
            SubElement(parent, "span").text = printable(f"${inline.text}$")
        elif inline.kind == "text":
            SubElement(parent, "s" if inline.style.strike else "span").text = printable(inline.text)
