"""Read a list of row ids: one per line, with or without a header, or a table that has the id columns."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dimly.errors import DimlyError, format_list
from dimly.files import ReadOptions, read_table
from dimly.files.cells import as_text
from dimly.files.writing import unescape_formula


def read_ids(rows: Any, id_columns: Sequence[str]) -> list[str]:
    """Return the distinct ids in a file, a data frame or a list.

    Each id is formatted as by `id_texts`, with one line for each id column.
    """
    if isinstance(rows, str | os.PathLike):
        lines = _read_id_file(Path(rows), id_columns)
    else:
        if isinstance(rows, pd.DataFrame):
            if not set(id_columns) <= set(rows.columns):
                raise DimlyError(
                    f"The rows to forget have no column {format_list(id_columns)}. Add it, or list the ids."
                )
            rows = rows[list(id_columns)].itertuples(index=False)
        rows = rows if isinstance(rows, Iterable) else [rows]
        lines = [[as_text(cell) for cell in (ids if isinstance(ids, tuple | list) else [ids])] for ids in rows]
    if any(len(line) != len(id_columns) or not all(line) for line in lines):
        raise DimlyError(f"Each row to forget needs a value for {format_list(id_columns)}. Complete the list.")
    if not lines:
        raise DimlyError("The list of rows to forget is empty. Give one id on each line.")
    return list(dict.fromkeys(map("\n".join, lines)))


def _read_id_file(path: Path, id_columns: Sequence[str]) -> list[list[str]]:
    """Return the id values on each line of a file.

    The id columns are found by their names, else by a header in the first line, else by position.
    """
    table = read_table(path, ReadOptions(header=0, totals_row=False), all_text=True).with_case_of(id_columns)
    columns = {name: [unescape_formula(cell or "") for cell in table.keys([name])] for name in table.names}
    wanted = [name.casefold() for name in id_columns]
    by_first_cell = {cells[0].casefold(): cells[1:] for cells in columns.values()}
    if set(id_columns) <= columns.keys():
        id_values = [columns[name] for name in id_columns]
    elif set(wanted) <= by_first_cell.keys():
        id_values = [by_first_cell[name] for name in wanted]
    elif len(columns) == len(id_columns):
        id_values = list(columns.values())
    else:
        raise DimlyError(
            f"{path} has no column {format_list(id_columns)}. Give it that header, or only one id on each line."
        )
    return [list(line) for line in zip(*id_values, strict=True)]
