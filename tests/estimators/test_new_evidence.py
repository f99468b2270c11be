"""What a fitted model does with evidence that it has not seen: new rows' posterior, and a warm refit."""

import numpy as np
import pandas as pd
import pytest

import dimly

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
