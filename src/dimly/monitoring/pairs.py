"""Counts how often traits of two different columns occur in the same row, to detect drift in their dependence."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array

# These limits bound the time taken, and the size of the model's file.
_MAX_TRAITS, _MAX_PAIRS = 900, 5000


class CommonTraits(NamedTuple):
    """A boolean matrix (rows, traits) of which rows have each trait, and the position of each trait's column."""

    indicators: Array
    columns: Array


@stored("trait_pairs")
@dataclass(frozen=True)
class TraitPairs:
    """Pairs of traits from different columns, with the number of training rows that have both.

    Attributes
    ----------
    traits : The indices in `CommonTraits` of the traits that are paired.
    pairs : Indices into `traits`, with the shape (2, pairs).
    n_candidates : The number of pairs that these were selected from, for the multiple-testing correction.
    """

    traits: Array = field(default_factory=lambda: np.zeros(0, dtype=int))
    pairs: Array = field(default_factory=lambda: np.zeros((2, 0), dtype=int))
    counts: Array = field(default_factory=lambda: np.zeros(0, dtype=int))
    n_candidates: int = 0

    @classmethod
    def of(cls, common: CommonTraits) -> "TraitPairs":
        """Count all pairs of traits from different columns or, in a wide table, the most dependent pairs."""
        shares = common.indicators.mean(axis=0)
        traits = np.flatnonzero((shares > 0) & (shares < 1))
        if len(np.unique(common.columns[traits])) < 2:
            return cls()
        traits = np.sort(np.random.default_rng(0).permutation(traits)[:_MAX_TRAITS])
        columns, cooccurrences = common.columns[traits], _count_cooccurrences(common.indicators[:, traits])
        first, second = np.nonzero(columns[:, None] < columns)
        counts = cooccurrences[first, second]
        dependence = np.abs(counts / len(common.indicators) - shares[traits][first] * shares[traits][second])
        kept = np.argsort(-dependence, kind="stable")[:_MAX_PAIRS]
        return cls(traits, np.array([first[kept], second[kept]], np.int16), counts[kept].astype(np.int16), len(counts))

    def count_in(self, common: CommonTraits) -> Array:
        """Count, for each pair, the given rows that have both traits."""
        return np.asarray(_count_cooccurrences(common.indicators[:, self.traits])[*self.pairs])


def _count_cooccurrences(indicators: Array) -> Array:
    """Return the matrix (traits, traits) of the number of rows that have both traits."""
    values = indicators.astype(np.float32)
    return np.asarray(values.T @ values, dtype=np.int64)
