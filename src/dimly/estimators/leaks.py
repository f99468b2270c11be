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


def leaks_in(X: Any, sources: Iterable[Source]) -> dict[Any, str]:
    """The columns that the exact labels show to be leaks, each with the reason."""
    if not isinstance(X, pd.DataFrame):
        return {}
    known, is_asked = np.full(len(X), None, dtype=object), np.zeros(len(X), dtype=bool)
    for source in (one for one in sources if isinstance(one, RowLikelihood) and len(one)):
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
        own, rest = np.split(codes, [len(checked)])
        if _is_only_on_checked_rows(own, rest, is_asked[checked]):
            found[name] = _OF_THE_CHECKS
        elif _determines(own, labels[checked]):
            found[name] = "repeats the label"
        elif is_running_number(column) and _come_in_runs(labels[checked][np.argsort(cells[: len(own)].to_numpy())]):
            found[name] = "numbers rows that are stacked by class"
    return found


def without_leaks(X: Any, classes: Iterable[Label], sources: Iterable[Source]) -> Any:
    """X without what only the checked rows have, which would falsify every figure. Other leaks hold for all rows."""
    leaks = leaks_in(X, sources)
    for name in [name for name, reason in leaks.items() if reason == _OF_THE_CHECKS]:
        # Only named columns can be found again in new rows.
        if name not in X.attrs.get("keep", ()) and all(isinstance(one, str) for one in X.columns):
            warn(f"{column_of_x(name)} {_OF_THE_CHECKS}, so it is left out. To keep it, list it in X.attrs['keep'].")
            X = X.drop(columns=name)
    warn_of_leaks(X, classes, leaks)
    return X


def warn_of_leaks(X: Any, classes: Iterable[Label], leaks: Container[Any] = ()) -> None:
    """Also of a column that holds the classes' names, though no label shows it to be right."""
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


def _is_only_on_checked_rows(own: Array, rest: Array, is_asked: Array) -> bool:
    """The cells are numbered, with -1 for an empty one."""
    if len(rest) < _LEAST_ROWS:
        return False
    usual = np.bincount(rest + 1).argmax() - 1
    # A review or a stratified sample may well have sought out the few rows that have a rare value.
    own = own if usual < 0 else own[~is_asked]
    here, there = np.sum(own != usual), np.sum(rest != usual)
    chance = stats.hypergeom.sf(here - 1, len(own) + len(rest), here + there, len(own))
    return bool(there <= (1 - _UNTOUCHED) * len(rest) and chance < _BY_CHANCE)


def _determines(codes: Array, labels: Array) -> bool:
    """Whether a column and the exact labels are the same thing under other names."""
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
    by_chance, changes = 1 - np.sum((np.bincount(labels) / len(labels)) ** 2), np.sum(labels[1:] != labels[:-1])
    is_clear = stats.binom.cdf(changes, len(labels) - 1, by_chance) < 100 * _BY_CHANCE
    return bool(is_clear and changes < by_chance * len(labels) / 2)
