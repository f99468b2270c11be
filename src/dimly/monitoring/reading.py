"""`Reading`: rows in the plain terms in which they are compared with those that a model knows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.arrays import Array
from dimly.features.columns import SparseNumbers
from dimly.features.encoder import Encoder
from dimly.features.text import Text, documents
from dimly.features.vectors import is_gap
from dimly.features.words import Words

# The start of a text shows its language and its subject.
_CHARACTERS = 300
FILLED, EMPTY = "filled", ""


@dataclass(frozen=True)
class Reading:
    """`names` has each category's value; and for a text, an image or a vector, whether there is one.

    `gaps` are those of each column of numbers or dates.
    """

    dense: Array
    words: dict[int, Array]
    names: dict[int, Array]
    is_blank: Array
    gaps: Array

    @classmethod
    def of(cls, encoder: Encoder, table: Any) -> "Reading":
        words, names, kinds = dict[int, Array](), dict[int, Array](), encoder.kinds
        frame = table if isinstance(table, pd.DataFrame) or not encoder.others else pd.DataFrame(table)
        word_of = {reader.position: reader.word for reader in encoder.others if isinstance(reader, Text)}
        for j, kind in enumerate(kinds):
            if kind == "category":
                names[j] = np.array(documents(frame.iloc[:, j]), dtype=object)
            elif kind == "text":
                words[j] = Words.of((text[:_CHARACTERS] for text in documents(frame.iloc[:, j])), word_of[j]).by_text()
                names[j] = np.where(list(map(bool, words[j])), FILLED, EMPTY)
            elif kind in ("image", "vector"):
                names[j] = np.where(list(map(is_gap, frame.iloc[:, j])), EMPTY, FILLED)
        if isinstance(encoder.numbers, SparseNumbers) and encoder.numbers.width:
            # A sparse row's filled columns are its words, and its largest number stands for all.
            matrix = sparse.csr_array(table)
            filled = (own[:_CHARACTERS].astype(str).tolist() for own in np.split(matrix.indices, matrix.indptr[1:-1]))
            words[0], names[0] = np.fromiter(filled, object), np.where(np.diff(matrix.indptr), FILLED, EMPTY)
            dense = abs(encoder.transform(table)).max(axis=1).toarray().reshape(-1, 1)
        else:
            dense = encoder.dense_part(table)
        if sparse.issparse(table):
            return cls(dense, words, names, abs(table).sum(axis=1) == 0, np.zeros((len(dense), 0), dtype=bool))
        gaps = (
            np.asarray(pd.isna(table))[:, measured]
            if (measured := measured_columns(encoder))
            else np.zeros((len(dense), 0), dtype=bool)
        )
        return cls(
            dense, words, names, np.all([gaps.all(axis=1), *(own == EMPTY for own in names.values())], axis=0), gaps
        )

    def __len__(self) -> int:
        return len(self.dense)

    def __getitem__(self, rows: Array | slice) -> "Reading":
        words, names = ({j: values[rows] for j, values in one.items()} for one in (self.words, self.names))
        return Reading(self.dense[rows], words, names, self.is_blank[rows], self.gaps[rows])

    @classmethod
    def joined(cls, parts: Sequence["Reading"]) -> "Reading":
        return cls(
            np.concatenate([one.dense for one in parts]),
            {j: np.concatenate([one.words[j] for one in parts]) for j in parts[0].words},
            {j: np.concatenate([one.names[j] for one in parts]) for j in parts[0].names},
            np.concatenate([one.is_blank for one in parts]),
            np.concatenate([one.gaps for one in parts]),
        )


def measured_columns(encoder: Encoder) -> list[int]:
    """The positions of the numbers, and then of the dates."""
    kinds = [] if isinstance(encoder.numbers, SparseNumbers) else encoder.kinds
    return [j for wanted in ("number", "date") for j, kind in enumerate(kinds) if kind == wanted]
