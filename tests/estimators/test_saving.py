"""The model file. `tests/models` keeps files from every format version, with their predictions."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dimly
from dimly import archive
from dimly.simplex.losses import CostWeighted, Tsallis

from helpers import Exponential, blobs, every_kind

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
X, TRUTH = blobs(60)
SOURCES = every_kind(TRUTH)
KEPT = Path(__file__).parent.parent / "models"


@pytest.mark.parametrize("model", ["auto", "linear", "kernel", "graph", "laplacian", "mixture", "trees"])
def test_a_model_comes_back_whole(model, tmp_path):
    y = SOURCES["votes"] + SOURCES["positives"]
    saved = dimly.WeakClassifier(model).fit(X, y)
    saved.save(tmp_path / "one")
    loaded = dimly.load(tmp_path / "one")
    assert loaded.get_params() == saved.get_params() and loaded.score(X, y) == saved.score(X, y)
    np.testing.assert_array_equal(loaded.predict_proba(X), saved.predict_proba(X))
    np.testing.assert_array_equal(loaded.posterior_, saved.posterior_)
    pd.testing.assert_frame_equal(loaded.channels_["votes"], saved.channels_["votes"])
    loaded.save(tmp_path / "two")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    assert {Path(name).suffix for name in zipfile.ZipFile(tmp_path / "one").namelist()} <= {".json", ".npy", ".txt"}


@pytest.mark.parametrize("loss", [Tsallis(1.5), CostWeighted({0: 1, 1: 2, 2: 3}), Exponential()])
def test_a_model_with_any_loss_is_saved(loss, tmp_path):
    saved = dimly.WeakClassifier("linear", loss=loss, alpha=0.1).fit(X, TRUTH)
    saved.save(tmp_path / "model")
    loaded = dimly.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(X), saved.predict_proba(X))
    assert type(loss).__name__ in repr(loaded.loss)


@pytest.fixture
def path(tmp_path):
    dimly.WeakClassifier("linear", alpha=1).fit(X, TRUTH).save(tmp_path / "model.dimly")
    return tmp_path / "model.dimly"


def rewrite(path, change):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    with zipfile.ZipFile(path, "w") as target:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            target.writestr(name, data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(version=99), "newer.*Upgrade"),
        (lambda manifest, _: manifest.update(content={"object": "os.system", "fields": {}}), "damaged"),
        (lambda manifest, _: manifest["content"]["mapping"].pop(), "damaged"),
        (lambda _, members: members.pop("0.npy"), "damaged"),
        (
            lambda _, members: members.update({"0.npy": members["0.npy"].replace(b"(2,), }      ", b"(99999999,),}")}),
            "damaged",
        ),
    ],
)
def test_a_newer_or_altered_file_is_refused(path, change, message):
    rewrite(path, change)
    with pytest.raises(dimly.DimlyError, match=message):
        dimly.load(path)


def test_a_damaged_file_is_refused_or_unharmed(path):
    data, expected, rng = path.read_bytes(), dimly.load(path).predict_proba(X), np.random.default_rng(0)
    for place in rng.integers(len(data), size=150):
        path.write_bytes(
            data[:place] if place % 3 == 0 else data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :]
        )
        try:
            loaded = dimly.load(path)
        except dimly.DimlyError as error:
            assert path.name in str(error)
        else:
            np.testing.assert_array_equal(loaded.predict_proba(X), expected)


def test_a_file_that_unpacks_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(dimly.limits, "MODEL_FILE_BYTES", 1000)
    with pytest.raises(dimly.DimlyError, match="limit of 1,000"):
        dimly.load(path)


@pytest.mark.parametrize("version", range(1, archive.FORMAT_VERSION + 1))
def test_files_of_every_format_version_still_predict_the_same(version):
    folder = KEPT / f"version_{version}"
    rows, expected = (
        pd.read_csv(folder / "rows.csv", parse_dates=["day"]),
        json.loads((folder / "predictions.json").read_text()),
    )
    assert len(expected) >= 7
    for name, probabilities in expected.items():
        model = dimly.load(folder / f"{name}.dimly")
        table = rows if hasattr(model, "feature_names_in_") else rows[["x", "y"]].to_numpy()
        predict = model.predict_proba if hasattr(model, "classes_") else model.predict_membership
        np.testing.assert_allclose(predict(table), probabilities, atol=1e-6)


@pytest.mark.parametrize("version", range(2, archive.FORMAT_VERSION + 1))
def test_files_of_every_format_version_still_weigh_votes_and_keywords_the_same(version):
    folder, numbers = KEPT / f"version_{version}", np.arange(24)
    rows, names = pd.read_csv(folder / "rows.csv", parse_dates=["day"]), np.array(list("abc"))[numbers % 3]
    votes = dimly.votes({"p": names, "q": np.where(numbers % 5, names, "a"), "r": np.where(numbers % 7, names, "b")})
    for name, expected in json.loads((folder / "posteriors.json").read_text()).items():
        np.testing.assert_allclose(
            dimly.load(folder / f"{name}.dimly").predict_posterior(rows, votes), expected, atol=1e-6
        )


def test_a_large_posterior_is_kept_to_seven_digits_and_predictions_whole(tmp_path, monkeypatch):
    model = dimly.WeakClassifier("linear", alpha=1).fit(X, SOURCES["votes"])
    model.save(tmp_path / "whole")
    monkeypatch.setattr(archive, "_EXACT_CELLS", 100)
    model.save(tmp_path / "rounded")
    loaded = dimly.load(tmp_path / "rounded")
    assert loaded.posterior_.dtype == float and loaded.posterior_ == pytest.approx(model.posterior_, rel=1e-7)
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert (tmp_path / "rounded").stat().st_size < (tmp_path / "whole").stat().st_size - 1000
