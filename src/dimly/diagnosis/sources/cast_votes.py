"""`CastVotes`: the votes of several sources in one list, for sums by voter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dimly.arrays import Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.roles import PseudoLabels
from dimly.supervision.voted import Voted


class Voter(NamedTuple):
    """`name` is None in a column of noisy labels."""

    source: str
    name: Any

    @property
    def title(self) -> Any:
        """What tables and sentences call the voter."""
        return self.source if self.name is None else self.name


@dataclass(frozen=True)
class CastVotes:
    """Each vote has a `row`, a `voter` number, a `count` of repeats and a `ballot`, which is a line of `masks`."""

    voters: list[Voter]
    masks: Array
    row: Array
    voter: Array
    ballot: Array
    count: Array

    @classmethod
    def of(cls, sources: Sequence[Voted], n_classes: int) -> "CastVotes":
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
        """Return which of the voters this evidence reads as rules."""
        names = {source.name for source in evidence.of(PseudoLabels)}
        return np.array([voter.source in names for voter in self.voters], dtype=bool)

    def where(self, is_kept: Array) -> "CastVotes":
        """Return only these votes, with all the voters."""
        columns = (column[is_kept] for column in (self.row, self.voter, self.ballot, self.count))
        return CastVotes(self.voters, self.masks, *columns)

    def totals(self, values: Array | float = 1.0) -> Array:
        """Sum a value of each vote by voter."""
        return np.bincount(self.voter, self.count * values, len(self.voters))

    def means(self, values: Array) -> Array:
        """Average a value of each vote by voter. That of a voter without votes is NaN."""
        counts = self.totals()
        return np.asarray(self.totals(values) / np.where(counts > 0, counts, np.nan))

    def chance_right(self, probabilities: Array) -> Array:
        """Return the probability that each vote holds its row's class, from probabilities by row and class."""
        return np.asarray(np.einsum("vk,vk->v", probabilities[self.row], self.masks[self.ballot]).clip(0, 1))
