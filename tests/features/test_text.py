"""Words and their pairs, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from dimly.features import text
from dimly.features.columns import WORD


@pytest.mark.parametrize("most_terms", [12, 30_000])
def test_the_weights_are_scikit_learns(monkeypatch, most_terms):
    monkeypatch.setattr(text, "_MAX_TERMS", most_terms)
    monkeypatch.setattr(text, "_CHUNK", 7)
    rng, words = np.random.default_rng(0), ["Été", "été", "a", "b", ":)", "語", "x_1", "!", *map(str, range(30))]
    old, new = ([" ".join(rng.choice(words[:most], rng.integers(9))) for _ in range(60)] for most in (20, 38))
    ours = text.Text.fit(0, pd.Series(old))
    settings = {"ngram_range": (1, 2), "token_pattern": WORD, "sublinear_tf": True}
    theirs = TfidfVectorizer(vocabulary=ours.terms, **settings).fit(old)
    assert np.allclose(ours.transform(pd.Series(new)).toarray(), theirs.transform(new).toarray())
    every = TfidfVectorizer(**settings).fit(old)
    by_frequency = pd.Series(every.idf_, every.get_feature_names_out()).sort_values(kind="stable")
    worth = [term for term, idf in by_frequency.items() if " " not in term or idf < by_frequency.max()]
    assert ours.terms == sorted(worth[:most_terms])
