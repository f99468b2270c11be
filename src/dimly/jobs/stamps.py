"""Compute fingerprints (stamps) of files, to detect whether a file has changed since it was read."""

import hashlib
import os
from pathlib import Path

# The largest file that is hashed. Beyond this, its size and modification time are used, which is quick.
_MAX_HASHED_BYTES = 32_000_000


def quick_fingerprint(path: Path) -> str:
    """Return a file's size and modification time as text, or "" if the file is missing."""
    try:
        status = path.stat()
    except OSError:
        return ""
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


def file_fingerprint(path: Path) -> str:
    """Return a fingerprint that changes when a file, or any file in a folder, changes. It is "" if unreadable."""
    try:
        if path.is_dir():
            files = sorted(Path(root, name) for root, _, names in os.walk(path) for name in names)
            listing = "\n".join(f"{file.relative_to(path)} {quick_fingerprint(file)}" for file in files)
            return hashlib.sha256(os.fsencode(listing)).hexdigest()[:32]
        if path.is_file() and path.stat().st_size <= _MAX_HASHED_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()[:32]
    except OSError:
        return ""
    return quick_fingerprint(path)
