"""A text to prefill, before it is tokenised."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from kvtui.errors import KvtuiError
from kvtui.messages import Settings

CountTokens = Callable[[str], int]
Skipped = dict[str, str]  # file -> why
Remarks = dict[str, dict[str, None]]  # a sentence with {} -> the files of which it holds, in order
_NAMED_IN_A_REMARK = 100


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None  # of files that are not Unicode
    exclude: tuple[str, ...] = ()

    @staticmethod
    def of(settings: Settings) -> "ReadOptions":
        return ReadOptions(settings.encoding, settings.exclude)


AS_FOUND = ReadOptions()


@dataclass(frozen=True)
class Document:
    name: str
    size: int  # in bytes, known without reading it
    blocks: Callable[[], Iterator[str]]  # read no further than the caller goes; lines end in "\n"; none if blank
    paged: bool = False  # each block is a page, which is numbered like a line and may be empty
    status: os.stat_result | None = None  # of a file
    converted: bool = False  # from a format, and not plain text
    path: str | None = None  # of a file

    @staticmethod
    def of(name: str, text: str) -> "Document":
        return Document(name, len(text.encode()), lambda: iter([text] if text.strip() else []))

    def has_text(self) -> bool:
        return any(self.blocks())


@dataclass(frozen=True)
class Question:
    """A question whose answer is known, and where in the text it stands."""

    text: str
    answers: tuple[str, ...]
    document: str
    line: int  # from 1; the last line that the answer needs
    kind: str  # "single", "multi-key", "multi-value" or "squad"
    depth: float | None = None  # a needle's place, from 0 to 1


@dataclass(frozen=True)
class Corpus:
    name: str  # safe as a folder's name
    documents: list[Document]
    questions: list[Question] = field(default_factory=list)
    skipped: Skipped = field(default_factory=dict)  # grows as documents are read
    may_grow: bool = False  # then even a lone document has a heading, so that a second one changes none of its tokens
    notes: list[str] = field(default_factory=list)  # sentences for the user
    remarks: Remarks = field(default_factory=dict)  # grows as documents are read
    starts_bare: bool = False  # the first document is a file that was named, and begins as it does when it is alone

    def all_skipped(self) -> list[tuple[str, str]]:
        return sorted(self.skipped.items(), key=lambda skip: reading_order(skip[0]))

    def all_notes(self) -> list[str]:
        """Of the documents read so far."""
        read = {
            text: [n for n in names if self.skipped.get(n, "empty") == "empty"] for text, names in self.remarks.items()
        }
        return [text.format(some_of(names, _NAMED_IN_A_REMARK)) for text, names in read.items() if names] + self.notes

    def heading(self, index: int, last: int | None, last_text: str) -> str:
        """What stands before a document. `last` is the last one that held text, which ended in `last_text`."""
        if (self.starts_bare and index == 0) or not (self.may_grow or len(self.documents) > 1):
            return ""
        gap = "" if last is None else "\n" if last_text.endswith("\n") else "\n\n"
        closing = f"=== end of {self.documents[0].name} ===\n\n" if self.starts_bare and last == 0 else ""
        return f"{gap}{closing}=== {self.documents[index].name} ===\n"

    def text(self) -> Iterator[str]:
        """All of it, as it is tokenised."""
        last, last_text = None, ""
        for index, document in enumerate(self.documents):
            for block in filter(None, document.blocks()):
                yield block if last == index else self.heading(index, last, last_text) + block
                last, last_text = index, block

    def no_text(self, where: str) -> KvtuiError:
        """The error for when every document turned out to be blank or was skipped."""
        cause = skip_summary(self.skipped.items()) if self.skipped else "It is empty."
        return KvtuiError(f"There is no text in {where}. {cause} Name a text file or another folder, or use -d niah.")


def reading_order(name: str) -> tuple[str, str]:
    """Folder by folder, with chapter 9 before chapter 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name).replace("/", "\0"), name


def reread_notice(names: list[str]) -> str:
    return f"kvtui's reader has improved since the last prefill, and now gets another text from {some_of(names, 3)}."


def by_reason(skipped: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, why in skipped:
        names.setdefault(why, []).append(name)
    return names


def skip_summary(skipped: Iterable[tuple[str, str]]) -> str:
    """A sentence with every reason, and the first few files of each."""
    return f"Skipped {'; '.join(f'{some_of(names, 3)} ({why})' for why, names in by_reason(skipped).items())}."


def some_of(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
