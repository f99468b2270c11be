"""From expected counts of votes, by voter, true class and given class, to each voter's table.

The simplest reading is the majority vote: one error rate for all. Each voter's own rate, the crowd's confusions and
each voter's own follow in turn. A level departs from the one above only as far as the votes favour that.
"""

import numpy as np
from scipy.special import gammaln, ndtr

from dimly.arrays import Array, softmax
from dimly.supervision.voted import ASSUMED_SKILL, PRIOR_VOTES

# How firmly a level may keep to the simpler one above it, in votes. The votes choose, so few cannot overfit.
_FIRMNESS = np.array([2, 4, 16, 64, np.inf])
# From this many votes a cell, every level is loose. Expected counts would otherwise confirm the table they came from.
_PLENTY = 10.0
# Of ordered classes: the grids, in steps of the scale, over which a voter's leniency and spread are averaged.
_LENIENCIES, _SPREADS = np.linspace(-2, 2, 33), np.geomspace(0.3, 3, 16)
# This share of ratings may be anything, so that one slip does not rule a class out.
_BLUNDERS = 0.01
# Voters' leniencies lie about this far from 0. Nothing else stops all of them from shifting together.
_LENIENCY_PRIOR = 0.5
# With several labels a row, a voter keeps to the crowd as by so many votes. Someone who never ticks must still show.
_CROWD_PRIOR = 4.0


def symmetric_tables(accuracy: Array, n_classes: int) -> Array:
    """Tables whose errors are spread evenly over the wrong classes."""
    accuracy, right = accuracy[:, None, None], np.eye(n_classes)
    return np.asarray(accuracy * right + (1 - accuracy) / (n_classes - 1) * (1 - right))


def guessing_tables(accuracy: Array, counts: Array) -> Array:
    """Return the tables of voters who know a row's class, or else guess as the whole crowd answers.

    Such a crowd gives each class about as often as it occurs. Errors that were spread evenly would explain all votes
    for a rare class away.
    """
    answers, right = _answer_shares(counts), np.eye(counts.shape[1])
    wrong = np.outer(1 - accuracy, (1 - answers) / (1 - answers @ answers))
    # A voter who does worse than a guess has no class that is more often wrong than all their answers are.
    wrong = np.minimum(wrong, np.maximum(1 - accuracy[:, None], 1 - answers))[:, :, None]
    return np.asarray((1 - wrong) * right + wrong * (1 - right) * answers / (1 - answers[:, None]))


def _answer_shares(counts: Array) -> Array:
    return _normalised(counts.sum(axis=(0, 1)) + 1)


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
    logs = np.array([*fits, np.bincount(voter, seen * np.log(expected), len(counts))])
    # A voter with few votes is as firm as the others tend to be.
    usual = softmax(logs.sum(axis=1) / np.sqrt(len(counts)))[:, None] + 0.05
    firmness = np.minimum(_FIRMNESS[np.argmax(logs + np.log(usual), axis=0)], firmest)
    kept = 1 / (1 + totals / firmness[:, None, None])
    return np.asarray(kept * prior + (1 - kept) * counts / np.maximum(totals, 1e-300))


def _firmest(counts: Array) -> float:
    return float(_FIRMNESS[0] * max(_PLENTY * counts[0].size / max(counts.sum(), 1), 1) ** 3)


def pooled_accuracy(counts: Array) -> float:
    """Return the share of all votes that are right, shrunk toward that of the assumed skill."""
    assumed = ASSUMED_SKILL + (1 - ASSUMED_SKILL) * np.sum(_answer_shares(counts) ** 2)
    return float((np.einsum("akk->", counts) + PRIOR_VOTES * assumed) / (counts.sum() + PRIOR_VOTES))


def shrunk_accuracies(counts: Array) -> Array:
    """Return each voter's accuracy, shrunk toward the pool's."""
    right, cast, pooled = np.einsum("akk->a", counts), counts.sum(axis=(1, 2)), pooled_accuracy(counts)
    outcomes = np.column_stack([right, np.maximum(cast - right, 0)])[:, None]
    return np.asarray(
        _shrunk(outcomes, np.broadcast_to([pooled, 1 - pooled], outcomes.shape), _firmest(counts))[:, 0, 0]
    )


def updated_tables(counts: Array) -> Array:
    prior = guessing_tables(shrunk_accuracies(counts), counts)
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
    return np.tensordot(softmax(fits.reshape(len(counts), -1), axis=1), tables.reshape(-1, *tables.shape[2:]), axes=1)


def borrowing_tables(counts: Array, borrowed: Array) -> Array:
    """A voter is as reliable as on all labels, moved as the whole crowd is on this one."""
    crowd = _normalised(borrowed.sum(axis=0) + 1)
    own = _normalised(borrowed + _CROWD_PRIOR * crowd)
    expected = (counts.sum(axis=2, keepdims=True) * own).sum(axis=0)
    prior = _normalised(own * (counts.sum(axis=0) + PRIOR_VOTES * crowd) / (expected + PRIOR_VOTES * crowd))
    return _normalised(counts + PRIOR_VOTES * prior)


def _normalised(counts: Array) -> Array:
    return np.asarray(counts / counts.sum(axis=-1, keepdims=True))
