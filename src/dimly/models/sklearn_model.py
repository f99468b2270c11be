"""Train any scikit-learn classifier on weak labels, by refitting it to posterior-weighted labels.

A row's posterior comes from out-of-fold scores, so that a flexible model cannot memorise its first guess.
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
from dimly.errors import DimlyError, short_repr
from dimly.models.base import Fitter, Learner, Predictor, StoppingRule, Traits
from dimly.models.linear import LinearLearner
from dimly.objective.compiled import Objective

# The cross-validation folds in each round, and the maximum number of rounds.
_FOLDS, _MAX_ROUNDS = 4, 5
# The rounds stop once the soft labels change by less than this, in mean total variation distance.
_TOLERANCE = 0.01
# A row is repeated only for classes with more than this fraction of its likeliest class's weight.
_MIN_RELATIVE_WEIGHT = 0.05
# The probability added across the classes, so that a forest's probability of 0 cannot overrule the evidence.
_SMOOTHING = 0.01


def check_estimator_supported(estimator: Any) -> None:
    """Raise DimlyError unless the estimator is a scikit-learn instance with `sample_weight` and `predict_proba`."""
    last = _last_step(estimator)
    name = type(last).__name__
    if isinstance(estimator, type) or not hasattr(last, "get_params") or not hasattr(last, "fit"):
        raise DimlyError(
            f"model={short_repr(estimator)} is invalid. Give a model's name, or an instance of a scikit-learn "
            "classifier."
        )
    if not has_fit_parameter(last, "sample_weight"):
        raise DimlyError(f"{name}.fit takes no sample_weight, which weak labels need. Use a classifier that does.")
    if not hasattr(last, "predict_proba"):
        raise DimlyError(f"{name} has no predict_proba. Wrap it in CalibratedClassifierCV, or use one that has.")


def _last_step(estimator: Any) -> Any:
    """Return the final step of a possibly nested pipeline, or the estimator itself."""
    return _last_step(estimator[-1]) if isinstance(estimator, Pipeline) else estimator


def _with_int32_indices(X: Any) -> Any:
    """Return sparse input as a CSR matrix with 32-bit indices, which scikit-learn's trees require."""
    return sparse.csr_matrix((X.data, X.indices, X.indptr), X.shape) if sparse.issparse(X) else X


@dataclass(frozen=True)
class SklearnPredictor(Predictor):
    """A fitted scikit-learn classifier, wrapped as a `Predictor`.

    `columns` are the indices of the classes that it saw in training. If there was only one, `estimator` is None.
    """

    estimator: Any
    columns: Array
    n_classes: int

    def scores(self, X: Any) -> Array:
        """Return the log of `predict_proba`, with a negligible probability for classes not seen in training."""
        probabilities = np.full((self.n_classes, X.shape[0] if hasattr(X, "shape") else len(X)), 1e-12)
        probabilities[self.columns] += (
            1 if self.estimator is None else self.estimator.predict_proba(_with_int32_indices(X)).T
        )
        return np.log(probabilities)


@dataclass(frozen=True)
class _Trainer:
    """An unfitted estimator together with its training features."""

    estimator: Any
    X: Any

    def rows(self, rows: Array) -> Any:
        """Return the features of the given rows."""
        return _safe_indexing(self.X, rows)

    def fit(self, targets: Array, classes: Sequence[Label]) -> SklearnPredictor:
        """Fit a clone of the estimator to weighted soft labels of shape (n_classes, n_rows).

        Each row is repeated for every class that it may have, with that class's weight as its `sample_weight`. A
        pipeline's transformers see each row only once, with its likeliest class.
        """
        row, k = np.nonzero((targets > _MIN_RELATIVE_WEIGHT * targets.max(axis=0)).T)
        if len(columns := np.unique(k)) < 2:
            return SklearnPredictor(None, columns, len(classes))
        estimator = clone(self.estimator)
        rows, copies = np.unique(row, return_inverse=True)
        names = np.array(classes)
        last, X = estimator, _with_int32_indices(self.rows(rows))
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
        return SklearnPredictor(estimator, columns, len(classes))

    def out_of_fold(self, targets: Array, classes: Sequence[Label], folds: Array) -> Array:
        """Return smoothed out-of-fold log-probabilities. `folds` gives each row's fold."""
        scores = np.zeros_like(targets)
        for held_out in (folds == fold for fold in np.unique(folds)):
            scores[:, held_out] = self.fit(targets * ~held_out, classes).scores(self.rows(np.flatnonzero(held_out)))
        return _smooth(scores)


class SklearnLearner(Learner):
    """A learner that wraps the user's scikit-learn classifier. It has no penalty to tune.

    `X` is the estimator's input. `guide` is a linear model on the encoded rows, which helps to interpret ambiguous
    evidence. Rows with the same value in `duplicates` share a fold.
    """

    traits = Traits(refits=False, memorises=True)

    def __init__(self, estimator: Any, X: Any, guide: LinearLearner, duplicates: Array | None, seed: int) -> None:
        unseeded = [
            name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
        ]
        self.trainer = _Trainer(clone(estimator).set_params(**dict.fromkeys(unseeded, seed)), X)
        self.guide = guide
        self.linear_trainer = _Trainer(
            sklearn.linear_model.LogisticRegression(C=1 / guide.default_penalty(), tol=1e-3, max_iter=300), guide.X[:]
        )
        n_rows = guide.X.shape[0]
        self.fold = (np.random.default_rng(seed).permutation(n_rows) % _FOLDS)[
            slice(None) if duplicates is None else duplicates
        ]

    def penalty_path(self) -> list[float]:
        """Return a single placeholder penalty."""
        return [0.0]

    def default_penalty(self) -> float:
        """Return 0, since the estimator has its own regularisation."""
        return 0.0

    def penalties(self, alpha: float | None) -> list[float]:
        """Return the placeholder penalty, whatever `alpha` is."""
        return self.penalty_path()

    def start(self, objective: Objective, warm: Fitter | None = None, initial_scores: Array | None = None) -> Fitter:
        """Return a fitter whose first scores come from the linear guide, or are zero if the objective is convex."""
        scores = np.zeros((objective.n_classes, objective.n_rows))
        if not objective.is_convex:
            guide = self.guide.start(objective)
            guide.fit(self.guide.default_penalty(), StoppingRule(200, 1e-5))
            scores = guide.scores()
        return SklearnFitter(self, objective, scores)


class SklearnFitter(Fitter):
    """The state of EM-style training of a scikit-learn classifier."""

    converged = True

    def __init__(self, learner: SklearnLearner, objective: Objective, scores: Array) -> None:
        self.learner, self.objective, self._current_scores = learner, objective, scores

    def fit(self, penalty: float, effort: StoppingRule) -> None:
        """Refine the soft labels in rounds, and then fit the estimator to them.

        Each round blends the out-of-fold scores of the estimator and a logistic regression, updates the noise models,
        and recomputes the soft labels. A convex objective needs no rounds. Annealing stages before the last are
        skipped.
        """
        if effort.share < 1:
            return
        self._targets = self._soft_labels()
        for _ in range(0 if self.objective.is_convex else min(_MAX_ROUNDS, effort.max_iter)):
            self._current_scores, self.n_iter = (
                self._calibrated_blend(
                    self._out_of_fold(self.learner.trainer), self._out_of_fold(self.learner.linear_trainer)
                ),
                self.n_iter + 1,
            )
            sources = self.objective.row_sources
            channels = sources.run_em(self.objective.channels, self._current_scores[:, sources.rows], 1)
            self.objective, before = self.objective.with_channels(channels), self._targets
            self._targets = self._soft_labels()
            if np.abs(self._targets - before).sum() < 2 * _TOLERANCE * before.sum():
                break
        self._predictor = self.learner.trainer.fit(self._targets, self.objective.evidence.classes)

    def _soft_labels(self) -> Array:
        """Return the weighted soft labels whose cross-entropy has the objective's gradient, and update `value`.

        For a likelihood, they are the posterior.
        """
        self.value, gradient = self.objective(self._current_scores)
        return np.asarray(np.maximum(softmax(self._current_scores) * self.objective.masses[0] - gradient, 0).round(6))

    def _out_of_fold(self, trainer: _Trainer) -> Array:
        """Return the trainer's out-of-fold scores, after fitting it to the current targets."""
        return trainer.out_of_fold(self._targets, self.objective.evidence.classes, self.learner.fold)

    def _calibrated_blend(self, *scores: Array) -> Array:
        """Return the weighted sum of several models' scores, plus a bias, that best explains the evidence.

        Without this rescaling, an underconfident model would only repeat the class shares.
        """
        means = np.mean(scores, axis=2, keepdims=True)
        centred, n = np.array(scores) - means, len(scores)

        def combined(x: Array) -> Array:
            """Return the blended scores for these weights and biases."""
            return np.asarray(means.mean(axis=0) + x[n:, None] + np.tensordot(x[:n], centred, axes=1))

        def penalised(x: Array) -> tuple[float, Array]:
            """Return the blend's penalised loss and its gradient."""
            loss, gradient = self.objective(combined(x))
            slope = np.append(np.tensordot(centred, gradient), gradient.sum(axis=1))
            return loss + (x - start) @ (x - start) / 2, slope + x - start

        start = np.append(np.full(n, 1 / n), np.zeros(len(centred[0])))
        bounds = [(0, 5)] * n + [(-5, 5)] * len(centred[0])
        return combined(optimize.minimize(penalised, start, jac=True, bounds=bounds, tol=1e-4).x)

    def scores(self, rows: Array | None = None) -> Array:
        """Return the estimator's log-probabilities for all training rows, or smoothed ones for the given `rows`."""
        if rows is None:
            return self._predictor.scores(self.learner.trainer.X)
        return (
            _smooth(self._predictor.scores(self.learner.trainer.rows(rows)))
            if len(rows)
            else self._current_scores[:, :0]
        )

    def out_of_fold_scores(self) -> Array:
        """Return out-of-fold scores for all training rows, or in-sample scores if there is no weak evidence."""
        if not self.objective.evidence.weak:
            return self.scores()
        return self._current_scores if self.n_iter else self._out_of_fold(self.learner.trainer)

    def predictor(self) -> Predictor:
        """Return the fitted estimator as a `Predictor`."""
        return self._predictor


def _smooth(scores: Array) -> Array:
    """Return log-probabilities with a little uniform probability added, so that no class is impossible."""
    return np.asarray(np.log(softmax(scores) + _SMOOTHING / len(scores)))
