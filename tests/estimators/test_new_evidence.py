"""What a fitted model does with evidence that it has not seen: new rows' posterior, and a warm refit."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dimly
from dimly.fitting.problem import Problem

from helpers import blobs, flip

X, TRUTH = blobs(300, spread=2)
RNG = np.random.default_rng(0)
VOTES = pd.DataFrame({name: flip(TRUTH, rate, RNG) for name, rate in zip("pqr", (0.1, 0.3, 0.5), strict=True)})


@pytest.mark.parametrize("features", [X, None], ids=["features", "none"])
def test_the_posterior_of_new_rows_is_bayes_rule_also_from_a_file(features, tmp_path):
    dimly.WeakClassifier("linear", alpha=1).fit(features, dimly.votes(VOTES, name="crowd")).save(tmp_path / "model")
    model, new = dimly.load(tmp_path / "model"), None if features is None else X[:3]
    tables = model.channels_["crowd"]
    y = dimly.votes({"p": [2, None, None], "stranger": [None, 1, None]})
    joint = model.probabilities_[:3] * [tables.loc["p"][2], tables.groupby("true").mean()[1], [1, 1, 1]]
    np.testing.assert_allclose(model.predict_posterior(new, y), joint / joint.sum(axis=1, keepdims=True), atol=1e-6)
    with pytest.raises(dimly.DimlyError, match="names 7"):
        model.predict_posterior(new, dimly.labels([7, 0, 1]))


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("name", ["auto", "kernel", "graph", "laplacian", "mixture", "trees"])
def test_a_warm_refit_does_not_search_and_is_as_accurate_as_a_cold_one(name, monkeypatch):
    before = dimly.votes(VOTES)
    after = before + dimly.labels(np.where(np.arange(300) < 20, TRUTH, None))
    alpha = "auto" if name == "auto" else 0.1
    model = dimly.WeakClassifier(name, alpha=alpha, warm_start=True).fit(X, before)
    cold, penalties = (
        dimly.WeakClassifier(name, alpha=alpha).fit(X, after),
        [one.penalty for one in model.state_.recipes],
    )
    monkeypatch.setattr(Problem, "search", None)
    model.fit(X, after)
    assert [one.penalty for one in model.state_.recipes] == penalties
    assert (model.posterior_[:20].argmax(axis=1) == TRUTH[:20]).all()
    warm_accuracy, cold_accuracy = (np.mean(one.posterior_.argmax(axis=1) == TRUTH) for one in (model, cold))
    assert warm_accuracy > cold_accuracy - 0.04


def test_a_warm_start_takes_a_saved_model_and_more_rows_but_searches_for_new_classes(tmp_path):
    dimly.WeakClassifier("linear", alpha=1).fit(X[:200], TRUTH[:200]).save(tmp_path / "model")
    model = dimly.load(tmp_path / "model").set_params(warm_start=True).fit(X, TRUTH)
    np.testing.assert_allclose(model.predict_proba(X), clone(model).fit(X, TRUTH).predict_proba(X), atol=0.05)
    assert model.fit(X, TRUTH == 0).classes_.tolist() == [False, True]
