"""Cache the embeddings of texts and images in a SQLite file."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from sklearn.preprocessing import normalize

from dimly.arrays import Array
from dimly.errors import DimlyError, warn
from dimly.features.hub import Backend
from dimly.progress import logger

# How many items are embedded between two writes to the cache.
_CHUNK = 256
# Inside `vectors_in_memory`, a function that returns the connection to the cache in memory.
_in_memory = ContextVar[Callable[[], sqlite3.Connection] | None]("vectors", default=None)


def _connect(path: Path | str) -> sqlite3.Connection:
    """Connect to a cache, and create its tables if they do not exist."""
    connection = sqlite3.connect(path, timeout=60)
    try:
        connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
        # Every model and recipe that was used, so that all of an item's embeddings can be found and erased.
        connection.execute("CREATE TABLE IF NOT EXISTS readers (name TEXT PRIMARY KEY)")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


@contextmanager
def vectors_in_memory() -> Iterator[None]:
    """Cache this thread's embeddings in memory instead of on disk during a block, and then discard them."""
    token = _in_memory.set(cache(lambda: _connect(":memory:")))
    try:
        yield
    finally:
        _in_memory.reset(token)


def _cache_file() -> Path:
    """Return the cache's path: in the folder `DIMLY_CACHE`, or else in the user's cache folder."""
    return Path(os.environ.get("DIMLY_CACHE") or platformdirs.user_cache_dir("dimly"), "vectors.sqlite")


def _is_corruption(error: Exception) -> bool:
    """Return whether a SQLite error means that the file is corrupt."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def cached_embeddings(
    backend: Backend, items: Sequence[Any], contents: Iterable[bytes], width: int, what: str
) -> Array:
    """Return the items' normalised embeddings, in shape (n_items, `width`), computing those that are not cached.

    `contents` has each item's bytes, which key the cache. `what` names the items in progress messages. A corrupt cache
    is replaced by an empty one.
    """
    keys = [_key(embedder_id(backend), content) for content in contents]
    look_up = partial(_fetch_or_compute, backend, dict(zip(keys, items, strict=True)), width, what)
    if (in_memory := _in_memory.get()) is not None:
        vectors = look_up(in_memory())
    else:
        try:
            with closing(_connect_on_disk()) as store:
                vectors = look_up(store)
        except sqlite3.DatabaseError as error:
            if _is_corruption(error):
                with suppress(OSError):
                    _cache_file().unlink()
            with closing(_connect_on_disk() if not _cache_file().exists() else _fall_back_to_memory(error)) as store:
                vectors = look_up(store)
    return np.frombuffer(b"".join(vectors[key] for key in keys), np.float32).reshape(len(keys), -1)


def _connect_on_disk() -> sqlite3.Connection:
    """Open the cache on the disk, or one in memory where that cannot be written."""
    try:
        _cache_file().parent.mkdir(parents=True, exist_ok=True)
        return _connect(_cache_file())
    except (OSError, sqlite3.OperationalError) as error:
        return _fall_back_to_memory(error)


def _fall_back_to_memory(error: Exception) -> sqlite3.Connection:
    """Warn that the cache on disk is unusable, and return one in memory."""
    folder = _cache_file().parent
    warn(f"Vectors cannot be cached in {folder} ({error}). Set DIMLY_CACHE to a folder that can be written.")
    return _connect(":memory:")


def _fetch_or_compute(
    backend: Backend, item_of: dict[bytes, Any], width: int, what: str, store: sqlite3.Connection
) -> dict[bytes, bytes]:
    """Return the bytes of each key's embedding, computing and storing those that the cache lacks.

    New embeddings are stored chunk by chunk, so an interrupted run loses little.
    """
    by_key = {
        key: vector
        for key in item_of
        for (vector,) in store.execute("SELECT CAST(vector AS BLOB) FROM vectors WHERE key = ?", [key])
        if _is_intact(vector, width)
    }
    uncached = [key for key in item_of if key not in by_key]
    for start in range(0, len(uncached), _CHUNK):
        logger.info(f"Reading {what}: {start:,} of {len(uncached):,}", extra={"done": start, "total": len(uncached)})
        chunk = uncached[start : start + _CHUNK]
        vectors = normalize(backend([item_of[key] for key in chunk])).astype(np.float32)
        by_key |= (computed := {key: vector.tobytes() for key, vector in zip(chunk, vectors, strict=True)})
        with store:
            store.execute("INSERT OR IGNORE INTO readers VALUES (?)", [embedder_id(backend)])
            store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", computed.items())
    return by_key


def _is_intact(stored: bytes | None, width: int) -> bool:
    """Return whether stored bytes are a unit vector of this width. SQLite does not notice damage inside a cell."""
    if stored is None or len(stored) != 4 * width:
        return False
    vector = np.frombuffer(stored, np.float32)
    with np.errstate(all="ignore"):
        return bool(abs(vector @ vector - 1) < 1e-5)


def embedder_id(reader: Any) -> str:
    """Return the string that identifies a model's weights and recipe, for a `Backend` or a column's encoder."""
    return f"{reader.fingerprint}{reader.recipe}"


def _key(reader: str, content: bytes) -> bytes:
    """Return the cache key of an item's content under one model and recipe."""
    return hashlib.sha256(reader.encode() + content).digest()


def erase_vectors(contents: Collection[bytes], readers: Iterable[str]) -> None:
    """Securely erase the cached embeddings of these texts or images.

    They are erased for each `embedder_id` in `readers`, and for every one that the cache lists.
    """
    if not _cache_file().exists():
        return
    try:
        with closing(_connect(_cache_file())) as store:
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
