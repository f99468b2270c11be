"""Encode free text as the TF-IDF of its words and bigrams.

The result is scikit-learn's TF-IDF, with less weight on bigrams. Each bigram is an integer and not a string, which is
far faster.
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
from dimly.features.columns import factorise_as_text
from dimly.features.words import WORD, Words

# The largest vocabulary, the most texts that it is learnt from, and how many texts are encoded at a time.
_MAX_TERMS, _MAX_DOCUMENTS, _CHUNK = 30_000, 200_000, 20_000
# The weight of a bigram relative to a word. Bigrams add little but have higher IDFs, so at 1 they would dominate.
PAIR_WEIGHT = 0.75


def cells_as_text(column: Any) -> list[str]:
    """Return a column's cells as a list of strings, with "" for a missing value."""
    codes, names = factorise_as_text(column)
    return list(map(names.__getitem__, codes.tolist()))


def _term_keys(rows: Array, words: Array, n_words: int) -> tuple[Array, Array]:
    """Return the row and the integer key of every word, and then of every bigram.

    `words` has each word's number, or -1 if it is unknown, and `rows` has the text that it is in. A word's key is its
    number, and a bigram's is `(first + 1) * n_words + second`.
    """
    is_pair = (rows[1:] == rows[:-1]) & (words[1:] >= 0) & (words[:-1] >= 0)
    return np.append(rows, rows[1:][is_pair]), np.append(words, ((words[:-1] + 1) * n_words + words[1:])[is_pair])


@stored("text")
@dataclass(frozen=True)
class Text:
    """A TF-IDF encoder of the words and bigrams in the text column at `position`. Encoded rows have unit length."""

    position: int
    terms: list[str]
    idf: Array
    # The regular expression of a word. The default is for saved models that stored none.
    word: str = r"\w+"

    @classmethod
    def fit(cls, position: int, column: Any) -> "Text":
        """Learn the commonest words and bigrams of a column, and their inverse document frequencies."""
        texts = cells_as_text(column)[:: 1 + len(column) // _MAX_DOCUMENTS]
        tokens = Words.of(texts)
        if not tokens.distinct:
            return cls(position, [], np.zeros(0), WORD)
        words = np.array(tokens.distinct, dtype=object)
        rows, keys = _term_keys(tokens.rows, tokens.numbers, n_words := len(words))
        term, keys = pd.factorize(keys)
        frequency = np.bincount(pd.unique(rows * len(keys) + term) % len(keys))
        # Drop the bigrams that occur in only one text, since they add nothing to their words.
        keys, frequency = (values[(frequency > 1) | (keys < n_words)] for values in (keys, frequency))
        terms = np.array(["", *(words + " ")], dtype=object)[keys // n_words] + words[keys % n_words]
        order = np.argsort(terms)
        kept = order[np.sort(np.argsort(-frequency[order], kind="stable")[:_MAX_TERMS])]
        idf = np.log((1 + len(texts)) / (1 + frequency[kept])) + 1
        return cls(position, terms[kept].tolist(), idf * np.where(keys[kept] < n_words, 1, PAIR_WEIGHT), WORD)

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        return len(self.terms)

    def feature_names(self, column: str) -> list[str]:
        """Return each term in quotation marks, as the name of its encoded column."""
        return [f"“{term}”" for term in self.terms]

    @cached_property
    def _vocabulary(self) -> tuple[dict[str, int], Any]:
        """The number of each word, and an index of the terms' integer keys, as in `_term_keys`."""
        parts = [term.rpartition(" ") for term in self.terms]
        number = {word: i for i, word in enumerate(dict.fromkeys(word for part in parts for word in part[::2]))}
        return number, pd.Index(
            [(number[first] + 1 if first else 0) * len(number) + number[last] for first, _, last in parts]
        )

    def transform(self, column: Any) -> Matrix:
        """Return a column's TF-IDF vectors, as a CSR matrix."""
        if not self.terms:
            return sparse.csr_array((len(column), 0))
        texts = cells_as_text(column)
        parts = [self._tf_idf(texts[start : start + _CHUNK]) for start in range(0, len(texts) or 1, _CHUNK)]
        return parts[0] if len(parts) == 1 else sparse.vstack(parts, format="csr")

    def _tf_idf(self, texts: list[str]) -> Matrix:
        """Return the TF-IDF vectors of some texts, with sublinear term frequencies."""
        (number, term_keys), tokens = self._vocabulary, Words.of(texts, self.word)
        words = np.fromiter(map(number.get, tokens.distinct, repeat(-1)), np.int64)[tokens.numbers]
        rows, keys = _term_keys(tokens.rows, words, len(number))
        terms = term_keys.get_indexer(keys)
        cells, counts = np.unique((rows * self.width + terms)[terms >= 0], return_counts=True)
        rows, terms = np.divmod(cells, self.width)
        weights = (1 + np.log(counts)) * self.idf[terms]
        weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
        ends = np.searchsorted(rows, np.arange(len(texts) + 1))
        return sparse.csr_array((weights, terms.astype(np.int32), ends.astype(np.int32)), (len(texts), self.width))
