"""The linear model, with the penalty `alpha |w|² / 2`. The kernel and graph models are feature maps before it.

With two classes, w is the one vector of log-odds, as in logistic regression.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.fft import dct
from sklearn.linear_model import Ridge

from dimly import limits
from dimly.arrays import Array, Matrix, softmax
from dimly.features.columns import ScaledView
from dimly.models.base import Effort, Fitter, Learner, Predictor, Traits
from dimly.models.lbfgs import minimise
from dimly.models.products import BlockedRows, Linear
from dimly.objective.compiled import Objective
from dimly.progress import logger
from dimly.supervision.evidence import Evidence
from dimly.supervision.order import Scale

_MAX_WHITENED_COLUMNS = 1024
_MOMENT_CELLS = 4_000_000
_BEND_ROWS, _DRIFT_ROWS, _DRIFT_CELLS = 200, 3000, 100_000
_PILOT_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Moments:
    """The columns' means, and their variances along the axes of `rotation` (None: the columns themselves)."""

    mean: Array
    variance: Array
    rotation: Array | None

    @classmethod
    def of(cls, X: Matrix, whiten: bool = True) -> "Moments":
        if sparse.issparse(X):
            mean = np.asarray(X.mean(axis=0), dtype=float)
            return cls(mean, np.maximum(np.asarray(X.multiply(X).mean(axis=0)) - mean**2, 0), None)
        stride = max(1, X.shape[0] // max(_MOMENT_CELLS // max(X.shape[1], 1), 2000))
        sample = np.asarray(X[::stride], dtype=float)
        mean = sample.mean(axis=0)
        sample = sample - mean
        if whiten and X.shape[1] <= _MAX_WHITENED_COLUMNS:
            return cls.of_covariance(mean, sample.T @ sample / len(sample))
        return cls(mean, np.einsum("ij,ij->j", sample, sample) / len(sample), None)

    @classmethod
    def of_covariance(cls, mean: Array, covariance: Array) -> "Moments":
        variance, rotation = np.linalg.eigh(covariance)
        return cls(mean, np.maximum(variance, 0), rotation)

    @property
    def total_variance(self) -> float:
        return float(self.variance.sum()) or 1.0


class Coordinates:
    """Coordinates in which the penalised objective bends about equally in every direction.

    `weights` are the coefficients, with the score at the mean row as their last column. With `drift`, that score
    moves with the coefficients so that the class shares stay as they are.
    """

    def __init__(
        self,
        moments: Moments,
        evidence: Evidence,
        alpha: float,
        mass: float,
        information: float,
        bend: float,
        drift: Array | None,
    ) -> None:
        self.moments, self._drift, n_classes = moments, drift, len(evidence.classes)
        self._waves, roughness = _waves(evidence)
        # Two columns of scores are ±w / 2, so their squares sum to half of |w|².
        self.alpha = alpha * (2 if n_classes == 2 else 1) * roughness
        curvature = np.hstack(
            [bend * information * moments.variance + self.alpha, np.full_like(roughness, bend * mass)]
        )
        self.scale = 1 / np.sqrt(np.maximum(curvature, 1e-12 * curvature.max() + 1e-30))

    def _rotated(self, weights: Array, inverse: bool = False) -> Array:
        rotation = self.moments.rotation
        if self._waves is not None:
            weights = (self._waves.T if inverse else self._waves).astype(weights.dtype) @ weights
        if rotation is None:
            return weights
        return np.column_stack([weights[:, :-1] @ (rotation.T if inverse else rotation), weights[:, -1]])

    def of(self, weights: Array) -> Array:
        return np.asarray(self._rotated(self._drifted(weights, 1)) / self.scale)

    def _drifted(self, weights: Array, sign: int) -> Array:
        if self._drift is None:
            return weights
        shift = np.tensordot(self._drift, weights[:, :-1], axes=2).astype(weights.dtype)
        return np.column_stack([weights[:, :-1], weights[:, -1] + sign * shift])

    def weights(self, x: Array) -> Array:
        return self._drifted(self._rotated(x * self.scale.astype(x.dtype), inverse=True), -1)

    def penalised(
        self, weights: Array, loss: float, in_coefficients: Array, in_intercept: Array
    ) -> tuple[float, Array]:
        """The objective and its gradient in these coordinates, from the loss and its gradient in a `Linear`."""
        if self._waves is None:
            gradient = self.alpha.item() * weights
        else:
            gradient = (self._waves.T @ (self.alpha * self._waves)).astype(weights.dtype) @ weights
        penalty = 0.5 * float(np.einsum("kd,kd->k", weights[:, :-1], gradient[:, :-1]).sum(dtype=float))
        gradient[:, :-1] += in_coefficients
        gradient[:, :-1] -= np.outer(in_intercept.astype(weights.dtype), self.moments.mean.astype(weights.dtype))
        gradient[:, -1] = in_intercept
        if self._drift is not None:
            gradient[:, :-1] -= np.tensordot(in_intercept, self._drift, axes=1)
        return loss + penalty, self._rotated(gradient) * self.scale.astype(weights.dtype)


def _waves(evidence: Evidence) -> tuple[Array | None, Array]:
    """Cosines along ordered classes, and each one's share of the penalty. Neighbours' weights are drawn together."""
    if not evidence.order:
        return None, np.ones((1, 1))
    ranks, n_classes = Scale(evidence.classes, evidence.order).ranks, len(evidence.classes)
    roughness = np.maximum(np.arange(n_classes), 1.0) ** 3
    return dct(np.eye(n_classes), norm="ortho", axis=0)[:, ranks], (roughness * np.mean(1 / roughness[1:]))[:, None]


def as_linear(weights: Array, moments: Moments) -> Linear:
    coefficients = np.ascontiguousarray(weights[:, :-1])
    return Linear(coefficients, weights[:, -1] - coefficients @ moments.mean.astype(weights.dtype))


def as_weights(model: Linear, moments: Moments) -> Array:
    return np.column_stack([model.coefficients, model.scores(moments.mean[None])]).astype(model.coefficients.dtype)


class LinearLearner(Learner):
    """The penalty is alpha, in proportion to the features' total variance."""

    traits = Traits(is_cheap=True)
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
            ridge = Ridge(1e-6 * self.moments.total_variance).fit(self.X.astype(float), last.scores(X[:]).T)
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
        self.weights, self.value, self.converged = (coordinates.weights(solution.x), solution.value, solution.converged)
        if columns is not None:
            part, whole = as_linear(self.weights, moments), Linear(0 * whole.coefficients, whole.intercept)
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
