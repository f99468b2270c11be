"""Split rows or statements into cross-validation folds that keep groups whole."""

from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dimly.arrays import Array
from dimly.supervision.evidence import Evidence
from dimly.supervision.source import Source


def linked_rows(sources: Iterable[Source], n_rows: int, duplicates: Array | None = None) -> Array:
    """Return a component number for each row, shared by rows that are connected through groups or duplicates.

    The components are numbered in order of first appearance. `duplicates` gives, for each row, the index of a row that
    it duplicates.
    """
    tying = [source for source in sources if len(source) and source.keeps_groups_whole]
    memberships = [source.groups.membership for source in tying if source.groups is not None]
    if duplicates is not None:
        pairs = np.column_stack([np.arange(n_rows), duplicates]).ravel()
        memberships.append(sparse.csr_array((np.ones(2 * n_rows), pairs, 2 * np.arange(n_rows + 1)), (n_rows, n_rows)))
    if not memberships:
        return np.arange(n_rows)
    members = sparse.vstack(memberships, format="csr")
    # Linking every member to its group's first row is enough to connect the group.
    first_members = np.repeat(members.indices[members.indptr[:-1]], np.diff(members.indptr))
    links = sparse.coo_array((np.ones(len(first_members)), (first_members, members.indices)), shape=(n_rows, n_rows))
    return np.asarray(connected_components(links, directed=False)[1])


def unit_strata(sources: Iterable[Source], units: Array) -> Array:
    """Return a stratum for each unit, shared by units with similar evidence, for stratified folds.

    `units` gives each row's unit: the set of rows that is held out together. Where several sources cover a unit, the
    last decides.
    """
    stratum = np.zeros(units.max(initial=-1) + 1, dtype=int)
    for number, source in enumerate(sources, start=1):
        if len(source) and not source.is_balance:
            stratum[units[source.first_rows(len(units))]] = number * 10_000 + source.strata()
    return stratum


def assign_stratified_folds(stratum: Array, n_folds: int, rng: np.random.Generator | None) -> Array:
    """Assign each unit to a fold, round-robin within each stratum. With `rng`, the units are shuffled first."""
    order = np.arange(len(stratum)) if rng is None else rng.permutation(len(stratum))
    folds = np.empty(len(stratum), dtype=int)
    folds[order[np.argsort(stratum[order], kind="stable")]] = np.arange(len(stratum)) % n_folds
    return folds


class StatementFolds:
    """Cross-validation folds that hold out statements instead of rows.

    Every fold keeps every row, so overlapping groups and graph models work too. Statements are held out in units. A
    unit is all the statements that are connected through groups. If that gives too few units, or a very large one, a
    unit is instead one group or all the statements about one row. `duplicates` gives each row's first identical row,
    and duplicates are held out together.
    """

    def __init__(
        self, evidence: Evidence, n_folds: int, rng: np.random.Generator, duplicates: Array | None = None
    ) -> None:
        self.evidence, sources, n_rows = evidence, evidence.observed, evidence.n_rows
        linked = linked_rows(sources, n_rows, duplicates)
        units = [linked[source.first_rows(n_rows)] for source in sources]
        stratum = unit_strata(sources, linked)
        sizes = np.bincount(np.concatenate([np.zeros(0, dtype=int), *units]), minlength=1)
        if np.count_nonzero(sizes) < 10 * n_folds or sizes.max() > 0.1 * sizes.sum():
            units, stratum = self._separate_units(np.arange(n_rows) if duplicates is None else duplicates)
        used, unit_indices = np.unique(np.concatenate([np.zeros(0, dtype=int), *units]), return_inverse=True)
        pieces = np.split(unit_indices, np.cumsum([len(source) for source in sources])[:-1])
        self.unit_of = {source.name: piece for source, piece in zip(sources, pieces, strict=False)}
        self.n_units, self.n_folds = len(used), min(n_folds, len(used))
        self.fold_of_unit = assign_stratified_folds(stratum[used], max(self.n_folds, 1), rng)

    def _separate_units(self, duplicates: Array) -> tuple[list[Array], Array]:
        """Make each distinct group and each distinct row a unit; return the units by source, and their strata."""
        sources, n_rows = self.evidence.observed, self.evidence.n_rows
        stratum = list(unit_strata([source for source in sources if source.rows is not None], np.arange(n_rows)))
        unit_of_group: dict[bytes, int] = {}
        units = []
        for source in sources:
            if source.groups is None:
                units.append(duplicates[source.first_rows(n_rows)])
                continue
            # Two sources about the very same group must be held out together.
            members = source.groups.membership
            keys = [rows.astype(int).tobytes() for rows in np.split(members.indices, members.indptr[1:-1])]
            units.append(
                np.array(
                    [unit_of_group.setdefault(key, n_rows + len(unit_of_group)) for key in keys[: len(source)]], int
                )
            )
        return units, np.array(stratum + [-1] * len(unit_of_group))

    def split(self, fold: int) -> tuple[Evidence, Evidence]:
        """Return the training evidence and the held-out evidence of a fold. A balance always stays in training."""
        train, held_out = [], []
        for source in self.evidence.sources:
            if source.name not in self.unit_of:
                train.append(source)
                continue
            is_held_out = self.fold_of_unit[self.unit_of[source.name]] == fold
            train.append(source.select(np.flatnonzero(~is_held_out)))
            held_out.append(source.select(np.flatnonzero(is_held_out)))
        return self.evidence.with_sources(train), self.evidence.with_sources(held_out)
