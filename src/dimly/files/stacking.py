"""One table below another."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import pyarrow as pa

from dimly.files.table import Table, is_image_type, is_vector_type


def stacked(table: Table, more: Table, renamed: Mapping[str, str] | None = None) -> Table:
    """With the first one's columns, whose cells read as they did. `renamed` has their names in the second."""

    def column(name: str) -> Any:
        own, other = table.columns[name], (renamed or {}).get(name, name)
        if other not in more.columns:
            return _joined(own, pa.nulls(len(more), own.type))
        if (is_image_type(own.type) or is_vector_type(own.type)) and not pa.types.is_string(more.columns[other].type):
            return _joined(own, more.columns[other].cast(own.type))
        texts = [pa.array(one.text(its), pa.string()) for one, its in ((table, name), (more, other))]
        return _joined(*texts)

    def locate(row: int) -> str:
        return table.locate(row) if row < len(table) else f"and {more.path}, {more.locate(row - len(table))}"

    again = table.as_written
    return replace(
        table,
        columns={name: column(name) for name in table.names},
        n_rows=len(table) + len(more),
        locate=locate,
        as_written=again and cache(lambda: stacked(again(), more, renamed)),
    )


def _joined(*columns: Any) -> Any:
    return pa.concat_arrays([chunk for one in columns for chunk in getattr(one, "chunks", [one])])
