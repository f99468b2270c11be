"""Groups laid out for a term: in batches of like size, padded to one width."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimly.arrays import Array, split_by
from dimly.supervision.term import Members, Term

_BATCH_CELLS = 1 << 21
# A batch has a fixed cost, worth about this many padded cells.
_FREE_PADDING = 4096


class Bags:
    """A batch of groups of like size, padded to one width. `rows` are positions within a block."""

    def __init__(self, membership: Any, first_slots: Array | None = None, width: int | None = None) -> None:
        """`first_slots` and `width` leave room for members that lie elsewhere."""
        counts = np.diff(membership.indptr)
        slots = (
            np.arange(width or counts.max()) - (np.zeros_like(counts) if first_slots is None else first_slots)[:, None]
        )
        self.real = (slots >= 0) & (slots < counts[:, None])
        self.rows = np.zeros(self.real.shape, dtype=np.intp)
        self.weights = np.zeros(self.real.shape)
        self.rows[self.real], self.weights[self.real] = membership.indices, membership.data
        self._targets = membership.indices.astype(np.intp)
        self._slots = None if self.real.all() else np.flatnonzero(self.real)
        # Where the first rows are each in one group, their values can be fetched, which is far faster than adding.
        is_even = bool(np.all(np.bincount(self._targets) == 1))
        self._slot_of_row = np.flatnonzero(self.real)[self._targets.argsort()] if is_even else None

    def members(self, logp: Array) -> Members:
        return Members(np.take(logp, self.rows, axis=1), self.weights.astype(logp.dtype, copy=False))

    def add_to(self, by_row: Array, by_slot: Array) -> None:
        """Add each member's values to its row's."""
        values = by_slot.reshape(len(by_slot), -1)
        if self._slot_of_row is not None:
            by_row[:, : len(self._slot_of_row)] += values.take(self._slot_of_row, axis=1)
            return
        values = values if self._slots is None else values.take(self._slots, axis=1)
        for row_values, member_values in zip(by_row, values, strict=True):
            np.add.at(row_values, self._targets, member_values)


@dataclass
class GroupBatch:
    """A term with its groups, their weights, and the statements of the source that they are."""

    term: Term
    bags: Bags
    weights: Array
    source: str
    statements: Array


def batches(statements: Array, block: Array, row_counts: Array, n_classes: int) -> Iterator[Array]:
    """The statements in batches that lie in one block, and waste little on padding."""
    for together in split_by(block[statements]):
        chosen = statements[together]
        chosen = chosen[np.argsort(-row_counts[chosen], kind="stable")]
        while len(chosen):
            sizes = row_counts[chosen]
            padding = np.cumsum(sizes[0] - sizes) * n_classes
            cheap = np.count_nonzero((padding <= _FREE_PADDING) | (sizes >= 0.75 * sizes[0]))
            count = max(1, min(cheap, _BATCH_CELLS // (n_classes * max(n_classes, sizes[0]))))
            yield np.sort(chosen[:count])
            chosen = chosen[count:]
