"""Suggests keyword rules from the words and word pairs in the rows that have been answered."""

from collections.abc import Callable

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from dimly.arrays import Array
from dimly.features.words import WORD, word_finder

# A phrase is suggested if at least this many rows of its class have it, and its precision is at least this high.
_MIN_ROWS, _MIN_PRECISION = 3, 0.85
# The most phrases to suggest, and the most characters to read of each text.
_MAX_SUGGESTIONS, _MAX_CHARACTERS = 12, 1000


def suggest_keywords(
    texts: Array, labels: Array, is_a_rule: Callable[[str, str], bool]
) -> list[tuple[str, str, int, int]]:
    """Return phrases that predict a class in the labelled texts, the most informative first.

    Each item is (phrase, class, texts of that class with the phrase, all texts with the phrase). A phrase is left out
    if it has only stop words, shares a word with a better phrase, or `is_a_rule` already.
    """
    counter = CountVectorizer(
        ngram_range=(1, 2), tokenizer=lambda text: word_finder(WORD, text)(text), token_pattern=None, binary=True
    )
    if len(set(labels)) < 2 or not any(map(counter.build_analyzer(), texts)):
        return []
    has_phrase = counter.fit_transform(text[:_MAX_CHARACTERS] for text in texts)
    classes, class_index = np.unique(labels, return_inverse=True)
    counts = has_phrase.T @ np.eye(len(classes))[class_index]
    best_class, n_right, n_total = counts.argmax(axis=1), counts.max(axis=1), counts.sum(axis=1)
    information = n_right * -np.log(np.bincount(class_index)[best_class] / len(labels))
    is_good = (n_right >= _MIN_ROWS) & (n_right >= _MIN_PRECISION * n_total)
    phrases, suggestions, used_words = counter.get_feature_names_out(), [], set[str]()
    for j in np.flatnonzero(is_good)[np.argsort(-information[is_good], kind="stable")]:
        words, label = set(phrases[j].split()) - ENGLISH_STOP_WORDS, str(classes[best_class[j]])
        if words and not words & used_words and not is_a_rule(label, phrases[j]):
            suggestions.append((str(phrases[j]), label, int(n_right[j]), int(n_total[j])))
        used_words |= words
    return suggestions[:_MAX_SUGGESTIONS]
