"""Arrange groups into batches of similar size, padded to one width, for vectorised loss terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimly.arrays import Array, indices_by_key
from dimly.supervision.term import Members, Term

# The most array elements in one batch.
_BATCH_CELLS = 1 << 21
# The overhead of one more batch costs about as much as this many cells of padding.
_FREE_PADDING = 4096


class PaddedGroups:
    """The members of a batch of groups, in arrays of shape (n_groups, n_slots) that are padded to one width.

    `rows` are the members' positions within a block, and `weights` their memberships. `real` is false for padding.
    """

    def __init__(self, membership: Any, first_slots: Array | None = None, width: int | None = None) -> None:
        """Lay out a CSR membership matrix of groups by rows.

        `first_slots` and `width` leave empty slots for members that lie in other partitions.
        """
        counts = np.diff(membership.indptr)
        slots = (
            np.arange(width or counts.max()) - (np.zeros_like(counts) if first_slots is None else first_slots)[:, None]
        )
        self.real = (slots >= 0) & (slots < counts[:, None])
        self.rows = np.zeros(self.real.shape, dtype=np.intp)
        self.weights = np.zeros(self.real.shape)
        self.rows[self.real], self.weights[self.real] = membership.indices, membership.data
        self._member_rows = membership.indices.astype(np.intp)
        self._slots = None if self.real.all() else np.flatnonzero(self.real)
        # If rows 0 to n - 1 each fill exactly one slot, `add_to` can gather, which is far faster than a scatter-add.
        is_one_slot_per_row = bool(np.all(np.bincount(self._member_rows) == 1))
        self._slot_of_row = np.flatnonzero(self.real)[self._member_rows.argsort()] if is_one_slot_per_row else None

    def members(self, logp: Array) -> Members:
        """Gather the members' log-probabilities from `logp`, which has shape (n_classes, n_rows)."""
        return Members(np.take(logp, self.rows, axis=1), self.weights.astype(logp.dtype, copy=False))

    def add_to(self, by_row: Array, by_slot: Array) -> None:
        """Add values of shape (k, n_groups, n_slots) to the members' rows in `by_row`, of shape (k, n_rows)."""
        values = by_slot.reshape(len(by_slot), -1)
        if self._slot_of_row is not None:
            by_row[:, : len(self._slot_of_row)] += values.take(self._slot_of_row, axis=1)
            return
        values = values if self._slots is None else values.take(self._slots, axis=1)
        for row_values, member_values in zip(by_row, values, strict=True):
            np.add.at(row_values, self._member_rows, member_values)


@dataclass
class GroupBatch:
    """A loss term for a batch of groups, with the groups' members and weights.

    `source` is the name of their source, and `statements` are their indices in it.
    """

    term: Term
    bags: PaddedGroups
    weights: Array
    source: str
    statements: Array


def batch_by_size(statements: Array, block: Array, row_counts: Array, n_classes: int) -> Iterator[Array]:
    """Yield arrays of statements that lie in one block and have similar group sizes, so that padding is small.

    `block` and `row_counts` give each statement's block number and its number of rows.
    """
    for in_block in indices_by_key(block[statements]):
        remaining = statements[in_block]
        remaining = remaining[np.argsort(-row_counts[remaining], kind="stable")]
        while len(remaining):
            sizes = row_counts[remaining]
            padding = np.cumsum(sizes[0] - sizes) * n_classes
            n_cheap_to_pad = np.count_nonzero((padding <= _FREE_PADDING) | (sizes >= 0.75 * sizes[0]))
            count = max(1, min(n_cheap_to_pad, _BATCH_CELLS // (n_classes * max(n_classes, sizes[0]))))
            yield np.sort(remaining[:count])
            remaining = remaining[count:]
