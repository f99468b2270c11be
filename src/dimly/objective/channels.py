"""Channels: how a row's true class turns into what a source reports. Unknown ones are learnt by EM."""

from collections.abc import Callable

import numpy as np

from dimly.arrays import Array, safe_log
from dimly.supervision.kinds import ClassSets, Positives, Votes
from dimly.supervision.source import Source

# By source: true-by-given tables for each annotator, or for positives the chance of being flagged.
Channels = dict[str, Array]
# By source, the sums over rows that an M step needs: expected votes by annotator, true and given
# class; or the flagged rows and the expected positives.
Statistics = dict[str, Array]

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


def tally(source: Votes) -> Array:
    """Votes by statement and class. A set is shared among its members."""
    return np.asarray(source.ballots @ (source.ballot_mask / source.ballot_mask.sum(axis=1, keepdims=True).clip(1)))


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


def first_channels(statistics: Statistics) -> Channels:
    """Channels from statistics of the majority vote: one accuracy for each annotator."""
    channels: Channels = {}
    for name, counts in statistics.items():
        if counts.ndim == 3:
            n_classes = counts.shape[1]
            channels[name] = symmetric_tables(np.maximum(_shrunk_accuracies(counts), 1 / n_classes), n_classes)
        else:
            channels[name] = np.array([(1 + counts[0] / max(counts[1], 1)) / 2])
    return channels


def updated_channels(channels: Channels, statistics: Statistics) -> Channels:
    """One M step."""
    return channels | {
        name: _updated_tables(counts, channels[name]) if counts.ndim == 3 else (counts[:1] + 0.5) / (counts[1] + 1)
        for name, counts in statistics.items()
    }


def _updated_tables(counts: Array, tables: Array) -> Array:
    n_classes = counts.shape[1]
    prior = symmetric_tables(_shrunk_accuracies(counts), n_classes)
    # Annotators tend to confuse the same classes, so each one's prior leans toward the crowd's errors.
    even = 2 * n_classes * prior.mean(axis=0)
    prior *= np.sqrt((counts.sum(axis=0) + even) / ((counts.sum(axis=2, keepdims=True) * prior).sum(axis=0) + even))
    smoothed = counts + _TABLE_PRIOR * prior / prior.sum(axis=2, keepdims=True)
    # A rule that only ever gives one answer would learn that every class gives it, and so say nothing.
    one_sided = np.count_nonzero(counts.sum(axis=1), axis=1) == 1
    return np.where(one_sided[:, None, None], tables, smoothed / smoothed.sum(axis=2, keepdims=True))


def agreement_channels(
    first: Statistics, expect: Callable[[Channels, Array], tuple[Statistics, Array]], n_classes: int, n_voters: int
) -> Channels:
    """The channels that the sources' agreement alone suggests (Dawid and Skene's estimate).

    `expect` is the E step: statistics and class totals, from channels and log-probabilities.
    """
    channels, totals = first_channels(first), np.zeros(n_classes)
    for _ in range(100 if channels and n_voters > 1 else 0):
        statistics, totals = expect(channels, np.log(totals + 1)[:, None])
        channels, before = updated_channels(channels, statistics), channels
        if largest_change(channels, before) < 1e-3:
            break
    return channels


def largest_change(channels: Channels, before: Channels) -> float:
    return max((float(np.abs(channels[name] - before[name]).max(initial=0)) for name in channels), default=0.0)
