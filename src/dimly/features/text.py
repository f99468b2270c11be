"""Free text as weighted counts of words."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.features.columns import WORD, as_names

_MAX_TERMS, _MAX_DOCUMENTS = 30_000, 200_000


def _tfidf(word: str, vocabulary: list[str] | None = None) -> Any:
    return TfidfVectorizer(ngram_range=(1, 2), token_pattern=word, sublinear_tf=True, vocabulary=vocabulary)


def documents(column: Any) -> list[str]:
    codes, names = as_names(column)
    return [names[code] for code in codes]


@stored("text")
@dataclass(frozen=True)
class Text:
    """TF-IDF of words and pairs of words, with rows of unit length."""

    position: int
    terms: list[str]
    idf: Array
    # What a word is. Older models keep their own.
    word: str = r"\w+"

    @classmethod
    def fit(cls, position: int, column: Any) -> "Text":
        tfidf, texts = _tfidf(WORD), documents(column)[:: 1 + len(column) // _MAX_DOCUMENTS]
        if not any(map(tfidf.build_analyzer(), texts)):
            return cls(position, [], np.zeros(0))
        frequency = np.bincount(tfidf.fit_transform(texts).indices)
        terms = tfidf.get_feature_names_out()
        # A pair of words that was seen once says nothing that its words do not.
        worth = np.flatnonzero((frequency > 1) | np.array([" " not in term for term in terms]))
        kept = np.sort(worth[np.argsort(-frequency[worth], kind="stable")[:_MAX_TERMS]])
        return cls(position, terms[kept].tolist(), tfidf.idf_[kept], WORD)

    @property
    def width(self) -> int:
        return len(self.terms)

    def feature_names(self, column: str) -> list[str]:
        return [f"“{term}”" for term in self.terms]

    def transform(self, column: Any) -> Matrix:
        if not self.terms:
            return sparse.csr_array((len(column), 0))
        return sparse.csr_array(self._vectoriser.transform(documents(column)))

    @cached_property
    def _vectoriser(self) -> Any:
        tfidf = _tfidf(self.word, self.terms)
        tfidf.idf_ = self.idf
        return tfidf
