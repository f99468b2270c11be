"""Free text as weighted counts of words.

It is scikit-learn's TF-IDF, with less weight on pairs. A pair is a number here and not a string, which is far faster.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dimly.archive import stored
from dimly.arrays import Array, Matrix
from dimly.features.columns import as_names
from dimly.features.words import WORD, Words

_MAX_TERMS, _MAX_DOCUMENTS, _CHUNK = 30_000, 200_000, 20_000
# A pair mostly repeats its words, and is rarer. At full weight the pairs would drown them.
PAIR_WEIGHT = 0.75


def documents(column: Any) -> list[str]:
    codes, names = as_names(column)
    return list(map(names.__getitem__, codes.tolist()))


def _terms_of(rows: Array, words: Array, n_words: int) -> tuple[Array, Array]:
    """The rows and the keys of the words, and of the pairs. A word is its number, or -1 where it is not known."""
    is_pair = (rows[1:] == rows[:-1]) & (words[1:] >= 0) & (words[:-1] >= 0)
    return np.append(rows, rows[1:][is_pair]), np.append(words, ((words[:-1] + 1) * n_words + words[1:])[is_pair])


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
        texts = documents(column)[:: 1 + len(column) // _MAX_DOCUMENTS]
        found = Words.of(texts)
        if not found.distinct:
            return cls(position, [], np.zeros(0), WORD)
        words = np.array(found.distinct, dtype=object)
        rows, keys = _terms_of(found.rows, found.numbers, n_words := len(words))
        term, keys = pd.factorize(keys)
        frequency = np.bincount(pd.unique(rows * len(keys) + term) % len(keys))
        # A pair of words that was seen once says nothing that its words do not.
        keys, frequency = (one[(frequency > 1) | (keys < n_words)] for one in (keys, frequency))
        terms = np.array(["", *(words + " ")], dtype=object)[keys // n_words] + words[keys % n_words]
        order = np.argsort(terms)
        kept = order[np.sort(np.argsort(-frequency[order], kind="stable")[:_MAX_TERMS])]
        idf = np.log((1 + len(texts)) / (1 + frequency[kept])) + 1
        return cls(position, terms[kept].tolist(), idf * np.where(keys[kept] < n_words, 1, PAIR_WEIGHT), WORD)

    @property
    def width(self) -> int:
        return len(self.terms)

    def feature_names(self, column: str) -> list[str]:
        return [f"“{term}”" for term in self.terms]

    @cached_property
    def _vocabulary(self) -> tuple[dict[str, int], Any]:
        """Each word's number, and the terms' keys."""
        parts = [term.rpartition(" ") for term in self.terms]
        number = {word: i for i, word in enumerate(dict.fromkeys(word for one in parts for word in one[::2]))}
        return number, pd.Index(
            [(number[first] + 1 if first else 0) * len(number) + number[last] for first, _, last in parts]
        )

    def transform(self, column: Any) -> Matrix:
        if not self.terms:
            return sparse.csr_array((len(column), 0))
        texts = documents(column)
        parts = [self._weights(texts[start : start + _CHUNK]) for start in range(0, len(texts) or 1, _CHUNK)]
        return parts[0] if len(parts) == 1 else sparse.vstack(parts, format="csr")

    def _weights(self, texts: list[str]) -> Matrix:
        (number, known), found = self._vocabulary, Words.of(texts, self.word)
        words = np.fromiter(map(number.get, found.distinct, repeat(-1)), np.int64)[found.numbers]
        rows, keys = _terms_of(found.rows, words, len(number))
        terms = known.get_indexer(keys)
        cells, counts = np.unique((rows * self.width + terms)[terms >= 0], return_counts=True)
        rows, terms = np.divmod(cells, self.width)
        weights = (1 + np.log(counts)) * self.idf[terms]
        weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
        ends = np.searchsorted(rows, np.arange(len(texts) + 1))
        return sparse.csr_array((weights, terms.astype(np.int32), ends.astype(np.int32)), (len(texts), self.width))
