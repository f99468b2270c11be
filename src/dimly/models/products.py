"""A linear model, and its loss and gradient on the rows of an objective."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.features.columns import Numbers, ScaledView
from dimly.models.base import Predictor
from dimly.objective.compiled import Objective
from dimly.parallel import n_threads, thread_map

# Under this many multiplications BLAS does not repack its operands, and is up to four times as fast with few classes.
_SMALL_PRODUCT, _LEAST_CHUNK = 1_000_000, 32
_THREADED_ENTRIES = 200_000


@stored("linear")
@dataclass(frozen=True)
class Linear(Predictor):
    coefficients: Array
    intercept: Array

    def scores(self, X: Matrix) -> Array:
        return np.asarray(np.ascontiguousarray((X @ self.coefficients.T).T) + self.intercept[:, None])

    def on_raw(self, numbers: Numbers) -> "Linear":
        """The same function, of the columns before they were centred and scaled."""
        coefficients = self.coefficients * numbers.scale
        return Linear(coefficients, self.intercept - coefficients @ numbers.centre)


def _chunks(rows: Array, n_classes: int) -> Array:
    """Most of the rows, as a stack of small matrices."""
    size = _SMALL_PRODUCT // max(rows.shape[1] * n_classes, 1)
    count = len(rows) // size if size >= _LEAST_CHUNK else 0
    return rows[: count * size].reshape(count, size, rows.shape[1])


def _scores(rows: Array, by_column: Array) -> Array:
    stack = _chunks(rows, by_column.shape[1])
    scores = np.empty((by_column.shape[1], len(rows)), rows.dtype)
    end = stack.shape[0] * stack.shape[1]
    if end:
        scores[:, :end] = (stack @ by_column).reshape(end, -1).T
    scores[:, end:] = (rows[end:] @ by_column).T
    return scores


def _gradient(rows: Array, in_scores: Array) -> Array:
    stack = _chunks(rows, len(in_scores))
    end = stack.shape[0] * stack.shape[1]
    total = in_scores[:, end:] @ rows[end:]
    if end:
        total += (in_scores[:, :end].reshape(len(in_scores), len(stack), -1).transpose(1, 0, 2) @ stack).sum(axis=0)
    return np.asarray(total)


class _SharedOut:
    """A sparse matrix whose products are shared among the threads, by its rows."""

    def __init__(self, matrix: Matrix) -> None:
        count = n_threads() if matrix.nnz > _THREADED_ENTRIES else 1
        ends = np.searchsorted(matrix.indptr, matrix.nnz * np.arange(1, count) / count)
        self._parts = [matrix[a:b] for a, b in pairwise([0, *ends, None])] if count > 1 else [matrix]

    def __matmul__(self, dense: Array) -> Array:
        dense = np.ascontiguousarray(dense)
        return np.concatenate(thread_map(lambda part: part @ dense, self._parts))


class BlockedRows:
    """The rows that an objective concerns, laid out in its blocks.

    A few rows of text use few of the words. Then only those `columns` are kept, since the others' weights are 0.
    """

    columns: Array | None = None
    _sparse: tuple[_SharedOut, _SharedOut] | None = None

    def __init__(self, X: Matrix, objective: Objective, width: int | None = None) -> None:
        """With `width`, only so many of the first columns are kept."""
        self.dtype = X.dtype
        if width is not None and width < X.shape[1]:
            self.columns, X = np.arange(width), X[:, :width]
        self._numbers = X.numbers if isinstance(X, ScaledView) else None
        X = X.raw if isinstance(X, ScaledView) else X
        if sparse.issparse(X):
            # A dense gradient for each block of a wide matrix would cost more than the products.
            rows = X[np.concatenate([block.rows for block in objective.blocks] or [objective.rows])]
            if len(used := np.flatnonzero(np.bincount(rows.indices))) < 0.5 * X.shape[1]:
                self.columns, rows = used, rows[:, used]
            self._sparse = _SharedOut(rows), _SharedOut(rows.T.tocsr())
            self._ends = np.cumsum([0] + [len(block.rows) for block in objective.blocks])
        else:
            blocks = objective.blocks
            self._dense = thread_map(lambda one: np.ascontiguousarray(X[one.selector]), blocks, len(blocks) > 8)

    def loss_and_gradient(self, objective: Objective, model: Linear) -> tuple[float, Array, Array]:
        """The loss, and its gradients in the coefficients and in the intercept."""
        if self._numbers is None:
            return self._on_stored_rows(objective, model)
        loss, in_raw, in_intercept = self._on_stored_rows(objective, model.on_raw(self._numbers))
        return loss, (in_raw - np.outer(in_intercept, self._numbers.centre)) * self._numbers.scale, in_intercept

    def _on_stored_rows(self, objective: Objective, model: Linear) -> tuple[float, Array, Array]:
        coefficients = model.coefficients.astype(self.dtype, copy=False)
        intercept = model.intercept.astype(self.dtype)
        if not objective.blocks:
            return 0.0, np.zeros_like(coefficients), np.zeros_like(intercept)
        if self._sparse is not None:
            scores, ends = self._sparse[0] @ coefficients.T, self._ends
            gradient = np.empty_like(scores)

            def keep(block: int, part: Array) -> Array:
                gradient[ends[block] : ends[block + 1]] = part.T
                return np.asarray(part.sum(axis=1))

            loss, totals = objective.evaluate(
                lambda i: np.add(scores[ends[i] : ends[i + 1]].T, intercept[:, None], order="C"), keep
            )
            return loss, (self._sparse[1] @ gradient).T, np.sum(totals, axis=0, dtype=float)

        by_column = np.ascontiguousarray(coefficients.T)

        def scores_of(block: int) -> Array:
            scores = _scores(self._dense[block], by_column)
            scores += intercept[:, None]
            return np.asarray(scores)

        loss, sums = objective.evaluate(scores_of, lambda i, g: (_gradient(self._dense[i], g), g.sum(axis=1)))
        if len(sums) == 1:
            return loss, *sums[0]
        in_coefficients, in_intercept = (np.sum(parts, axis=0, dtype=float) for parts in zip(*sums, strict=True))
        return loss, in_coefficients, in_intercept
