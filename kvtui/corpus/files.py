"""The user's files as documents that are read only when their turn comes."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kvtui.corpus.decoding import decoded, text_blocks
from kvtui.corpus.exports import why_own
from kvtui.corpus.filters import why_by_content
from kvtui.corpus.formats import FORMATS, WORKBOOK, Format
from kvtui.corpus.parsing import FileVersion, parsed_items, sheets_of
from kvtui.corpus.reading import MOST_PARSED, Item, Omitted, Remark, Unreadable, too_large
from kvtui.corpus.text import Document, Remarks, Skipped
from kvtui.corpus.walk import Found, display_name, why_unreadable
from kvtui.errors import KvtuiError
from kvtui.messages.citations import place_name

_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1"


def read_text(path: Path | str, encoding: str | None = None) -> str:
    """A whole file of plain text that the user named. It may be a pipe. Empty if blank."""
    try:
        with Path(path).open("rb") as file:
            data, size = file.read(MOST_PARSED + 1), os.fstat(file.fileno()).st_size
        if len(data) > MOST_PARSED:
            raise too_large(max(size, len(data)), MOST_PARSED, "a file that is read whole")
        text = decoded(data, encoding)[0]
    except OSError as error:
        raise cannot_read(path, error) from error
    except Unreadable as error:
        raise _refusal(path, error) from error
    return text if text.strip() else ""


@dataclass(frozen=True)
class FileReader:
    """Makes the documents of one text, and gathers what reading them turns up."""

    encoding: str | None = None
    skipped: Skipped = field(default_factory=dict)
    remarks: Remarks = field(default_factory=dict)

    def documents(self, found: Found, alone: bool = False) -> list[Document]:
        """One, or one for each sheet. A file that is `alone` is read whatever it holds, and failing to is an error."""
        kind = FORMATS.get(found.path[found.path.rfind(".") :].lower())
        sheets: list[str | None] = [*sheets_of(_version(found, WORKBOOK, self.encoding))] if kind is WORKBOOK else []
        blocks, size = self._named if alone else self._listed, found.status.st_size // max(1, len(sheets))
        if found.is_named and _starts_with(found.path, b"%PDF-"):  # papers are often saved without a suffix
            kind = FORMATS[".pdf"]
        parts = [(found if sheet is None else _as_sheet(found, sheet), sheet) for sheet in sheets or [None]]
        how = bool(kind and kind.paged), found.status, kind is not None, found.path
        return [Document(part.name, size, partial(blocks, part, kind, sheet), *how) for part, sheet in parts]

    def _named(self, found: Found, kind: Format | None, sheet: str | None) -> Iterator[str]:
        try:
            yield from self._blocks(found, kind, sheet)
        except Unreadable as error:
            raise _refusal(found.path, error) from error
        except OSError as error:
            raise cannot_read(found.path, error) from error

    def _listed(self, found: Found, kind: Format | None, sheet: str | None) -> Iterator[str]:
        """If reading shows that it is not wanted, it has no text and joins `skipped`."""
        if why := why_own(Path(found.path)):
            self.skipped[found.name] = why
            return
        try:
            text = self._blocks(found, kind, sheet)
            first = next(text, None)
            why = "empty" if first is None else why_by_content(found.name, first)
            if first is not None and not why:
                yield first
                yield from text
        except Unreadable as error:
            why = error.why
        except OSError as error:
            why = why_unreadable(error)
        if why:
            self.skipped[found.name] = why

    def _blocks(self, found: Found, kind: Format | None, sheet: str | None) -> Iterator[str]:
        """Nothing at all if no page has any text."""
        blank: int | None = 0  # pages before the first with text
        for item in _items(found, kind, sheet, self.encoding):
            if isinstance(item, Remark):
                self.remarks.setdefault(item.sentence, {})[found.name] = None
            elif isinstance(item, Omitted):
                self.skipped[_name_of_part(found.name, item.part)] = item.why
            elif blank is not None and not item:
                blank += 1
            elif isinstance(item, str):
                yield from [*[""] * (blank or 0), item]
                blank = None


def cannot_read(path: Path | str, error: OSError) -> KvtuiError:
    name = display_name(str(path))
    if isinstance(error, FileNotFoundError):
        return KvtuiError(f"There is no file {name}. Check the path.")
    way_out = (
        "Name a file inside it." if isinstance(error, IsADirectoryError) else "Check the path and its permissions."
    )
    return KvtuiError(f"Cannot read {name}: {error.strerror or error}. {way_out}")


def _refusal(path: Path | str, error: Unreadable) -> KvtuiError:
    return KvtuiError(f"{display_name(str(path))} {error.advice}")


def _name_of_part(file: str, part: int | str) -> str:
    return place_name(file, part, paged=True) if isinstance(part, int) else f"{file}:{display_name(part)}"


def _as_sheet(found: Found, sheet: str) -> Found:
    return found._replace(name=f"{found.name}#{display_name(sheet)}")


def _starts_with(path: str, start: bytes) -> bool:
    try:
        with Path(path).open("rb") as file:
            return file.read(len(start)) == start
    except OSError:  # reported when it is read
        return False


def _items(found: Found, kind: Format | None, sheet: str | None, encoding: str | None) -> Iterator[Item]:
    size = found.status.st_size
    if size < 1024 and _starts_with(found.path, _LFS_POINTER):
        advice = "is a Git LFS pointer, and not the file itself. Fetch that with `git lfs pull`."
        raise Unreadable("a Git LFS pointer", advice)
    if kind and size:
        yield from parsed_items(_version(found, kind, encoding), sheet)
        return
    with Path(found.path).open("rb") as file:
        yield from text_blocks(file, encoding)


def _version(found: Found, kind: Format, encoding: str | None) -> FileVersion:
    path = str(Path(found.path).absolute())  # the worker may have started in another folder
    return FileVersion(kind, path, found.status.st_size, found.status.st_mtime_ns, encoding)
