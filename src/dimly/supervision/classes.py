"""Parse class names from the user's values, and convert between names and Boolean class masks."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import pandas as pd

from dimly import limits
from dimly.arrays import Array, Label, first_true
from dimly.errors import (
    DimlyError,
    RowError,
    classes_option,
    did_you_mean,
    format_list,
    option,
    python_or_cli,
    short_repr,
    warn,
)
from dimly.supervision.order import classes_within_bound

# The type of every constructor's `classes=` argument.
Classes = Iterable[Any] | None
# How error messages call each type of class name.
_TYPE_NAMES = {str: "text", int: "numbers", bool: "Booleans"}


def is_missing(value: object) -> bool:
    """Return whether a value is missing: None, NaN, NA or an empty string."""
    return value == "" if isinstance(value, str) else pd.isna(value) is True


def as_label(value: Any, where: str) -> Label:
    """Convert a value to a class name: a plain string, integer or Boolean.

    Raise DimlyError for any other value. `where` names the input in the message.
    """
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return int(cast(float, value))
    if isinstance(value, Real):
        raise DimlyError(
            f"{where}: Unknown label type: {short_repr(value)} is continuous, not a class. "
            "Use text or whole numbers, or dimly.soft for probabilities."
        )
    raise DimlyError(
        f"{where}: Unknown label type: {short_repr(value)} cannot name a class. "
        "Use text, whole numbers or Booleans, or dimly.candidates for several classes."
    )


def sorted_classes(labels: Iterable[Label], where: str) -> tuple[Label, ...]:
    """Return the distinct classes in sorted order.

    Raise DimlyError if there are too many, or if they mix types, since 1 and "1" would then be two classes.
    """
    typed = dict.fromkeys((type(label), label) for label in labels)
    examples = dict(reversed(typed))
    if len(examples) > 1:
        mixed_types = " and ".join(f"{_TYPE_NAMES[kind]} ({short_repr(label)})" for kind, label in examples.items())
        fix = f"Convert them to one type, or pass the same {classes_option()} to each source."
        if (int, -1) in typed:
            fix = f"If -1 marks a row with no label, pass {option('missing', -1)}. Otherwise convert them to one type."
        elif bool in examples:
            fix = "Convert them to one type; presence and positives take class names as positive= and negative=."
        raise DimlyError(f"{where}: the classes mix {mixed_types}. {fix}")
    limits.check(f"{where}: classes", len(typed), limits.CLASSES, "Is this a column of ids or of measurements?")
    return tuple(sorted(label for _, label in typed))


class Vocabulary:
    """A parser of one source's class names, which validates them against the declared classes, if any.

    `where` names the source in messages. `missing` is a further value, or a list of values, that marks no label. A
    caller may set `unknown_class_advice` to extra advice for the error about an undeclared class.
    """

    def __init__(self, where: str, declared: Iterable[Any] | None, missing: Any = None) -> None:
        self.where, self.unknown_class_advice = where, ""
        self.markers = list(missing) if isinstance(missing, list | tuple | set) else [missing]
        if isinstance(declared, str) or not isinstance(declared, Iterable | None):
            raise DimlyError(f"{where}: classes={short_repr(declared)} must be a list of class names.")
        self.declared = None if declared is None else [as_label(label, where) for label in declared]
        if self.declared is not None and len(sorted_classes(self.declared, where)) < len(self.declared):
            raise DimlyError(f"{where}: classes={format_list(self.declared)} names a class twice. List each once.")
        self._by_text = {str(label): label for label in self.declared or ()}

    def marks_no_label(self, value: Any) -> bool:
        """Return whether a value is missing, or is one of the user's markers for no label."""
        return is_missing(value) or any(
            marker is not None and (value == marker or str(value) == str(marker)) for marker in self.markers
        )

    def _members(self, value: Any) -> list[Any]:
        """Return the classes that a value names, as a bound ("at least 3"), a set or a single class.

        A declared class is never split, even if its name contains "|".
        """
        if isinstance(value, str) and value in self._by_text:
            return [value]
        return classes_within_bound(value, self.declared or ()) or members_of(value)

    def accepts(self, value: Any) -> bool:
        """Return whether a value is missing or names only declared classes."""
        members = (
            int(member) if isinstance(member, float) and member.is_integer() else member
            for member in self._members(value)
        )
        return all(self.marks_no_label(member) or str(member) in self._by_text for member in members)

    def label(self, value: Any, row: int | None = None) -> Label:
        """Return the class that a value names, and raise DimlyError if it is not among the declared classes.

        Without declared classes, any valid name is accepted. `row` is the row that the error message cites.
        """
        label = as_label(value, self.where)
        if self.declared is None:
            return label
        if str(label) not in self._by_text:
            fix = did_you_mean(label, self.declared) + self.unknown_class_advice
            fix = f"If it marks no label, pass {option('missing', -1)}." if str(label) == "-1" else fix
            problem = f"{short_repr(label)} is not one of the declared classes. {fix}"
            if row is None:
                raise DimlyError(f"{self.where}: {problem}")
            raise RowError(f"{self.where}, {{row}}: {problem}", row)
        return self._by_text[str(label)]

    def classes(self, seen: Iterable[Label]) -> tuple[Label, ...]:
        """Return the sorted union of the classes in `seen` and the declared classes."""
        return sorted_classes([*seen, *(self.declared or ())], self.where)

    def read(self, values: Any, *, sets: bool, rows: Array | None = None) -> tuple[Array, list[list[Label]]]:
        """Encode a column of labels, and return a code for each value and the list of classes for each code.

        The code is -1 where a value names no class. With `sets`, a value may name several classes. `rows` gives the row
        of each value for error messages, where that differs from its position.
        """
        codes, distinct = factorise(values)
        if not sets:
            limits.check(f"{self.where}: classes", len(distinct) - 1, limits.CLASSES, "Is this a column of ids?")
        # Find each distinct value's first occurrence, for error messages. The spare last slot takes the code -1.
        first_positions = np.zeros(len(distinct) + 1, dtype=int)
        first_positions[codes[::-1]] = np.arange(len(codes))[::-1]
        answers = []
        for value, position in zip(distinct, first_positions, strict=False):
            row = int(position if rows is None else rows[position])
            members = self._members(value) if sets else [value]
            answers.append([self.label(member, row) for member in members if not self.marks_no_label(member)])
        is_unlabelled = np.array([not answer for answer in answers] + [True])
        return np.where(is_unlabelled[codes], -1, codes), answers

    def warn_if_minus_one_is_a_class(self, classes: Sequence[Label]) -> None:
        """Warn if -1 is among the classes and probably marks unlabelled rows.

        There is no warning if the classes were declared, or are just -1 and 1.
        """
        names = {str(label) for label in classes}
        if self.declared is None and "-1" in names and names - {"-1", "1"}:
            warn(f"{self.where}: -1 is read as a class. If it marks a row with no label, pass {option('missing', -1)}.")


def suspicious_class_warnings(classes: Sequence[Label]) -> list[str]:
    """Return warnings about class names that look like mistakes.

    Such names differ only in case or spacing, look like a missing value ("n/a"), or look like a list of classes.
    """
    names = [label for label in classes if isinstance(label, str)]
    spellings, remarks = defaultdict(list), []
    for name in names:
        spellings["".join(unicodedata.normalize("NFC", name).casefold().split())].append(name)
        parts = [part for part in re.split(r"[\[\]{}()'\"]*\s*(?:[,;]|^|$)\s*[\[\]{}()'\"]*", name) if part]
        if name.lower() in ("nan", "none", "null", "na", "n/a", "<na>", "?", "-"):
            remarks.append(
                f"{short_repr(name)} is read as a class. If it marks a row with no label, pass "
                f"{option('missing', repr(name))}."
            )
        elif name.startswith(("['", '["')) or (len(parts) > 1 and (set(parts) <= set(names) or ", " not in name)):
            remarks.append(f"{short_repr(name)} is read as one class. If it is a set of them, write {'|'.join(parts)}.")
    near_duplicates = [variants for variants in spellings.values() if len(variants) > 1]
    return [
        f"The classes {format_list(variants)} differ only in case or spacing, and are kept "
        f"apart.{python_or_cli('', ' To merge them, pass --rename OLD=NEW.')}"
        for variants in near_duplicates
    ] + remarks[:5]


def members_of(value: Any) -> list[Any]:
    """Return the classes in a collection, an "a|b" string or a single value, as a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split("|")] if "|" in value else [value]
    return list(value) if isinstance(value, Iterable) else [value]


def factorise(values: Any) -> tuple[Array, list[Any]]:
    """Return an integer code for each value, and the distinct values.

    Unlike `pandas.factorize`, it accepts lists as values and keeps True apart from 1.
    """
    if values.dtype != object or not pd.api.types.infer_dtype(values).startswith(("mixed", "unknown")):
        codes, distinct = pd.factorize(values)
        return codes, list(distinct)
    # pandas would merge True with 1, and cannot hash lists.
    code_of: dict[Any, int] = {}
    codes = np.empty(len(values), dtype=int)
    for i, value in enumerate(values):
        collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        key = (type(value), tuple(value) if collection else value)
        codes[i] = code_of.setdefault(key, len(code_of))
    return codes, [value for _, value in code_of]


def masks_of(answers: Sequence[Sequence[Label]], classes: Sequence[Label]) -> Array:
    """Return a Boolean array of shape (answers, classes) that marks the classes in each answer."""
    column = {label: k for k, label in enumerate(classes)}
    masks = np.zeros((len(answers), len(classes)), dtype=bool)
    for i, answer in enumerate(answers):
        masks[i, [column[label] for label in answer]] = True
    return masks


def expand_class_columns(table: Array, table_classes: Sequence[Label], classes: Sequence[Label], fill: float) -> Array:
    """Rearrange a table whose columns are `table_classes` to have a column for each of `classes`.

    The new columns hold `fill`.
    """
    column = {label: k for k, label in enumerate(classes)}
    wide = np.full((len(table), len(classes)), fill, dtype=table.dtype)
    wide[:, [column[label] for label in table_classes]] = table
    return wide


def read_flags(values: Any, where: str, positive: Label | None = True, negative: Label | None = False) -> Array:
    """Parse a yes-or-no column as 1, 0, or NaN where missing.

    The values may be Booleans, 0 and 1, or the class names `positive` and `negative`.
    """
    codes, distinct = factorise(values)
    meanings: dict[Any, float] = {True: 1.0, False: 0.0}
    if values.dtype != bool:
        meanings |= {negative: 0.0, positive: 1.0}
    flags = np.full(len(distinct) + 1, np.nan)
    for code, value in enumerate(distinct):
        if isinstance(value, bool | np.bool_):
            flags[code] = value
        elif not is_missing(value):
            if value not in meanings:
                raise DimlyError(
                    f"{where}, entry {short_repr(values.index[first_true(codes == code)])}: {short_repr(value)} is "
                    "neither true nor false. Use Booleans, or name the two values with positive= and negative=."
                )
            flags[code] = meanings[value]
    # A class may be a number, and then 0 and 1 could be either flags or classes.
    numbers = [
        value for value in distinct if isinstance(value, Real) and not isinstance(value, bool) and not is_missing(value)
    ]
    if len({meanings[number] for number in numbers}) < len(numbers):
        raise DimlyError(
            f"{where}: with positive={short_repr(positive)}, {format_list(sorted(numbers))} could be flags or classes. "
            "Use Booleans, or name the two values with positive= and negative=."
        )
    return flags[codes]


def outcome_classes(positive: Any, negative: Any, vocabulary: Vocabulary) -> tuple[Label, Label | None]:
    """Return the positive and the negative class of a yes-or-no source.

    The negative class is None if `negative` is None, or is left at its default False while `positive` is not a Boolean.
    """
    positive_class = vocabulary.label(positive)
    if negative is None or (negative is False and not isinstance(positive_class, bool)):
        return positive_class, None
    negative_class = vocabulary.label(negative)
    if negative_class == positive_class:
        raise DimlyError(
            f"{vocabulary.where}: positive and negative are both {short_repr(positive_class)}. Name two classes."
        )
    return positive_class, negative_class


def format_class_sets(masks: Array, classes: Sequence[Label]) -> Array:
    """Return a name for each row of `masks`: its single class, or "a|b" where it marks several."""
    names = np.array(classes, dtype=object)[masks.argmax(axis=1)]
    several = np.flatnonzero(masks.sum(axis=1) > 1)
    if len(several):
        # Pack each mask into bytes, so that each distinct set is joined into text only once.
        packed = np.packbits(masks[several], axis=1)
        _, examples, set_of_row = np.unique(
            np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel(), True, True
        )
        texts = ["|".join(str(classes[int(k)]) for k in np.flatnonzero(masks[several[i]])) for i in examples]
        names[several] = np.array(texts, dtype=object)[set_of_row]
    return np.asarray(names)
