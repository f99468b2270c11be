"""A goal is declared reached only when it is, and the next fit delivers what was declared. All rows are simulated."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.reviewer import Reviewer
from dimly.estimation.certifying import certify_accuracy

from helpers import read_text_table, refused, run, write_tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
AGAIN = "fit --job out/job.toml --out out"


@pytest.fixture
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth = write_tickets(tmp_path, 900)
    run("fit rows.csv --keywords keywords.csv --model linear --alpha 0.1 --out out")
    return truth


def until_told_to_stop(page, truth):
    while (goal := page.look()["goal"])["advice"].startswith("Next"):
        assert len(page.answer(truth, 30)) == 30
    return goal


def delivered():
    run(AGAIN)
    return json.loads(Path("out/summary.json").read_text()), read_text_table("out/predictions.csv")


@pytest.mark.long
def test_an_accuracy_is_certified_by_fresh_draws_on_frozen_labels(truth):
    (page := Reviewer()).call("keys", {"keys": {"goal": {"certify": 0.78}}})
    while "frozen" not in page.look()["goal"]["sentence"]:
        page.answer(truth, 55)
    (frozen,) = page.session.checks().history.frozen
    before = np.array(frozen.classes)[page.session.refitter.latest.snapshot.labels]

    # Rows that a person picks prove nothing, however many of them are right.
    for row in [row for row, one in enumerate(truth.values()) if one == before[row]][-30:]:
        page.give(row, before[row], page.session.known_labels()[row] or None)
    assert ": 0 so far" in page.call("status")["goal"]["sentence"]
    asked = []
    while not (goal := page.call("status")["goal"])["is_reached"]:
        asked += page.answer(truth, 1)
    assert {one["kind"] for one in asked} == {"drawn"} and 15 < len(asked) < 200

    page.give(asked[-1]["row"], None, truth[asked[-1]["id"]])
    assert not page.call("status")["goal"]["is_reached"]
    page.give(asked[-1]["row"], truth[asked[-1]["id"]], kind="drawn")
    page.call("keys", {"keys": {"goal": {"certify": 0.7}}})
    assert page.call("status")["goal"]["is_reached"]
    page.call("keys", {"keys": {"goal": {"certify": 0.78}}})
    summary, rows = delivered()
    is_open = page.session.known_labels() == ""
    assert goal["sentence"] in summary["lead"] and goal["sentence"] in Path("out/report.html").read_text()
    assert (
        np.array_equal(rows["label"][is_open], before[is_open])
        and np.mean(rows["label"] == rows["id"].map(truth)) > 0.78
    )

    run("fit rows.csv --keywords keywords.csv --model linear --alpha 0.1 --out out")
    assert read_text_table("out/predictions.csv").equals(rows)
    Path("rows.csv").write_text(Path("rows.csv").read_text() + "late,refund please\n")
    assert "Certified" not in delivered()[0]["verdict"]


@pytest.mark.long
def test_labels_that_fail_are_never_certified_and_are_given_up(truth):
    (page := Reviewer()).call("keys", {"keys": {"goal": {"certify": 0.78}}})
    while "frozen" not in page.look()["goal"]["sentence"]:
        page.answer(truth, 55)
    page.answer({key: "login" if one != "login" else "billing" for key, one in truth.items()}, 45)
    assert "frozen" not in (goal := page.look()["goal"])["sentence"] and not goal["is_reached"]
    assert "picked" in {one["kind"] for one in page.answer(truth, 15)}


@pytest.mark.long
def test_an_accepted_share_outlasts_a_worse_fit_but_not_a_correction(truth):
    (page := Reviewer()).call("keys", {"keys": {"goal": {"accept": 0.5, "at": 0.85}}})
    goal = until_told_to_stop(page, truth)
    accepted = page.session.refitter.latest.snapshot.accepted
    assert goal["is_reached"] and page.look()["goal"] == goal
    Path("out/job.toml").write_text(Path("out/job.toml").read_text().replace("alpha = 0.1", "alpha = 1e6"))
    summary, rows = delivered()
    assert np.array_equal(rows["accepted"] == "True", accepted) and goal["sentence"] in summary["lead"]
    assert np.mean((rows["label"] == rows["id"].map(truth))[accepted]) > 0.85
    line = next(one for one in summary["acceptance"] if (one["of"], one["target"]) == ("labels", 0.85))
    assert f"{line['rows']:,} of the" in summary["verdict"]

    row, answer = next(iter(page.session.checks().labels.items()))
    page.give(row, None, answer)
    assert page.session.goal.fixed_labels is None


@pytest.mark.long
def test_a_class_is_measured_and_a_bad_goal_is_refused(truth, capsys):
    page = Reviewer()
    assert "needs its class" in page.call("keys", {"keys": {"goal": {"within": 0.1}}})["error"]
    assert "must be above 0 and below 1" in page.call("keys", {"keys": {"goal": {"certify": 90}}})["error"]
    page.call("keys", {"keys": {"goal": {"within": 0.12, "of": "login"}}})
    assert until_told_to_stop(page, truth)["is_reached"]
    one = next(one for one in delivered()[0]["by_class"] if one["class"] == "login")
    assert one["recall_upper"] - one["recall_lower"] < 0.26
    Path("out/job.toml").write_text(Path("out/job.toml").read_text().replace("within", "wthin"))
    assert "Did you mean 'within'" in refused(AGAIN, capsys)


def test_labels_just_short_of_the_target_seldom_pass_for_someone_who_always_looks():
    rng, every, n_passed = np.random.default_rng(0), np.ones(300, dtype=bool), 0
    for _ in range(300):
        wrong = rng.permutation(20_000)[:300] < 2_050
        # The bound only ever tightens, so the last look passes wherever an earlier one did.
        n_passed += certify_accuracy(wrong, every, every, 20_000, 0.9, 0.05).lower >= 0.9
    assert n_passed <= 15
    skipping = certify_accuracy(~every, every, np.arange(300) % 5 > 0, 20_000, 0.9, 0.05)
    assert skipping.lower < 0.8 and not skipping.is_promising


@pytest.mark.long
@pytest.mark.grid(every=2)
@pytest.mark.parametrize("goal", [{"accept": 0.5, "at": 0.85}, {"certify": 0.78}])
def test_later_checks_that_contradict_a_goal_end_it(goal, truth):
    (page := Reviewer()).call("keys", {"keys": {"goal": goal}})
    assert until_told_to_stop(page, truth)["is_reached"]
    page.answer({key: "login" if label != "login" else "billing" for key, label in truth.items()}, 150)
    assert not page.look()["goal"]["is_reached"]
