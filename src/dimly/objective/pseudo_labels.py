"""Compute soft pseudo-labels for sources, such as rules, that have no reliable likelihood.

A rule's author chooses how much of each class to cover, so the number of votes for a class says little about its
share. Every class therefore gets the same total weight.
"""

import numpy as np

from dimly.arrays import TINY, Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels

# The evidence, in nats, at which a row gets full weight. Weaker evidence counts in proportion.
_FULL_EVIDENCE = 2.0
# The largest balancing factor, so that the few votes for a rare class do not dominate the fit.
_MAX_CLASS_BOOST = 100.0


def pseudo_labels(evidence: Evidence, totals: Array | None = None) -> Array | None:
    """Return class-balanced, weighted soft labels of shape (n_rows, n_classes), or None if no source gives any.

    If the evidence is one partition of the data, `totals` are the class sums of `unbalanced_pseudo_labels` over all
    partitions.
    """
    if (targets := unbalanced_pseudo_labels(evidence)) is None:
        return None
    totals = targets.sum(axis=0) if totals is None else totals
    return np.asarray(targets * np.minimum(totals.mean() / np.maximum(totals, TINY), _MAX_CLASS_BOOST))


def unbalanced_pseudo_labels(evidence: Evidence) -> Array | None:
    """Return weighted soft labels of shape (n_rows, n_classes), or None if no source gives any.

    Each class gets its share of the row's evidence, in nats. A row's total weight grows with its evidence, up to the
    weight of its heaviest statement. A row with an exact label has weight 0.
    """
    sources = evidence.of(PseudoLabels)
    if not sources:
        return None
    exact_labels, max_weight = evidence.exact_labels(), np.zeros(evidence.n_rows)
    nats = np.zeros((evidence.n_rows, len(evidence.classes)))
    for source in sources:
        nats[source.rows] += source.pseudo_label_logits() * source.weights[:, None]
        max_weight[source.rows] = np.maximum(max_weight[source.rows], source.weights)
    total = nats.sum(axis=1)
    return np.asarray(
        nats * (np.minimum(max_weight, total / _FULL_EVIDENCE) * (exact_labels < 0) / np.maximum(total, TINY))[:, None]
    )


class RowPseudoLabels:
    """The cross-entropy loss against weighted soft labels, for all the rows of a block."""

    def __init__(self, targets: Array) -> None:
        self.targets, self.weights = np.ascontiguousarray(targets.T), targets.sum(axis=1)

    def evaluate(self, scores: Array, eta: Array, log_total: Array) -> tuple[Array, Array]:
        """Return each row's weighted loss, and the gradient with respect to its scores.

        `eta` and `log_total` are the softmax and the log-sum-exp of `scores`.
        """
        losses = self.weights * log_total - np.einsum("kn,kn->n", self.targets, scores)
        return losses, (eta * self.weights - self.targets).astype(eta.dtype, copy=False)
