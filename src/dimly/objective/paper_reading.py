"""The paper's reading of every source: a bag, and a set of allowed distributions for its mean."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from dimly.arrays import Array, split_by
from dimly.objective.mean_set import MeanInSet
from dimly.simplex.losses import ProperLoss
from dimly.simplex.sets import Box, SetBatch, stack
from dimly.supervision.evidence import Evidence
from dimly.supervision.groups import Groups
from dimly.supervision.kinds import Allowed, Bounds, ClassSets, Counts, Positives, Presence, Unlabelled, Votes
from dimly.supervision.source import Source


def paper_statements(evidence: Evidence) -> list[Source]:
    """The sources of eq. 24: those given, any prior as a bag, and the rows that are in no statement."""
    sources = list(evidence.sources)
    for source in evidence.sources:
        if isinstance(source, Positives) and source.prior is not None and len(source):
            sources.append(_prior_as_bag(source, source.prior, evidence.n_rows))
    silent = np.flatnonzero(~evidence.covered(one for one in sources if not one.is_balance))
    if len(silent):
        sources.append(Unlabelled(kind="unlabelled", name="", classes=evidence.classes, rows=silent))
    return sources


def _prior_as_bag(source: Positives, prior: float, n_rows: int) -> Bounds:
    positive = np.array([[label == source.positive for label in source.classes]])
    everyone = sparse.csr_array(np.ones((1, len(source)))) @ source.membership(n_rows)
    return Bounds(
        kind="prior",
        name=f"{source.name} prior",
        classes=source.classes,
        groups=Groups(everyone, ["all"]),
        lower=np.where(positive, prior, 0.0),
        upper=np.where(positive, prior, 1.0),
    )


def class_masks(source: Source) -> Array | None:
    """The classes that each row may have, for sources whose sets are faces of the simplex."""
    match source:
        case ClassSets():
            return np.asarray(source.masks[source.answer])
        case Votes() if source.noise is None:
            masks = source.ballots @ source.ballot_mask.astype(float) > 0
            return np.asarray(masks | ~masks.any(axis=1, keepdims=True))
        case Positives():
            return np.asarray(~source.flagged[:, None] | [label == source.positive for label in source.classes])
        case Unlabelled():
            return np.ones((len(source), len(source.classes)), dtype=bool)
    return None


def allowed_sets(source: Source) -> SetBatch:
    """Each statement's set. All but the general form are boxes."""
    masks = class_masks(source)
    if masks is not None:
        return Box(masks & (masks.sum(axis=1, keepdims=True) == 1), masks)
    match source:
        case Bounds():
            return Box(source.lower, source.upper)
        case Allowed():
            return stack(list(source.sets))
        case Votes():
            given = source.ballots @ source.ballot_mask.astype(float)
            if isinstance(source.noise, np.ndarray):
                return Box(given * np.diag(source.noise) / np.maximum(source.noise.sum(axis=0), 1e-300), 1.0)
            return Box(given * (1 - (source.noise or 0.0)), 1.0)
        case Counts():
            return count_box(source)
        case Presence():
            lower = (source.found == 1) * (source.specificity / np.maximum(source.sizes, 1))[:, None]
            return _feasible(lower, np.where(source.found == 0, 1 - source.sensitivity[:, None], 1.0))
    raise TypeError(f"No reading for {type(source).__name__}.")


def count_box(source: Counts) -> Box:
    """The reported shares, give or take two standard deviations of any noise."""
    shares, slack = source.counts / source.sizes[:, None], (2 * source.noise_sd / source.sizes)[:, None]
    lower, upper = np.nan_to_num(shares - slack, nan=0.0), np.nan_to_num(shares + slack, nan=1.0)
    return _feasible(np.clip(lower, 0, 1), np.clip(upper, 0, 1))


def _feasible(lower: Array, upper: Array) -> Box:
    """The box, widened just enough where noisy reports leave it no distribution."""
    missing = np.maximum(1 - upper.sum(axis=1, keepdims=True), 0)
    return Box(lower / np.maximum(lower.sum(axis=1, keepdims=True), 1), upper + missing / upper.shape[1])


def by_loss(source: Source, default: ProperLoss) -> Iterator[tuple[ProperLoss, Array]]:
    """Each loss that the source uses, with its statements."""
    if source.loss is None:
        yield default, np.arange(len(source))
        return
    codes: dict[ProperLoss | int, int] = {}
    keys = [codes.setdefault(loss if loss.__hash__ else id(loss), len(codes)) for loss in source.loss]
    for statements in split_by(np.array(keys)):
        yield source.loss[statements[0]], statements


def set_term(source: Source, loss: ProperLoss, *, anneals: bool) -> MeanInSet:
    """The term for all of a source's statements, under one loss."""
    loss = loss.for_classes(source.classes)
    if not isinstance(source, Allowed):
        return MeanInSet(allowed_sets(source), loss, anneals=anneals)
    order = np.array([source.classes.index(label) for label in source.order])
    return MeanInSet(allowed_sets(source), loss.for_classes(source.order), anneals=anneals, order=order)


def with_fit_weights(source: Source, n_rows: int) -> Source:
    """In a fit, a statement without a weight of its own weighs as much as its rows."""
    if source.weight is not None:
        return source
    return replace(source, weight=np.array([float(n_rows)]) if source.is_balance else source.sizes)


def mean_information(eta: Array, evidence: Evidence, default: ProperLoss) -> float:
    """Eq. 24 for probabilities by row and class."""
    total = weight = 0.0
    for source in paper_statements(evidence):
        for loss, statements in by_loss(source, default):
            part = source.select(statements[source.weights[statements] > 0])
            if not len(part):
                continue
            membership, term = part.membership(len(eta)), set_term(part, loss, anneals=True)
            means = (membership @ eta / membership.sum(axis=1)[:, None])[:, term.order]
            total += float(part.weights @ term.loss.cross_entropy(term.sets.argmin(means, term.loss, 0.0), means))
            weight += float(part.weights.sum())
    return total / weight if weight else 0.0
