"""Needles in a haystack: seeded facts at known depths in Python's own language reference."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from itertools import cycle

from kvtui.corpus.needles import Needle, make_needles
from kvtui.corpus.pieces import pieces
from kvtui.corpus.text import Corpus, CountTokens, Document, Question

NAME = "haystack.txt"
SAMPLE = 500_000  # the most characters used to learn how long a token is

# From a needle's depth, as shares of the text, so that the sentences of one depth have prose between them.
OFFSETS = {"single": (0.0,), "multi-key": (-0.012, 0.012), "multi-value": (-0.024, 0.024, 0.036)}


def load_niah(budget: int, count_tokens: CountTokens, seed: int = 0) -> Corpus:
    """As many whole lines as fit in `budget` tokens."""
    # Counted in the pieces that `tokenise` uses, which makes the count exact, and cheap when only the end changes.
    count_piece = cache(count_tokens)

    def count(text: str) -> int:
        return sum(map(count_piece, pieces([text])))

    prose = _prose()
    joined = "".join(prose)
    needles = make_needles(joined, seed)
    while needles and count(_planted_text(needles)) > budget // 2:
        needles.pop()

    sample = joined[: min(4 * budget + 1, SAMPLE)]
    prose_size = int((budget - count(_planted_text(needles))) * len(sample) / max(1, count(sample)))
    filler = cycle(prose)
    lines = _plant(needles, filler, prose_size)
    while count("".join(lines)) <= budget:
        lines += [next(filler) for _ in range(len(lines) // 50 + 8)]
    kept = lines[: _most_that_fit(len(lines), lambda n: count("".join(lines[:n])), budget)]
    # When not even one line fits, part of one is still a text.
    text = "".join(kept) or lines[0][: max(1, _most_that_fit(len(lines[0]), lambda n: count(lines[0][:n]), budget))]
    return Corpus("niah", [Document.of(NAME, text)], _questions(needles, kept))


def _prose() -> list[str]:
    """Lines with their ends. Topics overlap, so each paragraph is kept once."""
    from pydoc_data.topics import topics  # most of a megabyte of source, which no other text needs

    paragraphs = (part.strip("\n") for name in sorted(topics) for part in re.split(r"\n\s*\n", topics[name]))
    return [f"{line}\n" for part in dict.fromkeys(paragraphs) if part.strip() for line in (*part.split("\n"), "")]


def _planted_text(needles: list[Needle]) -> str:
    return "".join(f"{sentence}\n" for needle in needles for sentence in needle.sentences + needle.distractors)


def _plant(needles: list[Needle], filler: Iterator[str], prose_size: int) -> list[str]:
    places = sorted(
        (needle.depth + offset, sentence)
        for needle in needles
        for offset, sentence in zip(OFFSETS[needle.kind], needle.sentences + needle.distractors, strict=False)
    )
    lines, size = [], 0
    for depth, sentence in [*places, (1.0, "")]:
        while size < depth * prose_size:
            lines.append(next(filler))
            size += len(lines[-1])
        if sentence:
            lines.append(f"{sentence}\n")
    return lines


def _most_that_fit(most: int, tokens_in: Callable[[int], int], budget: int) -> int:
    return bisect_right(range(1, most + 1), budget, key=tokens_in)


def _questions(needles: list[Needle], lines: list[str]) -> list[Question]:
    numbers = {line.removesuffix("\n"): number for number, line in enumerate(lines, 1)}
    return [
        Question(n.question, n.answers, NAME, max(numbers[sentence] for sentence in n.sentences), n.kind, n.depth)
        for n in needles
        if all(sentence in numbers for sentence in n.sentences)
    ]
