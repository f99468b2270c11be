"""Apply the keywords that all source constructors share, and expand options to one value for each statement."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first_true
from dimly.errors import DimlyError, short_repr
from dimly.simplex.losses import ProperLoss, as_loss
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import as_column, as_group_table, common_index, pandas_index
from dimly.supervision.source import Source
from dimly.supervision.statements import Statements


def source_description(kind: str, name: str | None) -> str:
    """Validate `name`, and return how messages refer to a source that is not built yet, as in `votes 'crowd'`."""
    if not isinstance(name, str | None):
        raise DimlyError(f"{kind}: name={short_repr(name)} must be text.")
    return Statements(kind=kind, name=name).where


def build_supervision(
    source: Source, n_rows: int | None, index: Any, weight: Any, loss: Any, entries: Any = None
) -> Supervision:
    """Attach the user's `weight` and `loss` to a source, and wrap it in a `Supervision`.

    `entries` holds all the group ids in the user's table, including those of empty lines that gave no statement.
    """
    for option, value in (("weight", weight), ("loss", loss)):
        if source.rows is not None and isinstance(value, pd.Series) and len(value) == n_rows:
            index = common_index(index, pandas_index(value), f"{source.where} and its {option}")
    if weight is not None:
        source = replace(source, weight=numbers_per_statement(source, "weight", weight, n_rows, entries))
    if loss is not None:
        losses = _expand_to_statements(source, "loss", loss, n_rows, entries)
        source = replace(source, loss=np.array([as_loss(loss_or_name) for loss_or_name in losses], dtype=object))
    return Supervision((source,), n_rows, index)


def numbers_per_statement(
    source: Source, option: str, value: Any, n_rows: int | None, entries: Any = None, most: float = np.inf
) -> Array:
    """Expand the `value` of a numeric option to one number for each statement.

    Raise DimlyError unless every number is finite and lies between 0 and `most`.
    """
    values = _expand_to_statements(source, option, value, n_rows, entries)
    numbers = np.array(pd.to_numeric(values, errors="coerce"), dtype=float)
    wrong = ~(np.isfinite(numbers) & (numbers >= 0) & (numbers <= most))
    if wrong.any():
        span = "0 or more" if most == np.inf else f"from 0 to {most:g}"
        raise source.statement_error(
            first_true(wrong), f"{option} is {short_repr(values[first_true(wrong)])}. Give a number, {span}."
        )
    return numbers


def _expand_to_statements(source: Source, option: str, value: Any, n_rows: int | None, entries: Any) -> Array:
    """Expand the `value` of an option to an array with one entry for each statement.

    The value may be a scalar, a mapping by group id, or a column with an entry for each row, for each of the `entries`
    of the user's table, or for each statement.
    """
    where = f"{source.where}: {option}"
    if isinstance(value, str | ProperLoss) or np.isscalar(value):
        return np.full(len(source), value, dtype=object if isinstance(value, str | ProperLoss) else None)
    if source.groups is not None and isinstance(value, Mapping | pd.Series):
        table = as_group_table(value, where)
        positions = table.index.get_indexer(source.groups.ids)
        if (positions < 0).any():
            raise source.statement_error(first_true(positions < 0), f"{option} has no value for this group. Add one.")
        return np.asarray(table.to_numpy()[positions])
    values: Array = as_column(value, where).to_numpy()
    if source.rows is not None and len(values) == n_rows:
        return values[source.rows]
    if source.groups is not None and entries is not None and len(values) == len(entries):
        return np.asarray(values[entries.get_indexer(source.groups.ids)])
    if len(values) != len(source):
        expected = f"each of the {n_rows:,} rows" if source.rows is not None else f"each of {len(source):,} statements"
        raise DimlyError(f"{where} has {len(values):,} values. Give one value, or one for {expected}.")
    return values
