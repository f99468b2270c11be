"""Cluster rows by community detection on a nearest-neighbour graph, for any number and sizes of clusters."""

from functools import cached_property

import numpy as np
import sklearn  # It imports its parts on first use, and predicting seldom needs these.
from scipy import sparse

from dimly.arrays import Array, Matrix
from dimly.models.neighbours import distinct_rows

# The most rows to cluster. With a fixed sample size, the communities' scale does not depend on the table's length.
SAMPLE_ROWS = 4000
_NEIGHBOURS = 15
# Short texts share too few words to compare directly, so sparse rows are reduced to this many SVD components.
_SVD_COMPONENTS = 50
# The resolutions of the modularity that are tried, from few large communities to many small ones.
_RESOLUTIONS = 2 ** np.arange(-2.5, 1.6, 0.5)
_SILHOUETTE_ROWS = 2000


def dense_points(X: Matrix) -> Array:
    """Return the rows as dense points for distance computations. Wide sparse rows get an SVD and unit length."""
    if not sparse.issparse(X):
        return np.asarray(X[:], dtype=float)
    if min(X.shape) <= _SVD_COMPONENTS:
        return np.asarray(X.toarray(), dtype=float)
    reduced = sklearn.decomposition.TruncatedSVD(_SVD_COMPONENTS, random_state=0).fit_transform(X)
    return np.asarray(sklearn.preprocessing.normalize(reduced), dtype=float)


class Communities:
    """Clusterings of some rows by the Louvain algorithm (Blondel, Guillaume, Lambiotte and Lefebvre, 2008).

    A clustering is an array with each row's cluster number. Identical rows share one node of the graph, since they
    would otherwise form a community by themselves.
    """

    def __init__(self, X: Matrix, adjacency: Matrix = None) -> None:
        """Build the nearest-neighbour graph of X, or use `adjacency`, in which case X may have no columns."""
        points = dense_points(X)
        if adjacency is None:
            self._node_rows, self._node_of_row = distinct_rows(points, np.random.default_rng(0))
            adjacency = _neighbour_graph(points[self._node_rows])
        else:
            self._node_rows = self._node_of_row = np.arange(len(points))
        self.points, self._graph = points, sparse.csr_matrix(adjacency)

    def at_resolution(self, resolution: float) -> Array:
        """Return each row's community at one resolution. A higher resolution gives smaller communities."""
        # The same library's Leiden draws from C's global generator, so no seed would make it repeatable.
        from sknetwork.clustering import Louvain

        if not self._graph.nnz:
            return self._node_of_row
        louvain = Louvain(resolution=resolution, return_probs=False, return_aggregate=False)
        return np.asarray(louvain.fit_predict(self._graph)[self._node_of_row])

    @cached_property
    def by_resolution(self) -> list[Array]:
        """The clusterings at the standard resolutions, from coarse to fine."""
        return list(map(self.at_resolution, _RESOLUTIONS))

    def score(self, labels: Array) -> float:
        """Return a clustering's silhouette or, without features, its modularity, which favours equal sizes."""
        return self.silhouette(labels) if self.points.shape[1] else self.modularity(labels)

    def best(self) -> Array:
        """Return the clustering with the highest `score` among the standard resolutions."""
        return max(self.by_resolution, key=self.score)

    def best_match(self, classes: Array) -> Array:
        """Return the clustering that best matches the known `classes` by adjusted Rand index. -1 means unknown."""
        coarser = [self.at_resolution(resolution) for resolution in _RESOLUTIONS[0] / np.array([8, 4, 2])]
        known, agreement = classes >= 0, sklearn.metrics.adjusted_rand_score
        return max([*coarser, *self.by_resolution], key=lambda labels: agreement(classes[known], labels[known]))

    def with_n_clusters(self, n_clusters: int) -> Array:
        """Return a clustering with `n_clusters` clusters, made by merging finer communities.

        Several starting resolutions and both merging rules are tried, and the highest modularity wins.
        """
        finer = [labels for labels in self.by_resolution if labels.max() + 1 >= n_clusters][:4]
        for resolution in _RESOLUTIONS[-1] * 2.0 ** np.arange(1, 10) if not finer else ():
            if (labels := self.at_resolution(resolution)).max() + 1 >= n_clusters:
                finer = [labels]
                break
        merged = (
            self._merge_clusters(labels, n_clusters, by_pair)
            for labels in finer or [self._node_of_row]
            for by_pair in (True, False)
        )
        return max(merged, key=self.modularity)

    def _merge_clusters(self, labels: Array, n_clusters: int, by_pair: bool) -> Array:
        """Return new labels, after merging the two most strongly linked clusters until `n_clusters` remain.

        With `by_pair`, the links between two clusters are measured relative to the product of their total degrees.
        Otherwise they are measured as a share of each cluster's links.
        """
        edges, group = self.edge_shares(labels), np.arange(labels.max() + 1)
        while len(edges) > n_clusters:
            volume = edges.sum(axis=1) + 1e-12
            # Clusters with no link at all join by size, the smallest first.
            links = (edges + 1e-9) * (
                np.outer(1 / volume, 1 / volume) if by_pair else np.add.outer(1 / volume, 1 / volume)
            )
            np.fill_diagonal(links, -1)
            kept, absorbed = np.sort(np.unravel_index(links.argmax(), links.shape))
            edges[kept] += edges[absorbed]
            edges[:, kept] += edges[:, absorbed]
            edges = np.delete(np.delete(edges, absorbed, axis=0), absorbed, axis=1)
            group = np.where(group == absorbed, kept, group - (group > absorbed))
        return np.asarray(group[labels])

    def edge_shares(self, labels: Array) -> Array:
        """Return a square matrix with the share of all edge weight that joins each pair of clusters."""
        members = sparse.csr_array(
            (np.ones(len(self._node_rows)), (labels[self._node_rows], np.arange(len(self._node_rows)))),
            (labels.max() + 1, len(self._node_rows)),
        )
        return np.asarray((members @ self._graph @ members.T).toarray() / max(self._graph.sum(), 1e-300))

    def cut_share(self, labels: Array) -> float:
        """Return the share of the edge weight that joins different clusters."""
        return float((edges := self.edge_shares(labels)).sum() - edges.trace())

    def modularity(self, labels: Array) -> float:
        """Return the modularity: the share of edges within clusters, minus the share expected from their sizes."""
        edges = self.edge_shares(labels)
        return float(edges.trace() - np.sum(edges.sum(axis=1) ** 2))

    @cached_property
    def _distances(self) -> tuple[Array, Array]:
        """A random sample of distinct rows and their pairwise distances, for computing silhouettes."""
        rows = np.random.default_rng(0).permutation(self._node_rows)[:_SILHOUETTE_ROWS]
        return rows, sklearn.metrics.pairwise_distances(self.points[rows])

    def silhouette(self, labels: Array) -> float:
        """Return the mean silhouette on a sample of rows, from -1 to 1, or 0 for a single cluster."""
        rows, distances = self._distances
        if not 1 < len(np.unique(labels[rows])) < len(rows):
            return 0.0
        return float(sklearn.metrics.silhouette_score(distances, labels[rows], metric="precomputed"))


def _neighbour_graph(points: Array) -> Matrix:
    """Return the symmetric k-nearest-neighbour graph, with weight 2 for mutual neighbours. Small data get a lower k."""
    if (count := min(_NEIGHBOURS, int(np.sqrt(len(points))), len(points) - 1)) < 1:
        return sparse.csr_array((len(points), len(points)))
    directed = sklearn.neighbors.kneighbors_graph(points, count)
    return directed + directed.T
