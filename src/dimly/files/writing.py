"""Writing results: whole or not at all, never over an input, and with users' text kept as text."""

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

from dimly.archive import replacing
from dimly.errors import DimlyError
from dimly.parallel import thread_map

_CHUNK = 50_000
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def as_inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula, with an apostrophe in front."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def from_inert(text: str) -> str:
    return text[1:] if as_inert(text[1:]) == text else text


def check_table_name(path: Path) -> None:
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
        cells = thread_map(lambda pair: _cells(pair[1], separator), part.items(), len(part) > 10_000)
        lines = pc.binary_join_element_wise(*cells, separator, null_handling="replace")
        # A lone empty cell would be an empty line.
        lines = pc.binary_join_element_wise(pc.if_else(pc.equal(lines, ""), '""', lines), "", "\n")
        file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])


def _cells(column: Any, separator: str) -> Any:
    """As pandas writes them, with eight digits; but at Arrow's speed."""
    if column.dtype.kind == "f":
        values = column.to_numpy(dtype=float, na_value=np.nan)
        with np.errstate(all="ignore"):
            scale = 10 ** (7 - np.floor(np.log10(np.abs(values))))
            rounded = np.round(values * scale) / scale
        # Powers of ten are exact only so far.
        digits = pa.array(np.where(np.isfinite(rounded), rounded, values), from_pandas=True).cast(pa.string())
        if not (is_odd := (scale > 1e22) | (scale < 1)).any():
            return digits
        odd = pa.array([f"{one:.8g}" for one in values[is_odd]], pa.string())
        return pc.replace_with_mask(digits, pa.array(is_odd), odd)
    codes, values = pd.factorize(
        column.map(lambda cell: cell if isinstance(cell, str) else str(cell), na_action="ignore")
        if column.dtype == object
        else column
    )
    texts, special = pa.array(list(map(str, values.tolist())), pa.string()), f'["\r\n{separator}]'
    # Nearly all cells stand as they are.
    is_odd = pc.match_substring_regex(texts, f"{special}|^[^0-9A-Za-z]")
    inert = (str(as_inert(value)) for value in values[is_odd.to_numpy(zero_copy_only=False)])
    quoted = ['"' + text.replace('"', '""') + '"' if re.search(special, text) else text for text in inert]
    return pc.replace_with_mask(texts, is_odd, pa.array(quoted, pa.string())).take(pa.array(codes, mask=codes < 0))


def check_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    inputs = [path for path in inputs if path.exists()]
    for output in outputs:
        if output.is_dir():
            raise DimlyError(f"{output} is a folder, where a file must be written. Choose another --out.")
        if output.exists() and any(output.samefile(path) for path in inputs):
            raise DimlyError(f"{output} is an input, and would be overwritten. Choose another --out.")


def check_is_folder(folder: Path) -> Path:
    """Refuse a path that cannot become a folder. Return the nearest folder on it that exists."""
    home = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not home.is_dir():
        raise DimlyError(f"{home} is a file, but --out must be a folder. Choose another.")
    return home


@contextmanager
def staged_folder(folder: Path, owned: Iterable[str]) -> Iterator[Path]:
    """A scratch folder whose files replace the `owned` ones in `folder`, together, once all are written."""
    home = check_is_folder(folder)
    stage = home / f".dimly-{secrets.token_hex(4)}"
    try:
        (stage / "new").mkdir(parents=True)
        yield stage / "new"
        with _uninterrupted():
            _swap(stage, folder, list(owned))
    except OSError as error:
        if error.errno is None:
            raise
        raise DimlyError(
            f"Cannot write to {folder}: {error.strerror or error}. Check the folder and its space."
        ) from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _swap(stage: Path, folder: Path, owned: list[str]) -> None:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        os.replace(stage / "new", folder)
        return
    moves = [(folder / name, stage / f"old-{name}") for name in owned if (folder / name).exists()]
    moves += [(path, folder / path.name) for path in sorted((stage / "new").iterdir())]
    for done, (source, target) in enumerate(moves):
        try:
            os.replace(source, target)
        except OSError:
            for before, after in reversed(moves[:done]):
                os.replace(after, before)
            raise


@contextmanager
def _uninterrupted() -> Iterator[None]:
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
    """Return a small CSV. `with_mark` adds a byte-order mark where Excel would need one, which other tools misread."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(as_inert, line) for line in lines)
    return text.getvalue().encode("utf-8-sig" if with_mark and not text.getvalue().isascii() else "utf-8", "replace")


def write_durably(path: Path, data: bytes) -> None:
    """The file is on the disk, whole, when this returns."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def set_aside(path: Path, keep: bool = False) -> Path:
    """Move a file that a person has worked on into the folder `earlier` beside it, or with `keep` copy it there."""
    folder = path.parent / "earlier"
    folder.mkdir(exist_ok=True)
    names = (folder / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
    target = next(name for name in names if not name.exists())
    return Path(shutil.copyfile(path, target)) if keep else path.rename(target)


def records(table: Any) -> Any:
    """Return a table as JSON values, with null for a gap."""
    return json.loads(table.to_json(orient="records", double_precision=6))
