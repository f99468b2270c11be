"""The sequential test, by exact enumeration and by simulated users who stop as soon as it passes."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from benchmarks.checks import with_a_round
from benchmarks.figures import accepts_wrongly
from dimly.checking.drawing import chances_among_the_first, draw_rows
from dimly.estimation import Sample, SamplingPriorities, Threshold, find_threshold, is_contradicted
from dimly.estimation.checks_by_threshold import checks_by_threshold
from dimly.estimation.sequential import Tally, wealth


@pytest.mark.parametrize("wrong_rows", [[0, 1], [0, 4], [3, 4]])
@pytest.mark.parametrize("weights", [[1, 1, 1, 1, 1], [1, 1.5, 2, 4, 9]])
def test_the_expected_wealth_is_at_most_one_wherever_the_errors_lie(weights, wrong_rows):
    weights, is_wrong, expected = np.array(weights, dtype=float), np.isin(np.arange(5), wrong_rows), np.zeros(3)
    for order in map(list, permutations(range(5), 3)):
        drawn_weights, wrong = weights[order], is_wrong[order]
        chance = np.prod(drawn_weights / (weights.sum() - np.cumsum(drawn_weights) + drawn_weights))
        rates = (2 - np.cumsum(wrong) + wrong) / np.array([5, 4, 3])
        expected += chance * wealth(Tally.of(wrong, weights.min() / drawn_weights), rates)
    assert np.all(np.diff(expected, prepend=1) <= 1e-9)
    assert np.ptp(weights) or expected == pytest.approx(1)


def test_no_draw_counts_for_more_than_the_least_chance_allows():
    rng, confidence = np.random.default_rng(0), np.linspace(0.5, 1, 2000)
    sample, cuts = Sample.of(np.zeros(0, dtype=int), 0, 2000), np.array([0.95, 0.9, 0.7, 0.5])
    for _ in range(30):
        sample = with_a_round(sample, SamplingPriorities(confidence, confidence > 0.88), 10, rng)
    checks = checks_by_threshold(cuts, confidence, confidence > 0, np.zeros(300), sample, new_rows=False)
    assert np.all(checks.tally.right <= checks.n_asked + 1e-9)
    # The deciding rows are drawn more often than the others, and their own threshold gets the credit.
    counted = checks.tally.right.sum(axis=1) / [200, 400, 1200, 2000]
    assert counted[1] > 1.7 * counted[3]


def test_errors_that_hide_in_rows_of_little_chance_win_no_threshold():
    rng, is_hidden, passed = np.random.default_rng(0), np.arange(3000) % 12 == 0, []
    chances, confidence = np.where(is_hidden, 0.002, 0.15), rng.uniform(0.9, 1, 3000)
    for _ in range(60):
        rows = np.flatnonzero(rng.random(3000) < chances)
        sample = replace(Sample.of(rows, chances[rows], 3000), stated_chances=chances)
        passed += [
            isinstance(find_threshold(confidence, ~is_hidden[rows], sample, 0.95, new_rows=new), Threshold)
            for new in (0, 1)
        ]
    assert not any(passed)


def test_errors_that_were_picked_out_still_count_for_new_rows():
    confidence, is_wrong = np.full(1000, 0.97), np.arange(1000) < 80
    sample = Sample.of(np.arange(480), np.where(is_wrong, 0, 400 / 920)[:480], 1000)
    assert not isinstance(find_threshold(confidence, ~is_wrong[:480], sample, 0.95, new_rows=True), Threshold)
    assert isinstance(find_threshold(confidence, ~is_wrong[:480], sample, 0.85, new_rows=True), Threshold)


def test_a_few_unchecked_rows_are_not_accepted_on_the_credit_of_the_checked_ones():
    confidence, right = np.full(1000, 0.97), np.arange(985) % 40 > 0
    assert not isinstance(find_threshold(confidence, right, Sample.of(np.arange(985), 0.985, 1000), 0.95), Threshold)


@pytest.mark.long
@pytest.mark.parametrize(("n_rows", "slope"), [(3000, 0), (600, 0.95)])
def test_a_user_who_always_looks_is_seldom_misled(n_rows, slope):
    rng = np.random.default_rng(0)
    assert np.mean([accepts_wrongly(n_rows, slope, rng) for _ in range(100)]) <= 0.05


def test_checks_contradict_an_accuracy_only_where_they_are_clearly_worse():
    sample, every = Sample.of(np.arange(100), 0.1, 1000), np.ones(1000, dtype=bool)
    assert [is_contradicted(np.arange(100) >= n, sample, every, 0.95) for n in (0, 8, 20)] == [False, False, True]


def test_the_first_rows_of_a_round_have_the_chances_that_are_given_for_them():
    rng, weights, totals = np.random.default_rng(0), np.where(np.arange(400) < 40, 20.0, 1), np.zeros(2)
    for _ in range(400):
        rows, chances = draw_rows(weights, 60, rng)
        totals += np.bincount(rows[:20] >= 40, 1 / chances_among_the_first(chances.tolist(), 20)[:20], 2)
    assert totals / 400 == pytest.approx([40, 360], rel=0.04)
