"""Whether a row is unlike all that a model learnt from. Each measure is cut where held-out rows hardly ever reach."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.utils import _safe_indexing

from dimly.archive import stored
from dimly.arrays import Array, split_by
from dimly.features.columns import WORD, SparseNumbers, as_names
from dimly.features.encoder import Encoder
from dimly.features.text import documents
from dimly.features.vectors import is_gap

# All the measures together may mark this share of ordinary rows.
_ALLOWED = 0.012
# A cut lies this much further from the median than they reach; for numbers, twice as far where the rows are so few.
_MARGIN, _FEW_ROWS = 0.1, 60
# A number must lie this much of its column's range outside it, however narrow the held-out rows are.
_LEAST_EXCESS = 0.5
# The start of a text shows its language, and this many rows show what is usual.
_CHARACTERS, _SAMPLE, _FOLDS, _CHUNK = 300, 4000, 4, 20_000
_FILLED, _EMPTY = "filled", ""
_words_in = re.compile(WORD).findall


@dataclass(frozen=True)
class _Rows:
    """`names` has each category's value; and for a text, an image or a vector, whether there is one."""

    dense: Array
    words: dict[int, Array]
    names: dict[int, Array]

    @classmethod
    def of(cls, encoder: Encoder, table: Any) -> "_Rows":
        words, names = dict[int, Array](), dict[int, Array]()
        for j, kind in enumerate(encoder.kinds):
            if kind == "category":
                codes, values = as_names(pd.DataFrame(table).iloc[:, j])
                names[j] = np.array(values, dtype=object)[codes]
            elif kind == "text":
                texts = documents(pd.DataFrame(table).iloc[:, j])
                words[j] = np.fromiter((_words_in(text[:_CHARACTERS].lower()) for text in texts), object)
                names[j] = np.where(list(map(bool, words[j])), _FILLED, _EMPTY)
            elif kind in ("image", "vector"):
                names[j] = np.where(list(map(is_gap, pd.DataFrame(table).iloc[:, j])), _EMPTY, _FILLED)
        if isinstance(encoder.numbers, SparseNumbers) and encoder.numbers.width:
            # Of a sparse row, the largest number stands for all.
            return cls(abs(encoder.transform(table)).max(axis=1).toarray().reshape(-1, 1), words, names)
        return cls(encoder.dense_part(table), words, names)

    def __getitem__(self, rows: Array) -> "_Rows":
        words, names = ({j: values[rows] for j, values in one.items()} for one in (self.words, self.names))
        return _Rows(self.dense[rows], words, names)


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
        rows, classes = _Rows.of(encoder, sample := _safe_indexing(table, chosen)), classes[chosen]
        # Zeros and gaps can be ordinary values, but an empty text or image says nothing.
        blank_is_usual = not encoder.reads_items and _is_blank(encoder, sample, rows).mean() > _ALLOWED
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
    def _of(cls, encoder: Encoder, rows: _Rows, classes: Array) -> "Familiarity":
        counts = {j: Counter(word for text in texts for word in set(text)) for j, texts in rows.words.items()}
        numbers = rows.dense[:, : encoder.n_dense_numbers or isinstance(encoder.numbers, SparseNumbers)]
        centres = np.array([rows.dense[own].mean(axis=0) for own in split_by(classes)], dtype=np.float32)
        return cls(
            {j: sorted(word for word, count in own.items() if count > 1) for j, own in counts.items()},
            {j: sorted(set(names.tolist())) for j, names in rows.names.items()},
            np.array([numbers.min(axis=0), numbers.max(axis=0)]) if numbers.size else None,
            centres if centres.size else None,
        )

    def _measures(self, rows: _Rows) -> dict[str, Array]:
        found = {f"words {j}": _unknown_words(rows.words[j], known) for j, known in self.words.items()}
        found |= {f"letters {j}": _in_other_letters(rows.words[j], known) for j, known in self.words.items()}
        if self.names:
            found["values"] = np.sum([~pd.Index(rows.names[j]).isin(own) for j, own in self.names.items()], axis=0)
        if self.span is not None:
            (low, high), numbers = self.span, rows.dense[:, : self.span.shape[1]]
            found["range"] = (np.maximum(low - numbers, numbers - high) / np.where(high > low, high - low, 1)).max(1)
        if self.centres is not None:
            found["distance"] = euclidean_distances(rows.dense, self.centres).min(axis=1)
        return found

    def unfamiliar(self, encoder: Encoder, table: Any) -> Array:
        marks = np.zeros(table.shape[0], dtype=bool)
        for start in range(0, len(marks) if encoder.n_columns else 0, _CHUNK):
            part = _safe_indexing(table, own := slice(start, start + _CHUNK))
            rows = _Rows.of(encoder, part)
            for name, values in self._measures(rows).items():
                marks[own] |= values > self.cuts[name]
            marks[own] |= _is_blank(encoder, part, rows) > self.cuts.get("blank", 0)
        return marks


def _is_blank(encoder: Encoder, table: Any, rows: _Rows) -> Array:
    blank = [names == _EMPTY for names in rows.names.values()]
    if rest := [j for j in range(encoder.n_columns) if j not in rows.names]:
        if sparse.issparse(table):
            return np.asarray(abs(table).sum(axis=1) == 0)
        blank.append(pd.DataFrame(table).iloc[:, rest].isna().all(axis=1).to_numpy())
    return np.asarray(np.all(blank, axis=0))


def _unknown_words(texts: Array, known: list[str]) -> Array:
    """Their share. A short text shows less than a long one."""
    words = set(known)
    return np.array([sum(word not in words for word in text) / (len(text) + 2) for text in texts])


def _in_other_letters(texts: Array, known: list[str]) -> Array:
    """Whether most of a text's letters are unknown."""
    letters, found = set("".join(known)), np.zeros(len(texts))
    for row, text in enumerate(map("".join, texts)):
        if not letters.issuperset(text):
            is_new = [letter not in letters for letter in text if letter.isalpha()]
            found[row] = 2 * sum(is_new) > len(is_new)
    return found
