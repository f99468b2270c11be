"""Flatten the votes of several sources into one list, for statistics by voter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.voted import Voted


class Voter(NamedTuple):
    """A voter, identified by its source and its name there. `name` is None for a column of noisy labels."""

    source: str
    name: Any

    @property
    def title(self) -> Any:
        """The name to show for the voter, which is its source's name if it has none."""
        return self.source if self.name is None else self.name


@dataclass(frozen=True)
class CastVotes:
    """The votes of several sources, as parallel arrays with one entry for each vote.

    A vote has a `row`, a `voter` (an index into `voters`), a `count` of repeats, and a `ballot`. The ballot is an index
    into `masks`, whose line marks the classes that the vote allows.
    """

    voters: list[Voter]
    masks: Array
    row: Array
    voter: Array
    ballot: Array
    count: Array

    @classmethod
    def of(cls, sources: Sequence[Voted], n_classes: int) -> "CastVotes":
        """Collect the votes of `sources`, with their voters numbered in order."""
        voters, masks = list[Voter](), np.zeros((0, n_classes), dtype=bool)
        columns, counts = [np.zeros((3, 0), dtype=int)], [np.zeros(0)]
        for source in sources:
            cast = source.ballots.tocoo()
            numbers = len(voters) + source.ballot_annotator[cast.col]
            columns.append(np.array([np.asarray(source.rows)[cast.row], numbers, len(masks) + cast.col], dtype=int))
            counts.append(cast.data)
            voters += [Voter(str(source.name), name) for name in source.annotators]
            masks = np.vstack([masks, source.ballot_mask])
        row, voter, ballot = np.hstack(columns)
        return cls(voters, masks, row, voter, ballot, np.concatenate(counts))

    def are_rules(self, evidence: Evidence) -> Array:
        """Return a mask of the voters that `evidence` treats as rules."""
        names = {source.name for source in evidence.of(PseudoLabels)}
        return np.array([voter.source in names for voter in self.voters], dtype=bool)

    def where(self, is_kept: Array) -> "CastVotes":
        """Return the votes in the mask `is_kept`. The list of voters is unchanged."""
        columns = (column[is_kept] for column in (self.row, self.voter, self.ballot, self.count))
        return CastVotes(self.voters, self.masks, *columns)

    def totals(self, values: Array | float = 1.0) -> Array:
        """Return each voter's sum of `values`, which has one value for each vote. By default, count the votes."""
        return np.bincount(self.voter, self.count * values, len(self.voters))

    def means(self, values: Array) -> Array:
        """Return each voter's mean of `values`, which has one value for each vote. It is NaN without votes."""
        counts = self.totals()
        return np.asarray(self.totals(values) / np.where(counts > 0, counts, np.nan))

    def probability_right(self, probabilities: Array) -> Array:
        """Return the probability that each vote is right, given `probabilities` of shape (n_rows, n_classes)."""
        return np.asarray(np.einsum("vk,vk->v", probabilities[self.row], self.masks[self.ballot]).clip(0, 1))
