"""Any scikit-learn classifier as the model, refitted on weighted posteriors.

A row's posterior comes from a fit that has not seen it, so that a forest cannot memorise its first guess.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sklearn  # It imports its parts on first use, and predicting seldom needs this one.
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from dimly.arrays import Array, Label, softmax
from dimly.errors import DimlyError, shown
from dimly.models.base import Effort, Fitter, Learner, Predictor, Traits
from dimly.models.linear import LinearLearner
from dimly.objective.compiled import Objective

_FOLDS, _MOST_ROUNDS = 4, 5
# The rounds end once the average row's target moves this little.
_SETTLED = 0.01
# A class with less of its row's weight is not worth a copy of the row.
_LEAST_SHARE = 0.05
# A forest's probability of 0 must not overrule the evidence.
_DOUBT = 0.01


def check_estimator_suits(estimator: Any) -> None:
    last = _last_step(estimator)
    name = type(last).__name__
    if isinstance(estimator, type) or not hasattr(last, "get_params") or not hasattr(last, "fit"):
        raise DimlyError(f"model={shown(estimator)}. Give a model's name, or an instance of a scikit-learn classifier.")
    if not has_fit_parameter(last, "sample_weight"):
        raise DimlyError(f"{name}.fit takes no sample_weight, through which weak labels reach it. Use one that does.")
    if not hasattr(last, "predict_proba"):
        raise DimlyError(f"{name} has no predict_proba. Wrap it in CalibratedClassifierCV, or use one that has.")


def _last_step(estimator: Any) -> Any:
    return _last_step(estimator[-1]) if isinstance(estimator, Pipeline) else estimator


def _accepted(X: Any) -> Any:
    """scikit-learn's trees take only 32-bit indices."""
    return sparse.csr_matrix((X.data, X.indices, X.indptr), X.shape) if sparse.issparse(X) else X


@dataclass(frozen=True)
class Own(Predictor):
    """`columns` are the classes that the estimator was shown. With only one, there is no estimator."""

    estimator: Any
    columns: Array
    n_classes: int

    def scores(self, X: Any) -> Array:
        probabilities = np.full((self.n_classes, X.shape[0] if hasattr(X, "shape") else len(X)), 1e-12)
        probabilities[self.columns] += 1 if self.estimator is None else self.estimator.predict_proba(_accepted(X)).T
        return np.log(probabilities)


@dataclass(frozen=True)
class _Pupil:
    """An estimator, and the rows that it reads."""

    estimator: Any
    X: Any

    def rows(self, rows: Array) -> Any:
        return _safe_indexing(self.X, rows)

    def fitted(self, targets: Array, classes: Sequence[Label]) -> Own:
        """A row is given once for each class that it may have, with that class's weight."""
        row, k = np.nonzero((targets > _LEAST_SHARE * targets.max(axis=0)).T)
        if len(columns := np.unique(k)) < 2:
            return Own(None, columns, len(classes))
        estimator = clone(self.estimator)
        rows, copies = np.unique(row, return_inverse=True)
        names = np.array(classes)
        last, X = estimator, _accepted(self.rows(rows))
        while isinstance(last, Pipeline):
            for _, step in last.steps[:-1]:
                X = (
                    X
                    if step in (None, "passthrough")
                    else step.fit_transform(X, names[targets[:, rows].argmax(axis=0)])
                )
            last = last[-1]
        X = X.tocsr() if sparse.issparse(X) else X
        last.fit(_safe_indexing(X, copies), names[k], sample_weight=targets[k, row])
        return Own(estimator, columns, len(classes))

    def out_of_fold(self, targets: Array, classes: Sequence[Label], folds: Array) -> Array:
        scores = np.zeros_like(targets)
        for held in (folds == fold for fold in np.unique(folds)):
            scores[:, held] = self.fitted(targets * ~held, classes).scores(self.rows(np.flatnonzero(held)))
        return _doubting(scores)


class OwnLearner(Learner):
    """`X` is what the estimator reads. A linear model on the encoded rows helps to read ambiguous evidence."""

    traits = Traits(refits=False, memorises=True)

    def __init__(self, estimator: Any, X: Any, guide: LinearLearner, duplicates: Array | None, seed: int) -> None:
        unseeded = [
            name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
        ]
        self.own = _Pupil(clone(estimator).set_params(**dict.fromkeys(unseeded, seed)), X)
        self.guide = guide
        self.helper = _Pupil(
            sklearn.linear_model.LogisticRegression(C=1 / guide.default_penalty(), tol=1e-3, max_iter=300), guide.X[:]
        )
        n_rows = guide.X.shape[0]
        self.fold = (np.random.default_rng(seed).permutation(n_rows) % _FOLDS)[
            slice(None) if duplicates is None else duplicates
        ]

    def path(self) -> list[float]:
        return [0.0]

    def default_penalty(self) -> float:
        return 0.0

    def penalties(self, alpha: float | None) -> list[float]:
        return self.path()

    def start(self, objective: Objective, warm: Fitter | None = None, noise: Array | None = None) -> Fitter:
        scores = np.zeros((objective.n_classes, objective.n_rows))
        if not objective.is_convex:
            guide = self.guide.start(objective)
            guide.fit(self.guide.default_penalty(), Effort(200, 1e-5))
            scores = guide.scores()
        return OwnFitter(self, objective, scores)


class OwnFitter(Fitter):
    converged = True

    def __init__(self, learner: OwnLearner, objective: Objective, scores: Array) -> None:
        self.learner, self.objective, self._belief = learner, objective, scores

    def fit(self, penalty: float, effort: Effort) -> None:
        if effort.share < 1:
            return
        self._targets = self._wanted()
        for _ in range(0 if self.objective.is_convex else min(_MOST_ROUNDS, effort.max_iter)):
            self._belief, self.n_iter = (
                self._calibrated(self._out_of_fold(self.learner.own), self._out_of_fold(self.learner.helper)),
                self.n_iter + 1,
            )
            sources = self.objective.row_sources
            channels = sources.improved(self.objective.channels, self._belief[:, sources.rows], 1)
            self.objective, before = self.objective.with_channels(channels), self._targets
            self._targets = self._wanted()
            if np.abs(self._targets - before).sum() < 2 * _SETTLED * before.sum():
                break
        self._own = self.learner.own.fitted(self._targets, self.objective.evidence.classes)

    def _wanted(self) -> Array:
        """The weighted labels whose cross-entropy has the objective's gradient: for a likelihood, the posterior."""
        self.value, gradient = self.objective(self._belief)
        return np.asarray(np.maximum(softmax(self._belief) * self.objective.masses[0] - gradient, 0).round(6))

    def _out_of_fold(self, pupil: _Pupil) -> Array:
        return pupil.out_of_fold(self._targets, self.objective.evidence.classes, self.learner.fold)

    def _calibrated(self, *scores: Array) -> Array:
        """The weighted sum and bias that explain the evidence best. A timid model would only repeat the shares."""
        means = np.mean(scores, axis=2, keepdims=True)
        patterns, n = np.array(scores) - means, len(scores)

        def combined(x: Array) -> Array:
            return np.asarray(means.mean(axis=0) + x[n:, None] + np.tensordot(x[:n], patterns, axes=1))

        def penalised(x: Array) -> tuple[float, Array]:
            loss, gradient = self.objective(combined(x))
            slope = np.append(np.tensordot(patterns, gradient), gradient.sum(axis=1))
            return loss + (x - start) @ (x - start) / 2, slope + x - start

        start = np.append(np.full(n, 1 / n), np.zeros(len(patterns[0])))
        bounds = [(0, 5)] * n + [(-5, 5)] * len(patterns[0])
        return combined(optimize.minimize(penalised, start, jac=True, bounds=bounds, tol=1e-4).x)

    def scores(self, rows: Array | None = None) -> Array:
        if rows is None:
            return self._own.scores(self.learner.own.X)
        return _doubting(self._own.scores(self.learner.own.rows(rows))) if len(rows) else self._belief[:, :0]

    def unseen_scores(self) -> Array:
        if not self.objective.evidence.weak:
            return self.scores()
        return self._belief if self.n_iter else self._out_of_fold(self.learner.own)

    def predictor(self) -> Predictor:
        return self._own


def _doubting(scores: Array) -> Array:
    return np.asarray(np.log(softmax(scores) + _DOUBT / len(scores)))
