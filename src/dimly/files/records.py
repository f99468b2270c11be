"""Read JSON records: a list of objects, an object on each line, or WRENCH's mapping from ids to objects."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from dimly import limits
from dimly.errors import DimlyError, short_repr
from dimly.files import layout
from dimly.files.cells import as_text, floats_or_text
from dimly.files.options import ReadOptions
from dimly.files.table import Table


def json_objects(path: Path, data: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Parse UTF-8 JSON into a list of (position, object), where the position is text such as "line 3"."""
    lines = [(number, line) for number, line in enumerate(data.splitlines(), start=1) if line.strip()]
    if lines and (lines[0][1].lstrip().startswith(b"[") or len(lines) == 1 or lines[0][1].strip() == b"{"):
        document = _parse_json(path, data, 1)
        if (
            isinstance(document, dict)
            and document
            and all(isinstance(entry, dict) and "weak_labels" in entry for entry in document.values())
        ):
            return [(f"entry {short_repr(key)}", {"id": key} | entry) for key, entry in document.items()]
        objects = (
            [(f"entry {i + 1}", entry) for i, entry in enumerate(document)]
            if isinstance(document, list)
            else [(f"line {lines[0][0]}", document)]
        )
    else:
        objects = [(f"line {number}", _parse_json(path, line, number)) for number, line in lines]
    for place, value in objects:
        if not isinstance(value, dict):
            raise DimlyError(f'{path}, {place} is not an object. Write each row as {{"column": value, ...}}.')
    return objects


def _parse_json(path: Path, text: bytes, first_line: int) -> Any:
    """Parse JSON that starts on `first_line` of a file, or raise DimlyError with the invalid line."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise DimlyError(f"{path}, line {line} is not valid JSON. Give a list, or an object on each line.") from error


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested objects into one dictionary, with dotted names such as `tone.label`."""
    flat: dict[str, Any] = {}
    for name, value in record.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def to_arrow_column(values: list[Any]) -> Any:
    """Convert JSON values to an Arrow column: floats if they are numbers with a float among them, and else text."""
    return floats_or_text(
        values, pa.array([as_text(value).encode(errors="replace").decode() for value in values], pa.string())
    )


def table_of_objects(
    path: Path, objects: Iterable[tuple[str, dict[str, Any]]], options: ReadOptions, keep_empty_rows: bool = False
) -> Table:
    """Build a `Table` from (position, object) pairs, with a row for each object and a column for each key."""
    objects = list(objects)
    names = list(dict.fromkeys(name for _, row in objects for name in row))
    limits.check(f"{path}: columns", len(names), limits.TABLE_COLUMNS, "Use Python, with a sparse matrix.")
    limits.check(f"{path}: cells", len(names) * len(objects), limits.TABLE_CELLS, "Fit on a sample.")
    columns = [to_arrow_column([row.get(name) for _, row in objects]) for name in names]
    table = layout.build_table(path, names, columns, lambda row: objects[row][0], options, ["JSON"], keep_empty_rows)
    table.whole_numbers = frozenset(name for name in names if all(type(row.get(name)) is int for _, row in objects))
    return table
