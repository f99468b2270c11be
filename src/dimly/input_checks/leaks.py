"""Columns that give the label away. A model that leans on one is useless on rows that lack the answer."""

from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dimly.arrays import Array, Label
from dimly.errors import column_of_x, warn, worded
from dimly.features.columns import holds_lists
from dimly.features.encoder import is_running_number
from dimly.supervision.roles import Exact, RowLikelihood
from dimly.supervision.source import Source

_LEAST_ROWS, _SAMPLE = 20, 5000
# A pattern that chance would bring about more often than this is no leak.
_BY_CHANCE = 1e-5
# A reviewer's column has one value on this share of the unchecked rows.
_UNTOUCHED = 0.99
# A copy of the label may differ from it on this share of the rows.
_SLIPS = 0.01
_OF_THE_CHECKS = "is filled in only on the checked rows"


def find_leaks(X: Any, parts: Iterable[Iterable[Source]]) -> dict[Any, str]:
    """Return the columns that the exact labels show to be leaks, each with the reason.

    `parts` has the sources of each label, where a row may have several. Otherwise it has one entry.
    """
    leaks: dict[Any, str] = {}
    for sources in parts if isinstance(X, pd.DataFrame) else ():
        leaks = _leaks_of_one_target(X, sources) | leaks
    return leaks


def _leaks_of_one_target(X: Any, sources: Iterable[Source]) -> dict[Any, str]:
    known, is_asked = np.full(len(X), None, dtype=object), np.zeros(len(X), dtype=bool)
    for source in (source for source in sources if isinstance(source, RowLikelihood) and len(source)):
        if (masks := source.certain_masks()) is not None and (exact := masks.sum(axis=1) == 1).any():
            rows = np.asarray(source.rows)[exact]
            known[rows] = np.array(source.classes, dtype=object)[masks.argmax(axis=1)[exact]]
            is_asked[rows] = isinstance(source, Exact) and (source.is_final or source.chance is not None)
    labels = pd.factorize(known)[0]
    checked, others = (rows[:: 1 + len(rows) // _SAMPLE] for rows in map(np.flatnonzero, (labels >= 0, labels < 0)))
    found = {}
    for name, column in X.items() if len(checked) >= _LEAST_ROWS else ():
        if holds_lists(column):
            continue
        cells = column.iloc[np.append(checked, others)]
        codes = pd.factorize(cells if cells.dtype.kind in "biufM" else cells.astype("string").replace("", None))[0]
        on_checked, on_others = np.split(codes, [len(checked)])
        if _is_only_on_checked_rows(on_checked, on_others, is_asked[checked]):
            found[name] = _OF_THE_CHECKS
        elif _determines(on_checked, labels[checked]):
            found[name] = "repeats the label"
        elif is_running_number(column) and _come_in_runs(
            labels[checked][np.argsort(cells[: len(on_checked)].to_numpy())]
        ):
            found[name] = "numbers rows that are stacked by class"
    return found


def without_leaks(X: Any, classes: Iterable[Label], parts: Iterable[Iterable[Source]]) -> Any:
    """Drop the columns that only the checked rows fill, which would falsify every figure, and warn of other leaks."""
    leaks = find_leaks(X, parts)
    for name in [name for name, reason in leaks.items() if reason == _OF_THE_CHECKS]:
        # Only named columns can be found again in new rows.
        if name not in X.attrs.get("keep", ()) and all(isinstance(column, str) for column in X.columns):
            warn(f"{column_of_x(name)} {_OF_THE_CHECKS}, so it is left out. To keep it, list it in X.attrs['keep'].")
            X = X.drop(columns=name)
    warn_of_leaks(X, classes, leaks)
    return X


def warn_of_leaks(X: Any, classes: Iterable[Label], leaks: Container[Any] = ()) -> None:
    """Warn of the known `leaks`, and of any column that holds the classes' names."""
    if not isinstance(X, pd.DataFrame) or len(X) < _LEAST_ROWS:
        return
    names = {label.casefold() for label in classes if isinstance(label, str) and not label.lstrip("-").isdigit()}
    names -= {"yes", "no", "true", "false"}
    for name, column in X.drop(columns=list(X.attrs.get("keep", ()))).items():
        is_text = column.dtype.kind not in "biufM" and not holds_lists(column)
        values = column.iloc[:: 1 + len(X) // _SAMPLE].dropna().astype(str).str.casefold() if is_text else ()
        if name in leaks or (len(set(values)) > 1 and np.mean([value in names for value in values]) > 0.95):
            warn(
                f"{column_of_x(name)} gives the label away. Leave it out{worded('', ' with --ignore')}, unless new "
                "rows will have it too."
            )


def _is_only_on_checked_rows(on_checked: Array, on_others: Array, is_asked: Array) -> bool:
    """Return whether only the checked rows depart from a column's usual value. Cells are codes, and -1 is empty."""
    if len(on_others) < _LEAST_ROWS:
        return False
    usual = np.bincount(on_others + 1).argmax() - 1
    # A review or a stratified sample may well have sought out the few rows that have a rare value.
    on_checked = on_checked if usual < 0 else on_checked[~is_asked]
    here, there = np.sum(on_checked != usual), np.sum(on_others != usual)
    chance = stats.hypergeom.sf(here - 1, len(on_checked) + len(on_others), here + there, len(on_checked))
    return bool(there <= (1 - _UNTOUCHED) * len(on_others) and chance < _BY_CHANCE)


def _determines(codes: Array, labels: Array) -> bool:
    """Return whether a column and the exact labels are the same thing under other names."""
    n_labels, n_values = len(set(labels)), len(set(codes))
    if not 1 < n_labels <= n_values <= 2 * n_labels:
        return False
    counts = pd.crosstab(codes, labels).to_numpy()
    slips = len(labels) - counts.max(axis=1).sum()
    if slips > _SLIPS * len(labels) or len(set(counts.argmax(axis=1))) < n_labels:
        return False
    # The chance that every row but the first of each value would match that one's label.
    shares, repeats = np.bincount(labels)[labels] / len(labels), pd.Series(codes).duplicated().to_numpy()
    return bool(np.log(shares[repeats]).sum() < np.log(_BY_CHANCE) - slips * np.log(len(labels)))


def _come_in_runs(labels: Array) -> bool:
    """Return whether neighbouring labels are equal far more often than chance explains."""
    by_chance, changes = 1 - np.sum((np.bincount(labels) / len(labels)) ** 2), np.sum(labels[1:] != labels[:-1])
    is_clear = stats.binom.cdf(changes, len(labels) - 1, by_chance) < 100 * _BY_CHANCE
    return bool(is_clear and changes < by_chance * len(labels) / 2)
