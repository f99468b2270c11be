"""From a table with no classes to labels. All texts and the language model are simulated."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from stand_in import completion, error, serving

import dimly
from dimly import WeakClustering
from dimly.fitting.clustering import _without_empty_clusters

from helpers import TOPICS, read_text_table, refused, run

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
WORDS = TOPICS | {"jobs": "vacancy salary career hiring"}
CLUSTER = "cluster rows.csv --id id --out out"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(sizes, seed=0):
    rng = np.random.default_rng(seed)
    topic = rng.permutation(np.repeat(list(sizes), list(sizes.values())))
    filler = ["please", "help", "with", "my", "the", "again", "still"]
    lines = [" ".join([*rng.choice(WORDS[name].split(), 4), *rng.choice(filler, 2)]) for name in topic]
    return pd.DataFrame({"id": [f"{seed}-{i}" for i in range(len(topic))], "text": lines}), topic


@pytest.fixture
def topic():
    rows, topic = texts({"billing": 110, "delivery": 60, "login": 30})
    rows.to_csv("rows.csv", index=False)
    return topic


@pytest.mark.parametrize("n_clusters", ["auto", 4])
def test_uneven_clusters_are_found_with_or_without_their_number(n_clusters):
    X, truth = make_blobs([240, 80, 50, 30], n_features=8, random_state=0)
    model = WeakClustering(n_clusters, random_state=0).fit(X)
    assert model.n_clusters_ == 4 and adjusted_rand_score(truth, model.labels_) > 0.98
    assert np.array_equal(model.predict(X), model.labels_)


def test_a_found_class_that_is_no_rows_likeliest_gets_the_rows_that_suit_it_best():
    probabilities = np.array([[0.9, 0.05, 0.05], [0.55, 0.05, 0.4], [0.1, 0.8, 0.1], [0.05, 0.9, 0.05]])
    state = WeakClustering(3, model="linear").fit(np.arange(4.0)[:, None]).state_
    state = replace(state, probabilities=probabilities, posterior=probabilities[:0])
    assert _without_empty_clusters(state, np.array([0.25, 0.5, 0.25])).posterior.argmax(axis=1).tolist() == [0, 2, 1, 1]


def test_a_uniform_balance_still_gives_equal_sizes():
    X, _ = make_blobs([150, 50], n_features=4, random_state=0)
    assert np.bincount(WeakClustering(2, balance="uniform").fit(X).labels_).min() > 80


@pytest.mark.parametrize(("n_clusters", "words"), [(2, "too few"), (6, "are compact"), (14, "too many")])
def test_the_verdict_says_whether_the_number_suits_the_rows(n_clusters, words):
    X, _ = make_blobs(360, n_features=8, centers=6, random_state=1)
    assert words in dimly.diagnose(WeakClustering(n_clusters).fit(X), X).verdict


@pytest.mark.parametrize(("n_columns", "n_clusters"), [(2, 3), (10, "auto")])
def test_parts_of_noise_are_not_called_compact(n_columns, n_clusters):
    X = np.random.default_rng(0).random((400, n_columns))
    assert "arbitrary" in dimly.diagnose(WeakClustering(n_clusters).fit(X), X).verdict


def test_the_classes_are_named_and_an_edited_file_stays_and_leads_to_labels(topic, capsys):
    run(CLUSTER)
    classes = read_text_table("out/classes.csv")
    assert classes["size"].tolist() == ["110", "60", "30"] and "--describe out/classes.csv" in capsys.readouterr().out
    for name, words in zip(classes["class"], TOPICS.values(), strict=True):
        assert set(name.split()) <= set(words.split()) and name in Path("out/report.html").read_text()
    run(f"{CLUSTER} -k 2")
    assert len(read_text_table("out/classes.csv")) == 2
    classes.assign(**{"class": ["billing", "billing", "login"]}).to_csv("out/classes.csv", index=False)
    edited = Path("out/classes.csv").read_bytes()
    run(CLUSTER)
    assert Path("out/classes.csv").read_bytes() == edited and len(read_text_table("out/classes-2.csv")) == 3

    with serving(lambda request, _: completion('{"label": "login"}') if "reset" in request["text"] else None) as server:
        run(
            f"label rows.csv --id id --describe out/classes.csv --llm m --endpoint {server.address} --pilot 9 --out out"
        )
    prompt = server.requests[0]["messages"][0]["content"]
    assert all(description in prompt for description in classes["description"])
    assert json.loads(Path("out/summary.json").read_text())["classes"] == ["billing", "login"]
    assert Path("out/classes.csv").read_bytes() == edited


def named(request, number):
    return completion(json.dumps({"name": f"=kind {min(number, 2)}", "description": "What it is about."}))


def test_a_language_model_names_the_classes_from_a_few_texts_and_is_paid_once(topic, capsys):
    with serving(named) as server:
        command = f"{CLUSTER} --llm m --endpoint {server.address}"
        run(f"{command} --dry-run")
        assert not server.requests and not Path("out/classes.csv").exists()
        run(f"{command} --max-requests 1")
        assert len(server.requests) == 1 and "2 class names came from phrases" in "".join(capsys.readouterr())
        run(command)
        run(command)
    assert len(server.requests) == 3
    sent = [json.loads(request["text"]) for request in server.requests]
    assert all(len(few) <= 5 and set(few) <= set(read_text_table("rows.csv")["text"]) for few in sent)
    names = read_text_table("out/classes.csv")["class"]
    assert names.is_unique and names.str.startswith("'=kind").all()


def test_a_providers_refusal_is_an_error_and_the_phrases_stay(topic, capsys):
    with serving(lambda *_: error(401, "Incorrect API key")) as server:
        assert "came from phrases" in refused(f"{CLUSTER} --llm m --endpoint {server.address}", capsys)
    assert len(server.requests) == 1 and len(read_text_table("out/classes.csv")) == 3


def labelled(sizes, seed=0):
    rows, topic = texts(sizes, seed)
    return rows.assign(label=np.where(np.isin(topic, list(TOPICS)) & (rows.index % 2 == 0), topic, "")), topic


def test_one_missing_class_is_one_theme():
    rows, _ = labelled(dict.fromkeys(WORDS, 100))
    rows.to_csv("rows.csv", index=False)
    run("fit rows.csv --id id --picked-label label --other none --effort quick --out out")
    (theme,) = json.loads(Path("out/summary.json").read_text())["themes"]
    assert "vacancy" in theme["words"] and abs(theme["rows"] - 100) < 20


@pytest.mark.parametrize("n_jobs", [0, 40])
def test_update_says_when_a_batch_holds_a_class_that_the_model_lacks(n_jobs, capsys):
    labelled(dict.fromkeys(TOPICS, 70))[0].to_csv("rows.csv", index=False)
    run("fit rows.csv --id id --label label --effort quick --out out")
    texts(dict.fromkeys(TOPICS, 25) | {"jobs": n_jobs}, seed=1)[0].to_csv("new.csv", index=False)
    capsys.readouterr()
    run("update out new.csv")
    output = " ".join(capsys.readouterr().out.split())
    assert ("a class that the model lacks" in output) == bool(n_jobs) == ("vacancy" in output or "salary" in output)


def test_the_report_names_classes_that_voters_mix_and_copies_that_conflict():
    (rows, topic), rng = texts(dict.fromkeys(TOPICS, 80)), np.random.default_rng(0)
    for voter in "abc":
        rows[voter] = np.where(topic == "login", topic, rng.choice(["billing", "delivery"], len(rows)))
    rows.loc[:1, "text"] = "the very same words"
    rows.assign(label=["login", "billing", *[""] * (len(rows) - 2)]).to_csv("rows.csv", index=False)
    run("fit rows.csv --id id --vote a --vote b --vote c --picked-label label --effort quick --out out")
    diagnosis = dimly.Project("out").update().diagnosis
    assert diagnosis.inseparable.to_numpy().tolist() == [["billing", "delivery", "sources"]]
    assert diagnosis.conflicting_duplicates.loc[0, "rows"] == [0, 1]
    assert "the very same words" in Path("out/report.html").read_text()


def test_a_second_fit_in_one_process_finds_the_same_classes():
    X = np.random.default_rng(0).normal(size=(300, 5))
    first, *later = (WeakClustering("auto", model="linear").fit_predict(X).tolist() for _ in range(3))
    assert later == [first, first]
