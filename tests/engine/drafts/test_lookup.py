"""Lookup against a search of every position."""

import random

import numpy as np
import pytest

from kvtui.engine.drafts.lookup import LONGEST, ContextIndex, Lookup


def match_length(text, end, tokens):
    pairs = zip(reversed(text[max(0, end - LONGEST) : end]), reversed(tokens), strict=False)
    return len(list(iter(lambda: (pair := next(pairs, (0, 1)))[0] == pair[1], False)))


def zipf(count, seed):
    return (np.random.default_rng(seed).zipf(1.3, count) % 200_000).tolist()


def test_the_index_finds_a_true_match_and_nearly_always_the_longest():
    text, draw, found = zipf(3000, 0), random.Random(0), []
    index = ContextIndex(np.array(text, np.int32))
    for seed in range(120):
        end = draw.randrange(1, len(text))
        tokens = zipf(draw.randrange(4), seed) + text[max(0, end - draw.randint(1, 30)) : end]
        match = index.find(tokens)
        assert match.length == match_length(text, match.end, tokens)
        found.append(match.length == max(match_length(text, at, tokens) for at in range(len(text))))
    assert sum(found) >= 0.97 * len(found)


def test_the_conversations_latest_longest_match_is_copied_as_it_grows():
    draw, lookup = random.Random(1), Lookup(ContextIndex(np.zeros(0, np.int32)))
    tokens = [0xD800]  # as a character, half of a pair
    for _ in range(150):
        tokens += draw.choices([0xD800, 0xDC00, 7, 250_000], k=draw.randint(1, 3))
        length, end = max((match_length(tokens, end, tokens), end) for end in range(len(tokens)))
        assert lookup.guess(tokens, 4) == ((tokens[end:] * 4)[:4] if length else [], length, length > 0)


def test_of_equal_matches_the_place_that_was_being_copied_wins():
    text = [1, 2, 3, 4, 5, 50, 9, 6, 7, 8, 30, 9, 6, 31, 0]
    lookup = Lookup(ContextIndex(np.array(text, np.int32)))
    assert lookup.guess([2, 3, 4], 2) == ([5, 50], 3, False)
    assert lookup.guess([2, 3, 4, 5, 99, 9, 6], 2) == ([7, 8], 2, False)


@pytest.mark.parametrize(("searched", "guess"), [(None, [8, 9, 8]), (2, [])])
def test_a_timed_answer_is_not_copied_from(searched, guess):
    assert Lookup(ContextIndex(np.arange(5)), searched).guess([20, 21, 8, 9, 8, 9], 3)[0] == guess
