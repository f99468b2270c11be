"""Sets of classes: candidates, exclusions and coarse labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dimly.arrays import Array, Label, first, safe_log
from dimly.errors import DimlyError, RowError, classes_option, listed, shown, suggestion
from dimly.findings import Finding
from dimly.supervision.classes import Classes, Vocabulary, as_label, masks_of, members_of, widen
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import as_column, by_row, class_columns, numbers_of, pandas_index
from dimly.supervision.options import finish, place
from dimly.supervision.roles import RowLikelihood
from dimly.supervision.source import Source


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassSets(RowLikelihood):
    """Each row's class is among `masks[answer]`: exact, candidate, excluded and coarse labels."""

    answer: Array
    masks: Array
    allows_other_classes: bool = False

    per_statement: ClassVar[tuple[str, ...]] = ("answer",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        masks = widen(self.masks, self.classes, classes, self.allows_other_classes)
        empty = masks.sum(axis=1)[self.answer] == 0
        if empty.any():
            raise self.refusal(
                first(empty),
                f"it rules out every class ({listed(classes)}). "
                f"Correct it, or declare the class that remains with {classes_option()}.",
            )
        return replace(self, classes=tuple(classes), masks=masks)

    def aligned_beside(self, classes: Sequence[Label], other: Label, is_shared: Array) -> Self:
        """A class that nobody thought to rule out would explain every row, so it is open only beside other evidence."""
        whole, k = self.aligned(classes), classes.index(other)
        if not (self.allows_other_classes and whole.masks[:, k].all()):
            return whole
        narrow = whole.masks.copy()
        narrow[:, k] = narrow.sum(axis=1) == 1
        answer = self.answer + len(narrow) * ~is_shared[self.rows]
        return replace(whole, masks=np.vstack([whole.masks, narrow]), answer=answer)

    def class_masks(self) -> Array:
        return np.asarray(self.masks[self.answer])

    def certain_masks(self) -> Array:
        return self.class_masks()

    def log_likelihoods(self, channel: None) -> Array:
        return np.asarray(safe_log(self.masks).astype(np.float32)[self.answer])

    def strata(self) -> Array:
        return np.asarray(self.masks.argmax(axis=1)[self.answer])

    def by_class(self) -> list[Array]:
        return [self.masks[np.unique(self.answer[self.weights > 0])]]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> Iterator[Finding]:
        name = shown(self.name)
        yield self.assumes(f"the sets in {name} never rule out the true class, and favour none of their members.")


def candidates(
    sets: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Each row's class is one of these.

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
    own, codes, masks = _read_sets(sets, Vocabulary(place("candidates", name), classes))
    return finish(_class_sets("candidates", name, own, codes, masks), len(codes), pandas_index(sets), weight, loss)


def excluded(
    sets: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Each row's class is none of these.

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
    own, codes, masks = _read_sets(sets, Vocabulary(place("excluded", name), classes))
    return finish(_class_sets("excluded", name, own, codes, ~masks), len(codes), pandas_index(sets), weight, loss)


def _read_sets(sets: Any, vocabulary: Vocabulary) -> tuple[tuple[Label, ...], Array, Array]:
    if not _is_boolean_table(sets):
        codes, answers = vocabulary.read(as_column(sets, vocabulary.where), sets=True)
        own = vocabulary.classes(label for answer in answers for label in answer)
        return own, codes, masks_of(answers, own)
    own, frame = class_columns(by_row(sets, vocabulary), vocabulary)
    cells = np.nan_to_num(numbers_of(frame, vocabulary.where))
    wrong = ~np.isin(cells, (0, 1)).all(axis=1)
    if wrong.any():
        raise RowError(
            f"{vocabulary.where}, {{row}}: a table must hold only true and false, in a column for each class. "
            "To name classes instead, give a list with a collection for each row.",
            first(wrong),
        )
    return own, np.where(cells.any(axis=1), np.arange(len(cells)), -1), cells == 1


def _is_boolean_table(sets: Any) -> bool:
    if isinstance(sets, pd.DataFrame):
        return bool(sets.shape[1] > 1 or pd.api.types.is_bool_dtype(sets.dtypes.iloc[0]))
    if isinstance(sets, list | tuple):
        lines = all(isinstance(line, list | tuple | np.ndarray) and len(line) > 1 for line in sets)
        if not (sets and lines and len({len(line) for line in sets}) == 1):
            return False
        # A set of classes names none twice, so three or more zeros and ones can only be a table.
        kinds = (bool, np.bool_, int, np.integer) if len(sets[0]) > 2 else (bool, np.bool_)
        return all(isinstance(cell, kinds) and cell in (0, 1) for line in sets for cell in line)
    return getattr(sets, "ndim", 1) == 2


def _class_sets(kind: str, name: str | None, own: tuple[Label, ...], codes: Array, masks: Array) -> ClassSets:
    rows = np.flatnonzero(codes >= 0)
    return ClassSets(
        kind=kind,
        name=name,
        classes=own,
        rows=rows,
        answer=codes[rows],
        masks=masks,
        allows_other_classes=kind == "excluded",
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
    """Each row's parent class.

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
    vocabulary = Vocabulary(place("coarse", name), classes)
    leaves = _leaves(parents, vocabulary)
    codes, answers = Vocabulary(vocabulary.where, None).read(as_column(values, vocabulary.where), sets=True)
    own = vocabulary.classes(leaf for below in leaves.values() for leaf in below)
    leaves = {label: [label] for label in own} | leaves
    for code, answer in enumerate(answers):
        for node in answer:
            if node not in leaves:
                problem = f"{shown(node)} is not in parents. {suggestion(node, leaves)}"
                raise RowError(f"{vocabulary.where}, {{row}}: {problem}", first(codes == code))
    masks = masks_of([[leaf for node in answer for leaf in leaves[node]] for answer in answers], own)
    return finish(_class_sets("coarse", name, own, codes, masks), len(codes), pandas_index(values), weight, loss)


def _leaves(parents: Any, vocabulary: Vocabulary) -> dict[Label, list[Label]]:
    """The classes below each parent."""
    where = vocabulary.where
    children: dict[Label, list[Label]] = {}

    def register(tree: Any) -> None:
        for parent, below in tree.items():
            members = [] if below is None else members_of(below)
            for member in members if not isinstance(below, Mapping) else [below]:
                if isinstance(member, Mapping):
                    register(member)
            names = [one for member in members for one in (member if isinstance(member, Mapping) else [member])]
            children.setdefault(as_label(parent, where), []).extend(as_label(one, where) for one in names)

    def descend(node: Label, path: tuple[Label, ...]) -> list[Label]:
        if node in path:
            raise DimlyError(f"{where}: {shown(node)} is its own ancestor. Give parents and classes distinct names.")
        if not children.get(node):
            return [vocabulary.label(node)]
        return [leaf for child in children[node] for leaf in descend(child, (*path, node))]

    if not isinstance(parents, Mapping):
        raise DimlyError(f"{where}: parents must map each parent to its children, as in {{'pet': ['cat', 'dog']}}.")
    register(parents)
    return {node: descend(node, ()) for node in children}
