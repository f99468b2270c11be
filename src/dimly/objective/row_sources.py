"""All that is said of single rows, and the E step for its channels."""

import numpy as np

from dimly.arrays import NEVER, Array, normalise_logs
from dimly.objective.channels import (
    Channels,
    Statistics,
    agreement_channels,
    confusion_counts,
    is_learnt,
    is_row_source,
    log_likelihoods,
    tally,
    updated_channels,
)
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import ClassSets, Positives, Votes


class RowSources:
    """All that is said of single rows, multiplied into one likelihood for each row.

    A row weighs as much as its heaviest statement, and a lighter one is tempered in proportion.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.n_classes = len(evidence.classes)
        self.sources = [
            source if source.weights.all() else source.select(np.flatnonzero(source.weights))
            for source in evidence.sources
            if is_row_source(source)
        ]
        heaviest = np.zeros(evidence.n_rows)
        for source in self.sources:
            heaviest[source.rows] = np.maximum(heaviest[source.rows], source.weights)
        self.rows = np.flatnonzero(heaviest)
        self.weights = heaviest[self.rows]
        position = np.cumsum(heaviest > 0) - 1
        self.places = [position[source.rows] for source in self.sources]
        self.has_learnt_channels = any(is_learnt(source) and len(source) for source in self.sources)

    def log_evidence(self, channels: Channels) -> tuple[Array, Array]:
        """Log-likelihoods by class and row, and whether each row's statements contradict each other."""
        exact = all(isinstance(source, ClassSets) for source in self.sources)
        total = np.zeros((self.n_classes, len(self.rows)), dtype=np.float32 if exact else float)
        breaches = np.zeros(total.shape, dtype=np.int16)
        for source, place in zip(self.sources, self.places, strict=True):
            logs = log_likelihoods(source, channels).T
            where = slice(None) if len(place) == len(self.rows) and np.all(np.diff(place) == 1) else place
            if not (isinstance(source, Votes) and source.noise is None):
                impossible = logs < NEVER / 2
                breaches[:, where] += impossible
                logs = np.where(impossible, 0, logs)
            if source.weight is not None or np.any(self.weights != 1):
                logs = logs * (source.weights / self.weights[place])
            total[:, where] += logs
        fewest = breaches.min(axis=0, initial=len(self.sources))
        allowed = breaches == fewest
        floor = np.where(allowed, total, -np.inf).max(axis=0) + NEVER
        return np.where(allowed, total, floor.astype(total.dtype)), fewest > 0

    def posterior(self, channels: Channels, logp: Array) -> Array:
        """Class probabilities by row, from log-probabilities by class and row."""
        return normalise_logs(logp + self.log_evidence(channels)[0])[0].T

    def statistics(self, channels: Channels | None, posterior: Array) -> Statistics:
        statistics: Statistics = {}
        for source, place in zip(self.sources, self.places, strict=True):
            name = str(source.name)
            if isinstance(source, Votes) and is_learnt(source):
                tables = None if channels is None else channels[name]
                statistics[name] = confusion_counts(source, posterior[place] * source.weights[:, None], tables)
            elif isinstance(source, Positives) and is_learnt(source):
                positive = 1 if channels is None else posterior[place, source.classes.index(source.positive)]
                statistics[name] = np.array([source.weights @ source.flagged, np.sum(source.weights * positive)])
        return statistics

    def first_statistics(self) -> Statistics:
        """From the majority vote, softened so that a lone source is not taken for perfect."""
        if not any(map(is_learnt, self.sources)):
            return {}
        votes = np.full((len(self.rows), self.n_classes), 0.5 / self.n_classes)
        for source, place in zip(self.sources, self.places, strict=True):
            if isinstance(source, Votes):
                votes[place] += tally(source)
        for source, place in zip(self.sources, self.places, strict=True):
            if isinstance(source, ClassSets):
                votes[place] *= source.masks[source.answer] + 1e-9
        return self.statistics(None, votes / votes.sum(axis=1, keepdims=True))

    def expect(self, channels: Channels, logp: Array) -> tuple[Statistics, Array]:
        """The E step: statistics, and each class's expected weight."""
        posterior = self.posterior(channels, logp)
        return self.statistics(channels, posterior), self.weights @ posterior

    def updated(self, channels: Channels, posterior: Array) -> Channels:
        return updated_channels(channels, self.statistics(channels, posterior))

    @property
    def n_voters(self) -> int:
        return sum(len(source.annotators) if isinstance(source, Votes) else 1 for source in self.sources)

    def featureless_channels(self) -> Channels:
        return agreement_channels(self.first_statistics(), self.expect, self.n_classes, self.n_voters)
