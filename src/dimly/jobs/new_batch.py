"""Turn a file of new rows into a batch, keeping only the rows that the job lacks and the columns that it uses."""

import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dimly.arrays import Array, first_true
from dimly.checking.rows import has_ids
from dimly.errors import DimlyError, format_list, shell_join, short_repr, warn
from dimly.files.cells import as_text
from dimly.files.exports.export import Export
from dimly.files.table import Table, is_image_type, is_vector_type
from dimly.jobs.dataset import Dataset
from dimly.jobs.inputs import Inputs
from dimly.jobs.joins import rows_of_items
from dimly.jobs.repeats import find_repeats, matching_copies, row_hashes

# The kinds of column that can be compared as text, because their formatting does not vary between files.
_COMPARABLE_KINDS = ("text", "category")


def unseen_rows(inputs: Inputs, table: Table) -> Table:
    """Return the rows of a new file that the job does not have yet, without forgotten rows.

    The file may be an export of all rows so far. Warn if rows that the job already has differ in the file, and raise
    DimlyError if no row is new.
    """
    dataset, existing = inputs.dataset, inputs.dataset.table
    _check_columns(inputs, table)
    # Parse before filtering, since the decimal mark and the date order are best detected on the whole file.
    X = table.features(inputs.kinds, settled=True)
    positions = _match_by_id(inputs, table) if dataset.ids else _match_by_content(inputs, table, X)
    is_new = positions < 0
    if dataset.ids:
        is_forgotten = has_ids(table, dataset.ids, inputs.checks.history.forgotten_ids)
        table.notes += [f"left out, since they are forgotten: {is_forgotten.sum():,} row(s)"] * bool(is_forgotten.any())
        is_new &= ~is_forgotten
    if not is_new.any():
        hint = "" if dataset.ids else f" If they only look like earlier rows, add them to {inputs.job.data} itself."
        raise DimlyError(f"{table.path} has no row that the job lacks. Nothing was added.{hint}")
    if np.any(positions >= 0):
        table.notes.append(f"left out, since the job has them already: {np.sum(positions >= 0):,} row(s)")
    compared = [name for name in _stored_columns(dataset, table) if inputs.kinds.get(name, "text") in _COMPARABLE_KINDS]
    if changed := [
        name for name in compared if np.any((positions >= 0) & (table.keys([name]) != existing.keys([name])[positions]))
    ]:
        folder, has_all_rows = inputs.folder, np.isin(np.arange(len(existing)), positions).all()
        fix = (
            f"run: dimly fit {shell_join(table.path)} --job {shell_join(folder / 'job.toml')} --out "
            f"{shell_join(folder)}"
        )
        fix = (
            fix
            if has_all_rows
            else f"put the corrected rows into {inputs.job.data}, and run: dimly update {shell_join(folder)}"
        )
        warn(
            f"Rows that the job has already differ in {format_list(changed)}, and stay as they were. To replace them, "
            f"{fix}"
        )
    return table.take(np.flatnonzero(is_new))


def _check_columns(inputs: Inputs, table: Table) -> None:
    """Raise DimlyError if a new file is a sheet or lacks an id or feature column, and report other differences."""
    dataset, names = inputs.dataset, inputs.dataset.table.names
    if {"answer", "key"} <= set(table.names) - set(names):
        raise DimlyError(
            f"{table.path} is a sheet of answers. Run: "
            + shell_join("dimly", "update", inputs.folder, "--answers", table.path)
        )
    if absent := [name for name in (*dataset.ids, *inputs.kinds) if name not in table.names]:
        raise DimlyError(
            f"{table.path} has no column {format_list(absent)}, which the earlier rows have. Add or rename it."
        )
    if extra := [name for name in table.names if name not in names]:
        table.notes.append(f"left out, since the earlier rows lack them: {format_list(extra)}")
    if lacking := [name for name in names if name not in (*table.names, *dataset.unused_columns)]:
        warn(f"{table.path} has no column {format_list(lacking)}, so its rows have missing values there.")


def _match_by_id(inputs: Inputs, table: Table) -> Array:
    """Return each new row's position in the job's table, matched by id, or -1 if it is not there.

    Raise DimlyError for an empty or repeated id. Also raise it if over a quarter of the matched rows have other
    content, which suggests that ids were reused.
    """
    ids, existing = inputs.dataset.ids, inputs.dataset.table
    keys = pd.Index(table.keys(ids), dtype=object)
    is_wrong = keys.isna() | (keys.duplicated() & (inputs.dataset.with_repeats is existing))
    if is_wrong.any():
        raise table.cell_error(first_true(is_wrong), ids[-1], "is an empty or repeated id. Give each row a unique id.")
    positions = pd.Index(existing.keys(ids), dtype=object).get_indexer(keys)
    for name in (name for name, kind in inputs.kinds.items() if kind in _COMPARABLE_KINDS):
        if (differs := (positions >= 0) & (table.text(name) != existing.text(name)[positions])).sum() > np.sum(
            positions >= 0
        ) / 4:
            problem = (
                f"is the id of an earlier row with another {short_repr(name)}. Give the new rows ids of their own."
            )
            raise table.cell_error(first_true(differs), ids[-1], problem)
    return np.asarray(positions)


def _match_by_content(inputs: Inputs, table: Table, X: Any) -> Array:
    """Return each new row's position in the job's table, matched by content, or -1 if it is not there.

    Rows are compared by their features, or by their votes if there are no features.
    """
    existing = inputs.dataset.table
    if inputs.kinds:
        old, new = row_hashes(inputs.X[: len(existing)]), row_hashes(X)
    else:
        names = _stored_columns(inputs.dataset, table)
        old, new = (row_hashes(pd.DataFrame({name: rows.keys([name]) for name in names})) for rows in (existing, table))
    if np.any((positions := find_repeats(old, new)) >= 0):
        return positions
    # Rows of a few categories recur by chance, but hardly with exactly the same counts as in an earlier file.
    ends = np.cumsum([0, *inputs.dataset.batches.sizes])
    for start, end in ((0, len(old)), *pairwise(ends)):
        if np.array_equal(np.sort(old[start:end]), np.sort(new)):
            return np.asarray(start + matching_copies(old[start:end], new))
    if np.all(matching_copies(new, old) >= 0):
        raise DimlyError(
            f"{table.path} may be an export of all rows so far, or hold only new rows that look like them. Without ids "
            f"that cannot be told. Replace {inputs.job.data} with it, or add its rows to that file, and run: "
            f"dimly update {shell_join(inputs.folder)}"
        )
    return positions


def _stored_columns(dataset: Dataset, table: Table) -> list[str]:
    """Return the columns of a new file that a batch keeps: those that the job has and uses."""
    return [name for name in dataset.table.names if name in table.names and name not in dataset.unused_columns]


def batch_content(inputs: Inputs, table: Table) -> Any:
    """Return new rows as the Arrow table that a project stores for a batch."""
    names = _stored_columns(inputs.dataset, table)
    return pa.table({name: _convert_column(inputs.dataset, inputs.kinds, table, name) for name in names})


def _has_decimals(table: Table, name: str) -> bool:
    """Return whether any cell of the column has a point or a comma between digits."""
    return any(re.search(r"\d[.,]\d", cell or "") for cell in set(table.text(name)))


def _convert_column(dataset: Dataset, kinds: dict[str, str], table: Table, name: str) -> Any:
    """Convert a new file's column to the main table's format, as an Arrow array.

    Numbers get the main table's decimal mark, and dates the ISO format. Images become absolute paths, or bytes if the
    main table embeds its images.
    """
    column_type, kind = dataset.table.column(name).type, kinds.get(name)
    is_plain = (
        kind is None and name not in dataset.ids and not is_image_type(column_type) and name not in table.class_names
    )
    if is_plain and dataset.table.kind(name) == table.kind(name) == "number" and _has_decimals(table, name):
        kind = "number"
    if kind == "image":
        cells = table.features({name: kind})[name]
        if is_image_type(column_type):
            contents = (
                cell and (cell["bytes"] if isinstance(cell, dict) else Path(cell).read_bytes()) for cell in cells
            )
            return pa.array([content and {"bytes": content} for content in contents], column_type)
        if not all(isinstance(cell, str | None) for cell in cells):
            raise DimlyError(f"{table.path} holds its images, where the earlier rows name files. Give their paths.")
        return pa.array([cell and str(Path(cell).resolve()) for cell in cells], pa.string())
    if kind == "vector" and is_vector_type(column_type):
        return pa.array(table.features({name: kind})[name].tolist(), column_type)
    if kind == "number":
        mark = dataset.table.conventions.get("decimal", ".")
        return pa.array(
            [as_text(number).replace(".", mark) or None for number in table.numbers(name).tolist()], pa.string()
        )
    if kind == "date":
        return pa.array([None if pd.isna(date) else date.isoformat() for date in table.dates(name)], pa.string())
    is_numbered = name in dataset.table.class_names
    return pa.array(
        table.text(name) if is_numbered or name not in table.class_names else table.labels(name), pa.string()
    )


def votes_by_id(dataset: Dataset, export: Export) -> Export:
    """Return a copy of an export that has only its votes and gold answers, keyed by the job's ids."""
    rows = rows_of_items(dataset, export)
    ids = pd.Series(dataset.table.keys(dataset.ids)[rows.to_numpy()], rows.index, name="id", dtype=object)
    votes = export.votes.join(ids, on="item", how="inner")
    votes["item"] = votes.pop("id")
    gold = {id: export.gold[item] for item, id in ids.items() if item in export.gold}
    items, traits = dataset.table.take(pd.unique(rows)), replace(export.traits, is_keyed_by_content=False)
    return Export(export.format, votes, items.keys(dataset.ids), items, dataset.ids, gold, traits)
