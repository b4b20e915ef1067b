"""A text to prefill, before it is tokenised."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvtui.errors import KvtuiError

CountTokens = Callable[[str], int]


@dataclass(frozen=True)
class Document:
    name: str
    size: int  # in bytes, known without reading it
    read: Callable[[], str]  # lines end in "\n"; empty for a file that turns out to hold no text
    stream: Callable[[], Iterator[str]] | None = None  # the same text in blocks, where it may be huge

    def blocks(self) -> Iterator[str]:
        """The text, read no further than the caller goes. Nothing for a blank one."""
        if self.stream is not None:
            yield from self.stream()
        elif (text := self.read()).strip():
            yield text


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

    def no_text(self, where: str) -> KvtuiError:
        """The error for when every document turned out to be blank or was skipped."""
        examples = "; ".join(f"{name}: {why}" for name, why in self.skipped[:3])
        more = f"; and {len(self.skipped) - 3:,} more" if len(self.skipped) > 3 else ""
        cause = f"Skipped {examples}{more}." if self.skipped else "It is empty."
        return KvtuiError(f"There is no text in {where}. {cause} Name a text file or another folder, or use -d niah.")
