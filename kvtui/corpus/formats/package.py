"""The parts of an office file, and its values in their number formats."""

import io
import posixpath
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote
from xml.sax.saxutils import escape, quoteattr

import anydoc
from lxml import etree

from kvtui.corpus.reading import MOST_PARSED, Omitted, Unreadable, too_large

OBJECT, CHART = "an embedded object", "a chart that cannot be read"
_UNREAD = {"oleObject": OBJECT, "package": OBJECT, "subDocument": OBJECT, "chartEx": CHART}
_UNREAD |= dict.fromkeys(("control", "ctrlProp"), "a form control")
_SPACES = "http://schemas.openxmlformats.org/"
_BATCH = 50_000  # values. anydoc refuses a part with over 2,000,000 nodes


class Package:
    def __init__(self, file: BinaryIO) -> None:
        if file.read(4) == b"\xd0\xcf\x11\xe0":
            advice = (
                "needs a password, or is in Office's older binary format. Save it again in today's, with no password."
            )
            raise Unreadable("needs a password, or is in an older format", advice)
        self._archive, self._size = zipfile.ZipFile(file), 0
        self.parts = self.unpacked(n for n in self._archive.namelist() if n.endswith((".xml", ".rels", "mimetype")))

    def unpacked(self, names: Iterable[str]) -> dict[str, bytes]:
        parts = [self._archive.getinfo(name) for name in names]
        self._size += sum(part.file_size for part in parts)
        if self._size > MOST_PARSED:
            raise too_large(self._size, MOST_PARSED, "a document's unpacked text")
        return {part.filename: self._archive.read(part) for part in parts}

    def links(self, name: str, kind: str | None = None) -> dict[str | None, str]:
        """Id -> the name of the part, for the relationships of this one."""
        folder, own = posixpath.split(name)
        return {
            link.get("Id"): posixpath.normpath(posixpath.join("/", folder, unquote(link.get("Target", ""))))[1:]
            for link in parsed(self.parts.get(f"{folder}/_rels/{own}.rels") or b"<none/>").iter("{*}Relationship")
            if kind is None or link.get("Type", "").endswith(f"/{kind}")
        }

    def content_type(self, name: str) -> str:
        listed = parsed(self.parts["[Content_Types].xml"]).iter("{*}Override", "{*}Default")
        types = {(each.get("PartName") or each.get("Extension")).lower(): each.get("ContentType") for each in listed}
        return str(types.get(f"/{name.lower()}") or types.get(name.rpartition(".")[2].lower()))

    def unread(self, name: str) -> Iterator[Omitted]:
        for kind, why in _UNREAD.items():
            yield from (Omitted(posixpath.basename(part), why) for part in self.links(name, kind).values())


def parsed(data: bytes) -> Any:
    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, huge_tree=True))


def named(element: Any, attribute: str) -> str | None:
    """Whatever its namespace: Office has two for everything."""
    return next((value for key, value in element.items() if key.rpartition("}")[2] == attribute), None)


def converted(parts: dict[str, bytes], kind: anydoc.Format) -> anydoc.Document:
    """By `to_document`, which unlike `to_markdown` has no mode that uploads the file."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return anydoc.to_document(packed.getvalue(), kind)


class Value(NamedTuple):
    stored: str
    kind: str  # a cell's type: n for a number, str for text
    format: str | int  # its code, or the number of a built-in one


def shown(values: Iterable[Value], from_1904: bool) -> dict[Value, str]:
    """anydoc knows Excel's number formats, and applies them only to a workbook, so it gets a column of the values."""
    found, left = dict[Value, str](), iter(dict.fromkeys(values))
    while batch := list(islice(left, _BATCH)):
        column = [end := Value("end", "str", 0), *batch, end]  # or blanks at either end would be trimmed
        styles = {code: place for place, code in enumerate(dict.fromkeys(value.format for value in column))}
        ids = {code: 1000 + place if isinstance(code, str) else code for code, place in styles.items()}
        codes = "".join(f'<numFmt numFmtId="{n}" formatCode={quoteattr(str(c))}/>' for c, n in ids.items() if n != c)
        formats = "".join(f'<xf numFmtId="{number}"/>' for number in ids.values())
        rows = "".join(f'<row><c t="{t}" s="{styles[code]}"><v>{escape(v)}</v></c></row>' for v, t, code in column)
        space = f'xmlns="{_SPACES}spreadsheetml/2006/main" xmlns:r="{_SPACES}officeDocument/2006/relationships"'
        book = f'<workbookPr date1904="{from_1904:d}"/><sheets><sheet r:id="a"/></sheets>'
        link = '<Relationship Id="a" Type="worksheet" Target="a.xml"/>'
        links = f'<Relationships xmlns="{_SPACES}package/2006/relationships">{link}</Relationships>'
        parts = {
            "workbook.xml": f"<workbook {space}>{book}</workbook>",
            "_rels/workbook.xml.rels": links,
            "styles.xml": f"<styleSheet {space}><numFmts>{codes}</numFmts><cellXfs>{formats}</cellXfs></styleSheet>",
            "a.xml": f"<worksheet {space}><sheetData>{rows}</sheetData></worksheet>",
        }
        sheet: Any = converted({f"xl/{name}": part.encode() for name, part in parts.items()}, "xlsx").blocks[0]
        for value, [slot] in zip(column, sheet.table.grid, strict=True):
            found[value] = "".join(each.text or " " for block in slot.cell.blocks for each in block.content)
    return found
