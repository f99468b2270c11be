"""Batches that keep groups whole."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from dimly.arrays import split_by
from dimly.errors import DimlyError
from dimly.estimators.base import whole_number
from dimly.kinds.labels import as_supervision
from dimly.supervision.splitting import linked_rows


class GroupSampler(Sampler[list[int]]):
    """A `batch_sampler` that gives every row once an epoch, and never cuts a group that fits in a batch.

    Rows that overlapping groups tie together stay together, even where that makes a larger batch.
    Groups larger than `batch_size` are dealt out at random, and `WeakLoss` estimates their loss.
    """

    def __init__(self, y: Any, batch_size: int = 256, *, shuffle: bool = True, seed: int = 0) -> None:
        y, self.batch_size = as_supervision(y), whole_number("batch_size", batch_size, 1)
        if y.n_rows is None:
            raise DimlyError("A balance alone does not say how many rows there are. Add dimly.unlabelled(mask).")
        linked = linked_rows(y.sources, y.n_rows)
        whole = np.bincount(linked) <= self.batch_size
        for source in y.sources:
            if source.groups is not None:
                whole[linked[source.first_rows(y.n_rows)[source.groups.row_counts <= self.batch_size]]] = True
        self._units, self._whole = split_by(linked), whole
        self.shuffle, self._rng = shuffle, np.random.default_rng(seed)
        self._batches = self._deal()

    def _deal(self) -> list[list[int]]:
        batches: list[list[int]] = [[]]
        order = self._rng.permutation(len(self._units)) if self.shuffle else np.arange(len(self._units))
        for unit in order[self._whole[order]]:
            if batches[-1] and len(batches[-1]) + len(self._units[unit]) > self.batch_size:
                batches.append([])
            batches[-1] += self._units[unit].tolist()
        for unit in order[~self._whole[order]]:
            rows = self._rng.permutation(self._units[unit])
            batches += [part.tolist() for part in np.array_split(rows, -(-len(rows) // self.batch_size))]
        order = self._rng.permutation(len(batches)) if self.shuffle else np.arange(len(batches))
        return [batches[i] for i in order if batches[i]]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        batches, self._batches = self._batches, self._deal()
        return iter(batches)
