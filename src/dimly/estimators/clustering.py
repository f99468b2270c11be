"""`WeakClustering`: the end of the continuum where no row has a label."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClusterMixin

from dimly import progress
from dimly.arrays import Array
from dimly.errors import DimlyError, check_choice, listed, shown, warn, worded
from dimly.estimators.base import WeakEstimator, encoder_for, settings_of, state_of, training_table, whole_number
from dimly.fitting.clustering import Clustering, with_shares
from dimly.fitting.state import FitState
from dimly.kinds.bounds import balance
from dimly.kinds.pairs import refuse_broken_chains
from dimly.parallel import single_threaded_blas
from dimly.simplex.losses import ProperLoss
from dimly.simplex.sets import Box
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, resolve


class WeakClustering(ClusterMixin, WeakEstimator[FitState]):  # type: ignore[misc]
    """Clustering as the easiest classification problem that the data can pose.

    It lowers every row's entropy (eq. 23) under a smooth model, while a heavy balance keeps the clusters' shares
    near those asked for, or else near those of the communities in the rows' neighbour graph.

    Parameters
    ----------
    n_clusters : How many clusters, or "auto" to find their number.
    balance : "auto", for any sizes; "uniform"; or a share or a pair `(lower, upper)` for each cluster, as a list, a
        mapping or a `Box`. Bounds hold exactly in `labels_`, and shares are aimed at. Only a mixture can do with None.
    model : "graph", "linear", "kernel", "laplacian" or "mixture".
    principle : "min_entropy" anneals all the way to eq. 24. For a mixture that is classification maximum
        likelihood.
    n_init : Starts, of which the one with the lowest objective is kept. A quick effort makes at most three.
    init : A cluster for each row to start from, instead.
    loss, alpha, covariance, max_iter, random_state, verbose, embed, images, effort : As for `WeakClassifier`.

    Attributes
    ----------
    n_clusters_ : The number of clusters.
    labels_ : The training rows' clusters.
    probabilities_ : Their probabilities, by row and cluster.

    Examples
    --------
    >>> import dimly
    >>> labels = dimly.WeakClustering(2).fit_predict([[0], [0.1], [0.2], [5], [5.1], [5.2]])
    >>> (labels == labels[0]).tolist()
    [True, True, True, False, False, False]
    """

    def __init__(
        self,
        n_clusters: int | str = 8,
        balance: Any = "auto",
        model: str = "graph",
        *,
        principle: str = "auto",
        loss: str | ProperLoss = "log",
        alpha: float | str = "auto",
        covariance: str = "full",
        n_init: int = 10,
        init: Any = None,
        max_iter: int = 2000,
        random_state: Any = 0,
        verbose: bool = False,
        embed: Any = None,
        images: Any = None,
        effort: str = "normal",
    ) -> None:
        self.n_clusters = n_clusters
        self.balance = balance
        self.model = model
        self.principle = principle
        self.loss = loss
        self.alpha = alpha
        self.covariance = covariance
        self.n_init = n_init
        self.init = init
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose
        self.embed = embed
        self.images = images
        self.effort = effort

    def fit(self, X: Any, y: Any = None, *, adjacency: Any = None) -> Self:
        """Cluster the rows of X. `y` may be `dimly.pairs`, and labels are ignored.

        With `adjacency`, a rows-by-rows matrix of weights, X may be None.
        """
        if isinstance(self.model, str) and self.model == "trees":
            raise DimlyError("model='trees' cannot do clustering: with no labels, no split is better. Use 'graph'.")
        check_choice("model", self.model, ("graph", "linear", "kernel", "laplacian", "mixture"))
        table = training_table(X, None if adjacency is None else np.shape(adjacency)[0])
        n_rows, n_clusters = table.shape[0], self._given_number()
        if n_rows < max(n_clusters or 0, 2):
            raise DimlyError(
                f"X has n_samples={n_rows}, too few for n_clusters={self.n_clusters}. Ask for fewer clusters."
            )
        settings, n_init = settings_of(self, [], adjacency, n_rows), whole_number("n_init", self.n_init, 1)
        with progress.printed(self.verbose), single_threaded_blas():
            state = self._clustered(
                Clustering(encoder_for(self, table), table, settings, n_init), n_rows, n_clusters, y
            )
            self.state_ = state.with_reference(table, np.ones(n_rows, dtype=bool))
        if (found := len(np.unique(self.labels_))) < self.n_clusters_:
            warn(f"Only {found} of the {self.n_clusters_} clusters have rows. Ask for fewer clusters, or lower alpha.")
        if not self.converged_:
            warn(f"The clustering has not converged in max_iter={self.max_iter} iterations. Raise max_iter.")
        return self

    def _given_number(self) -> int | None:
        """Return the number of clusters, or None if it is to be found."""
        if not isinstance(self.n_clusters, str):
            return whole_number("n_clusters", self.n_clusters, 1)
        check_choice("n_clusters", self.n_clusters, ["auto"])
        if self.init is not None or not isinstance(self.balance, str | None):
            number = worded("n_clusters", "-k")
            raise DimlyError(f"A start, or a share for each cluster, needs the number of clusters. Give {number}.")
        return None

    def _clustered(self, clustering: Clustering, n_rows: int, n_clusters: int | None, y: Any) -> FitState:
        found = None if n_clusters else clustering.communities.best()
        n_clusters = n_clusters or int(cast(Array, found).max()) + 1
        evidence, start = self._evidence(n_rows, n_clusters, y), self._start(n_rows, n_clusters)
        if not (isinstance(self.balance, str) and self.balance == "auto") or self.model == "mixture":
            return clustering.fit(evidence, start, self._bounds(evidence))
        if start is not None or n_clusters == 1:
            sizes = np.ones(1) if start is None else np.bincount(start, minlength=n_clusters)
            return clustering.fit(with_shares(evidence, sizes), start)
        return clustering.of_free_sizes(evidence, found)

    @property
    def n_clusters_(self) -> int:
        return len(state_of(self).classes)

    def fit_predict(self, X: Any, y: Any = None, *, adjacency: Any = None) -> Array:
        """`labels_`, after `fit`."""
        return self.fit(X, y, adjacency=adjacency).labels_

    @property
    def labels_(self) -> Array:
        state = state_of(self)
        return np.asarray((state.posterior if len(state.posterior) else state.probabilities).argmax(axis=1))

    def _evidence(self, n_rows: int, n_clusters: int, y: Any) -> Evidence:
        evidence = self._balance(n_rows, n_clusters)
        if not isinstance(y, Supervision) or n_clusters == 1:
            return evidence
        if others := [source.where for source in y.sources if source.ties_rows]:
            warn(
                f"A clustering learns only from pairs, and ignores {listed(others)}. To use them, fit a WeakClassifier."
            )
        y = replace(y, sources=tuple(replace(source, classes=()) for source in y.sources if not source.ties_rows))
        linked = resolve(y, n_rows, evidence.classes).sources if y.sources else ()
        refuse_broken_chains(linked, np.full(n_rows, -1))
        return evidence.with_sources([*evidence.sources, *linked])

    def _bounds(self, evidence: Evidence) -> Array | None:
        """Those that were given as bounds. Shares are only aimed at."""
        if isinstance(self.balance, str | None) or len(evidence.classes) == 1:
            return None
        box = evidence.sources[0].allowed_sets()
        assert isinstance(box, Box)
        given: Any = {} if isinstance(self.balance, Box) else self.balance
        given = given if isinstance(given, Mapping) else dict(enumerate(given))
        is_bound = np.array([np.ndim(given.get(k, given.get(str(k), (0, 1)))) == 1 for k in evidence.classes])
        return np.where(is_bound, [box.lower[0], box.upper[0]], [[0], [1]]) if is_bound.any() else None

    def _balance(self, n_rows: int, n_clusters: int) -> Evidence:
        shares, clusters = self.balance, tuple(range(n_clusters))
        if shares is None or (isinstance(shares, str) and shares == "auto"):
            return Evidence(n_rows, clusters, ())
        if isinstance(shares, str):
            check_choice("balance", shares, ["auto", "uniform"])
            shares = [1 / n_clusters] * n_clusters
        elif isinstance(shares, Box):
            shares = list(zip(shares.lower, shares.upper, strict=True))
        if not isinstance(shares, Mapping):
            if not hasattr(shares, "__len__") or len(shares) != n_clusters:
                raise DimlyError(
                    f"balance={shown(self.balance)}. Give a share or a pair for each of {n_clusters} clusters."
                )
            shares = dict(enumerate(shares))
        y = balance(shares, classes=clusters)
        return resolve(y, n_rows) if n_clusters > 1 else Evidence(n_rows, clusters, tuple(y.named_sources()))

    def _start(self, n_rows: int, n_clusters: int) -> Array | None:
        if self.init is None:
            return None
        start = np.asarray(self.init)
        if start.shape != (n_rows,) or not np.isin(start, range(n_clusters)).all():
            raise DimlyError(f"init must give each of the {n_rows:,} rows a cluster from 0 to {n_clusters - 1}.")
        return start.astype(int)

    def predict_membership(self, X: Any) -> Array:
        """Probabilities by row and cluster."""
        return self._probabilities(X)

    def predict(self, X: Any) -> Array:
        """The cluster of each row. It does not depend on the other rows that are given with it."""
        return np.asarray(self._probabilities(X).argmax(axis=1))
