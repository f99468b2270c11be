"""Rows with the same text or image pool their evidence, as far as their labels are seen to agree."""

import numpy as np
from scipy import sparse

from dimly.arrays import TINY, Array, softmax

# Some copies of a text differ in class, so the others' evidence must not decide a row outright.
_SAME_CLASS = 0.95
# Copies pool in full once they agree by this much beyond chance. Short texts that merely recur do not.
_CLEAR_AGREEMENT = 0.15


def pool_duplicates(
    posterior: Array, scores: Array, n_votes: Array, first_copy: Array, has_evidence: Array
) -> tuple[Array, Array]:
    """Return the posterior and each row's number of votes, with the evidence of its copies added.

    `first_copy` names for each row the first with its content. Copies have the same scores, which count once.
    """
    rows = np.flatnonzero(np.bincount(first_copy)[first_copy] > 1)
    with np.errstate(divide="ignore"):
        logs = np.log(posterior[:, rows])
    likelihood, is_heard = softmax(logs - scores[:, rows]), has_evidence[rows]
    group = np.unique(first_copy[rows], return_inverse=True)[1]
    if not (same := _chance_of_one_class(group[is_heard], likelihood[:, is_heard].argmax(axis=0))):
        return posterior, n_votes
    messages = np.log(same * likelihood + (1 - same) / len(posterior)) * is_heard
    members = sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), group)))
    posterior, n_votes = posterior.copy(), n_votes.copy()
    posterior[:, rows] = softmax(logs + (messages @ members)[:, group] - messages) * (posterior[:, rows] > 0)
    n_votes[rows] += same * (np.bincount(group, n_votes[rows])[group] - n_votes[rows])
    return posterior, n_votes


def _chance_of_one_class(group: Array, labels: Array) -> float:
    """Estimate how often two copies have one class, from the agreement beyond chance of their labels."""
    sizes = np.bincount(group)
    if not (n_pairs := sizes @ (sizes - 1)):
        return 0.0
    counts = sparse.csr_array((np.ones(len(group)), (group, labels))).data
    agreement, chance = counts @ (counts - 1) / n_pairs, np.sum((np.bincount(labels) / len(labels)) ** 2)
    standard_error = np.sqrt(2 * chance * (1 - chance) / n_pairs)
    kappa = (agreement - chance - standard_error) / max(1 - chance, TINY)
    return float(_SAME_CLASS * np.clip(kappa / _CLEAR_AGREEMENT, 0, 1))
