"""Rules and keywords. All the rules here are simulated."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import dimly

from helpers import blobs, flip

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
TRUTH = np.arange(2000) % 2


def rule(label, on_own, on_others, rng, truth=TRUTH):
    return np.where(rng.random(len(truth)) < np.where(truth == label, on_own, on_others), label, -1)


def fitted(y, X=None):
    return dimly.WeakClassifier().fit(X, y)


def accuracy(scores, table):
    best = scores == scores.max(axis=1, keepdims=True)
    return (best[np.arange(len(TRUTH)), TRUTH] / best.sum(axis=1))[(table >= 0).any(axis=1)].mean()


def majority(table):
    return np.column_stack([(table == label).sum(axis=1) for label in (0, 1)])


@pytest.mark.parametrize("build", [dimly.rules, dimly.votes])
def test_a_rare_rule_that_nothing_contradicts_is_believed(build):
    table = [[1, -1, -1]] * 2 + [[-1, 0, -1]] * 8 + [[-1, -1, 0]] * 8 + [[-1, 0, 0]] * 2
    model = fitted(build(table, missing=-1))
    # The rule fires on a tenth of the rows, so it is worth odds of ten to one, less the presumed doubt.
    assert 0.85 < model.posterior_[0, 1] < 10 / 11 and (model.posterior_[2:, 0] > 0.5).all()
    assert any("read as rules" in note for note in model.notes_) == (build is dimly.votes)
    np.testing.assert_allclose(model.predict_posterior(None, build(table[:1], missing=-1)), model.posterior_[:1])
    assert len(model.channels_[build.__name__]) == 6


@pytest.mark.parametrize("build", [dimly.rules, dimly.votes])
def test_more_rules_for_a_class_do_not_make_it_commoner(build):
    rng = np.random.default_rng(0)
    table = np.column_stack([rule(label, 0.45, 0.05, rng) for label in (1, 1, 1, 0)])
    model = fitted(y := build(table, missing=-1))
    assert accuracy(model.posterior_, table) >= accuracy(majority(table), table) - 0.002
    shares = dimly.diagnose(model, None, y).shares()
    assert (shares["lower"] <= 0.5).all() and (shares["upper"] >= 0.5).all()


@pytest.mark.parametrize("build", [dimly.rules, dimly.votes])
def test_a_narrow_rule_beats_a_broad_one_and_is_no_copy_of_it(build):
    rng = np.random.default_rng(0)
    table = np.column_stack([*(rule(label, 0.25, 0.01, rng) for label in (0, 0, 0, 1, 1, 1)), rule(0, 0.9, 0.7, rng)])
    model = fitted(build(table, missing=-1))
    against = (table[:, 3:6] == 1).any(axis=1) & (table[:, :3] < 0).all(axis=1)
    assert (model.posterior_[against, 1] > 0.5).all() and not any("repeats" in note for note in model.notes_)


def test_a_rule_that_is_given_twice_counts_once():
    table = np.column_stack([rule(label, 0.3, 0.05, np.random.default_rng(label)) for label in (0, 1)])
    once, twice = (fitted(dimly.rules(one, missing=-1)) for one in (table, table[:, [0, 1, 1]]))
    np.testing.assert_allclose(twice.posterior_, once.posterior_, atol=1e-6)


@pytest.mark.parametrize("share", [0.5, 0.03], ids=["even", "rare"])
def test_a_crowd_is_not_taken_for_rules(share):
    rng = np.random.default_rng(0)
    truth = (rng.random(600) < share).astype(int)
    table = np.column_stack([np.where(rng.random(600) < 0.02, flip(truth, 0.02, rng), -1) for _ in range(150)])
    spammer = np.where(rng.random(600) < 0.8, 1, -1)
    assert not any(
        "rules" in note for note in fitted(dimly.votes(np.column_stack([table, spammer]), missing=-1)).notes_
    )


def test_a_sparse_matrix_holds_the_same_answers():
    rng = np.random.default_rng(0)
    table = np.column_stack([rule(label, 0.4, 0.05, rng) for label in (0, 1, 1)])
    rows, columns = np.nonzero(table >= 0)
    stored = sparse.coo_array((table[rows, columns], (rows, columns)), table.shape)
    expected = fitted(dimly.rules(table, missing=-1)).posterior_
    for y in (
        dimly.rules(stored),
        dimly.votes(sparse.csr_matrix(table + 1)),
        dimly.votes(sparse.csr_array(table), missing=-1),
    ):
        np.testing.assert_allclose(fitted(y).posterior_, expected, atol=1e-9)


def test_the_model_is_logistic_regression_on_balanced_targets():
    (X, truth), rng = blobs(300, 2, spread=2), np.random.default_rng(0)
    table = np.column_stack([rule(0, 0.6, 0.1, rng, truth), rule(1, 0.15, 0.02, rng, truth)])
    nats = (table >= 0) * -np.log((table >= 0).mean(axis=0))
    targets = nats / np.maximum(nats.sum(axis=1, keepdims=True), 2)
    targets *= targets.sum() / 2 / targets.sum(axis=0)
    scaled = X / np.ptp(X, axis=0)
    peer = LogisticRegression(C=2, tol=1e-10).fit(
        np.vstack([scaled, scaled]), np.repeat([0, 1], 300), targets.T.ravel()
    )
    model = dimly.WeakClassifier("linear", alpha=0.5).fit(X, dimly.rules(table, missing=-1))
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(scaled), atol=1e-4)


@pytest.mark.parametrize("principle", ["likelihood", "min_entropy"])
def test_rules_with_sets_and_for_one_class_alone_teach_a_model(principle):
    (X, truth), rng = blobs(450, spread=1), np.random.default_rng(0)
    table = pd.DataFrame({k: rule(k, own, 0.02, rng, truth) for k, own in enumerate((0.7, 0.2, 0.2))})
    table["either"] = np.where((truth > 0) & (rng.random(450) < 0.3), {1, 2}, None)
    assert dimly.WeakClassifier(principle=principle).fit(X, dimly.rules(table, missing=-1)).score(X, truth) > 0.9
    y = dimly.rules({"only": np.where(table[0] == 0, True, None)}, classes=[False, True])
    assert dimly.WeakClassifier(principle=principle).fit(X, y).score(X, truth == 0) > 0.85


def test_a_balance_sets_the_predicted_shares_and_random_rules_are_found():
    (X, truth), rng = blobs(900, spread=2), np.random.default_rng(0)
    truth = np.minimum(truth, 1)
    table = {
        "a": rule(0, 0.5, 0.05, rng, truth),
        "b": rule(1, 0.3, 0.05, rng, truth),
        "noise": rule(0, 0.3, 0.3, rng, truth),
    }
    y = dimly.rules(table, missing=-1) + dimly.balance({0: 1 / 3, 1: 2 / 3})
    model = fitted(y, X)
    assert np.mean(model.predict(X) == 0) == pytest.approx(1 / 3, abs=0.02)
    assert "the rows of 'noise' have nothing in common" in dimly.diagnose(model, X, y).verdict


def test_the_table_of_rules_by_hand():
    table = {"p": ["a", "a", "a", None, None], "q": ["a", "b", None, "b", None], "idle": [None] * 5}
    y = dimly.rules(table) + dimly.labels(["a", "b", None, None, None])
    diagnosis = dimly.diagnose(fitted(y), None, y)
    found = diagnosis.rules.set_index("rule")[["fires", "coverage", "overlap", "conflicts", "exact_precision"]]
    np.testing.assert_allclose(found, [[3, 0.6, 2 / 3, 1 / 3, 0.5], [3, 0.6, 2 / 3, 1 / 3, 1], [0, 0, *[np.nan] * 3]])
    assert diagnosis.uncovered["row"].tolist() == [4]


@pytest.mark.parametrize(
    ("text", "phrase", "fires"),
    [
        ("Get it FREE!", "free", True),
        ("freedom", "free", False),
        ("top  up\nnow", "Top up", True),
        ("I can’t", "can't", True),
        ("c++ and $5", "c++", True),
        ("a.b", "a*b", False),
        ("STRASSE cafe\u0301", "straße café", True),
        ("我要退款了", "退款", True),
        (None, "none", False),
    ],
)
def test_keywords_match_whole_words_in_any_case(text, phrase, fires):
    assert len(dimly.keywords([text], {"a": [phrase], "b": []}).sources[0]) == fires


def test_a_saved_model_keeps_its_keywords_for_the_posterior_alone(tmp_path):
    texts = pd.DataFrame({"note": [f"{word} thing number {i}" for i in range(30) for word in ("good", "bad", "a")]})
    with pytest.warns(dimly.DimlyWarning, match="no text contains 'no: awful'"):
        y = dimly.keywords(texts["note"], {"yes": ["good"], "no": ["bad", "awful"]})
    fitted(y, texts).save(tmp_path / "model")
    model, new = dimly.load(tmp_path / "model"), pd.DataFrame({"note": ["awful", "plain"]})
    plain, given = model.predict_proba(new), model.predict_posterior(new)
    assert (
        plain[0] == pytest.approx(plain[1]) and given[1] == pytest.approx(plain[1]) and given[0, 0] > plain[0, 0] + 0.1
    )


@pytest.mark.filterwarnings("error::dimly.DimlyWarning")
def test_a_rare_answer_that_sets_also_name_is_no_stray():
    first = ["a", "b"] * 100
    y = dimly.votes({"p": first, "q": first, "r": ["c"] * 6 + ["a|c"] * 4 + first[10:]}, unknown="abstain")
    assert y.sources[0].ballots.sum() == 600
