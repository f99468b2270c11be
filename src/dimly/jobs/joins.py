"""Join the items of an export to the rows of DATA."""

import html
import re
from itertools import combinations, islice
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first_true
from dimly.checking.rows import normalise_cell
from dimly.errors import DimlyError, format_list, short_repr
from dimly.files.exports.export import Export
from dimly.files.table import Table
from dimly.jobs.dataset import Dataset
from dimly.labelling.questions import Questions, is_question_id

# Differing cells count as edits, and not as a wrong join, if their share is under this and none matches another row.
_MAX_EDITED_SHARE = 0.05

# The most subsets of the text columns to try when matching replies. Each takes a pass over the table.
_MAX_SUBSETS = 250


def rows_of_items(dataset: Dataset, export: Export) -> Any:
    """Return a series of row positions in DATA, indexed by the export's item ids.

    Raise DimlyError if an item matches no row, unless the job skips unmatched items.
    """
    items, rows = _join_keys(dataset, export)
    dataset.match_ids(items, pd.unique(rows), export.items, "items")
    positions = pd.Series(range(len(dataset.kept)), rows[dataset.kept], name="row")
    # A request that `dimly label` wrote stands for all the rows with its text.
    return pd.Series(export.ids, items).rename("item").to_frame().join(positions, how="inner").set_index("item")["row"]


def _join_keys(dataset: Dataset, export: Export) -> tuple[Array, Array]:
    """Return comparable ids for the export's items and for DATA's rows, including forgotten rows.

    The first of these keys that applies is used:

    1. The hashes of the texts, for replies to requests that `dimly label` wrote.
    2. DATA's columns with the same names as the export's key.
    3. The column of DATA that holds the items' content.
    4. DATA's id columns.
    5. The row positions.
    """
    table, positions = dataset.unfiltered, np.arange(len(dataset.unfiltered)).astype(str).astype(object)
    if export.traits.has_replies and all(map(is_question_id, export.ids)):
        return export.ids, _question_ids(dataset, export)
    column_by_name = {name.casefold(): name for name in table.names} | {name: name for name in table.names}
    same_named = [column_by_name.get(name) or column_by_name.get(name.casefold(), "") for name in export.key]
    if same_named and all(same_named) and dataset.ids in ([], same_named):
        key = same_named
    elif export.traits.is_keyed_by_content and (content_column := _find_content_column(table, export)):
        key = [content_column]
    elif export.key and len(dataset.ids) == len(export.key):
        key = dataset.ids
    elif export.key == ["row"]:
        return export.ids, positions
    elif export.key:
        raise DimlyError(
            f"{export.items.path} names its items in {format_list(export.key)}. Name the same in {table.path} with "
            "--id."
        )
    else:
        # pandas writes a matrix's column numbers as its first line.
        first_line = export.votes[export.votes["item"] == "0"]["label"].tolist()
        numbered = first_line == [str(j) for j in range(len(first_line))]
        if len(export.ids) != len(table):
            hint = "Remove its first line if that only numbers the columns, or give" if numbered else "Give"
            raise DimlyError(
                f"{export.items.path} has {len(export.ids):,} rows and no ids, but {table.path} has {len(table):,}. "
                f"{hint} both files an id column."
            )
        return export.ids, positions
    # A text column stays a feature even when the files are joined on it.
    for name in key:
        if name not in dataset.content_ids and table.kind(name) != "text":
            dataset.claim(name, "id")
    index = table.keys(key)
    repeated = pd.Series(index).duplicated().to_numpy() | pd.isna(index)
    if repeated.any():
        raise table.cell_error(
            first_true(repeated), key[-1], "is empty or repeated, so votes cannot join on it. Name the ids with --id."
        )
    dataset.ids = dataset.ids or list(key)
    if dataset.job.data:
        _check_shared_columns(dataset, export, pd.Index(index).get_indexer(export.ids))
    return export.ids, index


def _question_ids(dataset: Dataset, export: Export) -> Array:
    """Return each row's question id, for joining the replies to batch requests.

    The ids depend on which columns were sent, so sets of columns are tried until some id matches the export.
    """
    table = dataset.unfiltered
    text_columns = [
        name
        for name in table.names
        if dataset.job.columns.get(name, table.kind(name)) == "text" and name not in dataset.roles
    ]
    subsets = (names for size in range(2, len(text_columns)) for names in combinations(text_columns, size))
    for names in filter(None, [text_columns, *([name] for name in table.names), *islice(subsets, _MAX_SUBSETS)]):
        if (row_ids := Questions.of({name: table.text(name) for name in names}).row_ids).isin(export.ids).any():
            return np.asarray(row_ids, dtype=object)
    raise DimlyError(
        f"{export.items.path} has replies to texts that are not in {table.path}. Give the DATA, --text and --ignore "
        "that dimly label had."
    )


def _find_content_column(table: Table, export: Export) -> str | None:
    """Return the first column that contains more than half of the export's ids, or None."""
    return next((name for name in table.names if pd.Index(export.ids).isin(table.keys([name])).mean() > 0.5), None)


def _check_shared_columns(dataset: Dataset, export: Export, rows: Array) -> None:
    """Raise DimlyError if the export and DATA disagree in a column that both have, apart from a few edits.

    This catches a wrong join, since a tool's item numbers may equal DATA's ids by coincidence. `rows` has each item's
    row, or -1.
    """
    table, items = dataset.unfiltered, export.items
    for name in (
        name for name in items.names if name in table.names and name not in (*export.key, *dataset.job.ignore)
    ):
        data_cells, export_cells = _normalised_cells(table, name), _normalised_cells(items, name)
        differs = (rows >= 0) & (export_cells != "") & (data_cells[rows] != "") & (data_cells[rows] != export_cells)
        if not differs.any():
            continue
        unique_cells = pd.Series(data_cells).drop_duplicates(keep=False)
        if differs.mean() < _MAX_EDITED_SHARE and not unique_cells.isin(export_cells[differs]).any():
            items.notes.append(
                f"{differs.sum():,} cell(s) of {short_repr(name)} differ from those of {table.path}, whose values are "
                "used"
            )
            continue
        item = first_true(differs)
        raise DimlyError(
            f"{items.path} and {table.path} disagree on {short_repr(name)} for {differs.sum():,} item(s): item "
            f"{short_repr(export.ids[item])} has {short_repr(items.text(name)[item])} in one, and "
            f"{short_repr(table.text(name)[rows[item]])} in the other. Their ids may mean different things. Join on "
            f"another column with item= in a job file, leave DATA out, or pass --ignore {name} if the ids are right."
        )


def _normalised_cells(table: Table, name: str) -> Array:
    """Return a column's cells in a normal form, because tools escape text, wrap it and format numbers differently."""
    return np.array(
        [re.sub(r"\W+", "", normalise_cell(html.unescape(cell or ""))) for cell in table.text(name)], dtype=object
    )
