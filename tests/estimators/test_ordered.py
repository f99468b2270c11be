"""Ordered classes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.fft import dct
from scipy.special import log_softmax

import dimly

from helpers import read_text_table, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
NAMES = np.array(["poor", "fair", "good", "great"])


def rated(n_rows=400):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 3))
    truth = np.digitize(X[:, 0] + 0.3 * rng.normal(size=n_rows), [-0.7, 0, 0.7])
    votes = {
        name: np.clip(np.round(truth + lean + 0.5 * rng.normal(size=n_rows)), 0, 3).astype(int)
        for name, lean in (("kind", 0.8), ("fair", 0), ("harsh", -0.8))
    }
    return X, truth, pd.DataFrame(votes).mask(rng.random((n_rows, 3)) < 0.4)


def test_voters_have_their_own_leniency():
    _, truth, votes = rated()
    model = dimly.WeakClassifier(order=range(4)).fit(None, dimly.votes(votes))
    given = (model.channels_["votes"] @ np.arange(4)).xs(1, level="true")
    assert given["kind"] > 1.5 and given["harsh"] < 0.6 and abs(given["fair"] - 1) < 0.3
    voted = votes.notna().any(axis=1).to_numpy()
    ours, median = (
        np.abs(one - truth)[voted].mean()
        for one in (model.posterior_.argmax(axis=1), np.floor(votes.median(axis=1) + 0.5))
    )
    assert ours < median - 0.05


def test_the_penalty_draws_neighbours_together():
    X, truth, _ = rated(60)
    X = (X - X.mean(axis=0)) / np.ptp(X, axis=0)
    roughness = np.array([1, 1, 8, 27]) * np.mean([1, 1 / 8, 1 / 27])

    def penalised(x):
        weights = x[:12].reshape(4, 3)
        logp = log_softmax(X @ weights.T + x[12:], axis=1)
        return -logp[range(60), truth].sum() + 0.05 * roughness @ (dct(weights, norm="ortho", axis=0) ** 2).sum(axis=1)

    model = dimly.WeakClassifier("linear", alpha=0.1, order=NAMES).fit(X, NAMES[truth])
    assert model.objective_ == pytest.approx(optimize.minimize(penalised, np.zeros(16)).fun, rel=1e-6)


def test_bounds_are_sets_and_the_order_is_checked():
    y = dimly.candidates(["at least 3", "< 2", 2], classes=[1, 2, 3, 4])
    assert y.sources[0].class_masks().astype(int).tolist() == [[0, 0, 1, 1], [1, 0, 0, 0], [0, 1, 0, 0]]
    with pytest.raises(dimly.DimlyError, match="lacks 'c'"):
        dimly.WeakClassifier(order=["a", "b"]).fit(np.eye(3), ["a", "b", "c"])


def test_expected_values_and_errors_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, truth, votes = rated()
    table = votes.map(lambda k: NAMES[int(k)], na_action="ignore").add_prefix("by_").assign(x=X[:, 0])
    table.assign(
        gold=np.where(np.arange(400) < 80, NAMES[truth], None), hint=np.where(truth > 1, "at least good", None)
    ).to_csv("rows.csv", index=False)
    run("fit rows.csv --vote by_* --label gold --candidates hint --order poor,fair,good,great --model linear --out out")
    assert np.corrcoef(read_text_table("out/predictions.csv")["expected"].astype(float), truth)[0, 1] > 0.9
    accuracy = json.loads(Path("out/summary.json").read_text())["accuracy"]
    assert accuracy["labels"]["mae"] < accuracy["majority vote"]["mae"]
    run("evaluate out/model.dimly rows.csv --label gold --out scores.json")
    model = dimly.load("out/model.dimly")
    errors = np.abs(pd.Index(NAMES).get_indexer(model.predict(table[:80])) - truth[:80])
    assert json.loads(Path("scores.json").read_text())["mean_absolute_error"] == pytest.approx(errors.mean())
    assert 1 < model.predict_expected(table).min() < model.predict_expected(table).max() < 4
