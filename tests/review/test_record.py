"""No answer is lost, overwritten or misplaced, whatever happens to the table, the files or the programs."""

import json
import multiprocessing
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dimly
from benchmarks.reviewer import Reviewer
from dimly.checking.events import Answer
from dimly.checking.record import Record
from dimly.jobs.inputs import Inputs
from dimly.jobs.job_file import read_job

from helpers import TOPICS, read_text_table, refused, run, tickets, write_tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
FIT = "fit rows.csv --keywords keywords.csv --model linear --alpha 0.1 --out out"
QUICK = FIT + " --no-diagnose"
SHEET = " --answers out/to_label.csv"


@pytest.fixture(autouse=True)
def truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tickets(tmp_path)


def answer_on(reviewer, truth, count):
    return {one["id"]: truth[one["id"]] for one in reviewer.answer(truth, count)}


def fill(truth, count=100, path="out/to_label.csv"):
    sheet = read_text_table("out/to_label.csv")
    sheet.loc[: count - 1, "answer"] = sheet["id"][:count].map(truth)
    sheet.to_csv(path, index=False)
    return dict(zip(sheet["id"][:count], sheet["answer"], strict=False))


def answers(folder="out"):
    return read_text_table(f"{folder}/answers.csv").set_index("id")["answer"].to_dict()


def labels(folder="out"):
    return read_text_table(f"{folder}/predictions.csv").set_index("id")["label"].to_dict()


def summary(folder="out"):
    return json.loads(Path(folder, "summary.json").read_text())


def recorded():
    return [one for one in Record(Path("out/record.sqlite")).read().events if isinstance(one, Answer)]


def inputs():
    return Inputs(read_job(Path("out/job.toml")), Path("out"))


def test_renaming_a_class_leaves_the_answers_as_given(truth):
    run(QUICK)
    given = fill(truth)
    run(QUICK + SHEET + " --rename login=delivery")
    assert answers() == given and "login" in given.values() and "login" not in labels().values()
    run(QUICK)
    assert given.items() <= labels().items()


def test_an_answer_on_the_page_during_a_fit_beats_the_sheets_older_one(truth, monkeypatch, capsys):
    run(QUICK)
    session, (row, label), fit = Reviewer(), *fill(truth, 1).items(), dimly.WeakClassifier.fit
    other = next(one for one in TOPICS if one != label)
    with monkeypatch.context() as patch:
        patch.setattr(dimly.WeakClassifier, "fit", lambda *given: session.give(int(row), other, None) or fit(*given))
        run(QUICK + SHEET)
    assert answers() == {row: other} and {one.label for one in recorded()} == {label, other}
    assert f"clashes with newer answers on the page for '{row}'" in capsys.readouterr().out


def test_a_sheet_that_is_brought_again_does_not_undo_a_correction(truth):
    run(QUICK)
    row, label = next(iter(fill(truth, 5, "mine.csv").items()))
    run(QUICK + " --answers mine.csv")
    Reviewer().give(int(row), other := next(one for one in TOPICS if one != label), label)
    Path("mine.csv").touch()
    run(QUICK + " --answers mine.csv")
    assert answers()[row] == labels()[row] == other


def test_a_fit_into_another_folder_uses_the_pages_answers_and_leaves_them_alone(truth):
    run(QUICK)
    given = answer_on(session := Reviewer(), truth, 20)
    session.keep("delivery", "parcel")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    run("fit --job out/job.toml --diagnose --out other")
    assert answers("other") == given and summary("other")["accuracy"]["labels"]["n"] >= 6
    assert "delivery: parcel" in set(read_text_table("other/rules.csv")["rule"])
    assert before == {path: path.read_bytes() for path in Path("out").iterdir()}


def numbered(rows):
    rows.assign(id=range(1, len(rows) + 1)).to_csv("rows.csv", index=False)
    return read_text_table("rows.csv")


@pytest.mark.parametrize("change", [slice(1, None), slice(None, None, -1), slice(60, None)], ids=str)
def test_answers_go_with_their_content_when_the_ids_are_dealt_out_again(change, capsys):
    rows, topics = tickets(300)
    topic_of, rows = dict(zip(rows["text"], topics, strict=True)), numbered(rows)
    run(QUICK)
    fill(dict(zip(rows["id"], topics, strict=True)), 50)
    run(QUICK + SHEET)
    # A second sheet is still out while the table changes.
    fill(dict(zip(rows["id"], topics, strict=True)), 50)
    rows = numbered(rows[change])
    run(QUICK + SHEET)
    placed = inputs().checks.labels
    assert len(placed) > 70 and all(label == topic_of[rows["text"][row]] for row, label in placed.items())
    assert "Their answers go with their content" in capsys.readouterr().out


def test_new_rows_under_the_same_running_numbers_get_no_old_answers():
    rows, topics = tickets()
    numbered(rows)
    run(QUICK)
    fill(dict(zip(map(str, range(1, 151)), topics, strict=True)))
    run(QUICK + SHEET)
    numbered(rows.assign(text=[f"{text} was said by number {i}"[::-1] for i, text in enumerate(rows["text"])]))
    run(FIT)
    assert not inputs().checks.labels and len(inputs().X) == 250 and summary()["accuracy"]["labels"]["n"] == 0


@pytest.mark.parametrize("edit", [lambda text: text.replace("e", "a", 1), str.upper])
def test_answers_follow_their_ids_past_an_edit(truth, edit):
    run(QUICK)
    given = fill(truth)
    run(QUICK + SHEET)
    rows = read_text_table("rows.csv")
    rows.assign(text=rows["text"].map(edit)).to_csv("rows.csv", index=False)
    run(QUICK)
    assert len(inputs().checks.labels) == 100 and given.items() <= labels().items()


def test_nothing_that_was_typed_into_a_sheet_is_overwritten(truth, capsys):
    run(QUICK)
    sheet = read_text_table("out/to_label.csv")
    sheet.assign(suggestion=sheet["id"].map(truth)).to_csv("out/to_label.csv", index=False)
    typed = Path("out/to_label.csv").read_bytes()
    for command in (QUICK + SHEET, QUICK):
        run(command)
        assert Path("out/to_label.csv").read_bytes() == typed and "column 'suggestion'" in capsys.readouterr().out
    sheet.assign(answer=sheet["id"].map(truth), note="ask the team").to_csv("out/to_label.csv", index=False)
    run(QUICK + SHEET)
    assert "ask the team" in Path("out/earlier/to_label-1.csv").read_text() and len(answers()) == 100


def test_edits_of_answers_csv_are_taken_in_and_a_slip_is_named(truth, capsys):
    run(QUICK)
    given = fill(truth, 10)
    run(QUICK + SHEET)
    table = read_text_table("out/answers.csv")
    table.assign(answer=["biling", *table["answer"][1:]]).to_csv("out/answers.csv", index=False)
    assert "line 2, column 'answer': 'biling' is not a class. Did you mean 'billing'?" in refused(QUICK, capsys)
    for label in ("login", "billing", "login"):
        table.assign(answer=[label, *table["answer"][1:]]).drop(index=4).to_csv("out/answers.csv", index=False)
        run(QUICK)
        assert answers() == {row: one for row, one in given.items() if row != table["id"][4]} | {table["id"][0]: label}


def test_a_stale_or_missing_answers_csv_loses_nothing(truth):
    run(QUICK)
    given, stale = answer_on(session := Reviewer(), truth, 5), Path("out/answers.csv").read_bytes()
    given |= answer_on(session, truth, 5)
    for spoil in (lambda path: path.write_bytes(stale), Path.unlink, lambda path: path.write_text("id,answer\n")):
        spoil(Path("out/answers.csv"))
        run(QUICK)
        assert answers() == given


@pytest.mark.parametrize(
    "remove", [Path.unlink, lambda path: path.write_text("class,phrase\n"), lambda path: path.write_text("")]
)
def test_kept_keywords_can_be_deleted(remove):
    run(FIT)
    Reviewer().keep("delivery", "parcel")
    run("fit --job out/job.toml --out out")
    assert "delivery: parcel" in set(read_text_table("out/rules.csv")["rule"])
    remove(Path("out/kept_keywords.csv"))
    run("fit --job out/job.toml --out out")
    assert "delivery: parcel" not in set(read_text_table("out/rules.csv")["rule"])
    Reviewer().keep("delivery", "box")
    assert read_text_table("out/kept_keywords.csv")["phrase"].tolist() == ["box"]


def test_a_folders_own_job_takes_new_data_and_new_flags(truth):
    run(QUICK)
    given = fill(truth, 20)
    run("fit --job out/job.toml --keywords keywords.csv --out out" + SHEET)
    Path("out/job.toml").write_text("# my note\n" + Path("out/job.toml").read_text())
    run("fit --job out/job.toml --out out")
    assert Path("out/job.toml").read_text().startswith("# my note")
    rows = read_text_table("rows.csv")
    pd.concat([rows, rows.assign(id="n" + rows["id"], text=rows["text"] + " too")]).to_csv("week2.csv", index=False)
    run("fit week2.csv --job out/job.toml --classes billing,delivery,login,other --out out")
    run("fit --job out/job.toml --out out")
    assert len(labels()) == 300 and given.items() <= labels().items() and "other" in summary()["classes"]
    assert Path("out/earlier/job-1.toml").read_text().startswith("# my note")


def test_in_a_rolling_window_answers_still_teach_and_measure_only_their_own_rows():
    rows, topics = tickets(450)
    rows["text"] += [f" case{i}" for i in range(450)]
    Path("keywords.csv").write_text("class,phrase\nbilling,please\ndelivery,help\nlogin,today\n")
    rows[:200].to_csv("rows.csv", index=False)
    run(QUICK)
    fill(truth := dict(zip(rows["id"], topics, strict=True)))
    run(QUICK + SHEET)
    rows[150:].to_csv("rows.csv", index=False)
    run("fit rows.csv --keywords keywords.csv --out out")
    measured, n_left = summary()["accuracy"]["labels"], sum(int(row) < 150 for row in answers())
    assert len(labels()) == 300 and np.mean([truth[row] == label for row, label in labels().items()]) > 0.9
    assert len(inputs().X) == 300 + n_left and 0 < measured["n"] <= 100 - n_left and measured["lower"] < 50 / 300
    sheet = read_text_table("out/to_label.csv")
    assert (sheet["id"][sheet["suggestion"] == ""].astype(int) >= 200).mean() > 0.8


def test_drawn_rows_that_are_left_blank_are_not_vouched_for_and_are_asked_again(truth):
    run(QUICK)
    fill(truth)
    sheet = read_text_table("out/to_label.csv")
    blank = sheet[sheet["suggestion"] == ""]["id"][:10]
    sheet.assign(answer=sheet["answer"].mask(sheet["id"].isin(blank), "")).to_csv("out/to_label.csv", index=False)
    run(FIT + SHEET)
    assert "the worst on 10 row(s)" in summary()["verdict"] and set(blank) < set(
        read_text_table("out/to_label.csv")["id"]
    )
    fill(truth)
    run(FIT + SHEET)
    assert "the worst on" not in summary()["verdict"]


@pytest.mark.parametrize("out", ["out", "other"])
def test_a_released_folder_migrates_with_its_answers_its_keywords_and_its_open_sheet(out, truth):
    shutil.copytree(Path(__file__).parent / "released", ".", dirs_exist_ok=True)
    before, sheet = read_text_table("out/answers.csv"), fill(truth, 20)
    run(f"fit --job out/job.toml --out {out}" + SHEET)
    after = read_text_table(f"{out}/answers.csv")
    assert (
        after[list(before)][: len(before)].equals(before)
        and answers(out) == before.set_index("id")["answer"].to_dict() | sheet
    )
    assert summary(out)["accuracy"]["labels"]["n"] == ((after["why"] == "random") & (after["answer"] != "")).sum() > 12
    assert read_text_table(f"{out}/rules.csv")["rule"].tolist().count("delivery: parcel") == 1
    assert Reviewer(out).call("status")["answered"] == (after["answer"] != "").sum()


def test_the_record_is_append_only_and_a_newer_or_damaged_one_is_refused(capsys):
    run(QUICK)
    with closing(sqlite3.connect("out/record.sqlite", isolation_level=None)) as connection:
        with pytest.raises(sqlite3.IntegrityError):
            connection.execute("DELETE FROM events")
        connection.execute("PRAGMA user_version = 99")
    assert "Upgrade dimly" in refused(QUICK, capsys)
    Path("out/record.sqlite").write_bytes(b"not a database" * 99)
    assert "is damaged" in refused(QUICK, capsys)


def test_a_new_list_may_go_back_to_an_earlier_answer():
    run(QUICK)
    row, *_ = asked = read_text_table("out/to_label.csv")["id"].tolist()
    others = sorted(set(read_text_table("rows.csv")["id"]) - set(asked))[:5]
    for name, label, more in (("a", "delivery", []), ("b", "login", others), ("c", "delivery", [])):
        pd.DataFrame({"id": [row, *more], "answer": label}).to_csv(f"{name}.csv", index=False)
        run(QUICK.replace("--out out", f"--answers {name}.csv --out out"))
        assert answers()[row] == label


def keep_answering(seed, rows, confirmed):
    """Answers and corrections without end. Each is announced before it is given, and again once it is confirmed."""
    session, rng = Reviewer(), np.random.default_rng(seed)
    while True:
        row, label = int(rng.choice(rows)), str(rng.choice(list(TOPICS)))
        before = session.session.labels(session.session.checks()).get(row)
        confirmed.send((row, label, False))
        session.give(row, label, before)
        confirmed.send((row, label, True))


def keep_fitting():
    while True:
        run(QUICK)


@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "fork"), reason="the writers are forked")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_every_confirmed_answer_outlasts_other_writers_and_kills(truth):
    run(QUICK)
    context, rng, may_be, confirmed = multiprocessing.get_context("fork"), np.random.default_rng(0), {}, []
    for turn in range(8):
        pipes = [context.Pipe(duplex=False) for _ in range(2)]
        writers = [context.Process(target=keep_fitting)] + [
            context.Process(target=keep_answering, args=(2 * turn + i, range(20 * i, 20 * i + 20), theirs))
            for i, (_, theirs) in enumerate(pipes)
        ]
        for writer in writers:
            writer.start()
        assert all(ours.poll(120) for ours, _ in pipes)
        mine = {f"{row:04}": str(rng.choice(list(TOPICS))) for row in rng.choice(range(40, 80), 10)}
        pd.Series(mine, name="answer").rename_axis("id").to_csv(f"sheet{turn}.csv")
        run(QUICK.replace("--out out", f"--answers sheet{turn}.csv --out out"))
        may_be |= {row: {label} for row, label in mine.items()}
        for writer in writers:
            time.sleep(rng.random() / 20)
            assert writer.is_alive()
            writer.kill()
            writer.join()
        for ours, _ in pipes:
            while ours.poll():
                row, label, is_confirmed = ours.recv()
                may_be[f"{row:04}"] = {label} | (set() if is_confirmed else may_be.get(f"{row:04}", {None}))
                confirmed += [label] if is_confirmed else []
    run(QUICK)
    assert len(confirmed) > 16 and all(answers().get(row) in options for row, options in may_be.items())
    assert len([one for one in recorded() if one.origin == "the page"]) >= len(confirmed)
    assert answers().items() <= labels().items()


CHANGES = {
    "a column is dropped": (lambda rows: numbered(rows.drop(columns="size")[1:]), 29),
    "a column is renamed": (lambda rows: numbered(rows.rename(columns={"text": "body"})[::-1]), 30),
    "a number is worked out again": (lambda rows: rows.assign(size=rows["size"] + "1"), 30),
    "every text gains a heading": (lambda rows: rows.assign(text="Subject: a customer's ticket. " + rows["text"]), 30),
    "the ids go to other rows": (lambda rows: rows.assign(text=tickets(seed=1)[0]["text"] + " new", size=5)[2:], 0),
    "it is another table": (lambda rows: rows[["id"]].assign(body=tickets(seed=1)[0]["text"] + " new"), 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_of_the_table_puts_an_answer_on_another_row(change):
    rows, topics = tickets()
    rows = numbered(rows.assign(size=np.arange(150) * 37 % 101, topic=topics))
    run(command := QUICK + " --ignore topic")
    fill(dict(zip(rows["id"], topics, strict=True)), 30)
    run(command + SHEET)
    (rows := CHANGES[change][0](rows).reset_index(drop=True)).assign(topic=rows.get("topic", "")).to_csv(
        "rows.csv", index=False
    )
    run(command)
    placed = inputs().checks.labels
    assert CHANGES[change][1] <= len(placed) <= CHANGES[change][1] + bool(placed)
    assert all(rows["topic"][row] == label for row, label in placed.items())
    run(command + " --stable-ids")
    assert len(inputs().checks.labels) >= 28


def test_a_sheet_without_its_keys_finds_its_rows_by_their_text():
    rows, topics = tickets()
    rows = numbered(rows)
    run(QUICK)
    fill(dict(zip(rows["id"], topics, strict=True)))
    read_text_table("out/to_label.csv").drop(columns="key").to_csv("mine.csv", index=False)
    numbered(rows[1:])
    run(QUICK + " --answers mine.csv")
    assert all(topics[row + 1] == label for row, label in inputs().checks.labels.items()) and len(answers()) == 100


def test_an_editor_that_stayed_open_undoes_no_correction_and_a_skip_beats_no_answer(truth):
    run(QUICK)
    first, second, *_ = given = answer_on(session := Reviewer(), truth, 5)
    stale, other = read_text_table("out/answers.csv"), next(one for one in TOPICS if one != given[first])
    session.give(int(first), other, given[first])
    session.give(int(second), None, given.pop(second))
    stale.to_csv("out/answers.csv", index=False)
    pd.DataFrame({"id": ["0140"], "answer": "login"}).to_csv("mine.csv", index=False)
    session.give(140, "", None)
    run(QUICK + " --answers mine.csv")
    assert answers() == given | {first: other, "0140": "login"}


def test_a_record_of_the_first_version_opens_whole():
    shutil.copytree(Path(__file__).parent / "released", ".", dirs_exist_ok=True)
    Path("out/answers.csv").unlink()
    shutil.copytree(Path(__file__).parent / "record_1", "out", dirs_exist_ok=True)
    run("fit --job out/job.toml --out out")
    assert read_text_table("out/answers.csv").equals(read_text_table("out/expected.csv"))
    assert (
        summary("out")["accuracy"]["labels"]["n"]
        == read_text_table("out/expected.csv").eval("chance != '' and answer != ''").sum()
    )
