"""Build the nearest-neighbour graph, and interpolate from its points to new rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sklearn  # It imports its parts on first use, and predicting seldom needs this one.
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, first_true
from dimly.errors import DimlyError, RowError
from dimly.models.base import Predictor
from dimly.progress import logger

# The rows in one neighbour search.
_CHUNK = 20_000


def neighbour_count(n_points: int) -> int:
    """Return the neighbours per point: ten, or fewer on tiny data, where ten would join all the clusters."""
    return min(int(np.clip(round(np.sqrt(n_points) / 2), 2, 10)), n_points - 1)


def distinct_rows(X: Matrix, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the sorted indices of each distinct row's first occurrence, and each row's position among those.

    Rows are compared by a random projection.
    """
    probes = rng.normal(size=X.shape[1])
    # Unlike a BLAS product, these give equal rows equal results to the last bit.
    keys = X @ probes if sparse.issparse(X) else np.einsum("ij,j->i", X[:], probes)
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(first_rows), np.argsort(np.argsort(first_rows))[inverse]


class NeighbourIndex:
    """A nearest-neighbour index over a set of points."""

    def __init__(self, points: Matrix) -> None:
        self.points = points.astype(float)
        use_tree = not sparse.issparse(points) and points.shape[1] <= 8
        self._search = sklearn.neighbors.NearestNeighbors(algorithm="kd_tree" if use_tree else "brute").fit(self.points)

    def nearest(self, X: Matrix, count: int) -> tuple[Array, Array]:
        """Return the indices of each row's `count` nearest points, and their squared distances, nearest first."""
        indices = np.empty((X.shape[0], count), dtype=np.intp)
        squared_distances = np.empty((X.shape[0], count))
        for start in range(0, X.shape[0], _CHUNK):
            if X.shape[0] > _CHUNK:
                logger.info(
                    f"Finding neighbours: {start:,} of {X.shape[0]:,} rows", extra={"done": start, "total": X.shape[0]}
                )
            rows, part = X[start : start + _CHUNK].astype(float), slice(start, start + _CHUNK)
            indices[part] = self._search.kneighbors(rows, count, return_distance=False)
            # The search's own distances are too rough to tell an exact match.
            for j in range(count):
                difference = rows - self.points[indices[part, j]]
                squared_distances[part, j] = (difference * difference).sum(axis=1)
        order = np.lexsort((indices, squared_distances))
        return np.take_along_axis(indices, order, axis=1), np.take_along_axis(squared_distances, order, axis=1)

    def adjacency(self) -> Matrix:
        """Return the symmetric adjacency matrix of the points' k-nearest-neighbour graph.

        A neighbour at distance d has weight `exp(-4 d² / d_k²)`, where d_k is the distance to the k-th neighbour. The
        matrix is then averaged with its transpose.
        """
        n_points = self.points.shape[0]
        count = neighbour_count(n_points)
        indices, squared_distances = self.nearest(self.points, count + 1)
        not_self = np.argsort(indices == np.arange(n_points)[:, None], axis=1, kind="stable")[:, :count]
        indices = np.take_along_axis(indices, not_self, axis=1)
        squared_distances = np.take_along_axis(squared_distances, not_self, axis=1)
        directed = _as_matrix(indices, _affinities(squared_distances), n_points)
        return (directed + directed.T) / 2

    def interpolation(self, X: Matrix) -> tuple[Matrix, Array]:
        """Return sparse weights that interpolate from the points to the rows of X, and a mask of exact matches.

        The weights have shape (n_rows, n_points). They average a row's neighbours, or select its exact match.
        """
        n_points = self.points.shape[0]
        indices, squared_distances = self.nearest(X, max(neighbour_count(n_points), 1))
        # Training rows may have been rounded to float32.
        is_match = squared_distances <= 1e-13 * X.shape[1]
        weights = np.where(is_match[:, :1], is_match, _affinities(squared_distances))
        return _as_matrix(indices, weights / weights.sum(axis=1, keepdims=True), n_points), is_match[:, 0]


def _affinities(squared_distances: Array) -> Array:
    """Return Gaussian weights for each row's sorted neighbours, scaled by the distance to the farthest."""
    return np.asarray(np.exp(-4 * squared_distances / np.maximum(squared_distances[:, -1:], 1e-300)))


def _as_matrix(indices: Array, weights: Array, n_points: int) -> Matrix:
    """Return a sparse matrix of shape (n_rows, n_points) from each row's neighbour indices and weights."""
    starts = np.arange(len(indices) + 1) * indices.shape[1]
    return sparse.csr_array((weights.ravel(), indices.ravel(), starts), shape=(len(indices), n_points))


def validate_adjacency(adjacency: Any, n_rows: int) -> Matrix:
    """Validate a user's adjacency matrix, and return it as a symmetric sparse matrix without self-loops."""
    try:
        matrix = sparse.coo_array(adjacency, dtype=float)
    except (TypeError, ValueError) as error:
        raise DimlyError("adjacency must be a square matrix of numbers, with a row for each row of X.") from error
    if matrix.shape != (n_rows, n_rows):
        raise DimlyError(
            f"adjacency has shape {matrix.shape}, but there are {n_rows:,} rows. Give it a row and a column for each."
        )
    wrong = ~(np.isfinite(matrix.data) & (matrix.data >= 0))
    if wrong.any():
        raise RowError(
            "adjacency, {row}: a weight is negative or not finite. Use 0 or more.", matrix.row[first_true(wrong)]
        )
    edges = (matrix.row != matrix.col) & (matrix.data > 0)
    matrix = sparse.csr_array((matrix.data[edges], (matrix.row[edges], matrix.col[edges])), shape=matrix.shape)
    return (matrix + matrix.T) / 2


@stored("neighbour_scores")
@dataclass(frozen=True)
class NeighbourScores(Predictor):
    """A predictor that stores the scores of the graph's points, and interpolates them to new rows."""

    points: Matrix
    point_scores: Array
    transductive: bool

    @cached_property
    def _index(self) -> NeighbourIndex:
        """The nearest-neighbour index of the stored points."""
        return NeighbourIndex(self.points)

    def scores(self, X: Matrix) -> Array:
        """Return the weighted mean of each row's neighbours' scores, or the scores of its exact match.

        A transductive model raises DimlyError for a row that has no exact match.
        """
        if X.shape[1] == 0:
            raise DimlyError(
                "This model was fitted on a graph without features, so it cannot predict new rows. Use posterior_."
            )
        weights, has_match = self._index.interpolation(X)
        if self.transductive and not has_match.all():
            raise RowError(
                "model='laplacian' is transductive, and {row} was not among its training rows. "
                "Fit it with the new rows as unlabelled ones, or use model='graph'.",
                first_true(~has_match),
            )
        return np.ascontiguousarray((weights @ self.point_scores.T).T)
