"""What the reader of a format gives beside the text, and the limits that all of them share."""

import zipfile
from typing import BinaryIO, NamedTuple

from kvtui.units import format_bytes

READER = 3  # raised whenever a file that has not changed comes to read differently
MOST_PARSED = 64 * 10**6  # bytes of markup that are parsed in one piece, which takes many times their size in memory


class Remark(NamedTuple):
    """On how a file was read."""

    sentence: str  # with {} for the names of the files


class Omitted(NamedTuple):
    """A part of a file that cannot be read."""

    part: int | str  # a page's number, or an attachment's name
    why: str


class Sheet(NamedTuple):
    """The pages that follow are this sheet's rows."""

    name: str


Item = str | Remark | Omitted | Sheet


class Unreadable(Exception):
    """`why` is a few words for a list of skipped files; `advice` completes a sentence that starts with the name."""

    def __init__(self, why: str, advice: str) -> None:
        self.why, self.advice = why, advice


def needs_password() -> Unreadable:
    return Unreadable("needs a password", "needs a password. Save a copy without one.")


def only_a_picture() -> Unreadable:
    return Unreadable("only a picture", "is only a picture, with no text. Run OCR on it, and give the result.")


def too_large(size: int, largest: int, what: str) -> Unreadable:
    limit = format_bytes(largest)
    advice = f"holds {format_bytes(size)}, and the limit for {what} is {limit}. Split it, or save it as plain text."
    return Unreadable(f"over the limit of {limit} for {what}", advice)


def unpacked_markup(file: BinaryIO) -> dict[str, bytes]:
    """An office document's parts by name, without its pictures and other media."""
    if file.read(4) == b"\xd0\xcf\x11\xe0":
        advice = "needs a password, or is in Office's older binary format. Save it again in today's, with no password."
        raise Unreadable("needs a password, or is in an older format", advice)
    archive = zipfile.ZipFile(file)
    parts = [part for part in archive.infolist() if part.filename.endswith((".xml", ".rels", "mimetype"))]
    if (size := sum(part.file_size for part in parts)) > MOST_PARSED:
        raise too_large(size, MOST_PARSED, "a document's unpacked text")
    return {part.filename: archive.read(part) for part in parts}
