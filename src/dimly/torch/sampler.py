"""Batches that keep groups whole."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch.utils.data import Sampler

from dimly.arrays import Array, split_by
from dimly.errors import DimlyError
from dimly.estimators.base import whole_number
from dimly.kinds.labels import as_supervision
from dimly.supervision.source import Source
from dimly.supervision.splitting import linked_rows


class GroupSampler(Sampler[list[int]]):
    """A `batch_sampler` that gives every row once an epoch, and never cuts a group that fits in a batch.

    Rows that overlapping groups tie together stay together, even where that makes a larger batch. Groups larger
    than a batch are dealt out at random, and `WeakLoss` estimates their loss. Every epoch has the same number of
    batches.

    Parameters
    ----------
    y : The `Supervision` of all the rows.
    batch_size : The rows in a batch.
    shuffle, seed : Whether each epoch has a new order, and its seed.
    rank, world_size : This process's share of the batches. By default they are those of `torch.distributed`.

    Examples
    --------
    >>> import dimly
    >>> list(dimly.torch.GroupSampler(dimly.presence([1, 2, 1, 2], {1: True, 2: False}), 2, shuffle=False))
    [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        y: Any,
        batch_size: int = 256,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        y, self.batch_size = as_supervision(y), whole_number("batch_size", batch_size, 1)
        if y.n_rows is None:
            raise DimlyError("A balance alone does not say how many rows there are. Add dimly.unlabelled(mask).")
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.world_size = (
            (torch.distributed.get_world_size() if is_shared else 1)
            if world_size is None
            else whole_number("world_size", world_size, 1)
        )
        self.rank = (
            (torch.distributed.get_rank() % self.world_size if is_shared else 0)
            if rank is None
            else whole_number("rank", rank, 0)
        )
        if self.rank >= self.world_size:
            raise DimlyError(f"rank={rank}, but there are {self.world_size} ranks. Count them from 0.")
        linked = _with_pairs(linked_rows(y.sources, y.n_rows), y.sources, self.batch_size)
        whole = np.bincount(linked) <= self.batch_size
        for source in y.sources:
            if source.groups is not None:
                whole[linked[source.first_rows(y.n_rows)[source.groups.row_counts <= self.batch_size]]] = True
        self._units, self._whole = split_by(linked), whole
        self.shuffle, self._rng = shuffle, np.random.default_rng(seed)
        self._sizes, units = np.bincount(linked), np.flatnonzero(whole)
        self._order = self._shuffled(units)
        self._ends = self._packed(self._order)
        self._n_batches = len(self._ends) + int(np.ceil(self._sizes[~whole] / self.batch_size).sum())

    def _shuffled(self, values: Array) -> Array:
        return self._rng.permutation(values) if self.shuffle else values

    def _packed(self, order: Array) -> list[int]:
        """Where each batch ends in this order of units."""
        totals, ends = np.append(0, np.cumsum(self._sizes[order])), [0]
        while ends[-1] < len(order):
            ends.append(
                max(int(np.searchsorted(totals, totals[ends[-1]] + self.batch_size, side="right")) - 1, ends[-1] + 1)
            )
        return ends[1:]

    def _deal(self) -> list[Array]:
        """A new packing that needs another number of batches is passed over, and units of one size trade places."""
        order = self._shuffled(self._order)
        if len(ends := self._packed(order)) == len(self._ends):
            self._order, self._ends = order, ends
        for places in split_by(self._sizes[self._order]):
            self._order[places] = self._shuffled(self._order[places])
        batches = [
            np.concatenate([self._units[unit] for unit in part]) for part in np.split(self._order, self._ends)[:-1]
        ]
        for rows in (self._rng.permutation(self._units[unit]) for unit in np.flatnonzero(~self._whole)):
            batches += np.array_split(rows, -(-len(rows) // self.batch_size))
        return batches

    def __len__(self) -> int:
        return -(-self._n_batches // self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._deal()
        # Ranks must take equally many steps, so a few batches may be given twice.
        order = np.resize(self._shuffled(np.arange(len(batches))), len(self) * self.world_size)
        return (batches[i].tolist() for i in order[self.rank :: self.world_size])


def _with_pairs(linked: Array, sources: Iterable[Source], batch_size: int) -> Array:
    """Units that pairs join become one, for as long as they fit in a batch. The other pairs are cut."""
    sizes, joined = np.bincount(linked), DisjointSet()
    for source in (one for one in sources if not one.ties_rows):
        for ends in linked[source.membership(len(linked)).indices].reshape(-1, 2).tolist():
            for end in ends:
                joined.add(end)
            one, other = joined[ends[0]], joined[ends[1]]
            if one != other and (total := sizes[one] + sizes[other]) <= batch_size:
                joined.merge(one, other)
                sizes[joined[one]] = total
    leader = np.arange(len(sizes))
    leader[list(joined)] = [joined[unit] for unit in joined]
    return np.unique(leader[linked], return_inverse=True)[1]
