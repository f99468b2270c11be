"""A sentence for each class. A text leans toward the classes whose sentences are near it, by a pretrained model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize

from dimly.arrays import NEVER, TINY, Array, Label, Matrix, log_softmax, safe_log
from dimly.errors import DimlyError, listed, shown, worded
from dimly.features.encoder import Encoder
from dimly.features.vectors import TextVector
from dimly.findings import Finding
from dimly.supervision.classes import Classes, Vocabulary
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence
from dimly.supervision.options import place
from dimly.supervision.roles import Opinions, PseudoLabels
from dimly.supervision.source import Source

# Each class's centre moves this often to the texts that it wins. Topics soon outweigh finer things such as tone, so
# the centre keeps a share of its sentence.
_ROUNDS, _ANCHOR = 5, 0.3
# The log-odds that one standard deviation of similarity is worth. Raw cosines are too close to teach a model.
_SHARPNESS = 5.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Descriptions(PseudoLabels):
    """It has no statements until `with_descriptions` has read the texts. `logs` are their log-probabilities."""

    sentences: dict[Label, str]
    logs: Array | None = None
    strength: float = 1.0

    per_statement = ("logs",)

    def aligned(self, classes: Sequence[Label]) -> Self:
        return replace(self, classes=tuple(classes))

    def class_masks(self) -> Array:
        logs = np.zeros((0, len(self.classes))) if self.logs is None else self.logs
        return np.asarray(logs == logs.max(axis=1, keepdims=True))

    def pseudo_label_logits(self) -> Array:
        return np.zeros((0, len(self.classes))) if self.logs is None else 2 * np.exp(self.logs)

    def opinions(self, channel: None) -> Opinions:
        # The model has learnt the same from the same vectors, so here they count for half.
        logs, voter = safe_log(self.pseudo_label_logits()) / 2, np.zeros(len(self), dtype=int)
        # Some sentence is nearest to any text, which says nothing against a class that has none.
        logs, votes = (np.where(self.is_described, one, one.max(axis=1)[:, None]) for one in (logs, self.class_masks()))
        return Opinions(sparse.eye_array(len(self), format="csr"), voter, logs, votes * 1.0)

    @property
    def is_described(self) -> Array:
        return np.array([label in self.sentences for label in self.classes])

    def by_class(self) -> list[Array]:
        return [np.unique([self.sentences.get(label, "") for label in self.classes], return_inverse=True)[1][None]]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> list[Finding]:
        return [self.assumes(f"a text is most like the sentence for its own class in {shown(self.name)}.")]


def descriptions(
    mapping: Any, *, name: str | None = None, classes: Classes = None, weight: float | None = None
) -> Supervision:
    """A name or a sentence for each class. It needs no labelled row, but a model with `embed=`.

    Parameters
    ----------
    mapping : From each class to its sentence.
    name, classes, weight : As for every source: see `Supervision`. The weight is one number.

    Examples
    --------
    >>> import dimly
    >>> dimly.descriptions({"sport": "a report of a game", "money": "news of companies and markets"})
    Supervision(descriptions)
    """
    vocabulary = Vocabulary(place("descriptions", name), classes)
    if not isinstance(mapping, Mapping | pd.Series) or not len(mapping):
        raise DimlyError(f"{vocabulary.where}: map each class to a sentence, as in {{'sport': 'a report of a game'}}.")
    if blank := [label for label, text in mapping.items() if not (isinstance(text, str) and text.strip())]:
        raise DimlyError(f"{vocabulary.where}: the class {shown(blank[0])} has no sentence. Give it one, or its name.")
    if not (weight is None or (isinstance(weight, Real) and 0 <= float(weight) < np.inf)):
        raise DimlyError(f"{vocabulary.where}: weight is {shown(weight)}. Give one number, 0 or more.")
    sentences = {vocabulary.label(label): text for label, text in mapping.items()}
    own, strength = vocabulary.classes(sentences), 1.0 if weight is None else float(weight)
    return Supervision(
        (
            Descriptions(
                kind="descriptions",
                name=name,
                classes=own,
                rows=np.zeros(0, dtype=int),
                sentences=sentences,
                strength=strength,
            ),
        ),
        None,
    )


def check_described(evidence: Evidence) -> None:
    """Every class needs a sentence, but for `other`."""
    for source in evidence.of(Descriptions):
        if absent := [evidence.classes[k] for k in np.flatnonzero(~source.is_described) if k != evidence.other]:
            raise DimlyError(f"{source.where}: there is no sentence for {listed(absent)}. Describe every class.")


def with_descriptions(evidence: Evidence, encoder: Encoder, encoded: Matrix) -> Evidence:
    """The evidence, with a statement from each source of descriptions about each row that has a text."""

    def read(source: Descriptions) -> Descriptions:
        readers = [reader for reader in encoder.others if isinstance(reader, TextVector)]
        if not readers:
            raise DimlyError(
                f"{source.where}: the sentences need a pretrained model of text. Pass "
                f"{worded('embed=True', '--embed')}."
            )
        sentences = readers[0].transform(
            pd.Series([source.sentences[one] for one in source.classes if one in source.sentences])
        )
        blocks = encoded[:, np.flatnonzero(encoder.columns_of(TextVector))].toarray()
        texts = blocks.reshape(len(blocks), len(readers), -1).sum(axis=1)
        rows = np.flatnonzero(texts.any(axis=1))
        logs = np.full((len(rows), len(source.classes)), NEVER)
        logs[:, source.is_described] = _nearness(texts[rows], sentences)
        return replace(source, rows=rows, logs=logs, weight=np.full(len(rows), source.strength))

    return evidence.with_sources(read(one) if isinstance(one, Descriptions) else one for one in evidence.sources)


def _nearness(texts: Array, sentences: Array) -> Array:
    """Each side loses its mean first, since all texts share something, and so do all sentences."""
    texts, anchors = (normalize(part - part.mean(axis=0)) for part in (texts, sentences))
    centres = anchors
    for _ in range(_ROUNDS + 1):
        similarity = texts @ centres.T
        logs = log_softmax(_SHARPNESS * similarity / (similarity.std() + TINY), axis=1)
        centres = normalize(_ANCHOR * anchors + (1 - _ANCHOR) * normalize(np.exp(logs).T @ texts))
    return logs.astype(float)
