"""A corpus as tokens, each of which maps back to its file and line."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvtui.corpus.reading import READER
from kvtui.corpus.text import Corpus, Document, Question, text_digest
from kvtui.messages import FileSpan
from kvtui.messages.citations import place_name
from kvtui.units import counted, format_bytes

SHORTEST = 16_384  # characters
LONGEST = 2 * SHORTEST

# Byte-level tokenizers start a new token here anyway: after a lone line end, or before the space between two words.
BOUNDARY = re.compile(r"(?<=\S\n)(?=\w)|(?<=\w)(?= \w)")
Encode = Callable[[str], tuple[list[int], list[tuple[int, int]]]]  # ids, and each one's span of characters


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """Cut a text to tokenise it only as far as the budget goes. The cuts do not depend on the blocks' sizes."""
    text, start = "", 0
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > LONGEST:
            boundary = BOUNDARY.search(text, start + SHORTEST, start + LONGEST)
            end = boundary.start() if boundary else start + LONGEST
            yield text[start:end]
            start = end
    if start < len(text):
        yield text[start:]


@dataclass(frozen=True)
class TokenisedText:
    ids: NDArray[np.int32]  # [tokens]
    lines: NDArray[np.int32]  # [tokens]; from 1 in each document, or its page; 0 in a heading that kvtui added
    files: list[FileSpan]
    left_out: str  # what the budget cut, as a sentence; empty when everything fits
    questions: list[Question]  # those that the kept text answers
    characters: str  # all that the tokens spell, with the headings
    ends: NDArray[np.int32]  # [tokens]; where each ends in `characters`. A character that is split goes with its first


@dataclass(frozen=True)
class _Run:
    """The tokens of one heading, or of one piece of a document."""

    document: int
    ids: NDArray[np.int32]
    lines: NDArray[np.int32]
    starts: NDArray[np.int64]  # [tokens]; where each begins in `text`, and 0 in a heading, which is no part of a file
    ends: NDArray[np.int64]
    text: str
    bytes_before: int = 0  # in its document


def tokenise(corpus: Corpus, encode: Encode, budget: int, lead: str = "") -> TokenisedText:
    """The first `budget` tokens. Reading stops there. `lead` is tokenised with the first word, and is in no span."""
    ids, lines, ends, texts = [], [], [], []
    starts: dict[int, int] = {}  # document -> its first token
    count, spelled, left_out, questions = 0, 0, "", corpus.questions
    for run in _runs(corpus, encode, lead):
        kept = min(len(run.ids), budget - count)
        if kept:
            starts.setdefault(run.document, count)
            texts.append(run.text[: run.ends[kept - 1]])
            ends.append(spelled + run.ends[:kept])
            spelled += len(texts[-1])
        ids.append(run.ids[:kept])
        lines.append(run.lines[:kept])
        count += kept
        if kept < len(run.ids):
            line = max(1, int(run.lines[kept]))
            left_out = _describe_cut(corpus, run, kept, line, budget)
            questions = _questions_before(corpus, run.document, line)
            break
    if not count:
        raise corpus.no_text(corpus.name)
    characters, all_lines, all_ends = "".join(texts), np.concatenate(lines), np.concatenate(ends, dtype=np.int32)
    files = []
    for (index, start), stop in zip(starts.items(), [*list(starts.values())[1:], count], strict=True):
        # Each file's span says what was read of it, so that a later change can be found.
        after_heading = stop - np.count_nonzero(all_lines[start:stop])
        own = characters[all_ends[after_heading - 1] if after_heading else 0 : all_ends[stop - 1]]
        document, cut = corpus.documents[index], bool(left_out) and stop == count
        files.append(FileSpan(document.name, start, len(own), text_digest(own), cut, READER, document.paged))
    return TokenisedText(np.concatenate(ids), all_lines, files, left_out, list(questions), characters, all_ends)


def newlines(text: str) -> NDArray[np.intp]:
    return np.flatnonzero(np.frombuffer(text.encode("utf-32-le"), np.uint32) == ord("\n"))


def _encode(text: str, encode: Encode, lead: str) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
    """Ids, starts and ends. Some tokenizers leave spaces out of their spans, so the ends are made to cover the text."""
    ids, offsets = encode(lead + text)
    spans = np.fromiter(itertools.chain.from_iterable(offsets), np.int64).reshape(-1, 2)
    starts, ends = np.maximum(spans - len(lead), 0).T
    ends = np.maximum.accumulate(ends)
    ends[-1:] = len(text)
    return np.array(ids, np.int32), starts, ends


def _runs(corpus: Corpus, encode: Encode, lead: str) -> Iterator[_Run]:
    last, last_text = None, ""
    for index, document in enumerate(corpus.documents):
        heading = corpus.heading(index, last, last_text)
        for run in _document_runs(index, document, encode, lead if last is None and not heading else ""):
            if last != index and heading:  # only now is it known that the document holds text
                ids, starts, ends = _encode(heading, encode, lead if last is None else "")
                yield _Run(index, ids, np.zeros_like(ids), np.zeros_like(starts), ends, heading)
            yield run
            last, last_text = index, run.text


def _document_runs(index: int, document: Document, encode: Encode, lead: str) -> Iterator[_Run]:
    line, bytes_before = 1, 0
    parts = enumerate(([page] for page in document.blocks()), 1) if document.paged else [(0, document.blocks())]
    for page, text in ((page, text) for page, blocks in parts for text in pieces(blocks)):
        ids, starts, ends = _encode(text, encode, lead)
        line_ends = newlines(text)
        lines = (line + np.searchsorted(line_ends, starts)).astype(np.int32)
        if len(ids):
            yield _Run(index, ids, np.full_like(lines, page) if page else lines, starts, ends, text, bytes_before)
        line, lead = line + len(line_ends), ""
        bytes_before += len(text.encode())


def _describe_cut(corpus: Corpus, run: _Run, kept: int, line: int, budget: int) -> str:
    document, *later = corpus.documents[run.document :]
    read = run.bytes_before + len(run.text[: run.starts[kept]].encode())
    size = max(1, document.size - read) + sum(other.size for other in later)
    others = f" and {counted(len(later), 'more file')}" if later else ""
    return (
        f"Stopped at {place_name(document.name, line, document.paged)} after {counted(budget, 'token')}, "
        f"leaving out the rest of that file{others} (about {format_bytes(size)})."
    )


def _questions_before(corpus: Corpus, document: int, line: int) -> list[Question]:
    whole = {earlier.name for earlier in corpus.documents[:document]}
    cut = corpus.documents[document].name
    return [q for q in corpus.questions if q.document in whole or (q.document == cut and q.line < line)]
