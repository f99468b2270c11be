"""Finds the confidence threshold above which rows can be accepted unchecked, with a guarantee on their accuracy."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import TINY, Array
from dimly.estimation.checks_by_threshold import ChecksByThreshold, checks_by_threshold
from dimly.estimation.means import fill_skipped
from dimly.estimation.sample import Sample
from dimly.estimation.sequential import RISK, Tally, wealth

# Thresholds are tried at this many quantiles of the confidence, and rounded down to this many digits.
_N_THRESHOLDS, _DIGITS = 100, 6
# This share of the starting wealth is spread evenly over the thresholds, in case the confidences are miscalibrated.
# It affects only the power of the test.
_EVEN_SHARE = 0.25
# When planning, the confidences are a prior worth this many checks, and a threshold is within reach if its expected
# error rate is at most this share of the allowed one.
_PLANNING_PRIOR, _HOPED_ERRORS = 20, 0.7


class Threshold(NamedTuple):
    """A confidence threshold at or above which the rows are shown to reach the target accuracy.

    `accuracy` is the accuracy that was measured on those rows, from `n` randomly drawn checks.
    """

    confidence: float
    accuracy: float
    n: int
    # The lowest threshold that further checks can be expected to reach.
    reachable_confidence: float


class ChecksNeeded(NamedTuple):
    """The result when no threshold passes yet: about how many `more` checks it would take, or None if none would do.

    The checks should be of rows with a confidence of at least `reachable_confidence`.
    """

    more: int | None = None
    reachable_confidence: float = np.nan


def find_threshold(
    confidence: Array,
    right: Array,
    sample: Sample,
    target: float,
    risk: float = RISK,
    among: Array | None = None,
    new_rows: bool = False,
) -> Threshold | ChecksNeeded:
    """Return the lowest confidence threshold at which the rows reach the accuracy `target`, or the checks still needed.

    For confidences that were fixed before the draws, the probability that the guarantee is false is at most `risk`,
    however often it is recomputed. The threshold must also pass the test on its unchecked rows alone. A skip counts as
    wrong, and rows that could not have been drawn are left out.

    Parameters
    ----------
    confidence : Every row's confidence, computed without its answer.
    right : Whether the label of each row of `sample.checked` is right.
    among : A mask over all rows of those that may be accepted.
    new_rows : Whether the guarantee is for new rows from the same distribution.

    Examples
    --------
    >>> confidence, sample = np.linspace(0, 1, 1001), Sample.of(np.arange(0, 1001, 2), chance=0.5, n_rows=1001)
    >>> find_threshold(confidence, confidence[sample.checked] > 0.5, sample, target=0.95).confidence
    0.5
    """
    sample = sample.unrestricted
    among = ~sample.is_unreached if among is None else among & ~sample.is_unreached
    if not among.any():
        return ChecksNeeded()
    ranked, allowed, is_wrong = -np.sort(-confidence[among]), 1 - target, 1 - fill_skipped(right, sample, 0)
    # The candidate thresholds, and the error rate that the confidences imply at each.
    quantiles = ranked[np.linspace(0, len(ranked) - 1, _N_THRESHOLDS + 1).astype(int)]
    cuts = np.unique(np.floor(quantiles * 10**_DIGITS + 1e-6) / 10**_DIGITS)[::-1]
    n_rows = np.maximum(np.searchsorted(-ranked, -cuts, side="right"), 1)
    stated_errors = 1 - np.cumsum(ranked)[n_rows - 1] / n_rows

    checks = checks_by_threshold(cuts, confidence, among, is_wrong, sample, new_rows)
    errors, n_checks = _measured_errors(cuts, np.where(among, confidence, -1)[sample.rows], is_wrong, sample)
    passes = _passing_thresholds(
        checks, n_rows, allowed, _start_shares(n_rows, stated_errors / allowed), risk, new_rows
    )
    # A threshold that passed earlier is dropped if the checks now measure too many errors.
    passes &= errors <= allowed + 1e-9

    # Forecast how low more checks could take the threshold.
    size = np.sum(checks.tally.right + checks.tally.wrong, axis=1)
    expected = (errors * size + _PLANNING_PRIOR * stated_errors) / (size + _PLANNING_PRIOR)
    hoped = cuts[expected <= _HOPED_ERRORS * allowed].min(initial=np.inf)
    if passes.any():
        lowest = np.flatnonzero(passes)[-1]
        return Threshold(
            float(cuts[lowest]), float(1 - errors[lowest]), int(n_checks[lowest]), min(hoped, cuts[lowest])
        )
    subset = slice(None, None, -1 - len(cuts) // 20)
    return _plan_checks(cuts[subset], expected[subset], size[subset], (n_rows - n_checks)[subset], hoped, allowed, risk)


def _passing_thresholds(
    checks: ChecksByThreshold, n_rows: Array, allowed: float, starts: Array, risk: float, new_rows: bool
) -> Array:
    """Return a mask of the thresholds at which the sequential test rejects an error rate above `allowed`.

    `starts` has each threshold's share of the starting wealth. Unless the claim is for `new_rows`, the test must reject
    both for all rows at or above the threshold and for the unchecked ones alone.
    """
    n_remaining = np.maximum(n_rows[:, None] - np.cumsum(checks.n_asked, axis=1) + checks.n_asked, 1)
    n_wrong_so_far = np.cumsum(checks.n_wrong, axis=1)

    def wealth_against(n_wrong: Array) -> Array:
        """Return the wealth by threshold and step, against at least `n_wrong` wrong rows at each threshold."""
        return wealth(checks.tally, (n_wrong[:, None] - n_wrong_so_far) / n_remaining)

    if new_rows:
        n_picked, n_wrong = (np.cumsum(count * ~checks.is_drawn, axis=1) for count in (checks.n_asked, checks.n_wrong))
        rates = (allowed * n_rows[:, None] - n_wrong) / np.maximum(n_rows[:, None] - n_picked, 1)
        return np.asarray(_fixed_sequence_wealth(wealth(checks.tally, rates), starts).max(axis=1) >= 1 / risk)
    n_unchecked = n_rows - checks.n_asked.sum(axis=1)
    wealth_of_all = _fixed_sequence_wealth(wealth_against(np.floor(allowed * n_rows + 1e-9) + 1), starts)
    wealth_of_unchecked = wealth_against(np.floor(allowed * n_unchecked + 1e-9) + 1 + n_wrong_so_far[:, -1])
    return np.asarray(
        (np.minimum(wealth_of_all.max(axis=1), wealth_of_unchecked.max(axis=1)) >= 1 / risk) & (n_unchecked > 0)
    )


def _fixed_sequence_wealth(by_cut: Array, starts: Array) -> Array:
    """Return the wealth by threshold and step, corrected for multiple testing over the thresholds.

    Every threshold starts a fixed sequence of tests toward lower ones (Learn then Test: Angelopoulos and others, 2021),
    with its share of the wealth in `starts`. A sequence's wealth is the minimum over its tests so far. At a threshold
    that misses the target, the sum over sequences is at most the sum of the wealths at each sequence's first such
    threshold. That sum is one fair bet, whichever threshold is chosen.
    """
    running_min, chained = by_cut.copy(), np.empty_like(by_cut)
    for cut in range(len(by_cut)):
        np.minimum(running_min[:cut], running_min[cut], out=running_min[:cut])
        chained[cut] = starts[: cut + 1] @ running_min[: cut + 1]
    return chained


def _start_shares(n_rows: Array, stated_errors: Array) -> Array:
    """Divide the starting wealth among the thresholds, favouring those whose confidences promise the most evidence.

    `stated_errors` are the error rates that the confidences imply, divided by the allowed error rate.
    """
    promise = n_rows * np.maximum(1 - stated_errors, 0) ** 2 + TINY
    return np.asarray(_EVEN_SHARE / len(n_rows) + (1 - _EVEN_SHARE) * promise / promise.sum())


def _measured_errors(cuts: Array, confidence: Array, is_wrong: Array, sample: Sample) -> tuple[Array, Array]:
    """Return the weighted error rate and the number of random checks at or above each threshold."""
    order = np.argsort(-confidence, kind="stable")
    ends, weights = np.searchsorted(-confidence[order], -cuts, side="right"), sample.weights.rows
    wrong, total, n_draws = (
        np.append(0, np.cumsum(values[order]))[ends] for values in (weights * is_wrong, weights, sample.is_random_check)
    )
    return wrong / np.maximum(total, TINY), n_draws


def _plan_checks(
    cuts: Array, expected: Array, size: Array, room: Array, hoped: float, allowed: float, risk: float
) -> ChecksNeeded:
    """Estimate how many more checks it takes for a threshold to pass, if the error rates are as `expected`.

    It plans for the threshold that would pass soonest. `size` is each threshold's effective number of checks so far,
    and `room` its number of remaining rows, of which at most half may be checked.
    """
    totals = np.geomspace(10, 10_000, 60)[:, None]
    right, wrong = (totals * (1 - expected))[..., None], (totals * expected)[..., None]
    # After the correction for multiple testing, a good threshold keeps about half of the wealth.
    passes = wealth(Tally(right, wrong, wrong), allowed)[..., 0] / 2 >= 1 / risk
    passes &= (totals > size) & (totals - size < room / 2)
    if not passes.any():
        return ChecksNeeded()
    more = np.where(passes, totals - size, np.inf).min(axis=0)
    # Among thresholds that need about as many checks, take the lowest, which accepts the most rows.
    best = np.argmax(more <= 1.25 * more.min() + 10)
    return ChecksNeeded(int(np.ceil(more[best] / 10) * 10), float(min(cuts[best], hoped)))
