"""Encode the similarity of two texts in a row, such as a question and a candidate duplicate.

A linear model of the two texts' words cannot express that.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.features.text import Text, cells_as_text
from dimly.features.vectors import TextVector
from dimly.features.words import Words

# Cosines are multiplied by this, the distance between two unrelated pairs of texts. Standardising them instead would
# let the accidental overlap of, say, a subject and a body outweigh their words.
_SCALE = 2.0


@stored("similarity")
@dataclass(frozen=True)
class Similarity:
    """An encoder of the cosine similarity between the text columns at `position` and `other_position`.

    Attributes
    ----------
    words, idf : The known words, and their inverse document frequencies. An unseen word gets the highest.
    word : The regular expression of a word.
    vectors : The text embedder, if any. The cosine of the embeddings is then a second encoded column.
    """

    position: int
    other_position: int
    words: list[str]
    idf: Array
    word: str
    vectors: TextVector | None

    @classmethod
    def of(cls, first: Text, second: Text, vectors: TextVector | None) -> "Similarity":
        """Build the encoder from the words of two fitted text columns. A word in both gets its lower IDF."""
        idf = pd.Series(np.append(first.idf, second.idf), index=pd.Index(first.terms + second.terms, dtype=object))
        idf = idf[[" " not in term for term in idf.index]].groupby(level=0).min()
        return cls(first.position, second.position, idf.index.tolist(), idf.to_numpy(), first.word, vectors)

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return 1 if self.vectors is None else 2

    def feature_names(self, column: str, other_column: str) -> list[str]:
        """Return a name for each encoded column."""
        return [f"similarity of {column} and {other_column} in {way}" for way in ("words", "meaning")[: self.width]]

    def transform(self, column: Any, other_column: Any) -> Matrix:
        """Return each row's scaled cosines. They are 0 where a text is empty."""
        weights = self._tf_idf(cells_as_text(column) + cells_as_text(other_column))
        cosines = [(weights[: len(column)] * weights[len(column) :]).sum(axis=1)]
        if self.vectors is not None:
            cosines.append(np.sum(self.vectors.transform(column) * self.vectors.transform(other_column), axis=1))
        return _SCALE * np.column_stack(cosines)

    @cached_property
    def _idf_of(self) -> dict[str, float]:
        """Each training word's inverse document frequency."""
        return dict(zip(self.words, self.idf.tolist(), strict=True))

    def _tf_idf(self, texts: list[str]) -> Matrix:
        """Return the texts' unit-length TF-IDF vectors, with the inverse document frequencies from training.

        The vocabulary is that of these texts. A word that training never saw gets the highest weight, since sharing
        such a word is the most informative.
        """
        tokens, max_idf = Words.of(texts, self.word), self.idf.max(initial=1)
        shape = len(texts), max(len(tokens.distinct), 1)
        weights = sparse.coo_array((np.ones(len(tokens.numbers)), (tokens.rows, tokens.numbers)), shape).tocsr()
        idf = np.array([self._idf_of.get(word, max_idf) for word in tokens.distinct])
        weights.data = (1 + np.log(weights.data)) * idf[weights.indices]
        return sparse.csr_array(normalize(weights))
