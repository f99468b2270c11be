"""Whether a row is unlike all that a model learnt from. Each measure is cut where held-out rows hardly ever reach."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import _safe_indexing

from dimly.archive import stored
from dimly.arrays import Array, split_by
from dimly.features.columns import SparseNumbers
from dimly.features.encoder import Encoder
from dimly.monitoring.reading import Reading

# All the measures together may mark this share of ordinary rows.
_ALLOWED = 0.012
# A cut lies this much further from the median than they reach; for numbers, twice as far where the rows are so few.
_MARGIN, _FEW_ROWS = 0.1, 60
# A number must lie this much of its column's range outside it, however narrow the held-out rows are.
_LEAST_EXCESS = 0.5
# This many rows show what is usual.
_SAMPLE, _FOLDS = 4000, 4


@stored("familiarity")
@dataclass(frozen=True)
class Familiarity:
    """What the rows were like: by column their words and values, their numbers' range, and each class's centre."""

    words: dict[int, list[str]] = field(default_factory=dict)
    names: dict[int, list[str]] = field(default_factory=dict)
    span: Array | None = None
    centres: Array | None = None
    cuts: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, encoder: Encoder, table: Any, classes: Array, is_taught: Array) -> "Familiarity":
        """Where most rows have evidence, only those count as learnt from."""
        table = encoder.in_training_order(table)
        chosen = np.flatnonzero(is_taught) if is_taught.mean() >= 0.5 else np.arange(len(classes))
        chosen = np.random.default_rng(0).permutation(chosen)[:_SAMPLE]
        if len(chosen) < _FOLDS or not encoder.n_columns:
            return cls()
        rows, classes = Reading.of(encoder, _safe_indexing(table, chosen)), classes[chosen]
        # Zeros and gaps can be ordinary values, but an empty text or image says nothing.
        blank_is_usual = not encoder.reads_items and rows.is_blank.mean() > _ALLOWED
        # Values that were seen once show how often a column brings new ones (Good and Turing). Names always do.
        novelty = pd.Series({j: np.mean(~pd.Series(own).duplicated(keep=False)) for j, own in rows.names.items()})
        steady = sorted(novelty.index[novelty.sort_values().cumsum().reindex(novelty.index) <= _ALLOWED / 2])
        rows, fold = replace(rows, names={j: rows.names[j] for j in steady}), np.arange(len(chosen)) % _FOLDS
        held_out = pd.concat(
            pd.DataFrame(cls._of(encoder, rows[fold != k], classes[fold != k])._measures(rows[fold == k]))
            for k in range(_FOLDS)
        )
        graded = held_out.filter(regex="words|range|distance")
        level = min((1 - _ALLOWED / max(graded.shape[1], 1)) * (1 + 1 / len(chosen)), 1)
        reach = graded.quantile(level, interpolation="higher")
        # A share of words has no long tail for few rows to miss.
        margin = _MARGIN + _FEW_ROWS / len(chosen) * ~graded.columns.str.startswith("words") if graded.size else 0
        cuts = (reach + margin * (reach - graded.median()) + 1e-6).to_dict() | {
            "values": 0.0,
            "blank": float(blank_is_usual),
        }
        cuts |= {
            name: float(held_out[name].sum() > 1 + _ALLOWED * len(chosen)) for name in held_out if "letters" in name
        }
        if "range" in cuts:
            cuts["range"] = max(cuts["range"], _LEAST_EXCESS)
        whole = cls._of(encoder, rows, classes)
        # The sample may have missed a rare category.
        levels = {one.position: one.levels for one in encoder.others if hasattr(one, "levels")}
        return replace(whole, cuts=cuts, names={j: levels.get(j, own) for j, own in whole.names.items()})

    @classmethod
    def _of(cls, encoder: Encoder, rows: Reading, classes: Array) -> "Familiarity":
        counts = {j: Counter(word for text in texts for word in set(text)) for j, texts in rows.words.items()}
        numbers = rows.dense[:, : encoder.n_dense_numbers or isinstance(encoder.numbers, SparseNumbers)]
        centres = np.array([rows.dense[own].mean(axis=0) for own in split_by(classes)], dtype=np.float32)
        return cls(
            {j: sorted(word for word, count in own.items() if count > 1) for j, own in counts.items()},
            {j: sorted(set(names.tolist())) for j, names in rows.names.items()},
            np.array([numbers.min(axis=0), numbers.max(axis=0)]) if numbers.size else None,
            centres if centres.size else None,
        )

    def _measures(self, rows: Reading) -> dict[str, Array]:
        found = {f"words {j}": _unknown_words(rows.words[j], words) for j, (words, _) in self._known.items()}
        found |= {f"letters {j}": _in_other_letters(rows.words[j], own) for j, (_, own) in self._known.items()}
        if self.names:
            found["values"] = np.sum(
                [[name not in own for name in rows.names[j]] for j, own in self._values.items()], axis=0
            )
        if self.span is not None:
            (low, high), numbers = self.span, rows.dense[:, : self.span.shape[1]]
            found["range"] = (np.maximum(low - numbers, numbers - high) / np.where(high > low, high - low, 1)).max(1)
        if self.centres is not None:
            squares = np.sum(self.centres**2, axis=1) - 2 * rows.dense @ self.centres.T
            found["distance"] = np.sqrt(np.maximum(squares.min(axis=1) + np.sum(rows.dense**2, axis=1), 0))
        return found

    def unfamiliar(self, rows: Reading) -> Array:
        marks = [values > self.cuts[name] for name, values in self._measures(rows).items()]
        return np.asarray(np.any([rows.is_blank > self.cuts.get("blank", 0), *marks], axis=0))

    @cached_property
    def _known(self) -> dict[int, tuple[set[str], set[str]]]:
        """By column, its words and their letters."""
        return {j: (set(words), set("".join(words))) for j, words in self.words.items()}

    @cached_property
    def _values(self) -> dict[int, set[str]]:
        return {j: set(names) for j, names in self.names.items()}


def _unknown_words(texts: Array, known: set[str]) -> Array:
    """Their share. A short text shows less than a long one."""
    return np.array([(len(text) - sum(map(known.__contains__, text))) / (len(text) + 2) for text in texts])


def _in_other_letters(texts: Array, letters: set[str]) -> Array:
    """Whether most of a text's letters are unknown."""
    found = np.zeros(len(texts))
    for row, text in enumerate(map("".join, texts)):
        if not letters.issuperset(text):
            is_new = [letter not in letters for letter in text if letter.isalpha()]
            found[row] = 2 * sum(is_new) > len(is_new)
    return found
