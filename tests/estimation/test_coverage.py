"""Each estimate against the truth, over many draws from one population."""

import numpy as np
import pytest
from scipy import stats

from dimly.checking.drawing import draw_rows
from dimly.estimation import ChecksNeeded, Sample, Threshold, find_threshold, mean, ratio, wilson_interval

N_ROWS, TRIALS = 2000, 400
RNG = np.random.default_rng(0)
CONFIDENCE = RNG.beta(4, 1, N_ROWS)
RIGHT = RNG.random(N_ROWS) < CONFIDENCE
DOUBT = np.sqrt(CONFIDENCE * (1 - CONFIDENCE))
DESIGNS = {"uniform": np.ones(N_ROWS), "doubtful": 1 + DOUBT / DOUBT.mean(), "surest": 0.2 + CONFIDENCE**4}


def sampled(rng, designs, count, picks=0):
    """A round for each design. After each, the least sure rows are picked."""
    lines, is_open = [], np.ones(N_ROWS, dtype=bool)
    for number, design in enumerate(designs):
        rows, chances = draw_rows(design * is_open, count, rng)
        is_open[rows] = False
        picked = np.flatnonzero(is_open)[np.argsort(CONFIDENCE[is_open])[:picks]]
        is_open[picked] = False
        lines += [*zip(rows, [number] * count, chances, strict=True), *((row, number + 1, 0) for row in picked)]
    rows, rounds, chances = np.transpose(lines)
    return Sample(rows.astype(int), rounds.astype(int), chances, np.ones(len(rows), bool), np.zeros(N_ROWS, int))


def trials(estimate, *design):
    rng = np.random.default_rng(1)
    return np.array([estimate(sampled(rng, *design)) for _ in range(TRIALS)]).T


def covers(found, truth):
    return np.mean((found[1] <= truth) & (truth <= found[2]))


def test_a_uniform_sample_gets_wilsons_interval():
    wilson, sample = stats.binomtest(170, 200).proportion_ci(method="wilson"), Sample.of(np.arange(200), 0.1, N_ROWS)
    hits = np.arange(200) < 170
    for found in (
        mean(hits, sample, new_rows=True),
        ratio(hits, hits | True, sample, new_rows=True),
        wilson_interval(0.85, 200),
    ):
        assert found == pytest.approx((0.85, *wilson, 200))


def test_uniform_rounds_weigh_all_their_rows_alike():
    weights = sampled(np.random.default_rng(0), [DESIGNS["uniform"]] * 4, 100).weights
    assert weights.rows == pytest.approx(5) and weights.variance.sum() == pytest.approx(400 * 5 * 4, rel=0.01)


def test_rows_are_drawn_as_often_as_their_chances_say():
    weights, rng, times = np.repeat([0, 1, 2, 4, 40.0], 20), np.random.default_rng(0), np.zeros(100)
    for _ in range(2000):
        rows, chances = draw_rows(weights, 30, rng)
        times[rows] += 1 / chances
    assert times.reshape(5, 20).mean(axis=1) / 2000 == pytest.approx([0, 1, 1, 1, 1], abs=0.03)


@pytest.mark.grid(every=5)
@pytest.mark.parametrize("guess", [None, CONFIDENCE, 1 - CONFIDENCE], ids=["none", "good", "perverse"])
@pytest.mark.parametrize(
    ("designs", "count", "picks"),
    [
        (["uniform"], 30, 0),
        (["doubtful"], 200, 0),
        (["uniform", "doubtful", "surest"], 50, 100),
        (["surest"] * 20, 3, 7),
    ],
)
def test_a_mean_is_unbiased_and_its_interval_holds(designs, count, picks, guess):
    found = trials(lambda one: mean(RIGHT[one.checked], one, guess), [DESIGNS[name] for name in designs], count, picks)
    assert found[0].mean() == pytest.approx(RIGHT.mean(), abs=0.01)
    assert 0.93 <= covers(found, RIGHT.mean()) <= 0.995


def test_good_guesses_narrow_the_interval():
    guess = np.where(RNG.random(N_ROWS) < 0.95, RIGHT, ~RIGHT) * 1.0
    plain, helped = (
        trials(lambda s, g=g: mean(RIGHT[s.checked], s, g), [DESIGNS["uniform"]], 200) for g in (None, guess)
    )
    assert np.mean(helped[2] - helped[1]) < 0.7 * np.mean(plain[2] - plain[1]) and covers(helped, RIGHT.mean()) >= 0.93


def test_the_width_has_no_jump_and_vanishes_for_a_census():
    widths = [
        np.diff(mean(np.arange(n) % 5 > 0, Sample.of(np.arange(n), n / 600, 600))[1:3])[0] for n in range(50, 601, 5)
    ]
    assert (
        np.all(np.diff(widths) < 0) and np.abs(np.diff(widths[10:-3])).max() < 0.005 and widths[-1] == pytest.approx(0)
    )


def test_precision_and_recall_of_a_rare_class_hold_where_its_misses_have_little_chance():
    given = np.arange(N_ROWS) < 70
    is_of = np.random.default_rng(2).random(N_ROWS) < np.where(given, 0.8, 0.008)
    design = [np.where(given, 25.0, 1)], 100
    precision = trials(lambda one: mean(is_of[one.checked], one, among=given), *design)
    recall = trials(lambda one: ratio((is_of & given)[one.checked], is_of[one.checked], one), *design)
    assert covers(precision, is_of[given].mean()) >= 0.93 and np.mean(precision[2] - precision[1]) < 0.25
    assert covers(recall, given[is_of].mean()) >= 0.93


def test_errors_that_were_picked_out_do_not_use_up_the_interval():
    """All 40 drawn rows are right, and 6 picked ones wrong. The 54 others cannot be known to be right."""
    sample = Sample.of(np.arange(40), 0.4, 100).followed_by(Sample.of(np.arange(40, 46), 0, 100))
    found = mean(np.arange(46) < 40, sample)
    assert found.upper == pytest.approx(0.94) and found.lower < 0.94 - 0.03


def test_skips_and_rows_that_had_no_chance_may_be_anything():
    def hard_rows_skipped(one):
        one = Sample(one.rows, one.round, one.chance, CONFIDENCE[one.rows] > 0.7, one.cohort)
        return mean(RIGHT[one.checked], one)

    skipped = trials(hard_rows_skipped, [DESIGNS["uniform"]], 100)
    assert skipped[0].mean() > RIGHT.mean() + 0.05 and covers(skipped, RIGHT.mean()) > 0.95
    grown = Sample(np.arange(300), np.zeros(300, int), np.full(300, 0.3), np.ones(300, bool), np.arange(1250) // 1000)
    for found in (mean(np.ones(300), grown), ratio(np.ones(300), np.ones(300), grown)):
        assert found.value == pytest.approx(1) and found.lower == pytest.approx(0.8, abs=0.01)
    assert np.isnan(mean(np.ones(9), Sample.of(np.arange(9), 0, 100)).value)


@pytest.mark.long
@pytest.mark.grid(every=4)
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("target", [0.85, 0.9, 0.95])
def test_a_threshold_seldom_misses_its_target(design, target):
    def accepted(one):
        found = find_threshold(CONFIDENCE, RIGHT[one.checked], one, target)
        least = found.confidence if isinstance(found, Threshold) else 2
        return CONFIDENCE[least <= CONFIDENCE].sum() - target * np.sum(least <= CONFIDENCE), np.mean(
            least <= CONFIDENCE
        )

    surplus, share = trials(accepted, [DESIGNS[design]], 400)
    possible = np.mean(np.cumsum(np.sort(CONFIDENCE)[::-1]) / np.arange(1, N_ROWS + 1) >= target)
    assert np.mean(surplus < 0) <= 0.05
    assert design != "surest" or target > 0.9 or share.mean() > possible / 3


@pytest.mark.long
@pytest.mark.parametrize("slope", [0, 0.03])
def test_a_threshold_holds_where_accuracy_hardly_falls_with_confidence(slope):
    """There every threshold is a near miss, which is the worst case."""
    rng, rank, misses = np.random.default_rng(0), np.linspace(1, 0, N_ROWS), []
    chance = 0.8999 + slope * (rank - 0.75)
    for _ in range(400):
        sample = Sample.of(rng.choice(N_ROWS, 400, replace=False), 0.2, N_ROWS)
        found = find_threshold(rank, rng.random(400) < chance[sample.rows], sample, 0.9)
        misses.append(isinstance(found, Threshold) and chance[rank >= found.confidence].mean() < 0.9)
    assert np.mean(misses) <= 0.05


@pytest.mark.long
def test_a_threshold_holds_for_one_who_stops_as_soon_as_it_passes():
    rng, rank, passed = np.random.default_rng(0), np.linspace(1, 0, N_ROWS), []
    for _ in range(100):
        rows, right = rng.permutation(N_ROWS), rng.random(400) < 0.945
        samples = (Sample.of(rows[:n], n / N_ROWS, N_ROWS) for n in range(80, 401, 10))
        passed.append(
            any(isinstance(find_threshold(rank, right[: len(one.rows)], one, 0.95), Threshold) for one in samples)
        )
    assert np.mean(passed) <= 0.06


def test_too_few_checks_say_how_many_more_would_do():
    def found(n):
        return find_threshold(1 - (1 - CONFIDENCE) / 20, np.ones(n), Sample.of(np.arange(n), n / N_ROWS, N_ROWS), 0.95)

    assert isinstance(found(30), ChecksNeeded) and isinstance(found(30 + found(30).more), Threshold)
    assert 30 + found(30).more <= 140
    assert find_threshold(CONFIDENCE, np.zeros(99), Sample.of(np.arange(99), 0.05, N_ROWS), 0.95).more is None


def test_rows_that_joined_a_group_after_its_checks_are_allowed_for():
    rows = np.append(np.arange(60), np.arange(100, 2000, 40))
    sample, among = Sample.of(rows, np.where(rows < 60, 1, 1 / 40), N_ROWS), np.arange(N_ROWS) < 66
    assert mean(rows < 60, sample, among=among).lower <= 60 / 66
