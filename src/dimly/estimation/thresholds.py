"""The confidence from which rows can be accepted unchecked, with a guarantee on their accuracy."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, logsumexp

from dimly.arrays import Array
from dimly.estimation.means import filled, weights_of
from dimly.estimation.sample import Sample

# Thresholds are tried at this many quantiles of the confidence, and written with this many digits.
_STEPS, _DIGITS = 200, 6
# Sequences start so far from the fewest checks that could pass to all of them, on a log scale.
_STARTS = (0.25, 0.5, 0.8)
# A start is tested by bets that the rows make these shares of the errors allowed.
_BETS = (0.2, 0.45)
# Each start gets this share of the risk, which is over a third since they share most of their checks.
_AT_A_START = 0.55
# A sequence that has started goes on at this share of the risk.
_ONWARD = 0.7
# In a plan, the confidence counts as so many checks. It hopes for rows that make this share of the errors allowed.
_PLANNING_PRIOR, _HOPED_ERRORS = 20, 0.8


class Threshold(NamedTuple):
    """The rows that are at least so sure are `accuracy` right on `n` checks, and at least `lower` in truth."""

    confidence: float
    accuracy: float
    lower: float
    n: int
    # The confidence down to which further checks may take it.
    hoped: float


class ChecksNeeded(NamedTuple):
    """About how many more checks of the rows that are at least so sure should do; None where none would."""

    more: int | None = None
    hoped: float = np.nan


def threshold(
    confidence: Array, right: Array, sample: Sample, target: float, risk: float = 0.05, among: Array | None = None
) -> Threshold | ChecksNeeded:
    """The lowest confidence from which the rows are `target` right. The claim is false with at most the chance `risk`.

    A few thresholds get a test that stays valid however often it is looked at. From the lowest of them that passes,
    the next are tested until one fails, which costs nothing for their number (Learn then Test: Angelopoulos and
    others, 2021).
    A skip counts as wrong, and rows that had no chance are left out.

    Parameters
    ----------
    confidence : Of every row, found without its answer.
    right : Whether each of `sample.checked` is right.
    among : Which of all the rows may be accepted.

    Examples
    --------
    >>> confidence, sample = np.linspace(0, 1, 1001), Sample.of(np.arange(0, 1001, 2), chance=0.5, n_rows=1001)
    >>> threshold(confidence, confidence[sample.checked] > 0.5, sample, target=0.95).confidence
    0.49
    """
    among = ~sample.is_unreached if among is None else among & ~sample.is_unreached
    if not among.any():
        return ChecksNeeded()
    quantiles = np.quantile(confidence[among], np.linspace(1, 0, _STEPS + 1), method="lower")
    cuts = np.unique(np.floor(quantiles * 10**_DIGITS + 1e-6) / 10**_DIGITS)[::-1]
    sure = np.where(among, confidence, -1)[sample.rows]
    accuracy, size, n = _above(cuts, sure, filled(right, sample, 0), sample, target)
    ranked = -np.sort(-confidence[among])
    n_above = np.maximum(np.searchsorted(-ranked, -cuts, side="right"), 1)
    expected = (accuracy * size + _PLANNING_PRIOR * np.cumsum(ranked)[n_above - 1] / n_above) / (size + _PLANNING_PRIOR)
    hoped = cuts[1 - expected <= _HOPED_ERRORS * (1 - target)].min(initial=np.inf)
    starts = _starts(_above(cuts, sure, np.ones(len(sure)), sample, target)[1], target, risk)
    if (opened := starts[_is_shown(accuracy, size, target, risk)[starts]]).size:
        lower = _lower(accuracy, size, _ONWARD * risk if len(starts) > 1 else risk)
        last = opened[-1] + int(np.argmin(np.append(lower[opened[-1] :] >= target, False))) - 1
        return Threshold(
            float(cuts[last]), float(accuracy[last]), float(lower[last]), int(n[last]), min(hoped, cuts[last])
        )
    some = slice(None, None, -1 - len(cuts) // 20)
    return _needed(cuts[some], expected[some], size[some], (n_above - n)[some], hoped, target, risk)


def _starts(size: Array, target: float, risk: float) -> Array:
    """The cuts to start from, by the number of checks above each. They do not depend on the answers."""
    fewest = min(np.log(risk / len(_STARTS)) / np.log(target), size.max())
    return (
        np.unique([np.argmax(size >= fewest * (size.max() / fewest) ** step - 1e-9) for step in _STARTS])
        if fewest
        else np.zeros(1, dtype=int)
    )


def _above(cuts: Array, sure: Array, right: Array, sample: Sample, target: float) -> tuple[Array, Array, Array]:
    """For the checks at or above each cut: their accuracy, their effective sample size, and their number.

    The effective size is that of a uniform sample with the same variance, were the accuracy only the target.
    """
    order = np.argsort(-sure, kind="stable")
    (weights, variances), right = (one[order] for one in weights_of(sample, new_rows=True)), right[order]
    ends = np.searchsorted(-sure[order], -cuts, side="right")

    def totals(values: Array) -> Array:
        return np.asarray(np.append(0, np.cumsum(values))[ends])

    total = np.maximum(totals(weights), 1e-9)
    accuracy = totals(weights * right) / total
    seen = totals(variances * right**2) - 2 * accuracy * totals(variances * right) + accuracy**2 * totals(variances)
    # Errors that went unseen are likelier in rows that stand for many, in proportion to that.
    heaviest = totals(variances**2 / np.maximum(weights, 1e-9)) / np.maximum(totals(variances), 1e-9)
    gap = np.maximum(accuracy - target, 1e-9)
    variance = target * (seen / total**2 / np.maximum(accuracy, 1e-9) + heaviest / total * gap)
    n = totals(sample.measures[order])
    return accuracy, np.where(n > 0, np.minimum(target * (1 - target) / np.maximum(variance, 1e-12), n), 0), n


def _is_shown(accuracy: Array, size: Array, target: float, risk: float) -> Array:
    """Whether the checks are so much likelier under the bets' accuracies, on average, than at the target.

    Such a bet may be looked at after every check (Ville's inequality; Waudby-Smith and Ramdas, 2024).
    """
    right, wrong = accuracy * size, np.maximum(1 - accuracy, 0) * size
    gains = [right * np.log((1 - bet * (1 - target)) / target) + wrong * np.log(bet) for bet in _BETS]
    return np.asarray(logsumexp(gains, axis=0) >= np.log(len(_BETS) / (_AT_A_START * risk)))


def _lower(accuracy: Array, size: Array, level: float) -> Array:
    """Clopper and Pearson's one-sided limit."""
    return np.asarray(np.nan_to_num(betaincinv(accuracy * size, np.maximum(1 - accuracy, 0) * size + 1, level)))


def _needed(
    cuts: Array, expected: Array, size: Array, room: Array, hoped: float, target: float, risk: float
) -> ChecksNeeded:
    """The cut that would pass soonest if further checks went as expected, with at most half of its rows checked."""
    totals = np.geomspace(10, 10_000, 60)[:, None]
    passes = _is_shown(expected, totals, target, risk) & (totals > size) & (totals - size < room / 2)
    if not passes.any():
        return ChecksNeeded()
    more = np.where(passes, totals - size, np.inf).min(axis=0)
    # Among cuts that take about as long, the lowest accepts most.
    best = np.argmax(more <= 1.25 * more.min() + 10)
    return ChecksNeeded(int(np.ceil(more[best] / 10) * 10), float(min(cuts[best], hoped)))
