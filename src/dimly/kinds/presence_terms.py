"""Compute the likelihood of tests for whether a group contains a class. η is a row's class probabilities."""

import numpy as np

from dimly.arrays import BARRED, LOG_ZERO, TINY, Array, softmax, softmax_and_logsumexp
from dimly.objective.lattice import LatticeTerm
from dimly.supervision.term import Members, Sums, Term

# The most classes that are treated jointly. The work doubles with each one.
MAX_JOINT_CLASSES = 6
# An alternating sum is trusted only if it exceeds this share of its terms' absolute sum, and is far from underflow.
_MIN_UNCANCELLED, _MIN_PROBABILITY = 1e-5, 1e-200


def result_likelihoods(found: Array, sensitivity: Array, specificity: Array) -> tuple[Array, Array]:
    """Return the probability of each test result if the class is absent, and if it is present.

    Both arrays have shape (groups, classes), and are 1 where the class was not tested.
    """
    hit, miss = found == 1, found == 0
    absent = np.where(hit, 1 - specificity[:, None], np.where(miss, specificity[:, None], 1.0))
    return absent, np.where(hit, sensitivity[:, None], np.where(miss, 1 - sensitivity[:, None], 1.0))


def _split_dominant_class(logp: Array) -> tuple[Array, Array, Array, Array]:
    """Separate each member's dominant class, whose probability is above a half, from its other classes.

    Return a mask of the dominant classes, a mask of the members that have one, and for those members the normalised
    probabilities and the log total of the other classes.
    """
    is_dominant = logp > np.log(0.5) + 1e-6
    has_dominant = is_dominant.any(axis=0)
    return (
        is_dominant,
        has_dominant,
        *softmax_and_logsumexp(np.where(is_dominant[:, has_dominant], BARRED, logp[:, has_dominant])),
    )


def log_complement(logp: Array) -> Array:
    """Return `log(1 - η)` from `log η`, accurately even where η rounds to 1. Classes lie along the first axis."""
    if len(logp) == 2:
        return logp[::-1]
    is_dominant, has_dominant, _, log_rest = _split_dominant_class(logp)
    logs = np.log1p(-np.exp(logp.clip(-690.0, -0.69)))
    logs[:, has_dominant] = np.where(is_dominant[:, has_dominant], log_rest, logs[:, has_dominant])
    return np.asarray(logs)


def _log_absence(members: Members) -> Sums:
    """Return the log-probability that no member has each class, with shape (groups, classes)."""
    return (np.einsum("kbm,bm->bk", log_complement(members.logp), members.weights),)


class IndependentPresence(Term):
    """The loss of presence tests, with each class treated separately and the classes' losses added.

    A group lacks a class with probability `prod(1 - η) ** exponent`. `if_absent` and `if_present` come from
    `result_likelihoods`.
    """

    def __init__(self, if_absent: Array, if_present: Array, exponent: Array) -> None:
        with np.errstate(divide="ignore"):
            self.if_absent, self.if_present = np.log(if_absent), np.log(if_present)
        self.tested, self.exponent = if_absent != if_present, exponent[:, None]

    def forbidden(self) -> Array:
        """Return a mask of the classes that a negative test with perfect sensitivity rules out in each group."""
        return np.asarray(np.isneginf(self.if_present))

    @staticmethod
    def _log_result(log_absent: Array, if_absent: Array, if_present: Array) -> Array:
        """Return the log-probability of each test result, given the log-probability that the class is absent."""
        log_present = np.log(-np.expm1(np.minimum(log_absent, -TINY)))
        return np.asarray(np.logaddexp(if_absent + log_absent, if_present + log_present))

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Return each group's loss, and its derivative with respect to the sum of `log(1 - η)` for each class."""
        log_absent = members.total(_log_absence)[0] * self.exponent
        log_result = self._log_result(log_absent, self.if_absent, self.if_present)
        slope = np.exp(self.if_present + log_absent - log_result) - np.exp(self.if_absent + log_absent - log_result)
        return -(log_result * self.tested).sum(axis=1), (slope * self.exponent,)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        """Return the gradient in the members' log-probabilities, by the chain rule through `log(1 - η)`."""
        slope = message[0].T[:, :, None]
        if len(slope) == 2:
            return np.asarray(slope[::-1] * members.weights)
        is_dominant, has_dominant, rest, _ = _split_dominant_class(members.logp)
        eta = members.probabilities * ~is_dominant
        gradient = slope * (eta / (eta - 1))
        # Near η = 1, differentiate through the other classes instead, which avoids cancellation.
        gradient[:, has_dominant] += rest * (
            slope[:, np.nonzero(has_dominant)[0], 0] * is_dominant[:, has_dominant]
        ).sum(axis=0)
        return np.asarray(gradient * members.weights)

    def posterior(self, members: Members) -> Array:
        """Return the members' probabilities, with each class weighted by its likelihood ratio for the test result.

        The ratio compares the result's probability if the member has the class with that if only the other members
        could have it.
        """
        log_not_class = log_complement(members.logp)
        log_absent = (log_not_class * members.weights).sum(axis=2, keepdims=True) - log_not_class * np.minimum(
            members.weights, 1
        )
        if_absent, if_present = self.if_absent.T[:, :, None], self.if_present.T[:, :, None]
        if_others_only = self._log_result(log_absent * self.exponent, if_absent, if_present)
        return softmax(members.logp + np.where(np.isneginf(if_present), 3 * LOG_ZERO, if_present - if_others_only))


def n_uncertain(if_absent: Array, if_present: Array) -> Array:
    """Return the number of classes that each group was tested for, excluding those that it certainly lacks."""
    return np.asarray(((if_absent != if_present) & (if_present > 0)).sum(axis=1))


class JointPresence(LatticeTerm):
    """The exact loss of tests for several classes in a small group, where each row accounts for only one class.

    All groups in the batch must have the same `n_uncertain`.
    """

    def __init__(self, if_absent: Array, if_present: Array) -> None:
        tracked = (if_absent != if_present) & (if_present > 0)
        # Each class's lattice column: -1 if it is ruled out, 0 if it is untested, and 1, 2, ... if it is tracked.
        columns = np.where(if_present == 0, -1, np.cumsum(tracked, axis=1) * tracked)
        n_groups, n_tracked = len(columns), max(columns.max(), 0)
        absent, present = (
            likelihood[tracked].reshape(n_groups, 1, n_tracked) for likelihood in (if_absent, if_present)
        )
        # One Boolean row for each subset of the tracked classes.
        self._subsets = np.arange(2**n_tracked)[:, None] >> np.arange(n_tracked)[::-1] & 1 > 0
        ruled_out_factor = np.where(columns < 0, if_absent, 1.0).prod(axis=1, keepdims=True)
        # For each subset: the results' likelihood if exactly those classes are present, and its inclusion–exclusion
        # coefficient when they are absent.
        final = ruled_out_factor * np.where(self._subsets, present, absent).prod(axis=2)
        self._factors = ruled_out_factor * np.where(self._subsets, absent - present, present).prod(axis=2)
        super().__init__(columns, final.T.reshape(*[2] * n_tracked, n_groups), saturating=True)

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Return each group's loss and the message, by inclusion–exclusion over the sets of absent classes.

        That needs no loop over the members. If the alternating sum would lose too much precision, the lattice recursion
        is used instead.
        """
        members = members.gathered()
        is_allowed = self.pooling[:, :1] + ~self._subsets @ self.pooling[:, 1:]
        eta, is_member = members.probabilities.transpose(1, 0, 2), members.weights[:, None] > 0
        allowed_mass = np.where(is_member, is_allowed @ eta, 1.0)
        terms = self._factors * allowed_mass.prod(axis=2)
        total = terms.sum(axis=1)
        if not np.all(total > _MIN_UNCANCELLED * np.abs(terms).sum(axis=1) + _MIN_PROBABILITY):
            return super().solve(members, temperature)
        shares = (terms / total[:, None])[:, :, None] / np.maximum(allowed_mass, TINY)
        return -np.log(total), (is_allowed.transpose(0, 2, 1) @ shares * eta * is_member,)

    def _loss_and_posterior(self, members: Members) -> tuple[Array, Array]:
        """Return each group's negative log-likelihood and its members' posterior, by the lattice recursion."""
        eta, log_totals = members.tilted(np.where(self.columns < 0, BARRED, 0.0))
        # With this floor, the product over the tracked classes cannot underflow.
        total, posterior = self._enumerate(np.maximum(eta, 1e-40), members.weights > 0)
        return -np.log(total) - (log_totals * members.weights).sum(axis=1), posterior
