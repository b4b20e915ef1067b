"""The score of one answer, from 0 to 1, as SQuAD, LongBench and RULER define it."""

import difflib
import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_match(answer: str, references: Sequence[str]) -> float:
    return float(any(_squad_words(answer) == _squad_words(reference) for reference in references))


def f1(answer: str, references: Sequence[str]) -> float:
    """SQuAD's F1, which LongBench uses too: the overlap in words with the closest reference."""
    return max((_overlap(_squad_words(answer), _squad_words(reference)) for reference in references), default=0.0)


def needle_score(answer: str, values: Sequence[str]) -> float:
    """The share of the values that the answer holds whole: 7,391 counts for 7391, but 17391 and 7391.5 do not."""
    words = f" {_needle_words(answer)} "
    return sum(f" {_needle_words(value)} " in words for value in values) / len(values) if values else 0.0


def _squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, without ASCII punctuation or articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _overlap(answer: list[str], reference: list[str]) -> float:
    shared = (Counter(answer) & Counter(reference)).total()
    return 2 * shared / (len(answer) + len(reference)) if shared else 0.0


def _needle_words(text: str) -> str:
    ungrouped = re.sub(r"\b\d{1,3}(?:,\d{3})+\b", lambda number: number[0].replace(",", ""), text.casefold())
    return " ".join(re.findall(r"\d+\.\d+|[^\W_]+", ungrouped))


def share_found(answer: str, expected: Sequence[str]) -> float:
    """RULER's `string_match_all`."""
    return sum(each.lower() in answer.lower() for each in expected) / len(expected)


def any_found(answer: str, expected: Sequence[str]) -> float:
    """RULER's `string_match_part`."""
    return float(share_found(answer, expected) > 0)


def right_numbers(answer: str, expected: Sequence[str]) -> float:
    """LongBench's counting and retrieval: the share of the answer's numbers that are the expected one."""
    given = re.findall(r"\d+", answer)
    wanted = [number for each in expected for number in re.findall(r"\d+", each)[:1]]
    return max(map(given.count, wanted), default=0) / max(len(given), 1)


def right_class(answer: str, expected: Sequence[str], classes: Sequence[str]) -> float:
    """LongBench's classification: one over the count of classes named, if the right one is among them."""
    named, best = [name for name in classes if name in answer], 0.0
    for label in set(expected) & set(named):
        # A part of the label is no second guess. LongBench never drops two in a row, so neither do we.
        count, dropped = 0, False
        for name in named:
            dropped = not dropped and name != label and name in label
            count += not dropped
        best = max(best, 1 / count)
    return best


def code_similarity(answer: str, expected: Sequence[str]) -> float:
    """LongBench's edit similarity of the first line that is no comment or fence: difflib's ratio, in whole percent."""
    line = next((each for each in answer.lstrip("\n").split("\n") if not re.search("[`#]|//", each)), "")
    return max(round(100 * difflib.SequenceMatcher(None, line, each).ratio()) for each in expected) / 100


def rouge_l(answer: str, expected: Sequence[str]) -> float:
    """ROUGE-L's F1 at summary level (Lin, 2004), as LongBench has it from the `rouge` package.

    That package ends a sentence at every full stop, keeps case and punctuation, and counts distinct words.
    """
    ours, best = _sentences(answer), 0.0
    for theirs in map(_sentences, expected):
        shared = {word for reference in theirs for sentence in ours for word in _common_words(reference, sentence)}
        if shared:
            best = max(best, 2 * len(shared) / sum(len(set().union(*each)) for each in (ours, theirs)))
    return best


def _sentences(text: str) -> list[list[str]]:
    return [part.split() or [""] for part in text.split(".") if part]  # there, a blank one holds an empty word


def _common_words(reference: list[str], sentence: list[str]) -> list[str]:
    """A longest common subsequence, last word first. Where two are as long, it skips a word of `sentence`."""
    lengths = [[0] * (len(sentence) + 1)]
    for word in reference:
        above, row = lengths[-1], [0]
        for at, other in enumerate(sentence):
            row.append(above[at] + 1 if word == other else max(above[at + 1], row[at]))
        lengths.append(row)
    words, down, across = [], len(reference), len(sentence)
    while down and across:
        if reference[down - 1] == sentence[across - 1]:
            words.append(reference[down - 1])
            down, across = down - 1, across - 1
        elif lengths[down - 1][across] > lengths[down][across - 1]:
            down -= 1
        else:
            across -= 1
    return words
