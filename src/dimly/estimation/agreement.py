"""How many of the rows that were never asked would differ from fixed predictions. It may be looked at after each."""

from bisect import bisect_left

import numpy as np
from scipy.special import logsumexp

from dimly.arrays import Array

# Each bet is that the true count is this share of the count under test.
_BETS = np.linspace(0.1, 0.9, 9)[:, None]
# On average the bound lies this many standard errors above the count.
_ERRORS = 2.6


def most_differing(differs: Array, sizes: Array, is_drawn: Array, n_rows: int, risk: float = 0.05) -> int:
    """An upper bound, from the questions in the order of their asking. It is ever too low with the chance `risk`.

    Each question stands for `sizes` identical rows, out of `n_rows` at the start. One that `is_drawn` was taken from
    those left, in proportion to its size; the others were chosen in any way. A count is ruled out once a bet against
    it has grown 1 / `risk` times (sampling without replacement: Waudby-Smith and Ramdas, 2020).

    Examples
    --------
    >>> most_differing(np.arange(200) % 50 == 0, np.ones(200), np.ones(200, dtype=bool), 2000)
    112
    """
    left = (n_rows - np.cumsum(sizes) + sizes)[is_drawn]
    to_be_found = np.cumsum((differs * sizes)[::-1])[::-1][is_drawn]

    def is_ruled_out(count: int) -> bool:
        share = np.minimum((count + to_be_found) / left, 1 - 1e-12)
        gains = np.log(np.where(differs[is_drawn], _BETS, (1 - _BETS * share) / (1 - share)))
        return bool(np.any(logsumexp(gains.cumsum(axis=1), axis=0) >= np.log(len(_BETS) / risk)))

    return max(bisect_left(range(round(n_rows - sizes.sum()) + 1), True, key=is_ruled_out) - 1, 0)


def share_to_draw(expected: Array, allowed: float) -> Array:
    """About what share must be drawn to show that at most `allowed` of the rest differ, where `expected` do."""
    shares = np.geomspace(1e-5, 1, 300)[:, None]
    left = expected * (1 - shares)
    bounds = left + _ERRORS * np.sqrt((left + allowed) / 2 * (1 - shares) / shares)
    return np.asarray(shares[np.argmax(bounds <= allowed, axis=0), 0])
