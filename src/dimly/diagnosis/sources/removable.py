"""Voters and rules whose votes add nothing to the others'."""

from typing import Any

import numpy as np
from scipy import sparse

from dimly.arrays import Array, split_by
from dimly.diagnosis.audit import Audit
from dimly.kinds.rules import SILENCE
from dimly.supervision.voted import Voted

# Right labels that may be lost: for each of a voter's votes, and for each row when all of them are dropped together.
_LOSS_A_VOTE, _LOSS_A_ROW = 0.005, 0.002


def removable_voters(audit: Audit) -> set[tuple[str, Any]]:
    """Return the (source, voter) pairs that can all be removed without lowering the labels' expected accuracy.

    The features are left out of the comparison, since a model has memorised the votes that it was given.
    """
    votes: dict[tuple[str, Any], tuple[Array, Array]] = {}
    total = np.zeros((audit.n_rows, len(audit.classes)))
    for source in audit.evidence.of(Voted):
        logs = source.ballot_logs(audit.channels.get(str(source.name)))
        weights = audit.state.label_model.voter_weights.of(source)[source.ballot_annotator]
        by_ballot = weights[:, :1] * logs + weights[:, 1:] * source.ballot_mask * source.ballot_weights[:, None]
        total[source.rows] += source.ballots @ by_ballot
        cast = source.ballots.tocoo()
        votes |= {(str(source.name), voter): (cast.row[:0], by_ballot[:0]) for voter in source.voters}
        for own in split_by(source.ballot_annotator[cast.col]):
            voter = source.voters[source.ballot_annotator[cast.col[own[0]]]]
            rows, line = np.unique(np.asarray(source.rows)[cast.row[own]], return_inverse=True)
            summed = sparse.csr_array((cast.data[own], (line, cast.col[own])), (len(rows), len(by_ballot))) @ by_ballot
            votes[str(source.name), voter] = rows, summed
    votes = {name: own for name, own in votes.items() if name[1] not in (None, SILENCE)}

    def expected_right(rows: Array, scores: Array) -> float:
        best = scores >= scores.max(axis=1, keepdims=True) - 1e-6
        return float(((best * audit.posterior[:, rows].T).sum(axis=1) / best.sum(axis=1)).sum())

    def loss(name: tuple[str, Any]) -> float:
        rows, own = votes[name]
        return expected_right(rows, total[rows]) - expected_right(rows, total[rows] - own)

    dropped: set[tuple[str, Any]] = set()
    lost = 0.0
    for name in sorted(votes, key=lambda name: loss(name) / max(len(votes[name][0]), 1)):
        (rows, own), cost = votes[name], loss(name)
        # The last voter's loss looks small where it is the only one to go by.
        is_last = len(dropped) == len(votes) - 1
        if cost <= _LOSS_A_VOTE * len(rows) and lost + max(cost, 0) <= _LOSS_A_ROW * audit.n_rows and not is_last:
            total[rows] -= own
            lost += max(cost, 0)
            dropped.add(name)
    return dropped
