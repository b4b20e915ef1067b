"""A text to prefill, before it is tokenised."""

from collections.abc import Callable
from dataclasses import dataclass, field

CountTokens = Callable[[str], int]


@dataclass(frozen=True)
class Document:
    name: str
    size: int  # in bytes, known without reading it
    read: Callable[[], str]  # lines end in "\n"; empty for a file that turns out to hold no text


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
    skipped: list[tuple[str, str]] = field(default_factory=list)  # (file, why); grows as documents are read
