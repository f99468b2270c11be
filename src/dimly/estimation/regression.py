"""Linear and logistic regression with valid confidence intervals, where the true class is known only on the checks.

Each row adds `λ ĝ + weight * (g - λ ĝ)` to the estimating equation. Here g is the row's score function under its true
class, and ĝ is the expectation of g under its predicted probabilities. So the probabilities need not be right (Egami
and others, 2023). Each coefficient uses the λ that minimises its variance (Angelopoulos, Duchi and Zrnic, 2023).
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats
from scipy.special import expit

from dimly.arrays import Array
from dimly.estimation.means import Z_95
from dimly.estimation.sample import MIN_CHECKS, Sample

# λ is rounded, so that many coefficients share a few fits.
_LAMBDA_STEP, _MAX_LAMBDA = 0.05, 1.2
# A fit that needs more steps has no finite solution. Log-odds are clipped, so that no row's slope is 0.
_MAX_NEWTON_STEPS, _MAX_LOG_ODDS = 60, 25.0


class SeparationError(ArithmeticError):
    """Raised when a fit has no finite solution, as under perfect separation. `term` indexes the likeliest cause."""

    def __init__(self, term: int) -> None:
        self.term = term


@dataclass(frozen=True)
class RegressionDesign:
    """The design matrix and outcome of a regression, for each class that a row could have.

    `terms` has the shape (classes, rows, terms), and `outcome` the shape (classes, rows).
    """

    terms: Array
    outcome: Array
    is_logistic: bool

    def solve(self, masses: Array, start: Array | None = None) -> Array:
        """Fit the coefficients by Newton's method, with the weights `masses` of shape (classes, rows).

        Raises `SeparationError` if the Hessian is singular or the fit does not converge.
        """
        coefficients = np.zeros(self.terms.shape[2]) if start is None else start
        spread = self.terms.std(axis=(0, 1))
        for _ in range(_MAX_NEWTON_STEPS):
            try:
                step = np.linalg.solve(
                    self.hessian(masses, coefficients), np.einsum("kn,knp->p", masses, self.scores(coefficients))
                )
            except np.linalg.LinAlgError:
                break
            max_change = np.abs((self.terms @ step)[masses != 0]).max()
            coefficients = coefficients + step / (max(max_change / 5, 1) if self.is_logistic else 1)
            if not self.is_logistic or max_change < 1e-8:
                return np.asarray(coefficients)
        raise SeparationError(int(np.argmax(np.abs(coefficients) * spread)))

    def scores(self, coefficients: Array) -> Array:
        """Return the score function, `terms * residual`, with the shape (classes, rows, terms)."""
        linear = self.terms @ coefficients
        return np.asarray(self.terms * (self.outcome - (expit(linear) if self.is_logistic else linear))[..., None])

    def slopes(self, coefficients: Array) -> Array:
        """Return the inverse link's derivative for each class and row: `p * (1 - p)` if logistic, and otherwise 1."""
        probability = expit(np.clip(self.terms @ coefficients, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))
        return np.asarray(probability * (1 - probability) if self.is_logistic else np.ones_like(probability))

    def hessian(self, masses: Array, coefficients: Array) -> Array:
        """Return the Hessian of the loss, with the weights `masses` of shape (classes, rows)."""
        flat = self.terms.reshape(-1, self.terms.shape[2])
        return np.asarray(flat.T @ (flat * (masses * self.slopes(coefficients)).reshape(-1, 1)))


class Coefficients(NamedTuple):
    """Regression coefficients with 95% confidence intervals and standard errors, one entry per term.

    `least_error` is the standard error that would remain if every row were checked. `n_checks` is the effective number
    of checks behind a term, and is infinite if every row is checked.
    """

    value: Array
    lower: Array
    upper: Array
    error: Array
    least_error: Array
    n_checks: Array


class Regression:
    """A prediction-powered regression, from checked classes and every row's predicted class probabilities.

    `truth` has the class of each row of `sample.checked`, and `predicted` has the shape (rows, classes). Rows with the
    same number in `clusters` may be correlated. The intervals are for new rows from the same distribution. They allow
    for any class on skipped rows, and on rows that could not have been drawn.

    Examples
    --------
    >>> x, truth = np.arange(200) % 2, (np.arange(200) % 8 > 4) * 1
    >>> matrices = np.array([np.column_stack([x * 0 + 1, x])] * 2)
    >>> model = RegressionDesign(matrices, np.outer([0, 1], np.ones(200)), False)
    >>> sample = Sample.of(np.arange(40), 0.2, 200)
    >>> Regression(model, truth[:40], sample, np.eye(2)[truth]).corrected().value.round(2).tolist()
    [0.25, 0.25]
    """

    def __init__(
        self, model: RegressionDesign, truth: Array, sample: Sample, predicted: Array, clusters: Array | None = None
    ) -> None:
        self.model, self.sample, self._predicted = model, sample, predicted.T
        self._weights = np.asarray(sample.is_unreached, dtype=float)
        self._weights[sample.rows] = sample.weights.rows
        # Where the class is unknown, the probabilities stand in for it.
        self._known, self._is_checked = self._predicted.copy(), np.isin(np.arange(sample.n_rows), sample.checked)
        self._known[:, sample.checked] = np.eye(len(self._known))[:, truth]
        rows = np.arange(sample.n_rows)
        self._by_cluster = sparse.csr_array((np.ones(len(rows)), (rows if clusters is None else clusters, rows)))
        self._is_clustered = clusters is not None
        self._initial_fit = model.solve(self._masses(0))

    def _masses(self, share: float) -> Array:
        """Return the weight of each class and row in the estimating equation, for λ equal to `share`."""
        return np.asarray(self._weights * self._known + share * (1 - self._weights) * self._predicted)

    def from_checks_alone(self) -> Coefficients:
        """Return the coefficients of the weighted regression on the checked rows alone."""
        return self._fit_at(0)

    def corrected(self) -> Coefficients:
        """Return the coefficients from the checks and the predicted probabilities together, each at its best λ."""
        results = np.array(self._fit_at(0))
        for share in np.unique(shares := self._best_lambdas()):
            # Negative weights can leave no solution. Half the λ has fewer, and the fallback is the checks alone.
            for tried in (share, share / 2) if share else ():
                with suppress(SeparationError):
                    results[:, shares == share] = np.array(self._fit_at(tried))[:, shares == share]
                    break
        return Coefficients(*results)

    def _best_lambdas(self) -> Array:
        """Return the λ that minimises each coefficient's variance.

        A term with few checks would overfit them, so each λ is shrunk toward the average over all terms.
        """
        influence = self._influence(self._masses(0), self._initial_fit)[0]
        from_checks, from_predictions = (
            self._by_cluster @ np.einsum("kn,knp->np", masses, influence)
            for masses in (self._masses(0), self._masses(1) - self._masses(0))
        )
        best = np.clip(
            -np.sum(from_checks * from_predictions, axis=0) / np.maximum(np.sum(from_predictions**2, axis=0), 1e-300),
            0,
            _MAX_LAMBDA,
        )
        n_checks = np.minimum(self._n_checks, self.sample.n_rows)
        average = np.average(best, weights=n_checks)
        shrunk = (n_checks * best + MIN_CHECKS * average) / (n_checks + MIN_CHECKS)
        return np.asarray(np.round(shrunk / _LAMBDA_STEP) * _LAMBDA_STEP)

    def _influence(self, masses: Array, coefficients: Array) -> tuple[Array, Array]:
        """Return the influence of a unit weight at each class and row on the coefficients, and its leverage."""
        inverse = np.linalg.inv(self.model.hessian(masses, coefficients))
        leverage = np.sum((self.model.terms @ inverse) * self.model.terms, axis=2) * self.model.slopes(coefficients)
        return self.model.scores(coefficients) @ inverse, leverage

    def _fit_at(self, share: float) -> Coefficients:
        """Fit the coefficients and their intervals for λ equal to `share`.

        The variance is the sandwich estimate, plus an allowance for label errors that no check has shown. A check with
        a large weight pulls the fit toward itself, so its residual is inflated by its leverage.
        """
        value = self.model.solve(masses := self._masses(share), self._initial_fit)
        influence, leverage = self._influence(masses, value)
        self_influence = np.clip(np.sum(self._known * leverage, axis=0) * (self._weights - 1), 0, 0.75)
        variance = self._variance(np.einsum("kn,knp->np", masses / (1 - self_influence), influence))
        expected = np.einsum("kn,knp->np", self._known, influence)
        min_variance = np.minimum(self._weights @ expected**2, variance)
        variance = min_variance + np.hypot(
            variance - min_variance, Z_95**2 * self._shift_from_one_error(influence, expected) ** 2
        )
        # Widen the interval by the most that the rows of unknown class could move each coefficient.
        unknown = np.flatnonzero((self._weights > 0) & ~self._is_checked)
        below, above = (
            self._weights[unknown] @ (end(influence[:, unknown], axis=0) - expected[unknown])
            for end in (np.min, np.max)
        )
        margin = self._quantile * np.sqrt(variance)
        limits = value - margin + below, value + margin + above
        return Coefficients(value, *limits, np.sqrt(variance), np.sqrt(min_variance), self._n_checks)

    def _shift_from_one_error(self, influence: Array, expected: Array) -> Array:
        """Return how far each coefficient would move if one more influential check had another class.

        With good weak labels few checks disagree, and the sandwich estimate misses errors that happened not to be
        drawn. As in Wilson's interval, z² such checks are allowed for. The allowance fades as the checks show real
        errors.
        """
        rows = self.sample.checked
        moves = np.abs(influence[:, rows] - expected[rows]).max(axis=0) * (self._weights[rows, None] - 1).clip(0)
        by_move = self._weights[rows, None] * moves
        return np.asarray(np.sum(by_move * moves, axis=0) / np.maximum(by_move.sum(axis=0), 1e-300))

    def _variance(self, moves: Array) -> Array:
        """Return each coefficient's cluster-robust variance, from the rows' influences of shape (rows, terms)."""
        (n_clusters, n_rows), n_terms = self._by_cluster.shape, moves.shape[1]
        correction = n_clusters / (n_clusters - 1) * (n_rows - 1) / (n_rows - n_terms) if self._is_clustered else 1
        return np.asarray(correction * np.sum((self._by_cluster @ moves) ** 2, axis=0))

    @cached_property
    def _n_checks(self) -> Array:
        """The effective number of checks behind each term (Satterthwaite's approximation)."""
        if self._is_checked.all():
            return np.full(len(self._initial_fit), np.inf)
        cells = self._known[:, self.sample.checked].argmax(axis=0), self.sample.checked
        inverse = np.linalg.inv(self.model.hessian(self._masses(0), self._initial_fit))
        contribution = (self.model.terms[cells] @ inverse * self._weights[cells[1], None]) ** 2
        contribution *= self.model.slopes(self._initial_fit)[cells][:, None]
        return np.asarray(contribution.sum(axis=0) ** 2 / np.maximum(np.sum(contribution**2, axis=0), 1e-300))

    @property
    def _quantile(self) -> Array:
        """The quantile of Student's t for each term's 95% interval."""
        dof = np.maximum(self._n_checks - 1, 1)
        if self._is_clustered:
            dof = np.minimum(dof, np.count_nonzero(self._by_cluster @ self._is_checked) - 1)
        return np.asarray(stats.t.ppf(0.975, dof))


def checks_needed_for_width(width: float, coefficients: Coefficients, n_checks: int, n_rows: int) -> Array:
    """Return about how many more uniformly drawn checks would narrow each coefficient's interval to `width`.

    It is 0 where the interval is narrow enough already, and infinite where even checking every row would not do.
    """
    allowed_variance = (width / 2 / Z_95) ** 2 - coefficients.least_error**2
    sampling_variance = np.maximum(coefficients.error**2 - coefficients.least_error**2, 1e-300)
    total = 1 / (1 / n_rows + np.maximum(allowed_variance, 0) / sampling_variance * (1 / n_checks - 1 / n_rows))
    n_more = np.where(allowed_variance > 0, np.ceil(np.maximum(total - n_checks, 0) / 10) * 10, np.inf)
    return np.where(coefficients.upper - coefficients.lower <= width, 0, n_more)
