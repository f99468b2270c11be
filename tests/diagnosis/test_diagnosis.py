"""Verdicts, suspects, sources and intervals."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import confusion_matrix, log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dimly
from dimly.fitting.crossvalidation import CrossValidation

from helpers import KINDS, TWO_BLOBS, blobs, every_kind, flip, tally

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
X, TRUTH = blobs(240, spread=0.9)


def diagnosed(X, y, model="linear", **parameters):
    return dimly.diagnose(dimly.WeakClassifier(model, **parameters).fit(X, y), X, y)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_diagnosed(kind, tmp_path):
    X, truth = blobs()
    y = every_kind(truth)[kind]
    diagnosis = diagnosed(X, y, alpha=0.05)
    observed = [source for source in y.sources if source.kind not in ("balance", "unlabelled")]
    assert len(diagnosis.suspects) == sum(map(len, observed)) and diagnosis.suspects["doubt"].is_monotonic_decreasing
    assert len(diagnosis.sources) == len(y.sources) and "Do not trust" not in diagnosis.verdict
    if diagnosis.has_shares:
        shares = diagnosis.shares()
        assert (shares["lower"] <= shares["share"]).all() and (shares["share"] <= shares["upper"]).all()
        assert shares["share"].sum() == pytest.approx(1)
    dimly.write_report(diagnosis, tmp_path / "report.html")
    assert ">nan<" not in (tmp_path / "report.html").read_text()


def test_a_good_fit_is_trusted_and_a_bad_one_is_not():
    good = diagnosed(X, TRUTH).verdict
    assert not any(phrase in good for phrase in ("not converged", "no better", "not determined")) and "assumes" in good
    assert "no better than the class shares" in diagnosed(X, np.random.default_rng(0).permutation(TRUTH)).verdict
    assert "not converged" in diagnosed(X, TRUTH, max_iter=1).verdict


@pytest.mark.parametrize(
    ("y", "subject"),
    [
        (dimly.coarse(np.where(TRUTH < 2, "pet", "fox"), {"pet": ["cat", "dog"], "fox": []}), "'cat', 'dog'"),
        (dimly.proportions(np.arange(240) % 10, dict.fromkeys(range(10), {"a": 0.5, "b": 0.5})), "'a', 'b'"),  # noqa: RUF024
        (dimly.positives((TRUTH == 0) & (np.arange(240) % 2 == 0)), "prevalence of True"),
        (dimly.presence(np.arange(240) % 10, dict.fromkeys(range(10), True)), "prevalence"),
    ],
)
def test_what_the_labels_leave_open_is_named(y, subject):
    assert f"{subject} is not determined by these labels" in diagnosed(X, y).verdict


def test_nothing_is_learnt_from_pools_that_are_all_negative():
    pools = np.arange(240) // 10
    assert "has learnt" not in diagnosed(X, dimly.presence(pools, pools < 0, per_row=True)).verdict


def test_the_fits_own_folds_are_reused(monkeypatch, tmp_path):
    y = dimly.labels(flip(TRUTH, 0.2, np.random.default_rng(0)), noise=0.2)
    model = dimly.WeakClassifier("linear").fit(X, y)
    model.save(tmp_path / "model")
    refitted = dimly.diagnose(dimly.load(tmp_path / "model"), X, y).score
    widths, original = [], CrossValidation.scores
    monkeypatch.setattr(CrossValidation, "scores", lambda s, r: widths.append(s.learners.X.shape[1]) or original(s, r))
    assert dimly.diagnose(model, X, y).score.model == pytest.approx(refitted.model, abs=0.01)
    assert widths == [0]


def test_a_harmful_source_and_a_copy_are_flagged():
    rng, rows = np.random.default_rng(0), np.arange(240)
    useful = dimly.labels(np.where(rows < 100, TRUTH, None), name="useful")
    few = dimly.labels(np.where((rows >= 100) & (rows < 130), TRUTH, None), name="few")
    swapped = dimly.labels(np.where(rows >= 180, (TRUTH + 1) % 3, None), name="swapped")
    table = diagnosed(X, useful + few + swapped).sources.set_index("source")
    assert table["flag"]["swapped"] == "harms" and table["flag"]["few"] == ""
    assert table["worth"]["swapped"] < 0 and table["worth"].idxmax() != "swapped"
    said = flip(TRUTH, 0.2, rng)
    copied = diagnosed(X, dimly.votes({"p": said, "q": said, "r": flip(TRUTH, 0.2, rng)}))
    assert "'q' of 'votes' is a copy" in copied.sources["flag"][0] and "counted once" in copied.verdict


def test_annotators_get_accuracies_with_intervals_and_idle_ones_get_none():
    rng = np.random.default_rng(1)
    votes = {name: flip(TRUTH, rate, rng) for name, rate in (("good", 0.05), ("fair", 0.3), ("poor", 0.6))}
    diagnosis = diagnosed(X, dimly.votes(votes | {"idle": [None] * 240}))
    table = diagnosis.annotators.set_index("annotator")
    assert list(table.index) == ["poor", "fair", "good", "idle"]
    assert table["count"]["idle"] == 0 and np.isnan(table["accuracy"]["idle"])
    for name, said in votes.items():
        assert table["lower"][name] <= np.mean(said == TRUTH) <= table["upper"][name]
    np.testing.assert_allclose(diagnosis.confusion("poor"), confusion_matrix(TRUTH, votes["poor"]), atol=3)


def test_wrong_labels_and_a_wrong_total_lead_the_suspects():
    labels, bags = (
        np.where(np.arange(240) < 120, TRUTH, None),
        np.where(np.arange(240) < 120, None, np.arange(240) // 20),
    )
    labels[[3, 50]] = (TRUTH[[3, 50]] + 1) % 3
    counts = tally(bags, TRUTH)
    counts.loc[7] = [20, 0, 0]
    top = diagnosed(X, dimly.labels(labels) + dimly.counts(bags, counts)).suspects.head(3)
    assert set(top["row"].dropna()) == {3, 50} and top["group"].dropna().tolist() == [7]
    assert top.dropna(subset="row").sort_values("row")["suggestion"].tolist() == TRUTH[[3, 50]].tolist()


def test_a_hidden_tie_is_high_in_the_review_list():
    said = ["cat", "dog"] * 10
    y = dimly.votes({"p": [*said, "cat"], "q": [*said, "dog"]})
    first = diagnosed(None, y).suspects.iloc[0]
    assert (first["row"], first["given"], first["reason"]) == (20, "cat|dog", "the votes are tied")


def test_a_lone_sources_accuracy_is_said_to_be_assumed():
    assert "accuracy is assumed" in diagnosed(TWO_BLOBS, dimly.votes({"p": [0, 0, None, 1, 1, None]})).verdict


def test_the_next_rows_lie_near_a_boundary_and_pools_keep_to_the_budget():
    rows = np.linspace(0, 1, 200)[:, None]
    y = dimly.labels([0] * 20 + [None] * 160 + [1] * 20)
    wanted = dimly.diagnose(dimly.WeakClassifier("linear").fit(rows, y), rows, y, budget=3).next
    assert len(wanted) == 3 and np.all(np.abs(rows[wanted["row"].to_numpy(dtype=int)] - 0.5) < 0.2)
    pools = dimly.presence(np.arange(50) // 5, np.arange(50) < 15, per_row=True)
    wanted = dimly.diagnose(dimly.WeakClassifier().fit(None, pools), None, pools, budget=12).next
    assert wanted["cost"].tolist() == [5, 5, 1, 1] and set(wanted["group"][:2]) < {0, 1, 2}


@pytest.mark.parametrize(
    ("positive", "pools", "size", "expected"), [(2, 10, 5, (0.0436, 0.0051, 0.1499)), (0, 20, 10, (0, 0, 0.0183))]
)
def test_few_pools_get_the_exact_interval(positive, pools, size, expected):
    pool = np.arange(pools * size) // size
    line = diagnosed(None, dimly.presence(pool, pool < positive, per_row=True)).shares().iloc[1]
    assert line["class"] and tuple(line[["share", "lower", "upper"]]) == pytest.approx(expected, abs=2e-4)


def test_exact_labels_get_the_binomial_interval_and_a_difference():
    site, truth = np.repeat(["n", "s", "w"], 400), np.arange(1200) % 400 < np.repeat([120, 200, 0], 400)
    diagnosis = diagnosed(None, dimly.labels(truth))
    table = diagnosis.shares(site).set_index(["group", "class"])
    wilson = stats.binomtest(120, 400).proportion_ci(method="wilson")
    assert tuple(table.loc[("n", True), ["adjusted", "lower", "upper"]]) == pytest.approx((0.3, *wilson), abs=0.003)
    gap = diagnosis.difference(site, "s", "n").iloc[1]
    assert tuple(gap[["difference", "lower", "upper"]]) == pytest.approx((0.2, 0.133, 0.266), abs=0.006)
    none = diagnosed(None, dimly.labels([False] * 300, classes=[False, True])).shares().iloc[1]
    assert none["lower"] == 0 and none["upper"] == pytest.approx(0.01, abs=0.003)


def test_two_margins_give_bounds_that_need_no_assumption():
    X, groups = dimly.from_margins(pd.DataFrame({"A": [80], "B": [20]}, index=["d"]))
    table = diagnosed(X, dimly.counts(groups, {"d": {"X": 90, "Y": 10}})).shares("kind").set_index(["group", "class"])
    assert tuple(table.loc[("A", "X"), ["bound_lower", "lower", "upper", "bound_upper"]]) == pytest.approx(
        (0.875, 0.875, 1, 1), abs=0.01
    )


def test_districts_that_vary_widen_the_interval():
    rng, groups = np.random.default_rng(0), dimly.Groups(10_000 * np.eye(40), range(40))
    rates = rng.beta(8, 8, 40)
    line = (
        diagnosed(None, dimly.proportions(groups, pd.DataFrame({0: 1 - rates, 1: rates}).rename_axis("d")))
        .shares()
        .iloc[1]
    )
    assert (line["upper"] - line["lower"]) / 2 == pytest.approx(2.02 * stats.sem(rates), rel=0.1)


def test_pipelines_clusterings_and_notebooks():
    pipeline = make_pipeline(StandardScaler(), dimly.WeakClassifier("linear")).fit(X, TRUTH)
    assert (
        "has learnt" in dimly.diagnose(pipeline, X, TRUTH)._repr_html_()
        and "WeakClassifier" in pipeline[-1]._repr_html_()
    )
    clusters = dimly.diagnose(dimly.WeakClustering(3).fit(X), X)
    assert clusters.clusters["rows"].sum() == 240 and "compact" in clusters._repr_html_()


def test_evaluate_agrees_with_scikit_learn():
    X, truth = blobs(200, spread=2)
    model = dimly.WeakClassifier("linear").fit(X, truth)
    result = dimly.evaluate(model, X, np.where(np.arange(200) < 150, truth, None))
    assert result.n_rows == 150 and result.accuracy == model.score(X[:150], truth[:150])
    assert result.log_loss == pytest.approx(log_loss(truth[:150], model.predict_proba(X[:150])))
    np.testing.assert_array_equal(result.confusion, confusion_matrix(truth[:150], model.predict(X[:150])))
