"""Words and their pairs, against scikit-learn."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from dimly.features import text
from dimly.features.words import WORD, Words


@pytest.mark.parametrize("most_terms", [12, 30_000])
def test_the_weights_are_scikit_learns(monkeypatch, most_terms):
    monkeypatch.setattr(text, "_MAX_TERMS", most_terms)
    monkeypatch.setattr(text, "_CHUNK", 7)
    rng, words = np.random.default_rng(0), ["Été", "été", "a", "b", ":)", "語", "x_1", "!", *map(str, range(30))]
    old, new = ([" ".join(rng.choice(words[:most], rng.integers(9))) for _ in range(60)] for most in (20, 38))
    ours = text.Text.fit(0, pd.Series(old))
    settings = {"ngram_range": (1, 2), "token_pattern": WORD, "sublinear_tf": True}
    theirs = TfidfVectorizer(vocabulary=ours.terms, **settings).fit(old)
    theirs.idf_ = theirs.idf_ * [text.PAIR_WEIGHT if " " in term else 1 for term in ours.terms]
    assert np.allclose(ours.transform(pd.Series(new)).toarray(), theirs.transform(new).toarray())
    every = TfidfVectorizer(**settings).fit(old)
    by_frequency = pd.Series(every.idf_, every.get_feature_names_out()).sort_values(kind="stable")
    worth = [term for term, idf in by_frequency.items() if " " not in term or idf < by_frequency.max()]
    assert ours.terms == sorted(worth[:most_terms])


def test_cutting_at_spaces_first_finds_the_same_words():
    rng, parts = np.random.default_rng(0), [*"aΣİ語 \t\n\x00\x85\xa0:-).'\ud800", "ΟΔΟΣ", "😀", ""]
    texts = ["".join(rng.choice(np.array(parts, dtype=object), rng.integers(12))) for _ in range(500)]
    assert Words.of(texts).by_text().tolist() == [re.findall(WORD, one.lower()) for one in texts]
    assert not len(Words.of([]).by_text())
