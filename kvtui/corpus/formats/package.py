"""The XML parts of an office file."""

import posixpath
import zipfile
from functools import cache
from typing import Any, BinaryIO
from urllib.parse import unquote

from lxml import etree

from kvtui.corpus.reading import CHART, CONTROL, MOST_PARSED, OBJECT, Item, Omitted, Unreadable, too_large

OPTIONS = {"resolve_entities": False, "huge_tree": True, "remove_comments": True, "remove_pis": True}
_UNREAD = {"chartEx": CHART, "control": CONTROL, "ctrlProp": CONTROL}
_UNREAD |= dict.fromkeys(("oleObject", "package", "subDocument"), OBJECT)


class Package:
    def __init__(self, file: BinaryIO) -> None:
        if file.read(4) == b"\xd0\xcf\x11\xe0":
            advice = "needs a password, or is in Office's older format. Save it again in today's, with no password."
            raise Unreadable("needs a password, or is in an older format", advice)
        self.archive = zipfile.ZipFile(file)
        self.notes: list[Item] = []  # what reading turns up beside the text
        self.tree = cache(lambda name: parsed(self.archive.read(name) if name in self.archive.NameToInfo else b"<a/>"))
        parts = (part for part in self.archive.infolist() if part.filename.endswith((".xml", ".rels")))
        if (size := sum(part.file_size for part in parts)) > MOST_PARSED:
            raise too_large(size, MOST_PARSED, "a document's unpacked text")

    def links(self, name: str, kind: str = "") -> dict[str, str]:
        """Id -> the name of the part, for the relationships of this one."""
        folder, own = posixpath.split(name)
        return {
            link.get("Id"): posixpath.normpath(posixpath.join("/", folder, unquote(link.get("Target", ""))))[1:]
            for link in self.tree(posixpath.join(folder, "_rels", f"{own}.rels"))
            if not kind or link.get("Type", "").endswith(f"/{kind}")
        }

    def note_unread(self, name: str) -> None:
        for kind, why in _UNREAD.items():
            self.notes += [Omitted(posixpath.basename(part), why) for part in self.links(name, kind).values()]


def parsed(data: bytes) -> Any:
    return etree.fromstring(data, etree.XMLParser(**OPTIONS))


def local(element: Any) -> str:
    """Its name, whatever its namespace: Office has two for everything."""
    return str(element.tag).rpartition("}")[2]


def attributes(element: Any) -> dict[str, str]:
    """By their names without a namespace, where one with a namespace counts for more."""
    return {key.rpartition("}")[2]: value for key, value in sorted(element.items())}


def setting(element: Any, path: str, default: str = "") -> str:
    """The value of the element at this path. A flag that has none is on."""
    found = element.find("{*}" + path.replace("/", "/{*}"))
    return default if found is None else attributes(found).get("val", "1")


def is_on(value: str | None) -> bool:
    return value in ("1", "true", "on")
