"""An EPUB, with a page for each item of its spine, which is the order of reading."""

import posixpath
import zipfile
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, BinaryIO
from urllib.parse import unquote

from kvtui.corpus.formats.html import decoded_html, html_text
from kvtui.corpus.formats.package import parsed
from kvtui.corpus.reading import MOST_PARSED, Item, Omitted, Unreadable, too_large


def read(file: BinaryIO, legacy: str | None) -> Iterator[Item]:
    book = zipfile.ZipFile(file)
    names = set(book.namelist())

    def part(name: str) -> bytes:
        if (size := book.getinfo(name).file_size) > MOST_PARSED:
            raise too_large(size, MOST_PARSED, "one chapter")
        return book.read(name)

    def elements(name: str, tag: str) -> list[Any]:
        return list(parsed(part(name)).iter(f"{{*}}{tag}"))

    @cache
    def style_sheet(folder: str, address: str) -> str:
        name = _inside(folder, address)
        return part(name).decode(errors="replace") if name.endswith(".css") and name in names else ""

    package = elements("META-INF/container.xml", "rootfile")[0].get("full-path")
    places = {item.get("id"): item.get("href") for item in elements(package, "item")}
    locks = "META-INF/encryption.xml"  # it also lists obfuscated fonts, which do no harm
    locked = {unquote(e.get("URI")) for e in elements(locks, "CipherReference")} if locks in names else ()
    for number, item in enumerate(elements(package, "itemref"), 1):
        name = _inside(posixpath.dirname(package), places[item.get("idref")])
        if name in locked:
            raise Unreadable("locked by DRM", "is locked by DRM. Use a copy without it.")
        markup, remarks = decoded_html(part(name), legacy, is_unicode=True)
        text = html_text(markup, partial(style_sheet, posixpath.dirname(name)))
        if not text.strip() and ("<img" in markup or "<image" in markup):
            yield Omitted(number, "a page that is only a picture")
        yield from remarks
        yield text


def _inside(folder: str, address: str) -> str:
    return posixpath.normpath(posixpath.join(folder, unquote(address)))
