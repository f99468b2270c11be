"""Convert the user's lists, arrays, mappings and pandas objects into validated columns and tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label, first_true
from dimly.errors import DimlyError, format_list, short_repr, warn
from dimly.supervision.classes import Vocabulary, is_missing

# The name of the index that long-form votes get when the user gives none. `common_index` rejects such an index only if
# the other input has the same items in a different order.
SORTED_ITEMS = "sorted items"


def pandas_index(values: Any) -> Any:
    """Return the index of a series or data frame, or None for any other input."""
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None


def common_index(left: Any, right: Any, what: str) -> Any:
    """Return the pandas index that two inputs share, where either may be None.

    Rows are matched by position, so two different indexes of one length raise DimlyError. `what` names the two inputs
    in the message.
    """
    if left is None or right is None:
        return right if left is None else left
    if SORTED_ITEMS in (left.name, right.name):
        if not left.equals(right) and len(left) == len(right) and left.isin(right).all():
            raise DimlyError(f"{what} list the same items in different orders. Pass index=X.index to dimly.votes.")
        return right if left.name == SORTED_ITEMS else left
    if len(left) == len(right) and not left.equals(right):
        row = next((i for i, (a, b) in enumerate(zip(left, right, strict=True)) if a != b), 0)
        raise DimlyError(
            f"{what} have different pandas indexes: row {row} is {short_repr(left[row])} in one and "
            f"{short_repr(right[row])} in the other. Rows match by position, so reindex one like the other, "
            "or pass .to_numpy() if their order is already the same."
        )
    return left


def id_index(ids: Iterable[Any]) -> Any:
    """Return the ids as a flat pandas index, in which a tuple is a single id."""
    if isinstance(ids, pd.Index) and not isinstance(ids, pd.CategoricalIndex):
        return ids.to_flat_index()
    return pd.Index(list(ids), tupleize_cols=False)


def as_column(values: Any, where: str) -> Any:
    """Convert the input to a series with one value for each row, or raise DimlyError.

    The values of a list keep their types.
    """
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
    description = f"a table of shape {values.shape}" if hasattr(values, "shape") else short_repr(values)
    raise DimlyError(f"{where}: got {description}. Give one value for each row, as a list, an array or a series.")


def as_float_array(table: Any, where: str) -> Array:
    """Convert a data frame to a float array, with NaN for missing values.

    Raise DimlyError if any other cell is not a finite number.
    """
    result = np.empty(table.shape)
    for k, name in enumerate(table.columns):
        cells = table.iloc[:, k]
        result[:, k] = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
        for row in np.flatnonzero(~np.isfinite(result[:, k]) & cells.notna().to_numpy()):
            if not is_missing(cells.iloc[row]):
                raise DimlyError(
                    f"{where}: {short_repr(cells.iloc[row])} at {short_repr(table.index[row])} in column "
                    f"{short_repr(name)} is not a finite number. Correct it, or leave the cell empty."
                )
    return result


def as_row_table(table: Any, vocabulary: Vocabulary) -> Any:
    """Convert a table of rows by classes to a data frame.

    The columns of a plain array are named after the declared classes.
    """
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


def as_group_table(table: Any, where: str) -> Any:
    """Convert a mapping, series or data frame to a series or data frame that is indexed by group id.

    Raise DimlyError if an id is repeated, or if the index looks like row numbers.
    """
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
        repeated = table.index[first_true(table.index.duplicated())]
        raise DimlyError(f"{where}: group {short_repr(repeated)} appears twice in the table. Keep one entry for it.")
    return table.set_axis(id_index(table.index))


def class_columns(table: Any, vocabulary: Vocabulary) -> tuple[tuple[Label, ...], Any]:
    """Return the source's sorted classes, and the table with exactly those columns in that order.

    A declared class that the table lacks gets a column of NaN.
    """
    if not isinstance(table, pd.DataFrame):
        if table.name is None:
            raise DimlyError(f"{vocabulary.where}: give a table with a column for each class, named after it.")
        table = table.to_frame()
    names = [vocabulary.label(name) for name in table.columns]
    classes = vocabulary.classes(names)
    if len(set(names)) < len(names):
        raise DimlyError(f"{vocabulary.where}: the columns {format_list(names)} name a class twice. Keep one of each.")
    return classes, table.set_axis(pd.Index(names, dtype=object), axis=1).reindex(columns=list(classes))


def rounding_tolerance(n_classes: int) -> float:
    """Return how far the sum of class shares may be from 1 if they were rounded to whole percentages."""
    return min(0.005 * n_classes, 0.05) + 1e-9


def as_fractions(shares: Array, where: str) -> Array:
    """Return the shares as fractions, dividing by 100 with a warning if the largest row sum is about 100."""
    if shares.size and abs(np.nansum(shares, axis=1).max() / 100 - 1) <= rounding_tolerance(shares.shape[1]):
        warn(f"{where}: the shares sum to about 100, so they are read as percentages, which may be rounded.")
        return shares / 100
    return shares
