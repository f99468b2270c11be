"""Means and ratios with 95% confidence intervals. Accuracy, precision and class shares are means; recall is a ratio.

Every interval is a score interval, and equals Wilson's on a uniform sample. Each limit is tested under the least
favourable case: that what the checks missed lies in the rows with the lowest sampling probability.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from dimly.arrays import Array
from dimly.estimation.sample import Sample

# The normal quantile of a two-sided 95% interval.
Z_95 = float(ndtri(0.975))
# The ridge penalty on the slope of the values on the predictions, so that a few checks cannot swing it.
_RIDGE = 0.5


class Estimate(NamedTuple):
    """A point estimate with a 95% confidence interval, from `n` randomly drawn rows. With none, all three are NaN."""

    value: float = np.nan
    lower: float = np.nan
    upper: float = np.nan
    n: int = 0


def wilson_interval(share: float, n: float) -> Estimate:
    """Return a proportion of `n` independent rows with its 95% Wilson interval."""
    values, shares = np.array([1.0, 0.0]), np.array([share, 1 - share])
    lower, upper = (
        _score_limit(end, share, values, values - share, shares / n, 1 / n, abs(end - share)) for end in (0, 1)
    )
    return Estimate(share, lower, upper, round(n))


def mean(
    values: Array, sample: Sample, predicted: Array | None = None, *, among: Array | None = None, new_rows: bool = False
) -> Estimate:
    """Estimate the mean over all rows of a value in [0, 1], with a 95% confidence interval.

    `values` has one entry per row of `sample.checked`. The interval allows for any value on the skipped rows, and on
    the rows that could not have been drawn.

    Parameters
    ----------
    predicted : A prediction for every row, made without its answer. A better one narrows the interval; a bad
        one does no harm (prediction-powered inference: Angelopoulos and others, 2023).
    among : A mask over all rows of those to average. It must not depend on their answers.
    new_rows : Whether to estimate the mean for new rows from the same distribution, instead of for these rows.

    Examples
    --------
    >>> sample = Sample.of(np.arange(50), chance=0.05, n_rows=1000)
    >>> np.round(mean(np.arange(50) < 45, sample), 3).tolist()
    [0.9, 0.79, 0.956, 50.0]
    """
    among = np.ones(sample.n_rows, dtype=bool) if among is None else among
    in_scope, reached = among[sample.rows], among & ~sample.is_unreached
    if not (n := int(np.sum(sample.is_random_check & in_scope))):
        return Estimate()
    weights, variances = weights_and_variances(sample, new_rows)
    guesses = np.zeros(len(sample.rows)) if predicted is None else predicted[sample.rows] - predicted[reached].mean()
    # For new rows, the mean of the predictions is itself uncertain.
    spread = predicted[reached].var() / reached.sum() if new_rows and predicted is not None else 0.0

    # If the weights clearly fall short of the number of rows, the missing rows may have the lowest probability of all.
    n_missing = reached.sum() - weights[in_scope].sum() - Z_95 * np.sqrt(variances[in_scope].sum())
    unseen = min(max(n_missing, 0), np.max(variances / np.maximum(weights, 1e-9)))

    def regressed(skipped: float, rows: Array) -> Estimate:
        """Estimate the mean from the sample's rows marked in `rows`, giving each skipped row the value `skipped`."""
        known = fill_skipped(values, sample, skipped)[rows]
        return _regression_estimate(known, weights[rows], variances[rows], guesses[rows], spread, unseen)

    low = high = middle = regressed(0, in_scope & sample.answered)
    if np.any(in_scope & ~sample.answered):
        low, high = regressed(0, in_scope), regressed(1, in_scope)
    reached_share = reached.sum() / among.sum()
    lower, upper = reached_share * low.lower, reached_share * high.upper + 1 - reached_share
    figures = np.array([middle.value, min(lower, middle.value), max(upper, middle.value)])
    if not new_rows:
        # The checked rows' values are certain, which bounds the mean. An estimate outside those bounds is moved
        # inside together with its interval, since clipping alone could shrink the interval to nothing.
        checked_values = values[among[sample.checked]]
        feasible_range = checked_values.sum() / among.sum(), 1 - np.sum(1 - checked_values) / among.sum()
        figures = np.clip(figures + figures[0].clip(*feasible_range) - figures[0], *feasible_range)
    return Estimate(float(figures[0]), float(figures[1]), float(figures[2]), n)


def ratio(above: Array, below: Array, sample: Sample, *, new_rows: bool = False) -> Estimate:
    """Estimate the share of the rows marked in `below` that are also marked in `above`, with a 95% confidence interval.

    Both masks have one entry per row of `sample.checked`, since only an answer reveals them. For recall, `below` marks
    the true members of a class and `above` those that were found. Unlike in `mean`, the rows that the checks missed may
    lie anywhere, even where no checked row is in `below`.

    Examples
    --------
    >>> sample = Sample.of(np.arange(50), chance=0.05, n_rows=1000)
    >>> np.round(ratio(np.arange(50) < 8, np.arange(50) < 10, sample), 3).tolist()
    [0.8, 0.498, 0.942, 10.0]
    """
    hits, cases = fill_skipped(above, sample, 0), fill_skipped(below, sample, 0)
    if not (n := int(np.sum(sample.is_random_check & (cases > 0)))):
        return Estimate()
    weights, variances = weights_and_variances(sample, new_rows)
    # Roughly how many unchecked rows each check stands for.
    heaviness = np.divide(variances, weights, out=np.zeros(len(weights)), where=weights > 0)

    def limit(end: int) -> float:
        """Return the confidence limit toward `end` (0 or 1), assuming that every unanswered row pulls that way."""
        end_hits, end_cases, n_unreached = (
            fill_skipped(above, sample, end),
            fill_skipped(below, sample, 1),
            sample.is_unreached.sum(),
        )
        total = weights @ end_cases
        share = weights @ end_hits / total
        heaviness_at_end = heaviness[(end_hits == end) & (weights > 0)]
        heaviest, row_variances = (
            (heaviness_at_end if len(heaviness_at_end) else heaviness).max() / total,
            variances * end_cases / total**2,
        )
        bound = _score_limit(end, share, end_hits, end_hits - share, row_variances, heaviest, abs(end - share))
        return float((bound * total + end * n_unreached) / (total + n_unreached))

    value = float(weights @ hits / (weights @ cases))
    return Estimate(value, max(min(limit(0), value), 0.0), min(max(limit(1), value), 1.0), n)


def fill_skipped(values: Array, sample: Sample, skipped: float) -> Array:
    """Expand the values of the answered rows to all the sample's rows, giving each skipped row the value `skipped`."""
    all_values = np.full(len(sample.rows), float(skipped))
    all_values[sample.answered] = values
    return all_values


def weights_and_variances(sample: Sample, new_rows: bool) -> tuple[Array, Array]:
    """Return the sampling weight of each of the sample's rows, and the variance that it adds to a total.

    With `new_rows` there is no finite-population correction: even a row known for certain is one more random row.
    """
    weights, variances = sample.weights
    return weights, sample.inflation * (np.maximum(weights**2, variances) if new_rows else variances)


def _regression_estimate(
    values: Array, weights: Array, variances: Array, guesses: Array, spread: float, unseen: float
) -> Estimate:
    """Return the regression estimate of a mean, which uses `guesses` as a control variate, with its interval.

    `guesses` are centred on their mean over all rows, so their weighted mean shows how unrepresentative the sample is.
    `spread` is the variance of that mean for new rows, or 0. `unseen` is the number of rows that one check would stand
    for in a part of the rows that the sample has missed, or 0.
    """
    total = weights.sum()
    weighted_mean, guess_offset = weights @ values / total, weights @ guesses / total
    centred, n = guesses - guess_offset, max(variances.sum() ** 2 / max(variances @ variances, 1e-300), 1)
    slope = max(
        variances @ (centred * (values - weighted_mean)) / (variances @ centred**2 + _RIDGE * variances.sum() / n or 1),
        0,
    )
    value, fitted = (
        float(np.clip(weighted_mean - slope * guess_offset, 0, 1)),
        np.clip(weighted_mean + slope * centred, 0, 1),
    )
    # Roughly the share of all rows that each check stands for.
    heaviness = np.divide(variances, weights * total, out=np.zeros(len(weights)), where=weights > 0)
    # Inflate the variance: a slope fitted on these rows makes their residuals too small, and is itself uncertain.
    row_variances = variances / total**2 * (1 + 2 * (slope > 0) / n)

    def limit(end: int) -> float:
        """Return the confidence limit toward `end` (0 or 1), with the unseen rows where they add most variance."""
        worst = np.argmax(heaviness * (room := np.abs(end - fitted)) ** 2)
        heaviest, far = heaviness[worst], room[worst]
        if unseen / total * (end - value) ** 2 > heaviest * far**2:
            heaviest, far = unseen / total, abs(end - value)
        return _score_limit(end, value, values, values - fitted, row_variances, heaviest, far, slope**2 * spread)

    return Estimate(value, limit(0), limit(1))


def _score_limit(
    end: int,
    value: float,
    values: Array,
    residuals: Array,
    variances: Array,
    heaviest: float,
    room: float,
    rest: float = 0,
) -> float:
    """Return the limit of a 95% score interval that lies between the estimate `value` and `end` (0 or 1).

    The limit is the mean that lies 1.96 standard errors from the estimate, with the standard error computed as if that
    mean were true. For it to be true, some rows that are far from `end` must be at `end` instead. No check has shown
    them, so they are assumed to lie where one check stands for the share `heaviest` of all rows, and to have the
    residual `room`. `rest` is any further variance.
    """
    if (gap := abs(end - value)) < 1e-12:
        return float(end)
    toward, far = (2 * end - 1) * residuals, np.abs(end - values) / gap
    # The variance as a quadratic in the step: that of all seen rows, and the part lost as rows move to `end`.
    all_terms, moved_terms = (
        [row_variances @ toward**2, -2 * row_variances @ toward, row_variances.sum()]
        for row_variances in (variances, variances * far)
    )

    def excess(step: float) -> float:
        """Return `step**2` minus z² times the variance if the true mean is `step` away. It is 0 at the limit."""
        seen_variance = sum(
            (total_term - step * moved_term) * step**power
            for power, (total_term, moved_term) in enumerate(zip(all_terms, moved_terms, strict=True))
        )
        return float(step**2 - Z_95**2 * (seen_variance + heaviest * step * max(room - step, 0) ** 2 + rest))

    min_step = min(1e-9, gap)
    step = 0.0 if excess(min_step) >= 0 else gap if excess(gap) <= 0 else brentq(excess, min_step, gap)
    return float(value + (2 * end - 1) * step)
