"""Read and write model files: versioned zip archives of JSON, `.npy` arrays and text, with no pickle.

`manifest.json` is a tree in which registered dataclasses, arrays and sparse matrices are tagged
objects. A stored class's tag and field names are therefore part of the format.
"""

import io
import json
import math
import os
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from dimly import limits
from dimly.arrays import Array
from dimly.errors import DimlyError
from dimly.version import __version__

FORMAT_VERSION = 4
# Dataclass field metadata: do not save this field.
UNSAVED = {"unsaved": True}
# Dataclass field metadata: save this array as float32 if it has more than `_EXACT_CELLS` elements.
ROUNDED, _EXACT_CELLS = {"rounded": True}, 1_000_000
# A string with more characters than this is stored as a separate zip member.
_LONG_TEXT = 4096
# The class or function that rebuilds a stored object, by tag.
Builders = dict[str, Any]
_classes: Builders = {}
Stored = TypeVar("Stored")


def stored(tag: str) -> Callable[[type[Stored]], type[Stored]]:
    """Return a decorator that registers a dataclass under `tag`, so that model files can hold it.

    Loading builds no class that is not registered here.
    """

    def register(cls: type[Stored]) -> type[Stored]:
        """Register the class under the tag, and return it unchanged."""
        _classes[tag] = cls
        return cls

    return register


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and move it atomically to `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        raise DimlyError(f"Cannot write {path}: {error.strerror or error}. Check the folder and its space.") from error
    finally:
        if temporary.parent.is_dir():
            temporary.unlink(missing_ok=True)


def write(path: str | os.PathLike[str], content: Any) -> None:
    """Save `content` to a model file, replacing any existing file atomically."""
    members: dict[str, bytes] = {}
    manifest = {"format": "dimly", "version": FORMAT_VERSION, "written_by": __version__}
    members["manifest.json"] = json.dumps(manifest | {"content": _encode(content, members)}).encode()
    limits.check(
        f"{path}: unpacked bytes", sum(map(len, members.values())), limits.MODEL_FILE_BYTES, "Fit on a sample."
    )
    with atomic_write(Path(path)) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, data in members.items():
            # Compress a member only if its first bytes shrink by half: confusion matrices do, and weights do not.
            method = (
                zipfile.ZIP_DEFLATED
                if 2 * len(zlib.compress(head := data[:8192], 1)) < len(head)
                else zipfile.ZIP_STORED
            )
            # ZipInfo's fixed default date makes the file's bytes reproducible.
            archive.writestr(zipfile.ZipInfo(name), data, method)


def _encode(value: Any, members: dict[str, bytes]) -> Any:
    """Return a value as a JSON tree, and add its arrays and long strings to the zip `members`."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        buffer, name = io.BytesIO(), f"{len(members)}.npy"
        np.save(buffer, value, allow_pickle=False)
        members[name] = buffer.getvalue()
        return {"array": name}
    if isinstance(value, str) and len(value) > _LONG_TEXT:
        name = f"{len(members)}.txt"
        members[name] = value.encode()
        return {"text": name}
    if sparse.issparse(value):
        matrix = sparse.csr_array(value)
        return {"sparse": _encode([matrix.data, matrix.indices, matrix.indptr, list(matrix.shape)], members)}
    if isinstance(value, list):
        return [_encode(item, members) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), members)}
    if isinstance(value, dict):
        return {"mapping": [_encode(list(pair), members) for pair in value.items()]}
    for tag, cls in _classes.items():
        if type(value) is cls:
            saved = (field for field in fields(cls) if field.metadata != UNSAVED)
            return {"object": tag, "fields": {field.name: _encode_field(value, field, members) for field in saved}}
    return value


def _encode_field(owner: Any, field: Field[Any], members: dict[str, bytes]) -> Any:
    """Encode a dataclass field, in float32 if the field is marked `ROUNDED` and holds a large array."""
    value = getattr(owner, field.name)
    if field.metadata == ROUNDED and value.size > _EXACT_CELLS:
        return {"rounded": _encode(value.astype(np.float32), members)}
    return _encode(value, members)


def read(path: str | os.PathLike[str], older: Builders | None = None) -> Any:
    """Load and return the content of a model file.

    `older` maps tags to constructors for the classes whose fields have changed. It is used only for a file of an
    earlier format version.
    """
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.check(f"{path}: unpacked bytes", unpacked, limits.MODEL_FILE_BYTES, "dimly did not write this file.")
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["format"] != "dimly":
            raise ValueError("it is of another format")
        if manifest["version"] > FORMAT_VERSION:
            raise DimlyError(
                f"{path} has format version {manifest['version']}, which is newer than this dimly reads "
                f"(up to {FORMAT_VERSION}). Upgrade dimly to open it."
            )
        return _decode(
            manifest["content"], archive, _classes | (older if older and manifest["version"] < FORMAT_VERSION else {})
        )


@contextmanager
def translate_read_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert the exceptions that an unreadable or damaged model file causes into a DimlyError."""
    try:
        yield
    except DimlyError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise DimlyError(f"Cannot read {path}: {error.strerror}. Give the path of a saved model file.") from error
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
        *(ValueError, LookupError, TypeError, AttributeError),
    ) as error:
        raise DimlyError(f"{path} is damaged, or is not a dimly model ({error}). Copy it again, or refit.") from error


def _decode(node: Any, archive: zipfile.ZipFile, builders: Builders) -> Any:
    """Rebuild a value from its JSON tree. This is the inverse of `_encode`."""
    match node:
        case str() | int() | float():
            pass
        case list():
            return [_decode(item, archive, builders) for item in node]
        case {"array": name}:
            return _load_array(archive.read(name))
        case {"rounded": array}:
            return _decode(array, archive, builders).astype(float)
        case {"text": name}:
            return archive.read(name).decode()
        case {"sparse": parts}:
            data, indices, indptr, shape = _decode(parts, archive, builders)
            matrix = sparse.csr_array((data, indices, indptr), shape=tuple(shape))
            matrix.check_format()
            return matrix
        case {"tuple": items}:
            return tuple(_decode(items, archive, builders))
        case {"mapping": pairs}:
            return dict(_decode(pairs, archive, builders))
        case {"object": tag, "fields": values}:
            return builders[tag](**{name: _decode(value, archive, builders) for name, value in values.items()})
        case dict():
            raise ValueError("it has an entry of an unknown kind")
    return node


def _load_array(data: bytes) -> Array:
    """Load an array from `.npy` bytes, after checking that its header claims no more data than there is."""
    buffer = io.BytesIO(data)
    np.lib.format.read_magic(buffer)
    shape, _, dtype = np.lib.format.read_array_header_1_0(buffer)
    if math.prod(shape) * dtype.itemsize > len(data):
        raise ValueError("an array is shorter than it claims")
    return np.asarray(np.load(io.BytesIO(data), allow_pickle=False))
