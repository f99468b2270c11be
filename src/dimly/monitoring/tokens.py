"""`Tokens`: the words of a column of texts, or the values of a column of categories, as hashes."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.monitoring.reading import Reading

FIRST = "^"


class Tokens(NamedTuple):
    """The distinct words of each row, or its one value: the row, and a hash."""

    row: Array
    hash: Array

    @classmethod
    def by_column(cls, rows: Reading) -> dict[int, "Tokens"]:
        """Return the tokens of each column that has words or values, by its position."""
        found = {}
        for column, names in rows.names.items():
            by_row = list(map(tokens_of, rows.words[column])) if column in rows.words else [[name] for name in names]
            row = np.repeat(np.arange(len(by_row)), list(map(len, by_row)))
            found[column] = cls(row, hashes_of(token for tokens in by_row for token in tokens))
        return found

    def indicators(self, hashes: Array, n_rows: int) -> Array:
        """Return whether each row has each of these tokens."""
        place = pd.Index(hashes).get_indexer(self.hash)
        has_token = np.zeros((n_rows, len(hashes)), dtype=bool)
        has_token[self.row[place >= 0], place[place >= 0]] = True
        return has_token

    def in_at_least(self, n_rows: float) -> Array:
        """Return the hashes of the tokens that so many rows have."""
        hashes, counts = np.unique(self.hash, return_counts=True)
        return np.asarray(hashes[counts >= n_rows])


def tokens_of(words: list[str]) -> set[str]:
    """Return a text's distinct words, and its first word marked as such: it shows the kind, such as a question."""
    return {*words, *(FIRST + word for word in words[:1])}


def hashes_of(tokens: Iterable[str]) -> Array:
    """Return a 32-bit hash of each token."""
    return np.fromiter((zlib.crc32(token.encode(errors="replace")) for token in tokens), np.int64)
