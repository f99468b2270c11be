"""Measures against true labels, for a user who has some."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from dimly.arrays import Array
from dimly.diagnosis.accuracy import acceptance_table, class_table
from dimly.diagnosis.calibration import reliability
from dimly.errors import DimlyError
from dimly.kinds.labels import Labels, as_supervision
from dimly.supervision.evidence import resolve
from dimly.supervision.inputs import common_index, pandas_index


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


def evaluate(model: Any, X: Any, y: Any) -> Evaluation:
    """Accuracy, log loss, calibration, confusion, precision and recall, on the rows that have a label in `y`."""
    y = as_supervision(y)
    common_index(pandas_index(X), y.index, "X and y")
    return of_probabilities(model.predict_proba(X), model.classes_.tolist(), y)


def of_probabilities(probabilities: Array, classes: list[Any], y: Any) -> Evaluation:
    source, *others = resolve(as_supervision(y), len(probabilities), classes).sources
    if others or not isinstance(source, Labels) or not len(source):
        raise DimlyError("Evaluation needs true labels for some rows. For weak ones, use diagnose or log_likelihood.")
    truth, probabilities = source.masks.argmax(axis=1)[source.answer], probabilities[source.rows]
    right = probabilities.argmax(axis=1) == truth
    bins, confusion = reliability(probabilities.max(axis=1), right), np.zeros((len(classes), len(classes)), dtype=int)
    np.add.at(confusion, (truth, probabilities.argmax(axis=1)), 1)
    interval = stats.binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
    return Evaluation(
        n_rows=len(truth),
        accuracy=float(right.mean()),
        interval=(float(interval.low), float(interval.high)),
        log_loss=float(-np.log(np.maximum(probabilities[np.arange(len(truth)), truth], 1e-15)).mean()),
        calibration_error=float(np.average((bins["predicted"] - bins["observed"]).abs(), weights=bins["count"])),
        calibration=bins,
        confusion=pd.DataFrame(confusion, pd.Index(classes, name="true"), pd.Index(classes, name="predicted")),
        by_class=class_table(probabilities, truth, classes),
        acceptance=acceptance_table(probabilities, truth, probabilities.max(axis=1)),
    )
