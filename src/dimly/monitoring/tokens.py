"""Hashes the words of text columns and the values of categorical columns, which are both called tokens."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from dimly.arrays import Array
from dimly.monitoring.reading import MonitoredRows

# The prefix of the token for the first word of a text.
FIRST = "^"


class Tokens(NamedTuple):
    """One column's tokens, as parallel arrays of row positions and hashes.

    A text has one entry for each distinct word, and one more for its first word. A category has one for its value.
    """

    row: Array
    hash: Array

    @classmethod
    def by_column(cls, rows: MonitoredRows) -> dict[int, "Tokens"]:
        """Return the tokens of each column that has words or values, keyed by the column's position."""
        tokens_by_column = {}
        for column, names in rows.names.items():
            by_row = list(map(tokens_of, rows.words[column])) if column in rows.words else [[name] for name in names]
            row = np.repeat(np.arange(len(by_row)), list(map(len, by_row)))
            tokens_by_column[column] = cls(row, hashes_of(token for tokens in by_row for token in tokens))
        return tokens_by_column

    def indicators(self, hashes: Array, n_rows: int) -> Array:
        """Return a boolean matrix (rows, hashes) of which rows have each of the given tokens."""
        place = pd.Index(hashes).get_indexer(self.hash)
        has_token = np.zeros((n_rows, len(hashes)), dtype=bool)
        has_token[self.row[place >= 0], place[place >= 0]] = True
        return has_token

    def in_at_least(self, n_rows: float) -> Array:
        """Return the hashes of the tokens that occur in at least `n_rows` rows."""
        hashes, counts = np.unique(self.hash, return_counts=True)
        return np.asarray(hashes[counts >= n_rows])


def tokens_of(words: list[str]) -> set[str]:
    """Return a text's distinct words, plus its first word with the prefix `FIRST`.

    The first word often shows the kind of text, such as a question.
    """
    return {*words, *(FIRST + word for word in words[:1])}


def hashes_of(tokens: Iterable[str]) -> Array:
    """Return a 32-bit hash of each token."""
    return np.fromiter((zlib.crc32(token.encode(errors="replace")) for token in tokens), np.int64)
