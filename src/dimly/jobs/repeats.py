"""Find the rows of a new file that repeat earlier rows, when there are no ids.

Identical rows are not always repeats: short texts and rows of a few categories recur by chance.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dimly.arrays import Array

# An overlap with a p-value below this means that the same rows were supplied again.
_SIGNIFICANCE_LEVEL = 1e-3


def row_hashes(frame: Any) -> Array:
    """Return a hash of each row's values."""
    as_text = frame.astype(object).map(str, na_action="ignore")
    return np.asarray(pd.util.hash_pandas_object(as_text, index=False))


def matching_copies(old: Array, new: Array) -> Array:
    """Return each new row's position among the old rows, or -1, given the hashes of both.

    Duplicates are matched in order, so the second copy of a new row matches the second copy of the old row.
    """
    numbered = [pd.MultiIndex.from_arrays([rows, pd.Series(rows).groupby(rows).cumcount()]) for rows in (old, new)]
    return np.asarray(numbered[0].get_indexer(numbered[1]))


def find_repeats(old: Array, new: Array) -> Array:
    """Return the position of the old row that each new row repeats, or -1, given the hashes of both.

    All positions are -1 if chance can explain the overlap. Chance is ruled out if many unique rows recur, or if one
    file occurs in the other as an unbroken run.
    """
    if _unique_rows_recur(old, new):
        return matching_copies(old, new)
    positions = np.full(len(new), -1)
    if (start := _start_of_run(old, new)) >= 0:
        positions[start : start + len(old)] = np.arange(len(old))
    elif (start := _start_of_run(new, old)) >= 0:
        positions[:] = start + np.arange(len(new))
    return positions


def _unique_rows_recur(old: Array, new: Array) -> bool:
    """Return whether rows that are unique in `old` recur in `new` more often than chance explains."""
    values, counts = np.unique(old, return_counts=True)
    # The Good-Turing estimate of the probability that a fresh row equals one that was seen once.
    chance = min((2 * np.sum(counts == 2) + 1) / max(len(old), 1), 1)
    return bool(stats.binom.sf(np.isin(values[counts == 1], new).sum() - 1, len(new), chance) < _SIGNIFICANCE_LEVEL)


def _start_of_run(run: Array, rows: Array) -> int:
    """Return where `run` starts as a contiguous block in `rows`, or -1 if it is absent or could be a coincidence."""
    offset = rows.tobytes().find(run.tobytes())
    if offset < 0 or not len(run):
        return -1
    log_chance = np.log(pd.Series(rows).value_counts(normalize=True)[run]).sum() + np.log(len(rows))
    return offset // rows.itemsize if log_chance < np.log(_SIGNIFICANCE_LEVEL) else -1
