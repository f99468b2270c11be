"""The phrases that the answers so far suggest as keywords."""

from collections.abc import Callable

import numpy as np
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from dimly.arrays import Array
from dimly.features.words import WORD, splitter

# A phrase is suggested once so many answered rows hold it, and this share of them has its class.
_LEAST_ROWS, _LEAST_PRECISION, _SUGGESTED, _CHARACTERS = 3, 0.85, 12, 1000


def suggested(texts: Array, labels: Array, is_a_rule: Callable[[str, str], bool]) -> list[tuple[str, str, int, int]]:
    """Each with its class, and the rows where it is right and where it stands. Those that say most come first."""
    counter = CountVectorizer(
        ngram_range=(1, 2), tokenizer=lambda text: splitter(WORD, text)(text), token_pattern=None, binary=True
    )
    if len(set(labels)) < 2 or not any(map(counter.build_analyzer(), texts)):
        return []
    holds = counter.fit_transform(text[:_CHARACTERS] for text in texts)
    classes, number = np.unique(labels, return_inverse=True)
    counts = holds.T @ np.eye(len(classes))[number]
    best, right, total = counts.argmax(axis=1), counts.max(axis=1), counts.sum(axis=1)
    surprise = right * -np.log(np.bincount(number)[best] / len(labels))
    is_good = (right >= _LEAST_ROWS) & (right >= _LEAST_PRECISION * total)
    phrases, found, used = counter.get_feature_names_out(), [], set[str]()
    for j in np.flatnonzero(is_good)[np.argsort(-surprise[is_good], kind="stable")]:
        words, label = set(phrases[j].split()) - ENGLISH_STOP_WORDS, str(classes[best[j]])
        if words and not words & used and not is_a_rule(label, phrases[j]):
            found.append((str(phrases[j]), label, int(right[j]), int(total[j])))
        used |= words
    return found[:_SUGGESTED]
