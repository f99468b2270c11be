"""The confidence sequence for a difference, and leaderboards, against simulations with a known truth."""

from dataclasses import replace

import numpy as np
import pytest

from dimly.checking.drawing import draw_rows
from dimly.estimation import Sample, mean
from dimly.estimation.difference import sequential_mean
from dimly.estimation.ranking import ScoreEntries, rank_systems
from dimly.estimation.sequential import Tally, log_wealth_by_draw, wealth


def with_round(sample, weights, count, rng, among=None):
    """Add a round that draws one row at a time, from all rows or only `among` some."""
    open_weights = weights * ~np.isin(np.arange(len(weights)), sample.rows) * (True if among is None else among)
    later = Sample.of(*draw_rows(open_weights, count, rng), len(weights))
    later = replace(later, least_weights={0: np.array([weights.min()])}, draw_weights=weights[later.rows])
    return sample.followed_by(later if among is None else replace(later, is_restricted=True, reach=1 * among))


def nothing(n_rows):
    return Sample.of(np.zeros(0, dtype=int), 0, n_rows)


def test_it_is_the_same_test_as_for_acceptance():
    is_wrong = np.random.default_rng(0).random(60) < 0.2
    np.testing.assert_allclose(
        np.exp(log_wealth_by_draw(1.0 * is_wrong, np.ones(60), np.array(0.4))), wealth(Tally.of(is_wrong), 0.4)
    )


@pytest.mark.parametrize("design", ["uniform", "unequal", "an earlier comparison"])
def test_the_interval_holds_at_every_look(design):
    rng, n_missed = np.random.default_rng(1), 0
    values, every = rng.choice([0, 0.5, 1], 400, p=[0.4, 0.2, 0.4]), np.ones(400, dtype=bool)
    # The earlier checks favour the rows that one voter wins.
    weights, earlier = 1 + 3.0 * values * (design == "unequal"), (values > 0.2) & (np.arange(400) % 2 == 0)
    for _ in range(40):
        sample, limits = nothing(400), []
        if design == "an earlier comparison":
            sample = with_round(sample, weights, 40, rng, earlier)
        for _ in range(4):
            sample = with_round(sample, weights, 20, rng)
            limits.append(sequential_mean(values[sample.checked], sample, every)[1:3])
        n_missed += not np.max(limits, axis=0)[0] <= values.mean() <= np.min(limits, axis=0)[1]
    assert n_missed <= 2 and np.ptp(limits[-1]) < 0.6 * np.ptp(limits[0]) + 0.1


def test_all_rows_give_the_mean_itself_unless_they_are_a_pilot_or_one_was_skipped():
    values, sample, every = np.arange(40) % 4 / 3, Sample.of(np.arange(40), 1, 40), np.ones(40, dtype=bool)
    assert sequential_mean(values, sample, every)[:3] == pytest.approx([0.5] * 3)
    assert np.ptp(sequential_mean(values, sample, every, scale=20)[1:3]) > 0.2
    skipping = replace(sample, answered=np.arange(40) > 0)
    assert sequential_mean(values[1:], skipping, every)[1:3] == pytest.approx([0.5, 0.525])


def test_a_comparisons_checks_neither_bias_nor_widen_the_accuracy_of_all_rows():
    rng, differs, estimates = np.random.default_rng(0), np.arange(2000) < 400, []
    right = rng.random(2000) < np.where(differs, 0.5, 0.95)
    for _ in range(60):
        before = with_round(nothing(2000), np.ones(2000), 80, rng)
        after = with_round(before, np.ones(2000), 60, rng, differs)
        estimates.append([mean(right[sample.checked], sample)[:3] for sample in (before, after)])
    (_, low, high), (value, lower, upper) = np.mean(estimates, axis=0)
    assert value == pytest.approx(right.mean(), abs=0.01) and upper - lower < high - low
    alone = with_round(nothing(2000), np.ones(2000), 60, rng, differs)
    assert alone.is_unreached.sum() == 1600 and mean(right[alone.checked], alone).upper > right.mean()


def test_a_leaderboard_removes_the_judges_bias_and_pairs_what_systems_share():
    rng, system, article = np.random.default_rng(0), np.tile(np.arange(5), 80), np.repeat(np.arange(80), 5)
    true, held, spans = 0.4 + 0.04 * np.arange(5), [], []
    for _ in range(150):
        score = true[system] + rng.normal(0, 0.12, 80)[article] + rng.normal(0, 0.04, 400)
        guess = score + rng.normal(0, 0.1, 400) + 0.3 * (system == 0)
        sample = Sample.of(np.flatnonzero((rng.permutation(80) < 25)[article]), 25 / 80, 400)
        entries = ScoreEntries(
            np.arange(400), system, guess, np.where(np.isin(np.arange(400), sample.rows), score, np.nan)
        )
        paired, plain = rank_systems(entries, sample, article), rank_systems(entries, sample)
        ranks = 5 - np.arange(5)
        held.append(
            [
                (paired.lower <= true) & (true <= paired.upper),
                (paired.best_rank <= ranks) & (ranks <= paired.worst_rank),
            ]
        )
        spans.append([np.mean(found.worst_rank - found.best_rank) for found in (paired, plain)])
    assert np.mean(held, axis=(0, 2)).min() > 0.93 and np.mean(spans, axis=0) @ [1, -1] < -0.3
