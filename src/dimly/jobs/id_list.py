"""A list of ids, as people write one: a line for each with or without a header, or a table that has the id columns."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dimly.errors import DimlyError, listed
from dimly.files import ReadOptions, read_table
from dimly.files.cells import as_text
from dimly.files.writing import from_inert


def read_ids(given: Any, id_columns: Sequence[str]) -> list[str]:
    """Return the distinct ids in a file, a data frame or a list, as `id_texts` writes them."""
    if isinstance(given, str | os.PathLike):
        lines = _lines_of(Path(given), id_columns)
    else:
        if isinstance(given, pd.DataFrame):
            if not set(id_columns) <= set(given.columns):
                raise DimlyError(f"The rows to forget have no column {listed(id_columns)}. Add it, or list the ids.")
            given = given[list(id_columns)].itertuples(index=False)
        given = given if isinstance(given, Iterable) else [given]
        lines = [[as_text(cell) for cell in (ids if isinstance(ids, tuple | list) else [ids])] for ids in given]
    if any(len(line) != len(id_columns) or not all(line) for line in lines):
        raise DimlyError(f"Each row to forget needs a value for {listed(id_columns)}. Complete the list.")
    if not lines:
        raise DimlyError("The list of rows to forget is empty. Give one id on each line.")
    return list(dict.fromkeys(map("\n".join, lines)))


def _lines_of(path: Path, id_columns: Sequence[str]) -> list[list[str]]:
    table = read_table(path, ReadOptions(header=0, totals_row=False), all_text=True).spelt_as(id_columns)
    columns = {name: [from_inert(cell or "") for cell in table.keys([name])] for name in table.names}
    wanted = [name.casefold() for name in id_columns]
    by_first_cell = {cells[0].casefold(): cells[1:] for cells in columns.values()}
    if set(id_columns) <= columns.keys():
        found = [columns[name] for name in id_columns]
    elif set(wanted) <= by_first_cell.keys():
        found = [by_first_cell[name] for name in wanted]
    elif len(columns) == len(id_columns):
        found = list(columns.values())
    else:
        raise DimlyError(
            f"{path} has no column {listed(id_columns)}. Give it that header, or only one id on each line."
        )
    return [list(line) for line in zip(*found, strict=True)]
