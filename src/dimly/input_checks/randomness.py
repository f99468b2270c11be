"""Test whether exact labels that are claimed to be a random sample of the rows are one.

Labels that fail are still used for training, but not to measure accuracy.
"""

import numpy as np
from scipy import sparse, stats

from dimly.arrays import Array, Matrix
from dimly.kinds.labels import Labels
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import SourceParameters
from dimly.supervision.voted import Voted

# The fewest labelled and unlabelled rows that are tested, and the most of each that are sampled.
_MIN_ROWS, _MAX_ROWS = 10, 2000
# The shuffles in a permutation test. Over the votes and the features, about one random sample in 150 is rejected.
_SHUFFLES = 299
# Below this p-value, the labelled rows count as bunched together in the table.
_BUNCHED_P_VALUE = 1e-4
# The table is cut into this many stretches to test it for drift.
_STRETCHES = 8


def find_non_random_labels(evidence: Evidence, X: Matrix, rng: np.random.Generator) -> dict[str, SourceParameters]:
    """Return the sources of exact labels that are not the random sample that they claim to be.

    The result maps each such source's name to `{"unlike_the_rest": how its rows differ}`. Each batch is tested
    separately.
    """
    sources = [source for source in evidence.of(Labels) if not source.is_final]
    unlabelled, not_random = np.flatnonzero(~evidence.covered(sources)), {}
    for source in sources:
        batch = source.batch_of(evidence.n_rows)
        for batch_number in np.unique(batch[source.rows]) if source.is_random_sample else ():
            part, rest = (
                source.select(np.flatnonzero(batch[source.rows] == batch_number)),
                unlabelled[batch[unlabelled] == batch_number],
            )
            if min(len(part), len(rest)) >= _MIN_ROWS:
                labelled, rest = (rng.permutation(rows)[:_MAX_ROWS] for rows in (np.asarray(part.rows), rest))
                views = {"votes": _vote_features(evidence, labelled, rest), "features": X}
                if how := _describe_difference(part, labelled, rest, views, rng):
                    not_random[str(source.name)] = {"unlike_the_rest": how}
    return not_random


def _describe_difference(
    source: Labels, labelled: Array, rest: Array, views: dict[str, Matrix], rng: np.random.Generator
) -> str:
    """Return a phrase that says how the `labelled` rows differ from the `rest`, or "" if they do not.

    `views` has matrices with a row for each row of the table, by name. Three things are tested:

    1. The labelled rows and the rest have different means.
    2. The longest stretch of the table without labels is improbably long, and its rows are different.
    3. The labelled rows are bunched together, in a table that is sorted by class or drifts along its length.
    """
    rows = np.sort(np.append(labelled, rest))
    is_labelled, parts = np.isin(rows, labelled), {name: view[rows] for name, view in views.items() if view.shape[1]}
    for name, part in parts.items():
        if _means_differ(part, is_labelled.astype(int), rng):
            return f"differ from the other rows in their {name}"
    ends = np.concatenate([[-1], np.flatnonzero(is_labelled), [len(rows)]])
    start = np.diff(ends).argmax()
    in_gap = (np.arange(len(rows)) > ends[start]) & (np.arange(len(rows)) < ends[start + 1])
    has_gap = len(ends) * (1 - in_gap.mean()) ** len(labelled) < _BUNCHED_P_VALUE
    if has_gap and any(_means_differ(part, in_gap.astype(int), rng) for part in parts.values()):
        return "skip a stretch of the table whose rows differ from the others"
    if stats.ks_2samp(labelled, rest, method="asymp").pvalue > _BUNCHED_P_VALUE:
        return ""
    # Bunched rows matter only if the order does: the top of a shuffled table is still a random sample.
    labels = source.strata()[np.argsort(np.asarray(source.rows))]
    change_rate, expected_change_rate = (
        np.mean(labels[1:] != labels[:-1]),
        1 - np.sum((np.bincount(labels) / len(labels)) ** 2),
    )
    is_sorted = change_rate < expected_change_rate * (1 - 3 / np.sqrt(len(labels) * expected_change_rate + 1e-9))
    stretch = np.arange(len(rows)) * _STRETCHES // len(rows)
    drifts = is_sorted or any(_means_differ(part, stretch, rng) for part in parts.values())
    return "are bunched together in a table that is not in random order" if drifts else ""


def _vote_features(evidence: Evidence, labelled: Array, rest: Array) -> Matrix:
    """Return a sparse matrix with each class's share of each row's votes, and the agreement of those votes.

    Voters that were asked about rows because those rows were checked, as in a pilot, are left out: they would make any
    checked row look different.
    """
    columns = [sparse.csr_array((evidence.n_rows, 0))]
    for with_pilots in (source for source in evidence.of(Voted) if not source.follows_checks):
        source = with_pilots.without_voters(with_pilots.find_pilot_voters(labelled, rest))
        tally = source.ballots @ sparse.csr_array(source.ballot_mask.astype(float))
        shares = sparse.diags_array(1 / np.maximum(tally.sum(axis=1), 1e-9)) @ tally
        row_membership = source.membership(evidence.n_rows).T
        agreement = row_membership @ shares.multiply(shares).sum(axis=1)
        columns += [row_membership @ shares, sparse.csr_array(agreement[:, None] / max(2 * agreement.std(), 0.05))]
    return sparse.hstack(columns, format="csr")


def _means_differ(X: Matrix, group: Array, rng: np.random.Generator) -> bool:
    """Return whether the groups' means of X differ more than in every random shuffle: a permutation test."""
    sizes, centre = np.bincount(group), np.asarray(X.mean(axis=0), dtype=float)
    # The largest group's mean follows from the others'.
    rows = np.flatnonzero(group != sizes.argmax())

    def unevenness(chosen: Array) -> float:
        """Return the test statistic, with the rows at `chosen` as the members of all groups but the largest."""
        members = sparse.csr_array((np.ones(len(rows)), (group[rows], chosen)), (len(sizes), len(group)))
        sums = members @ X
        sums = sums.toarray() if sparse.issparse(sums) else sums
        return float(np.sum(np.delete(sums - np.outer(sizes, centre), sizes.argmax(), axis=0) ** 2))

    observed = unevenness(rows) * (1 - 1e-6) - 1e-6
    return all(unevenness(rng.permutation(len(group))[: len(rows)]) < observed for _ in range(_SHUFFLES))
