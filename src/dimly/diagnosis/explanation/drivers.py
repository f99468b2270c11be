"""What goes with each class: the words and columns that stand out on the rows that the model gives it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from dimly.arrays import Array, Label, Matrix
from dimly.features.encoder import Encoder
from dimly.models.coordinates import Moments

_SAMPLE, _EACH = 20_000, 8


def driver_table(encoder: Encoder, encoded: Matrix, classes: Sequence[Label], probabilities: Array) -> Any:
    """`strength` is the correlation with the class's probability. It describes the model, and shows no cause."""
    rows = np.arange(0, len(probabilities), 1 + len(probabilities) // _SAMPLE)
    X, names, lines = encoded[rows], encoder.feature_names, []
    spread = np.sqrt(Moments.of(X, whiten=False).variance) if X.shape[1] else np.zeros(0)
    # A word's absence, a word like "the", or a word in two rows explains nothing to a reader.
    is_word = np.array([name.startswith("“") or " is " in name for name in names], dtype=bool)
    usable = (
        np.array([not set(name.strip("“”").split()) <= ENGLISH_STOP_WORDS for name in names], dtype=bool)
        & (spread > 0)
        & (np.asarray((X != 0).sum(axis=0)).ravel() > 2)
    )
    for label, eta in zip(classes, probabilities[rows].T, strict=True):
        correlation = (X.T @ (eta - eta.mean())) / np.maximum(len(rows) * spread * eta.std(), 1e-12)
        size = np.where(is_word, correlation, np.abs(correlation)) * usable
        top = np.argsort(-size, kind="stable")[:_EACH]
        lines += [(label, names[j], float(correlation[j])) for j in top if size[j] > 0.1]
    return pd.DataFrame(lines, columns=["class", "feature", "strength"])


def in_words(table: Any) -> Any:
    """A column of numbers gets an arrow, for whether it is high or low."""
    names = table["feature"].astype(object)
    return names.where(
        names.str.contains("^“| is "), np.where(table["strength"] > 0, "↑ ", "↓ ").astype(object) + names
    )
