"""What a set of samples says about a score."""

import random

import pytest
from scipy import stats

from torchmedic.records.scores import Place, Sample, format_score, summarise


def summary(scores, count=1, is_share=False, least=None):
    samples = {Place(number, 0): Sample(score, count) for number, score in enumerate(scores)}
    return summarise(samples, is_share, least)


def test_a_continuous_score_gets_the_t_interval_and_names_its_worst_sample():
    scores = [0.99, 0.98, 0.9, 0.97, 0.995]
    found, expected = summary(scores), stats.ttest_1samp(scores, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert (found.worst, found.worst_request, found.samples) == (0.9, 2, 5)


def test_a_share_with_no_miss_still_has_an_interval():
    found = summary([1.0] * 500, is_share=True)
    expected = stats.binomtest(500, 500).proportion_ci(method="wilson")
    assert (found.mean, found.high) == pytest.approx((1, 1))
    assert found.low == pytest.approx(expected.low, abs=1e-4)


def test_tokens_that_fail_together_do_not_count_as_independent():
    together = summary([1.0] * 18 + [0.0] * 2, count=50, is_share=True)
    apart = summary([0.88, 0.92] * 10, count=50, is_share=True)
    assert together.mean == pytest.approx(apart.mean) == 0.9
    assert together.low < 0.72 < 0.87 < apart.low


def test_the_interval_of_a_share_holds_the_truth_19_times_in_20():
    draws = random.Random(0)
    found = [summary([draws.random() < 0.97 for _ in range(300)], 1, True) for _ in range(300)]
    assert sum(score.low <= 0.97 <= score.high for score in found) >= 0.92 * len(found)


def test_samples_weigh_by_their_tokens_and_empty_ones_do_not_count():
    samples = {
        Place(0, 0): Sample(1.0, 30),
        Place(0, 1): Sample(0.5, 10),
        Place(1, 0): Sample(0, 0),
    }
    found = summarise(samples, True, None)
    assert (found.mean, found.samples, found.count, found.worst_row) == (0.875, 2, 40, 1)


@pytest.mark.parametrize(
    ("samples", "count", "is_share", "least", "needed"),
    [
        (1, 1, False, 0.99, 20),
        (19, 1, False, 0.99, 20),
        (20, 1, False, 0.99, None),
        (400, 1, True, 0.99, None),
        (2, 500, False, 0.95, 5000),
        (10, 32, False, 0.95, None),
    ],
)
def test_too_few_samples_are_called_too_few(samples, count, is_share, least, needed):
    assert summary([1.0] * samples, count, is_share, least).needed == needed


@pytest.mark.parametrize(
    ("scores", "is_share", "least"),
    [([1.0] * 50, True, 0.99), ([1.0] * 49 + [0.0], True, 0.96), ([0.9, 1.0] * 10, False, 0.945)],
)
def test_the_count_that_is_asked_for_settles_the_score_and_half_of_it_does_not(
    scores, is_share, least
):
    found = summary(scores, 1, is_share, least)
    assert found.mean > least and not found.shows(least)
    times = -(-found.needed // len(scores))
    assert summary(scores * times, 1, is_share, least).shows(least)
    assert not summary(scores * (times // 2), 1, is_share, least).shows(least)


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.996999, "0.9969"), (0.997, "0.9970"), (0.9999996, "0.99999960"), (1, "1"), (0.5, "0.500")],
)
def test_a_score_is_never_rounded_up(value, text):
    assert format_score(value) == text
