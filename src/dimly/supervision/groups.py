"""Represent groups of rows as a sparse membership matrix, and build it from the user's input."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, short_repr
from dimly.supervision.inputs import as_column, as_float_array, id_index, pandas_index


class Groups:
    """Groups of rows, which may overlap, and whose rows may stand for many people.

    Parameters
    ----------
    membership : A groups-by-rows matrix. A 250 means that the row stands for 250 people of that group.
    ids : An id for each group.

    Examples
    --------
    >>> import dimly
    >>> dimly.Groups([[1, 1, 0], [0, 1, 250]], ["north", "south"]).sizes
    array([  2., 251.])
    """

    def __init__(self, membership: Any, ids: Iterable[Any]) -> None:
        try:
            self.membership = sparse.csr_array(membership, dtype=float, copy=True)
        except (TypeError, ValueError) as error:
            raise DimlyError("Groups: membership must be a groups-by-rows matrix of numbers.") from error
        self.ids = id_index(ids)
        if self.membership.ndim != 2 or self.membership.shape[0] != len(self.ids):
            raise DimlyError(
                f"Groups: membership has shape {self.membership.shape}, but there are {len(self.ids)} ids. "
                "Give the matrix a row for each group and a column for each row of X."
            )
        if not self.ids.is_unique:
            repeated = self.ids[first_true(self.ids.duplicated())]
            raise DimlyError(f"Groups: the id {short_repr(repeated)} appears twice. Give each group its own id.")
        self.membership.sum_duplicates()
        self.membership.eliminate_zeros()
        wrong = ~(np.isfinite(self.membership.data) & (self.membership.data > 0))
        if wrong.any():
            group = self.ids[np.searchsorted(self.membership.indptr, first_true(wrong), side="right") - 1]
            raise DimlyError(
                f"Groups: group {short_repr(group)} has a negative or non-finite membership. Use 0 or more."
            )

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Groups({len(self):,} groups of {self.n_rows:,} rows)"

    @property
    def n_rows(self) -> int:
        """The number of rows of X, including those that are in no group."""
        return int(self.membership.shape[1])

    @property
    def sizes(self) -> Array:
        """The number of people in each group, which is the sum of its membership weights."""
        return np.asarray(self.membership.sum(axis=1))

    @property
    def row_counts(self) -> Array:
        """The number of rows in each group, regardless of their membership weights."""
        return np.asarray(np.diff(self.membership.indptr))

    def select(self, positions: Array) -> "Groups":
        """Return the groups at `positions`."""
        return Groups(self.membership[positions], self.ids[positions])

    def select_by_id(self, ids: Any, where: str) -> "Groups":
        """Return the groups with the given ids, in that order. Raise DimlyError if any is unknown or has no rows."""
        positions = self.ids.get_indexer(ids)
        empty = np.append(self.row_counts, 0)[positions] == 0
        if empty.any():
            more = f" (nor do {empty.sum() - 1:,} other groups)" if empty.sum() > 1 else ""
            example = f" The rows' ids look like {short_repr(self.ids[0])}." if len(self) else ""
            raise DimlyError(
                f"{where}: group {short_repr(ids[first_true(empty)])} has no rows{more}. "
                f"Remove it from the table, or correct its id.{example}"
            )
        return self.select(positions)


def as_groups(groups: Any, where: str) -> tuple[Groups, Any]:
    """Build `Groups` from a group id for each row, and return them with the input's pandas index, if any.

    The groups are in order of first appearance. Several columns form a compound id. A row with a missing id is in no
    group. A `Groups` object is returned as it is.
    """
    if isinstance(groups, Groups):
        return groups, None
    index = pandas_index(groups)
    if isinstance(groups, pd.DataFrame) and groups.shape[1] > 1:
        keys = pd.Series(list(groups.itertuples(index=False, name=None)), dtype=object)
        groups = keys.mask(groups.isna().any(axis=1).to_numpy())
    column = as_column(groups, f"{where}: groups")
    try:
        codes, ids = pd.factorize(column.mask(column.isin([""])))
    except TypeError as error:
        raise DimlyError(f"{where}: give one group id for each row, or dimly.Groups if they overlap.") from error
    if ids.dtype.kind == "f" and np.all(ids == np.round(ids)):
        # Missing values turn a column of integer ids into floats.
        ids = ids.astype(int)
    rows = np.flatnonzero(codes >= 0)
    return Groups(sparse.coo_array((np.ones(len(rows)), (codes[rows], rows)), (len(ids), len(codes))), ids), index


def from_margins(composition: Any) -> tuple[Any, Groups]:
    """Return `(X, groups)` from a table of head counts by district and kind, for data with no individual rows.

    X has a row for each cell, in row-major order. Its features are the kind, and the district's share of each kind.
    Each row stands for its cell's people in `groups`.

    Parameters
    ----------
    composition : A row for each district, and a column for each kind of people.

    Examples
    --------
    >>> import dimly
    >>> dimly.from_margins({"renters": {"north": 800, "south": 300}, "owners": {"north": 200, "south": 700}})[1]
    Groups(2 groups of 4 rows)
    """
    table = pd.DataFrame(composition)
    people = as_float_array(table, "from_margins")
    wrong = ~(people >= 0)
    if wrong.any():
        district, kind = np.argwhere(wrong)[0]
        raise DimlyError(
            f"from_margins: district {short_repr(table.index[district])} has {people[district, kind]:g} people "
            f"of kind {short_repr(table.columns[kind])}. Give every cell a number, 0 or more."
        )
    n_districts, n_kinds = people.shape
    kinds = [str(kind) for kind in table.columns]
    shares = people / np.maximum(people.sum(axis=1, keepdims=True), 1e-300)
    X = pd.DataFrame(np.repeat(shares, n_kinds, axis=0), columns=[f"share_{kind}" for kind in kinds])
    X.insert(0, "kind", pd.Categorical(kinds * n_districts, categories=kinds))
    cells = (people.ravel(), np.arange(people.size), np.arange(n_districts + 1) * n_kinds)
    return X, Groups(sparse.csr_array(cells, shape=(n_districts, people.size)), table.index)
