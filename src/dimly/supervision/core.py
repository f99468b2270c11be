"""Define `Supervision`, which joins sources with `+` into a `y` that scikit-learn can index and split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.errors import DimlyError, short_repr
from dimly.estimation.sample import Sample
from dimly.supervision.inputs import common_index
from dimly.supervision.source import Source


class _Opaque:
    """A placeholder for one row when a `Supervision` is converted to an array.

    Integers would let a scorer compare predictions with invented labels.
    """

    def __repr__(self) -> str:
        return "<weak supervision>"


@dataclass(frozen=True, eq=False, repr=False)
class Supervision:
    """Everything that is known about some rows' labels, as one or more sources of evidence.

    Build each source with a function such as `labels` or `votes`, and join the sources with `+`.

    Every source takes four more keywords. `name` is its name in messages and tables. `classes` lists every class,
    and makes any other value an error. `weight` and `loss` are one value, or one for each row or group.

    Attributes
    ----------
    sources : The sources that were joined.
    n_rows : The number of rows. It is None for a balance or descriptions alone, which hold for any rows.
    index : The pandas index that the inputs had, if any.

    Examples
    --------
    >>> import dimly
    >>> y = dimly.labels(["cat", None, None]) + dimly.candidates([None, "cat|dog", "dog"], name="guess")
    >>> y[1:]
    Supervision(2 rows; labels: 0 rows, candidates 'guess': 2 rows)
    """

    sources: tuple[Source, ...]
    n_rows: int | None
    index: Any = None
    # How the exact labels were sampled, if a record says so. Rows from `sample.n_rows` on are no longer in the user's
    # table, and are used only for training.
    sample: Sample | None = None
    # For each voter's name, the rows on which the voter was asked but gave no usable answer.
    unanswered: Mapping[str, Array] = field(default_factory=dict)

    def __add__(self, other: "Supervision") -> "Supervision":
        if not isinstance(other, Supervision):
            raise DimlyError(f"Cannot add {type(other).__name__} to supervision. Wrap it in dimly.labels(...).")
        if self.n_rows is not None and other.n_rows is not None and self.n_rows != other.n_rows:
            raise DimlyError(
                f"{self._where} has {self.n_rows:,} rows, but {other._where} has {other.n_rows:,}. "
                "Give every source a value for each row of X, with None where it says nothing."
            )
        if shared := {source.name for source in self.sources} & {source.name for source in other.sources} - {None}:
            raise DimlyError(f"Two sources are named {short_repr(shared.pop())}. Give each its own name=.")
        index = common_index(self.index, other.index, f"{self._where} and {other._where}")
        n_rows = other.n_rows if self.n_rows is None else self.n_rows
        unanswered = {**self.unanswered, **other.unanswered}
        return Supervision(self.sources + other.sources, n_rows, index, self.sample or other.sample, unanswered)

    def __radd__(self, other: Any) -> "Supervision":
        """Add from the right, treating 0 as empty so that `sum` can join a list of sources."""
        return self if isinstance(other, int) and other == 0 else self + other

    @property
    def _where(self) -> str:
        """The sources' descriptions, joined for a message."""
        return " + ".join(source.where for source in self.sources)

    def named_sources(self) -> list[Source]:
        """Return the sources with unique names. An unnamed source is named after its kind: `labels`, `labels_2`."""
        taken, named = {source.name for source in self.sources}, []
        for source in self.sources:
            name, count = source.name, 1
            while name is None or (source.name is None and name in taken):
                name = source.kind if count == 1 else f"{source.kind}_{count}"
                count += 1
            taken.add(name)
            named.append(replace(source, name=name))
        return named

    def __len__(self) -> int:
        return self.n_rows or 0

    @property
    def shape(self) -> tuple[int]:
        """The shape `(n_rows,)`, as scikit-learn expects of `y`."""
        return (len(self),)

    def __getitem__(self, key: Any) -> "Supervision":
        """Return the supervision of the rows selected by positions, a mask or a slice.

        Raise DimlyError if the selection splits a group.
        """
        if self.n_rows is None:
            return self
        try:
            rows = np.atleast_1d(np.arange(self.n_rows)[key])
        except IndexError as error:
            raise DimlyError(f"Cannot select those rows from supervision of {self.n_rows:,} rows: {error}.") from error
        sources = tuple(source.take(rows, self.n_rows) for source in self.sources)
        return Supervision(sources, len(rows), None if self.index is None else self.index[rows])

    def __iter__(self) -> Iterator[object]:
        return iter(np.asarray(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.full(len(self), _Opaque(), dtype=object)

    def __repr__(self) -> str:
        sizes = [
            (source.where, f": {len(source):,} {'rows' if source.groups is None else 'groups'}", source.is_balance)
            for source in self.sources
        ]
        parts = [where + size * (self.n_rows is not None and not is_balance) for where, size, is_balance in sizes]
        size = "" if self.n_rows is None else f"{self.n_rows:,} rows; "
        return f"Supervision({size}{', '.join(parts)})"
