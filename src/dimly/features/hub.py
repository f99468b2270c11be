"""Find, download and fingerprint a pretrained model's files."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dimly.arrays import Array
from dimly.errors import DimlyError, needs_extra, short_repr
from dimly.progress import logger


class Backend(Protocol):
    """A loaded pretrained model that embeds texts or images.

    `fingerprint` identifies the weights, `revision` is their commit on the hub, and `recipe` says how they are used. An
    item's embedding never depends on the other items in its batch.
    """

    fingerprint: str
    revision: str | None
    recipe: Any

    def __call__(self, items: Sequence[Any]) -> Array:
        """Return the items' embeddings, in shape (n_items, n_dimensions)."""


@contextmanager
def requires_extra(extra: str, what: str) -> Iterator[None]:
    """Turn an ImportError in the block into a DimlyError that says that `what` needs the optional `extra`."""
    try:
        yield
    except ImportError as error:
        raise DimlyError(f"{needs_extra(what, extra)} ({error})") from error


def model_folder(name: str, files: Sequence[str], needed: Sequence[str], revision: str | None = None) -> Path:
    """Return the folder of a pretrained model: `name` if that is a local folder, and else its copy from the hub.

    `files` has the patterns of the files to download. The network is not used if the hub's cache has a file for each of
    the `needed` patterns, in which "|" means "or".
    """
    if Path(name).is_dir():
        return Path(name)
    with requires_extra("text", "A model from the hub"):
        from huggingface_hub import model_info, snapshot_download
    download = partial(snapshot_download, name, allow_patterns=list(files), revision=revision)
    with suppress(OSError, ValueError):
        folder = Path(download(local_files_only=True))
        if all(any(any(folder.glob(pattern)) for pattern in choices.split("|")) for choices in needed):
            return folder
    try:
        # Fail fast if the hub is unreachable, since a download would retry for minutes.
        model_info(name, revision=revision, timeout=5)
        logger.info(f"Downloading {name}")
        return Path(download())
    except Exception as error:  # The hub's client raises its HTTP library's own errors.
        description = short_repr(name) + (f", at the revision {revision}," if revision else "")
        raise DimlyError(
            f"The model {description} is not a folder, is not cached, and cannot be downloaded ({_first_line(error)}). "
            "Check the name and the network, or give a folder with the model's files."
        ) from error


def _first_line(error: Exception) -> str:
    """Return the first line of an error's message, cut to 160 characters."""
    return "".join(str(error).strip().splitlines()[:1])[:160]


def revision_of(name: str, folder: Path) -> str | None:
    """Return the hub commit of a model, which is the name of its cached folder, or None for a local model."""
    return None if Path(name).is_dir() else folder.name


def read_settings(path: Path) -> Any:
    """Return the contents of a model's JSON file, or {} if the file does not exist."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


@contextmanager
def reporting_model_errors(name: str) -> Iterator[None]:
    """Turn any exception in the block into a DimlyError that says that the model `name` cannot be run.

    Each library raises its own types of exception for such a model.
    """
    try:
        yield
    except DimlyError:
        raise
    except Exception as error:
        raise DimlyError(
            f"The model {short_repr(name)} gives no vectors ({_first_line(error)}). Name another."
        ) from error


def fingerprint_of(name: str, files: Iterable[Path]) -> str:
    """Return a hash of the contents of a model's files, or raise DimlyError if there are no files."""
    digests = []
    for path in sorted(files):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    if not digests:
        raise DimlyError(
            f"The model {short_repr(name)} has no weights as ONNX or safetensors. Convert them: dimly loads no pickles."
        )
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]
