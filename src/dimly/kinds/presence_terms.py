"""The terms for tests of whether a group holds a class."""

import numpy as np

from dimly.arrays import BARRED, NEVER, TINY, Array, normalise_logs, softmax
from dimly.objective.lattice import LatticeTerm
from dimly.supervision.term import Members, Sums, Term

MAX_JOINT_CLASSES = 6


def result_likelihoods(found: Array, sensitivity: Array, specificity: Array) -> tuple[Array, Array]:
    """The probability of each result if the class is absent, and if it is present. Both are 1 without a result."""
    hit, miss = found == 1, found == 0
    absent = np.where(hit, 1 - specificity[:, None], np.where(miss, specificity[:, None], 1.0))
    return absent, np.where(hit, sensitivity[:, None], np.where(miss, 1 - sensitivity[:, None], 1.0))


def log_complement(logp: Array) -> tuple[Array, Array, Array]:
    """`log(1 - η)`; where η is above a half; and there, the other classes' shares of the rest."""
    likely = logp > np.log(0.5) + 1e-6
    if len(logp) == 2:
        return logp[::-1], likely, ~likely
    others, log_rest = normalise_logs(np.where(likely, BARRED, logp))
    return np.where(likely, log_rest, np.log1p(-np.exp(np.clip(logp, -690.0, -0.69)))), likely, others


def _log_absence(members: Members) -> Sums:
    return (np.einsum("kbm,bm->bk", log_complement(members.logp)[0], members.weights),)


class IndependentPresence(Term):
    """A group lacks a class with probability `prod(1 - η) ** exponent`. Several classes' losses add."""

    def __init__(self, if_absent: Array, if_present: Array, exponent: Array) -> None:
        with np.errstate(divide="ignore"):
            self.if_absent, self.if_present = np.log(if_absent), np.log(if_present)
        self.tested, self.exponent = if_absent != if_present, exponent[:, None]

    def forbidden(self) -> Array:
        return np.asarray(np.isneginf(self.if_present))

    @staticmethod
    def _log_result(log_absent: Array, if_absent: Array, if_present: Array) -> Array:
        log_present = np.log(-np.expm1(np.minimum(log_absent, -TINY)))
        return np.asarray(np.logaddexp(if_absent + log_absent, if_present + log_present))

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        log_absent = members.total(_log_absence)[0] * self.exponent
        log_result = self._log_result(log_absent, self.if_absent, self.if_present)
        slope = np.exp(self.if_present + log_absent - log_result) - np.exp(self.if_absent + log_absent - log_result)
        return -(log_result * self.tested).sum(axis=1), (slope * self.exponent,)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        slope = message[0].T[:, :, None]
        if len(slope) == 2:
            return np.asarray(slope[::-1] * members.weights)
        _, likely, others = log_complement(members.logp)
        # Near η = 1 the derivative goes through the other classes, where nothing cancels.
        eta = np.where(likely, 0.0, members.probabilities)
        return np.asarray((others * (slope * likely).sum(axis=0) - slope * eta / (1 - eta)) * members.weights)

    def posterior(self, members: Members) -> Array:
        own = log_complement(members.logp)[0]
        log_absent = (own * members.weights).sum(axis=2, keepdims=True) - own * np.minimum(members.weights, 1)
        if_absent, if_present = self.if_absent.T[:, :, None], self.if_present.T[:, :, None]
        if_not = self._log_result(log_absent * self.exponent, if_absent, if_present)
        return softmax(members.logp + np.where(np.isneginf(if_present), 3 * NEVER, if_present - if_not))


def n_uncertain(if_absent: Array, if_present: Array) -> Array:
    """How many classes each group was tested for, apart from those that it certainly lacks."""
    return np.asarray(((if_absent != if_present) & (if_present > 0)).sum(axis=1))


class JointPresence(LatticeTerm):
    """Tests for several classes in one small group, whose rows can each account for only one of them."""

    def __init__(self, if_absent: Array, if_present: Array) -> None:
        tracked = (if_absent != if_present) & (if_present > 0)
        columns = np.where(if_present == 0, -1, np.cumsum(tracked, axis=1) * tracked)
        final = np.where(columns < 0, if_absent, 1.0).prod(axis=1)
        for column in range(1, columns.max() + 1):
            outcomes = [np.where(columns == column, chance, 1.0).prod(axis=1) for chance in (if_absent, if_present)]
            final = final[..., None, :] * np.array(outcomes)
        super().__init__(columns, final, saturating=True)

    def _loss_and_posterior(self, members: Members) -> tuple[Array, Array]:
        eta, log_totals = members.tilted(np.where(self.columns < 0, BARRED, 0.0))
        # With this floor, the product over the tracked classes cannot underflow.
        total, posterior = self._enumerate(np.maximum(eta, 1e-40), members.weights > 0)
        return -np.log(total) - (log_totals * members.weights).sum(axis=1), posterior
