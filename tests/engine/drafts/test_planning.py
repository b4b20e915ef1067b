"""The number of drafts, on simulated machines whose best choice is known."""

import random
from statistics import fmean

import pytest

from kvtui.engine.drafts.planning import Acceptance, PassCosts, SetAcceptance, best_each


def simulate(chance, seconds, rounds=1500, is_padded=False):
    """The drafts of each round, and the tokens a second. A size's first pass takes 100 times as long, as a capture."""
    draw, rates, costs = random.Random(0), Acceptance([0.7] * 15), PassCosts(1, 0.05, is_padded)
    counts, tokens, spent = [], 0, 0.0
    for _ in range(rounds):
        known = costs.seconds(15)
        [count] = best_each([rates.chances(range(15))], known) if known else [0]
        right = [draw.random() < chance for _ in range(count)]
        rates.learn(range(15), [True] * count, right) if count else rates.rest()
        costs.add(count, seconds(count) * draw.uniform(1, 1.2) * (1 if count in counts else 100))
        counts.append(count)
        tokens, spent = tokens + 1 + [*right, False].index(False), spent + seconds(count)
    return counts, tokens / spent


@pytest.mark.parametrize("chance", [0.0, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("share", [0.03, 0.3, 1.0])
def test_it_comes_near_the_best_fixed_number_of_drafts(chance, share):
    best = max(sum(chance**at for at in range(count + 1)) / (1 + share * count) for count in range(16))
    assert simulate(chance, lambda count: 1 + share * count)[1] > 0.93 * best


def test_drafts_that_do_not_pay_stop_and_are_tried_again_now_and_then():
    assert 0 < sum(map(bool, simulate(0.0, lambda count: 1 + 0.3 * count)[0][500:])) < 30


def test_a_padded_pass_is_filled():
    counts, _ = simulate(0.7, lambda count: 1 + 0.05 * 2 ** count.bit_length(), is_padded=True)
    assert set(counts) <= {0, 1, 3, 7, 15}


def test_the_likeliest_drafts_of_a_batch_get_its_room():
    assert best_each([[0.9, 0.8, 0.7], [0.1], [0.75, 0.2]], [1.0, 1.01, 1.02, 1.03]) == [2, 0, 1]


@pytest.mark.parametrize("tokens", [1, 2.5, 4])
def test_set_acceptance_has_its_mean_within_a_short_answer(tokens):
    accepted = SetAcceptance(tokens, 3)
    assert fmean(1 + accepted.draw() for _ in range(100)) == pytest.approx(tokens, abs=0.08)
