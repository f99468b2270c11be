"""Class names: reading them from values, and resolving the sources' union."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import pandas as pd

from dimly import limits
from dimly.arrays import Array, Label, first
from dimly.errors import DimlyError, RowError, classes_option, listed, option, shown, suggestion, warn, worded
from dimly.supervision.order import within_bound

Classes = Iterable[Any] | None
_TYPE_NAMES = {str: "text", int: "numbers", bool: "Booleans"}


def is_missing(value: object) -> bool:
    return value == "" if isinstance(value, str) else pd.isna(value) is True


def as_label(value: Any, where: str) -> Label:
    """A class name as a plain string, integer or Boolean."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer()):
        return int(cast(float, value))
    if isinstance(value, Real):
        raise DimlyError(
            f"{where}: Unknown label type: {shown(value)} is continuous, not a class. "
            "Use text or whole numbers, or dimly.soft for probabilities."
        )
    raise DimlyError(
        f"{where}: Unknown label type: {shown(value)} cannot name a class. "
        "Use text, whole numbers or Booleans, or dimly.candidates for several classes."
    )


def sorted_classes(labels: Iterable[Label], where: str) -> tuple[Label, ...]:
    """The distinct classes in order. They must be of one type, or 1 and "1" would be two classes."""
    typed = dict.fromkeys((type(label), label) for label in labels)
    examples = dict(reversed(typed))
    if len(examples) > 1:
        found = " and ".join(f"{_TYPE_NAMES[kind]} ({shown(label)})" for kind, label in examples.items())
        fix = f"Convert them to one type, or pass the same {classes_option()} to each source."
        if (int, -1) in typed:
            fix = f"If -1 marks a row with no label, pass {option('missing', -1)}. Otherwise convert them to one type."
        elif bool in examples:
            fix = "Convert them to one type; presence and positives take class names as positive= and negative=."
        raise DimlyError(f"{where}: the classes mix {found}. {fix}")
    limits.check(f"{where}: classes", len(typed), limits.CLASSES, "Is this a column of ids or of measurements?")
    return tuple(sorted(label for _, label in typed))


class Vocabulary:
    """Reads one source's class names, against the classes that it declares, if any."""

    def __init__(self, where: str, declared: Iterable[Any] | None, missing: Any = None) -> None:
        self.where, self.other_fix = where, ""
        self.markers = list(missing) if isinstance(missing, list | tuple | set) else [missing]
        if isinstance(declared, str) or not isinstance(declared, Iterable | None):
            raise DimlyError(f"{where}: classes={shown(declared)} must be a list of class names.")
        self.declared = None if declared is None else [as_label(label, where) for label in declared]
        if self.declared is not None and len(sorted_classes(self.declared, where)) < len(self.declared):
            raise DimlyError(f"{where}: classes={listed(self.declared)} names a class twice. List each once.")
        self._by_text = {str(label): label for label in self.declared or ()}

    def says_nothing(self, value: Any) -> bool:
        return is_missing(value) or any(
            marker is not None and (value == marker or str(value) == str(marker)) for marker in self.markers
        )

    def _members(self, value: Any) -> list[Any]:
        """Return the classes that a value names. A declared class is never split, whatever it holds."""
        if isinstance(value, str) and value in self._by_text:
            return [value]
        return within_bound(value, self.declared or ()) or members_of(value)

    def accepts(self, value: Any) -> bool:
        """Whether a value says nothing, or names only declared classes."""
        members = (int(one) if isinstance(one, float) and one.is_integer() else one for one in self._members(value))
        return all(self.says_nothing(one) or str(one) in self._by_text for one in members)

    def label(self, value: Any, row: int | None = None) -> Label:
        label = as_label(value, self.where)
        if self.declared is None:
            return label
        if str(label) not in self._by_text:
            fix = suggestion(label, self.declared) + self.other_fix
            fix = f"If it marks no label, pass {option('missing', -1)}." if str(label) == "-1" else fix
            problem = f"{shown(label)} is not one of the declared classes. {fix}"
            if row is None:
                raise DimlyError(f"{self.where}: {problem}")
            raise RowError(f"{self.where}, {{row}}: {problem}", row)
        return self._by_text[str(label)]

    def classes(self, seen: Iterable[Label]) -> tuple[Label, ...]:
        return sorted_classes([*seen, *(self.declared or ())], self.where)

    def read(self, values: Any, *, sets: bool, rows: Array | None = None) -> tuple[Array, list[list[Label]]]:
        """A code for each value (-1 where it says nothing), and the classes that each code names.

        `rows` gives the row of each value, for messages, where that is not its position.
        """
        codes, distinct = factorise(values)
        if not sets:
            limits.check(f"{self.where}: classes", len(distinct) - 1, limits.CLASSES, "Is this a column of ids?")
        starts = np.zeros(len(distinct) + 1, dtype=int)
        starts[codes[::-1]] = np.arange(len(codes))[::-1]
        answers = []
        for value, start in zip(distinct, starts, strict=False):
            row = int(start if rows is None else rows[start])
            members = self._members(value) if sets else [value]
            answers.append([self.label(member, row) for member in members if not self.says_nothing(member)])
        silent = np.array([not answer for answer in answers] + [True])
        return np.where(silent[codes], -1, codes), answers

    def warn_of_marker(self, classes: Sequence[Label]) -> None:
        names = {str(label) for label in classes}
        if self.declared is None and "-1" in names and names - {"-1", "1"}:
            warn(f"{self.where}: -1 is read as a class. If it marks a row with no label, pass {option('missing', -1)}.")


def odd_classes(classes: Sequence[Label]) -> list[str]:
    """Remarks on classes that look like accidents."""
    names = [label for label in classes if isinstance(label, str)]
    spellings, remarks = defaultdict(list), []
    for name in names:
        spellings["".join(unicodedata.normalize("NFC", name).casefold().split())].append(name)
        parts = [part for part in re.split(r"[\[\]{}()'\"]*\s*(?:[,;]|^|$)\s*[\[\]{}()'\"]*", name) if part]
        if name.lower() in ("nan", "none", "null", "na", "n/a", "<na>", "?", "-"):
            remarks.append(
                f"{shown(name)} is read as a class. If it marks a row with no label, pass "
                f"{option('missing', repr(name))}."
            )
        elif name.startswith(("['", '["')) or (len(parts) > 1 and (set(parts) <= set(names) or ", " not in name)):
            remarks.append(f"{shown(name)} is read as one class. If it is a set of them, write {'|'.join(parts)}.")
    alike = [found for found in spellings.values() if len(found) > 1]
    return [
        f"The classes {listed(found)} differ only in case or spacing, and are kept "
        f"apart.{worded('', ' To merge them, pass --rename OLD=NEW.')}"
        for found in alike
    ] + remarks[:5]


def members_of(value: Any) -> list[Any]:
    """The classes in a collection or an "a|b" string."""
    if isinstance(value, str):
        return [part.strip() for part in value.split("|")] if "|" in value else [value]
    return list(value) if isinstance(value, Iterable) else [value]


def factorise(values: Any) -> tuple[Array, list[Any]]:
    if values.dtype != object or not pd.api.types.infer_dtype(values).startswith(("mixed", "unknown")):
        codes, distinct = pd.factorize(values)
        return codes, list(distinct)
    # pandas would merge True with 1, and cannot hash lists.
    seen: dict[Any, int] = {}
    codes = np.empty(len(values), dtype=int)
    for i, value in enumerate(values):
        collection = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        key = (type(value), tuple(value) if collection else value)
        codes[i] = seen.setdefault(key, len(seen))
    return codes, [value for _, value in seen]


def masks_of(answers: Sequence[Sequence[Label]], classes: Sequence[Label]) -> Array:
    """A Boolean table of answers by classes."""
    column = {label: k for k, label in enumerate(classes)}
    masks = np.zeros((len(answers), len(classes)), dtype=bool)
    for i, answer in enumerate(answers):
        masks[i, [column[label] for label in answer]] = True
    return masks


def widen(table: Array, own: Sequence[Label], classes: Sequence[Label], fill: float) -> Array:
    """A table with a column for each of `own`, laid out with a column for each of `classes`."""
    column = {label: k for k, label in enumerate(classes)}
    wide = np.full((len(table), len(classes)), fill, dtype=table.dtype)
    wide[:, [column[label] for label in own]] = table
    return wide


def read_flags(values: Any, where: str, positive: Label | None = True, negative: Label | None = False) -> Array:
    """1 for yes, 0 for no and NaN for nothing, from Booleans, 0 and 1, or the two classes' names."""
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
                    f"{where}, entry {shown(values.index[first(codes == code)])}: {shown(value)} is neither "
                    "true nor false. Use Booleans, or name the two values with positive= and negative=."
                )
            flags[code] = meanings[value]
    return flags[codes]


def outcome_classes(positive: Any, negative: Any, vocabulary: Vocabulary) -> tuple[Label, Label | None]:
    """The classes of a yes-or-no source. Beside a named positive class, the default `False` names none."""
    yes = vocabulary.label(positive)
    if negative is None or (negative is False and not isinstance(yes, bool)):
        return yes, None
    no = vocabulary.label(negative)
    if no == yes:
        raise DimlyError(f"{vocabulary.where}: positive and negative are both {shown(yes)}. Name two classes.")
    return yes, no


def named_sets(masks: Array, classes: Sequence[Label]) -> Array:
    """A class, or "a|b" for several."""
    names = np.array(classes, dtype=object)[masks.argmax(axis=1)]
    several = np.flatnonzero(masks.sum(axis=1) > 1)
    if len(several):
        packed = np.packbits(masks[several], axis=1)
        _, examples, kind = np.unique(np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel(), True, True)
        texts = ["|".join(str(classes[int(k)]) for k in np.flatnonzero(masks[several[i]])) for i in examples]
        names[several] = np.array(texts, dtype=object)[kind]
    return np.asarray(names)
