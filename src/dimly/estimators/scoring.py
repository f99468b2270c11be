"""Score a model or its probabilities against evidence."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from dimly.arrays import Array, first_true, safe_log
from dimly.errors import DimlyError, RowError, classes_option, format_list
from dimly.estimators.base import WeakEstimator, state_of
from dimly.fitting.multilabel import MultiLabelState
from dimly.kinds.labels import as_supervision
from dimly.label_model.recall import apply_learnt
from dimly.label_model.voter_structure import detect_voter_structure
from dimly.objective.compiled import Objective
from dimly.objective.inference import statement_losses
from dimly.objective.paper_reading import mean_information
from dimly.simplex.losses import ProperLoss, as_loss
from dimly.supervision.classes import Vocabulary
from dimly.supervision.evidence import classes_of, resolve_evidence
from dimly.supervision.inputs import as_column, as_float_array, common_index, pandas_index


def information(probabilities: Any, y: Any, loss: str | ProperLoss = "log") -> float:
    """Return the mean loss of the probabilities against the best class distribution that each statement allows.

    This is the paper's eq. 24: the mean over statements of `min over p in P of H(p, m)`, where P is the statement's
    allowed set, m the mean probabilities of its rows, and H the cross-entropy under `loss`. Lower is better.

    The mean is weighted only where weights were given. A row in no statement but a balance counts as a statement
    that allows everything.

    Parameters
    ----------
    probabilities : A table of shape (n_rows, n_classes). Columns follow the sorted classes, or match by name.
    y : A `Supervision`, or plain labels.
    loss : A loss or its name.

    Examples
    --------
    >>> import dimly
    >>> round(dimly.information([[0.5, 0.3, 0.2]], dimly.candidates(["b|c"], classes=["a", "b", "c"])), 3)
    1.204
    """
    y = as_supervision(y)
    if np.ndim(probabilities) != 2:
        raise DimlyError("probabilities must be a table with a row for each row and a column for each class.")
    table = pd.DataFrame(probabilities)
    eta, classes = as_float_array(table, "probabilities"), list(classes_of(y))
    if not isinstance(table.columns, pd.RangeIndex):
        vocabulary = Vocabulary("probabilities", None)
        names = [vocabulary.label(name) for name in table.columns]
        classes = list(vocabulary.classes(names))
        eta = eta[:, [names.index(label) for label in classes]]
    elif len(classes) != eta.shape[1]:
        if any(type(label) is not int or not 0 <= label < eta.shape[1] for label in classes):
            raise DimlyError(
                f"probabilities has {eta.shape[1]} columns, but y names the classes {format_list(classes)}. "
                f"Declare them all with {classes_option()}, or name the columns."
            )
        classes = list(range(eta.shape[1]))
    is_invalid = ~((eta >= 0).all(axis=1) & (np.abs(eta.sum(axis=1) - 1) < 1e-4))
    if is_invalid.any():
        raise RowError(
            "probabilities, {row}: they must be non-negative and sum to 1. Normalise them.", first_true(is_invalid)
        )
    common_index(pandas_index(probabilities), y.index, "probabilities and y")
    return mean_information(eta, resolve_evidence(y, len(eta), classes), as_loss(loss))


def log_likelihood(model: Any, X: Any, y: Any) -> float:
    """Return the mean log-likelihood of the evidence `y` under the model. Higher is better.

    It needs no true label, and can be passed as `scoring=`. All evidence about one row counts as one statement. The
    confusion matrices stay as they were fitted, a balance is left out, and a statement with no likelihood scores minus
    its divergence from the allowed set.

    Parameters
    ----------
    model : Any fitted single-label classifier or pipeline that has `predict_proba`.
    X, y : Rows, and their `Supervision`.

    Examples
    --------
    >>> import dimly
    >>> X, y = [[0], [0.1], [5], [5.1]], ["cat", "cat", "dog", "dog"]
    >>> model = dimly.WeakClassifier().fit(X, y)
    >>> dimly.log_likelihood(model, [[0]], dimly.excluded(["dog"])) > -0.1
    True
    """
    y, estimator = as_supervision(y), final_estimator(model)[0]
    if isinstance(getattr(estimator, "state_", None), MultiLabelState):
        raise DimlyError("log_likelihood is for one class a row. Use the model's score, or dimly.diagnose.")
    X = np.zeros((len(y), 0)) if X is None else X
    scores = (
        state_of(model).scores(X)
        if isinstance(model, WeakEstimator)
        else safe_log(np.asarray(model.predict_proba(X))).T
    )
    vocabulary = Vocabulary("the model's classes", None)
    classes = [vocabulary.label(label) for label in model.classes_]
    evidence = resolve_evidence(y, scores.shape[1], classes)
    common_index(pandas_index(X), y.index, "X and y")
    evidence = evidence.with_sources(evidence.observed)
    if not any(source.weights.any() for source in evidence.sources):
        raise DimlyError("y has no statement to score. Split with cv=dimly.EvidenceKFold(), so every fold has some.")
    recalled, channels = (
        apply_learnt(estimator.state_.sources, evidence)
        if isinstance(estimator, WeakEstimator)
        else apply_learnt({}, detect_voter_structure(evidence)[0])
    )
    # The weights stay as given, so that two models' scores can be compared.
    evidence = recalled.with_sources(
        new if new.groups is None or new.weight is old.weight else old
        for old, new in zip(evidence.sources, recalled.sources, strict=True)
    )
    return -statement_losses(Objective(evidence, channels=channels), scores).mean


def final_estimator(model: Any, X: Any = None) -> tuple[Any, Any]:
    """Return the estimator inside a pipeline or a parameter search, and X as transformed by the steps before it."""
    if isinstance(model, Pipeline):
        return final_estimator(model[-1], X if X is None or len(model) == 1 else model[:-1].transform(X))
    return final_estimator(model.best_estimator_, X) if hasattr(model, "best_estimator_") else (model, X)


def accuracy(model: Any, X: Any, y: Any, sample_weight: Any) -> float:
    """Return the accuracy of the model's predictions on the rows that have a label in `y`."""
    supervision, predicted = as_supervision(y), model.predict(X)
    classes = Vocabulary("y and the model", None).classes([*classes_of(supervision), *model.classes_.tolist()])
    source = resolve_evidence(supervision, len(predicted), classes).sources[0]
    common_index(pandas_index(X), supervision.index, "X and y")
    masks = source.class_masks()
    if masks is None or not len(source):
        raise DimlyError("y has no labelled row to score. Split with cv=dimly.EvidenceKFold(), so every fold has some.")
    weights = None if sample_weight is None else row_weights(sample_weight, len(predicted))[source.rows]
    return float(np.average(np.array(classes)[masks.argmax(axis=1)] == predicted[source.rows], weights=weights))


def row_weights(sample_weight: Any, n_rows: int) -> Array:
    """Return `sample_weight` as an array, or raise DimlyError unless it has a value for each row."""
    weights: Array = as_column(sample_weight, "sample_weight").to_numpy(dtype=float)
    if len(weights) != n_rows:
        raise DimlyError(f"sample_weight has {len(weights):,} values for {n_rows:,} rows. Give one each.")
    return weights
