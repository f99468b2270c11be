"""Reads the stored batches of rows and votes in a project folder, and erases rows from them."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet

from dimly.archive import atomic_write
from dimly.arrays import Array
from dimly.checking.rows import has_ids
from dimly.files import Export, ReadOptions, Table, read_table
from dimly.files.exports.stored import is_stored_votes, read_stored_votes, serialise_votes
from dimly.files.writing import write_durably


def read_batch(path: Path) -> Table:
    """Read a stored batch as a table, keeping every row, even an empty one or one that looks like a total."""
    return read_table(path, ReadOptions(totals_row=False), keep_empty_rows=True)


def rows_with_ids(table: Table, id_columns: Iterable[Sequence[str]], ids: Collection[str]) -> Array:
    """Return a mask of the table's rows whose id is in `ids`.

    `id_columns` lists alternative sets of id columns, and the first set that the table has is used. If it has none, no
    row matches.
    """
    columns = next((names for names in id_columns if names and set(names) <= set(table.names)), None)
    return np.zeros(len(table), dtype=bool) if columns is None else has_ids(table, columns, ids)


def erase_rows(path: Path, id_columns: Iterable[Sequence[str]], ids: Collection[str]) -> None:
    """Rewrite a stored batch without the rows that have these ids."""
    is_kept = ~rows_with_ids(read_batch(path), id_columns, ids)
    with atomic_write(path) as temporary:
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(path).filter(is_kept), temporary)


def erase_votes(path: Path, ids: Collection[str], export: Export | None = None) -> None:
    """Rewrite a stored file of votes without the votes on these ids.

    A file in a labelling tool's format is rewritten only if its parsed `export` is given.
    """
    if export := export or (read_stored_votes(path) if is_stored_votes(path) else None):
        write_durably(path, serialise_votes(export, np.flatnonzero(~has_ids(export.items, export.key, ids))))
