"""Columns that give the label away. A model that leans on one is useless on rows that lack the answer."""

from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.errors import column_of_x, warn, worded
from dimly.features.columns import holds_lists
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import RowLikelihood

_LEAST_ROWS, _SAMPLE = 30, 5000


def warn_of_leaks(X: Any, evidence: Evidence) -> None:
    if not isinstance(X, pd.DataFrame) or len(X) < _LEAST_ROWS:
        return
    names = {
        label.casefold() for label in evidence.classes if isinstance(label, str) and not label.lstrip("-").isdigit()
    }
    names -= {"yes", "no", "true", "false"}
    known = [pair for source in evidence.of(RowLikelihood) if (pair := _exact_labels(source)) is not None]
    for j, name in enumerate(X.columns):
        if holds_lists(column := X.iloc[:, j]):
            continue
        values = (
            column.iloc[:: 1 + len(X) // _SAMPLE].dropna().astype(str).str.casefold()
            if column.dtype.kind not in "biufM"
            else ()
        )
        holds_classes = len(set(values)) > 1 and np.mean([value in names for value in values]) > 0.95
        if holds_classes or any(_determines(column.iloc[rows], labels) for rows, labels in known):
            warn(
                f"{column_of_x(name)} gives the label away. Leave it out{worded('', ' with --ignore')}, unless new "
                "rows will have it too."
            )


def _exact_labels(source: RowLikelihood) -> tuple[Array, Array] | None:
    sample = source.select(np.arange(0, len(source), 1 + len(source) // _SAMPLE))
    if (masks := sample.certain_masks()) is None or (exact := masks.sum(axis=1) == 1).sum() < _LEAST_ROWS:
        return None
    return np.asarray(sample.rows)[exact], masks[exact].argmax(axis=1)


def _determines(values: Any, labels: Array) -> bool:
    """Whether a column and the exact labels are the same thing under other names."""
    codes = pd.factorize(values if values.dtype.kind in "biufM" else values.astype(str), use_na_sentinel=False)[0]
    n_labels, n_values = len(set(labels)), codes.max() + 1
    return bool(
        1 < n_labels <= n_values <= min(2 * n_labels, len(labels) / 5)
        and len(set(zip(codes, labels, strict=True))) == n_values
    )
