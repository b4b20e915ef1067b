"""Scores an answer against known ones, from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Sequence

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_match(answer: str, references: Sequence[str]) -> float:
    return float(any(_squad_words(answer) == _squad_words(reference) for reference in references))


def f1(answer: str, references: Sequence[str]) -> float:
    """Overlap in words with the closest reference."""
    return max((_overlap(_squad_words(answer), _squad_words(reference)) for reference in references), default=0.0)


def needle_score(answer: str, values: Sequence[str]) -> float:
    """The share of the values that the answer holds whole: 7,391 counts for 7391, but 17391 and 7391.5 do not."""
    words = f" {_needle_words(answer)} "
    return sum(f" {_needle_words(value)} " in words for value in values) / len(values) if values else 0.0


def _squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without ASCII punctuation or articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()


def _overlap(answer: list[str], reference: list[str]) -> float:
    shared = (Counter(answer) & Counter(reference)).total()
    return 2 * shared / (len(answer) + len(reference)) if shared else 0.0


def _needle_words(text: str) -> str:
    ungrouped = re.sub(r"\b\d{1,3}(?:,\d{3})+\b", lambda number: number[0].replace(",", ""), text.casefold())
    return " ".join(re.findall(r"\d+\.\d+|[^\W_]+", ungrouped))
