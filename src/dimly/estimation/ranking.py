"""Several systems' mean scores, from a guess for every row and a person's rating of some; and their possible ranks.

Each mean is that of the guesses, corrected by their errors on the checks (prediction-powered inference).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from dimly.arrays import TINY, Array
from dimly.estimation.sample import Sample
from dimly.estimation.sequential import RISK

# A system's few checks say little of how its errors spread, so all systems' pooled spread counts as so many more.
_POOLED_CHECKS = 10


class Entries(NamedTuple):
    """One entry for each row and system that it scores: a contest has two. Scores run from 0 to 1.

    `guess` is made without the row's own check, and `score` is NaN where there is none.
    """

    row: Array
    system: Array
    guess: Array
    score: Array


class Ranking(NamedTuple):
    """By system. The intervals hold at 95%, and so does each system's range of ranks. Rank 1 is the highest mean."""

    estimate: Array
    lower: Array
    upper: Array
    best_rank: Array
    worst_rank: Array
    checks: Array


def ranking(entries: Entries, sample: Sample, clusters: Array | None = None) -> Ranking:
    """Estimate each system's mean over rows like these. One without a drawn check has no estimate.

    Rows with the same number in `clusters` may be alike. Where systems share clusters, their differences are paired.
    """
    system, n_systems = entries.system, entries.system.max() + 1
    weights, is_checked = np.zeros(sample.n_rows), ~np.isnan(entries.score)
    weights[sample.rows] = sample.weights.rows
    is_unknown = sample.is_unreached[entries.row]
    unknown_share = _means(system, is_unknown + weights[entries.row] * ~is_checked, np.ones(len(system)))
    weights = weights[entries.row] * is_checked
    n_checks = np.bincount(system, np.isin(entries.row, sample.rows[sample.measures]), n_systems).astype(int)

    value, covariance = _corrected_means(entries, weights, entries.row if clusters is None else clusters[entries.row])
    # Skipped rows, and those that had no chance, may have any score.
    unknown_share = np.where(n_checks > 0, unknown_share.clip(max=1), 1)
    least, most = value * (1 - unknown_share), value * (1 - unknown_share) + unknown_share
    freedom, variance = n_checks + _POOLED_CHECKS - 1, np.diag(covariance)
    if clusters is not None:
        freedom = np.minimum(freedom, len(np.unique(clusters)) - 1)
    margin = stats.t.ppf(1 - RISK / 2, freedom) * np.sqrt(variance)

    gap_errors = np.sqrt(np.maximum(np.add.outer(variance, variance) - 2 * covariance, 0))
    quantile = stats.t.ppf(1 - RISK / 2 / max(n_systems - 1, 1), np.minimum.outer(freedom, freedom))
    beats = np.subtract.outer(least, most) > quantile * gap_errors + 1e-12
    estimate = np.where(n_checks > 0, value, np.nan)
    lower, upper = (least - margin).clip(0), (most + margin).clip(max=1)
    return Ranking(estimate, lower, upper, 1 + beats.sum(axis=0), n_systems - beats.sum(axis=1), n_checks)


def _means(system: Array, values: Array, weights: Array) -> Array:
    return np.asarray(np.bincount(system, weights * values) / np.maximum(np.bincount(system, weights), TINY))


def _corrected_means(entries: Entries, weights: Array, cluster: Array) -> tuple[Array, Array]:
    """Return the means and their covariance. The guesses count as far as they predict the checks within a system."""
    system, guess, score, every = entries.system, entries.guess, np.nan_to_num(entries.score), np.ones(len(weights))
    centred_guess, centred_score = (values - _means(system, values, weights)[system] for values in (guess, score))
    slope = max(weights @ (centred_guess * centred_score) / (weights @ centred_guess**2 + TINY), 0)
    mean_guess = _means(system, guess, every)
    value = slope * mean_guess + _means(system, score - slope * guess, weights)

    share = weights / np.maximum(np.bincount(system, weights), TINY)[system]
    n_effective = 1 / np.maximum(np.bincount(system, share**2), TINY)
    errors = share * (centred_score - slope * centred_guess)
    measured = np.bincount(system, errors**2)
    freedom = np.where(np.bincount(system, share) > 0, n_effective - 1, 0)
    squares = measured * n_effective**2 * (freedom > 0)
    # One more error of half the scale keeps a few flawless checks from closing the interval.
    pooled = (squares.sum() + 0.25) / (freedom.sum() + 1)
    shrunk = (squares + _POOLED_CHECKS * pooled) / (freedom + _POOLED_CHECKS) / n_effective

    influence = errors * np.sqrt(np.minimum(shrunk / (measured + TINY), 1))[system]
    influence += slope * (guess - mean_guess[system]) / np.bincount(system)[system]
    by_cluster = sparse.csr_array((influence, (cluster, system)))
    covariance = (by_cluster.T @ by_cluster).toarray() + np.diag(np.maximum(shrunk - measured, 0))
    return value.clip(0, 1), covariance
