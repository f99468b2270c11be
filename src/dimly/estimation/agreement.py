"""How many of the rows that were never asked would differ from fixed predictions. It may be looked at after each."""

from bisect import bisect_left

import numpy as np

from dimly.arrays import Array
from dimly.estimation.sequential import RISK, Tally, wealth

# On average the bound lies this many standard errors above the count. It serves only to plan.
_ERRORS = 2.6


def most_differing(differs: Array, sizes: Array, is_drawn: Array, n_rows: int, risk: float = RISK) -> int:
    """Return the highest count that the sequential test has not ruled out. It is ever too low with the chance `risk`.

    The arrays are for the questions, in the order of their asking. Each stands for `sizes` identical rows, out of
    `n_rows` at the start. One that `is_drawn` was taken from those left, in proportion to its size; the others were
    chosen in any way.

    Examples
    --------
    >>> most_differing(np.arange(200) % 50 == 0, np.ones(200), np.ones(200, dtype=bool), 2000)
    112
    """
    left = (n_rows - np.cumsum(sizes) + sizes)[is_drawn]
    to_be_found = np.cumsum((differs * sizes)[::-1])[::-1][is_drawn]
    tally = Tally.of(differs[is_drawn])

    def is_ruled_out(count: int) -> bool:
        return bool(np.any(wealth(tally, (count + to_be_found) / left) >= 1 / risk))

    return max(bisect_left(range(round(n_rows - sizes.sum()) + 1), True, key=is_ruled_out) - 1, 0)


def share_to_draw(expected: Array, allowed: float) -> Array:
    """Return about what share to draw, to show that at most `allowed` of the rest differ where `expected` do."""
    shares = np.geomspace(1e-5, 1, 300)[:, None]
    left = expected * (1 - shares)
    bounds = left + _ERRORS * np.sqrt((left + allowed) / 2 * (1 - shares) / shares)
    return np.asarray(shares[np.argmax(bounds <= allowed, axis=0), 0])
