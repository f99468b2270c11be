"""Fine-tuning and its export, with a tiny local encoder. All texts and votes are simulated."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import dimly
from dimly import DimlyError, WeakClassifier
from dimly.estimation import Sample, mean
from dimly.estimators import tuning
from dimly.models import fine_tuning
from dimly.project.folder import Folder
from dimly.project.running import WarmRefitter
from dimly.service.model import ServedModel

from helpers import every_kind, read_text_table, refused, run
from tiny_models import TOPICS, WORDS, write_transformer

pytestmark = [pytest.mark.filterwarnings("ignore::dimly.DimlyWarning"), pytest.mark.xdist_group("transformers")]
FIT = "fit rows.csv --id id --label checked --vote vote --effort quick --embed-model tiny --tune --out out"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_transformer(tmp_path_factory.mktemp("tiny"), 0)


@pytest.fixture(autouse=True)
def rows(encoder, tmp_path, monkeypatch):
    """The tiny encoder's weights are random, so a few steps show as much as many."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fine_tuning, "_LEAST_STEPS", 10)
    shutil.copytree(encoder, "tiny")
    rng = np.random.default_rng(0)
    truth = rng.choice(list(TOPICS), 240)
    texts = [" ".join([*rng.choice(TOPICS[one], 4), *rng.choice(WORDS[1:], 5), f"w{i}"]) for i, one in enumerate(truth)]
    table = pd.DataFrame({"id": range(240), "text": texts, "checked": np.where(np.arange(240) % 4, None, truth)})
    table["vote"] = np.where(rng.random(240) < 0.8, truth, rng.choice(list(TOPICS), 240))
    table.to_csv("rows.csv", index=False)
    return table.assign(truth=truth)


def tuned(X, y):
    return WeakClassifier(tune=True, embed="tiny", effort="quick").fit(X, y)


def evidence(rows):
    return dimly.labels(rows["checked"]) + dimly.votes(rows[["vote"]])


def exported(folder, texts):
    from transformers import pipeline

    answers = pipeline("text-classification", str(folder), truncation=True, top_k=None)(texts)
    return pd.DataFrame([{one["label"]: one["score"] for one in row} for row in answers]).sort_index(axis=1)


def test_predictions_average_the_export_and_the_frozen_model_and_the_figures_are_their_own(rows):
    X, y, is_checked = rows[["text"]], evidence(rows), rows["checked"].notna()
    model, frozen = tuned(X, y), WeakClassifier(embed="tiny", effort="quick").fit(X, y)
    model.export("export")
    alone, scale = exported("export", rows["text"].tolist()), model.state_.tuned.scale
    expected = softmax(scale * np.log(alone.to_numpy() + frozen.predict_proba(X)), axis=1)
    assert np.allclose(model.predict_proba(X), expected, atol=1e-4)
    assert np.allclose(model.probabilities_, expected, atol=1e-4) and np.allclose(model.posterior_, frozen.posterior_)
    right = (alone.idxmax(axis=1) == rows["truth"])[is_checked].mean()
    assert right > 0.8 and f"This model alone is {right:.1%} right" in Path("export/README.md").read_text()
    assert not any(str(Path.cwd()).encode() in path.read_bytes() for path in Path("export").iterdir())

    model.save("model.dimly")
    shutil.rmtree("export")
    again = dimly.load("model.dimly")
    with ThreadPoolExecutor(8) as pool:
        answers = np.vstack(list(pool.map(lambda text: again.predict_proba([text]), rows["text"][:32])))
    assert np.allclose(answers, expected[:32], atol=1e-4) and not dimly.drift(again, X).shifted
    assert dimly.diagnose(again, X, y).accuracy.loc["predictions", "n"] == 60
    assert dimly.diagnose(again, X[::-1].reset_index(drop=True), y).accuracy.loc["predictions", "n"] == 0


@pytest.mark.long
def test_the_checks_that_measure_it_have_no_part_in_it(rows):
    other = rows.assign(checked=rows["checked"].mask((rows.index < 160) & (rows["checked"] == "pets"), "food"))
    first, second = (tuned(rows[["text"]], evidence(table)).state_.tuned for table in (rows, other))
    assert np.array_equal(first.transformer.files["model.safetensors"], second.transformer.files["model.safetensors"])
    assert first.accuracy[0] > second.accuracy[0]


def test_of_many_exact_labels_only_those_held_out_measure_and_pairs_are_read(rows, monkeypatch):
    seen = []
    monkeypatch.setattr(tuning, "fine_tune", lambda _, texts, *rest: seen.extend(texts))
    X = pd.concat([rows[["text"]].assign(reply=rows["text"].to_numpy()[::-1])] * 2, ignore_index=True)
    y = np.tile(np.random.default_rng(0).choice(["a", "b"], len(rows)), 2)
    model = tuned(X, y)
    held_out = model.state_.tuned.held_out
    assert len(held_out) == 160 and len(seen[0]) == 2 and set(seen).isdisjoint(X.iloc[held_out].itertuples(False, None))
    assert dimly.diagnose(model, X, y).accuracy.loc["predictions", "n"] == (160 if not model.notes_ else 480)


def test_a_thinned_sample_still_stands_for_all_rows():
    rng, values = np.random.default_rng(0), np.linspace(0, 1, 2000)
    chance, covered = 0.1 + 0.5 * values, []
    for _ in range(200):
        drawn = np.flatnonzero(rng.random(2000) < chance)
        sample = Sample.of(drawn, chance[drawn], 2000).subsample(rng.permutation(drawn)[:100])
        found = mean(1.0 * (values[sample.checked] > 0.3), sample, new_rows=True)
        covered.append(found.lower <= 0.7 <= found.upper)
    assert np.mean(covered) >= 0.92


@pytest.mark.long
def test_a_worse_tuning_is_exported_but_not_delivered(rows, monkeypatch, capsys):
    def mislead(network, texts, targets, seed):
        fine_tuning.fine_tune(network, texts, np.round(1 - targets), seed)

    monkeypatch.setattr(tuning, "fine_tune", mislead)
    run(FIT)
    assert "so the frozen model is delivered" in " ".join(capsys.readouterr().out.split())
    assert "made the predictions worse" in Path("out/transformer/README.md").read_text()
    assert np.mean(dimly.load("out/model.dimly").predict(rows[["text"]]) == rows["truth"]) > 0.9


@pytest.mark.long
def test_a_folder_keeps_its_export_in_step_and_survives_an_interruption(rows, monkeypatch):
    run(FIT)
    assert json.loads(Path("out/summary.json").read_text())["tuning"]["export"]["n"] == 60
    run("predict out/model.dimly rows.csv --out new.csv")
    new, old = (read_text_table(path)["p_pets"].astype(float) for path in ("new.csv", "out/predictions.csv"))
    assert np.allclose(new, old, atol=1e-4)
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tuning, "fine_tune", interrupt)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run("update out")
    assert before == {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    page = WarmRefitter(Folder(Path("out")))
    assert page.run().diagnosis.accuracy.loc["labels", "n"] == 60 and page.run().model.state_.tuned is None
    run(FIT.replace("--tune", ""))
    assert not Path("out/transformer").exists()


def test_what_would_stop_a_tuning_is_refused_before_the_fit(rows, monkeypatch, capsys):
    with pytest.raises(DimlyError, match="Only a tuned model"):
        WeakClassifier().fit([[0], [1]], [0, 1]).export("export")
    monkeypatch.setattr("dimly.fitting.procedure.fit", None)
    with pytest.raises(DimlyError, match="no column of free text"):
        tuned(rows[["id"]] % 7, rows["truth"])
    with pytest.raises(DimlyError, match="there are 3"):
        tuned(rows[["text"]].assign(a=rows["text"], b=rows["text"]), rows["truth"])
    assert "does not go with --multi-label" in refused(f"{FIT} --multi-label", capsys)
    monkeypatch.setattr(fine_tuning, "free_memory", lambda: 1000)
    assert "GB of memory" in refused(FIT, capsys)
    Path("out/transformer").mkdir(parents=True)
    Path("out/transformer/mine.txt").write_text("mine")
    assert "already exists and is not an export" in refused(FIT, capsys)
    monkeypatch.setattr(tuning, "find_spec", lambda name: None)
    assert "needs the extra 'tune'" in refused(FIT.replace("--out out", "--out other"), capsys)


@pytest.mark.long
def test_it_learns_beside_every_kind_of_evidence(rows):
    truth = np.arange(len(rows)) % 3
    X = pd.DataFrame({"text": [f"{WORDS[4 + 2 * k]} {text}" for k, text in zip(truth, rows["text"], strict=True)]})
    checks = dimly.labels(np.where(np.arange(len(rows)) % 8, None, truth))
    for name, y in every_kind(truth).items():
        model = tuned(X, y + checks)
        assert np.allclose(model.predict_proba(X).sum(axis=1), 1), name
        assert model.state_.tuned.accuracy and dimly.diagnose(model, X, y + checks).accuracy.loc["predictions", "n"], (
            name
        )


@pytest.mark.long
def test_a_tuned_folder_takes_checks_and_batches_and_forgets(rows, capsys):
    rows.assign(text=rows["text"].mask(rows.index == 5, "")).drop(columns=["truth", "checked"]).to_csv(
        "rows.csv", index=False
    )
    Path("topics.csv").write_text("class,description\npets,about a cat\nfood,about soup\n")
    run(FIT.replace("--label checked", "--describe topics.csv --other none"))
    assert "accuracy is unknown" in Path("out/transformer/README.md").read_text()
    sheet = read_text_table("out/to_label.csv")
    sheet.assign(answer=rows["truth"][sheet["id"].astype(int)].to_numpy()).to_csv("out/to_label.csv", index=False)
    rows[["text", "vote"]].assign(id=rows["id"] + 1000, text=rows["text"] + " the").to_csv("new.csv", index=False)
    run("update out new.csv")
    assert "checks that it has not seen" in " ".join(capsys.readouterr().out.split())
    reply = ServedModel(Path("out/model.dimly"), None).predict([{"text": "cat dog puppy kitten"}, {"text": ""}])
    expected = dimly.load("out/model.dimly").predict_proba(["cat dog puppy kitten"])[0]
    assert np.allclose(list(reply["predictions"][0]["probabilities"].values()), expected, atol=1e-5)
    weights = Path("out/transformer/model.safetensors").read_bytes()
    Path("gone.txt").write_text("7\n")
    run("update out --forget gone.txt")
    assert Path("out/transformer/model.safetensors").read_bytes() != weights


@pytest.mark.long
def test_the_export_loads_without_dimly(rows):
    tuned(rows[["text"]], evidence(rows)).export("export")
    code = (
        "import sys; sys.modules['dimly'] = None; from transformers import pipeline; "
        "print(pipeline('text-classification', 'export')('cat dog puppy kitten')[0]['label'])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "pets"
