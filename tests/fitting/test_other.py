"""Rows that belong to none of the classes, and rows that are unlike all that was learnt. All are simulated."""

import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dimly
from dimly import WeakClassifier

from helpers import TOPICS, blobs, flip, read_text_table, refused, run
from tiny_models import write_text_model

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
STRAYS = {"jobs": "vacancy salary career hiring", "weather": "rain sunny forecast storm"}
FILLER = ["please", "help", "with", "my", "the", "today", "again", "still", "order", "account"]
ODD = ["", "   ", "???", "где моя посылка", "我的包裹在哪里", "wo bleibt mein Paket und die Rechnung"]
FIT = "fit rows.csv --id id --picked-label example --effort quick --out out"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def traffic(n_rows=500, stray=0.3, seed=0):
    """The first fifth of the rows that have a class are examples."""
    rng, words = np.random.default_rng(seed), TOPICS | STRAYS
    topic = np.where(rng.random(n_rows) < stray, rng.choice(list(STRAYS), n_rows), rng.choice(list(TOPICS), n_rows))
    texts = [" ".join([*rng.choice(words[one].split(), 3), *rng.choice(FILLER, 3)]) for one in topic]
    table = pd.DataFrame({"id": range(n_rows), "text": texts, "topic": topic})
    table["truth"] = table["topic"].where(table["topic"].isin(TOPICS), "none")
    return table.assign(example=table["truth"].where((table["truth"] != "none") & (table.index < n_rows // 5)))


def labelled(model):
    return model.classes_[model.posterior_.argmax(axis=1)]


def far_blobs(n_rows=400):
    """A fifth of the rows lie all round the three classes."""
    (X, truth), rng = blobs(n_rows), np.random.default_rng(1)
    is_far, angle = np.arange(n_rows) % 5 == 4, rng.uniform(0, 7, n_rows)
    X[is_far] = (rng.uniform(6, 9, n_rows) * [np.cos(angle), np.sin(angle)]).T[is_far]
    return X, np.where(is_far, 3, truth)


@pytest.mark.parametrize("settings", [{}, {"model": "linear", "alpha": 0.1}])
def test_it_needs_no_example_and_is_saved_without_a_text(settings):
    table, new = traffic(), traffic(seed=1)
    model = WeakClassifier(other="none", **settings).fit(table[["text"]], dimly.labels(table["example"]))
    assert np.mean(labelled(model) == table["truth"]) > 0.9
    model.save("model.dimly")
    again = dimly.load("model.dimly")
    assert again.other == "none" and np.allclose(again.predict_proba(table[["text"]]), model.probabilities_, atol=1e-4)
    assert dimly.evaluate(again, new[["text"]], new["truth"]).accuracy > 0.9
    with zipfile.ZipFile("model.dimly") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any(text.encode() in content for text in table["text"])


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    "kind", ["labels", "candidates", "excluded", "noisy", "table", "votes that name it", "examples of it"]
)
def test_far_numbers_are_other_beside_any_evidence(kind):
    (X, truth), rng = far_blobs(), np.random.default_rng(0)
    is_told = (truth < 3) & (np.arange(len(X)) < 200)
    y = {
        "labels": lambda: dimly.labels(np.where(is_told, truth, None)),
        "candidates": lambda: dimly.candidates(np.where(is_told, [{k, rng.integers(3)} for k in truth], None)),
        "excluded": lambda: dimly.excluded(np.where(is_told, flip(truth % 3, 1, rng), None)),
        "table": lambda: dimly.labels(
            np.where(is_told, flip(truth % 3, 0.1, rng), None), noise=0.05 + 0.85 * np.eye(3)
        ),
        "noisy": lambda: dimly.labels(np.where(is_told, flip(truth % 3, 0.1, rng), None), noise="estimate"),
        "votes that name it": lambda: dimly.votes({"a": flip(truth, 0.15, rng)}),
        "examples of it": lambda: dimly.labels(np.where(np.arange(len(X)) < 100, truth, None), representative=False),
    }[kind]()
    model = WeakClassifier(other=3, effort="quick").fit(X, y)
    assert np.mean(labelled(model) == truth) > 0.9
    assert model.predict([[40, 0], [-40, 40], [2.5, 0]]).tolist() == [3, 3, 0]


def test_a_class_keeps_a_capped_number_of_vectors():
    X, truth = blobs(900)
    assert len(WeakClassifier("linear", other=3).fit(X, truth).state_.gate.examples.vectors) == 300


def test_keywords_do_not_make_every_uncovered_row_other():
    table = traffic(stray=0.1)
    y = dimly.keywords(table["text"], {topic: words.split()[:1] for topic, words in TOPICS.items()})
    assert np.mean(labelled(WeakClassifier(other="none").fit(table[["text"]], y)) == table["truth"]) > 0.85


def test_it_needs_no_description(tmp_path):
    texts = pd.DataFrame(
        {"text": ["the cat", "a dog", "puppy", "kitten cat", "the soup", "a cake", "rice", "bread"] * 6}
    )
    texts.loc[len(texts)] = "zebra crossing"
    texts.attrs["text"] = ["text"]
    model = WeakClassifier(embed=write_text_model(tmp_path / "tiny", 0), other="none")
    model.fit(texts, dimly.descriptions({"pets": "cat dog", "food": "soup bread"}))
    assert labelled(model)[-1] == "none" and np.mean(labelled(model)[:-1] == (["pets"] * 4 + ["food"] * 4) * 6) > 0.8


@pytest.mark.long
def test_checks_that_find_none_make_it_rare():
    table = traffic(stray=0)
    checks = dimly.labels(table["truth"].where(table.index % 4 == 0).where(table.index >= 100), name="checks")
    y = dimly.labels(table["example"], representative=False) + checks
    assert np.mean(labelled(WeakClassifier(other="none").fit(table[["text"]], y)) == "none") < 0.02


def test_odd_texts_are_unfamiliar_and_ordinary_ones_are_not():
    table, new = traffic(stray=0), traffic(2000, stray=0, seed=1)
    model = WeakClassifier("linear").fit(table[["text"]], table["truth"])
    assert model.unfamiliar(pd.DataFrame({"text": [*ODD, None]})).all()
    assert model.unfamiliar(new[["text"]]).mean() <= 0.02


@pytest.mark.parametrize("n_rows", [100, 1000])
def test_unseen_categories_and_far_numbers_are_unfamiliar(n_rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(size=(5000, 8)), columns=list("abcdefgh"))
    table = table.assign(shop=rng.choice(["north", "south"], 5000), name=rng.integers(10**6, size=5000).astype(str))
    model = WeakClassifier("linear").fit(table[:n_rows], table["a"][:n_rows] > 1)
    assert model.unfamiliar(table[n_rows:]).mean() <= 0.025
    usual = table[:1].assign(**dict.fromkeys("abcdefgh", 1.0))
    odd = pd.concat([usual, usual.assign(shop="east"), usual.assign(c=1e4), usual.assign(d=-500)])
    assert model.unfamiliar(odd).tolist() == [False, True, True, True]


def fit(table, flags=""):
    table.drop(columns=["topic", "truth"]).to_csv("rows.csv", index=False)
    run(f"{FIT} {flags}")
    return json.loads(Path("out/summary.json").read_text()), pd.read_csv("out/predictions.csv")


def answer(truth):
    sheet = read_text_table("out/to_label.csv")
    sheet.assign(answer=truth.to_numpy()[sheet["id"].astype(int)]).to_csv("out/to_label.csv", index=False)


def test_unfamiliar_rows_are_counted_and_never_pass(capsys):
    table = traffic(stray=0)
    table.drop(columns=["topic", "example"]).assign(truth=table["truth"].where(table.index % 2 == 0)).to_csv(
        "rows.csv", index=False
    )
    run("fit rows.csv --id id --label truth --model linear --out out")
    pd.DataFrame({"id": range(7), "text": [*ODD, table["text"][0]]}).to_csv("new.csv", index=False)
    for flag in ("--min-confidence 0.01", "--accuracy 0.9"):
        run(f"predict out/model.dimly new.csv --out p.csv {flag}")
        found = pd.read_csv("p.csv")
        assert found["unfamiliar"].tolist() == found["label"].isna().tolist() == [True] * 6 + [False]
        assert not found["accepted"][:6].any() and "6 row(s) are unfamiliar" in capsys.readouterr().out


@pytest.mark.long
def test_a_theme_becomes_a_class_and_older_answers_do_not_erase_it(capsys):
    table = traffic(600)
    summary, _ = fit(table, "--other none")
    for topic, theme in zip(STRAYS, sorted(summary["themes"][:2], key=lambda one: "rain" in one["words"]), strict=True):
        assert set(table["topic"][theme["examples"]]) == {topic} and STRAYS[topic].split()[0] in theme["words"]
        assert abs(theme["rows"] - np.sum(table["topic"] == topic)) < 25
        assert theme["texts"][0] in Path("out/report.html").read_text()
    answer(table["truth"])
    summary, labels = fit(table, "--other none --answers out/to_label.csv")
    stated, given = summary["accuracy"]["labels"], read_text_table("out/answers.csv")
    assert stated["lower"] <= np.mean(labels["label"] == table["truth"]) <= stated["upper"]
    share = next(one for one in summary["shares"] if one["class"] == "none")
    assert share["lower"] < np.mean(table["truth"] == "none") < share["upper"]

    Path("jobs.csv").write_text("class,phrase\njobs,vacancy\njobs,salary\n")
    truth = table["truth"].mask(table["topic"] == "jobs", "jobs")
    summary, labels = fit(table, "--other none --keywords jobs.csv")
    assert min((labels["label"] == truth).groupby(truth).mean()) > 0.9
    assert "harms" not in str(summary["sources"])
    assert "are older than a class" in capsys.readouterr().out and read_text_table("out/answers.csv").equals(given)
    outdated = given.query("answer == 'none' and why != 'picked'")["id"]
    assert set(outdated) <= set(read_text_table("out/to_label.csv")["id"])
    answer(truth)
    summary, labels = fit(table, "--other none --keywords jobs.csv --answers out/to_label.csv")
    assert "await an answer" not in summary["verdict"] and np.mean(labels["label"] == truth) > 0.95


@pytest.mark.parametrize(
    ("typed", "when", "label"),
    [
        ("biling", "If it means 'billing'", "billing"),
        ("it's odd", "If it is a new", "it's odd"),
        ("n/a", "If it means none", "n/a"),
    ],
)
def test_an_unknown_answer_gets_commands_that_work(typed, when, label, capsys):
    fit(table := traffic(150), "--no-diagnose")
    answer(table["truth"].replace("none", typed))
    lines = refused(f"{FIT} --no-diagnose --answers out/to_label.csv", capsys).splitlines()
    command = next(lines[i + 1] for i, line in enumerate(lines) if line.startswith(when))
    run(shlex.join(shlex.split(command)[1:]))
    ids = read_text_table("out/answers.csv").query("answer == @typed")["id"].astype(int)
    assert len(ids) and set(read_text_table("out/predictions.csv")["label"][ids]) == {label}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--other Billing", "Did you mean 'billing'"),
        ("--other none --multi-label", "does not go with"),
        ("--other none --order billing,delivery,login", "no place in an order"),
    ],
)
def test_an_other_that_cannot_work_is_refused(flags, message, capsys):
    traffic(60).drop(columns=["topic", "truth"]).to_csv("rows.csv", index=False)
    assert message in refused(f"{FIT} {flags}", capsys)


def test_a_class_with_one_example_keeps_most_of_its_rows():
    X, y = np.random.default_rng(0).normal(np.repeat([0, 5], 100)[:, None], size=(200, 4)), np.full(200, None)
    y[:20], y[100] = "a", "b"
    assert np.mean(WeakClassifier("linear", other="none").fit(X, y).predict(X) == "none") < 0.25


def test_rows_of_zeros_are_familiar_where_they_are_common():
    X = sparse.csr_array(np.random.default_rng(0).random((200, 3)) < 0.3, dtype=float)
    assert not WeakClassifier("linear").fit(X, X.toarray()[:, 0] > 0).unfamiliar(X).any()


def test_far_numbers_in_a_sparse_matrix_are_unfamiliar():
    X, truth = blobs(200)
    model = WeakClassifier("linear").fit(sparse.csr_array(X), truth)
    assert model.unfamiliar(sparse.csr_array([[0, 1e3], X[0]])).tolist() == [True, False]
