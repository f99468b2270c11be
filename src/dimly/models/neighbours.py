"""The nearest-neighbour graph, and the way from it to new rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sklearn  # It imports its parts on first use, and predicting seldom needs this one.
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, first
from dimly.errors import DimlyError, RowError
from dimly.models.base import Predictor
from dimly.progress import logger

_CHUNK = 20_000


def neighbour_count(n_points: int) -> int:
    """Ten; fewer on tiny data, where ten would join every cluster to every other."""
    return min(int(np.clip(round(np.sqrt(n_points) / 2), 2, 10)), n_points - 1)


def distinct_rows(X: Matrix, rng: np.random.Generator) -> tuple[Array, Array]:
    """The first of each distinct row, in order; and each row's number among those."""
    probes = rng.normal(size=X.shape[1])
    # Unlike a BLAS product, these give equal rows equal results to the last bit.
    keys = X @ probes if sparse.issparse(X) else np.einsum("ij,j->i", X[:], probes)
    _, firsts, number = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(firsts), np.argsort(np.argsort(firsts))[number]


class Index:
    """Points that can be searched for the nearest to a row."""

    def __init__(self, points: Matrix) -> None:
        self.points = points.astype(float)
        tree = not sparse.issparse(points) and points.shape[1] <= 8
        self._search = sklearn.neighbors.NearestNeighbors(algorithm="kd_tree" if tree else "brute").fit(self.points)

    def nearest(self, X: Matrix, count: int) -> tuple[Array, Array]:
        """The numbers of each row's nearest points, and their squared distances, nearest first."""
        numbers = np.empty((X.shape[0], count), dtype=np.intp)
        squares = np.empty((X.shape[0], count))
        for start in range(0, X.shape[0], _CHUNK):
            if X.shape[0] > _CHUNK:
                logger.info(
                    f"Finding neighbours: {start:,} of {X.shape[0]:,} rows", extra={"done": start, "total": X.shape[0]}
                )
            rows, part = X[start : start + _CHUNK].astype(float), slice(start, start + _CHUNK)
            numbers[part] = self._search.kneighbors(rows, count, return_distance=False)
            # The search's own distances are too rough to tell an exact match.
            for j in range(count):
                gap = rows - self.points[numbers[part, j]]
                squares[part, j] = (gap * gap).sum(axis=1)
        order = np.lexsort((numbers, squares))
        return np.take_along_axis(numbers, order, axis=1), np.take_along_axis(squares, order, axis=1)

    def adjacency(self) -> Matrix:
        """Each point joined to its neighbours with weight `exp(-4 d² / d_k²)`, averaged with its transpose."""
        n_points = self.points.shape[0]
        count = neighbour_count(n_points)
        numbers, squares = self.nearest(self.points, count + 1)
        others = np.argsort(numbers == np.arange(n_points)[:, None], axis=1, kind="stable")[:, :count]
        numbers = np.take_along_axis(numbers, others, axis=1)
        squares = np.take_along_axis(squares, others, axis=1)
        directed = _as_matrix(numbers, _affinities(squares), n_points)
        return (directed + directed.T) / 2

    def interpolation(self, X: Matrix) -> tuple[Matrix, Array]:
        """Weights that average each row's neighbours, or pick its exact match; and whether it has one."""
        n_points = self.points.shape[0]
        numbers, squares = self.nearest(X, max(neighbour_count(n_points), 1))
        # Training rows may have been rounded to float32.
        same = squares <= 1e-13 * X.shape[1]
        weights = np.where(same[:, :1], same, _affinities(squares))
        return _as_matrix(numbers, weights / weights.sum(axis=1, keepdims=True), n_points), same[:, 0]


def _affinities(squares: Array) -> Array:
    return np.asarray(np.exp(-4 * squares / np.maximum(squares[:, -1:], 1e-300)))


def _as_matrix(numbers: Array, weights: Array, n_points: int) -> Matrix:
    starts = np.arange(len(numbers) + 1) * numbers.shape[1]
    return sparse.csr_array((weights.ravel(), numbers.ravel(), starts), shape=(len(numbers), n_points))


def checked_adjacency(adjacency: Any, n_rows: int) -> Matrix:
    """The user's own graph as a symmetric sparse matrix without loops."""
    try:
        matrix = sparse.coo_array(adjacency, dtype=float)
    except (TypeError, ValueError) as error:
        raise DimlyError("adjacency must be a square matrix of numbers, with a row for each row of X.") from error
    if matrix.shape != (n_rows, n_rows):
        raise DimlyError(f"adjacency has shape {matrix.shape}, but there are {n_rows:,} rows. Make it rows by rows.")
    wrong = ~(np.isfinite(matrix.data) & (matrix.data >= 0))
    if wrong.any():
        raise RowError("adjacency, {row}: a weight is negative or not finite. Use 0 or more.", matrix.row[first(wrong)])
    edges = (matrix.row != matrix.col) & (matrix.data > 0)
    matrix = sparse.csr_array((matrix.data[edges], (matrix.row[edges], matrix.col[edges])), shape=matrix.shape)
    return (matrix + matrix.T) / 2


@stored("neighbour_scores")
@dataclass(frozen=True)
class NeighbourScores(Predictor):
    """Scores at the graph's points. A new row takes its neighbours' average, unless the model is transductive."""

    points: Matrix
    point_scores: Array
    transductive: bool

    @cached_property
    def _index(self) -> Index:
        return Index(self.points)

    def scores(self, X: Matrix) -> Array:
        if X.shape[1] == 0:
            raise DimlyError(
                "This model was fitted on a graph with no features, so it has only its own rows: see posterior_."
            )
        weights, known = self._index.interpolation(X)
        if self.transductive and not known.all():
            raise RowError(
                "model='laplacian' is transductive, and {row} was not among its training rows. "
                "Fit it with the new rows as unlabelled ones, or use model='graph'.",
                first(~known),
            )
        return np.ascontiguousarray((weights @ self.point_scores.T).T)
