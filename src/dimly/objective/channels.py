"""Channels: how a row's true class turns into what a source reports. Unknown ones are learnt by EM."""

import numpy as np

from dimly.arrays import NEVER, Array, normalise_logs, safe_log
from dimly.supervision.evidence import Evidence
from dimly.supervision.kinds import ClassSets, Positives, Votes
from dimly.supervision.source import Source

# By source: true-by-given tables for each annotator, or for positives the chance of being flagged.
Channels = dict[str, Array]

ASSUMED_ACCURACY = 0.8
# Priors, as numbers of votes: pooled toward the assumed accuracy, each annotator toward the pool,
# and each row of an annotator's table toward their own accuracy.
_POOL_PRIOR, _ANNOTATOR_PRIOR, _TABLE_PRIOR = 10.0, 2.0, 2.0


def is_row_source(source: Source) -> bool:
    return isinstance(source, ClassSets | Votes | Positives)


def is_learnt(source: Source) -> bool:
    return (isinstance(source, Votes) and source.noise is None) or (
        isinstance(source, Positives) and source.rate is None
    )


def symmetric_tables(accuracy: Array, n_classes: int) -> Array:
    """Tables whose errors are spread evenly over the wrong classes."""
    accuracy, right = accuracy[:, None, None], np.eye(n_classes)
    return np.asarray(accuracy * right + (1 - accuracy) / (n_classes - 1) * (1 - right))


def channel_of(source: Source, channels: Channels) -> Array:
    if isinstance(source, Votes) and isinstance(source.noise, np.ndarray):
        return source.noise[None]
    if isinstance(source, Votes) and source.noise is not None:
        return symmetric_tables(np.array([1 - source.noise]), len(source.classes))
    if isinstance(source, Positives) and source.rate is not None:
        return np.array([source.rate])
    return channels[str(source.name)]


def ballot_likelihoods(source: Votes, tables: Array) -> Array:
    """The probability of each ballot under each true class. A set is the event that the answer lies in it."""
    ballot, given = np.nonzero(source.ballot_mask)
    likelihoods = np.zeros(source.ballot_mask.shape)
    np.add.at(likelihoods, ballot, tables[source.ballot_annotator[ballot], :, given])
    return likelihoods


def log_likelihoods(source: Source, channels: Channels) -> Array:
    """The log-likelihood of each of a row source's statements under each class."""
    if isinstance(source, ClassSets):
        return np.asarray(safe_log(source.masks).astype(np.float32)[source.answer])
    if isinstance(source, Votes):
        return np.asarray(source.ballots @ safe_log(ballot_likelihoods(source, channel_of(source, channels))))
    assert isinstance(source, Positives)
    flagging = channel_of(source, channels)[0] * np.array([label == source.positive for label in source.classes])
    return safe_log(np.where(source.flagged[:, None], flagging, 1 - flagging))


def confusion_counts(source: Votes, posterior: Array, tables: Array | None) -> Array:
    """Expected votes by annotator, true class and given class. A set is shared as `tables` expect."""
    mass = source.ballots.T @ posterior
    ballot, given = np.nonzero(source.ballot_mask)
    annotator = source.ballot_annotator[ballot]
    share = 1 / source.ballot_mask.sum(axis=1)[ballot, None]
    if tables is not None:
        share = tables[annotator, :, given] / np.maximum(ballot_likelihoods(source, tables)[ballot], 1e-300)
    counts = np.zeros((len(source.annotators), len(source.classes), len(source.classes)))
    np.add.at(counts.transpose(0, 2, 1), (annotator, given), mass[ballot] * share)
    return counts


def _shrunk_accuracies(counts: Array) -> Array:
    right, cast = np.einsum("akk->a", counts), counts.sum(axis=(1, 2))
    pooled = (right.sum() + _POOL_PRIOR * ASSUMED_ACCURACY) / (cast.sum() + _POOL_PRIOR)
    return np.asarray((right + _ANNOTATOR_PRIOR * pooled) / (cast + _ANNOTATOR_PRIOR))


def _updated_tables(source: Votes, posterior: Array, tables: Array) -> Array:
    counts = confusion_counts(source, posterior * source.weights[:, None], tables)
    n_classes = len(source.classes)
    prior = symmetric_tables(_shrunk_accuracies(counts), n_classes)
    # Annotators tend to confuse the same classes, so each one's prior leans toward the crowd's errors.
    even = 2 * n_classes * prior.mean(axis=0)
    prior *= np.sqrt((counts.sum(axis=0) + even) / ((counts.sum(axis=2, keepdims=True) * prior).sum(axis=0) + even))
    counts += _TABLE_PRIOR * prior / prior.sum(axis=2, keepdims=True)
    # A rule that only ever gives one answer would learn that every class gives it, and so say nothing.
    used = np.bincount(source.ballots.indices, minlength=len(source.ballot_annotator)) > 0
    one_sided = np.bincount(source.ballot_annotator[used], minlength=len(tables)) == 1
    return np.where(one_sided[:, None, None], tables, counts / counts.sum(axis=2, keepdims=True))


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

    def first_channels(self) -> Channels:
        """Channels from the majority vote, softened so that a lone source is not taken for perfect."""
        channels: Channels = {}
        if not any(is_learnt(source) for source in self.sources):
            return channels
        tally = np.full((len(self.rows), self.n_classes), 0.5 / self.n_classes)
        for source, place in zip(self.sources, self.places, strict=True):
            if isinstance(source, Votes):
                tally[place] += source.ballots @ (
                    source.ballot_mask / source.ballot_mask.sum(axis=1, keepdims=True).clip(1)
                )
        for source, place in zip(self.sources, self.places, strict=True):
            if isinstance(source, ClassSets):
                tally[place] *= source.masks[source.answer] + 1e-9
        tally /= tally.sum(axis=1, keepdims=True)
        for source, place in zip(self.sources, self.places, strict=True):
            if isinstance(source, Votes) and is_learnt(source):
                accuracy = _shrunk_accuracies(confusion_counts(source, tally[place], None))
                channels[str(source.name)] = symmetric_tables(np.maximum(accuracy, 1 / self.n_classes), self.n_classes)
            elif isinstance(source, Positives) and is_learnt(source):
                channels[str(source.name)] = np.array([(1 + source.flagged.sum() / max(len(source), 1)) / 2])
        return channels

    def posterior(self, channels: Channels, logp: Array) -> Array:
        """Class probabilities by row, from log-probabilities by class and row."""
        return normalise_logs(logp + self.log_evidence(channels)[0])[0].T

    def updated(self, channels: Channels, posterior: Array) -> Channels:
        """One M step."""
        channels = dict(channels)
        for source, place in zip(self.sources, self.places, strict=True):
            name = str(source.name)
            if isinstance(source, Votes) and is_learnt(source):
                channels[name] = _updated_tables(source, posterior[place], channels[name])
            elif isinstance(source, Positives) and is_learnt(source):
                expected = source.weights @ posterior[place, source.classes.index(source.positive)]
                channels[name] = np.array([(source.weights @ source.flagged + 0.5) / (expected + 1)])
        return channels

    def featureless_channels(self) -> Channels:
        """The channels that the sources' agreement alone suggests (Dawid and Skene's estimate)."""
        channels, shares = self.first_channels(), np.full(self.n_classes, 1 / self.n_classes)
        voters = sum(len(source.annotators) if isinstance(source, Votes) else 1 for source in self.sources)
        for _ in range(100 if self.has_learnt_channels and voters > 1 else 0):
            posterior = self.posterior(channels, np.log(shares)[:, None])
            shares = (self.weights @ posterior + 1) / (self.weights.sum() + self.n_classes)
            channels, before = self.updated(channels, posterior), channels
            if largest_change(channels, before) < 1e-3:
                break
        return channels


def largest_change(channels: Channels, before: Channels) -> float:
    return max((float(np.abs(channels[name] - before[name]).max(initial=0)) for name in channels), default=0.0)
