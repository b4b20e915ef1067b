"""An answer's sources, in a form that needs no cache, and how a place in a file is written."""

import re

from msgspec import Struct

# What a format counts in place of lines. A workbook's sheet is named "book.xlsx#Sheet".
_UNITS = {"pdf": "p.", "epub": "ch.", "pptx": "slide", "ipynb": "cell"}
_SHEET = re.compile(r"\.xlsx(#[^/]*)?$", re.IGNORECASE)
READS_AS_ZERO = 0.005  # a share up to this is left out of a list in whole percent
WEAK_BELOW = 0.39  # of support: this marks a tenth of XQuAD's answerable questions with the default model
WEAK_SUPPORT = "Weak support: no passage stood out, so the text may not hold the answer."


def unit_of(file: str, paged: bool = False) -> str:
    """The unit that a file is cited in, or "" for lines. `paged` marks a PDF whose name lacks the suffix."""
    suffix = file.rpartition(".")[2].lower() if "." in file else ""
    return "row" if _SHEET.search(file) else _UNITS.get(suffix, "p." if paged else "")


def place_name(file: str, line: int, paged: bool = False) -> str:
    """Format a place, such as main.py:12 or book.pdf p. 12. Line 0, a heading, gives only the file's name."""
    if line <= 0:
        return file
    return f"{file} {unit} {line}" if (unit := unit_of(file, paged)) else f"{file}:{line}"


class Citation(Struct, frozen=True):
    """A line that an answer read. Conversations and recordings store it, so a new field has a default."""

    file: str
    line: int  # from 1; or the page, chapter, slide, cell or row
    share: float  # of the answer's attention to the text, from 0 to 1
    text: str  # the line, cut around its strongest token if it is long
    start: int = 0  # the span of `text` among the tokens of the context that was open then
    stop: int = 0
    peak: int = 0  # the position of its strongest token
    paged: bool = False

    @property
    def place(self) -> str:
        return place_name(self.file, self.line, self.paged)


def is_weak(support: float | None) -> bool:
    """Whether `Tally.support` is below the threshold. An unwatched answer has no support, and is not weak."""
    return support is not None and support < WEAK_BELOW


def source_fields(sources: list[Citation]) -> list[dict[str, object]]:
    """The fields of each source that JSON output includes."""
    return [{name: getattr(source, name) for name in ("file", "line", "share", "text")} for source in sources]
