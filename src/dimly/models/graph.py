"""Define the graph model: a linear model on the smoothest eigenvectors of a neighbour graph's Laplacian."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import ArpackNoConvergence, eigsh

from dimly.arrays import Array, Matrix, indices_by_key
from dimly.models.base import Predictor, Traits
from dimly.models.coordinates import Moments
from dimly.models.linear import LinearLearner
from dimly.models.neighbours import NeighbourIndex, NeighbourScores, distinct_rows
from dimly.models.products import Linear
from dimly.progress import logger


def spectral_features(adjacency: Matrix, n_classes: int, n_vectors: int, rng: np.random.Generator) -> Matrix:
    """Return a spectral embedding of a graph, with one row for each node.

    The columns are the normalised Laplacian's null vectors, one for each connected component, and its next `n_vectors`
    eigenvectors. Each is multiplied by `D^(-1/2)` and scaled by `λ_K / (λ + λ_K)`, where D holds the degrees, λ is the
    eigenvalue and K is `n_classes`.
    """
    degree = np.asarray(adjacency.sum(axis=1))
    degree[degree == 0] = degree.mean() or 1.0
    inverse_root = sparse.diags_array(degree**-0.5)
    normalised = sparse.csr_array(inverse_root @ adjacency @ inverse_root)
    n_components, component = connected_components(adjacency, directed=False)
    volume = np.bincount(component, degree)
    nodes = np.arange(len(degree))
    columns = [sparse.csc_array((volume[component] ** -0.5, (nodes, component)), shape=(len(nodes), n_components))]
    # One component at a time, since the solver silently misses repeated null vectors.
    eigenpairs = [
        (value, members, vector)
        for members in indices_by_key(component)
        if len(members) > 1
        for value, vector in zip(*_smallest_eigenpairs(normalised[members][:, members], n_vectors, rng), strict=True)
    ]
    eigenpairs = sorted(eigenpairs, key=lambda entry: entry[0])[:n_vectors]
    for value, members, vector in eigenpairs:
        knee = eigenpairs[min(n_classes, len(eigenpairs)) - 1][0]
        data = vector * degree[members] ** -0.5 * knee / (value + knee)
        columns.append(sparse.csc_array((data, members, [0, len(members)]), shape=(len(nodes), 1)))
    features = sparse.hstack(columns, format="csr")
    return features.toarray() if n_components <= 100 else features


def _smallest_eigenpairs(normalised: Matrix, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return a connected graph's `count` smallest non-zero Laplacian eigenvalues, and the eigenvectors as rows.

    `normalised` is the normalised adjacency matrix, whose eigenvalues are 1 minus the Laplacian's.
    """
    size = normalised.shape[0]
    if size <= max(4 * count, 400):
        values, vectors = np.linalg.eigh(normalised.toarray())
    else:
        try:
            values, vectors = eigsh(
                normalised.astype(np.float32),
                count + 1,
                which="LA",
                tol=1e-3,
                v0=rng.normal(size=size).astype(np.float32),
                maxiter=300,
            )
            # Single precision finds the vectors well enough, but not the eigenvalues' distance from 1.
            vectors = vectors / np.linalg.norm(vectors.astype(float), axis=0)
            values = np.einsum("ij,ij->j", vectors, normalised @ vectors)
        except ArpackNoConvergence:
            # The eigenvalues of a long, thin graph crowd together; but such a graph is cheap to factorise.
            values, vectors = eigsh(normalised.tocsc(), count + 1, sigma=1 + 1e-9, v0=rng.normal(size=size))
    order = np.argsort(-values)[1 : count + 1]
    return np.maximum(1 - values[order], 1e-12), vectors[:, order].T


class GraphLearner(LinearLearner):
    """A linear model on spectral features of the rows' neighbour graph, scaled to a total variance of 1."""

    traits = Traits(uses_graph=True)

    def __init__(
        self,
        X: Matrix,
        n_classes: int,
        rng: np.random.Generator,
        adjacency: Matrix = None,
        detail: float = 1.0,
        max_points: int = 30_000,
    ) -> None:
        """Build the graph, unless `adjacency` is given, and compute the features.

        `detail` multiplies the number of eigenvectors. With more than `max_points` distinct rows, the graph is built on
        a sample, and the other rows' features are interpolated as for new rows.
        """
        logger.info("Building the graph")
        points_to_rows: Matrix = None
        self.points = X[:]
        if adjacency is None:
            first_rows, point_of_row = distinct_rows(X, rng)
            is_sampled = len(first_rows) > max_points
            self.points = X[np.sort(rng.permutation(first_rows)[:max_points]) if is_sampled else first_rows]
            index = NeighbourIndex(self.points)
            adjacency = index.adjacency()
            points_to_rows = (
                index.interpolation(X)[0]
                if is_sampled
                else sparse.eye_array(len(first_rows), format="csr")[point_of_row]
            )
        logger.info("Computing features from the neighbour graph")
        self.point_features = spectral_features(adjacency, n_classes, round(detail * max(60, 2 * n_classes)), rng)
        self.point_features = self.point_features.astype(np.float32 if X.shape[0] > 5000 else float)
        features = (
            self.point_features
            if points_to_rows is None
            else points_to_rows.astype(self.point_features.dtype) @ self.point_features
        )
        scale = Moments.of(features, whiten=False).total_variance ** -0.5
        self.point_features = self.point_features * scale
        super().__init__(features * scale)

    def predictor(self, head: Linear) -> Predictor:
        """Return a predictor that interpolates the scores of the graph's points."""
        return NeighbourScores(self.points, head.scores(self.point_features), transductive=False)
