"""What each release promised: its names, parameters, flags, job keys, job file and output columns."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import dimly
from dimly.cli.main import main
from dimly.jobs.job_file import read_job

import describe

# The changelog has the upgrade step for each.
NEW_DEFAULTS = {("dimly.WeakClustering", "balance"): "'auto'"}
VALUES = {"str": '"text"', "int": "1", "float": "0.5", "bool": "true", "list": "[]", "dict": "{}"}


def releases_with(name):
    """Run a test for each release whose folder has this file."""
    folders = sorted(path.parent for path in Path(__file__).parent.glob(f"*/{name}.json"))
    assert folders
    return pytest.mark.parametrize("release", folders, ids=lambda path: path.name)


def kept(release, name):
    return json.loads((release / f"{name}.json").read_text())


@releases_with("names")
def test_every_name_keeps_its_parameters_their_order_and_their_defaults(release):
    now = describe.names()
    for name, before in kept(release, "names").items():
        before = [[*one[:2], NEW_DEFAULTS.get((name, one[0]), one[2])] for one in before]
        positional = [one for one in before if one[1]]
        assert now[name][: len(positional)] == positional, name
        assert all(one in now[name] for one in before), name
        assert all(one in before or one[2] is not None for one in now[name]), name


@releases_with("flags")
def test_every_flag_remains(release):
    now = describe.flags()
    assert all(set(before) <= set(now[command]) for command, before in kept(release, "flags").items())


@releases_with("job_keys")
def test_every_job_key_takes_the_types_that_it_took(release, tmp_path):
    for table, keys in kept(release, "job_keys").items():
        head = {"top": "", "read": "[read]\n", "model": "[model]\n"}.get(table, f"[[source]]\nkind = '{table}'\n")
        for key, kind in ((key, kind) for key, kinds in keys.items() for kind in kinds if key != "kind"):
            (tmp_path / "job.toml").write_text(f"{head}{key} = {VALUES[kind]}\n")
            try:
                read_job(tmp_path / "job.toml")
            except dimly.DimlyError as error:
                assert "needs the key" in str(error) or "'text' is unknown" in str(error)


def keys_of(value, prefix=""):
    value = value[0] if isinstance(value, list) and value else value
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield prefix + key
        yield from keys_of(inner, f"{prefix}{key}.")


@releases_with("outputs")
def test_the_job_file_runs_and_the_outputs_keep_their_columns(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))
    for command in (
        "fit --job job.toml --out out",
        "predict out/model.dimly rows.csv --out out/new.csv",
        "evaluate out/model.dimly rows.csv --label gold --out out/score.json",
        "cluster rows.csv -k 3 --ignore gold --ignore bag --out out/clusters",
    ):
        main(command.split())
    for name, before in kept(release, "outputs").items():
        if name.endswith(".csv"):
            assert list(pd.read_csv(Path("out", name)))[: len(before)] == before
        else:
            assert set(before) <= set(keys_of(json.loads(Path("out", name).read_text())))


@releases_with("attributes")
def test_a_fitted_estimator_keeps_its_attributes(release):
    X, attributes = [[0], [0.1], [5], [5.1]], kept(release, "attributes")
    for model in (dimly.WeakClassifier(), dimly.WeakClustering(2)):
        model.fit(X, list("aabb"))
        assert all(hasattr(model, name) for name in attributes[type(model).__name__])
