"""Whether exact labels are on random rows, as is claimed. Those that are not still teach, but measure nothing."""

import numpy as np
from scipy import sparse, stats

from dimly.arrays import Array, Matrix
from dimly.kinds.labels import Labels
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Facts
from dimly.supervision.voted import Voted

# Fewer rows on either side show nothing, and more are not needed.
_LEAST_ROWS, _MOST_ROWS = 10, 2000
# Rows differ when none of so many shuffles is as uneven. So about one random sample in 150 is taken for picked.
_SHUFFLES = 299
# Rows are bunched in the table below this p-value. The table's drift is then sought over so many stretches.
_BUNCHED, _STRETCHES = 1e-4, 8


def picked_labels(evidence: Evidence, X: Matrix, rng: np.random.Generator) -> dict[str, Facts]:
    """Return the sources of exact labels whose rows are unlike the other rows, each with how they differ."""
    given = [one for one in evidence.of(Labels) if not one.is_final]
    others, found = np.flatnonzero(~evidence.covered(given)), {}
    for source in given:
        batch = source.batch_of(evidence.n_rows)
        for number in np.unique(batch[source.rows]) if source.is_random_sample else ():
            part, rest = source.select(np.flatnonzero(batch[source.rows] == number)), others[batch[others] == number]
            if min(len(part), len(rest)) >= _LEAST_ROWS:
                own, rest = (rng.permutation(rows)[:_MOST_ROWS] for rows in (np.asarray(part.rows), rest))
                if how := _unlike(part, own, rest, {"votes": _votes(evidence, own, rest), "features": X}, rng):
                    found[str(source.name)] = {"unlike_the_rest": how}
    return found


def _unlike(source: Labels, own: Array, rest: Array, views: dict[str, Matrix], rng: np.random.Generator) -> str:
    """Say how the labelled rows differ from the rest. The text is empty where they do not."""
    rows = np.sort(np.append(own, rest))
    is_own, parts = np.isin(rows, own), {name: view[rows] for name, view in views.items() if view.shape[1]}
    for name, part in parts.items():
        if _is_uneven(part, is_own.astype(int), rng):
            return f"differ from the other rows in their {name}"
    ends = np.concatenate([[-1], np.flatnonzero(is_own), [len(rows)]])
    start = np.diff(ends).argmax()
    in_gap = (np.arange(len(rows)) > ends[start]) & (np.arange(len(rows)) < ends[start + 1])
    has_gap = len(ends) * (1 - in_gap.mean()) ** len(own) < _BUNCHED
    if has_gap and any(_is_uneven(part, in_gap.astype(int), rng) for part in parts.values()):
        return "leave out a stretch of the table whose rows differ"
    if stats.ks_2samp(own, rest, method="asymp").pvalue > _BUNCHED:
        return ""
    # The top of a shuffled table is as good a sample as any.
    labels = source.strata()[np.argsort(np.asarray(source.rows))]
    changes, by_chance = np.mean(labels[1:] != labels[:-1]), 1 - np.sum((np.bincount(labels) / len(labels)) ** 2)
    is_sorted = changes < by_chance * (1 - 3 / np.sqrt(len(labels) * by_chance + 1e-9))
    stretch = np.arange(len(rows)) * _STRETCHES // len(rows)
    drifts = is_sorted or any(_is_uneven(part, stretch, rng) for part in parts.values())
    return "lie together in a table whose rows change along its length" if drifts else ""


def _votes(evidence: Evidence, labelled: Array, rest: Array) -> Matrix:
    """Return each class's share of a row's votes, and how firm its majority is. A pilot would only mark the checks."""
    columns = [sparse.csr_array((evidence.n_rows, 0))]
    for whole in (source for source in evidence.of(Voted) if not source.follows_checks):
        source = whole.without_voters(whole.pilots(labelled, rest))
        tally = source.ballots @ sparse.csr_array(source.ballot_mask.astype(float))
        shares = sparse.diags_array(1 / np.maximum(tally.sum(axis=1), 1e-9)) @ tally
        spread = source.membership(evidence.n_rows).T
        firmness = spread @ shares.multiply(shares).sum(axis=1)
        columns += [spread @ shares, sparse.csr_array(firmness[:, None] / max(2 * firmness.std(), 0.05))]
    return sparse.hstack(columns, format="csr")


def _is_uneven(X: Matrix, group: Array, rng: np.random.Generator) -> bool:
    """Whether the groups' means lie further apart than in every shuffle."""
    sizes, centre = np.bincount(group), np.asarray(X.mean(axis=0), dtype=float)
    # The largest group's mean follows from the others'.
    rows = np.flatnonzero(group != sizes.argmax())

    def unevenness(chosen: Array) -> float:
        members = sparse.csr_array((np.ones(len(rows)), (group[rows], chosen)), (len(sizes), len(group)))
        sums = members @ X
        sums = sums.toarray() if sparse.issparse(sums) else sums
        return float(np.sum(np.delete(sums - np.outer(sizes, centre), sizes.argmax(), axis=0) ** 2))

    seen = unevenness(rows) * (1 - 1e-6) - 1e-6
    return all(unevenness(rng.permutation(len(group))[: len(rows)]) < seen for _ in range(_SHUFFLES))
