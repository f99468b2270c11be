"""Append the rows of one table to another."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import pyarrow as pa

from dimly.files.cells import as_text, parse_plain_numbers
from dimly.files.table import Table, is_image_type, is_vector_type

_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def concat_tables(table: Table, more: Table, renamed: Mapping[str, str] | None = None) -> Table:
    """Return `table` with the rows of `more` appended.

    The result has the columns of `table`, whose cells read as before. `renamed` maps a column's name to its name in
    `more`. A column that `more` lacks is empty in the new rows.
    """

    def column(name: str) -> Any:
        """Concatenate one column of both tables. Images, vectors and floats keep their type, and others become text."""
        upper, name_in_more = table.columns[name], (renamed or {}).get(name, name)
        if name_in_more not in more.columns:
            return _concatenate(upper, pa.nulls(len(more), upper.type))
        lower = more.columns[name_in_more]
        if is_image_type(upper.type) or is_image_type(lower.type):
            return _concatenate(_as_embedded_images(table, name), _as_embedded_images(more, name_in_more))
        if is_vector_type(upper.type) and not pa.types.is_string(lower.type):
            return _concatenate(upper, lower.cast(upper.type))
        # As text, floats would be parsed with the decimal mark of the other columns.
        if pa.types.is_floating(upper.type) and (floats := _as_floats(more, name_in_more, table)) is not None:
            return _concatenate(upper, floats.cast(upper.type))
        texts = [
            pa.array(part.text(part_name), pa.string()) for part, part_name in ((table, name), (more, name_in_more))
        ]
        return _concatenate(*texts)

    def locate(row: int) -> str:
        """Return a row's place in the file that it came from, for error messages."""
        return table.locate(row) if row < len(table) else f"and {more.path}, {more.locate(row - len(table))}"

    read_as_text = table.reread_as_text
    return replace(
        table,
        columns={name: column(name) for name in table.names},
        n_rows=len(table) + len(more),
        locate=locate,
        reread_as_text=read_as_text and cache(lambda: concat_tables(read_as_text(), more, renamed)),
    )


def _as_floats(table: Table, name: str, main_table: Table) -> Any:
    """Return a column as Arrow floats, or None if that would change a cell, as it would the id "007".

    Text may have the decimal mark of `main_table`, with which batches are written.
    """
    if pa.types.is_floating(table.columns[name].type):
        return table.columns[name]
    texts = [text and text.replace(main_table.decimal_mark or ".", ".") for text in table.text(name)]
    numbers = parse_plain_numbers(pa.array(texts, pa.string()))
    is_exact = numbers is not None and [as_text(number) or None for number in numbers.tolist()] == texts
    return pa.array(numbers, from_pandas=True) if is_exact else None


def _as_embedded_images(table: Table, name: str) -> Any:
    """Return a column of images or of their paths as `{bytes, path}` cells, so that the two forms can be mixed."""
    column = table.columns[name]
    if is_image_type(column.type):
        # Converting copies every image through Python, so it is only for other layouts of the struct.
        return column if column.type == _IMAGE else pa.array(column.to_pylist(), _IMAGE)
    return pa.array([{"path": path} if path else None for path in table.text(name)], _IMAGE)


def _concatenate(*columns: Any) -> Any:
    """Concatenate Arrow arrays, which may be chunked, into one array."""
    return pa.concat_arrays([chunk for column in columns for chunk in getattr(column, "chunks", [column])])
