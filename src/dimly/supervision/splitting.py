"""Splits that keep groups whole: of rows, and of statements."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dimly.arrays import Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source


def linked_rows(sources: Iterable[Source], n_rows: int, duplicates: Array | None = None) -> Array:
    """A number for each row, shared by rows that groups tie together, in order of first appearance.

    `duplicates` ties each row to one more.
    """
    tying = [source for source in sources if len(source) and source.ties_rows]
    memberships = [source.groups.membership for source in tying if source.groups is not None]
    if duplicates is not None:
        pairs = np.column_stack([np.arange(n_rows), duplicates]).ravel()
        memberships.append(sparse.csr_array((np.ones(2 * n_rows), pairs, 2 * np.arange(n_rows + 1)), (n_rows, n_rows)))
    if not memberships:
        return np.arange(n_rows)
    members = sparse.vstack(memberships, format="csr")
    leaders = np.repeat(members.indices[members.indptr[:-1]], np.diff(members.indptr))
    links = sparse.coo_array((np.ones(len(leaders)), (leaders, members.indices)), shape=(n_rows, n_rows))
    return np.asarray(connected_components(links, directed=False)[1])


def strata(sources: Iterable[Source], units: Array) -> Array:
    """For each unit of rows, a number shared by units with like evidence, which folds should share out evenly."""
    stratum = np.zeros(units.max(initial=-1) + 1, dtype=int)
    for number, source in enumerate(sources, start=1):
        if len(source) and not source.is_balance:
            stratum[units[source.first_rows(len(units))]] = number * 10_000 + source.strata()
    return stratum


def deal(stratum: Array, n_folds: int, rng: np.random.Generator | None) -> Array:
    """A fold for each unit, dealt in turn within each stratum."""
    order = np.arange(len(stratum)) if rng is None else rng.permutation(len(stratum))
    folds = np.empty(len(stratum), dtype=int)
    folds[order[np.argsort(stratum[order], kind="stable")]] = np.arange(len(stratum)) % n_folds
    return folds


class StatementFolds:
    """Folds of statements. Every fold keeps every row, so overlapping groups and graphs work too.

    A unit is held out whole. It is all the statements that groups tie together; or, where that
    leaves too few units, one group or all that is said of one row. `duplicates` names for each row
    the first that is identical, and they are held out together.
    """

    def __init__(
        self, evidence: Evidence, n_folds: int, rng: np.random.Generator, duplicates: Array | None = None
    ) -> None:
        self.evidence, sources, n_rows = evidence, evidence.observed, evidence.n_rows
        linked = linked_rows(sources, n_rows, duplicates)
        units = [linked[source.first_rows(n_rows)] for source in sources]
        stratum = strata(sources, linked)
        sizes = np.bincount(np.concatenate([np.zeros(0, dtype=int), *units]), minlength=1)
        if np.count_nonzero(sizes) < 10 * n_folds or sizes.max() > 0.1 * sizes.sum():
            units, stratum = self._separate_units(np.arange(n_rows) if duplicates is None else duplicates)
        used, numbers = np.unique(np.concatenate([np.zeros(0, dtype=int), *units]), return_inverse=True)
        pieces = np.split(numbers, np.cumsum([len(source) for source in sources])[:-1])
        self.unit_of = {source.name: piece for source, piece in zip(sources, pieces, strict=False)}
        self.n_units, self.n_folds = len(used), min(n_folds, len(used))
        self.fold_of_unit = deal(stratum[used], max(self.n_folds, 1), rng)

    def _separate_units(self, duplicates: Array) -> tuple[list[Array], Array]:
        sources, n_rows = self.evidence.observed, self.evidence.n_rows
        stratum = list(strata([one for one in sources if one.rows is not None], np.arange(n_rows)))
        numbers: dict[bytes, int] = {}
        units = []
        for source in sources:
            if source.groups is None:
                units.append(duplicates[source.first_rows(n_rows)])
                continue
            # Two sources about the very same group must be held out together.
            members = source.groups.membership
            keys = [rows.astype(int).tobytes() for rows in np.split(members.indices, members.indptr[1:-1])]
            units.append(np.array([numbers.setdefault(key, n_rows + len(numbers)) for key in keys[: len(source)]], int))
        return units, np.array(stratum + [-1] * len(numbers))

    def split(self, fold: int) -> tuple[Evidence, Evidence]:
        """The evidence to fit on, which keeps the balance, and the evidence that is held out."""
        train, held_out = [], []
        for source in self.evidence.sources:
            if source.name not in self.unit_of:
                train.append(source)
                continue
            inside = self.fold_of_unit[self.unit_of[source.name]] == fold
            train.append(source.select(np.flatnonzero(~inside)))
            held_out.append(source.select(np.flatnonzero(inside)))
        return self.evidence.with_sources(train), self.evidence.with_sources(held_out)
