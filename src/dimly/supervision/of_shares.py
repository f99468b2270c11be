"""Constructors that bound probabilities or shares, and so have no likelihood."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, first
from dimly.errors import DimlyError, listed, shown
from dimly.simplex.sets import AllowedSet, Box, Points
from dimly.supervision.classes import Vocabulary, widen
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
)
from dimly.supervision.kinds import Allowed, Bounds
from dimly.supervision.of_rows import Classes
from dimly.supervision.options import finish, place
from dimly.supervision.source import Source


def soft(
    table: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Each row's class probabilities, in a column for each class. Unreported classes share the remainder.

    >>> soft([[0.7, 0.3], [0.1, 0.9]], classes=["cat", "dog"])
    Supervision(2 rows; soft: 2 rows)
    """
    vocabulary = Vocabulary(place("soft", name), classes)
    own, frame = class_columns(by_row(table, vocabulary), vocabulary)
    shares = as_fractions(numbers_of(frame, vocabulary.where), vocabulary.where)
    rows = np.flatnonzero(~np.isnan(shares).all(axis=1))
    source = Bounds(kind="soft", name=name, classes=own, rows=rows, lower=shares[rows], upper=shares[rows])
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
    """Bounds on each row's probabilities or, with `groups`, on each group's shares. None or NaN is no bound."""
    vocabulary = Vocabulary(place("intervals", name), classes)
    where = vocabulary.where
    if lower is None or upper is None:
        given = upper if lower is None else lower
        unbounded = (by_row(given, vocabulary) if groups is None else by_group(given, where)) * np.nan
        lower, upper = (unbounded, upper) if lower is None else (lower, unbounded)
    (low_classes, low), (high_classes, high) = (
        class_columns(by_row(table, vocabulary) if groups is None else by_group(table, where), vocabulary)
        for table in (lower, upper)
    )
    if len(low) != len(high) or (groups is not None and not low.index.isin(high.index).all()):
        raise DimlyError(f"{where}: lower and upper must have the same {'rows' if groups is None else 'groups'}.")
    own = vocabulary.classes(low_classes + high_classes)
    least = widen(numbers_of(low, where), low_classes, own, np.nan)
    most = widen(numbers_of(high if groups is None else high.reindex(low.index), where), high_classes, own, np.nan)
    said = np.flatnonzero(~(np.isnan(least) & np.isnan(most)).all(axis=1))
    if groups is None:
        index = common_index(pandas_index(lower), pandas_index(upper), f"{where}: lower and upper")
        n_rows, rows, named = len(low), said, None
    else:
        every, index = as_groups(groups, where)
        n_rows, rows, named = every.n_rows, None, every.named(low.index[said], where)
    source = Bounds(
        kind="intervals", name=name, classes=own, rows=rows, groups=named, lower=least[said], upper=most[said]
    )
    check_shares(source, source.lower, source.upper)
    return finish(source, n_rows, index, weight, loss, low.index)


def balance(
    shares: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """The population's class shares: a mapping from each class to its share, or to `(lower, upper)`.

    >>> balance({"cat": 0.3, "dog": 0.7})
    Supervision(balance)
    """
    vocabulary = Vocabulary(place("balance", name), classes)
    where = vocabulary.where
    if not isinstance(shares, Mapping | pd.Series) or len(shares) == 0:
        raise DimlyError(f"{where}: give a mapping from each class to its share, as in {{'a': 0.3, 'b': 0.7}}.")
    spans = {label: share if np.ndim(share) == 1 else (share, share) for label, share in shares.items()}
    if any(len(span) != 2 for span in spans.values()):
        raise DimlyError(f"{where}: give each class one share, or a pair (lower, upper).")
    own, frame = class_columns(pd.DataFrame(spans, index=["lower", "upper"]), vocabulary)
    bounds = as_fractions(numbers_of(frame, where), where)
    if np.any(bounds > 1):
        raise DimlyError(f"{where}: it takes shares and not counts. Divide them by their total.")
    source = Bounds(kind="balance", name=name, classes=own, lower=bounds[:1], upper=bounds[1:])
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
    """The paper's general form: each group's mean probabilities lie in a set, whose axes follow `classes`.

    >>> allowed(["g", "g"], {"g": Box([0.2, 0], [0.6, 1])}, classes=["cat", "dog"])
    Supervision(2 rows; allowed: 1 groups)
    """
    vocabulary = Vocabulary(place("allowed", name), classes)
    where, order = vocabulary.where, tuple(vocabulary.declared or ())
    if not isinstance(sets, Mapping | pd.Series) or not order:
        raise DimlyError(f"{where}: give a mapping from each group to its set, and classes=[...] for their axes.")
    every, index = as_groups(groups, where)
    ids = id_index(sets.keys())
    source = Allowed(
        kind="allowed",
        name=name,
        classes=vocabulary.classes([]),
        groups=every.named(ids, where),
        sets=np.fromiter((one for _, one in sets.items()), dtype=object, count=len(ids)),
        order=order,
    )
    for i, one in enumerate(source.sets):
        if not isinstance(one, AllowedSet):
            raise source.refusal(i, f"{shown(one)} is not a set. Give a Box, Points or a subclass of AllowedSet.")
        shape = one.lower.shape if isinstance(one, Box) else one.points.shape[1:] if isinstance(one, Points) else None
        if shape not in (None, (len(order),)):
            raise source.refusal(i, f"the set has shape {shape}. Give it one axis for each of {listed(order)}.")
    return finish(source, every.n_rows, index, weight, loss)


def check_shares(source: Source, lower: Array, upper: Array) -> None:
    """Refuse a share outside 0 to 1, or a lower bound above its upper bound."""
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
