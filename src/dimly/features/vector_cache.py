"""Remembering the vector that a pretrained model made of each text or image."""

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

_CHUNK = 256
_in_memory = ContextVar[Callable[[], sqlite3.Connection] | None]("vectors", default=None)


def _opened(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=60)
    try:
        connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
        # Each way of reading that has been used, so that a text's vectors can be found again to erase them.
        connection.execute("CREATE TABLE IF NOT EXISTS readers (name TEXT PRIMARY KEY)")
    except sqlite3.Error:
        connection.close()
        raise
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


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def vectors_of(backend: Backend, items: Sequence[Any], contents: Iterable[bytes], width: int, what: str) -> Array:
    """Return a vector for each item, from the cache or else computed. A damaged cache is begun afresh."""
    keys = [_key(reader_name(backend), content) for content in contents]
    look_up = partial(_cached_or_computed, backend, dict(zip(keys, items, strict=True)), width, what)
    if (in_memory := _in_memory.get()) is not None:
        found = look_up(in_memory())
    else:
        try:
            with closing(_on_disk()) as store:
                found = look_up(store)
        except sqlite3.DatabaseError as error:
            if _is_damage(error):
                with suppress(OSError):
                    _cache_file().unlink()
            with closing(_on_disk() if not _cache_file().exists() else _instead_of_disk(error)) as store:
                found = look_up(store)
    return np.frombuffer(b"".join(found[key] for key in keys), np.float32).reshape(len(keys), -1)


def _on_disk() -> sqlite3.Connection:
    """Open the cache on the disk, or one in memory where that cannot be written."""
    try:
        _cache_file().parent.mkdir(parents=True, exist_ok=True)
        return _opened(_cache_file())
    except (OSError, sqlite3.OperationalError) as error:
        return _instead_of_disk(error)


def _instead_of_disk(error: Exception) -> sqlite3.Connection:
    folder = _cache_file().parent
    warn(f"Vectors cannot be cached in {folder} ({error}). Set DIMLY_CACHE to a folder that can be written.")
    return _opened(":memory:")


def _cached_or_computed(
    backend: Backend, item_of: dict[bytes, Any], width: int, what: str, store: sqlite3.Connection
) -> dict[bytes, bytes]:
    """Return each key's vector. New ones are stored as they come, so an interrupted run loses little."""
    found = {
        key: vector
        for key in item_of
        for (vector,) in store.execute("SELECT CAST(vector AS BLOB) FROM vectors WHERE key = ?", [key])
        if _is_intact(vector, width)
    }
    new = [key for key in item_of if key not in found]
    for start in range(0, len(new), _CHUNK):
        logger.info(f"Reading {what}: {start:,} of {len(new):,}", extra={"done": start, "total": len(new)})
        chunk = new[start : start + _CHUNK]
        vectors = normalize(backend([item_of[key] for key in chunk])).astype(np.float32)
        found |= (made := {key: vector.tobytes() for key, vector in zip(chunk, vectors, strict=True)})
        with store:
            store.execute("INSERT OR IGNORE INTO readers VALUES (?)", [reader_name(backend)])
            store.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", made.items())
    return found


def _is_intact(stored: bytes | None, width: int) -> bool:
    """Whether bytes are a vector of unit length. SQLite does not notice damage inside a cell."""
    if stored is None or len(stored) != 4 * width:
        return False
    vector = np.frombuffer(stored, np.float32)
    with np.errstate(all="ignore"):
        return bool(abs(vector @ vector - 1) < 1e-5)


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
