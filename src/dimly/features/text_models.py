"""Pretrained models of text. A long text is read in windows, whose vectors are averaged."""

import json
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from dimly.arrays import Array
from dimly.errors import DimlyError, shown
from dimly.features.hub import Backend, fingerprint_of, model_folder, needing
from dimly.parallel import thread_map

# The ONNX build of sentence-transformers/all-MiniLM-L6-v2.
DEFAULT_TEXT_MODEL = "Xenova/all-MiniLM-L6-v2"
_ONNX = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
_WINDOW = 254


@lru_cache(maxsize=2)
def text_model(name: str) -> Backend:
    folder = Path(name)
    is_onnx = any((folder / file).is_file() for file in _ONNX) and not (folder / "modules.json").is_file()
    return OnnxText(name) if is_onnx or name == DEFAULT_TEXT_MODEL else SentenceTransformerText(name)


class OnnxText:
    """One text at a time, since in a batch an 8-bit model's vector depends on its neighbours."""

    def __init__(self, name: str) -> None:
        with needing("text", "Reading text with a pretrained model"):
            import onnxruntime
            from tokenizers import Tokenizer
        folder = model_folder(name, [_ONNX[0], "tokenizer.json"], _ONNX[0])
        weights = next(folder / file for file in _ONNX if (folder / file).is_file())
        words = folder / "tokenizer.json"
        if not words.is_file():
            raise DimlyError(f"The model {shown(name)} has no tokenizer.json. Copy it beside the weights.")
        self.fingerprint = fingerprint_of(name, [weights, words])
        loaded = Tokenizer.from_str(json.dumps(json.loads(words.read_bytes()) | {"truncation": None, "padding": None}))
        # From tokenizers 1.0, only a compiled one encodes. transformers still needs an earlier release.
        self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = 1, False
        providers = [
            one
            for one in ("CUDAExecutionProvider", "CPUExecutionProvider")
            if one in onnxruntime.get_available_providers()
        ]
        self._session = onnxruntime.InferenceSession(str(weights), options, providers)
        self._inputs = [one.name for one in self._session.get_inputs()]
        self._marks = list(self._tokenizer.encode("").ids)

    def _one(self, text: str) -> Array:
        tokens, sums = list(self._tokenizer.encode(text, add_special_tokens=False).ids), []
        for start in range(0, max(len(tokens), 1), _WINDOW):
            ids = np.array(
                [[*self._marks[:1], *tokens[start : start + _WINDOW], *self._marks[1:]] or [0]], dtype=np.int64
            )
            feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            sums.append(self._session.run(None, {name: feed[name] for name in self._inputs})[0][0].sum(axis=0))
        return np.asarray(np.sum(sums, axis=0))

    def __call__(self, items: Sequence[str]) -> Array:
        return np.array(thread_map(self._one, items))


class SentenceTransformerText:
    def __init__(self, name: str) -> None:
        with needing("hub", f"The text model {shown(name)}"):
            from sentence_transformers import SentenceTransformer
        folder = model_folder(name, ["*.json", "*.txt", "*.model", "*.safetensors"], "*.safetensors")
        self.fingerprint = fingerprint_of(name, folder.rglob("*.safetensors"))
        modules = json.loads((folder / "modules.json").read_bytes()) if (folder / "modules.json").is_file() else []
        if not all(module["type"].startswith("sentence_transformers.") for module in modules) or any(
            not any(path.parent.glob("*.safetensors")) for path in folder.rglob("*.bin")
        ):
            raise DimlyError(
                f"The model {shown(name)} needs its own code or a pickle, which dimly does not run. Name another."
            )
        self._model = SentenceTransformer(
            str(folder), local_files_only=True, trust_remote_code=False, model_kwargs={"use_safetensors": True}
        )

    def _windows(self, text: str) -> list[str]:
        spans = self._model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)[
            "offset_mapping"
        ]
        starts = [start for start, _ in spans[:: max((self._model.max_seq_length or _WINDOW) - 4, 1)]]
        return [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)])]

    def __call__(self, items: Sequence[str]) -> Array:
        windows = [self._windows(text) for text in items]
        flat = [window for own in windows for window in own]
        vectors = self._model.encode(flat, show_progress_bar=False) * np.array([[len(one) + 1] for one in flat])
        return np.add.reduceat(vectors, np.cumsum([0, *map(len, windows[:-1])]))
