"""`dimly compare`, and leaderboards from `dimly estimate`. All voters and judges are simulated."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stand_in import completion, serving

import dimly
from benchmarks.reviewer import Reviewer
from dimly.cli.demo.tour import write_files
from dimly.cli.main import main

from helpers import flip, read_text_table, refused, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
NAMES = np.array(["cat", "dog", "fox"])


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    truth, number = rng.integers(3, size=900), np.arange(900)
    rows = pd.DataFrame(
        {name: NAMES[flip(truth, rate, rng)] for name, rate in (("good", 0.1), ("poor", 0.35), ("fair", 0.25))}
    )
    rows = rows.assign(twin=rows["good"], early=rows["fair"].where(number < 200), late=rows["poor"].where(number > 700))
    rows.assign(id=[f"r{i}" for i in number]).to_csv("rows.csv", index=False)
    run(f"fit rows.csv {' '.join(f'--vote {name}' for name in rows)} --out out")
    return rows.assign(truth=NAMES[truth]).set_axis([f"r{i}" for i in number])


def fill_in(truth, count, folder="out"):
    sheet = read_text_table(f"{folder}/to_label.csv")
    sheet.assign(answer=sheet.iloc[:count, 0].map(truth)).to_csv(f"{folder}/to_label.csv", index=False)
    return sheet


def figures(folder="out"):
    return json.loads(Path(folder, "comparison.json").read_text())


def test_a_sheet_of_the_rows_that_differ_settles_it_and_then_checks_are_about_all_rows_again(rows, capsys):
    right = rows.eq(rows["truth"], axis=0).mean()
    run("compare out poor good")
    assert figures()["better"] is None and "check about" in capsys.readouterr().out
    sheet = fill_in(rows["truth"], 50)
    assert (rows["good"] != rows["poor"])[sheet["id"]].all() and not sheet.isin(NAMES).any(axis=None)
    run("compare out poor good")
    assert list(figures()) == ["estimate", "lower", "upper", "better"] and figures()["better"] == "good"
    assert figures()["lower"] <= right["poor"] - right["good"] <= figures()["upper"]
    assert "'good' is more accurate than 'poor'" in capsys.readouterr().out

    result = dimly.Project("out").update()
    assert result.diagnosis.compare("poor", "good").summary() == pytest.approx(figures())
    accuracy, labels = result.diagnosis.accuracy.loc["labels"], read_text_table("out/predictions.csv")
    assert (
        accuracy["n"] == 50
        and accuracy["lower"] <= np.mean(labels["label"] == rows["truth"].to_numpy()) <= accuracy["upper"]
    )
    assert (rows["good"] == rows["poor"])[read_text_table("out/to_label.csv")["id"]].mean() > 0.4
    later = dimly.Project("out").compare("good", "fair")
    assert later.n_checks > 10 and later.lower <= right["good"] - right["fair"] <= later.upper


def test_the_page_asks_where_they_differ_and_says_when_to_stop(rows):
    (page := Reviewer()).answer(rows["truth"], 3)
    run("compare out good poor")
    widths = []
    while (comparison := page.call("status")["comparison"])["is_open"]:
        (question,) = page.answer(rows["truth"], 1)
        assert "said" not in question and rows.loc[question["id"], "good"] != rows.loc[question["id"], "poor"]
        widths.append(comparison["upper"] - comparison["lower"])
    assert comparison["better"] == "good" and "Stop" in comparison["advice"] and widths[-1] < widths[0] / 2
    assert len(widths) < 60 and any(question["kind"] == "picked" for question in page.answer(rows["truth"], 6))


def test_voters_that_cannot_be_compared(rows, capsys):
    assert "The voters are 'good', 'poor', 'fair'" in refused("compare out good best", capsys)
    assert "twice" in refused("compare out good good", capsys) and "two voters" in refused("compare out good", capsys)
    for names, sentence in (("good twin", "never differ"), ("early late", "no row in common"), ("", "early")):
        run(f"compare out {names}")
        assert sentence in capsys.readouterr().out
    run("compare out good poor")
    run("compare out --close")
    assert (
        "compared" not in set(read_text_table("out/to_label.csv")["why"]) and not Path("out/comparison.json").exists()
    )


def test_a_refusal_is_wrong_and_a_pilot_is_a_sample():
    truth = NAMES[np.arange(600) % 3]
    said = pd.DataFrame({"a": truth, "b": np.where(np.arange(600) % 10, truth, "I cannot say")})

    def compared(table):
        y = dimly.votes(table, classes=NAMES, unknown="abstain") + dimly.labels(truth)
        return dimly.diagnose(dimly.WeakClassifier().fit(None, y), None, y).compare("a", "b")

    whole, pilot = compared(said), compared(said.assign(b=said["b"][:200]))
    assert (whole.lower, whole.upper, whole.better) == (pytest.approx(0.1), pytest.approx(0.1), "a")
    assert pilot.estimate == pytest.approx(0.1) and pilot.lower < 0.07 and pilot.upper > 0.13


def test_leaderboards(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng, systems = np.random.default_rng(0), np.array(["weak", "fair", "strong"])
    a, step = rng.integers(3, size=900), rng.integers(1, 3, 900)
    truth = np.digitize(rng.normal((b := (a + step) % 3) - a, 1), [-0.3, 0.3])
    # The judge favours the weak system.
    judge = np.where((a == 0) & (rng.random(900) < 0.7), 0, truth)
    table = pd.DataFrame({"a": systems[a], "b": systems[b], "judge": judge, "prompt": np.arange(900) // 9})
    table.assign(person=pd.Series(truth, dtype=object)[:300]).sample(frac=1, random_state=0).to_csv(
        "rows.csv", index=False
    )
    run("fit rows.csv --vote judge --label person --ignore a --ignore b --ignore prompt --out out")
    assert "--order" in refused("estimate out --sides a,b", capsys)
    scores = dimly.Project("out").estimate(scores="a", cluster="prompt").set_index("system")
    assert (pd.Series(truth).groupby(systems[a]).mean() - scores["estimate"]).abs().max() < 0.15
    run("fit --job out/job.toml --order 0,1,2 --out out")
    run("estimate out --sides a,b")
    rates, wins = pd.read_csv("out/estimates.csv", index_col="system"), pd.Series(np.append(1 - truth / 2, truth / 2))
    assert wins.groupby(systems[np.append(a, b)]).mean()[rates.index].between(rates["lower"], rates["upper"]).all()
    assert rates.index.tolist() == ["strong", "fair", "weak"] and rates["worst_rank"].tolist() == [1, 2, 3]
    assert "win rate" in Path("out/estimates.html").read_text() and "no column" in refused(
        "estimate out --scores c", capsys
    )


@pytest.mark.long
def test_the_guide(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    topics, tickets = (
        write_files(Path("dimly-demo"), 0).true_topics.to_numpy(),
        read_text_table("dimly-demo/tickets.csv"),
    )
    truth, plain = (dict(zip(tickets["text"], labels, strict=True)) for labels in (topics, tickets["llm"]))

    def reply(request, _):
        answers = truth if "wants now" in request["messages"][0]["content"] else plain
        return completion(json.dumps({"label": answers[request["text"]]}))

    guide = (Path(__file__).parents[2] / "docs/guide/compare.md").read_text().replace("\\\n", "")
    with serving(reply) as server:
        for line in "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).splitlines()[1:]:
            words = shlex.split(line.replace("http://127.0.0.1:8080/v1", server.address))
            if words[0] == "echo":
                Path(words[3]).write_text(words[1])
            elif words[1] == "review":
                fill_in(dict(zip(tickets["id"], topics, strict=True)), 25, "out/prompts")
            else:
                main(
                    [*words[1:], *["--model", "linear", "--alpha", "0.1", "--agreement", "0.8"] * (words[1] == "label")]
                )
    asked = [(request["messages"][0]["content"], request["text"]) for request in server.requests]
    assert figures("out/prompts")["better"] == "careful" and len(set(asked)) == len(asked)
    assert "1,000 rows cost 0.0210 with 'careful'" in capsys.readouterr().out
    assert np.mean(read_text_table("out/prompts/predictions.csv")["label"] == topics) > 0.85
