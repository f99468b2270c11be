"""Embed texts with a pretrained model.

A long text is split into windows, whose embeddings are averaged.
"""

import json
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.errors import DimlyError, short_repr
from dimly.features.hub import (
    Backend,
    fingerprint_of,
    model_folder,
    read_settings,
    reporting_model_errors,
    requires_extra,
    revision_of,
)
from dimly.features.text_recipe import TextRecipe, onnx_recipe, read_prompt
from dimly.parallel import thread_map

# The ONNX build of sentence-transformers/all-MiniLM-L6-v2.
DEFAULT_TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
# Where a model's folder may have its ONNX file, in order of preference.
_ONNX_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
# The name of an ONNX output that is already pooled.
_POOLED_OUTPUT = "sentence_embedding"
# A sentence-transformers model changes its tokeniser's settings as it runs, and several recipes may share one.
_SHARED_MODEL_LOCK = threading.Lock()
# For each pooling mode, the function from a window's token embeddings to one vector.
_POOLING_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.mean(axis=0),
    "max": lambda states: states.max(axis=0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "own": lambda vector: vector,
}


@lru_cache(maxsize=4)
def load_text_model(name: str, revision: str | None = None, recipe: TextRecipe | None = None) -> Backend:
    """Load a pretrained text model, with ONNX Runtime or else sentence-transformers.

    `name` is a folder or a name on the hub. If `recipe` is None, it is read from the model's files.
    """
    folder = Path(name)
    is_sentence_transformer = (folder / "modules.json").is_file() and any(folder.glob("*.safetensors"))
    is_onnx = name == DEFAULT_TEXT_MODEL or (
        any((folder / file).is_file() for file in _ONNX_FILES) and not is_sentence_transformer
    )
    with reporting_model_errors(name):
        return (OnnxText if is_onnx else SentenceTransformerText)(name, revision, recipe)


class OnnxText:
    """A `Backend` that embeds texts with ONNX Runtime.

    Texts are not batched, because a quantised model's output would then depend on the other texts in the batch.
    """

    def __init__(self, name: str, revision: str | None, recipe: TextRecipe | None) -> None:
        with requires_extra("text", "Reading text with a pretrained model"):
            import onnxruntime
            from tokenizers import Tokenizer
        folder = model_folder(name, [_ONNX_FILES[0], "tokenizer.json"], [_ONNX_FILES[0], "tokenizer.json"], revision)
        weights = next(folder / file for file in _ONNX_FILES if (folder / file).is_file())
        tokenizer_file = folder / "tokenizer.json"
        if not tokenizer_file.is_file():
            raise DimlyError(f"The model {short_repr(name)} has no tokenizer.json. Copy it beside the weights.")
        self.fingerprint, self.revision = fingerprint_of(name, [weights, tokenizer_file]), revision_of(name, folder)
        loaded = Tokenizer.from_str(json.dumps(read_settings(tokenizer_file) | {"truncation": None, "padding": None}))
        # From tokenizers 1.0 a tokeniser must be compiled. Earlier releases, which transformers needs, cannot be.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = 1, False
        available = onnxruntime.get_available_providers()
        providers = [
            provider for provider in ("CUDAExecutionProvider", "CPUExecutionProvider") if provider in available
        ]
        self._session = onnxruntime.InferenceSession(str(weights), options, providers)
        self._inputs = [node.name for node in self._session.get_inputs()]
        outputs = self._session.get_outputs()
        pooled_outputs = [
            node.name
            for node in outputs
            if node.name == _POOLED_OUTPUT or (node is outputs[0] and len(node.shape) == 2)
        ]
        self.recipe = recipe or onnx_recipe(folder, name, bool(pooled_outputs))
        self._output = pooled_outputs[-1] if self.recipe.pooling == "own" else outputs[0].name
        # Encode a probe to find the special tokens that go before and after each window. The prompt goes before too.
        with_special, without_special = list(self._tokenizer.encode("a").ids), self._token_ids("a")
        start = with_special.index(without_special[0])
        self._prefix_ids, self._suffix_ids = (
            with_special[:start] + self._token_ids((self.recipe.prompt or "").strip()),
            with_special[start + len(without_special) :],
        )

    def _token_ids(self, text: str) -> list[int]:
        """Return a text's token ids, without special tokens."""
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _embed_text(self, text: str) -> Array:
        """Return the sum of the embeddings of a text's windows, each weighted by its number of tokens."""
        tokens, sums = self._token_ids(text), []
        step = max(self.recipe.length - max(len(self._prefix_ids) + len(self._suffix_ids), 2), 1)
        for start in range(0, max(len(tokens), 1), step):
            ids = np.array(
                [[*self._prefix_ids, *tokens[start : start + step], *self._suffix_ids] or [0]], dtype=np.int64
            )
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            feed["position_ids"] = np.arange(ids.size)[None]
            states = self._session.run([self._output], {name: feed[name] for name in self._inputs})[0][0]
            sums.append(ids.size * _POOLING_FUNCTIONS[self.recipe.pooling](states))
        return np.asarray(np.sum(sums, axis=0))

    def __call__(self, items: Sequence[str]) -> Array:
        """Return the texts' embeddings, not normalised, in shape (n_items, n_dimensions)."""
        return np.array(thread_map(self._embed_text, items))


@lru_cache(maxsize=2)
def _load_sentence_transformer(folder: Path, fingerprint: str) -> Any:
    """Load a sentence-transformers model from a folder.

    The result is cached, so that recipes share the weights. `fingerprint` only keys that cache.
    """
    from sentence_transformers import SentenceTransformer

    settings: dict[str, Any] = {
        "local_files_only": True,
        "trust_remote_code": False,
        "model_kwargs": {"use_safetensors": True},
    }
    return SentenceTransformer(str(folder), **settings)


class SentenceTransformerText:
    """A `Backend` that embeds texts with sentence-transformers. Models with custom code or pickles are refused."""

    def __init__(self, name: str, revision: str | None, recipe: TextRecipe | None) -> None:
        with requires_extra("hub", f"The text model {short_repr(name)}"):
            import_module("sentence_transformers")
        files = ["*.json", "*.txt", "*.model", "*.safetensors", "README.md"]
        needed = ["**/*.safetensors", "**/config*.json", "**/tokenizer.json|**/vocab.*|**/*.model"]
        folder = model_folder(name, files, needed, revision)
        self.fingerprint, self.revision = fingerprint_of(name, folder.rglob("*.safetensors")), revision_of(name, folder)
        modules = read_settings(folder / "modules.json")
        # OpenVINO's weights have the same extension, but are never loaded.
        pickles = [path for path in folder.rglob("*.bin") if not path.name.startswith("openvino")]
        if not all(module["type"].startswith("sentence_transformers.") for module in modules) or any(
            not any(path.parent.glob("*.safetensors")) for path in pickles
        ):
            raise DimlyError(
                f"The model {short_repr(name)} needs its own code or a pickle, which dimly does not run. Name another."
            )
        self.recipe = recipe or TextRecipe(read_prompt(folder, name))
        self._model = _load_sentence_transformer(folder, self.fingerprint)

    def _split_into_windows(self, text: str) -> list[str]:
        """Split a text into pieces that fit the model's maximum length. A static embedding model has no maximum."""
        if not callable(tokenizer := self._model.tokenizer):
            return [text]
        tokenise = partial(tokenizer, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        window_tokens = (
            (self._model.max_seq_length or self.recipe.length - 2)
            - 4
            - len(tokenise(self.recipe.prompt or "")["input_ids"])
        )
        starts = [start for start, _ in tokenise(text)["offset_mapping"][:: max(window_tokens, 1)]]
        return [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]

    def __call__(self, items: Sequence[str]) -> Array:
        """Return each text's embedding, as the sum of its windows' embeddings weighted by their length."""
        with _SHARED_MODEL_LOCK:
            windows = [self._split_into_windows(text) for text in items]
            flat = [window for text_windows in windows for window in text_windows]
            vectors = self._model.encode(flat, prompt=self.recipe.prompt, show_progress_bar=False)
        weighted = vectors * np.array([[len(window) + 1] for window in flat])
        return np.add.reduceat(weighted, np.cumsum([0, *map(len, windows[:-1])]))
