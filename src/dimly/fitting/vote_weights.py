"""How much each voter and rule counts in the posterior, which exact labels choose."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, log_softmax
from dimly.fitting.calibration import (
    LABEL_FOLDS,
    Calibration,
    bias_precision,
    calibration_rows,
    can_calibrate,
    logistic_fit,
)
from dimly.fitting.heldout import excess
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import Fallible, Opinions
from dimly.supervision.source import Channels, Source

# Precisions of the priors. Some dozens of labels can move a source's weight or a bias, but hardly one voter's weight.
_USUAL_PRECISION, _BIAS_PRECISION, _VOTER_TIES = 1.0, 3.0, (20.0, 2.0)
# Fewer labels could not show that voters should be told apart.
_LEAST_TIE_LABELS = 40


@stored("vote_weights")
@dataclass(frozen=True)
class VoteWeights:
    """How a row's scores, under `calibration`, and its voters' answers add up to its posterior.

    `weights` has, by source and voter, a weight on the log-likelihood and one on the plain vote. `usual` has those
    for a source's other voters.
    """

    calibration: Calibration = field(default_factory=Calibration)
    weights: dict[str, dict[Any, list[float]]] = field(default_factory=dict)
    usual: dict[str, list[float]] = field(default_factory=dict)
    # Errors that no vote shows: see `posterior.hedging`. Where the votes are beside the point, `shares` are the guess.
    correlation: float = 0.0
    doubt: float = 0.0
    shares: Array | None = None
    # The share of a lone voter's rows of which the features know nothing, however sure they seem.
    blind: float = 0.0

    def of_voters(self, source: Source) -> Array:
        own = self.weights.get(str(source.name), {})
        usual = self.usual.get(str(source.name), [1.0, 0.0])
        return np.array([own.get(voter, usual) for voter in source.voters]).reshape(-1, 2)


def weighed_votes(evidence: Evidence, channels: Channels, scores: Array, known: Array) -> VoteWeights:
    """The weights under which the voters and the held-out `scores` best predict the `known` labels."""
    sources = evidence.of(Fallible)
    rows = calibration_rows(known := np.where(evidence.covered(sources), known, -1))
    if not can_calibrate(known):
        return VoteWeights()
    design = sparse.hstack(
        [scores[:, rows].T.reshape(-1, 1), *_answers(evidence, sources, channels, scores, rows)], "csr"
    )
    # Each source has two runs of weights. A run's first is the usual one, to which its voters' are tied.
    sizes = np.repeat([len(source.voters) + 1 for source in sources], 2)
    mean = np.append(1.0, np.repeat([1.0, 0.0] * len(sources), sizes))
    tie = _best_tie(design, known[rows], mean, sizes) if len(rows) >= _LEAST_TIE_LABELS else _VOTER_TIES[0]
    x, bias = logistic_fit(design, known[rows], mean, _precision(sizes, tie), bias_precision(evidence, _BIAS_PRECISION))
    runs, found = np.split(x[1:], np.cumsum(sizes)[:-1]), VoteWeights(Calibration(float(x[0]), bias))
    for source, on_logs, on_votes in zip(sources, runs[::2], runs[1::2], strict=True):
        usual, *own = np.column_stack([on_logs, on_votes]).tolist()
        found.usual[str(source.name)] = usual
        found.weights[str(source.name)] = dict(zip(source.voters, own, strict=True))
    return found


def _precision(sizes: Array, tie: float) -> Matrix:
    usual = np.repeat(1 + np.cumsum(sizes) - sizes, sizes)
    every = sparse.eye_array(1 + sizes.sum(), format="csr")
    gaps, free = every[1:] - every[usual], every[np.append(0, np.unique(usual))]
    return tie * gaps.T @ gaps + _USUAL_PRECISION * free.T @ free


def _best_tie(design: Matrix, labels: Array, mean: Array, sizes: Array) -> float:
    """Voters are taken to be alike, unless labels that were held out clearly favour telling them apart."""
    n_classes = design.shape[0] // len(labels)
    fold = np.arange(len(labels)) % LABEL_FOLDS
    losses = np.zeros((len(_VOTER_TIES), len(labels)))
    for (i, tie), held in product(enumerate(_VOTER_TIES), range(LABEL_FOLDS)):
        seen = fold != held
        x, bias = logistic_fit(
            design[np.repeat(seen, n_classes)], labels[seen], mean, _precision(sizes, tie), _BIAS_PRECISION
        )
        logp = log_softmax((design @ x).reshape(-1, n_classes) + bias, axis=1)
        losses[i, ~seen] = -logp[np.arange(len(labels)), labels][~seen]
    return _VOTER_TIES[int(np.argmin([sum(excess(one, losses[0])) for one in losses]))]


def _answers(
    evidence: Evidence, sources: list[Fallible], channels: Channels, scores: Array, rows: Array
) -> Iterator[Matrix]:
    """For each source, what its voters' log-likelihoods and plain votes add to each of these rows' classes.

    A row is read with channels that were learnt without it.
    """
    learnt, n_classes = RowSources(evidence), len(evidence.classes)
    belief = learnt.posterior(channels, scores[:, learnt.rows])
    folds = np.array_split(np.arange(len(rows)), LABEL_FOLDS)
    unseen = [
        learnt.updated(channels, learnt.statistics(channels, belief * ~np.isin(learnt.rows, rows[fold])[:, None]))
        for fold in folds
    ]
    for source in sources:
        on_logs: list[Matrix] = []
        on_votes: list[Matrix] = []
        for fold, own in zip(folds, unseen, strict=True):
            part = source.take(rows[fold], evidence.n_rows)
            opinions = part.opinions(own.get(str(source.name)))
            cast = (part.membership(len(fold)).T @ weighted_ballots(part, opinions, source)).tocoo()
            cells = (
                (cast.row[:, None] * n_classes + np.arange(n_classes)).ravel(),
                np.repeat(1 + opinions.voter[cast.col], n_classes),
            )
            for parts, table in ((on_logs, opinions.logs), (on_votes, opinions.votes)):
                values = (table - table.mean(axis=1, keepdims=True))[cast.col] * cast.data[:, None]
                parts.append(sparse.csr_array((values.ravel(), cells), (len(fold) * n_classes, len(source.voters) + 1)))
        yield from (sparse.vstack(on_logs), sparse.vstack(on_votes))


def weighted_ballots(part: Source, opinions: Opinions, whole: Source) -> Matrix:
    return sparse.diags_array(part.weights / max(whole.weights.max(initial=0), 1)) @ opinions.ballots
