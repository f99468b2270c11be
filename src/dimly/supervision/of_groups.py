"""Constructors for what was observed of whole groups: their shares, their counts, or a test.

`groups` is an id for each row (missing: in no group), or `Groups`. Tables are indexed by group
id and have a column for each class; an omitted class or an empty cell is unreported.
"""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, shown
from dimly.supervision.classes import Vocabulary, read_flags, widen
from dimly.supervision.core import Supervision
from dimly.supervision.groups import Groups, as_groups
from dimly.supervision.inputs import (
    as_column,
    as_fractions,
    by_group,
    class_columns,
    common_index,
    numbers_of,
    pandas_index,
)
from dimly.supervision.kinds import Counts, Presence
from dimly.supervision.of_rows import Classes, outcome_classes
from dimly.supervision.of_shares import check_shares
from dimly.supervision.options import finish, numbers_for, place


def proportions(
    groups: Any,
    table: Any,
    *,
    sample_size: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Each group's class shares: exact, or from a survey of `sample_size` of its people.

    >>> proportions(["n", "n", "s"], {"n": {"yes": 0.5, "no": 0.5}, "s": {"yes": 1, "no": 0}})
    Supervision(3 rows; proportions: 2 groups)
    """
    source, n_rows, index, entries = _tallies("proportions", groups, table, name, classes)
    shares = as_fractions(source.counts, source.where)
    check_shares(source, shares, shares)
    source = replace(source, counts=np.clip(shares, 0, 1) * source.sizes[:, None])
    if sample_size is not None:
        source = replace(source, sample_size=_positive(source, "sample_size", sample_size, entries))
    return finish(source, n_rows, index, weight, loss, entries)


def counts(
    groups: Any,
    table: Any,
    *,
    noise_sd: Any = 0,
    totals: Any = None,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Each group's class counts, to which Gaussian noise of `noise_sd` may have been added.

    `totals` gives how many were counted in each group, where the rows are only a sample of them;
    True takes each group's sum.
    """
    source, n_rows, index, entries = _tallies("counts", groups, table, name, classes)
    source = replace(source, noise_sd=numbers_for(source, "noise_sd", noise_sd, n_rows, entries))
    negative = (source.counts < 0).any(axis=1) & (source.noise_sd == 0)
    if negative.any():
        raise source.refusal(first(negative), "a count is negative. Correct it, or pass noise_sd= if noise was added.")
    if totals is True:
        totals = source.counts.sum(axis=1)
    if totals is not None and totals is not False and source.groups is not None:
        scale = _positive(source, "totals", totals, entries) / source.sizes
        source = replace(source, groups=Groups(source.groups.membership.multiply(scale[:, None]), source.groups.ids))
    return finish(source, n_rows, index, weight, loss, entries)


def _tallies(kind: str, groups: Any, table: Any, name: str | None, classes: Classes) -> tuple[Counts, int, Any, Any]:
    vocabulary = Vocabulary(place(kind, name), classes)
    every, index = as_groups(groups, vocabulary.where)
    own, frame = class_columns(by_group(table, vocabulary.where), vocabulary)
    cells = numbers_of(frame, vocabulary.where)
    said = ~np.isnan(cells).all(axis=1)
    named = every.named(frame.index[said], vocabulary.where)
    source = Counts(kind=kind, name=name, classes=own, groups=named, counts=cells[said], noise_sd=np.zeros(len(named)))
    return source, every.n_rows, index, frame.index


def _positive(source: Counts, option: str, value: Any, entries: Any) -> Array:
    numbers = numbers_for(source, option, value, None, entries)
    if not numbers.all():
        raise source.refusal(first(numbers == 0), f"{option} is 0. Remove a group in which nobody was counted.")
    return numbers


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
    """Whether each group holds a positive row: multiple-instance bags, and pooled tests.

    `found` is a Boolean mapping or series by group, or a table by group and class; with `per_row`
    it is repeated on each row instead. A bag of n rows lacks a class with probability
    `prod(1 - η) ** (n ** -dependence)`: 0 is right for pooled tests, 1 suits bags of near copies,
    and `"auto"` chooses on held-out bags.

    >>> presence([1, 1, 2, 2], {1: True, 2: False})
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
