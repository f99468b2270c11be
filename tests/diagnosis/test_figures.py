"""Figures that once failed in ordinary use, through the real commands. All rows and weak labels are simulated."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dimly
from dimly import WeakClassifier
from dimly.input_checks.randomness import find_non_random_labels
from dimly.supervision.evidence import resolve_evidence

from helpers import read_text_table, refused, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
FIT = "fit rows.csv --id id --vote guess --model linear --effort quick --out out"
SHEET = " --answers out/to_label.csv"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table_of(truth, spread=0.6, right=0.75, seed=0):
    """Two numbers that place the class on a circle, and one voter."""
    rng, n_classes = np.random.default_rng(seed), truth.max() + 1
    angle = 2 * np.pi * truth / n_classes
    x, y = np.array([np.cos(angle), np.sin(angle)]) + rng.normal(0, spread, (2, len(truth)))
    guess = np.where(
        rng.random(len(truth)) < right, truth, (truth + rng.integers(1, n_classes, len(truth))) % n_classes
    )
    return pd.DataFrame({"id": np.arange(len(truth)), "x": x, "y": y, "guess": named(guess)})


def named(classes):
    return np.array(list("abcdefghijklmnopqrstuvwxyz"))[classes]


def classes_of(n_rows, n_classes=3, seed=0):
    return np.random.default_rng(seed).integers(n_classes, size=n_rows)


def fit(table, command=FIT):
    table.to_csv("rows.csv", index=False)
    run(command)
    return json.loads(Path("out/summary.json").read_text()), pd.read_csv("out/predictions.csv")


def answer(truth, blank=()):
    sheet = read_text_table("out/to_label.csv")
    ids = sheet["id"].astype(int)
    sheet.assign(answer=np.where(ids.isin(blank), "", named(truth[ids]))).to_csv("out/to_label.csv", index=False)
    return sheet


def holds(stated, truth):
    return stated["lower"] <= truth <= stated["upper"]


def ending(capsys):
    return capsys.readouterr().out.rstrip().split("\n\n")[-1].splitlines()


def test_drawn_rows_show_their_chance_and_no_hint():
    truth = classes_of(1000)
    fit(table := table_of(truth))
    sheet = answer(truth)
    drawn = sheet[sheet["why"] == "targeted"]
    assert len(drawn) == 60 and (drawn["suggestion"] == "").all() and (sheet.drop(drawn.index)["chance"] == "").all()
    assert np.sum(1 / drawn["chance"].astype(float)) == pytest.approx(1000, rel=0.15)
    summary, labels = fit(table, FIT + SHEET)
    assert summary["accuracy"]["labels"]["n"] == 60
    assert holds(summary["accuracy"]["labels"], np.mean(labels["label"] == named(truth)))
    assert (
        read_text_table("out/answers.csv").set_index("id")["chance"][drawn["id"]].tolist() == drawn["chance"].tolist()
    )


@pytest.mark.long
def test_rows_that_were_appended_are_not_vouched_for_and_are_drawn_next(capsys):
    truth = classes_of(1000)
    table = pd.concat([table_of(truth[:700], 0.2, 0.99), table_of(truth[700:], 3, 0.4)]).assign(id=range(1000))
    fit(table[:700])
    for _ in range(2):
        answer(truth)
        _, labels = fit(table[:700], FIT + SHEET)
    assert labels["accepted"].mean() > 0.8
    summary, labels = fit(table)
    assert holds(summary["accuracy"]["labels"], np.mean(labels["label"] == named(truth)))
    assert not labels["accepted"][700:].any() and "300 row(s) that had no chance" in "".join(ending(capsys))
    assert np.mean(answer(truth).query("chance != ''")["id"].astype(int) >= 700) > 0.6


def test_skipped_rows_are_counted_and_the_interval_holds(capsys):
    truth, fits_none = classes_of(1000), np.arange(0, 1000, 4)
    fit(table := table_of(truth, 0.3, 0.95))
    answer(truth, blank=fits_none)
    summary, labels = fit(table, FIT + SHEET)
    assert holds(summary["accuracy"]["labels"], np.mean((labels["label"] == named(truth)) & (labels["id"] % 4 > 0)))
    said = "".join(ending(capsys))
    assert "await an answer" in said and "Next: give your best answer for the" in said


@pytest.mark.long
def test_labels_at_the_top_of_a_sorted_table_teach_and_do_not_measure(capsys):
    truth = classes_of(600)
    for classes, n_measuring in ((np.sort(truth), 0), (truth, 100)):
        table = table_of(classes).assign(checked=np.where(np.arange(600) < 100, named(classes), ""))
        summary, labels = fit(table, FIT + " --label checked")
        assert summary["accuracy"]["labels"]["n"] == n_measuring and labels["accepted"][:100].all()
        assert ("are not a random sample" in capsys.readouterr().out) == (not n_measuring)
        assert np.mean(labels["label"] == named(classes)) > 0.8


def test_random_labels_are_seldom_taken_for_picked_and_doubtful_rows_are():
    rng, truth = np.random.default_rng(0), classes_of(500)
    X = rng.standard_t(3, (500, 5))
    votes = np.where(rng.random((500, 3)) < 0.7, truth[:, None], rng.integers(3, size=(500, 3)))

    def seems_picked(rows):
        y = dimly.votes(votes) + dimly.labels(np.where(np.isin(np.arange(500), rows), truth, -1), missing=-1)
        return bool(find_non_random_labels(resolve_evidence(y, 500), X, rng))

    assert sum(seems_picked(rng.permutation(500)[:60]) for _ in range(200)) <= 5
    assert seems_picked(rng.permutation(np.flatnonzero(np.ptp(votes, axis=1)))[:60])
    assert seems_picked(rng.permutation(np.flatnonzero(X[:, 0] > 0.5))[:60])


@pytest.mark.long
def test_a_stratified_sample_measures_with_its_chances():
    truth = classes_of(2000)
    table = pd.concat([table_of(truth[:1600], 0.2, 0.97), table_of(truth[1600:], 3, 0.4)]).assign(id=range(2000))
    chance = np.where(table["id"] < 1600, 0.05, 0.4)
    checked = np.where(np.random.default_rng(1).random(2000) < chance, named(truth), "")
    summary, labels = fit(table.assign(checked=checked, p=chance), FIT + " --label checked --chance p")
    stated, right = summary["accuracy"]["labels"], np.mean(labels["label"] == named(truth))
    assert holds(stated, right) and stated["upper"] - stated["lower"] < 0.12 and "p" not in summary["features"]
    without_the_hard = table.assign(checked=np.where(chance > 0.1, "", checked), p=np.where(chance > 0.1, 0, chance))
    summary, labels = fit(without_the_hard, FIT + " --label checked --chance p")
    assert holds(summary["accuracy"]["labels"], np.mean(labels["label"] == named(truth)))
    assert not labels["accepted"][1600:].any()
    run("predict out/model.dimly rows.csv --accuracy 0.9 --out sure.csv")
    assert not pd.read_csv("sure.csv")["accepted"].any()


@pytest.mark.parametrize(
    ("bad", "words"), [(0, "is 0, but"), (20, "not a weight"), (-1, "0 to 1"), (None, "is missing")]
)
def test_bad_chances_are_refused_by_their_row(bad, words, capsys):
    with pytest.raises(dimly.DimlyError, match=f"row 1: its chance.*{words}"):
        dimly.labels(["a", "b", None], chance=[0.5, bad, None])
    pd.DataFrame({"x": [1, 2, 3], "checked": ["a", "b", ""], "p": [0.5, bad, None]}).to_csv("rows.csv", index=False)
    message = refused("fit rows.csv --label checked --chance p --out out", capsys)
    assert words in message and "line 3" in message


@pytest.mark.long
@pytest.mark.parametrize("leak", ["note", "copy", "number"])
def test_a_column_that_gives_the_label_away_is_left_out(leak, capsys):
    truth, is_checked = np.sort(classes_of(600)), np.random.default_rng(1).random(600) < 0.2
    columns = {
        "note": np.where(is_checked, np.char.add("looked it up, and it is surely ", named(truth)), ""),
        "copy": np.char.add("kind ", named(np.where(np.arange(600) == is_checked.argmax(), 1, truth))),
        "number": np.arange(600) + 5000,
    }
    table = table_of(truth, 1.0, 0.6).assign(checked=np.where(is_checked, named(truth), ""), **{leak: columns[leak]})
    summary, labels = fit(table, command := FIT + " --label checked")
    assert list(summary["features"]) == ["x", "y"] and f"--keep {leak}" in capsys.readouterr().out
    assert holds(summary["accuracy"]["labels"], np.mean(labels["label"] == named(truth)))
    assert leak in fit(table, f"{command} --keep {leak} --alpha 1 --no-diagnose")[0]["features"]
    assert "gives the label away" not in capsys.readouterr().out
    assert leak in fit(table, "fit --job out/job.toml --out out")[0]["features"]


def texts_of(truth, rng, telling=0.5, n_words=8, each=12):
    words = np.where(
        rng.random((len(truth), n_words)) < telling,
        truth[:, None] * each + rng.integers(each, size=(len(truth), n_words)),
        1000 + rng.integers(600, size=(len(truth), n_words)),
    )
    return [" ".join(f"w{one}x" for one in line) for line in words]


def test_near_copies_are_held_out_together():
    rng, truth = np.random.default_rng(0), classes_of(600)
    texts = texts_of(truth, rng, telling=0.05, n_words=12)
    X = pd.DataFrame({"text": [f"{text} ticket {rng.integers(10**5)}" for text in texts[:100] * 4]})
    model = WeakClassifier(effort="quick").fit(X, y := np.tile(truth[:100], 4))
    on_new_texts = model.score(pd.DataFrame({"text": texts[100:]}), truth[100:])
    assert abs(dimly.diagnose(model, X, y).accuracy.loc["predictions", "accuracy"] - on_new_texts) < 0.12


def test_a_quick_fit_is_measured_as_it_is_delivered():
    gaps = []
    for seed in range(3):
        rng, truth = np.random.default_rng(seed), classes_of(2300, 15, seed)
        X = pd.DataFrame({"text": texts_of(truth, rng, telling=0.35)})
        model = WeakClassifier(effort="quick").fit(X[:300], truth[:300])
        stated = dimly.diagnose(model, X[:300], truth[:300]).accuracy.loc["predictions", "accuracy"]
        gaps.append(stated - model.score(X[300:], truth[300:]))
    assert abs(np.mean(gaps)) < 0.04


@pytest.mark.long
def test_a_focus_spends_the_checks_on_a_rare_class(capsys):
    truth = (np.random.default_rng(0).random(2000) < 0.03).astype(int)
    fit(table := table_of(truth, 0.55, 0.99), command := FIT + " --focus b")
    for _ in range(2):
        answer(truth)
        capsys.readouterr()
        summary, labels = fit(table, command + SHEET)
    rare, given = summary["by_class"][1], labels["label"] == "b"
    assert rare["precision_lower"] <= truth[given].mean() <= rare["precision_upper"] and rare["given"] > 20
    assert rare["recall_lower"] <= given[truth == 1].mean() <= rare["recall_upper"]
    assert (
        ending(capsys)[1].startswith("For 'b', precision")
        and f"{int(100 * rare['recall_lower'])}% to " in Path("out/report.html").read_text()
    )
    assert "contradicts" not in fit(table, command + " --balance a=0.97,b=0.03")[0]["verdict"]
    assert "not a class" in refused(FIT + " --focus z", capsys)


def test_where_the_commonest_class_meets_the_target_each_class_must():
    truth = (np.random.default_rng(0).random(3000) < 0.03).astype(int)
    table = table_of(truth, 1.0, 0.96).assign(checked=np.where(np.arange(3000) < 500, named(truth), ""))
    summary, labels = fit(table, FIT + " --label checked")
    unchecked = labels[500:]
    assert unchecked.query("label == 'a'")["accepted"].mean() > 0.9
    assert (unchecked["label"] == "b").any() and not unchecked.query("label == 'b'")["accepted"].any()
    assert "for each class; none is labelled 'b'" in summary["verdict"]


def test_the_model_keeps_thresholds_that_hold_on_new_rows(capsys):
    truth = classes_of(5000)
    table = table_of(truth).assign(checked=np.where(np.arange(5000) < 600, named(truth), ""))
    table[2000:].drop(columns=["guess", "checked"]).to_csv("new.csv", index=False)
    summary, labels = fit(table[:2000], FIT + " --label checked --accuracy 93%")
    accepted = labels[600:].query("accepted")
    assert np.mean(accepted["label"] == named(truth[accepted["id"]])) >= 0.93
    assert next(one["rows"] for one in summary["acceptance"] if one["target"] == 0.93) == len(accepted) > 700
    for target in (0.9, 0.93, 0.9999):
        run(f"predict out/model.dimly new.csv --accuracy {target} --out sure.csv")
        sure = pd.read_csv("sure.csv")
        assert (
            list(sure.columns[-3:-1]) == ["confidence", "accepted"]
            and (sure["label"].notna() == sure["accepted"]).all()
        )
        sure = sure.dropna()
        assert len(sure) > 1000 or (target > 0.99 and not len(sure))
        assert not len(sure) or np.mean(sure["label"] == named(truth[sure["id"]])) >= target
    fit(table[:200].drop(columns="checked"))
    assert "no thresholds" in refused("predict out/model.dimly new.csv --accuracy 0.9 --out sure.csv", capsys)
    assert "0.95 or 95%" in refused(FIT + " --accuracy 95", capsys)


def test_with_few_checks_the_interval_leads_and_one_step_follows(capsys):
    truth = classes_of(1000)
    table = table_of(truth, 0.2, 0.99).assign(checked=np.where(np.arange(1000) < 15, named(truth), ""))
    _, labels = fit(table, FIT + " --label checked")
    lines = ending(capsys)
    assert len(lines) <= 10 and "% to 100% right, from 15 checks" in lines[1] and "about 100%" not in "".join(lines)
    assert [line.startswith("Next: check more rows. The surest") for line in lines].count(True) == 1
    assert labels["accepted"].sum() == 15


def test_ordered_classes_are_measured_by_the_decision_that_is_delivered():
    truth = classes_of(600)
    votes = np.clip(truth[:, None] + np.random.default_rng(0).integers(-2, 3, (600, 2)), 0, 2)
    y = dimly.votes(votes) + dimly.labels(np.where(np.arange(600) < 300, truth, -1), missing=-1)
    model = WeakClassifier(order=[0, 1, 2]).fit(None, y)
    middle = dimly.diagnose(model, None, y).by_class.iloc[1]
    given = model.state_.target.labels(model.posterior_)
    assert 0.5 < middle["recall_lower"] <= np.mean(given[truth == 1] == 1) <= middle["recall_upper"]


def test_chances_must_cover_the_table_and_fit_the_number_of_labels():
    values, half = np.where(np.arange(800) % 8 < 1, "a", None), np.arange(800) < 400
    dimly.labels(values, chance=np.where(np.arange(800) % 8 < 1, 0.125, np.nan))
    for chance, words in (
        (1, "imply about 800 checked rows, but there are 100"),
        (np.where(np.arange(800) % 8 < 1, 0.5, np.nan), "imply about 200 rows in all"),
        (np.where(half | (np.arange(800) % 8 < 1), 0.125, np.nan), "row 401: its chance is missing"),
    ):
        with pytest.raises(dimly.DimlyError, match=words):
            dimly.labels(values, chance=chance)


def test_other_rows_that_are_appended_to_a_column_of_labels_are_not_accepted():
    truth = classes_of(900)
    table = pd.concat([table_of(truth[:800], 0.2, 0.97), table_of(truth[800:], 0.2, 0.97).eval("x = x + 0.5")])
    is_checked = (np.random.default_rng(1).random(900) < 0.25) & (np.arange(900) < 800)
    table = table.assign(id=range(900), checked=np.where(is_checked, named(truth), ""))
    summary, labels = fit(table, FIT + " --label checked")
    assert not labels["accepted"][800:].any()
    assert "not a random sample" in summary["verdict"] and "\ufdd0" not in summary["verdict"]
