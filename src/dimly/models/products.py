"""Define the linear predictor, and the fast matrix products that give its loss and gradient."""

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
_SMALL_PRODUCT = 1_000_000
# The fewest rows for which a chunk is worthwhile.
_MIN_CHUNK_ROWS = 32
# A sparse matrix with more non-zeros than this is multiplied on several threads.
_THREADED_ENTRIES = 200_000


@stored("linear")
@dataclass(frozen=True)
class Linear(Predictor):
    """A fitted linear model, with `coefficients` of shape (n_classes, n_columns)."""

    coefficients: Array
    intercept: Array

    def scores(self, X: Matrix) -> Array:
        """Return `X @ coefficients.T + intercept`, transposed to shape (n_classes, n_rows)."""
        return np.asarray(np.ascontiguousarray((X @ self.coefficients.T).T) + self.intercept[:, None])

    def on_raw(self, numbers: Numbers) -> "Linear":
        """Return the equivalent model on the raw columns, before `numbers` centred and scaled them."""
        coefficients = self.coefficients * numbers.scale
        return Linear(coefficients, self.intercept - coefficients @ numbers.centre)


def _chunks(rows: Array, n_classes: int) -> Array:
    """Return the leading rows as a stack of equally sized small matrices. The caller handles the remainder."""
    size = _SMALL_PRODUCT // max(rows.shape[1] * n_classes, 1)
    count = len(rows) // size if size >= _MIN_CHUNK_ROWS else 0
    return rows[: count * size].reshape(count, size, rows.shape[1])


def _scores(rows: Array, by_column: Array) -> Array:
    """Return `(rows @ by_column).T`, computed in chunks. `by_column` is the transposed coefficient matrix."""
    stack = _chunks(rows, by_column.shape[1])
    scores = np.empty((by_column.shape[1], len(rows)), rows.dtype)
    end = stack.shape[0] * stack.shape[1]
    if end:
        scores[:, :end] = (stack @ by_column).reshape(end, -1).T
    scores[:, end:] = (rows[end:] @ by_column).T
    return scores


def _gradient(rows: Array, score_gradient: Array) -> Array:
    """Return `score_gradient @ rows`, the gradient with respect to the coefficients, computed in chunks."""
    stack = _chunks(rows, len(score_gradient))
    end = stack.shape[0] * stack.shape[1]
    total = score_gradient[:, end:] @ rows[end:]
    if end:
        total += (score_gradient[:, :end].reshape(len(score_gradient), len(stack), -1).transpose(1, 0, 2) @ stack).sum(
            axis=0
        )
    return np.asarray(total)


class _ThreadedSparse:
    """A sparse matrix that is split by rows, so that its products run on several threads."""

    def __init__(self, matrix: Matrix) -> None:
        count = n_threads() if matrix.nnz > _THREADED_ENTRIES else 1
        ends = np.searchsorted(matrix.indptr, matrix.nnz * np.arange(1, count) / count)
        self._parts = [matrix[a:b] for a, b in pairwise([0, *ends, None])] if count > 1 else [matrix]

    def __matmul__(self, dense: Array) -> Array:
        dense = np.ascontiguousarray(dense)
        return np.concatenate(thread_map(lambda part: part @ dense, self._parts))


class BlockedRows:
    """The features of the rows that an objective covers, arranged in the objective's blocks.

    A small set of texts uses few of the words. In that case only the `columns` in use are kept, since the others'
    weights are 0. `columns` is None if all are kept.
    """

    columns: Array | None = None
    _sparse: tuple[_ThreadedSparse, _ThreadedSparse] | None = None

    def __init__(self, X: Matrix, objective: Objective, width: int | None = None) -> None:
        """Arrange X by the objective's blocks. With `width`, keep only that many leading columns."""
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
            self._sparse = _ThreadedSparse(rows), _ThreadedSparse(rows.T.tocsr())
            self._ends = np.cumsum([0] + [len(block.rows) for block in objective.blocks])
        else:
            blocks = objective.blocks
            self._dense = thread_map(lambda block: np.ascontiguousarray(X[block.selector]), blocks, len(blocks) > 8)

    def loss_and_gradient(self, objective: Objective, model: Linear) -> tuple[float, Array, Array]:
        """Return a linear model's loss, and its gradients with respect to the coefficients and the intercept."""
        if self._numbers is None:
            return self._stored_loss_and_gradient(objective, model)
        loss, raw_gradient, intercept_gradient = self._stored_loss_and_gradient(objective, model.on_raw(self._numbers))
        return (
            loss,
            (raw_gradient - np.outer(intercept_gradient, self._numbers.centre)) * self._numbers.scale,
            intercept_gradient,
        )

    def _stored_loss_and_gradient(self, objective: Objective, model: Linear) -> tuple[float, Array, Array]:
        """Return the loss and its gradients by coefficients and by intercepts, for a model on the unscaled columns."""
        coefficients = model.coefficients.astype(self.dtype, copy=False)
        intercept = model.intercept.astype(self.dtype)
        if not objective.blocks:
            return 0.0, np.zeros_like(coefficients), np.zeros_like(intercept)
        if self._sparse is not None:
            scores, ends = self._sparse[0] @ coefficients.T, self._ends
            gradient = np.empty_like(scores)

            def store_gradient(block: int, part: Array) -> Array:
                """Store a block's gradient by row, and return its sum for the intercept."""
                gradient[ends[block] : ends[block + 1]] = part.T
                return np.asarray(part.sum(axis=1))

            loss, totals = objective.evaluate(
                lambda i: np.add(scores[ends[i] : ends[i + 1]].T, intercept[:, None], order="C"), store_gradient
            )
            return loss, (self._sparse[1] @ gradient).T, np.sum(totals, axis=0, dtype=float)

        by_column = np.ascontiguousarray(coefficients.T)

        def scores_of(block: int) -> Array:
            """Return a block's scores, including the intercept."""
            scores = _scores(self._dense[block], by_column)
            scores += intercept[:, None]
            return np.asarray(scores)

        loss, sums = objective.evaluate(scores_of, lambda i, g: (_gradient(self._dense[i], g), g.sum(axis=1)))
        if len(sums) == 1:
            return loss, *sums[0]
        coefficient_gradient, intercept_gradient = (
            np.sum(parts, axis=0, dtype=float) for parts in zip(*sums, strict=True)
        )
        return loss, coefficient_gradient, intercept_gradient
