"""Measures against true labels, for a user who has some."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix

from dimly.arrays import Array
from dimly.diagnosis.accuracy.acceptance import acceptance_table
from dimly.diagnosis.accuracy.calibration import reliability
from dimly.diagnosis.accuracy.measured import CLASS_FIGURES, Measured
from dimly.errors import DimlyError
from dimly.estimation import Sample, mean
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.estimators.predictions import predict_rows
from dimly.estimators.scoring import unwrapped
from dimly.kinds.labels import Labels, as_supervision
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve
from dimly.supervision.inputs import common_index, pandas_index
from dimly.supervision.target import Target


@dataclass(frozen=True)
class Evaluation:
    """`interval` is the accuracy's, at 95%. `calibration_error` is the mean gap between confidence and accuracy."""

    n_rows: int
    accuracy: float
    interval: tuple[float, float]
    log_loss: float
    calibration_error: float
    calibration: Any
    confusion: Any
    by_class: Any
    acceptance: Any
    mean_absolute_error: float | None = None
    n_unfamiliar: int = 0


def evaluate(model: Any, X: Any, y: Any) -> Any:
    """Measure a model against true labels.

    The result has `accuracy` with its `interval`, `log_loss`, `calibration_error`, and the tables `calibration`,
    `confusion`, `by_class` and `acceptance`. `n_unfamiliar` rows are never accepted.
    Ordered classes add `mean_absolute_error`. For several labels a row it is a table with a line for each label.

    Parameters
    ----------
    model : Any fitted classifier that has `predict_proba`.
    X, y : Rows and their true labels. Rows without one are skipped.

    Examples
    --------
    >>> import dimly
    >>> X, y = [[0], [0.1], [5], [5.1]], ["cat", "cat", "dog", "dog"]
    >>> model = dimly.WeakClassifier().fit(X, y)
    >>> dimly.evaluate(model, [[1], [4]], ["cat", "dog"]).accuracy
    1.0
    """
    last, rows = unwrapped(model, X)
    if isinstance(last, WeakMultiLabelClassifier):
        common_index(pandas_index(X), y.index if isinstance(y, Supervision) else pandas_index(y), "X and y")
        return of_labels(last, predict_rows(last, rows).probabilities, y)
    y = as_supervision(y)
    common_index(pandas_index(X), y.index, "X and y")
    if not isinstance(last, WeakClassifier):
        return of_probabilities(model.predict_proba(X), Target(tuple(model.classes_.tolist())), y)
    predicted = predict_rows(last, rows)
    return of_probabilities(predicted.probabilities, last.state_.target, y, predicted.unfamiliar)


def of_probabilities(probabilities: Array, target: Target, y: Any, unfamiliar: Array | None = None) -> Evaluation:
    classes = list(target.classes)
    source, *others = resolve(as_supervision(y), len(probabilities), classes).sources
    if others or not isinstance(source, Labels) or not len(source):
        raise DimlyError("Evaluation needs true labels for some rows. For weak ones, use diagnose or log_likelihood.")
    truth = source.masks.argmax(axis=1)[source.answer]
    probabilities = probabilities[source.rows]
    sample = Sample.of(np.arange(len(truth)), 1, len(truth))
    is_familiar = np.ones(len(truth), dtype=bool) if unfamiliar is None else ~unfamiliar[source.rows]
    measured = Measured(probabilities, truth, sample, target, new_rows=True, is_familiar=is_familiar)
    given = measured.given
    accuracy, errors = mean(given == truth, sample, new_rows=True), target.errors(probabilities, truth)
    bins, confusion = (
        reliability(measured.confidence, given == truth),
        confusion_matrix(truth, given, labels=range(len(classes))),
    )
    return Evaluation(
        n_rows=len(truth),
        accuracy=accuracy.value,
        interval=(accuracy.lower, accuracy.upper),
        log_loss=float(-np.log(np.maximum(probabilities[np.arange(len(truth)), truth], 1e-15)).mean()),
        calibration_error=float(np.average((bins["predicted"] - bins["observed"]).abs(), weights=bins["count"])),
        calibration=bins,
        confusion=pd.DataFrame(confusion, pd.Index(classes, name="true"), pd.Index(classes, name="predicted")),
        by_class=measured.by_class(),
        acceptance=acceptance_table(measured),
        mean_absolute_error=None if errors is None else float(errors.mean()),
        n_unfamiliar=int(np.sum(~is_familiar)),
    )


def of_labels(model: WeakMultiLabelClassifier, probabilities: Array, y: Any) -> Any:
    (labels, parts), lines = model.split(y, model.state_.classes), []
    for chance, part in zip(probabilities.T, parts, strict=True):
        one = of_probabilities(np.column_stack([1 - chance, chance]), Target((False, True)), part)
        lines.append((one.accuracy, *one.interval, one.n_rows, *one.by_class.loc[1, CLASS_FIGURES]))
    return pd.DataFrame(lines, pd.Index(labels, name="label"), ["accuracy", "lower", "upper", "n", *CLASS_FIGURES])
