"""Stamps of files, which show whether a file has changed since it was read."""

import hashlib
import os
from pathlib import Path

# A larger file is known by its size and its time, so that a stamp is quick at any size.
_HASHED_BYTES = 32_000_000


def quick_stamp(path: Path) -> str:
    """Return a file's size and time of change. It is empty for a file that is not there."""
    try:
        found = path.stat()
    except OSError:
        return ""
    return f"{found.st_size} bytes at {found.st_mtime_ns}"


def stamp(path: Path) -> str:
    """Return a text that changes with the content of a file, or with any file of a folder."""
    try:
        if path.is_dir():
            files = sorted(Path(root, name) for root, _, names in os.walk(path) for name in names)
            listing = "\n".join(f"{file.relative_to(path)} {quick_stamp(file)}" for file in files)
            return hashlib.sha256(os.fsencode(listing)).hexdigest()[:32]
        if path.is_file() and path.stat().st_size <= _HASHED_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    except OSError:
        return ""
    return quick_stamp(path)
