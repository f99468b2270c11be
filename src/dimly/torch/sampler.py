"""Draw minibatches that keep the rows of a group together."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch.utils.data import Sampler

from dimly.arrays import Array, indices_by_key
from dimly.errors import DimlyError
from dimly.estimators.base import whole_number
from dimly.kinds.labels import as_supervision
from dimly.supervision.source import Source
from dimly.supervision.splitting import linked_rows


class GroupSampler(Sampler[list[int]]):
    """A `batch_sampler` that yields every row once an epoch, and never splits a group that fits in a batch.

    Rows that overlapping groups tie together stay together, even where that makes a larger batch. Groups larger
    than a batch are split at random, and `WeakLoss` estimates their loss. Every epoch has the same number of
    batches.

    Parameters
    ----------
    y : The `Supervision` of all the rows.
    batch_size : The number of rows in a batch.
    shuffle, seed : Whether each epoch has a new order, and its seed.
    rank, world_size : This process's number, and how many share the batches. By default, from `torch.distributed`.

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
            raise DimlyError(
                "A balance or descriptions alone do not say how many rows there are. Add dimly.unlabelled(mask)."
            )
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.world_size = (
            (torch.distributed.get_world_size() if is_distributed else 1)
            if world_size is None
            else whole_number("world_size", world_size, 1)
        )
        self.rank = (
            (torch.distributed.get_rank() % self.world_size if is_distributed else 0)
            if rank is None
            else whole_number("rank", rank, 0)
        )
        if self.rank >= self.world_size:
            raise DimlyError(f"rank={rank}, but there are {self.world_size} ranks. Count them from 0.")
        # A unit is a set of rows that groups or pairs link together. `linked` gives each row's unit.
        linked = _merge_paired_units(linked_rows(y.sources, y.n_rows), y.sources, self.batch_size)
        stays_whole = np.bincount(linked) <= self.batch_size
        for source in y.sources:
            if source.groups is not None:
                stays_whole[linked[source.first_rows(y.n_rows)[source.groups.row_counts <= self.batch_size]]] = True
        self._units, self._stays_whole = indices_by_key(linked), stays_whole
        self.shuffle, self._rng = shuffle, np.random.default_rng(seed)
        self._sizes, units = np.bincount(linked), np.flatnonzero(stays_whole)
        self._order = self._shuffled(units)
        self._ends = self._pack(self._order)
        self._n_batches = len(self._ends) + int(np.ceil(self._sizes[~stays_whole] / self.batch_size).sum())

    def _shuffled(self, values: Array) -> Array:
        """Return the values in random order, or unchanged if `shuffle` is false."""
        return self._rng.permutation(values) if self.shuffle else values

    def _pack(self, order: Array) -> list[int]:
        """Pack the units greedily into batches in the given order, and return where each batch ends in `order`."""
        totals, ends = np.append(0, np.cumsum(self._sizes[order])), [0]
        while ends[-1] < len(order):
            ends.append(
                max(int(np.searchsorted(totals, totals[ends[-1]] + self.batch_size, side="right")) - 1, ends[-1] + 1)
            )
        return ends[1:]

    def _epoch_batches(self) -> list[Array]:
        """Return one epoch's batches of row indices.

        The number of batches must not change, so a reshuffle that packs into a different number is rejected. Units of
        equal size always swap places at random. Units that are not kept whole are then split into random batches.
        """
        order = self._shuffled(self._order)
        if len(ends := self._pack(order)) == len(self._ends):
            self._order, self._ends = order, ends
        for places in indices_by_key(self._sizes[self._order]):
            self._order[places] = self._shuffled(self._order[places])
        batches = [
            np.concatenate([self._units[unit] for unit in part]) for part in np.split(self._order, self._ends)[:-1]
        ]
        for rows in (self._rng.permutation(self._units[unit]) for unit in np.flatnonzero(~self._stays_whole)):
            batches += np.array_split(rows, -(-len(rows) // self.batch_size))
        return batches

    def __len__(self) -> int:
        return -(-self._n_batches // self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._epoch_batches()
        # Ranks must take equally many steps, so a few batches may be given twice.
        order = np.resize(self._shuffled(np.arange(len(batches))), len(self) * self.world_size)
        return (batches[i].tolist() for i in order[self.rank :: self.world_size])


def _merge_paired_units(linked: Array, sources: Iterable[Source], batch_size: int) -> Array:
    """Merge the units that pairs connect, as long as they fit in a batch, and return each row's new unit.

    `linked` gives each row's unit. A pair whose units are not merged may be split between batches.
    """
    sizes, joined = np.bincount(linked), DisjointSet()
    for source in (candidate for candidate in sources if not candidate.keeps_groups_whole):
        for ends in linked[source.membership(len(linked)).indices].reshape(-1, 2).tolist():
            for end in ends:
                joined.add(end)
            first_root, second_root = joined[ends[0]], joined[ends[1]]
            if first_root != second_root and (total := sizes[first_root] + sizes[second_root]) <= batch_size:
                joined.merge(first_root, second_root)
                sizes[joined[first_root]] = total
    leader = np.arange(len(sizes))
    leader[list(joined)] = [joined[unit] for unit in joined]
    return np.unique(leader[linked], return_inverse=True)[1]
