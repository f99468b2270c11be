"""How much each voter and the features count in the posterior. Exact labels choose that, by a logistic regression."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, log_softmax, softmax
from dimly.label_model.calibration import (
    LABEL_FOLDS,
    LEAST_LABELS,
    best_scale,
    calibration_rows,
    can_calibrate,
    logistic_fit,
)
from dimly.label_model.pilots import without_pilots_favour
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible, Opinions
from dimly.supervision.source import Channels, Source

# The precision that ties a voter's weight to their source's. Some dozens of labels would otherwise rank them by chance.
_VOTER_TIE = 10.0


@stored("voter_weights")
@dataclass(frozen=True)
class VoterWeights:
    """Pairs of a weight on a vote's log-likelihood and a weight on the plain vote.

    `by_voter` has a pair by source and voter. `by_source` has the pair for a source's other voters. Both are empty
    until exact labels have chosen them.
    """

    by_voter: dict[str, dict[Any, list[float]]] = field(default_factory=dict)
    by_source: dict[str, list[float]] = field(default_factory=dict)

    def of(self, source: Source) -> Array:
        """Return the pair for each of the source's voters."""
        chosen, usual = self.by_voter.get(str(source.name), {}), self.by_source.get(str(source.name), [1.0, 0.0])
        return np.array([chosen.get(voter, usual) for voter in source.voters]).reshape(-1, 2)

    def added_to(self, scores: Array, sources: Sequence[Fallible], channels: Channels) -> Array:
        """Return the scores, by class and row, plus the weighted votes of these sources."""
        scores = scores.astype(float)
        for source in sources:
            opinions = source.opinions(channels.get(str(source.name)))
            weights = self.of(source)[opinions.voter]
            by_ballot = weights[:, :1] * opinions.logs + weights[:, 1:] * opinions.votes
            scores[:, source.rows] += (_weighted_ballots(source, opinions, source) @ by_ballot).T
        return scores


class FittedWeights(NamedTuple):
    """A weight for each model's scores, a bias for each class, and the voters' weights."""

    of_models: Array
    bias: Array
    of_voters: VoterWeights


def fit_weights(evidence: Evidence, channels: Channels, models: Sequence[Array], known: Array) -> FittedWeights | None:
    """Return the weights under which the votes and the models' held-out scores best predict the `known` labels.

    Only rows with a vote count, and None is returned where too few of those are known. The regression sees all that a
    check can have been chosen by, so checks with unequal chances do not bias it. The prior is centred on Bayes' rule
    with the first model.
    """
    like_the_rest = without_pilots_favour(evidence, np.flatnonzero(known >= 0))
    sources = like_the_rest.of(Fallible)
    known = np.where(evidence.covered(sources), known, -1)
    if not can_calibrate(known):
        return None
    rows = calibration_rows(known >= 0)
    of_models = [scores[:, rows].T.reshape(-1, 1) for scores in models]
    design = sparse.hstack([*of_models, *_held_out_votes(evidence, sources, channels, models[0], rows)], "csr")
    # Each source has two runs of weights. A run's first is the source's own, to which its voters' are tied.
    sizes = np.repeat([len(source.voters) + 1 for source in sources], 2)
    mean = np.append(np.eye(len(models))[0], np.repeat([1.0, 0.0] * len(sources), sizes))
    precision = sparse.block_diag([sparse.eye_array(len(models)), _tied_precision(sizes)], "csr")
    truth = np.eye(len(evidence.classes))[known[rows]]
    found, bias = _regression_near_bayes_rule(design, truth, mean, precision, evidence)
    runs, weights = np.split(found[len(models) :], np.cumsum(sizes)[:-1]), VoterWeights()
    for source, on_logs, on_votes in zip(sources, runs[::2], runs[1::2], strict=True):
        weights.by_source[str(source.name)], *pairs = np.column_stack([on_logs, on_votes]).tolist()
        weights.by_voter[str(source.name)] = dict(zip(source.voters, pairs, strict=True))
    return FittedWeights(found[: len(models)], bias, weights)


def _regression_near_bayes_rule(
    design: Matrix, truth: Array, mean: Array, precision: Matrix, evidence: Evidence
) -> tuple[Array, Array]:
    """Return the weights and the bias, fitted to the checks and to some imagined ones that follow Bayes' rule.

    A few checks on hard rows could otherwise, by chance, let the features overrule good votes. The real checks alone
    then set a common factor of at most 1, which fixes the confidence and changes no label.
    """
    presumed = softmax((design @ mean).reshape(truth.shape), axis=1)
    weights, bias = logistic_fit(design, truth + LEAST_LABELS / len(truth) * presumed, mean, precision, evidence)
    logits = (design @ weights).reshape(truth.shape) + bias
    factor = min(best_scale(lambda scale: -np.sum(truth * log_softmax(scale * logits, axis=1))).scale, 1)
    return factor * weights, factor * bias


def _tied_precision(sizes: Array) -> Matrix:
    """Return the precision of a prior in which each run's first weight is standard normal, and the rest lie near it."""
    first = np.repeat(np.cumsum(sizes) - sizes, sizes)
    identity = sparse.eye_array(sizes.sum(), format="csr")
    gaps, free = identity - identity[first], identity[np.unique(first)]
    return _VOTER_TIE * gaps.T @ gaps + free.T @ free


def _held_out_votes(
    evidence: Evidence, sources: Sequence[Fallible], channels: Channels, scores: Array, rows: Array
) -> Iterator[Matrix]:
    """Yield, for each source, what its voters' log-likelihoods and plain votes add to each class of these rows.

    A row is read with channels that were learnt from the `evidence` without it.
    """
    row_sources, n_classes = RowSources(evidence), len(evidence.classes)
    posterior = row_sources.posterior(channels, scores[:, row_sources.rows])
    folds = np.array_split(np.arange(len(rows)), LABEL_FOLDS)
    is_seen = (~np.isin(row_sources.rows, rows[fold])[:, None] for fold in folds)
    unseen = [row_sources.updated(channels, row_sources.statistics(channels, posterior * seen)) for seen in is_seen]
    for source in sources:
        on_logs, on_votes = list[Matrix](), list[Matrix]()
        for fold, fold_channels in zip(folds, unseen, strict=True):
            part = source.take(rows[fold], evidence.n_rows)
            opinions = part.opinions(fold_channels.get(str(source.name)))
            cast = (part.membership(len(fold)).T @ _weighted_ballots(part, opinions, source)).tocoo()
            lines = (cast.row[:, None] * n_classes + np.arange(n_classes)).ravel()
            columns = np.repeat(1 + opinions.voter[cast.col], n_classes)
            for parts, table in ((on_logs, opinions.logs), (on_votes, opinions.votes)):
                values = (table - table.mean(axis=1, keepdims=True))[cast.col] * cast.data[:, None]
                shape = len(fold) * n_classes, len(source.voters) + 1
                parts.append(sparse.csr_array((values.ravel(), (lines, columns)), shape))
        yield from (sparse.vstack(on_logs), sparse.vstack(on_votes))


def _weighted_ballots(part: Source, opinions: Opinions, whole: Source) -> Matrix:
    return sparse.diags_array(part.weights / max(whole.weights.max(initial=0), 1)) @ opinions.ballots
