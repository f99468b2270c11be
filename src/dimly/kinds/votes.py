"""Answers that may be wrong: annotators' votes, and noisy labels. Each voter has a true-by-given table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dimly import limits
from dimly.arrays import TINY, Array, Label, log_mass, safe_log, softmax, split_by
from dimly.errors import DimlyError, listed, shown
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.voter_tables import borrowing_tables, shrunk_accuracies, step_tables, symmetric_tables, updated_tables
from dimly.simplex.sets import Box, SetBatch
from dimly.supervision.classes import named_sets, widen
from dimly.supervision.source import Beliefs, Facts, Learnt, Opinions, Source, Suspicion

# Once voters have lost this share of their weight to each other, their tables cannot be trusted.
_MOSTLY_SHARED = 0.25


@dataclass(frozen=True, eq=False, kw_only=True)
class Votes(Source):
    """A statement is all of a row's votes.

    A ballot is one annotator giving one answer. `ballots` counts them: a sparse matrix of
    statements by ballots. `noise` is a known flip rate or true-by-given table, or None to learn it.
    `facts` may hold each voter's `trust` and their confidence's `curves`, which scale their log-likelihoods; an
    `anchor`, the share of the majority in what their tables are learnt from; and `families`, `camps` and `copies`.
    `ranks` orders the classes, and `borrowed` has each voter's counts over all of several labels.
    """

    ballots: Any
    ballot_annotator: Array
    ballot_mask: Array
    annotators: tuple[Any, ...]
    noise: float | Array | None = None
    ballot_confidence: Array | None = None
    facts: Facts = field(default_factory=dict)

    per_statement = ("ballots",)
    has_row_likelihood = True

    def aligned(self, classes: Sequence[Label]) -> Self:
        limits.check(
            f"{self.where}: annotators times classes squared",
            len(self.annotators) * len(classes) ** 2,
            limits.ANNOTATOR_TABLE_CELLS,
            "Give annotators with very few votes one shared name.",
        )
        if isinstance(self.noise, np.ndarray) and self.classes != tuple(classes):
            absent = [label for label in classes if label not in self.classes]
            raise DimlyError(f"{self.where}: the noise table lacks {listed(absent)}. Give it a row for each class.")
        if isinstance(self.noise, float) and self.noise >= 1 - 1 / len(classes):
            raise DimlyError(
                f"{self.where}: with {len(classes)} classes, labels with noise={self.noise:g} are no better than "
                "chance. Give the share of labels that are wrong, or a true-by-given table."
            )
        return replace(self, classes=tuple(classes), ballot_mask=widen(self.ballot_mask, self.classes, classes, 0))

    @property
    def is_learnt(self) -> bool:
        return self.noise is None

    @property
    def can_contradict(self) -> bool:
        return not self.is_learnt

    @property
    def voters(self) -> tuple[Any, ...]:
        return self.annotators

    def voter_name(self, annotator: int) -> str:
        name = self.annotators[annotator]
        return shown(self.name) if name is None else f"{shown(name)} of {shown(self.name)}"

    def class_masks(self) -> Array | None:
        if not self.is_learnt:
            return None
        masks = self.ballots @ self.ballot_mask.astype(float) > 0
        return np.asarray(masks | ~masks.any(axis=1, keepdims=True))

    def allowed_sets(self) -> SetBatch:
        if self.noise is None:
            return super().allowed_sets()
        if isinstance(self.noise, np.ndarray):
            return Box(self.tally() * np.diag(self.noise) / np.maximum(self.noise.sum(axis=0), TINY), 1.0)
        return Box(self.tally() * (1 - self.noise), 1.0)

    def tally(self) -> Array:
        """A set is shared among its members."""
        return np.asarray(self.ballots @ (self.ballot_mask / self.ballot_mask.sum(axis=1, keepdims=True).clip(1)))

    def majority(self) -> Array:
        """Which classes have the most votes, by statement."""
        tally = self.tally()
        return np.asarray(tally >= tally.max(axis=1, keepdims=True) - 1e-9)

    def _tables(self, channel: Any) -> Array:
        if isinstance(self.noise, float):
            return symmetric_tables(np.array([1 - self.noise]), len(self.classes))
        return np.asarray(channel) if self.noise is None else self.noise[None]

    def _ballot_likelihoods(self, tables: Array) -> Array:
        """The probability of each ballot under each true class. A set is the event that the answer lies in it."""
        ballot, given = np.nonzero(self.ballot_mask)
        likelihoods = np.zeros(self.ballot_mask.shape)
        np.add.at(likelihoods, ballot, tables[self.ballot_annotator[ballot], :, given])
        return likelihoods

    def having(self, numbers: Facts) -> Self:
        return replace(self, facts=self.facts | numbers) if numbers else self

    @cached_property
    def trust(self) -> Array:
        """How much each ballot counts. A voter who was never seen is trusted as the others are on average."""
        known = self.facts.get("trust", {})
        average = np.mean(list(known.values())) if known else 1.0
        trust = np.array([known.get(voter, average) for voter in self.annotators])[self.ballot_annotator]
        for ballots in split_by(self.ballot_annotator) if self.ballot_confidence is not None else ():
            if curve := self.facts.get("curves", {}).get(self.annotators[self.ballot_annotator[ballots[0]]]):
                trust[ballots] *= np.nan_to_num(np.interp(np.asarray(self.ballot_confidence)[ballots], *curve), nan=1.0)
        return np.asarray(trust)

    def ballot_logs(self, channel: Any) -> Array:
        return np.asarray(safe_log(self._ballot_likelihoods(self._tables(channel))) * self.trust[:, None])

    def log_likelihoods(self, channel: Any) -> Array:
        return np.asarray(self.ballots @ self.ballot_logs(channel))

    def opinions(self, channel: Any) -> Opinions | None:
        """A noise that the user has stated is not up for judgement."""
        votes = self.ballot_mask * self.trust[:, None]
        return (
            Opinions(self.ballots, self.ballot_annotator, self.ballot_logs(channel), votes)
            if self.noise is None
            else None
        )

    def one_sided(self) -> Array:
        """Which voters only ever give one answer."""
        answers = np.unique(np.column_stack([self.ballot_annotator, np.packbits(self.ballot_mask, axis=1)]), axis=0)
        return np.asarray(np.bincount(answers[:, 0], minlength=len(self.annotators)) == 1)

    def statistics(self, channel: Any, posterior: Array) -> Array:
        if anchor := self.facts.get("anchor"):
            votes = self.ballots @ (self.ballot_mask * self.trust[:, None]) + TINY
            posterior = (1 - anchor) * posterior + anchor * votes / votes.sum(axis=1, keepdims=True)
        return self.confusion_counts(posterior * self.weights[:, None], channel)

    def confusion_counts(self, posterior: Array, tables: Array | None = None) -> Array:
        """Expected votes by annotator, true class and given class. A set is shared as `tables` expect."""
        ballot, given = np.nonzero(self.ballot_mask)
        annotator = self.ballot_annotator[ballot]
        share = 1 / self.ballot_mask.sum(axis=1)[ballot, None]
        if tables is not None:
            share = tables[annotator, :, given] / np.maximum(self._ballot_likelihoods(tables)[ballot], TINY)
        counts = np.zeros((len(self.annotators), len(self.classes), len(self.classes)))
        np.add.at(counts.transpose(0, 2, 1), (annotator, given), (self.ballots.T @ posterior)[ballot] * share)
        return counts

    def updated(self, channel: Any, statistics: Array) -> Array:
        if "ranks" in self.facts:
            return step_tables(statistics, np.array(self.facts["ranks"]))
        if borrowed := self.facts.get("borrowed"):
            return borrowing_tables(
                statistics, np.array([borrowed.get(voter, [[0, 0], [0, 0]]) for voter in self.annotators])
            )
        if channel is None:
            return symmetric_tables(np.maximum(shrunk_accuracies(statistics), 1 / len(self.classes)), len(self.classes))
        return updated_tables(statistics, channel)

    def with_less_noise(self, channel: Array, share: float) -> Array:
        return np.asarray(share * channel + (1 - share) * np.eye(len(self.classes)))

    def learnt(self, channel: Any) -> Learnt:
        # A source on a cluster leaves its statements with the workers, so its idle voters are unknown.
        active = np.unique(self.ballot_annotator[self.ballots.indices if len(self) else slice(None)])
        return Learnt(
            self.facts, [self.annotators[i] for i in active], self._tables(channel)[active] if len(active) else None
        )

    def recalled(self, learnt: Learnt) -> Array | None:
        """A voter who was never seen gets the average table."""
        if learnt.tables is None:
            return None
        known = dict(zip(learnt.voters, learnt.tables, strict=True))
        average = learnt.tables.mean(axis=0)
        return np.array([known.get(one, average) for one in self.annotators])

    def by_class(self) -> list[Array]:
        named = self.ballot_mask[np.unique(self.ballots.indices)]
        return super().by_class() if isinstance(self.noise, np.ndarray) else [named]

    def in_words(self) -> list[str]:
        answers = named_sets(self.ballot_mask, self.classes)
        voters = [self.annotators[i] for i in self.ballot_annotator]
        said = [
            str(answer if voter is None else voter if str(voter).startswith(f"{answer}: ") else f"{voter}: {answer}")
            for voter, answer in zip(voters, answers, strict=True)
        ]
        ballots = np.split(self.ballots.indices, self.ballots.indptr[1:-1])[: len(self)]
        return ["; ".join(said[i] for i in own) for own in ballots]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        name = shown(self.name)
        if not self.is_learnt:
            yield self.assumes(f"{name} errs at the rates given, whatever the features.")
            return
        if len(observed) == 1 and self.ballots.sum(axis=1).max() <= 1:
            text = (
                f"No row of {name} has a second opinion, so the source's accuracy is assumed: it starts well "
                "above chance, and only the features can correct it. Add some exact labels to measure it."
            )
            yield Finding("accuracy_assumed", text, self.name, warns=True)
        yield from self._shared_errors(any(source.is_exact for source in observed))

    def _shared_errors(self, has_exact_labels: bool) -> Iterator[Finding]:
        name = shown(self.name)
        for family in self.facts.get("families", ()):
            text = (
                f"In {name}, the voters {listed(family, 12)} are a family: they share errors, so each counts for less."
            )
            yield Finding("family", text, self.name)
        if not has_exact_labels and (camps := self.facts.get("camps")):
            text = (
                f"The voters of {name} fall into two camps: the labels follow {listed(camps[0], 12)}, against "
                f"{listed(camps[1], 12)}. Which camp is right is {UNDETERMINED}. Add some exact labels."
            )
            yield Finding("camps", text, self.name, "undetermined", warns=True)
        elif not has_exact_labels and self.facts.get("shared"):
            text = (
                f"The voters of {name} agree more than independent ones would, so the confidence is an upper limit, "
                f"and the accuracy is {UNDETERMINED}. Add some exact labels."
            )
            yield Finding(
                "shared_errors", text, self.name, "undetermined" if self.facts["shared"] > _MOSTLY_SHARED else "remark"
            )
        if not (has_exact_labels or self.facts.get("shared")):
            yield self.assumes(
                f"each voter in {name} errs independently of the others and of the features, and most beat chance."
            )
        else:
            yield self.assumes(f"most voters in {name} beat chance.")

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        given, logp = self.majority(), safe_log(beliefs.posterior[:, self.rows].T)
        tied, likeliest = given.sum(axis=1) > 1, logp.argmax(axis=1)
        best = np.eye(len(self.classes), dtype=bool)[np.where(given, logp, -np.inf).argmax(axis=1)]
        # Whichever way a tie is broken, it is as likely wrong as right on the votes' own word.
        odds = np.maximum(log_mass(logp, ~best) - log_mass(logp, best), np.where(tied, 0, -np.inf))
        overruled = "the features and the voters' records favour another class"
        reasons = np.array(["the evidence is divided", overruled, "the votes are tied"], dtype=object)
        reason = reasons[np.where(tied, 2, ~given[np.arange(len(self)), likeliest])]
        return Suspicion(odds, named_sets(given, self.classes), np.array(self.classes, dtype=object)[likeliest], reason)

    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        cast, eta = self.ballots.tocoo(), softmax(beliefs.out_of_fold[:, self.rows]).T
        single = np.flatnonzero(self.ballot_mask.sum(axis=1)[cast.col] == 1)[: 2_000_000 // eta.shape[1] ** 2 + 50]
        tables = self._tables(beliefs.channels.get(str(self.name)))[self.ballot_annotator[cast.col[single]]]
        return np.einsum("vk,vkg->vg", eta[cast.row[single]], tables).ravel(), self.ballot_mask[
            cast.col[single]
        ].ravel()
