"""Estimates the design effect of bursts: runs of similar rows that arrive together, such as one outage's tickets.

The rows are cut into consecutive blocks. With independent rows, a trait's count differs between neighbouring blocks
with binomial variance. The factor by which the variance is larger is the design effect: that many rows are worth one
independent row. Only neighbours are compared, so a lasting change or a sorted file is not mistaken for bursts.
"""

import numpy as np

from dimly.arrays import Array

# The longest burst that is allowed for, in rows, and the size of a block. A longer run counts as drift.
LONGEST_BURST = 25
# Rows come in bursts if the mean design effect is above this, which independent rows rarely reach.
_MIN_DESIGN_EFFECT = 1.5
# A single run of different rows is drift, not burstiness, so the two largest jumps between blocks are ignored.
_EDGES_OF_A_RUN = 2


def whole_blocks(n_rows: int) -> list[slice]:
    """Return slices that cut the rows into blocks of `LONGEST_BURST`. A last, shorter block is left out."""
    return [slice(end - LONGEST_BURST, end) for end in range(LONGEST_BURST, n_rows + 1, LONGEST_BURST)]


def design_effects(block_counts: dict[int, Array]) -> dict[int, float]:
    """Return each column's design effect, or an empty dict if no column shows bursts.

    For each column, `block_counts` has the number of rows with each trait, of shape (blocks, traits). A column gets the
    largest effect among its traits, since the estimate for a single trait is too noisy to rely on.
    """
    effects, is_bursty = {}, False
    for column, counts in block_counts.items():
        if len(counts) <= _EDGES_OF_A_RUN + 1:
            return {}
        mean = counts.mean(axis=0)
        binomial_variance = mean * (1 - mean / LONGEST_BURST)
        if (varies := binomial_variance > 0).any():
            pair_variances = np.diff(counts[:, varies], axis=0) ** 2 / 2
            trimmed_variances = np.sort(pair_variances.sum(axis=1))[:-_EDGES_OF_A_RUN]
            is_bursty |= trimmed_variances.mean() > _MIN_DESIGN_EFFECT * binomial_variance.sum()
            excess = np.max(pair_variances.mean(axis=0) / binomial_variance[varies]) - 1
            # A burst that straddles two blocks raises both, so their difference shows half of the excess.
            effects[column] = float(np.clip(1 + 2 * excess, 1, LONGEST_BURST))
    return effects if is_bursty else {}


def count_nearby(rows: Array, tokens: Array) -> Array:
    """Count, for each (row, token) pair, the rows with that token that are near enough to be in the same burst.

    The count includes the row itself.
    """
    keys = tokens * (rows.max(initial=0) + 2 * LONGEST_BURST) + rows
    ordered = np.sort(keys)
    return np.asarray(ordered.searchsorted(keys + LONGEST_BURST) - ordered.searchsorted(keys - LONGEST_BURST, "right"))
