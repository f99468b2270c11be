"""An anytime-valid upper bound on how many unasked rows would get an answer that differs from a fixed prediction."""

from bisect import bisect_left

import numpy as np

from dimly.arrays import Array
from dimly.estimation.sequential import RISK, Tally, wealth

# On average the bound lies this many standard errors above the count. It is used only for planning.
_BOUND_STANDARD_ERRORS = 2.6


def most_differing(differs: Array, sizes: Array, is_drawn: Array, n_rows: int, risk: float = RISK) -> int:
    """Return an upper confidence bound on the number of unasked rows whose answer differs from the prediction.

    The bound is the highest count that the sequential test has not ruled out. It may be recomputed after every answer:
    the probability that it is ever too low is at most `risk`.

    The arrays have one entry per question, in the order asked. A question stands for `sizes` identical rows, out of
    `n_rows` at the start. One that `is_drawn` was drawn from the remaining questions in proportion to its size. The
    others may have been chosen in any way.

    Examples
    --------
    >>> most_differing(np.arange(200) % 50 == 0, np.ones(200), np.ones(200, dtype=bool), 2000)
    112
    """
    n_remaining = (n_rows - np.cumsum(sizes) + sizes)[is_drawn]
    n_found_from_here = np.cumsum((differs * sizes)[::-1])[::-1][is_drawn]
    tally = Tally.of(differs[is_drawn])

    def is_ruled_out(count: int) -> bool:
        """Return whether the test has rejected that `count` or more of the unasked rows differ."""
        return bool(np.any(wealth(tally, (count + n_found_from_here) / n_remaining) >= 1 / risk))

    return max(bisect_left(range(round(n_rows - sizes.sum()) + 1), True, key=is_ruled_out) - 1, 0)


def share_to_draw(expected: Array, allowed: float) -> Array:
    """Return roughly the share of rows to draw to show that at most `allowed` of the remaining rows differ.

    There is one share for each entry of `expected`, the number of rows that are expected to differ. It uses a normal
    approximation, and serves only for planning.
    """
    shares = np.geomspace(1e-5, 1, 300)[:, None]
    expected_in_rest = expected * (1 - shares)
    bounds = expected_in_rest + _BOUND_STANDARD_ERRORS * np.sqrt(
        (expected_in_rest + allowed) / 2 * (1 - shares) / shares
    )
    return np.asarray(shares[np.argmax(bounds <= allowed, axis=0), 0])
