"""Voters whose answers say nothing of a row's class."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes

# A voter who guesses is taken for one who knows something in this share of the tests.
_LEVEL = 0.01
# Passing a test shows nothing unless the votes are enough to rule out this much of Cohen's kappa.
_SLIGHT_KAPPA = 0.2
# More votes times classes would only cost memory.
_MOST_CELLS = 10_000_000


class Association(NamedTuple):
    """By voter: whether its answers go with some labels, whether that is at most slightly, and its excess of hits."""

    is_significant: Array
    is_slight: Array
    excess: Array


def guessing_voters(audit: Audit, votes: CastVotes) -> Array:
    """Return which voters' answers go neither with the checks nor with the other voters', while some voter's do."""
    checks, others = association_with_checks(audit, votes), _association_with_others(audit, votes)
    knows_something = checks.is_significant | others.is_significant
    # Rules meet on rows that are unlike their others, so only checks can clear one.
    is_cleared = checks.is_slight | (others.is_slight & ~votes.are_rules(audit.evidence))
    return np.asarray(~knows_something & is_cleared & knows_something.any())


def association_with_checks(audit: Audit, votes: CastVotes) -> Association:
    """Compare each voter's answers with the checks, which count by their weights."""
    sample, n_classes = audit.sample, len(audit.classes)
    weights, truth = np.zeros(audit.n_rows), audit.evidence.exact_labels()
    weights[sample.checked] = sample.weights.rows[sample.answered]
    # Then they add up to their effective number.
    weights *= weights.sum() / max(weights @ weights, 1)
    votes, shares = votes.where(weights[votes.row] > 0), np.bincount(truth.clip(0), weights, n_classes)
    return _association(votes, np.eye(n_classes)[truth[votes.row]] * weights[votes.row, None], shares)


def _association_with_others(audit: Audit, votes: CastVotes) -> Association:
    """Compare each vote with the majority of its row's other votes. That can clear no voter who mostly stands alone."""
    votes = votes.where(votes.row % (1 + len(votes.row) * len(audit.classes) // _MOST_CELLS) == 0)
    masks = votes.masks[votes.ballot]
    others = audit.given.tally(votes.row) - votes.count[:, None] * masks / masks.sum(axis=1, keepdims=True).clip(1)
    winners = (others >= others.max(axis=1, keepdims=True) - 1e-9) & (others > 1e-9)
    labels = winners / winners.sum(axis=1, keepdims=True).clip(1)
    found = _association(votes, labels, labels.sum(axis=0))
    return found._replace(is_slight=found.is_slight & (votes.means(winners.any(axis=1)) > 0.5))


def _association(votes: CastVotes, labels: Array, class_counts: Array) -> Association:
    """Test by Pearson's chi-squared whether the rows with each answer have the usual classes. `labels` are by vote."""
    n_classes = len(class_counts)
    shares = (class_counts + 0.5) / (class_counts + 0.5).sum()
    counts = np.zeros((len(votes.voters), n_classes, n_classes))
    np.add.at(counts, (votes.voter, votes.masks.argmax(axis=1)[votes.ballot]), labels)
    by_answer = counts.sum(axis=2)
    expected = by_answer[:, :, None] * shares
    statistic = np.sum((counts - expected) ** 2 / np.maximum(expected, 1e-9), axis=(1, 2))
    freedom = np.count_nonzero(by_answer, axis=1).clip(1) * (n_classes - 1)
    excess, error = np.einsum("vkk->v", counts - expected), np.sqrt(by_answer @ (shares * (1 - shares)) + 1)
    is_slight = np.abs(excess) + 1.96 * error < _SLIGHT_KAPPA * by_answer @ (1 - shares)
    return Association(stats.chi2.sf(statistic, freedom) < _LEVEL, is_slight, excess)
