"""A source's statements about one batch of rows, at a cost that does not grow with the other rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dimly.arrays import Array, first
from dimly.objective.compiled import Objective
from dimly.supervision.groups import Groups
from dimly.supervision.source import Source
from dimly.supervision.term import Term


class Bagged(NamedTuple):
    """A term, with its groups' members as positions in the batch. A slot that pads a group has no people."""

    term: Term
    positions: Array
    people: Array
    weights: Array


class GroupedSource:
    def __init__(self, source: Source, objective: Objective) -> None:
        self.source, self.objective = source, objective
        membership = source.membership(objective.n_rows)
        self._by_row = sparse.csr_array(membership.T)
        self._has_one_each = bool(np.all(np.diff(self._by_row.indptr) == 1))
        self._row_counts = np.diff(membership.indptr)
        self._family, self._builders = self._families(source)
        self._weights = source.weights

    def _families(self, source: Source) -> tuple[Array, list[Callable[[Array], Term]]]:
        family, builders = np.zeros(len(source), dtype=int), []
        for number, (statements, build) in enumerate(self.objective.families(source)):
            family[statements] = number
            builders.append(build)
        return family, builders

    def on(self, rows: Array) -> Iterator[Bagged]:
        statements, positions, people = self._members(rows)
        if not len(statements):
            return
        sizes = self._row_counts[statements]
        family, builders, weights = self._family[statements], self._builders, self._weights[statements]
        if np.count_nonzero(people) < sizes.sum():
            cut = np.count_nonzero(people, axis=1) < sizes
            if self.source.ties_rows:
                sample = self._sample(statements, cut, rows[positions], people, len(rows))
                people = people * (sample.sizes / people.sum(axis=1))[:, None]
                statements, weights = np.arange(len(sample)), sample.weights
                family, builders = self._families(sample)
            else:
                weights = weights * ~cut
        family = np.where(weights > 0, family, -1)
        for number in sorted(set(family.tolist()) - {-1}):
            own = (family == number).nonzero()[0]
            part = own, slice(sizes[own].max())
            yield Bagged(builders[number](statements[own]), positions[part], people[part], weights[own])

    def _members(self, rows: Array) -> tuple[Array, Array, Array]:
        """The statements that these rows are in, and by statement and slot, their positions and memberships."""
        position, entries = np.arange(len(rows)), rows
        if not self._has_one_each:
            starts = self._by_row.indptr[rows]
            counts = self._by_row.indptr[rows + 1] - starts
            position = position.repeat(counts)
            entries = np.arange(len(position)) + (starts + counts - counts.cumsum())[position]
        statement = self._by_row.indices[entries]
        if self.source.groups is None or not len(entries):
            return statement, position[:, None], self._by_row.data[entries, None]
        statement = statement[order := statement.argsort(kind="stable")]
        ends = np.concatenate([[0], (statement[1:] != statement[:-1]).nonzero()[0] + 1, [len(order)]])
        sizes = ends[1:] - ends[:-1]
        is_real = np.arange(sizes.max()) < sizes[:, None]
        positions, people = np.zeros(is_real.shape, dtype=int), np.zeros(is_real.shape)
        positions[is_real], people[is_real] = position[order], self._by_row.data[entries[order]]
        return statement[ends[:-1]], positions, people

    def _sample(self, statements: Array, cut: Array, rows: Array, people: Array, batch_size: int) -> Source:
        """Where a group is larger than the batch, its rows here stand for it."""
        whole, line = self.source.select(statements), np.nonzero(people)[0]
        if (avoidable := cut & (self._row_counts[statements] <= batch_size)).any():
            raise whole.refusal(
                first(avoidable), "this batch cuts the group. Draw batches with dimly.torch.GroupSampler."
            )
        assert whole.groups is not None
        inside = sparse.csr_array((people[people > 0], (line, rows[people > 0])), (len(whole), self.objective.n_rows))
        return whole.on_sample(Groups(inside, whole.groups.ids))
