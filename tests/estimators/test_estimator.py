"""`WeakClassifier` as a scikit-learn estimator."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dimly
from dimly import WeakClassifier, WeakClustering

from helpers import blobs, every_kind, tally

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
X, TRUTH = blobs(spread=1.5)
SOURCES = every_kind(TRUTH)


@pytest.mark.grid(every=3)
@parametrize_with_checks([WeakClassifier(), WeakClustering(2, n_init=2)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("principle", ["likelihood", "min_entropy"])
def test_exact_labels_give_logistic_regression(n_classes, principle):
    X, truth = blobs(200, n_classes, spread=2)
    X, weight = MinMaxScaler().fit_transform(X), np.random.default_rng(0).uniform(0.2, 3, 200)
    ours = WeakClassifier("linear", principle, alpha=0.3).fit(X, dimly.labels(truth, weight=weight))
    theirs = LogisticRegression(C=1 / 0.3, tol=1e-10).fit(X, truth, weight)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)
    assert dimly.log_likelihood(theirs, X, truth) == pytest.approx(-log_loss(truth, theirs.predict_proba(X)))


@pytest.mark.parametrize("model", ["auto", "kernel", "graph", "mixture"])
def test_units_do_not_matter(model):
    other = X * [1e6, 1e-4] + [1e7, -3]
    one, two = (WeakClassifier(model).fit(rows, SOURCES["candidates"]).predict_proba(rows) for rows in (X, other))
    np.testing.assert_allclose(one, two, atol=2e-3)


@pytest.mark.long
def test_the_order_of_sources_does_not_matter_and_a_seed_repeats():
    parts = [SOURCES[kind] for kind in ("votes", "small_counts", "noisy", "candidates")]
    one, two = (WeakClassifier().fit(X, sum(order)) for order in (parts, parts[::-1]))
    np.testing.assert_array_equal(one.posterior_, two.posterior_)


@pytest.mark.parametrize("model", ["linear", "kernel", "graph"])
def test_sparse_and_dense_agree(model):
    rows = X * (X > 0) + np.random.default_rng(0).random(X.shape) * [1, 0]
    one, two = (WeakClassifier(model, alpha=0.1).fit(form(rows), TRUTH) for form in (np.array, sparse.csc_matrix))
    np.testing.assert_allclose(one.predict_proba(rows), two.predict_proba(sparse.coo_array(rows)), atol=1e-3)


@pytest.mark.long
def test_a_sparse_matrix_too_wide_to_be_dense():
    columns = np.arange(3000) % 30 * 100_000_000 // 3
    wide = sparse.csr_array((np.ones(3000), (np.arange(3000), columns // 100)), shape=(3000, 10_000_000))
    truth = np.arange(3000) % 3
    assert WeakClassifier("linear", alpha=1).fit(wide, truth).score(wide, truth) == 1


def frame():
    rng = np.random.default_rng(0)
    words = np.array(["my card was lost", "please refund this payment", "the app will not open"])
    return pd.DataFrame(
        {
            "amount": np.where(rng.random(120) < 0.2, np.nan, X[:, 0]),
            "count": pd.array([None, *TRUTH[1:] + rng.integers(5, size=119)], dtype="Int64"),
            "colour": np.where(rng.random(120) < 0.7, np.array(["red", "NA", None])[TRUTH], "blue"),
            "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(100 * TRUTH + rng.integers(150, size=120), "D"),
            "note": [f"{words[k]} ticket {i}" for i, k in enumerate(TRUTH)],
            "empty": np.nan,
        }
    )


@pytest.mark.parametrize("columns", [["amount", "count", "empty"], ["colour"], ["when"], ["note"], list(frame())])
def test_every_kind_of_column_is_learnt_from(columns, tmp_path):
    table = frame()[columns]
    model = WeakClassifier("linear").fit(table, TRUTH)
    assert model.score(table, TRUTH) > 0.6
    model.save(tmp_path / "model.dimly")
    reordered = table[columns[::-1]].assign(extra=1)
    np.testing.assert_array_equal(
        dimly.load(tmp_path / "model.dimly").predict_proba(reordered), model.predict_proba(table)
    )


def test_unseen_categories_work_and_missing_columns_are_named():
    model = WeakClassifier("linear").fit(frame(), TRUTH)
    assert np.isfinite(model.predict_proba(frame().assign(colour="mauve", note="unheard words"))).all()
    with pytest.raises(dimly.DimlyError, match="'when'"):
        model.predict(frame().drop(columns="when"))
    with pytest.raises(dimly.DimlyError, match="'amount', row 0: 'ten' is not a number"):
        model.predict(frame().assign(amount="ten"))


@pytest.mark.parametrize(
    ("column", "message"), [(np.arange(120), "looks like an id"), (TRUTH * 7, "gives the label away")]
)
def test_ids_and_leaks_are_pointed_out(column, message):
    with pytest.warns(dimly.DimlyWarning, match=f"'suspect' {message}"):
        WeakClassifier("linear", alpha=1).fit(pd.DataFrame({"x": X[:, 0], "suspect": column}), TRUTH)


def test_a_column_that_only_checked_rows_have_flatters_no_figure():
    rng = np.random.default_rng(0)
    truth, is_checked = rng.integers(2, size=400), rng.random(400) < 0.3
    rows = pd.DataFrame({"noise": rng.normal(size=400), "note": np.where(is_checked, truth, np.nan)})
    y = dimly.labels(np.where(is_checked, truth, None))
    with pytest.warns(dimly.DimlyWarning, match="'note' is filled in only on the checked rows, so it is left out"):
        model = WeakClassifier("linear").fit(rows, y)
    assert dimly.diagnose(model, rows, y).accuracy.loc["predictions", "lower"] < 0.5
    assert model.predict(rows).tolist() == model.predict(rows[["noise"]]).tolist()
    rows.attrs["keep"] = ["note"]
    assert WeakClassifier("linear").fit(rows, y).n_features_in_ == 2


@pytest.mark.parametrize("scoring", [None, dimly.log_likelihood])
def test_pipelines_and_searches_take_supervision(scoring):
    y = SOURCES["small_counts"] + SOURCES["votes"] + dimly.balance({0: 1 / 3})
    pipeline = make_pipeline(StandardScaler(), WeakClassifier("linear"))
    search = GridSearchCV(pipeline, {"weakclassifier__alpha": [0.1, 1e4]}, cv=dimly.EvidenceKFold(3), scoring=scoring)
    assert search.fit(X, y).best_params_ == {"weakclassifier__alpha": 0.1}
    assert np.isfinite(cross_val_score(WeakClassifier("linear"), X, SOURCES["candidates"], cv=3, scoring=scoring)).all()


def test_a_plain_splitter_cannot_cut_groups_and_accuracy_cannot_be_invented():
    with pytest.raises(dimly.DimlyError, match="EvidenceKFold"):
        cross_val_score(WeakClassifier(), X, SOURCES["small_counts"], cv=KFold(3, shuffle=True, random_state=0))
    with pytest.raises((ValueError, TypeError)):
        cross_val_score(WeakClassifier("linear"), X, SOURCES["candidates"], scoring="accuracy", error_score="raise")


def test_folds_keep_overlapping_groups_whole():
    first, second = np.arange(120) // 4, np.arange(120) // 6
    y = dimly.counts(first, tally(first, TRUTH)) + dimly.counts(second, tally(second, TRUTH))
    tests = [test for _, test in dimly.EvidenceKFold(5).split(X, y)]
    assert sorted(np.concatenate(tests)) == list(range(120))
    assert all(set(np.bincount(test // 12)) <= {0, 12} for test in tests)


@pytest.mark.long
def test_auto_finds_a_curved_boundary_without_true_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    truth, bags = (np.hypot(*X.T) > 1.15).astype(int), np.arange(600) // 5
    model = WeakClassifier().fit(X, dimly.counts(bags, tally(bags, truth)))
    assert model.model_ != "linear" and model.score(X, truth) > 0.93


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"model": "liner"}, "'linear'"),
        ({"alpha": -1}, "alpha"),
        ({"principle": "likelihood", "loss": "brier"}, "likelihood.*Brier"),
        ({"max_iter": 0}, "max_iter"),
    ],
)
def test_bad_parameters_are_refused(parameters, message):
    with pytest.raises(dimly.DimlyError, match=message):
        WeakClassifier(**parameters).fit(X, TRUTH)


def test_out_of_fold_probabilities_have_the_models_own_columns():
    X, truth = blobs(60)
    names = np.array(["low", "middle", "high"])[truth]
    model = dimly.WeakClassifier("linear", alpha=0.1, order=["low", "middle", "high"])
    predicted = dimly.cross_val_predict(model, X, names, cv=2).argmax(axis=1)
    assert np.mean(model.fit(X, names).classes_[predicted] == names) > 0.6
    with_other = dimly.WeakClassifier("linear", alpha=0.1, other="none")
    assert dimly.cross_val_predict(with_other, X, names, cv=2).shape == (60, 4)


def test_a_kept_column_may_be_absent():
    X, truth = blobs(60)
    table = pd.DataFrame(X).add_prefix("x")
    table.attrs["keep"] = ["dropped earlier"]
    assert dimly.WeakClassifier("linear", alpha=0.1).fit(table, truth).score(table, truth) > 0.8
