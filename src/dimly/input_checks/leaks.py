"""Detect target leakage: columns that give the label away.

A model that relies on such a column is useless on rows whose label is not yet known.
"""

from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dimly.arrays import Array, Label
from dimly.errors import column_of_x, python_or_cli, warn
from dimly.features.columns import holds_lists
from dimly.features.encoder import looks_like_row_numbers
from dimly.supervision.roles import Exact, RowLikelihood
from dimly.supervision.source import Source

# The fewest rows that are tested, and the most that are sampled for a test.
_MIN_ROWS, _SAMPLE_ROWS = 20, 5000
# A pattern is a leak only if its p-value is below this.
_MAX_P_VALUE = 1e-5
# A column that a reviewer filled in has one value on at least this share of the unchecked rows.
_MIN_CONSTANT_SHARE = 0.99
# A copy of the label may differ from it on this share of the rows.
_MAX_MISMATCH_SHARE = 0.01
_ONLY_ON_CHECKED_ROWS = "is filled in only on the checked rows"


def find_leaks(X: Any, parts: Iterable[Iterable[Source]]) -> dict[Any, str]:
    """Return the columns of X that leak the exact labels, each with the reason as a phrase.

    `parts` has the sources of each label in a multi-label problem, and otherwise one entry. Only data frames are
    searched.
    """
    leaks: dict[Any, str] = {}
    for sources in parts if isinstance(X, pd.DataFrame) else ():
        leaks = _leaks_of_one_target(X, sources) | leaks
    return leaks


def _leaks_of_one_target(X: Any, sources: Iterable[Source]) -> dict[Any, str]:
    """Return the columns that leak one target, each with the reason.

    A column leaks if it is filled in only on the checked rows, repeats the label, or numbers rows that are sorted by
    class.
    """
    true_class, is_asked = np.full(len(X), None, dtype=object), np.zeros(len(X), dtype=bool)
    for source in (source for source in sources if isinstance(source, RowLikelihood) and len(source)):
        if (masks := source.certain_masks()) is not None and (exact := masks.sum(axis=1) == 1).any():
            rows = np.asarray(source.rows)[exact]
            true_class[rows] = np.array(source.classes, dtype=object)[masks.argmax(axis=1)[exact]]
            is_asked[rows] = isinstance(source, Exact) and (source.is_final or source.chance is not None)
    labels = pd.factorize(true_class)[0]
    checked, others = (
        rows[:: 1 + len(rows) // _SAMPLE_ROWS] for rows in map(np.flatnonzero, (labels >= 0, labels < 0))
    )
    leaks = {}
    for name, column in X.items() if len(checked) >= _MIN_ROWS else ():
        if holds_lists(column) or _holds_bytes(cells := column.iloc[np.append(checked, others)]):
            continue
        codes = pd.factorize(cells if cells.dtype.kind in "biufM" else cells.astype("string").replace("", None))[0]
        on_checked, on_others = np.split(codes, [len(checked)])
        if _is_only_on_checked_rows(on_checked, on_others, is_asked[checked]):
            leaks[name] = _ONLY_ON_CHECKED_ROWS
        elif _repeats_labels(on_checked, labels[checked]):
            leaks[name] = "repeats the label"
        elif looks_like_row_numbers(column) and _come_in_runs(
            labels[checked][np.argsort(cells[: len(on_checked)].to_numpy())]
        ):
            leaks[name] = "numbers rows that are stacked by class"
    return leaks


def without_leaks(X: Any, classes: Iterable[Label], parts: Iterable[Iterable[Source]]) -> Any:
    """Return X without the columns that are filled in only on the checked rows, and warn of other leaks.

    Such columns would bias every estimate of accuracy. Those in `X.attrs["keep"]` are kept.
    """
    leaks = find_leaks(X, parts)
    for name in [name for name, reason in leaks.items() if reason == _ONLY_ON_CHECKED_ROWS]:
        # Only named columns can be found again in new rows.
        if name not in X.attrs.get("keep", ()) and all(isinstance(column, str) for column in X.columns):
            warn(
                f"{column_of_x(name)} {_ONLY_ON_CHECKED_ROWS}, so it is left out. "
                "To keep it, list it in X.attrs['keep']."
            )
            X = X.drop(columns=name)
    warn_of_leaks(X, classes, leaks)
    return X


def warn_of_leaks(X: Any, classes: Iterable[Label], leaks: Container[Any] = ()) -> None:
    """Warn of each column that is in `leaks` or holds the class names, unless it is in `X.attrs["keep"]`."""
    if not isinstance(X, pd.DataFrame) or len(X) < _MIN_ROWS:
        return
    names = {label.casefold() for label in classes if isinstance(label, str) and not label.lstrip("-").isdigit()}
    names -= {"yes", "no", "true", "false"}
    for name, column in X.drop(columns=list(X.attrs.get("keep", ())), errors="ignore").items():
        cells = column.iloc[:: 1 + len(X) // _SAMPLE_ROWS]
        is_text = column.dtype.kind not in "biufM" and not (holds_lists(column) or _holds_bytes(cells))
        values = cells.dropna().astype(str).str.casefold() if is_text else ()
        if name in leaks or (len(set(values)) > 1 and np.mean([value in names for value in values]) > 0.95):
            warn(
                f"{column_of_x(name)} gives the label away. Leave it out{python_or_cli('', ' with --ignore')}, unless "
                "new rows will have it too."
            )


def _holds_bytes(cells: Any) -> bool:
    """Return whether any cell holds bytes, such as an image file, which cannot be compared as text."""
    return cells.dtype == object and any(isinstance(cell, bytes) for cell in cells)


def _is_only_on_checked_rows(on_checked: Array, on_others: Array, is_asked: Array) -> bool:
    """Return whether a column departs from its usual value almost only on the checked rows, by a hypergeometric test.

    `on_checked` and `on_others` are the cells as integer codes, with -1 for empty. `is_asked` marks the checked rows
    that came from a review or have a stated sampling probability.
    """
    if len(on_others) < _MIN_ROWS:
        return False
    usual = np.bincount(on_others + 1).argmax() - 1
    # A review or a stratified sample may well have sought out the few rows that have a rare value.
    on_checked = on_checked if usual < 0 else on_checked[~is_asked]
    n_unusual_checked, n_unusual_others = np.sum(on_checked != usual), np.sum(on_others != usual)
    p_value = stats.hypergeom.sf(
        n_unusual_checked - 1, len(on_checked) + len(on_others), n_unusual_checked + n_unusual_others, len(on_checked)
    )
    return bool(n_unusual_others <= (1 - _MIN_CONSTANT_SHARE) * len(on_others) and p_value < _MAX_P_VALUE)


def _repeats_labels(codes: Array, labels: Array) -> bool:
    """Return whether a column's codes predict the exact labels almost perfectly, with few values and beyond chance."""
    n_labels, n_values = len(set(labels)), len(set(codes))
    if not 1 < n_labels <= n_values <= 2 * n_labels:
        return False
    counts = pd.crosstab(codes, labels).to_numpy()
    n_mismatches = len(labels) - counts.max(axis=1).sum()
    if n_mismatches > _MAX_MISMATCH_SHARE * len(labels) or len(set(counts.argmax(axis=1))) < n_labels:
        return False
    # The probability, under independence, that each repeat of a value has the label of the value's first row.
    shares, repeats = np.bincount(labels)[labels] / len(labels), pd.Series(codes).duplicated().to_numpy()
    return bool(np.log(shares[repeats]).sum() < np.log(_MAX_P_VALUE) - n_mismatches * np.log(len(labels)))


def _come_in_runs(labels: Array) -> bool:
    """Return whether neighbouring labels are equal far more often than in a random order."""
    expected_change_rate, n_changes = (
        1 - np.sum((np.bincount(labels) / len(labels)) ** 2),
        np.sum(labels[1:] != labels[:-1]),
    )
    is_significant = stats.binom.cdf(n_changes, len(labels) - 1, expected_change_rate) < 100 * _MAX_P_VALUE
    return bool(is_significant and n_changes < expected_change_rate * len(labels) / 2)
