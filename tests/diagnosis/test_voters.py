"""What is said of voters and sources, and when a guarantee ends. All rows and votes are simulated."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dimly
from benchmarks.figures import diagnosed
from benchmarks.reviewer import Reviewer
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.refits import Refits, Removal

from helpers import blobs, flip, read_text_table, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
CLASSES = np.array(["a", "b", "c"])


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def panel_of(error_rates, seed=0, n_rows=1200):
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=n_rows)
    votes = {name: CLASSES[flip(truth, rate, rng)] for name, rate in error_rates.items()}
    return pd.DataFrame(votes, dtype=object), CLASSES[truth], rng


@pytest.mark.parametrize("columns", [["p"], ["p", "q"], ["p", "q", "copy"], ["p", "q", "r"]])
def test_without_checks_it_takes_three_voters_to_show_an_accuracy(columns):
    votes, truth, rng = panel_of({"p": 0.23, "q": 0.3, "r": 0.2}, n_rows=300)
    table = diagnosed(votes.assign(copy=votes["p"])[columns], truth, 0, rng)[0].annotators
    assert set(table["measured_by"]) == {"agreement" if "r" in columns else ""}
    assert table[["accuracy", "lower", "upper"]].notna().eq("r" in columns).all(axis=None)


def test_a_voters_accuracy_is_about_its_own_rows_and_is_the_same_everywhere(capsys):
    votes, truth, rng = panel_of({"model": 0.12})
    is_asked, is_checked = np.arange(1200) % 5 < 2, rng.permutation(1200) < 200
    table = pd.DataFrame({"model": votes["model"].where(is_asked), "checked": np.where(is_checked, truth, "")})
    table.assign(x=rng.normal(size=1200) + (truth == "a")).to_csv("rows.csv", index_label="id")
    run("fit --verbose rows.csv --id id --vote model --label checked --model linear --effort quick --out out")
    (line,) = pd.read_csv("out/annotators.csv").itertuples()
    assert line.accuracy == pytest.approx(np.mean((votes["model"] == truth)[is_asked & is_checked]), abs=1e-5)
    assert (line.measured_by, line.checks) == ("checks", sum(is_asked & is_checked))
    said = re.search(r"On the 480 rows with a vote, the majority vote is .*?(\d+% to \d+%)", capsys.readouterr().out)
    assert f"'model' {line.accuracy:.1%}" in (methods := Path("out/methods.md").read_text())
    assert f"{line.lower:.1%} to {line.upper:.1%}" in methods and Path("out/report.html").read_text().count(said[1]) > 1
    assert said[1] in str(Reviewer().look()["figures"]["voters"])


@pytest.mark.grid(every=5)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("has_features", [False, True])
def test_the_only_good_voter_is_needed_and_those_who_guess_can_go(seed, has_features):
    votes, truth, rng = panel_of({"good": 0.1, "coin": 2 / 3, "die": 2 / 3}, seed)
    X = np.eye(3)[np.searchsorted(CLASSES, truth)] + rng.normal(0, 0.6, (1200, 3)) if has_features else None
    table = diagnosed(votes, truth, 300, rng, X)[0].annotators.set_index("annotator")
    assert table["advice"].to_dict() == {"good": "needed", "coin": "removable", "die": "removable"}


def test_of_voters_who_stand_in_for_each_other_none_is_named():
    votes, truth, rng = panel_of(dict.fromkeys("pqrstuv", 0.15))
    assert set(diagnosed(votes, truth, 100, rng)[0].annotators["advice"]) == {"the checks cannot tell"}


def test_poor_voters_can_go_beside_one_whom_they_never_overrule():
    votes, truth, rng = panel_of({"best": 0.005, "p": 0.45, "q": 0.45})
    table = diagnosed(votes, truth, 300, rng)[0].annotators
    assert set(table.query("can_drop")["annotator"]) == {"p", "q"}


def test_what_a_source_adds_agrees_with_a_refit_without_it():
    (X, truth), rng = blobs(1500, spread=3), np.random.default_rng(0)
    sources = {
        name: dimly.votes(flip(truth, rate, rng)[:, None], name=name) for name, rate in (("good", 0.08), ("fair", 0.4))
    }
    checks = dimly.labels(np.where(np.arange(1500) < 300, truth, None))

    def fitted(y):
        model = dimly.WeakClassifier("linear").fit(X, y)
        return model, 100 * np.mean((model.posterior_.argmax(axis=1) == truth)[300:])

    model, accuracy = fitted(y := sources["good"] + sources["fair"] + checks)
    table = dimly.diagnose(model, X, y).sources.set_index("source")
    for name, other in (("good", "fair"), ("fair", "good")):
        assert (
            table["points_lower"][name] <= accuracy - fitted(sources[other] + checks)[1] <= table["points_upper"][name]
        )
    assert table["advice"].to_dict() == {"good": "needed", "fair": "the checks cannot tell", "labels": ""}
    assert np.isnan(table["points"]["fair"])


def texts_meaning(words, rng):
    """Each text has its class's word among others."""
    return [" ".join([f"{word}word", *(f"f{i}x" for i in rng.integers(60, size=5))]) for word in words]


@pytest.mark.long
@pytest.mark.parametrize("share_checked", [1, 0.6])
def test_a_batch_whose_checks_contradict_the_guarantee_ends_it(share_checked, capsys):
    rng = np.random.default_rng(0)
    for name, start, n_rows in (("rows", 0, 1500), ("batch", 1500, 100), ("new", 1600, 300)):
        words = rng.choice(CLASSES, n_rows)
        truth = np.where((words == "a") & (name != "rows"), "b", words)
        checked = np.where(rng.random(n_rows) < share_checked, truth, "")
        table = pd.DataFrame({"id": start + np.arange(n_rows), "text": texts_meaning(words, rng), "checked": checked})
        table.to_csv(f"{name}.csv", index=False)
    predict = "predict out/model.dimly new.csv --accuracy 0.95 --out sure.csv"
    run("fit rows.csv --id id --label checked --model linear --effort quick --out out")
    run(predict)
    assert (read_text_table("sure.csv")["label"] != "").mean() > 0.9
    run("update out batch.csv")
    assert "has lapsed" in json.loads(Path("out/summary.json").read_text())["verdict"]
    labels = pd.read_csv("out/predictions.csv").assign(is_open=lambda rows: rows["confidence"] < 1)
    assert labels["accepted"][:1500].mean() > 0.9 and not labels[1500:].query("is_open")["accepted"].any()
    capsys.readouterr()
    run(predict)
    assert "has lapsed" in capsys.readouterr().out and set(read_text_table("sure.csv")["label"]) == {""}


def test_a_guarantee_holds_only_with_the_voters_that_it_was_measured_with(capsys):
    votes, truth, rng = panel_of({"good": 0.01, "fair": 0.3, "another": 0.3}, n_rows=1600)
    table = votes.assign(x=rng.normal(size=1600), checked=np.where(np.arange(1600) % 2, truth, ""))
    table[:1000].drop(columns="another").to_csv("rows.csv", index=False)
    table[1000:].to_csv("new.csv", index=False)
    run("fit rows.csv --vote good --vote fair --label checked --model linear --effort quick --out out")

    def share_with_a_label(*voters):
        flags = " ".join(f"--vote {name}" for name in voters)
        run(f"predict out/model.dimly new.csv {flags} --accuracy 0.95 --out sure.csv")
        return np.mean(read_text_table("sure.csv")["label"] != "")

    assert share_with_a_label("good", "fair") > 0.9 and share_with_a_label("fair") == 0
    assert share_with_a_label("another") == share_with_a_label("good", "fair", "another") == 0
    assert "not measured with 'another'" in capsys.readouterr().out


def test_the_doubt_of_a_lone_vote_agrees_with_the_confidence_in_its_label():
    votes, truth, rng = panel_of({"model": 0.23}, n_rows=300)
    diagnosis = diagnosed(votes, truth, 0, rng)[0]
    assert 0.1 < diagnosis.suspects["doubt"].mean() < 0.35


def test_a_voter_who_answered_little_but_the_checks_is_measured_for_all_rows():
    votes, truth, _ = panel_of({"pilot": 0.3})
    is_checked = np.arange(1200) < 60
    y = dimly.votes(votes[:66].reindex(range(1200))) + dimly.labels(np.where(is_checked, truth, None), chance=0.05)
    diagnosis = dimly.diagnose(dimly.WeakClassifier().fit(None, y), None, y)
    (voter,) = diagnosis.annotators.itertuples()
    assert voter.about == "all rows" and voter.upper - voter.lower > 0.2 and voter.lower < 0.7 < voter.upper
    assert "majority vote" not in diagnosis.verdict


def test_the_only_source_of_a_class_without_checks_is_not_called_removable():
    rng = np.random.default_rng(0)
    truth = np.where((np.arange(1000) >= 100) & (rng.random(1000) < 0.03), 2, rng.integers(2, size=1000))
    X = 10 * np.eye(3)[truth] + rng.normal(size=(1000, 3))
    checks = dimly.labels(np.where(np.arange(1000) < 100, truth, None), chance=0.1)
    y = dimly.rules({f"rule {k}": np.where(truth == k, k, None) for k in range(3)}) + checks
    model = dimly.WeakClassifier("linear").fit(X, y)
    rules = dimly.diagnose(model, X, y).sources.set_index("source").loc["rules"]
    assert rules["points_upper"] > 1 and rules["advice"] != "removable"
    refits = Refits(Audit(model, X, y, None))
    kept, removed = (refits._exact_fold_scores(0, Removal(frozenset(names))) for names in ([], ["rules"]))
    assert 2 in kept.argmax(axis=0) and 2 not in removed.argmax(axis=0)
