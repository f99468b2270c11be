"""Estimates and ranks the mean scores of several systems, from a predicted score for every row and ratings of some.

Each mean is the mean prediction, corrected by the predictions' errors on the checks (prediction-powered inference).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from dimly.arrays import TINY, Array
from dimly.estimation.sample import Sample
from dimly.estimation.sequential import RISK

# A few checks estimate a system's error variance poorly, so the pooled variance is a prior worth this many checks.
_POOLED_CHECKS = 10


class ScoreEntries(NamedTuple):
    """Scores from 0 to 1, with one entry for each row and system that it scores. A pairwise contest has two entries.

    `guess` is the predicted score, made without the row's check. `score` is the checked one, or NaN without a check.
    """

    row: Array
    system: Array
    guess: Array
    score: Array


class Ranking(NamedTuple):
    """Each system's estimated mean score, confidence interval, range of possible ranks and number of checks.

    Each interval and each system's range of ranks holds at 95%. Rank 1 is the highest mean.
    """

    estimate: Array
    lower: Array
    upper: Array
    best_rank: Array
    worst_rank: Array
    checks: Array


def rank_systems(entries: ScoreEntries, sample: Sample, clusters: Array | None = None) -> Ranking:
    """Estimate each system's mean score on new rows like these, and the range of ranks that it could have.

    A system without a randomly drawn check gets the estimate NaN. Rows with the same number in `clusters` may be
    correlated. Where systems share clusters, their differences are paired.
    """
    system, n_systems = entries.system, entries.system.max() + 1
    weights, is_checked = np.zeros(sample.n_rows), ~np.isnan(entries.score)
    weights[sample.rows] = sample.weights.rows
    is_unknown = sample.is_unreached[entries.row]
    unknown_share = _means_by_system(system, is_unknown + weights[entries.row] * ~is_checked, np.ones(len(system)))
    weights = weights[entries.row] * is_checked
    n_checks = np.bincount(system, np.isin(entries.row, sample.rows[sample.is_random_check]), n_systems).astype(int)

    value, covariance = _corrected_means(entries, weights, entries.row if clusters is None else clusters[entries.row])
    # Skipped rows, and rows that could not have been drawn, may have any score.
    unknown_share = np.where(n_checks > 0, unknown_share.clip(max=1), 1)
    min_value, max_value = value * (1 - unknown_share), value * (1 - unknown_share) + unknown_share
    dof, variance = n_checks + _POOLED_CHECKS - 1, np.diag(covariance)
    if clusters is not None:
        dof = np.minimum(dof, len(np.unique(clusters)) - 1)
    margin = stats.t.ppf(1 - RISK / 2, dof) * np.sqrt(variance)

    # A system beats another if their difference is significant, with a Bonferroni correction.
    difference_errors = np.sqrt(np.maximum(np.add.outer(variance, variance) - 2 * covariance, 0))
    quantile = stats.t.ppf(1 - RISK / 2 / max(n_systems - 1, 1), np.minimum.outer(dof, dof))
    beats = np.subtract.outer(min_value, max_value) > quantile * difference_errors + 1e-12
    estimate = np.where(n_checks > 0, value, np.nan)
    lower, upper = (min_value - margin).clip(0), (max_value + margin).clip(max=1)
    return Ranking(estimate, lower, upper, 1 + beats.sum(axis=0), n_systems - beats.sum(axis=1), n_checks)


def _means_by_system(system: Array, values: Array, weights: Array) -> Array:
    """Return the weighted mean of the values for each system."""
    return np.asarray(np.bincount(system, weights * values) / np.maximum(np.bincount(system, weights), TINY))


def _corrected_means(entries: ScoreEntries, weights: Array, cluster: Array) -> tuple[Array, Array]:
    """Return the systems' prediction-powered mean scores, and their cluster-robust covariance matrix.

    The guesses are weighted by how well they predict the checked scores within a system. Each system's error variance
    is shrunk toward the variance pooled over all systems.
    """
    system, guess, score, unit_weights = (
        entries.system,
        entries.guess,
        np.nan_to_num(entries.score),
        np.ones(len(weights)),
    )
    centred_guess, centred_score = (
        values - _means_by_system(system, values, weights)[system] for values in (guess, score)
    )
    slope = max(weights @ (centred_guess * centred_score) / (weights @ centred_guess**2 + TINY), 0)
    mean_guess = _means_by_system(system, guess, unit_weights)
    value = slope * mean_guess + _means_by_system(system, score - slope * guess, weights)

    share = weights / np.maximum(np.bincount(system, weights), TINY)[system]
    n_effective = 1 / np.maximum(np.bincount(system, share**2), TINY)
    errors = share * (centred_score - slope * centred_guess)
    measured_variance = np.bincount(system, errors**2)
    dof = np.where(np.bincount(system, share) > 0, n_effective - 1, 0)
    squares = measured_variance * n_effective**2 * (dof > 0)
    # Add one pseudo-error of 0.5, so that a few error-free checks do not give an interval of zero width.
    pooled_variance = (squares.sum() + 0.25) / (dof.sum() + 1)
    shrunk_variance = (squares + _POOLED_CHECKS * pooled_variance) / (dof + _POOLED_CHECKS) / n_effective

    influence = errors * np.sqrt(np.minimum(shrunk_variance / (measured_variance + TINY), 1))[system]
    influence += slope * (guess - mean_guess[system]) / np.bincount(system)[system]
    by_cluster = sparse.csr_array((influence, (cluster, system)))
    covariance = (by_cluster.T @ by_cluster).toarray() + np.diag(np.maximum(shrunk_variance - measured_variance, 0))
    return value.clip(0, 1), covariance
