"""Define the part that all sources share: a list of statements, and the rows that each statement is about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Label, first_true
from dimly.errors import DimlyError, RowError, short_repr
from dimly.supervision.groups import Groups


@dataclass(frozen=True, eq=False, kw_only=True)
class Statements:
    """Statements of one kind, each about one of `rows` or one of `groups`.

    A balance has neither: it is a single statement about all rows.
    """

    kind: str
    name: str | None = None
    classes: tuple[Label, ...] = ()
    rows: Array | None = None
    groups: Groups | None = None
    weight: Array | None = None
    loss: Array | None = None

    # The subclass's fields that have an entry for each statement.
    per_statement: ClassVar[tuple[str, ...]] = ()
    # Whether a split must keep each group whole. Pairs form long chains, so split pairs are dropped instead.
    keeps_groups_whole: ClassVar[bool] = True

    def __len__(self) -> int:
        if self.rows is not None:
            return len(self.rows)
        return 1 if self.groups is None else len(self.groups)

    @property
    def where(self) -> str:
        """The source's kind and name as messages show them, such as `votes 'crowd'`."""
        return self.kind if self.name in (None, self.kind) else f"{self.kind} {short_repr(self.name)}"

    @property
    def is_balance(self) -> bool:
        """Whether the source is a single statement about the class shares of all rows."""
        return self.rows is None and self.groups is None

    @property
    def weights(self) -> Array:
        """The weight of each statement, which is 1 by default."""
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def sizes(self) -> Array:
        """The number of people that each statement is about: its group's size, or else 1."""
        return np.ones(len(self)) if self.groups is None else self.groups.sizes

    def membership(self, n_rows: int) -> Any:
        """Return the sparse matrix of shape (statements, n_rows) that holds each row's weight in each statement."""
        if self.groups is not None:
            return self.groups.membership
        if self.rows is None:
            return sparse.csr_array((np.ones(n_rows), np.arange(n_rows), [0, n_rows]), shape=(1, n_rows))
        return sparse.csr_array((np.ones(len(self)), self.rows, np.arange(len(self) + 1)), (len(self), n_rows))

    def first_rows(self, n_rows: int) -> Array:
        """Return the index of the first row of each statement."""
        membership = self.membership(n_rows)
        return np.asarray(membership.indices[membership.indptr[:-1]]) if self.rows is None else self.rows

    def statement_error(self, statement: int, problem: str) -> DimlyError:
        """Return a DimlyError that reports `problem` and names this source and the statement's row or group."""
        if self.rows is not None:
            return RowError(f"{self.where}, {{row}}: {problem}", self.rows[statement])
        if self.groups is not None:
            return DimlyError(f"{self.where}, group {short_repr(self.groups.ids[statement])}: {problem}")
        return DimlyError(f"{self.where}: {problem}")

    def aligned(self, classes: Sequence[Label]) -> Self:
        """Return the source laid out for `classes`, the full list of classes of all sources.

        Subclasses add columns for the classes that they lack, and run any validation that needs the full list.
        """
        return replace(self, classes=tuple(classes))

    def aligned_with_other(self, classes: Sequence[Label], other: Label, is_shared: Array) -> Self:
        """Return the source laid out for `classes`, of which `other` is a catch-all for rows that fit no class.

        `is_shared` marks the rows that several sources have statements about. By default this is the same as `aligned`.
        """
        return self.aligned(classes)

    def select(self, statements: Array) -> Self:
        """Return the source with only the statements at these indices. The rows keep their numbers."""
        changes = {
            name: value[statements]
            for name in ("rows", "weight", "loss", *self.per_statement)
            if (value := getattr(self, name)) is not None
        }
        if self.groups is not None:
            changes["groups"] = self.groups.select(statements)
        return replace(self, **changes)

    def with_n_rows(self, n_rows: int) -> Self:
        """Return the same statements for a table that has grown to `n_rows` rows. The new rows are in no group."""
        if self.groups is None:
            return self
        membership = self.groups.membership.copy()
        membership.resize((len(self), n_rows))
        return replace(self, groups=Groups(membership, self.groups.ids))

    def take(self, rows: Array, n_rows: int) -> Self:
        """Return the statements about the selected `rows`, which are renumbered from 0.

        If the selection splits a group or repeats its rows, raise DimlyError, or drop that statement if
        `keeps_groups_whole` is False. `n_rows` is the number of rows before the selection.
        """
        if self.rows is not None:
            statement = np.full(n_rows, -1)
            statement[self.rows] = np.arange(len(self))
            kept = np.flatnonzero(statement[rows] >= 0)
            return replace(self.select(statement[rows[kept]]), rows=kept)
        if self.groups is None:
            return self
        times_taken = np.bincount(rows, minlength=n_rows)
        pattern = self.groups.membership.sign()
        is_touched = pattern @ (times_taken > 0).astype(float) > 0
        is_split = is_touched & (pattern @ (times_taken != 1).astype(float) > 0)
        if is_split.any() and self.keeps_groups_whole:
            raise self.statement_error(
                first_true(is_split),
                "this selection of rows cuts the group, or repeats some of its rows. "
                "Split with cv=dimly.EvidenceKFold(), which keeps groups whole.",
            )
        kept = np.flatnonzero(is_touched & ~is_split)
        groups = Groups(self.groups.membership[kept][:, rows], self.groups.ids[kept])
        return replace(self.select(kept), groups=groups)
