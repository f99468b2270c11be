"""Which rows of a new file repeat earlier rows, where no id says so.

Identical rows are not always repeats: short texts and rows of a few categories recur by chance.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dimly.arrays import Array

# An overlap that chance would bring about less often than this means that the rows were sent again.
_BY_CHANCE = 1e-3


def row_hashes(frame: Any) -> Array:
    """Return a hash of each row's values."""
    as_text = frame.astype(object).map(str, na_action="ignore")
    return np.asarray(pd.util.hash_pandas_object(as_text, index=False))


def matching_copies(old: Array, new: Array) -> Array:
    """Return each new row's position among the old ones, or -1. The second copy of a row meets the second."""
    numbered = [pd.MultiIndex.from_arrays([rows, pd.Series(rows).groupby(rows).cumcount()]) for rows in (old, new)]
    return np.asarray(numbered[0].get_indexer(numbered[1]))


def find_repeats(old: Array, new: Array) -> Array:
    """Return the position of the old row that each new row repeats, or -1 where chance explains the overlap."""
    if _share_unique_rows(old, new):
        return matching_copies(old, new)
    positions = np.full(len(new), -1)
    if (start := _start_of_run(old, new)) >= 0:
        positions[start : start + len(old)] = np.arange(len(old))
    elif (start := _start_of_run(new, old)) >= 0:
        positions[:] = start + np.arange(len(new))
    return positions


def _share_unique_rows(old: Array, new: Array) -> bool:
    """Test whether the rows that occur once among the old ones come again more often than chance explains."""
    values, counts = np.unique(old, return_counts=True)
    # Good and Turing: the chance that a fresh row equals one that was seen once.
    chance = min((2 * np.sum(counts == 2) + 1) / max(len(old), 1), 1)
    return bool(stats.binom.sf(np.isin(values[counts == 1], new).sum() - 1, len(new), chance) < _BY_CHANCE)


def _start_of_run(run: Array, rows: Array) -> int:
    """Return where `run` stands in `rows`, in its own order, or -1 if it does not or if chance explains it."""
    offset = rows.tobytes().find(run.tobytes())
    if offset < 0 or not len(run):
        return -1
    log_chance = np.log(pd.Series(rows).value_counts(normalize=True)[run]).sum() + np.log(len(rows))
    return offset // rows.itemsize if log_chance < np.log(_BY_CHANCE) else -1
