"""What the exact labels' own model is fitted to. Of a class that no exact label has, only the weak sources know."""

import numpy as np

from dimly.arrays import TINY
from dimly.kinds.labels import Labels
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.voted import Voted


def stand_ins(evidence: Evidence) -> Labels:
    """Return labels for the rows most clearly voted into such a class: as many as the other classes have labels."""
    known, n_classes = evidence.exact_labels(), len(evidence.classes)
    counts = np.bincount(known[known >= 0], minlength=n_classes)
    said = np.zeros((0 if counts.all() else evidence.n_rows, n_classes))
    for source in evidence.weak if len(said) else ():
        if isinstance(source, PseudoLabels):
            said[source.rows] += source.pseudo_label_logits()
        elif isinstance(source, Voted):
            said[source.rows] += source.tally()
    best, lead = said.argmax(axis=1), 2 * said.max(axis=1) - said.sum(axis=1)
    each = max(int(counts.sum() / max(np.count_nonzero(counts), 1)), 1)
    clearest = np.argsort(-lead, kind="stable")
    clearest = clearest[(lead[clearest] > TINY) & (known[clearest] < 0)]
    chosen = [clearest[best[clearest] == missing][:each] for missing in np.flatnonzero(counts == 0)]
    rows = np.sort(np.concatenate([clearest[:0], *chosen]))
    masks = np.eye(n_classes, dtype=bool)
    return Labels(kind="labels", name="", classes=evidence.classes, rows=rows, answer=best[rows], masks=masks)


def exact_evidence(evidence: Evidence, with_stand_ins: bool) -> Evidence:
    exact = evidence.only_exact()
    if with_stand_ins and len(more := stand_ins(evidence)):
        return exact.with_sources([*exact.sources, more])
    return exact
