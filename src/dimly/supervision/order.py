"""Validate the order of ordinal classes, such as ratings, and parse bounds such as "at least 3"."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dimly.arrays import Label
from dimly.errors import DimlyError, format_list, short_repr

# A bound on an ordered class. Groups 1 to 4 match at least, at most, above and below. Group 5 is the class.
_BOUND = re.compile(r"(?:(at least|>=|≥)|(at most|<=|≤)|(above|>)|(below|<))\s*(.+)", re.IGNORECASE)


def validate_order(order: Any, classes: Sequence[Label]) -> tuple[Label, ...]:
    """Validate the user's order of the classes, and return it converted to the classes' type.

    Raise DimlyError if it omits or repeats a class.
    """
    if isinstance(order, str | set) or not isinstance(order, Iterable):
        raise DimlyError(f"order={short_repr(order)}. List the classes from lowest to highest.")
    order = list(order)
    if classes and isinstance(classes[0], str):
        order = list(map(str, order))
    elif classes and not isinstance(classes[0], bool):
        order = [int(label) if isinstance(label, str) and label.lstrip("-").isdigit() else label for label in order]
    labels = tuple(order)
    if absent := [label for label in classes if label not in labels]:
        is_bound = _BOUND.fullmatch(str(absent[0]))
        fix = "To read it as a bound, pass classes= to its source too." if is_bound else "List every class."
        raise DimlyError(f"The order {format_list(labels, 12)} lacks {format_list(absent)}. {fix}")
    if len(set(labels)) < len(labels):
        raise DimlyError(f"The order {format_list(labels, 12)} names a class twice. List each once.")
    return tuple(label.item() if isinstance(label, np.generic) else label for label in labels)


def classes_within_bound(text: Any, order: Sequence[Label]) -> list[Label]:
    """Return the classes that a phrase such as "at least 3" allows, or an empty list if `text` is not a bound."""
    names = list(map(str, order))
    if (
        not isinstance(text, str)
        or text in names
        or not (bound := _BOUND.fullmatch(text.strip()))
        or bound[5] not in names
    ):
        return []
    k = names.index(bound[5])
    at_least, at_most, above = bound[1], bound[2], bound[3]
    if at_least:
        return list(order[k:])
    if at_most:
        return list(order[: k + 1])
    return list(order[k + 1 :] if above else order[:k])
