"""docx, odt, RTF and pptx, which anydoc reads.

No reader that was tried gets them right unaided, and anydoc misses least: docs/texts.md compares them. What it would
drop or misread is first written out as text in its place: scripts, symbols, charts and merged documents. Hidden text
is taken out.
"""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import anydoc
from lxml import etree
from lxml.etree import SubElement

from kvtui.corpus.decoding import decoded
from kvtui.corpus.formats import blocks, html, mail
from kvtui.corpus.formats.blocks import BREAK, BULLETS, GAP, LINE, flowed, laid_out, paragraph
from kvtui.corpus.formats.drawings import graphic_text
from kvtui.corpus.formats.marks import STRUCK, marked, marks_for
from kvtui.corpus.formats.package import Package, attributes, is_on, local, setting
from kvtui.corpus.formats.rtf import annotated_rtf, resolved
from kvtui.corpus.formats.symbols import SYMBOL, TYPED_AS_SYMBOL, WINGDINGS
from kvtui.corpus.formats.tables import Cell
from kvtui.corpus.reading import CHART, OBJECT, Item, Omitted, needs_password, only_a_picture
from kvtui.units import printable

_NUMBERINGS = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}
_SLIDE = "\ufdd6"  # a paragraph of this starts each slide, with a word after it if the slide has a picture
_LEAST_RAISED = 4  # half points. Less only nudges a word into line
_DRAWING = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
Looks = dict[str, dict[str, str]]  # each style's properties


def read_docx(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    package, has_picture = Package(file), False
    styles = _docx_styles([package.tree(name) for name in _named(package, r"word/(styles|numbering)\d*")])
    for name in (edited := _named(package, r"word/(?!styles|numbering|header|footer|comments|fontTable)[^/]*")):
        package.note_unread(name)
        _annotate_docx(styles, root := package.tree(name))
        has_picture |= any(True for _ in root.iter("{*}blip", "{*}imagedata"))
        for chart in root.findall(".//{*}graphicData/{*}chart"):
            if text := graphic_text(package, name, chart):
                _write_in(next(chart.iterancestors("{*}drawing")), text)
        for chunk in root.findall(".//{*}altChunk"):
            text = _merged(package, package.links(name).get(attributes(chunk)["id"], "missing"), legacy)
            chunk.clear()
            chunk.tag = _like(chunk, "p")
            _write_in(SubElement(SubElement(chunk, _like(chunk, "r")), "place"), paragraph(text))
    yield from [*package.notes, _document_text(_converted(package, edited, "docx"), has_picture)]


def read_odt(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    package = Package(file)
    if any(True for _ in package.tree("META-INF/manifest.xml").iter("{*}encryption-data")):
        raise needs_password()
    _annotate_odt(root := package.tree("content.xml"), package.tree("styles.xml"))
    for each in root.iter("{*}object", "{*}object-ole"):
        name = posixpath.normpath(attributes(each).get("href") or "object")
        kinds = {local(found) for found in (each if len(each) else package.tree(f"{name}/content.xml")).iter()}
        yield from [] if "math" in kinds else [Omitted(name, CHART if "chart" in kinds else OBJECT)]
    yield _document_text(_converted(package, ["content.xml"], "odt"), root.find(".//{*}image") is not None)


def read_rtf(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    data = file.read()
    yield from (Omitted(f"object {n}", OBJECT) for n, _ in enumerate(re.finditer(rb"\{\\object\b", data), 1))
    yield resolved(_document_text(anydoc.to_document(annotated_rtf(data), "rtf"), rb"\pict" in data))


def read_pptx(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    """A page for each slide, with its speaker's notes."""
    package = Package(file)
    for name in (edited := _named(package, r"(?!.*/(slideLayouts|slideMasters|theme|charts|diagrams)/|customXml).*")):
        package.note_unread(name)
        _annotate_pptx(package, name)
    yield from package.notes
    found = _converted(package, edited, "pptx").blocks
    text = "".join(paragraph("Notes:") * (block.kind == "block_quote") + _block_text(block, []) for block in found)
    for number, slide in enumerate(text.split(_SLIDE)[1:], 1):
        has_picture, _, slide = slide.partition(GAP)
        if not (text := laid_out(slide)).strip() and has_picture:
            yield Omitted(number, "a page that is only a picture")
        yield text


def _named(package: Package, pattern: str) -> list[str]:
    return [name for name in package.archive.namelist() if re.fullmatch(rf"{pattern}\.xml", name)]


def _converted(package: Package, edited: list[str], kind: anydoc.Format) -> anydoc.Document:
    """By `to_document`, which unlike `to_markdown` has no mode that uploads the file. Pictures are left behind."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in (name for name in package.archive.namelist() if name.endswith((".xml", ".rels"))):
            data = etree.tostring(package.tree(name), encoding="utf-8") if name in edited else None
            archive.writestr(name, data or package.archive.read(name))
    package.tree.cache_clear()
    return anydoc.to_document(packed.getvalue(), kind)


def _like(element: Any, name: str) -> str:
    """The tag of that name in the element's namespace."""
    return f"{{{etree.QName(element).namespace}}}{name}"


def _write_in(place: Any, text: str) -> None:
    """Text in place of an element of a docx run. anydoc hands on the edges of its blocks."""
    place.clear()
    place.tag, place.text = _like(place.getparent(), "t"), printable(text).replace("\n", BREAK)
    place.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")


def _merged(package: Package, name: str, legacy: str | None) -> str:
    """The text of a document that Word merges in when it opens the file."""
    readers = {"html": html.read, "rfc822": mail.read_web_archive, "multipart": mail.read_web_archive, "rtf": read_rtf}
    readers |= {"word": read_docx, "plain": lambda file, legacy: iter(decoded(file.read(), legacy)[:1])}
    listed = package.tree("[Content_Types].xml")
    types = {(each.get("PartName") or each.get("Extension")).lower(): each.get("ContentType") for each in listed}
    try:
        kind = types.get(f"/{name.lower()}") or types[name.rpartition(".")[2].lower()]
        read = next(read for word, read in readers.items() if word in kind)
        items = list(read(io.BytesIO(package.archive.read(name)), legacy))
    except Exception:  # whatever is wrong with it, the rest of the document is sound
        items = [Omitted(posixpath.basename(name), "an embedded document that cannot be read")]
    package.notes += [each for each in items if not isinstance(each, str)]
    return "\n".join(each for each in items if isinstance(each, str))


def _inherited(own: Looks, base_key: str) -> Looks:
    looks: Looks = {}
    for name in own:
        chain = [name]
        while (base := own[chain[-1]].get(base_key, "")) in own and base not in chain:
            chain.append(base)
        looks[name] = {key: value for link in reversed(chain) for key, value in own[link].items()}
    return looks


def _docx_look(holder: Any, *paths: str) -> dict[str, str]:
    found = ((local(each), attributes(each)) for path in paths for each in holder.iterfind(path))
    return {name: values.get("val", values.get("ascii", "1")) for name, values in found}


def _docx_styles(sheets: list[Any]) -> Looks:
    """With what each inherits. The empty name is the style of a paragraph that names none."""
    styles = {attributes(each).get("styleId", "?"): each for sheet in sheets for each in sheet.iter("{*}style")}
    own = {name: _docx_look(each, "{*}basedOn", "{*}rPr/*", "{*}pPr/{*}numPr/*") for name, each in styles.items()}
    for link in (link for sheet in sheets for link in sheet.iterfind(".//{*}lvl/{*}pStyle")):
        own.get(attributes(link)["val"], {})["ilvl"] = ""  # a level that names the style holds, and anydoc follows it
    looks, said = _inherited(own, "basedOn"), {name: attributes(style) for name, style in styles.items()}
    usual = (name for name in said if said[name].get("type") == "paragraph" and is_on(said[name].get("default")))
    return looks | {"": looks.get(next(usual, ""), {})}


def _annotate_docx(styles: Looks, root: Any) -> None:
    for element in list(root.iter("{*}ruby", "{*}noBreakHyphen", "{*}sym", "{*}ffData")):
        place = next(element.iterancestors("{*}fldChar"), None)
        if place is not None:
            place.addprevious(place := etree.Element("place"))
        _write_in(element if place is None else place, _docx_text(element))
    for each in root.iter("{*}p"):
        outer, own = styles.get(setting(each, "pPr/pStyle"), {}), _docx_look(each, "{*}pPr/*", "{*}pPr/{*}numPr/*")
        if outer.get("ilvl") and "ilvl" not in own and own.get("numId") in (None, outer.get("numId")):
            for look in each.iterfind("{*}pPr"):  # anydoc does not take a level from the style
                numbering = look.find("{*}numPr") if "numPr" in own else SubElement(look, _like(look, "numPr"))
                SubElement(numbering, _like(look, "ilvl"), {_like(look, "val"): outer["ilvl"]})
        for run in each.iter(_like(each, "r")):
            if next(run.iterancestors("{*}p")) is each:  # and not one in a text box
                _annotate_run(run, outer, styles)


def _annotate_run(run: Any, outer: dict[str, str], styles: Looks) -> None:
    character = styles.get((own := _docx_look(run, "{*}rPr/*")).get("rStyle", "?"), {})
    is_raised = own.get("position", "").isdecimal() and int(own["position"]) >= _LEAST_RAISED
    height = {"superscript": 1, "subscript": -1}.get((outer | character | own).get("vertAlign", ""), is_raised)
    # Hiding is a toggle: two styles that hide undo each other.
    hides = sum(is_on(look.get("vanish")) for look in ([own] if "vanish" in own else [outer, character])) == 1
    for text in run.iterchildren("{*}t"):
        words = (text.text or "").translate(TYPED_AS_SYMBOL if own.get("rFonts") == "Symbol" else {})
        text.text = "" if hides else marked(words, *marks_for(height))


def _docx_text(element: Any) -> str:
    """Of what is no text in the file, but shows as text."""
    match local(element):
        case "ruby":
            return "{}({})".format(*("".join(element.find(tag).itertext("{*}t")) for tag in ("{*}rubyBase", "{*}rt")))
        case "sym":
            code, font = int(attributes(element).get("char", "FFFD"), 16), attributes(element).get("font", "")
            known = {"Symbol": SYMBOL, "Wingdings": WINGDINGS}.get(font, {})
            return known.get(chr(code & 0xFF), chr(code) if code < 0xF000 and not known else "\ufffd")
        case "noBreakHyphen":
            return "-"
    if setting(element, "checkBox"):
        return " [x] " if is_on(setting(element, "*/checked") or setting(element, "*/default")) else " [ ] "
    entries = [attributes(entry).get("val", "") for entry in element.iter("{*}listEntry")]
    return "".join(entries[int(setting(element, "ddList/result") or setting(element, "ddList/default", "0")) :][:1])


def _annotate_odt(root: Any, common: Any) -> None:
    etree.strip_elements(root, "{*}annotation", with_tail=False)
    own: Looks = {}
    for style in (*common.iter("{*}style"), *root.iter("{*}style")):
        look = {key: value for each in style.iter("{*}text-properties") for key, value in attributes(each).items()}
        own[attributes(style).get("name", "?")] = attributes(style) | look
    looks = _inherited(own, "parent-style-name")
    for first in root.iterfind(".//{*}list/*/{*}p"):  # a list with no style of its own has its paragraphs'
        *_, outermost = first.iterancestors("{*}list")
        numbering = looks.get(attributes(first).get("style-name", ""), {}).get("list-style-name")
        if numbering and not attributes(outermost).get("style-name"):
            outermost.set(_like(outermost, "style-name"), numbering)
    for each in root.iter("{*}p", "{*}h"):
        _mark_odt(each, {}, looks)
    for box in root.iter("{*}text-box"):
        box.getparent().tail = f" {box.getparent().tail or ''}"
    for field in root.iter("{*}fieldmark"):
        values = [(attributes(each).get("name"), attributes(each).get("value", "")) for each in field]
        entries = [value for name, value in values if name == "Dropdown_ListEntry"]
        shown = "".join(entries[int(dict(values).get("Dropdown_Selected", 0)) :][:1])
        if attributes(field).get("type", "").endswith("CHECKBOX"):
            shown = " [x] " if ("Checkbox_Checked", "true") in values else " [ ] "
        field.tail = shown + (field.tail or "")


def _mark_odt(element: Any, look: dict[str, str], looks: Looks) -> None:
    look = look | looks.get(attributes(element).get("style-name", ""), {})
    position, shows = look.get("text-position", "0").split()[0], look.get("display") != "none"
    marks = marks_for({"super": 1, "sub": -1}.get(position) or float(position.rstrip("%")))
    element.text = marked(element.text or "", *marks) * shows
    for child in element:
        child.tail = marked(child.tail or "", *marks) * shows
        if "xmlns:text:" in str(child.tag) and local(child) != "note":
            _mark_odt(child, look, looks)


def _annotate_pptx(package: Package, name: str) -> None:
    for style in (root := package.tree(name)).iterfind(".//{*}rPr[@baseline]"):
        for text in style.itersiblings("{*}t"):
            text.text = marked(text.text or "", *marks_for(float(style.get("baseline").rstrip("%"))))
    for chart in root.findall(".//{*}graphicData/{*}chart"):
        frame = next(chart.iterancestors("{*}graphicFrame"))
        frame.getparent().replace(frame, _text_box(root, graphic_text(package, name, chart)))
    if local(root) == "sld" and (shapes := root.find("{*}cSld/{*}spTree")) is not None:
        shapes.insert(0, _text_box(root, _SLIDE + "picture" * (root.find(".//{*}pic") is not None)))


def _text_box(slide: Any, text: str) -> Any:
    element = shape = etree.Element(_like(slide, "sp"))
    for tag in (_like(slide, "txBody"), f"{_DRAWING}p", f"{_DRAWING}r", f"{_DRAWING}t"):
        element = SubElement(element, tag)
    element.text = text.replace("\n", BREAK)
    return shape


def _document_text(document: anydoc.Document, has_picture: bool) -> str:
    notes, referred = {note.id: note.blocks for note in document.notes}, list[str]()
    pieces = [_block_text(block, referred) for block in document.blocks]
    for number, note in enumerate(referred, 1):  # it grows
        text = "".join(_block_text(block, referred) for block in notes.get(note, ()))
        pieces.append(paragraph(flowed(f"[{number}] ") + text.lstrip(GAP)))
    if not (text := laid_out("".join(pieces))).strip() and has_picture:
        raise only_a_picture()
    return text


def _block_text(block: Any, notes: list[str], depth: int = 0) -> str:
    """`notes` gets each note that is referred to. `depth` counts the lists around it."""

    def inside(holder: Any, depth: int = depth) -> str:
        return "".join(_block_text(inner, notes, depth) for inner in holder.blocks)

    match block.kind:
        case "paragraph" | "heading":
            return paragraph("".join(_inline_text(inline, notes) for inline in block.content))
        case "list":
            kind, items = _NUMBERINGS.get(block.list.marker, "1"), []
            for number, each in enumerate(block.list.items, block.list.start):
                usual = BULLETS[depth % 4] if block.list.marker == "bullet" else f"{blocks.numeral(number, kind)}."
                text = re.sub(f"^{GAP}([^{GAP}]*){GAP}", r"\1", inside(each, depth + 1))  # no gap around the first
                items.append(blocks.item(flowed(each.marker_label or usual), text))
            return LINE + blocks.indented("".join(items), 4) + LINE
        case "table":
            width, rows = max(map(len, grid := block.table.grid), default=0), []
            for slots in grid:
                cells = [Cell(inside(c), c.col_span, c.row_span) for c in filter(None, (slot.cell for slot in slots))]
                rows.append(cells + [Cell("")] * (width - len(slots)))
            return paragraph(blocks.table(rows))
        case "block_quote":
            return inside(block)
    return paragraph(flowed(f"${block.text}$")) if block.kind == "math" else LINE + (block.text or "") + LINE


def _inline_text(inline: Any, notes: list[str]) -> str:
    match inline.kind:
        case "text":
            return flowed(inline.text, *[STRUCK] * inline.style.strike)
        case "link":
            return "".join(_inline_text(each, notes) for each in inline.content)
        case "note_ref":
            notes += [inline.note_id] * (inline.note_id not in notes)
            return f"[{notes.index(inline.note_id) + 1}]"
        case "checkbox" | "math":
            return flowed(f"${inline.text}$" if inline.text else " [x] " if inline.checked else " [ ] ")
    return BREAK * (inline.kind == "line_break")
