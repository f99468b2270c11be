"""The linear model, with the penalty `alpha |w|² / 2`. The kernel and graph models are feature maps before it.

With two classes, w is the one vector of log-odds, as in logistic regression.
"""

from functools import cached_property

import numpy as np
import sklearn  # It imports its parts on first use, and predicting seldom needs this one.
from scipy import sparse

from dimly import limits
from dimly.arrays import Array, Matrix, softmax
from dimly.features.columns import ScaledView
from dimly.models.base import Effort, Fitter, Learner, Predictor, Traits
from dimly.models.coordinates import Coordinates, Moments, as_linear, as_weights
from dimly.models.lbfgs import minimise
from dimly.models.products import BlockedRows, Linear
from dimly.objective.compiled import Objective
from dimly.progress import logger

_BEND_ROWS, _DRIFT_ROWS, _DRIFT_CELLS = 200, 3000, 100_000
_PILOT_TOLERANCE = 1e-4


class LinearLearner(Learner):
    """The penalty is alpha, in proportion to the features' total variance."""

    traits = Traits()
    # How many of the columns a fit uses, where that is not all.
    width: int | None = None

    def __init__(self, X: Matrix, whiten: bool = True) -> None:
        self.X, self.dtype, self.moments = X, X.dtype, Moments.of(X, whiten)

    def path(self) -> list[float]:
        return [self.moments.total_variance * 4.0**-step for step in range(-1, 10)]

    def default_penalty(self) -> float:
        return 0.1 * self.moments.total_variance

    def start(self, objective: Objective, warm: Fitter | None = None, noise: Array | None = None) -> Fitter:
        n_columns = self.X.shape[1]
        limits.check(
            "Columns times classes", n_columns * objective.n_classes, limits.COLUMNS_TIMES_CLASSES, "Drop columns."
        )
        # Wide problems are bound by the optimiser's own memory traffic.
        dtype = np.float32 if n_columns * objective.n_classes > 2_000 and self.X.dtype == np.float32 else float
        weights = np.zeros((objective.n_classes, n_columns + 1), dtype=dtype)
        if isinstance(warm, LinearFitter):
            weights = warm.weights
        elif noise is not None:
            centred = noise - noise.mean(axis=1, keepdims=True)
            weights[:, :-1] = (self.X[:].T @ centred.T).T
            weights *= noise.std() / max(as_linear(weights, self.moments).scores(self.X[:]).std(), 1e-30)
        return LinearFitter(self, objective, weights)

    def resume(self, objective: Objective, last: Predictor, X: Matrix) -> Fitter:
        if not isinstance(last, Linear):
            # Behind a feature map, the head is found again from the scores.
            ridge = sklearn.linear_model.Ridge(1e-6 * self.moments.total_variance).fit(
                self.X.astype(float), last.scores(X[:]).T
            )
            last = Linear(ridge.coef_, ridge.intercept_)
        return LinearFitter(self, objective, as_weights(last, self.moments))

    def predictor(self, head: Linear) -> Predictor:
        """The predictor for encoded rows. A feature map puts itself in front here."""
        return head


class LinearFitter(Fitter):
    reports_steps = False

    def __init__(self, learner: LinearLearner, objective: Objective, weights: Array) -> None:
        self.learner, self.objective, self.weights = learner, objective, weights

    @cached_property
    def _rows(self) -> BlockedRows:
        return BlockedRows(self.learner.X, self.objective, self.learner.width)

    @property
    def _columns(self) -> Array | None:
        return self._rows.columns

    def _loss_and_gradient(self, model: Linear) -> tuple[float, Array, Array]:
        return self._rows.loss_and_gradient(self.objective, model)

    def snapshot(self) -> Fitter:
        return LinearFitter(self.learner, self.objective, self.weights)

    def _bend(self) -> float:
        """A row's curvature in one class's score, which falls as the model grows sure."""
        rows, most = self.objective.rows, 0.5 / self.objective.n_classes
        if not len(rows) or not self.weights.any():
            return most
        eta = softmax(self.scores(rows[:: 1 + len(rows) // _BEND_ROWS]))
        return float(np.clip(np.mean(eta * (1 - eta)), most / 100, most))

    def _drift(self, moments: Moments) -> Array | None:
        """For each coefficient, the change of intercepts that would move the class shares as much.

        Large groups pin those shares far harder than anything else, and would otherwise set the length of every step.
        """
        (mass, information), rows, X = self.objective.total_masses, self.objective.rows, self.learner.X
        n_classes, width = len(self.weights), len(moments.mean)
        if (
            mass < 4 * information
            or not self.weights.any()
            or sparse.issparse(X)
            or n_classes**2 * width > _DRIFT_CELLS
        ):
            return None
        rows = rows[:: 1 + len(rows) // _DRIFT_ROWS]
        eta = softmax(self.scores(rows))
        bends = (np.eye(n_classes)[:, :, None] - eta) * (eta * self.objective.masses[0][rows])[:, None]
        pull = bends.reshape(-1, len(rows)) @ (X[rows][:, :width] - moments.mean)
        total = bends.sum(axis=2)
        total += (1e-4 * total.trace() + 1e-12) * np.eye(n_classes)
        return np.linalg.solve(total, pull.reshape(n_classes, -1)).reshape(n_classes, n_classes, width)

    def _on_step(self, weights: Array) -> None:
        """Called with the weights after each iteration of a long fit."""
        logger.info(f"Fitting {self.objective.n_rows:,} rows: iteration {self.n_iter:,}")

    def fit(self, penalty: float, effort: Effort) -> None:
        if not self.weights.any() and (sample := self.objective.sampled()) is not None:
            pilot = LinearFitter(self.learner, sample, self.weights)
            pilot.fit(penalty * len(sample.rows) / len(self.objective.rows), Effort(effort.max_iter, _PILOT_TOLERANCE))
            self.weights = pilot.weights
        moments, start, columns = self.learner.moments, self.weights, self._columns
        if columns is not None:
            moments, whole = Moments(moments.mean[columns], moments.variance[columns], None), as_linear(start, moments)
            start = as_weights(Linear(whole.coefficients[:, columns], whole.intercept), moments)
        coordinates = Coordinates(
            moments, self.objective.evidence, penalty, *self.objective.total_masses, self._bend(), self._drift(moments)
        )

        def penalised(x: Array) -> tuple[float, Array]:
            weights = coordinates.weights(x)
            return coordinates.penalised(weights, *self._loss_and_gradient(as_linear(weights, moments)))

        if self.learner.dtype == np.float32:
            effort = Effort(effort.max_iter, max(effort.tolerance, 1e-7))

        def on_step(x: Array) -> None:
            self.n_iter += 1
            if self.reports_steps or (self.objective.n_rows > 200_000 and self.n_iter % 10 == 0):
                self._on_step(coordinates.weights(x))

        solution = minimise(penalised, coordinates.of(start).astype(self.weights.dtype), effort, on_step)
        self.weights = coordinates.weights(solution.x)
        self.value = solution.value
        self.converged = solution.converged
        if columns is not None:
            part = as_linear(self.weights, moments)
            whole = Linear(0 * whole.coefficients, whole.intercept)
            whole.coefficients[:, columns] = part.coefficients
            self.weights = as_weights(Linear(whole.coefficients, part.intercept), self.learner.moments)

    def scores(self, rows: Array | None = None) -> Array:
        X, head = self.learner.X, as_linear(self.weights, self.learner.moments)
        if isinstance(X, ScaledView):
            head, X = head.on_raw(X.numbers), X.raw
        head = Linear(head.coefficients.astype(X.dtype), head.intercept)
        scores = np.empty((len(self.weights), X.shape[0] if rows is None else len(rows)))
        step = scores.shape[1] + 1 if sparse.issparse(X) else 1 + 1_000_000 // (X.shape[1] + len(scores))
        for part in (slice(start, start + step) for start in range(0, scores.shape[1], step)):
            scores[:, part] = head.scores(X[part if rows is None else rows[part]])
        return scores

    def predictor(self) -> Predictor:
        return self.learner.predictor(as_linear(self.weights, self.learner.moments))
