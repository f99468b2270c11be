"""The sequential test behind every guarantee. It may be looked at after each draw.

To show that fewer than a share m of the rows are wrong, it bets on each drawn row being right. The wealth starts at 1.
With the bet b, a right row multiplies it by `1 + b u m / (1 - m)`, and a wrong one by `1 - b u`. A row's weight u
is the least chance that any row in question had in that draw, over its own chance. So the expected factor is at most 1
if at least the share m is wrong, wherever those rows lie. By Ville's inequality the wealth then ever reaches 1 / risk
with at most the chance `risk`. See Waudby-Smith and Ramdas, *Estimating means of bounded random variables by betting*
(2024).
"""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.estimation.means import filled
from dimly.estimation.sample import Sample

RISK = 0.05
# The bets, each with its share of the wealth. The smallest needs many draws, which then make up for its small share.
# Any others would have the same risk, and only differ in power.
_BETS = {0.1: 0.08, 0.3: 0.23, 0.55: 0.23, 0.75: 0.23, 0.92: 0.23}
# A logarithm of the wealth is cut off here, long after it has decided anything, so that it cannot overflow.
_EXTREME = 100


class Tally(NamedTuple):
    """By step of draws, along the last axis: the right and the wrong rows' weights, and the latter's squares."""

    right: Array
    wrong: Array
    wrong_squares: Array

    @classmethod
    def of(cls, is_wrong: Array, weights: Array | float = 1.0) -> "Tally":
        """Return a step for each draw."""
        return cls(weights * (1.0 - is_wrong), weights * (1.0 * is_wrong), weights**2 * (1.0 * is_wrong))


def wealth(tally: Tally, error_rate: Array | float) -> Array:
    """Return the wealth after each step: the evidence against at least this rate of errors.

    `error_rate` is among the rows that the step could draw. The result is exact for weights of 1. For smaller ones
    it is a lower bound (Fan, Grama and Liu, 2015), which needs only the tally's sums.

    Examples
    --------
    >>> all_right = Tally.of(np.zeros(100, dtype=bool))
    >>> int(np.argmax(wealth(all_right, error_rate=0.05) >= 1 / RISK)) + 1
    83
    """
    rate, total = np.clip(error_rate, 0, 1 - 1e-12), np.zeros(tally.right.shape)
    odds = rate / (1 - rate)
    for bet, share in _BETS.items():
        gains = tally.right * np.log1p(bet * odds) - bet * tally.wrong + (bet + np.log1p(-bet)) * tally.wrong_squares
        total += share * np.exp(np.cumsum(gains, axis=-1).clip(-_EXTREME, _EXTREME))
    return total


def log_wealth_by_draw(losses: Array, weights: Array, mean_loss: Array) -> Array:
    """Return the logarithm of `wealth` after each draw, exactly, for losses anywhere from 0 to 1.

    It is the evidence against at least this `mean_loss` among the rows left, which has the draws on its last axis.
    """
    mean_loss = np.clip(mean_loss, 0, 1 - 1e-12)
    gains = weights * (mean_loss - losses) / (1 - mean_loss)
    parts = [np.log(share) + np.cumsum(np.log1p(bet * gains), axis=-1) for bet, share in _BETS.items()]
    return np.asarray(np.logaddexp.reduce(parts))


def is_contradicted(right: Array, sample: Sample, among: Array, target: float) -> bool:
    """Return whether the checks show the rows `among` to be less than `target` right.

    The test then bets on errors. `right` is for `sample.checked`. Only drawn rows count, and a skip does not.
    """
    if not (drawn := among[sample.rows] & sample.measures).any():
        return False
    is_right = filled(right, sample, 1)
    weights = sample.weights.rows[drawn]
    return bool(wealth(Tally.of(is_right[drawn], weights / weights.max()), target)[-1] >= 1 / RISK)
