"""Combine the evidence on single rows into one likelihood, and learn the sources' noise models by EM."""

from functools import cached_property
from typing import Any

import numpy as np

from dimly.arrays import LOG_ZERO, TINY, Array, softmax_and_logsumexp
from dimly.objective.majority import Majority
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import LearntChannel, RowLikelihood
from dimly.supervision.source import Channels, Statistics
from dimly.supervision.voted import PRIOR_VOTES, Voted

# EM without features stops after this many steps, or once no probability changes by this much.
_MAX_STEPS, _TOLERANCE = 100, 1e-3
# The strength, in votes, of the prior that the majority is right. A weaker prior would rank the voters by noise.
_MAJORITY_PRIOR = 200
# Above this many rows times classes, use float32: it is several times as fast, and its errors average out.
_DOUBLE_CELLS = 200_000


class RowSources:
    """The sources about single rows, whose likelihoods multiply into one likelihood for each row.

    `rows` are the rows that have such evidence, and the methods' arrays cover only those rows. A row's weight is that
    of its heaviest statement, and the log-likelihood of a lighter statement is scaled down in proportion.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.n_classes = len(evidence.classes)
        self.sources = [
            source if source.weights.all() else source.select(np.flatnonzero(source.weights))
            for source in evidence.of(RowLikelihood)
        ]
        max_weight = np.zeros(evidence.n_rows)
        for source in self.sources:
            max_weight[source.rows] = np.maximum(max_weight[source.rows], source.weights)
        self.rows = np.flatnonzero(max_weight)
        self.weights = max_weight[self.rows]
        self.is_large = len(self.rows) * self.n_classes > _DOUBLE_CELLS
        position = np.cumsum(max_weight > 0) - 1
        self._sources_and_positions = [(source, _as_slice(position[source.rows])) for source in self.sources]
        self._learnt = {
            str(source.name): (source, place)
            for source, place in self._sources_and_positions
            if isinstance(source, LearntChannel)
        }
        self.has_learnt_channels = any(len(source) for source, _ in self._learnt.values())
        self._uses_majority_prior = any(source.has_free_tables for source, _ in self._learnt.values())

    def log_evidence(self, channels: Channels) -> tuple[Array, Array]:
        """Return the log-likelihoods, of shape (n_classes, len(rows)), and a mask of the contradictory rows.

        Where a row's statements rule out every class, the classes that violate the fewest statements remain possible.
        """
        total = np.zeros((self.n_classes, len(self.rows)), dtype=np.float32)
        violations = np.zeros(total.shape, dtype=np.int16)
        for source, place in self._sources_and_positions:
            logs = source.log_likelihoods(channels.get(str(source.name))).T
            total = total if self.is_large else total.astype(np.result_type(total, logs), copy=False)
            if source.can_contradict:
                impossible = logs < LOG_ZERO / 2
                violations[:, place] += impossible
                logs = np.where(impossible, 0, logs)
            if source.weight is not None or np.any(self.weights != 1):
                logs = logs * (source.weights / self.weights[place])
            total[:, place] += logs.astype(total.dtype, copy=False)
        fewest, rows = (
            violations.min(axis=0, initial=len(self.sources)),
            _as_slice(np.flatnonzero(violations.any(axis=0))),
        )
        allowed = violations[:, rows] == fewest[rows]
        floor = np.where(allowed, total[:, rows], -np.inf).max(axis=0) + LOG_ZERO
        total[:, rows] = np.where(allowed, total[:, rows], floor.astype(total.dtype))
        return total, fewest > 0

    def to_working_dtype(self, scores: Array) -> Array:
        """Cast the scores to float32 if there are many rows, and otherwise to float64."""
        return scores.astype(np.float32 if self.is_large else float, copy=False)

    def posterior(self, channels: Channels, scores: Array) -> Array:
        """Return the posterior, of shape (len(rows), n_classes), for scores of shape (n_classes, len(rows))."""
        return softmax_and_logsumexp(self.to_working_dtype(scores) + self.log_evidence(channels)[0])[0].T

    def statistics(self, channels: Channels, posterior: Array) -> Statistics:
        """Return EM's sufficient statistics, such as expected confusion counts, for each learnt noise model."""
        return {
            name: source.sufficient_statistics(channels.get(name), posterior[place])
            for name, (source, place) in self._learnt.items()
        }

    @cached_property
    def _majority(self) -> Majority:
        """The rows' majority vote."""
        tally = self.to_working_dtype(np.zeros((len(self.rows), self.n_classes), dtype=np.float32))
        return Majority.of(self._sources_and_positions, tally, is_soft=not self._uses_majority_prior)

    @cached_property
    def majority_statistics(self) -> Statistics:
        """The sufficient statistics if the majority vote were the truth. EM starts from them."""
        return self.statistics({}, self._majority.labels) if self._learnt else {}

    @cached_property
    def vote_counts(self) -> Array:
        """The number of all votes, and of votes on rows with several. Both are 0 if EM needs no majority prior."""
        n_votes = self._majority.n_votes if self._uses_majority_prior else np.zeros(0)
        return np.array([n_votes.sum(), n_votes[n_votes > 1.5].sum()])

    def e_step(self, channels: Channels, logp: Array) -> tuple[Statistics, Array]:
        """Run the E step, and return the sufficient statistics and each class's expected total weight."""
        posterior = self.posterior(channels, logp)
        if self.vote_counts[1]:
            posterior = self._majority.boost_vanishing_classes(posterior)
        return self.statistics(channels, posterior), self.weights @ posterior

    def m_step(self, channels: Channels, statistics: Statistics) -> Channels:
        """Run the M step, and return the new noise models.

        The statistics are shrunk toward those of the majority vote, as a prior. Where rows have only one vote, that
        prior grows with the number of voters. EM would otherwise explain chance differences between voters' answers as
        their biases, until no vote said anything about its row.
        """
        n_votes, n_overlapping = self.vote_counts
        overlap_share, updated = n_overlapping / max(n_votes, 1), {}
        for name, (source, _) in self._learnt.items():
            counts = statistics[name]
            if source.has_free_tables:
                priors = np.array([_MAJORITY_PRIOR, PRIOR_VOTES * (len(counts) - 1)])
                weight = float(priors / (priors + max(n_votes, 1)) @ [overlap_share, 1 - overlap_share])
                counts = counts + weight * (self.majority_statistics[name] - counts)
            updated[name] = source.estimate_channel(channels.get(name), counts)
        return channels | updated

    def run_em(self, channels: Channels, logp: Any, steps: int, tolerance: float = 0.0) -> Channels:
        """Return the noise models after up to `steps` EM steps, with the rows' log-probabilities `logp` held fixed."""
        for _ in range(steps):
            channels, before = self.m_step(channels, self.e_step(channels, logp)[0]), channels
            if largest_change(channels, before) < tolerance:
                break
        return channels

    def has_second_opinions(self) -> bool:
        """Return whether there are several sources, or several votes on some row.

        If not, EM has no agreement to learn from, only its prior.
        """
        voted = (source for source in self.sources if isinstance(source, Voted))
        return len(self.sources) > 1 or any(source.ballots.sum(axis=1).max(initial=0) > 1 for source in voted)

    def with_scaled_noise(self, channels: Channels, share: float) -> Channels:
        """Return the noise models with their error probabilities multiplied by `share`."""
        return channels | {
            name: source.with_less_noise(channels[name], share) for name, (source, _) in self._learnt.items()
        }

    def channels_from_agreement(self) -> Channels:
        """Estimate the noise models from the sources' agreement alone, without features (Dawid and Skene's EM)."""
        channels, totals = self.m_step({}, self.majority_statistics), np.zeros(self.n_classes)
        for _ in range(_MAX_STEPS if channels and self.has_second_opinions() else 0):
            statistics, totals = self.e_step(channels, np.log(totals + 1)[:, None])
            channels, before = self.m_step(channels, statistics), channels
            if largest_change(channels, before) < _TOLERANCE:
                break
        return channels


def largest_change(channels: Channels, before: Channels) -> float:
    """Return the largest absolute difference between the parameters of two sets of noise models."""
    return max((float(np.abs(channels[name] - before[name]).max(initial=0)) for name in channels), default=0.0)


def error_rate(channels: Channels, votes: Statistics | None = None) -> float:
    """Return the mean error rate in the confusion matrices of the noisiest source, or 1 if there are none.

    Classes count equally, unless `votes` has the confusion counts. Then each class counts as often as it is given.
    """
    rates = [
        1
        - np.average(np.einsum("akk->ak", matrices), weights=None if votes is None else votes[name].sum(axis=1) + TINY)
        for name, matrices in channels.items()
        if matrices.ndim == 3
    ]
    return float(max(rates, default=1.0))


def _as_slice(places: Array) -> Array | slice:
    """Return consecutive indices as a slice, so that indexing makes no copy, and any others unchanged."""
    return slice(places[0], places[-1] + 1) if len(places) and np.all(np.diff(places) == 1) else places
