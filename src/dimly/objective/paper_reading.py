"""Interpret each source as the paper does: as groups of rows, each with a set of allowed mean distributions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from dimly.arrays import Array, indices_by_key
from dimly.objective.mean_set import EntropyPenalty, MeanInSet
from dimly.simplex.losses import Log, ProperLoss
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source
from dimly.supervision.term import Term, TermBuilder


def min_entropy_sources(evidence: Evidence) -> list[Source]:
    """Return the sources of the paper's eq. 24: those given, those they imply, and the unlabelled rows."""
    implied = [
        implied_source for source in evidence.sources for implied_source in source.implied_sources(evidence.n_rows)
    ]
    return [*evidence.sources, *implied, *filter(len, [evidence.unlabelled_source()])]


def statements_by_loss(source: Source, default: ProperLoss) -> Iterator[tuple[ProperLoss, Array]]:
    """Yield each distinct loss function that a source uses, with the indices of its statements."""
    if source.loss is None:
        yield default, np.arange(len(source))
        return
    codes: dict[ProperLoss | int, int] = {}
    keys = [codes.setdefault(loss if loss.__hash__ else id(loss), len(codes)) for loss in source.loss]
    for statements in indices_by_key(np.array(keys)):
        yield source.loss[statements[0]], statements


def set_term(source: Source, loss: ProperLoss, *, anneals: bool) -> MeanInSet:
    """Return the `MeanInSet` term for all of a source's statements, under one loss function."""
    axes = source.set_axes()
    order = None if axes == source.classes else np.array([source.classes.index(label) for label in axes])
    return MeanInSet(
        source.allowed_sets(), loss.for_classes(source.classes).for_classes(axes), anneals=anneals, order=order
    )


def set_families(
    source: Source, default: ProperLoss, *, anneals: bool, upper_bound: bool = False
) -> Iterator[TermBuilder]:
    """Yield, for each loss function of a source, its statements and a function that builds their set-based term.

    With `upper_bound`, each statement's loss is the entropy of its predicted probabilities instead.
    """
    for loss, statements in statements_by_loss(source, default):

        def build(chosen: Array, loss: ProperLoss = loss) -> Term:
            """Return the loss term for the chosen statements."""
            if upper_bound:
                return EntropyPenalty(loss.for_classes(source.classes))
            return set_term(source.select(chosen), loss, anneals=anneals)

        yield statements, build


def likelihood_families(source: Source, row_counts: Array, has_unit_memberships: Array) -> Iterable[TermBuilder]:
    """Return a source's likelihood terms, or, if it has none, terms for the divergence from its allowed sets."""
    return source.terms(row_counts, has_unit_memberships) or set_families(source, Log(), anneals=False)


def with_default_weights(source: Source, n_rows: int) -> Source:
    """Return the source with each statement weighted by its number of rows, unless it already has weights."""
    if source.weight is not None:
        return source
    return replace(source, weight=np.array([float(n_rows)]) if source.is_balance else source.sizes)


def mean_information(eta: Array, evidence: Evidence, default: ProperLoss) -> float:
    """Return the paper's eq. 24, the statements' weighted mean loss, for probabilities `eta`.

    `eta` has shape (n_rows, n_classes). A statement's loss is the least cross-entropy between any distribution that it
    allows and the mean probabilities of its rows.
    """
    total = weight = 0.0
    for source in min_entropy_sources(evidence):
        for loss, statements in statements_by_loss(source, default):
            part = source.select(statements[source.weights[statements] > 0])
            if not len(part):
                continue
            membership, term = part.membership(len(eta)), set_term(part, loss, anneals=True)
            means = (membership @ eta / membership.sum(axis=1)[:, None])[:, term.order]
            total += float(part.weights @ term.loss.cross_entropy(term.sets.argmin(means, term.loss, 0.0), means))
            weight += float(part.weights.sum())
    return total / weight if weight else 0.0
