"""Name and describe clusters of texts by their distinctive phrases."""

from collections.abc import Iterable, Sequence

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from dimly.arrays import Array
from dimly.features.words import WORD, word_finder

# The most phrases for a cluster, words in its name, and characters that are read of each text.
_MAX_PHRASES, _NAME_WORDS, _MAX_CHARACTERS = 8, 3, 2000
# The score of a two-word phrase is multiplied by this, since it tells a reader more than either word.
_PAIR_BONUS = 1.3


def distinctive_phrases(texts: Sequence[str], labels: Array, n_clusters: int) -> list[list[str]]:
    """Return each cluster's phrases that many of its texts contain and few other texts do, best first.

    A phrase has one or two words. Its score is p * log(p / q), where p and q are the shares of the texts that contain
    it inside and outside the cluster.
    """
    counter = CountVectorizer(
        ngram_range=(1, 2), tokenizer=lambda text: word_finder(WORD, text)(text), token_pattern=None, binary=True
    )
    if not any(map(counter.build_analyzer(), texts)):
        return [[] for _ in range(n_clusters)]
    contains, members = counter.fit_transform(text[:_MAX_CHARACTERS] for text in texts), np.eye(n_clusters)[labels]
    phrases, counts = counter.get_feature_names_out(), contains.T @ members
    weights = np.array([_phrase_weight(phrase.split()) for phrase in phrases])
    inside = counts / np.maximum(members.sum(axis=0), 1)
    outside = (counts.sum(axis=1, keepdims=True) - counts + 1) / (len(texts) - members.sum(axis=0) + 2)
    scores = weights[:, None] * inside * np.log((inside + 1e-9) / outside) * (counts > 1)
    best = np.argsort(-scores, axis=0, kind="stable")[: 5 * _MAX_PHRASES].T
    return [
        _drop_overlapping_phrases(phrases[places[scores[places, k] > 0]])[:_MAX_PHRASES]
        for k, places in enumerate(best)
    ]


def _phrase_weight(words: list[str]) -> float:
    """Return the multiplier of a phrase's score, which is 0 if it has a stop word, a number or a single letter."""
    if any(word in ENGLISH_STOP_WORDS or word.isdigit() or (word.isascii() and len(word) < 2) for word in words):
        return 0.0
    return _PAIR_BONUS if len(words) > 1 else 1.0


def _drop_overlapping_phrases(phrases: Iterable[str]) -> list[str]:
    """Return the phrases that share no word with an earlier kept one. A word matches any word that it starts."""
    kept, used = [], set[str]()
    for phrase in phrases:
        if not any(new.startswith(old) or old.startswith(new) for new in phrase.split() for old in used):
            kept.append(str(phrase))
            used.update(phrase.split())
    return kept


def name_from_phrases(phrases: list[str]) -> str:
    """Return a cluster's name: as many of its first phrases as fit in three words, and at least one."""
    lengths = np.cumsum([len(phrase.split()) for phrase in phrases])
    return " ".join(phrases[: max(int(np.sum(lengths <= _NAME_WORDS)), 1)])


def make_names_unique(names: Iterable[str]) -> list[str]:
    """Return the names with the cluster's number added to any that is repeated or empty.

    In the class file that the user edits, two lines with the same name would be merged.
    """
    unique, taken = [], set[str]()
    for number, name in enumerate(names):
        name = name or f"cluster {number}"
        while name.casefold() in taken:
            name = f"{name} {number}"
        unique.append(name)
        taken.add(name.casefold())
    return unique
