"""`Profile`: how many of a model's own rows have each trait, such as a word or a number above a cut. It has no text.

A model knows its own rows better than new ones. So each trait is counted twice, as the rows are and as if each were
held out, and new rows are expected anywhere between the two.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array
from dimly.features.encoder import Encoder
from dimly.monitoring.bursts import LONGEST_BURST, count_nearby, design_effects, whole_blocks
from dimly.monitoring.familiarity import Familiarity
from dimly.monitoring.pairs import CommonTraits, TraitPairs
from dimly.monitoring.reading import Reading
from dimly.monitoring.tokens import Tokens
from dimly.supervision.target import Target

# This many rows, old or new, show how common each trait is.
SAMPLE_ROWS = 5000
# Confidences above this are all the same to a reader.
_SURE = 0.99
# A trait has moved once its share of the rows has changed by so much.
LEAST_SHIFT = 0.05
# Rarer tokens would only add noise to the search for bursts.
_RARE = 0.01
_BELOW_ALL = -1e300
_LEVELS = np.array([0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 1])
# Cuts lie just beside the quantiles, so that rounding cannot move equal values across.
ASIDE = np.repeat([-1e-6, 1e-6], len(_LEVELS) // 2)
# The levels that part a number's low, middle and high third.
THIRDS = [5, 8]
RARITY, USUALNESS, LENGTH, NUMBER, DISTANCE, CONFIDENCE = (
    "rarity",
    "usualness",
    "length",
    "number",
    "distance",
    "confidence",
)


class Seen(NamedTuple):
    """Rows, and what a model makes of them from their features."""

    rows: Reading
    probabilities: Array
    unfamiliar: Array

    def take(self, rows: Array | slice) -> "Seen":
        return Seen(self.rows[rows], self.probabilities[rows], self.unfamiliar[rows])

    @classmethod
    def joined(cls, parts: Sequence["Seen"]) -> "Seen":
        rows, probabilities, unfamiliar = zip(*parts, strict=True)
        return cls(Reading.joined(rows), np.concatenate(probabilities), np.concatenate(unfamiliar))


def sampled_rows(n_rows: int) -> Array:
    return np.sort(np.random.default_rng(0).choice(n_rows, min(n_rows, SAMPLE_ROWS), replace=False))


@stored("profile")
@dataclass(frozen=True)
class Profile:
    """Counts of `n_rows`. `above` and `given` have a first axis for the two ways of counting.

    Attributes
    ----------
    tokens : By column: the hashes of the words or values that several rows have, in order; and their counts.
    n_numbers, centre : How many of the dense columns are numbers; and the mean of the others, which are vectors.
    cuts, above : Each measure's cuts, and the rows above each.
    given, gaps : The rows that are given each class; and those that lack each number or date.
    has_held_out : Whether the confidence and the classes were known for held-out rows too.
    design_effects : By column, how many of the rows are worth one independent row. Empty unless they came in bursts.
    pairs : How the columns go together.
    """

    n_rows: int = 0
    tokens: dict[int, Array] = field(default_factory=dict)
    n_numbers: int = 0
    centre: Array = field(default_factory=lambda: np.zeros(0))
    cuts: Array = field(default_factory=lambda: np.zeros(0))
    above: Array = field(default_factory=lambda: np.zeros(0))
    given: Array = field(default_factory=lambda: np.zeros(0))
    gaps: Array = field(default_factory=lambda: np.zeros(0))
    n_unfamiliar: int = 0
    has_held_out: bool = False
    design_effects: dict[int, float] = field(default_factory=dict)
    pairs: TraitPairs = field(default_factory=TraitPairs)

    @classmethod
    def of(cls, seen: Seen, held_out: Array | None, target: Target, encoder: Encoder) -> "Profile":
        """Count the traits of a model's training rows, in their order. `held_out` has probabilities for them."""
        tokens = Tokens.by_column(seen.rows)
        counts = {j: np.array(np.unique(found.hash, return_counts=True)) for j, found in tokens.items()}
        vectors = seen.rows.dense[:, encoder.n_dense_numbers : encoder.dense_columns.sum()]
        shared = {j: table[:, table[1] > 1] for j, table in counts.items()}
        profile = cls(len(seen.rows), shared, encoder.n_dense_numbers, vectors.mean(axis=0))
        measures = profile.measures(seen, tokens, target)
        effects = replace(profile, cuts=_cuts_of(measures)).design_effects_of(measures, tokens, encoder)
        # A new row is in none of the training rows' bursts, so a held-out row takes its burst with it.
        left_out = {j: count_nearby(*found) if effects else 1 for j, found in tokens.items()}
        as_new = seen if held_out is None else seen._replace(probabilities=held_out)
        measures_as_new = profile.measures(as_new, tokens, target, left_out)
        profile = replace(profile, cuts=_cuts_of(measures_as_new))
        return replace(
            profile,
            above=np.array([n_above(values, profile.cuts) for values in (measures, measures_as_new)], dtype=np.int16),
            given=np.array([target.decided(rows.probabilities).sum(axis=0) for rows in (seen, as_new)]),
            gaps=seen.rows.gaps.sum(axis=0),
            n_unfamiliar=int(seen.unfamiliar.sum()),
            has_held_out=held_out is not None,
            design_effects=effects,
            pairs=TraitPairs.of(profile.common_traits(measures, tokens, encoder)),
        )

    def counts_of(self, column: int, hashes: Array) -> Array:
        """Return how many training rows have each of these tokens; 0 where one or none does."""
        known, counts = (np.append(line, 0) for line in self.tokens[column])
        places = np.searchsorted(known[:-1], hashes)
        return np.asarray(counts[places] * (known[places] == hashes))

    def measures(
        self, seen: Seen, tokens: dict[int, Tokens], target: Target, left_out: dict[int, Array | int] | None = None
    ) -> Array:
        """Return the rows' measures, by row and in the order of `measure_names`.

        With `left_out` they are the training rows, as if held out: it has the rows to take off each token's count.
        """
        rows, columns = seen.rows, []
        for j, (row, hashes) in tokens.items():
            counts = self.counts_of(j, hashes) - (left_out[j] if left_out else 0)
            length = np.bincount(row, minlength=len(rows))
            totals = (np.bincount(row, values, len(rows)) for values in (counts < 2, np.log(np.maximum(counts, 1))))
            columns += [*(total / np.maximum(length, 1) for total in totals), length]
        dense = rows.dense[:, : self.n_numbers + len(self.centre)].astype(float)
        # A gap is above no cut.
        dense[:, : self.n_numbers][rows.gaps[:, : self.n_numbers]] = _BELOW_ALL
        distance = np.linalg.norm(dense[:, self.n_numbers :] - self.centre, axis=1)
        if left_out is not None:
            distance *= 1 + 1 / max(self.n_rows - 1, 1)
        return np.column_stack([*columns, dense, distance, np.minimum(target.confidence(seen.probabilities), _SURE)])

    def measure_columns(self, encoder: Encoder) -> Array:
        """Return the position of the column that each measure is about, or -1 where it is about the whole row."""
        return np.array([encoder.dense_positions[j] if name == NUMBER else j for name, j in self.measure_names])

    def design_effects_of(self, measures: Array, tokens: dict[int, Tokens], encoder: Encoder) -> dict[int, float]:
        """Return, by column, how many of these rows are worth one independent row. It is empty without bursts."""
        if not (blocks := whole_blocks(len(measures))):
            return {}
        above = np.array([n_above(measures[block], self.cuts) for block in blocks], dtype=np.float32)
        columns, counts = self.measure_columns(encoder), {}
        for column in np.unique(columns[columns >= 0]).tolist():
            counts[column] = above[:, :, columns == column].reshape(len(blocks), -1)
        for column, found in tokens.items():
            has_token = found.indicators(found.in_at_least(max(_RARE * len(measures), 2)), len(measures))
            in_blocks = has_token[: blocks[-1].stop].reshape(len(blocks), LONGEST_BURST, has_token.shape[1])
            counts[column] = np.hstack([counts[column], in_blocks.sum(axis=1)])
        return design_effects(counts)

    @property
    def common_tokens(self) -> dict[int, Array]:
        """By column, the hashes of the tokens that enough rows have for a pair with them to move."""
        return {j: hashes[counts >= LEAST_SHIFT * self.n_rows] for j, (hashes, counts) in sorted(self.tokens.items())}

    @property
    def number_measures(self) -> slice:
        """Where the table's numbers lie among the measures."""
        return slice(start := 3 * len(self.tokens), start + self.n_numbers)

    def common_traits(self, measures: Array, tokens: dict[int, Tokens], encoder: Encoder) -> CommonTraits:
        """Return the traits that are paired: each number's three thirds, and then the `common_tokens`."""
        numbers, (low, high) = measures[:, self.number_measures], self.cuts[THIRDS, self.number_measures]
        third = np.where(numbers == _BELOW_ALL, -1, np.sum([numbers > low, numbers > high], axis=0, dtype=np.int8))
        indicators = [(third[:, :, None] == np.arange(3)).reshape(len(measures), -1)]
        columns = [np.repeat(encoder.dense_positions[: self.n_numbers], 3)]
        for column, hashes in self.common_tokens.items():
            indicators.append(tokens[column].indicators(hashes, len(measures)))
            columns.append(np.full(len(hashes), column))
        return CommonTraits(np.hstack(indicators), np.concatenate(columns).astype(int))

    @property
    def measure_names(self) -> list[tuple[str, int]]:
        """What each measure is, and its column's position: in the table, or among the numbers."""
        of_tokens = [(name, j) for j in self.tokens for name in (RARITY, USUALNESS, LENGTH)]
        return [
            *of_tokens,
            *((NUMBER, j) for j in range(self.n_numbers + len(self.centre))),
            (DISTANCE, -1),
            (CONFIDENCE, -1),
        ]


class Reference(NamedTuple):
    """What a fitted model keeps of its training rows, for new rows to be compared with."""

    encoder: Encoder
    target: Target
    profile: Profile
    familiarity: Familiarity


def _cuts_of(measures: Array) -> Array:
    """Return the quantiles of each measure, without its gaps."""
    ordered = np.sort(measures, axis=0)
    first = np.minimum(np.sum(ordered == _BELOW_ALL, axis=0), len(ordered) - 1)
    places = first + np.rint(_LEVELS[:, None] * (len(ordered) - 1 - first)).astype(int)
    return np.asarray(np.take_along_axis(ordered, places, axis=0) + ASIDE[:, None])


def n_above(measures: Array, cuts: Array) -> Array:
    """Count the rows above each cut of each measure."""
    return np.array([np.count_nonzero(measures > line, axis=0) for line in cuts])
