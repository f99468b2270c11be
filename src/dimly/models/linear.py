"""Define the linear model, with the L2 penalty `alpha |w|² / 2`.

The kernel and graph models are this model on other features. With two classes, w is the single vector of log-odds
coefficients, as in logistic regression.
"""

from functools import cached_property

import numpy as np
import sklearn  # It imports its parts on first use, and predicting seldom needs this one.
from scipy import sparse

from dimly import limits
from dimly.arrays import Array, Matrix, softmax
from dimly.features.columns import ScaledView
from dimly.models.base import Fitter, Learner, Predictor, StoppingRule
from dimly.models.coordinates import Moments, Preconditioner, as_linear, as_weights
from dimly.models.lbfgs import minimise
from dimly.models.products import BlockedRows, Linear
from dimly.objective.compiled import Objective
from dimly.progress import logger

# The rows that are sampled to estimate the curvature and the intercept drift.
_CURVATURE_ROWS, _DRIFT_ROWS = 200, 3000
# The intercept drift is skipped if its array would have more elements than this.
_DRIFT_CELLS = 100_000
# The tolerance of the first fit to a sample, which only provides a starting point.
_PILOT_TOLERANCE = 1e-4


class LinearLearner(Learner):
    """A multinomial linear model whose penalty is alpha. Candidate values scale with the features' total variance."""

    # The number of leading columns that a fit uses, or None for all.
    width: int | None = None

    def __init__(self, X: Matrix, whiten: bool = True) -> None:
        self.X, self.dtype, self.moments = X, X.dtype, Moments.of(X, whiten)

    def penalty_path(self) -> list[float]:
        """Return penalties that fall by factors of 4 from four times the features' total variance."""
        return [self.moments.total_variance * 4.0**-step for step in range(-1, 10)]

    def default_penalty(self) -> float:
        """Return a tenth of the features' total variance."""
        return 0.1 * self.moments.total_variance

    def start(self, objective: Objective, warm: Fitter | None = None, initial_scores: Array | None = None) -> Fitter:
        """Return a fitter with the weights of `warm`, weights that roughly give `initial_scores`, or zeros."""
        n_columns = self.X.shape[1]
        limits.check(
            "Columns times classes", n_columns * objective.n_classes, limits.COLUMNS_TIMES_CLASSES, "Drop columns."
        )
        # On wide problems the optimiser's memory traffic dominates, so use float32 weights.
        dtype = np.float32 if n_columns * objective.n_classes > 2_000 and self.X.dtype == np.float32 else float
        weights = np.zeros((objective.n_classes, n_columns + 1), dtype=dtype)
        if isinstance(warm, LinearFitter):
            weights = warm.weights
        elif initial_scores is not None:
            centred = initial_scores - initial_scores.mean(axis=1, keepdims=True)
            weights[:, :-1] = (self.X[:].T @ centred.T).T
            weights *= initial_scores.std() / max(as_linear(weights, self.moments).scores(self.X[:]).std(), 1e-30)
        return LinearFitter(self, objective, weights)

    def resume(self, objective: Objective, last: Predictor, X: Matrix) -> Fitter:
        """Return a fitter whose weights reproduce the scores of the earlier predictor `last`."""
        if not isinstance(last, Linear):
            # The earlier model had a feature map, so recover the head by regressing on its scores.
            ridge = sklearn.linear_model.Ridge(1e-6 * self.moments.total_variance).fit(
                self.X.astype(float), last.scores(X[:]).T
            )
            last = Linear(ridge.coef_, ridge.intercept_)
        return LinearFitter(self, objective, as_weights(last, self.moments))

    def predictor(self, head: Linear) -> Predictor:
        """Return the predictor for a fitted linear head. Subclasses put their feature map in front of it."""
        return head


class LinearFitter(Fitter):
    """The training state of a linear model.

    `weights` has shape (n_classes, n_columns + 1), and its last column is the score at the mean row.
    """

    # Whether `_on_step` is called after every iteration. Otherwise only large fits call it, on every tenth.
    reports_steps = False

    def __init__(self, learner: LinearLearner, objective: Objective, weights: Array) -> None:
        self.learner, self.objective, self.weights = learner, objective, weights

    @cached_property
    def _rows(self) -> BlockedRows:
        """The feature rows, laid out in the objective's blocks."""
        return BlockedRows(self.learner.X, self.objective, self.learner.width)

    @property
    def _columns(self) -> Array | None:
        """The columns whose coefficients are fitted, or None for all."""
        return self._rows.columns

    def _loss_and_gradient(self, model: Linear) -> tuple[float, Array, Array]:
        """Return the unpenalised loss and its gradients with respect to the coefficients and the intercept."""
        return self._rows.loss_and_gradient(self.objective, model)

    def snapshot(self) -> Fitter:
        """Return a fitter with the current weights, but without the cached copy of the rows."""
        return LinearFitter(self.learner, self.objective, self.weights)

    def _row_curvature(self) -> float:
        """Estimate a typical row's curvature in one class's score, which falls as the model grows confident."""
        rows, upper_bound = self.objective.rows, 0.5 / self.objective.n_classes
        if not len(rows) or not self.weights.any():
            return upper_bound
        eta = softmax(self.scores(rows[:: 1 + len(rows) // _CURVATURE_ROWS]))
        return float(np.clip(np.mean(eta * (1 - eta)), upper_bound / 100, upper_bound))

    def _intercept_drift(self, moments: Moments) -> Array | None:
        """Return, for each coefficient, the change of intercepts that would move the class shares equally far.

        Large groups constrain the class shares far more tightly than anything else, and would otherwise limit the
        length of every step. The result has shape (n_classes, n_classes, n_columns). It is None if the correction is
        not needed or too costly, or if the weights are still zero.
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
        hessians = (np.eye(n_classes)[:, :, None] - eta) * (eta * self.objective.masses[0][rows])[:, None]
        cross_hessian = hessians.reshape(-1, len(rows)) @ (X[rows][:, :width] - moments.mean)
        intercept_hessian = hessians.sum(axis=2)
        intercept_hessian += (1e-4 * intercept_hessian.trace() + 1e-12) * np.eye(n_classes)
        return np.linalg.solve(intercept_hessian, cross_hessian.reshape(n_classes, -1)).reshape(
            n_classes, n_classes, width
        )

    def _on_step(self, weights: Array) -> None:
        """Log progress. A long fit calls this with its current weights."""
        logger.info(f"Fitting {self.objective.n_rows:,} rows: iteration {self.n_iter:,}")

    def fit(self, penalty: float, effort: StoppingRule) -> None:
        """Minimise the penalised objective by preconditioned L-BFGS, starting from the current weights.

        A cold start on a large table is first fitted to a sample. If only some columns are in use, only their
        coefficients are fitted, and the others are set to 0.
        """
        if not self.weights.any() and (sample := self.objective.subsample()) is not None:
            pilot = LinearFitter(self.learner, sample, self.weights)
            pilot.fit(
                penalty * len(sample.rows) / len(self.objective.rows), StoppingRule(effort.max_iter, _PILOT_TOLERANCE)
            )
            self.weights = pilot.weights
        moments, start, columns = self.learner.moments, self.weights, self._columns
        if columns is not None:
            moments, full_model = (
                Moments(moments.mean[columns], moments.variance[columns], None),
                as_linear(start, moments),
            )
            start = as_weights(Linear(full_model.coefficients[:, columns], full_model.intercept), moments)
        coordinates = Preconditioner(
            moments,
            self.objective.evidence,
            penalty,
            *self.objective.total_masses,
            self._row_curvature(),
            self._intercept_drift(moments),
        )

        def penalised(x: Array) -> tuple[float, Array]:
            """Return the penalised loss and its gradient, in the optimiser's coordinates."""
            weights = coordinates.to_weights(x)
            return coordinates.add_penalty(weights, *self._loss_and_gradient(as_linear(weights, moments)))

        if self.learner.dtype == np.float32:
            effort = StoppingRule(effort.max_iter, max(effort.tolerance, 1e-7))

        def on_step(x: Array) -> None:
            """Count an iteration, and report progress on long fits."""
            self.n_iter += 1
            if self.reports_steps or (self.objective.n_rows > 200_000 and self.n_iter % 10 == 0):
                self._on_step(coordinates.to_weights(x))

        solution = minimise(penalised, coordinates.from_weights(start).astype(self.weights.dtype), effort, on_step)
        self.weights = coordinates.to_weights(solution.x)
        self.value = solution.value
        self.converged = solution.converged
        if columns is not None:
            reduced_model = as_linear(self.weights, moments)
            full_model = Linear(0 * full_model.coefficients, full_model.intercept)
            full_model.coefficients[:, columns] = reduced_model.coefficients
            self.weights = as_weights(Linear(full_model.coefficients, reduced_model.intercept), self.learner.moments)

    def scores(self, rows: Array | None = None) -> Array:
        """Return the current scores of some or all training rows, computed in chunks to save memory."""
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
        """Return the current linear model, behind the learner's feature map if it has one."""
        return self.learner.predictor(as_linear(self.weights, self.learner.moments))
