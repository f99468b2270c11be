"""Define the sources that restrict each row to a set of classes: candidates, exclusions and coarse labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dimly.arrays import Array, Label, first_true, safe_log
from dimly.errors import DimlyError, RowError, classes_option, did_you_mean, format_list, short_repr
from dimly.findings import Finding
from dimly.supervision.classes import Classes, Vocabulary, as_label, expand_class_columns, masks_of, members_of
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import as_column, as_float_array, as_row_table, class_columns, pandas_index
from dimly.supervision.options import build_supervision, source_description
from dimly.supervision.roles import RowLikelihood
from dimly.supervision.source import Source


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassSets(RowLikelihood):
    """A source that restricts each row to a set of classes: exact, candidate, excluded or coarse labels.

    `masks` has a row for each set and a column for each class, and `answer` gives each statement's set. With
    `allows_unnamed_classes`, the sets also allow the classes that only other sources name.
    """

    answer: Array
    masks: Array
    allows_unnamed_classes: bool = False

    per_statement: ClassVar[tuple[str, ...]] = ("answer",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`. Raise DimlyError if a statement rules out every class."""
        masks = expand_class_columns(self.masks, self.classes, classes, self.allows_unnamed_classes)
        empty = masks.sum(axis=1)[self.answer] == 0
        if empty.any():
            raise self.statement_error(
                first_true(empty),
                f"it rules out every class ({format_list(classes)}). "
                f"Correct it, or declare the class that remains with {classes_option()}.",
            )
        return replace(self, classes=tuple(classes), masks=masks)

    def aligned_with_other(self, classes: Sequence[Label], other: Label, is_shared: Array) -> Self:
        """Align the source, and let exclusions allow the catch-all class `other` only on rows with other evidence.

        A class that no exclusion ever names would otherwise explain every row. It stays allowed on a row that has no
        other class left.
        """
        source, k = self.aligned(classes), classes.index(other)
        if not (self.allows_unnamed_classes and source.masks[:, k].all()):
            return source
        without_other = source.masks.copy()
        without_other[:, k] = without_other.sum(axis=1) == 1
        answer = self.answer + len(without_other) * ~is_shared[self.rows]
        return replace(source, masks=np.vstack([source.masks, without_other]), answer=answer)

    def class_masks(self) -> Array:
        """Return a mask of the classes that each statement allows."""
        return np.asarray(self.masks[self.answer])

    def certain_masks(self) -> Array:
        """Return each statement's possible classes. All such statements are certain."""
        return self.class_masks()

    def log_likelihoods(self, channel: None) -> Array:
        """Return 0 for each class in a statement's set, and a very large negative number for the others."""
        return np.asarray(safe_log(self.masks).astype(np.float32)[self.answer])

    def strata(self) -> Array:
        """Return the index of each statement's first allowed class."""
        return np.asarray(self.masks.argmax(axis=1)[self.answer])

    def class_signatures(self) -> list[Array]:
        """Return the masks of the sets in use, which show the classes that the source distinguishes."""
        return [self.masks[np.unique(self.answer[self.weights > 0])]]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        """Yield the assumption that each set contains the true class, and favours none of its members."""
        name = short_repr(self.name)
        yield self.assumption_finding(
            f"the sets in {name} never rule out the true class, and favour none of their members."
        )


def candidates(
    sets: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Create a source of candidate (partial) labels: each row's class is one of a given set.

    Parameters
    ----------
    sets : A collection or an "a|b" string for each row, or a Boolean table with a column for each class.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.candidates(["cat|lynx", {"dog", "wolf"}, None])
    Supervision(3 rows; candidates: 2 rows)
    """
    source_classes, codes, masks = _read_sets(sets, Vocabulary(source_description("candidates", name), classes))
    return build_supervision(
        _build_class_sets("candidates", name, source_classes, codes, masks),
        len(codes),
        pandas_index(sets),
        weight,
        loss,
    )


def excluded(
    sets: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Create a source of complementary labels: each row's class is none of a given set.

    Parameters
    ----------
    sets : As for `candidates`.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.excluded(["cat", None], classes=["cat", "dog", "fox"])
    Supervision(2 rows; excluded: 1 rows)
    """
    source_classes, codes, masks = _read_sets(sets, Vocabulary(source_description("excluded", name), classes))
    return build_supervision(
        _build_class_sets("excluded", name, source_classes, codes, ~masks), len(codes), pandas_index(sets), weight, loss
    )


def _read_sets(sets: Any, vocabulary: Vocabulary) -> tuple[tuple[Label, ...], Array, Array]:
    """Parse the user's sets of classes, and return the classes, a code for each row and a mask for each code.

    The code is -1 for a row with no set.
    """
    if not _is_boolean_table(sets):
        codes, answers = vocabulary.read(as_column(sets, vocabulary.where), sets=True)
        source_classes = vocabulary.classes(label for answer in answers for label in answer)
        return source_classes, codes, masks_of(answers, source_classes)
    source_classes, frame = class_columns(as_row_table(sets, vocabulary), vocabulary)
    cells = np.nan_to_num(as_float_array(frame, vocabulary.where))
    wrong = ~np.isin(cells, (0, 1)).all(axis=1)
    if wrong.any():
        raise RowError(
            f"{vocabulary.where}, {{row}}: a table must hold only true and false, in a column for each class. "
            "To name classes instead, give a list with a collection for each row.",
            first_true(wrong),
        )
    return source_classes, np.where(cells.any(axis=1), np.arange(len(cells)), -1), cells == 1


def _is_boolean_table(sets: Any) -> bool:
    """Return whether the input is a Boolean table of rows by classes, and not a column of class names or sets."""
    if isinstance(sets, pd.DataFrame):
        return bool(sets.shape[1] > 1 or pd.api.types.is_bool_dtype(sets.dtypes.iloc[0]))
    if isinstance(sets, list | tuple):
        is_nested = all(isinstance(line, list | tuple | np.ndarray) and len(line) > 1 for line in sets)
        if not (sets and is_nested and len({len(line) for line in sets}) == 1):
            return False
        # A set of classes names none twice, so three or more zeros and ones can only be a table.
        cell_types = (bool, np.bool_, int, np.integer) if len(sets[0]) > 2 else (bool, np.bool_)
        return all(isinstance(cell, cell_types) and cell in (0, 1) for line in sets for cell in line)
    return getattr(sets, "ndim", 1) == 2


def _build_class_sets(
    kind: str, name: str | None, source_classes: tuple[Label, ...], codes: Array, masks: Array
) -> ClassSets:
    """Build a `ClassSets` source from each row's code (-1 for none) and the class mask of each code."""
    rows = np.flatnonzero(codes >= 0)
    return ClassSets(
        kind=kind,
        name=name,
        classes=source_classes,
        rows=rows,
        answer=codes[rows],
        masks=masks,
        allows_unnamed_classes=kind == "excluded",
    )


def coarse(
    values: Any,
    parents: Mapping[Any, Any],
    *,
    name: str | None = None,
    classes: Classes = None,
    weight: Any = None,
    loss: Any = None,
) -> Supervision:
    """Create a source of coarse labels: each row's class lies below a given parent in a class hierarchy.

    Parameters
    ----------
    values : A parent, or a class, for each row.
    parents : A mapping from each parent to its children, to any depth. The leaves are the classes.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.coarse(["animal", "feline"], {"animal": ["feline", "dog"], "feline": ["cat", "lynx"]})
    Supervision(2 rows; coarse: 2 rows)
    """
    vocabulary = Vocabulary(source_description("coarse", name), classes)
    leaves = _leaves_by_parent(parents, vocabulary)
    codes, answers = Vocabulary(vocabulary.where, None).read(as_column(values, vocabulary.where), sets=True)
    source_classes = vocabulary.classes(leaf for below in leaves.values() for leaf in below)
    leaves = {label: [label] for label in source_classes} | leaves
    for code, answer in enumerate(answers):
        for node in answer:
            if node not in leaves:
                problem = f"{short_repr(node)} is not in parents. {did_you_mean(node, leaves)}"
                raise RowError(f"{vocabulary.where}, {{row}}: {problem}", first_true(codes == code))
    masks = masks_of([[leaf for node in answer for leaf in leaves[node]] for answer in answers], source_classes)
    return build_supervision(
        _build_class_sets("coarse", name, source_classes, codes, masks), len(codes), pandas_index(values), weight, loss
    )


def _leaves_by_parent(parents: Any, vocabulary: Vocabulary) -> dict[Label, list[Label]]:
    """Return the leaf classes below each parent of the hierarchy. Raise DimlyError if it has a cycle."""
    where = vocabulary.where
    children: dict[Label, list[Label]] = {}

    def register(tree: Any) -> None:
        """Record the direct children of every parent in a mapping, which may be nested."""
        for parent, below in tree.items():
            members = [] if below is None else members_of(below)
            for member in members if not isinstance(below, Mapping) else [below]:
                if isinstance(member, Mapping):
                    register(member)
            names = [child for member in members for child in (member if isinstance(member, Mapping) else [member])]
            children.setdefault(as_label(parent, where), []).extend(as_label(child, where) for child in names)

    def descend(node: Label, path: tuple[Label, ...]) -> list[Label]:
        """Return the leaves below `node`. `path` lists its ancestors, to detect a cycle."""
        if node in path:
            raise DimlyError(
                f"{where}: {short_repr(node)} is its own ancestor. Give parents and classes distinct names."
            )
        if not children.get(node):
            return [vocabulary.label(node)]
        return [leaf for child in children[node] for leaf in descend(child, (*path, node))]

    if not isinstance(parents, Mapping):
        raise DimlyError(f"{where}: parents must map each parent to its children, as in {{'pet': ['cat', 'dog']}}.")
    register(parents)
    return {node: descend(node, ()) for node in children}
