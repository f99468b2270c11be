"""List and read the Parquet files of a folder, following the conventions of `pyarrow.dataset`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.dataset
import pyarrow.parquet

from dimly.errors import DimlyError

Folder = str | os.PathLike[str]


def partition_files(folder: Folder) -> list[Path]:
    """Return the non-empty Parquet files under a folder, sorted by path.

    Files and folders whose names begin with `_` or `.` are a writer's bookkeeping, and are skipped.
    """
    files, root = [], Path(folder).resolve()
    for path in sorted(root.rglob("*.parquet")):
        if path.is_file() and not any(part.startswith(("_", ".")) for part in path.relative_to(root).parts):
            try:
                files += [path] if pyarrow.parquet.read_metadata(path).num_rows > 0 else []
            except (OSError, ValueError) as error:
                raise DimlyError(f"{path} is damaged, or is not a Parquet file ({error}). Export it again.") from error
    if not files:
        raise DimlyError(f"{folder} holds no .parquet file with rows. Give a folder of them.")
    return files


def path_columns(folder: Folder) -> dict[Path, dict[str, Any]]:
    """Return each file's Hive partition columns, which come from folder names such as `shop=a/`."""
    paths, root = list(map(str, partition_files(folder))), str(Path(folder).resolve())
    try:
        parts = pyarrow.dataset.dataset(
            paths, format="parquet", partitioning="hive", partition_base_dir=root
        ).get_fragments()
        return {Path(part.path): pyarrow.dataset.get_partition_keys(part.partition_expression) for part in parts}
    except ValueError as error:
        raise DimlyError(f"The folders' names in {folder} do not agree with the files' columns ({error}).") from error


@dataclass(frozen=True)
class _FrameReader:
    """A callable that reads a Parquet file into a data frame and adds its Hive partition columns."""

    columns: dict[Path, dict[str, Any]]

    def __call__(self, path: Path) -> Any:
        return pyarrow.parquet.ParquetFile(path).read().to_pandas().assign(**self.columns[path])


def reader_for(folder: Folder, read: Callable[[Path], Any]) -> Callable[[Path], Any]:
    """Return the function that reads one file: a custom `read`, or by default one that adds Hive partition columns."""
    return _FrameReader(path_columns(folder)) if read is pd.read_parquet else read
