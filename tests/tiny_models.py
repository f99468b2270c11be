"""A text encoder of twelve words, made on the spot."""

import numpy as np
import pytest

from dimly.features.text_models import load_text_model

TOPICS = {"pets": ["cat", "dog", "puppy", "kitten"], "food": ["soup", "bread", "rice", "cake"]}
WORDS = ["[UNK]", "the", "a", "about", *TOPICS["pets"], *TOPICS["food"]]


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return made


def write_text_model(folder, seed):
    """Words of one topic have nearly the same vector."""
    onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    table = np.repeat(np.diag([0.2, 1, 1]), 4, axis=0) + np.random.default_rng(seed).normal(0, 0.02, (12, 3))
    make = onnx.helper
    graph = make.make_graph(
        [make.make_node("Gather", ["table", "input_ids"], ["states"])],
        "tiny",
        [make.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, [1, None])],
        [make.make_tensor_value_info("states", onnx.TensorProto.FLOAT, [1, None, 3])],
        [onnx.numpy_helper.from_array(table.astype(np.float32), "table")],
    )
    folder.mkdir(exist_ok=True)
    onnx.save(make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 17)]), folder / "model.onnx")
    tokenizer().save(str(folder / "tokenizer.json"))
    load_text_model.cache_clear()
    return folder


def write_image_model(folder):
    import transformers

    transformers.set_seed(0)
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained(folder)


def write_transformer(folder, seed):
    """A BERT of one layer, with random weights."""
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("sentence_transformers")
    transformers.set_seed(seed)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=12, max_position_embeddings=16, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), pad_token="[UNK]").save_pretrained(folder)
    return folder
