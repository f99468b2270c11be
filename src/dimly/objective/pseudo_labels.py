"""Soft targets, for sources that have no likelihood worth fitting.

A rule's author chooses how much of each class to cover, so the number of votes for a class says little about its
share. Every class therefore gets the same total weight.
"""

import numpy as np

from dimly.arrays import TINY, Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels

# A row counts in full from this many nats, so that a rule with no weight teaches nothing.
_FULL_EVIDENCE = 2.0
# A class with a handful of votes must not make each of them decisive.
_MOST_BOOST = 100.0


def pseudo_labels(evidence: Evidence, totals: Array | None = None) -> Array | None:
    """Weights by row and class. Where these rows are a part, `totals` sum `unbalanced_pseudo_labels` over all."""
    if (targets := unbalanced_pseudo_labels(evidence)) is None:
        return None
    totals = targets.sum(axis=0) if totals is None else totals
    return np.asarray(targets * np.minimum(totals.mean() / np.maximum(totals, TINY), _MOST_BOOST))


def unbalanced_pseudo_labels(evidence: Evidence) -> Array | None:
    """A row with an exact label needs none."""
    sources = evidence.of(PseudoLabels)
    if not sources:
        return None
    known, heaviest = evidence.exact_labels(), np.zeros(evidence.n_rows)
    nats = np.zeros((evidence.n_rows, len(evidence.classes)))
    for source in sources:
        nats[source.rows] += source.pseudo_label_logits() * source.weights[:, None]
        heaviest[source.rows] = np.maximum(heaviest[source.rows], source.weights)
    total = nats.sum(axis=1)
    return np.asarray(
        nats * (np.minimum(heaviest, total / _FULL_EVIDENCE) * (known < 0) / np.maximum(total, TINY))[:, None]
    )


class RowPseudoLabels:
    """Cross-entropy against weights by class, for all the rows of a block."""

    def __init__(self, targets: Array) -> None:
        self.targets, self.weights = np.ascontiguousarray(targets.T), targets.sum(axis=1)

    def evaluate(self, scores: Array, eta: Array, log_total: Array) -> tuple[Array, Array]:
        """Each row's weighted loss, and the gradient in its scores."""
        losses = self.weights * log_total - np.einsum("kn,kn->n", self.targets, scores)
        return losses, (eta * self.weights - self.targets).astype(eta.dtype, copy=False)
