"""Tables of counts or shares by group: wide or long, with totals, subtotals and suppressed cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed, shown
from dimly.files.layout import TOTAL
from dimly.files.table import QUESTION_NAMES, Table, which_value

_TOTAL_NAME = re.compile(r"(.*[ ._-])?totals?([ ._-].*)?|n|size|count|people|population|sum", re.IGNORECASE)
_NO_TALLIES = ("year", "month", "week", "day", "column_1")
_CLASS_NAMES = ("candidate", "class", "label", "choice", "party", "category", "outcome", "kind")
_TURNOUT = re.compile(
    r"(total )?(registered voters|ballots cast|straight (party|ticket))( - \w+| blank)?", re.IGNORECASE
)
_VALUE_NAMES = ("votes", "count", "share", "people", "n", "value")


@dataclass
class Tallies:
    """What `read_tallies` returns, which has an example: tables by group and class.

    Attributes
    ----------
    values : The tallies. A suppressed cell, such as `<5`, is NaN.
    below : The bounds of the suppressed cells.
    total : Each group's total, where the file gives one.
    rows : Each group's first row in `table`.
    absent : In the long form, the cells that had no row.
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
    """A table's `Tallies` for each group. Its numeric columns are classes, except their total.

    In the long form there is a row for each group and class. Rows that differ in further columns, such as the mode
    of voting, are added up.

    Parameters
    ----------
    table : What `read_table` returned.
    key : The columns that name a group.
    columns, total : The columns of the classes and of their total, to skip the guess.
    class_column, value_column : The same in the long form.
    reserved : Columns that are no class.

    Examples
    --------
    >>> import dimly.files, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "rows.csv")).write_text("ward,yes,no\\nnorth,6,4\\nsouth,3,9\\n")
    ...     tallies = dimly.files.read_tallies(dimly.files.read_table(path), ["ward"])
    >>> tallies.values["yes"].tolist()
    [6.0, 3.0]
    """
    table, reserved = _of_one_race(table, key, class_column), (*reserved, *table.options.where)
    ids = table.keys(key)
    subtotal = _is_total(table, key)
    if (pd.isna(ids) & ~subtotal).any():
        row = first(pd.isna(ids) & ~subtotal)
        name = next(name for name in key if not table.column(name)[row].is_valid)
        raise table.refusal(row, name, "names no group. Fill it in, or remove the row.")
    if subtotal.any():
        table.notes.append(
            f"left out as subtotals: {subtotal.sum():,} row(s), the first on {table.locate(first(subtotal))}"
        )
        table, ids = table.take(np.flatnonzero(~subtotal)), ids[~subtotal]
    others = [name for name in table.names if name not in (*key, *reserved)]
    numeric = [name for name in others if _holds_tallies(table, name) and name.lower() not in _NO_TALLIES]
    repeated = pd.Series(ids).duplicated().to_numpy()
    named = next((name for choice in _CLASS_NAMES for name in others if name.lower() == choice), None)
    words = [name for name in others if name not in numeric]
    if repeated.any() and columns is None:
        class_column = class_column or named or (words[0] if len(words) == 1 else None)
    if class_column is not None:
        return _long(table, ids, class_column, value_column, numeric, words)
    if repeated.any():
        raise table.refusal(
            first(repeated), key[-1], "is a group that appears twice. Keep one row, or set class_column=."
        )
    if not (columns or numeric):
        raise DimlyError(f"{table.path} has no numeric column beside {listed(key)}. Give it one for each class.")
    cells = {
        name: _suppressible(table, name) for name in dict.fromkeys([*(columns or numeric), *([total] if total else [])])
    }
    index = pd.Index(ids, name="group", dtype=object)
    values, below = (pd.DataFrame({name: pair[side] for name, pair in cells.items()}, index) for side in (0, 1))
    total = total or (None if columns else _total_column(values, table))
    classes = [name for name in values.columns if name != total]
    unused = [name for name in others if name not in cells]
    table.notes.append(
        f"classes in {listed(classes)}"
        + (f"; their total in {shown(total)}" if total else "")
        + (f"; not used: {listed(unused)}" if unused else "")
    )
    return Tallies(values[classes], below[classes], values[total] if total else None, table, np.arange(len(table)))


def _of_one_race(table: Table, key: Sequence[str], class_column: str | None) -> Table:
    """Long election returns without their turnout rows. Several races are refused, since they would be added up."""
    names = [name for name in table.names if name not in key]
    races = [name for name in names if name.lower() in QUESTION_NAMES and name != class_column]
    if not pd.Series(table.keys(key)).dropna().duplicated().any():
        return table
    turnout = np.zeros(len(table), dtype=bool)
    for name in races + [name for name in names if name.lower() in _CLASS_NAMES[:1]]:
        turnout |= pd.Series(table.text(name), dtype="str").str.fullmatch(_TURNOUT, na=False).to_numpy(dtype=bool)
    if turnout.any() and not turnout.all():
        table.notes.append(
            f"left out as turnout: {turnout.sum():,} row(s), the first on {table.locate(first(turnout))}"
        )
        table = table.take(np.flatnonzero(~turnout))
    has_classes = class_column is not None or any(name.lower() in _CLASS_NAMES for name in names)
    for name in races * has_classes:
        if pd.Series(table.keys([name])).nunique() > 1:
            raise which_value(table, name)
    return table


def _is_total(table: Table, names: Sequence[str]) -> Array:
    found = np.zeros(len(table), dtype=bool)
    for name in names:
        codes, distinct = pd.factorize(table.text(name))
        found |= np.array([*(bool(TOTAL.fullmatch(value)) for value in distinct), False])[codes]
    return found


def _bounds(table: Table, name: str) -> Array:
    """The largest whole count that each `<5` or `≤4` allows; infinity for a bare `*`, and otherwise NaN."""
    text = pd.Series(table.text(name), dtype=object).fillna("")
    parts = text.str.extract(r"^(<=|≤|<)\s*(\d+)$")
    bounds = parts[1].astype(float) - (parts[0] == "<")
    return np.asarray(bounds.mask(text.str.fullmatch(r"(?i)\*+|suppressed"), np.inf), dtype=float)


def _holds_tallies(table: Table, name: str) -> bool:
    open_cells = np.flatnonzero(np.isnan(_bounds(table, name)))
    empty = table.column(name).null_count == len(table)
    return not empty and (not len(open_cells) or table.take(open_cells).kind(name) == "number")


def _suppressible(table: Table, name: str) -> tuple[Array, Array]:
    bounds = _bounds(table, name)
    return table.numbers(name, skip=~np.isnan(bounds)), np.where(np.isinf(bounds), np.nan, bounds)


def _total_column(values: Any, table: Table) -> str | None:
    """The column that is the others' sum, that stands beside shares, or that is named as a total."""
    if values.shape[1] < 2:
        return None
    found = []
    for name in values.columns:
        rest = values.drop(columns=name)
        known = rest.notna().all(axis=1) & values[name].notna()
        own = values[name][known]
        summed = rest[known].sum(axis=1)
        several = rest.shape[1] > 1 and known.any()
        beside_shares = several and own.max() > 1.5 and any(np.allclose(summed, whole, rtol=0.02) for whole in (1, 100))
        is_sum = several and np.allclose(own, summed, rtol=1e-3, atol=1e-9)
        if _TOTAL_NAME.fullmatch(name) or ((is_sum or beside_shares) and (known.sum() > 2 or rest.shape[1] > 2)):
            found.append(name)
    named = [name for name in found if _TOTAL_NAME.fullmatch(name)] or found
    if len(named) > 1:
        raise DimlyError(
            f"{table.path}: any of {listed(named)} may be the total. Set total= and columns= in a job file."
        )
    return str(named[0]) if named else None


def _long(
    table: Table, ids: Array, class_column: str, value_column: str | None, numeric: list[str], words: list[str]
) -> Tallies:
    numeric = [name for name in numeric if name != class_column]
    value_column = value_column or next(
        (name for choice in _VALUE_NAMES for name in numeric if name.lower() == choice), None
    )
    if value_column is None and len(numeric) != 1:
        raise DimlyError(
            f"{table.path}: which of {listed(numeric)} holds the tallies? Set value_column= in a job file."
        )
    value_column = value_column or numeric[0]
    value, below = _suppressible(table, value_column)
    classes = table.keys([class_column])
    details = [name for name in words if name != class_column]
    if pd.isna(classes).any():
        raise table.refusal(first(pd.isna(classes)), class_column, "names no class. Fill it in, or remove the row.")
    lines = pd.DataFrame(
        {"group": ids, "class": classes, "value": value, "below": below, "sum": _is_total(table, details)}
    )
    twice = pd.DataFrame(
        {j: table.text(name) for j, name in enumerate(table.names) if name != value_column}
    ).duplicated()
    if twice.any():
        raise table.refusal(
            first(twice.to_numpy()), class_column, "appears twice for its group. Remove one of the rows."
        )
    # Where a class has a TOTAL row, its other rows are parts of that.
    lines = lines[lines["sum"] | ~lines.groupby(["group", "class"])["sum"].transform("any")]
    lines = lines[~_is_total(table, [class_column])[lines.index]]
    if len(lines) < len(table):
        table.notes.append(
            f"{len(table) - len(lines):,} row(s) are totals of others, or parts of a total, and count once"
        )
    lines = lines.assign(open=lines["value"].isna(), most=lines["value"].fillna(lines["below"]).fillna(np.inf))
    sums = lines.groupby(["group", "class"])[["value", "open", "most"]].sum()
    rows = np.flatnonzero(~pd.Series(ids).duplicated())
    values, bounds, lines_open = (
        part.unstack().reindex(pd.Index(ids[rows], name="group", dtype=object)).rename_axis(columns=None)
        for part in (
            sums["value"].mask(sums["open"] > 0),
            sums["most"].where((sums["open"] > 0) & np.isfinite(sums["most"])),
            sums["open"],
        )
    )
    table.notes.append(f"long layout: classes in {shown(class_column)}, tallies in {shown(value_column)}")
    return Tallies(values, bounds, None, table, rows, lines_open.isna())
