"""Detects out-of-distribution rows, which are unlike all the rows that a model was trained on."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing

from dimly.archive import stored
from dimly.arrays import Array, indices_by_key
from dimly.features.columns import SparseNumbers
from dimly.features.encoder import Encoder
from dimly.monitoring.reading import MonitoredRows

# All the novelty scores together may flag this share of ordinary rows.
_FALSE_ALARM_RATE = 0.012
# A threshold lies this share further from the median than the held-out rows' upper quantile does. For ranges and
# distances the margin grows by `_FEW_ROWS / n`, so it is about twice as far with that few rows.
_MARGIN, _FEW_ROWS = 0.1, 60
# To be flagged, a number must lie outside its column's range by at least this share of the range.
_MIN_RANGE_EXCESS = 0.5
# The most training rows to summarise, and the number of cross-validation folds.
_SAMPLE_SIZE, _FOLDS = 4000, 4


@stored("familiarity")
@dataclass(frozen=True)
class Familiarity:
    """An out-of-distribution detector: a summary of the training rows, and a threshold for each novelty score.

    Attributes
    ----------
    words : For each text column, the words that occur in more than one row.
    names : For each column that rarely brings new values, its known values.
    span : The minimum and maximum of each number, with the shape (2, numbers).
    centres : Each class's mean of the dense features.
    cuts : The threshold of each novelty score, set so that held-out rows hardly ever exceed it.
    """

    words: dict[int, list[str]] = field(default_factory=dict)
    names: dict[int, list[str]] = field(default_factory=dict)
    span: Array | None = None
    centres: Array | None = None
    cuts: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, encoder: Encoder, table: Any, classes: Array, is_taught: Array) -> "Familiarity":
        """Summarise a sample of the training rows, and set the thresholds by cross-validation.

        `classes` has each row's class index, and `is_taught` marks the rows that have evidence. If at least half of
        the rows have evidence, only those are sampled.
        """
        table = encoder.align_columns(table)
        chosen = np.flatnonzero(is_taught) if is_taught.mean() >= 0.5 else np.arange(len(classes))
        chosen = np.random.default_rng(0).permutation(chosen)[:_SAMPLE_SIZE]
        if len(chosen) < _FOLDS or not encoder.n_columns:
            return cls()
        rows, classes = MonitoredRows.of(encoder, _safe_indexing(table, chosen)), classes[chosen]
        # Zeros and missing values can be ordinary, but an empty text or image never is.
        blank_is_usual = not encoder.has_unique_content and rows.is_blank.mean() > _FALSE_ALARM_RATE
        # The share of values seen once estimates how often a column brings a new one (Good-Turing). A column that
        # often does, such as one of names, is left out.
        novelty = pd.Series({j: np.mean(~pd.Series(values).duplicated(keep=False)) for j, values in rows.names.items()})
        stable_columns = sorted(
            novelty.index[novelty.sort_values().cumsum().reindex(novelty.index) <= _FALSE_ALARM_RATE / 2]
        )
        rows, fold = replace(rows, names={j: rows.names[j] for j in stable_columns}), np.arange(len(chosen)) % _FOLDS
        # Score each fold against a summary of the others, and put the thresholds above nearly all those scores.
        held_out = pd.concat(
            pd.DataFrame(cls._summarise(encoder, rows[fold != k], classes[fold != k])._novelty_scores(rows[fold == k]))
            for k in range(_FOLDS)
        )
        continuous = held_out.filter(regex="words|range|distance")
        level = min((1 - _FALSE_ALARM_RATE / max(continuous.shape[1], 1)) * (1 + 1 / len(chosen)), 1)
        upper_quantile = continuous.quantile(level, interpolation="higher")
        # A share of words is bounded, so it needs no extra margin for a tail that a small sample might miss.
        margin = (
            _MARGIN + _FEW_ROWS / len(chosen) * ~continuous.columns.str.startswith("words") if continuous.size else 0
        )
        cuts = (upper_quantile + margin * (upper_quantile - continuous.median()) + 1e-6).to_dict() | {
            "values": 0.0,
            "blank": float(blank_is_usual),
        }
        cuts |= {
            name: float(held_out[name].sum() > 1 + _FALSE_ALARM_RATE * len(chosen))
            for name in held_out
            if "letters" in name
        }
        if "range" in cuts:
            cuts["range"] = max(cuts["range"], _MIN_RANGE_EXCESS)
        summary = cls._summarise(encoder, rows, classes)
        # Prefer the encoder's categories, since the sample may have missed a rare one.
        levels = {reader.position: reader.levels for reader in encoder.others if hasattr(reader, "levels")}
        return replace(summary, cuts=cuts, names={j: levels.get(j, sampled) for j, sampled in summary.names.items()})

    @classmethod
    def _summarise(cls, encoder: Encoder, rows: MonitoredRows, classes: Array) -> "Familiarity":
        """Summarise the rows' words, values, numeric ranges and class centres, without setting thresholds."""
        counts = {j: Counter(word for text in texts for word in set(text)) for j, texts in rows.words.items()}
        numbers = rows.dense[:, : encoder.n_dense_numbers or isinstance(encoder.numbers, SparseNumbers)]
        centres = np.array([rows.dense[members].mean(axis=0) for members in indices_by_key(classes)], dtype=np.float32)
        return cls(
            {j: sorted(word for word, count in word_counts.items() if count > 1) for j, word_counts in counts.items()},
            {j: sorted(set(names.tolist())) for j, names in rows.names.items()},
            np.array([numbers.min(axis=0), numbers.max(axis=0)]) if numbers.size else None,
            centres if centres.size else None,
        )

    def _novelty_scores(self, rows: MonitoredRows) -> dict[str, Array]:
        """Return each novelty score for every row, by the score's name. Higher means less familiar."""
        scores = {
            f"words {j}": _unknown_word_share(rows.words[j], words) for j, (words, _) in self._known_words.items()
        }
        scores |= {
            f"letters {j}": _is_in_other_script(rows.words[j], letters) for j, (_, letters) in self._known_words.items()
        }
        if self.names:
            scores["values"] = np.sum(
                [
                    [name not in known_values for name in rows.names[j]]
                    for j, known_values in self._known_values.items()
                ],
                axis=0,
            )
        if self.span is not None:
            (low, high), numbers = self.span, rows.dense[:, : self.span.shape[1]]
            scores["range"] = (np.maximum(low - numbers, numbers - high) / np.where(high > low, high - low, 1)).max(1)
        if self.centres is not None:
            squares = np.sum(self.centres**2, axis=1) - 2 * rows.dense @ self.centres.T
            scores["distance"] = np.sqrt(np.maximum(squares.min(axis=1) + np.sum(rows.dense**2, axis=1), 0))
        return scores

    def is_unfamiliar(self, rows: MonitoredRows) -> Array:
        """Return a mask of the out-of-distribution rows: those with a novelty score above its threshold.

        A blank row is flagged too, unless blank rows were common in training.
        """
        marks = [values > self.cuts[name] for name, values in self._novelty_scores(rows).items()]
        return np.asarray(np.any([rows.is_blank > self.cuts.get("blank", 0), *marks], axis=0))

    @cached_property
    def _known_words(self) -> dict[int, tuple[set[str], set[str]]]:
        """For each text column, the set of known words and the set of their characters."""
        return {j: (set(words), set("".join(words))) for j, words in self.words.items()}

    @cached_property
    def _known_values(self) -> dict[int, set[str]]:
        """For each column in `names`, the set of known values."""
        return {j: set(names) for j, names in self.names.items()}


def _unknown_word_share(texts: Array, known: set[str]) -> Array:
    """Return each text's share of unknown words, shrunk toward 0 for short texts, which are weaker evidence."""
    return np.array([(len(text) - sum(map(known.__contains__, text))) / (len(text) + 2) for text in texts])


def _is_in_other_script(texts: Array, letters: set[str]) -> Array:
    """Return 1 for each text in which most letters are unknown, as in another script, and otherwise 0."""
    is_foreign = np.zeros(len(texts))
    for row, text in enumerate(map("".join, texts)):
        if not letters.issuperset(text):
            is_new = [letter not in letters for letter in text if letter.isalpha()]
            is_foreign[row] = 2 * sum(is_new) > len(is_new)
    return is_foreign
