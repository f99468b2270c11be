"""Tests of whether a group holds a class: multiple-instance bags, and pooled tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import logit

from dimly.arrays import Array, Label, first, split_by
from dimly.errors import DimlyError, classes_option, option, shown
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
from dimly.supervision.classes import Classes, Vocabulary, outcome_classes, read_flags, widen
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.inputs import as_column, by_group, class_columns, common_index, pandas_index
from dimly.supervision.options import finish, numbers_for, place
from dimly.supervision.roles import Forecastable, Tunable
from dimly.supervision.source import BLUNDER_ODDS, Beliefs, Facts, Learnt, Source, Suspicion
from dimly.supervision.term import Family

# From independent rows at 0 to near copies at 1. The middle is first, since it is never far wrong.
DEPENDENCES = (0.5, 0.0, 1.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Presence(Tunable, Forecastable):
    """Whether a test found each class in each group: 1, 0, or NaN where it did not look.

    `dependence` is None until it has been chosen on held-out bags.
    """

    found: Array
    sensitivity: Array
    specificity: Array
    dependence: float | None

    per_statement = ("found", "sensitivity", "specificity")

    def aligned(self, classes: Sequence[Label]) -> Self:
        found = widen(self.found, self.classes, classes, np.nan)
        crowded = ((found == 1).sum(axis=1) > np.ceil(self.sizes - 1e-9)) & (self.specificity == 1)
        if crowded.any():
            raise self.refusal(
                first(crowded), f"it has fewer rows than classes found. Correct it, or set {option('specificity')}."
            )
        nothing = (found == 0).all(axis=1) & (self.sensitivity == 1)
        if nothing.any():
            raise self.refusal(
                first(nothing), f"no class at all was found in it. Declare a background class with {classes_option()}."
            )
        return replace(self, classes=tuple(classes), found=found)

    def allowed_sets(self) -> SetBatch:
        lower = (self.found == 1) * (self.specificity / np.maximum(self.sizes, 1))[:, None]
        return feasible_box(lower, np.where(self.found == 0, 1 - self.sensitivity[:, None], 1.0))

    def terms(self, row_counts: Array, unit: Array) -> Iterator[Family]:
        absent, present = result_likelihoods(self.found, self.sensitivity, self.specificity)
        exponent = np.maximum(self.sizes, 1) ** -(self.dependence or 0.0)
        uncertain = n_uncertain(absent, present)
        several = (~np.isnan(self.found)).sum(axis=1) > 1
        joint = several & unit & (exponent == 1) & (row_counts <= MAX_ROWS) & (uncertain <= MAX_JOINT_CLASSES)
        yield np.flatnonzero(~joint), lambda i: IndependentPresence(absent[i], present[i], exponent[i])
        for alike in split_by(uncertain[joint]):
            yield np.flatnonzero(joint)[alike], lambda i: JointPresence(absent[i], present[i])

    def choices(self) -> list[Facts]:
        return [{"dependence": value} for value in DEPENDENCES if self.dependence is None]

    def having(self, numbers: Facts) -> Self:
        return replace(self, dependence=numbers.get("dependence")) if self.dependence is None else self

    def learnt(self, channel: None) -> Learnt:
        return Learnt({"dependence": self.dependence or 0.0})

    def strata(self) -> Array:
        return np.asarray((self.found == 1).any(axis=1))

    def by_class(self) -> list[Array]:
        return [self.found]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        if all(isinstance(one, Presence) and not (one.found == 0).any() for one in observed):
            text = f"The prevalence is {UNDETERMINED}: every group is positive. Test smaller groups."
            yield Finding("all_positive", text, self.name, "undetermined")
        elif self.dependence:
            text = f"The prevalence is {UNDETERMINED}: in bags of dependent rows, the outputs only rank the rows."
            yield Finding("dependent_bags", text, self.name, "undetermined")
        independent = "" if self.dependence else ", and a group's rows are independent"
        yield self.assumes(f"the tests in {shown(self.name)} are as accurate as given{independent}.")

    def chance_of_finding(self, log_absent: Array) -> Array:
        """The probability that each test finds each class, from each group's sum of `log(1 - η)`."""
        absent = np.exp(log_absent * np.maximum(self.sizes, 1)[:, None] ** -(self.dependence or 0.0))
        return np.asarray(absent * (1 - self.specificity[:, None]) + (1 - absent) * self.sensitivity[:, None])

    def _chances(self, beliefs: Beliefs) -> Array:
        return self.chance_of_finding(beliefs.sums(self, log_complement))

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        chance = self._chances(beliefs).clip(1e-12, 1 - 1e-12)
        against = np.where(np.isnan(self.found), -np.inf, logit(np.where(self.found == 1, 1 - chance, chance)))
        worst = np.arange(len(self)), against.argmax(axis=1)
        given, expected = (
            [
                f"{self.classes[k]} {'found' if p > 0.5 else 'not found'}"
                for k, p in zip(worst[1], table[worst], strict=True)
            ]
            for table in (self.found, chance)
        )
        reasons = [f"its rows give it a {p:.1%} chance of being found" for p in chance[worst]]
        return Suspicion(BLUNDER_ODDS + against[worst], given, expected, reasons)

    def events(self, beliefs: Beliefs) -> tuple[Array, Array]:
        tested = ~np.isnan(self.found)
        return self._chances(beliefs)[tested], self.found[tested] == 1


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
    """Whether each group holds a positive row: pooled tests, and the bags of multiple-instance learning.

    Parameters
    ----------
    groups : A group id for each row, or `Groups`.
    found : A Boolean mapping or series by group, or a table by group and class.
    per_row : Whether `found` repeats the group's result on each row instead.
    positive, negative : The two classes' names.
    sensitivity, specificity : The chance that a test finds a positive group, and that it clears a negative one.
    dependence : 0 for pooled tests, up to 1 for bags of near copies, or "auto" to choose on held-out bags. A bag of
        n rows lacks a class with probability `prod(1 - η) ** (n ** -dependence)`.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.presence([1, 1, 2, 2], {1: True, 2: False})
    Supervision(4 rows; presence: 2 groups)
    """
    vocabulary = Vocabulary(place("presence", name), classes)
    where = vocabulary.where
    every, index = as_groups(groups, where)
    if per_row:
        index = common_index(index, pandas_index(found), f"{where}: groups and found")
        found = found if isinstance(found, pd.DataFrame) else as_column(found, where)
    elif hasattr(found, "__len__") and not hasattr(found, "keys"):
        raise DimlyError(f"{where}: give found as a mapping or series by group, or pass per_row=True.")
    else:
        found = by_group(found, where if len(found) != every.n_rows else f"{where} (without per_row=True)")
    if isinstance(found, pd.DataFrame):
        own, frame = class_columns(found, vocabulary)
        flags = np.column_stack([read_flags(frame.iloc[:, k], where) for k in range(len(own))])
    else:
        yes, no = outcome_classes(positive, negative, vocabulary)
        own = vocabulary.classes([yes] if no is None else [yes, no])
        flags = widen(read_flags(found, where, yes, no)[:, None], [yes], own, np.nan)
    entries = every.ids if per_row else found.index
    if per_row:
        flags = _one_result_per_group(every, flags, where)
    said = ~np.isnan(flags).all(axis=1)
    source = Presence(
        kind="presence",
        name=name,
        classes=own,
        groups=every.named(entries[said], where),
        found=flags[said],
        sensitivity=np.ones(said.sum()),
        specificity=np.ones(said.sum()),
        dependence=_read_dependence(dependence, where),
    )
    source = replace(
        source,
        sensitivity=numbers_for(source, "sensitivity", sensitivity, None, entries, most=1),
        specificity=numbers_for(source, "specificity", specificity, None, entries, most=1),
    )
    if np.any(source.sensitivity + source.specificity <= 1):
        raise DimlyError(f"{where}: such a test is no better than chance. Sensitivity plus specificity must exceed 1.")
    return finish(source, every.n_rows, index, weight, loss, entries)


def _one_result_per_group(groups: Groups, flags: Array, where: str) -> Array:
    if len(flags) != groups.n_rows:
        raise DimlyError(
            f"{where}: found has {len(flags):,} values, but groups has {groups.n_rows:,} rows. "
            "With per_row=True, repeat each group's result on all its rows."
        )
    yes, no = (groups.membership @ (flags == result).astype(float) > 0 for result in (1, 0))
    if (yes & no).any():
        raise DimlyError(
            f"{where}, group {shown(groups.ids[first((yes & no).any(axis=1))])}: its rows repeat different "
            "results. Give each test one result, and a retest its own group or source."
        )
    return np.where(yes, 1.0, np.where(no, 0.0, np.nan))


def _read_dependence(dependence: Any, where: str) -> float | None:
    if isinstance(dependence, Real) and 0 <= float(dependence) <= 1:
        return float(dependence)
    if isinstance(dependence, str) and dependence == "auto":
        return None
    raise DimlyError(f"{where}: dependence={shown(dependence)}. Give a number from 0 to 1, or 'auto'.")
