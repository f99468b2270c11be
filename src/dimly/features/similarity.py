"""How alike a row's two texts are, such as a question and a candidate duplicate. No sum of their words can tell."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.features.text import Text, documents
from dimly.features.vectors import TextVector
from dimly.features.words import Words

# A cosine is stretched to the distance between two unrelated pairs of texts. It is not standardised, which would let
# the chance overlap of a subject and a body outweigh their words.
_SCALE = 2.0


@stored("similarity")
@dataclass(frozen=True)
class Similarity:
    """The cosine between the texts at `position` and at `other_position`: of their words, and of any `vectors`.

    Attributes
    ----------
    words, idf : The known words, and their inverse document frequencies. A new word counts as the rarest.
    word : The pattern of a word.
    """

    position: int
    other_position: int
    words: list[str]
    idf: Array
    word: str
    vectors: TextVector | None

    @classmethod
    def of(cls, first: Text, second: Text, vectors: TextVector | None) -> "Similarity":
        """Join the vocabularies of two columns. A word has the lower of its two weights."""
        idf = pd.Series(np.append(first.idf, second.idf), index=pd.Index(first.terms + second.terms, dtype=object))
        idf = idf[[" " not in term for term in idf.index]].groupby(level=0).min()
        return cls(first.position, second.position, idf.index.tolist(), idf.to_numpy(), first.word, vectors)

    @property
    def width(self) -> int:
        return 1 if self.vectors is None else 2

    def feature_names(self, column: str, other_column: str) -> list[str]:
        return [f"likeness of {column} and {other_column} in {way}" for way in ("words", "meaning")[: self.width]]

    def transform(self, column: Any, other_column: Any) -> Matrix:
        """Return each row's scaled cosines. They are 0 where a text is empty."""
        weights = self._tf_idf(documents(column) + documents(other_column))
        cosines = [(weights[: len(column)] * weights[len(column) :]).sum(axis=1)]
        if self.vectors is not None:
            cosines.append(np.sum(self.vectors.transform(column) * self.vectors.transform(other_column), axis=1))
        return _SCALE * np.column_stack(cosines)

    @cached_property
    def _idf_of(self) -> dict[str, float]:
        return dict(zip(self.words, self.idf.tolist(), strict=True))

    def _tf_idf(self, texts: list[str]) -> Matrix:
        """Return rows of unit length over these texts' own words, since a shared new word says the most."""
        found, rarest = Words.of(texts, self.word), self.idf.max(initial=1)
        shape = len(texts), max(len(found.distinct), 1)
        weights = sparse.coo_array((np.ones(len(found.numbers)), (found.rows, found.numbers)), shape).tocsr()
        idf = np.array([self._idf_of.get(word, rarest) for word in found.distinct])
        weights.data = (1 + np.log(weights.data)) * idf[weights.indices]
        return sparse.csr_array(normalize(weights))
