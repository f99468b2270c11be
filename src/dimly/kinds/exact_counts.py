"""Compute the exact likelihood of whole, noiseless class counts in small groups.

The saddle-point approximation is miscalibrated for such groups.
"""

import numpy as np

from dimly.arrays import Array
from dimly.kinds.saddle_counts import SaddleCounts
from dimly.objective.lattice import MAX_ROWS, LatticeTerm
from dimly.supervision.term import Members


def _with_remainder(counts: Array, sizes: Array) -> Array:
    """Return the counts, with 0 for each unreported class and a last column for all of them together."""
    return np.column_stack([np.nan_to_num(counts), sizes - np.nansum(counts, axis=1)])


def can_enumerate(counts: Array, sizes: Array) -> Array:
    """Return a mask of the groups whose counts are whole and small enough for the exact likelihood."""
    tallies = _with_remainder(counts, sizes)
    is_whole = (np.abs(tallies - np.round(tallies)) < 1e-9).all(axis=1)
    log_n_states = np.log(np.maximum(np.round(tallies), 0) + 1).sum(axis=1)
    return np.asarray(is_whole & (sizes <= MAX_ROWS) & (log_n_states <= np.log(32 * sizes) + 1e-9))


def lattice_shapes(counts: Array, sizes: Array) -> Array:
    """Return the shape of each group's lattice of partial counts, rounded up so that many groups share a shape.

    The lattice has an axis for each class but the commonest, whose count follows from the others.
    """
    lengths = -np.sort(-np.round(_with_remainder(counts, sizes)), axis=1)[:, 1:] + 1
    rounded = np.where(lengths > 3, 2 ** np.ceil(np.log2(lengths)), lengths)
    single_axis = (lengths[:, 1:] == 1).all(axis=1)
    rounded[single_axis, 0] = np.maximum(2 ** np.ceil(np.log2(sizes[single_axis])) // 2 + 1, 2)
    rounded[single_axis, 0] = np.minimum(rounded[single_axis, 0], 32 * np.ceil(lengths[single_axis, 0] / 32))
    return np.asarray(rounded, dtype=int)


class ExactCounts(LatticeTerm):
    """The exact loss `-log P(counts)`, for a batch of small groups that have the same row of `lattice_shapes`."""

    def __init__(self, counts: Array, sizes: Array) -> None:
        shape = [length for length in lattice_shapes(counts, sizes).max(axis=0) if length > 1]
        tallies = np.round(_with_remainder(counts, sizes)).astype(int)
        # Rank each group's classes from commonest to rarest, with -1 for a class that it does not contain.
        order = np.argsort(-tallies, axis=1, kind="stable")
        rank = np.where(tallies > 0, np.argsort(order, axis=1), -1)
        # Mark the lattice point of the observed counts.
        final = np.zeros((*shape, len(counts)))
        final[(*np.take_along_axis(tallies, order, axis=1).T[1 : len(shape) + 1], np.arange(len(counts)))] = 1
        super().__init__(np.where(np.isnan(counts), rank[:, -1:], rank[:, :-1]), final, saturating=False)
        self._saddle = SaddleCounts(np.round(counts), np.zeros(len(counts)), sizes)

    def _loss_and_posterior(self, members: Members) -> tuple[Array, Array]:
        """Return each group's negative log-likelihood and its members' posterior, by summing over all labellings."""
        # The result is the same under any exponential tilt of the probabilities. If it underflows, retry with the
        # saddle-point tilt, which makes the observed counts typical.
        for retry in (False, True):
            if retry:
                self._saddle.find_tilt(members)
            eta, log_totals = members.tilted(self._saddle.full_tilt)
            total, posterior = self._enumerate(eta, members.weights > 0)
            if total.min() > 1e-200:
                break
        untilt = (self._saddle.tilt * self._saddle.counts).sum(axis=1) - (log_totals * members.weights).sum(axis=1)
        return untilt - np.log(total), posterior
