"""Define the source of zero-shot labels, which compares each text's embedding with a description of each class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize

from dimly.arrays import LOG_ZERO, TINY, Array, Label, Matrix, log_softmax, safe_log
from dimly.errors import DimlyError, format_list, python_or_cli, short_repr
from dimly.features.encoder import Encoder
from dimly.features.vectors import TextVector
from dimly.findings import Finding
from dimly.supervision.classes import Classes, Vocabulary
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import Evidence
from dimly.supervision.options import source_description
from dimly.supervision.roles import BallotScores, PseudoLabels
from dimly.supervision.source import Source

# The rounds of soft k-means, and the share of its sentence that each class centre keeps. Without that share, the
# centres would drift toward topics, which outweigh finer distinctions such as tone.
_ROUNDS, _SENTENCE_SHARE = 5, 0.3
# The log-odds that one standard deviation of similarity is worth. Raw cosines differ too little to train on.
_SHARPNESS = 5.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Descriptions(PseudoLabels):
    """A source of pseudo-labels from the similarity between each row's text and a sentence for each class.

    It has no statements until `with_descriptions` has read the texts. `logs` then holds each row's class
    log-probabilities. `strength` is the weight of every statement.
    """

    sentences: dict[Label, str]
    logs: Array | None = None
    strength: float = 1.0

    per_statement = ("logs",)

    def class_masks(self) -> Array:
        """Return a mask of each row's most probable class."""
        logs = np.zeros((0, len(self.classes))) if self.logs is None else self.logs
        return np.asarray(logs == logs.max(axis=1, keepdims=True))

    def pseudo_label_logits(self) -> Array:
        """Return two nats of evidence for each row, shared among the classes by their probabilities."""
        return np.zeros((0, len(self.classes))) if self.logs is None else 2 * np.exp(self.logs)

    def ballot_scores(self, channel: None) -> BallotScores:
        """Return one ballot for each row, with its log-probabilities halved."""
        # The model is trained on the same embeddings, so halve the evidence to avoid counting it twice.
        logs, voter = safe_log(self.pseudo_label_logits()) / 2, np.zeros(len(self), dtype=int)
        # Every text is nearest to some sentence, which is no evidence against a class without one.
        # Such a class therefore gets the row's top score.
        logs, votes = (
            np.where(self.is_described, scores, scores.max(axis=1)[:, None]) for scores in (logs, self.class_masks())
        )
        return BallotScores(sparse.eye_array(len(self), format="csr"), voter, logs, votes * 1.0)

    @property
    def is_described(self) -> Array:
        """A mask of the classes that have a sentence."""
        return np.array([label in self.sentences for label in self.classes])

    def class_signatures(self) -> list[Array]:
        """Return a code for each class's sentence. Classes with the same sentence cannot be told apart."""
        return [np.unique([self.sentences.get(label, "") for label in self.classes], return_inverse=True)[1][None]]

    def findings(self, observed: Sequence[Source], has_balance: bool) -> list[Finding]:
        """Return the assumption that a text is most similar to its own class's sentence."""
        return [
            self.assumption_finding(f"a text is most like the sentence for its own class in {short_repr(self.name)}.")
        ]


def descriptions(
    mapping: Any, *, name: str | None = None, classes: Classes = None, weight: float | None = None
) -> Supervision:
    """Create a source of zero-shot labels from a name or a sentence that describes each class.

    It needs no labelled row, but the model needs `embed=`.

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
    vocabulary = Vocabulary(source_description("descriptions", name), classes)
    if not isinstance(mapping, Mapping | pd.Series) or not len(mapping):
        raise DimlyError(f"{vocabulary.where}: map each class to a sentence, as in {{'sport': 'a report of a game'}}.")
    if blank := [label for label, text in mapping.items() if not (isinstance(text, str) and text.strip())]:
        raise DimlyError(
            f"{vocabulary.where}: the class {short_repr(blank[0])} has no sentence. Describe it, or use its name."
        )
    if not (weight is None or (isinstance(weight, Real) and 0 <= float(weight) < np.inf)):
        raise DimlyError(f"{vocabulary.where}: weight is {short_repr(weight)}. Give one number, 0 or more.")
    sentences = {vocabulary.label(label): text for label, text in mapping.items()}
    source_classes, strength = vocabulary.classes(sentences), 1.0 if weight is None else float(weight)
    return Supervision(
        (
            Descriptions(
                kind="descriptions",
                name=name,
                classes=source_classes,
                rows=np.zeros(0, dtype=int),
                sentences=sentences,
                strength=strength,
            ),
        ),
        None,
    )


def check_described(evidence: Evidence) -> None:
    """Raise DimlyError if a source of descriptions lacks a sentence for any class except `other`."""
    for source in evidence.of(Descriptions):
        if absent := [evidence.classes[k] for k in np.flatnonzero(~source.is_described) if k != evidence.other]:
            raise DimlyError(f"{source.where}: there is no sentence for {format_list(absent)}. Describe every class.")


def with_descriptions(evidence: Evidence, encoder: Encoder, encoded: Matrix) -> Evidence:
    """Return the evidence with each source of descriptions given a statement about every row that has a text.

    `encoded` is the feature matrix from `encoder`, which must include text embeddings.
    """

    def read(source: Descriptions) -> Descriptions:
        """Embed the source's sentences, and score each row's text against them."""
        readers = [reader for reader in encoder.others if isinstance(reader, TextVector)]
        if not readers:
            raise DimlyError(
                f"{source.where}: the sentences need a pretrained text embedding model. Pass "
                f"{python_or_cli('embed=True', '--embed')}."
            )
        sentences = readers[0].transform(
            pd.Series([source.sentences[label] for label in source.classes if label in source.sentences])
        )
        blocks = encoded[:, np.flatnonzero(encoder.column_mask(TextVector))].toarray()
        texts = blocks.reshape(len(blocks), len(readers), -1).sum(axis=1)
        rows = np.flatnonzero(texts.any(axis=1))
        logs = np.full((len(rows), len(source.classes)), LOG_ZERO)
        logs[:, source.is_described] = _zero_shot_log_probabilities(texts[rows], sentences)
        return replace(source, rows=rows, logs=logs, weight=np.full(len(rows), source.strength))

    return evidence.with_sources(
        read(source) if isinstance(source, Descriptions) else source for source in evidence.sources
    )


def _zero_shot_log_probabilities(texts: Array, sentences: Array) -> Array:
    """Return class log-probabilities for the texts, from the cosine similarity of text and sentence embeddings.

    Each set of embeddings is centred first, since all texts have something in common, and so do all sentences. The
    class centres start at the sentences, and are refined by a few rounds of soft k-means.
    """
    texts, anchors = (normalize(part - part.mean(axis=0)) for part in (texts, sentences))
    centres = anchors
    for _ in range(_ROUNDS + 1):
        similarity = texts @ centres.T
        logs = log_softmax(_SHARPNESS * similarity / (similarity.std() + TINY), axis=1)
        centres = normalize(_SENTENCE_SHARE * anchors + (1 - _SENTENCE_SHARE) * normalize(np.exp(logs).T @ texts))
    return logs.astype(float)
