"""`Sample`: all that any figure may know of the checks, and how many rows each check stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dimly.arrays import Array, split_by

# It takes so many drawn checks to correct an estimate, and so many to confirm a result.
LEAST_CHECKS, CONFIRMING_CHECKS = 20, 30
# A design is recorded for this many equal bands of confidence.
N_BANDS = 20


def confidence_bands(confidence: Array) -> Array:
    """Return the band of each row's confidence. Band 0 has the surest rows."""
    edges = np.quantile(confidence, np.linspace(0, 1, N_BANDS + 1)[1:-1], method="lower")
    return np.asarray(N_BANDS - 1 - np.searchsorted(edges, confidence))


def crossed(first: Array | int, second: Array | int) -> Array:
    """Number the combinations of two numberings of the rows, in their order."""
    return np.asarray(np.unique(first * (np.max(second) + 1) + second, return_inverse=True)[1])


class Weights(NamedTuple):
    """For each row of a sample: how many rows it stands for, and the variance that its drawing adds to a total."""

    rows: Array
    variance: Array


class Stakes(NamedTuple):
    """What further checks are for, over all rows.

    `deciding` marks the rows that could win an acceptance. `focus` is one class's probability, and whether a
    row is given that class.
    """

    confidence: Array
    deciding: Array | None = None
    focus: tuple[Array, Array] | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows that were put to a person. A round draws among the rows that no earlier round holds.

    Attributes
    ----------
    rows : Their positions.
    round : The round that drew each. For a picked row, the first round that could not draw it any more.
    chance : Each one's chance of being drawn in its round; 0 for a row that was picked.
    answered : False for a skip.
    cohort : Over all rows, a number that is shared by those that the same rounds could draw.
    inflation : What the variances are multiplied by, where the values have an error of their own.
    least_weights : By round, for those that drew their rows one at a time and in this order: the least weight of any
        row in each band of confidence or a surer one.
    draw_weights : In such a round, each row's own weight. Weights compare only within a cohort.
    stated_chances : Over all rows, the chances in the first round, where they are known.
    is_restricted : Whether a row's round could draw only some rows, such as those on which two voters differ.
    reach : Over all rows, a number that is shared by those that the same restricted rounds could draw.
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
        """One round, in which every row was answered."""
        first = np.zeros(len(rows), dtype=int)
        return cls(rows, first, first + np.asarray(chance, dtype=float), first == 0, np.zeros(n_rows, dtype=int))

    def then(self, later: "Sample") -> "Sample":
        """Both samples. A row that is in both keeps its first drawing, or else takes the later one's."""
        own = (self.chance > 0) | ~np.isin(self.rows, later.rows[later.answered & (later.chance > 0)])
        new = ~np.isin(later.rows, self.rows[own])
        shift = self.round.max(initial=0) + 1
        first = self.rows, self.round, self.chance, self.answered, self.draw_weights, self.is_restricted
        second = later.rows, later.round + shift, later.chance, later.answered, later.draw_weights, later.is_restricted
        pairs = zip(np.broadcast_arrays(*first), np.broadcast_arrays(*second), strict=True)
        rows, rounds, chance, answered, weights, restricted = (np.append(a[own], b[new]) for a, b in pairs)
        least = {**self.least_weights, **{number + shift: bands for number, bands in later.least_weights.items()}}
        cohort, reach = crossed(self.cohort, later.cohort), crossed(self.reach, later.reach)
        return Sample(
            rows, rounds, chance, answered, cohort, 1.0, least, weights, self.stated_chances, restricted, reach
        )

    @cached_property
    def unrestricted(self) -> "Sample":
        """The sample with the restricted rounds' rows as picked ones. A test of all rows cannot bet on those."""
        chance = np.where(self.is_restricted, 0, self.chance)
        return replace(self, chance=chance, is_restricted=False, reach=0) if np.any(self.is_restricted) else self

    @cached_property
    def stratum(self) -> Array:
        """Over all rows, a number that is shared by those that the very same rounds could draw."""
        return crossed(self.cohort, self.reach) if np.any(self.is_restricted) else self.cohort

    def with_picked(self, rows: Array) -> "Sample":
        """Where these rows turn out not to have been drawn."""
        return replace(self, chance=np.where(np.isin(self.rows, rows), 0, self.chance))

    def within(self, rows: Array) -> "Sample":
        """Return the sample with the answers on only these rows, which must have been chosen blind to them."""
        is_kept = np.isin(self.rows, rows)
        if is_kept[self.answered].all():
            return self
        drawn, kept = (np.bincount(self.round, among) for among in (self.measures, self.measures & is_kept))
        share = kept / np.maximum(drawn, 1)
        chance = self.chance * np.where(self.answered, share[self.round], share[self.round] > 0)
        own = np.flatnonzero(is_kept | ~self.answered)
        return replace(
            self,
            rows=self.rows[own],
            round=self.round[own],
            chance=chance[own],
            answered=self.answered[own],
            draw_weights=np.broadcast_to(self.draw_weights, len(self.rows))[own],
            is_restricted=np.broadcast_to(self.is_restricted, len(self.rows))[own],
            stated_chances=None if self.stated_chances is None else self.stated_chances * share[0],
        )

    @property
    def n_rows(self) -> int:
        return len(self.cohort)

    @cached_property
    def checked(self) -> Array:
        """The rows that have an answer. Values are given for these, in this order."""
        return np.asarray(self.rows[self.answered])

    @property
    def measures(self) -> Array:
        """Which of the rows were drawn and answered."""
        return np.asarray(self.answered & (self.chance > 0))

    @cached_property
    def is_unreached(self) -> Array:
        """Over all rows: those that are not in the sample, and that no drawn row stands for."""
        unreached = ~np.isin(self.stratum, self.stratum[self.rows[self.chance > 0]])
        unreached[self.rows] = False
        return unreached

    def is_favoured(self, rows: Array) -> bool:
        """Return whether these rows hold far more of the checks than chance explains, as those of a pilot do."""
        weights, variances = (values[rows[self.rows]].sum() for values in self.weights)
        return bool(weights - 3 * np.sqrt(variances) > rows.sum() + 1e-6)

    @cached_property
    def weights(self) -> Weights:
        """Each round estimates a stratum's total as the rows known before it, plus its own draws over their chances.

        That is unbiased whatever the earlier answers were. The rounds are averaged so that rows that were all drawn
        uniformly weigh the same (Farquhar, Gal and Rainforth, 2021), and scaled to the stratum's size.
        """
        weights, variance, sizes = np.ones(len(self.rows)), np.zeros(len(self.rows)), np.bincount(self.stratum)
        for own in split_by(self.stratum[self.rows]):
            size, chance = sizes[self.stratum[self.rows[own[0]]]], self.chance[own]
            if not (is_drawn := chance > 0).any() or len(own) == size:
                continue
            number = np.unique(self.round[own], return_inverse=True)[1]
            drawn, left = np.bincount(number, is_drawn), size - np.cumsum(np.bincount(number))
            share = drawn / np.maximum(left * (left + drawn), 1e-9)
            share /= share.sum()
            known = np.cumsum(share[::-1])[::-1][number] - is_drawn * share[number]
            standing = np.divide(share[number], chance, out=np.zeros(len(own)), where=is_drawn)
            standing *= (size - known.sum()) / standing.sum()
            weights[own], variance[own] = known + standing, standing**2 * (1 - chance)
        return Weights(weights, variance)
