"""Define `Source`, the base class of every kind of evidence. Optional capabilities are in `roles.py`.

A kind overrides the methods that apply to it. At a minimum it implements `class_masks` or `allowed_sets`, which give
the class distributions that each statement allows, as in the paper's minimum-entropy principle.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from dimly.archive import stored
from dimly.arrays import Array, Label
from dimly.findings import Finding
from dimly.simplex.sets import Box, SetBatch
from dimly.supervision.classes import format_class_sets
from dimly.supervision.groups import Groups
from dimly.supervision.statements import Statements
from dimly.supervision.term import TermBuilder

# Each source's learnt noise model, by the source's name.
Channels = dict[str, Array]
# The sufficient statistics from which EM estimates each noise model, by the source's name.
Statistics = dict[str, Array]
# A source's parameters that are fixed before the final fit, by name. The values must be storable in a model file.
SourceParameters = dict[str, Any]


@stored("learnt")
@dataclass(frozen=True)
class FittedSource:
    """The fitted parameters of one source, as a model stores them.

    Attributes
    ----------
    numbers : The parameters other than confusion matrices, by name.
    voters : The voters' names, in the order of `tables`.
    tables : The confusion matrices, with shape (voters, true classes, reports), or None.
    reports : The names along the last axis of `tables`. None means the classes.
    """

    numbers: SourceParameters = field(default_factory=dict)
    voters: list[Any] = field(default_factory=list)
    tables: Array | None = None
    reports: list[str] | None = None


class Beliefs(Protocol):
    """The model's predictions for the rows, which a diagnosis gives to a source to assess its statements.

    The arrays have shape (classes, rows). The scores are out of fold, so that no statement supports itself.
    """

    channels: Channels

    @property
    def out_of_fold(self) -> Array:
        """Each row's class scores (logits) from a model that did not see the row's evidence."""

    @property
    def tempered_posterior(self) -> Array:
        """Each row's posterior class probabilities, tempered to allow for errors that voters share."""

    def statement_sums(self, source: "Source", function: Callable[[Array], Array], conditioned: bool = True) -> Array:
        """Sum `function` of the out-of-fold log-probabilities over each statement's rows.

        The result has shape (statements, classes). With `conditioned`, each row's probabilities are first conditioned
        on the statements about that row alone.
        """

    def assess_by_allowed_sets(self, source: "Source") -> "Suspicion":
        """Return how likely each statement of `source` is to be wrong, judged by its allowed sets alone."""


class Suspicion(NamedTuple):
    """How likely each statement of a source is to be wrong, with the text that explains it.

    Attributes
    ----------
    log_odds : The log-odds that the statement is wrong.
    given : What the statement says.
    suggestion : What the model expects instead.
    reason : Why the statement is in doubt.
    """

    log_odds: Array
    given: Any
    suggestion: Any
    reason: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Statements):
    """The base class of one source of evidence, such as a column of labels or a table of counts."""

    # Whether the statements are observations, and so can be held out.
    is_observed: ClassVar[bool] = True
    # Whether the statements, as they were collected, can show how common each class is.
    shows_shares: ClassVar[bool] = True

    @property
    def voters(self) -> tuple[Any, ...]:
        """The names of the source's voters. A source without named voters has the single voter None."""
        return (None,)

    # Allowed sets, for the paper's minimum-entropy principle

    def class_masks(self) -> Array | None:
        """Return a mask of the classes that each statement allows, with shape (statements, classes).

        Return None if the statements are not plain sets of classes (faces of the simplex).
        """
        return None

    def allowed_sets(self) -> SetBatch:
        """Return the set of class distributions that each statement allows, by default from `class_masks`."""
        masks = np.asarray(self.class_masks())
        return Box(masks & (masks.sum(axis=1, keepdims=True) == 1), masks)

    def set_axes(self) -> tuple[Label, ...]:
        """Return the classes in the order of the allowed sets' axes."""
        return self.classes

    def implied_sources(self, n_rows: int) -> list["Source"]:
        """Return extra sources for what this source implies about all its rows together, such as a class prior."""
        return []

    # The likelihood of groups

    def terms(self, row_counts: Array, unit: Array) -> Iterable[TermBuilder] | None:
        """Return the likelihood terms of the groups, as pairs of statement indices and a function that builds a term.

        None means that the source has no likelihood, and its loss is the divergence from the allowed sets. `row_counts`
        is each group's number of rows, and `unit` marks the groups whose membership weights are all 1.
        """
        return None

    def subsampled(self, sample: Groups) -> Self:
        """Return the source restricted to a subsample of each group's rows, as in a minibatch.

        The sampled rows are scaled up to the group's size, and the statement's weight is multiplied by the sampled
        share.
        """
        share = sample.sizes / self.sizes
        scaled = Groups(sample.membership.multiply(1 / share[:, None]), sample.ids)
        return replace(self, groups=scaled, weight=self.weights * share)

    # Fitted parameters and cross-validation

    def with_parameters(self, numbers: SourceParameters) -> Self:
        """Return the source with the fitted parameters in `numbers` applied. Those that it does not use are ignored."""
        return self

    def fitted_state(self, channel: Any) -> FittedSource:
        """Return what a fitted model stores about this source. `channel` is its learnt noise model, or None."""
        return FittedSource(tables=channel)

    def strata(self) -> Array | int:
        """Return a small integer for each statement, or one for all, by which cross-validation folds are stratified."""
        return 0

    def labels_per_statement(self) -> int:
        """Return how many labels one statement is worth when the evidence is counted for model selection."""
        return 1

    # Findings

    def findings(self, observed: Sequence["Source"], has_balance: bool) -> Iterable[Finding]:
        """Return findings on what the source assumes and what it leaves undetermined.

        `observed` lists all the non-empty observed sources, including this one.
        """
        return []

    def assumption_finding(self, text: str) -> Finding:
        """Return a finding that states `text` as an assumption of this source."""
        return Finding(f"assumes_{self.kind}", text, self.name, "assumption")

    def class_signatures(self) -> list[Array]:
        """Return arrays with a column for each class, used to detect classes that the source cannot tell apart.

        Two classes are indistinguishable if their columns are equal in every array.
        """
        masks = self.class_masks()
        return [np.arange(len(self.classes))[None] if masks is None else masks]

    def describe_statements(self) -> Sequence[str]:
        """Return a short description of each statement about a row, to show to someone who checks that row."""
        masks = self.class_masks()
        return [""] * len(self) if masks is None else list(map(str, format_class_sets(masks, self.classes)))

    def assess_statements(self, beliefs: Beliefs) -> Suspicion:
        """Return the log-odds that each statement is wrong given the rest of the evidence, with explanations."""
        return beliefs.assess_by_allowed_sets(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Unlabelled(Source):
    """Rows with no label information, held as a source so that they can have their own weight or loss."""

    kind: str = "unlabelled"
    is_observed = False

    def class_masks(self) -> Array:
        """Return a mask that allows every class on every row."""
        return np.ones((len(self), len(self.classes)), dtype=bool)

    def class_signatures(self) -> list[Array]:
        """Return no arrays, since unlabelled rows distinguish no classes."""
        return []


# The prior log-odds that a supposedly certain statement is wrong: 1 in 20.
PRIOR_ERROR_LOG_ODDS = float(np.log(1 / 19))
