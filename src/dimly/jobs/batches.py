"""Append to a job's table the batches of rows that `dimly update` has added."""

from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.checking.events import Superseded
from dimly.checking.history import History
from dimly.checking.rows import id_texts
from dimly.errors import DimlyError, format_list, warn
from dimly.files import ReadOptions, Table, read_table
from dimly.files.stacking import concat_tables
from dimly.jobs.job import Job
from dimly.jobs.repeats import find_repeats, row_hashes

# The folder in which a project keeps the rows that were added to its table.
BATCHES = "batches"
# Batches are written by dimly, so their last row is never a row of totals.
_BATCH_OPTIONS = ReadOptions(totals_row=False)


class Batches:
    """A job's batches. The attributes are empty until `append_to` has read them.

    Attributes
    ----------
    sizes : The number of rows that come from the main table, and from each batch.
    replaced : The batches that the main table has replaced entirely.
    superseded : Events for the single rows that it has replaced, which are still to be recorded.
    absent_columns : The columns of the main table that some batch lacks.
    """

    def __init__(self, job: Job, history: History) -> None:
        self._job, self._history = job, history
        self.sizes: list[int] = []
        self.replaced: list[str] = []
        self.superseded: list[Superseded] = []
        self.absent_columns: set[str] = set()

    def append_to(self, table: Table) -> Table:
        """Return the main table with the rows of every batch appended."""
        combined, self.sizes = table, [len(table)]
        for name in self._job.batches:
            batch = self._read(table, name)
            table.notes.append(f"with {len(batch):,} more row(s) from {batch.path}")
            combined = concat_tables(combined, batch)
            self.sizes.append(len(batch))
            if len(batch):
                self.absent_columns |= set(table.names) - set(batch.names)
        return combined

    def count_only(self, rows: Array) -> None:
        """Reduce `sizes` to the rows at these sorted positions of the combined table."""
        self.sizes = np.diff(np.searchsorted(rows, np.cumsum([0, *self.sizes]))).tolist()

    def _read(self, table: Table, name: str) -> Table:
        """Return the rows of a batch that the main table has not superseded.

        A table that contains at least half of a batch is taken to be a newer export. It replaces the whole batch, and
        the batch's other rows count as deleted.
        """
        batch, file_names = read_table(name, _BATCH_OPTIONS, keep_empty_rows=True), (table.path.name, Path(name).name)
        id_columns = list(self._job.id)
        batch_has_ids = bool(id_columns) and set(id_columns) <= set(batch.names)
        ids = pd.Index(id_texts(batch, id_columns) if batch_has_ids else [], dtype=object)
        is_in_table = ids.isin(id_texts(table, id_columns)) if batch_has_ids else self._find_rows_in_table(table, batch)
        if is_in_table.any() and is_in_table.mean() >= 0.5:
            self.replaced.append(name)
            if not is_in_table.all():
                listed_ids = f" ({format_list(ids[~is_in_table])})" if batch_has_ids else ""
                warn(
                    f"{table.path} now holds most rows of {name}, and takes its place. The {np.sum(~is_in_table):,} "
                    f"that it lacks{listed_ids} count as deleted. To keep them, add them again with dimly update."
                )
            return batch.take(np.zeros(0, dtype=int))
        if id_columns and len(batch) and not batch_has_ids:
            raise DimlyError(
                f"The rows of {name} were added without the column {format_list(id_columns)}. Append them to "
                f"{table.path}, each with an id. The table then takes the batch's place."
            )
        if not batch_has_ids:
            return batch
        self.superseded += [Superseded(*file_names, ids[is_in_table].tolist())] if is_in_table.any() else []
        earlier = [event.ids for event in self._history.of(Superseded) if (event.table, event.batch) == file_names]
        return batch.take(np.flatnonzero(~(is_in_table | ids.isin(chain(*earlier)))))

    def _find_rows_in_table(self, table: Table, batch: Table) -> Array:
        """Return a mask of the batch's rows that also occur in the table, judged by their content.

        The sources' columns are left out of the comparison, because labels may change.
        """
        both, names = concat_tables(table, batch), [name for name in table.names if name in batch.names]
        patterns = [name for spec in self._job.source for name in spec.columns_named(in_own_file=False)]
        names = [name for name in names if not any(fnmatchcase(name, pattern) for pattern in patterns)] or names
        kinds = {name: "number" if both.kind(name) == "number" else "text" for name in names}
        hashes = row_hashes(replace(both, notes=[]).features(kinds, settled=True))
        return np.asarray(find_repeats(hashes[: len(table)], hashes[len(table) :]) >= 0)
