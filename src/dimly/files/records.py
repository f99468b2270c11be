"""JSON records: a list, an object on each line, or WRENCH's object of them by id."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from dimly import limits
from dimly.errors import DimlyError, shown
from dimly.files import layout
from dimly.files.cells import as_text, typed
from dimly.files.options import ReadOptions
from dimly.files.table import Table


def json_objects(path: Path, data: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each record with its place."""
    lines = [(number, line) for number, line in enumerate(data.splitlines(), start=1) if line.strip()]
    if lines and (lines[0][1].lstrip().startswith(b"[") or len(lines) == 1 or lines[0][1].strip() == b"{"):
        whole = _parsed(path, data, 1)
        if (
            isinstance(whole, dict)
            and whole
            and all(isinstance(one, dict) and "weak_labels" in one for one in whole.values())
        ):
            return [(f"entry {shown(key)}", {"id": key} | one) for key, one in whole.items()]
        found = (
            [(f"entry {i + 1}", one) for i, one in enumerate(whole)]
            if isinstance(whole, list)
            else [(f"line {lines[0][0]}", whole)]
        )
    else:
        found = [(f"line {number}", _parsed(path, line, number)) for number, line in lines]
    for place, value in found:
        if not isinstance(value, dict):
            raise DimlyError(f'{path}, {place} is not an object. Write each row as {{"column": value, ...}}.')
    return found


def _parsed(path: Path, text: bytes, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise DimlyError(f"{path}, line {line} is not valid JSON. Give a list, or an object on each line.") from error


def flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested objects' values, under names such as `tone.label`."""
    flat: dict[str, Any] = {}
    for name, value in record.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def column_of(values: list[Any]) -> Any:
    return typed(values, pa.array([as_text(value).encode(errors="replace").decode() for value in values], pa.string()))


def table_of_objects(
    path: Path, objects: Iterable[tuple[str, dict[str, Any]]], options: ReadOptions, keep_empty_rows: bool = False
) -> Table:
    objects = list(objects)
    names = list(dict.fromkeys(name for _, row in objects for name in row))
    limits.check(f"{path}: columns", len(names), limits.TABLE_COLUMNS, "Use Python, with a sparse matrix.")
    limits.check(f"{path}: cells", len(names) * len(objects), limits.TABLE_CELLS, "Fit on a sample.")
    columns = [column_of([row.get(name) for _, row in objects]) for name in names]
    table = layout.tidy(path, names, columns, lambda row: objects[row][0], options, ["JSON"], keep_empty_rows)
    table.whole_numbers = frozenset(name for name in names if all(type(row.get(name)) is int for _, row in objects))
    return table
