"""The loop through files: `to_label.csv` goes out, and `--answers` takes it back."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dimly

from helpers import blobs, flip, read_text_table, refused, run, write_tickets

FIT = "fit rows.csv --keywords keywords.csv --out out"
QUICK = FIT + " --no-diagnose --model linear --alpha 0.1"


@pytest.fixture(autouse=True)
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tickets(tmp_path)


def filled(truth, count=40):
    sheet = read_text_table("out/to_label.csv")
    sheet.loc[: count - 1, "answer"] = sheet["id"][:count].map(truth)
    return sheet


def gathered():
    return read_text_table("out/answers.csv").set_index("id")["answer"].to_dict()


@pytest.mark.long
def test_a_round_measures_accuracy_on_the_random_rows_alone(truth):
    run(FIT)
    sheet = filled(truth)
    assert list(sheet) == ["id", "text", "keywords", "suggestion", "why", "answer", "key", "chance"]
    is_random = sheet["why"] == "targeted"
    assert is_random[:40].sum() == 24 and set(sheet[is_random]["suggestion"]) == set(sheet[is_random]["keywords"]) == {
        ""
    }
    assert sheet[~is_random]["suggestion"].isin(truth.values()).all()
    sheet.to_csv("out/to_label.csv", index=False)
    run(FIT + " --answers out/to_label.csv")
    asked, summary = set(sheet["id"][:40]), json.loads(Path("out/summary.json").read_text())
    assert gathered() == {key: truth[key] for key in asked} and summary["accuracy"]["labels"]["n"] == 24
    assert not asked & set(read_text_table("out/to_label.csv")["id"])
    assert not asked & set(read_text_table("out/review.csv")["id"][:20])
    labels = read_text_table("out/predictions.csv").set_index("id")["label"]
    assert all(labels[key] == truth[key] for key in asked)
    run("fit --job out/job.toml --out again")
    assert Path("again/predictions.csv").read_text() == Path("out/predictions.csv").read_text()


def test_a_sheet_as_a_spreadsheet_saves_it(truth):
    run(QUICK)
    sheet = filled(truth)
    expected = {key: truth[key] for key in sheet["id"][:40]}
    sheet = sheet.assign(id=sheet["id"].astype(int), answer=" " + sheet["answer"].str.upper()).iloc[::-1]
    sheet.to_csv("saved.csv", index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    sheet.to_excel("saved.xlsx", index=False)
    for name in ("saved.csv", "saved.xlsx"):
        run(f"{QUICK} --answers {name}")
        assert gathered() == expected
        shutil.rmtree("out")


def test_no_fit_loses_an_answer(truth):
    run(QUICK)
    filled(truth, 5).to_csv("out/to_label.csv", index=False)
    before = Path("out/to_label.csv").read_bytes()
    run(QUICK)
    assert Path("out/earlier/to_label-1.csv").read_bytes() == before and len(gathered()) == 5
    filled(truth, 3).to_csv("more.csv", index=False)
    run(QUICK + " --answers more.csv")
    run(QUICK)
    run("cluster rows.csv -k 2 --model linear --out out")
    assert len(gathered()) == 8


def test_answers_follow_ids_when_the_data_changes(truth, capsys):
    run(QUICK)
    sheet = filled(truth, 10)
    sheet.assign(answer=sheet["answer"].replace("login", "billing")).to_csv("mine.csv", index=False)
    rows = read_text_table("rows.csv")
    rows[rows["id"] != sheet["id"][0]].iloc[::-1].to_csv("rows.csv", index=False)
    run(QUICK + " --answers mine.csv")
    labels = read_text_table("out/predictions.csv").set_index("id")["label"]
    assert "1 answer(s) match no row" in capsys.readouterr().out and len(gathered()) == 10
    assert all(labels[key] == answer for key, answer in gathered().items() if key in labels)


def test_without_ids_answers_follow_their_content(truth):
    rows = read_text_table("rows.csv")[["text"]]
    rows.to_csv("rows.csv", index=False)
    run(QUICK)
    (mine := read_text_table("out/to_label.csv")[:5]).assign(answer="login").to_csv("mine.csv", index=False)
    run(QUICK + " --answers mine.csv")
    rows.iloc[::-1].to_csv("rows.csv", index=False)
    run(QUICK)
    assert set(rows["text"][::-1].iloc[read_text_table("out/answers.csv")["row"].astype(int)]) == set(mine["text"])


def test_mistakes_are_named(truth, capsys):
    run(QUICK)
    filled(truth).assign(answer="biling").to_csv("typo.csv", index=False)
    assert "line 2, column 'answer': 'biling' is not a class. Did you mean 'billing'?" in refused(
        QUICK + " --answers typo.csv", capsys
    )
    assert "write --answers typo.csv" in refused(QUICK + " --answer typo.csv", capsys)
    assert "write --answer tone" in refused(QUICK + " --answers tone", capsys)
    assert "no finished fit" in refused("review nowhere", capsys)


def test_a_released_file_of_answers_opens():
    Path("out").mkdir()
    shutil.copy(Path(__file__).parent / "answers.csv", "out")
    run(QUICK)
    labels = read_text_table("out/predictions.csv").set_index("id")["label"]
    assert labels[["0003", "0007"]].tolist() == ["login", "billing"] and gathered()["0009"] == ""
    assert "0009" not in set(read_text_table("out/to_label.csv")["id"])


def test_voters_who_add_nothing_can_be_dropped():
    truth, rng = blobs(900)[1], np.random.default_rng(0)
    y = dimly.votes(
        {name: flip(truth, rate, rng) for name, rate in {"a": 0.2, "b": 0.2, "c": 0.2, "coin": 2 / 3}.items()}
    )
    table = dimly.diagnose(dimly.WeakClassifier().fit(None, y), None, y).annotators.set_index("annotator")
    assert table.index[table["can_drop"]].tolist() == ["coin"] and table["share_of_votes"]["coin"] == 0.25
