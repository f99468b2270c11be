"""Pretrained models of text. A long text is read in windows, whose vectors are averaged."""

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
from dimly.errors import DimlyError, shown
from dimly.features.hub import Backend, fingerprint_of, model_folder, needing, revision_of, running, settings_in
from dimly.features.text_recipe import TextRecipe, onnx_recipe, prompt_in
from dimly.parallel import thread_map

# The ONNX build of sentence-transformers/all-MiniLM-L6-v2.
DEFAULT_TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
_ONNX = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_SENTENCE = "sentence_embedding"
# A sentence-transformers model changes its tokeniser's settings as it runs, and several recipes may share one.
_SHARED_MODEL = threading.Lock()
_POOLED: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.mean(axis=0),
    "max": lambda states: states.max(axis=0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "own": lambda vector: vector,
}


@lru_cache(maxsize=4)
def text_model(name: str, revision: str | None = None, recipe: TextRecipe | None = None) -> Backend:
    """Without a recipe, it is read from the model's files."""
    folder = Path(name)
    is_whole = (folder / "modules.json").is_file() and any(folder.glob("*.safetensors"))
    is_onnx = name == DEFAULT_TEXT_MODEL or (any((folder / file).is_file() for file in _ONNX) and not is_whole)
    with running(name):
        return (OnnxText if is_onnx else SentenceTransformerText)(name, revision, recipe)


class OnnxText:
    """One text at a time, since in a batch an 8-bit model's vector depends on its neighbours."""

    def __init__(self, name: str, revision: str | None, recipe: TextRecipe | None) -> None:
        with needing("text", "Reading text with a pretrained model"):
            import onnxruntime
            from tokenizers import Tokenizer
        folder = model_folder(name, [_ONNX[0], "tokenizer.json"], [_ONNX[0], "tokenizer.json"], revision)
        weights = next(folder / file for file in _ONNX if (folder / file).is_file())
        words = folder / "tokenizer.json"
        if not words.is_file():
            raise DimlyError(f"The model {shown(name)} has no tokenizer.json. Copy it beside the weights.")
        self.fingerprint, self.revision = fingerprint_of(name, [weights, words]), revision_of(name, folder)
        loaded = Tokenizer.from_str(json.dumps(settings_in(words) | {"truncation": None, "padding": None}))
        # From tokenizers 1.0, only a compiled one encodes. transformers still needs an earlier release.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = 1, False
        available = onnxruntime.get_available_providers()
        providers = [one for one in ("CUDAExecutionProvider", "CPUExecutionProvider") if one in available]
        self._session = onnxruntime.InferenceSession(str(weights), options, providers)
        self._inputs = [one.name for one in self._session.get_inputs()]
        outputs = self._session.get_outputs()
        pooled = [one.name for one in outputs if one.name == _SENTENCE or (one is outputs[0] and len(one.shape) == 2)]
        self.recipe = recipe or onnx_recipe(folder, name, bool(pooled))
        self._output = pooled[-1] if self.recipe.pooling == "own" else outputs[0].name
        marked, own = list(self._tokenizer.encode("a").ids), self._tokens("a")
        start = marked.index(own[0])
        self._before, self._after = (
            marked[:start] + self._tokens((self.recipe.prompt or "").strip()),
            marked[start + len(own) :],
        )

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _one(self, text: str) -> Array:
        tokens, sums = self._tokens(text), []
        step = max(self.recipe.length - max(len(self._before) + len(self._after), 2), 1)
        for start in range(0, max(len(tokens), 1), step):
            ids = np.array([[*self._before, *tokens[start : start + step], *self._after] or [0]], dtype=np.int64)
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            feed["position_ids"] = np.arange(ids.size)[None]
            states = self._session.run([self._output], {name: feed[name] for name in self._inputs})[0][0]
            sums.append(ids.size * _POOLED[self.recipe.pooling](states))
        return np.asarray(np.sum(sums, axis=0))

    def __call__(self, items: Sequence[str]) -> Array:
        return np.array(thread_map(self._one, items))


@lru_cache(maxsize=2)
def _sentence_transformer(folder: Path, fingerprint: str) -> Any:
    """The same weights are loaded once, whatever their recipe."""
    from sentence_transformers import SentenceTransformer

    settings: dict[str, Any] = {
        "local_files_only": True,
        "trust_remote_code": False,
        "model_kwargs": {"use_safetensors": True},
    }
    return SentenceTransformer(str(folder), **settings)


class SentenceTransformerText:
    def __init__(self, name: str, revision: str | None, recipe: TextRecipe | None) -> None:
        with needing("hub", f"The text model {shown(name)}"):
            import_module("sentence_transformers")
        files = ["*.json", "*.txt", "*.model", "*.safetensors", "README.md"]
        needed = ["**/*.safetensors", "**/config*.json", "**/tokenizer.json|**/vocab.*|**/*.model"]
        folder = model_folder(name, files, needed, revision)
        self.fingerprint, self.revision = fingerprint_of(name, folder.rglob("*.safetensors")), revision_of(name, folder)
        modules = settings_in(folder / "modules.json")
        if not all(module["type"].startswith("sentence_transformers.") for module in modules) or any(
            not any(path.parent.glob("*.safetensors")) for path in folder.rglob("*.bin")
        ):
            raise DimlyError(
                f"The model {shown(name)} needs its own code or a pickle, which dimly does not run. Name another."
            )
        self.recipe = recipe or TextRecipe(prompt_in(folder, name))
        self._model = _sentence_transformer(folder, self.fingerprint)

    def _windows(self, text: str) -> list[str]:
        """A static model has no limit on the length."""
        if not callable(tokenizer := self._model.tokenizer):
            return [text]
        pieces = partial(tokenizer, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        room = (
            (self._model.max_seq_length or self.recipe.length - 2)
            - 4
            - len(pieces(self.recipe.prompt or "")["input_ids"])
        )
        starts = [start for start, _ in pieces(text)["offset_mapping"][:: max(room, 1)]]
        return [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]

    def __call__(self, items: Sequence[str]) -> Array:
        with _SHARED_MODEL:
            windows = [self._windows(text) for text in items]
            flat = [window for of_text in windows for window in of_text]
            vectors = self._model.encode(flat, prompt=self.recipe.prompt, show_progress_bar=False)
        weighed = vectors * np.array([[len(one) + 1] for one in flat])
        return np.add.reduceat(weighed, np.cumsum([0, *map(len, windows[:-1])]))
