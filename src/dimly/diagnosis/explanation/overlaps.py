"""Find signs of ill-defined classes: pairs that cannot be told apart, and duplicates with different labels."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, indices_by_key
from dimly.diagnosis.accuracy.measured import HeldOutPredictions
from dimly.diagnosis.audit import Audit

# Two classes are inseparable if Youden's index between them is below this, where 0 is chance and 1 is perfect.
_MIN_YOUDEN_INDEX = 0.3
# The fewest checks, or pairs of votes, that each of the two classes needs for that test.
_MIN_COUNT = 10
# The most conflicting duplicates to list.
_MAX_TEXTS = 1000


def inseparable_pairs(audit: Audit, measured: HeldOutPredictions) -> Any:
    """Return the pairs of classes `a` and `b` that are confused nearly at random.

    `by` is "sources" if no statement tells them apart, or votes on the same row mix them. It is "checks" if the
    held-out labels of the checked rows mix them.
    """
    classes, evidence = audit.classes, audit.evidence
    lines = [
        (*pair, "sources")
        for indistinguishable in evidence.indistinguishable_classes()
        for pair in combinations(indistinguishable[:5], 2)
    ]
    tally = (
        evidence.tally(np.flatnonzero(evidence.n_votes() > 1)[:100_000])
        if evidence.weak
        else np.zeros((0, len(classes)))
    )
    # For each two classes, how often a pair of votes on the same row names them.
    pairs_of_votes = (tally.T @ tally - np.diag(np.minimum(tally, tally**2).sum(axis=0))) / 2
    checks = np.zeros_like(pairs_of_votes)
    np.add.at(checks, (measured.truth, measured.label_indices[measured.sample.checked]), 1)
    for by, counts in (("sources", pairs_of_votes), ("checks", checks)):
        lines += [(classes[a], classes[b], by) for a, b in _mixed_pairs(counts, is_of_votes=by == "sources")]
    return pd.DataFrame(lines, columns=["a", "b", "by"]).drop_duplicates(ignore_index=True)


def _mixed_pairs(counts: Array, is_of_votes: bool) -> Array:
    """Return the index pairs of the classes whose two-by-two part of `counts` has a low Youden's index.

    `counts` is a confusion matrix, or with `is_of_votes` the counts of pairs of votes.
    """
    totals = np.diag(counts)[:, None] + counts
    recall = np.diag(counts)[:, None] / np.maximum(totals, 1e-9)
    # Two voters must both be right to agree, so their index is about the square of each one's.
    is_mixed = recall + recall.T - 1 < _MIN_YOUDEN_INDEX ** (1 + is_of_votes)
    return np.argwhere(np.triu(is_mixed & (np.minimum(totals, totals.T) >= _MIN_COUNT), 1))


def conflicting_duplicates(audit: Audit) -> Any:
    """Return the groups of identical rows that were given different labels, with their text.

    Exact labels are compared if a group has any, and otherwise majority votes. `by` says which.
    """
    first_copy, lines = audit.learners.copies, []
    groups = [] if first_copy is None else indices_by_key(first_copy[: audit.sample.n_rows])
    if groups := [rows for rows in groups if len(rows) > 1]:
        exact_labels, tally = audit.evidence.exact_labels(), audit.given.tally(np.arange(audit.n_rows))
        majority = np.where(2 * tally.max(axis=1) > tally.sum(axis=1), tally.argmax(axis=1), -1)
        for rows in groups:
            is_exact = bool(np.any(exact_labels[rows] >= 0))
            given = (exact_labels if is_exact else majority)[rows]
            if len(labels := np.unique(given[given >= 0])) > 1:
                lines.append(
                    (rows.tolist(), [audit.classes[k] for k in labels], "exact labels" if is_exact else "votes")
                )
    table = pd.DataFrame(lines, columns=["rows", "labels", "by"]).sort_values("by", kind="stable").head(_MAX_TEXTS)
    return table.assign(text=audit.texts([rows[0] for rows in table["rows"]])).reset_index(drop=True)
