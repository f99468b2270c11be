"""`Voted`: a sparse table of who gave which answer on which row. Votes, noisy labels and rules each read one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dimly.arrays import TINY, Array, Label, log_mass, safe_log, split_by
from dimly.errors import shown
from dimly.supervision.classes import named_sets, widen
from dimly.supervision.source import Beliefs, Facts, Source, Suspicion

# The metadata of a field that a fit finds out, and that a model keeps under the field's name.
FACT = {"fact": True}
# Until something shows otherwise, a voter knows the class of this share of the rows. Nothing is taken for perfect.
ASSUMED_SKILL = 2 / 3
# A rate that is taken from votes is shrunk toward the wider one as by so many, so that a handful cannot set it.
PRIOR_VOTES = 20.0
# A column is taken for a pilot if it answers this share of the checked rows, and far fewer of the others.
_NEARLY_ALL = 0.8
TIED = "the votes are tied"


@dataclass(frozen=True, eq=False, kw_only=True)
class Voted(Source, ABC):
    """A statement is all of a row's answers.

    A ballot is one voter giving one answer. `ballots` counts them: a sparse matrix of statements by ballots.
    """

    ballots: Any
    ballot_annotator: Array
    ballot_mask: Array
    annotators: tuple[Any, ...]
    ballot_confidence: Array | None = None
    # By voter, how much they count; and their scores, with how much a vote of each counts.
    voter_weights: dict[Any, float] = field(default_factory=dict, metadata=FACT)
    curves: dict[Any, tuple[list[float], list[float]]] = field(default_factory=dict, metadata=FACT)
    # Each voter who repeats another, with that one's source and name.
    copies: list[tuple[Any, tuple[str, Any]]] = field(default_factory=list, metadata=FACT)
    # Classes that came after the rules were written, so that the rules' silence does not speak for them.
    added_classes: tuple[str, ...] = ()
    # Whether rows may have been put to the voters because they were checked, as in a pilot.
    follows_checks: bool = False

    per_statement = ("ballots",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        return replace(self, classes=tuple(classes), ballot_mask=widen(self.ballot_mask, self.classes, classes, 0))

    @property
    def voters(self) -> tuple[Any, ...]:
        return self.annotators

    def voter_name(self, annotator: int) -> str:
        name = self.annotators[annotator]
        return shown(self.name) if name is None else f"{shown(name)} of {shown(self.name)}"

    @property
    def facts(self) -> Facts:
        return {one.name: value for one in fields(self) if one.metadata == FACT and (value := getattr(self, one.name))}

    def having(self, numbers: Facts) -> Self:
        own = {one.name: numbers[one.name] for one in fields(self) if one.metadata == FACT and one.name in numbers}
        return replace(self, **own) if own else self

    def without_voters(self, names: Collection[Any], rows: Array | None = None) -> Self:
        """Return the source without these voters' votes, or only without those on some `rows`.

        They stay in its list of voters, so its channel still fits.
        """
        is_named = np.array([name in names for name in self.annotators], dtype=bool)[self.ballot_annotator]
        is_lost, ballots = is_named[self.ballots.indices], self.ballots.copy()
        if rows is not None:
            is_lost &= np.repeat(np.isin(np.asarray(self.rows), rows), np.diff(ballots.indptr))
        ballots.data[is_lost] = 0
        ballots.eliminate_zeros()
        return replace(self, ballots=ballots).select(np.flatnonzero(np.diff(ballots.indptr)))

    def coverage_of(self, rows: Array) -> Array:
        """Return for each voter the share of these rows that it has answered."""
        by_ballot = self.ballots.T @ np.isin(np.asarray(self.rows), rows)
        return np.bincount(self.ballot_annotator, by_ballot, len(self.annotators)) / max(len(rows), 1)

    def pilots(self, checked: Array, others: Array) -> dict[Any, float]:
        """Return the voters that were asked about rows because those were checked, each with its coverage of `others`.

        Such a voter gives several answers, and has far more of the checked rows than chance explains.
        """
        of_checked, of_others = self.coverage_of(checked).clip(max=1), self.coverage_of(others).clip(max=1)
        error = np.sqrt((of_others * (1 - of_others) + 1 / max(len(checked), 1)) / max(len(checked), 1))
        is_pilot = (of_checked > of_others + 4 * error) & ~self.one_sided()
        is_pilot &= self.follows_checks | (of_checked >= _NEARLY_ALL)
        return {self.annotators[voter]: float(of_others[voter]) for voter in np.flatnonzero(is_pilot)}

    def tally(self) -> Array:
        """A set is shared among its members."""
        return np.asarray(self.ballots @ (self.ballot_mask / self.ballot_mask.sum(axis=1, keepdims=True).clip(1)))

    def majority(self) -> Array:
        """Which classes have the most votes, by statement."""
        tally = self.tally()
        return np.asarray(tally >= tally.max(axis=1, keepdims=True) - 1e-9)

    def one_sided(self) -> Array:
        """Which voters only ever give one answer."""
        answers = np.unique(np.column_stack([self.ballot_annotator, np.packbits(self.ballot_mask, axis=1)]), axis=0)
        return np.asarray(np.bincount(answers[:, 0], minlength=len(self.annotators)) == 1)

    @cached_property
    def ballot_weights(self) -> Array:
        """How much each ballot counts. A voter who was never seen counts as the others do on average."""
        average = np.mean(list(self.voter_weights.values()) or 1.0)
        weights = np.array([self.voter_weights.get(voter, average) for voter in self.annotators])[self.ballot_annotator]
        for ballots in split_by(self.ballot_annotator) if self.ballot_confidence is not None else ():
            if curve := self.curves.get(self.annotators[self.ballot_annotator[ballots[0]]]):
                scores = np.asarray(self.ballot_confidence)[ballots]
                weights[ballots] *= np.nan_to_num(np.interp(scores, *curve), nan=1.0)
        return np.asarray(weights)

    @abstractmethod
    def ballot_logs(self, channel: Any) -> Array:
        """What each ballot adds to each class's score."""

    def log_likelihoods(self, channel: Any) -> Array:
        return np.asarray(self.ballots @ self.ballot_logs(channel))

    def ballot_likelihoods(self, tables: Array) -> Array:
        """The probability of each ballot under each true class. A set is the event that the answer lies in it."""
        ballot, given = np.nonzero(self.ballot_mask)
        likelihoods = np.zeros(self.ballot_mask.shape)
        np.add.at(likelihoods, ballot, tables[self.ballot_annotator[ballot], :, given])
        return likelihoods

    def confusion_counts(self, posterior: Array, tables: Array | None = None) -> Array:
        """Expected votes by annotator, true class and given class. A set is shared as `tables` expect."""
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
        """A source on a cluster leaves its statements with the workers, so there all count as active."""
        return np.unique(self.ballot_annotator[self.ballots.indices if len(self) else slice(None)])

    def by_class(self) -> list[Array]:
        return [self.ballot_mask[np.unique(self.ballots.indices)]]

    def in_words(self) -> list[str]:
        answers = named_sets(self.ballot_mask, self.classes)
        voters = [self.annotators[i] for i in self.ballot_annotator]
        said = [
            str(answer if voter is None else voter if str(voter).startswith(f"{answer}: ") else f"{voter}: {answer}")
            for voter, answer in zip(voters, answers, strict=True)
        ]
        ballots = np.split(self.ballots.indices, self.ballots.indptr[1:-1])[: len(self)]
        return ["; ".join(said[i] for i in own) for own in ballots]

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        given, logp = self.majority(), safe_log(beliefs.tempered_posterior[:, self.rows].T)
        tied, likeliest = given.sum(axis=1) > 1, logp.argmax(axis=1)
        best = np.eye(len(self.classes), dtype=bool)[np.where(given, logp, -np.inf).argmax(axis=1)]
        # Whichever way a tie is broken, it is as likely wrong as right on the votes' own word.
        odds = np.maximum(log_mass(logp, ~best) - log_mass(logp, best), np.where(tied, 0, -np.inf))
        overruled = "the features and the voters' records favour another class"
        reasons = np.array(["the evidence is divided", overruled, TIED], dtype=object)
        reason = reasons[np.where(tied, 2, ~given[np.arange(len(self)), likeliest])]
        return Suspicion(odds, named_sets(given, self.classes), np.array(self.classes, dtype=object)[likeliest], reason)
