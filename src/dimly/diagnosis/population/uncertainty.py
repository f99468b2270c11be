"""Estimate class shares and their covariance from the likelihood of the weak evidence.

The out-of-fold scores get an offset for each class in each part of the population, and one common scale. These few
parameters are fitted almost without a penalty, which removes the shrinkage from the model's regularisation. Their
covariance comes from the variation between statements, with the learnt confusion matrices profiled out.
"""

import numpy as np

from dimly.arrays import Array, log_softmax, softmax
from dimly.diagnosis.audit import Audit
from dimly.models.base import StoppingRule
from dimly.models.lbfgs import minimise
from dimly.objective.compiled import Objective
from dimly.objective.inference import statement_losses
from dimly.supervision.evidence import Evidence

# The inverse variances of very weak priors, on an offset and on the scale.
_OFFSET_PRIOR, _SCALE_PRIOR = 1e-3, 1.0
# The step size for finite differences.
_STEP = 0.03


class ShareRecalibration:
    """A recalibration of the out-of-fold scores, with an offset for each class and part, and one common scale.

    `part` is each row's index among the parts of the population. A parameter vector `x` has the offsets of all classes
    but the first, and then the change in scale. `estimate` is the fitted vector.
    """

    def __init__(self, audit: Audit, evidence: Evidence, part: Array) -> None:
        self.audit, self.part, self.people = audit, part, audit.people
        self.n_parts, self.n_classes = int(part.max()) + 1, len(audit.classes)
        self.objective = Objective(evidence, channels=audit.channels)
        self._base_scores = np.maximum(log_softmax(audit.out_of_fold if audit.has_features else audit.scores), -12.0)
        self._centred_scores = self._base_scores - (self._sum_by_part(self._base_scores) / np.bincount(part))[:, part]
        self._prior = np.append(np.full(self.n_parts * (self.n_classes - 1), _OFFSET_PRIOR), _SCALE_PRIOR)
        self.estimate = self._fit_parameters()

    def _sum_by_part(self, values: Array) -> Array:
        """Sum each line of `values` over the rows of each part."""
        return np.array([np.bincount(self.part, line, minlength=self.n_parts) for line in values])

    def scores(self, x: Array) -> Array:
        """Return the recalibrated scores for the parameters `x`, with shape (n_classes, n_rows)."""
        offsets = np.vstack([np.zeros(self.n_parts), x[:-1].reshape(-1, self.n_parts)])
        return np.asarray(self._base_scores + x[-1] * self._centred_scores + offsets[:, self.part])

    def shifted(self, part: int, k: int, amount: float) -> Array:
        """Return the fitted scores with `amount` added to class `k` on the rows of one `part`."""
        scores = self.scores(self.estimate)
        scores[k, self.part == part] += amount
        return scores

    def shares(self, scores: Array) -> Array:
        """Return the class shares that `scores` imply, with shape (n_classes, n_parts)."""
        return np.asarray(
            self._sum_by_part(softmax(scores) * self.people) / np.maximum(self._sum_by_part(self.people[None]), 1e-300)
        )

    def _value_and_gradient(self, x: Array) -> tuple[float, Array]:
        """Return the penalised negative log-likelihood at `x`, and its gradient."""
        loss, gradient = self.objective(self.scores(x))
        slope = np.append(self._sum_by_part(gradient[1:]), np.vdot(gradient, self._centred_scores))
        return loss + float(self._prior @ x**2) / 2, slope + self._prior * x

    def _profile_channels(self, x: Array, steps: int) -> None:
        """Re-estimate the objective's confusion matrices by up to `steps` EM steps, with `x` held fixed."""
        sources, channels = self.objective.row_sources, self.objective.channels
        if sources.has_learnt_channels:
            channels = sources.run_em(channels, self.scores(x)[:, sources.rows], steps, 1e-5)
            self.objective = self.objective.with_channels(channels)

    def _fit_parameters(self) -> Array:
        """Return the best parameters, by alternating L-BFGS on them with EM on the confusion matrices."""
        # Precondition each parameter by the amount of evidence on it.
        mass = np.bincount(self.part, self.objective.masses[0], minlength=self.n_parts)
        scale = (0.1 * np.append(np.tile(mass, self.n_classes - 1), mass.sum()) + 1) ** -0.5
        x = np.zeros(len(scale))

        def scaled(z: Array) -> tuple[float, Array]:
            """Return the objective and its gradient in rescaled coordinates."""
            value, gradient = self._value_and_gradient(z * scale)
            return value, gradient * scale

        for _ in range(8 if self.objective.row_sources.has_learnt_channels else 1):
            self._profile_channels(x, 10)
            x = minimise(scaled, x / scale, StoppingRule(200, 1e-9)).x * scale
        self._profile_channels(x, 60)
        return x

    def covariances(self) -> tuple[Array, Array]:
        """Return two covariance matrices of the shares: the model-based one, and the sandwich estimate.

        The first is from the inverse Hessian, and the second from the variation between statements. Both use central
        finite differences and the delta method. The shares are flattened by class and part.
        """
        x, fitted, held_out = self.estimate, self.objective, self.audit.held_out
        hessian: list[Array] = []
        influence: list[Array] = []
        jacobian: list[Array] = []
        for step in _STEP * np.eye(len(x)):
            sides = []
            for moved in (x + step, x - step):
                self._profile_channels(moved, 60)
                scores = self.scores(moved)
                losses = held_out.by_unit(statement_losses(self.objective, scores))
                sides.append((self._value_and_gradient(moved)[1], losses, self.shares(scores).ravel()))
                self.objective = fitted
            for slopes, up, down in zip((hessian, influence, jacobian), *sides, strict=True):
                slopes.append((up - down) / (2 * _STEP))
        values, vectors = np.linalg.eigh((np.array(hessian) + np.array(hessian).T) / 2)
        inverse = vectors / np.maximum(values, _OFFSET_PRIOR) @ vectors.T
        sensitivity, unit_gradients = np.array(jacobian).T @ inverse, np.array(influence)
        spread = sensitivity @ (unit_gradients - unit_gradients.mean(axis=1, keepdims=True))
        small_sample_factor = held_out.n_units / max(held_out.n_units - len(x) + 1, 1)
        overlap = self._overlap_factor()
        return overlap * sensitivity @ np.array(jacobian), overlap * small_sample_factor * spread @ spread.T

    def _overlap_factor(self) -> float:
        """Return the mean number of units that a grouped row is in, by which the covariances are multiplied.

        Units that share rows are not independent: they count each shared row that many times.
        """
        folds, n_rows = self.audit.held_out.folds, self.audit.n_rows
        groups = [source for source in self.audit.evidence.observed if source.groups is not None]
        pairs = [folds.unit_of[s.name][m.row] * n_rows + m.col for s in groups for m in [s.membership(n_rows).tocoo()]]
        distinct = np.unique(np.concatenate(pairs)) if pairs else np.zeros(1, dtype=int)
        return len(distinct) / max(len(np.unique(distinct % n_rows)), 1) or 1.0
