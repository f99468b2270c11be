"""Read CSV, TSV, Parquet, Excel and JSON Lines files into a `Table`."""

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
from dimly.errors import DimlyError, did_you_mean, short_repr, warn
from dimly.files import delimited, layout
from dimly.files.cells import as_text
from dimly.files.options import ReadOptions
from dimly.files.records import json_objects, table_of_objects
from dimly.files.table import Table, is_image_type, is_vector_type
from dimly.files.workbooks import read_workbook

# Larger files are parsed by Arrow. Smaller ones use Python's `csv`, which gives every record's line number.
_ARROW_BYTES = 1 << 21
# A plausible column name. In a file of one column, any other first line may be a title or the first row.
_COLUMN_NAME = re.compile(r"[\w.-]+( [\w.-]+){0,2}")
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


def read_table(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    *,
    keep_empty_rows: bool = False,
    all_text: bool = False,
) -> Table:
    r"""Read a file into a `Table`, detecting its format from its first bytes and its extension.

    Parameters
    ----------
    path : A CSV, TSV, Parquet, Excel or JSON Lines file.
    options : `ReadOptions`, for a file that is ambiguous.
    keep_empty_rows : Whether to keep rows whose cells are all empty.
    all_text : Whether to read all columns of a large file as text. This saves a second pass if most are ids or labels.

    Examples
    --------
    >>> import dimly.files, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "rows.csv")).write_text("id;price\n007;1,5\n008;2,25\n")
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
    return _read_delimited(path, data, encoding, options, keep_empty_rows, all_text)


def read_stream(stream: BinaryIO, options: ReadOptions) -> Table:
    """Read a table from standard input, without writing it to disk.

    Text that starts with `{` or `[{` is JSON, and any other is delimited text.
    """
    path, raw = Path("standard input"), stream.read(limits.TABLE_BYTES + 1)
    limits.check(f"{path}: bytes", len(raw), limits.TABLE_BYTES, "Send the rows in parts.")
    data, encoding = delimited.as_utf8(path, options.encoding, raw)
    if re.match(rb"\s*(\[\s*)?\{", data):
        return table_of_objects(path, json_objects(path, data), options)
    return _read_delimited(path, data, encoding, options, keep_empty_rows=False, all_text=True, raw=raw)


def read_text(path: Path) -> str:
    """Return the contents of a text file, detecting its encoding as for a table."""
    first_bytes(path)
    return delimited.as_utf8(path, None)[0].decode()


def first_bytes(path: Path) -> bytes:
    """Return a file's first eight bytes, or raise DimlyError if it is unreadable or too large."""
    try:
        limits.check(f"{path}: bytes", path.stat().st_size, limits.TABLE_BYTES, "Fit on a sample.")
        with path.open("rb") as file:
            return file.read(8)
    except OSError as error:
        siblings = [other.name for other in path.parent.glob("*")] if isinstance(error, FileNotFoundError) else []
        hint = did_you_mean(path.name, siblings) if siblings else ""
        raise DimlyError(
            f"Cannot read {path}: {error.strerror}. {hint if 'Did' in hint else 'Check the path.'}"
        ) from error


def is_json(path: Path) -> bool:
    """Return whether a file's extension is one for JSON or JSON Lines."""
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson", ".manifest")


def _read_delimited(
    path: Path,
    data: bytes,
    encoding: str,
    options: ReadOptions,
    keep_empty_rows: bool,
    all_text: bool,
    raw: bytes | None = None,
) -> Table:
    """Parse delimited text, given as UTF-8 `data`, into a table.

    The separator and the header are found first. A large, regular file is then parsed by Arrow, and any other by
    Python's `csv`. Arrow keeps no line numbers, so to locate a row the file is read again, or else a stream's `raw`
    bytes.
    """
    separator = options.separator or delimited.find_separator(data)
    options = replace(options, separator=separator)
    # Count all the lines now only if the first megabyte suggests that there may be too many.
    if len(data) > 2 * limits.TABLE_ROWS and data.count(b"\n", 0, 1 << 20) * 2 * len(data) > limits.TABLE_ROWS << 20:
        n_lines = int(sum(np.count_nonzero(part == 10) for part in np.array_split(np.frombuffer(data, np.uint8), 256)))
        limits.check(f"{path}: lines", n_lines, limits.TABLE_ROWS, "Fit on a sample.")
    sample = list(
        islice(
            delimited.parse_records(data, separator, path, strict=False),
            delimited.SAMPLE_RECORDS + (options.header or 0),
        )
    )
    if sample and sample[0][1][:1] and sample[0][1][0].startswith("sep="):
        sample = sample[1:]
    header, names = layout.find_header(sample, path, options)
    # Drop the empty names that trailing separators leave in the header.
    while (
        len(names) > 1
        and not names[-1].strip()
        and all(len(cells) < len(names) for line, cells in sample if line > header)
    ):
        names = names[:-1]
    shape = (
        "one column" if len(names) == 1 else f"separated by {_SEPARATOR_NAMES.get(separator, short_repr(separator))}"
    )
    notes = [f"{encoding.removesuffix('-sig')} text, {shape}"]
    notes += [f"the header is on line {header}"] if header > 1 else []
    has_blank_below_header = any(not cells for line, cells in sample[:-1] if line == header + 1)
    if (
        len(names) == 1
        and options.header is None
        and (has_blank_below_header or not _COLUMN_NAME.fullmatch(names[0].strip()))
    ):
        warn(
            f"{path}: {short_repr(names[0])} is read as the column's name. If it is a row, pass --header 0; if it is a "
            "title, --header LINE."
        )
    body = (record for record in delimited.parse_records(data, separator, path) if record[0] > header)
    start = next((line for line, _ in sample if line > header), header + 1)
    columns, numeric = None, [False] * len(names)
    # Arrow skips blank lines, which may be the empty rows of a single column.
    if len(data) > _ARROW_BYTES and not (keep_empty_rows and len(names) == 1):
        if separator == "," and options.decimal != "," and not all_text:
            guess = delimited.guess_numeric_columns(
                [cells for line, cells in sample if line > header and cells], len(names)
            )
            # Whole numbers stay text: they may be ids or labels, whose text would need a second pass.
            numeric = [
                number and any("." in cells[j] for line, cells in sample if line > header and cells)
                for j, number in enumerate(guess)
            ]
        columns = delimited.parse_with_arrow(data, separator, start, numeric)
        if columns is None and any(numeric):
            columns = delimited.parse_with_arrow(data, separator, start, numeric := [False] * len(names))
    if columns is None:
        columns, lines = layout.records_to_columns(body, names, path, notes, "line", keep_empty_rows)
        return layout.build_table(
            path, names, columns, lambda row: f"line {lines[row]}", options, notes, keep_empty_rows
        )

    def locate(row: int) -> str:
        """Return a row's line in the file, by parsing the file again."""
        records = delimited.parse_records(
            delimited.as_utf8(path, options.encoding, raw)[0], separator, path, strict=False
        )
        return f"line {next(islice((line for line, cells in records if line > header and cells), row, None))}"

    table = layout.build_table(path, names, columns, locate, options, notes, keep_empty_rows)
    if any(numeric):
        table.reread_as_text = cache(lambda: read_table(path, options, keep_empty_rows=keep_empty_rows, all_text=True))
    return table


def is_parquet(path: Path) -> bool:
    """Return whether a file is Parquet, by its first bytes or its extension."""
    return first_bytes(path).startswith(b"PAR1") or path.suffix.lower() == ".parquet"


def read_parquet(path: Path) -> Any:
    """Read a Parquet file into an Arrow table, or raise DimlyError if it is damaged or too large."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows, width = file.metadata.num_rows, file.metadata.num_columns
            limits.check(f"{path}: rows", rows, limits.TABLE_ROWS, "Fit on a sample.")
            limits.check(f"{path}: cells", rows * width, limits.TABLE_CELLS, "Fit on a sample.")
            return file.read()
    except (pa.ArrowException, OSError) as error:
        raise DimlyError(f"{path} is damaged, or is not a Parquet file ({error}). Export it again.") from error


def table_of_arrow(path: Path, table: Any, options: ReadOptions, keep_empty_rows: bool = False) -> Table:
    """Convert an Arrow table from a Parquet file to a `Table`, without pandas' unnamed index columns."""
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    columns = [_to_supported_type(table[name]) for name in names]
    result = layout.build_table(
        path, names, columns, lambda row: f"row {row + 1}", options, ["Parquet"], keep_empty_rows
    )
    return replace(
        result, class_names={name: labels for name, labels in _class_names(table).items() if name in result.columns}
    )


def _class_names(table: Any) -> dict[str, list[str]]:
    """Return the class names of each Hugging Face `ClassLabel` column, or column of lists of them."""
    try:
        features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            name: feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            for name, feature in features.items()
        }
        return {
            name: list(map(str, feature["names"]))
            for name, feature in inner.items()
            if feature.get("_type") == "ClassLabel"
        }
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _to_supported_type(column: Any) -> Any:
    """Convert an Arrow column to text, numbers, Booleans, times, vectors or images, with null for NaN."""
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
    supported_types = (
        pa.types.is_string,
        pa.types.is_integer,
        pa.types.is_boolean,
        pa.types.is_timestamp,
        pa.types.is_date,
        pa.types.is_decimal,
    )
    return (
        column
        if any(test(column.type) for test in supported_types)
        else pa.array(map(as_text, column.to_pylist()), pa.string())
    )
