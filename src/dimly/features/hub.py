"""Finding a pretrained model's files."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dimly.arrays import Array
from dimly.errors import DimlyError, needs_extra, shown
from dimly.progress import logger


class Backend(Protocol):
    """`fingerprint` identifies the weights, and `recipe` their use. A vector never depends on the items beside it."""

    fingerprint: str
    revision: str | None
    recipe: Any

    def __call__(self, items: Sequence[Any]) -> Array: ...


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DimlyError(f"{needs_extra(what, extra)} ({error})") from error


def model_folder(name: str, files: Sequence[str], needed: Sequence[str], revision: str | None = None) -> Path:
    """Return a local folder, or else that of the hub's model with its `files` downloaded.

    The network is not asked if the hub's cache has a file for each of the `needed` patterns. A bar in one means "or".
    """
    if Path(name).is_dir():
        return Path(name)
    with needing("text", "A model from the hub"):
        from huggingface_hub import model_info, snapshot_download
    download = partial(snapshot_download, name, allow_patterns=list(files), revision=revision)
    with suppress(OSError, ValueError):
        folder = Path(download(local_files_only=True))
        if all(any(any(folder.glob(pattern)) for pattern in choices.split("|")) for choices in needed):
            return folder
    try:
        # One quick question first, since a download would retry for minutes.
        model_info(name, revision=revision, timeout=5)
        logger.info(f"Downloading {name}")
        return Path(download())
    except Exception as error:  # The hub's client raises its HTTP library's own errors.
        which = shown(name) + (f", at the revision {revision}," if revision else "")
        raise DimlyError(
            f"The model {which} is no folder, is not cached, and cannot be downloaded ({_briefly(error)}). Check the "
            "name and the network, or give a folder with the model's files."
        ) from error


def _briefly(error: Exception) -> str:
    return "".join(str(error).strip().splitlines()[:1])[:160]


def revision_of(name: str, folder: Path) -> str | None:
    """The hub's cache names a folder after its commit."""
    return None if Path(name).is_dir() else folder.name


def settings_in(path: Path) -> Any:
    """One of a model's JSON files, which it may lack."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


@contextmanager
def running(name: str) -> Iterator[None]:
    """Each library fails in its own way on a model that it cannot run."""
    try:
        yield
    except DimlyError:
        raise
    except Exception as error:
        raise DimlyError(f"The model {shown(name)} gives no vectors ({_briefly(error)}). Name another.") from error


def fingerprint_of(name: str, files: Iterable[Path]) -> str:
    digests = []
    for path in sorted(files):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    if not digests:
        raise DimlyError(
            f"The model {shown(name)} has no weights as ONNX or safetensors. dimly opens no pickle; convert them."
        )
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]
