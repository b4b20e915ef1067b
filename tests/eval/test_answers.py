import pytest

from kvtui.eval.scorers import exact_match, f1, needle_score


def test_exact_match_ignores_case_articles_and_punctuation():
    assert exact_match("  The Denver  Broncos.", ["Panthers", "denver broncos"]) == 1
    assert exact_match("Broncos", ["Denver Broncos"]) == 0
    assert exact_match("theatre", ["atre"]) == 0


def test_f1_is_the_harmonic_mean_against_the_closest_reference():
    precision, recall = 2 / 4, 2 / 3
    expected = 2 * precision * recall / (precision + recall)
    assert f1("in Santa Clara today", ["Levi's Stadium", "Santa Clara, California"]) == pytest.approx(expected)


def test_repeating_a_word_earns_nothing():
    assert f1("gold gold gold", ["gold"]) == pytest.approx(0.5)


def test_nothing_scores_zero():
    assert f1("", ["gold"]) == f1("gold", []) == exact_match("gold", []) == needle_score("7391", []) == 0


@pytest.mark.parametrize("answer", ["It is 7391.", "**7391**", "_7391_", "7,391", "1234,7391", "答案是 7391。"])
def test_a_value_counts_however_it_is_set(answer):
    assert needle_score(answer, ["7391"]) == 1


@pytest.mark.parametrize("answer", ["17391", "73910", "7391.5", "0.7391", "x7391", "7,391,000", ""])
def test_part_of_another_number_does_not_count(answer):
    assert needle_score(answer, ["7391"]) == 0


def test_several_values_score_their_share():
    assert needle_score("2200 and Blue Heron", ["2200", "3300", "blue heron"]) == pytest.approx(2 / 3)
