"""Select a source's statements about one minibatch, at a cost that does not grow with the number of other rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dimly.arrays import Array, first_true
from dimly.objective.compiled import Objective
from dimly.supervision.groups import Groups
from dimly.supervision.source import Source
from dimly.supervision.term import Term


class MinibatchGroups(NamedTuple):
    """A loss term and its groups within one minibatch.

    `positions` are the members' positions in the batch, and `membership_weights` their memberships. Both have shape
    (n_groups, n_slots), and a padding slot has membership 0. `weights` has one weight for each group.
    """

    term: Term
    positions: Array
    membership_weights: Array
    weights: Array


class GroupedSource:
    """A source with group terms, indexed by row so that a minibatch's statements can be found quickly."""

    def __init__(self, source: Source, objective: Objective) -> None:
        self.source, self.objective = source, objective
        membership = source.membership(objective.n_rows)
        self._by_row = sparse.csr_array(membership.T)
        self._has_one_statement_per_row = bool(np.all(np.diff(self._by_row.indptr) == 1))
        self._row_counts = np.diff(membership.indptr)
        self._family, self._builders = self._families(source)
        self._weights = source.weights

    def _families(self, source: Source) -> tuple[Array, list[Callable[[Array], Term]]]:
        """Return each statement's family (its kind of loss term), and each family's function that builds the term."""
        family, builders = np.zeros(len(source), dtype=int), []
        for number, (statements, build) in enumerate(self.objective.term_families(source)):
            family[statements] = number
            builders.append(build)
        return family, builders

    def terms_for(self, rows: Array) -> Iterator[MinibatchGroups]:
        """Yield the loss terms, with their members, for the statements that involve the minibatch `rows`.

        A group that is larger than the batch is estimated from its rows in the batch. A smaller group that is only
        partly in the batch raises DimlyError, except that an incomplete pair is skipped.
        """
        statements, positions, membership_weights = self._members(rows)
        if not len(statements):
            return
        sizes = self._row_counts[statements]
        family, builders, weights = self._family[statements], self._builders, self._weights[statements]
        if np.count_nonzero(membership_weights) < sizes.sum():
            is_incomplete = np.count_nonzero(membership_weights, axis=1) < sizes
            if self.source.keeps_groups_whole:
                sample = self._restrict_to_batch(
                    statements, is_incomplete, rows[positions], membership_weights, len(rows)
                )
                membership_weights = membership_weights * (sample.sizes / membership_weights.sum(axis=1))[:, None]
                statements, weights = np.arange(len(sample)), sample.weights
                family, builders = self._families(sample)
            else:
                weights = weights * ~is_incomplete
        family = np.where(weights > 0, family, -1)
        for number in sorted(set(family.tolist()) - {-1}):
            in_family = (family == number).nonzero()[0]
            part = in_family, slice(sizes[in_family].max())
            yield MinibatchGroups(
                builders[number](statements[in_family]), positions[part], membership_weights[part], weights[in_family]
            )

    def _members(self, rows: Array) -> tuple[Array, Array, Array]:
        """Return the statements that involve `rows`, and their members' batch positions and memberships.

        The last two arrays have shape (n_statements, n_slots).
        """
        position, entries = np.arange(len(rows)), rows
        if not self._has_one_statement_per_row:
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
        positions, membership_weights = np.zeros(is_real.shape, dtype=int), np.zeros(is_real.shape)
        positions[is_real], membership_weights[is_real] = position[order], self._by_row.data[entries[order]]
        return statement[ends[:-1]], positions, membership_weights

    def _restrict_to_batch(
        self, statements: Array, is_incomplete: Array, rows: Array, membership_weights: Array, batch_size: int
    ) -> Source:
        """Return the statements with each group represented by its rows in the batch.

        Raises DimlyError if the batch splits a group that would have fitted in it.
        """
        selected, group_index = self.source.select(statements), np.nonzero(membership_weights)[0]
        if (avoidable := is_incomplete & (self._row_counts[statements] <= batch_size)).any():
            raise selected.statement_error(
                first_true(avoidable),
                "this batch has only part of the group. Draw batches with dimly.torch.GroupSampler.",
            )
        assert selected.groups is not None
        membership = sparse.csr_array(
            (membership_weights[membership_weights > 0], (group_index, rows[membership_weights > 0])),
            (len(selected), self.objective.n_rows),
        )
        return selected.subsampled(Groups(membership, selected.groups.ids))
