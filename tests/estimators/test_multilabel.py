"""Several labels a row."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import dimly
from dimly import WeakMultiLabelClassifier
from dimly.features.encoder import Encoder

from helpers import TOPICS, as_sets, read_text_table, refused, run, tagged

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
ROWS, TRUTH, SETS = tagged()
X, QUICK = ROWS[["text"]], {"model": "linear", "alpha": 0.05}


ONE_CLASS_A_ROW = [
    "check_classifiers_train",
    "check_classifiers_one_label",
    "check_estimator_sparse_array",
    "check_estimator_sparse_matrix",
]


@parametrize_with_checks(
    [WeakMultiLabelClassifier(**QUICK)],
    expected_failed_checks=lambda _: dict.fromkeys(ONE_CLASS_A_ROW, "it wants one class a row, and not a 0/1 table"),
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_every_form_of_exact_labels_is_a_classifier_for_each_on_one_encoding(monkeypatch):
    expected = np.column_stack([dimly.WeakClassifier(**QUICK).fit(X, has).predict_proba(X)[:, 1] for has in TRUTH.T])
    calls, encode = [], Encoder.transform_for_training
    monkeypatch.setattr(Encoder, "transform_for_training", lambda *arguments: calls.append(1) or encode(*arguments))
    lists = [[] if one == "none" else one.split("|") for one in SETS]
    for y in (SETS, dimly.labels(SETS), lists, TRUTH, pd.DataFrame(TRUTH, columns=list(TOPICS))):
        np.testing.assert_allclose(
            WeakMultiLabelClassifier("none", **QUICK).fit(X, y).predict_proba(X), expected, atol=1e-6
        )
    assert len(calls) == 5


def test_a_vote_denies_what_it_leaves_out_and_a_rule_or_a_flag_does_not():
    first = np.arange(150) % 2 == 0
    voted = WeakMultiLabelClassifier("none", **QUICK).fit(None, dimly.votes({"p": SETS, "q": SETS}))
    assert np.array_equal(voted.posterior_ > 0.5, TRUTH)
    y = dimly.keywords(X["text"], {"billing": ["refund", "card"], "delivery": ["courier", "box"]})
    y += dimly.positives(TRUTH[:, 2] & first, positive="login", prior=TRUTH[:, 2].mean())
    model = WeakMultiLabelClassifier(model="linear").fit(X, y)
    assert np.mean(model.predict(X) == TRUTH, axis=0).min() > 0.8
    assert model.predict_posterior(pd.DataFrame({"text": ["refund the courier"]}))[0, :2].min() > 0.9
    with pytest.raises(dimly.DimlyError, match="exact labels, votes, rules or positives"):
        model.fit(X, y + dimly.candidates(SETS))


def test_a_voters_record_on_other_labels_counts():
    rng = np.random.default_rng(0)
    truth = rng.random((300, 3)) < [0.4, 0.4, 0.03]
    careless = truth ^ (rng.random(truth.shape) < [0.4, 0.4, 0])
    votes = {"careless": as_sets(careless)} | {
        name: as_sets(truth ^ (rng.random(truth.shape) < 0.03)) for name in "pqr"
    }
    tables = WeakMultiLabelClassifier("none").fit(None, dimly.votes(votes)).estimators_[2].channels_["votes"]
    assert tables.loc[("careless", True), True] < tables.loc[("p", True), True]


@pytest.mark.long
def test_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    ROWS.assign(gold=np.where(np.arange(150) < 40, SETS, None), truth=SETS).to_csv("rows.csv", index=False)

    def annotation(who, names):
        return {"completed_by": who, "result": [{"from_name": "topic", "value": {"choices": names.split("|")[::-1]}}]}

    voters = [as_sets(TRUTH ^ (rng.random(TRUTH.shape) < 0.1)) for _ in range(2)]
    tasks = [
        {"id": i, "data": {"id": f"t{i}"}, "annotations": [annotation(j, one[i]) for j, one in enumerate(voters)]}
        for i in range(150)
    ]
    Path("tasks.json").write_text(json.dumps(tasks))
    command = "fit rows.csv --ignore truth --label gold --votes tasks.json --model linear --out out"
    assert "--multi-label" in refused(command, capsys)
    run(command := command + " --multi-label --empty none")
    assert np.mean(read_text_table("out/predictions.csv")["label"] == SETS) > 0.9
    by_label = json.loads(Path("out/summary.json").read_text())["by_label"]
    assert list(by_label) == list(TOPICS) and all(
        one["accuracy"] > 0.85 and one["n"] == 40 for one in by_label.values()
    )
    assert "Each label" in Path("out/report.html").read_text()
    sheet = read_text_table("out/to_label.csv")[:1].assign(answer="Login | billing")
    sheet.to_csv("mine.csv", index=False)
    run(command + " --answers mine.csv --no-diagnose")
    assert read_text_table("out/predictions.csv").set_index("id")["label"][sheet["id"][0]] == "billing|login"
    run("predict out/model.dimly rows.csv --votes tasks.json --out new.csv")
    run("evaluate out/model.dimly rows.csv --label truth --out scores.json")
    assert np.mean(read_text_table("new.csv")["label"] == SETS) > 0.9
    assert all(one["recall"] > 0.8 for one in json.loads(Path("scores.json").read_text())["by_label"])


def test_evidence_in_another_order_than_the_rows_is_refused():
    rows, _, sets = tagged(60)
    model = dimly.WeakMultiLabelClassifier(model="linear", alpha=0.1).fit(rows[["text"]], sets)
    backwards = dimly.votes(pd.DataFrame({"llm": sets})[::-1])
    for call in (model.predict_posterior, lambda X, y: dimly.evaluate(model, X, y)):
        with pytest.raises(dimly.DimlyError, match="different pandas indexes"):
            call(rows[["text"]], backwards)


def test_flags_without_a_class_name_are_one_label():
    y = dimly.positives(TRUTH[:, 0] & (np.arange(150) % 2 == 0), prior=TRUTH[:, 0].mean())
    model = WeakMultiLabelClassifier(**QUICK).fit(X, y + dimly.keywords(X["text"], {"login": ["password"]}))
    assert list(model.classes_) == ["login", "positive"]


def test_the_verdict_asks_for_no_rule_about_a_labels_absence():
    y = dimly.keywords(X["text"], {"billing": ["refund", "card"], "delivery": ["courier", "box"]})
    assert "No rule votes" not in dimly.diagnose(WeakMultiLabelClassifier(**QUICK).fit(X, y), X, y).verdict


def test_the_helpers_for_validation_work_or_say_why_not():
    model = WeakMultiLabelClassifier("none", **QUICK)
    assert np.mean((dimly.cross_val_predict(model, X, SETS, cv=np.int64(2)) > 0.5) == TRUTH) > 0.9
    with pytest.raises(dimly.DimlyError, match="one class a row"):
        dimly.log_likelihood(model.fit(X, SETS), X, SETS)
    with pytest.raises(dimly.DimlyError, match="2 values for 150 rows"):
        model.score(X, SETS, sample_weight=[1, 2])
