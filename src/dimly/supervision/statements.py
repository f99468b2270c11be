"""The common part of every source: its statements, and the rows that each concerns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from dimly.arrays import Array, Label, first
from dimly.errors import DimlyError, RowError, shown
from dimly.supervision.groups import Groups


@dataclass(frozen=True, eq=False, kw_only=True)
class Statements:
    """Statements of one kind. Each concerns one of `rows` or one of `groups`; a balance has neither."""

    kind: str
    name: str | None = None
    classes: tuple[Label, ...] = ()
    rows: Array | None = None
    groups: Groups | None = None
    weight: Array | None = None
    loss: Array | None = None

    # The subclass's fields that have an entry for each statement.
    per_statement: ClassVar[tuple[str, ...]] = ()
    # Whether a split must keep each group whole. Pairs form long chains, so a split drops those that it cuts.
    ties_rows: ClassVar[bool] = True

    def __len__(self) -> int:
        if self.rows is not None:
            return len(self.rows)
        return 1 if self.groups is None else len(self.groups)

    @property
    def where(self) -> str:
        return self.kind if self.name in (None, self.kind) else f"{self.kind} {shown(self.name)}"

    @property
    def is_balance(self) -> bool:
        return self.rows is None and self.groups is None

    @property
    def weights(self) -> Array:
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def sizes(self) -> Array:
        """How many people each statement concerns."""
        return np.ones(len(self)) if self.groups is None else self.groups.sizes

    def membership(self, n_rows: int) -> Any:
        """The sparse matrix of statements by rows."""
        if self.groups is not None:
            return self.groups.membership
        if self.rows is None:
            return sparse.csr_array((np.ones(n_rows), np.arange(n_rows), [0, n_rows]), shape=(1, n_rows))
        return sparse.csr_array((np.ones(len(self)), self.rows, np.arange(len(self) + 1)), (len(self), n_rows))

    def first_rows(self, n_rows: int) -> Array:
        """One row of each statement."""
        membership = self.membership(n_rows)
        return np.asarray(membership.indices[membership.indptr[:-1]]) if self.rows is None else self.rows

    def refusal(self, statement: int, problem: str) -> DimlyError:
        """An error that names this source, and the statement's row or group."""
        if self.rows is not None:
            return RowError(f"{self.where}, {{row}}: {problem}", self.rows[statement])
        if self.groups is not None:
            return DimlyError(f"{self.where}, group {shown(self.groups.ids[statement])}: {problem}")
        return DimlyError(f"{self.where}: {problem}")

    def aligned(self, classes: Sequence[Label]) -> Self:
        """This source with a column for each of all the sources' classes, after the checks that need them."""
        return replace(self, classes=tuple(classes))

    def aligned_beside(self, classes: Sequence[Label], other: Label, is_shared: Array) -> Self:
        """`aligned`, where `other` is the class of rows that fit none. `is_shared` marks rows with several sources."""
        return self.aligned(classes)

    def select(self, statements: Array) -> Self:
        """Only these statements, about the same rows."""
        changes = {
            name: value[statements]
            for name in ("rows", "weight", "loss", *self.per_statement)
            if (value := getattr(self, name)) is not None
        }
        if self.groups is not None:
            changes["groups"] = self.groups.select(statements)
        return replace(self, **changes)

    def among(self, n_rows: int) -> Self:
        """The same statements, where further rows follow."""
        if self.groups is None:
            return self
        membership = self.groups.membership.copy()
        membership.resize((len(self), n_rows))
        return replace(self, groups=Groups(membership, self.groups.ids))

    def take(self, rows: Array, n_rows: int) -> Self:
        """The statements about these rows, which are renumbered from 0. It refuses to cut a group."""
        if self.rows is not None:
            statement = np.full(n_rows, -1)
            statement[self.rows] = np.arange(len(self))
            kept = np.flatnonzero(statement[rows] >= 0)
            return replace(self.select(statement[rows[kept]]), rows=kept)
        if self.groups is None:
            return self
        times = np.bincount(rows, minlength=n_rows)
        pattern = self.groups.membership.sign()
        inside = pattern @ (times > 0).astype(float) > 0
        cut = inside & (pattern @ (times != 1).astype(float) > 0)
        if cut.any() and self.ties_rows:
            raise self.refusal(
                first(cut),
                "this selection of rows cuts the group, or repeats some of its rows. "
                "Split with cv=dimly.EvidenceKFold(), which keeps groups whole.",
            )
        kept = np.flatnonzero(inside & ~cut)
        groups = Groups(self.groups.membership[kept][:, rows], self.groups.ids[kept])
        return replace(self.select(kept), groups=groups)
