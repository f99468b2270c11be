"""The partitioned fit against the local one, on a real cluster that listens on loopback only."""

import logging
import os
import signal
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import dimly
from dimly import progress
from dimly.cli.main import main
from dimly.fitting.effort import EFFORTS

from helpers import TOPICS, blobs, flip, tally, tickets
from tiny_models import write_text_model

Client = pytest.importorskip("dask.distributed", exc_type=ImportError).Client
from dimly.distributed import GroupSource, fit, local_cluster, predict  # noqa: E402

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")]
FEATURES = ["x", "z", "colour"]


def simulated():
    (X, truth), rng, rows = blobs(900, spread=2), np.random.default_rng(0), np.arange(900)
    colour = np.array(list("rgb"))[flip(truth, 0.5, rng)]
    frame = pd.DataFrame({"x": X[:, 0], "z": np.where(rows % 50 == 0, np.nan, X[:, 1]), "colour": colour})
    frame = frame.assign(**{name: flip(truth, rate, rng) for name, rate in zip("pqr", (0.1, 0.3, 0.4), strict=True)})
    frame = frame.assign(label=np.where(rows % 4 == 0, truth, np.nan), small=(rows + 3) // 7, pool=(rows + 1) // 3)
    frame = frame.assign(large=np.argsort(np.argsort(X[:, 0] + 3 * rng.normal(size=900))) // 15 % 12)
    return frame.assign(found=pd.Series(truth == 2).groupby(frame["pool"]).transform("any")), truth


FRAME, TRUTH = simulated()
SMALL, LARGE = (tally(FRAME[name], TRUTH) for name in ("small", "large"))
CASES = {
    "rows": (lambda frame: dimly.labels(frame["label"]), []),
    "votes": (lambda frame: dimly.votes(frame[list("pqr")]), []),
    "small counts": (None, [GroupSource(dimly.counts, "small", SMALL)]),
    "large counts and rows": (lambda frame: dimly.labels(frame["label"]), [GroupSource(dimly.counts, "large", LARGE)]),
    "presence": (None, [GroupSource(dimly.presence, "pool", "found", {"sensitivity": 0.9})]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for number, rows in enumerate(np.split(np.arange(900), [200, 650])):
        FRAME.iloc[rows].to_parquet(folder / f"part-{number}.parquet")
    return folder


@pytest.fixture(scope="module")
def client():
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        assert all("://127.0.0.1:" in address for address in [client.scheduler.address, *client.nthreads()])
        yield client


def difference(case, folder, client, model="linear", balance=None, **keywords):
    rows, groups = CASES[case]
    parts = [rows(FRAME)] if rows else []
    for one in groups:
        table, more = (FRAME[one.table], {"per_row": True}) if isinstance(one.table, str) else (one.table, {})
        parts.append(one.build(FRAME[one.column], table, **one.keywords, **more))
    local = dimly.WeakClassifier(model, alpha=0.5, unlabelled="ignore").fit(
        FRAME[FEATURES], sum(parts + [balance] * bool(balance is not None))
    )
    spread = dimly.WeakClassifier(model, alpha=0.5)
    fit(spread, folder, features=FEATURES, rows=rows, groups=groups, balance=balance, scheduler=client, **keywords)
    assert spread.converged_ and list(spread.channels_) == list(local.channels_)
    return np.abs(spread.predict_proba(FRAME) - local.predict_proba(FRAME)).max()


@pytest.mark.grid(every=4)
@pytest.mark.parametrize("case", CASES)
def test_the_partitioned_fit_equals_the_local_one(case, folder, client):
    assert difference(case, folder, client) < 2e-4


@pytest.mark.long
def test_a_balance_and_the_kernel_model(folder, client, monkeypatch):
    assert difference("rows", folder, client, balance=dimly.balance({0: 0.5})) < 2e-4
    for effort in ("normal", "thorough"):
        monkeypatch.setitem(EFFORTS, effort, EFFORTS[effort]._replace(kernel_widths=(1.0,)))
    assert difference("rows", folder, client, "kernel") < 2e-3


class AtIteration(logging.Handler):
    def __init__(self, count, action):
        super().__init__()
        self.count, self.action, self.seen = count, action, 0

    def emit(self, record):
        self.seen += "iteration" in record.getMessage()
        if self.seen == self.count and "iteration" in record.getMessage():
            self.action()


@pytest.mark.long
@pytest.mark.grid(every=2)
@pytest.mark.parametrize("case", ["votes", "small counts"])
def test_a_worker_is_killed_mid_fit(case, folder, client):
    client.wait_for_workers(2)
    victim = min(client.run(os.getpid).values())
    with progress.log_to(AtIteration(4, lambda: os.kill(victim, signal.SIGKILL))):
        assert difference(case, folder, client) < 2e-4
    assert victim not in client.run(os.getpid).values()


def test_an_interrupted_fit_resumes_from_its_checkpoint(folder, client, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    checkpoint, whole, resumed = tmp_path / "checkpoint", AtIteration(-1, None), AtIteration(-1, None)
    with progress.log_to(whole):
        difference("presence", folder, client)
    with progress.log_to(AtIteration(whole.seen - 3, interrupt)), pytest.raises(KeyboardInterrupt):
        difference("presence", folder, client, checkpoint=checkpoint)
    with pytest.raises(dimly.DimlyError, match="not a checkpoint of these"):
        difference("rows", folder, client, checkpoint=checkpoint)
    with progress.log_to(resumed):
        assert difference("presence", folder, client, checkpoint=checkpoint) < 2e-4
    assert resumed.seen < whole.seen / 2 and not checkpoint.exists()


@pytest.mark.long
def test_predictions_and_the_command_line(folder, client, tmp_path):
    SMALL.rename_axis("small").to_csv(tmp_path / "counts.csv")
    scheduler = f"--scheduler {client.scheduler.address}"
    ignored = " ".join(f"--ignore {name}" for name in (*"pqr", "large", "pool", "found"))
    flags = f"--label label --counts {tmp_path}/counts.csv {ignored} {scheduler}"
    main(f"fit {folder} --out {tmp_path}/out {flags}".split())
    main(f"predict {tmp_path}/out/model.dimly {folder} --out {tmp_path}/one {scheduler}".split())
    model = dimly.load(tmp_path / "out/model.dimly")
    assert predict(model, folder, tmp_path / "two", keep=["small"], scheduler=client) == 900
    for name in ("one", "two"):
        np.testing.assert_allclose(pd.read_parquet(tmp_path / name).filter(like="p_"), model.predict_proba(FRAME))
    assert model.score(FRAME, TRUTH.astype(str)) > 0.7


def test_what_cannot_be_partitioned_is_refused(folder, client):
    rows = CASES["rows"][0]
    with pytest.raises(dimly.DimlyError, match=r"trees.*partitions"):
        fit(dimly.WeakClassifier("trees"), folder, features=FEATURES, rows=rows, scheduler=client)
    with pytest.raises(dimly.DimlyError, match=r"part-\d.parquet.*Did you mean 'colour'"):
        fit(dimly.WeakClassifier(), folder, features=["color"], rows=rows, scheduler=client)


@pytest.mark.long
def test_copies_and_assumptions_are_found_as_in_a_local_fit(folder, client):
    for rows in (
        lambda frame: dimly.votes(frame[list("pqr")].assign(again=frame["q"])),
        lambda frame: dimly.votes(frame[["p"]]),
    ):
        local = dimly.WeakClassifier("linear", alpha=0.5).fit(FRAME[FEATURES], rows(FRAME))
        spread = fit(dimly.WeakClassifier("linear", alpha=0.5), folder, features=FEATURES, rows=rows, scheduler=client)
        assert spread.notes_ and spread.state_.findings == local.state_.findings
        np.testing.assert_allclose(spread.predict_proba(FRAME), local.predict_proba(FRAME), atol=2e-4)


def text_folder(folder, n_rows=600):
    """Tickets in three files, and a quarter of them checked."""
    frame, truth = tickets(n_rows)
    frame["checked"] = np.where(np.arange(n_rows) % 4, None, truth)
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(n_rows), 3)):
        frame.iloc[rows].to_parquet(folder / f"part-{number}.parquet")
    return frame, truth


PHRASES = {topic: words.split()[:2] for topic, words in TOPICS.items()}


def test_text_and_keywords_equal_the_local_fit_although_a_worker_is_killed(client, tmp_path):
    frame, _ = text_folder(tmp_path / "parts")

    def rows(part, phrases=PHRASES):
        return dimly.keywords(part[["text"]], phrases)

    local = dimly.WeakClassifier("linear", alpha=0.5).fit(frame[["text"]], rows(frame))
    client.wait_for_workers(2)
    victim, spread = min(client.run(os.getpid).values()), dimly.WeakClassifier("linear", alpha=0.5)
    with progress.log_to(AtIteration(3, lambda: os.kill(victim, signal.SIGKILL))):
        fit(spread, tmp_path / "parts", features=["text"], rows=rows, scheduler=client)
    assert victim not in client.run(os.getpid).values()
    np.testing.assert_allclose(spread.predict_proba(frame), local.predict_proba(frame), atol=1e-3)
    predict(spread, tmp_path / "parts", tmp_path / "out", rows=rows, scheduler=client)
    written = pd.read_parquet(tmp_path / "out").filter(like="posterior_")
    np.testing.assert_allclose(written, local.posterior_, atol=1e-3)


@pytest.mark.long
def test_the_command_line_labels_and_judges_a_folder_of_texts(client, tmp_path, capsys):
    _, truth = text_folder(tmp_path / "parts")
    pd.Series(PHRASES).explode().rename_axis("class").rename("phrase").to_csv(tmp_path / "phrases.csv")
    flags = f"--label checked --keywords {tmp_path}/phrases.csv --scheduler {client.scheduler.address}"
    main(f"fit {tmp_path}/parts --out {tmp_path}/out {flags}".split())
    written = pd.read_parquet(tmp_path / "out/predictions")
    summary = pd.read_json(tmp_path / "out/summary.json", typ="series")
    assert (
        len(list((tmp_path / "out/predictions").iterdir())) == 3 and written["id"].astype(int).is_monotonic_increasing
    )
    stated, unchecked = summary["accuracy"]["labels"], np.arange(len(truth)) % 4 > 0
    assert stated["lower"] - 0.02 <= np.mean((written["label"] == truth)[unchecked]) <= stated["upper"] + 0.02
    assert "Labels are " in capsys.readouterr().out and (tmp_path / "out/report.html").exists()


def test_the_workers_embed_their_own_texts(client, tmp_path):
    model = write_text_model(tmp_path / "tiny", 0)
    frame = pd.DataFrame({"note": [f"about the {word} number {i}" for i, word in enumerate(["cat", "soup"] * 30)]})
    frame["topic"] = ["pets", "food"] * 30
    (tmp_path / "parts").mkdir()
    for number in range(2):
        frame[number * 30 : number * 30 + 30].to_parquet(tmp_path / f"parts/{number}.parquet")
    spread = dimly.WeakClassifier(embed=model)
    fit(spread, tmp_path / "parts", features=["note"], rows=lambda part: dimly.labels(part["topic"]), scheduler=client)
    assert spread.predict(pd.DataFrame({"note": ["a kitten", "a cake"]})).tolist() == ["pets", "food"]


@pytest.mark.parametrize("n_odd_files", [1, 2])
def test_a_finding_about_a_source_must_hold_in_every_file(client, tmp_path, n_odd_files):
    for number in range(2):
        part = FRAME[number::2]
        part.assign(r=0 if number < n_odd_files else part["r"]).to_parquet(tmp_path / f"{number}.parquet")
    model = dimly.WeakClassifier("linear", alpha=0.5)
    fit(model, tmp_path, features=FEATURES, rows=CASES["votes"][0], scheduler=client)
    assert any("always give the same" in finding.text for finding in model.state_.findings) == (n_odd_files == 2)


def test_a_folder_gets_the_guard_against_leaks_the_drift_test_and_forgetting(client, tmp_path):
    rows = FRAME[["x", "z", "label"]].assign(id=np.arange(900), copy=TRUTH, reviewed=FRAME["label"].notna())
    for name, table in (("parts", rows), ("moved", rows.assign(x=rows["x"] + 3))):
        (tmp_path / name).mkdir()
        for start in (0, 450):
            table[start : start + 450].to_parquet(tmp_path / name / f"{start}.parquet")
    project = dimly.Project(tmp_path / "out")
    with pytest.warns(dimly.DimlyWarning, match="'copy' repeats the label, so it is left out"):
        project.fit(tmp_path / "parts", label="label", alpha=0.1, diagnose=False, scheduler=client)
    assert list(project.model.feature_names_in_) == ["x", "z"] and not project.status().is_out_of_date
    job = {"features": ["x", "reviewed"], "rows": lambda frame: dimly.labels(frame["label"]), "scheduler": client}
    model = fit(dimly.WeakClassifier(alpha=0.1), tmp_path / "parts", **job)
    assert list(model.feature_names_in_) == ["x"]

    model.state_ = replace(model.state_, thresholds={"predictions": np.array([[0.95, 0, 0, 0]])})
    predict(model, tmp_path / "parts", tmp_path / "usual", scheduler=client)
    with pytest.warns(dimly.DimlyWarning, match="These rows differ"):
        predict(model, tmp_path / "moved", tmp_path / "drifted", scheduler=client)
    assert [pd.read_parquet(tmp_path / name)["accepted"].any() for name in ("usual", "drifted")] == [True, False]

    with patch("dimly.project.partitioned.connect_client", lambda _: nullcontext(client)):
        project.update(forget=[3, 500])
    assert sorted(project.labels["id"].astype(int)) == sorted({*range(900)} - {3, 500})


def test_predictions_overwrite_no_kept_column_and_mix_with_no_older_file(folder, client, tmp_path):
    model = dimly.WeakClassifier("linear", alpha=0.5).fit(FRAME[FEATURES], TRUTH)
    with pytest.raises(dimly.DimlyError, match="'label' cannot be kept"):
        predict(model, folder, tmp_path, keep=["label"], scheduler=client)
    FRAME.to_parquet(tmp_path / "part-9.parquet")
    with pytest.raises(dimly.DimlyError, match=r"part-9\.parquet belongs to no file"):
        predict(model, folder, tmp_path, scheduler=client)


@pytest.mark.long
def test_a_checkpoint_of_other_labels_in_the_same_files_is_refused(folder, client, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    def fit_on(column):
        keywords = {"features": FEATURES, "scheduler": client, "checkpoint": tmp_path / "checkpoint"}
        fit(dimly.WeakClassifier("linear", alpha=0.5), folder, rows=lambda part: dimly.labels(part[column]), **keywords)

    with progress.log_to(whole := AtIteration(-1, None)):
        fit_on("p")
    with progress.log_to(AtIteration(whole.seen - 2, interrupt)), pytest.raises(KeyboardInterrupt):
        fit_on("p")
    with pytest.raises(dimly.DimlyError, match="not a checkpoint of these"):
        fit_on("q")
