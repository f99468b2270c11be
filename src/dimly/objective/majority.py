"""Compute the majority vote, which initialises EM and regularises it where the votes are ambiguous."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dimly.arrays import TINY, Array
from dimly.supervision.roles import RowLikelihood
from dimly.supervision.voted import ASSUMED_SKILL, Voted


@dataclass(frozen=True)
class Majority:
    """The majority vote of each row.

    `labels` has shape (n_rows, n_classes) and rows that sum to 1, with a tie split equally. `n_votes` is each row's
    number of votes.
    """

    labels: Array
    n_votes: Array

    @classmethod
    def of(cls, sources: Sequence[tuple[RowLikelihood, Array | slice]], tally: Array, is_soft: bool) -> "Majority":
        """Count the sources' votes and return the majority. Evidence that is certain overrules votes.

        Each source comes with its rows' positions in `tally`, an array of zeros that is overwritten. With `is_soft`,
        each class gets its share of a row's votes.
        """
        is_allowed = np.ones(tally.shape, dtype=bool)
        for source, place in sources:
            if isinstance(source, Voted):
                tally[place] += source.tally()
            if (masks := source.certain_masks()) is not None:
                is_allowed[place] &= masks
        n_votes = tally.sum(axis=1)
        tally[~is_allowed] = -1
        labels = (tally >= tally.max(axis=1, keepdims=True) - 1e-6).astype(tally.dtype)
        if is_soft:
            labels = np.where(n_votes[:, None] > 0, tally.clip(0) + TINY, labels)
        answer_shares = (labels.sum(axis=0) + 1) / (labels.sum() + labels.shape[1])
        labels /= labels.sum(axis=1, keepdims=True)
        # A row's only vote may be a guess, so shrink it toward the overall distribution of answers.
        is_lone = (n_votes < 1.5) & is_allowed.all(axis=1)
        labels[is_lone] += (1 - ASSUMED_SKILL) * (answer_shares - labels[is_lone])
        return cls(labels, n_votes)

    def boost_vanishing_classes(self, posterior: Array) -> Array:
        """Return the posterior with the odds raised for each class that wins too few rows.

        A class should win as many rows as the majority vote gives it, capped at an equal share. Agreement can hardly
        distinguish a common class from an answer that voters merely favour, so EM could otherwise drift until it
        treated all votes for a class as noise. This is posterior regularisation (Ganchev and others, 2010).
        """
        has_vote = (self.n_votes > 0).astype(posterior.dtype)
        min_wins = np.minimum(has_vote @ self.labels, has_vote.sum() / posterior.shape[1])
        wins = has_vote @ (posterior >= posterior.max(axis=1, keepdims=True) - 1e-9)
        is_short_beyond_chance = wins < min_wins - 2 * np.sqrt(min_wins)
        boosted = posterior * np.where(is_short_beyond_chance, (min_wins + 1) / (wins + 1), 1)
        return np.asarray(boosted / boosted.sum(axis=1, keepdims=True))
