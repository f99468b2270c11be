"""Reading CSV, TSV, Parquet, Excel and JSON Lines into a `Table`."""

import json
import os
import re
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from dimly import limits
from dimly.errors import DimlyError, shown, suggestion, warn
from dimly.files import delimited, layout
from dimly.files.cells import as_text
from dimly.files.options import ReadOptions
from dimly.files.records import json_objects, table_of_objects
from dimly.files.table import Table, is_image_type, is_vector_type
from dimly.files.workbooks import read_workbook

# Smaller files go through Python's own reader, which knows every record's line.
_ARROW_BYTES = 1 << 21
# A lone column's name that is unlike this may be a title, or its first text.
_NAME = re.compile(r"[\w.-]+( [\w.-]+){0,2}")
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


def read_table(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    *,
    keep_empty_rows: bool = False,
    all_text: bool = False,
) -> Table:
    """A file's `Table`. Its format is told by its first bytes and its ending.

    Parameters
    ----------
    path : A CSV, TSV, Parquet, Excel or JSON Lines file.
    options : `ReadOptions`, where the file is ambiguous.
    keep_empty_rows : Whether a row of empty cells counts.
    all_text : It saves a second pass where most columns of a large file are ids or labels.

    Examples
    --------
    >>> import dimly.files, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "rows.csv")).write_text("id;price\\n007;1,5\\n008;2,25\\n")
    ...     table = dimly.files.read_table(path, dimly.files.ReadOptions(decimal=","))
    >>> table.to_frame(text=["id"]).to_numpy().tolist()
    [['007', 1.5], ['008', 2.25]]
    """
    path, options = Path(path), options or ReadOptions()
    start = first_bytes(path)
    if is_parquet(path):
        return table_of_arrow(path, read_parquet(path), options, keep_empty_rows)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return read_workbook(path, options, keep_empty_rows)
    if start.startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise DimlyError(f"{path} is compressed. Unpack it first.")
    data, encoding = delimited.as_utf8(path, options.encoding)
    if is_json(path):
        return table_of_objects(path, json_objects(path, data), options, keep_empty_rows)
    return _delimited(path, data, encoding, options, keep_empty_rows, all_text)


def read_stream(stream: BinaryIO, options: ReadOptions) -> Table:
    """Read standard input, in memory alone. A first character `{` means JSON Lines, and any other delimited text."""
    path, raw = Path("standard input"), stream.read(limits.TABLE_BYTES + 1)
    limits.check(f"{path}: bytes", len(raw), limits.TABLE_BYTES, "Send the rows in parts.")
    data, encoding = delimited.as_utf8(path, options.encoding, raw)
    if re.match(rb"\s*(\[\s*)?\{", data):
        return table_of_objects(path, json_objects(path, data), options)
    return _delimited(path, data, encoding, options, keep_empty_rows=False, all_text=True, raw=raw)


def read_text(path: Path) -> str:
    """Return the text of a file that a person wrote, in any encoding that tables may have."""
    first_bytes(path)
    return delimited.as_utf8(path, None)[0].decode()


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
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson", ".manifest")


def _delimited(
    path: Path,
    data: bytes,
    encoding: str,
    options: ReadOptions,
    keep_empty_rows: bool,
    all_text: bool,
    raw: bytes | None = None,
) -> Table:
    """Parse delimited text. To name a line later, the file is read again, or else a stream's `raw` bytes."""
    separator = options.separator or delimited.find_separator(data)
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
    shape = "one column" if len(names) == 1 else f"separated by {_SEPARATOR_NAMES.get(separator, shown(separator))}"
    notes = [f"{encoding.removesuffix('-sig')} text, {shape}"]
    notes += [f"the header is on line {header}"] if header > 1 else []
    is_spaced = any(not cells for line, cells in sample[:-1] if line == header + 1)
    if len(names) == 1 and options.header is None and (is_spaced or not _NAME.fullmatch(names[0].strip())):
        warn(
            f"{path}: {shown(names[0])} is read as the column's name. If it is a row, pass --header 0; if it is a "
            "title, --header LINE."
        )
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
        columns, lines = layout.columns_of(body, names, path, notes, "line")
        return layout.tidy(path, names, columns, lambda row: f"line {lines[row]}", options, notes, keep_empty_rows)

    def locate(row: int) -> str:
        again = delimited.records(delimited.as_utf8(path, options.encoding, raw)[0], separator, path, strict=False)
        return f"line {next(islice((line for line, cells in again if line > header and cells), row, None))}"

    table = layout.tidy(path, names, columns, locate, options, notes, keep_empty_rows)
    if any(numeric):
        table.as_written = cache(lambda: read_table(path, options, keep_empty_rows=keep_empty_rows, all_text=True))
    return table


def is_parquet(path: Path) -> bool:
    return first_bytes(path).startswith(b"PAR1") or path.suffix.lower() == ".parquet"


def read_parquet(path: Path) -> Any:
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows, width = file.metadata.num_rows, file.metadata.num_columns
            limits.check(f"{path}: rows", rows, limits.TABLE_ROWS, "Fit on a sample.")
            limits.check(f"{path}: cells", rows * width, limits.TABLE_CELLS, "Fit on a sample.")
            return file.read()
    except (pa.ArrowException, OSError) as error:
        raise DimlyError(f"{path} is damaged, or is not a Parquet file ({error}). Export it again.") from error


def table_of_arrow(path: Path, table: Any, options: ReadOptions, keep_empty_rows: bool = False) -> Table:
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    columns = [_plain(table[name]) for name in names]
    found = layout.tidy(path, names, columns, lambda row: f"row {row + 1}", options, ["Parquet"], keep_empty_rows)
    return replace(found, class_names={name: own for name, own in _class_names(table).items() if name in found.columns})


def _class_names(table: Any) -> dict[str, list[str]]:
    """Those of Hugging Face's `ClassLabel` columns, and of its lists of them."""
    try:
        features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
        inner = {name: one[0] if isinstance(one, list) else one.get("feature", one) for name, one in features.items()}
        return {name: list(map(str, one["names"])) for name, one in inner.items() if one.get("_type") == "ClassLabel"}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _plain(column: Any) -> Any:
    """The column as text, numbers, Booleans, times, vectors or images, with null for NaN."""
    if pa.types.is_dictionary(column.type):
        column = pc.cast(column, column.type.value_type)
    if pa.types.is_duration(column.type):
        return pa.array(column.to_pandas().dt.total_seconds(), from_pandas=True)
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
