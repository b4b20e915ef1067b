"""Cuts a text into pieces that are tokenised one at a time, so that the cost follows the budget."""

import re
from collections.abc import Iterable, Iterator

SHORTEST = 16_384  # characters
LONGEST = 2 * SHORTEST

# Byte-level tokenizers start a new token here anyway: after a lone line end, or before the space between two words.
BOUNDARY = re.compile(r"(?<=\S\n)(?=\w)|(?<=\w)(?= \w)")


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """The cuts depend on the text alone, not on how it arrives in blocks or on how much of it is wanted."""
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
