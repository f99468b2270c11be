"""Which term reads each statement about a group, and how statements are batched."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import gammaln, xlogy

from dimly.arrays import Array, split_by
from dimly.objective.exact_counts import ExactCounts, is_small, lattice_shapes
from dimly.objective.lattice import MAX_ROWS
from dimly.objective.mean_set import OwnEntropy, Survey
from dimly.objective.paper_reading import by_loss, count_box, set_term
from dimly.objective.presence import (
    MAX_JOINT_CLASSES,
    IndependentPresence,
    JointPresence,
    n_uncertain,
    result_likelihoods,
)
from dimly.objective.saddle_counts import SaddleCounts
from dimly.objective.term import Term
from dimly.simplex.losses import Log, ProperLoss
from dimly.supervision.kinds import Counts, Presence
from dimly.supervision.source import Source

# Statements of one family share a kind of term, which the function builds for any subset of them.
Family = tuple[Array, Callable[[Array], Term]]
_BATCH_CELLS = 1 << 21


def set_families(source: Source, default: ProperLoss, *, anneals: bool) -> Iterator[Family]:
    for loss, statements in by_loss(source, default):

        def build(chosen: Array, loss: ProperLoss = loss) -> Term:
            return set_term(source.select(chosen), loss, anneals=anneals)

        yield statements, build


def entropy_families(source: Source, default: ProperLoss) -> Iterator[Family]:
    for loss, statements in by_loss(source, default):

        def build(chosen: Array, loss: ProperLoss = loss) -> Term:
            return OwnEntropy(loss.for_classes(source.classes))

        yield statements, build


def likelihood_families(source: Source, row_counts: Array, unit: Array) -> Iterator[Family]:
    """`unit` marks the groups whose memberships are all 1."""
    if isinstance(source, Counts):
        yield from _count_families(source, unit)
    elif isinstance(source, Presence):
        yield from _presence_families(source, row_counts, unit)
    else:
        yield from set_families(source, Log(), anneals=False)


def _count_families(source: Counts, unit: Array) -> Iterator[Family]:
    counts, sizes, asked = source.counts, source.sizes, source.sample_size
    if asked is not None:
        shares = np.nan_to_num(counts / sizes[:, None])
        shares = np.column_stack([shares, np.maximum(1 - shares.sum(axis=1), 0)])
        drawn = shares * asked[:, None]
        offset = (gammaln(drawn + 1) - xlogy(drawn, shares)).sum(axis=1) - gammaln(asked + 1)
        yield np.arange(len(source)), lambda i: Survey(count_box(source.select(i)), asked[i], offset[i])
        return
    exact = unit & (source.noise_sd == 0) & is_small(counts, sizes)
    yield (np.flatnonzero(~exact), lambda i: SaddleCounts(counts[i], source.noise_sd[i], sizes[i], source.spread > 0))
    small = np.flatnonzero(exact)
    if len(small):
        for alike in split_by(np.unique(lattice_shapes(counts[small], sizes[small]), axis=0, return_inverse=True)[1]):
            yield small[alike], lambda i: ExactCounts(counts[i], sizes[i])


def _presence_families(source: Presence, row_counts: Array, unit: Array) -> Iterator[Family]:
    absent, present = result_likelihoods(source.found, source.sensitivity, source.specificity)
    exponent, uncertain = (np.maximum(source.sizes, 1) ** -(source.dependence or 0.0), n_uncertain(absent, present))
    several = (~np.isnan(source.found)).sum(axis=1) > 1
    joint = several & unit & (exponent == 1) & (row_counts <= MAX_ROWS) & (uncertain <= MAX_JOINT_CLASSES)
    yield np.flatnonzero(~joint), lambda i: IndependentPresence(absent[i], present[i], exponent[i])
    for alike in split_by(uncertain[joint]):
        yield np.flatnonzero(joint)[alike], lambda i: JointPresence(absent[i], present[i])


def batches(statements: Array, block: Array, row_counts: Array, n_classes: int) -> Iterator[Array]:
    """The statements in batches that lie in one block, and waste little on padding."""
    for together in split_by(block[statements]):
        chosen = statements[together]
        chosen = chosen[np.argsort(-row_counts[chosen], kind="stable")]
        while len(chosen):
            sizes = row_counts[chosen]
            # A batch has a fixed cost, worth about this many padded cells.
            padding = np.cumsum(sizes[0] - sizes) * n_classes
            cheap = np.count_nonzero((padding <= 4096) | (sizes >= 0.75 * sizes[0]))
            count = max(1, min(cheap, _BATCH_CELLS // (n_classes * max(n_classes, sizes[0]))))
            yield np.sort(chosen[:count])
            chosen = chosen[count:]
