"""Documents as the text that their reader sees. Each format's module is imported when its first file is read."""

import re
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import BinaryIO, NamedTuple

from kvtui.corpus.blobs import without_base64
from kvtui.corpus.formats.marks import spelled, without_colours
from kvtui.corpus.reading import MOST_PARSED, Item, Unreadable, too_large
from kvtui.units import printable

_PACKED = 2 * 10**9  # bytes, which are mostly pictures


class Format(NamedTuple):
    name: str
    reader: str  # module.function, of the open file and the encoding for what is not Unicode; it yields `Item`s
    largest: int  # bytes
    paged: bool = False  # each text is a page, slide, chapter, cell or row
    streamed: bool = False  # a page can be read without the later ones
    zipped: bool = False


WORKBOOK = Format("xlsx", "workbook.read", _PACKED, paged=True, zipped=True)
FORMATS = {
    ".pdf": Format("PDF", "pdf.read", _PACKED, paged=True, streamed=True),
    ".epub": Format("EPUB", "epub.read", _PACKED, zipped=True, paged=True, streamed=True),
    ".docx": Format("docx", "office.read_docx", _PACKED, zipped=True),
    ".odt": Format("odt", "office.read_odt", _PACKED, zipped=True),
    ".rtf": Format("RTF", "office.read_rtf", 500 * 10**6),
    ".pptx": Format("pptx", "office.read_pptx", _PACKED, paged=True, zipped=True),
    ".xlsx": WORKBOOK,
    ".eml": Format("an email", "mail.read", MOST_PARSED),
    ".ipynb": Format("a notebook", "notebook.read", 500 * 10**6, paged=True),
    **dict.fromkeys((".html", ".htm", ".xhtml"), Format("HTML", "html.read", MOST_PARSED)),
}


def read_format(kind: Format, file: BinaryIO, size: int, legacy: str | None) -> Iterator[Item]:
    if size > kind.largest:
        raise too_large(size, kind.largest, kind.name)
    read = resolve_name(f"{__name__}.{kind.reader}")
    try:
        for item in read(file, legacy):
            yield from without_base64(_tidy(item)) if item and isinstance(item, str) else [item]
    except (Unreadable, ImportError, MemoryError):
        raise
    except Exception as error:  # parsers meet a damaged file with errors of every kind
        cause = " ".join(str(error).split())[:120].rstrip(".") or type(error).__name__
        advice = f"cannot be read as {kind.name}: {cause}. Export it again, or save it as plain text."
        raise Unreadable(f"not readable as {kind.name}", advice) from error


def _tidy(text: str) -> str:
    """Layout's spare white space would only use up the context."""
    lines = (printable(line).rstrip() for line in spelled(without_colours(text)).splitlines())
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")
    return text and f"{text}\n"
