"""The anytime-valid sequential test (testing by betting) behind every guarantee.

To show that less than a share m of the rows is wrong, the test bets on each drawn row being right. The wealth starts at
1. With the bet b, a right row multiplies it by `1 + b u m / (1 - m)`, and a wrong row by `1 - b u`. A row's weight u is
the smallest sampling probability of any row under test in that draw, divided by the drawn row's. So if at least the
share m is wrong, wherever those rows lie, the expected factor is at most 1. By Ville's inequality, the probability that
the wealth ever reaches `1 / risk` is then at most `risk`, so the result may be looked at after every draw. See
Waudby-Smith and Ramdas, *Estimating means of bounded random variables by betting* (2024).
"""

from typing import NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.estimation.means import fill_skipped
from dimly.estimation.sample import Sample

# The significance level: the largest probability that a guarantee is false.
RISK = 0.05
# Each bet size, with its share of the starting wealth. The smallest bet pays only after many draws, which then make up
# for its small share. Other bets would be equally valid, and differ only in power.
_BETS = {0.1: 0.08, 0.3: 0.23, 0.55: 0.23, 0.75: 0.23, 0.92: 0.23}
# The log wealth is clipped here to prevent overflow. That is far beyond the level at which the test rejects.
_MAX_LOG_WEALTH = 100


class Tally(NamedTuple):
    """The sums of the right rows' weights, the wrong rows' weights, and the wrong rows' squared weights.

    The last axis has one entry per step of the test. A step is one or more draws.
    """

    right: Array
    wrong: Array
    wrong_squares: Array

    @classmethod
    def of(cls, is_wrong: Array, weights: Array | float = 1.0) -> "Tally":
        """Build a tally in which each draw is one step."""
        return cls(weights * (1.0 - is_wrong), weights * (1.0 * is_wrong), weights**2 * (1.0 * is_wrong))


def wealth(tally: Tally, error_rate: Array | float) -> Array:
    """Return the betting wealth (an e-value) after each step, against an error rate of `error_rate` or more.

    `error_rate` is among the rows that the step could draw. The result is exact for weights of 1. For smaller weights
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
        total += share * np.exp(np.cumsum(gains, axis=-1).clip(-_MAX_LOG_WEALTH, _MAX_LOG_WEALTH))
    return total


def log_wealth_by_draw(losses: Array, weights: Array, mean_loss: Array) -> Array:
    """Return the exact log of the betting wealth after each draw, for losses anywhere in [0, 1].

    The wealth is the evidence against a mean loss of `mean_loss` or more among the rows not yet drawn. The last axis of
    `mean_loss` runs over the draws.
    """
    mean_loss = np.clip(mean_loss, 0, 1 - 1e-12)
    gains = weights * (mean_loss - losses) / (1 - mean_loss)
    parts = [np.log(share) + np.cumsum(np.log1p(bet * gains), axis=-1) for bet, share in _BETS.items()]
    return np.asarray(np.logaddexp.reduce(parts))


def is_contradicted(right: Array, sample: Sample, among: Array, target: float) -> bool:
    """Return whether the checks show that the accuracy on the rows marked in `among` is below `target`.

    The sequential test bets on errors here. `right` has one entry per row of `sample.checked`. Only rows that were
    randomly drawn and answered count.
    """
    if not (drawn := among[sample.rows] & sample.is_random_check).any():
        return False
    is_right = fill_skipped(right, sample, 1)
    weights = sample.weights.rows[drawn]
    return bool(wealth(Tally.of(is_right[drawn], weights / weights.max()), target)[-1] >= 1 / RISK)
