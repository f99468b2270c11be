"""Write result files atomically, never over an input, and with users' text escaped against spreadsheet formulas."""

import csv
import io
import itertools
import json
import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dimly.archive import atomic_write
from dimly.errors import DimlyError
from dimly.parallel import thread_map

# How many rows are formatted at a time.
_CHUNK = 50_000
# Text that starts like this is a formula to a spreadsheet, unless it is a plain number.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula. Other values are unchanged."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` put in front of a formula."""
    return text[1:] if escape_formula(text[1:]) == text else text


def check_table_name(path: Path) -> None:
    """Raise DimlyError if an output file's extension is that of a format that dimly cannot write."""
    if path.suffix.lower() in (".xlsx", ".xls", ".xlsm", ".ods", ".json", ".gz", ".zip"):
        raise DimlyError(f"dimly writes no {path.suffix} files. End --out in .csv, .tsv, .jsonl or .parquet.")


def write_table(frame: Any, path: Path, suffix: str = ".csv") -> None:
    """Write a table as CSV, or in the format of `suffix`: .tsv, .jsonl or .parquet."""
    if suffix.lower() == ".parquet":
        frame.to_parquet(path, index=False)
        return
    with path.open("wb") as file:
        write_lines(frame, file, suffix.lower())


def write_lines(frame: Any, file: BinaryIO, suffix: str) -> None:
    """Write a table to an open file as CSV, or in the format of `suffix`: .tsv or .jsonl."""
    parts = (frame[start : start + _CHUNK] for start in range(0, len(frame), _CHUNK))
    if suffix == ".jsonl":
        file.writelines(part.to_json(orient="records", lines=True, double_precision=8).encode() for part in parts)
        return
    separator = "\t" if suffix == ".tsv" else ","
    for part in (pd.DataFrame([frame.columns], dtype=object), *parts):
        cells = thread_map(lambda pair: _format_cells(pair[1], separator), part.items(), len(part) > 10_000)
        lines = pc.binary_join_element_wise(*cells, separator, null_handling="replace")
        # A row of one empty cell is quoted, or readers would skip it as an empty line.
        lines = pc.binary_join_element_wise(pc.if_else(pc.equal(lines, ""), '""', lines), "", "\n")
        file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])


def _format_cells(column: Any, separator: str) -> Any:
    """Format a pandas column as an Arrow array of CSV cells.

    Floats get eight significant digits, and text is escaped and quoted. The result is what pandas would write, but
    faster.
    """
    if column.dtype.kind == "f":
        values = column.to_numpy(dtype=float, na_value=np.nan)
        with np.errstate(all="ignore"):
            scale = 10 ** (7 - np.floor(np.log10(np.abs(values))))
            rounded = np.round(values * scale) / scale
        # Powers of ten are exact only from 1 to 1e22, so Python formats the values that need other scales.
        digits = pa.array(np.where(np.isfinite(rounded), rounded, values), from_pandas=True).cast(pa.string())
        if not (is_extreme := (scale > 1e22) | (scale < 1)).any():
            return digits
        extremes = pa.array([f"{value:.8g}" for value in values[is_extreme]], pa.string())
        return pc.replace_with_mask(digits, pa.array(is_extreme), extremes)
    codes, values = pd.factorize(
        column.map(lambda cell: cell if isinstance(cell, str) else str(cell), na_action="ignore")
        if column.dtype == object
        else column
    )
    texts, special = pa.array(list(map(str, values.tolist())), pa.string()), f'["\r\n{separator}]'
    # Only the few cells with special characters go through the slower escaping in Python.
    needs_escaping = pc.match_substring_regex(texts, f"{special}|^[^0-9A-Za-z]")
    escaped = (str(escape_formula(value)) for value in values[needs_escaping.to_numpy(zero_copy_only=False)])
    quoted = ['"' + text.replace('"', '""') + '"' if re.search(special, text) else text for text in escaped]
    return pc.replace_with_mask(texts, needs_escaping, pa.array(quoted, pa.string())).take(
        pa.array(codes, mask=codes < 0)
    )


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise DimlyError if an output path is a folder, or is one of the input files."""
    inputs = [path for path in inputs if path.exists()]
    for output in outputs:
        if output.is_dir():
            raise DimlyError(f"{output} is a folder, where a file must be written. Choose another --out.")
        if output.exists() and any(output.samefile(path) for path in inputs):
            raise DimlyError(f"{output} is an input, and would be overwritten. Choose another --out.")


def check_is_folder(folder: Path) -> Path:
    """Return `folder` or its nearest existing parent, or raise DimlyError if that path is a file."""
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not existing.is_dir():
        raise DimlyError(f"{existing} is a file, but --out must be a folder. Choose another.")
    return existing


@contextmanager
def staged_folder(folder: Path, owned: Iterable[str]) -> Iterator[Path]:
    """Yield a temporary folder, and move its files into `folder` together when the block succeeds.

    `owned` names the earlier results in `folder`, which are removed in the same step. Other files there are left alone.
    """
    existing = check_is_folder(folder)
    stage = existing / f".dimly-{secrets.token_hex(4)}"
    try:
        (stage / "new").mkdir(parents=True)
        yield stage / "new"
        with _ignoring_signals():
            _swap_in_files(stage, folder, list(owned))
    except OSError as error:
        if error.errno is None:
            raise
        raise DimlyError(
            f"Cannot write to {folder}: {error.strerror or error}. Check the folder and its space."
        ) from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _swap_in_files(stage: Path, folder: Path, owned: list[str]) -> None:
    """Move the `owned` files out of `folder` and the staged files in, and undo every move if one fails."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        os.replace(stage / "new", folder)
        return
    moves = [(folder / name, stage / f"old-{name}") for name in owned if (folder / name).exists()]
    moves += [(path, folder / path.name) for path in sorted((stage / "new").iterdir())]
    for n_done, (source, target) in enumerate(moves):
        try:
            os.replace(source, target)
        except OSError:
            for before, after in reversed(moves[:n_done]):
                os.replace(after, before)
            raise


@contextmanager
def _ignoring_signals() -> Iterator[None]:
    """Ignore SIGINT and SIGTERM during a block. Outside the main thread, where Python forbids that, do nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def csv_bytes(lines: Iterable[Iterable[Any]], with_mark: bool = True) -> bytes:
    """Return the bytes of a small CSV file, with formulas escaped.

    With `with_mark`, text that is not ASCII gets a byte-order mark, which Excel needs and some other tools misread.
    """
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, line) for line in lines)
    return text.getvalue().encode("utf-8-sig" if with_mark and not text.getvalue().isascii() else "utf-8", "replace")


def write_durably(path: Path, data: bytes) -> None:
    """Write a file atomically, and flush it to the disk before returning."""
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def move_to_backup(path: Path, keep: bool = False) -> Path:
    """Move a file to a numbered backup in the folder `earlier` beside it, and return the new path.

    With `keep`, the file is copied instead. This preserves files that a person has worked on.
    """
    folder = path.parent / "earlier"
    folder.mkdir(exist_ok=True)
    names = (folder / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    return Path(shutil.copyfile(path, target)) if keep else path.rename(target)


def to_json_records(table: Any) -> Any:
    """Return a data frame as a list of JSON objects, with None for missing values."""
    return json.loads(table.to_json(orient="records", double_precision=6))
