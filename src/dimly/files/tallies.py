"""Read counts or shares of classes by group, in wide or long form, with totals, subtotals and suppressed cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, format_list, short_repr
from dimly.files.layout import TOTAL
from dimly.files.table import QUESTION_NAMES, Table, several_values_error

# Names of a column of totals.
_TOTAL_NAME = re.compile(r"(.*[ ._-])?totals?([ ._-].*)?|n|size|count|people|population|sum", re.IGNORECASE)
# Names of numeric columns that are not tallies. `column_1` is an unnamed first column, probably of row numbers.
_NON_TALLY_NAMES = ("year", "month", "week", "day", "column_1")
# Names of the column of classes in the long form, in order of preference.
_CLASS_NAMES = ("candidate", "class", "label", "choice", "party", "category", "outcome", "kind")
# Entries in election returns that count voters or ballots, and are not candidates.
_TURNOUT = re.compile(
    r"(total )?(registered voters|ballots cast|straight (party|ticket))( - \w+| blank)?", re.IGNORECASE
)
# Names of the column of tallies in the long form, in order of preference.
_VALUE_NAMES = ("votes", "count", "share", "people", "n", "value")


@dataclass
class Tallies:
    """Counts or shares of each class in each group. `read_tallies` returns them, and has an example.

    Attributes
    ----------
    values : A data frame of the tallies, groups by classes. A suppressed cell, such as `<5`, is NaN.
    below : The upper bounds of the suppressed cells, in the same shape.
    total : Each group's total, or None if the file gives none.
    rows : The position of each group's first row in `table`.
    absent : In the long form, a mask of the cells of `values` that had no row in the file.
    """

    values: Any
    below: Any
    total: Any
    table: Table
    rows: Array
    absent: Any = None


def read_tallies(
    table: Table,
    key: Sequence[str],
    *,
    columns: Sequence[str] | None = None,
    total: str | None = None,
    class_column: str | None = None,
    value_column: str | None = None,
    reserved: Sequence[str] = (),
) -> Tallies:
    r"""Read the counts or shares of each class in each group from a table, and return them as `Tallies`.

    In the wide form there is a row for each group, and each numeric column except the total is a class. In the long
    form there is a row for each group and class, and rows that differ in further columns, such as the mode of voting,
    are added up.

    Parameters
    ----------
    table : A `Table` from `read_table`.
    key : The columns that identify a group.
    columns, total : In the wide form, the columns of the classes and of their total. By default they are detected.
    class_column, value_column : In the long form, the columns of the class and its tally. By default they are detected.
    reserved : Columns that must not be read as classes.

    Examples
    --------
    >>> import dimly.files, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "rows.csv")).write_text("ward,yes,no\nnorth,6,4\nsouth,3,9\n")
    ...     tallies = dimly.files.read_tallies(dimly.files.read_table(path), ["ward"])
    >>> tallies.values["yes"].tolist()
    [6.0, 3.0]
    """
    table, reserved = _clean_election_returns(table, key, class_column), (*reserved, *table.options.where)
    ids = table.keys(key)
    is_subtotal = _is_total(table, key)
    if (pd.isna(ids) & ~is_subtotal).any():
        row = first_true(pd.isna(ids) & ~is_subtotal)
        name = next(name for name in key if not table.column(name)[row].is_valid)
        raise table.cell_error(row, name, "names no group. Fill it in, or remove the row.")
    if is_subtotal.any():
        table.notes.append(
            f"left out as subtotals: {is_subtotal.sum():,} row(s), the first on {table.locate(first_true(is_subtotal))}"
        )
        table, ids = table.take(np.flatnonzero(~is_subtotal)), ids[~is_subtotal]
    # Groups that repeat mean the long form, if a column of classes can be found.
    others = [name for name in table.names if name not in (*key, *reserved)]
    numeric = [name for name in others if _holds_tallies(table, name) and name.lower() not in _NON_TALLY_NAMES]
    repeated = pd.Series(ids).duplicated().to_numpy()
    named_class_column = next((name for choice in _CLASS_NAMES for name in others if name.lower() == choice), None)
    non_numeric = [name for name in others if name not in numeric]
    if repeated.any() and columns is None:
        class_column = class_column or named_class_column or (non_numeric[0] if len(non_numeric) == 1 else None)
    if class_column is not None:
        return _read_long_form(table, ids, class_column, value_column, numeric, non_numeric)
    if repeated.any():
        raise table.cell_error(
            first_true(repeated), key[-1], "is a group that appears twice. Keep one row, or set class_column=."
        )
    if not (columns or numeric):
        raise DimlyError(f"{table.path} has no numeric column beside {format_list(key)}. Give it one for each class.")
    # The wide form: each numeric column is a class, or the total.
    cells = {
        name: _parse_tallies(table, name)
        for name in dict.fromkeys([*(columns or numeric), *([total] if total else [])])
    }
    index = pd.Index(ids, name="group", dtype=object)
    values, below = (pd.DataFrame({name: pair[side] for name, pair in cells.items()}, index) for side in (0, 1))
    total = total or (None if columns else _find_total_column(values, table))
    classes = [name for name in values.columns if name != total]
    unused = [name for name in others if name not in cells]
    table.notes.append(
        f"classes in {format_list(classes)}"
        + (f"; their total in {short_repr(total)}" if total else "")
        + (f"; not used: {format_list(unused)}" if unused else "")
    )
    return Tallies(values[classes], below[classes], values[total] if total else None, table, np.arange(len(table)))


def _clean_election_returns(table: Table, key: Sequence[str], class_column: str | None) -> Table:
    """Drop the turnout rows from election returns in the long form.

    A table with several races raises DimlyError, since their votes would be added up. A table with one row for each
    group is unchanged.
    """
    names = [name for name in table.names if name not in key]
    race_columns = [name for name in names if name.lower() in QUESTION_NAMES and name != class_column]
    if not pd.Series(table.keys(key)).dropna().duplicated().any():
        return table
    is_turnout = np.zeros(len(table), dtype=bool)
    for name in race_columns + [name for name in names if name.lower() in _CLASS_NAMES[:1]]:
        is_turnout |= pd.Series(table.text(name), dtype="str").str.fullmatch(_TURNOUT, na=False).to_numpy(dtype=bool)
    if is_turnout.any() and not is_turnout.all():
        table.notes.append(
            f"left out as turnout: {is_turnout.sum():,} row(s), the first on {table.locate(first_true(is_turnout))}"
        )
        table = table.take(np.flatnonzero(~is_turnout))
    has_classes = class_column is not None or any(name.lower() in _CLASS_NAMES for name in names)
    for name in race_columns * has_classes:
        if pd.Series(table.keys([name])).nunique() > 1:
            raise several_values_error(table, name)
    return table


def _is_total(table: Table, names: Sequence[str]) -> Array:
    """Return a mask of the rows that have a word such as "Total" in any of the named columns."""
    is_total = np.zeros(len(table), dtype=bool)
    for name in names:
        codes, distinct = pd.factorize(table.text(name))
        is_total |= np.array([*(bool(TOTAL.fullmatch(value)) for value in distinct), False])[codes]
    return is_total


def _suppressed_bounds(table: Table, name: str) -> Array:
    """Return the upper bound of each suppressed cell in a column, and NaN for the other cells.

    The bound of `<5` or `≤4` is 4. That of `*` or "suppressed" is infinite.
    """
    text = pd.Series(table.text(name), dtype=object).fillna("")
    parts = text.str.extract(r"^(<=|≤|<)\s*(\d+)$")
    bounds = parts[1].astype(float) - (parts[0] == "<")
    return np.asarray(bounds.mask(text.str.fullmatch(r"(?i)\*+|suppressed"), np.inf), dtype=float)


def _holds_tallies(table: Table, name: str) -> bool:
    """Return whether a column is not empty, and holds numbers apart from its suppressed cells."""
    unsuppressed = np.flatnonzero(np.isnan(_suppressed_bounds(table, name)))
    empty = table.column(name).null_count == len(table)
    return not empty and (not len(unsuppressed) or table.take(unsuppressed).kind(name) == "number")


def _parse_tallies(table: Table, name: str) -> tuple[Array, Array]:
    """Return a column's tallies, with NaN where suppressed, and the finite upper bounds, with NaN elsewhere."""
    bounds = _suppressed_bounds(table, name)
    return table.numbers(name, skip=~np.isnan(bounds)), np.where(np.isinf(bounds), np.nan, bounds)


def _find_total_column(values: Any, table: Table) -> str | None:
    """Return the name of the column that holds each group's total, or None if there is none.

    Such a column is named like a total, is the sum of the others, or holds counts while the others are shares. Several
    candidates raise DimlyError.
    """
    if values.shape[1] < 2:
        return None
    candidates = []
    for name in values.columns:
        rest = values.drop(columns=name)
        is_complete = rest.notna().all(axis=1) & values[name].notna()
        column = values[name][is_complete]
        summed = rest[is_complete].sum(axis=1)
        is_comparable = rest.shape[1] > 1 and is_complete.any()
        beside_shares = (
            is_comparable and column.max() > 1.5 and any(np.allclose(summed, whole, rtol=0.02) for whole in (1, 100))
        )
        is_sum = is_comparable and np.allclose(column, summed, rtol=1e-3, atol=1e-9)
        if _TOTAL_NAME.fullmatch(name) or ((is_sum or beside_shares) and (is_complete.sum() > 2 or rest.shape[1] > 2)):
            candidates.append(name)
    best = [name for name in candidates if _TOTAL_NAME.fullmatch(name)] or candidates
    if len(best) > 1:
        raise DimlyError(
            f"{table.path}: any of {format_list(best)} may be the total. Set total= and columns= in a job file."
        )
    return str(best[0]) if best else None


def _read_long_form(
    table: Table, ids: Array, class_column: str, value_column: str | None, numeric: list[str], non_numeric: list[str]
) -> Tallies:
    """Pivot a table with a row for each group and class into `Tallies`.

    `ids` has each row's group. Rows of the same group and class are added up, unless one of them is already their
    total. If any of them is suppressed or empty, the sum is NaN, with an upper bound where each of them has one.
    """
    numeric = [name for name in numeric if name != class_column]
    value_column = value_column or next(
        (name for choice in _VALUE_NAMES for name in numeric if name.lower() == choice), None
    )
    if value_column is None and len(numeric) != 1:
        raise DimlyError(
            f"{table.path}: which of {format_list(numeric)} holds the tallies? Set value_column= in a job file."
        )
    value_column = value_column or numeric[0]
    value, below = _parse_tallies(table, value_column)
    classes = table.keys([class_column])
    details = [name for name in non_numeric if name != class_column]
    if pd.isna(classes).any():
        raise table.cell_error(
            first_true(pd.isna(classes)), class_column, "names no class. Fill it in, or remove the row."
        )
    lines = pd.DataFrame(
        {"group": ids, "class": classes, "value": value, "below": below, "is_total": _is_total(table, details)}
    )
    is_duplicate = pd.DataFrame(
        {j: table.text(name) for j, name in enumerate(table.names) if name != value_column}
    ).duplicated()
    if is_duplicate.any():
        raise table.cell_error(
            first_true(is_duplicate.to_numpy()), class_column, "appears twice for its group. Remove one of the rows."
        )
    # Where a class has a TOTAL row, keep only that row. Then drop the totals over all classes.
    lines = lines[lines["is_total"] | ~lines.groupby(["group", "class"])["is_total"].transform("any")]
    lines = lines[~_is_total(table, [class_column])[lines.index]]
    if len(lines) < len(table):
        table.notes.append(
            f"{len(table) - len(lines):,} row(s) are totals or parts of a total, and are not counted twice"
        )
    lines = lines.assign(unknown=lines["value"].isna(), upper=lines["value"].fillna(lines["below"]).fillna(np.inf))
    sums = lines.groupby(["group", "class"])[["value", "unknown", "upper"]].sum()
    rows = np.flatnonzero(~pd.Series(ids).duplicated())
    values, bounds, n_unknown = (
        part.unstack().reindex(pd.Index(ids[rows], name="group", dtype=object)).rename_axis(columns=None)
        for part in (
            sums["value"].mask(sums["unknown"] > 0),
            sums["upper"].where((sums["unknown"] > 0) & np.isfinite(sums["upper"])),
            sums["unknown"],
        )
    )
    table.notes.append(f"long layout: classes in {short_repr(class_column)}, tallies in {short_repr(value_column)}")
    return Tallies(values, bounds, None, table, rows, n_unknown.isna())
