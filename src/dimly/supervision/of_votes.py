"""The constructor for votes, from a wide or a long table."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed, shown, suggestion
from dimly.supervision.classes import Vocabulary, masks_of
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import SORTED_ITEMS, id_index, pandas_index
from dimly.supervision.kinds import Votes
from dimly.supervision.of_rows import Classes
from dimly.supervision.options import finish, place


def votes(
    table: Any,
    *,
    item: Any = None,
    annotator: Any = None,
    label: Any = None,
    index: Any = None,
    missing: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Answers from annotators or rules, whose reliability is learnt. A vote may be a set, such as `"a|b"`.

    The table has a row for each row of X and a column for each annotator. Naming the columns `item`,
    `annotator` and `label` selects the long form, with a line for each vote; `index` then lists the
    items in the order of X's rows (by default, the sorted items). `missing` marks an abstention.

    >>> votes({"a": ["cat", "dog", None], "b": ["cat", "cat|dog", None]})
    Supervision(3 rows; votes: 2 rows)
    """
    vocabulary = Vocabulary(place("votes", name), classes, missing)
    try:
        plain = isinstance(table, list | tuple | dict)
        frame = pd.DataFrame(table, dtype=object) if plain else pd.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise DimlyError(f"{vocabulary.where}: give a table with a column for each annotator ({error}).") from error
    if item is None and annotator is None and label is None:
        if index is not None:
            raise DimlyError(f"{vocabulary.where}: index= belongs to the long form. Name item=, annotator= and label=.")
        n_rows, row_index, names = len(frame), pandas_index(table), list(frame.columns)
        if len(set(names)) < len(names):
            raise DimlyError(f"{vocabulary.where}: two columns have one name. Give each annotator one column.")
        if any(str(column).lower() in ("task", "item", "worker", "annotator") for column in names):
            raise DimlyError(
                f"{vocabulary.where}: the columns {listed(names)} look like the long form, but each would be read as "
                "an annotator. Name item=, annotator= and label=, or make the items the table's index."
            )
        cells = frame.to_numpy(dtype=None if frame.dtypes.nunique() == 1 else object)
        rows, voters = np.nonzero(pd.notna(cells))
        values = pd.Series(cells[rows, voters], dtype=object if cells.dtype == object else None)
    else:
        rows, voters, names, items = _long_form(frame, item, annotator, label, index, vocabulary.where)
        n_rows, values = len(items), frame[label]
        row_index = items.rename(SORTED_ITEMS) if index is None else pandas_index(index)
    codes, answers = vocabulary.read(values, sets=True, rows=rows)
    own = vocabulary.classes(member for answer in answers for member in answer)
    vocabulary.warn_of_marker(own)
    cast = codes >= 0
    voted, statement = np.unique(rows[cast], return_inverse=True)
    width = max(len(answers), 1)
    kinds, ballot = np.unique(voters[cast] * width + codes[cast], return_inverse=True)
    source = Votes(
        kind="votes",
        name=name,
        classes=own,
        rows=voted,
        ballots=sparse.csr_array((np.ones(len(ballot)), (statement, ballot)), shape=(len(voted), len(kinds))),
        ballot_annotator=kinds // width,
        ballot_mask=masks_of(answers, own)[kinds % width],
        annotators=tuple(one if isinstance(one, str | int) else str(one) for one in names),
    )
    return finish(source, n_rows, row_index, weight, loss)


def _long_form(
    frame: Any, item: Any, annotator: Any, label: Any, index: Any, where: str
) -> tuple[Array, Array, list[Any], Any]:
    """Each vote's row and annotator, the annotators' names, and the items in row order."""
    for keyword, column in (("item", item), ("annotator", annotator), ("label", label)):
        if column is None:
            raise DimlyError(f"{where}: the long form needs item=, annotator= and label=. Name {keyword}= too.")
        if column not in frame.columns:
            raise DimlyError(f"{where}: there is no column {shown(column)}. {suggestion(column, frame.columns)}")
        if keyword != "label" and frame[column].isna().any():
            line = frame.index[first(frame[column].isna().to_numpy())]
            raise DimlyError(f"{where}: vote {shown(line)} has no {keyword}. Fill it in, or remove that vote.")
    items = id_index(pd.factorize(frame[item], sort=True)[1] if index is None else index)
    if not items.is_unique:
        raise DimlyError(f"{where}: index lists {shown(items[first(items.duplicated())])} twice. List each item once.")
    rows = items.get_indexer(frame[item])
    if (rows < 0).any():
        raise DimlyError(
            f"{where}: item {shown(frame[item].iloc[first(rows < 0)])} has votes but is not in index "
            f"({(rows < 0).sum():,} such votes). Add its row, or remove its votes."
        )
    voters, names = pd.factorize(frame[annotator], sort=True)
    return rows, voters, names.tolist(), items
