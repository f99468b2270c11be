"""Drift, and the batches that renew a guarantee. All rows are simulated."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import dimly
from dimly.monitoring.drift import _log_p_value

from helpers import read_text_table, refused, run, tickets

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
MODELS = Path(__file__).parents[1] / "models"


def people(n_rows, seed):
    """With a long tail of words and of towns, which a model knows better in its own rows than in new ones."""
    (rows, truth), rng = tickets(n_rows, seed), np.random.default_rng(seed)
    tails = [" ".join(f"w{word}" for word in line) for line in rng.zipf(1.2, (n_rows, 4))]
    columns = {"age": rng.normal(40, 9, n_rows), "town": pd.Categorical(rng.zipf(1.5, n_rows).astype(str))}
    return pd.DataFrame({"text": rows["text"] + " " + tails} | columns), truth


@pytest.fixture(scope="module")
def model():
    return dimly.WeakClassifier("linear").fit(*people(400, 0))


def test_rows_like_the_models_own_are_no_drift_however_many(model):
    X = people(6000, 1)[0]
    assert not any(dimly.drift(model, X[start : start + 100]).shifted for start in range(0, 3000, 100))
    assert dimly.drift(model, X).shifted is False and dimly.drift(model, X[:99]).shifted is None


def test_a_slight_shift_is_none_though_it_is_significant():
    X = np.random.default_rng(0).normal(size=(10_000, 2))
    model = dimly.WeakClassifier("linear", alpha=1).fit(X[:5000], X[:5000, 0] > 0)
    assert stats.ttest_ind(X[:5000, 1], X[5000:, 1] + 0.09).pvalue < 1e-3
    assert [dimly.drift(model, X[5000:] + np.array([0, step])).shifted for step in (0.09, 0.3)] == [False, True]


def test_it_says_what_moved(model):
    X, truth = people(1500, 2)
    is_other = np.arange(500) % 5 == 0
    found = dimly.drift(model, X[:500].assign(text=X["text"][:500].mask(is_other, "subscribe to my channel")))
    line = found.moved.set_index("trait").loc["have the word 'subscribe' in 'text'"]
    assert found.shifted and line["what"] == "words" and line["now"] == 0.2 and line["before"] < 0.01
    older = dimly.drift(model, X[:500].assign(age=X["age"] + 12)).moved.query("column == 'age'").iloc[0]
    assert older["now"] == pytest.approx(
        np.mean(X["age"][:500] + 12 > float(re.search(r"[\d.]+", older["trait"])[0])), abs=0.005
    )
    assert "100% have no 'age'" in str(dimly.drift(model, X.assign(age=np.nan)))
    assert "are labelled 'login'" in str(dimly.drift(model, X[truth != "login"]))
    assert {"confidence", "unfamiliar rows"} <= set(dimly.drift(model, X.assign(text="")).moved["what"])


@pytest.mark.parametrize("kind", ["numbers", "a curve", "categories", "a text and a category"])
def test_it_sees_columns_that_no_longer_go_together(kind):
    rng, (rows, topic) = np.random.default_rng(0), tickets(1500)
    x, noise = rng.normal(size=(2, 1500))
    a, b = {
        "numbers": (x, 0.9 * x + 0.44 * noise),
        "a curve": (x, x**2 + 0.3 * noise),
        "categories": (pd.Categorical(topic), pd.Categorical(np.where(noise > 1, "other", topic))),
        "a text and a category": (rows["text"], pd.Categorical(topic)),
    }[kind]
    X = pd.DataFrame({"a": a, "b": b, "c": rng.normal(size=1500)})
    model = dimly.WeakClassifier("linear", alpha=0.1).fit(X[:1000], X["c"][:1000] > 0)
    new = X[1000:].reset_index(drop=True)
    found = dimly.drift(model, new.assign(b=new["b"].sample(frac=1, random_state=0).reset_index(drop=True)))
    assert not dimly.drift(model, new).shifted and "in how columns go together." in found.headline
    assert all("'a'" in trait and "'b'" in trait for trait in found.moved["trait"])


def in_bursts(n_rows, length, rng):
    """Rows that share most of their words and of their number with the others of their burst."""
    burst = (np.arange(n_rows) + rng.integers(length)) // length
    words = np.where(rng.random((n_rows, 8)) < 0.9, rng.zipf(1.3, (n_rows, 8))[burst], rng.zipf(1.3, (n_rows, 8)))
    number = rng.normal(size=n_rows)[burst] + 0.3 * rng.normal(size=n_rows)
    return pd.DataFrame({"text": [" ".join(f"w{word}" for word in line) for line in words], "number": number})


@pytest.mark.parametrize(("old", "new"), [(25, 25), (1, 25), (5, 5)])
def test_bursts_of_similar_rows_are_no_drift_and_do_not_hide_one(old, new):
    rng = np.random.default_rng(0)
    X = in_bursts(1000, old, rng).assign(steady=rng.normal(size=1000))
    model = dimly.WeakClassifier("linear", alpha=0.1).fit(X, X["number"] > 0)
    weeks = [in_bursts(500, new, rng).assign(steady=rng.normal(size=500)) for _ in range(20)]
    assert sum(dimly.drift(model, week).shifted for week in weeks) <= 1
    assert dimly.drift(model, weeks[0].assign(steady=weeks[0]["steady"] + 1)).shifted


def test_the_test_of_two_shares_agrees_with_scipy():
    expected = stats.chi2_contingency([[30, 270], [90, 410]], correction=False, lambda_="log-likelihood").pvalue
    assert np.exp(_log_p_value(np.array([0.1]), 300, np.array([0.18]), 500)) == pytest.approx(expected)


def test_vectors_and_sparse_rows_and_clusters():
    X = np.random.default_rng(0).normal(size=(600, 30))
    for shaped in (lambda part: pd.DataFrame({"v": list(part)}), lambda part: sparse.csr_array(part.clip(0))):
        model = dimly.WeakClustering(2, model="linear", n_init=1).fit(shaped(X[:200]))
        assert [dimly.drift(model, shaped(X[200:] + step)).shifted for step in (0, 0.5)] == [False, True]


def test_the_summary_is_stored_without_text_and_a_released_model_says_that_it_has_none(model, tmp_path):
    model.save(tmp_path / "model.dimly")
    X = people(300, 3)[0].assign(age=70)
    assert dimly.drift(dimly.load(tmp_path / "model.dimly"), X).moved.equals(dimly.drift(model, X).moved)
    manifest = json.loads(zipfile.ZipFile(tmp_path / "model.dimly").read("manifest.json"))
    profile = json.dumps(dict(manifest["content"]["mapping"])["state"]["fields"]["profile"])
    assert "tokens" in profile and "refund" not in profile
    released = dimly.load(MODELS / "version_2" / "kernel.dimly")
    assert "no summary" in str(dimly.drift(released, np.zeros((100, 2))))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, truth = tickets(600)
    rows.assign(checked=np.where(rows.index % 3, None, truth)).to_csv("rows.csv", index=False)
    run("fit rows.csv --label checked --model linear --alpha 0.01 --accuracy 0.9 --out out")
    return dict(zip(rows["id"], truth, strict=True))


def week(number, n_rows=300):
    """Customers have new words for two of the topics."""
    rows, truth = tickets(n_rows, number)
    words = {
        "refund": "rebate",
        "invoice": "bill",
        "charge": "fee",
        "card": "wallet",
        "courier": "van",
        "parcel": "packet",
    }
    rows = pd.DataFrame({"id": f"w{number}-" + rows["id"], "text": rows["text"].replace(words, regex=True)})
    rows.to_csv("new.csv", index=False)
    return dict(zip(rows["id"], truth, strict=True))


def summary():
    return json.loads(Path("out/summary.json").read_text())


@pytest.mark.long
def test_a_guarantee_lapses_under_drift_and_an_update_with_checks_renews_it(folder, capsys):
    predict = "predict out/model.dimly new.csv --accuracy 0.9 --fail-on-drift --out labels.csv"
    tickets(300, 1)[0].to_csv("new.csv", index=False)
    run(predict)
    assert "No drift" in capsys.readouterr().out and (read_text_table("labels.csv")["label"] != "").mean() > 0.5
    truth = week(2)
    with pytest.raises(SystemExit, match="3"):
        run(predict)
    assert "dimly update" in capsys.readouterr().out and set(read_text_table("labels.csv")["label"]) == {""}

    run("update out new.csv")
    assert "have no checks yet" in summary()["verdict"] and summary()["accuracy"]["labels"]["lower"] < 2 / 3
    later = week(3)
    run(predict)
    assert set(read_text_table("labels.csv")["label"]) == {""}
    for _ in range(2):
        sheet = read_text_table("out/to_label.csv")
        sheet.assign(answer=sheet["id"].map(truth | folder)).to_csv("filled.csv", index=False)
        run("fit --job out/job.toml --answers filled.csv --out out")
    labels, (first, last) = read_text_table("out/predictions.csv")[600:], summary()["batches"]
    assert last["lower"] <= np.mean(labels["label"] == labels["id"].map(truth)) <= last["upper"] and last["n"] >= 100
    assert first["rows"] == 600 and "the new model beats the earlier one" in Path("out/report.html").read_text()
    assert summary()["against_earlier"]["gain"]["lower"] > 0
    run(predict)
    accepted = read_text_table("labels.csv").query("label != ''")
    assert len(accepted) > 100 and np.mean(accepted["label"] == accepted["id"].map(later)) >= 0.9

    run("update out new.csv")
    assert summary()["rows"] == 1200 and [one.name for one in Path("out/batches").glob("*.dimly")] == ["3-new.dimly"]


def test_rows_are_never_added_twice_or_misread(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lines = [f"r{i};{i},5;{13 + i % 9}/01/2024;{'ab'[i > 19]}" for i in range(40)]
    Path("rows.csv").write_text("\n".join(["id;x;day;label", *lines]))
    run("fit rows.csv --label label --model linear --alpha 0.1 --no-diagnose --out out")
    for text, problem in (
        ("id,x,day\nr1,1.5,2024-01-14", "no row that the job lacks"),
        ("id,day\nn1,2024-01-14", "no column 'x'"),
        ("id,x,day\nn1,many,2024-01-14", "new.csv, line 2"),
        ("id,x,day\nn1,1,2024-01-14\nn1,2,2024-01-14", "repeated id"),
    ):
        Path("new.csv").write_text(text)
        assert problem in refused("update out new.csv", capsys) and not Path("out/batches").exists()
    Path("new.csv").write_text("ID,day,x,note\nr1,2024-01-14,1.5,\nn1,2024-02-01,33.125,hello\n")
    run("update out new.csv")
    Path("new.csv").write_text("id,day,x\nn2,2024-02-01,33.125\nn3,2024-02-01,0.5\n")
    Path("votes.csv").write_text("id,worker,label\nn2,w,b\n")
    run("update out new.csv --votes votes.csv")
    for name in ("new.csv", "votes.csv"):
        Path(name).unlink()
    X = dimly.Project("out").inputs().X
    assert list(X) == ["x", "day"] and X["x"].tolist()[-4:] == [39.5, 33.125, 33.125, 0.5]
    assert [str(one.date()) for one in X["day"].iloc[[0, -1]]] == ["2024-01-13", "2024-02-01"]


def test_an_export_of_everything_without_ids_and_the_first_command_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows, truth = tickets(90)
    rows = rows[["text"]].assign(label=truth)
    rows[:60].to_csv("rows.csv", index=False)
    run(first := "fit rows.csv --label label --model linear --alpha 0.1 --no-diagnose --out out")
    rows[:0:-1].assign(label=rows["label"].mask(rows.index == 5, None)).to_csv("all.csv", index=False)
    Path("votes.csv").write_text("row,worker,label\n0,w,login\n")
    assert "by the job's ids" in refused("update out all.csv --votes votes.csv", capsys)
    assert "own table" in refused("update out rows.csv", capsys)
    run("update out all.csv")
    assert "differ in 'label', and stay as they were" in capsys.readouterr().out and summary()["rows"] == 90
    run(first)
    assert summary()["rows"] == 90
