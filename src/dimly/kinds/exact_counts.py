"""The term for whole, noiseless counts of a small group, where the saddle point is miscalibrated."""

import numpy as np

from dimly.arrays import Array
from dimly.kinds.saddle_counts import SaddleCounts
from dimly.objective.lattice import MAX_ROWS, LatticeTerm
from dimly.supervision.term import Members


def _tallies(counts: Array, sizes: Array) -> Array:
    """The counts, with one more column for all the unreported classes together."""
    return np.column_stack([np.nan_to_num(counts), sizes - np.nansum(counts, axis=1)])


def is_small(counts: Array, sizes: Array) -> Array:
    """Which groups have whole counts, and few enough partial counts to enumerate."""
    tallies = _tallies(counts, sizes)
    whole = (np.abs(tallies - np.round(tallies)) < 1e-9).all(axis=1)
    states = np.log(np.maximum(np.round(tallies), 0) + 1).sum(axis=1)
    return np.asarray(whole & (sizes <= MAX_ROWS) & (states <= np.log(32 * sizes) + 1e-9))


def lattice_shapes(counts: Array, sizes: Array) -> Array:
    """Each group's lattice, without its commonest class, and rounded up so that many groups share one."""
    lengths = -np.sort(-np.round(_tallies(counts, sizes)), axis=1)[:, 1:] + 1
    rounded = np.where(lengths > 3, 2 ** np.ceil(np.log2(lengths)), lengths)
    single_axis = (lengths[:, 1:] == 1).all(axis=1)
    rounded[single_axis, 0] = np.maximum(2 ** np.ceil(np.log2(sizes[single_axis])) // 2 + 1, 2)
    rounded[single_axis, 0] = np.minimum(rounded[single_axis, 0], 32 * np.ceil(lengths[single_axis, 0] / 32))
    return np.asarray(rounded, dtype=int)


class ExactCounts(LatticeTerm):
    """`-log P(counts)`, for groups that share one of `lattice_shapes`."""

    def __init__(self, counts: Array, sizes: Array) -> None:
        shape = [length for length in lattice_shapes(counts, sizes).max(axis=0) if length > 1]
        tallies = np.round(_tallies(counts, sizes)).astype(int)
        order = np.argsort(-tallies, axis=1, kind="stable")
        rank = np.where(tallies > 0, np.argsort(order, axis=1), -1)
        final = np.zeros((*shape, len(counts)))
        final[(*np.take_along_axis(tallies, order, axis=1).T[1 : len(shape) + 1], np.arange(len(counts)))] = 1
        super().__init__(np.where(np.isnan(counts), rank[:, -1:], rank[:, :-1]), final, saturating=False)
        self._saddle = SaddleCounts(np.round(counts), np.zeros(len(counts)), sizes)

    def _loss_and_posterior(self, members: Members) -> tuple[Array, Array]:
        # The result is the same under any tilt. One that makes the counts typical prevents underflow.
        for retry in (False, True):
            if retry:
                self._saddle.find_tilt(members)
            eta, log_totals = members.tilted(self._saddle.full_tilt)
            total, posterior = self._enumerate(eta, members.weights > 0)
            if total.min() > 1e-200:
                break
        untilt = (self._saddle.tilt * self._saddle.counts).sum(axis=1) - (log_totals * members.weights).sum(axis=1)
        return untilt - np.log(total), posterior
