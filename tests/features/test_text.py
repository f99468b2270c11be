"""Words and their pairs, against scikit-learn."""

import unicodedata
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import dimly
from dimly.features import text
from dimly.features.words import WORD, Words, word_finder

from helpers import tickets
from tiny_models import write_text_model


@pytest.mark.parametrize("most_terms", [12, 30_000])
def test_the_weights_are_scikit_learns(monkeypatch, most_terms):
    monkeypatch.setattr(text, "_MAX_TERMS", most_terms)
    monkeypatch.setattr(text, "_CHUNK", 7)
    rng, words = np.random.default_rng(0), ["Été", "été", "a", "b", ":)", "語", "x_1", "!", *map(str, range(30))]
    old, new = ([" ".join(rng.choice(words[:most], rng.integers(9))) for _ in range(60)] for most in (20, 38))
    ours = text.Text.fit(0, pd.Series(old))
    settings = {"ngram_range": (1, 2), "tokenizer": word_finder(WORD, ""), "token_pattern": None, "sublinear_tf": True}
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
    assert Words.of(texts).by_text().tolist() == [word_finder(WORD, one.lower())(one.lower()) for one in texts]
    assert not len(Words.of([]).by_text())


@pytest.mark.parametrize(
    "words",
    [
        ["किताब", "कुतुब", "कमी"],
        ["தமிழ்", "புத்தகம்"],
        ["বাংলা", "ভাষা"],
        ["كَتَبَ", "كُتُب"],
        ["שָׁלוֹם", "סֵפֶר"],
        ["می\u200cروم", "ọ̀rọ̀", "tiếng"],
    ],
)
def test_marks_belong_to_their_word_however_they_are_typed(words):
    for form in ("NFC", "NFD"):
        found = Words.of([unicodedata.normalize(form, ", ".join(words) + "\u200c!")]).by_text()[0]
        assert found == [unicodedata.normalize("NFC", word) for word in words]


def test_words_that_differ_only_in_their_vowel_signs_are_told_apart():
    rng, pair = np.random.default_rng(0), np.array(["दिन", "दान"])
    truth = rng.integers(2, size=200)
    X = pd.DataFrame({"text": [f"यह {word} है {i}" for i, word in enumerate(pair[truth])]})
    assert dimly.WeakClassifier("linear", alpha=0.01).fit(X[:100], truth[:100]).score(X[100:], truth[100:]) == 1
    assert dimly.keywords(["कम है", "कमी है"], {"a": ["कम"], "b": []}).sources[0].rows.tolist() == [0]


def test_a_stored_reader_keeps_its_own_pattern():
    older = replace(text.Text.fit(0, pd.Series(["द न"])), word=r"\w+")
    assert older.transform(pd.Series(["दिन"])).nnz == 2


@pytest.mark.parametrize("embeds", [False, True])
def test_a_pair_of_texts_gives_its_similarity(embeds, tmp_path):
    rng, texts = np.random.default_rng(0), tickets(400)[0]["text"]
    texts += [f" n{a} n{b}" for a, b in rng.integers(10_000, size=(400, 2))]
    is_copy = rng.random(400) < 0.5
    other = [
        " ".join(word for word in line.split() if rng.random() > 0.15)
        for line in texts.where(is_copy, texts[::-1].values)
    ]
    X = pd.DataFrame({"question": texts, "candidate": other})
    model = dimly.WeakClassifier("linear", embed=embeds and write_text_model(tmp_path / "tiny", 0))
    model.fit(X[:200], is_copy[:200]).save(tmp_path / "model")
    assert dimly.load(tmp_path / "model").score(X[200:], is_copy[200:]) > 0.95
    pairs = pd.DataFrame({"question": ["the kitten", "the kitten", None], "candidate": ["The kitten", "cake", "cake"]})
    cosines = model.state_.encoder.transform(pairs).toarray()[:, -1 - embeds :] / 2
    assert (
        np.allclose(cosines[0], 1, atol=1e-3) and cosines[1, 0] == 0 and cosines[1, -1] < 0.9 and not cosines[2].any()
    )
