"""From expected counts of votes, by voter, true class and given class, to each voter's table.

The simplest reading is the majority vote: one error rate for all. Each voter's own rate, the crowd's confusions and
each voter's own follow in turn. A level departs from the one above only as far as the votes favour that.
"""

import numpy as np
from scipy.special import gammaln, ndtr

from dimly.arrays import TINY, Array, softmax

ASSUMED_ACCURACY = 0.8
# Priors, as numbers of votes: the pool toward the assumed accuracy, and a voter toward the crowd over several labels.
_POOL_PRIOR, _CROWD_PRIOR = 10.0, 4.0
# How firmly a level may keep to the simpler one above it, in votes. The last is for good.
_FIRMNESS = np.array([2, 4, 16, 64, np.inf])
# Expected counts lean toward the table that they came from. So from this many votes a cell, every level is loose.
_PLENTY = 10.0
# The nats by which the votes must favour leaving the simpler level.
_CLEAR = 1.0
# Of ordered classes: the leniencies and spreads, in steps, that a voter may have; and the share of their blunders.
_LENIENCIES, _SPREADS, _BLUNDERS = np.linspace(-2, 2, 33), np.geomspace(0.3, 3, 16), 0.01
# Voters' leniencies lie about this far from 0, and their spreads' logarithms this far from the pool's.
_LENIENCY_PRIOR, _SPREAD_PRIOR = 0.5, 0.4
# As a number of votes, how firmly a table keeps to the voter's record on other labels.
_BORROWED_PRIOR = 20.0
# Until the features show it, no answer is presumed wrong more than so many times as often as all answers are.
_MOST_OF_THE_RATE = 1.5


def symmetric_tables(accuracy: Array, n_classes: int) -> Array:
    """Tables whose errors are spread evenly over the wrong classes."""
    accuracy, right = accuracy[:, None, None], np.eye(n_classes)
    return np.asarray(accuracy * right + (1 - accuracy) / (n_classes - 1) * (1 - right))


def milder_tables(tables: Array, share: float, answers: Array) -> Array:
    """With this share of their errors, and fewer toward a class that is seldom among the `answers`.

    Errors that are spread evenly would explain all votes for a rare class away.
    """
    right = np.eye(len(answers))
    wrong, answers = share * tables * (1 - right), (answers + 1) / (answers + 1).sum()
    into = answers @ wrong
    most = _MOST_OF_THE_RATE * into.sum(axis=1, keepdims=True) * answers
    wrong *= np.minimum(most / np.maximum(into, TINY), 1)[:, None]
    return np.asarray(wrong + right * (1 - wrong.sum(axis=2, keepdims=True)))


def _shrunk(counts: Array, prior: Array, firmest: float) -> Array:
    """Each voter's shares along the last axis, under the Dirichlet prior round `prior` that makes them likeliest."""
    totals = counts.sum(axis=-1, keepdims=True)
    voter, row, column = np.nonzero(counts > 1e-3)
    seen, expected = counts[voter, row, column], prior[voter, row, column]
    own = np.bincount(voter * counts.shape[1] + row, seen, totals.size).reshape(totals.shape[:2])
    fits = [
        np.bincount(voter, gammaln(firm * expected + seen) - gammaln(firm * expected), len(counts))
        - (gammaln(firm + own) - gammaln(firm)).sum(axis=1)
        for firm in _FIRMNESS[:-1]
    ]
    logs = np.array([*fits, np.bincount(voter, seen * np.log(expected), len(counts)) + _CLEAR / len(counts)])
    # A voter with few votes is as firm as the others tend to be.
    usual = softmax(logs.sum(axis=1) / np.sqrt(len(counts)))[:, None] + 0.05
    firmness = np.minimum(_FIRMNESS[np.argmax(logs + np.log(usual), axis=0)], firmest)
    kept = 1 / (1 + totals / firmness[:, None, None])
    return np.asarray(kept * prior + (1 - kept) * counts / np.maximum(totals, 1e-300))


def _firmest(counts: Array) -> float:
    return float(_FIRMNESS[0] * max(_PLENTY * counts[0].size / max(counts.sum(), 1), 1) ** 3)


def shrunk_accuracies(counts: Array) -> Array:
    right, cast = np.einsum("akk->a", counts), counts.sum(axis=(1, 2))
    pooled = (right.sum() + _POOL_PRIOR * ASSUMED_ACCURACY) / (cast.sum() + _POOL_PRIOR)
    outcomes = np.column_stack([right, np.maximum(cast - right, 0)])[:, None]
    return np.asarray(
        _shrunk(outcomes, np.broadcast_to([pooled, 1 - pooled], outcomes.shape), _firmest(counts))[:, 0, 0]
    )


def updated_tables(counts: Array) -> Array:
    prior = symmetric_tables(shrunk_accuracies(counts), counts.shape[1])
    if len(counts) > 1:
        # Voters tend to confuse the same classes, so each one's prior leans toward the crowd's errors.
        expected = _normalised(((counts.sum(axis=2, keepdims=True) + 1e-9) * prior).sum(axis=0, keepdims=True))
        prior = _normalised(prior * np.sqrt(_shrunk(counts.sum(axis=0, keepdims=True), expected, np.inf) / expected))
    return _shrunk(counts, prior, _firmest(counts))


def step_tables(counts: Array, ranks: Array) -> Array:
    """A voter gives the true class plus their leniency and some noise, rounded to the scale."""
    gaps = ranks[None, :] - ranks[:, None] - _LENIENCIES[:, None, None, None]
    spreads = _SPREADS[:, None, None]
    upper = np.where(ranks == ranks.max(), 1, ndtr((gaps + 0.5) / spreads))
    lower = np.where(ranks == 0, 0, ndtr((gaps - 0.5) / spreads))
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
    own = _normalised(borrowed + _CROWD_PRIOR * crowd)
    expected = (counts.sum(axis=2, keepdims=True) * own).sum(axis=0)
    prior = _normalised(own * (counts.sum(axis=0) + _BORROWED_PRIOR * crowd) / (expected + _BORROWED_PRIOR * crowd))
    return _normalised(counts + _BORROWED_PRIOR * prior)


def _normalised(counts: Array) -> Array:
    return np.asarray(counts / counts.sum(axis=-1, keepdims=True))
