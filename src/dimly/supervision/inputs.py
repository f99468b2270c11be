"""Columns and tables from whatever the user passes: lists, arrays, mappings and pandas objects."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label, first
from dimly.errors import DimlyError, listed, shown, warn
from dimly.supervision.classes import Vocabulary, is_missing

# Names the index of long votes that were given none. It only guards against the same items in another order.
SORTED_ITEMS = "sorted items"


def pandas_index(values: Any) -> Any:
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None


def common_index(one: Any, other: Any, what: str) -> Any:
    """The pandas index that two inputs share. Rows match by position, so two different ones are a mistake."""
    if one is None or other is None:
        return other if one is None else one
    if SORTED_ITEMS in (one.name, other.name):
        if not one.equals(other) and len(one) == len(other) and one.isin(other).all():
            raise DimlyError(f"{what} list the same items in different orders. Pass index=X.index to dimly.votes.")
        return other if one.name == SORTED_ITEMS else one
    if len(one) == len(other) and not one.equals(other):
        row = next((i for i, (a, b) in enumerate(zip(one, other, strict=True)) if a != b), 0)
        raise DimlyError(
            f"{what} have different pandas indexes: row {row} is {shown(one[row])} in one and "
            f"{shown(other[row])} in the other. Rows match by position, so reindex one like the other, "
            "or pass .to_numpy() if their order is already the same."
        )
    return one


def id_index(ids: Iterable[Any]) -> Any:
    if isinstance(ids, pd.Index) and not isinstance(ids, pd.CategoricalIndex):
        return ids.to_flat_index()
    return pd.Index(list(ids), tupleize_cols=False)


def as_column(values: Any, where: str) -> Any:
    """A series with one value for each row. A list keeps its values' own types."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        return values.iloc[:, 0]
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    if isinstance(values, np.ma.MaskedArray):
        return as_column(np.where(np.ma.getmaskarray(values), np.array(None), values.data), where)
    if hasattr(values, "__array__") and not sparse.issparse(values):
        array = np.asarray(values)
        if array.ndim == 1 or array.shape[1:] == (1,):
            return pd.Series(array.ravel(), dtype=object if array.dtype.kind in "OU" else None)
    elif isinstance(values, Iterable) and not (isinstance(values, str | Mapping | set) or sparse.issparse(values)):
        return pd.Series(list(values), dtype=object)
    kind = f"a table of shape {values.shape}" if hasattr(values, "shape") else shown(values)
    raise DimlyError(f"{where}: got {kind}. Give one value for each row, as a list, an array or a series.")


def numbers_of(table: Any, where: str) -> Array:
    """A data frame's cells as finite numbers, with NaN where they are empty."""
    result = np.empty(table.shape)
    for k, name in enumerate(table.columns):
        cells = table.iloc[:, k]
        result[:, k] = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
        for row in np.flatnonzero(~np.isfinite(result[:, k]) & cells.notna().to_numpy()):
            if not is_missing(cells.iloc[row]):
                raise DimlyError(
                    f"{where}: {shown(cells.iloc[row])} at {shown(table.index[row])} in column {shown(name)} "
                    "is not a finite number. Correct it, or leave the cell empty."
                )
    return result


def by_row(table: Any, vocabulary: Vocabulary) -> Any:
    """A data frame with a row for each row of X. A plain array's columns follow the declared classes."""
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, pd.Series) and table.name is None and vocabulary.declared is None:
        raise DimlyError(f"{vocabulary.where}: give a table with a column for each class, named after it.")
    try:
        frame = pd.DataFrame(table.toarray() if sparse.issparse(table) else table)
    except (TypeError, ValueError) as error:
        raise DimlyError(f"{vocabulary.where}: give a table with a column for each class.") from error
    if vocabulary.declared is not None and isinstance(frame.columns, pd.RangeIndex):
        if len(vocabulary.declared) != frame.shape[1]:
            raise DimlyError(
                f"{vocabulary.where}: the table has {frame.shape[1]} columns for {len(vocabulary.declared)} "
                "classes. Give one column for each, or a data frame with the classes as column names."
            )
        frame.columns = vocabulary.declared
    return frame


def by_group(table: Any, where: str) -> Any:
    """A series or data frame indexed by group id, from one of those or from a mapping."""
    if isinstance(table, Mapping):
        values = list(table.values())
        nested = any(isinstance(value, Mapping | pd.Series) for value in values)
        table = (pd.DataFrame(values) if nested else pd.Series(values, dtype=object)).set_axis(id_index(table))
    elif not isinstance(table, pd.Series | pd.DataFrame):
        raise DimlyError(f"{where}: give a data frame, series or mapping that is indexed by group id.")
    elif isinstance(table.index, pd.RangeIndex) and table.index.name is None and table.index.start == 0:
        raise DimlyError(
            f"{where}: the table's index is 0, 1, 2, ... with no name, which looks like row numbers and not "
            "group ids. Use table.set_index(...), or table.rename_axis('group') if those are the ids."
        )
    if not table.index.is_unique:
        repeated = table.index[first(table.index.duplicated())]
        raise DimlyError(f"{where}: group {shown(repeated)} appears twice in the table. Keep one entry for it.")
    return table.set_axis(id_index(table.index))


def class_columns(table: Any, vocabulary: Vocabulary) -> tuple[tuple[Label, ...], Any]:
    """The source's classes, and the table with exactly those columns in that order."""
    if not isinstance(table, pd.DataFrame):
        if table.name is None:
            raise DimlyError(f"{vocabulary.where}: give a table with a column for each class, named after it.")
        table = table.to_frame()
    names = [vocabulary.label(name) for name in table.columns]
    classes = vocabulary.classes(names)
    if len(set(names)) < len(names):
        raise DimlyError(f"{vocabulary.where}: the columns {listed(names)} name a class twice. Keep one of each.")
    return classes, table.set_axis(pd.Index(names, dtype=object), axis=1).reindex(columns=list(classes))


def rounding_tolerance(n_classes: int) -> float:
    """How far shares that were rounded to whole percentages may sum from 1."""
    return min(0.005 * n_classes, 0.05) + 1e-9


def as_fractions(shares: Array, where: str) -> Array:
    """Shares on a scale of 0 to 1. Only a table with a line that sums to 100 is taken for percentages."""
    if shares.size and abs(np.nansum(shares, axis=1).max() / 100 - 1) <= rounding_tolerance(shares.shape[1]):
        warn(f"{where}: the shares sum to about 100, so they are read as percentages, which may be rounded.")
        return shares / 100
    return shares
