"""All that is said of single rows, and EM for the channels that turn a true class into a report."""

from functools import cached_property
from typing import Any

import numpy as np

from dimly.arrays import NEVER, TINY, Array, normalise_logs
from dimly.objective.majority import Majority
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import LearntChannel, RowLikelihood
from dimly.supervision.source import Channels, Statistics
from dimly.supervision.voted import PRIOR_VOTES, Voted

# EM without features stops after this many steps, or once no probability moves this much.
_MAX_STEPS, _SETTLED = 100, 1e-3
# The prior that the majority is right weighs as much as this many votes. Fewer would rank the voters by chance.
_MAJORITY_PRIOR = 200
# Past so many rows times classes, single precision is several times as fast, and its errors average out.
_DOUBLE_CELLS = 200_000


class RowSources:
    """All that is said of single rows, multiplied into one likelihood for each row.

    A row weighs as much as its heaviest statement, and a lighter one is tempered in proportion.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.n_classes = len(evidence.classes)
        self.sources = [
            source if source.weights.all() else source.select(np.flatnonzero(source.weights))
            for source in evidence.of(RowLikelihood)
        ]
        heaviest = np.zeros(evidence.n_rows)
        for source in self.sources:
            heaviest[source.rows] = np.maximum(heaviest[source.rows], source.weights)
        self.rows = np.flatnonzero(heaviest)
        self.weights = heaviest[self.rows]
        self.is_large = len(self.rows) * self.n_classes > _DOUBLE_CELLS
        position = np.cumsum(heaviest > 0) - 1
        self._placed = [(source, _as_slice(position[source.rows])) for source in self.sources]
        self._learnt = {
            str(source.name): (source, place) for source, place in self._placed if isinstance(source, LearntChannel)
        }
        self.has_learnt_channels = any(len(source) for source, _ in self._learnt.values())
        self._leans_on_majority = any(source.has_free_tables for source, _ in self._learnt.values())

    def log_evidence(self, channels: Channels) -> tuple[Array, Array]:
        """Log-likelihoods by class and row, and whether each row's statements contradict each other."""
        total = np.zeros((self.n_classes, len(self.rows)), dtype=np.float32)
        breaches = np.zeros(total.shape, dtype=np.int16)
        for source, place in self._placed:
            logs = source.log_likelihoods(channels.get(str(source.name))).T
            total = total if self.is_large else total.astype(np.result_type(total, logs), copy=False)
            if source.can_contradict:
                impossible = logs < NEVER / 2
                breaches[:, place] += impossible
                logs = np.where(impossible, 0, logs)
            if source.weight is not None or np.any(self.weights != 1):
                logs = logs * (source.weights / self.weights[place])
            total[:, place] += logs.astype(total.dtype, copy=False)
        fewest, rows = breaches.min(axis=0, initial=len(self.sources)), _as_slice(np.flatnonzero(breaches.any(axis=0)))
        allowed = breaches[:, rows] == fewest[rows]
        floor = np.where(allowed, total[:, rows], -np.inf).max(axis=0) + NEVER
        total[:, rows] = np.where(allowed, total[:, rows], floor.astype(total.dtype))
        return total, fewest > 0

    def rounded(self, scores: Array) -> Array:
        """In single precision, where the rows are many."""
        return scores.astype(np.float32 if self.is_large else float, copy=False)

    def posterior(self, channels: Channels, scores: Array) -> Array:
        """Class probabilities by row, from scores by class and row."""
        return normalise_logs(self.rounded(scores) + self.log_evidence(channels)[0])[0].T

    def statistics(self, channels: Channels, posterior: Array) -> Statistics:
        return {name: one.statistics(channels.get(name), posterior[at]) for name, (one, at) in self._learnt.items()}

    @cached_property
    def _majority(self) -> Majority:
        tally = self.rounded(np.zeros((len(self.rows), self.n_classes), dtype=np.float32))
        return Majority.of(self._placed, tally, is_soft=not self._leans_on_majority)

    @cached_property
    def majority_statistics(self) -> Statistics:
        """The statistics if the majority vote were right. EM starts from them."""
        return self.statistics({}, self._majority.labels) if self._learnt else {}

    @cached_property
    def vote_counts(self) -> Array:
        """The number of votes, and of those that share their row with another. Both are 0 where no prior is needed."""
        n_votes = self._majority.n_votes if self._leans_on_majority else np.zeros(0)
        return np.array([n_votes.sum(), n_votes[n_votes > 1.5].sum()])

    def expect(self, channels: Channels, logp: Array) -> tuple[Statistics, Array]:
        """The E step: return the statistics, and each class's expected weight."""
        posterior = self.posterior(channels, logp)
        if self.vote_counts[1]:
            posterior = self._majority.with_no_class_lost(posterior)
        return self.statistics(channels, posterior), self.weights @ posterior

    def updated(self, channels: Channels, statistics: Statistics) -> Channels:
        """The M step, under a prior that the majority is right.

        Where votes stand alone, each further voter adds to that prior. EM would otherwise explain the chance
        differences between voters' answers as habits, until no vote said anything of its row.
        """
        n_votes, n_seconded = self.vote_counts
        seconded, updated = n_seconded / max(n_votes, 1), {}
        for name, (source, _) in self._learnt.items():
            counts = statistics[name]
            if source.has_free_tables:
                priors = np.array([_MAJORITY_PRIOR, PRIOR_VOTES * (len(counts) - 1)])
                weight = float(priors / (priors + max(n_votes, 1)) @ [seconded, 1 - seconded])
                counts = counts + weight * (self.majority_statistics[name] - counts)
            updated[name] = source.updated(channels.get(name), counts)
        return channels | updated

    def improved(self, channels: Channels, logp: Any, steps: int, tolerance: float = 0.0) -> Channels:
        """EM steps with the rows' log-probabilities held still."""
        for _ in range(steps):
            channels, before = self.updated(channels, self.expect(channels, logp)[0]), channels
            if largest_change(channels, before) < tolerance:
                break
        return channels

    def has_second_opinions(self) -> bool:
        """Without any, EM has only its prior to go by."""
        voted = (source for source in self.sources if isinstance(source, Voted))
        return len(self.sources) > 1 or any(source.ballots.sum(axis=1).max(initial=0) > 1 for source in voted)

    def milder(self, channels: Channels, share: float) -> Channels:
        """Return the channels with this share of their errors."""
        return channels | {
            name: source.with_less_noise(channels[name], share) for name, (source, _) in self._learnt.items()
        }

    def featureless_channels(self) -> Channels:
        """The channels that the sources' agreement alone suggests (Dawid and Skene's estimate)."""
        channels, totals = self.updated({}, self.majority_statistics), np.zeros(self.n_classes)
        for _ in range(_MAX_STEPS if channels and self.has_second_opinions() else 0):
            statistics, totals = self.expect(channels, np.log(totals + 1)[:, None])
            channels, before = self.updated(channels, statistics), channels
            if largest_change(channels, before) < _SETTLED:
                break
        return channels


def largest_change(channels: Channels, before: Channels) -> float:
    return max((float(np.abs(channels[name] - before[name]).max(initial=0)) for name in channels), default=0.0)


def error_rate(channels: Channels, votes: Statistics | None = None) -> float:
    """That of the voters' tables, in the source that errs most; or 1 where there is no such table.

    With the statistics of the `votes`, each class counts as often as it is given.
    """
    rates = [
        1 - np.average(np.einsum("akk->ak", one), weights=None if votes is None else votes[name].sum(axis=1) + TINY)
        for name, one in channels.items()
        if one.ndim == 3
    ]
    return float(max(rates, default=1.0))


def _as_slice(places: Array) -> Array | slice:
    """Consecutive places need no copy."""
    return slice(places[0], places[-1] + 1) if len(places) and np.all(np.diff(places) == 1) else places
