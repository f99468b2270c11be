"""Detect voters that guess at random, whose answers carry no information about the class."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes
from dimly.estimation import Z_95

# The significance level: how often a voter that guesses is taken for an informative one.
_SIGNIFICANCE = 0.01
# A non-significant test shows guessing only if there are enough votes to rule out a Cohen's kappa this high.
_SLIGHT_KAPPA = 0.2
# The rows are subsampled to about this many votes times classes, to save memory.
_MAX_CELLS = 10_000_000


class Association(NamedTuple):
    """For each voter, how strongly its answers are associated with some reference labels.

    `is_significant` is the result of a chi-squared test. `is_slight` says that Cohen's kappa is shown to be small.
    `excess` is the number of agreements beyond those expected by chance.
    """

    is_significant: Array
    is_slight: Array
    excess: Array


def guessing_voters(audit: Audit, votes: CastVotes) -> Array:
    """Return a mask of the voters whose answers are unrelated both to the checks and to the other voters.

    No voter is marked unless some other voter is informative.
    """
    checks, others = association_with_checks(audit, votes), _association_with_others(audit, votes)
    is_informative = checks.is_significant | others.is_significant
    # Rules overlap only on atypical rows, so only checks can show that a rule is uninformative.
    is_shown_slight = checks.is_slight | (others.is_slight & ~votes.are_rules(audit.evidence))
    return np.asarray(~is_informative & is_shown_slight & is_informative.any())


def association_with_checks(audit: Audit, votes: CastVotes) -> Association:
    """Test each voter's answers for association with the checks, which count by their sampling weights."""
    sample, n_classes = audit.sample, len(audit.classes)
    weights, truth = np.zeros(audit.n_rows), audit.evidence.exact_labels()
    weights[sample.checked] = sample.weights.rows[sample.answered]
    # Scale the weights so that they sum to the effective sample size.
    weights *= weights.sum() / max(weights @ weights, 1)
    votes, shares = votes.where(weights[votes.row] > 0), np.bincount(truth.clip(0), weights, n_classes)
    return _test_association(votes, np.eye(n_classes)[truth[votes.row]] * weights[votes.row, None], shares)


def _association_with_others(audit: Audit, votes: CastVotes) -> Association:
    """Test each voter's answers for association with the majority of the other votes on the same rows.

    A voter that is alone on most of its rows is never marked `is_slight`.
    """
    votes = votes.where(votes.row % (1 + len(votes.row) * len(audit.classes) // _MAX_CELLS) == 0)
    masks = votes.masks[votes.ballot]
    others = audit.given.tally(votes.row) - votes.count[:, None] * masks / masks.sum(axis=1, keepdims=True).clip(1)
    winners = (others >= others.max(axis=1, keepdims=True) - 1e-9) & (others > 1e-9)
    labels = winners / winners.sum(axis=1, keepdims=True).clip(1)
    association = _test_association(votes, labels, labels.sum(axis=0))
    return association._replace(is_slight=association.is_slight & (votes.means(winners.any(axis=1)) > 0.5))


def _test_association(votes: CastVotes, labels: Array, class_counts: Array) -> Association:
    """Test by Pearson's chi-squared whether the reference labels depend on each voter's answers.

    `labels` has shape (n_votes, n_classes). `class_counts` gives the class distribution under independence.
    """
    n_classes = len(class_counts)
    shares = (class_counts + 0.5) / (class_counts + 0.5).sum()
    counts = np.zeros((len(votes.voters), n_classes, n_classes))
    np.add.at(counts, (votes.voter, votes.masks.argmax(axis=1)[votes.ballot]), labels)
    by_answer = counts.sum(axis=2)
    expected = by_answer[:, :, None] * shares
    statistic = np.sum((counts - expected) ** 2 / np.maximum(expected, 1e-9), axis=(1, 2))
    degrees_of_freedom = np.count_nonzero(by_answer, axis=1).clip(1) * (n_classes - 1)
    excess, error = np.einsum("vkk->v", counts - expected), np.sqrt(by_answer @ (shares * (1 - shares)) + 1)
    is_slight = np.abs(excess) + Z_95 * error < _SLIGHT_KAPPA * by_answer @ (1 - shares)
    return Association(stats.chi2.sf(statistic, degrees_of_freedom) < _SIGNIFICANCE, is_slight, excess)
