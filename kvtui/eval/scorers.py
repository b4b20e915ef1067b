"""LongBench's and RULER's scores of one answer, from 0 to 1. LongBench's F1 is SQuAD's, in `tasks`."""

import re
from collections.abc import Sequence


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
