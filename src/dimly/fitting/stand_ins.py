"""Build the evidence for a model of the exact labels alone, with pseudo-labels for classes that have none."""

import numpy as np

from dimly.arrays import TINY
from dimly.kinds.labels import Labels
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.voted import Voted


def stand_in_labels(evidence: Evidence) -> Labels:
    """Return pseudo-labels for the classes that have no exact label, on the rows most clearly voted into them.

    Each such class gets at most as many rows as the other classes have exact labels on average. A row qualifies if it
    has no exact label and that class has more support from votes and rules than all other classes together.
    """
    exact_labels, n_classes = evidence.exact_labels(), len(evidence.classes)
    counts = np.bincount(exact_labels[exact_labels >= 0], minlength=n_classes)
    support = np.zeros((0 if counts.all() else evidence.n_rows, n_classes))
    for source in evidence.weak if len(support) else ():
        if isinstance(source, PseudoLabels):
            support[source.rows] += source.pseudo_label_logits()
        elif isinstance(source, Voted):
            support[source.rows] += source.tally()
    top_class, margin = support.argmax(axis=1), 2 * support.max(axis=1) - support.sum(axis=1)
    n_per_class = max(int(counts.sum() / max(np.count_nonzero(counts), 1)), 1)
    clearest = np.argsort(-margin, kind="stable")
    clearest = clearest[(margin[clearest] > TINY) & (exact_labels[clearest] < 0)]
    chosen = [clearest[top_class[clearest] == missing][:n_per_class] for missing in np.flatnonzero(counts == 0)]
    rows = np.sort(np.concatenate([clearest[:0], *chosen]))
    masks = np.eye(n_classes, dtype=bool)
    return Labels(kind="labels", name="", classes=evidence.classes, rows=rows, answer=top_class[rows], masks=masks)


def exact_evidence(evidence: Evidence, with_stand_ins: bool) -> Evidence:
    """Return the evidence without its weak sources, optionally with stand-in labels for classes with no exact label."""
    exact = evidence.without_weak_sources()
    if with_stand_ins and len(pseudo_labels := stand_in_labels(evidence)):
        return exact.with_sources([*exact.sources, pseudo_labels])
    return exact
