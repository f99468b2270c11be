"""Define `WeakMultiLabelClassifier`, the scikit-learn classifier for rows with any number of labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import ClassifierMixin, MultiOutputMixin
from sklearn.pipeline import Pipeline

from dimly import progress
from dimly.arrays import Array, Label, first_true
from dimly.errors import DimlyError, RowError, short_repr
from dimly.estimators.base import WeakEstimator, state_of, state_property, training_table
from dimly.estimators.classifier import WeakClassifier, read_inputs
from dimly.estimators.fit_steps import finish, prepare
from dimly.estimators.predictions import predict_rows
from dimly.estimators.scoring import row_weights
from dimly.fitting import procedure
from dimly.fitting.multilabel import MultiLabelState
from dimly.fitting.problem import Problem
from dimly.kinds.by_label import all_labels, split_by_label
from dimly.kinds.labels import labels as exact_labels
from dimly.parallel import single_threaded_blas
from dimly.progress import logger
from dimly.supervision.classes import Vocabulary, is_missing, masks_of
from dimly.supervision.core import Supervision
from dimly.supervision.evidence import resolve_evidence
from dimly.supervision.inputs import as_column, as_float_array, class_columns, pandas_index
from dimly.supervision.target import NO_LABEL, MultiLabelTarget


class WeakMultiLabelClassifier(MultiOutputMixin, ClassifierMixin, WeakEstimator[MultiLabelState]):  # type: ignore[misc]
    """A multi-label classifier: one binary model for each label, with each voter's reliability shared among them.

    "a|b" means both labels. An exact label or a vote lists all of its row's labels, so the others are absent. A
    rule, or a flag from `positives`, is evidence only about its own label. A missing value means unknown.

    Parameters
    ----------
    empty : The answer that means no label at all, such as "none".
    model, alpha, effort, max_iter, random_state, verbose, warm_start, embed, images : As for `WeakClassifier`.

    Attributes
    ----------
    classes_ : The sorted labels, in the order of every array's columns.
    posterior_, probabilities_ : Each training row's probability of each label, with and without its own evidence.
    estimators_ : A fitted binary classifier for each label.

    Examples
    --------
    >>> import dimly
    >>> X = [[0, 0], [0, 5], [5, 0], [5, 5]] * 3
    >>> model = dimly.WeakMultiLabelClassifier(empty="none").fit(X, ["none", "tall", "wide", "tall|wide"] * 3)
    >>> model.predict([[5, 4], [0, 4]]).tolist()
    [[1, 1], [1, 0]]
    """

    posterior_, notes_ = map(state_property, ("posterior", "notes"))

    def __init__(
        self,
        empty: Any = None,
        *,
        model: Any = "auto",
        alpha: float | str = "auto",
        effort: str = "normal",
        max_iter: int = 2000,
        random_state: Any = 0,
        verbose: bool = False,
        warm_start: bool = False,
        embed: Any = None,
        images: Any = None,
    ) -> None:
        self.empty = empty
        self.model = model
        self.alpha = alpha
        self.effort = effort
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start
        self.embed = embed
        self.images = images

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label, tags.target_tags.single_output = True, False
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Fit one binary classifier for each label.

        `y` is a `Supervision`, each row's labels, or a 0/1 table of rows by labels in which NaN means unknown.
        """
        if X is not None and not isinstance(self.model, Pipeline):
            X = training_table(X, None)
        labels, parts = self.split(y)
        for label, part in zip(labels, parts, strict=True):
            if not part.sources:
                raise DimlyError(
                    f"No source has evidence on the label {short_repr(label)}. Add some, or leave the label out."
                )
        inputs = (read_inputs(self._binary_classifier(), X, part, None, (False, True)) for part in parts)
        tables, evidences, settings = zip(*inputs, strict=True)
        encoded, states, covered = None, [], np.zeros(evidences[0].n_rows, dtype=bool)
        with progress.log_to_stderr(self.verbose), single_threaded_blas():
            prepared = prepare(self, tables[0], labels, evidences)
            for j, label in enumerate(labels):
                logger.info(f"Fitting the label {short_repr(label)}", extra={"done": j, "total": len(labels)})
                last = None if prepared.last is None else prepared.last.part(j)
                problem = Problem(prepared.encoder, prepared.table, evidences[j], settings[j], last, encoded)
                encoded = problem.learners.X
                states.append(replace(procedure.fit(problem, last), encoded=encoded if self.warm_start else None))
                covered |= problem.evidence.covered()
            finish(MultiLabelState.of(states, labels, self.empty), prepared, problem, covered)
        return self

    def _binary_classifier(self) -> WeakClassifier:
        """Return an unfitted `WeakClassifier` with this estimator's parameters, for one label."""
        return WeakClassifier(**{name: value for name, value in self.get_params(deep=False).items() if name != "empty"})

    @property
    def estimators_(self) -> list[WeakClassifier]:
        """A fitted binary classifier for each label."""
        models = [self._binary_classifier() for _ in state_of(self).classes]
        for j, model in enumerate(models):
            model.state_ = self.state_.part(j)
        return models

    @property
    def classes_(self) -> Array:
        """The sorted labels, in the order of the probability columns."""
        return np.array(state_of(self).classes)

    def split(self, y: Any, labels: Sequence[Label] | None = None) -> tuple[tuple[Label, ...], list[Supervision]]:
        """Split `y` by label, and return the labels and a binary `Supervision` for each.

        `labels` fixes the labels. By default they are those that `y` names.
        """
        if y is None:
            raise DimlyError("fit requires y to be passed, but the target y is None. Give each row's labels.")
        if isinstance(y, Supervision):
            labels = all_labels(y, MultiLabelTarget(empty=self.empty)) if labels is None else tuple(labels)
            parts = split_by_label(y, MultiLabelTarget(labels, empty=self.empty))
        else:
            table = _indicator_table(y, self.empty, labels)
            labels = tuple(table.columns.tolist())
            parts = [
                exact_labels(column.map({0: False, 1: True}), classes=[False, True]) for _, column in table.items()
            ]
            parts = [replace(part, index=pandas_index(y)) for part in parts]
        if not labels:
            raise DimlyError("y names no label. Give some rows their labels.")
        return labels, parts

    def predict_proba(self, X: Any) -> Array:
        """Return each label's probability from the features alone, with shape (n_rows, n_labels)."""
        return self._probabilities(X)

    def predict(self, X: Any) -> Array:
        """Return a 0/1 array of shape (n_rows, n_labels), with 1 where a label's probability is above one half."""
        return state_of(self).target.predicted_mask(self._probabilities(X)).astype(int)

    def predict_posterior(self, X: Any, y: Any = None) -> Array:
        """Return each label's probability for each row, given its features and the `Supervision` y about these rows."""
        return predict_rows(self, X, y).posterior

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the subset accuracy: the share of the labelled rows whose known labels are all predicted correctly."""
        parts = self.split(y, state_of(self).classes)[1]
        predicted = self._probabilities(X)
        known = np.column_stack(
            [resolve_evidence(part, len(predicted), (False, True)).exact_labels() for part in parts]
        )
        if not (labelled := (known >= 0).any(axis=1)).any():
            raise DimlyError("y has no exact label to score. For weak ones, use dimly.diagnose.")
        weights = None if sample_weight is None else row_weights(sample_weight, len(predicted))[labelled]
        return float(np.average(self.state_.target.row_accuracy(predicted, known)[labelled], weights=weights))


def _indicator_table(y: Any, empty: Any, labels: Sequence[Label] | None) -> Any:
    """Convert an indicator matrix or each row's labels to a data frame with a column of 1, 0 or NaN for each label."""
    if sparse.issparse(y):
        y = y.toarray()
    elif hasattr(y, "__array__") and not hasattr(y, "ndim"):
        y = np.asarray(y)
    is_table = getattr(y, "ndim", 1) == 2 and (y.shape[1] > 1 or pd.DataFrame(y).fillna(0).isin([0, 1]).all(axis=None))
    if is_table or _is_matrix(y):
        table = pd.DataFrame(y)
        if labels is not None and isinstance(table.columns, pd.RangeIndex) and len(labels) == table.shape[1]:
            table.columns = list(labels)
        label_names, table = class_columns(table, Vocabulary("y", labels))
        cells = as_float_array(table, "y")
        if (is_invalid := ~(np.isin(cells, (0, 1)) | np.isnan(cells))).any():
            raise RowError(
                "y, {row}: Unknown label type. A table of labels must hold 0, 1 or NaN.",
                first_true(is_invalid.any(axis=1)),
            )
        return pd.DataFrame(cells, columns=pd.Index(label_names, dtype=object))
    vocabulary, column = Vocabulary("y", labels, [empty, NO_LABEL]), as_column(y, "y")
    codes, answers = vocabulary.read(column, sets=True)
    label_names = vocabulary.classes(label for answer in answers for label in answer)
    cells = np.vstack([masks_of(answers, label_names), np.zeros(len(label_names))])[codes]
    cells[[is_missing(cell) for cell in column]] = np.nan
    return pd.DataFrame(cells, columns=pd.Index(label_names, dtype=object))


def _is_matrix(y: Any) -> bool:
    """Return whether y is a list of equally long rows, each of two or more zeros, ones or missing values."""
    lines = list(y) if isinstance(y, list | tuple) else []
    if not lines or not all(
        isinstance(line, list | tuple | np.ndarray) and len(line) == len(lines[0]) > 1 for line in lines
    ):
        return False
    return all(is_missing(cell) or cell in (0, 1) for line in lines for cell in line)
