"""Find the words and columns that are most correlated with each class's predicted probability."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from dimly.arrays import Array, Label, Matrix
from dimly.features.encoder import Encoder
from dimly.models.coordinates import Moments

# The most rows to compute the correlations on, and the most features to list for each class.
_MAX_ROWS, _FEATURES_PER_CLASS = 20_000, 8


def driver_table(encoder: Encoder, encoded: Matrix, classes: Sequence[Label], probabilities: Array) -> Any:
    """Return the features that are most correlated with each class's predicted probability.

    `strength` is the correlation. It describes the model, and does not imply a cause. `probabilities` has shape
    (n_rows, n_classes).
    """
    rows = np.arange(0, len(probabilities), 1 + len(probabilities) // _MAX_ROWS)
    X, names, lines = encoded[rows], encoder.feature_names, []
    std = np.sqrt(Moments.of(X, whiten=False).variance) if X.shape[1] else np.zeros(0)
    # A word's absence, a word like "the", or a word in two rows explains nothing to a reader.
    is_word = np.array([name.startswith("“") or " is " in name for name in names], dtype=bool)
    usable = np.array(list(map(_is_informative, names)), dtype=bool)
    usable &= (std > 0) & (np.asarray((X != 0).sum(axis=0)).ravel() > 2)
    for label, probability in zip(classes, probabilities[rows].T, strict=True):
        correlation = (X.T @ (probability - probability.mean())) / np.maximum(
            len(rows) * std * probability.std(), 1e-12
        )
        relevance = np.where(is_word, correlation, np.abs(correlation)) * usable
        top = np.argsort(-relevance, kind="stable")[:_FEATURES_PER_CLASS]
        lines += [(label, names[j], float(correlation[j])) for j in top if relevance[j] > 0.1]
    return pd.DataFrame(lines, columns=["class", "feature", "strength"])


def _is_informative(name: str) -> bool:
    """Return whether a feature means something to a reader: a stop word or an embedding's coordinate does not."""
    is_stop_word = name.startswith("“") and set(name.strip("“”").split()) <= ENGLISH_STOP_WORDS
    return bool(name) and not is_stop_word


def feature_display_names(table: Any) -> Any:
    """Return the feature names of a `driver_table` for display, with an up or down arrow on numeric columns."""
    names = table["feature"].astype(object)
    return names.where(
        names.str.contains("^“| is "), np.where(table["strength"] > 0, "↑ ", "↓ ").astype(object) + names
    )
