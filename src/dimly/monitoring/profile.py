"""Summarises a model's training rows for the drift test, as the number of rows with each trait. It stores no text.

A trait is a yes-or-no property of a row, such as having a word, or having a number above a threshold. A model knows its
training rows better than new ones, so each trait is counted twice: on the rows as they are, and as if each were held
out. New rows are expected anywhere between the two counts.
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
from dimly.monitoring.reading import MonitoredRows
from dimly.monitoring.tokens import Tokens
from dimly.supervision.target import Target

# The most rows, training or new, on which the traits are counted.
SAMPLE_ROWS = 5000
# Confidences are capped here, since differences above it do not matter to a user.
_MAX_CONFIDENCE = 0.99
# The smallest change in a trait's share of the rows that counts as drift.
MIN_SHIFT = 0.05
# Tokens in a smaller share of the rows would only add noise to the detection of bursts.
_MIN_TOKEN_SHARE = 0.01
# Stands for a missing number. It is below every threshold.
_MISSING = -1e300
# The quantile levels of each measure's thresholds.
_LEVELS = np.array([0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 1])
# Each threshold is offset slightly from its quantile, so that rounding cannot move tied values across it.
THRESHOLD_OFFSETS = np.repeat([-1e-6, 1e-6], len(_LEVELS) // 2)
# The indices of the levels that divide a number roughly into its low, middle and high third.
THIRDS = [5, 8]
# The kinds of measure. For a column of tokens: their share that is rare, their mean log count, and their number. Then a
# dense feature, the distance of the row's vectors from their mean, and the model's confidence.
RARITY, USUALNESS, LENGTH, NUMBER, DISTANCE, CONFIDENCE = (
    "rarity",
    "usualness",
    "length",
    "number",
    "distance",
    "confidence",
)


class ScoredRows(NamedTuple):
    """Rows as monitoring reads them, with their predicted probabilities and a mask of the out-of-distribution ones."""

    rows: MonitoredRows
    probabilities: Array
    unfamiliar: Array

    def take(self, rows: Array | slice) -> "ScoredRows":
        """Return the subset at the given row positions."""
        return ScoredRows(self.rows[rows], self.probabilities[rows], self.unfamiliar[rows])

    @classmethod
    def concatenate(cls, parts: Sequence["ScoredRows"]) -> "ScoredRows":
        """Concatenate several sets of rows."""
        rows, probabilities, unfamiliar = zip(*parts, strict=True)
        return cls(MonitoredRows.concatenate(rows), np.concatenate(probabilities), np.concatenate(unfamiliar))


def monitoring_sample(n_rows: int) -> Array:
    """Return the sorted positions of a reproducible random sample of at most `SAMPLE_ROWS` rows."""
    return np.sort(np.random.default_rng(0).choice(n_rows, min(n_rows, SAMPLE_ROWS), replace=False))


@stored("profile")
@dataclass(frozen=True)
class Profile:
    """The number of training rows with each trait, out of `n_rows`.

    `above` and `given` have a first axis of length 2: the rows as they are, and as if held out.

    Attributes
    ----------
    tokens : For each column, an array (2, tokens): the sorted hashes of its repeated words or values, and their counts.
    n_numbers, centre : How many of the dense columns are numbers; and the mean of the others, which are vectors.
    cuts, above : Each measure's thresholds, and the number of rows above each.
    given, gaps : The number of rows predicted as each class, and the number that lack each number or date.
    has_held_out : Whether out-of-fold probabilities were available.
    design_effects : By column, how many of the rows are worth one independent row. Empty unless they came in bursts.
    pairs : The counts of pairs of traits, which show the dependence between columns.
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
    def of(cls, seen: ScoredRows, held_out: Array | None, target: Target, encoder: Encoder) -> "Profile":
        """Count the traits of a model's training rows, which must be in their original order.

        `held_out` has the rows' out-of-fold probabilities, or is None.
        """
        tokens = Tokens.by_column(seen.rows)
        counts = {j: np.array(np.unique(column_tokens.hash, return_counts=True)) for j, column_tokens in tokens.items()}
        vectors = seen.rows.dense[:, encoder.n_dense_numbers : encoder.dense_columns.sum()]
        repeated = {j: table[:, table[1] > 1] for j, table in counts.items()}
        profile = cls(len(seen.rows), repeated, encoder.n_dense_numbers, vectors.mean(axis=0))
        measures = profile.measures(seen, tokens, target)
        effects = replace(profile, cuts=_quantile_thresholds(measures)).design_effects_of(measures, tokens, encoder)
        # A new row shares no burst with the training rows, so a row is held out together with its burst.
        left_out = {j: count_nearby(*column_tokens) if effects else 1 for j, column_tokens in tokens.items()}
        as_new = seen if held_out is None else seen._replace(probabilities=held_out)
        measures_as_new = profile.measures(as_new, tokens, target, left_out)
        profile = replace(profile, cuts=_quantile_thresholds(measures_as_new))
        return replace(
            profile,
            above=np.array([n_above(values, profile.cuts) for values in (measures, measures_as_new)], dtype=np.int16),
            given=np.array([target.predicted_mask(rows.probabilities).sum(axis=0) for rows in (seen, as_new)]),
            gaps=seen.rows.gaps.sum(axis=0),
            n_unfamiliar=int(seen.unfamiliar.sum()),
            has_held_out=held_out is not None,
            design_effects=effects,
            pairs=TraitPairs.of(profile.common_traits(measures, tokens, encoder)),
        )

    def counts_of(self, column: int, hashes: Array) -> Array:
        """Return the number of training rows with each of a column's tokens, or 0 where fewer than two have it."""
        known, counts = (np.append(values, 0) for values in self.tokens[column])
        places = np.searchsorted(known[:-1], hashes)
        return np.asarray(counts[places] * (known[places] == hashes))

    def measures(
        self,
        seen: ScoredRows,
        tokens: dict[int, Tokens],
        target: Target,
        left_out: dict[int, Array | int] | None = None,
    ) -> Array:
        """Return the rows' numeric measures, with the shape (rows, measures), in the order of `measure_names`.

        To measure the training rows as if they were held out, pass `left_out`: for each column, the number of rows to
        subtract from each token's count.
        """
        rows, columns = seen.rows, []
        for j, (row, hashes) in tokens.items():
            counts = self.counts_of(j, hashes) - (left_out[j] if left_out else 0)
            length = np.bincount(row, minlength=len(rows))
            totals = (np.bincount(row, values, len(rows)) for values in (counts < 2, np.log(np.maximum(counts, 1))))
            columns += [*(total / np.maximum(length, 1) for total in totals), length]
        dense = rows.dense[:, : self.n_numbers + len(self.centre)].astype(float)
        # A missing value is never above a threshold.
        dense[:, : self.n_numbers][rows.gaps[:, : self.n_numbers]] = _MISSING
        distance = np.linalg.norm(dense[:, self.n_numbers :] - self.centre, axis=1)
        if left_out is not None:
            distance *= 1 + 1 / max(self.n_rows - 1, 1)
        return np.column_stack(
            [*columns, dense, distance, np.minimum(target.confidence(seen.probabilities), _MAX_CONFIDENCE)]
        )

    def measure_columns(self, encoder: Encoder) -> Array:
        """Return the position of the column that each measure is about, or -1 where it is about the whole row."""
        return np.array([encoder.dense_positions[j] if name == NUMBER else j for name, j in self.measure_names])

    def design_effects_of(self, measures: Array, tokens: dict[int, Tokens], encoder: Encoder) -> dict[int, float]:
        """Return each column's design effect for the given rows, or an empty dict if they show no bursts."""
        if not (blocks := whole_blocks(len(measures))):
            return {}
        above = np.array([n_above(measures[block], self.cuts) for block in blocks], dtype=np.float32)
        columns, counts = self.measure_columns(encoder), {}
        for column in np.unique(columns[columns >= 0]).tolist():
            counts[column] = above[:, :, columns == column].reshape(len(blocks), -1)
        for column, column_tokens in tokens.items():
            has_token = column_tokens.indicators(
                column_tokens.in_at_least(max(_MIN_TOKEN_SHARE * len(measures), 2)), len(measures)
            )
            in_blocks = has_token[: blocks[-1].stop].reshape(len(blocks), LONGEST_BURST, has_token.shape[1])
            counts[column] = np.hstack([counts[column], in_blocks.sum(axis=1)])
        return design_effects(counts)

    @property
    def common_tokens(self) -> dict[int, Array]:
        """For each column, the hashes of the tokens that are common enough for a pair with them to show drift."""
        return {j: hashes[counts >= MIN_SHIFT * self.n_rows] for j, (hashes, counts) in sorted(self.tokens.items())}

    @property
    def number_measures(self) -> slice:
        """The slice of the measures that holds the table's numeric columns."""
        return slice(start := 3 * len(self.tokens), start + self.n_numbers)

    def common_traits(self, measures: Array, tokens: dict[int, Tokens], encoder: Encoder) -> CommonTraits:
        """Return the traits that are used in pairs: each number's three terciles, and then the `common_tokens`."""
        numbers, (low, high) = measures[:, self.number_measures], self.cuts[THIRDS, self.number_measures]
        third = np.where(numbers == _MISSING, -1, np.sum([numbers > low, numbers > high], axis=0, dtype=np.int8))
        indicators = [(third[:, :, None] == np.arange(3)).reshape(len(measures), -1)]
        columns = [np.repeat(encoder.dense_positions[: self.n_numbers], 3)]
        for column, hashes in self.common_tokens.items():
            indicators.append(tokens[column].indicators(hashes, len(measures)))
            columns.append(np.full(len(hashes), column))
        return CommonTraits(np.hstack(indicators), np.concatenate(columns).astype(int))

    @property
    def measure_names(self) -> list[tuple[str, int]]:
        """Each measure's name and index: a column of the table, a dense feature for `NUMBER`, or -1 for the row."""
        of_tokens = [(name, j) for j in self.tokens for name in (RARITY, USUALNESS, LENGTH)]
        return [
            *of_tokens,
            *((NUMBER, j) for j in range(self.n_numbers + len(self.centre))),
            (DISTANCE, -1),
            (CONFIDENCE, -1),
        ]


class DriftReference(NamedTuple):
    """What a fitted model keeps of its training rows, to compare new rows with."""

    encoder: Encoder
    target: Target
    profile: Profile
    familiarity: Familiarity


def _quantile_thresholds(measures: Array) -> Array:
    """Return thresholds at each measure's quantiles, ignoring missing values, with the shape (levels, measures)."""
    ordered = np.sort(measures, axis=0)
    first = np.minimum(np.sum(ordered == _MISSING, axis=0), len(ordered) - 1)
    places = first + np.rint(_LEVELS[:, None] * (len(ordered) - 1 - first)).astype(int)
    return np.asarray(np.take_along_axis(ordered, places, axis=0) + THRESHOLD_OFFSETS[:, None])


def n_above(measures: Array, cuts: Array) -> Array:
    """Count the rows above each threshold of each measure, as an array (levels, measures)."""
    return np.array([np.count_nonzero(measures > thresholds, axis=0) for thresholds in cuts])
