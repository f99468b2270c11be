"""Means and ratios with their intervals. Accuracy, precision and shares are means; recall is a ratio.

Every interval is a score interval, like Wilson's, which it equals on a uniform sample. A limit is tested under the
least favourable way for it to be true: that what the checks missed lies in the rows that had the least chance.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from dimly.arrays import Array
from dimly.estimation.sample import Sample

_Z = float(ndtri(0.975))
# A slope on the predictions is shrunk as by this much of their spread, so that a few checks cannot swing it.
_RIDGE = 0.5


class Estimate(NamedTuple):
    """With a 95% interval, from `n` drawn rows. Without any, all three figures are NaN."""

    value: float = np.nan
    lower: float = np.nan
    upper: float = np.nan
    n: int = 0


def binomial(share: float, n: float) -> Estimate:
    """Wilson's interval, for a share of `n` independent rows."""
    values, shares = np.array([1.0, 0.0]), np.array([share, 1 - share])
    lower, upper = (_limit(end, share, values, values - share, shares / n, 1 / n, abs(end - share)) for end in (0, 1))
    return Estimate(share, lower, upper, round(n))


def mean(
    values: Array, sample: Sample, predicted: Array | None = None, *, among: Array | None = None, new_rows: bool = False
) -> Estimate:
    """The mean of values from 0 to 1, which are known on `sample.checked`.

    The interval allows for the skipped rows, and for those that had no chance, having any value.

    Parameters
    ----------
    predicted : A guess for every row, made without its answer. The better it is, the narrower the interval; a bad
        one does no harm (prediction-powered inference: Angelopoulos and others, 2023).
    among : Which of all the rows the mean is over. It must not depend on their answers.
    new_rows : Whether the mean is wanted for further rows like these, and not for these very rows.

    Examples
    --------
    >>> sample = Sample.of(np.arange(50), chance=0.05, n_rows=1000)
    >>> np.round(mean(np.arange(50) < 45, sample), 3).tolist()
    [0.9, 0.79, 0.956, 50.0]
    """
    among = np.ones(sample.n_rows, dtype=bool) if among is None else among
    inside, reached = among[sample.rows], among & ~sample.is_unreached
    if not (n := int(np.sum(sample.measures & inside))):
        return Estimate()
    weights, variances = weights_of(sample, new_rows)
    guesses = np.zeros(len(sample.rows)) if predicted is None else predicted[sample.rows] - predicted[reached].mean()
    # New rows have other guesses than these.
    spread = predicted[reached].var() / reached.sum() if new_rows and predicted is not None else 0.0

    # Rows that the checks among them clearly do not add up to may have had as little chance as any.
    missing = reached.sum() - weights[inside].sum() - _Z * np.sqrt(variances[inside].sum())
    unseen = min(max(missing, 0), np.max(variances / np.maximum(weights, 1e-9)))

    def regressed(skipped: float, rows: Array) -> Estimate:
        known = filled(values, sample, skipped)[rows]
        return _regressed(known, weights[rows], variances[rows], guesses[rows], spread, unseen)

    low = high = middle = regressed(0, inside & sample.answered)
    if np.any(inside & ~sample.answered):
        low, high = regressed(0, inside), regressed(1, inside)
    share = reached.sum() / among.sum()
    lower, upper = share * low.lower, share * high.upper + 1 - share
    figures = np.array([middle.value, min(lower, middle.value), max(upper, middle.value)])
    if not new_rows:
        # Whatever the weights make of them, the checked rows' own values are certain. An estimate that they
        # rule out takes its interval along, which would otherwise shrink to nothing.
        own = values[among[sample.checked]]
        possible = own.sum() / among.sum(), 1 - np.sum(1 - own) / among.sum()
        figures = np.clip(figures + figures[0].clip(*possible) - figures[0], *possible)
    return Estimate(float(figures[0]), float(figures[1]), float(figures[2]), n)


def ratio(above: Array, below: Array, sample: Sample, *, new_rows: bool = False) -> Estimate:
    """The share of the rows that are `below` which are `above` too, where only an answer shows either.

    Unlike in a mean, rows that the checks missed may lie anywhere, also where no row is known to be `below`.

    Examples
    --------
    >>> sample = Sample.of(np.arange(50), chance=0.05, n_rows=1000)
    >>> np.round(ratio(np.arange(50) < 8, np.arange(50) < 10, sample), 3).tolist()
    [0.8, 0.498, 0.942, 10.0]
    """
    hits, cases = filled(above, sample, 0), filled(below, sample, 0)
    if not (n := int(np.sum(sample.measures & (cases > 0)))):
        return Estimate()
    weights, variances = weights_of(sample, new_rows)
    heaviness = np.divide(variances, weights, out=np.zeros(len(weights)), where=weights > 0)

    def limit(end: int) -> float:
        """With every row that has no answer pulling toward this end."""
        own_hits, own_cases, unreached = filled(above, sample, end), filled(below, sample, 1), sample.is_unreached.sum()
        total = weights @ own_cases
        share = weights @ own_hits / total
        alike = heaviness[(own_hits == end) & (weights > 0)]
        heaviest, own = (alike if len(alike) else heaviness).max() / total, variances * own_cases / total**2
        found = _limit(end, share, own_hits, own_hits - share, own, heaviest, abs(end - share))
        return float((found * total + end * unreached) / (total + unreached))

    value = float(weights @ hits / (weights @ cases))
    return Estimate(value, max(min(limit(0), value), 0.0), min(max(limit(1), value), 1.0), n)


def filled(values: Array, sample: Sample, skipped: float) -> Array:
    """A value for every row of the sample."""
    every = np.full(len(sample.rows), float(skipped))
    every[sample.answered] = values
    return every


def weights_of(sample: Sample, new_rows: bool) -> tuple[Array, Array]:
    """For new rows, a row that is known for certain is one more random row."""
    weights, variances = sample.weights
    return weights, sample.inflation * (np.maximum(weights**2, variances) if new_rows else variances)


def _regressed(
    values: Array, weights: Array, variances: Array, guesses: Array, spread: float, unseen: float
) -> Estimate:
    """`guesses` are less their mean over all rows, so their weighted mean shows how the sample strays."""
    total = weights.sum()
    plain, stray = weights @ values / total, weights @ guesses / total
    centred, n = guesses - stray, max(variances.sum() ** 2 / max(variances @ variances, 1e-300), 1)
    slope = max(
        variances @ (centred * (values - plain)) / (variances @ centred**2 + _RIDGE * variances.sum() / n or 1), 0
    )
    value, fitted = float(np.clip(plain - slope * stray, 0, 1)), np.clip(plain + slope * centred, 0, 1)
    heaviness = np.divide(variances, weights * total, out=np.zeros(len(weights)), where=weights > 0)
    # A slope that is fitted on these rows flatters their residuals, and errs itself.
    own = variances / total**2 * (1 + 2 * (slope > 0) / n)

    def limit(end: int) -> float:
        worst = np.argmax(heaviness * (room := np.abs(end - fitted)) ** 2)
        heaviest, far = heaviness[worst], room[worst]
        if unseen / total * (end - value) ** 2 > heaviest * far**2:
            heaviest, far = unseen / total, abs(end - value)
        return _limit(end, value, values, values - fitted, own, heaviest, far, slope**2 * spread)

    return Estimate(value, limit(0), limit(1))


def _limit(
    end: int,
    value: float,
    values: Array,
    residuals: Array,
    variances: Array,
    heaviest: float,
    room: float,
    rest: float = 0,
) -> float:
    """The mean toward one `end` of the scale that lies just 1.96 of its own standard errors from the estimate.

    For that to be the truth, some of the rows that are far from that end must be at it instead. Those are unseen, so
    they are put where one check stands for the `heaviest` share of all rows, and where their residual is `room`.
    """
    if (gap := abs(end - value)) < 1e-12:
        return float(end)
    toward, far = (2 * end - 1) * residuals, np.abs(end - values) / gap
    kept, lost = ([own @ toward**2, -2 * own @ toward, own.sum()] for own in (variances, variances * far))

    def excess(step: float) -> float:
        seen = sum(
            (one - step * other) * step**power for power, (one, other) in enumerate(zip(kept, lost, strict=True))
        )
        return float(step**2 - _Z**2 * (seen + heaviest * step * max(room - step, 0) ** 2 + rest))

    least = min(1e-9, gap)
    step = 0.0 if excess(least) >= 0 else gap if excess(gap) <= 0 else brentq(excess, least, gap)
    return float(value + (2 * end - 1) * step)
