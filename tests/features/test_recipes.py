"""A pretrained model is used as its own files say. The models are tiny, and made here."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

import dimly
from dimly.features.image_models import SQUARE, ImageModel
from dimly.features.pictures import Picture
from dimly.features.text_models import load_text_model
from dimly.features.text_recipe import TextRecipe, read_prompt
from dimly.features.vectors import TextVector

from tiny_models import tokenizer, write_image_model, write_text_model

pytestmark = [pytest.mark.filterwarnings("ignore::dimly.DimlyWarning"), pytest.mark.xdist_group("transformers")]
TEXTS = ["about the cat", "a dog", "the puppy", "about the soup", "a cake", "the rice"]


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    load_text_model.cache_clear()


def test_an_onnx_model_gets_its_pooling_prompt_and_length_and_a_saved_one_keeps_its_own(tmp_path):
    folder = write_text_model(tmp_path / "tiny", 0)
    released = TextVector(0, 3, str(folder), load_text_model(str(folder)).fingerprint)

    def vectors(*texts):
        return TextVector.fit(0, str(folder)).transform(pd.Series(texts))

    cat, soup, both, four = vectors("cat", "soup", "cat soup", "cat cat soup soup")
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    assert np.allclose(vectors("cat soup", "soup cat"), [cat, soup])
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 4})
    assert np.allclose(vectors("cat dog soup rice"), four)
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"classification": "soup "}})
    assert np.allclose(vectors("cat"), soup) and np.allclose(released.transform(pd.Series(["cat soup"])), both)
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True})
    with pytest.raises(dimly.DimlyError, match="pools in a way"):
        vectors("cat")


def test_which_prompt_a_model_wants(tmp_path):
    assert [read_prompt(tmp_path, name) for name in ("intfloat/e5-small-v2", "e5-large-instruct")] == ["query: ", ""]
    for prompts, wanted in (({"query": "Search: ", "document": ""}, ""), ({"query": "q: ", "passage": "p: "}, "q: ")):
        write_json(tmp_path / "config_sentence_transformers.json", {"prompts": prompts})
        assert read_prompt(tmp_path, "any") == wanted


def test_a_static_model_and_its_prompt(tmp_path):
    from sentence_transformers import SentenceTransformer, models

    table = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
    static = SentenceTransformer(modules=[models.StaticEmbedding(tokenizer(), table)], prompts={"classification": "a "})
    static.save(str(tmp_path), create_model_card=False)
    for recipe, rows in ((None, [2, 4]), (TextRecipe(), [4])):
        found, expected = load_text_model(str(tmp_path), None, recipe)(["cat"])[0], table[rows].mean(axis=0)
        assert np.allclose(found / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=1e-6)


def test_a_saved_model_asks_the_hub_for_its_own_revision(tmp_path, monkeypatch):
    import huggingface_hub

    head = ["first"]
    for seed, revision in enumerate(("first", "second")):
        (folder := write_text_model(tmp_path / revision, seed) / "onnx").mkdir()
        shutil.move(folder.parent / "model.onnx", folder / "model_quantized.onnx")
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, **__: tmp_path / (revision or head[0])
    )
    model = dimly.WeakClassifier("linear", alpha=0.1, embed=True)
    try:
        model.fit(pd.DataFrame({"text": [f"{one} {i}" for i, one in enumerate(TEXTS)]}), list("aaabbb")).save(
            tmp_path / "model"
        )
        head[0] = "second"
        load_text_model.cache_clear()
        assert dimly.load(tmp_path / "model").predict(["a kitten", "bread"]).tolist() == ["a", "b"]
    finally:
        load_text_model.cache_clear()


def test_a_model_of_one_column_takes_a_flat_list():
    y = dimly.keywords(
        texts := [f"{one} {i}" for i, one in enumerate(TEXTS)], {"a": ["cat", "dog"], "b": ["soup", "cake"]}
    )
    for X in (texts, pd.DataFrame({"text": texts})):
        model = dimly.WeakClassifier("linear", alpha=0.01).fit(X, y)
        assert model.predict(["my cat"]).tolist() == model.predict(pd.Series(["my cat"])).tolist() == ["a"]
        assert model.unfamiliar([""]).all()
    assert dimly.WeakClassifier("linear", alpha=0.01).fit([[0], [1]], ["a", "b"]).predict([0.1, 0.9]).tolist() == [
        "a",
        "b",
    ]


def test_deep_and_transparent_images_show_their_picture(tmp_path):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    Image.fromarray((ramp * 65535).astype(np.uint16)).save(tmp_path / "deep.png")
    for name, ink in (("black", 0), ("white", 255)):
        drawing = np.dstack([np.full((8, 8, 3), ink), 255 * ramp]).astype(np.uint8)
        Image.fromarray(drawing).save(tmp_path / f"{name}.png")
    for name, expected in (("deep", ramp), ("black", 1 - ramp), ("white", ramp)):
        for cell in (path := tmp_path / f"{name}.png", Image.open(path)):
            assert np.allclose(np.asarray(Picture(cell, "photo", 0).to_rgb())[..., 0] / 255, expected, atol=0.01)


def test_image_models_give_their_pooled_vector_from_their_own_preprocessing(tmp_path):
    import torch
    import transformers as t

    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    towers = {"text_config": small | {"vocab_size": 9}, "vision_config": small | {"image_size": 16, "patch_size": 8}}
    swin = t.SwinConfig(image_size=16, embed_dim=8, depths=[1], num_heads=[1], window_size=2)
    cases = {
        "clip": (
            t.CLIPModel(t.CLIPConfig(**towers, projection_dim=4)),
            lambda m, x: m.get_image_features(x).pooler_output,
        ),
        "siglip": (t.SiglipModel(t.SiglipConfig(**towers)), lambda m, x: m.get_image_features(x).pooler_output),
        "swin": (t.SwinModel(swin).bfloat16(), lambda m, x: m.float()(x).last_hidden_state.mean(dim=1)),
        "vit": (
            t.ViTForImageClassification(t.ViTConfig(**towers["vision_config"])),
            lambda m, x: m.vit(x).last_hidden_state[:, 0],
        ),
    }
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 48, 3), dtype=np.uint8))
    middle = torch.tensor(np.asarray(photo)[None, :, 16:32] / 255 * 2 - 1).float().permute(0, 3, 1, 2)
    settings = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16}
    for name, (model, vector) in cases.items():
        model.eval().save_pretrained(tmp_path / name)
        write_json(
            tmp_path / name / "preprocessor_config.json", settings | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        )
        found = ImageModel(str(tmp_path / name), 224)([Picture(photo, "photo", 0)])
        assert np.allclose(found, vector(model, middle).detach(), atol=1e-4), name

    t.BertModel(t.BertConfig(vocab_size=9, **small)).save_pretrained(tmp_path / "bert")
    with pytest.raises(dimly.DimlyError, match="gives no vectors"):
        dimly.WeakClassifier(images={"photo": tmp_path / "bert"}).fit(pd.DataFrame({"photo": [photo] * 2}), ["a", "b"])

    write_image_model(tmp_path / "eyes")
    before = dimly.WeakClassifier("linear", alpha=1, images={"photo": tmp_path / "eyes"})
    (reader,) = before.fit(X := pd.DataFrame({"photo": [photo] * 2}), ["a", "b"]).state_.encoder.others
    assert np.allclose(replace(reader, recipe=SQUARE).transform(X["photo"]), reader.transform(X["photo"]), atol=1e-5)


def test_a_pillow_image_is_upright_as_its_file_is(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (8, 4)).save(path := tmp_path / "turned.jpg", exif=exif)
    with Image.open(path) as image:
        assert Picture(image, "image", 0).to_rgb().size == Picture(path, "image", 0).to_rgb().size == (4, 8)


def test_images_as_bytes_give_the_same_model_as_their_paths(tmp_path):
    write_image_model(tmp_path / "model")
    paths = [tmp_path / f"{shade}.png" for shade in range(0, 240, 10)]
    for path in paths:
        Image.new("L", (8, 8), int(path.stem)).save(path)
    model = dimly.WeakClassifier("linear", alpha=0.1, images=["image"], embed=str(tmp_path / "model"))
    tables = (pd.DataFrame({"image": cells}) for cells in (list(map(str, paths)), [p.read_bytes() for p in paths]))
    np.testing.assert_allclose(*(model.fit(X, np.arange(24) // 12).predict_proba(X) for X in tables), atol=1e-6)
