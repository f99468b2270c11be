"""Linear and logistic coefficients, where the true class is known only on the checks.

Each row adds `λ ĝ + weight * (g - λ ĝ)` to the estimating equation: g is its score under its true class, and ĝ the mean
of that under its predicted probabilities. So the probabilities need not be right (Egami and others, 2023), and each
coefficient takes the λ that gives it the least variance (Angelopoulos, Duchi and Zrnic, 2023).
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats
from scipy.special import expit

from dimly.arrays import Array
from dimly.estimation.sample import LEAST_CHECKS, Sample

# λ is rounded, so that many coefficients share a few fits.
_LAMBDA_STEP, _MOST_LAMBDA = 0.05, 1.2
# Log-odds past this are certainty, which no finite coefficient gives.
_STEPS, _CERTAIN = 60, 25.0
_Z = 1.96


class Separated(ArithmeticError):
    """A logistic coefficient grows without end. `term` is the number of the likeliest culprit."""

    def __init__(self, term: int) -> None:
        self.term = term


@dataclass(frozen=True)
class Model:
    """`terms` are by class, row and term, and `outcome` by class and row: what each would be, were that the class."""

    terms: Array
    outcome: Array
    is_logistic: bool

    def solved(self, masses: Array, start: Array | None = None) -> Array:
        """Return the coefficients, where each row counts with these masses under each class."""
        found = np.zeros(self.terms.shape[2]) if start is None else start
        spread = self.terms.std(axis=(0, 1))
        for _ in range(_STEPS):
            try:
                step = np.linalg.solve(
                    self.curvature(masses, found), np.einsum("kn,knp->p", masses, self.scores(found))
                )
            except np.linalg.LinAlgError:
                break
            moved = np.abs((self.terms @ step)[masses != 0]).max()
            found = found + step / (max(moved / 5, 1) if self.is_logistic else 1)
            if not self.is_logistic or moved < 1e-8:
                return np.asarray(found)
        raise Separated(int(np.argmax(np.abs(found) * spread)))

    def scores(self, coefficients: Array) -> Array:
        linear = self.terms @ coefficients
        return np.asarray(self.terms * (self.outcome - (expit(linear) if self.is_logistic else linear))[..., None])

    def slopes(self, coefficients: Array) -> Array:
        chance = expit(np.clip(self.terms @ coefficients, -_CERTAIN, _CERTAIN))
        return np.asarray(chance * (1 - chance) if self.is_logistic else np.ones_like(chance))

    def curvature(self, masses: Array, coefficients: Array) -> Array:
        flat = self.terms.reshape(-1, self.terms.shape[2])
        return np.asarray(flat.T @ (flat * (masses * self.slopes(coefficients)).reshape(-1, 1)))


class Coefficients(NamedTuple):
    """By term. `least_error` is the standard error that would be left with every row checked.

    `n_checks` is the effective number of checks that a term rests on. It is infinite if every row is checked.
    """

    value: Array
    lower: Array
    upper: Array
    error: Array
    least_error: Array
    n_checks: Array


class Regression:
    """The intervals are for further rows like these. Skips, and rows that had no chance, may be of any class.

    Examples
    --------
    >>> x, truth = np.arange(200) % 2, (np.arange(200) % 8 > 4) * 1
    >>> model = Model(np.array([np.column_stack([x * 0 + 1, x])] * 2), np.outer([0, 1], np.ones(200)), False)
    >>> sample = Sample.of(np.arange(40), 0.2, 200)
    >>> Regression(model, truth[:40], sample, np.eye(2)[truth]).corrected().value.round(2).tolist()
    [0.25, 0.25]
    """

    def __init__(
        self, model: Model, truth: Array, sample: Sample, predicted: Array, clusters: Array | None = None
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
        self._pilot = model.solved(self._masses(0))

    def _masses(self, share: float) -> Array:
        return np.asarray(self._weights * self._known + share * (1 - self._weights) * self._predicted)

    def from_checks_alone(self) -> Coefficients:
        """Return the weighted regression on the checked rows."""
        return self._at(0)

    def corrected(self) -> Coefficients:
        """Return the coefficients from the checks and the predicted probabilities together."""
        found = np.array(self._at(0))
        for share in np.unique(shares := self._best_shares()):
            # Negative masses can leave no solution. A smaller share has fewer, and at worst the checks alone stand.
            for tried in (share, share / 2) if share else ():
                with suppress(Separated):
                    found[:, shares == share] = np.array(self._at(tried))[:, shares == share]
                    break
        return Coefficients(*found)

    def _best_shares(self) -> Array:
        """Return each term's λ. One that rests on few checks would overfit them, so it keeps to the others'."""
        influence = self._influence(self._masses(0), self._pilot)[0]
        own, other = (
            self._by_cluster @ np.einsum("kn,knp->np", masses, influence)
            for masses in (self._masses(0), self._masses(1) - self._masses(0))
        )
        best = np.clip(-np.sum(own * other, axis=0) / np.maximum(np.sum(other**2, axis=0), 1e-300), 0, _MOST_LAMBDA)
        n_checks = np.minimum(self._n_checks, self.sample.n_rows)
        usual = np.average(best, weights=n_checks)
        shrunk = (n_checks * best + LEAST_CHECKS * usual) / (n_checks + LEAST_CHECKS)
        return np.asarray(np.round(shrunk / _LAMBDA_STEP) * _LAMBDA_STEP)

    def _influence(self, masses: Array, coefficients: Array) -> tuple[Array, Array]:
        """Return how far a unit of mass on each class and row moves the coefficients, and its leverage."""
        inverse = np.linalg.inv(self.model.curvature(masses, coefficients))
        leverage = np.sum((self.model.terms @ inverse) * self.model.terms, axis=2) * self.model.slopes(coefficients)
        return self.model.scores(coefficients) @ inverse, leverage

    def _at(self, share: float) -> Coefficients:
        """Return the fit at one λ. Its variance is the sandwich's, plus that of errors which no check has shown.

        A check that stands for many rows flatters its own residual, which is put back.
        """
        value = self.model.solved(masses := self._masses(share), self._pilot)
        influence, leverage = self._influence(masses, value)
        flattery = np.clip(np.sum(self._known * leverage, axis=0) * (self._weights - 1), 0, 0.75)
        variance = self._variance(np.einsum("kn,knp->np", masses / (1 - flattery), influence))
        expected = np.einsum("kn,knp->np", self._known, influence)
        least = np.minimum(self._weights @ expected**2, variance)
        variance = least + np.hypot(variance - least, _Z**2 * self._move_by_an_error(influence, expected) ** 2)
        unknown = np.flatnonzero((self._weights > 0) & ~self._is_checked)
        below, above = (
            self._weights[unknown] @ (end(influence[:, unknown], axis=0) - expected[unknown])
            for end in (np.min, np.max)
        )
        margin = self._quantile * np.sqrt(variance)
        limits = value - margin + below, value + margin + above
        return Coefficients(value, *limits, np.sqrt(variance), np.sqrt(least), self._n_checks)

    def _move_by_an_error(self, influence: Array, expected: Array) -> Array:
        """Return how far each coefficient would move if one more check had another class, where that matters.

        With good weak labels few checks disagree, and the sandwich misses errors that happened not to be drawn. As in
        Wilson's interval, z² such checks are allowed for. That fades as the checks show errors of their own.
        """
        rows = self.sample.checked
        moves = np.abs(influence[:, rows] - expected[rows]).max(axis=0) * (self._weights[rows, None] - 1).clip(0)
        by_move = self._weights[rows, None] * moves
        return np.asarray(np.sum(by_move * moves, axis=0) / np.maximum(by_move.sum(axis=0), 1e-300))

    def _variance(self, moves: Array) -> Array:
        (n_clusters, n_rows), n_terms = self._by_cluster.shape, moves.shape[1]
        correction = n_clusters / (n_clusters - 1) * (n_rows - 1) / (n_rows - n_terms) if self._is_clustered else 1
        return np.asarray(correction * np.sum((self._by_cluster @ moves) ** 2, axis=0))

    @cached_property
    def _n_checks(self) -> Array:
        """The effective number of checks behind each term, from how unevenly they bear on it (Satterthwaite's)."""
        if self._is_checked.all():
            return np.full(len(self._pilot), np.inf)
        cells = self._known[:, self.sample.checked].argmax(axis=0), self.sample.checked
        inverse = np.linalg.inv(self.model.curvature(self._masses(0), self._pilot))
        bearing = (self.model.terms[cells] @ inverse * self._weights[cells[1], None]) ** 2
        bearing *= self.model.slopes(self._pilot)[cells][:, None]
        return np.asarray(bearing.sum(axis=0) ** 2 / np.maximum(np.sum(bearing**2, axis=0), 1e-300))

    @property
    def _quantile(self) -> Array:
        freedom = np.maximum(self._n_checks - 1, 1)
        if self._is_clustered:
            freedom = np.minimum(freedom, np.count_nonzero(self._by_cluster @ self._is_checked) - 1)
        return np.asarray(stats.t.ppf(0.975, freedom))


def checks_for(width: float, found: Coefficients, n_checks: int, n_rows: int) -> Array:
    """Return about how many more uniform checks narrow each interval to `width`; infinity if not even all would."""
    wanted = (width / 2 / _Z) ** 2 - found.least_error**2
    from_checks = np.maximum(found.error**2 - found.least_error**2, 1e-300)
    total = 1 / (1 / n_rows + np.maximum(wanted, 0) / from_checks * (1 / n_checks - 1 / n_rows))
    more = np.where(wanted > 0, np.ceil(np.maximum(total - n_checks, 0) / 10) * 10, np.inf)
    return np.where(found.upper - found.lower <= width, 0, more)
