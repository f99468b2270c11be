"""The label model follows its formula, and more evidence does not harm it. All votes are simulated."""

import numpy as np
import pandas as pd
import pytest

import dimly
from benchmarks.reviewer import Reviewer
from benchmarks.sweep import compared, gain_from_checks, hard_rows, posterior_of
from dimly.fitting.effort import EFFORTS
from dimly.kinds.voter_tables import guessing_tables

from helpers import blobs, flip, read_text_table, run, tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")


def texts_with_telling_words(n_rows, rng):
    """Two classes of 80% and 20%. Three texts in four have one of their class's ten words."""
    truth, filler = 1 * (rng.random(n_rows) < 0.2), [f"f{i}x" for i in range(200)]
    telling = [[f"class{label}word{rng.integers(10)}"] * (rng.random() < 0.75) for label in truth]
    return pd.DataFrame({"text": [" ".join([*rng.choice(filler, 8), *word]) for word in telling]}), truth


@pytest.mark.parametrize("n_checks", [0, 40])
def test_the_posterior_is_the_formula_in_the_docstring(n_checks):
    (X, truth), rng = blobs(300, spread=2), np.random.default_rng(0)
    votes = np.column_stack([flip(truth, rate, rng) for rate in (0.2, 0.3, 0.4)])
    checks = dimly.labels(np.where(np.arange(300) < n_checks, truth, None))
    model = dimly.WeakClassifier("linear").fit(X, dimly.votes(votes) + checks)
    stored, posterior = model.state_.label_model, model.predict_posterior(X[-50:], dimly.votes(votes[-50:]))
    assert stored.has_fitted_weights == bool(n_checks)
    learnt, tempering, bias = stored.sources["votes"], stored.tempering, stored.calibration.bias
    discounts = [learnt.numbers.get("voter_weights", {}).get(voter, 1) for voter in range(3)]
    for row, found in zip(range(250, 300), posterior, strict=True):
        z = stored.calibration.scale * np.log(model.predict_proba(X[[row]])[0]) + (0 if bias is None else bias)
        for voter, answer in enumerate(votes[row]):
            w, u = stored.voter_weights.by_voter.get("votes", {}).get(voter, (1, 0))
            z += discounts[voter] * (w * np.log(learnt.tables[voter, :, answer]) + u * (np.arange(3) == answer))
        tempered = np.exp(z / (1 + tempering.correlation * (sum(discounts) - 1)))
        expected = (1 - tempering.doubt) * tempered / tempered.sum() + tempering.doubt * tempering.shares
        # Doubt is held back where it would change the label.
        assert expected.max() < 0.6 or found == pytest.approx(expected, abs=1e-6)


def test_guessing_voters_have_their_accuracy_and_give_each_class_as_often_as_it_occurs():
    shares, accuracy = np.array([0.7, 0.25, 0.05]), np.array([0.6, 0.9])
    tables = guessing_tables(accuracy, np.diag(1e9 * shares)[None])
    np.testing.assert_allclose(np.einsum("k,akk->a", shares, tables), accuracy, atol=1e-6)
    np.testing.assert_allclose(shares @ tables, [shares] * 2, atol=1e-6)


@pytest.mark.long
def test_true_answers_do_not_lower_the_labels_of_a_perfect_model(tmp_path):
    table, truth = texts_with_telling_words(1500, np.random.default_rng(1))
    answer_of = dict(zip(table["text"], np.array(["common", "rare"])[truth], strict=True))
    table.to_csv(tmp_path / "rows.csv", index_label="id")

    def perfect(texts):
        return list(map(answer_of.get, texts))

    def accuracy():
        return np.mean(project.labels["label"] == table["text"].map(answer_of))

    project = dimly.Project(tmp_path / "out")
    project.label(tmp_path / "rows.csv", llm=perfect, describe={"common": "common", "rare": "rare"})
    before = accuracy()
    for count in (20, 80):
        sheet = read_text_table(tmp_path / "out/to_label.csv")
        sheet.loc[: count - 1, "answer"] = sheet["text"][:count].map(answer_of)
        sheet.to_csv(tmp_path / "out/to_label.csv", index=False)
        project.update()
        assert accuracy() > before - 0.005 > 0.95


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
def test_checks_with_unequal_chances_do_not_harm_a_voter_on_the_hard_rows(seed):
    X, truth = texts_with_telling_words(800, rng := np.random.default_rng(seed))
    votes = np.where(hard_rows(X, truth, rng), truth, -1)[:, None]
    gain, error = gain_from_checks(X, truth, votes, posterior_of(X, truth, votes), rng)
    assert gain > -max(0.02, error)


@pytest.mark.parametrize("n_votes", [2, 3])
def test_a_thin_crowd_that_favours_one_answer_is_no_worse_than_its_majority(n_votes):
    gains = []
    for rng in np.random.default_rng(0).spawn(10):
        truth = rng.integers(2, size=110)
        says_yes = np.where(truth[:, None], rng.uniform(0.2, 0.8, 40), rng.uniform(0.05, 0.45, 40))
        is_asked = rng.random((110, 40)).argsort(axis=1) < n_votes
        ours, majority, *_ = compared(None, truth, np.where(is_asked, rng.random((110, 40)) < says_yes, -1))
        gains.append(ours - majority)
    assert np.mean(gains) > -0.01 and min(gains) > -0.08


def test_two_sided_rules_that_favour_one_class_do_not_take_the_other_for_noise():
    gains = []
    for rng in np.random.default_rng(0).spawn(8):
        truth, (tone, length) = rng.integers(2, size=3000), rng.normal(size=(2, 3000))
        sign, columns = 2 * truth - 1, []
        for number, coverage in enumerate([0.7, *rng.uniform(0.07, 0.22, 7)]):
            says = 0.45 * sign + 0.5 * (1 + 0.5 * sign) * tone + rng.normal(size=3000) > rng.uniform(0.4, 1.2)
            firing = rng.normal(size=3000) + (number > 0) * (0.7 * length - 0.4 * sign)
            columns.append(np.where(firing > np.quantile(firing, 1 - coverage), says, -1))
        ours, majority, *_ = compared(None, truth, np.column_stack(columns))
        gains.append(ours - majority)
    assert np.mean(gains) > -0.01 and min(gains) > -0.04


@pytest.mark.long
@pytest.mark.parametrize("source", ["--keywords keywords.csv", "--vote voter"])
def test_a_class_from_the_page_gets_no_row_until_something_speaks_for_it(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, truth = tickets(160)
    rows.assign(voter=np.where(np.arange(160) % 2, truth, None)).to_csv("rows.csv", index=False)
    (tmp_path / "keywords.csv").write_text("class,phrase\nbilling,refund\ndelivery,courier\nlogin,password\n")
    run(f"fit rows.csv {source} {'--ignore voter' * ('keywords' in source)} --out out")
    page, project = Reviewer(), dimly.Project("out")
    assert "error" not in page.call("classes", {"new": "legal"})
    project.update()
    assert "legal" in project.model.classes_ and "legal" not in set(project.labels["label"])
    page.give(0, "legal")
    project.update()
    assert 1 <= np.sum(project.labels["label"] == "legal") <= 4


def test_soft_labels_beside_noisy_ones_are_their_prior():
    truth, rng = np.arange(1000) % 10, np.random.default_rng(0)
    given, logits = flip(truth, 0.08, rng), 3.3 * np.eye(10)[truth] + rng.normal(size=(1000, 10))
    soft = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    y = dimly.labels(given, noise="estimate") + dimly.soft(soft)
    model = dimly.WeakClassifier().fit(None, y)
    assert dimly.diagnose(model, None, y).annotators["accuracy"].isna().all()
    assert np.mean(model.posterior_.argmax(axis=1) == truth) > np.mean(given == truth)


@pytest.mark.parametrize("n_checks", [30, 100])
def test_checks_do_not_harm_a_crowd_with_one_vote_a_row(n_checks):
    rng = np.random.default_rng(0)
    truth, worker = rng.integers(4, size=800), rng.integers(100, size=800)
    votes = np.where(worker[:, None] == np.arange(100), flip(truth, 0.3, rng)[:, None], -1)
    checks = dimly.labels(np.where(np.arange(800) < n_checks, truth, None))
    labels = posterior_of(None, truth, votes, checks).argmax(axis=1)
    assert np.mean((labels == truth)[n_checks:]) > np.mean((votes.max(axis=1) == truth)[n_checks:]) - 0.015


@pytest.mark.long
@pytest.mark.parametrize("n_checks", [0, 150])
def test_on_a_table_too_large_to_search_whole_a_poor_voter_does_not_outweigh_the_model(monkeypatch, n_checks):
    monkeypatch.setitem(EFFORTS, "quick", EFFORTS["quick"]._replace(rows=800))
    rng = np.random.default_rng(0)
    truth, words = rng.integers(8, size=5000), rng.integers(400, size=(5000, 12))
    words[:, :3] = 400 + 60 * truth[:, None] + words[:, :3] % 60
    X = pd.DataFrame({"text": [" ".join(f"w{word}" for word in line) for line in words]})
    y = dimly.votes({"llm": flip(truth, 0.3, rng)})
    y = y + dimly.labels(np.where(np.arange(5000) < n_checks, truth, None)) if n_checks else y
    model = dimly.WeakClassifier(effort="quick").fit(X, y)
    assert np.mean(model.posterior_.argmax(axis=1) == truth) > np.mean(model.predict(X) == truth) - 0.02
