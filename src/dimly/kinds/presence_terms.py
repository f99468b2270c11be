"""The terms for tests of whether a group holds a class."""

import numpy as np

from dimly.arrays import BARRED, NEVER, TINY, Array, normalise_logs, softmax
from dimly.objective.lattice import LatticeTerm
from dimly.supervision.term import Members, Sums, Term

# The work doubles with each class that is treated jointly.
MAX_JOINT_CLASSES = 6
# An alternating sum is trusted while it keeps this share of its terms, and is far from underflow.
_LEAST_UNCANCELLED, _LEAST_CHANCE = 1e-5, 1e-200


def result_likelihoods(found: Array, sensitivity: Array, specificity: Array) -> tuple[Array, Array]:
    """The probability of each result if the class is absent, and if it is present. Both are 1 without a result."""
    hit, miss = found == 1, found == 0
    absent = np.where(hit, 1 - specificity[:, None], np.where(miss, specificity[:, None], 1.0))
    return absent, np.where(hit, sensitivity[:, None], np.where(miss, 1 - sensitivity[:, None], 1.0))


def _beside_the_likely(logp: Array) -> tuple[Array, Array, Array, Array]:
    """Where η is above a half; the members that have such a class; and the shares and log sum of their others."""
    likely = logp > np.log(0.5) + 1e-6
    sure = likely.any(axis=0)
    return likely, sure, *normalise_logs(np.where(likely[:, sure], BARRED, logp[:, sure]))


def log_complement(logp: Array) -> Array:
    """`log(1 - η)`, also where η rounds to 1."""
    if len(logp) == 2:
        return logp[::-1]
    likely, sure, _, log_rest = _beside_the_likely(logp)
    logs = np.log1p(-np.exp(logp.clip(-690.0, -0.69)))
    logs[:, sure] = np.where(likely[:, sure], log_rest, logs[:, sure])
    return np.asarray(logs)


def _log_absence(members: Members) -> Sums:
    return (np.einsum("kbm,bm->bk", log_complement(members.logp), members.weights),)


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
        likely, sure, others, _ = _beside_the_likely(members.logp)
        eta = members.probabilities * ~likely
        gradient = slope * (eta / (eta - 1))
        # Near η = 1 the derivative goes through the other classes, where nothing cancels.
        gradient[:, sure] += others * (slope[:, np.nonzero(sure)[0], 0] * likely[:, sure]).sum(axis=0)
        return np.asarray(gradient * members.weights)

    def posterior(self, members: Members) -> Array:
        own = log_complement(members.logp)
        log_absent = (own * members.weights).sum(axis=2, keepdims=True) - own * np.minimum(members.weights, 1)
        if_absent, if_present = self.if_absent.T[:, :, None], self.if_present.T[:, :, None]
        if_not = self._log_result(log_absent * self.exponent, if_absent, if_present)
        return softmax(members.logp + np.where(np.isneginf(if_present), 3 * NEVER, if_present - if_not))


def n_uncertain(if_absent: Array, if_present: Array) -> Array:
    """How many classes each group was tested for, apart from those that it certainly lacks."""
    return np.asarray(((if_absent != if_present) & (if_present > 0)).sum(axis=1))


class JointPresence(LatticeTerm):
    """Tests for several classes in one small group, whose rows can each account for only one of them.

    The groups have equally many classes that are `n_uncertain`.
    """

    def __init__(self, if_absent: Array, if_present: Array) -> None:
        tracked = (if_absent != if_present) & (if_present > 0)
        columns = np.where(if_present == 0, -1, np.cumsum(tracked, axis=1) * tracked)
        n_groups, n_tracked = len(columns), max(columns.max(), 0)
        absent, present = (one[tracked].reshape(n_groups, 1, n_tracked) for one in (if_absent, if_present))
        self._subsets = np.arange(2**n_tracked)[:, None] >> np.arange(n_tracked)[::-1] & 1 > 0
        of_barred = np.where(columns < 0, if_absent, 1.0).prod(axis=1, keepdims=True)
        final = of_barred * np.where(self._subsets, present, absent).prod(axis=2)
        self._factors = of_barred * np.where(self._subsets, absent - present, present).prod(axis=2)
        super().__init__(columns, final.T.reshape(*[2] * n_tracked, n_groups), saturating=True)

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """By inclusion and exclusion of the absent classes, which needs no loop; unless too much would cancel."""
        members = members.gathered()
        is_left = self.pooling[:, :1] + ~self._subsets @ self.pooling[:, 1:]
        eta, real = members.probabilities.transpose(1, 0, 2), members.weights[:, None] > 0
        left = np.where(real, is_left @ eta, 1.0)
        terms = self._factors * left.prod(axis=2)
        total = terms.sum(axis=1)
        if not np.all(total > _LEAST_UNCANCELLED * np.abs(terms).sum(axis=1) + _LEAST_CHANCE):
            return super().solve(members, temperature)
        shares = (terms / total[:, None])[:, :, None] / np.maximum(left, TINY)
        return -np.log(total), (is_left.transpose(0, 2, 1) @ shares * eta * real,)

    def _loss_and_posterior(self, members: Members) -> tuple[Array, Array]:
        eta, log_totals = members.tilted(np.where(self.columns < 0, BARRED, 0.0))
        # With this floor, the product over the tracked classes cannot underflow.
        total, posterior = self._enumerate(np.maximum(eta, 1e-40), members.weights > 0)
        return -np.log(total) - (log_totals * members.weights).sum(axis=1), posterior
