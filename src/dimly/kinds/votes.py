"""Answers that may be wrong. Each voter has a true-by-given table: learnt for votes, and stated for noisy labels."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dimly import limits
from dimly.arrays import TINY, Array, Label, safe_log, softmax
from dimly.errors import DimlyError, listed, shown
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.voter_tables import (
    borrowing_tables,
    guessing_tables,
    pooled_accuracy,
    shrunk_accuracies,
    step_tables,
    symmetric_tables,
    updated_tables,
)
from dimly.simplex.sets import Box, SetBatch
from dimly.supervision.classes import widen
from dimly.supervision.roles import Exact, Fallible, Forecastable, LearntChannel, Opinions, RowLikelihood
from dimly.supervision.source import Beliefs, Learnt, Source
from dimly.supervision.voted import FACT, Voted

# Once voters have lost this share of their weight to each other, their tables cannot be trusted.
_MOSTLY_SHARED = 0.25
# At most this share of honest crowds has somebody named, by chance, for always giving one answer.
_BY_CHANCE = 0.001


class _Tabled(Voted, RowLikelihood, Forecastable):
    @abstractmethod
    def _tables(self, channel: Any) -> Array:
        """By voter, true class and given class."""

    def ballot_logs(self, channel: Any) -> Array:
        return np.asarray(safe_log(self.ballot_likelihoods(self._tables(channel))) * self.ballot_weights[:, None])

    def learnt(self, channel: Any) -> Learnt:
        active = self.active_voters
        tables = self._tables(channel)[active] if len(active) else None
        return Learnt(self.facts, [self.annotators[i] for i in active], tables)

    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        cast, eta = self.ballots.tocoo(), softmax(beliefs.out_of_fold[:, self.rows]).T
        single = np.flatnonzero(self.ballot_mask.sum(axis=1)[cast.col] == 1)[: 2_000_000 // eta.shape[1] ** 2 + 50]
        tables = self._tables(beliefs.channels.get(str(self.name)))[self.ballot_annotator[cast.col[single]]]
        return np.einsum("vk,vkg->vg", eta[cast.row[single]], tables).ravel(), self.ballot_mask[
            cast.col[single]
        ].ravel()


@dataclass(frozen=True, eq=False, kw_only=True)
class NoisyLabels(_Tabled):
    """`noise` is the share of the labels that are wrong, or a true-by-given table."""

    noise: float | Array

    def aligned(self, classes: Sequence[Label]) -> Self:
        if isinstance(self.noise, np.ndarray) and self.classes != tuple(classes):
            absent = [label for label in classes if label not in self.classes]
            raise DimlyError(f"{self.where}: the noise table lacks {listed(absent)}. Give it a row for each class.")
        if isinstance(self.noise, float) and self.noise >= 1 - 1 / len(classes):
            raise DimlyError(
                f"{self.where}: with {len(classes)} classes, labels with noise={self.noise:g} are no better than "
                "chance. Give the share of labels that are wrong, or a true-by-given table."
            )
        return super().aligned(classes)

    def aligned_beside(self, classes: Sequence[Label], other: Label, is_shared: Array) -> Self:
        """A row that fits no class gets any of the table's labels."""
        if not isinstance(self.noise, np.ndarray) or {*classes} - {*self.classes} != {other}:
            return self.aligned(classes)
        noise = widen(widen(self.noise.T, self.classes, classes, 1 / len(self.classes)).T, self.classes, classes, 0)
        return super(NoisyLabels, replace(self, noise=noise)).aligned(classes)

    def _tables(self, channel: None) -> Array:
        if isinstance(self.noise, np.ndarray):
            return self.noise[None]
        return symmetric_tables(np.array([1 - self.noise]), len(self.classes))

    def allowed_sets(self) -> SetBatch:
        table = self._tables(None)[0]
        return Box(self.tally() * np.diag(table) / np.maximum(table.sum(axis=0), TINY), 1.0)

    def by_class(self) -> list[Array]:
        return Source.by_class(self) if isinstance(self.noise, np.ndarray) else super().by_class()

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        yield self.assumes(f"{shown(self.name)} errs at the rates given, whatever the features.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Votes(_Tabled, LearntChannel, Fallible):
    # Each class's place, where they are ordered.
    ranks: list[int] = field(default_factory=list, metadata=FACT)
    # Where this is one label of several, each voter's counts over them all.
    borrowed: dict[Any, list[list[float]]] = field(default_factory=dict, metadata=FACT)
    # Voters who share errors, and the share of their weight that they lose by it.
    families: list[list[Any]] = field(default_factory=list, metadata=FACT)
    camps: list[list[Any]] = field(default_factory=list, metadata=FACT)
    shared: float = field(default=0.0, metadata=FACT)
    # The majority's share in what the tables are learnt from. By its square they also keep to one error rate each.
    anchor: float = field(default=0.0, metadata=FACT)

    can_contradict = False

    def aligned(self, classes: Sequence[Label]) -> Self:
        limits.check(
            f"{self.where}: annotators times classes squared",
            len(self.annotators) * len(classes) ** 2,
            limits.ANNOTATOR_TABLE_CELLS,
            "Give annotators with very few votes one shared name.",
        )
        return super().aligned(classes)

    def class_masks(self) -> Array:
        masks = self.ballots @ self.ballot_mask.astype(float) > 0
        return np.asarray(masks | ~masks.any(axis=1, keepdims=True))

    def _tables(self, channel: Any) -> Array:
        return np.asarray(channel)

    def opinions(self, channel: Any) -> Opinions:
        votes = self.ballot_mask * self.ballot_weights[:, None]
        return Opinions(self.ballots, self.ballot_annotator, self.ballot_logs(channel), votes)

    def statistics(self, channel: Any, posterior: Array) -> Array:
        if self.anchor:
            votes = self.ballots @ (self.ballot_mask * self.ballot_weights[:, None]) + TINY
            posterior = (1 - self.anchor) * posterior + self.anchor * votes / votes.sum(axis=1, keepdims=True)
        return self.confusion_counts(posterior if self.weight is None else posterior * self.weights[:, None], channel)

    def updated(self, channel: Any, statistics: Array) -> Array:
        tables = self._likeliest(channel, statistics)
        if not self.anchor:
            return tables
        # Where errors are shared, a bias that most voters have looks like a confusion of the others.
        plain = symmetric_tables(shrunk_accuracies(statistics), len(self.classes))
        return np.asarray(tables + self.anchor**2 * (plain - tables))

    def _likeliest(self, channel: Any, statistics: Array) -> Array:
        if self.ranks:
            return step_tables(statistics, np.array(self.ranks))
        if self.borrowed:
            borrowed = [self.borrowed.get(voter, [[0, 0], [0, 0]]) for voter in self.annotators]
            return borrowing_tables(statistics, np.array(borrowed))
        if channel is None:
            return guessing_tables(np.full(len(statistics), pooled_accuracy(statistics)), statistics)
        return updated_tables(statistics)

    @property
    def has_free_tables(self) -> bool:
        return not (self.ranks or self.borrowed)

    def with_less_noise(self, channel: Array, share: float) -> Array:
        return np.asarray(share * channel + (1 - share) * np.eye(len(self.classes)))

    def recalled(self, learnt: Learnt) -> Array | None:
        """A voter who was never seen gets the average table."""
        if learnt.tables is None:
            return None
        known = dict(zip(learnt.voters, learnt.tables, strict=True))
        average = learnt.tables.mean(axis=0)
        return np.array([known.get(one, average) for one in self.annotators])

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        name = shown(self.name)
        if len(observed) == 1 and self.ballots.sum(axis=1).max() <= 1:
            text = (
                f"No row of {name} has a second opinion, so its accuracy is assumed, and only the features can show "
                "a vote to be wrong. Check some rows to measure it."
            )
            yield Finding("accuracy_assumed", text, self.name, warns=True)
        if constant := self._constant_voters():
            text = f"In {name}, {listed(constant, 40)} always give the same answer, so they count for little."
            yield Finding("constant", text, self.name)
        yield from self._shared_errors(any(isinstance(source, Exact) for source in observed))

    def _constant_voters(self) -> list[Any]:
        """Those with only one answer, more often than chance allows where it is as common as among the rest."""
        cast, is_one_sided = self.ballots.sum(axis=0), self.one_sided()[self.ballot_annotator]
        usual = (cast * ~is_one_sided) @ self.ballot_mask + 1
        chance = np.bincount(self.ballot_annotator, cast * np.log(self.ballot_mask @ usual / usual.sum()))
        found = np.unique(self.ballot_annotator[is_one_sided])
        return [self.annotators[i] for i in found if chance[i] < np.log(_BY_CHANCE / len(chance)) and len(chance) > 1]

    def _shared_errors(self, has_exact_labels: bool) -> Iterator[Finding]:
        name = shown(self.name)
        for family in self.families:
            text = (
                f"In {name}, the voters {listed(family, 12)} are a family: they share errors, so each counts for less."
            )
            yield Finding("family", text, self.name)
        if not has_exact_labels and (camps := self.camps):
            text = (
                f"The voters of {name} fall into two camps: the labels follow {listed(camps[0], 12)}, against "
                f"{listed(camps[1], 12)}. Which camp is right is {UNDETERMINED}. Add some exact labels."
            )
            yield Finding("camps", text, self.name, "undetermined", warns=True)
        elif not has_exact_labels and self.shared:
            text = (
                f"The voters of {name} agree more than independent ones would, "
                f"so the accuracy is {UNDETERMINED}. Add some exact labels."
            )
            yield Finding(
                "shared_errors", text, self.name, "undetermined" if self.shared > _MOSTLY_SHARED else "remark"
            )
        if not (has_exact_labels or self.shared):
            yield self.assumes(
                f"each voter in {name} errs independently of the others and of the features, and most beat chance."
            )
        else:
            yield self.assumes(f"most voters in {name} beat chance.")
