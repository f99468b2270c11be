"""Cross-validate estimators on weak labels, with folds that keep each group of rows whole."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import BaseCrossValidator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from dimly.arrays import Array
from dimly.errors import DimlyError
from dimly.estimators.base import training_table, whole_number
from dimly.kinds.labels import as_supervision
from dimly.supervision.groups import as_groups
from dimly.supervision.inputs import common_index, pandas_index
from dimly.supervision.source import Source
from dimly.supervision.splitting import assign_stratified_folds, linked_rows, unit_strata


class EvidenceKFold(BaseCrossValidator):  # type: ignore[misc]
    """A K-fold splitter that never splits a group, and spreads each source's statements evenly over the folds.

    Rows that overlapping groups tie together stay together, as do rows with the same value in `groups`.

    Parameters
    ----------
    n_splits, shuffle, random_state : As for scikit-learn's `KFold`.

    Examples
    --------
    >>> import dimly
    >>> y = dimly.presence([1, 1, 2, 2], {1: True, 2: False})
    >>> [test.tolist() for _, test in dimly.EvidenceKFold(2, shuffle=False).split(None, y)]
    [[2, 3], [0, 1]]
    """

    def __init__(self, n_splits: int = 5, *, shuffle: bool = True, random_state: int | None = 0) -> None:
        self.n_splits = whole_number("n_splits", n_splits, 2)
        self.shuffle, self.random_state = shuffle, random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """Yield the positions of the training rows and of the test rows for each fold."""
        if y is None:
            raise DimlyError("EvidenceKFold splits by the evidence, so it needs y.")
        y = as_supervision(y)
        n_rows = len(y) if X is None else X.shape[0] if hasattr(X, "shape") else len(X)
        ties = [] if groups is None else [Source(kind="groups", groups=as_groups(groups, "EvidenceKFold")[0])]
        if y.n_rows not in (None, n_rows) or any(tie.membership(n_rows).shape[1] != n_rows for tie in ties):
            raise DimlyError(f"X has {n_rows:,} rows, but y or groups does not. Give them a value for each row.")
        linked = linked_rows([*y.sources, *ties], n_rows)
        stratum = unit_strata(y.sources, linked)
        if np.count_nonzero(stratum) < self.n_splits:
            raise DimlyError(
                f"The evidence falls into only {np.count_nonzero(stratum)} parts that share no group, too few for "
                f"n_splits={self.n_splits}. Use fewer splits, or alpha='auto', which holds out statements instead."
            )
        folds = assign_stratified_folds(
            stratum, self.n_splits, np.random.default_rng(self.random_state) if self.shuffle else None
        )[linked]
        for fold in range(self.n_splits):
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def cross_val_predict(model: Any, X: Any, y: Any, *, cv: Any = 5) -> Array:
    """Return out-of-fold probabilities, with a column for each of the fitted models' `classes_`.

    Parameters
    ----------
    model : The classifier, which is fitted anew on each fold.
    X, y : Rows, and their `Supervision` or plain labels.
    cv : A number of `EvidenceKFold` folds, a splitter, or pairs of training and test rows.

    Examples
    --------
    >>> import dimly
    >>> dimly.cross_val_predict(dimly.WeakClassifier(), [[0], [1], [8], [9]], list("aabb"), cv=2).argmax(axis=1)
    array([0, 0, 1, 1])
    """
    y = as_supervision(y)
    table = training_table(X, y.n_rows)
    common_index(pandas_index(table), y.index, "X and y")
    y = replace(y, n_rows=table.shape[0]) if y.n_rows is None else y
    splitter = EvidenceKFold(int(cv)) if isinstance(cv, Integral) else cv
    # A pipeline of the user's takes the rows as they were given, such as a list of texts.
    rows = X if isinstance(model, Pipeline) or isinstance(getattr(model, "model", None), Pipeline) else table
    tests, probabilities = [], []
    for train, test in splitter.split(table, y) if hasattr(splitter, "split") else splitter:
        fitted = clone(model).fit(None if X is None else _safe_indexing(rows, train), y[train])
        tests.append(np.arange(table.shape[0])[test])
        probabilities.append(fitted.predict_proba(_safe_indexing(rows, test)))
    held_out = np.concatenate(tests or [[]])
    if not np.array_equal(np.sort(held_out), np.arange(table.shape[0])):
        raise DimlyError("cv must hold every row out exactly once. Use dimly.EvidenceKFold.")
    return np.concatenate(probabilities)[np.argsort(held_out)]
