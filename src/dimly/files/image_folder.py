"""A folder of images as a table. Each subfolder is a label, and an image outside them has none."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from dimly.files.table import Table

_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}


def _images_in(folder: Path) -> Iterator[Path]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    return (path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts))


def is_image_folder(name: str | Path | None) -> bool:
    folder = Path(name or "")
    return bool(name) and folder.is_dir() and not any(folder.rglob("*.parquet")) and any(_images_in(folder))


def image_table(folder: Path) -> Table:
    paths = sorted(_images_in(folder))
    names = [path.as_posix() for path in paths]
    labels = [path.parts[0] if len(path.parts) > 1 else None for path in paths]
    columns = {"file": names, "image": names, "folder": labels}
    arrays = {name: pa.array(values, pa.string()) for name, values in columns.items()}
    return Table(folder, arrays, len(paths), names.__getitem__, notes=[f"{len(paths):,} images"])
