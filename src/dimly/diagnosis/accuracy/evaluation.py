"""Evaluate a fitted model on a test set with true labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix

from dimly.arrays import Array
from dimly.diagnosis.accuracy.acceptance import acceptance_table
from dimly.diagnosis.accuracy.calibration import reliability_curve
from dimly.diagnosis.accuracy.measured import CLASS_FIGURES, HeldOutPredictions
from dimly.errors import DimlyError
from dimly.estimation import Sample, mean
from dimly.estimators.classifier import WeakClassifier
from dimly.estimators.multilabel import WeakMultiLabelClassifier
from dimly.estimators.predictions import predict_rows
from dimly.estimators.scoring import final_estimator
from dimly.kinds.labels import Labels, as_supervision
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve_evidence
from dimly.supervision.inputs import common_index, pandas_index
from dimly.supervision.target import Target


@dataclass(frozen=True)
class Evaluation:
    """A model's metrics on true labels, as returned by `evaluate`.

    `interval` is the 95% confidence interval of the accuracy. `calibration_error` is the expected calibration error:
    the mean absolute difference between confidence and accuracy, over bins of confidence.
    """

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
    """Evaluate a fitted model on rows with true labels.

    The result has `accuracy` with its 95% confidence `interval`, `log_loss`, `calibration_error`, and the tables
    `calibration`, `confusion`, `by_class` and `acceptance`. `n_unfamiliar` counts the out-of-distribution rows, which
    are never accepted. Ordered classes add `mean_absolute_error`. For a multi-label model, the result is a table with a
    line for each label.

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
    estimator, rows = final_estimator(model, X)
    if isinstance(estimator, WeakMultiLabelClassifier):
        common_index(pandas_index(X), y.index if isinstance(y, Supervision) else pandas_index(y), "X and y")
        return evaluate_multilabel(estimator, predict_rows(estimator, rows).probabilities, y)
    y = as_supervision(y)
    common_index(pandas_index(X), y.index, "X and y")
    if not isinstance(estimator, WeakClassifier):
        return evaluate_probabilities(model.predict_proba(X), Target(tuple(model.classes_.tolist())), y)
    predicted = predict_rows(estimator, rows)
    return evaluate_probabilities(predicted.probabilities, estimator.state_.target, y, predicted.unfamiliar)


def evaluate_probabilities(probabilities: Array, target: Target, y: Any, unfamiliar: Array | None = None) -> Evaluation:
    """Evaluate class probabilities of shape (n_rows, n_classes) against the true labels `y`.

    Rows without a label are skipped. Rows in the mask `unfamiliar` are never accepted.
    """
    classes = list(target.classes)
    source, *others = resolve_evidence(as_supervision(y), len(probabilities), classes).sources
    if others or not isinstance(source, Labels) or not len(source):
        raise DimlyError("Evaluation needs true labels for some rows. For weak ones, use diagnose or log_likelihood.")
    truth = source.masks.argmax(axis=1)[source.answer]
    probabilities = probabilities[source.rows]
    sample = Sample.of(np.arange(len(truth)), 1, len(truth))
    is_familiar = np.ones(len(truth), dtype=bool) if unfamiliar is None else ~unfamiliar[source.rows]
    measured = HeldOutPredictions(probabilities, truth, sample, target, new_rows=True, is_familiar=is_familiar)
    predicted = measured.label_indices
    accuracy, errors = mean(predicted == truth, sample, new_rows=True), target.absolute_errors(probabilities, truth)
    bins, confusion = (
        reliability_curve(measured.confidence, predicted == truth),
        confusion_matrix(truth, predicted, labels=range(len(classes))),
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


def evaluate_multilabel(model: WeakMultiLabelClassifier, probabilities: Array, y: Any) -> Any:
    """Evaluate a multi-label model's probabilities, and return each label's accuracy, precision and recall."""
    (labels, parts), lines = model.split(y, model.state_.classes), []
    for probability, part in zip(probabilities.T, parts, strict=True):
        evaluation = evaluate_probabilities(
            np.column_stack([1 - probability, probability]), Target((False, True)), part
        )
        lines.append(
            (evaluation.accuracy, *evaluation.interval, evaluation.n_rows, *evaluation.by_class.loc[1, CLASS_FIGURES])
        )
    return pd.DataFrame(lines, pd.Index(labels, name="label"), ["accuracy", "lower", "upper", "n", *CLASS_FIGURES])
