"""Define `WeakClustering`, the scikit-learn estimator for rows that have no labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClusterMixin

from dimly import progress
from dimly.arrays import Array
from dimly.errors import DimlyError, check_choice, format_list, python_or_cli, short_repr, warn
from dimly.estimators.base import WeakEstimator, encoder_for, settings_of, state_of, training_table, whole_number
from dimly.fitting.clustering import Clustering, with_balance_from_sizes
from dimly.fitting.state import FitState
from dimly.kinds.bounds import balance
from dimly.kinds.pairs import check_pairs_consistent
from dimly.parallel import single_threaded_blas
from dimly.simplex.losses import ProperLoss
from dimly.simplex.sets import Box
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence, resolve_evidence


class WeakClustering(ClusterMixin, WeakEstimator[FitState]):  # type: ignore[misc]
    """Clustering by entropy minimisation: it finds the clusters that a smooth classifier separates most confidently.

    It lowers the entropy of every row's probabilities (the paper's eq. 23), while a heavily weighted balance keeps the
    clusters' shares near those asked for, or else near those of the communities in the rows' nearest-neighbour graph.
    A mixture maximises its own likelihood instead, and gets no balance unless one is given.

    Parameters
    ----------
    n_clusters : How many clusters, or "auto" to find their number.
    balance : "auto", for any sizes; "uniform"; or a share or a pair `(lower, upper)` for each cluster, as a list, a
        mapping or a `Box`. Bounds hold exactly in `labels_`, and shares approximately. Only a mixture allows None.
    model : "graph", "linear", "kernel", "laplacian" or "mixture".
    principle : "min_entropy" anneals all the way to eq. 24. For a mixture that is classification maximum
        likelihood.
    n_init : The number of restarts, of which the one with the lowest objective is kept. A quick effort makes at most
        three.
    init : An initial cluster for each row, in place of random restarts.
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
        n_rows, n_clusters = table.shape[0], self._checked_n_clusters()
        if n_rows < max(n_clusters or 0, 2):
            raise DimlyError(
                f"X has n_samples={n_rows}, too few for n_clusters={self.n_clusters}. Ask for fewer clusters."
            )
        settings, n_init = settings_of(self, [], adjacency, n_rows), whole_number("n_init", self.n_init, 1)
        with progress.log_to_stderr(self.verbose), single_threaded_blas():
            state = self._fit_state(
                Clustering(encoder_for(self, table), table, settings, n_init), n_rows, n_clusters, y
            )
            self.state_ = state.with_monitoring_reference(table, np.ones(n_rows, dtype=bool))
        if (n_used := len(np.unique(self.labels_))) < self.n_clusters_:
            warn(f"Only {n_used} of the {self.n_clusters_} clusters have rows. Ask for fewer clusters, or lower alpha.")
        if not self.converged_:
            warn(f"The clustering has not converged in max_iter={self.max_iter} iterations. Raise max_iter.")
        return self

    def _checked_n_clusters(self) -> int | None:
        """Return the validated `n_clusters`, or None if it is 'auto'."""
        if not isinstance(self.n_clusters, str):
            return whole_number("n_clusters", self.n_clusters, 1)
        check_choice("n_clusters", self.n_clusters, ["auto"])
        if self.init is not None or not isinstance(self.balance, str | None):
            number = python_or_cli("n_clusters", "-k")
            raise DimlyError(f"With init or a share for each cluster, the number of clusters is needed. Give {number}.")
        return None

    def _fit_state(self, clustering: Clustering, n_rows: int, n_clusters: int | None, y: Any) -> FitState:
        """Fit the clustering under the requested balance, and return its state.

        If `n_clusters` is None, it is the number of communities in the best partition of the neighbour graph.
        """
        communities = None if n_clusters else clustering.communities.best()
        n_clusters = n_clusters or int(cast(Array, communities).max()) + 1
        evidence, start = self._evidence(n_rows, n_clusters, y), self._checked_init(n_rows, n_clusters)
        if not (isinstance(self.balance, str) and self.balance == "auto") or self.model == "mixture":
            return clustering.fit(evidence, start, self._share_bounds(evidence))
        if start is not None or n_clusters == 1:
            sizes = np.ones(1) if start is None else np.bincount(start, minlength=n_clusters)
            return clustering.fit(with_balance_from_sizes(evidence, sizes), start)
        return clustering.fit_with_free_sizes(evidence, communities)

    @property
    def n_clusters_(self) -> int:
        """The number of clusters."""
        return len(state_of(self).classes)

    def fit_predict(self, X: Any, y: Any = None, *, adjacency: Any = None) -> Array:
        """Cluster the rows of X, and return each row's cluster."""
        return self.fit(X, y, adjacency=adjacency).labels_

    @property
    def labels_(self) -> Array:
        """The cluster of each training row, after any pairs and size bounds are applied."""
        state = state_of(self)
        return np.asarray(state.label_probabilities.argmax(axis=1))

    def _evidence(self, n_rows: int, n_clusters: int, y: Any) -> Evidence:
        """Return the balance and the pairs in `y` as `Evidence`, and warn that any other source is ignored."""
        evidence = self._balance_evidence(n_rows, n_clusters)
        if not isinstance(y, Supervision) or n_clusters == 1:
            return evidence
        if ignored := [source.where for source in y.sources if source.keeps_groups_whole]:
            warn(
                f"Clustering learns only from pairs, and ignores {format_list(ignored)}. To use them, fit a "
                "WeakClassifier."
            )
        y = replace(
            y, sources=tuple(replace(source, classes=()) for source in y.sources if not source.keeps_groups_whole)
        )
        pairs = resolve_evidence(y, n_rows, evidence.classes).sources if y.sources else ()
        check_pairs_consistent(pairs, np.full(n_rows, -1))
        return evidence.with_sources([*evidence.sources, *pairs])

    def _share_bounds(self, evidence: Evidence) -> Array | None:
        """Return the limits of the clusters' shares, with shape (2, n_clusters), or None if `balance` has no bounds.

        A cluster that was given a single share gets 0 and 1, since a share is a target and not a constraint.
        """
        if isinstance(self.balance, str | None) or len(evidence.classes) == 1:
            return None
        box = evidence.sources[0].allowed_sets()
        assert isinstance(box, Box)
        by_cluster: Any = {} if isinstance(self.balance, Box) else self.balance
        by_cluster = by_cluster if isinstance(by_cluster, Mapping) else dict(enumerate(by_cluster))
        is_bound = np.array([np.ndim(by_cluster.get(k, by_cluster.get(str(k), (0, 1)))) == 1 for k in evidence.classes])
        return np.where(is_bound, [box.lower[0], box.upper[0]], [[0], [1]]) if is_bound.any() else None

    def _balance_evidence(self, n_rows: int, n_clusters: int) -> Evidence:
        """Return the `balance` parameter as `Evidence`, which has no source for None or 'auto'."""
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
                    f"balance={short_repr(self.balance)}. Give a share or a pair for each of {n_clusters} clusters."
                )
            shares = dict(enumerate(shares))
        y = balance(shares, classes=clusters)
        return resolve_evidence(y, n_rows) if n_clusters > 1 else Evidence(n_rows, clusters, tuple(y.named_sources()))

    def _checked_init(self, n_rows: int, n_clusters: int) -> Array | None:
        """Return the validated `init` as each row's initial cluster, or None if it is not given."""
        if self.init is None:
            return None
        start = np.asarray(self.init)
        if start.shape != (n_rows,) or not np.isin(start, range(n_clusters)).all():
            raise DimlyError(f"init must give each of the {n_rows:,} rows a cluster from 0 to {n_clusters - 1}.")
        return start.astype(int)

    def predict_membership(self, X: Any) -> Array:
        """Return each row's cluster probabilities, with shape (n_rows, n_clusters)."""
        return self._probabilities(X)

    def predict(self, X: Any) -> Array:
        """Return each row's likeliest cluster, which does not depend on the other rows of X."""
        return np.asarray(self._probabilities(X).argmax(axis=1))
