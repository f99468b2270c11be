"""Voters who share errors, confidences, stray answers, and exact labels as the judge. All votes are simulated."""

import numpy as np
import pandas as pd
import pytest

import dimly

from helpers import blobs, flip

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
TRUTH = np.random.default_rng(1).integers(2, size=1500)


def panel(followers, source_error, own_error, independent_error, seed):
    rng = np.random.default_rng(seed)
    source = flip(TRUTH, source_error, rng)
    table = {f"kin_{j}": flip(source, own_error, rng) for j in range(followers)}
    return pd.DataFrame(table | {name: flip(TRUTH, independent_error, rng) for name in ("p", "q")})


def first_labels(count, truth=TRUTH):
    return dimly.labels(np.where(np.arange(len(truth)) < count, truth, None))


def accuracy(y):
    return np.mean(dimly.WeakClassifier().fit(None, y).posterior_.argmax(axis=1) == TRUTH)


@pytest.mark.parametrize("seed", range(3))
def test_exact_labels_expose_a_family(seed, tmp_path):
    table = panel(4, 0.28, 0.05, 0.15, seed)
    dimly.WeakClassifier().fit(None, y := dimly.votes(table) + first_labels(100)).save(tmp_path / "model")
    model = dimly.load(tmp_path / "model")
    right = np.mean(model.posterior_[100:].argmax(axis=1) == TRUTH[100:])
    assert right > 0.83 and model.posterior_[100:].max(axis=1).mean() == pytest.approx(right, abs=0.08)
    assert "'kin_0', 'kin_1', 'kin_2', 'kin_3' are a family" in dimly.diagnose(model, None, y).verdict
    np.testing.assert_allclose(model.predict_posterior(None, dimly.votes(table[100:103])), model.posterior_[100:103])


def test_without_exact_labels_two_camps_are_named():
    y = dimly.votes(panel(5, 0.41, 0.02, 0.1, 0))
    judgement = dimly.diagnose(dimly.WeakClassifier().fit(None, y), None, y).judgement
    (camps,) = (line for line in judgement.findings if "two camps" in line)
    assert judgement.status == "caution" and "'kin_4', against 'p', 'q'" in camps and "exact labels" in camps


def test_independent_voters_are_no_family():
    rng = np.random.default_rng(0)
    y = dimly.votes(np.column_stack([flip(TRUTH, rate, rng) for rate in (0.02, 0.03, 0.2, 0.3, 0.4)]))
    diagnosis = dimly.diagnose(dimly.WeakClassifier().fit(None, y), None, y)
    assert diagnosis.judgement.status == "good" and diagnosis.annotators["family"].isna().all()


def test_a_copy_is_counted_once_on_new_rows_too():
    table = panel(1, 0.3, 0, 0.2, 0).assign(again=lambda table: table["p"])
    model = dimly.WeakClassifier().fit(None, dimly.votes(table))
    np.testing.assert_allclose(model.predict_posterior(None, dimly.votes(table[:5])), model.posterior_[:5])


def test_confidences_help_and_a_confident_random_voter_does_no_harm():
    rng = np.random.default_rng(0)
    margins = np.column_stack([*(2 * TRUTH - 1 + rng.normal(size=(2, 1500))), 20 * rng.normal(size=1500)])
    answers = (margins > 0).astype(int)
    assert accuracy(dimly.votes(answers, confidence=np.abs(margins))) > accuracy(dimly.votes(answers)) + 0.03
    assert accuracy(dimly.votes(answers, confidence=rng.random((1500, 3)))) > accuracy(dimly.votes(answers)) - 0.02
    long = pd.DataFrame(
        {"i": np.arange(4500) // 3, "who": np.arange(4500) % 3, "a": answers.ravel(), "c": np.abs(margins).ravel()}
    )
    by_line = dimly.votes(long, item="i", annotator="who", label="a", confidence="c")
    assert accuracy(by_line) == accuracy(dimly.votes(answers, confidence=np.abs(margins)))


def test_answers_that_are_no_class_are_named_or_dropped():
    table = panel(1, 0.2, 0, 0.2, 0).map(["cat", "dog"].__getitem__)
    table.loc[:59, "p"] = ["Unable to tell.", "error 429", "ABSTAIN", "Let me think"] * 15
    with pytest.warns(dimly.DimlyWarning, match="60 of 4,500.*'Unable to tell.', 'error 429', 'ABSTAIN', 'Let me"):
        dimly.votes(table)
    with pytest.raises(dimly.DimlyError, match=r"row 0.*unknown='abstain'"):
        dimly.votes(table, classes=["cat", "dog"])
    for classes in (None, ["cat", "dog"]):
        with pytest.warns(dimly.DimlyWarning, match="60 of 4,500 answers name no class"):
            (source,) = dimly.votes(table, classes=classes, unknown="abstain").sources
        assert source.classes == ("cat", "dog") and source.ballots.sum() == 4440


def test_a_refusal_is_never_a_class_unless_it_is_declared():
    refusals = ["I'm sorry, but I can't help with that.", "I cannot classify this text", "As an AI, I have no view"]
    answers = {"model": ["I can't log in", "payment error", "sorry", *refusals] * 5}
    with pytest.warns(dimly.DimlyWarning, match="15 of 30 answers name no class"):
        (source,) = dimly.votes(answers).sources
    assert source.classes == ("I can't log in", "payment error", "sorry") and source.ballots.sum() == 15
    assert len(dimly.votes(answers, classes=answers["model"][:6]).sources[0].classes) == 6


def test_krippendorffs_alpha_is_that_of_his_own_example():
    gaps = [[1, 2, 3, 3, 2, 1, 4, 1, 2, 0, 0, 0], [1, 2, 3, 3, 2, 2, 4, 1, 2, 5, 0, 3]]
    gaps += [[0, 3, 3, 3, 2, 3, 4, 2, 2, 5, 1, 0], [1, 2, 3, 3, 2, 4, 4, 1, 2, 5, 1, 0]]
    y = dimly.votes(np.array(gaps).T, missing=0)
    sources = dimly.diagnose(dimly.WeakClassifier().fit(None, y), None, y).sources
    assert sources["krippendorff_alpha"][0] == pytest.approx(0.743, abs=1e-3)


@pytest.mark.parametrize("kind", ["rules", "votes", "soft"])
def test_a_source_that_is_wrong_throughout_is_overruled_by_exact_labels(kind):
    X, truth = blobs(600, spread=1.2)
    wrong = np.digitize(X[:, 1] * X[:, 0], [-1, 1])
    rng = np.random.default_rng(0)
    weak = {
        "rules": dimly.rules({k: np.where(wrong == k, k, None) for k in range(3)}),
        "votes": dimly.votes(np.column_stack([flip(wrong, 0.05, rng) for _ in range(3)])),
        "soft": dimly.soft(0.85 * np.eye(3)[wrong] + 0.05),
    }[kind]
    alone, both = (
        dimly.WeakClassifier("linear").fit(X, y) for y in (first_labels(60, truth), first_labels(60, truth) + weak)
    )
    assert both.score(X, truth) > alone.score(X, truth) - 0.03
    assert np.mean(both.posterior_.argmax(axis=1) == truth) > alone.score(X, truth) - 0.04


def test_a_class_does_not_vanish_silently():
    y = (
        dimly.rules({"broad": ["a"] * 40 + [None] * 60})
        + dimly.labels([None] * 99 + ["c"])
        + dimly.rules({"r": ["b"] * 30 + [None] * 70}, name="more")
    )
    assert any(
        "No row is labelled as 'a'" in note
        for note in dimly.WeakClassifier().fit(None, y + dimly.balance({"a": 0.01})).notes_
    )
