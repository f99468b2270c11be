"""The majority vote, from which EM starts and to which it keeps where the votes leave the truth open."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dimly.arrays import TINY, Array
from dimly.supervision.roles import RowLikelihood
from dimly.supervision.voted import ASSUMED_SKILL, Voted


@dataclass(frozen=True)
class Majority:
    """`labels` are by row and class, with a tie shared. `n_votes` is by row."""

    labels: Array
    n_votes: Array

    @classmethod
    def of(cls, sources: Sequence[tuple[RowLikelihood, Array | slice]], tally: Array, is_soft: bool) -> "Majority":
        """Count each source's votes at its rows' places in an empty `tally`. Certain evidence overrules a vote.

        With `is_soft`, each class gets its share of a row's votes.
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
        # Nothing seconds a lone vote, so it may be a guess.
        is_lone = (n_votes < 1.5) & is_allowed.all(axis=1)
        labels[is_lone] += (1 - ASSUMED_SKILL) * (answer_shares - labels[is_lone])
        return cls(labels, n_votes)

    def with_no_class_lost(self, posterior: Array) -> Array:
        """Raise the odds of each class that wins fewer rows than the majority gives it, up to an equal share.

        Agreement hardly tells a common class from an answer that voters merely favour, so EM could drift until it took
        every vote for another class for noise. This is posterior regularisation (Ganchev and others, 2010).
        """
        has_vote = (self.n_votes > 0).astype(posterior.dtype)
        least = np.minimum(has_vote @ self.labels, has_vote.sum() / posterior.shape[1])
        won = has_vote @ (posterior >= posterior.max(axis=1, keepdims=True) - 1e-9)
        is_short_beyond_chance = won < least - 2 * np.sqrt(least)
        raised = posterior * np.where(is_short_beyond_chance, (least + 1) / (won + 1), 1)
        return np.asarray(raised / raised.sum(axis=1, keepdims=True))
