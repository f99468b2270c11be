"""Reading CSV, TSV, Parquet, Excel and JSON Lines into a `Table`."""

import datetime
import json
import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from dimly import limits
from dimly.errors import DimlyError, listed, shown, suggestion
from dimly.files import delimited, layout
from dimly.files.options import ReadOptions
from dimly.files.table import Table, is_image_type, is_vector_type

# Smaller files go through Python's own reader, which knows every record's line.
_ARROW_BYTES = 1 << 21
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


def read_table(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    *,
    keep_empty_rows: bool = False,
    all_text: bool = False,
) -> Table:
    """A file's table. Its format is told by its first bytes and its ending; `.notes` says how it was read.

    `all_text` saves a second pass where most columns of a large file are ids or labels.
    """
    path, options = Path(path), options or ReadOptions()
    start = first_bytes(path)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return _parquet(path, options, keep_empty_rows)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _workbook(path, options, keep_empty_rows)
    if start.startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise DimlyError(f"{path} is compressed. Unpack it first.")
    data, encoding = delimited.as_utf8(path, options.encoding)
    if is_json(path):
        return table_of_objects(path, json_objects(path, data), options, keep_empty_rows)
    return _delimited(path, data, encoding, options, keep_empty_rows, all_text)


def first_bytes(path: Path) -> bytes:
    try:
        limits.check(f"{path}: bytes", path.stat().st_size, limits.TABLE_BYTES, "Fit on a sample.")
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        near = [other.name for other in path.parent.glob("*")] if isinstance(error, FileNotFoundError) else []
        hint = suggestion(path.name, near) if near else ""
        raise DimlyError(
            f"Cannot read {path}: {error.strerror}. {hint if 'Did' in hint else 'Check the path.'}"
        ) from error


def is_json(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def _delimited(
    path: Path, data: bytes, encoding: str, options: ReadOptions, keep_empty_rows: bool, all_text: bool
) -> Table:
    separator = options.separator or delimited.find_separator(data, path)
    options = replace(options, separator=separator)
    # Only a file whose first lines are short enough to threaten the limit is counted now.
    if len(data) > 2 * limits.TABLE_ROWS and data.count(b"\n", 0, 1 << 20) * 2 * len(data) > limits.TABLE_ROWS << 20:
        ends = int(sum(np.count_nonzero(part == 10) for part in np.array_split(np.frombuffer(data, np.uint8), 256)))
        limits.check(f"{path}: lines", ends, limits.TABLE_ROWS, "Fit on a sample.")
    sample = list(
        islice(delimited.records(data, separator, path, strict=False), delimited.SAMPLE_RECORDS + (options.header or 0))
    )
    if sample and sample[0][1][:1] and sample[0][1][0].startswith("sep="):
        sample = sample[1:]
    header, names = layout.find_header(sample, path, options)
    while (
        len(names) > 1
        and not names[-1].strip()
        and all(len(cells) < len(names) for line, cells in sample if line > header)
    ):
        names = names[:-1]
    notes = [f"{encoding.removesuffix('-sig')} text, separated by {_SEPARATOR_NAMES.get(separator, shown(separator))}"]
    notes += [f"the header is on line {header}"] * (header > 1)
    body = (record for record in delimited.records(data, separator, path) if record[0] > header)
    start = next((line for line, _ in sample if line > header), header + 1)
    columns, numeric = None, [False] * len(names)
    if len(data) > _ARROW_BYTES:
        if separator == "," and options.decimal != "," and not all_text:
            guess = delimited.plainly_numeric([cells for line, cells in sample if line > header and cells], len(names))
            # Whole numbers may be ids or labels, whose text would have to be read again.
            numeric = [
                number and any("." in cells[j] for line, cells in sample if line > header and cells)
                for j, number in enumerate(guess)
            ]
        columns = delimited.regular_columns(data, separator, start, numeric)
        if columns is None and any(numeric):
            columns = delimited.regular_columns(data, separator, start, numeric := [False] * len(names))
    if columns is None:
        columns, lines = layout.columns_of(body, len(names), path, notes, "line")
        return layout.tidy(path, names, columns, lambda row: f"line {lines[row]}", options, notes, keep_empty_rows)

    def locate(row: int) -> str:
        again = delimited.records(delimited.as_utf8(path, options.encoding)[0], separator, path, strict=False)
        return f"line {next(islice((line for line, cells in again if line > header and cells), row, None))}"

    table = layout.tidy(path, names, columns, locate, options, notes, keep_empty_rows)
    if any(numeric):
        table.as_written = cache(lambda: read_table(path, options, keep_empty_rows=keep_empty_rows, all_text=True))
    return table


def _parquet(path: Path, options: ReadOptions, keep_empty_rows: bool) -> Table:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows, width = file.metadata.num_rows, file.metadata.num_columns
            limits.check(f"{path}: rows", rows, limits.TABLE_ROWS, "Fit on a sample.")
            limits.check(f"{path}: cells", rows * width, limits.TABLE_CELLS, "Fit on a sample.")
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise DimlyError(f"{path} is damaged, or is not a Parquet file ({error}). Export it again.") from error
    return table_of_arrow(path, table, options, keep_empty_rows)


def table_of_arrow(path: Path, table: Any, options: ReadOptions, keep_empty_rows: bool = False) -> Table:
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    columns = [_plain(table[name]) for name in names]
    return layout.tidy(path, names, columns, lambda row: f"row {row + 1}", options, ["Parquet"], keep_empty_rows)


def _plain(column: Any) -> Any:
    """The column as text, numbers, Booleans, times, vectors or images, with null for NaN."""
    if pa.types.is_dictionary(column.type):
        column = pc.cast(column, column.type.value_type)
    if pa.types.is_floating(column.type):
        column = pc.cast(column, pa.float32()) if column.type == pa.float16() else column
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_large_string(column.type) or pa.types.is_null(column.type):
        return pc.cast(column, pa.string())
    if is_vector_type(column.type) or is_image_type(column.type):
        return column
    kept = (
        pa.types.is_string,
        pa.types.is_integer,
        pa.types.is_boolean,
        pa.types.is_timestamp,
        pa.types.is_date,
        pa.types.is_decimal,
    )
    return (
        column if any(test(column.type) for test in kept) else pa.array(map(as_text, column.to_pylist()), pa.string())
    )


def as_text(value: Any) -> str:
    """A typed cell as it would be written in a text file. A list becomes "a|b"."""
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    if isinstance(value, list):
        return "|".join(map(as_text, value))
    if isinstance(value, datetime.date):
        return value.isoformat()
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)


def _workbook(path: Path, options: ReadOptions, keep_empty_rows: bool) -> Table:
    import python_calamine

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                unpacked = sum(member.file_size for member in archive.infolist())
            limits.check(f"{path}: unpacked bytes", unpacked, limits.TABLE_BYTES // 4, "Save it as CSV or Parquet.")
        with path.open("rb") as file:
            workbook = python_calamine.CalamineWorkbook.from_filelike(file)
        if options.sheet is not None and options.sheet not in workbook.sheet_names:
            raise DimlyError(
                f"{path} has no sheet {shown(options.sheet)}. {suggestion(options.sheet, workbook.sheet_names)}"
            )
        sheets = {
            name: workbook.get_sheet_by_name(name) for name in workbook.sheet_names if options.sheet in (None, name)
        }
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise DimlyError(f"{path} is damaged, or is not an Excel workbook ({error}). Save it again.") from error
    filled = [name for name, sheet in sheets.items() if sheet.height > 1] or list(sheets)[:1]
    if len(filled) != 1:
        raise DimlyError(f"{path} has tables on the sheets {listed(filled)}. Choose one with --sheet.")
    sheet = sheets[filled[0]]
    top = (sheet.start or (0, 0))[0] + 1
    rows = sheet.to_python()
    records = [(line, [as_text(cell) for cell in row]) for line, row in enumerate(rows, start=top)]
    header, names = layout.find_header(records[: delimited.SAMPLE_RECORDS], path, options)
    notes = [f"sheet {shown(filled[0])}"] + [f"the header is in row {header}"] * (header > 1)
    columns, lines = layout.columns_of((one for one in records if one[0] > header), len(names), path, notes, "row")
    columns = [_typed([rows[line - top][j] for line in lines], column) for j, column in enumerate(columns)]
    return layout.tidy(path, names, columns, lambda row: f"row {lines[row]}", options, notes, keep_empty_rows)


def _typed(values: Sequence[Any], text: Any) -> Any:
    """A column of true numbers stays one, whatever the decimal mark of the file's text."""
    if any(type(value) is float for value in values) and all(
        type(value) in (int, float) or value in ("", None) for value in values
    ):
        return pa.array(
            [None if value in ("", None) else float(value) for value in values], pa.float64(), from_pandas=True
        )
    return text


def json_objects(path: Path, data: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each object of a JSON list, or of JSON Lines, with its place."""
    is_list, found = data.lstrip()[:1] == b"[", []
    for number, line in enumerate([data] if is_list else data.splitlines(), start=1):
        try:
            value = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError) as error:
            place = getattr(error, "lineno", 1) if is_list else number
            raise DimlyError(
                f"{path}, line {place} is not valid JSON. Give a list, or an object on each line."
            ) from error
        if value is not None:
            found += (
                [(f"entry {i + 1}", one) for i, one in enumerate(value)] if is_list else [(f"line {number}", value)]
            )
    for place, value in found:
        if not isinstance(value, dict):
            raise DimlyError(f'{path}, {place} is not an object. Write each row as {{"column": value, ...}}.')
    return found


def table_of_objects(
    path: Path, objects: Iterable[tuple[str, dict[str, Any]]], options: ReadOptions, keep_empty_rows: bool = False
) -> Table:
    objects = list(objects)
    names = list(dict.fromkeys(name for _, row in objects for name in row))
    limits.check(f"{path}: columns", len(names), limits.TABLE_COLUMNS, "Use Python, with a sparse matrix.")
    limits.check(f"{path}: cells", len(names) * len(objects), limits.TABLE_CELLS, "Fit on a sample.")
    columns = []
    for name in names:
        values = [row.get(name) for _, row in objects]
        text = [as_text(value).encode(errors="replace").decode() for value in values]
        columns.append(_typed(values, pa.array(text, pa.string())))
    return layout.tidy(path, names, columns, lambda row: objects[row][0], options, ["JSON"], keep_empty_rows)
