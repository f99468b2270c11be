"""Read a folder of images as a table, with the subfolders' names as labels."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from dimly.files.table import Table

_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}


def _images_in(folder: Path) -> Iterator[Path]:
    """Return the relative paths of all images under a folder, without hidden files and macOS metadata."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    return (path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts))


def is_image_folder(name: str | Path | None) -> bool:
    """Return whether `name` is a folder that contains images and no Parquet files."""
    folder = Path(name or "")
    return bool(name) and folder.is_dir() and not any(folder.rglob("*.parquet")) and any(_images_in(folder))


def image_table(folder: Path) -> Table:
    """Return a table with a row for each image under a folder.

    The columns `file` and `image` hold the relative path. `folder` holds the top-level subfolder, which is the label,
    and is empty for an image outside any subfolder.
    """
    paths = sorted(_images_in(folder))
    names = [path.as_posix() for path in paths]
    labels = [path.parts[0] if len(path.parts) > 1 else None for path in paths]
    columns = {"file": names, "image": names, "folder": labels}
    arrays = {name: pa.array(values, pa.string()) for name, values in columns.items()}
    return Table(folder, arrays, len(paths), names.__getitem__, notes=[f"{len(paths):,} images"])
