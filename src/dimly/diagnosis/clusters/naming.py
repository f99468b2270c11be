"""Names and descriptions for clusters of texts, from the phrases that set each apart."""

from collections.abc import Iterable, Sequence

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from dimly.arrays import Array
from dimly.features.words import WORD, splitter

_PHRASES, _NAME_WORDS, _CHARACTERS = 8, 3, 2000
# A phrase of two words says more to a reader than either word, so it may be somewhat rarer.
_PAIR_BONUS = 1.3


def distinctive_phrases(texts: Sequence[str], labels: Array, n_clusters: int) -> list[list[str]]:
    """Return for each cluster the phrases that many of its texts have and few others do, best first."""
    counter = CountVectorizer(
        ngram_range=(1, 2), tokenizer=lambda text: splitter(WORD, text)(text), token_pattern=None, binary=True
    )
    if not any(map(counter.build_analyzer(), texts)):
        return [[] for _ in range(n_clusters)]
    holds, members = counter.fit_transform(text[:_CHARACTERS] for text in texts), np.eye(n_clusters)[labels]
    phrases, counts = counter.get_feature_names_out(), holds.T @ members
    weights = np.array([_weight_of(phrase.split()) for phrase in phrases])
    inside = counts / np.maximum(members.sum(axis=0), 1)
    outside = (counts.sum(axis=1, keepdims=True) - counts + 1) / (len(texts) - members.sum(axis=0) + 2)
    scores = weights[:, None] * inside * np.log((inside + 1e-9) / outside) * (counts > 1)
    best = np.argsort(-scores, axis=0, kind="stable")[: 5 * _PHRASES].T
    return [_with_new_words(phrases[places[scores[places, k] > 0]])[:_PHRASES] for k, places in enumerate(best)]


def _weight_of(words: list[str]) -> float:
    """A phrase with a word like "the", a number or a lone letter makes no name."""
    if any(word in ENGLISH_STOP_WORDS or word.isdigit() or (word.isascii() and len(word) < 2) for word in words):
        return 0.0
    return _PAIR_BONUS if len(words) > 1 else 1.0


def _with_new_words(phrases: Iterable[str]) -> list[str]:
    """Return the phrases that share no word with an earlier one. A word with another ending is the same word."""
    kept, used = [], set[str]()
    for phrase in phrases:
        if not any(new.startswith(old) or old.startswith(new) for new in phrase.split() for old in used):
            kept.append(str(phrase))
            used.update(phrase.split())
    return kept


def name_from(phrases: list[str]) -> str:
    """Join the first few phrases."""
    lengths = np.cumsum([len(phrase.split()) for phrase in phrases])
    return " ".join(phrases[: max(int(np.sum(lengths <= _NAME_WORDS)), 1)])


def made_unique(names: Iterable[str]) -> list[str]:
    """Number the names that repeat, and those that are empty. Two lines with one name would be merged."""
    unique, taken = [], set[str]()
    for number, name in enumerate(names):
        name = name or f"cluster {number}"
        while name.casefold() in taken:
            name = f"{name} {number}"
        unique.append(name)
        taken.add(name.casefold())
    return unique
