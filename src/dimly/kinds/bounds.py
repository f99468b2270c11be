"""Define the sources that bound probabilities or shares: soft labels, intervals, a balance and allowed sets.

They have no likelihood, so under both principles their loss comes from their allowed sets.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array, Label, first_true
from dimly.errors import DimlyError, classes_option, format_list, short_repr, warn
from dimly.findings import Finding
from dimly.simplex.sets import AllowedSet, Box, Points, SetBatch, stack_sets
from dimly.supervision.classes import Classes, Vocabulary, expand_class_columns
from dimly.supervision.core import Supervision
from dimly.supervision.groups import as_groups
from dimly.supervision.inputs import (
    as_float_array,
    as_fractions,
    as_group_table,
    as_row_table,
    class_columns,
    common_index,
    id_index,
    pandas_index,
    rounding_tolerance,
)
from dimly.supervision.options import build_supervision, source_description
from dimly.supervision.roles import BallotScores, Fallible
from dimly.supervision.source import Beliefs, Source, Suspicion


@dataclass(frozen=True, eq=False, kw_only=True)
class Bounds(Source):
    """Bounds on the mean class probabilities of a row, a group or all rows: soft labels, intervals or a balance.

    `lower` and `upper` have shape (statements, classes). An unreported bound is NaN until the source is aligned.
    """

    lower: Array
    upper: Array

    per_statement = ("lower", "upper")

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`, with unreported bounds set to 0 and 1, and the totals validated."""
        lower = np.nan_to_num(expand_class_columns(self.lower, self.classes, classes, np.nan), nan=0.0)
        upper = np.nan_to_num(expand_class_columns(self.upper, self.classes, classes, np.nan), nan=1.0)
        lower, upper = rescale_bounds_to_simplex(self, lower, upper)
        return replace(self, classes=tuple(classes), lower=lower, upper=upper)

    def allowed_sets(self) -> SetBatch:
        """Return each statement's bounds as a `Box`."""
        return Box(self.lower, self.upper)

    def class_signatures(self) -> list[Array]:
        """Return the bounds, which show the classes that the source distinguishes."""
        if self.rows is not None and np.any((self.lower == self.upper) & (self.lower > 0)):
            # Two classes with equal soft labels are stated to be equally likely, so do not report them as confusable.
            return [(super().class_signatures()[0] + 1) * (self.lower > 0).any(axis=0), self.upper]
        return [self.lower, self.upper]

    def describe_statements(self) -> list[str]:
        """Return the class with the highest lower bound in each statement, as in "cat: 70%"."""
        return [f"{self.classes[int(line.argmax())]}: {line.max():.0%}" for line in self.lower]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> list[Finding]:
        """Return, for a balance, the assumption that its class shares hold for these rows."""
        return (
            [self.assumption_finding(f"the shares in {short_repr(self.name)} hold for these rows.")]
            if self.is_balance
            else []
        )


class Soft(Bounds, Fallible):
    """Soft labels: class probabilities for each row, held as equal lower and upper bounds."""

    def ballot_scores(self, channel: None) -> BallotScores:
        """Return each soft label as one ballot of a single voter. Unreported classes share the remainder equally."""
        is_unreported, remainder = self.upper > self.lower, 1 - self.lower.sum(axis=1)
        shares = self.lower + is_unreported * (remainder / is_unreported.sum(axis=1).clip(1))[:, None]
        return BallotScores(
            sparse.eye_array(len(self), format="csr"), np.zeros(len(self), dtype=int), np.log(shares + 1e-3), shares
        )

    def assess_statements(self, beliefs: Beliefs) -> Suspicion:
        """Return the default assessment, with each probability shown without "at least" or "at most"."""
        doubts = beliefs.assess_by_allowed_sets(self)
        return doubts._replace(given=[re.sub(r"at (least|most) (?=[\d.]+$)", "", text) for text in doubts.given])


@dataclass(frozen=True, eq=False, kw_only=True)
class Allowed(Source):
    """A source with an arbitrary `AllowedSet` for each group, which is the paper's general form.

    The axes of each of `sets` are the classes in `order`.
    """

    sets: Array
    order: tuple[Label, ...]

    per_statement = ("sets",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`. Raise DimlyError if the sets have no axis for one of them."""
        absent = [label for label in classes if label not in self.order]
        if absent:
            raise DimlyError(
                f"{self.where}: its sets lack {format_list(absent)}. Include every class in the sets and in classes=."
            )
        return replace(self, classes=tuple(classes))

    def allowed_sets(self) -> SetBatch:
        """Return the user's sets as one batch."""
        return stack_sets(list(self.sets))

    def set_axes(self) -> tuple[Label, ...]:
        """Return the classes in the order of the allowed sets' coordinates."""
        return self.order


def soft(
    table: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Create a source of soft labels: class probabilities for each row.

    Parameters
    ----------
    table : A column for each class. Unreported classes share the remainder.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.soft([[0.7, 0.3], [0.1, 0.9]], classes=["cat", "dog"])
    Supervision(2 rows; soft: 2 rows)
    """
    vocabulary = Vocabulary(source_description("soft", name), classes)
    source_classes, frame = class_columns(as_row_table(table, vocabulary), vocabulary)
    shares = as_fractions(as_float_array(frame, vocabulary.where), vocabulary.where)
    rows = np.flatnonzero(~np.isnan(shares).all(axis=1))
    source = Soft(kind="soft", name=name, classes=source_classes, rows=rows, lower=shares[rows], upper=shares[rows])
    check_shares(source, source.lower, source.upper)
    return build_supervision(source, len(shares), pandas_index(table), weight, loss)


def intervals(
    lower: Any,
    upper: Any,
    *,
    groups: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Create a source of lower and upper bounds on each row's class probabilities or each group's class shares.

    Parameters
    ----------
    lower, upper : Tables with a column for each class. None or NaN is no bound.
    groups : A group id for each row, or `Groups`. The tables are then indexed by group id.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.intervals([[0.6, 0], [0, 0.9]], None, classes=["cat", "dog"])
    Supervision(2 rows; intervals: 2 rows)
    """
    vocabulary = Vocabulary(source_description("intervals", name), classes)
    where = vocabulary.where
    if lower is None or upper is None:
        given_bound = upper if lower is None else lower
        given_table = as_row_table(given_bound, vocabulary) if groups is None else as_group_table(given_bound, where)
        unbounded = pd.DataFrame(np.nan, index=given_table.index, columns=given_table.columns)
        lower, upper = (unbounded, upper) if lower is None else (lower, unbounded)
    (low_classes, low), (high_classes, high) = (
        class_columns(as_row_table(table, vocabulary) if groups is None else as_group_table(table, where), vocabulary)
        for table in (lower, upper)
    )
    if len(low) != len(high) or (groups is not None and not low.index.isin(high.index).all()):
        raise DimlyError(f"{where}: lower and upper must have the same {'rows' if groups is None else 'groups'}.")
    source_classes = vocabulary.classes(low_classes + high_classes)
    lower_bounds = expand_class_columns(as_float_array(low, where), low_classes, source_classes, np.nan)
    upper_bounds = expand_class_columns(
        as_float_array(high if groups is None else high.reindex(low.index), where), high_classes, source_classes, np.nan
    )
    reported = np.flatnonzero(~(np.isnan(lower_bounds) & np.isnan(upper_bounds)).all(axis=1))
    if groups is None:
        index = common_index(pandas_index(lower), pandas_index(upper), f"{where}: lower and upper")
        n_rows, rows, reported_groups = len(low), reported, None
    else:
        all_groups, index = as_groups(groups, where)
        n_rows, rows, reported_groups = all_groups.n_rows, None, all_groups.select_by_id(low.index[reported], where)
    source = Bounds(
        kind="intervals",
        name=name,
        classes=source_classes,
        rows=rows,
        groups=reported_groups,
        lower=lower_bounds[reported],
        upper=upper_bounds[reported],
    )
    check_shares(source, source.lower, source.upper)
    return build_supervision(source, n_rows, index, weight, loss, low.index)


def balance(
    shares: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Create a source that states the class shares of the whole population (the class prior).

    Parameters
    ----------
    shares : A mapping from each class to its share, or to `(lower, upper)`. They are never counts.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.balance({"cat": 0.3, "dog": 0.7})
    Supervision(balance)
    """
    vocabulary = Vocabulary(source_description("balance", name), classes)
    where = vocabulary.where
    if not isinstance(shares, Mapping | pd.Series) or len(shares) == 0:
        raise DimlyError(f"{where}: give a mapping from each class to its share, as in {{'a': 0.3, 'b': 0.7}}.")
    spans = {label: share if np.ndim(share) == 1 else (share, share) for label, share in shares.items()}
    if any(len(span) != 2 for span in spans.values()):
        raise DimlyError(f"{where}: give each class one share, or a pair (lower, upper).")
    source_classes, frame = class_columns(pd.DataFrame(spans, index=["lower", "upper"]), vocabulary)
    bounds = as_fractions(as_float_array(frame, where), where)
    if np.any(bounds > 1):
        raise DimlyError(f"{where}: it takes shares and not counts. Divide them by their total.")
    source = Bounds(kind="balance", name=name, classes=source_classes, lower=bounds[:1], upper=bounds[1:])
    check_shares(source, source.lower, source.upper)
    return build_supervision(source, None, None, weight, loss)


def allowed(
    groups: Any,
    sets: Mapping[Any, AllowedSet],
    *,
    classes: Iterable[Any],
    name: str | None = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Create a source in the paper's general form: each group's mean class probabilities lie in a given set.

    Parameters
    ----------
    groups : A group id for each row, or `Groups`.
    sets : A mapping from each group to a `Box`, `Points` or your own `AllowedSet`.
    classes : The classes, in the order of the sets' axes.
    name, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.allowed(["g", "g"], {"g": dimly.Box([0.2, 0], [0.6, 1])}, classes=["cat", "dog"])
    Supervision(2 rows; allowed: 1 groups)
    """
    vocabulary = Vocabulary(source_description("allowed", name), classes)
    where, order = vocabulary.where, tuple(vocabulary.declared or ())
    if not isinstance(sets, Mapping | pd.Series) or not order:
        raise DimlyError(f"{where}: give a mapping from each group to its set, and {classes_option()} for their axes.")
    all_groups, index = as_groups(groups, where)
    ids = id_index(sets.keys())
    source = Allowed(
        kind="allowed",
        name=name,
        classes=vocabulary.classes([]),
        groups=all_groups.select_by_id(ids, where),
        sets=np.fromiter((allowed_set for _, allowed_set in sets.items()), dtype=object, count=len(ids)),
        order=order,
    )
    for i, allowed_set in enumerate(source.sets):
        if not isinstance(allowed_set, AllowedSet):
            raise source.statement_error(
                i, f"{short_repr(allowed_set)} is not a set. Give a Box, Points or a subclass of AllowedSet."
            )
        shape = (
            allowed_set.lower.shape
            if isinstance(allowed_set, Box)
            else allowed_set.points.shape[1:]
            if isinstance(allowed_set, Points)
            else None
        )
        if shape not in (None, (len(order),)):
            raise source.statement_error(
                i, f"the set has shape {shape}. Give it one axis for each of {format_list(order)}."
            )
    return build_supervision(source, all_groups.n_rows, index, weight, loss)


def check_shares(source: Source, lower: Array, upper: Array) -> None:
    """Raise DimlyError if a share is outside 0 to 1, or a lower bound is above its upper bound."""
    for shares in (lower, upper):
        outside = (shares < -1e-9) | (shares > 1 + 1e-6)
        if outside.any():
            i = first_true(outside.any(axis=1))
            k = first_true(outside[i])
            raise source.statement_error(
                i,
                f"the share of {short_repr(source.classes[k])} is {shares[i, k]:g}. "
                "Give a fraction from 0 to 1: divide percentages by 100.",
            )
    crossed = lower > upper
    if crossed.any():
        i = first_true(crossed.any(axis=1))
        label = source.classes[first_true(crossed[i])]
        raise source.statement_error(i, f"the lower bound of {short_repr(label)} is above its upper bound. Swap them.")


def rescale_bounds_to_simplex(source: Source, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the bounds, rescaled where rounding has left no distribution between them that sums to 1.

    Raise DimlyError if a total is off by more than rounding can explain.
    """
    lower_sum, upper_sum = lower.sum(axis=1), upper.sum(axis=1)
    tolerance = rounding_tolerance(lower.shape[1])
    wrong = (lower_sum > 1 + tolerance) | (upper_sum < 1 - tolerance)
    if wrong.any():
        i = first_true(wrong)
        if lower_sum[i] > 1:
            raise source.statement_error(
                i, f"the shares sum to {lower_sum[i]:.4g}, more than 1. Give fractions of the whole."
            )
        raise source.statement_error(
            i,
            f"the shares sum to {upper_sum[i]:.4g}, less than 1. "
            f"Correct them, or declare the missing class with {classes_option()}.",
        )
    total = np.where(lower_sum > 1, lower_sum, np.minimum(upper_sum, 1))[:, None]
    if np.any(np.abs(total - 1) > 1e-4):
        warn(f"{source.where}: shares that miss a total of 1 by rounding are scaled to match it.")
    return lower / total, np.minimum(np.where(upper == 1, 1, upper / total), 1)


def feasible_box(lower: Array, upper: Array) -> Box:
    """Return a `Box` with these bounds, widened just enough to contain a distribution if noise has left none."""
    shortfall = np.maximum(1 - upper.sum(axis=1, keepdims=True), 0)
    return Box(lower / np.maximum(lower.sum(axis=1, keepdims=True), 1), upper + shortfall / upper.shape[1])
