"""From expected counts of votes, by voter, true class and given class, to each voter's table."""

import numpy as np
from scipy import stats

from dimly.arrays import Array, softmax

ASSUMED_ACCURACY = 0.8
# Priors, as numbers of votes: pooled toward the assumed accuracy, each annotator toward the pool,
# and each row of an annotator's table toward their own accuracy.
_POOL_PRIOR, _ANNOTATOR_PRIOR, _TABLE_PRIOR = 10.0, 2.0, 2.0
# Of ordered classes: the leniencies and spreads, in steps, that a voter may have; and the share of their blunders.
_LENIENCIES, _SPREADS, _BLUNDERS = np.linspace(-2, 2, 33), np.geomspace(0.3, 3, 16), 0.01
# Voters' leniencies lie about this far from 0, and their spreads' logarithms this far from the pool's.
_LENIENCY_PRIOR, _SPREAD_PRIOR = 0.5, 0.4
# As a number of votes, how firmly a table keeps to the voter's record on other labels.
_BORROWED_PRIOR = 20.0


def symmetric_tables(accuracy: Array, n_classes: int) -> Array:
    """Tables whose errors are spread evenly over the wrong classes."""
    accuracy, right = accuracy[:, None, None], np.eye(n_classes)
    return np.asarray(accuracy * right + (1 - accuracy) / (n_classes - 1) * (1 - right))


def shrunk_accuracies(counts: Array) -> Array:
    right, cast = np.einsum("akk->a", counts), counts.sum(axis=(1, 2))
    pooled = (right.sum() + _POOL_PRIOR * ASSUMED_ACCURACY) / (cast.sum() + _POOL_PRIOR)
    return np.asarray((right + _ANNOTATOR_PRIOR * pooled) / (cast + _ANNOTATOR_PRIOR))


def updated_tables(counts: Array, tables: Array) -> Array:
    n_classes = counts.shape[1]
    prior = symmetric_tables(shrunk_accuracies(counts), n_classes)
    # Annotators tend to confuse the same classes, so each one's prior leans toward the crowd's errors.
    even = 2 * n_classes * prior.mean(axis=0)
    prior *= np.sqrt((counts.sum(axis=0) + even) / ((counts.sum(axis=2, keepdims=True) * prior).sum(axis=0) + even))
    smoothed = counts + _TABLE_PRIOR * prior / prior.sum(axis=2, keepdims=True)
    # A rule that only ever gives one answer would learn that every class gives it, and so say nothing.
    one_sided = np.count_nonzero(counts.sum(axis=1), axis=1) == 1
    return np.where(one_sided[:, None, None], tables, smoothed / smoothed.sum(axis=2, keepdims=True))


def step_tables(counts: Array, ranks: Array) -> Array:
    """A voter gives the true class plus their leniency and some noise, rounded to the scale."""
    gaps = ranks[None, :] - ranks[:, None] - _LENIENCIES[:, None, None, None]
    spreads = _SPREADS[:, None, None]
    upper = np.where(ranks == ranks.max(), 1, stats.norm.cdf((gaps + 0.5) / spreads))
    lower = np.where(ranks == 0, 0, stats.norm.cdf((gaps - 0.5) / spreads))
    tables = (1 - _BLUNDERS) * (upper - lower) + _BLUNDERS / len(ranks)
    fits = (
        np.tensordot(counts, np.log(tables), axes=([1, 2], [2, 3])) - (_LENIENCIES[:, None] / _LENIENCY_PRIOR) ** 2 / 2
    )
    usual = np.log(_SPREADS)[fits.max(axis=1).sum(axis=0).argmax()]
    fits -= ((np.log(_SPREADS) - usual) / _SPREAD_PRIOR) ** 2 / 2
    return np.tensordot(softmax(fits.reshape(len(counts), -1), axis=1), tables.reshape(-1, *tables.shape[2:]), axes=1)


def borrowing_tables(counts: Array, borrowed: Array) -> Array:
    """A voter is as reliable as on all labels, moved as the whole crowd is on this one."""
    crowd = _normalised(borrowed.sum(axis=0) + 1)
    own = _normalised(borrowed + _TABLE_PRIOR * 2 * crowd)
    expected = (counts.sum(axis=2, keepdims=True) * own).sum(axis=0)
    prior = _normalised(own * (counts.sum(axis=0) + _BORROWED_PRIOR * crowd) / (expected + _BORROWED_PRIOR * crowd))
    return _normalised(counts + _BORROWED_PRIOR * prior)


def _normalised(counts: Array) -> Array:
    return np.asarray(counts / counts.sum(axis=-1, keepdims=True))
