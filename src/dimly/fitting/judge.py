"""Exact labels as the judge: they weigh models and voters that have not seen them, and calibrate the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from scipy import optimize, sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix, log_softmax
from dimly.fitting import policy
from dimly.fitting.heldout import HeldOut, excess
from dimly.objective.compiled import Objective
from dimly.objective.inference import posterior
from dimly.objective.row_sources import RowSources
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Channels, Opinions, Source


@stored("judgement")
@dataclass(frozen=True)
class Judgement:
    """How a row's scores and its voters' answers add up to its posterior.

    `weights` has, by source and voter, a weight on the log-likelihood and one on the plain vote. `usual` has those
    for a source's other voters.
    """

    scale: float = 1.0
    bias: Array | None = None
    weights: dict[str, dict[Any, list[float]]] = field(default_factory=dict)
    usual: dict[str, list[float]] = field(default_factory=dict)

    def of_voters(self, source: Source) -> Array:
        own = self.weights.get(str(source.name), {})
        usual = self.usual.get(str(source.name), [1.0, 0.0])
        return np.array([own.get(voter, usual) for voter in source.voters]).reshape(-1, 2)


def can_calibrate(known: Array) -> bool:
    return bool(np.count_nonzero(known >= 0) >= policy.LEAST_CALIBRATION_ROWS and len(np.unique(known[known >= 0])) > 1)


def calibration_rows(known: Array) -> Array:
    rows = np.flatnonzero(known >= 0)
    return rows[:: 1 + len(rows) // policy.MOST_CALIBRATION_ROWS]


def _fitted(
    design: Matrix, labels: Array, mean: Array, precision: Matrix, bias_precision: float
) -> tuple[Array, Array]:
    """Non-negative weights and a bias for each class, under Gaussian priors.

    `design` has a line for each row and class.
    """
    n_classes = design.shape[0] // len(labels)
    truth = np.eye(n_classes)[labels]

    def penalised(x: Array) -> tuple[float, Array]:
        weights, bias = x[:-n_classes], x[-n_classes:]
        logp = log_softmax((design @ weights).reshape(truth.shape) + bias, axis=1)
        slope = np.exp(logp) - truth
        pull = np.append(precision @ (weights - mean), bias_precision * bias)
        value = (x - np.append(mean, 0 * bias)) @ pull / 2 - (logp * truth).sum()
        return value, np.append(design.T @ slope.ravel(), slope.sum(axis=0)) + pull

    bounds = [(0, None)] * len(mean) + [(None, None)] * n_classes
    x = optimize.minimize(penalised, np.append(mean, np.zeros(n_classes)), jac=True, bounds=bounds, method="L-BFGS-B").x
    return x[:-n_classes], x[-n_classes:]


def stacked(scores: Sequence[Array], evidence: Evidence, rows: Array) -> tuple[Array, Array]:
    """A weight for each model's held-out scores, and a bias, from these rows' labels. The first model is presumed."""
    design = np.column_stack([part[:, rows].T.ravel() for part in scores])
    mean = np.eye(len(scores))[0]
    precision = policy.MODEL_PRECISION * np.eye(len(scores))
    return _fitted(
        design, evidence.exact_labels()[rows], mean, precision, _bias_precision(evidence, policy.MODEL_BIAS_PRECISION)
    )


def stacked_without_peeking(held_out: HeldOut, rivals: Sequence[list[Array]]) -> list[Array]:
    """Each fold's scores, under the weights and the bias that the other folds' labels choose."""
    pooled = [held_out.pooled(one) for one in rivals]
    rows = calibration_rows(held_out.evidence.exact_labels())
    result = []
    for fold, parts in enumerate(zip(*rivals, strict=True)):
        others = np.setdiff1d(rows, held_out.own_rows(fold))
        weights, bias = (
            stacked(pooled, held_out.evidence, others) if len(others) else (np.eye(len(parts))[0], np.zeros(1))
        )
        result.append(np.tensordot(weights, parts, axes=1) + bias[:, None])
    return result


def _bias_precision(evidence: Evidence, usual: float) -> float:
    return usual if evidence.labels_show_shares else policy.PICKED_BIAS_PRECISION


def judged(evidence: Evidence, channels: Channels, scores: Array, known: Array) -> Judgement:
    """The weights under which the voters and the held-out `scores` best predict the `known` labels."""
    sources = [one for one in evidence.sources if one.opinions(channels.get(str(one.name))) is not None]
    rows = calibration_rows(known := np.where(evidence.covered(sources), known, -1))
    if not can_calibrate(known):
        return Judgement()
    design = sparse.hstack(
        [scores[:, rows].T.reshape(-1, 1), *_answers(evidence, sources, channels, scores, rows)], "csr"
    )
    # Each source has two runs of weights. A run's first is the usual one, to which its voters' are tied.
    sizes = np.repeat([len(source.voters) + 1 for source in sources], 2)
    mean = np.append(1.0, np.repeat([1.0, 0.0] * len(sources), sizes))
    tie = _best_tie(design, known[rows], mean, sizes) if len(rows) >= policy.LEAST_TIE_LABELS else policy.VOTER_TIES[0]
    x, bias = _fitted(
        design, known[rows], mean, _precision(sizes, tie), _bias_precision(evidence, policy.VOTE_BIAS_PRECISION)
    )
    runs, found = np.split(x[1:], np.cumsum(sizes)[:-1]), Judgement(float(x[0]), bias)
    for source, on_logs, on_votes in zip(sources, runs[::2], runs[1::2], strict=True):
        usual, *own = np.column_stack([on_logs, on_votes]).tolist()
        found.usual[str(source.name)] = usual
        found.weights[str(source.name)] = dict(zip(source.voters, own, strict=True))
    return found


def _precision(sizes: Array, tie: float) -> Matrix:
    usual = np.repeat(1 + np.cumsum(sizes) - sizes, sizes)
    every = sparse.eye_array(1 + sizes.sum(), format="csr")
    gaps, free = every[1:] - every[usual], every[np.append(0, np.unique(usual))]
    return tie * gaps.T @ gaps + policy.USUAL_PRECISION * free.T @ free


def _best_tie(design: Matrix, labels: Array, mean: Array, sizes: Array) -> float:
    """Voters are taken to be alike, unless labels that were held out clearly favour telling them apart."""
    n_classes = design.shape[0] // len(labels)
    fold = np.arange(len(labels)) % policy.LABEL_FOLDS
    losses = np.zeros((len(policy.VOTER_TIES), len(labels)))
    for (i, tie), held in product(enumerate(policy.VOTER_TIES), range(policy.LABEL_FOLDS)):
        seen = fold != held
        x, bias = _fitted(
            design[np.repeat(seen, n_classes)], labels[seen], mean, _precision(sizes, tie), policy.VOTE_BIAS_PRECISION
        )
        logp = log_softmax((design @ x).reshape(-1, n_classes) + bias, axis=1)
        losses[i, ~seen] = -logp[np.arange(len(labels)), labels][~seen]
    return policy.VOTER_TIES[int(np.argmin([sum(excess(one, losses[0])) for one in losses]))]


def _answers(
    evidence: Evidence, sources: list[Source], channels: Channels, scores: Array, rows: Array
) -> Iterator[Matrix]:
    """For each source, what its voters' log-likelihoods and plain votes add to each of these rows' classes.

    A row is read with channels that were learnt without it.
    """
    learnt, n_classes = RowSources(evidence), len(evidence.classes)
    belief = learnt.posterior(channels, scores[:, learnt.rows])
    folds = np.array_split(np.arange(len(rows)), policy.LABEL_FOLDS)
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
            assert opinions is not None
            cast = (part.membership(len(fold)).T @ _tempered(part, opinions, source)).tocoo()
            cells = (
                (cast.row[:, None] * n_classes + np.arange(n_classes)).ravel(),
                np.repeat(1 + opinions.voter[cast.col], n_classes),
            )
            for parts, table in ((on_logs, opinions.logs), (on_votes, opinions.votes)):
                values = (table - table.mean(axis=1, keepdims=True))[cast.col] * cast.data[:, None]
                parts.append(sparse.csr_array((values.ravel(), cells), (len(fold) * n_classes, len(source.voters) + 1)))
        yield from (sparse.vstack(on_logs), sparse.vstack(on_votes))


def _tempered(part: Source, opinions: Opinions, whole: Source) -> Matrix:
    return sparse.diags_array(part.weights / max(whole.weights.max(initial=0), 1)) @ opinions.ballots


def posterior_given(
    evidence: Evidence, channels: Channels, scores: Array, judgement: Judgement, objective: Objective | None = None
) -> Array:
    """Class probabilities by class and row, from the scores and all the evidence, of which `objective` is compiled."""
    weighed = [one for one in evidence.sources if one.gives_pseudo_labels or one.name in judgement.usual]
    if weighed:
        scores, answered = scores.astype(float), evidence.covered(weighed)
        if judgement.bias is not None:
            scores[:, answered] = judgement.scale * scores[:, answered] + judgement.bias[:, None]
    for source in weighed:
        opinions = source.opinions(channels.get(str(source.name)))
        assert opinions is not None
        weights = judgement.of_voters(source)[opinions.voter]
        by_ballot = weights[:, :1] * opinions.logs + weights[:, 1:] * opinions.votes
        scores[:, source.rows] += (_tempered(source, opinions, source) @ by_ballot).T
    if weighed or objective is None:
        objective = Objective(
            evidence.with_sources(one for one in evidence.observed if one not in weighed), channels=channels
        )
    return posterior(objective.with_channels(channels), scores)
