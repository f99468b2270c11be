"""Build labelling rules from keywords and phrases that occur in texts."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dimly.arrays import Array, Label
from dimly.errors import DimlyError, format_list, short_repr, warn
from dimly.features.words import LETTERS, word_finder
from dimly.kinds.ballots import VoteEntries, encode_ballots
from dimly.kinds.rules import Rules
from dimly.supervision.classes import Classes, Vocabulary, is_missing
from dimly.supervision.core import Supervision
from dimly.supervision.inputs import as_column, pandas_index
from dimly.supervision.options import build_supervision, source_description

# A token is a word, or any other single character except white space.
_TOKEN = rf"{LETTERS}|\S"


def tokens_of(text: Any) -> tuple[str, ...]:
    """Split a text into words and single symbols, after case folding and Unicode normalisation."""
    folded = unicodedata.normalize("NFKC", str(text)).casefold().replace("’", "'")
    return tuple(word_finder(_TOKEN, folded)(folded))


class PhraseFinder:
    """A search over the text columns of a data frame, which are tokenised once so that each look-up is fast."""

    def __init__(self, frame: Any) -> None:
        lines = frame.fillna("").itertuples(index=False)
        self._texts = ["\n".join(f" {' '.join(tokens_of(text))} " for text in line) for line in lines]

    def rows_with(self, phrase: str) -> Array:
        """Return the indices of the rows whose text contains `phrase` as whole words."""
        words = f" {' '.join(tokens_of(phrase))} "
        return np.flatnonzero([words in text for text in self._texts] if words.strip() else [])


def keywords(
    texts: Any, phrases: Any, *, name: str | None = None, classes: Classes = None, weight: Any = None, loss: Any = None
) -> Supervision:
    """Create a source of keyword rules, with one rule for each phrase of each class.

    A rule fires on the texts that contain its phrase as whole words, in upper or lower case.

    The model keeps the phrases, for the posterior of new rows.

    Parameters
    ----------
    texts : A column of texts, or a data frame of several.
    phrases : A mapping from each class to its phrases, or a table with the columns `class` and `phrase`.
    name, classes, weight, loss : As for every source: see `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> dimly.keywords(["Win a PRIZE", "a prizefight", "see you"], {"spam": ["prize"], "ham": ["see you"]})
    Supervision(3 rows; keywords: 2 rows)
    """
    # A class with no phrase is still a class.
    declared = list(phrases) if classes is None and isinstance(phrases, Mapping) else classes
    vocabulary = Vocabulary(source_description("keywords", name), declared)
    frame = texts if isinstance(texts, pd.DataFrame) else as_column(texts, vocabulary.where).to_frame()
    source = match_keywords(frame, _parse_phrases(phrases, vocabulary), vocabulary)
    unmatched = np.setdiff1d(np.arange(len(source.voters)), source.ballot_annotator)
    if len(unmatched):
        rule_names = format_list(source.voters[i] for i in unmatched)
        warn(f"{vocabulary.where}: no text contains {rule_names}. Phrases match whole words.")
    return build_supervision(replace(source, name=name), len(frame), pandas_index(texts), weight, loss)


def _parse_phrases(phrases: Any, vocabulary: Vocabulary) -> list[tuple[Label, str]]:
    """Parse the user's phrases into distinct (class, phrase) pairs. Raise DimlyError if either part is empty."""
    if isinstance(phrases, pd.DataFrame) and {"class", "phrase"} <= set(phrases.columns):
        pairs = list(zip(phrases["class"], phrases["phrase"], strict=True))
    elif isinstance(phrases, Mapping | pd.Series) and len(phrases):
        pairs = [
            (label, phrase)
            for label, class_phrases in phrases.items()
            for phrase in ([class_phrases] if np.isscalar(class_phrases) or class_phrases is None else class_phrases)
        ]
    else:
        raise DimlyError(f"{vocabulary.where}: map each class to its phrases, as in {{'spam': ['free', 'win']}}.")
    distinct: dict[Any, tuple[Label, str]] = {}
    for label, phrase in pairs:
        if is_missing(label) or is_missing(phrase) or not tokens_of(phrase):
            raise DimlyError(
                f"{vocabulary.where}: the class {short_repr(label)} has the phrase {short_repr(phrase)}. Fill in both."
            )
        distinct.setdefault((label, tokens_of(phrase)), (vocabulary.label(label), str(phrase).strip()))
    return list(distinct.values())


def match_keywords(frame: Any, pairs: Sequence[tuple[Label, str]], vocabulary: Vocabulary) -> Rules:
    """Search the text columns for each (class, phrase) pair, and return a `Rules` source with a rule for each."""
    # Index the phrases by their first word, so that each text is scanned only once.
    by_first_word = defaultdict(list)
    for number, (_, phrase) in enumerate(pairs):
        by_first_word[tokens_of(phrase)[0]].append((tokens_of(phrase), number))
    hits = {
        (row, number)
        for _, column in frame.items()
        for row, text in enumerate(column)
        for words in [() if is_missing(text) else tokens_of(text)]
        for start, word in enumerate(words)
        for phrase, number in by_first_word.get(word, ())
        if words[start : start + len(phrase)] == phrase
    }
    rows, voters = np.array(sorted(hits), dtype=int).reshape(-1, 2).T
    answers = pd.Series([pairs[number][0] for number in voters], dtype=object)
    cells = VoteEntries(rows, voters, answers, [f"{label}: {phrase}" for label, phrase in pairs], len(frame))
    columns = [name for name in frame.columns if isinstance(name, str)]
    ballots = encode_ballots(cells, Vocabulary(vocabulary.where, vocabulary.classes(label for label, _ in pairs)))
    return Rules(kind="keywords", phrases=list(pairs), columns=columns, **ballots).with_answer_weights(len(frame))
