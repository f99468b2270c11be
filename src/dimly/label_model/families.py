"""Voters who share errors: they agree more often than their tables and the rows' classes explain."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dimly.arrays import TINY, Array, Matrix, split_by
from dimly.kinds.copies import MIN_SHARED_ROWS
from dimly.kinds.votes import Votes
from dimly.supervision.source import Facts

# A pair's excess agreement must be this many standard errors. Among many voters some pairs agree by chance.
_CLEAR = 3.0
# Voters are named as a family once they avoid this share of their disagreements. Weaker ties would join everyone.
_FAMILY = 0.3
# Independence is reported as false once the votes lose this share of their weight. Every crowd loses a little.
_DEPENDENT = 0.05
# Pairs of votes on a row, times classes, beyond which a sample of rows saves time and memory.
_MOST_WORK = 50_000_000


def excess_agreement(source: Votes, posterior: Array) -> tuple[Matrix, Matrix]:
    """Return for each pair the rows that they share, and the share of disagreements that they clearly avoid."""
    n_classes, n_voters = len(source.classes), len(source.voters)
    step = 1 + int((np.diff(source.ballots.indptr) ** 2.0).sum() * n_classes) // _MOST_WORK
    source, posterior = source.select(np.arange(0, len(source), step)), posterior[::step]
    tables = source.confusion_counts(posterior) + TINY
    tables /= tables.sum(axis=2, keepdims=True)
    cast = source.ballots.tocoo()
    single = (source.ballot_mask.sum(axis=1) == 1)[cast.col]
    voter = source.ballot_annotator[cast.col][single]
    row = cast.row[single]
    answer = source.ballot_mask.argmax(axis=1)[cast.col][single]
    on_rows, on_answers = (
        sparse.csr_array((np.ones(len(row)), (voter, column)), (n_voters, len(source) * n_classes))
        for column in (row, row.astype(int) * n_classes + answer)
    )
    on_rows = on_rows[:, : len(source)]
    pairs = (on_rows @ on_rows.T).tocoo()
    kept = (pairs.data >= MIN_SHARED_ROWS) & (pairs.row != pairs.col)
    one, other, shared, shape = pairs.row[kept], pairs.col[kept], pairs.data[kept], pairs.shape
    if not len(one):
        return sparse.csr_array(shape), sparse.csr_array(shape)
    expected = sum(
        (sparse.csr_array(on_rows * posterior[:, k]) @ on_rows.T).tocsr()[one, other]
        * (tables[one, k] * tables[other, k]).sum(axis=1)
        for k in range(n_classes)
    )
    excess = (on_answers @ on_answers.T).tocsr()[one, other] - expected
    clear = excess > _CLEAR * np.sqrt(np.maximum(expected * (1 - expected / shared), 1))
    avoided = np.minimum(clear * excess / np.maximum(shared - expected, TINY), 1)
    return sparse.csr_array((shared, (one, other)), shape), sparse.csr_array((avoided, (one, other)), shape)


def family_facts(source: Votes, posterior: Array, known: Array) -> Facts:
    """Return the families, and each voter's weight: 1 over the number of voters who, in effect, cast the same vote.

    Agreement alone cannot tell a family from the truth that it follows, so exact labels decide where a pair has some.
    """
    shared, avoided = excess_agreement(source, posterior)
    hidden = 1 - np.average(_voter_weights(source, shared, avoided), weights=_volume(source))
    related, volume = avoided, _volume(source)
    labelled = np.flatnonzero(known >= 0)
    if len(labelled) >= MIN_SHARED_ROWS:
        tested, proven = excess_agreement(source.select(labelled), np.eye(len(source.classes))[known[labelled]])
        avoided = avoided - avoided * (tested > 0) + avoided * (proven > 0)
        avoided, related = avoided.maximum(proven * (proven >= _FAMILY)), avoided.maximum(proven)
    if not related.count_nonzero():
        return {}
    names = np.array(source.voters, dtype=object)
    groups = split_by(connected_components(related >= _FAMILY)[1])
    families = [group for group in groups if len(group) > 1 and volume[group].sum() > _DEPENDENT * volume.sum()]
    return {
        "voter_weights": dict(zip(source.voters, _voter_weights(source, shared, avoided).tolist(), strict=True)),
        # The more is shared, the more the tables drift toward whatever the voters have in common.
        "anchor": float(min(2 * hidden, 1)),
        "shared": float(hidden) if hidden > _DEPENDENT else 0.0,
        "families": [names[family].tolist() for family in families],
        "camps": [names[camp].tolist() for camp in _camps(source, posterior, families)],
    }


def _volume(source: Votes) -> Array:
    return np.bincount(source.ballot_annotator, source.ballots.sum(axis=0), len(source.voters))


def _voter_weights(source: Votes, shared: Matrix, avoided: Matrix) -> Array:
    """A partner counts in proportion to the rows in common. The busiest pair stands for a voter's own rows."""
    scale = np.maximum(shared.max(axis=1).toarray().ravel(), _volume(source) * shared.max() / _volume(source).max())
    return np.asarray(1 / (1 + (avoided * shared).sum(axis=1) / np.maximum(scale, 1)))


def _camps(source: Votes, posterior: Array, families: list[Array]) -> list[Array]:
    """The voters whom the labels follow, and a sizeable family that they overrule on a quarter of its votes."""
    volume = _volume(source)
    right = np.einsum("akk->a", source.confusion_counts(posterior)) / np.maximum(volume, 1)
    for family in sorted(families, key=lambda family: -volume[family].sum()):
        others = np.setdiff1d(np.flatnonzero(right > right[family].max() + 0.15), family)
        if volume[family].sum() > 0.1 * volume.sum() and right[family].mean() < 0.75 and len(others):
            return [others, family]
    return []
