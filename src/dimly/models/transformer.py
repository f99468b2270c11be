"""Run and store a Hugging Face text classifier. PyTorch is imported only when one is run."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array
from dimly.features.hub import requires_extra
from dimly.progress import logger

BATCH_ROWS = 32
# A tokeniser changes its own settings as it runs, so one thread at a time may use it.
_TOKENISER_LOCK = threading.Lock()
# Each row's text, or its pair of texts.
Texts = Sequence[tuple[str, ...]]


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield the `transformers` module with its progress bars and warnings, such as on an untrained head, off."""
    with requires_extra("tune", "A fine-tuned model"):
        import torch  # noqa: F401
        import transformers
    logs = transformers.utils.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield transformers
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def best_device() -> Any:
    """Return the GPU if PyTorch finds one, and otherwise the CPU."""
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


@dataclass(frozen=True)
class Network:
    """A loaded Hugging Face sequence classifier and its tokeniser."""

    model: Any
    tokenizer: Any

    @classmethod
    def load(cls, folder: Path, **settings: Any) -> "Network":
        """Load a model from a folder, without running any of its code or opening a pickle."""
        safe_options = {"local_files_only": True, "trust_remote_code": False}
        with quiet_transformers() as transformers:
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, use_safetensors=True, dtype="float32", **safe_options, **settings
            )
            return cls(model.to(best_device()), transformers.AutoTokenizer.from_pretrained(folder, **safe_options))

    def tokenise(self, texts: Texts) -> list[dict[str, list[int]]]:
        """Tokenise each row's text or pair of texts, truncated to the tokeniser's maximum length."""
        columns = [[text.encode(errors="replace").decode() for text in column] for column in zip(*texts, strict=True)]
        with _TOKENISER_LOCK:
            encoded = self.tokenizer(*columns, truncation=True)
        return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]

    def forward(self, tokens: Sequence[dict[str, list[int]]]) -> Any:
        """Pad one batch of tokenised rows, and return its logits as a tensor."""
        import torch

        length, inputs = max(1, *(len(row["input_ids"]) for row in tokens)), {}
        for name in tokens[0]:
            filler = self.tokenizer.pad_token_id if name == "input_ids" else 0
            padded = [row[name] + [filler] * (length - len(row[name])) for row in tokens]
            inputs[name] = torch.tensor(padded, device=self.model.device)
        return self.model(**inputs).logits.float()

    def logits(self, texts: Texts) -> Array:
        """Return the logits of texts, with shape (n_rows, n_classes), computed in batches of similar length."""
        import torch

        tokens, result = self.tokenise(texts), np.empty((len(texts), self.model.config.num_labels))
        by_length = np.argsort([len(row["input_ids"]) for row in tokens], kind="stable")
        with torch.no_grad():
            for start in range(0, len(texts), BATCH_ROWS):
                if start:
                    logger.info("Reading texts with the tuned model", extra={"done": start, "total": len(texts)})
                rows = by_length[start : start + BATCH_ROWS]
                result[rows] = self.forward([tokens[row] for row in rows]).cpu().numpy()
        return result


@stored("transformer")
@dataclass(frozen=True, eq=False)
class Transformer:
    """A fine-tuned model in storable form: the bytes of each file that `save_pretrained` writes, by file name."""

    files: dict[str, Array]

    def __post_init__(self) -> None:
        if any(Path(name).name != name or "\\" in name for name in self.files):
            raise ValueError("a file of its transformer lies outside its folder")

    @classmethod
    def of(cls, network: Network) -> "Transformer":
        """Serialise a loaded network and its tokeniser."""
        with TemporaryDirectory() as folder, quiet_transformers():
            network.model.save_pretrained(folder)
            network.tokenizer.save_pretrained(folder)
            paths = sorted(path for path in Path(folder).iterdir() if path.is_file())
            return cls({path.name: np.fromfile(path, np.uint8) for path in paths})

    def logits(self, texts: Texts) -> Array:
        """Return the logits of texts, with shape (n_rows, n_classes), loading the network on first use."""
        with _TOKENISER_LOCK:
            network = _load_network(self)
        return network.logits(texts)


@lru_cache(maxsize=2)
def _load_network(transformer: Transformer) -> Network:
    """Load a stored model through a temporary folder. The two most recent results are cached."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, content in transformer.files.items():
            content.tofile(Path(folder, name))
        return Network.load(Path(folder))
