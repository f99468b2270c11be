"""Classes that lie in order, such as ratings."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dimly.arrays import Label
from dimly.errors import DimlyError, listed, shown

_BOUND = re.compile(r"(?:(at least|>=|≥)|(at most|<=|≤)|(above|>)|(below|<))\s*(.+)", re.IGNORECASE)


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
