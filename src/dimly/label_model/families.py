"""Detect families of voters with correlated errors, who agree more than their confusion matrices explain."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dimly.arrays import TINY, Array, Matrix, indices_by_key
from dimly.kinds.copies import MIN_SHARED_ROWS
from dimly.kinds.votes import Votes
from dimly.supervision.source import SourceParameters

# The standard errors at which excess agreement is significant. Among many voters, some pairs agree by chance.
_SIGNIFICANT_ERRORS = 3.0
# Voters form a family once they avoid this share of their expected disagreements. Weaker ties would join everyone.
_FAMILY_THRESHOLD = 0.3
# Dependence is reported once the votes lose this share of their weight. Every crowd loses a little.
_MIN_REPORTED_SHARE = 0.05
# The limit on pairs of votes on a row, times classes. Beyond it, rows are subsampled to save time and memory.
_MAX_WORK = 50_000_000


def excess_agreement(source: Votes, posterior: Array) -> tuple[Matrix, Matrix]:
    """Return two sparse voter-by-voter matrices: the rows that each pair shares, and the pair's excess agreement.

    The excess is the share that the pair avoids of the disagreements expected of independent voters, or 0 where it is
    not significant. `posterior` has shape (n_statements, n_classes). Large sources are subsampled, and pairs with too
    few shared rows are left out.
    """
    n_classes, n_voters = len(source.classes), len(source.voters)
    step = 1 + int((np.diff(source.ballots.indptr) ** 2.0).sum() * n_classes) // _MAX_WORK
    source, posterior = source.select(np.arange(0, len(source), step)), posterior[::step]
    tables = source.confusion_counts(posterior) + TINY
    tables /= tables.sum(axis=2, keepdims=True)
    votes = source.ballots.tocoo()
    is_single_class = (source.ballot_mask.sum(axis=1) == 1)[votes.col]
    voter = source.ballot_annotator[votes.col][is_single_class]
    row = votes.row[is_single_class]
    answer = source.ballot_mask.argmax(axis=1)[votes.col][is_single_class]
    on_rows, on_answers = (
        sparse.csr_array((np.ones(len(row)), (voter, column)), (n_voters, len(source) * n_classes))
        for column in (row, row.astype(int) * n_classes + answer)
    )
    on_rows = on_rows[:, : len(source)]
    pairs = (on_rows @ on_rows.T).tocoo()
    kept = (pairs.data >= MIN_SHARED_ROWS) & (pairs.row != pairs.col)
    first, second, shared, shape = pairs.row[kept], pairs.col[kept], pairs.data[kept], pairs.shape
    if not len(first):
        return sparse.csr_array(shape), sparse.csr_array(shape)
    # The number of agreements that each pair would have if its errors were independent given the class.
    expected = sum(
        (sparse.csr_array(on_rows * posterior[:, k]) @ on_rows.T).tocsr()[first, second]
        * (tables[first, k] * tables[second, k]).sum(axis=1)
        for k in range(n_classes)
    )
    excess = (on_answers @ on_answers.T).tocsr()[first, second] - expected
    is_significant = excess > _SIGNIFICANT_ERRORS * np.sqrt(np.maximum(expected * (1 - expected / shared), 1))
    avoided = np.minimum(is_significant * excess / np.maximum(shared - expected, TINY), 1)
    return sparse.csr_array((shared, (first, second)), shape), sparse.csr_array((avoided, (first, second)), shape)


def family_facts(source: Votes, posterior: Array, known: Array) -> SourceParameters:
    """Return the parameters that describe a source's correlated voters, or an empty dict if there are none.

    - "voter_weights": for each voter, 1 over the number of voters who in effect cast the same vote.
    - "anchor": the weight that EM gives the plain vote shares, against the posterior, as the truth.
    - "shared": the share of the votes' weight that is lost to correlation, or 0 if it is small.
    - "families": the sizeable groups of correlated voters.
    - "camps": the voters that the labels follow and a family that they overrule, if there is one.

    Agreement alone cannot tell a family from voters who are all right, so exact labels decide for the pairs that share
    enough of them. `known` has each statement's exact class index, or -1.
    """
    shared, avoided = excess_agreement(source, posterior)
    weight_lost = 1 - np.average(_voter_weights(source, shared, avoided), weights=_votes_per_voter(source))
    related, n_votes = avoided, _votes_per_voter(source)
    labelled = np.flatnonzero(known >= 0)
    if len(labelled) >= MIN_SHARED_ROWS:
        shared_checks, avoided_on_checks = excess_agreement(
            source.select(labelled), np.eye(len(source.classes))[known[labelled]]
        )
        avoided = avoided - avoided * (shared_checks > 0) + avoided * (avoided_on_checks > 0)
        avoided, related = (
            avoided.maximum(avoided_on_checks * (avoided_on_checks >= _FAMILY_THRESHOLD)),
            avoided.maximum(avoided_on_checks),
        )
    if not related.count_nonzero():
        return {}
    names = np.array(source.voters, dtype=object)
    groups = indices_by_key(connected_components(related >= _FAMILY_THRESHOLD)[1])
    families = [
        group for group in groups if len(group) > 1 and n_votes[group].sum() > _MIN_REPORTED_SHARE * n_votes.sum()
    ]
    return {
        "voter_weights": dict(zip(source.voters, _voter_weights(source, shared, avoided).tolist(), strict=True)),
        # The more errors are shared, the more EM's confusion matrices would drift towards those errors.
        "anchor": float(min(2 * weight_lost, 1)),
        "shared": float(weight_lost) if weight_lost > _MIN_REPORTED_SHARE else 0.0,
        "families": [names[family].tolist() for family in families],
        "camps": [names[camp].tolist() for camp in _opposed_camps(source, posterior, families)],
    }


def _votes_per_voter(source: Votes) -> Array:
    """Return the number of votes that each voter has cast."""
    return np.bincount(source.ballot_annotator, source.ballots.sum(axis=0), len(source.voters))


def _voter_weights(source: Votes, shared: Matrix, avoided: Matrix) -> Array:
    """Return each voter's weight: 1 / (1 + the sum of its excess agreements with the other voters).

    Each partner counts by the share of the voter's rows that they have in common. `shared` may come from a subsample,
    so the voter's number of rows is put on the scale of the pair with the most shared rows.
    """
    n_rows_voted = np.maximum(
        shared.max(axis=1).toarray().ravel(), _votes_per_voter(source) * shared.max() / _votes_per_voter(source).max()
    )
    return np.asarray(1 / (1 + (avoided * shared).sum(axis=1) / np.maximum(n_rows_voted, 1)))


def _opposed_camps(source: Votes, posterior: Array, families: list[Array]) -> list[Array]:
    """Return two opposed camps as arrays of voter indices, or an empty list if there are none.

    The second is a sizeable family that the posterior overrules on over a quarter of its votes. The first has the
    voters who agree with the posterior clearly more often.
    """
    n_votes = _votes_per_voter(source)
    agreement = np.einsum("akk->a", source.confusion_counts(posterior)) / np.maximum(n_votes, 1)
    for family in sorted(families, key=lambda family: -n_votes[family].sum()):
        others = np.setdiff1d(np.flatnonzero(agreement > agreement[family].max() + 0.15), family)
        if n_votes[family].sum() > 0.1 * n_votes.sum() and agreement[family].mean() < 0.75 and len(others):
            return [others, family]
    return []
