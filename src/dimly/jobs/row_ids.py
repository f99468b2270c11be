"""How a file of answers names a row: by its ids, or else by its position and a key to its content."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable
from functools import cached_property, reduce
from typing import Any

import numpy as np

from dimly.arrays import Array
from dimly.diagnosis.asking import random_order
from dimly.jobs.dataset import Dataset

_OWN_COLUMNS = ("suggestion", "why", "answer", "key")


def as_typed(text: str) -> str:
    """The same for all that a person or a spreadsheet might make of a cell: `007` and `7`, `true` and `TRUE`."""
    text = unicodedata.normalize("NFC", text.strip().removeprefix("'")).casefold()
    try:
        return f"{float(text):.5e}" if len(text) > 10 else repr(float(text))
    except ValueError:
        return text


def key_of(cells: Iterable[Any]) -> str:
    """It starts with a letter, so that a spreadsheet leaves it alone. It is part of the answers' format."""
    return "k" + hashlib.blake2b(json.dumps(list(cells)).encode(), digest_size=6).hexdigest()


class RowIds:
    """`columns` are the id columns' names in a sheet."""

    def __init__(self, dataset: Dataset) -> None:
        self.table, self.has_ids = dataset.table, bool(dataset.ids)
        self.columns = [f"{name}_id" if name.lower() in _OWN_COLUMNS else name for name in dataset.ids] or ["row"]
        self._cells = [self.table.keys([name]) for name in dataset.ids] or [np.arange(len(self.table))]

    def cells(self, row: int) -> tuple[str, ...]:
        return tuple(str(column[row]) for column in self._cells)

    def key(self, row: int) -> str:
        return key_of(self.cells(row)) if self.has_ids else self.content_keys(np.array([row]))[0]

    def content_keys(self, rows: Array) -> list[str]:
        part = self.table.take(rows)
        cells = [part.text(name) for name in sorted(part.names)] or [np.full(len(rows), self._file_key)]
        return [key_of(line) for line in zip(rows.tolist(), *cells, strict=True)]

    @cached_property
    def _file_key(self) -> str:
        """A bare matrix of votes has no other content."""
        return hashlib.sha256(self.table.path.read_bytes()).hexdigest()

    @cached_property
    def order(self) -> Array:
        return random_order(reduce(lambda one, other: one + "\n" + other, self._cells))

    @cached_property
    def row_by_cells(self) -> dict[tuple[str, ...], int]:
        return {cells: row for row, cells in enumerate(zip(*self._cells, strict=True))}

    @cached_property
    def row_by_key(self) -> dict[str, int]:
        return {key_of(cells): row for cells, row in self.row_by_cells.items()}
