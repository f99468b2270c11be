"""Decide which voters the labels need and which can be removed, from refits without them."""

from functools import cached_property

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes, Voter
from dimly.diagnosis.sources.guessing import association_with_checks, guessing_voters
from dimly.diagnosis.sources.refits import Refits, Removal
from dimly.estimation import CONFIRMING_CHECKS, Estimate
from dimly.supervision.voted import Voted

# The values of the `advice` column.
NEEDED, REMOVABLE, UNDECIDED = "needed", "removable", "the checks cannot tell"
# Voters or sources are removable if the whole interval of the accuracy lost without them is below this.
NEGLIGIBLE = 0.01
# To save time, only this many of the best voters get their own refit. The others can seldom be shown to be needed.
_MAX_REFITS = 3


class RemovalAdvice:
    """The advice on each voter: whether it is needed, removable, or undecided by the checks.

    Among redundant voters, any one could be removed but not all. So voters are called removable only if they can all be
    removed together.
    """

    def __init__(self, audit: Audit) -> None:
        self.audit, self.votes = audit, CastVotes.of(audit.given.of(Voted), len(audit.classes))

    @cached_property
    def refits(self) -> Refits:
        """The refits without a source or some voters, which all share the same folds."""
        return Refits(self.audit)

    @property
    def _can_measure(self) -> bool:
        """Whether there are enough random checks to give advice."""
        return self.audit.n_random_checks >= CONFIRMING_CHECKS

    def loss_without_source(self, name: str) -> Estimate:
        """Estimate the accuracy that the labels lose without a source. It is NaN with too few checks."""
        return self.refits.accuracy_loss(Removal(sources=frozenset([name]))) if self._can_measure else Estimate()

    def _loss_without(self, numbers: Array) -> Estimate:
        """Estimate the accuracy lost without the voters at these indices, and any source that they leave empty."""
        voters = frozenset(self.votes.voters[number] for number in numbers)
        remaining_sources = {voter.source for voter in self._active_voters if voter not in voters}
        emptied_sources = frozenset(voter.source for voter in voters) - remaining_sources
        return self.refits.accuracy_loss(
            Removal(emptied_sources, frozenset(voter for voter in voters if voter.source in remaining_sources))
        )

    @cached_property
    def _active_voters(self) -> list[Voter]:
        """The voters who cast at least one vote."""
        return [voter for voter, count in zip(self.votes.voters, self.votes.totals(), strict=True) if count]

    @cached_property
    def adds_nothing(self) -> Array:
        """A mask of the voters that guess at random, or only duplicate another voter. It needs no refit."""
        deduplicated = CastVotes.of(self.audit.evidence.of(Voted), len(self.audit.classes))
        counts = dict(zip(deduplicated.voters, deduplicated.totals(), strict=True))
        is_duplicate = np.array([not counts.get(voter) for voter in self.votes.voters], dtype=bool)
        return np.asarray(is_duplicate | guessing_voters(self.audit, self.votes))

    @cached_property
    def by_voter(self) -> Array:
        """The advice on each voter: `NEEDED`, `REMOVABLE` or `UNDECIDED`.

        A voter is needed if a refit without it is significantly worse. If one is needed, the other voters are removable
        if a refit without all of them loses a negligible accuracy. A voter that `adds_nothing` is always removable.
        """
        advice = np.where(self.adds_nothing, REMOVABLE, UNDECIDED).astype(object)
        is_voter = ~self.votes.are_rules(self.audit.evidence)
        if not (self._can_measure and is_voter.any()):
            return advice
        best_first = np.argsort(-association_with_checks(self.audit, self.votes).excess, kind="stable")
        for number in best_first[(is_voter & ~self.adds_nothing)[best_first]][:_MAX_REFITS]:
            if self._loss_without(np.array([number])).lower > 0:
                advice[number] = NEEDED
        others = np.flatnonzero(is_voter & (advice != NEEDED))
        if NEEDED in advice and UNDECIDED in advice[others] and self._loss_without(others).upper < NEGLIGIBLE:
            advice[others] = REMOVABLE
        return advice
