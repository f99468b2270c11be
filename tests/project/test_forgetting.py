"""`dimly update --forget` leaves nothing of a row but its id, and loses nothing of the others."""

import re
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from folders import LABEL, QUICK, SimulatedModel, answers, files_in, fill_sheet, ids, summary
from stand_in import topic_of

import dimly
from benchmarks.reviewer import Reviewer
from dimly.checking.record import Record
from dimly.checking.rows import frame_hashes, hashes_of
from dimly.labelling.questions import Questions

from helpers import read_text_table, refused, run
from tiny_models import write_text_model

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")


def stored_text():
    """Everything in the folder, with its archives and Parquet files unpacked."""
    parts = []
    for path, content in files_in("out").items():
        if zipfile.is_zipfile(path):
            content = b"".join(map((archive := zipfile.ZipFile(path)).read, archive.namelist()))
        parts.append(pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else content)
    return b"\n".join(parts).decode(errors="replace")


def traces_of(texts):
    """Each text's own word, and the id of its question to a language model."""
    return [*(text.split()[-1] for text in texts), *Questions.of({"text": texts}).ids]


def test_nothing_but_the_ids_is_left_and_the_other_rows_keep_everything(rows):
    project, model = dimly.Project("out"), SimulatedModel()
    rows[:120].assign(text=rows["text"] + " " + rows["text"].str.split().str[-1]).to_csv("rows.csv", index=False)
    texts = pd.concat(map(read_text_table, ("rows.csv", "new.csv"))).set_index("id")["text"]
    run(f"{LABEL} --batch openai")
    options = {"describe": "topics.csv", "llm": model, "agreement": 1, "model": "linear", "alpha": 0.1}
    project.label("rows.csv", **options)
    given = fill_sheet(30)
    pd.DataFrame({"id": texts.index[120:], "worker": "w", "label": "login"}).to_csv("crowd.csv", index=False)
    project.update("new.csv", votes="crowd.csv")
    read_text_table("out/answers.csv").assign(remark=texts[list(given)].tolist()).to_csv("out/answers.csv", index=False)
    given |= fill_sheet(30)
    project.label(**options)
    page, (answered, left, *_), on_sheet = Reviewer(), given, read_text_table("out/to_label.csv")["id"][50]
    unasked = next(id for id in texts.index[:120] if id not in (*given, on_sheet))
    read_text_table("rows.csv").query("id not in [@left, @unasked]").to_csv("rows.csv", index=False)
    given |= fill_sheet(5)
    gone = sorted({answered, left, on_sheet, "0125", next(id for id in given if id >= "0120"), unasked})
    traces = [*traces_of(texts[gone].drop(unasked).tolist()), texts[unasked].split()[-1]]
    assert all(trace in stored_text() for trace in traces)

    Path("gone.txt").write_text("\n".join([*gone, "never there"]))
    run("update out --forget gone.txt")
    left_over = stored_text()
    assert not [trace for trace in traces if trace in left_over] and ids() == texts.index.difference(gone).tolist()
    assert answers() == {id: label for id, label in given.items() if id not in gone}
    assert read_text_table("out/answers.csv")["remark"].str.contains("case").sum() == len(
        set(list(given)[:30]) - set(gone)
    )
    hashes = hashes_of(texts[gone].to_numpy(dtype=object))
    assert not any(
        set(frame_hashes(frame).ravel()) & set(hashes)
        for frame in Record(Path("out/record.sqlite")).read().frames.values()
    )

    # The page was open all along, and the user's files still have the rows.
    assert page.call("find", {"words": texts[answered].split()[-1]})["count"] == 0
    project.label("rows.csv", **options)
    assert len(model.asked) == 160 and len(ids()) == 160 - len(gone) and not project.status().is_out_of_date
    with pytest.raises(dimly.DimlyError, match="no row that the job lacks"):
        project.update("new.csv")
    assert not [trace for trace in traces if trace in stored_text()]


def test_a_released_folder_forgets_too():
    zipfile.ZipFile(Path(__file__).parent / "folder_0.2.0.zip").extractall()
    before = answers()
    gone = [next(iter(before)), "0210"]
    dimly.Project("out").update(forget=gone)
    left_over = stored_text()
    assert not any(re.search(rf"(case|user){int(id)}\b", left_over) for id in gone) and len(ids()) == 258
    assert answers() == {id: label for id, label in before.items() if id not in gone}
    assert next(line for line in summary()["annotators"] if line["annotator"] == "w1")["count"] == 29


@pytest.mark.long
def test_other_files_may_still_speak_of_a_forgotten_row(rows):
    truth = rows["text"][:120].map(topic_of)
    pd.DataFrame({"p": truth, "q": truth}).to_csv("by_position.csv", index=False)
    pd.DataFrame({"id": rows["id"][:120], "worker": "w", "label": truth}).to_csv("by_id.csv", index=False)
    run("fit rows.csv --votes by_position.csv --votes by_id.csv --model linear --no-diagnose --out out")
    gone = next(iter(fill_sheet(3, "mine.csv")))
    dimly.Project("out").update(forget=[gone, "0000"])
    run("update out --answers mine.csv")
    assert dimly.Project("out").labels["label"].tolist() == truth[~rows["id"].isin([gone, "0000"])].tolist()
    assert len(answers()) == 2


@pytest.mark.parametrize(
    "content", ["0003\r\n0007\r\n", "\ufeffID\n0003\n\n0007", "text;id\nsome words;0003\nothers;0007\n"], ids=repr
)
def test_the_list_as_people_write_it(content):
    run(QUICK)
    Path("gone.csv").write_text(content, "utf-8", newline="")
    run("update out --forget gone.csv")
    assert (
        len(ids()) == 118 and not {"0003", "0007"} & set(ids()) and "2 forgotten" in str(dimly.Project("out").status())
    )


def test_a_list_that_would_erase_the_wrong_rows_or_none_changes_nothing(rows, capsys):
    run(QUICK)
    before = files_in("out")
    for content, message in (("3\n7\n", "meant for '0003'"), ("a,b\n1,2\n", "no column 'id'"), ("id\n", "is empty")):
        Path("gone.csv").write_text(content)
        assert message in refused("update out --forget gone.csv", capsys) and files_in("out") == before
    assert "Every row" in refused("update out --forget rows.csv", capsys) and files_in("out") == before
    rows[["text"]].to_csv("rows.csv", index=False)
    run(QUICK.replace("--out out", "--out bare"))
    assert "no ids to forget them by" in refused("update bare --forget gone.csv", capsys)


def test_cached_vectors_are_erased(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMLY_CACHE", "cache")
    rows[:40].to_csv("rows.csv", index=False)
    for seed in (0, 1):
        write_text_model(tmp_path / f"tiny{seed}", seed)
        run(f"{QUICK} --embed-model tiny{seed}")

    def cached():
        with closing(sqlite3.connect("cache/vectors.sqlite")) as cache:
            return dict(cache.execute("SELECT key, vector FROM vectors"))

    before = cached()
    dimly.Project("out").update(forget=["0003"])
    erased = before.keys() - cached().keys()
    assert len(erased) == 2 and not any(key in Path("cache/vectors.sqlite").read_bytes() for key in erased)


def test_a_data_frame_names_the_rows_to_forget(rows):
    run(QUICK)
    project = dimly.Project("out")
    with pytest.raises(dimly.DimlyError, match="no column 'id'"):
        project.update(forget=rows[["text"]][12:14])
    project.update(forget=rows[12:14])
    assert ids() == rows["id"][:120].drop([12, 13]).tolist() and "case0012x" not in stored_text()


def test_a_batch_of_another_table_and_a_sheet_saved_beside_the_first_are_erased_too(rows):
    run(QUICK)
    run("update out new.csv")
    rows[160:].rename(columns={"id": "ref"}).to_csv("other.csv", index=False)
    run(QUICK.replace("rows.csv", "other.csv --id ref"))
    sheet = read_text_table("out/to_label.csv")
    sheet.to_csv("out/to_label (1).csv", index=False)
    dimly.Project("out").update(forget=["0125", sheet["ref"][0]])
    assert "case0125x" not in stored_text() and f"case{sheet['ref'][0]}x" not in stored_text()


def test_the_examples_of_found_classes_are_erased_but_not_those_of_the_users_own_file(rows):
    run("cluster rows.csv --id id -k 3 --out out")
    assert "examples" in read_text_table("out/classes.csv")
    run(QUICK)
    Path("out/classes_mine.csv").write_text(mine := "class,examples\nbilling,my own words\n")
    dimly.Project("out").update(forget=[rows["id"][0]])
    assert Path("out/classes_mine.csv").read_text() == mine
    assert "examples" not in read_text_table("out/classes.csv")
