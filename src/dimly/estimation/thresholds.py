"""The confidence from which rows can be accepted unchecked, with a guarantee on their accuracy."""

from typing import NamedTuple

import numpy as np

from dimly.arrays import TINY, Array
from dimly.estimation.checks_by_cut import ChecksByCut, checks_by_cut
from dimly.estimation.means import filled
from dimly.estimation.sample import Sample
from dimly.estimation.sequential import RISK, Tally, wealth

# Thresholds are tried at this many quantiles of the confidence, and written with this many digits.
_N_CUTS, _DIGITS = 100, 6
# This share of the starting wealth goes to all cuts alike, in case the confidence misleads. It does not touch the risk.
_EVEN_SHARE = 0.25
# In a plan, the confidence counts as so many checks. It hopes for rows that make this share of the errors allowed.
_PLANNING_PRIOR, _HOPED_ERRORS = 20, 0.7


class Threshold(NamedTuple):
    """The rows that are at least so sure are `accuracy` right on `n` checks, and reach the target in truth."""

    confidence: float
    accuracy: float
    n: int
    # The confidence down to which further checks may take it.
    hoped: float


class ChecksNeeded(NamedTuple):
    """About how many more checks of the rows that are at least so sure should do; None where none would."""

    more: int | None = None
    hoped: float = np.nan


def threshold(
    confidence: Array,
    right: Array,
    sample: Sample,
    target: float,
    risk: float = RISK,
    among: Array | None = None,
    new_rows: bool = False,
) -> Threshold | ChecksNeeded:
    """Return the lowest confidence from which the rows are shown to be `target` right, or else what that would take.

    For confidences that were fixed before the draws, that is false with at most the chance `risk`, however often it is
    asked. The threshold must also pass the test for its unchecked rows alone. A skip counts as wrong, and rows that had
    no chance are left out.

    Parameters
    ----------
    confidence : Of every row, found without its answer.
    right : Whether each of `sample.checked` is right.
    among : Which of all the rows may be accepted.
    new_rows : Whether the claim is for further rows like these.

    Examples
    --------
    >>> confidence, sample = np.linspace(0, 1, 1001), Sample.of(np.arange(0, 1001, 2), chance=0.5, n_rows=1001)
    >>> threshold(confidence, confidence[sample.checked] > 0.5, sample, target=0.95).confidence
    0.5
    """
    sample = sample.unrestricted
    among = ~sample.is_unreached if among is None else among & ~sample.is_unreached
    if not among.any():
        return ChecksNeeded()
    ranked, allowed, is_wrong = -np.sort(-confidence[among]), 1 - target, 1 - filled(right, sample, 0)
    quantiles = ranked[np.linspace(0, len(ranked) - 1, _N_CUTS + 1).astype(int)]
    cuts = np.unique(np.floor(quantiles * 10**_DIGITS + 1e-6) / 10**_DIGITS)[::-1]
    n_rows = np.maximum(np.searchsorted(-ranked, -cuts, side="right"), 1)
    stated_errors = 1 - np.cumsum(ranked)[n_rows - 1] / n_rows

    checks = checks_by_cut(cuts, confidence, among, is_wrong, sample, new_rows)
    errors, n_checks = _measured_errors(cuts, np.where(among, confidence, -1)[sample.rows], is_wrong, sample)
    passes = _passes(checks, n_rows, allowed, _start_shares(n_rows, stated_errors / allowed), risk, new_rows)
    # Later checks may undo what earlier ones showed.
    passes &= errors <= allowed + 1e-9

    size = np.sum(checks.tally.right + checks.tally.wrong, axis=1)
    expected = (errors * size + _PLANNING_PRIOR * stated_errors) / (size + _PLANNING_PRIOR)
    hoped = cuts[expected <= _HOPED_ERRORS * allowed].min(initial=np.inf)
    if passes.any():
        last = np.flatnonzero(passes)[-1]
        return Threshold(float(cuts[last]), float(1 - errors[last]), int(n_checks[last]), min(hoped, cuts[last]))
    some = slice(None, None, -1 - len(cuts) // 20)
    return _needed(cuts[some], expected[some], size[some], (n_rows - n_checks)[some], hoped, allowed, risk)


def _passes(checks: ChecksByCut, n_rows: Array, allowed: float, starts: Array, risk: float, new_rows: bool) -> Array:
    """Return at which cuts more than the `allowed` share of errors has been ruled out."""
    left = np.maximum(n_rows[:, None] - np.cumsum(checks.n_asked, axis=1) + checks.n_asked, 1)
    found = np.cumsum(checks.n_wrong, axis=1)

    def wealth_against(n_wrong: Array) -> Array:
        return wealth(checks.tally, (n_wrong[:, None] - found) / left)

    if new_rows:
        n_picked, n_wrong = (np.cumsum(count * ~checks.is_drawn, axis=1) for count in (checks.n_asked, checks.n_wrong))
        rates = (allowed * n_rows[:, None] - n_wrong) / np.maximum(n_rows[:, None] - n_picked, 1)
        return np.asarray(_chained(wealth(checks.tally, rates), starts).max(axis=1) >= 1 / risk)
    n_open = n_rows - checks.n_asked.sum(axis=1)
    of_all = _chained(wealth_against(np.floor(allowed * n_rows + 1e-9) + 1), starts)
    of_the_open = wealth_against(np.floor(allowed * n_open + 1e-9) + 1 + found[:, -1])
    return np.asarray((np.minimum(of_all.max(axis=1), of_the_open.max(axis=1)) >= 1 / risk) & (n_open > 0))


def _chained(by_cut: Array, starts: Array) -> Array:
    """Return the wealth by cut and step, adjusted for the choice among the cuts.

    Every cut starts a fixed sequence of tests toward lower ones (Learn then Test: Angelopoulos and others, 2021), with
    its share of the wealth. A sequence is worth its poorest test so far. For a cut that misses the target, their sum is
    at most that of each sequence's first such cut, which is one fair bet whichever cut is chosen.
    """
    poorest, chained = by_cut.copy(), np.empty_like(by_cut)
    for cut in range(len(by_cut)):
        np.minimum(poorest[:cut], poorest[cut], out=poorest[:cut])
        chained[cut] = starts[: cut + 1] @ poorest[: cut + 1]
    return chained


def _start_shares(n_rows: Array, stated_errors: Array) -> Array:
    """Return the cuts' shares of the wealth: most where their rows' own confidence promises the most evidence.

    `stated_errors` are as a share of those allowed.
    """
    promise = n_rows * np.maximum(1 - stated_errors, 0) ** 2 + TINY
    return np.asarray(_EVEN_SHARE / len(n_rows) + (1 - _EVEN_SHARE) * promise / promise.sum())


def _measured_errors(cuts: Array, confidence: Array, is_wrong: Array, sample: Sample) -> tuple[Array, Array]:
    """Return the weighted rate of errors among the sample's rows at or above each cut, and their number of draws."""
    order = np.argsort(-confidence, kind="stable")
    ends, weights = np.searchsorted(-confidence[order], -cuts, side="right"), sample.weights.rows
    wrong, total, n_draws = (
        np.append(0, np.cumsum(values[order]))[ends] for values in (weights * is_wrong, weights, sample.measures)
    )
    return wrong / np.maximum(total, TINY), n_draws


def _needed(
    cuts: Array, expected: Array, size: Array, room: Array, hoped: float, allowed: float, risk: float
) -> ChecksNeeded:
    """Plan for the cut that would pass soonest at the `expected` errors, with at most half of its rows checked."""
    totals = np.geomspace(10, 10_000, 60)[:, None]
    right, wrong = (totals * (1 - expected))[..., None], (totals * expected)[..., None]
    # About half of the wealth reaches a good cut.
    passes = wealth(Tally(right, wrong, wrong), allowed)[..., 0] / 2 >= 1 / risk
    passes &= (totals > size) & (totals - size < room / 2)
    if not passes.any():
        return ChecksNeeded()
    more = np.where(passes, totals - size, np.inf).min(axis=0)
    # Among cuts that take about as long, the lowest accepts most.
    best = np.argmax(more <= 1.25 * more.min() + 10)
    return ChecksNeeded(int(np.ceil(more[best] / 10) * 10), float(min(cuts[best], hoped)))
