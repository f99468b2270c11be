"""Signs that the classes themselves are at fault: pairs that cannot be told apart, and one text with two labels."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, split_by
from dimly.diagnosis.accuracy.measured import Measured
from dimly.diagnosis.audit import Audit

# Two classes are inseparable if telling them apart goes under this part of the way from chance to perfect.
_LEAST_SKILL = 0.3
# That takes so many checks of each, or so many pairs of votes.
_LEAST_COUNT = 10
_MOST_TEXTS = 1000


def inseparable_pairs(audit: Audit, measured: Measured) -> Any:
    """Return the pairs of classes that the sources, or the labels of the checked rows, mix nearly at random."""
    classes, evidence = audit.classes, audit.evidence
    lines = [
        (*pair, "sources") for alike in evidence.indistinguishable_classes() for pair in combinations(alike[:5], 2)
    ]
    tally = (
        evidence.tally(np.flatnonzero(evidence.n_votes() > 1)[:100_000])
        if evidence.weak
        else np.zeros((0, len(classes)))
    )
    # How often two votes on one row are each two classes.
    pairs_of_votes = (tally.T @ tally - np.diag(np.minimum(tally, tally**2).sum(axis=0))) / 2
    checks = np.zeros_like(pairs_of_votes)
    np.add.at(checks, (measured.truth, measured.given[measured.sample.checked]), 1)
    for by, counts in (("sources", pairs_of_votes), ("checks", checks)):
        lines += [(classes[a], classes[b], by) for a, b in _mixed_pairs(counts, is_of_votes=by == "sources")]
    return pd.DataFrame(lines, columns=["a", "b", "by"]).drop_duplicates(ignore_index=True)


def _mixed_pairs(counts: Array, is_of_votes: bool) -> Array:
    """Return the pairs whose two-by-two table shows little skill, by Youden's index."""
    totals = np.diag(counts)[:, None] + counts
    kept = np.diag(counts)[:, None] / np.maximum(totals, 1e-9)
    # Two voters must both be right to agree, so their index is about the square of each one's.
    is_mixed = kept + kept.T - 1 < _LEAST_SKILL ** (1 + is_of_votes)
    return np.argwhere(np.triu(is_mixed & (np.minimum(totals, totals.T) >= _LEAST_COUNT), 1))


def conflicting_duplicates(audit: Audit) -> Any:
    """Return the texts whose copies have different exact labels; or where none has any, different majority votes."""
    first_copy, lines = audit.learners.copies, []
    groups = [] if first_copy is None else split_by(first_copy[: audit.sample.n_rows])
    if groups := [rows for rows in groups if len(rows) > 1]:
        known, tally = audit.evidence.exact_labels(), audit.given.tally(np.arange(audit.n_rows))
        voted = np.where(2 * tally.max(axis=1) > tally.sum(axis=1), tally.argmax(axis=1), -1)
        for rows in groups:
            is_exact = bool(np.any(known[rows] >= 0))
            given = (known if is_exact else voted)[rows]
            if len(labels := np.unique(given[given >= 0])) > 1:
                lines.append(
                    (rows.tolist(), [audit.classes[k] for k in labels], "exact labels" if is_exact else "votes")
                )
    table = pd.DataFrame(lines, columns=["rows", "labels", "by"]).sort_values("by", kind="stable").head(_MOST_TEXTS)
    return table.assign(text=audit.texts([rows[0] for rows in table["rows"]])).reset_index(drop=True)
