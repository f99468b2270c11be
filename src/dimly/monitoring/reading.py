"""Reads rows into the plain form in which they are compared with a model's training rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array
from dimly.features.columns import SparseNumbers
from dimly.features.encoder import Encoder
from dimly.features.text import Text, cells_as_text
from dimly.features.vectors import is_missing_cell
from dimly.features.words import Words

# Only the start of a text is read, which is enough to show its language and its subject.
_MAX_CHARACTERS = 300
FILLED, EMPTY = "filled", ""


@dataclass(frozen=True)
class MonitoredRows:
    """Rows as dense features, words, categories and missing values, for monitoring.

    Attributes
    ----------
    dense : The dense features, with the shape (rows, features).
    words : For each text column's position, each row's list of words.
    names : For each categorical column's position, each row's value. For a text, image or vector column, the value is
        `FILLED` or `EMPTY`.
    is_blank : Whether all of a row's cells are empty.
    gaps : A mask of the missing values, with a column for each of `number_and_date_columns`.
    """

    dense: Array
    words: dict[int, Array]
    names: dict[int, Array]
    is_blank: Array
    gaps: Array

    @classmethod
    def of(cls, encoder: Encoder, table: Any) -> "MonitoredRows":
        """Read the rows of a table, using the column kinds of a fitted encoder."""
        words, names, kinds = dict[int, Array](), dict[int, Array](), encoder.kinds
        frame = table if isinstance(table, pd.DataFrame) or not encoder.others else pd.DataFrame(table)
        word_of = {reader.position: reader.word for reader in encoder.others if isinstance(reader, Text)}
        for j, kind in enumerate(kinds):
            if kind == "category":
                names[j] = np.array(cells_as_text(frame.iloc[:, j]), dtype=object)
            elif kind == "text":
                words[j] = Words.of(
                    (text[:_MAX_CHARACTERS] for text in cells_as_text(frame.iloc[:, j])), word_of[j]
                ).by_text()
                names[j] = np.where(list(map(bool, words[j])), FILLED, EMPTY)
            elif kind in ("image", "vector"):
                names[j] = np.where(list(map(is_missing_cell, frame.iloc[:, j])), EMPTY, FILLED)
        if isinstance(encoder.numbers, SparseNumbers) and encoder.numbers.width:
            # Treat a sparse row's non-zero columns as its words, and its largest absolute value as its only number.
            matrix = sparse.csr_array(table)
            filled = (
                indices[:_MAX_CHARACTERS].astype(str).tolist()
                for indices in np.split(matrix.indices, matrix.indptr[1:-1])
            )
            words[0], names[0] = np.fromiter(filled, object), np.where(np.diff(matrix.indptr), FILLED, EMPTY)
            dense = abs(encoder.transform(table)).max(axis=1).toarray().reshape(-1, 1)
        else:
            dense = encoder.transform_dense(table)
        if sparse.issparse(table):
            return cls(dense, words, names, abs(table).sum(axis=1) == 0, np.zeros((len(dense), 0), dtype=bool))
        gaps = (
            np.asarray(pd.isna(table))[:, measured]
            if (measured := number_and_date_columns(encoder))
            else np.zeros((len(dense), 0), dtype=bool)
        )
        return cls(
            dense,
            words,
            names,
            np.all([gaps.all(axis=1), *(values == EMPTY for values in names.values())], axis=0),
            gaps,
        )

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Array | slice) -> "MonitoredRows":
        words, names = ({j: values[rows] for j, values in by_column.items()} for by_column in (self.words, self.names))
        return MonitoredRows(self.dense[rows], words, names, self.is_blank[rows], self.gaps[rows])

    @classmethod
    def concatenate(cls, parts: Sequence["MonitoredRows"]) -> "MonitoredRows":
        """Concatenate the rows of several readings."""
        return cls(
            np.concatenate([part.dense for part in parts]),
            {j: np.concatenate([part.words[j] for part in parts]) for j in parts[0].words},
            {j: np.concatenate([part.names[j] for part in parts]) for j in parts[0].names},
            np.concatenate([part.is_blank for part in parts]),
            np.concatenate([part.gaps for part in parts]),
        )


def number_and_date_columns(encoder: Encoder) -> list[int]:
    """Return the positions of the numeric columns, followed by those of the date columns."""
    kinds = [] if isinstance(encoder.numbers, SparseNumbers) else encoder.kinds
    return [j for wanted in ("number", "date") for j, kind in enumerate(kinds) if kind == wanted]
