import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded
from scipy.stats import ttest_1samp

from torchmedic.records import noise, stats

times = st.floats(1e-6, 1e3)
pairs = st.lists(st.tuples(times, times), min_size=2, max_size=12)


def interval(pairs):
    comparison = stats.compare("a", "b", pairs)
    return [comparison.low, comparison.speedup, comparison.high]


@seeded
@given(pairs)
def test_the_interval_holds_the_ratio_of_totals(pairs):
    low, speedup, high = interval(pairs)
    assert speedup == pytest.approx(sum(a for a, _ in pairs) / sum(b for _, b in pairs))
    assert 0 < low <= speedup <= high < math.inf


@seeded
@given(pairs)
def test_swapping_the_sides_inverts_the_interval(pairs):
    swapped = interval([(b, a) for a, b in pairs])
    assert interval(pairs) == pytest.approx([1 / x for x in reversed(swapped)], rel=1e-6)


@seeded
@given(pairs, st.sampled_from([0.5, 2, 1024]), st.randoms(use_true_random=False))
def test_the_order_of_pairs_is_irrelevant_and_a_factor_carries_over(pairs, factor, shuffler):
    changed = [(a * factor, b) for a, b in shuffler.sample(pairs, len(pairs))]
    assert interval(changed) == pytest.approx([factor * x for x in interval(pairs)], rel=1e-6)


@seeded
@given(st.lists(times, min_size=2, max_size=12))
def test_equal_sides_are_the_same(values):
    assert stats.compare("a", "b", [(t, t) for t in values]).verdict == "same"


@seeded
@given(st.floats(0.5, 2), st.floats(0, 0.5))
def test_a_verdict_needs_the_whole_interval(low, width):
    high = low + width
    holds = {"faster": low > 1.02, "slower": high < 0.98, "same": low >= 0.98 and high <= 1.02}
    assert noise.verdict(low, high) == next((v for v in holds if holds[v]), "inconclusive")


def test_five_noisy_launches_give_scipys_interval_and_cover_the_truth_95_times_in_100():
    draws, covered = random.Random(0), 0
    for trial in range(2000):
        launches = [
            (1.5 * draws.lognormvariate(0, 0.03), draws.lognormvariate(0, 0.03)) for _ in range(5)
        ]
        low, _, high = interval(launches)
        covered += low <= 1.5 <= high
        if trial < 20:
            logs = ttest_1samp([math.log(a / b) for a, b in launches], 0).confidence_interval()
            assert (low, high) == pytest.approx(tuple(np.exp(logs)), rel=5e-3)
    assert 0.935 < covered / 2000 < 0.965


def test_the_trimmed_interval_covers_the_truth_and_is_narrower_beside_a_busy_neighbour():
    draws, covered, narrower = random.Random(0), 0, 0

    def disturbed(seconds):
        return seconds * draws.lognormvariate(0, 0.01) * (1.3 if draws.random() < 0.1 else 1)

    for _ in range(1000):
        blocks = [(disturbed(1.05), disturbed(1)) for _ in range(20)]
        trimmed, (low, _, high) = stats.estimate("a", "b", blocks, varying=False), interval(blocks)
        covered += trimmed.low <= 1.05 <= trimmed.high
        narrower += trimmed.high - trimmed.low < (high - low) / 2
    assert 930 < covered < 985
    assert narrower > 750
