"""Fit the weights of the voters and the features in the posterior, by logistic regression on exact labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, log_softmax, softmax
from dimly.label_model.calibration import (
    LABEL_FOLDS,
    MIN_CALIBRATION_LABELS,
    best_scale,
    calibration_rows,
    can_calibrate,
    logistic_fit,
)
from dimly.label_model.pilots import thin_pilot_votes
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import BallotScores, Fallible
from dimly.supervision.source import Channels, Source

# The prior precision that shrinks a voter's weight to the source's. Without it, few labels would rank voters by chance.
_VOTER_PRECISION = 10.0


@stored("voter_weights")
@dataclass(frozen=True)
class VoterWeights:
    """The voters' weights in the label model. Each is a pair: one for a vote's log-likelihood, one for the plain vote.

    `by_voter` has a pair by source and voter. `by_source` has the default pair for a source's other voters. Both are
    empty until they are fitted to exact labels, and the pair is then (1, 0), which is Bayes' rule.
    """

    by_voter: dict[str, dict[Any, list[float]]] = field(default_factory=dict)
    by_source: dict[str, list[float]] = field(default_factory=dict)

    def for_source(self, source: Source) -> Array:
        """Return the pair of weights for each of the source's voters, with shape (n_voters, 2)."""
        fitted, default = self.by_voter.get(str(source.name), {}), self.by_source.get(str(source.name), [1.0, 0.0])
        return np.array([fitted.get(voter, default) for voter in source.voters]).reshape(-1, 2)

    def add_votes(self, scores: Array, sources: Sequence[Fallible], channels: Channels) -> Array:
        """Return a copy of the scores, of shape (n_classes, n_rows), with these sources' weighted votes added."""
        scores = scores.astype(float)
        for source in sources:
            opinions = source.ballot_scores(channels.get(str(source.name)))
            weights = self.for_source(source)[opinions.voter]
            by_ballot = weights[:, :1] * opinions.logs + weights[:, 1:] * opinions.votes
            scores[:, source.rows] += (_weighted_ballots(source, opinions, source) @ by_ballot).T
        return scores


class FittedWeights(NamedTuple):
    """The result of `fit_weights`: a weight for each model's scores, a bias for each class, and the voters' weights."""

    model_weights: Array
    bias: Array
    voter_weights: VoterWeights


def fit_weights(evidence: Evidence, channels: Channels, models: Sequence[Array], known: Array) -> FittedWeights | None:
    """Fit the weights under which the votes and the models' out-of-fold scores best predict the exact labels.

    `models` has each model's scores, and `known` each row's class index or -1. Only rows with a vote count, and None is
    returned if too few of those have an exact label. The regression conditions on everything that a check can have been
    selected by, so unequal sampling probabilities do not bias it. The prior is centred on Bayes' rule with the first
    model.
    """
    thinned = thin_pilot_votes(evidence, np.flatnonzero(known >= 0))
    sources = thinned.of(Fallible)
    known = np.where(evidence.covered(sources), known, -1)
    if not can_calibrate(known):
        return None
    rows = calibration_rows(known >= 0)
    model_columns = [scores[:, rows].T.reshape(-1, 1) for scores in models]
    design = sparse.hstack([*model_columns, *_vote_design_blocks(evidence, sources, channels, models[0], rows)], "csr")
    # Each source has two blocks of weights, for log-likelihoods and for plain votes: its own, then one per voter.
    sizes = np.repeat([len(source.voters) + 1 for source in sources], 2)
    mean = np.append(np.eye(len(models))[0], np.repeat([1.0, 0.0] * len(sources), sizes))
    precision = sparse.block_diag([sparse.eye_array(len(models)), _tied_precision(sizes)], "csr")
    truth = np.eye(len(evidence.classes))[known[rows]]
    coefficients, bias = _fit_near_bayes_rule(design, truth, mean, precision, evidence)
    blocks, weights = np.split(coefficients[len(models) :], np.cumsum(sizes)[:-1]), VoterWeights()
    for source, likelihood_weights, vote_weights in zip(sources, blocks[::2], blocks[1::2], strict=True):
        weights.by_source[str(source.name)], *pairs = np.column_stack([likelihood_weights, vote_weights]).tolist()
        weights.by_voter[str(source.name)] = dict(zip(source.voters, pairs, strict=True))
    return FittedWeights(coefficients[: len(models)], bias, weights)


def _fit_near_bayes_rule(
    design: Matrix, truth: Array, mean: Array, precision: Matrix, evidence: Evidence
) -> tuple[Array, Array]:
    """Return the weights and the bias, fitted to the checks and to a few pseudo-observations that follow Bayes' rule.

    Otherwise a few checks on hard rows could, by chance, let the features overrule good votes. The real checks alone
    then set a common factor of at most 1, which calibrates the confidence and changes no label.
    """
    bayes_posterior = softmax((design @ mean).reshape(truth.shape), axis=1)
    weights, bias = logistic_fit(
        design, truth + MIN_CALIBRATION_LABELS / len(truth) * bayes_posterior, mean, precision, evidence
    )
    logits = (design @ weights).reshape(truth.shape) + bias
    factor = min(best_scale(lambda scale: -np.sum(truth * log_softmax(scale * logits, axis=1))).scale, 1)
    return factor * weights, factor * bias


def _tied_precision(sizes: Array) -> Matrix:
    """Return the precision matrix of a hierarchical prior over blocks of weights with these sizes.

    A block's first weight, the source's, has unit variance. The rest, its voters', are shrunk towards it.
    """
    first = np.repeat(np.cumsum(sizes) - sizes, sizes)
    identity = sparse.eye_array(sizes.sum(), format="csr")
    differences, source_weights = identity - identity[first], identity[np.unique(first)]
    return _VOTER_PRECISION * differences.T @ differences + source_weights.T @ source_weights


def _vote_design_blocks(
    evidence: Evidence, sources: Sequence[Fallible], channels: Channels, scores: Array, rows: Array
) -> Iterator[Matrix]:
    """Yield two blocks of the design matrix for each source: its voters' log-likelihoods, and their plain votes.

    A block has shape (len(rows) * n_classes, 1 + n_voters). Its first column is empty, and stands for the source's own
    weight. Each row uses channels that were estimated from the `evidence` without that row's fold.
    """
    row_sources, n_classes = RowSources(evidence), len(evidence.classes)
    posterior = row_sources.posterior(channels, scores[:, row_sources.rows])
    folds = np.array_split(np.arange(len(rows)), LABEL_FOLDS)
    training_masks = (~np.isin(row_sources.rows, rows[fold])[:, None] for fold in folds)
    channels_by_fold = [
        row_sources.m_step(channels, row_sources.statistics(channels, posterior * is_training))
        for is_training in training_masks
    ]
    for source in sources:
        likelihood_parts, vote_parts = list[Matrix](), list[Matrix]()
        for fold, fold_channels in zip(folds, channels_by_fold, strict=True):
            part = source.take(rows[fold], evidence.n_rows)
            opinions = part.ballot_scores(fold_channels.get(str(source.name)))
            ballots = (part.membership(len(fold)).T @ _weighted_ballots(part, opinions, source)).tocoo()
            lines = (ballots.row[:, None] * n_classes + np.arange(n_classes)).ravel()
            columns = np.repeat(1 + opinions.voter[ballots.col], n_classes)
            for parts, table in ((likelihood_parts, opinions.logs), (vote_parts, opinions.votes)):
                values = (table - table.mean(axis=1, keepdims=True))[ballots.col] * ballots.data[:, None]
                shape = len(fold) * n_classes, len(source.voters) + 1
                parts.append(sparse.csr_array((values.ravel(), (lines, columns)), shape))
        yield from (sparse.vstack(likelihood_parts), sparse.vstack(vote_parts))


def _weighted_ballots(part: Source, opinions: BallotScores, whole: Source) -> Matrix:
    """Return the ballots of `part`, each scaled by its statement's weight.

    `part` is a subset of the source `whole`. Weights are divided by the largest in `whole`, if that is above 1.
    """
    return sparse.diags_array(part.weights / max(whole.weights.max(initial=0), 1)) @ opinions.ballots
