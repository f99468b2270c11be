"""Small inputs that trip tools of this kind, each with its right answer."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, KFold

import dimly
from dimly import DimlyWarning, WeakClassifier
from dimly.objective.compiled import Objective

from helpers import TWO_BLOBS, blobs, flip, objective_of, tally


def test_a_marker_says_nothing_once_named():
    model = WeakClassifier().fit(TWO_BLOBS, dimly.labels(["cat", None, np.nan, "dog", "", -1], missing=-1))
    assert model.classes_.tolist() == ["cat", "dog"]
    assert model.classes_[model.posterior_.argmax(axis=1)].tolist() == ["cat"] * 3 + ["dog"] * 3
    assert np.count_nonzero(model.posterior_.max(axis=1) < 1) == 4


ISLAND = np.vstack([TWO_BLOBS, 100 + np.arange(15)[:, None] / 100])
ONE_EACH = ["a", None, None, "b"] + [None] * 17


@pytest.mark.parametrize("model", ["auto", "linear", "kernel", "graph", "mixture", "trees"])
def test_rows_far_from_all_evidence_get_finite_probabilities(model):
    probabilities = WeakClassifier(model).fit(ISLAND, ONE_EACH).predict_proba(np.vstack([ISLAND, [[1000]]]))
    assert np.isfinite(probabilities).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_the_graph_gives_an_island_the_prior_and_the_laplacian_refuses_new_rows():
    graph = WeakClassifier("graph").fit(ISLAND, ONE_EACH)
    np.testing.assert_allclose(graph.predict_proba([[100.05], [1000]]), 0.5, atol=0.02)
    assert graph.predict(TWO_BLOBS).tolist() == list("aaabbb")
    laplacian = WeakClassifier("laplacian").fit(ISLAND, ONE_EACH)
    assert laplacian.predict(TWO_BLOBS).tolist() == list("aaabbb")
    with pytest.raises(dimly.DimlyError, match=r"laplacian.*row 1"):
        laplacian.predict([[0], [1000]])


def test_scoring_skips_unlabelled_rows():
    X, truth = blobs(100, 2)
    y = np.where(np.isin(np.arange(100), np.argsort(truth, kind="stable")[40:60]), truth, np.nan)
    search = GridSearchCV(WeakClassifier("linear"), {"alpha": [0.01, 0.1]}, cv=KFold(3, shuffle=True, random_state=0))
    assert search.fit(X, y).best_score_ == 1


def test_soft_labels_are_not_hardened():
    model = WeakClassifier().fit(np.ones((50, 2)), dimly.soft(np.tile([0.7, 0.3], (50, 1))))
    np.testing.assert_allclose(model.predict_proba([[1, 1]]), [[0.7, 0.3]], atol=1e-3)
    np.testing.assert_allclose(model.posterior_[0], [0.7, 0.3], atol=1e-3)


def test_a_class_missing_from_a_fold_keeps_its_column():
    X = np.repeat([[0.0], [5], [10]], [10, 10, 1], axis=0)
    y = dimly.labels(["a"] * 10 + ["b"] * 10 + ["c"], classes=list("abcd"))
    for train, _ in dimly.EvidenceKFold(3).split(X, y):
        assert WeakClassifier().fit(X[train], y[train]).classes_.tolist() == list("abcd")
    probabilities = dimly.cross_val_predict(WeakClassifier(), X, y, cv=3)
    assert probabilities.shape == (21, 4) and probabilities[:20].argmax(axis=1).tolist() == [0] * 10 + [1] * 10


def test_an_idle_annotator_has_no_table():
    votes = {"p": [0, 0, None, 1, 1, 1], "q": [0, 0, None, 1, 1, 0], "idle": [None] * 6}
    model = WeakClassifier().fit(TWO_BLOBS, dimly.votes(votes))
    assert set(model.channels_["votes"].index.get_level_values("annotator")) == {"p", "q"}
    assert model.posterior_[2].argmax() == 0


def test_a_lone_source_learns_and_says_that_its_accuracy_is_assumed():
    with pytest.warns(DimlyWarning, match="accuracy is assumed"):
        model = WeakClassifier().fit(TWO_BLOBS, dimly.votes({"only": [0, 0, None, 1, 1, None]}))
    assert model.predict(TWO_BLOBS).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("seed", range(12))
def test_unanimous_rows_keep_their_label(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(2, size=30)
    votes = np.column_stack([flip(truth, 0.1, rng) for _ in range(3)])
    model = WeakClassifier(random_state=seed).fit(rng.normal(size=(30, 2)) if seed % 2 else None, dimly.votes(votes))
    unanimous = np.ptp(votes, axis=1) == 0
    assert (model.posterior_.argmax(axis=1) == votes[:, 0])[unanimous].all()


@pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
@pytest.mark.parametrize("apart", [False, True])
def test_copies_are_named_and_counted_once(apart):
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=500)
    rules = {"good": flip(truth, 0.15, rng), "fine": flip(truth, 0.15, rng), "poor": flip(truth, 0.4, rng)}
    copies = {f"copy{i}": rules["poor"] for i in range(4)}
    y = dimly.votes(rules) + dimly.votes(copies) if apart else dimly.votes(rules | copies)
    with pytest.warns(DimlyWarning, match="'copy3'.*repeats"):
        model = WeakClassifier().fit(None, y)
    once = WeakClassifier().fit(None, dimly.votes(rules)).posterior_
    assert np.mean(model.posterior_.argmax(axis=1) == once.argmax(axis=1)) > 0.98


def test_negative_evidence_leaves_the_last_class():
    model = WeakClassifier().fit(None, dimly.excluded(["a|b"], classes=list("abc")))
    assert model.posterior_.tolist() == [[0, 0, 1]]


def test_a_tie_stays_a_tie():
    model = WeakClassifier().fit(None, dimly.votes({"p": ["cat"], "q": ["dog"]}))
    np.testing.assert_allclose(model.posterior_, 0.5)


def test_rules_that_give_only_one_answer_still_teach():
    X, truth = blobs(200, 2)
    rng = np.random.default_rng(0)
    rules = {f"says {k}": np.where((truth == k) & (rng.random(200) < 0.2 + 0.5 * k), k, None) for k in (0, 1)}
    with pytest.warns(DimlyWarning, match="read as rules"):
        assert WeakClassifier("linear").fit(X, dimly.votes(rules)).score(X, truth) > 0.97


def test_positives_only():
    X = np.repeat([5.0, 0.0], 100)[:, None] + np.random.default_rng(0).normal(0, 0.3, (200, 1))
    flags = np.arange(200) < 20
    probabilities = WeakClassifier().fit(X, dimly.positives(flags, prior=0.5)).predict_proba([[5], [0]])
    assert probabilities[0, 1] > 0.9 and probabilities[1, 1] < 0.1
    with pytest.warns(DimlyWarning, match="not determined"):
        WeakClassifier("linear").fit(X, dimly.positives(flags))


def test_bags_of_1_3_and_500():
    bags = np.repeat(["one", "three", "many"], [1, 3, 500])
    X = np.random.default_rng(0).normal(size=(504, 1)) + 6 * np.isin(np.arange(504), [0, 2])[:, None]
    model = WeakClassifier().fit(X, dimly.presence(bags, {"one": True, "three": True, "many": False}))
    assert model.posterior_[0, 1] == 1 and model.posterior_[2, 1] > 0.9 and model.posterior_[4:, 1].max() == 0
    assert model.predict_presence(X, bags).loc["three", True] > 0.5


def test_one_iteration_is_not_converged():
    with pytest.warns(DimlyWarning, match="not converged"):
        assert not WeakClassifier("linear", alpha=0.01, max_iter=1).fit(*blobs()).converged_


def test_a_negative_noisy_count_is_not_clipped():
    def rate(count):
        y = dimly.counts([0] * 100 + [1] * 100, {0: {"a": count}, 1: {"a": 20}}, noise_sd=9, classes=["a", "b"])
        return WeakClassifier().fit(None, y).probabilities_[0, 0]

    assert 0 < rate(-2) < rate(0) - 0.005
    alone = WeakClassifier().fit(None, dimly.counts([0] * 100, {0: {"a": -2}}, noise_sd=9, classes=["a", "b"]))
    assert 0 <= alone.posterior_[0, 0] < 0.02


def test_pooled_prevalence():
    pools = np.arange(50) // 5
    model = WeakClassifier().fit(None, dimly.presence(pools, pools < 2, per_row=True))
    assert model.predict_shares(None, ["all"] * 50).loc["all", True] == pytest.approx(0.0436, abs=1e-4)


def test_the_posterior_respects_the_margins():
    X, groups = dimly.from_margins(pd.DataFrame({"A": [80], "B": [20]}, index=["d"]))
    support = WeakClassifier().fit(X, dimly.counts(groups, {"d": {"X": 90, "Y": 10}})).posterior_[:, 0]
    assert 0.875 <= support[0] <= 1 and support @ [80, 20] == pytest.approx(90)


def test_districts_that_vary_more_than_their_people_explain():
    rng = np.random.default_rng(0)
    share, size = rng.uniform(0.05, 0.8, 150), np.round(rng.lognormal(8, 1.5, 150))
    people = pd.DataFrame({"A": share * size, "B": (1 - share) * size}).rename_axis("district")
    rates = 1 / (1 + np.exp(-(rng.normal(0, 0.4, (150, 2)) + np.array([1.0, -1.0]))))
    yes = (people * rates).sum(axis=1)
    X, groups = dimly.from_margins(people)
    model = WeakClassifier().fit(X, dimly.counts(groups, pd.DataFrame({"no": size - yes, "yes": yes})))
    np.testing.assert_allclose(model.probabilities_[:2, 1], rates.mean(axis=0), atol=0.04)


def test_an_estimated_noise_table_is_near_the_true_one():
    X, truth = blobs(1500)
    with pytest.warns(DimlyWarning, match="assumed"):
        model = WeakClassifier().fit(X, dimly.labels(flip(truth, 0.3, np.random.default_rng(0)), noise="estimate"))
    np.testing.assert_allclose(np.diag(model.channels_["labels"]), 0.7, atol=0.05)
    assert model.probabilities_[np.arange(1500), truth].mean() > 0.95


def test_dependent_bags_give_no_prevalence():
    X, truth = blobs(300, 2, spread=2)
    bags = np.argsort(np.argsort(truth + np.arange(300) / 600)) // 10
    copies = X[np.unique(bags, return_index=True)[1]][bags]
    model = WeakClassifier("linear").fit(copies, dimly.presence(bags, tally(bags, truth)[1] > 0, dependence=1))
    with pytest.raises(dimly.DimlyError, match="no prevalence"):
        model.predict_shares(copies, bags)
    first = np.unique(bags, return_index=True)[1]
    np.testing.assert_allclose(model.predict_presence(copies, bags).sort_index(), model.predict_proba(copies[first]))


@pytest.mark.parametrize("copies", [False, True])
def test_dependence_is_chosen_on_held_out_bags(copies):
    rng = np.random.default_rng(0)
    bags = np.repeat(np.arange(300), rng.choice([1, 12], 300))
    X = rng.normal(size=(len(bags), 1))[bags if copies else slice(None)]
    positive = (rng.random(len(bags))[bags if copies else slice(None)] < 1 / (1 + np.exp(2 - 2 * X[:, 0]))).astype(int)
    y = dimly.presence(bags, tally(bags, positive)[1] > 0, dependence="auto")
    assert WeakClassifier("linear").fit(X, y).dependence_ == copies


def test_annealing_rescues_the_papers_objective_from_its_first_guess():
    X, truth = load_digits(return_X_y=True)
    sets = (np.random.default_rng(0).random((1200, 10)) < 0.7) | np.eye(10, dtype=bool)[truth[:1200]]
    model = WeakClassifier("linear", "min_entropy", alpha=0.3).fit(X[:1200], dimly.candidates(sets))
    assert model.score(X[1200:], truth[1200:]) > 0.85


def test_one_label_a_class_and_the_balance_label_the_digits():
    X, truth = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    known = np.isin(np.arange(len(X)), order[np.unique(truth[order], return_index=True)[1]])
    y = dimly.labels(np.where(known, truth, None)) + dimly.balance(dict.fromkeys(range(10), 0.1))
    with_rows, without = (WeakClassifier(unlabelled=rule).fit(X, y) for rule in ("auto", "ignore"))
    assert with_rows.model_ == "graph"
    assert with_rows.score(X, truth) > max(0.88, without.score(X, truth))


@pytest.mark.long
def test_more_effort_does_more_work_and_each_effort_repeats(monkeypatch):
    X, truth = load_digits(return_X_y=True, n_class=4)
    y, steps = dimly.labels(flip(truth, 0.2, np.random.default_rng(0))[:560], noise=0.2), []
    evaluate = Objective.evaluate
    monkeypatch.setattr(Objective, "evaluate", lambda *arguments: steps.append(1) or evaluate(*arguments))
    work = []
    for effort in ("quick", "normal", "thorough"):
        steps.clear()
        model = WeakClassifier(effort=effort).fit(X[:560], y)
        work.append(len(steps))
        assert model.score(X[560:], truth[560:]) > 0.85
    assert 3 * work[0] < work[1] < work[2]
    few = [WeakClassifier(effort=one).fit(X[:100], truth[:100]).probabilities_ for one in ("normal", "thorough")]
    np.testing.assert_array_equal(*few)
    once, again = (WeakClassifier(effort="quick").fit(X[:560], y).probabilities_ for _ in range(2))
    np.testing.assert_array_equal(once, again)
    with pytest.raises(dimly.DimlyError, match="Did you mean 'quick'"):
        WeakClassifier(effort="quik").fit(X, truth)


@pytest.mark.parametrize("kind", ["labels", "counts"])
def test_a_start_from_some_blocks_ends_at_the_same_minimum(kind, monkeypatch):
    X, truth = blobs(2400, spread=2)
    bags = np.argsort(np.argsort(X[:, 0] + 3 * np.random.default_rng(0).normal(size=2400))) // 40
    y = dimly.labels(truth) if kind == "labels" else dimly.counts(bags, tally(bags, truth))
    whole = WeakClassifier("linear", alpha=0.5).fit(X, y)
    monkeypatch.setattr("dimly.objective.compiled.block_size", lambda n_rows, n_classes: 80)
    assert objective_of(y).subsample() is not None
    np.testing.assert_allclose(
        WeakClassifier("linear", alpha=0.5).fit(X, y).probabilities_, whole.probabilities_, atol=1e-4
    )
