"""Define the source of tests for whether a group contains a class: multiple-instance bags and pooled tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import logit

from dimly.arrays import Array, Label, first_true, indices_by_key
from dimly.errors import DimlyError, classes_option, option, short_repr
from dimly.findings import UNDETERMINED, Finding
from dimly.kinds.bounds import feasible_box
from dimly.kinds.presence_terms import (
    MAX_JOINT_CLASSES,
    IndependentPresence,
    JointPresence,
    log_complement,
    n_uncertain,
    result_likelihoods,
)
from dimly.objective.lattice import MAX_ROWS
from dimly.simplex.sets import SetBatch
from dimly.supervision.classes import Classes, Vocabulary, expand_class_columns, outcome_classes, read_flags
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.inputs import as_column, as_group_table, class_columns, common_index, pandas_index
from dimly.supervision.options import build_supervision, numbers_per_statement, source_description
from dimly.supervision.roles import Forecastable, Tunable
from dimly.supervision.source import PRIOR_ERROR_LOG_ODDS, Beliefs, FittedSource, Source, SourceParameters, Suspicion
from dimly.supervision.term import TermBuilder

# The values that dependence="auto" compares. The default, 0.5, comes first, since it is never far wrong.
DEPENDENCES = (0.5, 0.0, 1.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Presence(Tunable, Forecastable):
    """A source of test results on whether each group contains each class.

    `found` has shape (groups, classes), and holds 1, 0, or NaN where the class was not tested. `dependence` runs from 0
    for independent rows to 1 for near duplicates. With "auto" it is None until it has been chosen on held-out bags.
    """

    found: Array
    sensitivity: Array
    specificity: Array
    dependence: float | None

    per_statement = ("found", "sensitivity", "specificity")

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`. Raise DimlyError if an error-free test result is impossible."""
        found = expand_class_columns(self.found, self.classes, classes, np.nan)
        too_many_found = ((found == 1).sum(axis=1) > np.ceil(self.sizes - 1e-9)) & (self.specificity == 1)
        if too_many_found.any():
            raise self.statement_error(
                first_true(too_many_found),
                f"it has fewer rows than classes found. Correct it, or set {option('specificity')}.",
            )
        none_found = (found == 0).all(axis=1) & (self.sensitivity == 1)
        if none_found.any():
            raise self.statement_error(
                first_true(none_found),
                f"no class at all was found in it. Declare a background class with {classes_option()}.",
            )
        return replace(self, classes=tuple(classes), found=found)

    def allowed_sets(self) -> SetBatch:
        """Return bounds on the shares: at least `specificity / size` if found, and at most `1 - sensitivity` if not."""
        lower = (self.found == 1) * (self.specificity / np.maximum(self.sizes, 1))[:, None]
        return feasible_box(lower, np.where(self.found == 0, 1 - self.sensitivity[:, None], 1.0))

    def terms(self, row_counts: Array, unit: Array) -> Iterator[TermBuilder]:
        """Yield the likelihood terms: joint for small groups that are tested for several classes, else independent."""
        if_absent, if_present = result_likelihoods(self.found, self.sensitivity, self.specificity)
        exponent = np.maximum(self.sizes, 1) ** -(self.dependence or 0.0)
        uncertain = n_uncertain(if_absent, if_present)
        tests_several = (~np.isnan(self.found)).sum(axis=1) > 1
        joint = tests_several & unit & (exponent == 1) & (row_counts <= MAX_ROWS) & (uncertain <= MAX_JOINT_CLASSES)
        yield np.flatnonzero(~joint), lambda i: IndependentPresence(if_absent[i], if_present[i], exponent[i])
        for batch in indices_by_key(uncertain[joint]):
            yield np.flatnonzero(joint)[batch], lambda i: JointPresence(if_absent[i], if_present[i])

    def parameter_grid(self) -> list[SourceParameters]:
        """Return the values of `dependence` to compare, or none if it is already set."""
        return [{"dependence": value} for value in DEPENDENCES if self.dependence is None]

    def with_parameters(self, numbers: SourceParameters) -> Self:
        """Return the source with the chosen `dependence`, unless it is already set."""
        return replace(self, dependence=numbers.get("dependence")) if self.dependence is None else self

    def fitted_state(self, channel: None) -> FittedSource:
        """Return the `dependence` in use, for the model to store."""
        return FittedSource({"dependence": self.dependence or 0.0})

    def strata(self) -> Array:
        """Return whether any class was found in each group."""
        return np.asarray((self.found == 1).any(axis=1))

    def class_signatures(self) -> list[Array]:
        """Return the test results, which show the classes that the source distinguishes."""
        return [self.found]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield a finding if the tests leave the prevalence undetermined, and the assumptions about the tests."""
        if all(isinstance(source, Presence) and not (source.found == 0).any() for source in observed):
            text = f"The prevalence is {UNDETERMINED}: every group is positive. Test smaller groups."
            yield Finding("all_positive", text, self.name, "undetermined")
        elif self.dependence:
            text = (
                f"The prevalence is {UNDETERMINED}: rows in a bag are dependent, so the probabilities only rank them."
            )
            yield Finding("dependent_bags", text, self.name, "undetermined")
        independent = "" if self.dependence else ", and a group's rows are independent"
        yield self.assumption_finding(
            f"the tests in {short_repr(self.name)} have the stated sensitivity and specificity{independent}."
        )

    def positive_test_probability(self, log_absent: Array) -> Array:
        """Return the probability that each group tests positive for each class, with shape (groups, classes).

        `log_absent` is each group's sum of `log(1 - η)` over its rows, with η their class probabilities.
        """
        absent = np.exp(log_absent * np.maximum(self.sizes, 1)[:, None] ** -(self.dependence or 0.0))
        return np.asarray(absent * (1 - self.specificity[:, None]) + (1 - absent) * self.sensitivity[:, None])

    def _test_probabilities(self, beliefs: Beliefs) -> Array:
        """Return the out-of-fold probability that each group tests positive for each class."""
        return self.positive_test_probability(beliefs.statement_sums(self, log_complement))

    def assess_statements(self, beliefs: Beliefs) -> Suspicion:
        """Assess each group by its test result that is least probable out of fold."""
        probability = self._test_probabilities(beliefs).clip(1e-12, 1 - 1e-12)
        odds_against = np.where(
            np.isnan(self.found), -np.inf, logit(np.where(self.found == 1, 1 - probability, probability))
        )
        worst = np.arange(len(self)), odds_against.argmax(axis=1)
        given, expected = (
            [
                f"{self.classes[k]} {'found' if p > 0.5 else 'not found'}"
                for k, p in zip(worst[1], table[worst], strict=True)
            ]
            for table in (self.found, probability)
        )
        reasons = [f"its rows give it a {p:.1%} chance of being found" for p in probability[worst]]
        return Suspicion(PRIOR_ERROR_LOG_ODDS + odds_against[worst], given, expected, reasons)

    def report_probabilities(self, beliefs: Beliefs) -> tuple[Array, Array]:
        """Return the out-of-fold probability that each test is positive, and whether it is."""
        tested = ~np.isnan(self.found)
        return self._test_probabilities(beliefs)[tested], self.found[tested] == 1


def presence(
    groups: Any,
    found: Any,
    *,
    per_row: bool = False,
    positive: Any = True,
    negative: Any = False,
    sensitivity: Any = 1,
    specificity: Any = 1,
    dependence: float | str = 0,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Create a source that says whether each group contains a positive row.

    It covers pooled tests, and the bags of multiple-instance learning.

    Parameters
    ----------
    groups : A group id for each row, or `Groups`.
    found : A Boolean mapping or series by group, or a table by group and class.
    per_row : Whether `found` repeats the group's result on each row instead.
    positive, negative : The two classes' names.
    sensitivity, specificity : The probability that a positive group tests positive, and a negative one negative.
    dependence : 0 for pooled tests, up to 1 for bags of near copies, or "auto" to choose on held-out bags. A bag of
        n rows lacks a class with probability `prod(1 - η) ** (n ** -dependence)`.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.presence([1, 1, 2, 2], {1: True, 2: False})
    Supervision(4 rows; presence: 2 groups)
    """
    vocabulary = Vocabulary(source_description("presence", name), classes)
    where = vocabulary.where
    all_groups, index = as_groups(groups, where)
    if per_row:
        index = common_index(index, pandas_index(found), f"{where}: groups and found")
        found = found if isinstance(found, pd.DataFrame) else as_column(found, where)
    elif hasattr(found, "__len__") and not hasattr(found, "keys"):
        raise DimlyError(f"{where}: give found as a mapping or series by group, or pass per_row=True.")
    else:
        found = as_group_table(found, where if len(found) != all_groups.n_rows else f"{where} (without per_row=True)")
    if isinstance(found, pd.DataFrame):
        source_classes, frame = class_columns(found, vocabulary)
        flags = np.column_stack([read_flags(frame.iloc[:, k], where) for k in range(len(source_classes))])
    else:
        positive_class, negative_class = outcome_classes(positive, negative, vocabulary)
        source_classes = vocabulary.classes(
            [positive_class] if negative_class is None else [positive_class, negative_class]
        )
        flags = expand_class_columns(
            read_flags(found, where, positive_class, negative_class)[:, None], [positive_class], source_classes, np.nan
        )
    entries = all_groups.ids if per_row else found.index
    if per_row:
        flags = _one_result_per_group(all_groups, flags, where)
    has_result = ~np.isnan(flags).all(axis=1)
    source = Presence(
        kind="presence",
        name=name,
        classes=source_classes,
        groups=all_groups.select_by_id(entries[has_result], where),
        found=flags[has_result],
        sensitivity=np.ones(has_result.sum()),
        specificity=np.ones(has_result.sum()),
        dependence=_read_dependence(dependence, where),
    )
    source = replace(
        source,
        sensitivity=numbers_per_statement(source, "sensitivity", sensitivity, None, entries, most=1),
        specificity=numbers_per_statement(source, "specificity", specificity, None, entries, most=1),
    )
    if np.any(source.sensitivity + source.specificity <= 1):
        raise DimlyError(f"{where}: such a test is no better than chance. Sensitivity plus specificity must exceed 1.")
    return build_supervision(source, all_groups.n_rows, index, weight, loss, entries)


def _one_result_per_group(groups: Groups, flags: Array, where: str) -> Array:
    """Reduce results that are repeated on each row to one for each group. Raise DimlyError if they conflict."""
    if len(flags) != groups.n_rows:
        raise DimlyError(
            f"{where}: found has {len(flags):,} values, but groups has {groups.n_rows:,} rows. "
            "With per_row=True, repeat each group's result on all its rows."
        )
    any_positive, any_negative = (groups.membership @ (flags == result).astype(float) > 0 for result in (1, 0))
    conflicts = any_positive & any_negative
    if conflicts.any():
        raise DimlyError(
            f"{where}, group {short_repr(groups.ids[first_true(conflicts.any(axis=1))])}: its rows repeat different "
            "results. Give each test one result, and a retest its own group or source."
        )
    return np.where(any_positive, 1.0, np.where(any_negative, 0.0, np.nan))


def _read_dependence(dependence: Any, where: str) -> float | None:
    """Validate the `dependence` argument, and return it as a number from 0 to 1, or None for "auto"."""
    if isinstance(dependence, Real) and 0 <= float(dependence) <= 1:
        return float(dependence)
    if isinstance(dependence, str) and dependence == "auto":
        return None
    raise DimlyError(f"{where}: dependence={short_repr(dependence)}. Give a number from 0 to 1, or 'auto'.")
