"""What the reader of a format gives beside the text, and the limits that all of them share."""

from typing import NamedTuple

from kvtui.units import format_bytes

READER = 5  # raised whenever a file that has not changed comes to read differently
MOST_PARSED = 64 * 10**6  # bytes of markup that are parsed in one piece, which takes many times their size in memory
OBJECT, CHART, CONTROL = "an embedded object", "a chart that cannot be read", "a form control"  # why a part is omitted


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
