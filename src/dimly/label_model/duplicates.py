"""Pool the evidence of rows with the same text or image, to the extent that their labels agree."""

import numpy as np
from scipy import sparse

from dimly.arrays import TINY, Array, softmax

# The cap on the probability that duplicates share a class. Some differ, so their evidence must not be decisive.
_MAX_SAME_CLASS = 0.95
# The kappa from which duplicates pool their evidence in full. Short texts that merely recur do not reach it.
_FULL_POOLING_KAPPA = 0.15


def pool_duplicates(
    posterior: Array, scores: Array, n_votes: Array, first_copy: Array, has_evidence: Array
) -> tuple[Array, Array]:
    """Return the posterior and each row's number of votes, with the evidence of the row's duplicates added.

    `posterior` and `scores` have shape (n_classes, n_rows). `first_copy` has for each row the position of the first row
    with the same content. Duplicates have the same feature scores, which are counted only once.
    """
    rows = np.flatnonzero(np.bincount(first_copy)[first_copy] > 1)
    with np.errstate(divide="ignore"):
        logs = np.log(posterior[:, rows])
    likelihood, is_informative = softmax(logs - scores[:, rows]), has_evidence[rows]
    group = np.unique(first_copy[rows], return_inverse=True)[1]
    if not (
        p_same_class := _same_class_probability(group[is_informative], likelihood[:, is_informative].argmax(axis=0))
    ):
        return posterior, n_votes
    messages = np.log(p_same_class * likelihood + (1 - p_same_class) / len(posterior)) * is_informative
    members = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), group)))
    posterior, n_votes = posterior.copy(), n_votes.copy()
    posterior[:, rows] = softmax(logs + (messages @ members)[:, group] - messages) * (posterior[:, rows] > 0)
    n_votes[rows] += p_same_class * (np.bincount(group, n_votes[rows])[group] - n_votes[rows])
    return posterior, n_votes


def _same_class_probability(group: Array, labels: Array) -> float:
    """Estimate the probability that two duplicates have the same class, from their labels' agreement beyond chance.

    `group` has each row's duplicate group. The estimate grows with kappa less one standard error, up to a cap.
    """
    sizes = np.bincount(group)
    if not (n_pairs := sizes @ (sizes - 1)):
        return 0.0
    counts = sparse.csr_array((np.ones(len(group)), (group, labels))).data
    agreement, chance_agreement = counts @ (counts - 1) / n_pairs, np.sum((np.bincount(labels) / len(labels)) ** 2)
    standard_error = np.sqrt(2 * chance_agreement * (1 - chance_agreement) / n_pairs)
    kappa = (agreement - chance_agreement - standard_error) / max(1 - chance_agreement, TINY)
    return float(_MAX_SAME_CLASS * np.clip(kappa / _FULL_POOLING_KAPPA, 0, 1))
