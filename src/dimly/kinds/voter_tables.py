"""Estimate each voter's confusion matrix from expected vote counts, with hierarchical shrinkage.

Counts and confusion matrices ("tables") have shape (voters, true classes, given classes). The hierarchy has four
levels: one error rate for all, which amounts to the majority vote; each voter's own rate; the crowd's confusions; and
each voter's own confusions. A level departs from the simpler one before it only as far as the votes support.
"""

import numpy as np
from scipy.special import gammaln, ndtr

from dimly.arrays import Array, softmax
from dimly.supervision.voted import ASSUMED_SKILL, PRIOR_VOTES

# The candidate strengths, in votes, of a level's prior. The marginal likelihood chooses, so few votes cannot overfit.
_PRIOR_STRENGTHS = np.array([2, 4, 16, 64, np.inf])
# With this many votes for each cell of a matrix, only the weakest prior is used. Expected counts would otherwise keep
# confirming the matrix from which they were computed.
_AMPLE_VOTES = 10.0
# For ordered classes: the grids of a voter's leniency and noise standard deviation, in steps of the scale.
_LENIENCIES, _NOISE_LEVELS = np.linspace(-2, 2, 33), np.geomspace(0.3, 3, 16)
# The share of ratings that are uniformly random, so that one slip does not rule a class out.
_RANDOM_RATING_SHARE = 0.01
# The standard deviation of the prior on leniency. Nothing else stops all voters from shifting together.
_LENIENCY_PRIOR = 0.5
# For multi-label data: the pseudo-count that shrinks a voter toward the crowd. It is small, so that a voter who never
# gives any label still stands out.
_CROWD_PRIOR = 4.0


def symmetric_tables(accuracy: Array, n_classes: int) -> Array:
    """Return a confusion matrix for each accuracy, with the errors spread evenly over the wrong classes."""
    accuracy, identity = accuracy[:, None, None], np.eye(n_classes)
    return np.asarray(accuracy * identity + (1 - accuracy) / (n_classes - 1) * (1 - identity))


def guessing_tables(accuracy: Array, counts: Array) -> Array:
    """Return confusion matrices for voters who either know a row's class or guess by the crowd's answer shares.

    Such a crowd gives each class about as often as it occurs. With evenly spread errors, all the votes for a rare class
    would be explained away as noise.
    """
    shares, identity = _answer_shares(counts), np.eye(counts.shape[1])
    error_rate = np.outer(1 - accuracy, (1 - shares) / (1 - shares @ shares))
    # For a voter who is worse than guessing, cap each class's error rate at the overall rate or that of a pure guess.
    error_rate = np.minimum(error_rate, np.maximum(1 - accuracy[:, None], 1 - shares))[:, :, None]
    return np.asarray((1 - error_rate) * identity + error_rate * (1 - identity) * shares / (1 - shares[:, None]))


def _answer_shares(counts: Array) -> Array:
    """Return each class's share of all the votes, with add-one smoothing."""
    return _normalised(counts.sum(axis=(0, 1)) + 1)


def _shrink_toward_prior(counts: Array, prior: Array, max_strength: float) -> Array:
    """Normalise each voter's counts along the last axis, with shrinkage toward `prior` by empirical Bayes.

    Each voter gets the strength of Dirichlet prior, from `_PRIOR_STRENGTHS`, that best explains its counts, up to
    `max_strength`.
    """
    totals = counts.sum(axis=-1, keepdims=True)
    voter, row, column = np.nonzero(counts > 1e-3)
    seen, expected = counts[voter, row, column], prior[voter, row, column]
    row_totals = np.bincount(voter * counts.shape[1] + row, seen, totals.size).reshape(totals.shape[:2])
    # The Dirichlet-multinomial log-likelihood at each finite strength. An infinite strength gives the multinomial.
    log_marginals = [
        np.bincount(voter, gammaln(strength * expected + seen) - gammaln(strength * expected), len(counts))
        - (gammaln(strength + row_totals) - gammaln(strength)).sum(axis=1)
        for strength in _PRIOR_STRENGTHS[:-1]
    ]
    logs = np.array([*log_marginals, np.bincount(voter, seen * np.log(expected), len(counts))])
    # A voter with few votes gets the strength that suits the other voters.
    hyperprior = softmax(logs.sum(axis=1) / np.sqrt(len(counts)))[:, None] + 0.05
    voter_strength = np.minimum(_PRIOR_STRENGTHS[np.argmax(logs + np.log(hyperprior), axis=0)], max_strength)
    prior_share = 1 / (1 + totals / voter_strength[:, None, None])
    return np.asarray(prior_share * prior + (1 - prior_share) * counts / np.maximum(totals, 1e-300))


def _max_prior_strength(counts: Array) -> float:
    """Return the largest prior strength allowed, which is lowest from `_AMPLE_VOTES` votes per cell on."""
    return float(_PRIOR_STRENGTHS[0] * max(_AMPLE_VOTES * counts[0].size / max(counts.sum(), 1), 1) ** 3)


def pooled_accuracy(counts: Array) -> float:
    """Return the share of all votes that are right, shrunk toward the accuracy that `ASSUMED_SKILL` implies."""
    assumed = ASSUMED_SKILL + (1 - ASSUMED_SKILL) * np.sum(_answer_shares(counts) ** 2)
    return float((np.einsum("akk->", counts) + PRIOR_VOTES * assumed) / (counts.sum() + PRIOR_VOTES))


def shrunk_accuracies(counts: Array) -> Array:
    """Return each voter's accuracy, shrunk toward the pooled accuracy of all voters."""
    n_correct, n_votes, pooled = np.einsum("akk->a", counts), counts.sum(axis=(1, 2)), pooled_accuracy(counts)
    outcomes = np.column_stack([n_correct, np.maximum(n_votes - n_correct, 0)])[:, None]
    return np.asarray(
        _shrink_toward_prior(
            outcomes, np.broadcast_to([pooled, 1 - pooled], outcomes.shape), _max_prior_strength(counts)
        )[:, 0, 0]
    )


def hierarchical_tables(counts: Array) -> Array:
    """Return each voter's confusion matrix, shrunk toward a prior from its accuracy and the crowd's confusions."""
    prior = guessing_tables(shrunk_accuracies(counts), counts)
    if len(counts) > 1:
        # Voters tend to confuse the same classes, so each one's prior leans toward the crowd's errors.
        expected = _normalised(((counts.sum(axis=2, keepdims=True) + 1e-9) * prior).sum(axis=0, keepdims=True))
        prior = _normalised(
            prior * np.sqrt(_shrink_toward_prior(counts.sum(axis=0, keepdims=True), expected, np.inf) / expected)
        )
    return _shrink_toward_prior(counts, prior, _max_prior_strength(counts))


def ordinal_tables(counts: Array, ranks: Array) -> Array:
    """Return each voter's confusion matrix for ordered classes, under a model of leniency and noise.

    A voter reports the true class plus its leniency and Gaussian noise, rounded to the scale. The result is the
    posterior mean over a grid of leniencies and noise levels. `ranks` gives each class's position on the scale.
    """
    offsets = ranks[None, :] - ranks[:, None] - _LENIENCIES[:, None, None, None]
    spreads = _NOISE_LEVELS[:, None, None]
    upper = np.where(ranks == ranks.max(), 1, ndtr((offsets + 0.5) / spreads))
    lower = np.where(ranks == 0, 0, ndtr((offsets - 0.5) / spreads))
    tables = (1 - _RANDOM_RATING_SHARE) * (upper - lower) + _RANDOM_RATING_SHARE / len(ranks)
    log_posterior = (
        np.tensordot(counts, np.log(tables), axes=([1, 2], [2, 3])) - (_LENIENCIES[:, None] / _LENIENCY_PRIOR) ** 2 / 2
    )
    return np.tensordot(
        softmax(log_posterior.reshape(len(counts), -1), axis=1), tables.reshape(-1, *tables.shape[2:]), axes=1
    )


def multilabel_tables(counts: Array, borrowed: Array) -> Array:
    """Return each voter's confusion matrix for one label of a multi-label problem, borrowing from all labels.

    `borrowed` holds each voter's counts over all labels. The prior is the voter's matrix from those counts, adjusted by
    how the whole crowd differs on this label.
    """
    crowd = _normalised(borrowed.sum(axis=0) + 1)
    across_labels = _normalised(borrowed + _CROWD_PRIOR * crowd)
    expected = (counts.sum(axis=2, keepdims=True) * across_labels).sum(axis=0)
    prior = _normalised(across_labels * (counts.sum(axis=0) + PRIOR_VOTES * crowd) / (expected + PRIOR_VOTES * crowd))
    return _normalised(counts + PRIOR_VOTES * prior)


def _normalised(counts: Array) -> Array:
    """Scale the counts to sum to 1 along the last axis."""
    return np.asarray(counts / counts.sum(axis=-1, keepdims=True))
