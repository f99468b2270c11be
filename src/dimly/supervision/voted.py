"""Define `Voted`, the sparse table of who gave which answer on which row, for votes, noisy labels and rules."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dimly.arrays import TINY, Array, Label, indices_by_key, log_mass, safe_log
from dimly.errors import short_repr
from dimly.supervision.classes import expand_class_columns, format_class_sets
from dimly.supervision.source import Beliefs, Source, SourceParameters, Suspicion

# Dataclass metadata that marks a field as a fitted parameter, which a model stores under the field's name.
FITTED_PARAMETER = {"fact": True}
# The prior share of rows on which a voter knows the class and does not guess. No voter is assumed to be perfect.
ASSUMED_SKILL = 2 / 3
# The pseudo-count with which a rate is shrunk toward its pooled value, so that a few votes cannot determine it.
PRIOR_VOTES = 20.0
# A voter counts as a pilot if it answers this share of the checked rows, and a far smaller share of the others.
_PILOT_COVERAGE = 0.8
# The reason that is shown for a suspect row whose votes are tied.
TIED = "the votes are tied"


@dataclass(frozen=True, eq=False, kw_only=True)
class Voted(Source, ABC):
    """The base class of sources that hold voters' answers. One statement is all the answers on one row.

    A ballot is a distinct combination of a voter, an answer and a confidence score.

    Attributes
    ----------
    ballots : A sparse matrix of shape (statements, ballots) that counts each ballot on each row.
    ballot_annotator : The index of each ballot's voter.
    ballot_mask : The classes in each ballot's answer, with shape (ballots, classes).
    annotators : The voters' names.
    ballot_confidence : Each ballot's confidence score, or None if there are no scores.
    """

    ballots: Any
    ballot_annotator: Array
    ballot_mask: Array
    annotators: tuple[Any, ...]
    ballot_confidence: Array | None = None
    # The weight of each voter's votes.
    voter_weights: dict[Any, float] = field(default_factory=dict, metadata=FITTED_PARAMETER)
    # For each voter, some confidence scores and the weight of a vote with each score, to interpolate between.
    curves: dict[Any, tuple[list[float], list[float]]] = field(default_factory=dict, metadata=FITTED_PARAMETER)
    # The voters that duplicate another, each as (voter, (the original's source, the original's name)).
    copies: list[tuple[Any, tuple[str, Any]]] = field(default_factory=list, metadata=FITTED_PARAMETER)
    # Classes that were added after the rules were written. A row on which no rule fires is no evidence for them.
    added_classes: tuple[str, ...] = ()
    # Whether rows may have been put to the voters because they were checked, as in a pilot.
    follows_checks: bool = False

    per_statement = ("ballots",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source with its ballots' class masks laid out for `classes`."""
        return replace(
            self, classes=tuple(classes), ballot_mask=expand_class_columns(self.ballot_mask, self.classes, classes, 0)
        )

    @property
    def voters(self) -> tuple[Any, ...]:
        """The names of the voters."""
        return self.annotators

    def voter_name(self, annotator: int) -> str:
        """Return how messages refer to the voter at this index, such as `'ann' of 'crowd'`."""
        name = self.annotators[annotator]
        return short_repr(self.name) if name is None else f"{short_repr(name)} of {short_repr(self.name)}"

    @property
    def fitted_parameters(self) -> SourceParameters:
        """The fitted parameters that a model stores: the non-empty fields marked `FITTED_PARAMETER`, by name."""
        return {
            spec.name: value
            for spec in fields(self)
            if spec.metadata == FITTED_PARAMETER and (value := getattr(self, spec.name))
        }

    def with_parameters(self, numbers: SourceParameters) -> Self:
        """Return the source with each `FITTED_PARAMETER` field replaced by its entry in `numbers`, if it has one."""
        updates = {
            spec.name: numbers[spec.name]
            for spec in fields(self)
            if spec.metadata == FITTED_PARAMETER and spec.name in numbers
        }
        return replace(self, **updates) if updates else self

    def without_voters(self, names: Collection[Any], rows: Array | None = None) -> Self:
        """Return the source without the named voters' votes, on all rows or only on `rows`.

        The voters stay in `annotators`, so the confusion matrices keep their shape.
        """
        is_named = np.array([name in names for name in self.annotators], dtype=bool)[self.ballot_annotator]
        is_removed, ballots = is_named[self.ballots.indices], self.ballots.copy()
        if rows is not None:
            is_removed &= np.repeat(np.isin(np.asarray(self.rows), rows), np.diff(ballots.indptr))
        ballots.data[is_removed] = 0
        ballots.eliminate_zeros()
        return replace(self, ballots=ballots).select(np.flatnonzero(np.diff(ballots.indptr)))

    def coverage_of(self, rows: Array) -> Array:
        """Return each voter's coverage of `rows`: the share of them that the voter has answered."""
        by_ballot = self.ballots.T @ np.isin(np.asarray(self.rows), rows)
        return np.bincount(self.ballot_annotator, by_ballot, len(self.annotators)) / max(len(rows), 1)

    def find_pilot_voters(self, checked: Array, others: Array) -> dict[Any, float]:
        """Find the voters that were run mainly on the checked rows, and return each one's coverage of `others`.

        Such a pilot voter gives more than one distinct answer, and covers far more of the `checked` rows than its
        coverage of the other rows would explain.
        """
        on_checked, on_others = self.coverage_of(checked).clip(max=1), self.coverage_of(others).clip(max=1)
        standard_error = np.sqrt((on_others * (1 - on_others) + 1 / max(len(checked), 1)) / max(len(checked), 1))
        is_pilot = (on_checked > on_others + 4 * standard_error) & ~self.single_answer_voters()
        is_pilot &= self.follows_checks | (on_checked >= _PILOT_COVERAGE)
        return {self.annotators[voter]: float(on_others[voter]) for voter in np.flatnonzero(is_pilot)}

    def tally(self) -> Array:
        """Return the vote counts, with shape (statements, classes). A vote for a set is split among its classes."""
        return np.asarray(self.ballots @ (self.ballot_mask / self.ballot_mask.sum(axis=1, keepdims=True).clip(1)))

    def majority(self) -> Array:
        """Return a mask of the classes with the most votes in each statement, including ties."""
        tally = self.tally()
        return np.asarray(tally >= tally.max(axis=1, keepdims=True) - 1e-9)

    def single_answer_voters(self) -> Array:
        """Return a mask of the voters that always give the same answer."""
        answers = np.unique(np.column_stack([self.ballot_annotator, np.packbits(self.ballot_mask, axis=1)]), axis=0)
        return np.asarray(np.bincount(answers[:, 0], minlength=len(self.annotators)) == 1)

    @cached_property
    def ballot_weights(self) -> Array:
        """The weight of each ballot: its voter's weight, times the weight of its confidence score.

        A voter that the fit has not seen gets the average weight.
        """
        average = np.mean(list(self.voter_weights.values()) or 1.0)
        weights = np.array([self.voter_weights.get(voter, average) for voter in self.annotators])[self.ballot_annotator]
        for ballots in indices_by_key(self.ballot_annotator) if self.ballot_confidence is not None else ():
            if curve := self.curves.get(self.annotators[self.ballot_annotator[ballots[0]]]):
                scores = np.asarray(self.ballot_confidence)[ballots]
                weights[ballots] *= np.nan_to_num(np.interp(scores, *curve), nan=1.0)
        return np.asarray(weights)

    @abstractmethod
    def ballot_log_odds(self, channel: Any) -> Array:
        """Return what each ballot adds to each class's log-odds, with shape (ballots, classes)."""

    def log_likelihoods(self, channel: Any) -> Array:
        """Return the sum of `ballot_log_odds` over each statement's votes, with shape (statements, classes)."""
        return np.asarray(self.ballots @ self.ballot_log_odds(channel))

    def ballot_likelihoods(self, tables: Array) -> Array:
        """Return the probability of each ballot under each true class, given the confusion matrices `tables`.

        The probability of a set is the sum over the answers in it.
        """
        ballot, given = np.nonzero(self.ballot_mask)
        likelihoods = np.zeros(self.ballot_mask.shape)
        np.add.at(likelihoods, ballot, tables[self.ballot_annotator[ballot], :, given])
        return likelihoods

    def confusion_counts(self, posterior: Array, tables: Array | None = None) -> Array:
        """Return the expected vote counts under `posterior`, with shape (voters, true classes, given classes).

        A vote for a set is split among its classes by the confusion matrices `tables`, or evenly without them.
        """
        ballot, given = np.nonzero(self.ballot_mask)
        annotator = self.ballot_annotator[ballot]
        share = 1 / self.ballot_mask.sum(axis=1)[ballot, None]
        if tables is not None:
            share = tables[annotator, :, given] / np.maximum(self.ballot_likelihoods(tables)[ballot], TINY)
        counts = np.zeros((len(self.annotators), len(self.classes), len(self.classes)))
        np.add.at(counts.transpose(0, 2, 1), (annotator, given), (self.ballots.T @ posterior)[ballot] * share)
        return counts

    @property
    def active_voters(self) -> Array:
        """The indices of the voters that have at least one vote.

        On a cluster the statements stay with the workers, so for a source with no statements every voter with a ballot
        counts.
        """
        return np.unique(self.ballot_annotator[self.ballots.indices if len(self) else slice(None)])

    def class_signatures(self) -> list[Array]:
        """Return the class masks of the ballots that were cast, which show the classes that the votes distinguish."""
        return [self.ballot_mask[np.unique(self.ballots.indices)]]

    def describe_statements(self) -> list[str]:
        """Return each row's votes as text, such as "ann: cat; bob: dog"."""
        answers = format_class_sets(self.ballot_mask, self.classes)
        voters = [self.annotators[i] for i in self.ballot_annotator]
        ballot_texts = [
            str(answer if voter is None else voter if str(voter).startswith(f"{answer}: ") else f"{voter}: {answer}")
            for voter, answer in zip(voters, answers, strict=True)
        ]
        ballots = np.split(self.ballots.indices, self.ballots.indptr[1:-1])[: len(self)]
        return ["; ".join(ballot_texts[i] for i in row_ballots) for row_ballots in ballots]

    def assess_statements(self, beliefs: Beliefs) -> Suspicion:
        """Return the posterior log-odds that each row's majority vote is wrong, with explanations."""
        majority, logp = self.majority(), safe_log(beliefs.tempered_posterior[:, self.rows].T)
        tied, likeliest = majority.sum(axis=1) > 1, logp.argmax(axis=1)
        best = np.eye(len(self.classes), dtype=bool)[np.where(majority, logp, -np.inf).argmax(axis=1)]
        # By the votes alone, a broken tie is as likely to be wrong as right, so its log-odds are at least 0.
        odds = np.maximum(log_mass(logp, ~best) - log_mass(logp, best), np.where(tied, 0, -np.inf))
        overruled = "the features and the voters' reliability favour another class"
        reasons = np.array(["the evidence is divided", overruled, TIED], dtype=object)
        reason = reasons[np.where(tied, 2, ~majority[np.arange(len(self)), likeliest])]
        return Suspicion(
            odds, format_class_sets(majority, self.classes), np.array(self.classes, dtype=object)[likeliest], reason
        )
