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

from dimly.arrays import Array, Label, first
from dimly.errors import DimlyError, classes_option, listed, shown, warn
from dimly.findings import Finding
from dimly.simplex.sets import AllowedSet, Box, Points, SetBatch, stack
from dimly.supervision.classes import Classes, Vocabulary, widen
from dimly.supervision.core import Supervision
from dimly.supervision.groups import as_groups
from dimly.supervision.inputs import (
    as_fractions,
    by_group,
    by_row,
    class_columns,
    common_index,
    id_index,
    numbers_of,
    pandas_index,
    rounding_tolerance,
)
from dimly.supervision.options import finish, place
from dimly.supervision.roles import Fallible, Opinions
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
        lower = np.nan_to_num(widen(self.lower, self.classes, classes, np.nan), nan=0.0)
        upper = np.nan_to_num(widen(self.upper, self.classes, classes, np.nan), nan=1.0)
        lower, upper = within_simplex(self, lower, upper)
        return replace(self, classes=tuple(classes), lower=lower, upper=upper)

    def allowed_sets(self) -> SetBatch:
        """Return each statement's bounds as a `Box`."""
        return Box(self.lower, self.upper)

    def by_class(self) -> list[Array]:
        """Return the bounds, which show the classes that the source distinguishes."""
        if self.rows is not None and np.any((self.lower == self.upper) & (self.lower > 0)):
            # Two classes with equal soft labels are stated to be equally likely, so do not report them as confusable.
            return [(super().by_class()[0] + 1) * (self.lower > 0).any(axis=0), self.upper]
        return [self.lower, self.upper]

    def in_words(self) -> list[str]:
        """Return the class with the highest lower bound in each statement, as in "cat: 70%"."""
        return [f"{self.classes[int(line.argmax())]}: {line.max():.0%}" for line in self.lower]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> list[Finding]:
        """Return, for a balance, the assumption that its class shares hold for these rows."""
        return [self.assumes(f"the shares in {shown(self.name)} hold for these rows.")] if self.is_balance else []


class Soft(Bounds, Fallible):
    """Soft labels: class probabilities for each row, held as equal lower and upper bounds."""

    def opinions(self, channel: None) -> Opinions:
        """Return each soft label as one ballot of a single voter. Unreported classes share the remainder equally."""
        is_unreported, remainder = self.upper > self.lower, 1 - self.lower.sum(axis=1)
        shares = self.lower + is_unreported * (remainder / is_unreported.sum(axis=1).clip(1))[:, None]
        return Opinions(
            sparse.eye_array(len(self), format="csr"), np.zeros(len(self), dtype=int), np.log(shares + 1e-3), shares
        )

    def suspicion(self, beliefs: Beliefs) -> Suspicion:
        """Return the default assessment, with each probability shown without "at least" or "at most"."""
        doubts = beliefs.doubts(self)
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
                f"{self.where}: its sets lack {listed(absent)}. Include every class in the sets and in classes=."
            )
        return replace(self, classes=tuple(classes))

    def allowed_sets(self) -> SetBatch:
        """Return the user's sets as one batch."""
        return stack(list(self.sets))

    def set_axes(self) -> tuple[Label, ...]:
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
    vocabulary = Vocabulary(place("soft", name), classes)
    source_classes, frame = class_columns(by_row(table, vocabulary), vocabulary)
    shares = as_fractions(numbers_of(frame, vocabulary.where), vocabulary.where)
    rows = np.flatnonzero(~np.isnan(shares).all(axis=1))
    source = Soft(kind="soft", name=name, classes=source_classes, rows=rows, lower=shares[rows], upper=shares[rows])
    check_shares(source, source.lower, source.upper)
    return finish(source, len(shares), pandas_index(table), weight, loss)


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
    vocabulary = Vocabulary(place("intervals", name), classes)
    where = vocabulary.where
    if lower is None or upper is None:
        given_bound = upper if lower is None else lower
        unbounded = (by_row(given_bound, vocabulary) if groups is None else by_group(given_bound, where)) * np.nan
        lower, upper = (unbounded, upper) if lower is None else (lower, unbounded)
    (low_classes, low), (high_classes, high) = (
        class_columns(by_row(table, vocabulary) if groups is None else by_group(table, where), vocabulary)
        for table in (lower, upper)
    )
    if len(low) != len(high) or (groups is not None and not low.index.isin(high.index).all()):
        raise DimlyError(f"{where}: lower and upper must have the same {'rows' if groups is None else 'groups'}.")
    source_classes = vocabulary.classes(low_classes + high_classes)
    lower_bounds = widen(numbers_of(low, where), low_classes, source_classes, np.nan)
    upper_bounds = widen(
        numbers_of(high if groups is None else high.reindex(low.index), where), high_classes, source_classes, np.nan
    )
    reported = np.flatnonzero(~(np.isnan(lower_bounds) & np.isnan(upper_bounds)).all(axis=1))
    if groups is None:
        index = common_index(pandas_index(lower), pandas_index(upper), f"{where}: lower and upper")
        n_rows, rows, reported_groups = len(low), reported, None
    else:
        all_groups, index = as_groups(groups, where)
        n_rows, rows, reported_groups = all_groups.n_rows, None, all_groups.named(low.index[reported], where)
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
    return finish(source, n_rows, index, weight, loss, low.index)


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
    vocabulary = Vocabulary(place("balance", name), classes)
    where = vocabulary.where
    if not isinstance(shares, Mapping | pd.Series) or len(shares) == 0:
        raise DimlyError(f"{where}: give a mapping from each class to its share, as in {{'a': 0.3, 'b': 0.7}}.")
    spans = {label: share if np.ndim(share) == 1 else (share, share) for label, share in shares.items()}
    if any(len(span) != 2 for span in spans.values()):
        raise DimlyError(f"{where}: give each class one share, or a pair (lower, upper).")
    source_classes, frame = class_columns(pd.DataFrame(spans, index=["lower", "upper"]), vocabulary)
    bounds = as_fractions(numbers_of(frame, where), where)
    if np.any(bounds > 1):
        raise DimlyError(f"{where}: it takes shares and not counts. Divide them by their total.")
    source = Bounds(kind="balance", name=name, classes=source_classes, lower=bounds[:1], upper=bounds[1:])
    check_shares(source, source.lower, source.upper)
    return finish(source, None, None, weight, loss)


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
    vocabulary = Vocabulary(place("allowed", name), classes)
    where, order = vocabulary.where, tuple(vocabulary.declared or ())
    if not isinstance(sets, Mapping | pd.Series) or not order:
        raise DimlyError(f"{where}: give a mapping from each group to its set, and {classes_option()} for their axes.")
    all_groups, index = as_groups(groups, where)
    ids = id_index(sets.keys())
    source = Allowed(
        kind="allowed",
        name=name,
        classes=vocabulary.classes([]),
        groups=all_groups.named(ids, where),
        sets=np.fromiter((allowed_set for _, allowed_set in sets.items()), dtype=object, count=len(ids)),
        order=order,
    )
    for i, allowed_set in enumerate(source.sets):
        if not isinstance(allowed_set, AllowedSet):
            raise source.refusal(
                i, f"{shown(allowed_set)} is not a set. Give a Box, Points or a subclass of AllowedSet."
            )
        shape = (
            allowed_set.lower.shape
            if isinstance(allowed_set, Box)
            else allowed_set.points.shape[1:]
            if isinstance(allowed_set, Points)
            else None
        )
        if shape not in (None, (len(order),)):
            raise source.refusal(i, f"the set has shape {shape}. Give it one axis for each of {listed(order)}.")
    return finish(source, all_groups.n_rows, index, weight, loss)


def check_shares(source: Source, lower: Array, upper: Array) -> None:
    """Raise DimlyError if a share is outside 0 to 1, or a lower bound is above its upper bound."""
    for shares in (lower, upper):
        outside = (shares < -1e-9) | (shares > 1 + 1e-6)
        if outside.any():
            i = first(outside.any(axis=1))
            k = first(outside[i])
            raise source.refusal(
                i,
                f"the share of {shown(source.classes[k])} is {shares[i, k]:g}. "
                "Give a fraction from 0 to 1: divide percentages by 100.",
            )
    crossed = lower > upper
    if crossed.any():
        i = first(crossed.any(axis=1))
        label = source.classes[first(crossed[i])]
        raise source.refusal(i, f"the lower bound of {shown(label)} is above its upper bound. Swap them.")


def within_simplex(source: Source, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return the bounds, rescaled where rounding has left no distribution between them that sums to 1.

    Raise DimlyError if a total is off by more than rounding can explain.
    """
    lower_sum, upper_sum = lower.sum(axis=1), upper.sum(axis=1)
    tolerance = rounding_tolerance(lower.shape[1])
    wrong = (lower_sum > 1 + tolerance) | (upper_sum < 1 - tolerance)
    if wrong.any():
        i = first(wrong)
        if lower_sum[i] > 1:
            raise source.refusal(i, f"the shares sum to {lower_sum[i]:.4g}, more than 1. Give fractions of the whole.")
        raise source.refusal(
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
