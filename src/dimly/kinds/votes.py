"""Define the sources of answers that may be wrong, in which each voter has a confusion matrix.

The matrix is learnt for votes, and stated by the user for noisy labels. Its rows are true classes, and its columns are
given answers.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import xlogy

from dimly import limits
from dimly.arrays import TINY, Array, Label, safe_log, softmax
from dimly.errors import DimlyError, format_list, short_repr
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.voter_tables import (
    guessing_tables,
    hierarchical_tables,
    multilabel_tables,
    ordinal_tables,
    pooled_accuracy,
    shrunk_accuracies,
    symmetric_tables,
)
from dimly.simplex.sets import Box, SetBatch
from dimly.supervision.classes import expand_class_columns
from dimly.supervision.roles import BallotScores, Exact, Fallible, Forecastable, LearntChannel, RowLikelihood
from dimly.supervision.source import Beliefs, FittedSource, Source
from dimly.supervision.voted import FITTED_PARAMETER, Voted

# If correlated errors cost the voters more than this share of their weight, their confusion matrices are unreliable.
_MAX_SHARED_WEIGHT = 0.25
# The significance level, over all voters together, for reporting a voter who always gives the same answer.
_CONSTANT_VOTER_LEVEL = 0.001


class _ConfusionMatrixSource(Voted, RowLikelihood, Forecastable):
    """The base class of sources whose likelihood comes from a confusion matrix for each voter."""

    @abstractmethod
    def _confusion_matrices(self, channel: Any) -> Array:
        """Return the confusion matrices, with shape (voters, true classes, given classes)."""

    def ballot_log_odds(self, channel: Any) -> Array:
        """Return each ballot's log-likelihood under each true class, times the ballot's weight."""
        return np.asarray(
            safe_log(self.ballot_likelihoods(self._confusion_matrices(channel))) * self.ballot_weights[:, None]
        )

    def fitted_state(self, channel: Any) -> FittedSource:
        """Return the fitted parameters, with the names and confusion matrices of the voters that have votes."""
        active = self.active_voters
        tables = self._confusion_matrices(channel)[active] if len(active) else None
        return FittedSource(self.fitted_parameters, [self.annotators[i] for i in active], tables)

    def report_probabilities(self, beliefs: Beliefs) -> tuple[Array, Array]:
        """Return the out-of-fold probability of each possible answer for each vote, and whether it was given.

        Votes for sets are skipped, and the number of votes is capped to limit memory.
        """
        votes, eta = self.ballots.tocoo(), softmax(beliefs.out_of_fold[:, self.rows]).T
        single = np.flatnonzero(self.ballot_mask.sum(axis=1)[votes.col] == 1)[: 2_000_000 // eta.shape[1] ** 2 + 50]
        tables = self._confusion_matrices(beliefs.channels.get(str(self.name)))[
            self.ballot_annotator[votes.col[single]]
        ]
        probabilities = np.einsum("vk,vkg->vg", eta[votes.row[single]], tables)
        return probabilities.ravel(), self.ballot_mask[votes.col[single]].ravel()


@dataclass(frozen=True, eq=False, kw_only=True)
class NoisyLabels(_ConfusionMatrixSource):
    """A source of labels with known noise.

    `noise` is the share of labels that are wrong, or a confusion matrix of true classes by given labels.
    """

    noise: float | Array

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`.

        Raise DimlyError if the confusion matrix lacks a class, or if the noise rate is no better than chance.
        """
        if isinstance(self.noise, np.ndarray) and self.classes != tuple(classes):
            absent = [label for label in classes if label not in self.classes]
            raise DimlyError(
                f"{self.where}: the noise table lacks {format_list(absent)}. Give it a row for each class."
            )
        if isinstance(self.noise, float) and self.noise >= 1 - 1 / len(classes):
            raise DimlyError(
                f"{self.where}: with {len(classes)} classes, labels with noise={self.noise:g} are no better than "
                "chance. Give the share of labels that are wrong, or a confusion matrix."
            )
        return super().aligned(classes)

    def aligned_with_other(self, classes: Sequence[Label], other: Label, is_shared: Array) -> Self:
        """Align the source, adding the class `other` to a confusion matrix that lacks only that class.

        A row of that class is equally likely to get any of the matrix's labels.
        """
        if not isinstance(self.noise, np.ndarray) or {*classes} - {*self.classes} != {other}:
            return self.aligned(classes)
        noise = expand_class_columns(
            expand_class_columns(self.noise.T, self.classes, classes, 1 / len(self.classes)).T, self.classes, classes, 0
        )
        return super(NoisyLabels, replace(self, noise=noise)).aligned(classes)

    def _confusion_matrices(self, channel: None) -> Array:
        """Return the known confusion matrix, or a symmetric one for the known noise rate."""
        if isinstance(self.noise, np.ndarray):
            return self.noise[None]
        return symmetric_tables(np.array([1 - self.noise]), len(self.classes))

    def allowed_sets(self) -> SetBatch:
        """Return a lower bound on each given class's probability: its diagonal entry's share of its matrix column."""
        table = self._confusion_matrices(None)[0]
        return Box(self.tally() * np.diag(table) / np.maximum(table.sum(axis=0), TINY), 1.0)

    def class_signatures(self) -> list[Array]:
        """Return arrays that show which classes the labels distinguish. A confusion matrix distinguishes them all."""
        return Source.class_signatures(self) if isinstance(self.noise, np.ndarray) else super().class_signatures()

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield the assumption that the stated error rates hold, whatever the features."""
        yield self.assumption_finding(f"{short_repr(self.name)} has the stated error rates, whatever the features.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Votes(_ConfusionMatrixSource, LearntChannel, Fallible):
    """A source of votes, in which each voter's confusion matrix is learnt by EM."""

    # Each class's position on the scale, if the classes are ordered.
    ranks: list[int] = field(default_factory=list, metadata=FITTED_PARAMETER)
    # For one label of a multi-label problem: each voter's confusion counts, pooled over all labels.
    borrowed: dict[Any, list[list[float]]] = field(default_factory=dict, metadata=FITTED_PARAMETER)
    # The families: groups of voters whose errors are correlated.
    families: list[list[Any]] = field(default_factory=list, metadata=FITTED_PARAMETER)
    # If the voters split in two: those whom the labels follow, and the family that they overrule.
    camps: list[list[Any]] = field(default_factory=list, metadata=FITTED_PARAMETER)
    # The share of their weight that the voters lose because their errors are correlated.
    shared: float = field(default=0.0, metadata=FITTED_PARAMETER)
    # The weight of the plain vote shares, against the posterior, as the truth from which confusion matrices are learnt.
    # The matrices are also shrunk toward symmetric noise by its square.
    anchor: float = field(default=0.0, metadata=FITTED_PARAMETER)

    can_contradict = False

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`. Raise DimlyError if the confusion matrices would be too large."""
        limits.check(
            f"{self.where}: annotators times classes squared",
            len(self.annotators) * len(classes) ** 2,
            limits.ANNOTATOR_TABLE_CELLS,
            "Give annotators with very few votes one shared name.",
        )
        return super().aligned(classes)

    def class_masks(self) -> Array:
        """Return a mask of the classes that got any vote on each row. A row without votes allows every class."""
        masks = self.ballots @ self.ballot_mask.astype(float) > 0
        return np.asarray(masks | ~masks.any(axis=1, keepdims=True))

    def _confusion_matrices(self, channel: Any) -> Array:
        """Return the voters' learnt confusion matrices."""
        return np.asarray(channel)

    def ballot_scores(self, channel: Any) -> BallotScores:
        """Return the ballots with their log-likelihoods under `channel` and their plain weighted votes."""
        votes = self.ballot_mask * self.ballot_weights[:, None]
        return BallotScores(self.ballots, self.ballot_annotator, self.ballot_log_odds(channel), votes)

    def sufficient_statistics(self, channel: Any, posterior: Array) -> Array:
        """Return each voter's expected confusion counts, with the posterior moved toward the votes by `anchor`."""
        if self.anchor:
            votes = self.ballots @ (self.ballot_mask * self.ballot_weights[:, None]) + TINY
            posterior = (1 - self.anchor) * posterior + self.anchor * votes / votes.sum(axis=1, keepdims=True)
        return self.confusion_counts(posterior if self.weight is None else posterior * self.weights[:, None], channel)

    def estimate_channel(self, channel: Any, statistics: Array) -> Array:
        """Return the confusion matrices estimated from the counts, moved toward symmetric noise by `anchor ** 2`."""
        tables = self._estimate_tables(channel, statistics)
        if not self.anchor:
            return tables
        # With correlated errors, a bias that most voters share would be mistaken for an error of the other voters.
        symmetric = symmetric_tables(shrunk_accuracies(statistics), len(self.classes))
        return np.asarray(tables + self.anchor**2 * (symmetric - tables))

    def _estimate_tables(self, channel: Any, statistics: Array) -> Array:
        """Estimate the confusion matrices with the model that suits the task: ordinal, multi-label or general.

        In the general case, the first step of EM gives all voters the same accuracy.
        """
        if self.ranks:
            return ordinal_tables(statistics, np.array(self.ranks))
        if self.borrowed:
            borrowed = [self.borrowed.get(voter, [[0, 0], [0, 0]]) for voter in self.annotators]
            return multilabel_tables(statistics, np.array(borrowed))
        if channel is None:
            return guessing_tables(np.full(len(statistics), pooled_accuracy(statistics)), statistics)
        return hierarchical_tables(statistics)

    @property
    def has_free_tables(self) -> bool:
        """Whether the confusion matrices are unconstrained: neither ordinal nor pooled over several labels."""
        return not (self.ranks or self.borrowed)

    def with_less_noise(self, channel: Array, share: float) -> Array:
        """Return the confusion matrices with every error probability multiplied by `share`."""
        return np.asarray(share * channel + (1 - share) * np.eye(len(self.classes)))

    def stored_channel(self, learnt: FittedSource) -> Array | None:
        """Return the stored confusion matrix of each voter. A voter that the model has not seen gets the average."""
        if learnt.tables is None:
            return None
        known = dict(zip(learnt.voters, learnt.tables, strict=True))
        average = learnt.tables.mean(axis=0)
        return np.array([known.get(voter, average) for voter in self.annotators])

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield findings on rows with single votes, voters with a constant answer, and correlated errors."""
        name = short_repr(self.name)
        if len(observed) == 1 and self.ballots.sum(axis=1).max() <= 1:
            text = (
                f"No row of {name} has a second opinion, so its accuracy is assumed, and only the features can show "
                "a vote to be wrong. Check some rows to measure it."
            )
            yield Finding("accuracy_assumed", text, self.name, warns=True)
        if constant := self._constant_voters():
            text = f"In {name}, {format_list(constant, 40)} always give the same answer, so they count for little."
            yield Finding("constant", text, self.name)
        yield from self._shared_error_findings(any(isinstance(source, Exact) for source in observed))

    def _constant_voters(self) -> list[Any]:
        """Return the names of the voters that always give the same answer, on more rows than chance can explain.

        The test takes that answer to be as common as it is among the other voters, with a Bonferroni correction.
        """
        n_cast, is_one_sided = self.ballots.sum(axis=0), self.single_answer_voters()[self.ballot_annotator]
        others_counts = (n_cast * ~is_one_sided) @ self.ballot_mask + 1
        log_p_value = np.bincount(
            self.ballot_annotator, xlogy(n_cast, self.ballot_mask @ others_counts / others_counts.sum())
        )
        candidates = np.unique(self.ballot_annotator[is_one_sided])
        return [
            self.annotators[i]
            for i in candidates
            if log_p_value[i] < np.log(_CONSTANT_VOTER_LEVEL / len(log_p_value)) and len(log_p_value) > 1
        ]

    def _shared_error_findings(self, has_exact_labels: bool) -> Iterator[Finding]:
        """Yield findings on voters with correlated errors, and then the source's assumption about its voters."""
        name = short_repr(self.name)
        for family in self.families:
            text = (
                f"In {name}, the voters {format_list(family, 12)} are a family: they share errors, so each counts for "
                "less."
            )
            yield Finding("family", text, self.name)
        if not has_exact_labels and (camps := self.camps):
            text = (
                f"The voters of {name} fall into two camps: the labels follow {format_list(camps[0], 12)}, against "
                f"{format_list(camps[1], 12)}. Which camp is right is {UNDETERMINED}. Add some exact labels."
            )
            yield Finding("camps", text, self.name, "undetermined", warns=True)
        elif not has_exact_labels and self.shared:
            text = (
                f"The voters of {name} agree more than independent ones would, "
                f"so the accuracy is {UNDETERMINED}. Add some exact labels."
            )
            yield Finding(
                "shared_errors", text, self.name, "undetermined" if self.shared > _MAX_SHARED_WEIGHT else "remark"
            )
        if not (has_exact_labels or self.shared):
            yield self.assumption_finding(
                f"each voter in {name} errs independently of the others and of the features, and most beat chance."
            )
        else:
            yield self.assumption_finding(f"most voters in {name} beat chance.")
