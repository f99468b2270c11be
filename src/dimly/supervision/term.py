"""Define `Term`, the interface for the loss of statements about groups, and `Members`, the rows that it reads.

Inside the objective, classes lie along the first axis. A sum over a few classes is then a sum of long contiguous rows,
which is several times faster. In the formulas, η is a row's vector of class probabilities.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from dimly.arrays import Array, softmax_and_logsumexp

# Arrays with the groups along their first axis.
Sums = tuple[Array, ...]


class Members:
    """The rows of a batch of groups, padded so that every group has the same number of slots.

    `logp` holds log-probabilities of shape (classes, groups, slots). `weights` holds membership weights of shape
    (groups, slots), with 0 for padding. A tilt is a vector that is added to the log-probabilities of a group's members.
    `tilt_share` is the fraction of the tilt that each member gets, and None means all of it.

    Terms read the members only through `total`, so the same term works for a group that is spread over several workers.
    """

    # Whether the arrays are in this process. If not, only `total` and `gathered` reach them.
    is_local = True

    def __init__(self, logp: Array, weights: Array, tilt_share: Array | None = None) -> None:
        self.logp, self.weights, self.tilt_share = logp, weights, tilt_share
        self._last_tilt: tuple[bytes, tuple[Array, Array]] | None = None

    def total(self, function: Callable[..., Sums], *by_group: Array) -> Sums:
        """Return the sums over each group's members that `function(members, *by_group)` computes.

        Groups lie along the first axis of every array in `by_group` and in the result.
        """
        return function(self, *by_group)

    def gathered(self) -> "Members":
        """Return the members with their arrays in this process. Only terms for small groups need this."""
        return self

    def subset(self, groups: Array) -> "Members":
        """Return the members of the groups at these indices."""
        return Members(
            self.logp[:, groups], self.weights[groups], None if self.tilt_share is None else self.tilt_share[groups]
        )

    @property
    def is_float32(self) -> bool:
        """Whether the arrays are in this process and in single precision (float32)."""
        return self.is_local and self.logp.dtype == np.float32

    @cached_property
    def probabilities(self) -> Array:
        """The class probabilities, floored so that they do not underflow to zero."""
        return np.asarray(np.exp(np.maximum(self.logp, -60.0 if self.is_float32 else -690.0)))

    def tilted(self, tilt: Array) -> tuple[Array, Array]:
        """Return the exponentially tilted probabilities `q ∝ η exp(tilt)`, and each member's log-normaliser.

        `tilt` has shape (groups, classes). The last result is cached.
        """
        if self._last_tilt is None or self._last_tilt[0] != tilt.tobytes():
            self._last_tilt = tilt.tobytes(), self._tilted(tilt.T[:, :, None].astype(self.logp.dtype))
        return self._last_tilt[1]

    def _tilted(self, tilt: Array) -> tuple[Array, Array]:
        """Compute `tilted` without the cache, for a tilt of shape (classes, groups, 1)."""
        if self.tilt_share is not None:
            return softmax_and_logsumexp(self.logp + tilt * self.tilt_share)
        # Multiplying saves an exponential for each member. Fall back to logarithms if the product underflows.
        top = tilt.max(axis=0)
        q = self.probabilities * np.exp(tilt - top)
        if (total := q.sum(axis=0)).min(initial=1) < (1e-10 if self.is_float32 else 1e-30):
            return softmax_and_logsumexp(self.logp + tilt)
        q *= 1 / total
        return q, np.log(total) + top


class Term(ABC):
    """The loss of a batch of statements about groups, as a function of their members' log-probabilities.

    `solve` needs only sums over the members. It returns a message, a few arrays with an entry for each group, from
    which `gradient` is computed member by member.
    """

    # Whether a row's own evidence conditions its probabilities before this term sees them.
    conditioned = True
    # Whether the members' labels count as independent draws, so that the loss's curvature grows with the group's size.
    counts_members = True
    # Which groups' statements admit no error, and so can be contradicted.
    certain: Array | bool = True
    # Whether the term needs its members in one process, and not only sums over them.
    needs_local_members = False
    # Whether the term may run in single precision when the scores are in single precision.
    accepts_float32 = False

    @abstractmethod
    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Return each group's loss, and the message that `gradient` needs."""

    @staticmethod
    @abstractmethod
    def gradient(members: Members, *message: Array) -> Array:
        """Return the gradient of each group's loss with respect to its members' log-probabilities."""

    @abstractmethod
    def posterior(self, members: Members) -> Array:
        """Return the members' class probabilities, conditioned on their group's statement."""

    def forbidden(self) -> Array | None:
        """Return a mask of shape (groups, classes) of the classes that no member can have, or None."""
        return None

    def unsolved(self) -> Array:
        """Return the indices of the groups whose inner optimisation did not converge in the last call."""
        return np.zeros(0, dtype=int)


# The indices of statements that share a type of term, and a function that builds the term for any subset of them.
TermBuilder = tuple[Array, Callable[[Array], Term]]
