"""Pairs of rows, and bounds on clusters."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import dimly
from dimly.objective.inference import posterior

from helpers import blobs, flip, objective_of, read_text_table, refused, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")


def random_pairs(truth, count, **keywords):
    ends = np.array([np.random.default_rng(i).choice(len(truth), 2, replace=False) for i in range(count)])
    same = truth[ends[:, 0]] == truth[ends[:, 1]]
    return dimly.pairs(ends[same], ends[~same], n_rows=len(truth), **keywords)


def test_a_chain_has_the_posterior_of_every_labelling():
    scores = np.random.default_rng(0).normal(size=(3, 4))
    eta, objective = (
        softmax(scores, axis=0),
        objective_of(dimly.pairs([(0, 1), (2, 3)], [(1, 2)], n_rows=4, error=0.1, classes=[0, 1, 2])),
    )
    expected = np.zeros((3, 4))
    for c in itertools.product(range(3), repeat=4):
        expected[c, range(4)] += (
            eta[c, range(4)].prod() * np.where([c[0] == c[1], c[2] == c[3], c[1] != c[2]], 0.9, 0.1).prod()
        )
    np.testing.assert_allclose(posterior(objective, scores), expected / expected.sum(axis=0), atol=1e-4)
    agree = eta.T @ eta
    assert objective(scores)[0] == pytest.approx(
        -np.log(0.1 + 0.8 * np.array([agree[0, 1], agree[2, 3], 1 - agree[1, 2]])).sum()
    )


def test_a_long_chain_is_no_single_block_and_changes_nothing():
    (X, truth), rng = blobs(200), np.random.default_rng(0)
    ends = np.column_stack([np.arange(199), np.arange(1, 200)])
    same = np.diff(truth) == 0
    y = (
        dimly.pairs(ends[same], ends[~same], n_rows=200)
        + dimly.labels(flip(truth, 0.2, rng), noise=0.2)
        + dimly.balance({0: 0.5})
    )
    whole, parts, scores = objective_of(y), objective_of(y, rows_per_block=40), rng.normal(size=(3, 200))
    assert max(len(block.rows) for block in parts.blocks) <= 40
    for ours, expected in zip(
        (*parts(scores), *parts.masses, posterior(parts, scores)),
        (*whole(scores), *whole.masses, posterior(whole, scores)),
        strict=True,
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-6)
    direction = rng.normal(size=scores.shape) * 1e-5
    assert parts(scores + direction)[0] - parts(scores - direction)[0] == pytest.approx(
        2 * np.vdot(parts(scores)[1], direction), rel=1e-4
    )
    assert (
        np.mean(dimly.cross_val_predict(dimly.WeakClassifier("linear", alpha=0.1), X, y).argmax(axis=1) == truth) > 0.9
    )


@pytest.mark.parametrize("principle", ["likelihood", "min_entropy"])
def test_pairs_choose_between_two_clusterings(principle):
    rng = np.random.default_rng(0)
    corners = rng.integers(2, size=(200, 2))
    X = corners + 0.1 * rng.normal(size=corners.shape)
    for truth in corners.T:
        labels = dimly.WeakClustering(2, model="linear", n_init=3, principle=principle).fit_predict(
            X, random_pairs(truth, 30)
        )
        assert abs(np.mean(labels == truth) - 0.5) > 0.48


def test_pairs_spread_a_few_labels_and_are_diagnosed():
    X, truth = blobs(150, spread=1.2)
    y = random_pairs(truth, 150, error=0.02) + dimly.labels(
        np.where(np.arange(150) < 6, truth, None), classes=[0, 1, 2]
    )
    model = dimly.WeakClassifier("linear").fit(X, y)
    diagnosis = dimly.diagnose(model, X, y)
    assert (
        model.score(X, truth) > 0.88
        and "has learnt" in diagnosis.verdict
        and set(diagnosis.suspects["source"]) == {"pairs", "labels"}
    )


def test_contradictions_are_named():
    with pytest.raises(dimly.DimlyError, match="'0 & 1', '1 & 2' are the same, but '0 & 2' are different"):
        dimly.pairs([(1, 0), (1, 2)], [(2, 0)], n_rows=3)
    with pytest.raises(dimly.DimlyError, match="the exact labels at their ends differ"):
        dimly.WeakClassifier().fit(np.eye(3), dimly.pairs([(0, 1), (1, 2)], n_rows=3) + dimly.labels(["a", None, "b"]))
    with pytest.raises(dimly.DimlyError, match="pair 0: 3 is not a row"):
        dimly.pairs([(0, 3)], n_rows=3)


@pytest.mark.parametrize("balance", [[(0.45, 0.55)] * 2, {0: (0.5, 0.5)}, dimly.Box([0, 0.48], [0.5, 0.52])])
def test_bounds_hold_exactly(balance):
    X = np.random.default_rng(0).normal(size=(100, 2)) + 30 * (np.arange(100) < 15)[:, None]
    sizes = np.bincount(dimly.WeakClustering(2, balance, "mixture", n_init=1).fit_predict(X))
    assert 45 <= sizes[0] <= 55 and (sizes[0] == 50 or not isinstance(balance, dict))


def test_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"id": list("abcdef"), "x": [0, 0.1, 0.2, 5, 5.1, 5.2], "y": ["u", *[None] * 4, "v"]}).to_csv(
        "rows.csv", index=False
    )
    Path("pairs.csv").write_text("id_a,id_b,same\nc,d,yes\nd,e,yes\na,c,no\n")
    for command in ("cluster rows.csv -k 2 --ignore y", "fit rows.csv --label y"):
        run(command + " --pairs pairs.csv --out out --model linear")
        labels = read_text_table("out/predictions.csv")["label"]
        assert labels[2] == labels[3] != labels[0]
    Path("pairs.csv").write_text("id_a,id_b,same\na,b,1\nb,a,0\n")
    assert "'a & b' are the same" in refused("cluster rows.csv -k 2 --pairs pairs.csv --out out", capsys)
