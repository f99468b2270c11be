"""`dimly.Project` from Python, `status`, and a folder of the last release."""

import http.client
import itertools
import json
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import click
import pandas as pd
import pytest
from folders import FIT, QUICK, SimulatedModel, answers, files_in, fill_sheet, ids, summary

import dimly
from benchmarks.reviewer import Reviewer
from dimly.checking.events import KINDS
from dimly.checking.record import Record
from dimly.cli.commands import commands
from dimly.jobs.options import OPTIONS

from helpers import read_text_table, refused, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")


def test_python_and_the_command_line_write_the_same_folder(rows):
    run(f"{FIT} --balance billing=0.3 --rename login=access --accuracy 90% --ignore id")
    project = dimly.Project(Path("python"))
    options = {"balance": {"billing": 0.3}, "rename": {"login": "access"}, "accuracy": 0.9, "ignore": "id"}
    result = project.fit(Path("rows.csv"), keywords="keywords.csv", model="linear", alpha=0.1, **options)
    for name in ("job.toml", "predictions.csv", "to_label.csv"):
        assert Path("python", name).read_text() == Path("out", name).read_text()
    assert project.labels["id"].tolist() == rows["id"][:120].tolist() and project.labels["accepted"].dtype == bool
    assert project.labels["label"].tolist() == read_text_table("out/predictions.csv")["label"].tolist()
    assert (project.model.predict(rows) == result.model.predict(rows)).all() and str(result) == summary()["verdict"]
    assert len(project.update(rows[120:]).model.posterior_) == len(project.labels) == 200


def test_every_flag_of_fit_is_a_keyword_and_every_command_on_a_folder_a_method():
    flags = {option.name for option in commands.commands["fit"].params if isinstance(option, click.Option)}
    assert flags - OPTIONS == {"out", "job", "scheduler", "checkpoint", "help_all", "verbose"}
    on_folders = [
        name
        for name, command in commands.commands.items()
        if {"folder", "job", "clusters"} & {one.name for one in command.params}
    ]
    assert len(on_folders) == 10 and all(hasattr(dimly.Project, name) for name in on_folders)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda project: project.labels, "no finished fit"),
        (lambda project: project.status(), "no dimly project"),
        (lambda project: project.update(), "no finished fit"),
        (lambda project: project.fit("rows.csv", keyword="keywords.csv"), "Did you mean 'keywords'"),
        (lambda project: project.fit(pd.DataFrame({"a": [1]}), label="a"), "reads files"),
        (lambda project: project.label("rows.csv", describe="topics.csv", llm=lambda texts: texts), "by its name"),
        (lambda project: project.label("rows.csv", describe="topics.csv", llm="name"), "no default"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(call, message):
    with pytest.raises(dimly.DimlyError, match=message):
        call(dimly.Project("deep/out"))
    assert not Path("deep").exists()


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


CHANGES = {
    "rows.csv has changed": lambda: append("rows.csv", "x,refund please\n"),
    "keywords.csv has changed": lambda: append("keywords.csv", "login,reset\n"),
    "job.toml has changed": lambda: Path("out/job.toml").write_text("seed = 1\n" + Path("out/job.toml").read_text()),
    "to_label.csv has been filled in": lambda: fill_sheet(2),
    "answers.csv has been edited": lambda: append("out/answers.csv", "0119,login,,,\n"),
    "new answers": lambda: Reviewer().give(118, "login"),
    "new keywords": lambda: Reviewer().keep("login", "lock"),
}


def test_status_names_each_change_until_an_update_and_writes_nothing():
    run(QUICK)
    project = dimly.Project("out")
    Reviewer().give(0, "login")
    project.update()
    Path("rows.csv").touch()
    append("out/job.toml", "# a comment\n")
    assert not project.status().is_out_of_date and project.status().next_command == "dimly review out"
    for words, change in CHANGES.items():
        change()
        before, status = files_in("."), project.status()
        assert len(status.changes) == 1 and words in str(status) and status.next_command == "dimly update out"
        assert files_in(".") == before
        run(status.next_command.removeprefix("dimly "))
        assert not project.status().is_out_of_date


def test_status_loads_no_numerical_library(capsys):
    run(FIT)
    code = "import sys, dimly.cli.main as m; m.main(['status', 'out']); sys.exit('numpy' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert summary()["lead"][0] in said and "120 rows in 3 classes" in said and "up to date" in said
    assert "no dimly project" in refused("status .", capsys)


def test_a_sheet_is_not_taken_for_new_rows(capsys):
    run(QUICK)
    given = fill_sheet(5, "mine.csv")
    run(refused("update out mine.csv", capsys).split("Run: dimly ")[1])
    assert answers() == given


@pytest.mark.long
def test_the_page_opens_from_a_script_that_has_no_main_guard():
    run(QUICK)
    Path("script.py").write_text(
        "import dimly\nprint('started', flush=True)\n"
        "print(len(dimly.Project('out').review(browser=False).model.posterior_))"
    )
    with subprocess.Popen(
        [sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as script:
        try:
            started, opened = script.stdout.readline(), script.stdout.readline()
            port, token = re.search(r"127.0.0.1:(\d+)/\?(\S+)", opened).groups()
            for method, path in itertools.chain([("POST", "finish")], itertools.repeat(("GET", "status"), 600)):
                (connection := http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)).request(
                    method, f"/{path}?{token}"
                )
                if "verdict" in json.loads(connection.getresponse().read()):
                    break
                time.sleep(0.1)
            assert [started, *script.stdout] == ["started\n", "120\n"]
        finally:
            script.kill()


@pytest.fixture
def released():
    """A folder as version 0.2.0 left it: labelled, with a sheet, a batch with votes, and a goal that was certified."""
    zipfile.ZipFile(Path(__file__).parent / "folder_0.2.0.zip").extractall()
    shutil.copytree("out", "before")


@pytest.mark.parametrize("command", ["update out", "fit rows.csv --ignore email --model linear --alpha 0.1 --out out"])
def test_a_released_folder_opens_whole(released, command):
    assert "Certified" in str(status := dimly.Project("out").status()) and status.next_command == "dimly update out"
    assert files_in("out") == {Path("out", *path.parts[1:]): data for path, data in files_in("before").items()}
    run(command)
    assert Path("out/answers.csv").read_text() == Path("before/answers.csv").read_text() and ids() == ids("before")
    assert "Certified: at least 70%" in summary()["verdict"] and summary()["against_earlier"]
    assert summary()["accuracy"]["labels"]["n"] == summary("before")["accuracy"]["labels"]["n"]
    assert read_text_table("out/predictions.csv")["label"].equals(read_text_table("before/predictions.csv")["label"])
    old, new = (Record(Path(folder, "record.sqlite")).read().events for folder in ("before", "out"))
    assert new[: len(old)] == old and {"sim", "w1"} <= {line["annotator"] for line in summary()["annotators"]}


def test_a_released_folders_replies_are_not_paid_for_again(released):
    dimly.Project("out").label(describe="topics.csv", llm=(model := SimulatedModel()), agreement=1)
    assert len(ids()) == 260 == len({*model.asked, *json.loads(Path("asked.json").read_text())})
    assert not set(model.asked) & set(json.loads(Path("asked.json").read_text()))


def test_an_unknown_kind_of_event_asks_for_an_upgrade(monkeypatch, capsys):
    run(QUICK)
    monkeypatch.delitem(KINDS, "sheet")
    assert all("Upgrade dimly" in refused(command, capsys) for command in ("status out", "update out"))
