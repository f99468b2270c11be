"""Joining an export's items to the rows of DATA."""

import html
import re
from itertools import combinations, islice
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.checking.rows import as_typed
from dimly.errors import DimlyError, listed, shown
from dimly.files.exports.export import Export
from dimly.files.table import Table
from dimly.jobs.dataset import Dataset
from dimly.labelling.questions import Questions, is_question_id

# Under this share of differing cells, and with none that is another row's, they are taken for edits.
_EDITED = 0.05

# Each set of columns that is tried takes a pass over the table.
_MOST_SUBSETS = 250


def rows_of_items(dataset: Dataset, export: Export) -> Any:
    """Return a series of the data's rows, indexed by the export's items. Items that match no row are refused."""
    items, rows = _items_and_rows(dataset, export)
    dataset.matched(items, pd.unique(rows), export.items, "items")
    positions = pd.Series(range(len(dataset.kept)), rows[dataset.kept], name="row")
    # A request that `dimly label` wrote stands for all the rows with its text.
    return pd.Series(export.ids, items).rename("item").to_frame().join(positions, how="inner").set_index("item")["row"]


def _items_and_rows(dataset: Dataset, export: Export) -> tuple[Array, Array]:
    """Return the export's items and the data's rows, forgotten ones included, as ids of one kind."""
    table, positions = dataset.unfiltered, np.arange(len(dataset.unfiltered)).astype(str).astype(object)
    if export.traits.has_replies and all(map(is_question_id, export.ids)):
        return export.ids, _question_ids(dataset, export)
    spelt = {name.casefold(): name for name in table.names} | {name: name for name in table.names}
    alike = [spelt.get(name) or spelt.get(name.casefold(), "") for name in export.key]
    if alike and all(alike) and dataset.ids in ([], alike):
        key = alike
    elif export.traits.is_keyed_by_content and (holder := _column_holding(table, export)):
        key = [holder]
    elif export.key and len(dataset.ids) == len(export.key):
        key = dataset.ids
    elif export.key == ["row"]:
        return export.ids, positions
    elif export.key:
        raise DimlyError(
            f"{export.items.path} names its items in {listed(export.key)}. Name the same in {table.path} with --id."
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
    # Text that two files join on is still the rows' content.
    for name in key:
        if name not in dataset.content and table.kind(name) != "text":
            dataset.claim(name, "id")
    index = table.keys(key)
    repeated = pd.Series(index).duplicated().to_numpy() | pd.isna(index)
    if repeated.any():
        raise table.refusal(
            first(repeated), key[-1], "is empty or repeated, so votes cannot join on it. Name the ids with --id."
        )
    dataset.ids = dataset.ids or list(key)
    if dataset.job.data:
        _check_shared_columns(dataset, export, pd.Index(index).get_indexer(export.ids))
    return export.ids, index


def _question_ids(dataset: Dataset, export: Export) -> Array:
    """Return the rows' ids under the columns that the requests were written from, which are found by trying."""
    table = dataset.unfiltered
    texts = [
        name
        for name in table.names
        if dataset.job.columns.get(name, table.kind(name)) == "text" and name not in dataset.roles
    ]
    subsets = (names for size in range(2, len(texts)) for names in combinations(texts, size))
    for names in filter(None, [texts, *([name] for name in table.names), *islice(subsets, _MOST_SUBSETS)]):
        if (found := Questions.of({name: table.text(name) for name in names}).row_ids).isin(export.ids).any():
            return np.asarray(found, dtype=object)
    raise DimlyError(
        f"{export.items.path} answers texts that {table.path} does not have. Give the DATA, --text and --ignore "
        "that dimly label had."
    )


def _column_holding(table: Table, export: Export) -> str | None:
    return next((name for name in table.names if pd.Index(export.ids).isin(table.keys([name])).mean() > 0.5), None)


def _check_shared_columns(dataset: Dataset, export: Export, rows: Array) -> None:
    """A tool's own numbers may meet DATA's ids by chance. Then the columns that both files have disagree."""
    table, items = dataset.unfiltered, export.items
    for name in (
        name for name in items.names if name in table.names and name not in (*export.key, *dataset.job.ignore)
    ):
        ours, theirs = _comparable(table, name), _comparable(items, name)
        differs = (rows >= 0) & (theirs != "") & (ours[rows] != "") & (ours[rows] != theirs)
        if not differs.any():
            continue
        only_once = pd.Series(ours).drop_duplicates(keep=False)
        if differs.mean() < _EDITED and not only_once.isin(theirs[differs]).any():
            items.notes.append(
                f"{differs.sum():,} cell(s) of {shown(name)} differ from those of {table.path}, which count"
            )
            continue
        item = first(differs)
        raise DimlyError(
            f"{items.path} and {table.path} disagree on {shown(name)} for {differs.sum():,} item(s): item "
            f"{shown(export.ids[item])} has {shown(items.text(name)[item])} in one, and "
            f"{shown(table.text(name)[rows[item]])} in the other. Their ids may mean different things. Join on another "
            f"column with item= in a job file, leave DATA out, or pass --ignore {name} if the ids are right."
        )


def _comparable(table: Table, name: str) -> Array:
    """Tools escape text, wrap it and write numbers in their own way."""
    return np.array(
        [re.sub(r"\W+", "", as_typed(html.unescape(cell or ""))) for cell in table.text(name)], dtype=object
    )
