"""Clustering: the same objective, with every row unlabelled."""

from dataclasses import replace

import numpy as np
from sklearn.cluster import kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin

from dimly.arrays import Array, Matrix
from dimly.errors import DimlyError
from dimly.fitting.recipes import Learners, Recipe, Settings
from dimly.fitting.training import BALANCE_WEIGHT, COOLING, ROUGH, anneal
from dimly.models.base import Effort, Fitter
from dimly.models.linear import LinearLearner
from dimly.objective.compiled import Objective
from dimly.parallel import thread_map
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import Unlabelled


def cluster(
    X: Matrix, evidence: Evidence, settings: Settings, n_init: int, init: Array | None
) -> tuple[Fitter, Recipe]:
    """The restart with the lowest objective. `evidence` holds only the balance, if there is one."""
    n_rows, n_clusters, model = evidence.n_rows, len(evidence.classes), settings.model
    if model != "mixture" and not evidence.has_balance:
        raise DimlyError(f"model={model!r} with balance=None would put every row in one cluster. Give a balance.")
    learners = Learners(X, n_clusters, settings)
    learner = learners[Recipe(model)]
    strength = settings.alpha if settings.alpha is not None else learner.default_strength()
    if settings.alpha is None and isinstance(learner, LinearLearner):
        strength = learner.moments.total_variance * n_rows / 2000
    # A mixture's own likelihood forms its clusters. Other models need the rows' entropy for that.
    by_entropy = model != "mixture" or settings.reading.principle == "min_entropy"
    sources = [replace(source, weight=np.array([BALANCE_WEIGHT * n_rows])) for source in evidence.sources]
    sources.append(Unlabelled(kind="unlabelled", name="", classes=evidence.classes, rows=np.arange(n_rows)))
    # At T = 1 an unlabelled row costs nothing, so there is nothing to fit there.
    schedule: tuple[float, ...] = COOLING[1:] if settings.reading.principle == "min_entropy" else COOLING[1:-1]
    if model == "mixture":
        schedule = (0.0,) if by_entropy else (1.0,)

    def restart(number: int) -> Fitter:
        logger.info(f"Clustering: start {number + 1} of {n_init if init is None else 1}")
        rng = np.random.default_rng([settings.seed, 6, number])
        objective = Objective(evidence.with_sources(sources), replace(settings.reading, entropy=by_entropy))
        objective.temperature = schedule[0]
        if init is not None:
            noise = 3.0 * np.eye(n_clusters)[:, init]
        elif model == "mixture":
            centres = kmeans_plusplus(X[:], n_clusters, random_state=int(rng.integers(2**31)))[0]
            noise = np.eye(n_clusters)[:, pairwise_distances_argmin(X[:], centres)]
        else:
            noise = 0.05 * rng.normal(size=(n_clusters, n_rows))
        fitter = learner.start(objective, noise=noise)
        # Near zero weights the objective is almost flat, and a rough tolerance would stop there.
        for temperature in schedule:
            anneal(fitter, strength, (temperature,), Effort(settings.max_iter, ROUGH / 100))
        return fitter

    fitters = thread_map(restart, range(n_init if init is None else 1), n_rows * n_clusters >= 3000)
    return min(fitters, key=lambda fitter: fitter.value), Recipe(model, strength=strength, annealed=True)
