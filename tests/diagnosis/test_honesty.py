"""Inputs on which a result could look better than it is, and the measures of accuracy. All are simulated."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import precision_recall_fscore_support

import dimly
from dimly.supervision.evidence import resolve_evidence
from dimly.supervision.splitting import StatementFolds

from helpers import blobs, flip

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")


def diagnosed(X, y, model="linear"):
    return dimly.diagnose(dimly.WeakClassifier(model).fit(X, y), X, y)


def some(truth, count, **keywords):
    return dimly.labels(np.where(np.arange(len(truth)) < count, truth, None), **keywords)


@pytest.mark.parametrize("spread", [9, 3])
def test_weak_features_do_not_overrule_a_good_noisy_source(spread):
    X, truth = blobs(500, spread=spread)
    given = flip(truth, 0.15, np.random.default_rng(0))
    model = dimly.WeakClassifier().fit(X, dimly.labels(given, noise="estimate"))
    assert np.mean(model.posterior_.argmax(axis=1) == truth) > np.mean(given == truth) - 0.02


@pytest.mark.parametrize(("n_labels", "status"), [(0, "good"), (2, "caution"), (5, "caution"), (9, "good")])
def test_a_few_labels_beside_good_rules_do_not_condemn_the_model(n_labels, status):
    X, truth = blobs(300, spread=0.5)
    y = dimly.rules({k: np.where((truth == k) & (np.arange(300) % 2), k, None) for k in range(3)})
    diagnosis = diagnosed(X, y + some(truth, n_labels))
    assert diagnosis.judgement.status == status and diagnosis.score.n_units == (n_labels or 150)


def test_repeated_noise_is_not_taken_for_signal():
    rng = np.random.default_rng(0)
    rows = np.append(np.arange(300), np.arange(150))
    diagnosis = diagnosed(rng.normal(size=(300, 8))[rows], rng.integers(3, size=300)[rows], "kernel")
    assert diagnosis.judgement.status == "bad" and "150 rows have the same features" in diagnosis.verdict


def test_identical_rows_share_a_fold():
    evidence = resolve_evidence(dimly.labels(np.arange(200) % 2), 200)
    folds = StatementFolds(evidence, 5, np.random.default_rng(0), np.arange(200) % 100)
    fold = folds.fold_of_unit[folds.unit_of["labels"]]
    assert (fold[:100] == fold[100:]).all() and np.bincount(fold).tolist() == [40] * 5


def test_near_copies_of_texts_are_counted():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{j}" for j in rng.integers(500, size=40)) for _ in range(60)]
    X = pd.DataFrame({"text": texts + [f"{text} thanks" for text in texts[:12]]})
    assert "12 texts are near-duplicates" in diagnosed(X, np.arange(72) % 2).verdict


@pytest.mark.parametrize("kind", ["labels", "votes"])
@pytest.mark.parametrize("stated", [0.2, 0.8])
def test_a_wrong_balance_is_named(kind, stated):
    rng = np.random.default_rng(0)
    truth = (rng.random(500) < 0.2).astype(int)
    y = (
        some(truth, 100)
        if kind == "labels"
        else dimly.votes(np.column_stack([flip(truth, 0.2, rng) for _ in range(3)]))
    )
    diagnosis = diagnosed(rng.normal(size=(500, 2)) + truth[:, None], y + dimly.balance({1: stated}))
    assert ("contradicts" in diagnosis.judgement.headline) == (stated == 0.8)


def test_one_wild_number_costs_nothing_and_is_named(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.uniform(18, 80, 1000), "other": rng.normal(size=1000)})
    truth, wild = X["age"] + rng.normal(0, 10, 1000) > 50, X.copy()
    wild.loc[7, "age"] = 999999
    with pytest.warns(dimly.DimlyWarning, match="'age' lie very far"):
        dimly.WeakClassifier("linear").fit(wild, truth).save(tmp_path / "model")
    clean = dimly.WeakClassifier("linear").fit(X, truth)
    assert np.abs(dimly.load(tmp_path / "model").predict_proba(X) - clean.predict_proba(X)).max() < 0.06


@pytest.mark.parametrize("each", [30, 100])
def test_far_unlabelled_rows_do_not_flatten_the_near_ones(each):
    rng = np.random.default_rng(0)
    near = rng.normal(0, 0.3, (2 * each, 2)) + np.tile([[-2, 0], [2, 0]], (each, 1))
    fits = (
        dimly.WeakClassifier().fit(X, [0, 1] + [None] * (len(X) - 2))
        for X in (near, np.vstack([near, rng.normal(40, 5, (15, 2))]))
    )
    without, beside = (model.probabilities_[: 2 * each : 2, 0].mean() for model in fits)
    assert beside == pytest.approx(without, abs=0.1)


@pytest.mark.parametrize(
    ("X", "y"),
    [(None, dimly.votes({"p": list("ab"), "q": list("ab")})), (blobs(60)[0], np.arange(60) % 56)],
    ids=["votes", "classes"],
)
def test_too_few_statements_are_not_good(X, y):
    assert "too few statements" in diagnosed(X, y).judgement.headline


def test_one_district_gives_its_bounds_and_no_less():
    X, groups = dimly.from_margins(pd.DataFrame({"A": [80], "B": [20]}, index=["d"]))
    diagnosis = diagnosed(X, dimly.counts(groups, {"d": {"X": 90, "Y": 10}}))
    table = diagnosis.shares("kind").query("`class` == 'X'")
    np.testing.assert_allclose(table[["lower", "upper"]], [[0.875, 1], [0.5, 1]])
    assert table["adjusted"] @ [80, 20] == pytest.approx(90) and not len(diagnosis.next)
    np.testing.assert_allclose(diagnosis.districts("kind").query("`class` == 'X'")["share"], table["adjusted"])


def test_the_range_holds_where_rates_move_with_a_districts_make_up():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.05, 0.95, 80)
    people = pd.DataFrame({"A": 1000 * x, "B": 1000 * (1 - x)}).round().rename_axis("d")
    yes = (people * np.column_stack([0.5 + 0.4 * x, 0.1 + 0.4 * x])).round()
    X, groups = dimly.from_margins(people)
    y = dimly.counts(groups, pd.DataFrame({"yes": yes.sum(axis=1), "no": 1000 - yes.sum(axis=1)}))
    table, true = diagnosed(X, y).shares("kind").query("`class` == 'yes'"), (yes.sum() / people.sum()).to_numpy()
    assert ((table["lower"] <= true) & (true <= table["upper"])).all() and np.abs(table["adjusted"] - true).min() > 0.05
    assert (table["upper"] - table["lower"]).mean() < 0.9 * (table["bound_upper"] - table["bound_lower"]).mean()


def test_accuracy_is_measured_on_random_labels_only():
    (X, truth), rng = blobs(900, spread=2.5), np.random.default_rng(0)
    table = np.column_stack([flip(truth, rate, rng) for rate in (0.2, 0.35, 0.5)])
    model = dimly.WeakClassifier("linear").fit(X, y := dimly.votes(table) + some(truth, 200))
    diagnosis = dimly.diagnose(model, X, y)
    found = diagnosis.accuracy
    assert list(found.index) == ["labels", "predictions", "majority vote", "exact labels alone"] and set(
        found["n"]
    ) == {200}
    for name, result, first in (("labels", model.posterior_, 0), ("predictions", model.probabilities_, 200)):
        assert found.loc[name, "lower"] < np.mean((result.argmax(axis=1) == truth)[first:]) < found.loc[name, "upper"]
    assert diagnosis.judgement.colour == "green" and "Labels are about" in diagnosis.verdict
    picked = diagnosed(X, dimly.votes(table) + some(truth, 200, representative=False))
    assert (
        picked.accuracy["n"].max() == 0
        and picked.judgement.colour == "grey"
        and "Accuracy is unknown" in picked.verdict
    )


@pytest.mark.long
def test_shares_hold_however_wrong_the_weak_source_is():
    covered = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        truth = (rng.random(1000) < 0.3).astype(int)
        lenient = np.maximum(truth, rng.random(1000) < 0.4)
        y = dimly.votes(np.column_stack([flip(lenient, 0.05, rng) for _ in range(3)])) + some(truth, 39)
        line = diagnosed(None, y).shares().iloc[1]
        covered += line["lower"] <= truth.mean() <= line["upper"] < line["lower"] + 0.4
    assert covered >= 18


def test_precision_recall_and_what_can_go_unchecked():
    X, truth = blobs(3000, spread=1.8)
    model = dimly.WeakClassifier("linear", alpha=0.01).fit(X[:1000], truth[:1000])
    result = dimly.evaluate(model, X[1000:2000], truth[1000:2000])
    expected = precision_recall_fscore_support(truth[1000:2000], model.predict(X[1000:2000]))[:2]
    np.testing.assert_allclose(result.by_class[["precision", "recall"]].T, expected)
    right, sure = model.predict(X[2000:]) == truth[2000:], model.predict_proba(X[2000:]).max(axis=1)
    for line in result.acceptance[:2].itertuples():
        assert line.rows and line.target <= right[sure >= line.min_confidence].mean() < line.target + 0.05


@pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_weak_category_does_not_overrule_good_labels(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(2, size=800)
    X = np.column_stack([flip(truth, 0.3, rng), rng.normal(size=(800, 4 * (seed % 2)))])
    model = dimly.WeakClassifier().fit(X, dimly.labels(flip(truth, 0.05, rng), noise="estimate"))
    assert np.mean(model.posterior_.argmax(axis=1) == truth) > 0.92


def test_shares_from_votes_allow_for_a_bias_that_the_voters_share():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=3000)
    seen = np.where((truth == 1) & (rng.random(len(truth)) < 0.25), 0, truth)
    y = dimly.votes(np.column_stack([flip(seen, 0.2, rng) for _ in range(3)]))
    shares = diagnosed(None, y).shares()
    assert (shares["lower"] < 1 / 3).all() and (shares["upper"] > 1 / 3).all()
    assert shares["adjusted"][0] > 0.39 and (shares["upper"] - shares["lower"]).max() < 0.5


def test_a_bias_of_the_voters_against_one_group_is_no_difference():
    rng = np.random.default_rng(0)
    truth, group = rng.integers(2, size=4000), rng.choice(["a", "b"], 4000)
    seen = np.where((group == "a") & (rng.random(len(truth)) < 0.2), 0, truth)
    y = dimly.votes(np.column_stack([flip(seen, 0.2, rng) for _ in range(3)]))
    gap = diagnosed(None, y).difference(group, "a", "b").iloc[0]
    assert gap["difference"] > 0.05 and gap["lower"] < 0
