"""The sampling design of the checks: which rows were asked, with what probability, and the weights that follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array, indices_by_key

# The number of randomly drawn checks that it takes to correct an estimate, and to confirm a result.
MIN_CHECKS, CONFIRMING_CHECKS = 20, 30
# A round's smallest draw weights are recorded for this many quantile bands of confidence.
N_BANDS = 20


def confidence_bands(confidence: Array) -> Array:
    """Return each row's quantile band of confidence, from 0 (the most confident rows) to `N_BANDS - 1`."""
    edges = np.quantile(confidence, np.linspace(0, 1, N_BANDS + 1)[1:-1], method="lower")
    return np.asarray(N_BANDS - 1 - np.searchsorted(edges, confidence))


def combine_groupings(first: Array | int, second: Array | int) -> Array:
    """Return one group number per row for the combination of two groupings, numbered in sorted order."""
    return np.asarray(np.unique(first * (np.max(second) + 1) + second, return_inverse=True)[1])


class Weights(NamedTuple):
    """For each row of a sample: the number of `rows` that it stands for, and the `variance` that it adds to a total."""

    rows: Array
    variance: Array


class SamplingPriorities(NamedTuple):
    """What decides which rows are most useful to draw for checking. Each array covers all rows.

    `confidence` is the probability of each row's label. `deciding` marks the rows that more checks could get accepted
    unchecked. `focus` has the probability of one class of interest, and a mask of the rows labelled with it.
    """

    confidence: Array
    deciding: Array | None = None
    focus: tuple[Array, Array] | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that a person was asked to check, and how each was sampled.

    Rows are either drawn at random, in rounds, or picked. A round draws only among rows that are in no earlier round.

    Attributes
    ----------
    rows : The positions of the asked rows in the table.
    round : The round that drew each row. For a picked row, the first round that could not draw it any more.
    chance : Each row's inclusion probability in its round; 0 for a picked row.
    answered : Whether each row was answered; False for a skip.
    cohort : A group number for every row of the table, shared by the rows that the same rounds could draw.
    inflation : A factor on the variances, for values that are themselves uncertain.
    least_weights : For each round that drew its rows one at a time, in the order of `rows`: the smallest draw
        weight of any row in each band of confidence or a more confident one.
    draw_weights : Each row's draw weight in such a round, to which its probability of being drawn is proportional.
        Draw weights are comparable only within a cohort. The inverse-probability weights are `weights`.
    stated_chances : The first round's inclusion probability for every row of the table, or None if unknown.
    is_restricted : Whether a row's round could draw only some rows, such as those on which two voters differ.
    reach : A group number for every row of the table, shared by the rows that the same restricted rounds could draw.
    """

    rows: Array
    round: Array
    chance: Array
    answered: Array
    cohort: Array
    inflation: float = 1.0
    least_weights: Mapping[int, Array] = field(default_factory=dict)
    draw_weights: Array | float = 1.0
    stated_chances: Array | None = None
    is_restricted: Array | bool = False
    reach: Array | int = 0

    @classmethod
    def of(cls, rows: Array, chance: Array | float, n_rows: int) -> "Sample":
        """Build a sample of one round, in which `rows` were drawn with the probability `chance` and all answered."""
        first = np.zeros(len(rows), dtype=int)
        return cls(rows, first, first + np.asarray(chance, dtype=float), first == 0, np.zeros(n_rows, dtype=int))

    def followed_by(self, later: "Sample") -> "Sample":
        """Return this sample followed by the rounds of `later`.

        A row in both keeps its entry in this sample, unless it was only picked here and was drawn and answered in
        `later`.
        """
        is_kept = (self.chance > 0) | ~np.isin(self.rows, later.rows[later.answered & (later.chance > 0)])
        is_new = ~np.isin(later.rows, self.rows[is_kept])
        shift = self.round.max(initial=0) + 1
        first = self.rows, self.round, self.chance, self.answered, self.draw_weights, self.is_restricted
        second = later.rows, later.round + shift, later.chance, later.answered, later.draw_weights, later.is_restricted
        pairs = zip(np.broadcast_arrays(*first), np.broadcast_arrays(*second), strict=True)
        rows, rounds, chance, answered, weights, restricted = (np.append(a[is_kept], b[is_new]) for a, b in pairs)
        least_weights = {
            **self.least_weights,
            **{number + shift: bands for number, bands in later.least_weights.items()},
        }
        cohort, reach = combine_groupings(self.cohort, later.cohort), combine_groupings(self.reach, later.reach)
        return Sample(
            rows, rounds, chance, answered, cohort, 1.0, least_weights, weights, self.stated_chances, restricted, reach
        )

    @cached_property
    def unrestricted(self) -> "Sample":
        """The sample with the rows of restricted rounds marked as picked, since a test of all rows cannot use them."""
        chance = np.where(self.is_restricted, 0, self.chance)
        return replace(self, chance=chance, is_restricted=False, reach=0) if np.any(self.is_restricted) else self

    @cached_property
    def stratum(self) -> Array:
        """A group number for every row, shared by the rows that exactly the same rounds could draw."""
        return combine_groupings(self.cohort, self.reach) if np.any(self.is_restricted) else self.cohort

    def with_picked(self, rows: Array) -> "Sample":
        """Return the sample with the given rows marked as picked instead of randomly drawn."""
        return replace(self, chance=np.where(np.isin(self.rows, rows), 0, self.chance))

    def subsample(self, rows: Array) -> "Sample":
        """Return the subsample that keeps the answers on only the given rows, and all skips.

        The inclusion probabilities are scaled down to match. The rows must have been chosen without seeing the answers.
        """
        is_kept = np.isin(self.rows, rows)
        if is_kept[self.answered].all():
            return self
        n_drawn, n_kept = (
            np.bincount(self.round, among) for among in (self.is_random_check, self.is_random_check & is_kept)
        )
        share = n_kept / np.maximum(n_drawn, 1)
        chance = self.chance * np.where(self.answered, share[self.round], share[self.round] > 0)
        positions = np.flatnonzero(is_kept | ~self.answered)
        return replace(
            self,
            rows=self.rows[positions],
            round=self.round[positions],
            chance=chance[positions],
            answered=self.answered[positions],
            draw_weights=np.broadcast_to(self.draw_weights, len(self.rows))[positions],
            is_restricted=np.broadcast_to(self.is_restricted, len(self.rows))[positions],
            stated_chances=None if self.stated_chances is None else self.stated_chances * share[0],
        )

    @property
    def n_rows(self) -> int:
        """The number of rows in the whole table, sampled or not."""
        return len(self.cohort)

    @cached_property
    def checked(self) -> Array:
        """The positions of the answered rows. The estimators take one value for each, in this order."""
        return np.asarray(self.rows[self.answered])

    @property
    def is_random_check(self) -> Array:
        """A mask of the sample's rows that were both randomly drawn and answered."""
        return np.asarray(self.answered & (self.chance > 0))

    @cached_property
    def is_unreached(self) -> Array:
        """A mask over all rows of those that are outside the sample, in a stratum from which nothing was drawn."""
        unreached = ~np.isin(self.stratum, self.stratum[self.rows[self.chance > 0]])
        unreached[self.rows] = False
        return unreached

    def is_oversampled(self, rows: Array) -> bool:
        """Return whether the masked rows have far more checks than random sampling explains, as a pilot's rows do."""
        weights, variances = (values[rows[self.rows]].sum() for values in self.weights)
        return bool(weights - 3 * np.sqrt(variances) > rows.sum() + 1e-6)

    @cached_property
    def weights(self) -> Weights:
        """The sampling weight of each of the sample's rows, and the variance that it adds to a total.

        Each round estimates a stratum's total as the rows known before it, plus its draws divided by their inclusion
        probabilities. That is unbiased whatever the earlier answers were. The rounds are averaged so that uniformly
        drawn rows all get the same weight (Farquhar, Gal and Rainforth, 2021), and scaled to the stratum's size.
        """
        weights, variance, sizes = np.ones(len(self.rows)), np.zeros(len(self.rows)), np.bincount(self.stratum)
        for members in indices_by_key(self.stratum[self.rows]):
            size, chance = sizes[self.stratum[self.rows[members[0]]]], self.chance[members]
            if not (is_drawn := chance > 0).any() or len(members) == size:
                continue
            round_index = np.unique(self.round[members], return_inverse=True)[1]
            n_drawn, n_left = np.bincount(round_index, is_drawn), size - np.cumsum(np.bincount(round_index))
            round_share = n_drawn / np.maximum(n_left * (n_left + n_drawn), 1e-9)
            round_share /= round_share.sum()
            weight_as_known = np.cumsum(round_share[::-1])[::-1][round_index] - is_drawn * round_share[round_index]
            weight_as_drawn = np.divide(round_share[round_index], chance, out=np.zeros(len(members)), where=is_drawn)
            weight_as_drawn *= (size - weight_as_known.sum()) / weight_as_drawn.sum()
            weights[members], variance[members] = weight_as_known + weight_as_drawn, weight_as_drawn**2 * (1 - chance)
        return Weights(weights, variance)
