"""Measuring how much less rows tell when similar ones arrive together, as the tickets of one outage do.

The rows are cut into consecutive blocks. With independent rows, a trait's count differs between neighbouring blocks
by a binomial amount. The factor by which it differs more is the design effect: so many rows are worth one. Only
neighbours are compared, so a lasting change, or a sorted file, is not taken for bursts.
"""

import numpy as np

from dimly.arrays import Array

# The longest burst that is allowed for, and so the rows of a block. A longer one is a change.
LONGEST_BURST = 25
# Independent rows reach this mean design effect only rarely.
_BURSTY = 1.5
# One run of other rows has two edges. It is what drift looks like, so it alone does not make the rows bursty.
_EDGES_OF_A_RUN = 2


def whole_blocks(n_rows: int) -> list[slice]:
    """Return the rows of each block. A last, shorter block is left out."""
    return [slice(end - LONGEST_BURST, end) for end in range(LONGEST_BURST, n_rows + 1, LONGEST_BURST)]


def design_effects(block_counts: dict[int, Array]) -> dict[int, float]:
    """Return each column's design effect, or nothing where no column shows bursts.

    `block_counts` has, for each column, the rows with each of its traits, by block and trait. A column gets the
    largest effect among its traits, since that of one trait is too noisy to rely on.
    """
    effects, is_bursty = {}, False
    for column, counts in block_counts.items():
        if len(counts) <= _EDGES_OF_A_RUN + 1:
            return {}
        mean = counts.mean(axis=0)
        binomial_variance = mean * (1 - mean / LONGEST_BURST)
        if (varies := binomial_variance > 0).any():
            steps = np.diff(counts[:, varies], axis=0) ** 2 / 2
            usual_steps = np.sort(steps.sum(axis=1))[:-_EDGES_OF_A_RUN]
            is_bursty |= usual_steps.mean() > _BURSTY * binomial_variance.sum()
            excess = np.max(steps.mean(axis=0) / binomial_variance[varies]) - 1
            # A burst that straddles two blocks raises both, so their difference shows half of the excess.
            effects[column] = float(np.clip(1 + 2 * excess, 1, LONGEST_BURST))
    return effects if is_bursty else {}


def count_nearby(rows: Array, tokens: Array) -> Array:
    """Count, for each token of a row, the rows with that token that could be in the same burst, itself included."""
    keys = tokens * (rows.max(initial=0) + 2 * LONGEST_BURST) + rows
    ordered = np.sort(keys)
    return np.asarray(ordered.searchsorted(keys + LONGEST_BURST) - ordered.searchsorted(keys - LONGEST_BURST, "right"))
