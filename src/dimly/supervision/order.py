"""Classes that lie in order, such as ratings."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, Label
from dimly.errors import DimlyError, listed, shown

_BOUND = re.compile(r"(?:(at least|>=|≥)|(at most|<=|≤)|(above|>)|(below|<))\s*(.+)", re.IGNORECASE)


class Scale:
    """`ranks` and `values` follow `classes`. Values are the classes' own numbers, or else count from 1."""

    def __init__(self, classes: Sequence[Label], order: Sequence[Label]) -> None:
        self.ranks = np.array([list(order).index(label) for label in classes])
        numbers = pd.to_numeric(pd.Series(list(map(str, classes))), errors="coerce").to_numpy(dtype=float)
        steps = np.diff(numbers[np.argsort(self.ranks)])
        self.values: Array = numbers if np.all(steps > 0) or np.all(steps < 0) else self.ranks + 1.0

    def median(self, weights: Array) -> Array:
        """The number of each row's median class. One that lies between two goes up."""
        order = np.argsort(self.ranks)
        below = np.cumsum(weights[:, order], axis=1)
        return np.asarray(order[np.minimum(np.sum(below <= (0.5 + 1e-9) * below[:, -1:], axis=1), len(order) - 1)])

    def error(self, weights: Array, truth: Array) -> float:
        """The mean absolute error of the medians."""
        return float(np.abs(self.values[self.median(weights)] - self.values[truth]).mean()) if len(truth) else np.nan


def checked_order(order: Any, classes: Sequence[Label]) -> tuple[Label, ...]:
    """The user's order, spelt as the classes are."""
    if isinstance(order, str | set) or not isinstance(order, Iterable):
        raise DimlyError(f"order={shown(order)}. List the classes from lowest to highest.")
    order = list(order)
    if classes and isinstance(classes[0], str):
        order = list(map(str, order))
    elif classes and not isinstance(classes[0], bool):
        order = [int(one) if isinstance(one, str) and one.lstrip("-").isdigit() else one for one in order]
    labels = tuple(order)
    if absent := [label for label in classes if label not in labels]:
        fix = "For a bound, give its source classes= too." if _BOUND.fullmatch(str(absent[0])) else "List every class."
        raise DimlyError(f"The order {listed(labels, 12)} lacks {listed(absent)}. {fix}")
    if len(set(labels)) < len(labels):
        raise DimlyError(f"The order {listed(labels, 12)} names a class twice. List each once.")
    return tuple(one.item() if isinstance(one, np.generic) else one for one in labels)


def within_bound(text: Any, order: Sequence[Label]) -> list[Label]:
    """The classes that a phrase such as "at least 3" allows. There are none where it is no such phrase."""
    names = list(map(str, order))
    if (
        not isinstance(text, str)
        or text in names
        or not (bound := _BOUND.fullmatch(text.strip()))
        or bound[5] not in names
    ):
        return []
    k = names.index(bound[5])
    return list(order[k:] if bound[1] else order[: k + 1] if bound[2] else order[k + 1 :] if bound[3] else order[:k])
