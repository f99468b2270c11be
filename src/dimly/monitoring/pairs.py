"""`TraitPairs`: how often traits of two different columns come in one row, which shows how the columns go together."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array

# These bound the time, and the size of the model's file.
_MOST_TRAITS, _MOST_PAIRS = 900, 5000


class CommonTraits(NamedTuple):
    """Whether each row has each trait; and for each trait, the position of its column."""

    indicators: Array
    columns: Array


@stored("trait_pairs")
@dataclass(frozen=True)
class TraitPairs:
    """Pairs of `CommonTraits`, and the training rows that have both of each.

    Attributes
    ----------
    traits : The numbers of the traits that are paired.
    pairs : Two lines, of places in `traits`.
    n_candidates : How many pairs these were chosen from. The test allows for that choice.
    """

    traits: Array = field(default_factory=lambda: np.zeros(0, dtype=int))
    pairs: Array = field(default_factory=lambda: np.zeros((2, 0), dtype=int))
    counts: Array = field(default_factory=lambda: np.zeros(0, dtype=int))
    n_candidates: int = 0

    @classmethod
    def of(cls, common: CommonTraits) -> "TraitPairs":
        """Count all pairs from different columns or, in a wide table, those that are furthest from independent."""
        shares = common.indicators.mean(axis=0)
        traits = np.flatnonzero((shares > 0) & (shares < 1))
        if len(np.unique(common.columns[traits])) < 2:
            return cls()
        traits = np.sort(np.random.default_rng(0).permutation(traits)[:_MOST_TRAITS])
        columns, together = common.columns[traits], _together(common.indicators[:, traits])
        first, second = np.nonzero(columns[:, None] < columns)
        counts = together[first, second]
        dependence = np.abs(counts / len(common.indicators) - shares[traits][first] * shares[traits][second])
        kept = np.argsort(-dependence, kind="stable")[:_MOST_PAIRS]
        return cls(traits, np.array([first[kept], second[kept]], np.int16), counts[kept].astype(np.int16), len(counts))

    def count_in(self, common: CommonTraits) -> Array:
        """Count the rows that have both traits of each pair."""
        return np.asarray(_together(common.indicators[:, self.traits])[*self.pairs])


def _together(indicators: Array) -> Array:
    values = indicators.astype(np.float32)
    return np.asarray(values.T @ values, dtype=np.int64)
