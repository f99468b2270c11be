"""`Term`: the loss of statements about groups.

Inside the objective, classes lie along the first axis: sums over a few classes are then sums of
long contiguous rows, which is several times faster.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from dimly.arrays import Array, normalise_logs

Sums = tuple[Array, ...]


class Members:
    """The members of a batch of groups: log-probabilities (classes, groups, slots), and memberships.

    A slot that pads a smaller group has membership 0. Terms need members only through `total`, so
    the same term serves a group whose members lie in several places. `tilt_share` is the share of its
    group's tilt that each member takes, where that is not all of it.
    """

    # Whether the arrays are in this process. If not, only `total` and `gathered` reach them.
    is_local = True

    def __init__(self, logp: Array, weights: Array, tilt_share: Array | None = None) -> None:
        self.logp, self.weights, self.tilt_share = logp, weights, tilt_share
        self._last_tilt: tuple[bytes, tuple[Array, Array]] | None = None

    def total(self, function: Callable[..., Sums], *by_group: Array) -> Sums:
        """Each group's sums, from `function(members, *by_group)`. Groups lie along every first axis."""
        return function(self, *by_group)

    def gathered(self) -> "Members":
        """The members themselves, in one place. Only terms for small groups ask for this."""
        return self

    def subset(self, groups: Array) -> "Members":
        return Members(
            self.logp[:, groups], self.weights[groups], None if self.tilt_share is None else self.tilt_share[groups]
        )

    @property
    def is_single(self) -> bool:
        """Whether they are in single precision."""
        return self.is_local and self.logp.dtype == np.float32

    @cached_property
    def probabilities(self) -> Array:
        return np.asarray(np.exp(np.maximum(self.logp, -60.0 if self.is_single else -690.0)))

    def tilted(self, tilt: Array) -> tuple[Array, Array]:
        """`q ∝ η exp(tilt)`, and the logarithm of each member's normaliser."""
        if self._last_tilt is None or self._last_tilt[0] != tilt.tobytes():
            self._last_tilt = tilt.tobytes(), self._tilted(tilt.T[:, :, None].astype(self.logp.dtype))
        return self._last_tilt[1]

    def _tilted(self, tilt: Array) -> tuple[Array, Array]:
        if self.tilt_share is not None:
            return normalise_logs(self.logp + tilt * self.tilt_share)
        # A product spares an exponential for each member, where it does not underflow.
        top = tilt.max(axis=0)
        q = self.probabilities * np.exp(tilt - top)
        if (total := q.sum(axis=0)).min(initial=1) < (1e-10 if self.is_single else 1e-30):
            return normalise_logs(self.logp + tilt)
        q *= 1 / total
        return q, np.log(total) + top


class Term(ABC):
    """The loss of a batch of statements about groups, as a function of their members' log-probabilities.

    `solve` needs only sums over the members. It returns a message for each group, from which
    `gradient` follows member by member.
    """

    # Whether a row's own evidence conditions its probabilities before this term sees them.
    conditioned = True
    # Whether it reads the labels of members as independent draws, so that its curvature grows with them.
    counts_members = True
    # Which groups' statements admit no error, and so can be contradicted.
    certain: Array | bool = True
    # Whether it needs its members in one place, and not only sums over them.
    gathers = False
    # Whether single precision is enough for it, where the scores have no more.
    takes_single = False

    @abstractmethod
    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Each group's loss, and the message."""

    @staticmethod
    @abstractmethod
    def gradient(members: Members, *message: Array) -> Array:
        """The derivative of each group's loss in its members' log-probabilities."""

    @abstractmethod
    def posterior(self, members: Members) -> Array:
        """The members' probabilities, given their group's statement."""

    def forbidden(self) -> Array | None:
        """The classes, by group, that no member can have."""
        return None

    def unsolved(self) -> Array:
        """The groups whose inner problem did not converge in the last call."""
        return np.zeros(0, dtype=int)


# Statements of one family share a kind of term, which the function builds for any subset of them.
Family = tuple[Array, Callable[[Array], Term]]
