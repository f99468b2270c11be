"""Vectors, pretrained encoders and descriptions. The models are tiny and made here, apart from the real default."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dimly
from dimly.cli.main import main
from dimly.features.text_models import DEFAULT_TEXT_MODEL, OnnxText, load_text_model
from dimly.features.text_recipe import TextRecipe

from helpers import blobs
from tiny_models import TOPICS, write_image_model, write_text_model, write_transformer

pytestmark = pytest.mark.filterwarnings("ignore::dimly.DimlyWarning")
RNG = np.random.default_rng(0)
TRUTH = np.array(list(TOPICS))[np.arange(60) % 2]
TEXTS = pd.DataFrame(
    {"note": [f"about the {RNG.choice(TOPICS[topic][:3])} number {i}" for i, topic in enumerate(TRUTH)]}
)
UNSEEN = pd.DataFrame({"note": ["a kitten", "a cake"]})


@pytest.fixture
def tiny(tmp_path):
    return write_text_model(tmp_path / "tiny", 0)


def test_vectors_carry_meaning_to_unseen_words_and_other_weights_are_refused(tiny, tmp_path):
    model = dimly.WeakClassifier(embed=tiny).fit(TEXTS, TRUTH)
    model.save(tmp_path / "model")
    loaded = dimly.load(tmp_path / "model")
    assert loaded.predict(UNSEEN).tolist() == ["pets", "food"] and loaded.predict_proba(UNSEEN).max(axis=1).min() > 0.8
    np.testing.assert_allclose(loaded.predict_proba(TEXTS[:1]), model.probabilities_[:1], atol=1e-6)
    assert "has learnt" in dimly.diagnose(loaded, TEXTS, TRUTH).verdict
    assert loaded.set_params(warm_start=True).fit(TEXTS, TRUTH).score(TEXTS, TRUTH) == 1
    write_text_model(tiny, 1)
    with pytest.raises(dimly.DimlyError, match="not those that this model was fitted with"):
        loaded.predict(UNSEEN)


def test_a_warm_refit_takes_up_a_changed_parameter(tiny, tmp_path):
    model = dimly.WeakClassifier("linear", alpha=0.1, warm_start=True).fit(TEXTS, TRUTH)
    model.save(tmp_path / "model")
    encoder = model.state_.encoder
    assert model.set_params(verbose=True).fit(TEXTS, TRUTH).state_.encoder is encoder
    several = dimly.WeakMultiLabelClassifier(model="linear", alpha=0.1, warm_start=True).fit(TEXTS, TRUTH)
    for warm in (model, dimly.load(tmp_path / "model"), several):
        cold = clone(warm).set_params(embed=tiny).fit(TEXTS, TRUTH)
        warm.set_params(embed=tiny).fit(TEXTS, TRUTH)
        np.testing.assert_allclose(warm.predict_proba(UNSEEN), cold.predict_proba(UNSEEN))
        assert warm.set_params(embed=None).fit(TEXTS, TRUTH).state_.encoder.width == encoder.width


def test_nothing_is_read_twice_and_a_long_text_is_not_cut(tiny, monkeypatch):
    model = dimly.WeakClassifier("linear", alpha=0.1, embed=tiny).fit(TEXTS, TRUTH)
    long = pd.DataFrame({"note": ["the " * 300 + f"{word} " * 300 for word in ("kitten", "cake")]})
    assert model.predict(long).tolist() == ["pets", "food"]
    monkeypatch.setattr(OnnxText, "_embed_text", None)
    assert model.score(TEXTS, TRUTH) == 1


def test_descriptions_teach_alone_and_exact_labels_overrule_wrong_ones(tiny):
    right, wrong = ({"pets": one, "food": other} for one, other in (("a kitten", "a cake"), ("a cake", "a kitten")))
    model = dimly.WeakClassifier(embed=tiny).fit(TEXTS, y := dimly.descriptions(right))
    assert model.score(TEXTS, TRUTH) == 1 and len(dimly.diagnose(model, TEXTS, y).suspects) == 60
    y = dimly.descriptions(wrong) + dimly.labels(np.where(np.arange(60) < 20, TRUTH, None))
    model = dimly.WeakClassifier(embed=tiny).fit(TEXTS, y)
    assert (model.classes_[model.posterior_.argmax(axis=1)] == TRUTH).all()
    with pytest.raises(dimly.DimlyError, match="embed=True"):
        dimly.WeakClassifier().fit(TEXTS, y)


def test_the_command_line_describes_clusters_and_predicts(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TEXTS.to_csv("t.csv", index=False)
    Path("d.csv").write_text("class,description\npets,a kitten\nfood,a cake\n")
    for command in (
        "fit t.csv --describe d.csv --embed-model tiny --out out",
        "fit --job out/job.toml --out again --no-diagnose",
        "predict again/model.dimly t.csv --out p.csv",
        "cluster t.csv -k 2 --embed-model tiny --out groups",
    ):
        main(command.split())
    assert (pd.read_csv("p.csv")["label"] == TRUTH).all() and "--embed adds" not in capsys.readouterr().out
    assert pd.crosstab(pd.read_csv("groups/predictions.csv")["label"], TRUTH).max().sum() == 60
    assert "soup" in Path("groups/classes.csv").read_text() and "about the" in Path("groups/report.html").read_text()


@pytest.mark.xdist_group("transformers")
def test_any_transformer_in_a_folder_is_read_whole(tmp_path):
    encode = load_text_model(str(write_transformer(tmp_path, 0)))
    vectors = encode(["the " * 40 + "cat", "the " * 40 + "soup", "cat"])
    assert np.abs(vectors[0] - vectors[1]).max() > 1e-3
    np.testing.assert_allclose(encode(["cat"])[0], vectors[2], atol=1e-4)


@pytest.mark.xdist_group("transformers")
def test_images_from_a_folder_paths_and_parquet(tmp_path, monkeypatch, capsys):
    Image = pytest.importorskip("PIL.Image")
    monkeypatch.chdir(tmp_path)
    write_image_model("eyes")
    names = [f"{'red' if i % 2 else 'blue'}/{i}.png" for i in range(12)] + ["loose.png"]
    for i, name in enumerate(names):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 7), (200 + i, 0, 0) if i % 2 else (0, 0, 200 + i)).save(f"photos/{name}")
    main(["fit", "photos", "--embed-model", "eyes", "--out", "out"])
    assert pd.read_csv("out/predictions.csv").set_index("file")["label"]["loose.png"] == "blue"
    pd.DataFrame({"image": names}).to_csv("photos/list.csv", index=False)
    pd.DataFrame({"image": [{"bytes": Path("photos", name).read_bytes(), "path": None} for name in names]}).to_parquet(
        "i.parquet"
    )
    for data in ("photos/list.csv", "i.parquet"):
        main(["predict", "out/model.dimly", data, "--out", "p.csv"])
        assert pd.read_csv("p.csv")["label"].tolist() == ["blue", "red"] * 6 + ["blue"]
    Path("photos/red/cut.png").write_bytes(Path("photos/loose.png").read_bytes()[:45])
    with pytest.raises(SystemExit):
        main(["predict", "out/model.dimly", "photos", "--out", "p.csv"])
    assert "cut.png' is broken" in capsys.readouterr().err
    monkeypatch.setattr(dimly.limits, "IMAGE_PIXELS", 50)
    with pytest.raises(dimly.DimlyError, match="limit of 50 pixels"):
        dimly.WeakClassifier(images={"image": "eyes"}).fit(
            pd.DataFrame({"image": [f"photos/{one}" for one in names[:2]]}), [0, 1]
        )


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_column_of_lists_is_one_block(suffix, tmp_path):
    X, truth = blobs(60)
    frame = pd.DataFrame({"v": [None, *X[1:].tolist()], "colour": list("rg") * 30})
    direct = dimly.WeakClassifier("linear", alpha=0.1).fit(frame, truth)
    assert direct.score(frame[1:], truth[1:]) > 0.95
    path, rows = tmp_path / f"rows.{suffix}", frame.assign(y=truth)
    rows.to_parquet(path) if suffix == "parquet" else path.write_text(
        "\n".join(map(json.dumps, rows.to_dict("records")))
    )
    main(f"fit {path} --label y --model linear --alpha 0.1 --out {tmp_path}/out".split())
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "out/predictions.csv").filter(regex="^p_"), direct.probabilities_, atol=1e-5
    )
    with pytest.raises(dimly.DimlyError, match="row 0: give a list of 2 finite"):
        direct.predict(pd.DataFrame({"v": [[1.0]], "colour": ["r"]}))


def test_chinese_is_text_and_its_characters_are_words():
    X = pd.DataFrame(
        {
            "t": [
                f"{start}{word}{end}"
                for start in ("我想要一个", "请问怎么办")
                for end in "吗呢啊吧"
                for word in ("退款", "快递")
            ]
        }
    )
    model = dimly.WeakClassifier().fit(X, ["refund", "parcel"] * 8)
    assert model.predict(pd.DataFrame({"t": ["退款在哪里", "快递没有到"]})).tolist() == ["refund", "parcel"]


def test_the_real_default_model():
    try:
        load_text_model(DEFAULT_TEXT_MODEL)
    except dimly.DimlyError as error:
        pytest.skip(str(error))
    X = pd.DataFrame(
        {
            "t": [
                "my dog barks all night",
                "the striker scored twice",
                "we adopted a kitten",
                "they lost the final match",
            ]
        }
    )
    model = dimly.WeakClassifier(embed=True).fit(X, dimly.descriptions({"pets": "pets", "sport": "sport"}))
    assert model.predict(X).tolist() == ["pets", "sport"] * 2


@pytest.mark.parametrize("place", [0, 0.1, 0.35, 0.5, 0.8, 0.99])
def test_a_damaged_cache_of_vectors_is_computed_again(tiny, tmp_path, monkeypatch, place):
    monkeypatch.setenv("DIMLY_CACHE", str(tmp_path))
    model = dimly.WeakClassifier("linear", alpha=0.1, embed=tiny).fit(TEXTS, TRUTH)
    texts = pd.DataFrame({"note": [f"about the {TOPICS[TRUTH[i % 2]][i % 4]} {i}" for i in range(400)]})
    expected, data = model.predict_proba(texts), bytearray((tmp_path / "vectors.sqlite").read_bytes())
    start = int(place * len(data))
    data[start : start + 3000] = np.random.default_rng(0).bytes(len(data[start : start + 3000]))
    (tmp_path / "vectors.sqlite").write_bytes(data)
    np.testing.assert_array_equal(model.predict_proba(texts), expected)
    np.testing.assert_array_equal(model.predict_proba(texts), expected)


@pytest.mark.parametrize("lacking", ["tokenizer.json", "onnx/model_quantized.onnx"])
def test_a_download_that_was_cut_off_is_finished(tiny, monkeypatch, lacking):
    import huggingface_hub

    (tiny / "onnx").mkdir()
    (tiny / "model.onnx").rename(tiny / "onnx" / "model_quantized.onnx")
    (tiny / lacking).rename(tiny / "incomplete")

    def download(name, local_files_only=False, **_):
        if not local_files_only:
            (tiny / "incomplete").rename(tiny / lacking)
        return tiny

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: None)
    assert OnnxText("some/model", None, TextRecipe())(["cat"]).shape == (1, 3)


def test_only_named_features_explain_a_class(tiny):
    X = TEXTS.assign(amount=1.0 * (TRUTH == "pets") + np.arange(60) / 100)
    drivers = dimly.diagnose(dimly.WeakClassifier("linear", embed=tiny).fit(X, TRUTH), X, TRUTH).drivers
    assert "amount" in set(drivers["feature"]) and all(drivers["feature"])
