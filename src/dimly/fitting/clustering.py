"""Cluster rows by minimising the classifier's objective with every row unlabelled."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import sklearn  # Loads sklearn.cluster lazily, since prediction seldom needs it.
from sklearn.metrics import pairwise_distances_argmin

from dimly.arrays import Array, safe_log, softmax
from dimly.errors import DimlyError
from dimly.features.encoder import Encoder
from dimly.fitting.crossvalidation import THREADED_CELLS
from dimly.fitting.effort import Stream
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.state import FitState
from dimly.fitting.training import BALANCE_WEIGHT, COOLING, ENTROPY_TOLERANCE, ROUGH_TOLERANCE, anneal
from dimly.kinds.bounds import balance
from dimly.models.base import Fitter, StoppingRule
from dimly.models.communities import SAMPLE_ROWS, Communities
from dimly.models.linear import LinearLearner
from dimly.objective.compiled import Objective
from dimly.objective.inference import posterior
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence

# The relative gain in score that uneven clusters need over even ones. Without it, a bimodal class is often split.
_UNEVEN_MARGIN = 0.15


class Clustering:
    """The fitter of clusterings of one table, which encodes the table once for any number of clusters."""

    def __init__(self, encoder: Encoder, table: Any, settings: Settings, n_init: int) -> None:
        self.encoder, self.settings, self.n_init = encoder, settings, n_init
        self._encoded, self._learners = encoder.transform_for_training(table), dict[int, Learners]()
        self.recipe = Recipe(settings.model, annealed=True, view="vectors" if encoder.views else "")
        n_rows = self._encoded.shape[0]
        sample_size = SAMPLE_ROWS if settings.adjacency is None else n_rows
        self._sample = np.sort(settings.rng(Stream.SAMPLE).permutation(n_rows)[:sample_size])

    def learners(self, n_clusters: int) -> Learners:
        """Return the cached `Learners` for this number of clusters."""
        if n_clusters not in self._learners:
            self._learners[n_clusters] = Learners(self._encoded, n_clusters, self.settings, self.encoder.views)
        return self._learners[n_clusters]

    @cached_property
    def communities(self) -> Communities:
        """The Louvain communities of a sample of the rows, or of all rows where an adjacency matrix is given."""
        logger.info("Finding communities")
        points = self.learners(2).on_rows(self._sample).rows_for(self.recipe)
        return Communities(points, self.settings.adjacency)

    def fit_with_free_sizes(self, evidence: Evidence, start: Array | None = None) -> FitState:
        """Fit a clustering whose cluster sizes are not given.

        The graph's communities initialise the clusters, and their sizes set the balance. `start` is each sampled row's
        community. If it is None, communities are merged to the number of clusters, equal sizes are tried too, and the
        better result is returned. `evidence` holds the pairs, if any, and no balance.
        """
        n_clusters = len(evidence.classes)
        sample_labels = self.communities.with_n_clusters(n_clusters) if start is None else start
        init = np.full(evidence.n_rows, -1)
        init[self._sample] = sample_labels
        uneven = self.fit(with_balance_from_sizes(evidence, np.bincount(sample_labels, minlength=n_clusters)), init)
        if start is not None:
            return _without_empty_clusters(uneven, np.bincount(start) / len(start))
        even = self.fit(with_balance_from_sizes(evidence, np.ones(n_clusters)))
        if evidence.observed:
            return min(even, uneven, key=lambda state: state.objective)
        even_score, uneven_score = (
            self.communities.score(state.probabilities[self._sample].argmax(axis=1)) for state in (even, uneven)
        )
        return uneven if uneven_score > even_score + _UNEVEN_MARGIN * abs(even_score) else even

    def fit(self, evidence: Evidence, init: Array | None = None, bounds: Array | None = None) -> FitState:
        """Fit a clustering under the balance and pairs in `evidence`, and return the restart with the lowest objective.

        `init` is each row's initial cluster, or -1. `bounds` has the lower and the upper limit of each cluster's share.
        """
        if self.settings.model != "mixture" and not evidence.has_balance:
            problem = "with balance=None would put every row in one cluster. Give a balance."
            raise DimlyError(f"model={self.settings.model!r} {problem}")
        return _best_restart(
            self.encoder, self.learners(len(evidence.classes)), self.recipe, evidence, self.n_init, init, bounds
        )


def _without_empty_clusters(state: FitState, shares: Array) -> FitState:
    """Return the state with each empty cluster given its share of the rows, taken from those that suit it best.

    The balance holds for the mean probabilities, so a small community can end as no row's likeliest cluster.
    """
    probabilities = state.label_probabilities
    is_empty = np.bincount(probabilities.argmax(axis=1), minlength=len(shares)) == 0
    if not is_empty.any():
        return state
    # One row is the least that the other clusters must keep.
    lower = np.where(is_empty, shares, 1 / len(probabilities))
    return replace(state, posterior=enforce_size_bounds(probabilities, lower, np.ones(len(shares))))


def with_balance_from_sizes(evidence: Evidence, sizes: Array) -> Evidence:
    """Return the evidence with an added class balance, whose shares are proportional to `sizes`."""
    shares = dict(zip(evidence.classes, sizes / sizes.sum(), strict=True))
    return evidence.with_sources([*balance(shares, classes=evidence.classes).named_sources(), *evidence.sources])


def _best_restart(
    encoder: Encoder,
    learners: Learners,
    recipe: Recipe,
    evidence: Evidence,
    n_init: int,
    init: Array | None,
    bounds: Array | None,
) -> FitState:
    """Anneal from several random starts, or once from `init`, and return the fit with the lowest objective.

    `init` is each row's initial cluster, or -1. The posterior is stored only where pairs or `bounds` change it.
    """
    n_rows, n_clusters, model, settings = evidence.n_rows, len(evidence.classes), recipe.model, learners.settings
    X, learner = learners.rows_for(recipe), learners[recipe]
    penalty = settings.alpha if settings.alpha is not None else learner.default_penalty()
    if settings.alpha is None and isinstance(learner, LinearLearner):
        penalty = learner.moments.total_variance * n_rows / 2000
    # A mixture's own likelihood forms its clusters. Other models need the rows' entropy for that.
    by_entropy = model != "mixture" or settings.criterion.is_min_entropy
    sources = [
        replace(
            source,
            weight=np.array([BALANCE_WEIGHT * n_rows])
            if source.is_balance
            else _pair_weight(evidence) * source.weights,
        )
        for source in evidence.sources
    ]
    sources.append(evidence.with_sources([]).unlabelled_source())
    # At T = 1 an unlabelled row costs nothing, so there is nothing to fit there.
    schedule: tuple[float, ...] = COOLING[1:] if settings.criterion.is_min_entropy else COOLING[1:-1]
    if model == "mixture":
        schedule = (0.0,) if by_entropy else (1.0,)

    objective = Objective(evidence.with_sources(sources), replace(settings.criterion, entropy=by_entropy))

    def restart(number: int) -> Fitter:
        """Return a fitter initialised from `init`, from k-means++ for a mixture, or else from small random scores."""
        rng = np.random.default_rng([settings.seed, Stream.CLUSTERING, number])
        if init is not None:
            start_scores = 3.0 * (np.arange(n_clusters)[:, None] == init)
        elif model == "mixture":
            centres = sklearn.cluster.kmeans_plusplus(X[:], n_clusters, random_state=int(rng.integers(2**31)))[0]
            start_scores = np.eye(n_clusters)[:, pairwise_distances_argmin(X[:], centres)]
        else:
            start_scores = 0.05 * rng.normal(size=(n_clusters, n_rows))
        return learner.start(objective.at_temperature(schedule[0]), initial_scores=start_scores)

    is_large = n_rows * n_clusters >= THREADED_CELLS
    # Under fixed shares the clusters form at the first temperature, so only the best starts need go on.
    prunes_restarts = is_large and bounds is None
    fitters = [restart(number) for number in range(min(n_init, settings.effort.starts) if init is None else 1)]
    for stage, temperature in enumerate(schedule, start=1):
        logger.info(f"Clustering: step {stage} of {len(schedule)}")
        is_rough = prunes_restarts and 1 < stage < len(schedule)
        effort = StoppingRule(settings.max_iter, ROUGH_TOLERANCE if is_rough else ENTROPY_TOLERANCE)
        thread_map(partial(anneal, penalty=penalty, schedule=(temperature,), effort=effort), fitters, is_large)
        fitters = sorted(fitters, key=lambda fitter: fitter.value)[: 1 + len(fitters) // 3 if prunes_restarts else None]
    best = fitters[0]
    probabilities = softmax(best.scores()).T
    conditioned = (
        posterior(Objective(evidence.with_sources(evidence.observed)), best.scores()).T
        if evidence.observed
        else probabilities
    )
    conditioned = conditioned if bounds is None else enforce_size_bounds(conditioned, *bounds)
    return FitState(
        encoder=encoder,
        predictor=learners.predictor(recipe, best),
        recipes=[replace(recipe, penalty=penalty)],
        principle=settings.criterion.principle,
        alpha=penalty,
        classes=evidence.classes,
        probabilities=probabilities,
        posterior=probabilities[:0] if conditioned is probabilities else conditioned,
        converged=best.converged,
        n_iter=max(best.n_iter, 1),
        objective=best.value,
    )


def _pair_weight(evidence: Evidence) -> float:
    """Return the weight, at least 1, at which all pairs together weigh as much as all rows.

    Otherwise the rows' entropy would outweigh a few pairs.
    """
    return max(evidence.n_rows / sum(map(len, evidence.observed)), 1.0)


def enforce_size_bounds(probabilities: Array, lower: Array, upper: Array) -> Array:
    """Move the least confident rows to other clusters until each cluster's share of the rows is within its bounds.

    Return the probabilities, of shape (n_rows, n_clusters), in which each moved row has probability 1 for its new
    cluster.
    """
    n_rows, n_clusters = probabilities.shape
    min_sizes, max_sizes = np.ceil(lower * n_rows - 1e-6), np.floor(upper * n_rows + 1e-6)
    if np.any(min_sizes > max_sizes) or not min_sizes.sum() <= n_rows <= max_sizes.sum():
        # No whole numbers of rows satisfy the bounds, so round the bounds outwards.
        min_sizes, max_sizes = np.floor(lower * n_rows + 1e-6), np.ceil(upper * n_rows - 1e-6)
    logp, labels = safe_log(probabilities), probabilities.argmax(axis=1)
    sizes, initial_labels = np.bincount(labels, minlength=n_clusters), labels.copy()
    for limit in (max_sizes, min_sizes):
        rows, clusters = np.nonzero((sizes > limit)[labels][:, None] & (sizes < limit))
        for i in np.argsort(logp[rows, labels[rows]] - logp[rows, clusters], kind="stable"):
            row, new, old = rows[i], clusters[i], labels[rows[i]]
            if sizes[old] > limit[old] and sizes[new] < limit[new]:
                labels[row], sizes[old], sizes[new] = new, sizes[old] - 1, sizes[new] + 1
    return np.where((labels == initial_labels)[:, None], probabilities, np.eye(n_clusters)[labels])
