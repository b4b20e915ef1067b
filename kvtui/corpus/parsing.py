"""A document's items, from a worker. What took long is kept, since each check, estimate and prefill asks again."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kvtui.corpus.formats import Format, read_format
from kvtui.corpus.reading import Item, Sheet
from kvtui.corpus.worker import TooCostly, bounded

MOST_SHEETS = 10_000
_MARKUP = (".xml", ".rels", ".opf", ".xhtml", ".html", ".htm", ".mht")
Sheets = dict[str | None, list[Item]]


class FileVersion(NamedTuple):
    kind: Format
    path: str
    size: int
    modified_ns: int
    encoding: str | None


_refused: dict[FileVersion, tuple[int, str, str]] = {}  # after how many items, why, and the advice


def parsed_items(file: FileVersion, sheet: str | None) -> Iterator[Item]:
    if refusal := _refused.get(file):
        yield from islice(_read(file, sheet), refusal[0])
        raise TooCostly(*refusal[1:])
    count = 0
    try:
        for item in _read(file, sheet):
            yield item
            count += 1
    except TooCostly as error:
        _refused[file] = count, error.why, error.advice
        raise


@lru_cache(maxsize=4096)
def sheets_of(file: FileVersion) -> list[str]:
    """Empty for a workbook that cannot be read, whose fault is reported when its turn comes."""
    try:
        [names] = bounded(_weight(file), _sheet_names, file.path)
    except TooCostly as error:
        _refused[file] = 0, error.why, error.advice
        return []
    return names


def _read(file: FileVersion, sheet: str | None) -> Iterator[Item]:
    yield from bounded(_weight(file), _items, file) if file.kind.streamed else _whole(file).get(sheet, ())


@lru_cache(maxsize=1)
def _whole(file: FileVersion) -> Sheets:
    [sheets] = bounded(_weight(file), _by_sheet, file)
    return sheets


def _weight(file: FileVersion) -> int:
    """The size that sets a file's limits. Photographs or padding in an archive must not raise those of its text."""
    [size] = bounded(0, _markup_bytes, file.path) if file.kind.zipped else [file.size]
    return min(size, file.size)


# The functions below run in the worker.


def _markup_bytes(path: str) -> Iterator[int]:
    size = 0
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # the reader says what is wrong with a damaged one
        size = sum(part.compress_size for part in archive.infolist() if part.filename.lower().endswith(_MARKUP))
    yield size


def _sheet_names(path: str) -> Iterator[list[str]]:
    from kvtui.corpus.formats.workbook import sheet_names

    names = []
    with suppress(Exception), Path(path).open("rb") as file:  # the reader says what is wrong with a damaged one
        names = sheet_names(file)
    if len(names) > MOST_SHEETS:
        advice = f"has {len(names):,} sheets, and the limit is {MOST_SHEETS:,}. Split it."
        raise TooCostly(f"over the limit of {MOST_SHEETS:,} sheets", advice)
    yield names


def _items(file: FileVersion) -> Iterator[Item]:
    with Path(file.path).open("rb") as opened:
        yield from read_format(file.kind, opened, file.size, file.encoding)


def _by_sheet(file: FileVersion) -> Iterator[Sheets]:
    items: list[Item] = []
    sheets: Sheets = {None: items}
    for item in _items(file):
        if isinstance(item, Sheet):
            items = sheets[item.name] = []
        else:
            items.append(item)
    yield sheets
