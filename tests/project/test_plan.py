"""`dimly plan`. All voters are simulated."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stand_in import serving

import dimly

from helpers import TOPICS, flip, read_text_table, refused, run, tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
NAMES, N_ROWS = np.array(["cat", "dog", "fox"]), 1500


def simulated(seed=0):
    """Return voters on all rows, the truth, and each row's place in a random order."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(3, N_ROWS, p=[0.5, 0.3, 0.2])
    rates = {"first": 0.35, "good": 0.08, "guess": 0.66}
    return (
        pd.DataFrame({name: NAMES[flip(truth, rate, rng)] for name, rate in rates.items()}),
        NAMES[truth],
        rng.permutation(N_ROWS),
    )


def with_pilots(votes, place):
    return votes.assign(**{name: votes[name].where(place < 200) for name in ("good", "guess")})


def judged(votes, truth, place, n_checks=100):
    y = dimly.votes(votes) + dimly.labels(np.where(place < n_checks, truth, None))
    model = dimly.WeakClassifier().fit(None, y)
    return dimly.diagnose(model, None, y), np.mean(model.classes_[model.posterior_.argmax(axis=1)] == truth)


def test_the_forecasts_hold_the_gains_of_real_purchases():
    votes, truth, place = simulated()
    diagnosis, before = judged(pilots := with_pilots(votes, place), truth, place)
    plan = diagnosis.plan(100, {"check": 0.5, "good": 0.01, "guess": 0.001, "first": 0.001})
    assert plan.index[:2].tolist() == ["good", "check"] and plan["rows"].to_dict() == {
        "good": 1300,
        "check": 200,
        "guess": 1300,
        "first": 0,
    }
    gains = {name: judged(pilots.assign(**{name: votes[name]}), truth, place)[1] - before for name in ("good", "guess")}
    gains = pd.Series(
        gains
        | {
            "check": judged(pilots, truth, np.where(place >= 200, place - 100, place + 2000 * (place >= 100)), 300)[1]
            - before
        }
    )
    assert gains.between(plan["lower"][gains.index] - 0.005, plan["upper"][gains.index] + 0.005).all()
    assert (
        plan.loc["check", "width"] < np.ptp(diagnosis.accuracy.loc["labels", ["lower", "upper"]])
        and plan.loc["check", "accepted"] >= 0.2
    )
    assert plan.attrs["recommendation"].startswith("Ask 'good' about 1,300 more rows, and then check 174 more rows")
    assert (
        diagnosis.plan(1, {"guess": 0.001, "check": 0.5})
        .attrs["recommendation"]
        .startswith("Nothing is worth its price")
    )
    assert diagnosis.plan(0.1, {"check": 0.5}).attrs["recommendation"] == "The budget buys no row."


def test_pilots_neither_harm_the_other_rows_nor_flatter_their_accuracy():
    rng, (votes, truth, place) = np.random.default_rng(1), simulated(1)
    kin = {f"kin {i}": votes["first"].where(rng.random(N_ROWS) < 0.6, truth).where(place < 200) for i in range(3)}
    (_, alone), (diagnosis, piloted) = (judged(votes[["first"]].assign(**more), truth, place) for more in ({}, kin))
    measured = diagnosis.accuracy.loc["labels"]
    assert piloted > alone - 0.01 and measured["n"] == 100 and measured["lower"] <= piloted <= measured["upper"]


def test_what_cannot_be_forecast_gets_no_number():
    votes, truth, place = simulated()
    plan = judged(with_pilots(votes, place), truth, place, 5)[0].plan(10, {"check": 1, "good": 0.01})
    assert plan["gain"].isna().all() and "needs 30 checks" in plan.attrs["recommendation"]
    elsewhere = votes[["first"]].assign(good=votes["good"].where(place > 1300))
    plan = judged(elsewhere, truth, place)[0].plan(100, {"check": 1, "good": 0.01})
    assert np.isnan(plan.loc["good", "gain"]) and "a pilot of 'good'" in plan.attrs["recommendation"]


def test_votes_on_the_least_sure_rows_leave_the_accuracy_true():
    errors = []
    for seed in range(4):
        votes, truth, place = simulated(seed)
        votes["guess"] = simulated(seed + 10)[0]["first"].where(np.random.default_rng(seed).random(N_ROWS) < 0.5, truth)
        rows = judged(votes[["first", "guess"]], truth, place, 300)[0].next_votes(500)
        assert (votes["first"] != votes["guess"])[rows].mean() > 0.9
        diagnosis, accuracy = judged(votes.assign(good=votes["good"][rows]), truth, place, 300)
        errors.append(diagnosis.accuracy.loc["labels", "accuracy"] - accuracy)
    assert abs(np.mean(errors)) < 0.025


@pytest.mark.long
def test_a_language_models_price_comes_from_its_pilot_and_nothing_is_sent(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows, truth = tickets(300)
    rows.assign(checked=np.where(rows.index % 6, None, truth)).to_csv("rows.csv", index=False)
    Path("topics.csv").write_text("class,description\n" + "".join(f"{name},about {name}\n" for name in TOPICS))
    with serving() as server:
        run(
            "label rows.csv --id id --label checked --effort quick --describe topics.csv --llm m --as small "
            f"--endpoint {server.address} --pilot 100 --price 1000,4000 --out out"
        )
        n_paid = len(server.requests)
        run("plan out --budget 7")
        assert len(server.requests) == n_paid
    # A request has 100 tokens in and 10 out, which cost 0.14.
    assert re.search(r"small +(50 +7\.00|49 +6\.86)", capsys.readouterr().out)


@pytest.mark.long
def test_the_command_and_the_way_back_of_its_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (votes, truth, place), ids = simulated(), pd.Index([f"r{i}" for i in range(N_ROWS)], name="id")
    rows = with_pilots(votes, place).assign(checked=np.where(place < 100, truth, None), size=place % 2)
    rows.set_axis(ids).to_csv("rows.csv")
    run("fit rows.csv --vote first --vote good --vote guess --label checked --model linear --alpha 1 --out out")
    for flags, message in {
        "--budget 0 --cost check=1": "--budget is 0",
        "--budget 9 --cost check=free": "'check' is 'free'",
        "--budget 9 --cost god=1": "Did you mean 'good'?",
        "--budget 9": "Nothing has a price",
    }.items():
        assert message in refused(f"plan out {flags}", capsys)
    run("plan out --budget $6 --cost check=0.5 --cost good=0.01")
    assert "Ask 'good' about 600 more rows" in (printed := capsys.readouterr().out) and "--votes FILE" in printed
    sent = read_text_table("out/to_vote.csv")
    assert list(sent) == ["id", "size"] and len(sent) == 600 and rows.set_axis(ids)["good"][sent["id"]].isna().all()

    before = np.mean(read_text_table("out/predictions.csv")["label"] == truth)
    answers = sent.assign(annotator="helper", label=votes["good"].set_axis(ids)[sent["id"]].to_numpy())
    answers.to_csv("back.csv", index=False)
    Path("gone.txt").write_text(sent["id"][0])
    run("update out --votes back.csv")
    assert np.mean(read_text_table("out/predictions.csv")["label"] == truth) > before + 0.05
    assert "What a budget of 6 would buy" in Path("out/report.html").read_text()
    run("update out --forget gone.txt")
    assert read_text_table("out/to_vote.csv")["id"].tolist() == sent["id"][1:].tolist()
