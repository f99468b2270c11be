"""What a term of the objective is, and the layout of the groups that it sees.

Inside the objective, classes lie along the first axis: sums over a few classes are then sums of
long contiguous rows, which is several times faster.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dimly.arrays import Array, normalise_logs

Sums = tuple[Array, ...]


class Members:
    """The members of a batch of groups: log-probabilities (classes, groups, slots), and memberships.

    A slot that pads a smaller group has membership 0. Terms reach members only through `total`, so
    the same term serves a group whose members lie in several places. `pliancy` is the share of its
    group's tilt that each member takes, where that is not all of it.
    """

    def __init__(self, logp: Array, weights: Array, pliancy: Array | None = None) -> None:
        self.logp, self.weights, self.pliancy = logp, weights, pliancy
        self._last_tilt: tuple[Array, tuple[Array, Array]] | None = None

    def total(self, function: Callable[..., Sums], *by_group: Array) -> Sums:
        """Each group's sums, from `function(members, *by_group)`. Groups lie along every first axis."""
        return function(self, *by_group)

    def gathered(self) -> "Members":
        """The members themselves, in one place. Only terms for small groups ask for this."""
        return self

    def subset(self, groups: Array) -> "Members":
        return Members(
            self.logp[:, groups], self.weights[groups], None if self.pliancy is None else self.pliancy[groups]
        )

    @cached_property
    def probabilities(self) -> Array:
        return np.asarray(np.exp(np.maximum(self.logp, -690.0)))

    def tilted(self, tilt: Array) -> tuple[Array, Array]:
        """`q ∝ η exp(tilt)`, and the logarithm of each member's normaliser."""
        if self._last_tilt is None or not np.array_equal(self._last_tilt[0], tilt):
            by_member = tilt.T[:, :, None] if self.pliancy is None else tilt.T[:, :, None] * self.pliancy
            self._last_tilt = tilt.copy(), normalise_logs(self.logp + by_member)
        return self._last_tilt[1]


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


class Bags:
    """A batch of groups of like size, padded to one width. `rows` are positions within a block."""

    def __init__(self, membership: Any, first_slots: Array | None = None, width: int | None = None) -> None:
        """`first_slots` and `width` leave room for members that lie elsewhere."""
        counts = np.diff(membership.indptr)
        slots = (
            np.arange(width or counts.max()) - (np.zeros_like(counts) if first_slots is None else first_slots)[:, None]
        )
        self.real = (slots >= 0) & (slots < counts[:, None])
        self.rows = np.zeros(self.real.shape, dtype=np.intp)
        self.weights = np.zeros(self.real.shape)
        self.rows[self.real], self.weights[self.real] = membership.indices, membership.data
        self._targets = membership.indices.astype(np.intp)
        self._padded = not self.real.all()
        self._overlap = np.bincount(self._targets).max() > 1

    def members(self, logp: Array) -> Members:
        return Members(np.take(logp, self.rows, axis=1), self.weights)

    def add_to(self, by_row: Array, by_slot: Array) -> None:
        """Add each member's values to its row's."""
        values = by_slot[:, self.real] if self._padded else by_slot.reshape(len(by_slot), -1)
        for row_values, member_values in zip(by_row, values, strict=True):
            if self._overlap:
                row_values += np.bincount(self._targets, member_values, minlength=len(row_values))
            else:
                row_values[self._targets] += member_values


@dataclass
class Placed:
    """A term with its groups, their weights, and the statements of the source that they are."""

    term: Term
    bags: Bags
    weights: Array
    source: str
    statements: Array
