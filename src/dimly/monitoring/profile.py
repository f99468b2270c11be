"""`Profile`: how many of a model's own rows have each trait, such as a word or a number above a cut. It has no text.

A model knows its own rows better than new ones. So each trait is counted twice, as the rows are and as if each were
held out, and new rows are expected anywhere between the two.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array
from dimly.features.encoder import Encoder
from dimly.monitoring.familiarity import Familiarity
from dimly.monitoring.reading import Reading
from dimly.supervision.target import Target

# This many rows, old or new, show how common each trait is.
SAMPLE_ROWS = 5000
# Confidences above this are all the same to a reader.
_SURE = 0.99
FIRST, _BELOW_ALL = "^", -1e300
_LEVELS = np.array([0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 1])
# Cuts lie just beside the quantiles, so that rounding cannot move equal values across.
ASIDE = np.repeat([-1e-6, 1e-6], len(_LEVELS) // 2)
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


class Tokens(NamedTuple):
    """The distinct words of each row, or its one value: the row, and a hash."""

    row: Array
    hash: Array

    @classmethod
    def by_column(cls, rows: Reading) -> dict[int, "Tokens"]:
        found = {}
        for j, names in rows.names.items():
            own = list(map(tokens_of, rows.words[j])) if j in rows.words else [[name] for name in names]
            row = np.repeat(np.arange(len(own)), list(map(len, own)))
            found[j] = cls(row, hashes_of(token for tokens in own for token in tokens))
        return found


def tokens_of(words: list[str]) -> set[str]:
    """How a text begins shows its kind, such as a question."""
    return {*words, *(FIRST + word for word in words[:1])}


def hashes_of(tokens: Iterable[str]) -> Array:
    return np.fromiter((zlib.crc32(token.encode(errors="replace")) for token in tokens), np.int64)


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

    @classmethod
    def of(cls, seen: Seen, held_out: Array | None, target: Target, encoder: Encoder) -> "Profile":
        tokens = Tokens.by_column(seen.rows)
        counts = {j: np.array(np.unique(own.hash, return_counts=True)) for j, own in tokens.items()}
        vectors = seen.rows.dense[:, encoder.n_dense_numbers : encoder.dense_columns.sum()]
        shared = {j: own[:, own[1] > 1] for j, own in counts.items()}
        bare = cls(len(seen.rows), shared, encoder.n_dense_numbers, vectors.mean(axis=0))
        both = seen, seen if held_out is None else seen._replace(probabilities=held_out)
        measures = [bare.measures(one, tokens, target, is_left_out) for is_left_out, one in enumerate(both)]
        ordered = np.sort(measures[1], axis=0)
        first = np.minimum(np.sum(ordered == _BELOW_ALL, axis=0), len(ordered) - 1)
        places = first + np.rint(_LEVELS[:, None] * (len(ordered) - 1 - first)).astype(int)
        cuts = np.take_along_axis(ordered, places, axis=0) + ASIDE[:, None]
        return replace(
            bare,
            cuts=cuts,
            above=np.array([n_above(one, cuts) for one in measures], dtype=np.int16),
            given=np.array([target.decided(one.probabilities).sum(axis=0) for one in both]),
            gaps=seen.rows.gaps.sum(axis=0),
            n_unfamiliar=int(seen.unfamiliar.sum()),
            has_held_out=held_out is not None,
        )

    def counts_of(self, column: int, hashes: Array) -> Array:
        known, counts = (np.append(one, 0) for one in self.tokens[column])
        places = np.searchsorted(known[:-1], hashes)
        return np.asarray(counts[places] * (known[places] == hashes))

    def measures(self, seen: Seen, tokens: dict[int, Tokens], target: Target, is_left_out: int = 0) -> Array:
        """By row, in the order of `measure_names`. A row that `is_left_out` does not count toward what is usual."""
        rows, columns = seen.rows, []
        for j, (row, hashes) in tokens.items():
            counts, length = self.counts_of(j, hashes) - is_left_out, np.bincount(row, minlength=len(rows))
            totals = (np.bincount(row, one, len(rows)) for one in (counts < 2, np.log(np.maximum(counts, 1))))
            columns += [*(one / np.maximum(length, 1) for one in totals), length]
        dense = rows.dense[:, : self.n_numbers + len(self.centre)].astype(float)
        # A gap is above no cut.
        dense[:, : self.n_numbers][rows.gaps[:, : self.n_numbers]] = _BELOW_ALL
        distance = np.linalg.norm(dense[:, self.n_numbers :] - self.centre, axis=1) * (
            1 + is_left_out / max(self.n_rows - 1, 1)
        )
        return np.column_stack([*columns, dense, distance, np.minimum(target.confidence(seen.probabilities), _SURE)])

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


def n_above(measures: Array, cuts: Array) -> Array:
    """Count the rows above each cut of each measure."""
    return np.array([np.count_nonzero(measures > line, axis=0) for line in cuts])
