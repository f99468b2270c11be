"""Which voters and sources the labels need, which can be removed, and of which the checks cannot tell."""

from functools import cached_property

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.audit import Audit
from dimly.diagnosis.sources.cast_votes import CastVotes, Voter
from dimly.diagnosis.sources.guessing import association_with_checks, guessing_voters
from dimly.diagnosis.sources.refits import Refits, Removal
from dimly.estimation import CONFIRMING_CHECKS, Estimate
from dimly.supervision.voted import Voted

NEEDED, REMOVABLE, UNDECIDED = "needed", "removable", "the checks cannot tell"
# A removal must be shown to lose less accuracy than this.
NEGLIGIBLE = 0.01
# Only so many of the best voters get a refit of their own, for time. The others can seldom be shown to be needed.
_MOST_REFITS = 3


class Advice:
    """Among voters who repeat each other, any one could go but not all. So voters are only ever removable together."""

    def __init__(self, audit: Audit) -> None:
        self.audit, self.votes = audit, CastVotes.of(audit.given.of(Voted), len(audit.classes))

    @cached_property
    def refits(self) -> Refits:
        return Refits(self.audit)

    @property
    def _can_measure(self) -> bool:
        return self.audit.n_measuring >= CONFIRMING_CHECKS

    def loss_without_source(self, name: str) -> Estimate:
        """Return the accuracy that the labels lose without a source. With too few checks there is no estimate."""
        return self.refits.loss(Removal(sources=frozenset([name]))) if self._can_measure else Estimate()

    def _loss_without(self, numbers: Array) -> Estimate:
        voters = frozenset(self.votes.voters[number] for number in numbers)
        left = {voter.source for voter in self._active if voter not in voters}
        emptied = frozenset(voter.source for voter in voters) - left
        return self.refits.loss(Removal(emptied, frozenset(voter for voter in voters if voter.source in left)))

    @cached_property
    def _active(self) -> list[Voter]:
        return [voter for voter, count in zip(self.votes.voters, self.votes.totals(), strict=True) if count]

    @cached_property
    def adds_nothing(self) -> Array:
        """Which voters guess, or have only votes that repeat another's. That takes no refit."""
        counted = CastVotes.of(self.audit.evidence.of(Voted), len(self.audit.classes))
        counts = dict(zip(counted.voters, counted.totals(), strict=True))
        is_repeated = np.array([not counts.get(voter) for voter in self.votes.voters], dtype=bool)
        return np.asarray(is_repeated | guessing_voters(self.audit, self.votes))

    @cached_property
    def by_voter(self) -> Array:
        """A voter is needed if a refit without it is clearly worse. All others are removable if that loses nothing."""
        advice = np.where(self.adds_nothing, REMOVABLE, UNDECIDED).astype(object)
        is_voter = ~self.votes.are_rules(self.audit.evidence)
        if not (self._can_measure and is_voter.any()):
            return advice
        best_first = np.argsort(-association_with_checks(self.audit, self.votes).excess, kind="stable")
        for number in best_first[(is_voter & ~self.adds_nothing)[best_first]][:_MOST_REFITS]:
            if self._loss_without(np.array([number])).lower > 0:
                advice[number] = NEEDED
        others = np.flatnonzero(is_voter & (advice != NEEDED))
        if NEEDED in advice and UNDECIDED in advice[others] and self._loss_without(others).upper < NEGLIGIBLE:
            advice[others] = REMOVABLE
        return advice
