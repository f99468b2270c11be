"""Finding a pretrained model's files, and remembering what it made of each text or image."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import platformdirs
from sklearn.preprocessing import normalize

from dimly.arrays import Array
from dimly.errors import DimlyError, needs_extra, shown, warn
from dimly.progress import logger

_CHUNK = 256
_in_memory = ContextVar[Callable[[], sqlite3.Connection] | None]("vectors", default=None)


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


def model_folder(name: str, files: Sequence[str], weights: str, revision: str | None = None) -> Path:
    """A local folder, or else the hub's model: from its cache if that has the `weights`, without asking the network."""
    if Path(name).is_dir():
        return Path(name)
    with needing("text", "A model from the hub"):
        from huggingface_hub import model_info, snapshot_download
    download = partial(snapshot_download, name, allow_patterns=list(files), revision=revision)
    with suppress(OSError, ValueError):
        if any((folder := Path(download(local_files_only=True))).glob(weights)):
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


def _opened(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=60)
    connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
    # Each way of reading that has been used, so that a text's vectors can be found again to erase them.
    connection.execute("CREATE TABLE IF NOT EXISTS readers (name TEXT PRIMARY KEY)")
    return connection


@contextmanager
def vectors_in_memory() -> Iterator[None]:
    """Meanwhile this thread's vectors are kept off the disk, and then forgotten."""
    token = _in_memory.set(cache(lambda: _opened(":memory:")))
    try:
        yield
    finally:
        _in_memory.reset(token)


def _cache_file() -> Path:
    return Path(os.environ.get("DIMLY_CACHE") or platformdirs.user_cache_dir("dimly"), "vectors.sqlite")


@contextmanager
def _store() -> Iterator[Any]:
    """The cache on disk. Where it cannot be written, one in memory."""
    if (own := _in_memory.get()) is not None:
        yield own()
        return
    folder = _cache_file().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        connection = _opened(_cache_file())
    except (OSError, sqlite3.Error) as error:
        warn(f"Vectors cannot be cached in {folder} ({error}). Set DIMLY_CACHE to a folder that can be written.")
        connection = _opened(":memory:")
    with closing(connection):
        yield connection


def vectors_of(backend: Backend, items: Sequence[Any], contents: Iterable[bytes], what: str) -> Array:
    """A vector for each item. Those that are new are stored as they come, so an interrupted run loses little."""
    reader = reader_name(backend)
    keys = [_key(reader, content) for content in contents]
    item_of = dict(zip(keys, items, strict=True))
    with _store() as store:
        found = {
            key: row[0] for key in item_of for row in store.execute("SELECT vector FROM vectors WHERE key = ?", [key])
        }
        new = [key for key in item_of if key not in found]
        for start in range(0, len(new), _CHUNK):
            logger.info(f"Reading {what}: {start:,} of {len(new):,}", extra={"done": start, "total": len(new)})
            chunk = new[start : start + _CHUNK]
            vectors = normalize(backend([item_of[key] for key in chunk])).astype(np.float32)
            found |= (made := {key: vector.tobytes() for key, vector in zip(chunk, vectors, strict=True)})
            with store:
                store.execute("INSERT OR IGNORE INTO readers VALUES (?)", [reader])
                store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", made.items())
    return np.frombuffer(b"".join(found[key] for key in keys), np.float32).reshape(len(keys), -1)


def reader_name(reader: Any) -> str:
    """Return what tells a backend's vectors, or those of a saved model's column, from all others."""
    return f"{reader.fingerprint}{reader.recipe}"


def _key(reader: str, content: bytes) -> bytes:
    return hashlib.sha256(reader.encode() + content).digest()


def erase_vectors(contents: Collection[bytes], readers: Iterable[str]) -> None:
    """Erase the cached vectors of these texts or images, under `readers` and every reader that the cache lists."""
    if not _cache_file().exists():
        return
    try:
        with closing(_opened(_cache_file())) as store:
            store.execute("PRAGMA secure_delete = ON")
            readers = {*readers, *(name for (name,) in store.execute("SELECT name FROM readers"))}
            with store:
                keys = [[_key(reader, content)] for reader in readers for content in contents]
                n_erased = store.executemany("DELETE FROM vectors WHERE key = ?", keys).rowcount
            if n_erased > 0:
                store.execute("VACUUM")
    except sqlite3.Error as error:
        raise DimlyError(
            f"Cannot erase vectors from {_cache_file()} ({error}). Delete that file, and try again."
        ) from error
