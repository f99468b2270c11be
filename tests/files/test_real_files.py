"""Tables as spreadsheets, election offices and data libraries write them."""

import datetime
import json
import signal
import subprocess
import sys
import time
import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import dimly
from dimly.files import read_table
from dimly.jobs.job import Job
from dimly.jobs.job_file import parse_job
from dimly.jobs.parquet_folder import fit_arguments

from helpers import blobs, read_text_table, refused, run

QUICK = " --out out --no-diagnose --model linear --alpha 0.01"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary():
    return json.loads(Path("out/summary.json").read_text())


def test_returns_with_two_races_ask_and_turnout_is_no_race(capsys):
    Path("people.csv").write_text("precinct,young,old\nP0,300,700\nP1,600,400\n")
    races = [("Registered Voters", "", 1000), ("Mayor", "Oak", 150), ("Mayor", "Yew", 90), ("Clerk", "Elder", 70)]
    lines = pd.DataFrame(
        [(place, *race) for place in ("P0", "P1") for race in races],
        columns=["precinct", "office", "candidate", "votes"],
    )
    lines.to_csv("returns.csv", index=False)
    command = "fit --margins people.csv --counts returns.csv" + QUICK
    assert "of 'Mayor', 'Clerk'? Pick one, as in --where office=Mayor" in refused(command, capsys)
    run(command + " --where office=Mayor")
    assert summary()["classes"] == ["Oak", "Yew", "not counted"]
    lines.query("office != 'Clerk'").to_csv("returns.csv", index=False)
    run(command)
    assert summary()["classes"] == ["Oak", "Yew", "not counted"]


def test_hugging_faces_class_labels_have_their_names():
    features = {"label": {"names": ["bad", "good"], "_type": "ClassLabel"}}
    table = pa.table({"x": [0.0, 1, 0, 1], "label": [0, 1, -1, -1]})
    pyarrow.parquet.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), "train.parquet"
    )
    run("fit train.parquet --label label" + QUICK)
    assert read_text_table("out/predictions.csv")["label"].tolist() == ["bad", "good"] * 2
    run("evaluate out/model.dimly train.parquet --label label --out scores.json")
    assert json.loads(Path("scores.json").read_text())["n_rows"] == 2
    run("fit train.parquet --label label --classes 0,1 --missing -1" + QUICK)
    assert summary()["classes"] == ["0", "1"]


def test_a_date_that_means_never():
    Path("rows.csv").write_text("ends,label\n2023-01-05,a\n9999-12-31,b\n2023-03-05,a\n")
    run("fit rows.csv --label label" + QUICK)
    assert summary()["features"] == {"ends": "date"}


def test_a_workbooks_errors_durations_and_hidden_sheets():
    book = openpyxl.Workbook()
    for line in [("size", "spent"), (1.5, datetime.timedelta(minutes=5)), ("#DIV/0!", datetime.timedelta(hours=30))]:
        book.active.append(line)
    hidden = book.create_sheet("lists")
    hidden.sheet_state, hidden["A1"], hidden["A2"] = "hidden", "a", "b"
    book.save("book.xlsx")
    with pytest.warns(dimly.DimlyWarning, match="#DIV/0! in A3"):
        np.testing.assert_array_equal(read_table("book.xlsx").to_frame(), [[1.5, 300], [np.nan, 108_000]])


def test_a_folders_parts_are_columns_and_a_writers_files_are_not_rows():
    for part in ("shop=a", "shop=b", "_temporary/0"):
        Path("rows", part).mkdir(parents=True)
        pd.DataFrame({"x": [1.0, 2], "label": ["u", "v"]}).to_parquet(f"rows/{part}/part.parquet")
    reader = fit_arguments(parse_job({"data": "rows", "source": [{"kind": "labels", "column": "label"}]}))["read"]
    assert [reader(path)["shop"][0] for path in reader.by_path] == ["a", "b"] and list(reader.kinds) == ["x", "shop"]


def test_a_model_remembers_how_numbers_and_dates_are_written(capsys):
    Path("rows.csv").write_text("price;day;label\n1.000;25/01/2024;low\n9.000;02/03/2024;high\n")
    run("fit rows.csv --label label --decimal ," + QUICK)
    Path("new.csv").write_text("Price,DAY\n8.500,01/03/2024\n")
    Path("plain.csv").write_text("price,day\n8500.0,2024-03-01\n")
    for name in ("new", "plain"):
        run(f"predict out/model.dimly {name}.csv --out {name}.tsv")
    assert Path("new.tsv").read_text() == Path("plain.tsv").read_text()
    assert "writes no .xlsx" in refused("predict out/model.dimly new.csv --out p.xlsx", capsys)


def test_a_guessed_encoding_shows_a_word():
    Path("rows.csv").write_bytes("city\nМосква\n".encode("cp1251"))
    with pytest.warns(dimly.DimlyWarning, match="'Ìîñêâà'.*--encoding"):
        read_table("rows.csv")


def test_unicode_forms_unknown_numbers_and_the_case_of_headers():
    ages = ["unknown" if i % 20 < 7 else 20 + i for i in range(40)]
    labels = ["café", unicodedata.normalize("NFD", "café"), "tea", "tea"] * 10
    pd.DataFrame({"Age": ages, "LABEL": labels}).to_csv("rows.csv", index=False)
    run("fit rows.csv --label label" + QUICK)
    assert summary()["classes"] == ["café", "tea"] and summary()["features"] == {"Age": "number"}


def test_a_limit_comes_before_the_fit_and_a_failed_diagnosis_keeps_it(capsys, monkeypatch):
    pd.DataFrame({"x": np.arange(500) / 7, "label": ["a", "b"] * 250}).to_csv("rows.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr(Job, "make_classifier", None)
        assert "--by x" in refused("fit rows.csv --label label --by x --out out", capsys)
    monkeypatch.setattr("dimly.jobs.result.diagnose", lambda *_: np.linalg.inv(np.zeros((2, 2))))
    run("fit rows.csv --label label --out out --model linear --alpha 1")
    assert "could not be judged" in capsys.readouterr().out and dimly.load("out/model.dimly").classes_.tolist() == [
        "a",
        "b",
    ]


def test_sigterm_leaves_nothing():
    X, truth = blobs(50_000, spread=3)
    pd.DataFrame(X).add_prefix("x").assign(label=truth).to_csv("rows.csv", index=False)
    with subprocess.Popen(
        [sys.executable, "-m", "dimly", "fit", "rows.csv", "--noisy-label", "label", "--out", "out"]
    ) as fit:
        while not list(Path().glob("out/.dimly-*/new")) and fit.poll() is None:
            time.sleep(0.05)
        fit.send_signal(signal.SIGTERM)
    assert fit.returncode == 143 and [path.name for path in Path().iterdir()] == ["rows.csv"]


def test_without_lightgbm_auto_goes_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    X, truth = blobs(240)
    with pytest.warns(dimly.DimlyWarning, match="brew install libomp"):
        assert dimly.WeakClassifier().fit(X, truth).score(X, truth) > 0.95
    with pytest.raises(dimly.DimlyError, match="OpenMP"):
        dimly.WeakClassifier("trees").fit(X, truth)
