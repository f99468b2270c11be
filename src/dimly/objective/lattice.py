"""Compute exact likelihoods for small groups, by a forward-backward recursion on partial class counts."""

from abc import abstractmethod

import numpy as np

from dimly.arrays import TINY, Array
from dimly.supervision.term import Members, Sums, Term

# The largest group for which the exact recursion is used.
MAX_ROWS = 256


def forward_backward(eta: Array, final: Array, saturating: bool) -> tuple[Array, Array]:
    """Return each group's expectation of `final[counts]` over random labellings, and its derivative in `eta`.

    `eta` has the members' probabilities, with shape (slots, columns, groups). Column 0 is not counted, and column j
    counts along axis j - 1 of `final`, whose last axis is the groups. With `saturating`, a count stops at the end of
    its axis.
    """
    axes = [(slice(None),) * axis for axis in range(final.ndim - 1)]
    # A move is a column, with the counts before and after one more member falls in that column.
    moves = [(j, (*lead, slice(None, -1)), (*lead, slice(1, None))) for j, lead in enumerate(axes, start=1)]
    if saturating:
        moves += [(j, (*lead, slice(-1, None)), (*lead, slice(-1, None))) for j, lead in enumerate(axes, start=1)]
    n_groups = final.shape[-1]
    # Backward pass: the expectation over the remaining members, given the counts so far.
    backward = [final]
    for step in eta[::-1]:
        after = backward[-1]
        before = after * step[0]
        for column, source, target in moves:
            before[source] += after[target] * step[column]
        backward.append(before)
    origin = (0,) * (final.ndim - 1)
    total = backward.pop()[origin]
    # Forward pass: the probability of the counts so far. Combined with the backward pass, it gives the derivative.
    forward, slope = np.zeros_like(final), np.zeros_like(eta)
    forward[origin] = 1
    for step, step_slope in zip(eta, slope, strict=True):
        after, reached = backward.pop(), forward * step[0]
        step_slope[0] = (forward * after).reshape(-1, n_groups).sum(axis=0)
        for column, source, target in moves:
            step_slope[column] += (forward[source] * after[target]).reshape(-1, n_groups).sum(axis=0)
            reached[target] += forward[source] * step[column]
        forward = reached
    return total, slope


class LatticeTerm(Term):
    """The exact loss of group statements whose likelihood depends only on a few counts of members.

    Classes are pooled into columns. `columns` gives each group's column for each class, or -1 for a class that the
    group cannot contain. `final` is the likelihood at each combination of counts, as in `forward_backward`.
    """

    needs_local_members = True

    def __init__(self, columns: Array, final: Array, saturating: bool) -> None:
        self.columns, self.final, self.saturating = columns, final, saturating
        self.pooling = (columns[:, None, :] == np.arange(final.ndim)[None, :, None]).astype(float)

    def forbidden(self) -> Array:
        """Return a mask of shape (n_groups, n_classes) of the classes that have no column."""
        return self.columns < 0

    def _enumerate(self, eta: Array, real: Array) -> tuple[Array, Array]:
        """Return each group's likelihood and its members' posterior. `real` marks the slots that are not padding."""
        pooled = np.ascontiguousarray((self.pooling @ eta.transpose(1, 0, 2) * real[:, None]).transpose(2, 1, 0))
        pooled[:, 0] += ~real.T
        total, slope = forward_backward(pooled, self.final, self.saturating)
        total = np.maximum(total, TINY)
        by_class = self.pooling.transpose(0, 2, 1) @ slope.transpose(2, 1, 0)
        return total, by_class.transpose(1, 0, 2) * eta * (real / total[:, None])

    @abstractmethod
    def _loss_and_posterior(self, members: Members) -> tuple[Array, Array]:
        """Return each group's negative log-likelihood, and its members' posterior."""

    def solve(self, members: Members, temperature: float) -> tuple[Array, Sums]:
        """Return each group's loss, and its members' posterior as the message. The temperature is ignored."""
        losses, posterior = self._loss_and_posterior(members.gathered())
        return losses, (posterior.transpose(1, 0, 2),)

    @staticmethod
    def gradient(members: Members, *message: Array) -> Array:
        """Return the gradient in the members' log-probabilities, which is minus their posterior."""
        return -message[0].transpose(1, 0, 2)

    def posterior(self, members: Members) -> Array:
        """Return the members' exact class probabilities, given their group's statement."""
        return self._loss_and_posterior(members)[1]
