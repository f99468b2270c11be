"""Communities of a nearest-neighbour graph: clusters of any sizes, whose number need not be known."""

from functools import cached_property

import numpy as np
import sklearn  # It imports its parts on first use, and predicting seldom needs these.
from scipy import sparse

from dimly.arrays import Array, Matrix
from dimly.models.neighbours import distinct_rows

# Communities are sought among this many rows at most. Their scale then does not depend on the table's length.
SAMPLE_ROWS = 4000
_NEIGHBOURS = 15
# Short texts share too few words to be compared by those, so sparse rows are reduced to so many axes.
_AXES = 50
# The resolutions of the modularity that are tried, from few large communities to many small ones.
_RESOLUTIONS = 2 ** np.arange(-2.5, 1.6, 0.5)
_SILHOUETTE_ROWS = 2000


def dense_points(X: Matrix) -> Array:
    """Return rows as points whose distances mean something."""
    if not sparse.issparse(X):
        return np.asarray(X[:], dtype=float)
    if min(X.shape) <= _AXES:
        return np.asarray(X.toarray(), dtype=float)
    reduced = sklearn.decomposition.TruncatedSVD(_AXES, random_state=0).fit_transform(X)
    return np.asarray(sklearn.preprocessing.normalize(reduced), dtype=float)


class Communities:
    """Partitions of some rows by Leiden's method (Traag, Waltman and van Eck, 2019). Each numbers the rows' clusters.

    Identical rows are one node, since they would otherwise be a community by themselves.
    """

    def __init__(self, X: Matrix, seed: int = 0, adjacency: Matrix = None) -> None:
        """With an `adjacency` matrix, that is the graph, and X may have no columns."""
        self._seed, points = seed, dense_points(X)
        if adjacency is None:
            self._firsts, self._node = distinct_rows(points, np.random.default_rng(0))
            adjacency = _neighbour_graph(points[self._firsts])
        else:
            self._firsts = self._node = np.arange(len(points))
        self.points, self._graph = points, sparse.csr_matrix(adjacency)

    def at(self, resolution: float) -> Array:
        """Return the communities at one resolution."""
        from sknetwork.clustering import Leiden

        if not self._graph.nnz:
            return self._node
        leiden = Leiden(
            resolution=resolution, random_state=self._seed % 2**31, return_probs=False, return_aggregate=False
        )
        return np.asarray(leiden.fit_predict(self._graph)[self._node])

    @cached_property
    def by_resolution(self) -> list[Array]:
        return list(map(self.at, _RESOLUTIONS))

    def score(self, labels: Array) -> float:
        """Return the silhouette; or without features the modularity, though that favours equal sizes."""
        return self.silhouette(labels) if self.points.shape[1] else self.modularity(labels)

    def best(self) -> Array:
        """Return the partition with the highest score."""
        return max(self.by_resolution, key=self.score)

    def like(self, classes: Array) -> Array:
        """Return the partition whose scale is that of the known `classes`, with -1 for a row that has none."""
        coarser = [self.at(resolution) for resolution in _RESOLUTIONS[0] / np.array([8, 4, 2])]
        known, agreement = classes >= 0, sklearn.metrics.adjusted_rand_score
        return max([*coarser, *self.by_resolution], key=lambda found: agreement(classes[known], found[known]))

    def of_count(self, n_clusters: int) -> Array:
        """Return so many clusters: finer communities, merged. Of several tries, that with the highest modularity."""
        finer = [found for found in self.by_resolution if found.max() + 1 >= n_clusters][:4]
        for resolution in _RESOLUTIONS[-1] * 2.0 ** np.arange(1, 10) if not finer else ():
            if (found := self.at(resolution)).max() + 1 >= n_clusters:
                finer = [found]
                break
        merged = (
            self._merged(found, n_clusters, by_pair) for found in finer or [self._node] for by_pair in (True, False)
        )
        return max(merged, key=self.modularity)

    def _merged(self, labels: Array, n_clusters: int, by_pair: bool) -> Array:
        """Join the two most linked clusters in turn: for the product of their sizes, or as a share of their links."""
        edges, group = self.edges(labels), np.arange(labels.max() + 1)
        while len(edges) > n_clusters:
            volume = edges.sum(axis=1) + 1e-12
            # Clusters with no link at all join by size, the smallest first.
            links = (edges + 1e-9) * (
                np.outer(1 / volume, 1 / volume) if by_pair else np.add.outer(1 / volume, 1 / volume)
            )
            np.fill_diagonal(links, -1)
            kept, gone = np.sort(np.unravel_index(links.argmax(), links.shape))
            edges[kept] += edges[gone]
            edges[:, kept] += edges[:, gone]
            edges = np.delete(np.delete(edges, gone, axis=0), gone, axis=1)
            group = np.where(group == gone, kept, group - (group > gone))
        return np.asarray(group[labels])

    def edges(self, labels: Array) -> Array:
        """Return the share of all edges that joins each two clusters."""
        members = sparse.csr_array(
            (np.ones(len(self._firsts)), (labels[self._firsts], np.arange(len(self._firsts)))),
            (labels.max() + 1, len(self._firsts)),
        )
        return np.asarray((members @ self._graph @ members.T).toarray() / max(self._graph.sum(), 1e-300))

    def cut(self, labels: Array) -> float:
        """Return the share of the edges that join two clusters."""
        return float((edges := self.edges(labels)).sum() - edges.trace())

    def modularity(self, labels: Array) -> float:
        """Return the share of the edges within clusters, less what their sizes alone would give."""
        edges = self.edges(labels)
        return float(edges.trace() - np.sum(edges.sum(axis=1) ** 2))

    @cached_property
    def _distances(self) -> tuple[Array, Array]:
        rows = np.random.default_rng(0).permutation(self._firsts)[:_SILHOUETTE_ROWS]
        return rows, sklearn.metrics.pairwise_distances(self.points[rows])

    def silhouette(self, labels: Array) -> float:
        """Return the mean silhouette, from -1 to 1. That of a single cluster is 0."""
        rows, distances = self._distances
        if not 1 < len(np.unique(labels[rows])) < len(rows):
            return 0.0
        return float(sklearn.metrics.silhouette_score(distances, labels[rows], metric="precomputed"))


def _neighbour_graph(points: Array) -> Matrix:
    """Join each point to its nearest, and count twice those that are each other's. Tiny data get fewer."""
    if (count := min(_NEIGHBOURS, int(np.sqrt(len(points))), len(points) - 1)) < 1:
        return sparse.csr_array((len(points), len(points)))
    directed = sklearn.neighbors.kneighbors_graph(points, count)
    return directed + directed.T
