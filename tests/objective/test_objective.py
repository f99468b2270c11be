"""Gradients against finite differences; likelihoods and posteriors against enumeration."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax

import dimly
from dimly.objective.inference import posterior, statement_losses

from helpers import KINDS, all_losses, blobs, every_kind, objective_of, tally

TRUTH = blobs(24)[1]
SOURCES = every_kind(TRUTH)


def assert_gradient(objective, tolerance=2e-6):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(objective.n_classes, objective.n_rows))
    gradient = objective(scores)[1]
    for direction in rng.normal(size=(3, *scores.shape)):
        slope = (objective(scores + 1e-5 * direction)[0] - objective(scores - 1e-5 * direction)[0]) / 2e-5
        assert (gradient * direction).sum() == pytest.approx(slope, rel=tolerance, abs=20 * tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("principle", "T"), [("likelihood", 1), ("likelihood", 1.5), ("min_entropy", 0.5), ("min_entropy", 0)]
)
def test_gradient_matches_finite_differences(kind, principle, T):
    objective = objective_of(SOURCES[kind], principle=principle)
    objective = objective.at_temperature(T)
    assert_gradient(objective, 1e-4 if kind == "allowed" else 2e-6)


@pytest.mark.parametrize("loss", all_losses(3), ids=lambda loss: type(loss).__name__)
@pytest.mark.parametrize(("T", "upper_bound"), [(0, False), (0.6, False), (0.3, True)])
def test_gradient_under_every_loss(loss, T, upper_bound):
    y = SOURCES["balance"] + SOURCES["group_intervals"] + dimly.unlabelled(TRUTH >= 0)
    objective = objective_of(y, principle="min_entropy", loss=loss, upper_bound=upper_bound)
    objective = objective.at_temperature(T)
    assert_gradient(objective, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("principle", ["likelihood", "min_entropy"])
def test_blocks_do_not_change_the_result(kind, principle):
    scores = np.random.default_rng(1).normal(size=(3, 24))
    whole, split = (objective_of(SOURCES[kind], rows_per_block=size, principle=principle)(scores) for size in (99, 5))
    assert whole[0] == pytest.approx(split[0])
    np.testing.assert_allclose(whole[1], split[1], atol=1e-6)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("principle", ["likelihood", "min_entropy"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_scores_stay_finite(kind, principle, dtype):
    objective = objective_of(SOURCES[kind], principle=principle)
    for scores in (np.random.default_rng(2).choice([-300, 300], size=(3, 24)), np.tile([[300], [-300], [-300]], 24)):
        loss, gradient = objective(scores.astype(dtype))
        assert np.isfinite(loss) and np.isfinite(gradient).all()
        np.testing.assert_allclose(posterior(objective, scores).sum(axis=0), 1)


@pytest.mark.parametrize("kind", ["candidates", "small_counts", "intervals", "presence", "balance"])
def test_the_fitted_objective_at_zero_temperature_is_eq_24(kind):
    y = SOURCES[kind]
    scores = np.random.default_rng(3).normal(size=(3, 24))
    objective = objective_of(y, principle="min_entropy")
    objective = objective.at_temperature(0)
    weights = [(source, source.sizes * (24 if source.is_balance else 1)) for source in y.sources]
    weighted = replace(y, sources=tuple(replace(source, weight=weight) for source, weight in weights))
    mean = objective(scores)[0] / objective.masses[0].sum()
    assert mean == pytest.approx(dimly.information(softmax(scores, axis=0).T, weighted))


def enumerated(eta, likelihood):
    """The probability of the evidence, and the posterior, by a sum over every labelling."""
    n_classes, n_rows = eta.shape
    total, marginals = 0.0, np.zeros_like(eta)
    for labelling in map(np.array, itertools.product(range(n_classes), repeat=n_rows)):
        weight = eta[labelling, np.arange(n_rows)].prod() * likelihood(labelling)
        total += weight
        marginals[labelling, np.arange(n_rows)] += weight
    return total, marginals / total


def result_of(present, found, sensitivity=0.9, specificity=0.8):
    chance = sensitivity if present else 1 - specificity
    return chance if found else 1 - chance


GROUPS, CLASSES = np.array([0, 1, 0, 0, 1, 0]), {"classes": [0, 1, 2]}
TEST = {"sensitivity": 0.9, "specificity": 0.8, **CLASSES}
COUNTS = dimly.counts(GROUPS, {0: {0: 2, 1: 1, 2: 1}, 1: {0: 0, 1: 2, 2: 0}})


def has_counts(z):
    return list(np.bincount(z[GROUPS == 0], minlength=3)) == [2, 1, 1] and all(z[GROUPS == 1] == 1)


CASES = {
    "counts": (COUNTS, has_counts),
    "partial counts": (
        dimly.counts(GROUPS, {0: {1: 1}, 1: {2: 0}}, **CLASSES),
        lambda z: (z[GROUPS == 0] == 1).sum() == 1 and 2 not in z[GROUPS == 1],
    ),
    "counts and rows": (
        COUNTS + dimly.candidates([{0, 1}, None, {2}, None, None, None]) + dimly.labels([None] * 5 + [0], noise=0.2),
        lambda z: has_counts(z) * (z[0] < 2) * (z[2] == 2) * (0.8 if z[5] == 0 else 0.1),
    ),
    "presence": (
        dimly.presence(GROUPS, {0: True, 1: False}, positive=2, **CLASSES),
        lambda z: 2 in z[GROUPS == 0] and 2 not in z[GROUPS == 1],
    ),
    "imperfect tests and a label": (
        dimly.presence(GROUPS, {0: True, 1: False}, positive=2, **TEST) + dimly.labels([1] + [None] * 5),
        lambda z: result_of(2 in z[GROUPS == 0], True) * result_of(2 in z[GROUPS == 1], False) * (z[0] == 1),
    ),
    "presence of several classes": (
        dimly.presence(GROUPS, {0: {0: True, 1: False, 2: True}, 1: {0: False, 1: False}}),
        lambda z: set(z[GROUPS == 0]) == {0, 2} and set(z[GROUPS == 1]) == {2},
    ),
    "imperfect tests for several classes": (
        dimly.presence(GROUPS, {0: {0: True, 1: False}}, **TEST),
        lambda z: result_of(0 in z[GROUPS == 0], True) * result_of(1 in z[GROUPS == 0], False),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("scale", [1, 8])
def test_likelihood_and_posterior_match_enumeration(case, scale):
    y, likelihood = CASES[case]
    scores = scale * np.random.default_rng(4).normal(size=(3, 6))
    total, marginals = enumerated(softmax(scores, axis=0), likelihood)
    objective = objective_of(y)
    assert objective(scores)[0] == pytest.approx(-np.log(total), abs=1e-9)
    np.testing.assert_allclose(posterior(objective, scores), marginals, atol=1e-9)


def test_posterior_of_a_chain_of_overlapping_pools_matches_enumeration():
    pools = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1]])
    found = {0: True, 1: True, 2: False}
    y = dimly.presence(dimly.Groups(pools, range(3)), found, sensitivity=0.9, specificity=0.8)
    scores = np.random.default_rng(5).normal(size=(2, 6))
    _, marginals = enumerated(
        softmax(scores, axis=0), lambda z: np.prod([result_of(pools[i] @ z > 0, found[i]) for i in found])
    )
    np.testing.assert_allclose(posterior(objective_of(y), scores), marginals, atol=1e-4)


def test_saddle_point_follows_the_binomial():
    y = dimly.counts(["g"] * 1000, {"g": {"a": 300, "b": 700}})
    objective = objective_of(y)
    gaps = [
        objective(np.log(np.tile([[rate], [1 - rate]], 1000)))[0] + stats.binom.logpmf(300, 1000, rate)
        for rate in (0.1, 0.3, 0.6)
    ]
    assert np.ptp(gaps) < 1e-6 and abs(gaps[0]) < 0.5


def test_a_membership_is_that_many_identical_rows():
    scores, people = np.random.default_rng(6).normal(size=(2, 3)), [200, 90, 310]
    table = {"g": {"a": 250, "b": 350}}
    cells = objective_of(dimly.counts(dimly.Groups([people], ["g"]), table))(scores)[0]
    assert cells == pytest.approx(objective_of(dimly.counts(["g"] * 600, table))(np.repeat(scores, people, axis=1))[0])


def test_a_survey_is_multinomial():
    scores = np.random.default_rng(7).normal(size=(3, 6))
    y = dimly.proportions(["g"] * 6, {"g": {0: 0.5, 1: 0.3, 2: 0.2}}, sample_size=20)
    expected = stats.multinomial.logpmf([10, 6, 4], 20, softmax(scores, axis=0).mean(axis=1))
    assert objective_of(y)(scores)[0] == pytest.approx(-expected)


def test_two_thousand_votes_on_a_row_and_a_bag_of_100_000_stay_finite():
    rng = np.random.default_rng(8)
    truth = (rng.random(100_000) < 0.3).astype(int)
    votes = pd.DataFrame({"row": 0, "who": np.arange(2000), "said": rng.integers(2, size=2000)})
    y = (
        dimly.counts(np.zeros(100_000), tally(np.zeros(100_000), truth))
        + dimly.presence(np.zeros(100_000), {0: True}, positive=1)
        + dimly.votes(votes, item="row", annotator="who", label="said", index=range(100_000))
    )
    objective = objective_of(y)
    loss, gradient = objective(rng.choice([-300.0, 300.0], size=(2, 100_000)))
    assert np.isfinite(loss) and np.isfinite(gradient).all()
    assert not any(len(placed.term.unsolved()) for placed in objective.batches)


@pytest.mark.parametrize("scale", [0.1, 3, 30, 200])
@pytest.mark.parametrize("noise_sd", [0, 2])
def test_counts_in_single_precision_agree_with_double(scale, noise_sd):
    rng = np.random.default_rng(0)
    groups, truth = np.arange(2000) // 50, rng.choice(5, 2000, p=[0.5, 0.3, 0.15, 0.04, 0.01])
    y, scores = dimly.counts(groups, tally(groups, truth), noise_sd=noise_sd), scale * rng.normal(size=(5, 2000))
    single, double = (objective_of(y)(scores.astype(np.float32).astype(dtype)) for dtype in (np.float32, float))
    assert single[0] == pytest.approx(double[0], rel=2e-5)
    assert np.abs(single[1] - double[1]).mean() < 2e-4


@pytest.mark.parametrize("scale", [1, 5, 40])
@pytest.mark.parametrize("sensitivity", [1, 0.9])
def test_the_gradient_of_joint_presence_is_the_step_to_its_posterior(scale, sensitivity):
    """The one is by inclusion and exclusion, and the other by a recursion. The groups are of unequal sizes."""
    rng = np.random.default_rng(0)
    groups, truth = rng.integers(12, size=70), rng.integers(6, size=70)
    objective = objective_of(dimly.presence(groups, tally(groups, truth) > 0, sensitivity=sensitivity))
    scores = scale * rng.normal(size=(6, 70))
    np.testing.assert_allclose(softmax(scores, axis=0) - objective(scores)[1], posterior(objective, scores), atol=1e-8)


def test_many_rows_in_single_precision_give_the_same_channels_and_losses(monkeypatch):
    scores, results = np.random.default_rng(0).normal(size=(3, 24)), []
    for cells in (0, 10**9):
        monkeypatch.setattr("dimly.objective.row_sources._DOUBLE_CELLS", cells)
        objective = objective_of(SOURCES["votes"] + SOURCES["candidates"])
        sources = objective.row_sources
        channels = sources.run_em(objective.channels, scores[:, sources.rows], 3)
        results.append([*channels["votes"].ravel(), *statement_losses(objective, scores).of_rows])
    assert results[0] != results[1] and results[0] == pytest.approx(results[1], abs=1e-5)
